//! Asking a topic's owner in place of a client that cannot follow a redirect, as a web page cannot.

use axum::body::Body;
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use geminga_broker::{BrokerError, Member};

use crate::Api;
use crate::error::ApiError;
use crate::owner::{self, Call};

const HEADER: &str = "x-geminga-forward";

/// Those that a handler reads once it knows that the topic is its own.
const PASSED_ON: [&str; 4] = [
    "accept-language",
    "user-agent",
    crate::access::origin::FETCH_SITE,
    crate::lookup::LISTENER_HEADER,
];

/// An extension of a redirect.
#[derive(Clone)]
pub(crate) struct Redirected {
    pub api: Api,
    pub owner: Member,
    /// The path and the query.
    pub target: String,
}

/// The owner trusts this broker, so the request must have been authorized in full.
pub(crate) async fn run(request: Request, next: Next) -> Result<Response, ApiError> {
    // A proxy follows the redirect itself, and so the owner learns the name that its client used.
    let is_proxied = request.headers().contains_key(crate::front::FACADE_HEADER);
    if is_proxied || request.headers().get(HEADER).is_none_or(|it| it != "true") {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let method = parts.method.clone();
    let headers = (parts.headers.iter())
        .filter(|(name, _)| PASSED_ON.contains(&name.as_str()))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    let body = crate::extract::bytes(Request::from_parts(parts.clone(), body)).await?;
    let mut answer = (next.run(Request::from_parts(parts, Body::from(body.clone())))).await;
    let Some(Redirected { api, owner, target }) = answer.extensions_mut().remove() else {
        return Ok(answer);
    };
    let call = Call::new(method, target)
        .with_headers(headers)
        .with_bytes(body.into());
    let mut answer = owner::relay(&api, &owner, call).await?;
    if answer.status() == StatusCode::TEMPORARY_REDIRECT {
        return Err(BrokerError::NotReady("The topic is moving to another broker").into());
    }
    for of_connection in [header::CONNECTION, header::TRANSFER_ENCODING] {
        answer.headers_mut().remove(of_connection);
    }
    Ok(answer.map(Body::from))
}
