//! One node's store, served to the others on its peer port.
//!
//! A client keeps one connection and pipelines its requests; responses come in any order. The
//! server keeps nothing for a connection but its watches, so leases outlive a reconnection. The
//! messages are in `messages.fbs`. There is one copy of the data: while its node is down, so is
//! the store.

mod client;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod messages;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod messages_generated;
mod replica;
mod server;

pub use client::connect;
pub use replica::{
    CHANGE_TIME_MAX, Changes, Declined, GroupId, Member, MemberId, Replica, Reply, Report, State,
    Write, WriteId, Written,
};
pub use server::serve;

use crate::TXN_BYTES_MAX;

/// A page ends with the row that takes it past this.
pub const PAGE_BYTES: usize = 1 << 20;

/// Room for a full page and the largest row, or for the largest transaction.
const FRAME_BYTES_MAX: usize = 2 * PAGE_BYTES + TXN_BYTES_MAX;

/// Either side takes no more work while it has this many requests open, or this much unsent.
const REQUESTS_MAX: usize = 256;
const UNSENT_BYTES_MAX: usize = 1 << 20;

/// Why a connection cannot go on.
#[derive(Debug, thiserror::Error)]
enum Broken {
    #[error(transparent)]
    Link(#[from] geminga_netproto::link::LinkError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("a message is damaged: {0}")]
    Damaged(#[from] flatbuffers::InvalidFlatbuffer),
    #[error("a message is of a kind that does not belong there")]
    Unexpected,
    #[error("the other side has fallen silent")]
    Silent,
}
