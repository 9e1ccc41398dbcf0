//! Counts for whole namespaces, which outlast their topics' stays in memory.
//!
//! A topic counts only for itself. When it is scraped, and when it unloads, it hands its shard what
//! it has counted since the last time, and a scrape then takes all that away. So no message is
//! counted twice or lost, wherever a scrape has got to when a topic goes.

use std::array;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

use geminga_log::{Usage, WRITE_MICROS};
use geminga_shard::time::{self, Instant};

use crate::NamespaceName;

/// A shard that nobody has scraped for this long keeps the counts of only this many namespaces.
const UNSCRAPED_AFTER: Duration = Duration::from_secs(3600);
const UNSCRAPED_NAMESPACES_MAX: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub messages_in: u64,
    pub bytes_in: u64,
    pub messages_out: u64,
    pub bytes_out: u64,
    /// From here on, what quotas have done.
    pub publish_throttles: u64,
    pub dispatch_throttles: u64,
    pub subscribe_throttles: u64,
    pub size_evictions: u64,
    pub age_evictions: u64,
    pub blocked_producers: u64,
}

impl Counts {
    fn zip(&self, other: &Self, join: fn(u64, u64) -> u64) -> Self {
        Self {
            messages_in: join(self.messages_in, other.messages_in),
            bytes_in: join(self.bytes_in, other.bytes_in),
            messages_out: join(self.messages_out, other.messages_out),
            bytes_out: join(self.bytes_out, other.bytes_out),
            publish_throttles: join(self.publish_throttles, other.publish_throttles),
            dispatch_throttles: join(self.dispatch_throttles, other.dispatch_throttles),
            subscribe_throttles: join(self.subscribe_throttles, other.subscribe_throttles),
            size_evictions: join(self.size_evictions, other.size_evictions),
            age_evictions: join(self.age_evictions, other.age_evictions),
            blocked_producers: join(self.blocked_producers, other.blocked_producers),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NamespaceCounts {
    pub counts: Counts,
    /// In the classes of [`Self::WRITE_MICROS`].
    pub writes_by_time: [u64; WRITE_MICROS.len() + 1],
    pub write_micros: u64,
}

impl NamespaceCounts {
    pub const WRITE_MICROS: [u64; WRITE_MICROS.len()] = WRITE_MICROS;

    /// What one topic has done between two looks.
    pub(crate) fn between(earlier: &(Counts, Usage), later: &(Counts, Usage)) -> Self {
        let usage = later.1.since(&earlier.1);
        Self {
            counts: later.0.zip(&earlier.0, u64::saturating_sub),
            writes_by_time: usage.writes_by_time.map(u64::from),
            write_micros: usage.write_micros,
        }
    }
}

impl AddAssign<&Self> for NamespaceCounts {
    fn add_assign(&mut self, other: &Self) {
        self.counts = self.counts.zip(&other.counts, u64::wrapping_add);
        self.writes_by_time =
            array::from_fn(|class| self.writes_by_time[class] + other.writes_by_time[class]);
        self.write_micros = self.write_micros.wrapping_add(other.write_micros);
    }
}

/// What a shard's topics have handed in, and no scrape has taken yet.
#[derive(Default)]
pub(crate) struct Unclaimed {
    counts: RefCell<BTreeMap<NamespaceName, NamespaceCounts>>,
    taken: Cell<Option<Instant>>,
}

impl Unclaimed {
    pub fn add(&self, namespace: NamespaceName, news: &NamespaceCounts) {
        let mut counts = self.counts.borrow_mut();
        let is_unscraped = || (self.taken.get()).is_none_or(|at| at.elapsed() >= UNSCRAPED_AFTER);
        if counts.len() >= UNSCRAPED_NAMESPACES_MAX && is_unscraped() {
            counts.pop_first();
        }
        *counts.entry(namespace).or_default() += news;
    }

    pub fn take(&self) -> BTreeMap<NamespaceName, NamespaceCounts> {
        self.taken.set(Some(time::now()));
        self.counts.take()
    }
}
