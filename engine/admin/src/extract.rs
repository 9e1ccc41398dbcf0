//! Reads names, queries and bodies out of requests, with every refusal in Pulsar's form.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, header};
use geminga_broker::{BrokerError, Domain, Level, NamespaceName, TenantName, TopicName};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::ApiError;

/// Several times the largest record that a request can create.
pub(crate) const BODY_BYTES_MAX: usize = 256 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize)]
struct Segments {
    domain: Option<String>,
    tenant: String,
    namespace: String,
    topic: Option<String>,
}

/// The namespace that the path names, and the domain of its topics.
pub(crate) struct Scope {
    pub namespace: NamespaceName,
    pub domain: Domain,
    topic: Option<String>,
}

impl Scope {
    pub fn topic(&self, local: &str) -> Result<TopicName, BrokerError> {
        TopicName::in_domain(self.domain, &self.namespace, local)
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Scope {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let path: Segments = path(parts, state).await?;
        let domain = match path.domain.as_deref() {
            None | Some("persistent") => Domain::Persistent,
            Some("non-persistent") => Domain::NonPersistent,
            Some(_) => return Err(ApiError::unsupported(&parts.method, parts.uri.path())),
        };
        let namespace = NamespaceName::new(&path.tenant, &path.namespace)?;
        Ok(Self {
            namespace,
            domain,
            topic: path.topic.map(|topic| with_spaces(topic, parts.uri.path())),
        })
    }
}

/// Java's tools write a space in a topic's name as `+`, and a plus as `%2B`. No earlier part of a
/// path can have a plus, so the first that decodes to `topic` is its own.
fn with_spaces(topic: String, path: &str) -> String {
    let decoded = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    match path.split('/').find(|part| decoded(part) == topic) {
        Some(part) => decoded(&part.replace('+', " ")),
        None => topic,
    }
}

/// The one variable part of a path.
pub(crate) struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        path(parts, state).await.map(Self)
    }
}

pub(crate) struct Tenant(pub TenantName);

impl<S: Send + Sync> FromRequestParts<S> for Tenant {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let name: String = path(parts, state).await?;
        Ok(Self(TenantName::new(&name)?))
    }
}

/// The variable parts of a path.
pub(crate) struct Path<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        path(parts, state).await.map(Self)
    }
}

pub(crate) async fn path<T: DeserializeOwned + Send>(
    parts: &mut Parts,
    state: &(impl Send + Sync),
) -> Result<T, ApiError> {
    match axum::extract::Path::from_request_parts(parts, state).await {
        Ok(path) => Ok(path.0),
        Err(rejection) => Err(ApiError::new(rejection.status(), rejection.body_text())),
    }
}

pub(crate) struct Topic(pub TopicName);

impl<S: Send + Sync> FromRequestParts<S> for Topic {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let scope = Scope::from_request_parts(parts, state).await?;
        Ok(Self(
            scope.topic(scope.topic.as_deref().unwrap_or_default())?,
        ))
    }
}

/// The topic, or else the namespace, or else the tenant, that the path names.
pub(crate) async fn level(parts: &mut Parts) -> Result<Level, ApiError> {
    let named: BTreeMap<String, String> = path(parts, &()).await?;
    Ok(if named.contains_key("topic") {
        Level::Topic(Topic::from_request_parts(parts, &()).await?.0)
    } else if named.contains_key("namespace") {
        Level::Namespace(Scope::from_request_parts(parts, &()).await?.namespace)
    } else {
        Level::Tenant(TenantName::new(
            named.get("tenant").map_or("", String::as_str),
        )?)
    })
}

/// What the client dialled, by its `Host` header.
pub(crate) fn authority(headers: &HeaderMap) -> Option<Authority> {
    Authority::try_from(headers.get(header::HOST)?.as_bytes()).ok()
}

/// The query of a request to delete something. As in Pulsar 4, schemas go with their topic whatever
/// `deleteSchema` says.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Deletion {
    pub force: bool,
}

pub(crate) struct Query<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        match axum::extract::Query::try_from_uri(&parts.uri) {
            Ok(query) => Ok(Self(query.0)),
            Err(rejection) => Err(ApiError::new(rejection.status(), rejection.body_text())),
        }
    }
}

/// A JSON body, or `None` for an empty one or `null`. Tools disagree on the content type, so it is not read.
pub(crate) struct Body<T>(pub Option<T>);

impl<T> Body<T> {
    pub fn required(self) -> Result<T, BrokerError> {
        self.0
            .ok_or_else(|| BrokerError::Malformed("The request needs a body".into()))
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        match bytes(request).await?.trim_ascii() {
            [] => Ok(Self(None)),
            json => crate::json::parse(json).map(Self).map_err(|error| {
                ApiError::new(
                    StatusCode::BAD_REQUEST,
                    format!("The body is not valid: {error}"),
                )
            }),
        }
    }
}

pub(crate) async fn bytes(request: Request) -> Result<Bytes, ApiError> {
    let too_slow = |_| {
        ApiError::new(
            StatusCode::REQUEST_TIMEOUT,
            "The body did not arrive in time",
        )
    };
    tokio::time::timeout(BODY_TIMEOUT, Bytes::from_request(request, &()))
        .await
        .map_err(too_slow)?
        .map_err(|rejection| ApiError::new(rejection.status(), rejection.body_text()))
}
