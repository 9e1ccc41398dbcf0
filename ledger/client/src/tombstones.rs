//! Deleting ledgers. One transaction swaps a ledger's record for a tombstone. The shard that serves
//! the ledger's slot then has the bookies delete it, and removes the tombstone last, so a crash only
//! repeats work. A bookie that is down is left a chore instead.
//!
//! Nothing is ever deleted because a listing lacks it.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use flatbuffers::FlatBufferBuilder;
use futures::TryStreamExt;
use futures::future::join_all;
use geminga_bookie::{BookieId, LedgerId};
use geminga_coord::{
    Metadata, MetadataError, RecordError, TXN_OPERATIONS_MAX, Txn, Versioned, record,
};
use geminga_shard::sync::Notify;
use geminga_shard::time::timeout;

use crate::record::{FORMAT_VERSION, bookie_id, ledger_in, stored_bookie};
use crate::records_generated::{TombstoneRecord, TombstoneRecordArgs};
use crate::{LedgerError, Ledgers, chores};

const PREFIX: &str = "/tombstones/";

/// Finds tombstones that nobody announced, because their transaction's outcome was unknown.
const RESCAN: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct Signals {
    wanted: Cell<bool>,
    stopped: Cell<bool>,
    changed: Notify,
}

impl Signals {
    pub fn stop(&self) {
        self.stopped.set(true);
        self.changed.notify_all();
    }
}

fn key(ledger: LedgerId) -> String {
    format!("{PREFIX}{:016x}", ledger.0)
}

/// Has `bookies` delete a ledger that has no record.
pub(crate) fn put(ledger: LedgerId, bookies: BTreeSet<BookieId>) -> Txn {
    let mut builder = FlatBufferBuilder::new();
    let fields = TombstoneRecordArgs {
        bookies: Some(builder.create_vector_from_iter(bookies.into_iter().map(stored_bookie))),
    };
    let root = TombstoneRecord::create(&mut builder, &fields);
    Txn::new().put(
        key(ledger),
        record::seal_table(FORMAT_VERSION, builder, root),
    )
}

/// Whether a tombstone has `bookie` delete `ledger`.
pub(crate) async fn names(
    metadata: &Metadata,
    ledger: LedgerId,
    bookie: BookieId,
) -> Result<bool, MetadataError> {
    let stored = metadata.get(&key(ledger)).await?;
    let tombstone = stored.map(|it| decode((key(ledger), it))).transpose()?;
    Ok(tombstone.is_some_and(|it| it.holders.contains(&bookie)))
}

impl Ledgers {
    /// The transaction that deletes `ledger`: one condition and two writes. Commit it together with
    /// unlisting the ledger, then call [`Ledgers::collect_soon`].
    ///
    /// The ledger need not be closed if nothing relies on its entries: once its record is gone, no
    /// bookie admits its writer again.
    pub async fn deletion(&self, ledger: LedgerId) -> Result<Txn, LedgerError> {
        let (deleted, revision) = self.fetch(ledger).await?;
        let key = crate::record::key(ledger);
        let txn = Txn::new().if_revision(&key, revision).delete(key);
        Ok(txn.and(put(ledger, deleted.bookies())))
    }

    /// Collects now, for a caller that is about to exit.
    pub async fn collect(&self) -> Result<(), MetadataError> {
        collect(self).await
    }

    pub fn collect_soon(&self) {
        self.0.signals.wanted.set(true);
        self.0.signals.changed.notify_all();
    }
}

pub(crate) async fn collect_until_stopped(ledgers: Ledgers) {
    let signals = &ledgers.0.signals;
    while !signals.stopped.get() {
        signals.wanted.set(false);
        let pause = match collect(&ledgers).await {
            Ok(()) => RESCAN,
            Err(error) => {
                tracing::warn!(%error, "cannot collect deleted ledgers yet");
                RETRY
            }
        };
        let due = || signals.wanted.get() || signals.stopped.get();
        let _ = timeout(pause, signals.changed.wait_until(due)).await;
    }
}

struct Tombstone {
    key: String,
    ledger: LedgerId,
    /// The bookies that may still hold the ledger.
    holders: Vec<BookieId>,
}

fn decode((key, stored): (String, Versioned)) -> Result<Tombstone, RecordError> {
    let fields = record::open_table::<TombstoneRecord>(&key, &stored.value, FORMAT_VERSION)?;
    Ok(Tombstone {
        ledger: ledger_in(&key)?,
        holders: fields.bookies().iter().map(bookie_id).collect(),
        key,
    })
}

async fn collect(ledgers: &Ledgers) -> Result<(), MetadataError> {
    let metadata = &ledgers.0.metadata;
    let mut pages = metadata.pages(PREFIX, TXN_OPERATIONS_MAX);
    while !ledgers.0.signals.stopped.get()
        && let Some(page) = pages.try_next().await?
        && !ledgers.suspends_deletion()
    {
        let mut tombstones = Vec::new();
        for row in page {
            match decode(row) {
                Ok(tombstone) if ledgers.serves(tombstone.ledger.slot()) => {
                    tombstones.push(tombstone)
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::error!(%error, "keeping a ledger with an unreadable tombstone")
                }
            }
        }
        delete_on_bookies(ledgers, &mut tombstones).await;
        tombstones.retain(|it| it.holders.iter().all(|&holder| ledgers.is_down(holder)));
        let chores = |it: &Tombstone| {
            let give = |&holder| chores::give_one(holder, it.ledger);
            it.holders.iter().map(give).collect::<Vec<_>>()
        };
        let chores: Vec<_> = tombstones.iter().flat_map(chores).collect();
        for some in chores.chunks(TXN_OPERATIONS_MAX) {
            metadata
                .settle(some.iter().cloned().fold(Txn::new(), Txn::and))
                .await?;
        }
        if !tombstones.is_empty() {
            // Needs no condition: a ledger is deleted once, so its tombstone never comes back.
            let keys = tombstones.into_iter().map(|tombstone| tombstone.key);
            metadata.settle(keys.fold(Txn::new(), Txn::delete)).await?;
        }
    }
    Ok(())
}

async fn delete_on_bookies(ledgers: &Ledgers, tombstones: &mut [Tombstone]) {
    let mut held = BTreeMap::<BookieId, Vec<LedgerId>>::new();
    for tombstone in &*tombstones {
        for &holder in tombstone.holders.iter().filter(|&&it| !ledgers.is_down(it)) {
            held.entry(holder).or_default().push(tombstone.ledger);
        }
    }
    let delete = async |(&bookie, held): (&BookieId, &Vec<LedgerId>)| {
        let deleted = async { ledgers.link(bookie)?.delete(held).await }.await;
        if let Err(error) = &deleted {
            tracing::debug!(%bookie, %error, "a bookie has not deleted its ledgers yet");
        }
        deleted.is_ok().then_some(bookie)
    };
    let done = join_all(held.iter().map(delete)).await;
    for tombstone in tombstones {
        tombstone.holders.retain(|&it| !done.contains(&Some(it)));
    }
}
