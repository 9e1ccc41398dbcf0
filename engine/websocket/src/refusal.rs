//! Why a session, or one of its producers or consumers, could not be opened.

use geminga_broker::BrokerError;
use geminga_netproto::client::{ClientError, ServerError};
use tungstenite::http::StatusCode;

#[derive(Debug)]
pub struct Refusal {
    /// As Pulsar answers the handshake.
    pub status: StatusCode,
    pub reason: String,
    /// Whether it may pass by itself.
    pub(crate) is_passing: bool,
}

impl Refusal {
    pub(crate) fn invalid(reason: impl ToString) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            reason: reason.to_string(),
            is_passing: false,
        }
    }

    pub(crate) fn unavailable(reason: impl ToString) -> Self {
        Self {
            status: StatusCode::SERVICE_UNAVAILABLE,
            reason: reason.to_string(),
            is_passing: true,
        }
    }
}

/// Only names are checked here rather than by a broker.
impl From<BrokerError> for Refusal {
    fn from(error: BrokerError) -> Self {
        Self::invalid(error)
    }
}

impl From<ClientError> for Refusal {
    fn from(error: ClientError) -> Self {
        use ServerError::*;
        let (code, reason) = match error {
            ClientError::Refused { code, message } => (code, message),
            other => return Self::unavailable(other),
        };
        let (status, is_passing) = match code {
            AuthenticationError => (StatusCode::UNAUTHORIZED, false),
            AuthorizationError => (StatusCode::FORBIDDEN, false),
            TopicNotFound | SubscriptionNotFound => (StatusCode::NOT_FOUND, false),
            NotAllowedError | InvalidTopicName => (StatusCode::BAD_REQUEST, false),
            ProducerBusy | ConsumerBusy => (StatusCode::CONFLICT, true),
            ProducerFenced | IncompatibleSchema | ConsumerAssignError => {
                (StatusCode::CONFLICT, false)
            }
            TooManyRequests => (StatusCode::TOO_MANY_REQUESTS, true),
            TopicTerminatedError | ProducerBlockedQuotaExceededException => {
                (StatusCode::SERVICE_UNAVAILABLE, false)
            }
            _ => (StatusCode::SERVICE_UNAVAILABLE, true),
        };
        Self {
            status,
            reason,
            is_passing,
        }
    }
}
