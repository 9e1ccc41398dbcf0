//! Errors as Pulsar's tools read them: a status, and a JSON body with a `reason`.

use axum::Json;
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use geminga_broker::BrokerError;
use serde_json::{Value, json};

pub(crate) type Reply<T = Value> = Result<Json<T>, ApiError>;
/// An answer without a body.
pub(crate) type Done = Result<StatusCode, ApiError>;

pub struct ApiError {
    pub status: StatusCode,
    pub reason: String,
}

impl ApiError {
    pub fn new(status: StatusCode, reason: impl ToString) -> Self {
        Self {
            status,
            reason: reason.to_string(),
        }
    }

    pub fn unsupported(method: &Method, path: &str) -> Self {
        Self::new(
            StatusCode::METHOD_NOT_ALLOWED,
            format!("Geminga does not support {method} {path}"),
        )
    }
}

impl From<BrokerError> for ApiError {
    fn from(error: BrokerError) -> Self {
        let status = match error {
            BrokerError::NoTenant(_)
            | BrokerError::NoNamespace(_)
            | BrokerError::NoTopic(_)
            | BrokerError::NoSubscription(_)
            | BrokerError::NoTransaction(_)
            | BrokerError::Missing(_) => StatusCode::NOT_FOUND,
            BrokerError::Exists(_)
            | BrokerError::Conflict(_)
            | BrokerError::TxnStatus(_)
            | BrokerError::TxnConflict(_)
            | BrokerError::IncompatibleSchema(_) => StatusCode::CONFLICT,
            BrokerError::Forbidden(_) => StatusCode::FORBIDDEN,
            BrokerError::Malformed(_) => StatusCode::BAD_REQUEST,
            BrokerError::InvalidSchema(_) => StatusCode::UNPROCESSABLE_ENTITY,
            BrokerError::SubscriptionInUse
            | BrokerError::Terminated
            | BrokerError::InvalidName(_)
            | BrokerError::NotAllowed(_) => StatusCode::PRECONDITION_FAILED,
            BrokerError::Unsupported(_) | BrokerError::Inapplicable(_) => {
                StatusCode::METHOD_NOT_ALLOWED
            }
            BrokerError::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            BrokerError::NotReady(_)
            | BrokerError::Offloaded(_)
            | BrokerError::NoCoordinator(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, error)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({ "reason": self.reason }))).into_response()
    }
}
