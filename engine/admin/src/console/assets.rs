//! The console's own files, which are part of the program.

use std::hash::{DefaultHasher, Hasher};

use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};

use crate::error::ApiError;
use crate::extract::Name;

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../console/", $name)))),*]
    };
}

const PAGE: &str = include_str!("../../console/index.html");

const FILES: &[(&str, &str)] = files![
    "icon.svg",
    "style.css",
    "activity.js",
    "address.js",
    "api.js",
    "bookies.js",
    "catalog.js",
    "chart.js",
    "cores.js",
    "dialog.js",
    "dom.js",
    "format.js",
    "ledgers.js",
    "listing.js",
    "main.js",
    "messages.js",
    "page.js",
    "settings.js",
    "sign-in.js",
    "subscriptions.js",
    "table.js",
    "topic.js",
];

/// Only these files run, no text can become markup, and no other site can frame the page.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

pub(super) async fn page(request: HeaderMap) -> Response {
    serve(&request, "text/html; charset=utf-8", PAGE)
}

pub(super) async fn file(Name(name): Name, request: HeaderMap) -> Result<Response, ApiError> {
    let missing = || ApiError::new(StatusCode::NOT_FOUND, "The console has no such file");
    let (_, text) = FILES.iter().find(|it| it.0 == name).ok_or_else(missing)?;
    let kind = match name.rsplit('.').next() {
        Some("svg") => "image/svg+xml",
        Some("css") => "text/css; charset=utf-8",
        _ => "text/javascript; charset=utf-8",
    };
    Ok(serve(&request, kind, text))
}

/// A browser asks each time whether its copy is current, so an upgrade shows at once.
fn serve(request: &HeaderMap, kind: &str, text: &'static str) -> Response {
    let mut hasher = DefaultHasher::new();
    hasher.write(text.as_bytes());
    let tag = format!("\"{:016x}\"", hasher.finish());
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "same-origin"),
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, tag.as_str()),
    ];
    match (request.get(header::IF_NONE_MATCH)).is_some_and(|held| *held == tag) {
        true => (StatusCode::NOT_MODIFIED, headers).into_response(),
        false => (headers, text).into_response(),
    }
}
