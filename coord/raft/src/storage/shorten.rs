//! Keeping the log within its limits. openraft's own policy counts only entries, which may be 1.5 MiB
//! each, and would drop those that a member needs once the snapshot that it is receiving has arrived.

use std::pin::pin;
use std::time::Duration;

use futures::future::select;
use geminga_shard::sync::Stop;
use geminga_shard::time;

use super::Storage;
use crate::types::Raft;

/// For openraft to act on a request. If it has not, it is asked again.
const PAUSE: Duration = Duration::from_millis(100);

/// How long after its last piece a snapshot's receiver has to install it and fetch what followed.
const SPARED_TIME: Duration = Duration::from_secs(30);

/// For that, the log may grow to this many times its limits.
const SPARED_FACTOR: u64 = 16;

/// At a time, since appends wait for it.
const PURGED_ENTRIES_MAX: u64 = 10_000;

impl Storage {
    /// Runs until `stop`, or until `raft` has ended.
    pub(crate) async fn keep_log_short(&self, raft: Raft, stop: Stop) {
        let shorten = async {
            loop {
                self.disk.changed.wait_until(|| self.log_is_long()).await;
                let surplus = self.surplus();
                if surplus.is_some() && raft.trigger().snapshot().await.is_err() {
                    return;
                }
                time::sleep(PAUSE).await;
                if let Some(last) = self.surplus().min(surplus)
                    && raft.trigger().purge_log(last).await.is_err()
                {
                    return;
                }
            }
        };
        select(stop.wait(), pin!(shorten)).await;
    }

    /// By a margin, so that each purge is worth its while.
    fn log_is_long(&self) -> bool {
        let (entries, bytes) = self.entries.borrow().size();
        let over = |size: u64, limit: u64| size > limit.saturating_add(limit / 8);
        over(entries, self.limits.log_entries) || over(bytes, self.limits.log_bytes)
    }

    /// The last entry that should go.
    pub(super) fn surplus(&self) -> Option<u64> {
        let beyond = |factor: u64| {
            let entries = self.limits.log_entries.saturating_mul(factor);
            let bytes = self.limits.log_bytes.saturating_mul(factor);
            self.entries.borrow().beyond(entries, bytes)
        };
        let (spared, now) = (self.spared.borrow(), time::now());
        let surplus = match spared.iter().find(|(_, until)| **until > now) {
            Some((&index, _)) => beyond(1).min(Some(index)).max(beyond(SPARED_FACTOR)),
            None => beyond(1),
        };
        let purged = self.standing.borrow().purged.map(|id| id.index);
        let applied = Some(self.revision().0);
        let step = Some(purged.unwrap_or(0).saturating_add(PURGED_ENTRIES_MAX));
        surplus
            .min(applied)
            .min(step)
            .filter(|last| Some(*last) > purged)
    }

    pub(super) fn spare_log_after(&self, index: u64) {
        let (mut spared, now) = (self.spared.borrow_mut(), time::now());
        spared.retain(|_, until| *until > now);
        spared.insert(index, now + SPARED_TIME);
    }
}
