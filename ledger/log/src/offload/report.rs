//! How far offloading has come, for people who watch it.

use geminga_shard::time;

use super::job::requested;
use crate::chain::bytes_between;
use crate::log::Shared;
use crate::{LedgerId, Log, Offset};

/// Of one shard, since it started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct OffloadCounters {
    pub written_bytes: u64,
    /// For readers, and for verifying.
    pub read_bytes: u64,
    pub offloaded_ledgers: u64,
    /// Failed attempts count too.
    pub deleted_ledgers: u64,
    pub write_errors: u64,
    /// Damaged answers count too.
    pub read_errors: u64,
    pub delete_errors: u64,
}

/// Of what [`Log::offload_below`] has asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OffloadStatus {
    #[default]
    NotRun,
    Running,
    Success,
    /// The last try failed, and there will be another.
    Error,
}

/// Payload that is due to be offloaded, and is not yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OffloadLag {
    pub bytes: u64,
    /// Since when the oldest of it has been due, or its owners have known of some without a break.
    pub since_ms: u64,
}

pub(crate) fn lag(log: &Shared) -> Option<OffloadLag> {
    let progress = log.offload.get()?;
    let (chain, rules) = (log.chain.borrow(), progress.rules.borrow());
    let (archived, due) = (
        chain.archived_links(),
        rules.due_links(&chain, requested(log)),
    );
    let stored = rules.due_since_ms(&chain, archived);
    let known = stored.into_iter().chain(progress.behind_since_ms.get());
    (due > archived).then(|| OffloadLag {
        bytes: bytes_between(chain.start_of(archived), chain.start_of(due)),
        since_ms: known.fold(time::wall_ms(), u64::min),
    })
}

/// Sizes are of payload.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OffloadReport {
    pub status: OffloadStatus,
    /// Why the last step failed, if it did.
    pub last_error: Option<String>,
    /// The first entry that is in no store.
    pub first_local_only: Offset,
    pub offloaded_bytes: u64,
    /// The part of that which the bookies no longer have.
    pub freed_bytes: u64,
    /// Due, and not offloaded yet.
    pub lag_bytes: u64,
    /// As in [`OffloadLag`].
    pub lag_since_ms: Option<u64>,
    /// The newest that is offloaded.
    pub last_ledger: Option<LedgerId>,
    /// When that was, or 0.
    pub last_success_ms: u64,
    pub last_failure_ms: u64,
}

impl Log {
    pub fn offload_report(&self) -> OffloadReport {
        let (log, chain) = (&self.0, self.0.chain.borrow());
        let archived = chain.archived_links();
        let (end, last) = (chain.start_of(archived), archived.checked_sub(1));
        let last = last.and_then(|index| chain.archived(index));
        let mut report = OffloadReport {
            first_local_only: Offset(end.offset),
            offloaded_bytes: bytes_between(chain.start(), end),
            freed_bytes: bytes_between(chain.start(), chain.start_of(chain.freed_links())),
            last_ledger: last.as_ref().map(|link| link.ledger),
            last_success_ms: last.map_or(0, |link| link.archive.stored_ms),
            ..OffloadReport::default()
        };
        if let Some(progress) = log.offload.get() {
            let lag = lag(log);
            report.lag_bytes = lag.map_or(0, |it| it.bytes);
            report.lag_since_ms = lag.map(|it| it.since_ms);
            // A log that has just been opened has made no attempt yet.
            let unusable = || {
                let rules = progress.rules.borrow();
                let remote = lag.map(|_| log.shard.tier.remote(rules.store.as_deref()))?;
                remote.err().map(|error| error.to_string())
            };
            report.last_error = progress.last_error.borrow().clone().or_else(unusable);
            report.last_failure_ms = progress.last_failure_ms.get();
        }
        report.status = match log.committed.get().offload_below {
            None => OffloadStatus::NotRun,
            Some(below) if below <= end.offset => OffloadStatus::Success,
            Some(_) if report.last_error.is_some() => OffloadStatus::Error,
            Some(_) => OffloadStatus::Running,
        };
        report
    }
}
