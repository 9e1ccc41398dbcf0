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

use std::time::Duration;

pub(crate) use self::link::{Caller, Link};
pub(crate) use self::messages::{Envelope, Request, Response, Standing};
pub(crate) use self::transport::Network;

/// Twice the largest piece of a snapshot, which is larger than any run of entries.
pub(crate) const FRAME_BYTES_MAX: usize = 8 << 20;

/// The serving end closes a connection that has been unused for this long.
pub(crate) const IDLE_MAX: Duration = Duration::from_secs(120);
