//! How the client replicates, and how long it bears with a bookie.

use std::time::Duration;

use crate::Quorum;

#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// For logs that are given no other.
    pub quorum: Quorum,
    /// How long to wait for a bookie that others can stand in for: before a read asks another, and
    /// before opening or recovering a ledger goes on without it.
    pub grace: Duration,
    /// A member that confirms nothing for this long has failed. A writer that cannot replace it
    /// and cannot do without it gives up after three times as long.
    pub add_timeout: Duration,
    /// How many more bytes may wait for one member of an ensemble than for its fastest, before
    /// the writer stops sending to it. From half as many, it slows down for that member.
    pub lag_bytes_max: usize,
}

impl Config {
    pub fn new(quorum: Quorum) -> Self {
        Self {
            quorum,
            grace: Duration::from_millis(100),
            add_timeout: Duration::from_secs(3),
            lag_bytes_max: 16 << 20,
        }
    }
}
