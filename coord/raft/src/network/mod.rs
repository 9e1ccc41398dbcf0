//! The Raft service: what the members of a group, and the nodes that are to be, say to each other.
//!
//! A connection has one request open at a time. Heartbeats, entries and snapshots each take their
//! own, so none waits behind another. The messages are in `messages.fbs`.

#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod link;
mod messages;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod messages_generated;
mod receipts;
mod transport;

use std::io;
use std::time::Duration;

use geminga_coord::RecordError;
use geminga_netproto::link::LinkError;
use geminga_netproto::peer::PeerError;

pub(crate) use self::link::{Caller, Link};
pub(crate) use self::messages::{Envelope, Request, Response, Standing};
pub(crate) use self::transport::Network;

/// Twice the largest piece of a snapshot, which is larger than any run of entries.
pub(crate) const FRAME_BYTES_MAX: usize = 8 << 20;

/// The serving end closes a connection that has been unused for this long.
pub(crate) const IDLE_MAX: Duration = Duration::from_secs(120);

/// Why a request got no answer, or a connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Broken {
    #[error(transparent)]
    Dial(#[from] PeerError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a message is damaged: {0}")]
    Damaged(#[from] flatbuffers::InvalidFlatbuffer),
    #[error(transparent)]
    Entry(#[from] RecordError),
    #[error("a message makes no sense there")]
    Unexpected,
    #[error("it does not answer")]
    Silent,
    #[error("{0}")]
    Refused(String),
}

impl Broken {
    /// Whether the host is up and says that nothing listens there. Unlike silence, no load
    /// causes that.
    pub(crate) fn is_port_closed(&self) -> bool {
        let refused = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        matches!(self, Self::Dial(PeerError::Io(error)) if refused(error))
    }
}
