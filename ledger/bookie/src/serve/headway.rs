//! How much a shard reads at once, which depends on whether producers are waiting for its journal.
//!
//! A write queues behind the reads that the device already has, and a producer behind the work
//! that finished reads make for the core. So beside appends, reads keep to a small multiple of what
//! the journal writes at a time, and heavier appends let more of them through.

use std::cell::Cell;
use std::time::Duration;

use geminga_journal::block;
use geminga_shard::time::Instant;
use geminga_shard::{Budget, Charge};

use crate::Config;

/// Producers count as present for this long after a batch of theirs.
const PRESENT_FOR: Duration = Duration::from_secs(1);
/// Reads in flight may come to this many of the journal's batches.
const BATCHES_READ: usize = 4;
/// The mean size of a batch follows about this many, so one burst does not let reads loose.
const BATCHES_AVERAGED: usize = 16;
/// A request, however small, costs the device and the core about this much.
const REQUEST_BYTES: usize = 32 << 10;

/// What a read counts as beside appends.
pub(super) fn cost(read_bytes: usize) -> usize {
    read_bytes.max(REQUEST_BYTES)
}

pub(super) struct Headway {
    in_flight: Budget,
    beside_appends_bytes: usize,
    last_append: Cell<Option<Instant>>,
    mean_batch_bytes: Cell<usize>,
}

impl Headway {
    pub fn new(config: &Config) -> Self {
        Self {
            in_flight: Budget::new(config.read_bytes_in_flight.as_u64() as usize),
            beside_appends_bytes: config.read_bytes_beside_appends.as_u64() as usize,
            last_append: Cell::new(None),
            mean_batch_bytes: Cell::new(0),
        }
    }

    /// For a batch with messages in it. Cursors do not count, or a consumer would slow itself.
    pub fn note_appends(&self, batch_blocks: u32, now: Instant) {
        let bytes = batch_blocks as usize * block::BYTES;
        (self.mean_batch_bytes)
            .update(|mean| (mean * (BATCHES_AVERAGED - 1) + bytes) / BATCHES_AVERAGED);
        self.last_append.set(Some(now));
    }

    fn has_producers(&self) -> bool {
        (self.last_append.get()).is_some_and(|last| last.elapsed() < PRESENT_FOR)
    }

    /// What may be in flight now, if that is less than usual.
    pub fn narrowed_bytes(&self) -> Option<usize> {
        let bytes = (BATCHES_READ * self.mean_batch_bytes.get()).max(self.beside_appends_bytes);
        (bytes < self.in_flight.limit() && self.has_producers()).then_some(bytes)
    }

    /// Waits for a turn at the device. Hold the charge for as long as the I/O's memory.
    pub async fn admit(&self, bytes: usize) -> Charge {
        // Direct-I/O memory comes in powers of two.
        let memory = bytes.next_power_of_two();
        let weight = self.narrowed_bytes().map_or(0, |narrowed| {
            let share = cost(bytes).min(narrowed) as u64;
            (share * self.in_flight.limit() as u64 / narrowed as u64) as usize
        });
        self.in_flight.acquire(memory.max(weight)).await
    }
}
