//! Deciding when a ledger is copied to an object store, and when the bookies' copy goes.
//!
//! Both happen in the chain's order. So a chain is first the ledgers that only a store has, then
//! those that are in both places, and then the rest, and no question needs a scan.

use std::sync::Arc;
use std::time::Duration;

use geminga_shard::time;

use crate::Offset;
use crate::chain::{Chain, Link, bytes_between};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffloadRules {
    /// The URL of the store for new objects, if it is not the broker's own.
    pub store: Option<Arc<str>>,
    /// A closed ledger is due once it and all after it hold more payload than this.
    pub threshold_bytes: Option<u64>,
    /// A ledger is due this long after it was closed.
    pub threshold_time: Option<Duration>,
    /// How long the bookies keep an offloaded ledger. `None` is for good.
    pub deletion_lag: Option<Duration>,
    /// Whether readers go to the store while the bookies still have a ledger.
    pub store_first: bool,
    /// The bookies keep the entries from here on, whatever the lag.
    pub local_from: Option<Offset>,
}

pub(super) fn after(time_ms: u64, wait: Duration) -> u64 {
    time_ms.saturating_add(wait.as_millis().try_into().unwrap_or(u64::MAX))
}

impl OffloadRules {
    pub(super) fn is_automatic(&self) -> bool {
        self.threshold_bytes.is_some() || self.threshold_time.is_some()
    }

    /// The wall time from which the ledger at `index` should have an archive. Those below the
    /// offset `requested` have been asked for.
    pub(super) fn upload_ms(&self, chain: &Chain, index: usize, requested: u64) -> Option<u64> {
        self.due_ms(chain, chain.links.get(index)?, requested)
    }

    /// A time by which a threshold had made the ledger at `index` due, from what is stored.
    pub(super) fn due_since_ms(&self, chain: &Chain, index: usize) -> Option<u64> {
        let first = chain.links.get(index)?;
        let by_age = (first.closed_ms.zip(self.threshold_time)).map(|(at, age)| after(at, age));
        let by_size = self.threshold_bytes.and_then(|limit| {
            let is_within = |mark| bytes_between(first.start, mark) <= limit;
            let passing = chain.links.partition_point(|link| is_within(link.start));
            let link = chain.links.get(passing.checked_sub(1)?)?;
            link.closed_ms.filter(|_| !is_within(chain.end))
        });
        by_age.into_iter().chain(by_size).min()
    }

    /// How many ledgers should have an archive by now.
    pub(super) fn due_links(&self, chain: &Chain, requested: u64) -> usize {
        let now_ms = time::wall_ms();
        let is_due =
            |link: &Link| (self.due_ms(chain, link, requested)).is_some_and(|it| it <= now_ms);
        chain
            .links
            .partition_point(|link| link.archive.is_some() || is_due(link))
    }

    fn due_ms(&self, chain: &Chain, link: &Link, requested: u64) -> Option<u64> {
        let closed_ms = link.closed_ms?;
        let is_passed = |limit| limit == 0 || bytes_between(link.start, chain.end) > limit;
        if link.start.offset < requested || self.threshold_bytes.is_some_and(is_passed) {
            return Some(0);
        }
        Some(after(closed_ms, self.threshold_time?))
    }

    /// The wall time from which the bookies' copy of the ledger at `index` may go.
    pub(super) fn free_ms(&self, chain: &Chain, index: usize) -> Option<u64> {
        let archive = chain.links.get(index)?.archive.as_ref()?;
        let end = Offset(chain.start_of(index + 1).offset);
        let lag = (self.deletion_lag).filter(|_| self.local_from.is_none_or(|from| end <= from))?;
        Some(after(archive.stored_ms, lag))
    }
}
