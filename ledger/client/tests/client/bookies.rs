//! A model of a bookie behind an unreliable link, and a cluster of them.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_bookie::{AddClass, AddError, Answer, BookieId, Entry, EntryId, LedgerId, Unknown};
use geminga_coord::simulated::Simulated;
use geminga_ledger_client::link::{Adds, Link, ReadRequest};
use geminga_ledger_client::{
    BookieInfo, Bookies, Config, LedgerRecord, Ledgers, Quorum, Status, Totals, Writer,
};
use geminga_shard::sync::Notify;
use geminga_shard::{BufferPool, ShardId, Slot, mailbox, random, spawn, time};

#[derive(Default)]
pub struct Model {
    id: u128,
    pub entries: RefCell<BTreeMap<(LedgerId, EntryId), Entry>>,
    fenced: RefCell<BTreeSet<LedgerId>>,
    /// The share of fences, reads and deletions that never arrive.
    pub lost_percent: Cell<u64>,
    pub refuses_adds: Cell<bool>,
    pub add_delay_us_max: Cell<u64>,
    /// Answers nothing, and its link never gives up.
    pub frozen: Cell<bool>,
    pub reads: Cell<u64>,
    /// Entries handed to its link.
    pub sent: Cell<u64>,
    /// Stores one entry at a time over all ledgers, and its link tells their whole backlog.
    pub is_shared: Cell<bool>,
    busy_until: Cell<Option<time::Instant>>,
}

/// What the tests' entries take on a link.
const ENTRY_BYTES: usize = 72;

pub async fn pause(us_max: u64) {
    time::sleep(Duration::from_micros(random::below(us_max + 1))).await;
}

impl Model {
    async fn thawed(&self) {
        while self.frozen.get() {
            time::sleep(Duration::from_millis(50)).await;
        }
    }

    async fn take_time_to_add(&self) {
        if !self.is_shared.get() {
            return pause(self.add_delay_us_max.get()).await;
        }
        let now = time::now();
        let start = self.busy_until.get().map_or(now, |until| until.max(now));
        let end = start + Duration::from_micros(random::below(self.add_delay_us_max.get() + 1));
        self.busy_until.set(Some(end));
        time::sleep(end - now).await;
    }

    async fn arrives(&self) -> Result<(), String> {
        self.thawed().await;
        pause(300).await;
        (random::below(100) >= self.lost_percent.get())
            .then_some(())
            .ok_or("lost".to_owned())
    }

    fn held(&self, ledger: LedgerId, first: EntryId, last: EntryId) -> Vec<Entry> {
        let entries = self.entries.borrow();
        entries
            .range((ledger, first)..=(ledger, last))
            .map(|(_, it)| it.clone())
            .collect()
    }

    fn store(&self, entry: Entry, class: AddClass) -> Result<EntryId, AddError> {
        let (ledger, id) = (entry.header.ledger, entry.header.entry);
        if self.refuses_adds.get() {
            return Err(AddError::NoSpace);
        }
        if class != AddClass::Recovery && self.fenced.borrow().contains(&ledger) {
            return Err(AddError::Fenced);
        }
        let before = self
            .entries
            .borrow_mut()
            .insert((ledger, id), entry.clone());
        assert!(before.is_none_or(|before| before == entry), "copies differ");
        Ok(id)
    }
}

struct ModelLink(Rc<Model>);

struct Stream {
    model: Rc<Model>,
    sent: mailbox::Sender<Entry>,
    answer: Rc<RefCell<Result<Option<EntryId>, AddError>>>,
    answered: Rc<Notify>,
}

impl Adds for Stream {
    fn add(&mut self, entry: &Entry) -> Result<(), AddError> {
        self.model.sent.update(|sent| sent + 1);
        // A stream that has failed is closed, and reports that as its answer.
        let _ = self.sent.try_send(entry.clone());
        Ok(())
    }

    fn poll_confirmed(
        &mut self,
        cx: &mut Context<'_>,
        seen: Option<EntryId>,
    ) -> Poll<Result<EntryId, AddError>> {
        self.answered.register(cx.waker());
        let confirmed = self.answer.borrow().clone()?.filter(|&it| Some(it) > seen);
        confirmed.map_or(Poll::Pending, |entry| Poll::Ready(Ok(entry)))
    }

    fn link_backlog_bytes(&self) -> usize {
        let model = &self.model;
        match model.is_shared.get() {
            true => (model.sent.get() as usize - model.entries.borrow().len()) * ENTRY_BYTES,
            false => 0,
        }
    }
}

impl Link for ModelLink {
    fn open_adds(
        &self,
        _: LedgerId,
        class: AddClass,
    ) -> LocalBoxFuture<'_, Result<Box<dyn Adds>, AddError>> {
        let (sent, mut arriving) = mailbox::channel(4096);
        let (answer, answered) = (Rc::new(RefCell::new(Ok(None))), Rc::<Notify>::default());
        let stream = Stream {
            model: self.0.clone(),
            sent,
            answer: answer.clone(),
            answered: answered.clone(),
        };
        let model = self.0.clone();
        drop(spawn(async move {
            while answer.borrow().is_ok()
                && let Some(entry) = arriving.recv().await
            {
                model.thawed().await;
                model.take_time_to_add().await;
                *answer.borrow_mut() = model.store(entry, class).map(Some);
                answered.notify_all();
            }
        }));
        async {
            self.0.thawed().await;
            Ok(Box::new(stream) as Box<dyn Adds>)
        }
        .boxed_local()
    }

    fn fence(&self, ledger: LedgerId) -> LocalBoxFuture<'_, Result<Option<EntryId>, String>> {
        async move {
            self.0.arrives().await?;
            self.0.fenced.borrow_mut().insert(ledger);
            let held = self.0.held(ledger, EntryId(0), EntryId(u64::MAX));
            Ok(held
                .iter()
                .filter_map(|entry| entry.header.last_confirmed)
                .max())
        }
        .boxed_local()
    }

    fn read<'a>(&'a self, run: ReadRequest, _: &'a BufferPool) -> LocalBoxFuture<'a, Answer> {
        async move {
            if let Err(reason) = self.0.arrives().await {
                return Answer::Unknown(Unknown(reason));
            }
            self.0
                .fenced
                .borrow_mut()
                .extend(run.fence.then_some(run.ledger));
            let mut held = self.0.held(run.ledger, run.first, run.last);
            self.0.reads.update(|reads| reads + 1);
            held.truncate(match run.fence {
                true => 1 + random::below(8) as usize,
                false => (run.bytes_max / 8).max(1),
            });
            match held.first() {
                Some(entry) if entry.header.entry == run.first => Answer::Found(held),
                _ => Answer::Absent,
            }
        }
        .boxed_local()
    }

    fn delete<'a>(&'a self, ledgers: &'a [LedgerId]) -> LocalBoxFuture<'a, Result<(), String>> {
        async move {
            self.0.arrives().await?;
            self.0
                .entries
                .borrow_mut()
                .retain(|(ledger, _), _| !ledgers.contains(ledger));
            Ok(())
        }
        .boxed_local()
    }
}

struct Models(Vec<Rc<Model>>);

impl Bookies for Models {
    /// Each has a rack of its own.
    fn list(&self) -> Rc<[BookieInfo]> {
        let info = |model: &Rc<Model>| BookieInfo {
            id: BookieId(model.id),
            status: Status::Writable,
            rack: model.id.to_string(),
            free_bytes: 0,
            is_full: false,
        };
        self.0.iter().map(info).collect()
    }

    fn link(&self, bookie: BookieId) -> Option<Rc<dyn Link>> {
        Some(Rc::new(ModelLink(self.0.get(bookie.0 as usize)?.clone())))
    }
}

pub struct Cluster {
    pub store: Simulated,
    pub bookies: Vec<Rc<Model>>,
    quorum: Quorum,
}

impl Cluster {
    pub fn new(ensemble: u8, write: u8, ack: u8) -> Self {
        Self::with_spares((ensemble, write, ack), 0)
    }

    pub fn with_spares((ensemble, write, ack): (u8, u8, u8), spares: u8) -> Self {
        let bookie = |id: u8| {
            Rc::new(Model {
                id: id.into(),
                ..Model::default()
            })
        };
        Self {
            store: Simulated::new(),
            bookies: (0..ensemble + spares).map(bookie).collect(),
            quorum: Quorum::new(ensemble, write, ack).unwrap(),
        }
    }

    pub fn client(&self, shard: u16, shards: usize) -> Ledgers {
        let config = Config {
            lag_bytes_max: 100 * ENTRY_BYTES,
            ..Config::new(self.quorum)
        };
        let bookies = Rc::new(Models(self.bookies.clone()));
        Ledgers::with_bookies(
            self.store.metadata(),
            bookies,
            config,
            ShardId(shard),
            shards,
        )
    }

    pub async fn record(&self, ledger: LedgerId) -> LedgerRecord {
        let found = LedgerRecord::fetch(&self.store.metadata(), ledger).await;
        found.unwrap().unwrap().0
    }

    /// The bookie at that position of the ledger's last ensemble.
    pub async fn member(&self, ledger: LedgerId, position: usize) -> &Model {
        let bookie = self.record(ledger).await.last_fragment().ensemble[position];
        &self.bookies[bookie.0 as usize]
    }

    pub async fn close(&self, writer: Writer) -> LedgerRecord {
        let ledger = writer.id();
        let closed = self.store.metadata().settle(writer.close().0).await;
        assert!(closed.unwrap().is_some());
        self.record(ledger).await
    }

    pub async fn create(&self, client: &Ledgers, slot: Slot) -> Writer {
        let ledger = client.allocate(slot, None).await.unwrap();
        let draft = client.draft(ledger, "log", self.quorum).unwrap();
        let created = self
            .store
            .metadata()
            .settle(draft.txn())
            .await
            .unwrap()
            .unwrap();
        draft.open(created, AddClass::Data, Totals::default()).await
    }

    pub fn copies(&self, ledger: LedgerId, entry: u64) -> usize {
        let key = (ledger, EntryId(entry));
        self.bookies
            .iter()
            .filter(|it| it.entries.borrow().contains_key(&key))
            .count()
    }
}
