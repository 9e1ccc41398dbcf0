//! The names, numbers and message ids in requests about subscriptions.

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use geminga_broker::subscription::{MessageId, Properties};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use crate::Api;
use crate::error::ApiError;
use crate::extract::path;
use crate::owner::encoded;

/// A subscription's name. Pulsar's tools encode it as a form value, with `+` for a space, and then
/// once more as a part of the path.
pub(crate) struct Subscription(pub String);

impl Subscription {
    /// What follows a topic's path.
    pub fn route(name: &str, rest: &str) -> String {
        format!("/subscription/{}{rest}", encoded(&encoded(name)))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Subscription {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        // A bare plus has not been through Java's encoding, and stands for itself.
        let segment = raw_segment(parts, "/admin/v2/d/t/n/topic/subscription/");
        let form_value = decoded(&segment.replace('+', "%252B"))?;
        decoded(&form_value.replace('+', " ")).map(Self)
    }
}

/// A subscription's name in a route of a namespace, where it is encoded only once.
pub(super) struct SubscriptionEverywhere(pub String);

impl FromRequestParts<Api> for SubscriptionEverywhere {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &Api) -> Result<Self, ApiError> {
        let segment = raw_segment(parts, "/admin/v2/namespaces/t/n/verb/");
        // Pulsar's tools mean a space by it, and Pulsar takes it for a plus.
        if segment.contains('+') {
            let reason = "A + in this name is ambiguous; write %2B for a plus or %20 for a space";
            return Err(ApiError::new(StatusCode::BAD_REQUEST, reason));
        }
        decoded(segment).map(Self)
    }
}

/// The part of the path that follows as many slashes as `shape` has, as it was sent.
fn raw_segment<'a>(parts: &'a Parts, shape: &str) -> &'a str {
    let mut segments = parts.uri.path().split('/');
    segments.nth(shape.matches('/').count()).unwrap_or_default()
}

fn decoded(text: &str) -> Result<String, ApiError> {
    let name = percent_decode_str(text).decode_utf8();
    let refusal = |_| ApiError::new(StatusCode::BAD_REQUEST, "The name is not UTF-8");
    name.map(String::from).map_err(refusal)
}

/// The count or time at the end of a path.
#[derive(Deserialize)]
pub(super) struct Number {
    number: i64,
}

impl Number {
    pub fn or_zero(self) -> u64 {
        self.number.try_into().unwrap_or(0)
    }

    pub fn at_least(self, least: u64, what: &str) -> Result<u64, ApiError> {
        let number = u64::try_from(self.number).ok();
        number.filter(|&number| number >= least).ok_or_else(|| {
            let reason = format!("{what} must be at least {least}");
            ApiError::new(StatusCode::PRECONDITION_FAILED, reason)
        })
    }
}

impl FromRequestParts<Api> for Number {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        path(parts, api).await
    }
}

/// A message id in a body, with what Java's client adds to it. It may also be a bare `"earliest"` or
/// `"latest"`.
#[derive(Deserialize, Serialize)]
#[serde(remote = "Self", rename_all = "camelCase")]
pub(super) struct Place {
    ledger_id: i64,
    entry_id: i64,
    pub partition_index: Option<i32>,
    batch_index: Option<i32>,
    #[serde(default, alias = "isExcluded")]
    excluded: bool,
    pub properties: Option<Properties>,
}

impl<'de> Deserialize<'de> for Place {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = serde_json::Value::deserialize(deserializer)?;
        match json.as_str() {
            Some("earliest") => Ok(MessageId::EARLIEST.into()),
            Some("latest") => Ok(MessageId::LATEST.into()),
            _ => Place::deserialize(json).map_err(serde::de::Error::custom),
        }
    }
}

impl Place {
    pub fn id(&self) -> MessageId {
        MessageId {
            batch_index: self.batch_index.and_then(|index| index.try_into().ok()),
            excluded: self.excluded,
            ..MessageId::new(self.ledger_id, self.entry_id)
        }
    }

    pub fn to_json(&self) -> serde_json::Value {
        Place::serialize(self, serde_json::value::Serializer).expect("its keys are text")
    }
}

impl From<MessageId> for Place {
    fn from(id: MessageId) -> Self {
        Self {
            ledger_id: id.ledger,
            entry_id: id.entry,
            partition_index: None,
            batch_index: id.batch_index.map(u32::cast_signed),
            excluded: id.excluded,
            properties: None,
        }
    }
}
