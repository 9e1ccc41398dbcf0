//! What an operator decides about a restore.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::ready;
use futures::{StreamExt, TryStreamExt};
use geminga_bookie::LedgerId;
use geminga_coord::{Metadata, MetadataError, Revision, TXN_OPERATIONS_MAX, Txn};

use super::tenure::Tenure;
use super::{Fate, Finding, Restore, RestoreError, Roll, Stage, Verdict};
use crate::{record, tombstones};

fn refuse<T>(reason: &str) -> Result<T, RestoreError> {
    Err(RestoreError::Refused(reason.to_owned()))
}

async fn loaded(metadata: &Metadata) -> Result<(Restore, Revision), RestoreError> {
    match Restore::fetch(metadata).await? {
        None => refuse("this store has not been restored from a backup"),
        Some((restore, _)) if restore.stage == Stage::Loading => {
            refuse("the restore has not loaded the whole backup; run it again")
        }
        Some(found) => Ok(found),
    }
}

/// Lets the cluster start without the bookies that have not reported, and returns who they are.
pub async fn proceed(metadata: &Metadata) -> Result<Roll, RestoreError> {
    let (mut restore, seen) = loaded(metadata).await?;
    let roll = Roll::call(metadata).await?;
    if restore.is_forced {
        return Ok(roll);
    } else if restore.stage != Stage::Reporting || roll.awaited.is_empty() {
        return refuse("the restore waits for no bookie");
    } else if roll.reported.is_empty() {
        return refuse("no bookie has reported yet; first start all that are left");
    }
    restore.is_forced = true;
    Tenure::take(metadata, restore, Some(seen), Txn::new()).await?;
    Ok(roll)
}

/// Lets deletion go on. Copies with entries that are in no topic are still kept.
pub async fn finish(metadata: &Metadata) -> Result<(), RestoreError> {
    let (mut restore, seen) = loaded(metadata).await?;
    if restore.stage < Stage::Suspended {
        return refuse("the bookies have not been compared with the backup yet; start the nodes");
    } else if restore.stage == Stage::Suspended {
        restore.stage = Stage::Finished;
        Tenure::take(metadata, restore, Some(seen), Txn::new()).await?;
    }
    Ok(clear_away(metadata).await?)
}

/// Removes the findings and verdicts of a finished restore that are of no further use.
pub(super) async fn clear_away(metadata: &Metadata) -> Result<(), MetadataError> {
    let findings = Finding::all(metadata).try_filter(|it| ready(!it.is_stray()));
    // The others tell a bookie that comes later that its copy may be needed.
    let is_settled = |it: &Verdict| matches!(it.fate, Fate::Refilled | Fate::Gone | Fate::Dropped);
    let verdicts = Verdict::all(metadata).try_filter(move |it| ready(is_settled(it)));
    let keys =
        (findings.map_ok(|it| it.key())).chain(verdicts.map_ok(|it| Verdict::key(it.ledger)));
    let mut chunks = keys.try_chunks(TXN_OPERATIONS_MAX);
    while let Some(keys) = chunks.try_next().await.map_err(|error| error.1)? {
        let txn = keys.into_iter().fold(Txn::new(), Txn::delete);
        metadata.settle(txn).await?;
    }
    Ok(())
}

/// Lets go of copies with entries that are in no topic: of the `chosen` ledgers, or else of all.
/// Returns how many ledgers those are.
pub async fn discard(
    metadata: &Metadata,
    chosen: Option<&BTreeSet<LedgerId>>,
) -> Result<usize, RestoreError> {
    if loaded(metadata).await?.0.stage != Stage::Finished {
        return refuse("nothing is deleted until `geminga metadata finish` has been run");
    }
    let mut doomed = BTreeMap::<_, Vec<_>>::new();
    let mut findings = Finding::all(metadata);
    while let Some(finding) = findings.try_next().await? {
        if finding.is_stray() && chosen.is_none_or(|it| it.contains(&finding.ledger)) {
            doomed.entry(finding.ledger).or_default().push(finding);
        }
    }
    let mut named = chosen.into_iter().flatten();
    if let Some(ledger) = named.find(|it| !doomed.contains_key(it)) {
        return refuse(&format!(
            "ledger {ledger} is not among the unknown or longer ones that `geminga metadata status` lists"
        ));
    }
    for (&ledger, findings) in &doomed {
        let bookies = findings.iter().map(|it| it.bookie).collect();
        // A longer copy of a ledger that exists is left to repair, as any surplus one.
        let txn = match metadata.get(&record::key(ledger)).await? {
            None => tombstones::put(ledger, bookies),
            Some(_) => Txn::new(),
        };
        let keys = findings.iter().map(Finding::key);
        metadata.settle(keys.fold(txn, Txn::delete)).await?;
    }
    Ok(doomed.len())
}
