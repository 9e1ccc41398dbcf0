//! Snapshots in the file: cutting a view of it into pieces, and putting pieces together again.
//!
//! No snapshot is stored, since the tables are one. Pieces gather in tables of their own, which take
//! the place of the live ones in a single transaction.

use std::ops::Bound;

use geminga_coord::embedded::tables::{KEYS, LEASED, LEASES, Rows};
use geminga_coord::served::WriteId;
use redb::{
    Key, ReadTransaction, ReadableTable, TableDefinition, TableHandle, Value, WriteTransaction,
};

use super::records::{self, Piece};
use super::tables::{self, APPLIED, OUTCOMES, OutcomeKey, RECORDS, SPENT, outcome_key};
use crate::types::SnapshotMeta;

/// More than a piece spends on a lease, an outcome, or the framing of a key.
const ROW_BYTES: usize = 64;

/// Where the next piece begins.
#[derive(Clone, Debug)]
pub(super) enum Position {
    Leases(u64),
    Outcomes(Bound<OutcomeKey>),
    Keys(String),
}

impl Position {
    pub(super) const FIRST: Self = Self::Leases(0);
}

/// Fills `piece` with the rows from `position` on, and says where the next begins, if there is one.
/// Keys and values take `bytes`, and one row more; so may the rest.
pub(super) fn cut(
    view: &ReadTransaction,
    mut position: Position,
    bytes: usize,
    piece: &mut Piece,
) -> Result<Option<Position>, redb::Error> {
    let limit = (bytes / ROW_BYTES).max(1);
    if let Position::Leases(from) = position {
        let (terms, spent) = (view.open_table(LEASES)?, view.open_table(SPENT)?);
        piece.leases = tables::read_leases(&terms, &spent, from, limit + 1)?;
        if let Some((next, _)) = piece.leases.split_off(limit.min(piece.leases.len())).pop() {
            return Ok(Some(Position::Leases(next.id.0)));
        }
        position = Position::Outcomes(Bound::Unbounded);
    }
    let from = match position {
        Position::Leases(_) => unreachable!("they were handled above"),
        Position::Keys(from) => from,
        Position::Outcomes(from) => {
            let outcomes = view.open_table(OUTCOMES)?;
            for row in outcomes.range((from, Bound::Unbounded))? {
                let (key, revision) = row?;
                if piece.leases.len() + piece.outcomes.len() >= limit {
                    return Ok(Some(Position::Outcomes(Bound::Included(key.value()))));
                }
                let (after, client, sequence) = key.value();
                let id = WriteId {
                    client,
                    sequence,
                    after,
                };
                piece.outcomes.push((id, revision.value()));
            }
            String::new()
        }
    };
    let limit = limit.saturating_sub(piece.leases.len() + piece.outcomes.len());
    let rows = Rows::committed(view, true)?;
    piece.rows = rows.list("", &from, limit, bytes)?;
    let next = piece
        .rows
        .last()
        .map_or(from, |(key, _)| format!("{key}\0"));
    let ends = rows.list("", &next, 1, 0)?.is_empty();
    Ok((!ends).then_some(Position::Keys(next)))
}

/// The name of each table that a snapshot replaces, and of the one in which its new rows gather.
const REPLACED: [(&str, &str); 5] = [
    ("keys", "incoming_keys"),
    ("leases", "incoming_leases"),
    ("leased", "incoming_leased"),
    ("spent", "incoming_spent"),
    ("outcomes", "incoming_outcomes"),
];

fn incoming<K: Key + 'static, V: Value + 'static>(
    live: TableDefinition<'static, K, V>,
) -> TableDefinition<'static, K, V> {
    let names = REPLACED.iter().find(|(name, _)| *name == live.name());
    TableDefinition::new(names.expect("a snapshot replaces this table").1)
}

/// Deleting and renaming look at no types.
fn named(name: &'static str) -> TableDefinition<'static, (), ()> {
    TableDefinition::new(name)
}

pub(super) fn gather(write: &WriteTransaction, piece: &Piece) -> Result<(), redb::Error> {
    let mut terms = write.open_table(incoming(LEASES))?;
    let mut spent = write.open_table(incoming(SPENT))?;
    for (lease, time) in &piece.leases {
        terms.insert(lease.id.0, lease.ttl.as_secs())?;
        spent.insert(lease.id.0, time.as_millis() as u64)?;
    }
    let mut outcomes = write.open_table(incoming(OUTCOMES))?;
    for (id, revision) in &piece.outcomes {
        outcomes.insert(outcome_key(id), revision)?;
    }
    let mut keys = write.open_table(incoming(KEYS))?;
    let mut leased = write.open_table(incoming(LEASED))?;
    for (key, row) in &piece.rows {
        keys.insert(key.as_str(), (row.revision.0, &row.value[..]))?;
        if let Some(lease) = row.lease {
            leased.insert(key.as_str(), lease.0)?;
        }
    }
    Ok(())
}

pub(super) fn discard(write: &WriteTransaction) -> Result<(), redb::Error> {
    for (_, incoming) in REPLACED {
        write.delete_table(named(incoming))?;
    }
    Ok(())
}

pub(super) fn install(write: &WriteTransaction, applied: &SnapshotMeta) -> Result<(), redb::Error> {
    for (live, incoming) in REPLACED {
        write.delete_table(named(live))?;
        write.rename_table(named(incoming), named(live))?;
    }
    let applied = records::encode_applied(applied);
    write.open_table(RECORDS)?.insert(APPLIED, &applied[..])?;
    Ok(())
}
