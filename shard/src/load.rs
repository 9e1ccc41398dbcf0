//! How hard a shard works, and whether it keeps moving.

use std::time::Duration;

use crate::Durations;
use crate::backend::with_core;

#[derive(Clone, Debug, Default)]
pub struct Load {
    /// Each stretch for which tasks ran between two looks at I/O. Their sum is its busy time.
    pub runs: Durations,
    pub tasks: usize,
    /// Tasks that are ready, and wait for the core.
    pub foreground_queue: usize,
    pub background_queue: usize,
    pub wakes_from_other_threads: u64,
}

/// Of the calling shard. In a simulation, where computing takes no time, it is all zero.
pub fn load() -> Load {
    with_core(|core| core.scheduler.load()).unwrap_or_default()
}

/// The times that a shard had work and finished no task's turn. One under 10 ms is never counted,
/// and one over 30 ms always.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stalls {
    pub count: u64,
    /// It includes a stall that has not ended.
    pub time: Duration,
}
