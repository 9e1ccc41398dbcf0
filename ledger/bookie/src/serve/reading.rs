//! What a bookie measures of its work and its disks.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use geminga_journal::Activity;
use geminga_shard::Durations;

use super::{Answer, Bookie};
use crate::BookieId;

/// The adds or the reads of one shard since its start, counted in entries.
#[derive(Clone, Debug, Default)]
pub struct Requests {
    pub served: Durations,
    pub failed: Durations,
    /// The payloads of those served.
    pub bytes: u64,
}

impl Requests {
    /// As in BookKeeper, a read that finds nothing has failed.
    pub(super) fn note_read(&mut self, answer: &Answer, took: Duration) {
        let Answer::Found(entries) = answer else {
            return self.failed.record(took, 1);
        };
        self.served.record(took, entries.len() as u64);
        self.bytes += entries
            .iter()
            .map(|it| it.payload.len() as u64)
            .sum::<u64>();
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    /// The device's size, or `storage.capacity_bytes` if that is less.
    pub capacity_bytes: u64,
    /// Above the reserve.
    pub free_bytes: u64,
}

/// One shard's bookie at one moment. From `is_full` on it is the same for all shards.
#[derive(Clone, Debug)]
pub struct Reading {
    /// From being accepted to being durable.
    pub adds: Requests,
    pub reads: Requests,
    pub journal: Activity,
    pub is_full: bool,
    pub in_limbo: bool,
    pub id: BookieId,
    /// The journal's directory, and then the ledgers' if that is another.
    pub spaces: Vec<Space>,
}

impl Bookie {
    /// It costs no I/O.
    pub fn reading(&self) -> Reading {
        let core = &self.0;
        let spaces = core.site.rooms.iter().map(|room| Space {
            capacity_bytes: room.capacity_bytes,
            free_bytes: room.free_bytes.load(Relaxed),
        });
        Reading {
            adds: core.adds.borrow().clone(),
            reads: core.reads.borrow().clone(),
            journal: core.writer.borrow().activity(),
            is_full: self.is_full(),
            in_limbo: self.limbo().is_some(),
            id: self.id(),
            spaces: spaces.collect(),
        }
    }
}
