//! HTTP, on tokio: each request goes to a broker, and after that broker's redirects.

mod connections;
mod tunnel;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::body::{Body, to_bytes};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, Version, header};
use axum::response::Response;
use axum::routing::{MethodRouter, any};
use bytes::Bytes;
use geminga_admin::ApiError;
use geminga_broker::Member;
use geminga_shard::random;

use self::connections::{Connections, Unanswered};
use self::tunnel::Tunnel;
use crate::Shared;

/// A body is kept whole, since a redirect needs it again. No route takes one of this size.
const BODY_BYTES_MAX: usize = 2 << 20;

/// One is usual. More mean that the topic is moving.
const REDIRECTS_MAX: usize = 8;

/// They describe one connection, and not the request or answer on it.
const HOP_HEADERS: [&str; 9] = [
    "connection",
    "expect",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

struct Forwarder {
    shared: Arc<Shared>,
    connections: Connections,
    /// Requests begin at the same broker for as long as that answers, so that a change is followed
    /// by a view that has it, and two samples of a broker's own figures are of one broker.
    lot: u64,
}

pub(crate) fn forward(shared: Arc<Shared>) -> MethodRouter {
    any(answer).with_state(Arc::new(Forwarder {
        connections: Connections::new(shared.clone()),
        lot: random::u64(),
        shared,
    }))
}

fn unavailable(reason: &str) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)
}

fn without_hop_headers(headers: &mut HeaderMap) {
    for name in HOP_HEADERS {
        headers.remove(name);
    }
}

async fn answer(
    State(forwarder): State<Arc<Forwarder>>,
    mut request: Request,
) -> Result<Response, ApiError> {
    let shared = &forwarder.shared;
    shared.counters.http_requests.fetch_add(1, Relaxed);
    let _busy = shared.requests.charge(1);
    let tunnel = Tunnel::wanted_by(&mut request, shared)?;
    let (mut head, body) = request.into_parts();
    // These need no credentials for the console's files, so nothing is kept for them.
    let body = match head.method {
        Method::GET | Method::HEAD => Bytes::new(),
        _ => to_bytes(body, BODY_BYTES_MAX).await.map_err(|_| {
            let reason = format!(
                "The body is over {} MiB, or was cut short",
                BODY_BYTES_MAX >> 20
            );
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, reason)
        })?,
    };
    (head.uri, head.version) = (target_of(&head.uri), Version::HTTP_11);
    head.extensions.clear();
    head.headers.remove(header::CONTENT_LENGTH);
    without_hop_headers(&mut head.headers);
    if tunnel.is_some() {
        (head.headers).insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
        (head.headers).insert(header::UPGRADE, HeaderValue::from_static("websocket"));
    }

    let mut answer = forwarder.ask_owner(&mut head, &body).await?;
    match (answer.status(), tunnel) {
        (StatusCode::SWITCHING_PROTOCOLS, Some(tunnel)) => tunnel.open(&mut answer, shared.clone()),
        _ => without_hop_headers(answer.headers_mut()),
    }
    Ok(answer)
}

/// Whatever host a request names, it is not the proxy's to dial.
fn target_of(uri: &Uri) -> Uri {
    let target = uri.path_and_query().cloned();
    target.unwrap_or(PathAndQuery::from_static("/")).into()
}

impl Forwarder {
    async fn ask_owner(&self, head: &mut Parts, body: &Bytes) -> Result<Response, ApiError> {
        // A session stays where it begins, so those are spread.
        let lot = if is_upgrade(head) {
            random::u64()
        } else {
            self.lot
        };
        let mut members = self.shared.brokers.in_turn(lot);
        for _ in 0..=REDIRECTS_MAX {
            let answer = self.ask_any(&members, head, body).await?;
            let Some(location) = redirection(&answer) else {
                return Ok(answer);
            };
            let address = location.authority().map_or("", |it| it.as_str());
            members = Vec::from_iter(self.shared.brokers.find(|it| *it.http_address == *address));
            head.uri = target_of(&location);
        }
        Err(unavailable(
            "The topic is moving between brokers; try again",
        ))
    }

    async fn ask_any(
        &self,
        members: &[Member],
        head: &Parts,
        body: &Bytes,
    ) -> Result<Response, ApiError> {
        let mut refusal = None;
        for member in members {
            let request = || Request::from_parts(head.clone(), Body::from(body.clone()));
            match self.connections.ask(member, request).await {
                // Another broker may have room for the session.
                Ok(answer)
                    if is_upgrade(head) && answer.status() == StatusCode::SERVICE_UNAVAILABLE =>
                {
                    refusal = Some(answer.map(Body::new));
                }
                Ok(answer) => return Ok(answer.map(Body::new)),
                Err(Unanswered::NotSent) => {}
                Err(Unanswered::Lost) if head.method.is_safe() => {}
                Err(Unanswered::Lost) => {
                    let reason = "The broker did not answer; the request may have taken effect";
                    return Err(ApiError::new(StatusCode::BAD_GATEWAY, reason));
                }
            }
        }
        refusal
            .ok_or_else(|| unavailable("The proxy can reach no broker for this request; try again"))
    }
}

fn is_upgrade(head: &Parts) -> bool {
    head.headers.contains_key(header::UPGRADE)
}

/// One that names no host stays with the proxy, and is the client's to follow.
fn redirection(answer: &Response) -> Option<Uri> {
    let location = answer.headers().get(header::LOCATION)?;
    let location = Uri::try_from(location.as_bytes()).ok()?;
    (answer.status().is_redirection() && location.authority().is_some()).then_some(location)
}
