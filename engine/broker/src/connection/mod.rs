//! Client connections, from accepting the socket to serving its commands.
//!
//! A socket is handed to the shard that its CONNECT names. There a `Session` serves the topics of
//! that shard, and a relay carries commands for any other to a `Session` on the owning shard.

mod bindings;
mod consumers;
mod credential;
mod handshake;
mod listing;
mod liveness;
mod lookup;
mod permissions;
mod producers;
mod proxied;
mod quic;
mod relay;
mod schemas;
mod seats;
mod session;
mod socket;
mod transactions;
mod transport;

use geminga_netproto::link::LinkError;
use geminga_netproto::pulsar::DecodeError;
use geminga_netproto::pulsar::proto::{CommandError, ServerError};

pub(crate) use self::handshake::accept;
pub(crate) use self::seats::RoleSeats;

/// Why a connection ended.
#[derive(Debug, thiserror::Error)]
enum Hangup {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Decode(#[from] DecodeError),
    #[error("{0} is out of place")]
    Unexpected(&'static str),
    #[error("SEND for the unknown producer {0}")]
    UnknownProducer(u64),
    #[error("{0}")]
    Unauthenticated(String),
    /// The client is to try again.
    #[error("{0}")]
    NotNow(String),
    #[error("the client {0}")]
    Stalled(&'static str),
    #[error("the shard that served its topics hung up")]
    Relay,
    #[error("one of its transaction coordinators cannot be served here")]
    CoordinatorGone,
    #[error("the server is stopping")]
    Stopping,
}

impl Hangup {
    /// What the client is told, if this is a refusal to serve it.
    fn refusal(&self) -> Option<CommandError> {
        let code = match self {
            Self::Unauthenticated(_) => ServerError::AuthenticationError,
            Self::NotNow(_) => ServerError::ServiceNotReady,
            _ => return None,
        };
        Some(CommandError {
            request_id: crate::outbox::UNASKED,
            error: code.into(),
            message: self.to_string(),
        })
    }

    fn log(&self, client: std::net::SocketAddr) {
        match self {
            Self::Link(LinkError::Closed | LinkError::Io(_)) | Self::Relay | Self::Stopping => {
                tracing::debug!(%client, "disconnected: {self}");
            }
            _ => tracing::info!(%client, "disconnected: {self}"),
        }
    }
}
