//! What an operator decides about a restore.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;
use geminga_bookie::LedgerId;
use geminga_coord::{Metadata, MetadataError, Revision, TXN_OPERATIONS_MAX, Txn};

use super::records::PREFIX;
use super::tenure::Tenure;
use super::{Difference, Finding, Restore, RestoreError, Roll, Stage};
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

/// Lets deletion go on. Ledgers that the backup does not know are still kept.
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

/// Removes the records of a finished restore, but for those of ledgers that are kept.
pub(super) async fn clear_away(metadata: &Metadata) -> Result<(), MetadataError> {
    let kept = BTreeSet::from_iter(unknown(metadata).await?.iter().map(Finding::key));
    let mut pages = metadata.pages(PREFIX, TXN_OPERATIONS_MAX);
    while let Some(mut page) = pages.try_next().await? {
        page.retain(|(key, _)| !kept.contains(key));
        if !page.is_empty() {
            let keys = page.into_iter().map(|(key, _)| key);
            metadata.settle(keys.fold(Txn::new(), Txn::delete)).await?;
        }
    }
    Ok(())
}

async fn unknown(metadata: &Metadata) -> Result<Vec<Finding>, MetadataError> {
    let is_unknown = |it: &Finding| std::future::ready(it.difference == Difference::Unknown);
    let findings = Finding::all(metadata).try_filter(is_unknown);
    findings.try_collect().await
}

/// Has the bookies delete ledgers that the backup did not know: those `chosen`, or else all.
/// Returns how many.
pub async fn discard(
    metadata: &Metadata,
    chosen: Option<&BTreeSet<LedgerId>>,
) -> Result<usize, RestoreError> {
    if loaded(metadata).await?.0.stage != Stage::Finished {
        return refuse("nothing is deleted until `geminga metadata finish` has been run");
    }
    let mut doomed = BTreeMap::<_, Vec<_>>::new();
    for finding in unknown(metadata).await? {
        if chosen.is_none_or(|it| it.contains(&finding.ledger)) {
            doomed.entry(finding.ledger).or_default().push(finding);
        }
    }
    let mut named = chosen.into_iter().flatten();
    if let Some(ledger) = named.find(|it| !doomed.contains_key(it)) {
        return refuse(&format!(
            "ledger {ledger} is not among the unknown ones that `geminga metadata status` lists"
        ));
    }
    for (&ledger, findings) in &doomed {
        let tombstone = tombstones::put(ledger, findings.iter().map(|it| it.bookie).collect());
        let txn = tombstone.if_absent(record::key(ledger));
        let keys = findings.iter().map(Finding::key);
        metadata.settle(keys.fold(txn, Txn::delete)).await?;
    }
    Ok(doomed.len())
}
