//! The tables that a member's file has besides those of the keys and leases.

use std::io;
use std::time::Duration;

use geminga_coord::served::WriteId;
use geminga_coord::{Lease, LeaseId, RecordError};
use redb::{ReadableTable, TableDefinition};

use super::records::{self, Held, Standing};
use crate::types::{Entry, SnapshotMeta};

/// Entries by their index.
pub(super) const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");

/// The two records below.
pub(super) const RECORDS: TableDefinition<&str, &[u8]> = TableDefinition::new("records");
pub(super) const STANDING: &str = "standing";
pub(super) const APPLIED: &str = "applied";

/// How many milliseconds of its time a lease has used up, if any.
pub(super) const SPENT: TableDefinition<u64, u64> = TableDefinition::new("spent");

/// Each recent write's revision, or zero if it was rejected.
pub(super) const OUTCOMES: TableDefinition<OutcomeKey, u64> = TableDefinition::new("outcomes");

/// `after`, client and sequence, so that the first rows are the first to be forgotten.
pub(super) type OutcomeKey = (u64, u128, u64);

pub(super) fn outcome_key(id: &WriteId) -> OutcomeKey {
    (id.after, id.client, id.sequence)
}

pub(super) fn held(id: u64, ttl_seconds: u64, spent_ms: u64) -> Held {
    let (id, ttl) = (LeaseId(id), Duration::from_secs(ttl_seconds));
    (Lease { id, ttl }, Duration::from_millis(spent_ms))
}

/// Up to `limit` leases, from the id `from` on.
pub(super) fn read_leases(
    terms: &impl ReadableTable<u64, u64>,
    spent: &impl ReadableTable<u64, u64>,
    from: u64,
    limit: usize,
) -> Result<Vec<Held>, redb::Error> {
    let leases = terms.range(from..)?.take(limit).map(|row| {
        let (id, ttl) = row?;
        let spent_ms = spent.get(id.value())?.map_or(0, |spent| spent.value());
        Ok(held(id.value(), ttl.value(), spent_ms))
    });
    leases.collect()
}

pub(super) fn read_standing(
    table: &impl ReadableTable<&'static str, &'static [u8]>,
) -> Result<Standing, redb::Error> {
    let stored = table.get(STANDING)?;
    let stored = stored.ok_or_else(|| redb::Error::Corrupted("it names no member".to_owned()))?;
    Standing::decode(stored.value()).map_err(unreadable)
}

pub(super) fn read_applied(
    table: &impl ReadableTable<&'static str, &'static [u8]>,
) -> Result<SnapshotMeta, redb::Error> {
    match table.get(APPLIED)? {
        Some(stored) => records::decode_applied(stored.value()).map_err(unreadable),
        None => Ok(SnapshotMeta::default()),
    }
}

/// Shows `visit` the entries from `first` until before `end` or the log's end, each with its size.
pub(super) fn read_log(
    log: &impl ReadableTable<u64, &'static [u8]>,
    first: u64,
    end: u64,
    visit: &mut dyn FnMut(Entry, usize),
) -> Result<(), redb::Error> {
    for (index, row) in (first..end).zip(log.range(first..)?) {
        let (_, stored) = row?;
        let entry = records::decode_entry(stored.value()).map_err(unreadable)?;
        if entry.log_id.index != index {
            return Err(lacks_entry(index));
        }
        visit(entry, stored.value().len());
    }
    Ok(())
}

pub(super) fn lacks_entry(index: u64) -> redb::Error {
    redb::Error::Corrupted(format!("its log lacks entry {index}"))
}

fn unreadable(error: RecordError) -> redb::Error {
    match error {
        RecordError::Damaged { .. } => redb::Error::Corrupted(error.to_string()),
        RecordError::TooNew { .. } => io::Error::other(error).into(),
    }
}
