//! One attached consumer: its permits, and sending it an entry.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use geminga_log::{Entry, Offset, Position};
use geminga_netproto::pulsar::message::Summary;
use geminga_netproto::pulsar::proto::{CommandMessage, CommandReachedEndOfTopic};
use geminga_shard::{Trail, time, touch};
use tracing::warn;

use super::activity::Activity;
use super::pending::Members;
use super::{Subscription, routing};
use crate::BrokerError;
use crate::dispatch::{ConsumerKey, HashRanges, KeyAssignment, Recipient};
use crate::line::Waiter;
use crate::outbox::Outbox;
use crate::stats::Origin;
use crate::topic::{Topic, message_id};

/// A subscription's type, with all that its consumers must agree on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Exclusive,
    Failover,
    Shared,
    KeyShared {
        assignment: KeyAssignment,
        out_of_order: bool,
    },
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Exclusive => "Exclusive",
            Self::Failover => "Failover",
            Self::Shared => "Shared",
            Self::KeyShared { .. } => "Key_Shared",
        }
    }
}

/// What a client asks for in SUBSCRIBE.
pub(crate) struct ConsumerSpec {
    pub id: u64,
    pub name: String,
    pub kind: Kind,
    pub priority: i32,
    /// A sticky Key_Shared consumer's hashes, or those that a reader wants to see.
    pub ranges: Option<HashRanges>,
    pub read_compacted: bool,
    /// It decodes by whatever schema the topic has, and so has no stake in which that is.
    pub takes_any_schema: bool,
    pub epoch: Option<u64>,
    pub outbox: Rc<Outbox>,
    pub origin: Origin,
}

pub(crate) struct Consumer {
    pub id: u64,
    pub(super) key: ConsumerKey,
    pub(super) name: String,
    priority: i32,
    pub(super) ranges: Option<HashRanges>,
    pub(super) read_compacted: bool,
    pub(super) takes_any_schema: bool,
    /// Stamped on messages so that the client can drop those sent before its last rewind. Absent
    /// for clients that never sent one.
    pub(super) epoch: Cell<Option<u64>>,
    /// In messages. A whole entry goes out while it is above 0, so it may turn negative.
    pub(super) permits: Cell<i64>,
    pub outbox: Rc<Outbox>,
    waiter: Rc<Waiter>,
    pub(super) origin: Origin,
    pub(super) activity: Activity,
    /// Of an ACK.
    pub trail: Trail<15>,
    knows_of_end: Cell<bool>,
    /// Whether the log has told of one of its acks being refused, and of one that discards a message.
    /// A client could otherwise fill the log as fast as it can send.
    was_refused: Cell<bool>,
    pub(super) has_discarded: Cell<bool>,
    /// A seek has closed it and is durable, so that its acks no longer matter.
    pub overtaken: Cell<bool>,
    /// Empty once the consumer is detached.
    pub(super) subscription: RefCell<Weak<Subscription>>,
}

impl Consumer {
    pub(super) fn new(
        spec: &ConsumerSpec,
        key: ConsumerKey,
        subscription: &Rc<Subscription>,
    ) -> Rc<Self> {
        Rc::new(Self {
            id: spec.id,
            key,
            name: spec.name.clone(),
            priority: spec.priority,
            ranges: spec.ranges.clone(),
            read_compacted: spec.read_compacted,
            takes_any_schema: spec.takes_any_schema,
            epoch: Cell::new(spec.epoch),
            permits: Cell::new(0),
            outbox: spec.outbox.clone(),
            waiter: Waiter::new(subscription.work.clone()),
            origin: spec.origin.clone(),
            activity: Activity::default(),
            trail: Trail::default(),
            knows_of_end: Cell::new(false),
            was_refused: Cell::new(false),
            has_discarded: Cell::new(false),
            overtaken: Cell::new(false),
            subscription: RefCell::new(Rc::downgrade(subscription)),
        })
    }

    pub fn subscription(&self) -> Option<Rc<Subscription>> {
        self.subscription.borrow().upgrade()
    }

    pub fn topic(&self) -> Option<Rc<Topic>> {
        self.subscription()?.topic.upgrade()
    }

    pub fn detach(&self) {
        if let Some(topic) = self.topic() {
            topic.remove_consumer(self);
        }
    }

    pub fn add_permits(&self, permits: u32) {
        self.permits
            .update(|held| held.saturating_add(permits.into()));
        if let Some(subscription) = self.subscription() {
            let now_ms = time::wall_ms();
            self.activity.last_flow_ms.set(now_ms);
            subscription.history.activity.last_flow_ms.set(now_ms);
            subscription.stir();
        }
    }

    /// For an ack that asked for no answer.
    pub fn note_refused_ack(&self, error: &BrokerError) {
        if !self.was_refused.replace(true) {
            let client = self.outbox.client.address;
            warn!(%client, consumer = self.name, "refusing a consumer's acks: {error}");
        }
    }

    /// Whether the entry's key is in its ranges, if it has any.
    pub(super) fn wants(&self, entry: &Entry) -> bool {
        self.ranges.as_ref().is_none_or(|ranges| {
            let summary = Summary::parse(&entry.payload).unwrap_or_default();
            ranges.contains(routing::key_hash(&summary))
        })
    }

    /// Says, once, that the topic is terminated and all of it is acked.
    pub(super) fn announce_end(&self) {
        if !self.knows_of_end.replace(true) && !self.outbox.client.hangs_up_at_the_end() {
            self.outbox.send(CommandReachedEndOfTopic {
                consumer_id: self.id,
            });
        }
    }
}

impl Recipient for Rc<Consumer> {
    fn key(&self) -> ConsumerKey {
        self.key
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn priority(&self) -> i32 {
        self.priority
    }

    /// If only room is lacking, the subscription is woken when there is some.
    fn is_ready(&self) -> bool {
        touch(&**self);
        touch(&*self.waiter);
        self.permits.get() > 0 && self.outbox.admits(&self.waiter)
    }
}

/// An entry on its way out, with what is left unacked of it.
pub(super) struct Outgoing<'a> {
    entry: &'a Entry,
    /// Empty unless it is a partly acked batch.
    unacked: Members,
    pub messages: u32,
}

impl<'a> Outgoing<'a> {
    /// `None` if open transactions have acked all that is left.
    pub fn new(subscription: &Subscription, offset: Offset, entry: &'a Entry) -> Option<Self> {
        Some(Self::of(entry, subscription.deliverable(offset)?))
    }

    /// `None` if it has no other members.
    pub fn without(self, members: &Members) -> Option<Self> {
        let rest = match self.unacked.is_empty() {
            true => Members::all(self.messages).without(members),
            false => self.unacked.without(members),
        };
        (!rest.is_empty()).then(|| Self::of(self.entry, rest))
    }

    fn of(entry: &'a Entry, unacked: Members) -> Self {
        let mut messages = entry.header.messages;
        if !unacked.is_empty() {
            messages = messages.min(unacked.count());
        }
        Self {
            entry,
            unacked,
            messages,
        }
    }

    pub fn send(
        self,
        consumer: &Consumer,
        redelivery_count: u32,
        subscription: &Subscription,
        topic: &Topic,
    ) {
        let Entry { header, payload } = self.entry;
        let position = Position {
            ledger: header.ledger,
            entry: header.entry,
        };
        let command = CommandMessage {
            consumer_id: consumer.id,
            message_id: message_id(position, topic.partition),
            redelivery_count: (redelivery_count > 0).then_some(redelivery_count),
            ack_set: (self.unacked.words().iter())
                .map(|word| word.cast_signed())
                .collect(),
            consumer_epoch: consumer.epoch.get(),
        };
        consumer.outbox.send_with_payload(command, payload);
        topic
            .largest_batch
            .update(|largest| largest.max(header.messages));
        consumer
            .permits
            .update(|held| held - i64::from(self.messages));
        (subscription.history.pace).count(self.messages, payload.len());
        topic.outflow.count(self.messages, payload.len());
        topic.shared.counters.entries_out.update(|count| count + 1);
        for activity in [&consumer.activity, &subscription.history.activity] {
            activity.sent.meter.count(self.messages, payload.len());
            if redelivery_count > 0 {
                activity.redelivered.count(self.messages.into());
            }
        }
    }
}
