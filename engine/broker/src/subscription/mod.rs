//! A subscription: its cursor, its consumers, and the task that delivers to them.
//!
//! The task runs only while there are consumers or acks to confirm, and all state of delivery
//! goes when the last consumer does.

mod acks;
mod activity;
mod backlog;
mod consumer;
mod detour;
mod inspect;
mod last_id;
mod pace;
mod pending;
mod reading;
mod replicated;
mod requests;
mod routing;
mod shared;
mod single;
mod source;
mod target;

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use geminga_log::{Cursor, LogReader, Offset, Ticket};
use geminga_netproto::pulsar::proto::CommandCloseConsumer;
use geminga_shard::sync::Notify;
use geminga_shard::time::{self, Instant, Sleep};
use geminga_shard::touch;
use tracing::error;

pub(crate) use self::acks::Confirmation;
use self::activity::History;
pub(crate) use self::consumer::{Consumer, ConsumerSpec, Kind};
use self::pending::Holds;
pub(crate) use self::pending::PendingAcks;
pub use self::replicated::AckedFromAfar;
use self::replicated::Mirror;
pub(crate) use self::replicated::{Consumed, Replicated};
pub(crate) use self::requests::check_properties;
pub use self::requests::{Change, Peek, Properties, StoredMessage};
pub(crate) use self::shared::DELAYS_KIND_PREFIX;
use self::shared::SharedDelivery;
pub(crate) use self::shared::Shelves;
use self::single::SingleDelivery;
use self::source::Source;
pub(crate) use self::target::Point;
pub use self::target::{MessageId, Target};
use crate::BrokerError;
use crate::dispatch::{ConsumerKey, Recipient};
use crate::outbox::{Outbox, UNASKED};
use crate::topic::Topic;

/// About 100 µs of work on small entries, after which other tasks get the core.
const ENTRIES_PER_TURN: usize = 512;

/// A turn also covers what was published since the last, or busy producers would outrun it.
const NEWS_PER_TURN_MAX: u64 = 8192;

/// An unreadable entry is never skipped. Delivery stops there, and tries again this often.
const READ_RETRY: Duration = Duration::from_secs(5);

/// How long a reader's cursor waits for it after a seek. Clients come back within a second or so,
/// and after a seek by time they do not say where they were.
const READER_RETURN: Duration = Duration::from_secs(60);

enum Delivery {
    Single(Box<SingleDelivery>),
    Shared(Box<SharedDelivery>),
}

#[derive(Default)]
struct State {
    /// The type of the present or the last consumers.
    kind: Option<Kind>,
    consumers: BTreeMap<ConsumerKey, Rc<Consumer>>,
    joins: u64,
    delivery: Option<Delivery>,
    read_retry: Option<Sleep>,
    confirmations: VecDeque<(Ticket, Confirmation)>,
    running: bool,
    properties: Properties,
    mirror: Option<Box<Mirror>>,
    /// A subscription that is not durable lasts until then even without consumers.
    awaited_until: Option<Instant>,
    unacked_since_ms: u64,
    /// The log's end at the last turn.
    end_seen: Option<Offset>,
}

pub(crate) struct Subscription {
    pub name: Rc<str>,
    pub durable: bool,
    cursor: Cursor,
    topic: Weak<Topic>,
    state: RefCell<State>,
    /// Present while open transactions have acks here.
    holds: RefCell<Option<Box<Holds>>>,
    work: Rc<Notify>,
    history: Rc<History>,
}

impl Subscription {
    pub fn new(name: &str, cursor: Cursor, durable: bool, topic: Weak<Topic>) -> Rc<Self> {
        let mut properties = cursor.properties();
        let state = State {
            mirror: Mirror::extract(&mut properties, cursor.first_unacked()),
            properties,
            ..State::default()
        };
        Rc::new(Self {
            name: name.into(),
            durable,
            cursor,
            topic,
            state: state.into(),
            holds: RefCell::default(),
            work: Rc::default(),
            history: Rc::default(),
        })
    }

    /// What takes its place after a seek.
    pub fn moved_to(&self, cursor: Cursor) -> Rc<Self> {
        let old = self.state.borrow();
        let state = State {
            kind: old.kind,
            properties: old.properties.clone(),
            mirror: old.mirror.as_deref().map(Mirror::after_seek),
            awaited_until: (!self.durable).then(|| time::now() + READER_RETURN),
            ..State::default()
        };
        Rc::new(Self {
            name: self.name.clone(),
            durable: self.durable,
            cursor,
            topic: self.topic.clone(),
            state: state.into(),
            holds: RefCell::default(),
            work: Rc::default(),
            history: self.history.clone(),
        })
    }

    pub fn properties(&self) -> Properties {
        self.state.borrow().properties.clone()
    }

    /// The caller holds the topic's `changes`.
    pub async fn set_properties(
        &self,
        topic: &Topic,
        properties: Properties,
    ) -> Result<(), BrokerError> {
        check_properties(&properties)?;
        if self.durable {
            let all = match &self.state.borrow().mirror {
                Some(mirror) => mirror.stored_with(properties.clone()),
                None => properties.clone(),
            };
            let stored = topic.log.set_cursor_properties(&self.name, all);
            stored.await.inspect_err(|error| topic.fail(error))?;
        }
        self.state.borrow_mut().properties = properties;
        Ok(())
    }

    /// Whether it is a reader's, and that reader has gone for good.
    pub fn is_abandoned(&self) -> bool {
        let state = self.state.borrow();
        let is_over = |until| until <= time::now();
        !self.durable && state.consumers.is_empty() && state.awaited_until.is_none_or(is_over)
    }

    /// `None` while it has consumers.
    pub fn idle_since_ms(&self) -> Option<u64> {
        self.cursor.idle_since_ms()
    }

    pub fn mark_idle(&self) {
        self.cursor.set_idle_since_ms(Some(time::wall_ms()));
    }

    /// Has delivery look again at the cursor, the rules and the topic's end.
    pub fn stir(&self) {
        self.work.notify_all();
    }

    pub fn count_dropped(&self, messages: u32) {
        self.history.dropped.count(messages.into());
    }

    pub fn consumer_count(&self) -> usize {
        self.state.borrow().consumers.len()
    }

    /// Plain bytes count as a schema here.
    pub fn has_consumers_with_a_schema(&self) -> bool {
        let state = self.state.borrow();
        state.consumers.values().any(|it| !it.takes_any_schema)
    }

    /// The connection of the lone consumer that stands in this one's way.
    pub fn rival_of(&self, newcomer: &ConsumerSpec) -> Option<Rc<Outbox>> {
        let state = self.state.borrow();
        let holder = state
            .consumers
            .values()
            .next()
            .filter(|_| state.consumers.len() == 1)?;
        state.conflict(newcomer.kind).map(|_| holder.outbox.clone())
    }

    pub fn attach(
        self: &Rc<Self>,
        topic: &Rc<Topic>,
        spec: &ConsumerSpec,
    ) -> Result<Rc<Consumer>, BrokerError> {
        let mut state = self.state.borrow_mut();
        if let Some(reason) = state.conflict(spec.kind) {
            return Err(BrokerError::ConsumerBusy(reason));
        }
        state.joins += 1;
        let consumer = Consumer::new(spec, ConsumerKey(state.joins), self);
        let single = |failover| {
            let source = Source::new(topic, self, spec.read_compacted);
            Delivery::Single(SingleDelivery::new(topic, source, failover).into())
        };
        let shared = |keys, out_of_order| {
            self.ack_below(topic.log.start());
            Delivery::Shared(SharedDelivery::new(topic, &self.cursor, keys, out_of_order).into())
        };
        let delivery = state.delivery.get_or_insert_with(|| match spec.kind {
            Kind::Exclusive => single(false),
            Kind::Failover => single(true),
            Kind::Shared => shared(None, false),
            Kind::KeyShared {
                assignment,
                out_of_order,
            } => shared(Some(assignment), out_of_order),
        });
        match delivery {
            Delivery::Single(single) => single.add(&consumer),
            // Only a second consumer can be refused, so no delivery is left without one.
            Delivery::Shared(shared) => shared
                .dispatch
                .add(consumer.clone(), spec.ranges.as_ref())?,
        }
        state.kind = Some(spec.kind);
        state.awaited_until = None;
        self.cursor.set_idle_since_ms(None);
        state.consumers.insert(consumer.key, consumer.clone());
        drop(state);
        consumer.outbox.note_tenancy(&topic.tenancy);
        self.wake(topic);
        Ok(consumer)
    }

    pub fn detach(&self, consumer: &Consumer) {
        consumer.subscription.take();
        let state = &mut *self.state.borrow_mut();
        state.consumers.remove(&consumer.key);
        match &mut state.delivery {
            Some(Delivery::Single(single)) if !state.consumers.is_empty() => {
                single.remove(consumer.key)
            }
            Some(Delivery::Shared(shared)) if !state.consumers.is_empty() => {
                shared.dispatch.remove(consumer.key)
            }
            delivery => {
                *delivery = None;
                self.mark_idle();
            }
        }
        self.work.notify_all();
    }

    /// Tells every consumer to subscribe again.
    pub fn evict_consumers(&self) {
        drop(self.detach_all());
    }

    /// Stops serving every consumer.
    pub fn detach_all(&self) -> Evicted {
        let mut state = self.state.borrow_mut();
        if state.delivery.take().is_some() {
            self.mark_idle();
        }
        let consumers: Vec<_> = std::mem::take(&mut state.consumers).into_values().collect();
        for consumer in &consumers {
            consumer.subscription.take();
        }
        self.work.notify_all();
        Evicted(consumers)
    }

    pub fn consumers(&self) -> Vec<Rc<Consumer>> {
        self.state.borrow().consumers.values().cloned().collect()
    }

    /// The oldest entry of the log that is likely to be sent, if anyone is attached or awaited.
    pub fn needs_from(&self) -> Option<Offset> {
        let state = self.state.borrow();
        let unacked = self.cursor.first_unacked();
        match &state.delivery {
            // A source stands still while its consumer has no permits, even if the cursor moves.
            Some(Delivery::Single(single)) => Some(single.source.log_needed_from().max(unacked)),
            Some(Delivery::Shared(_)) => Some(unacked),
            None => state.awaited_until.map(|_| unacked),
        }
    }

    pub fn tick(&self, now: Instant) {
        let state = &mut *self.state.borrow_mut();
        let sending = self.history.activity.sent.has_moved();
        self.history.tick(now);
        for consumer in state.consumers.values() {
            consumer.activity.tick(now);
        }
        // Consumers that take nothing must not hold read-ahead. A reader that is being waited
        // on is left alone, or a slow disk would never finish a read.
        let can_take = |it: &Rc<Consumer>| it.is_ready() && !self.history.pace.is_waiting();
        match &mut state.delivery {
            Some(Delivery::Single(single))
                if !sending && !single.dispatch.active().is_some_and(can_take) =>
            {
                single.source.release()
            }
            Some(Delivery::Shared(shared)) => {
                shared.tick(!sending && !state.consumers.values().any(can_take))
            }
            _ => {}
        }
    }

    fn wake(self: &Rc<Self>, topic: &Rc<Topic>) {
        self.work.notify_all();
        if !std::mem::replace(&mut self.state.borrow_mut().running, true) {
            let (subscription, owner) = (self.clone(), topic.clone());
            topic.spawn(poll_fn(move |cx| {
                let polled = subscription.poll_work(cx, &owner);
                owner.note_delivery();
                polled
            }));
        }
    }

    fn touch(&self) {
        touch(self);
        touch(&*self.work);
        touch(&*self.history);
    }

    fn poll_work(&self, cx: &mut Context<'_>, topic: &Topic) -> Poll<()> {
        self.touch();
        self.work.register(cx.waker());
        let confirmed = self.poll_confirm(cx, topic);
        let state = &mut *self.state.borrow_mut();
        let Some(delivery) = &mut state.delivery else {
            state.running = confirmed.is_pending();
            return confirmed;
        };
        if let Some(retry) = &mut state.read_retry {
            std::task::ready!(Pin::new(retry).poll(cx));
            state.read_retry = None;
        }
        let end = topic.log.end();
        let news = end.0 - state.end_seen.replace(end).unwrap_or(end).0;
        let entries = ENTRIES_PER_TURN + news.min(NEWS_PER_TURN_MAX) as usize;
        let turn = match delivery {
            Delivery::Single(single) => {
                single.poll_deliver(cx, entries, &state.consumers, self, topic)
            }
            Delivery::Shared(shared) => shared.poll_deliver(cx, entries, self, topic),
        };
        if topic.is_terminated() && self.cursor.first_unacked() >= topic.log.end() {
            state.consumers.values().for_each(|it| it.announce_end());
        }
        if let Err(error) = std::task::ready!(turn) {
            error!(topic = %topic.name, subscription = %self.name, "delivery is held up: {error}");
            state.read_retry = Some(time::sleep(READ_RETRY));
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl State {
    fn conflict(&self, newcomer: Kind) -> Option<&'static str> {
        match self.kind.filter(|_| !self.consumers.is_empty())? {
            Kind::Exclusive => Some("An exclusive consumer is already connected"),
            kind if kind == newcomer => None,
            kind if kind.name() == newcomer.name() => {
                Some("The subscription's consumers use another key policy")
            }
            _ => Some("The subscription has consumers of another type"),
        }
    }
}

/// Detached consumers, which are told to subscribe again when this is dropped.
pub(crate) struct Evicted(pub Vec<Rc<Consumer>>);

impl Drop for Evicted {
    fn drop(&mut self) {
        for consumer in &self.0 {
            send_eviction(&consumer.outbox, consumer.id);
        }
    }
}

pub(crate) fn send_eviction(outbox: &Outbox, consumer_id: u64) {
    outbox.send(CommandCloseConsumer {
        consumer_id,
        request_id: UNASKED,
        ..CommandCloseConsumer::default()
    });
}

fn skip_acked(reader: &mut LogReader, cursor: &Cursor) {
    let unacked = cursor.next_unacked(reader.next_offset());
    if unacked != reader.next_offset() {
        reader.seek(unacked);
    }
}
