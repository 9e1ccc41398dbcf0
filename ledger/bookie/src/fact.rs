//! What bookies and writers show to a simulation, which checks the invariants of replication on it.

use geminga_shard::time::Instant;

use crate::{BookieId, EntryHeader, EntryId, LedgerId};

#[derive(Clone, Copy, Debug)]
pub enum Fact {
    /// A writer has made this entry.
    Sent(EntryHeader),
    /// A writer has reported this many entries as confirmed.
    Confirmed(LedgerId, u64),
    /// A bookie has admitted a writer that asked at that time.
    Admitted(BookieId, LedgerId, Instant),
    /// A bookie has accepted an ordinary add.
    Accepted(BookieId, LedgerId),
    /// A bookie has confirmed this entry, or returned it to a reader.
    Holds(BookieId, EntryHeader),
    Fenced(BookieId, LedgerId),
    /// A bookie has answered "absent" to a read that began at that time.
    Denied(BookieId, LedgerId, EntryId, Instant),
    /// A bookie has answered "absent" or "suspect".
    Missed(BookieId, LedgerId, EntryId),
    Deleted(BookieId, LedgerId),
}

/// The mover has replaced a segment for no other reason than to put it in ledger order.
#[derive(Clone, Copy, Debug)]
pub struct Reordered;
