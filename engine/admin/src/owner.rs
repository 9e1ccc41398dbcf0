//! Requests that only a topic's owner can answer: sending the client there, or asking in its place.

use std::time::Duration;

use axum::body::{Body, to_bytes};
use axum::extract::FromRequestParts;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, Request, Uri, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{BoxError, Extension};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use geminga_broker::{BrokerError, Member, Owner, TopicName};
use geminga_netproto::peer::Credentials;
use geminga_netproto::tls::Scheme;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Api;
use crate::error::ApiError;
use crate::extract::Topic;
use crate::forward::Redirected;
use crate::server::Secured;

/// Marks a request that another broker has sent here.
const REDIRECTED: &str = "authoritative=true";

const PARTITIONS_AT_ONCE: usize = 32;
const ASK_TIMEOUT: Duration = Duration::from_secs(20);
const ANSWER_BYTES_MAX: usize = 256 << 20;
const UNANSWERED: BrokerError = BrokerError::NotReady("The topic's broker did not answer");
const NO_HTTPS: BrokerError = BrokerError::NotReady("The topic's broker has no HTTPS port");

/// The topic that the path names. If another broker owns it, the request is redirected instead.
pub(crate) struct OwnTopic(pub TopicName);

impl FromRequestParts<Api> for OwnTopic {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, Response> {
        let Topic(topic) = Topic::from_request_parts(parts, api)
            .await
            .map_err(IntoResponse::into_response)?;
        let redirected = pairs(&parts.uri).any(|pair| pair == REDIRECTED);
        match api.broker.find_owner(topic.clone(), redirected).await {
            Ok(Owner::Here) => Ok(Self(topic)),
            Ok(Owner::Elsewhere(owner)) => {
                let kept = pairs(&parts.uri).filter(|pair| !pair.starts_with("authoritative="));
                let query: Vec<_> = kept.chain([REDIRECTED]).collect();
                // A proxy goes by the host and the first port, and chooses the scheme itself.
                let scheme = match parts.extensions.get::<Secured>() {
                    Some(secured) if !secured.is_proxy => Scheme::Tls,
                    _ => Scheme::Plain,
                };
                let base = owner.http_ports().http_url_for(scheme, owner.host());
                let target = format!("{}?{}", parts.uri.path(), query.join("&"));
                let answer = (base.ok_or_else(|| ApiError::from(NO_HTTPS)))
                    .map(|base| Redirect::temporary(&format!("{base}{target}")));
                let api = api.clone();
                Err((Extension(Redirected { api, owner, target }), answer).into_response())
            }
            Err(error) => Err(ApiError::from(error).into_response()),
        }
    }
}

fn pairs(uri: &Uri) -> impl Iterator<Item = &str> {
    uri.query().into_iter().flat_map(|query| query.split('&'))
}

/// How to ask another broker for what a handler does with a topic of its own.
#[derive(Clone)]
pub(crate) struct Call {
    method: Method,
    route: String,
    headers: HeaderMap,
    body: Vec<u8>,
}

impl Call {
    /// `route` follows the topic's path: `/stats`, say, or `?force=true`. Names in it are [`encoded`].
    pub fn new(method: Method, route: impl Into<String>) -> Self {
        Self {
            method,
            route: route.into(),
            headers: HeaderMap::new(),
            body: Vec::new(),
        }
    }

    pub fn with_body(self, json: &Value) -> Self {
        self.with_bytes(json.to_string().into_bytes())
    }

    pub fn with_headers(self, headers: HeaderMap) -> Self {
        Self { headers, ..self }
    }

    pub fn with_bytes(self, body: Vec<u8>) -> Self {
        Self { body, ..self }
    }
}

pub(crate) fn encoded(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

/// Does `here` with a plain topic or one partition, or has its owner answer `call`.
pub(crate) async fn at_owner<T: DeserializeOwned, F: Future<Output = Result<T, BrokerError>>>(
    api: &Api,
    topic: TopicName,
    call: &Call,
    here: impl FnOnce(TopicName) -> F,
) -> Result<T, ApiError> {
    match api.broker.find_owner(topic.clone(), false).await? {
        Owner::Here => Ok(here(topic).await?),
        Owner::Elsewhere(owner) => ask(api, &owner, &topic, call.clone()).await,
    }
}

/// The same for each of a topic's `partitions`, in their order, or for the topic itself if it has none.
pub(crate) async fn at_owners<T: DeserializeOwned, F: Future<Output = Result<T, BrokerError>>>(
    api: &Api,
    topic: &TopicName,
    partitions: u32,
    call: &Call,
    here: impl Fn(TopicName) -> F,
) -> Result<Vec<T>, ApiError> {
    each_partition(topic, partitions, |part| at_owner(api, part, call, &here)).await
}

/// Works on several partitions at a time, and ends at the first error.
pub(crate) async fn each_partition<T, F: Future<Output = Result<T, ApiError>>>(
    topic: &TopicName,
    partitions: u32,
    work: impl Fn(TopicName) -> F,
) -> Result<Vec<T>, ApiError> {
    let parts = topic.parts(partitions).map(work);
    futures::stream::iter(parts)
        .buffered(PARTITIONS_AT_ONCE)
        .try_collect()
        .await
}

async fn ask<T: DeserializeOwned>(
    api: &Api,
    owner: &Member,
    topic: &TopicName,
    call: Call,
) -> Result<T, ApiError> {
    let (domain, namespace) = (topic.domain(), topic.namespace());
    let name = encoded(topic.local_name());
    let route = format!("/admin/v2/{domain}/{namespace}/{name}{}", call.route);
    ask_broker(api, owner, Call { route, ..call }).await
}

/// Here the call's route is a whole path.
pub(crate) async fn ask_broker<T: DeserializeOwned>(
    api: &Api,
    owner: &Member,
    call: Call,
) -> Result<T, ApiError> {
    let joint = if call.route.contains('?') { '&' } else { '?' };
    let route = format!("{}{joint}{REDIRECTED}", call.route);
    // A redirect is not followed: the topic is moving, and the client may as well try again.
    let answer = relay(api, owner, Call { route, ..call }).await?;
    let (status, body) = (answer.status(), answer.into_body());
    let json: &[u8] = if body.is_empty() { b"null" } else { &body };
    if status.is_success() {
        return Ok(serde_json::from_slice(json).map_err(|_| UNANSWERED)?);
    }
    let refusal: Value = serde_json::from_slice(json).map_err(|_| UNANSWERED)?;
    Err(ApiError::new(
        status,
        refusal["reason"].as_str().ok_or(UNANSWERED)?,
    ))
}

/// Makes the call exactly as it is, and gives the whole answer.
pub(crate) async fn relay(
    api: &Api,
    owner: &Member,
    call: Call,
) -> Result<Response<Bytes>, BrokerError> {
    let (broker, target) = (&owner.http_address, call.route);
    let request = Request::builder().method(call.method).uri(&target);
    let request = (call.headers.iter()).fold(request, |it, (name, value)| it.header(name, value));
    let request = request.header(header::HOST, &**broker);
    let asked = async { send(api, owner, request.body(Body::from(call.body))?).await };
    let answer = tokio::time::timeout(ASK_TIMEOUT, asked).await;
    (answer.unwrap_or_else(|late| Err(late.into()))).map_err(|error| {
        tracing::warn!(%broker, target, "another broker did not answer: {error}");
        UNANSWERED
    })
}

async fn send(
    api: &Api,
    owner: &Member,
    request: Request<Body>,
) -> Result<Response<Bytes>, BoxError> {
    let credentials = api.broker.identity().node_credentials.as_ref();
    let mut sender = crate::dial(owner, credentials.map(Credentials::connector)).await?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    let body = to_bytes(Body::new(body), ANSWER_BYTES_MAX).await?;
    Ok(Response::from_parts(head, body))
}
