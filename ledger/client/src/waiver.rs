//! An operator's leave to close a ledger although too few of its bookies can answer. Entries that
//! only the others held are lost.

use geminga_bookie::LedgerId;
use geminga_coord::{Metadata, MetadataError, Revision, Txn};

use crate::record;

pub(crate) const PREFIX: &str = "/waivers/";

fn key(ledger: LedgerId) -> String {
    format!("{PREFIX}{:016x}", ledger.0)
}

/// Only while the ledger's record has that revision, so that a waiver does not outlive the recovery.
pub(crate) fn grant(ledger: LedgerId, revision: Revision) -> Txn {
    let value = geminga_coord::record::seal(record::FORMAT_VERSION, &[]);
    Txn::new()
        .if_revision(record::key(ledger), revision)
        .put(key(ledger), value)
}

pub(crate) async fn is_granted(
    metadata: &Metadata,
    ledger: LedgerId,
) -> Result<bool, MetadataError> {
    Ok(metadata.get(&key(ledger)).await?.is_some())
}

pub(crate) fn removal(ledger: LedgerId) -> Txn {
    Txn::new().delete(key(ledger))
}
