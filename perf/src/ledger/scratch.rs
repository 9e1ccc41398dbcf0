//! Ledgers that belong to no topic, so that no broker would ever delete them.
//!
//! The transaction that creates one also lists it under its run, and a run holds a lease. Whoever
//! finds a ledger whose run has no lease deletes it: the run itself as it ends, or else the next.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use geminga_bookie::AddClass;
use geminga_coord::{Metadata, Session, Txn, record};
use geminga_ledger_client::{LedgerError, Ledgers, Totals, Writer, ledger_in};
use geminga_shard::{Slot, random, spawn, time};

const RUNS: &str = "/perf/runs/";
const LEDGERS: &str = "/perf/ledgers/";
const FORMAT_VERSION: u16 = 1;

/// Stands where a ledger's record names its topic.
const OWNER: &str = "geminga perf ledger";

/// As a node's.
const LEASE: Duration = Duration::from_secs(3);

/// Enough for the store to commit many with one sync.
pub const CHANGES_AT_ONCE: usize = 32;

/// A deletion is rejected if repair has changed the ledger's record meanwhile.
const DELETE_ATTEMPTS_MAX: usize = 8;

#[derive(Clone)]
pub struct Scratch {
    metadata: Metadata,
    session: Session,
    run: String,
    /// Holds while the run has its lease, so that no creation lands after the sweep.
    is_alive: Txn,
}

impl Scratch {
    /// The calling shard goes on to keep the lease.
    pub async fn begin(metadata: Metadata) -> Result<Self> {
        let session = Session::new(metadata.clone(), LEASE);
        let run = format!("{:016x}", random::u64());
        spawn(session.clone().run());
        let key = format!("{RUNS}{run}");
        session.publish(&key, record::seal(FORMAT_VERSION, &[]));
        _ = time::timeout(LEASE, session.settled()).await;
        let leased = metadata.get(&key).await?;
        let leased = leased.context("the metadata store grants no lease")?;
        Ok(Self {
            metadata,
            session,
            run,
            is_alive: Txn::new().if_revision(key, leased.revision),
        })
    }

    pub async fn create(&self, ledgers: &Ledgers, slot: Slot) -> Result<Writer> {
        let id = ledgers.allocate(slot, None).await?;
        let draft = ledgers.draft(id, OWNER, ledgers.default_quorum())?;
        let listing = format!("{LEDGERS}{}/{:016x}", self.run, id.0);
        let txn = draft.txn().put(listing, record::seal(FORMAT_VERSION, &[]));
        let created = self.metadata.settle(txn.and(self.is_alive.clone())).await?;
        let created = created.context("this run has lost its lease in the metadata store")?;
        Ok(draft.open(created, AddClass::Data, Totals::default()).await)
    }

    pub async fn end(self, ledgers: &Ledgers) -> Result<()> {
        self.session.end().await?;
        sweep(&self.metadata, ledgers).await.map(drop)
    }
}

/// Deletes the ledgers of every run that has ended, and returns their number.
pub async fn sweep(metadata: &Metadata, ledgers: &Ledgers) -> Result<usize> {
    // In this order, since a run takes its lease before it creates a ledger.
    let mut listings = metadata.list_all(LEDGERS).await?;
    for (key, _) in metadata.list_all(RUNS).await? {
        let alive = key.replacen(RUNS, LEDGERS, 1);
        listings.retain(|(listing, _)| !listing.starts_with(&alive));
    }
    stream::iter(&listings)
        .map(Ok)
        .try_for_each_concurrent(CHANGES_AT_ONCE, |(listing, _)| {
            delete(metadata, ledgers, listing)
        })
        .await?;
    if !listings.is_empty() {
        ledgers.collect().await?;
    }
    Ok(listings.len())
}

async fn delete(metadata: &Metadata, ledgers: &Ledgers, listing: &str) -> Result<()> {
    let ledger = ledger_in(listing)?;
    for _ in 0..DELETE_ATTEMPTS_MAX {
        let deletion = match ledgers.deletion(ledger).await {
            Err(LedgerError::Missing(_)) => Txn::new(),
            deletion => deletion?,
        };
        if metadata.settle(deletion.delete(listing)).await?.is_some() {
            return Ok(());
        }
    }
    bail!("the record of ledger {ledger} keeps changing")
}
