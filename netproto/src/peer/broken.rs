//! Driving an established connection until it ends, and why it did.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};

use geminga_shard::Pacer;

use super::PeerError;
use crate::link::LinkError;

/// Why a service's connection cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Broken {
    #[error(transparent)]
    Dial(#[from] PeerError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("a message is damaged: {0}")]
    Damaged(#[from] flatbuffers::InvalidFlatbuffer),
    #[error("a message makes no sense there")]
    Unexpected,
    #[error("the other side has fallen silent")]
    Silent,
    #[error("the connection is no longer needed")]
    Idle,
    /// In the service's own words.
    #[error("{0}")]
    Other(String),
}

impl Broken {
    #[cold]
    pub fn other(reason: impl ToString) -> Self {
        Self::Other(reason.to_string())
    }

    /// Whether the other side has just gone, which a server need not report. One that leaves with
    /// answers unread resets the connection, so that counts too.
    pub fn is_hang_up(&self) -> bool {
        matches!(
            self,
            Self::Link(LinkError::Closed | LinkError::Io(_)) | Self::Io(_)
        )
    }

    /// Whether the host is up and says that nothing listens there. Unlike silence, no load
    /// causes that.
    pub fn is_port_closed(&self) -> bool {
        let refused = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        matches!(self, Self::Dial(PeerError::Io(error)) if refused(error))
    }
}

/// Repeats `step`, a bounded piece of a connection's work, until it fails. Other tasks get their
/// turn in between, however busy the connection is.
pub async fn drive(mut step: impl FnMut(&mut Context<'_>) -> Poll<Result<(), Broken>>) -> Broken {
    let mut pacer = Pacer::new();
    loop {
        if let Err(broken) = poll_fn(&mut step).await {
            return broken;
        }
        pacer.pace().await;
    }
}
