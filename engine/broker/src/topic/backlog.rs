//! Backlog quotas. The backlog is all that follows the oldest entry which a durable subscription
//! has not acked, or which another cluster has yet to get.
//!
//! Measuring it takes a read. So the last measurement is kept, and another is made only when that
//! one no longer proves the backlog to be within its quota.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use geminga_log::{LogError, Offset};
use geminga_shard::time;
use tracing::{debug, warn};

use super::subscribe::RELOAD_GAP;
use super::{Producer, Topic};
use crate::BrokerError;
use crate::quota::{BacklogQuota, Measure, Remedy};

/// As in Pulsar, an eviction leaves this much of the quota in use, so that the next is not due at once.
const KEPT_TENTHS: u64 = 9;

/// Between the looks that publishing causes.
const LOOK_GAP: Duration = Duration::from_millis(20);

/// Whose backlogs count.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holders {
    All,
    /// Two clusters that are full of what they owe each other must still take each other's entries.
    Subscriptions,
}

impl Holders {
    fn that_stop(producer: &Producer) -> Self {
        match producer.inbound {
            Some(_) => Self::Subscriptions,
            None => Self::All,
        }
    }
}

#[derive(Clone, Copy)]
struct Size {
    from: Offset,
    bytes: u64,
    /// The topic's count of published bytes at the time.
    published: u64,
}

#[derive(Default)]
pub(super) struct Backlog {
    size: Cell<Option<Size>>,
    /// An entry, and its time.
    oldest: Cell<Option<(Offset, u64)>>,
    /// The count of published bytes at which producers may have filled their quota.
    look_at: Cell<Option<u64>>,
    is_looking: Cell<bool>,
    /// By measure.
    pub evictions: [Cell<u64>; 2],
    pub blocked_producers: Cell<u64>,
}

impl BacklogQuota {
    fn refusal(self) -> BrokerError {
        let limit = self.limit;
        BrokerError::BacklogFull {
            quota: match self.measure {
                Measure::Size => format!("{limit} bytes"),
                Measure::Age => format!("{limit} s of age"),
            },
            is_final: self.remedy == Remedy::Fail,
        }
    }
}

impl Topic {
    fn backlog_quotas(&self, evicting: bool) -> impl Iterator<Item = BacklogQuota> + use<> {
        let quotas = self.rules.borrow().backlog_quotas;
        let applies = self.name.is_persistent();
        (quotas.into_iter().flatten())
            .filter(move |quota| applies && (quota.remedy == Remedy::Evict) == evicting)
    }

    /// Called after the rules have changed.
    pub(super) fn follow_backlog_quotas(&self) {
        let by_size = |quota: BacklogQuota| quota.measure == Measure::Size;
        (self.backlog.look_at).set(self.backlog_quotas(false).any(by_size).then_some(0));
    }

    /// Called as entries are confirmed, since in the second between two rounds of upkeep a producer
    /// could fill a quota many times over.
    #[inline]
    pub(super) fn watch_backlog(self: &Rc<Self>) {
        let is_due = |at| self.publishing.meter.total().bytes >= at;
        if self.backlog.look_at.get().is_some_and(is_due)
            && !self.closing.get()
            && !self.backlog.is_looking.replace(true)
        {
            let topic = self.clone();
            // It must not wait for `changes`, which a closing topic holds until its tasks have ended.
            self.spawn(async move {
                topic.close_producers_if_full().await;
                time::sleep(LOOK_GAP).await;
                topic.backlog.is_looking.set(false);
            });
        }
    }

    pub(super) async fn close_producers_if_full(&self) {
        if self.producers.is_empty() && !self.producers.has_replicators() {
            return;
        }
        for holders in [Holders::All, Holders::Subscriptions] {
            let quota = match self.full_quota(holders).await {
                Ok(Some(quota)) => quota,
                Ok(None) => return,
                Err(error) => return self.complain(&error),
            };
            let producers = self.producers.list();
            for producer in (producers.iter()).filter(|it| Holders::that_stop(it) == holders) {
                debug!(topic = %self.name, producer = %producer.name, "closing: {}", quota.refusal());
                self.backlog.blocked_producers.update(|count| count + 1);
                self.evict(producer);
            }
            if !self.producers.has_replicators() {
                return;
            }
        }
    }

    pub(super) async fn check_backlog(&self, producer: &Producer) -> Result<(), BrokerError> {
        let full = self.full_quota(Holders::that_stop(producer)).await?;
        if producer.inbound.is_some() {
            // That says nothing of when the clients' turn comes.
            self.follow_backlog_quotas();
        }
        let Some(quota) = full else {
            return Ok(());
        };
        self.backlog.blocked_producers.update(|count| count + 1);
        Err(quota.refusal())
    }

    /// One that keeps producers out.
    async fn full_quota(&self, holders: Holders) -> Result<Option<BacklogQuota>, LogError> {
        for quota in self.backlog_quotas(false) {
            // Boxed, so that tasks are no larger for topics without a quota.
            if Box::pin(self.is_full(quota, holders)).await? {
                return Ok(Some(quota));
            }
        }
        Ok(None)
    }

    /// The caller holds `changes`.
    pub(super) async fn evict_excess_backlog(&self) {
        if self.shared.logs.suspends_deletion() {
            return;
        }
        for quota in self.backlog_quotas(true) {
            if let Err(error) = Box::pin(self.evict_beyond(quota)).await {
                self.complain(&error);
            }
        }
    }

    fn complain(&self, error: &LogError) {
        if !self.closing.get() {
            warn!(topic = %self.name, "cannot hold the backlog to its quota: {error}");
        }
    }

    async fn evict_beyond(&self, quota: BacklogQuota) -> Result<(), LogError> {
        if !self.is_full(quota, Holders::All).await? {
            return Ok(());
        }
        let kept = |limit: u64| (u128::from(limit) * u128::from(KEPT_TENTHS) / 10) as u64;
        let first_kept = match quota.measure {
            Measure::Size => {
                self.start_of_last(kept(quota.limit), self.backlog_start(Holders::All))
                    .await?
            }
            Measure::Age => {
                let since_ms = time::wall_ms().saturating_sub(kept(quota.limit * 1000));
                self.log.rough().offset_at_time(since_ms).await?
            }
        };
        let first_kept = first_kept.min(self.log.readable_end());
        let subscriptions = self.backlog_holders();
        let durable = subscriptions.iter().filter(|it| it.durable);
        if durable.map(|it| it.evict_before(first_kept)).sum::<u64>() > 0 {
            self.backlog.evictions[quota.measure as usize].update(|count| count + 1);
        }
        Ok(())
    }

    /// The oldest entry that readers may keep from being trimmed. They are no part of the backlog,
    /// and one that stood still would otherwise fill the disk whatever the quota.
    pub(super) async fn readers_floor(&self) -> Option<Offset> {
        let mut quotas = self.backlog_quotas(false).chain(self.backlog_quotas(true));
        let limit = quotas.find(|it| it.measure == Measure::Size)?.limit;
        let from = (self.needed_from()).filter(|from| *from < self.backlog_start(Holders::All))?;
        let floor = async {
            match self.log.bytes_from(from).await? > limit {
                true => self.start_of_last(limit, from).await,
                false => Ok(from),
            }
        };
        (Box::pin(floor).await)
            .inspect_err(|error| self.complain(error))
            .ok()
    }

    /// Where the last entries begin that fit in `bytes`. The very last counts as fitting, or a
    /// message larger than the quota would be lost even to a consumer that keeps up.
    async fn start_of_last(&self, bytes: u64, first: Offset) -> Result<Offset, LogError> {
        let last = self.log.end().0.saturating_sub(1);
        if first.0 >= last {
            return Ok(first);
        }
        let start = self.log.rough().start_of_last(bytes).await?;
        Ok(start.min(Offset(last)))
    }

    /// The log's end if there is no backlog.
    fn backlog_start(&self, holders: Holders) -> Offset {
        let subscriptions = self.subscriptions.borrow();
        let durable = subscriptions.values().filter(|it| it.durable);
        let replicators = self.replication_backlogs();
        let counted = durable.chain(replicators.iter().filter(|_| holders == Holders::All));
        let first = counted.filter_map(|it| it.oldest_unacked(&self.log)).min();
        first.unwrap_or(self.log.end())
    }

    async fn is_full(&self, quota: BacklogQuota, holders: Holders) -> Result<bool, LogError> {
        let BacklogQuota { limit, remedy, .. } = quota;
        let from = self.backlog_start(holders);
        if quota.measure == Measure::Age {
            let since_ms = time::wall_ms().saturating_sub(limit * 1000);
            return Ok(
                (self.oldest_ms(from, since_ms).await?).is_some_and(|oldest| oldest < since_ms)
            );
        }
        let limit = limit.max(1);
        let Size {
            bytes, published, ..
        } = self.size(from, limit).await?;
        if remedy != Remedy::Evict && self.backlog.look_at.get().is_some() {
            let full_at = published.saturating_add(limit.saturating_sub(bytes));
            self.backlog.look_at.set(Some(full_at));
        }
        Ok(bytes >= limit)
    }

    /// It may be too high, but only if it is below `limit`.
    async fn size(&self, from: Offset, limit: u64) -> Result<Size, LogError> {
        let published = self.publishing.meter.total().bytes;
        let is_enough = |seen: &Size| {
            (seen.from, seen.published) == (from, published)
                || seen.from <= from && seen.bytes + (published - seen.published) < limit
        };
        if let Some(seen) = self.backlog.size.get().filter(is_enough) {
            return Ok(seen);
        }
        let bytes = self.log.bytes_from(from).await?;
        let size = Size {
            from,
            bytes,
            published,
        };
        // Beyond what the bookies have it may be an estimate.
        let local_bytes = self.log.stored_bytes() - self.log.offload_report().freed_bytes;
        (self.backlog.size).set(Some(size).filter(|_| bytes <= local_bytes));
        Ok(size)
    }

    /// The time of the backlog's first entry. It may be too early, but only if it is `since_ms` or later.
    async fn oldest_ms(&self, first: Offset, since_ms: u64) -> Result<Option<u64>, LogError> {
        let is_enough =
            |&(seen, time_ms): &(Offset, u64)| seen == first || seen < first && time_ms >= since_ms;
        if first >= self.log.end() {
            return Ok(None);
        }
        if self.backlog.oldest.get().filter(is_enough).is_none() {
            let times = self.log.rough().time_of(first).await?;
            // Without an answer from an object store, producers get the benefit of the doubt.
            if let Some(times) = times.as_ref().filter(|it| it.start() < it.end()) {
                return Ok(Some(*times.end()));
            }
            (self.backlog.oldest).set(times.map(|times| (first, *times.start())));
        }
        Ok(self.backlog.oldest.get().map(|(_, time_ms)| time_ms))
    }

    /// When the topic, if it is unloaded now, next has a backlog to evict.
    pub(super) async fn backlog_due_ms(&self) -> Option<u64> {
        let quota = (self.backlog_quotas(true)).find(|quota| quota.measure == Measure::Age)?;
        let soonest_ms = time::wall_ms() + RELOAD_GAP.as_millis() as u64;
        let first = self.backlog_start(Holders::All);
        let oldest_ms = self.oldest_ms(first, u64::MAX).await.unwrap_or(Some(0))?;
        Some(soonest_ms.max(oldest_ms + quota.limit * 1000))
    }
}
