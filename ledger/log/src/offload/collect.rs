//! Deleting the objects that no link relies on.
//!
//! A pass dooms the attempts whose owner has gone, and deletes the objects of doomed ones. It does
//! so again once no late `put` can arrive, and only then removes the tombstone. Any broker may do
//! this, any number of times. Nothing is ever deleted because a listing of the store shows it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use geminga_coord::{Metadata, Revision, Txn, Versioned};
use geminga_ledger_client::restore::{Mending, RestoreError};
use geminga_shard::{planted, spawn_background, time};

use super::Archive;
use super::record::{ATTEMPTS_PREFIX, Attempt, Stage};
use super::remote::SILENCE;
use crate::LogError;
use crate::chain::link_key;
use crate::head::Head;
use crate::logs::Shard;
use crate::restore::readable;

const PAGE_ROWS: usize = 256;
const ATTEMPTS_AT_ONCE: usize = 8;
const PASS_GAP: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Collector {
    wanted: Cell<bool>,
    running: Cell<bool>,
    cleared: RefCell<Cleared>,
}

/// Tombstones, as they were when their objects were deleted for the first time.
type Cleared = BTreeSet<(Revision, u64)>;

struct Pass<'a> {
    shard: &'a Shard,
    cleared_before: Cleared,
    cleared: RefCell<Cleared>,
    /// The stores that were silent, or could not be opened, in this pass, and are left alone for the rest of it.
    failed: RefCell<BTreeSet<Rc<str>>>,
}

/// Has a pass begin, in the background. What it cannot do is left to the next.
pub(crate) fn collect_soon(shard: &Rc<Shard>) {
    let collector = &shard.tier.collector;
    collector.wanted.set(true);
    if shard.tier.settings.get().is_some()
        && !shard.ledgers.suspends_deletion()
        && !collector.running.replace(true)
    {
        drop(spawn_background(collect_while_wanted(shard.clone())));
    }
}

/// Forgets the uploads that were under way at the time of a backup, and so keeps their objects. They
/// may since have become a ledger's only copy.
pub(crate) async fn spare_uploads(
    metadata: &Metadata,
    mending: &mut Mending,
) -> Result<(), RestoreError> {
    let mut pages = metadata.pages(ATTEMPTS_PREFIX, PAGE_ROWS);
    while let Some(page) = pages.try_next().await? {
        for (key, row) in page {
            if let Some(attempt) = readable(Attempt::decode(&key, &row.value))
                && matches!(attempt.stage, Stage::Uploading { .. })
            {
                let (ledger, url) = (attempt.ledger, attempt.url);
                tracing::warn!("keeping whatever objects ledger {ledger} has in {url}");
                mending.write(vec![(key, None)]).await?;
            }
        }
        mending.flush().await?;
    }
    Ok(())
}

async fn collect_while_wanted(shard: Rc<Shard>) {
    let collector = &shard.tier.collector;
    while collector.wanted.take() {
        let pass = Pass {
            shard: &shard,
            cleared_before: collector.cleared.take(),
            cleared: RefCell::default(),
            failed: RefCell::default(),
        };
        if let Err(error) = pass.run().await {
            tracing::debug!(%error, "cannot look for objects to delete");
        }
        collector.cleared.replace(pass.cleared.into_inner());
        if collector.wanted.get() {
            time::sleep(PASS_GAP).await;
        }
    }
    collector.running.set(false);
}

impl Pass<'_> {
    async fn run(&self) -> Result<(), LogError> {
        let mut pages = self.shard.metadata.pages(ATTEMPTS_PREFIX, PAGE_ROWS);
        while let Some(page) = pages.try_next().await? {
            let visits = stream::iter(page).map(|(key, row)| self.visit(key, row));
            visits.buffer_unordered(ATTEMPTS_AT_ONCE).count().await;
        }
        Ok(())
    }

    async fn visit(&self, key: String, row: Versioned) {
        match Attempt::decode(&key, &row.value) {
            Ok(attempt) if self.shard.ledgers.serves(attempt.ledger.slot()) => {
                if let Err(error) = self.settle(&attempt, row.revision).await {
                    tracing::debug!(%error, key, "some objects are not deleted yet");
                }
            }
            Ok(_) => {}
            Err(error) => tracing::error!(%error, "keeping objects with an unreadable record"),
        }
    }

    async fn settle(&self, attempt: &Attempt, mut revision: Revision) -> Result<(), LogError> {
        let (metadata, key) = (&self.shard.metadata, attempt.key());
        let quiet_ms = match &attempt.stage {
            Stage::Doomed { quiet_ms } => *quiet_ms,
            Stage::Uploading { head, owner } if self.is_open_by(head, *owner).await? => {
                return Ok(());
            }
            Stage::Uploading { .. } => {
                let quiet_ms = self.shard.tier.quiet_ms();
                let doom = attempt.doomed(quiet_ms).put().if_revision(&key, revision);
                let Some(doomed) = metadata.settle(doom).await? else {
                    return Ok(());
                };
                revision = doomed;
                quiet_ms
            }
        };
        let is_quiet = quiet_ms <= time::wall_ms() || planted("late_uploads_are_not_awaited");
        let tombstone = (revision, attempt.id);
        let was_cleared = self.cleared_before.contains(&tombstone);
        if was_cleared {
            self.cleared.borrow_mut().insert(tombstone);
        }
        if (was_cleared && !is_quiet) || self.failed.borrow().contains(&attempt.url) {
            return Ok(());
        }
        if !self.is_archive(attempt).await? {
            self.delete(attempt).await?;
            self.shard.tier.counters.borrow_mut().deleted_ledgers += u64::from(!was_cleared);
            self.cleared.borrow_mut().insert(tombstone);
            if !is_quiet {
                return Ok(());
            }
        }
        let removal = Txn::new().if_revision(&key, revision).delete(key);
        metadata.settle(removal).await?;
        Ok(())
    }

    async fn is_open_by(&self, key: &str, owner: u64) -> Result<bool, LogError> {
        let Some(row) = self.shard.metadata.get(key).await? else {
            return Ok(false);
        };
        let head = Head::decode(key, &row.value)?;
        Ok(head.owner == owner && head.closure.is_none())
    }

    /// An owner that cannot tell whether it has recorded an attempt dooms it. Once doomed it cannot
    /// be recorded, so the link has the answer.
    async fn is_archive(&self, attempt: &Attempt) -> Result<bool, LogError> {
        let key = link_key(attempt.log, attempt.ledger);
        let Some(row) = self.shard.metadata.get(&key).await? else {
            return Ok(false);
        };
        Ok(Archive::in_link(&key, &row.value)?.is_some_and(|it| it.attempt == attempt.id))
    }

    async fn delete(&self, attempt: &Attempt) -> Result<(), LogError> {
        let (tier, url) = (&self.shard.tier, &attempt.url);
        let deleted = match tier.remote(Some(url)) {
            Ok(remote) => {
                let began = time::now();
                let deleted = remote.delete(attempt.names()).await;
                // A refusal may concern these objects alone.
                if began.elapsed() < SILENCE {
                    return deleted;
                }
                deleted
            }
            Err(error) => {
                tier.counters.borrow_mut().delete_errors += 1;
                tracing::warn!("cannot delete objects in {url}: {error}");
                Err(error)
            }
        };
        deleted.inspect_err(|_| _ = self.failed.borrow_mut().insert(url.clone()))
    }
}
