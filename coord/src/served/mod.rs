//! The store of the `coord` role, as its members serve it on their peer ports.
//!
//! A client keeps one connection, to the leader, and pipelines its requests; responses come in any
//! order. The server keeps nothing for a connection but its watches. When the leader changes, the
//! client sends the next one all that is open: a write has an id by which it is applied once, and a
//! watch goes on from the revision that it had reached. The messages are in `messages.fbs`.

mod client;
mod driver;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod messages;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod messages_generated;
mod replica;
mod search;
mod server;

pub use client::{Client, Survey, connect};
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

/// How often either side reads its connection before it turns to other work.
const FILLS_MAX: usize = 32;

const WATCHES_MAX: usize = 256;

fn blame(address: &str, reason: impl std::fmt::Display) -> String {
    format!("the coord node at {address}: {reason}")
}
