//! Counts what a consumer or a subscription has done, for its statistics.

use std::cell::Cell;

use geminga_shard::time::{self, Instant};

use super::pace::Pace;
use crate::stats::{ActivityStats, Meter};

/// A meter that also knows, to within a tick, when it last moved. Counting reads no clock.
pub(super) struct Tally {
    pub meter: Meter,
    /// The total at the last tick, and the time of the last tick at which it had moved.
    seen: Cell<(u64, u64)>,
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            meter: Meter::new(),
            seen: Cell::default(),
        }
    }
}

impl Tally {
    pub fn count(&self, mut events: u64) {
        while events > 0 {
            let part = u32::try_from(events).unwrap_or(u32::MAX);
            self.meter.count(part, 0);
            events -= u64::from(part);
        }
    }

    pub fn total(&self) -> u64 {
        self.meter.total().messages
    }

    pub fn has_moved(&self) -> bool {
        self.seen.get().0 != self.total()
    }

    /// 0 if it never moved.
    pub fn last_ms(&self) -> u64 {
        match self.has_moved() {
            true => time::wall_ms(),
            false => self.seen.get().1,
        }
    }

    fn tick(&self, now: Instant) {
        self.meter.tick(now);
        self.seen.set((self.total(), self.last_ms()));
    }
}

#[derive(Default)]
pub(super) struct Activity {
    pub sent: Tally,
    /// In ids named, or entries covered by a cumulative ack.
    pub acked: Tally,
    pub redelivered: Tally,
    pub last_flow_ms: Cell<u64>,
}

impl Activity {
    pub fn tick(&self, now: Instant) {
        for tally in [&self.sent, &self.acked, &self.redelivered] {
            tally.tick(now);
        }
    }

    pub fn stats(&self) -> ActivityStats {
        ActivityStats {
            outflow: self.sent.meter.outflow(),
            message_ack_rate: self.acked.meter.rate(),
            msg_rate_redeliver: self.redelivered.meter.rate(),
            last_consumed_timestamp: self.sent.last_ms(),
            last_acked_timestamp: self.acked.last_ms(),
            last_consumed_flow_timestamp: self.last_flow_ms.get(),
        }
    }
}

/// A subscription's counts, and what it owes its rate, which outlast its seeks.
#[derive(Default)]
pub(super) struct History {
    pub activity: Activity,
    /// In entries.
    pub expired: Tally,
    /// Messages of a non-persistent topic that no consumer had room for.
    pub dropped: Tally,
    /// Entries that a backlog quota took.
    pub evicted: Cell<u64>,
    pub pace: Pace,
}

impl History {
    pub fn tick(&self, now: Instant) {
        self.activity.tick(now);
        self.expired.tick(now);
        self.dropped.tick(now);
    }
}
