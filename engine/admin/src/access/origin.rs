//! Keeps other sites' pages from changing anything through their visitors' browsers.
//!
//! A browser adds no token or password by itself, but it does show its certificate, and a server
//! without authentication asks for nothing. Other programs send none of the headers read here.

use std::net::IpAddr;

use axum::http::{HeaderMap, StatusCode, header};
use geminga_broker::Identity;

use crate::Facade;
use crate::error::ApiError;

pub(crate) const FETCH_SITE: &str = "sec-fetch-site";

/// Whether a browser says that a page of another origin made the request. It sends
/// `Sec-Fetch-Site` only over HTTPS and to its own machine.
pub(crate) fn is_foreign(headers: &HeaderMap) -> bool {
    if let Some(site) = headers.get(FETCH_SITE) {
        return site != "same-origin" && site != "none";
    }
    headers.get(header::ORIGIN).is_some_and(|origin| {
        let authority = origin.to_str().ok().and_then(|it| it.split_once("://"));
        (authority.zip(headers.get(header::HOST)))
            .is_none_or(|((_, own), host)| !own.as_bytes().eq_ignore_ascii_case(host.as_bytes()))
    })
}

fn refusal(reason: &str) -> ApiError {
    ApiError::new(StatusCode::FORBIDDEN, reason)
}

pub(super) fn check_change(headers: &HeaderMap) -> Result<(), ApiError> {
    match is_foreign(headers) {
        true => Err(refusal("A page of another site may change nothing here")),
        false => Ok(()),
    }
}

/// For the GETs that create something, as Pulsar's do. Over plain HTTP a browser does not say whose
/// page wants an image, so it is known by two headers that no page can take away.
pub(crate) fn check_creating_read(headers: &HeaderMap) -> Result<(), ApiError> {
    let agent = headers.get(header::USER_AGENT);
    let is_browser = agent.is_some_and(|it| it.as_bytes().starts_with(b"Mozilla/"))
        && headers.contains_key(header::ACCEPT_LANGUAGE);
    if is_browser && !headers.contains_key(FETCH_SITE) {
        let reason = "This request can create something, so a browser may make it only over HTTPS";
        return Err(refusal(reason));
    }
    check_change(headers)
}

/// A server that only its own machine can reach is still within reach of any site that points its
/// name at 127.0.0.1, and the browser then takes it for that site's own. Behind a proxy, it is
/// the proxy's address that counts.
pub(crate) fn check_name(headers: &HeaderMap, identity: &Identity) -> Result<(), ApiError> {
    let (is_on_loopback, advertised) = match Facade::in_front(headers) {
        Some(proxy) => (proxy.is_on_loopback, proxy.host),
        None => (
            identity.address.ip().is_loopback(),
            identity.advertise.clone(),
        ),
    };
    if !headers.contains_key(header::ORIGIN) || !is_on_loopback {
        return Ok(());
    }
    let host = crate::extract::authority(headers);
    let is_own = |host: &str| {
        let is = |name: &str| host.eq_ignore_ascii_case(name);
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || is("localhost")
            || advertised.as_deref().is_some_and(is)
    };
    match host.is_some_and(|it| is_own(it.host())) {
        true => Ok(()),
        false => Err(refusal(
            "Without authentication, a server on loopback takes changes from a browser only as \
             localhost, by its address, or by the name in --advertise",
        )),
    }
}
