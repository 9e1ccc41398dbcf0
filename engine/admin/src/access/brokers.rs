//! How a broker shows another that a request is its own.
//!
//! It signs the request with a secret from the metadata store, which only nodes can read. So the
//! secret never crosses the HTTP port, and an overheard request is good for nothing else.

use std::time::Duration;

use axum::http::request::Parts;
use axum::http::uri::PathAndQuery;
use axum::http::{HeaderName, Method};
use base64::prelude::{BASE64_STANDARD, Engine};
use geminga_broker::{BrokerError, BrokerHandle};
use geminga_shard::time;
use ring::hmac::{self, HMAC_SHA256, Key};
use ring::rand::{self, SystemRandom};
use tokio::sync::OnceCell;

use super::unauthenticated;
use crate::error::ApiError;

const HEADER: HeaderName = HeaderName::from_static("x-geminga-broker");

/// How far two brokers' clocks may be apart, the time that a request takes included.
const AGE_MAX: Duration = Duration::from_secs(60);

pub(crate) struct Brokers {
    pub(super) own: BrokerHandle,
    key: OnceCell<Key>,
}

fn signed_text(time_ms: u64, method: &Method, target: &str) -> String {
    format!("{time_ms} {method} {target}")
}

impl Brokers {
    pub fn new(own: BrokerHandle) -> Self {
        Self {
            own,
            key: OnceCell::new(),
        }
    }

    async fn key(&self) -> Result<&Key, BrokerError> {
        let fetch = async || {
            let offer = rand::generate::<[u8; 32]>(&SystemRandom::new());
            let offer = offer.map_err(|_| BrokerError::NotReady("There is no randomness"))?;
            let secret = self.own.brokers_secret(offer.expose().into()).await?;
            Ok(Key::new(HMAC_SHA256, &secret))
        };
        self.key.get_or_try_init(fetch).await
    }

    /// The header for a request to `target`, a path with its query. An open cluster needs none.
    pub async fn sign(
        &self,
        method: &Method,
        target: &str,
    ) -> Result<Option<(HeaderName, String)>, BrokerError> {
        if self.own.identity().authenticator.is_none() {
            return Ok(None);
        }
        let (key, now_ms) = (self.key().await?, time::wall_ms());
        let tag = hmac::sign(key, signed_text(now_ms, method, target).as_bytes());
        let value = format!("{now_ms} {}", BASE64_STANDARD.encode(tag));
        Ok(Some((HEADER, value)))
    }

    /// False if the request does not claim to be a broker's, and an error if it does so wrongly.
    pub(super) async fn has_signed(&self, request: &Parts) -> Result<bool, ApiError> {
        let Some(value) = request.headers.get(HEADER) else {
            return Ok(false);
        };
        let key = self.key().await?;
        let signed_at = || {
            let (time_ms, tag) = value.to_str().ok()?.split_once(' ')?;
            let (time_ms, tag) = (time_ms.parse().ok()?, BASE64_STANDARD.decode(tag).ok()?);
            let target = request.uri.path_and_query().map(PathAndQuery::as_str)?;
            let text = signed_text(time_ms, &request.method, target);
            let verified = hmac::verify(key, text.as_bytes(), &tag);
            verified.ok().map(|()| time_ms)
        };
        match signed_at().map(|at| Duration::from_millis(time::wall_ms().abs_diff(at))) {
            Some(age) if age <= AGE_MAX => Ok(true),
            Some(_) => Err(unauthenticated(
                "The brokers' clocks are over a minute apart",
            )),
            None => Err(unauthenticated("The broker's signature is not valid")),
        }
    }
}
