//! A loaded topic: its log, its producers and subscriptions, and its life from load to unload.

mod access;
mod backlog;
pub mod browse;
mod crowding;
mod dedup;
mod deletion;
mod doubts;
mod holding;
mod inspect;
mod intake;
mod markers;
mod operations;
mod policies;
mod producer;
mod publish;
mod rates;
mod reading;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
mod registry;
mod replication;
mod revocation;
mod screen;
mod sequences;
mod shared;
mod standing;
mod subscribe;
mod transactions;
mod upkeep;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures::channel::oneshot;
use futures::lock::Mutex;
use geminga_coord::Txn;
use geminga_log::{Log, LogError, Offset, Position};
use geminga_netproto::pulsar::proto::MessageIdData;
use geminga_shard::sync::Notify;
use geminga_shard::time::{self, Instant};
use geminga_shard::{spawn_background, touch};
use tracing::{error, warn};

use self::access::Producers;
use self::backlog::Backlog;
use self::dedup::Dedup;
pub(crate) use self::intake::Intake;
use self::markers::Markers;
pub(crate) use self::markers::SNAPSHOTS_NOTE;
pub(crate) use self::producer::{Claim, Producer, Welcome};
use self::publish::Publishing;
use self::rates::Rates;
pub(crate) use self::registry::Topics;
use self::replication::Replication;
pub(crate) use self::replication::{Inbound, is_reserved, resume_replication};
pub(crate) use self::shared::Shared;
use self::standing::Standing;
pub(crate) use self::subscribe::{Start, SubscriptionSpec};
pub use self::transactions::Question;
use crate::compaction::Compaction;
use crate::policy::Rules;
use crate::quota::Tenancy;
use crate::stats::Meter;
use crate::subscription::{Shelves, Subscription};
use crate::tasks::Tasks;
use crate::{BrokerError, TopicName};

/// Of every record in `records.fbs`.
const FORMAT_VERSION: u16 = 1;

pub(crate) struct Topic {
    pub name: TopicName,
    pub partition: Option<u32>,
    pub log: Log,
    /// In a cluster, the term of its bundle when it was loaded.
    pub term: Option<u64>,
    pub shared: Rc<Shared>,
    pub tenancy: Rc<Tenancy>,
    /// The subscriptions' tasks, and those of its quotas.
    pub tasks: Tasks,
    pub outflow: Meter,
    /// The most messages in an entry that has been published or delivered since the load.
    pub largest_batch: Cell<u32>,
    pub compaction: Compaction,
    pub shelves: Shelves,
    producers: Producers,
    publishing: Publishing,
    rates: OnceCell<Box<Rates>>,
    replication: OnceCell<Box<Replication>>,
    transactions: OnceCell<Box<transactions::Buffer>>,
    backlog: Backlog,
    markers: Markers,
    reported: reading::Reported,
    standing: Cell<Standing>,
    /// `None` while deduplication is off.
    dedup: RefCell<Option<Dedup>>,
    /// It holds an id whose entry was never appended.
    dedup_is_void: Cell<bool>,
    rules: RefCell<Rc<Rules>>,
    subscriptions: RefCell<BTreeMap<Rc<str>, Rc<Subscription>>>,
    /// Held while producers join, while cursors and notes change, and while the log is trimmed or closed.
    changes: Mutex<()>,
    /// Every entry before this has had its receipt.
    answered: Cell<Offset>,
    /// By a client or an operator.
    last_asked: Cell<Instant>,
    /// When it last had a producer or consumer.
    last_active_ms: Cell<u64>,
    /// Whether anyone has asked for the topic since the request that loaded it.
    wanted_again: Cell<bool>,
    closing: Cell<bool>,
    /// Set if it is closing in order to be deleted.
    erasure: Cell<Option<Erasure>>,
    work: Notify,
}

struct Erasure {
    /// Commits along with the end of the log.
    txn: Txn,
    done: oneshot::Sender<Result<(), LogError>>,
}

impl Topic {
    fn new(
        name: TopicName,
        log: Log,
        standing: Standing,
        compaction: Compaction,
        term: Option<u64>,
        shared: Rc<Shared>,
    ) -> Rc<Self> {
        Rc::new_cyclic(|topic| Self {
            partition: name.as_partition().map(|(_, index)| index),
            tenancy: shared.tenants.get(name.namespace().tenant()),
            name,
            term,
            rules: RefCell::new(Rules::of_broker(&shared.config).into()),
            shared,
            tasks: Tasks::default(),
            outflow: Meter::new(),
            largest_batch: Cell::new(0),
            compaction,
            shelves: Shelves::default(),
            producers: Producers::default(),
            publishing: Publishing::new(&log),
            rates: OnceCell::new(),
            replication: OnceCell::new(),
            transactions: OnceCell::new(),
            backlog: Backlog::default(),
            markers: Markers::default(),
            reported: Default::default(),
            standing: Cell::new(standing),
            dedup: RefCell::default(),
            dedup_is_void: Cell::new(false),
            subscriptions: RefCell::new(
                (log.cursors().into_iter())
                    .filter(|(name, _)| !is_reserved(name))
                    .map(|(name, cursor)| Subscription::new(&name, cursor, true, topic.clone()))
                    .map(|subscription| (subscription.name.clone(), subscription))
                    .collect(),
            ),
            changes: Mutex::new(()),
            answered: Cell::new(log.end()),
            last_asked: Cell::new(time::now()),
            last_active_ms: Cell::new(log.last_active_ms()),
            erasure: Cell::new(None),
            wanted_again: Cell::new(false),
            closing: Cell::new(false),
            work: Notify::default(),
            log,
        })
    }

    /// Sends receipts until the topic is closed, and then closes or deletes its log.
    async fn run(self: Rc<Self>) {
        self.tenancy.lane.enter();
        if let Err(error) = poll_fn(|cx| self.poll_receipts(cx)).await {
            self.fail(&error);
            self.abandon_answers(&error.into());
        }
        // Thousands may close at once. A task of its own also keeps this long-lived one small.
        spawn_background(async move { self.finish().await }).await;
    }

    async fn finish(&self) {
        self.compaction.close().await;
        let _changes = self.changes.lock().await;
        self.close_subscriptions().await;
        let erasure = self.erasure.take();
        self.close_replication(erasure.is_some()).await;
        self.close_transactions(erasure.is_none()).await;
        if let Some(Erasure { txn, done }) = erasure {
            // Whoever asked may have given up.
            let _ = done.send(self.log.delete(txn).await);
        } else {
            // A failure leaves the last snapshot, and entries to replay.
            let _ = self.save_sequences().await;
            self.save_snapshots().await;
            self.leave_deadline().await;
            if let Err(error) = self.log.close().await {
                warn!(topic = %self.name, "left unclosed, to be recovered on its next load: {error}");
            }
        }
        self.tasks.join().await;
    }

    /// Closes a topic that could not be brought up, and leaves its notes and deadline as they are.
    async fn abandon(&self) {
        self.close();
        self.compaction.close().await;
        self.close_subscriptions().await;
        self.close_transactions(false).await;
        // The next load recovers whatever this leaves.
        let _ = self.log.close().await;
    }

    fn poll_receipts(self: &Rc<Self>, cx: &mut Context<'_>) -> Poll<Result<(), LogError>> {
        touch(self);
        self.work.register(cx.waker());
        loop {
            self.answer_confirmed(self.answered.get());
            self.watch_backlog();
            if self.closing.get() && !self.publishing.owes_answers() {
                return Poll::Ready(Ok(()));
            }
            self.answered.set(std::task::ready!(
                self.log.poll_confirmed(cx, self.answered.get())
            )?);
            self.update_cache();
        }
    }

    /// Starts a task that takes its turns as the tenant's, and that closing waits for.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.tenancy.lane.host(|| self.tasks.spawn(task));
    }

    /// Sends every client away and unloads. They come back to a freshly loaded topic.
    pub fn close(&self) {
        if !self.closing.replace(true) {
            if self.is_in_use() {
                self.touch();
            }
            self.evict_producers();
            self.stir_replicators();
            self.markers.close();
            self.subscription_list()
                .iter()
                .for_each(|subscription| subscription.evict_consumers());
            self.work.notify_all();
        }
    }

    /// A log's errors are final, and only loading it again tells what it holds.
    pub fn fail(&self, error: &LogError) {
        if !self.closing.get() {
            error!(topic = %self.name, "unloading: {error}");
        }
        self.close();
    }

    fn apply(&self, rules: impl Into<Rc<Rules>>) {
        let rules = rules.into();
        self.log.set_quorum(rules.quorum);
        let deduplicates = rules.deduplication && self.name.is_persistent();
        let dedup = self.dedup.take();
        self.dedup
            .replace(deduplicates.then(|| dedup.unwrap_or_else(Dedup::new)));
        for producer in self.producers.list() {
            if rules.encryption_required && producer.may_send_unencrypted() {
                self.evict(&producer);
            }
        }
        self.rules.replace(rules);
        self.follow_rates();
        self.follow_backlog_quotas();
        // Consumers and subscriptions above a new limit stay.
        self.stir_subscriptions();
    }

    /// Whether it takes no more messages, and its end is final.
    pub fn is_terminated(&self) -> bool {
        self.standing.get().terminated
    }

    pub fn is_in_use(&self) -> bool {
        !self.producers.is_empty()
            || (self.subscriptions.borrow().values())
                .any(|subscription| subscription.consumer_count() > 0)
    }

    /// A consumer that takes any schema does not count.
    pub fn is_in_use_or_has_data(&self) -> bool {
        let subscriptions = self.subscriptions.borrow();
        !self.producers.is_empty()
            || (subscriptions.values()).any(|it| it.has_consumers_with_a_schema())
            || self.log.start() < self.log.end()
            || self.compaction.report().is_some()
    }

    pub fn rules(&self) -> Rc<Rules> {
        self.rules.borrow().clone()
    }

    /// Fails, and has the topic unloaded, if another broker has taken it over.
    pub async fn check_owner(&self) -> Result<(), BrokerError> {
        if self.term.is_some() {
            self.log.check_owner().await?;
        }
        Ok(())
    }

    pub fn check_open(&self) -> Result<(), BrokerError> {
        if self.closing.get() {
            Err(BrokerError::UNLOADING)
        } else {
            Ok(())
        }
    }

    fn touch(&self) {
        self.last_asked.set(time::now());
        self.last_active_ms.set(time::wall_ms());
    }

    pub fn subscription_list(&self) -> Vec<Rc<Subscription>> {
        self.subscriptions.borrow().values().cloned().collect()
    }

    /// The oldest entry that an attached consumer may still be sent.
    fn needed_from(&self) -> Option<Offset> {
        self.subscriptions
            .borrow()
            .values()
            .inspect(|subscription| touch(*subscription))
            .filter_map(|subscription| subscription.needs_from())
            .min()
    }

    /// Whether it has no producer, and consumers that have been sent everything.
    pub fn is_only_awaited(&self) -> bool {
        self.producers.is_empty() && self.needed_from() >= Some(self.log.readable_end())
    }

    fn update_cache(&self) {
        let readers = [self.needed_from(), self.replicators_need_from()];
        self.log.cache_from(readers.into_iter().flatten().min());
    }

    /// Frees what is no longer needed while its buffer is still in the processor's cache. With several
    /// subscriptions, asking all after each one's turn would cost more than it saves.
    pub fn note_delivery(&self) {
        if self.subscriptions.borrow().len() == 1 {
            self.update_cache();
        }
    }

    pub fn load(&self) -> u64 {
        self.publishing.meter.load() + self.outflow.load()
    }
}

pub(crate) fn message_id(position: Position, partition: Option<u32>) -> MessageIdData {
    MessageIdData {
        ledger_id: position.ledger.0,
        entry_id: position.entry.0,
        partition: partition.map(|index| index as i32),
        ..MessageIdData::default()
    }
}
