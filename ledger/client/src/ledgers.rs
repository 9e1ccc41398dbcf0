//! A shard's way to ledgers: its links to bookies, its block of ids, and its tombstone collector.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use geminga_bookie::{AddClass, Answer, Bookie, BookieId, LedgerId};
use geminga_coord::{Metadata, Revision, Txn};
use geminga_shard::time::{self, Instant};
use geminga_shard::{BufferPool, Durations, ShardId, Slot, Task, random, spawn_background};

use crate::bookies::Sole;
use crate::ids::Allocator;
use crate::link::{Link, ReadRequest};
use crate::record::{self, LedgerRecord, State};
use crate::restore::{Aftermath, Floor};
use crate::tombstones::{self, Signals};
use crate::{
    BookieInfo, Bookies, Config, Counters, LedgerError, Quorum, Reader, Status, Totals, Writer,
    placement,
};

/// How long a bookie that has failed is chosen last. By then a dead one has lost its lease.
const SHUN: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Ledgers(pub(crate) Rc<Inner>);

pub(crate) struct Inner {
    pub metadata: Metadata,
    pub config: Config,
    pub counters: Counters,
    pub quorum_waits: RefCell<Durations>,
    pub signals: Signals,
    bookies: Rc<dyn Bookies>,
    /// When each bookie last failed.
    failures: RefCell<BTreeMap<BookieId, Instant>>,
    shard: ShardId,
    shards: usize,
    ids: Allocator,
    aftermath: RefCell<Aftermath>,
    collector: Cell<Option<Task<()>>>,
}

/// A ledger that exists once its [transaction](Draft::txn) is applied.
pub struct Draft {
    ledgers: Ledgers,
    id: LedgerId,
    record: LedgerRecord,
}

impl Ledgers {
    /// Keeps one copy of each entry, on this shard's part of the `local` bookie.
    pub fn new(metadata: Metadata, local: Bookie, shard: ShardId, shards: usize) -> Self {
        let (bookies, config) = (Rc::new(Sole::new(local)), Config::new(Quorum::SINGLE));
        Self::with_bookies(metadata, bookies, config, shard, shards)
    }

    /// Tombstones are collected from now until [`Ledgers::stop`].
    pub fn with_bookies(
        metadata: Metadata,
        bookies: Rc<dyn Bookies>,
        config: Config,
        shard: ShardId,
        shards: usize,
    ) -> Self {
        let ledgers = Self(Rc::new(Inner {
            metadata,
            config,
            counters: Counters::default(),
            quorum_waits: RefCell::default(),
            signals: Signals::default(),
            bookies,
            failures: RefCell::default(),
            shard,
            shards,
            ids: Allocator::default(),
            aftermath: RefCell::default(),
            collector: Cell::new(None),
        }));
        let collector = spawn_background(tombstones::collect_until_stopped(ledgers.clone()));
        ledgers.0.collector.set(Some(collector));
        ledgers
    }

    /// Abides by what a restore has left. Call it at once, before any await.
    pub fn after(self, restore: Aftermath) -> Self {
        self.0.aftermath.replace(restore);
        self
    }

    /// Whether the metadata may be out of date, so that nothing is to be deleted on its word.
    pub fn suspends_deletion(&self) -> bool {
        self.0.aftermath.borrow().suspends_deletion()
    }

    pub(crate) fn is_restored(&self) -> bool {
        self.0.aftermath.borrow().is_restored
    }

    pub fn floor(&self) -> Floor {
        self.0.aftermath.borrow().floor
    }

    /// Ends tombstone collection. What is left is collected after the next start.
    pub async fn stop(&self) {
        self.0.signals.stop();
        if let Some(collector) = self.0.collector.take() {
            collector.await;
        }
    }

    /// Whether ledgers of `slot` belong to this shard.
    pub fn serves(&self, slot: Slot) -> bool {
        slot.shard(self.0.shards) == self.0.shard
    }

    pub fn shard_count(&self) -> usize {
        self.0.shards
    }

    /// Whether bookies that are about to refuse data leave too few for the default ack quorum.
    pub fn is_full(&self) -> bool {
        let bookies = self.0.bookies.list();
        let takers = bookies
            .iter()
            .filter(|it| !it.is_full && it.status != Status::Down);
        let (_, _, ack) = self.default_quorum().sizes();
        bookies.iter().any(|it| it.is_full) && takers.count() < ack.into()
    }

    /// The largest ensemble that can be placed. Bookies that are down count.
    pub fn bookie_count(&self) -> usize {
        self.0.bookies.list().len()
    }

    pub fn default_quorum(&self) -> Quorum {
        self.0.config.quorum
    }

    pub fn counters(&self) -> &Counters {
        &self.0.counters
    }

    /// For each entry of this shard's writers, the time from sending it to its ack quorum.
    pub fn quorum_waits(&self) -> Durations {
        self.0.quorum_waits.borrow().clone()
    }

    /// An id that nobody has had before, greater than `above`.
    pub async fn allocate(
        &self,
        slot: Slot,
        above: Option<LedgerId>,
    ) -> Result<LedgerId, LedgerError> {
        let Inner { ids, metadata, .. } = &*self.0;
        Ok(ids.allocate(metadata, slot, above, None).await?)
    }

    /// An id greater than all that anyone had when the metadata store was at `revision`.
    pub async fn allocate_after(
        &self,
        slot: Slot,
        revision: Option<Revision>,
    ) -> Result<LedgerId, LedgerError> {
        let Inner { ids, metadata, .. } = &*self.0;
        Ok(ids.allocate(metadata, slot, None, revision).await?)
    }

    /// Plans a ledger with a freshly [allocated](Ledgers::allocate) id, for the log named `owner`.
    pub fn draft(&self, id: LedgerId, owner: &str, quorum: Quorum) -> Result<Draft, LedgerError> {
        let (bookies, size) = (self.candidates(), quorum.members());
        let Some(ensemble) = placement::ensemble(&bookies, size, random::below) else {
            let reason = format!("it needs {size} bookies, and there are {}", bookies.len());
            return Err(LedgerError::Bookies { ledger: id, reason });
        };
        let mut record = LedgerRecord {
            state: State::Open,
            quorum,
            fragments: Vec::with_capacity(1),
            owner: owner.to_owned(),
        };
        record.start_fragment(0, ensemble);
        Ok(Draft {
            ledgers: self.clone(),
            id,
            record,
        })
    }

    /// Opens a ledger for reading, without fencing it.
    pub async fn reader(&self, ledger: LedgerId) -> Result<Reader, LedgerError> {
        let (record, _) = self.fetch(ledger).await?;
        Ok(Reader::new(self.clone(), ledger, record))
    }

    /// The bookies to place copies on. One that has failed lately ranks as read-only.
    pub(crate) fn candidates(&self) -> Vec<BookieInfo> {
        let mut bookies = self.0.bookies.list().to_vec();
        for bookie in bookies.iter_mut().filter(|it| self.shuns(it.id)) {
            bookie.status = bookie.status.max(Status::ReadOnly);
        }
        bookies
    }

    pub(crate) fn shun(&self, bookie: BookieId) {
        let mut failures = self.0.failures.borrow_mut();
        failures.retain(|_, failed| failed.elapsed() < SHUN);
        failures.insert(bookie, time::now());
    }

    pub(crate) fn shuns(&self, bookie: BookieId) -> bool {
        let failures = self.0.failures.borrow();
        failures.get(&bookie).is_some_and(|it| it.elapsed() < SHUN) || self.is_down(bookie)
    }

    pub(crate) fn is_down(&self, bookie: BookieId) -> bool {
        let is_up = |it: &BookieInfo| it.id == bookie && it.status != Status::Down;
        !self.0.bookies.list().iter().any(is_up)
    }

    pub(crate) async fn fetch(
        &self,
        ledger: LedgerId,
    ) -> Result<(LedgerRecord, Revision), LedgerError> {
        let found = LedgerRecord::fetch(&self.0.metadata, ledger).await?;
        found.ok_or(LedgerError::Missing(ledger))
    }

    pub(crate) fn link(&self, bookie: BookieId) -> Result<Rc<dyn Link>, String> {
        let link = self.0.bookies.link(bookie);
        link.ok_or_else(|| format!("bookie {bookie} is down"))
    }

    /// A bookie's answer, or why there is none.
    pub(crate) fn read_on(
        &self,
        bookie: BookieId,
        request: ReadRequest,
        pool: &BufferPool,
    ) -> impl Future<Output = Result<Answer, String>> + use<> {
        let (link, pool) = (self.link(bookie), pool.clone());
        async move {
            match link?.read(request, &pool).await {
                Answer::Unknown(reason) => Err(reason.to_string()),
                Answer::Found(run) if !request.is_answered_by(&run) => {
                    Err(format!("bookie {bookie} answered with other entries"))
                }
                answer => Ok(answer),
            }
        }
    }
}

impl Draft {
    pub fn txn(&self) -> Txn {
        let key = record::key(self.id);
        Txn::new().if_absent(&key).put(key, self.record.encode())
    }

    /// Starts writing the ledger that was `created` at that revision, counting on from `totals`. If
    /// the bookies refuse, the writer reports why and can still close the ledger.
    pub async fn open(self, created: Revision, class: AddClass, totals: Totals) -> Writer {
        Writer::open(&self.ledgers, self.id, self.record, created, class, totals).await
    }
}
