//! Deleting a log.
//!
//! One transaction moves the head to a grave, which fences the owner and frees the name. All else
//! that the log has is keyed by its id, which no other log will have, so anyone may clear it away,
//! any number of times. The grave goes last, and a sweep finishes those that a crash has left.

use std::rc::Rc;

use futures::TryStreamExt;
use futures::future::try_join_all;
use geminga_coord::{TXN_OPERATIONS_MAX, Txn, record};
use geminga_ledger_client::{LedgerError, ledger_in};
use geminga_shard::Slot;

use crate::chain::links_prefix;
use crate::head::Head;
use crate::logs::Shard;
use crate::offload::{self, Archive};
use crate::trim::LEDGERS_PER_TXN;
use crate::{FORMAT_VERSION, LedgerId, Log, LogError, annex, cursor, notes};

const GRAVES_PREFIX: &str = "/logs/graves/";

/// Each rejection means that someone else has changed or removed what was read.
const ATTEMPTS_MAX: usize = 32;

/// Rewritten by every deletion in the slot. Creating a log requires its revision, so a creation that
/// arrives late cannot bring a deleted head back, and draws its ids from above that revision.
pub(crate) fn marker_key(slot: Slot) -> String {
    format!("/counters/deletions/{:02x}", slot.0)
}

pub(crate) fn grave_key(head: &Head) -> String {
    format!("{GRAVES_PREFIX}{:016x}", head.id)
}

/// Moves the head at `key` to a grave. The caller adds the condition that it is still `head`.
pub(crate) fn burial(key: &str, head: &Head) -> Txn {
    Txn::new()
        .delete(key)
        .put(grave_key(head), head.encode())
        .put(marker_key(head.slot()), record::seal(FORMAT_VERSION, &[]))
}

impl Log {
    /// Closes the log and deletes it, with its ledgers, objects, cursors, notes and annexes. `also` commits
    /// together with the step that makes this final. If one of its conditions fails, the result is
    /// [`LogError::Fenced`] and the log is only closed.
    ///
    /// After any error the log may or may not exist. If it does, it is whole.
    pub async fn delete(&self, also: Txn) -> Result<(), LogError> {
        let log = &self.0;
        let mut owner = log.shut().await?;
        let buried = match self.is_volatile() {
            true => log.shard.metadata.settle(also).await?.is_some(),
            false => owner.bury(also).await?,
        };
        if !buried {
            return Err(LogError::Fenced);
        }
        if !self.is_volatile() {
            clear_or_postpone(&log.shard, owner.head()).await;
        }
        Ok(())
    }
}

/// Buries the head at `key`, whoever owns it, if `licence` holds. `None` if there is no such head.
pub(crate) async fn condemn(
    shard: &Shard,
    key: &str,
    licence: &Txn,
) -> Result<Option<Head>, LogError> {
    let mut tried = None;
    for _ in 0..ATTEMPTS_MAX {
        let Some(found) = shard.metadata.get(key).await? else {
            return Ok(None);
        };
        // The head has not changed, so the licence is what failed.
        if tried.replace(found.revision) == Some(found.revision) {
            break;
        }
        let head = Head::decode(key, &found.value)?;
        let txn = burial(key, &head).if_revision(key, found.revision);
        let buried = shard.metadata.settle(txn.and(licence.clone())).await?;
        if buried.is_some() {
            return Ok(Some(head));
        }
    }
    Err(LogError::Fenced)
}

/// Clears away the graves in this shard's slots.
pub(crate) async fn clear_graves(shard: &Rc<Shard>) -> Result<(), LogError> {
    let mut pages = shard.metadata.pages(GRAVES_PREFIX, TXN_OPERATIONS_MAX);
    while let Some(page) = pages.try_next().await? {
        for (key, row) in page {
            match Head::decode(&key, &row.value) {
                Ok(head) if shard.ledgers.serves(head.slot()) => {
                    clear_or_postpone(shard, head).await
                }
                Ok(_) => {}
                Err(error) => tracing::error!(%error, "cannot tell what a deleted log has left"),
            }
        }
    }
    Ok(())
}

pub(crate) async fn clear_or_postpone(shard: &Rc<Shard>, head: Head) {
    if !shard.ledgers.suspends_deletion()
        && let Err(error) = clear(shard, head).await
    {
        tracing::warn!(%error, "the rest of a deleted log is left to the next sweep");
    }
}

async fn clear(shard: &Rc<Shard>, head: Head) -> Result<(), LogError> {
    let metadata = &shard.metadata;
    for kind in annex::list(metadata, head.id).await? {
        let key = annex::prefix(head.id) + &kind;
        if let Some(annex) = condemn(shard, &key, &Txn::new()).await? {
            Box::pin(clear(shard, annex)).await?;
        }
    }
    let mut links = metadata.pages(&links_prefix(head.id), LEDGERS_PER_TXN);
    while let Some(page) = links.try_next().await? {
        let (mut ledgers, mut unlink) = (Vec::new(), Txn::new());
        let mut has_objects = false;
        for (key, row) in page {
            let ledger = ledger_in(&key)?;
            ledgers.push(ledger);
            match Archive::in_link(&key, &row.value) {
                Ok(Some(archive)) => {
                    unlink = unlink.and(archive.deletion(head.id, ledger));
                    has_objects = true;
                }
                Ok(None) => {}
                Err(error) => tracing::error!(%error, "cannot tell whether a ledger has objects"),
            }
            unlink = unlink.delete(key);
        }
        if !ledgers.is_empty() {
            commit_deleting(shard, unlink, &ledgers).await?;
        }
        if has_objects {
            offload::collect_soon(shard);
        }
    }
    for prefix in [cursor::prefix(head.id), notes::prefix(head.id)] {
        let mut pages = metadata.pages(&prefix, TXN_OPERATIONS_MAX);
        while let Some(page) = pages.try_next().await?.filter(|page| !page.is_empty()) {
            let keys = page.into_iter().map(|(key, _)| key);
            commit_deleting(shard, keys.fold(Txn::new(), Txn::delete), &[]).await?;
        }
    }
    let unlisted = [
        head.open_ledger,
        head.cursor_ledger,
        head.next_cursor_ledger,
    ];
    let unlisted = Vec::from_iter(unlisted.into_iter().flatten());
    commit_deleting(shard, Txn::new().delete(grave_key(&head)), &unlisted).await
}

/// Commits `txn`, which has no condition, and deletes those of `ledgers` that still exist.
async fn commit_deleting(shard: &Shard, txn: Txn, ledgers: &[LedgerId]) -> Result<(), LogError> {
    let deletion = async |&ledger| match shard.ledgers.deletion(ledger).await {
        Err(LedgerError::Missing(_)) => Ok(Txn::new()),
        other => other,
    };
    for _ in 0..ATTEMPTS_MAX {
        let deletions = try_join_all(ledgers.iter().map(deletion)).await?;
        let whole = deletions.into_iter().fold(txn.clone(), Txn::and);
        if shard.metadata.settle(whole).await?.is_some() {
            if !ledgers.is_empty() {
                shard.ledgers.collect_soon();
            }
            return Ok(());
        }
    }
    Err(LogError::Storage("its ledgers keep changing".to_owned()))
}
