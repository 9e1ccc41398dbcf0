//! What can go wrong for a client.

use std::time::Duration;

use super::MessageId;
use crate::pulsar::compression::CompressionError;
use crate::pulsar::message::MessageError;
use crate::pulsar::proto::ServerError;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ClientError {
    #[error("cannot use the URL {url:?}: {reason}")]
    BadUrl { url: String, reason: &'static str },
    #[error("cannot connect to {address}: {reason}")]
    Connect { address: String, reason: String },
    #[error("TLS with {address} failed: {reason}")]
    Tls { address: String, reason: String },
    /// The source of a token had none to give.
    #[error("{0}")]
    NoCredentials(String),
    /// What was sent and not yet confirmed may or may not have taken effect.
    #[error("lost the connection to {address}: {reason}")]
    Disconnected { address: String, reason: String },
    /// What was asked may still take effect.
    #[error("the broker did not answer {command} within {after:?}")]
    TimedOut {
        command: &'static str,
        after: Duration,
    },
    /// The message is the broker's own text, so it is shown quoted.
    #[error("{}the broker refused with {}: {message:?}", meaning(*code), code.as_str_name())]
    Refused { code: ServerError, message: String },
    /// The topic is moving, or its broker is stopping or out of space. Open it again.
    #[error("the broker closed this producer or consumer")]
    ClosedByBroker,
    #[error("this side has closed the connection, producer or consumer")]
    Closed,
    #[error("the broker broke the protocol: {0}")]
    Protocol(String),
    /// Take a receipt, then send again.
    #[error("the producer has as many sends outstanding as it may")]
    WindowFull,
    /// Nothing was sent, and the producer goes on.
    #[error("a message of {bytes} bytes is over the broker's limit of {bytes_max}")]
    TooLarge { bytes: usize, bytes_max: usize },
    /// In the place of one receipt, with the broker's reason. The producer goes on.
    #[error("the broker rejected the message: {0:?}")]
    Rejected(String),
    /// The entry is skipped unacknowledged, and the consumer goes on.
    #[error("entry {id} is unreadable: {cause}")]
    BadEntry { id: MessageId, cause: MessageError },
    /// The entry is skipped unacknowledged, and the consumer goes on.
    #[error("cannot decompress entry {id}: {cause}")]
    BadCompression {
        id: MessageId,
        cause: CompressionError,
    },
    /// The entry is skipped unacknowledged, and the consumer goes on.
    #[error("entry {id} is {form}, which this client cannot read")]
    UnsupportedEntry { id: MessageId, form: &'static str },
}

fn meaning(code: ServerError) -> &'static str {
    match code {
        ServerError::AuthenticationError => "not authenticated: ",
        ServerError::AuthorizationError => "not authorized: ",
        _ => "",
    }
}

impl ClientError {
    /// Whether the broker refused the credentials, or what their role asked for.
    pub fn is_denial(&self) -> bool {
        use ServerError::{AuthenticationError, AuthorizationError};
        matches!(self.code(), Some(AuthenticationError | AuthorizationError))
    }

    /// The broker's error code, if this is a refusal.
    pub fn code(&self) -> Option<ServerError> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub(super) fn refused(code: ServerError, message: &str) -> Self {
        Self::Refused {
            code,
            message: message.to_owned(),
        }
    }

    pub(super) fn unexpected(command: &crate::pulsar::Command) -> Self {
        Self::Protocol(format!("it sent an unexpected {}", command.name()))
    }
}
