//! Why a handshake gave no connection.

use std::io;

use super::HANDSHAKE_TIME_MAX;
use crate::link::LinkError;
use crate::tls::{self, Failure};

/// The messages leave out the address, which the caller knows.
#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    /// The name did not resolve, nothing listens there, or the connection broke.
    #[error(transparent)]
    Io(io::Error),
    #[error("the peer did not finish the handshake within {HANDSHAKE_TIME_MAX:?}")]
    TimedOut,
    /// The node is up, and will say the same until one side is changed.
    #[error("the peer refused the connection: {reason}")]
    Refused { kind: Refusal, reason: String },
    #[error("the other side does not speak Geminga's peer protocol: {0}")]
    Protocol(String),
    #[error(
        "{0}; each node needs a certificate from the cluster's CA, for the host that others dial"
    )]
    Untrusted(String),
    #[error("one node has peer.transport = tls and the other tcp; all must have the same")]
    OtherTransport,
}

/// TCP and UDP never hear each other, so all that a dialer can do is suggest this.
pub(super) fn unanswered(error: io::Error, transport: &str) -> io::Error {
    use io::ErrorKind::{ConnectionRefused, TimedOut};
    if !matches!(error.kind(), ConnectionRefused | TimedOut) {
        return error;
    }
    let message = format!(
        "{error}; if that node is up, its peer.transport is not {transport}, or its port is blocked"
    );
    io::Error::new(error.kind(), message)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    OtherCluster,
    NoCommonVersion,
    /// The node lacks the role or is another bookie, or has a reason that this release does not know.
    NotServed,
}

impl From<io::Error> for PeerError {
    fn from(error: io::Error) -> PeerError {
        match error.downcast() {
            Ok(Failure::Distrusts(why)) => {
                PeerError::Untrusted(format!("this node does not trust the peer ({why})"))
            }
            Ok(Failure::Distrusted(why)) => {
                PeerError::Untrusted(format!("the peer does not trust this node ({why})"))
            }
            Ok(Failure::NotTls) => PeerError::OtherTransport,
            Ok(Failure::Broken(why)) => PeerError::Protocol(why),
            Err(error) => PeerError::Io(error),
        }
    }
}

impl From<LinkError> for PeerError {
    fn from(error: LinkError) -> PeerError {
        match error {
            LinkError::Io(error) => error.into(),
            LinkError::Closed => PeerError::Io(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the other side closed the connection during the peer handshake",
            )),
            _ if tls::was_read_as_frame(&error) => PeerError::OtherTransport,
            LinkError::Oversize { .. } => PeerError::Protocol(error.to_string()),
        }
    }
}
