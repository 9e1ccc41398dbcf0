//! The routes of Pulsar's WebSocket API. Any broker serves any topic.

use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::Response;
use axum::routing::get;
use futures::FutureExt;
use geminga_broker::BrokerHandle;
use geminga_websocket::{Caller, Endpoint, Io, Service, accept_handshake};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;

use crate::access::{self, Routes, Who, origin};
use crate::error::ApiError;
use crate::extract::Topic;

#[derive(Clone)]
pub(crate) struct Sessions {
    pub broker: BrokerHandle,
    pub service: Service,
}

/// These rules only keep strangers out. The topic's broker decides who may produce or consume.
pub(crate) fn routes() -> Routes<Sessions> {
    let path =
        |kind, rest| format!("/ws/v2/{kind}/{{domain}}/{{tenant}}/{{namespace}}/{{topic}}{rest}");
    Routes::new()
        .route(&path("producer", ""), get(producer), Who::User)
        .route(&path("reader", ""), get(reader), Who::User)
        .route(
            &path("consumer", "/{subscription}"),
            get(consumer),
            Who::User,
        )
        .route(
            "/ws/v3/consumer/{subscription}",
            get(consumer_of_several),
            Who::AnyRole,
        )
}

type Answer = Result<Response, ApiError>;

async fn producer(
    State(sessions): State<Sessions>,
    Topic(topic): Topic,
    request: Request,
) -> Answer {
    sessions.open(Endpoint::Producer(topic), request).await
}

async fn reader(State(sessions): State<Sessions>, Topic(topic): Topic, request: Request) -> Answer {
    sessions.open(Endpoint::Reader(topic), request).await
}

async fn consumer(
    State(sessions): State<Sessions>,
    Topic(topic): Topic,
    request: Request,
) -> Answer {
    let (topic, subscription) = (Some(topic), subscription(&request)?);
    (sessions.open(
        Endpoint::Consumer {
            topic,
            subscription,
        },
        request,
    ))
    .await
}

async fn consumer_of_several(State(sessions): State<Sessions>, request: Request) -> Answer {
    let (topic, subscription) = (None, subscription(&request)?);
    (sessions.open(
        Endpoint::Consumer {
            topic,
            subscription,
        },
        request,
    ))
    .await
}

/// It ends the path, and is encoded as a topic's name is: once, and with `+` for a space.
fn subscription(request: &Request) -> Result<String, ApiError> {
    let last = request.uri().path().rsplit('/').next().unwrap_or_default();
    let spaced = last.replace('+', " ");
    let name = percent_decode_str(&spaced).decode_utf8().map(String::from);
    name.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "The name is not UTF-8"))
}

impl Sessions {
    async fn open(self, endpoint: Endpoint, request: Request) -> Answer {
        let accepted = accept_handshake(&request, Body::empty);
        let (mut parts, _) = request.into_parts();
        let not_websocket = |why: &dyn ToString| {
            let reason = format!("This route takes only WebSocket: {}", why.to_string());
            ApiError::new(StatusCode::BAD_REQUEST, reason)
        };
        let answer = accepted.map_err(|error| not_websocket(&error))?;
        let upgrade = parts.extensions.remove::<OnUpgrade>();
        let upgrade = upgrade.ok_or_else(|| not_websocket(&"it needs HTTP/1.1"))?;
        self.check_origin(&parts)?;
        let ConnectInfo(address) = *(parts.extensions.get::<ConnectInfo<SocketAddr>>())
            .expect("the server gives every request its client's address");
        let (login, certificate) = access::proof(&parts).into_login();
        let io = |upgraded| Box::new(TokioIo::new(upgraded)) as Box<dyn Io>;
        let request = geminga_websocket::Request {
            endpoint,
            query: parts.uri.query().unwrap_or_default().to_owned(),
            caller: Caller {
                address,
                login,
                certificate,
            },
            upgraded: upgrade.map(move |upgraded| upgraded.ok().map(io)).boxed(),
        };
        let opened = self.service.open(self.broker, request).await;
        opened.map_err(|refusal| ApiError::new(refusal.status, refusal.reason))?;
        Ok(answer)
    }

    /// A browser lets any page open a WebSocket to any server, and shows its certificate there.
    fn check_origin(&self, parts: &Parts) -> Result<(), ApiError> {
        let origin = parts.headers.get(header::ORIGIN).map(HeaderValue::as_bytes);
        if origin.is_some_and(|origin| self.service.config().allows(origin)) {
            return Ok(());
        }
        if origin::is_foreign(&parts.headers) {
            let reason = "The page's origin is not among websocket.allowed_origins";
            return Err(ApiError::new(StatusCode::FORBIDDEN, reason));
        }
        // A page that only borrows this machine's address has no credentials for it.
        let caller = parts.extensions.get::<access::Caller>();
        match caller.and_then(access::Caller::principal) {
            Some(principal) if !principal.is_anonymous => Ok(()),
            _ => origin::check_name(&parts.headers, self.broker.identity()),
        }
    }
}
