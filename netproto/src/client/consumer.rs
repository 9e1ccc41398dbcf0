//! Consumers and readers: permits go out as entries are taken, and acks are the caller's to send.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::RangeInclusive;
use std::rc::Rc;
use std::task::{Context, Poll};

use geminga_shard::random;

use super::connection::{Connection, Reply};
use super::inbox::Inbox;
use super::{AckTarget, ClientError, Delivery, Message, MessageId, SubType, TxnId, ack};
use crate::pulsar::Command;
use crate::pulsar::proto::command_ack::AckType;
use crate::pulsar::proto::command_subscribe::InitialPosition;
use crate::pulsar::proto::{
    CommandAck, CommandCloseConsumer, CommandFlow, CommandGetLastMessageId,
    CommandRedeliverUnacknowledgedMessages, CommandSeek, CommandSubscribe, CommandUnsubscribe,
    IntRange, KeySharedMeta, KeySharedMode,
};

/// Where a new subscription begins. One that exists keeps its place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Earliest,
    Latest,
    /// With this entry itself. Brokers honour it only for readers.
    At(MessageId),
}

/// What a subscription delivers first after a seek.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Seek {
    Entry(MessageId),
    /// The first entry published at or after this wall time.
    TimeMs(u64),
}

#[derive(Debug, Clone)]
pub struct ConsumerOptions {
    pub subscription: String,
    pub kind: SubType,
    pub start: Start,
    /// False for a reader, whose subscription ends with it.
    pub durable: bool,
    /// Random by default. Failover and Key_Shared choose among consumers by name.
    pub name: Option<String>,
    pub priority_level: Option<i32>,
    /// Key_Shared only: the hashes that this consumer claims. Empty lets the broker share them out.
    pub sticky_ranges: Vec<RangeInclusive<u16>>,
    /// How many messages the broker may send ahead. With 0 it sends only what
    /// [`Consumer::flow`] allows.
    pub permits: u32,
    /// Exclusive and Failover only: as far as the topic is compacted, each key's last message alone.
    pub read_compacted: bool,
    /// Has the subscription's position follow it to the topic's other clusters.
    pub replicate_subscription_state: bool,
    /// Whether a missing topic is created, where the broker allows that.
    pub creates_topic: bool,
}

impl ConsumerOptions {
    /// A durable Exclusive subscription that starts, if it is new, at the earliest message.
    pub fn new(subscription: impl Into<String>) -> Self {
        Self {
            subscription: subscription.into(),
            kind: SubType::Exclusive,
            start: Start::Earliest,
            durable: true,
            name: None,
            priority_level: None,
            sticky_ranges: Vec::new(),
            permits: 1000,
            read_compacted: false,
            replicate_subscription_state: false,
            creates_topic: true,
        }
    }

    pub fn reader(start: Start) -> Self {
        Self {
            start,
            durable: false,
            ..Self::new(random_name("reader"))
        }
    }

    fn command(&self, topic: &str, consumer_id: u64, request_id: u64) -> CommandSubscribe {
        let (position, start_id) = match self.start {
            Start::Earliest => (InitialPosition::Earliest, MessageId::EARLIEST),
            Start::Latest => (InitialPosition::Latest, MessageId::LATEST),
            Start::At(id) => (InitialPosition::Latest, id),
        };
        let mode = match self.sticky_ranges[..] {
            [] => KeySharedMode::AutoSplit,
            _ => KeySharedMode::Sticky,
        };
        let ranges = self.sticky_ranges.iter().map(|range| IntRange {
            start: (*range.start()).into(),
            end: (*range.end()).into(),
        });
        CommandSubscribe {
            topic: topic.to_owned(),
            subscription: self.subscription.clone(),
            sub_type: self.kind.into(),
            consumer_id,
            request_id,
            consumer_name: self.name.clone().or_else(|| Some(random_name("consumer"))),
            priority_level: self.priority_level,
            durable: Some(self.durable),
            read_compacted: self.read_compacted.then_some(true),
            replicate_subscription_state: self.replicate_subscription_state.then_some(true),
            force_topic_creation: (!self.creates_topic).then_some(false),
            initial_position: Some(position.into()),
            start_message_id: (!self.durable).then(|| start_id.into()),
            key_shared_meta: (self.kind == SubType::KeyShared).then(|| KeySharedMeta {
                key_shared_mode: mode.into(),
                hash_ranges: ranges.collect(),
                allow_out_of_order_delivery: None,
            }),
            ..CommandSubscribe::default()
        }
    }
}

fn random_name(prefix: &str) -> String {
    format!("{prefix}-{:016x}", random::u64())
}

/// Take either whole entries, with [`delivery`](Self::delivery), or single messages, with
/// [`receive`](Self::receive). Dropping a consumer closes it without waiting.
pub struct Consumer {
    connection: Connection,
    id: u64,
    inbox: Rc<Inbox>,
    permits: u32,
    /// Permits for what has been taken, not yet given back to the broker.
    permits_used: Cell<u32>,
    /// The rest of the batch that `receive` has begun.
    unpacked: RefCell<VecDeque<Message>>,
    /// How often it has been rewound.
    epoch: Cell<u64>,
    closed: Cell<bool>,
}

impl Consumer {
    pub(super) async fn open(
        connection: Connection,
        topic: &str,
        options: &ConsumerOptions,
    ) -> Result<Self, ClientError> {
        let (id, inbox) = (connection.next_id(), Rc::<Inbox>::default());
        connection.consumers.borrow_mut().insert(id, inbox.clone());
        // Made first, so that its drop withdraws a request that was given up.
        let consumer = Self {
            connection,
            id,
            inbox,
            permits: options.permits,
            permits_used: Cell::new(0),
            unpacked: RefCell::default(),
            epoch: Cell::new(0),
            closed: Cell::new(false),
        };
        let subscribe = |request_id| options.command(topic, id, request_id);
        consumer.connection.request(subscribe).success().await?;
        if options.permits > 0 {
            consumer.flow(options.permits)?;
        }
        Ok(consumer)
    }

    /// Lets the broker send this many more messages.
    pub fn flow(&self, permits: u32) -> Result<(), ClientError> {
        let granted = &self.inbox.granted;
        granted.update(|granted| granted.saturating_add(permits as usize));
        self.send_flow(permits)
    }

    /// The next entry. All that came before a failure are returned before it.
    pub fn poll_delivery(&self, cx: &mut Context<'_>) -> Poll<Result<Delivery, ClientError>> {
        while let Some((command, payload)) = self.inbox.take() {
            self.connection.resume();
            let is_stale = command.consumer_epoch() < self.epoch.get();
            let delivery = Delivery::verify(command, payload);
            if self.permits > 0 || is_stale {
                let cost = delivery.as_ref().map(Delivery::unacked_count);
                self.return_permits(cost.ok().and_then(Result::ok).unwrap_or(1));
            }
            if !is_stale {
                return Poll::Ready(delivery);
            }
        }
        self.inbox.check()?;
        self.inbox.changed.register(cx.waker());
        Poll::Pending
    }

    /// Why it has ended, for a caller that is not taking entries just now.
    pub fn poll_failure(&self, cx: &mut Context<'_>) -> Poll<ClientError> {
        self.inbox.changed.register(cx.waker());
        self.inbox.check().err().map_or(Poll::Pending, Poll::Ready)
    }

    /// The size of the entries that have come and not been taken.
    pub fn untaken_bytes(&self) -> usize {
        self.inbox.bytes.get()
    }

    /// See [`poll_delivery`](Self::poll_delivery). Dropping this future loses nothing.
    pub async fn delivery(&self) -> Result<Delivery, ClientError> {
        poll_fn(|cx| self.poll_delivery(cx)).await
    }

    /// The next message, out of its batch. Dropping this future loses nothing.
    pub async fn receive(&self) -> Result<Message, ClientError> {
        loop {
            if let Some(message) = self.unpacked.borrow_mut().pop_front() {
                return Ok(message);
            }
            let messages = self.delivery().await?.messages()?;
            self.unpacked.borrow_mut().extend(messages);
        }
    }

    /// Whether a Failover consumer is the one being served, once the broker has said.
    pub fn is_active(&self) -> Option<bool> {
        self.inbox.active.get()
    }

    /// Whether the broker has said that the topic is terminated and all of it acknowledged.
    pub fn has_reached_end(&self) -> bool {
        self.inbox.has_ended.get()
    }

    /// Moves the subscription. The broker closes all its consumers, so subscribe again afterwards.
    pub async fn seek(self, to: Seek) -> Result<(), ClientError> {
        let (message_id, message_publish_time) = match to {
            Seek::Entry(id) => (Some(id.into()), None),
            Seek::TimeMs(time) => (None, Some(time)),
        };
        let reply = self.connection.request(|request_id| CommandSeek {
            consumer_id: self.id,
            request_id,
            message_id,
            message_publish_time,
        });
        reply.success().await?;
        // Closing a reader would remove the subscription that was just moved.
        self.closed.set(true);
        Ok(())
    }

    /// Acknowledges entries or messages in one command, without asking for a receipt.
    pub fn ack(
        &self,
        targets: impl IntoIterator<Item: Into<AckTarget>>,
    ) -> Result<(), ClientError> {
        self.send(self.ack_command(AckType::Individual, None, targets))
    }

    /// Acknowledges the target and everything before it.
    pub fn ack_cumulative(&self, target: impl Into<AckTarget>) -> Result<(), ClientError> {
        self.send(self.ack_command(AckType::Cumulative, None, [target]))
    }

    /// Like [`ack`](Self::ack). The ack is sent at once, and the future waits for the receipt.
    pub fn ack_with_receipt<I: IntoIterator<Item: Into<AckTarget>>>(
        &self,
        targets: I,
    ) -> impl Future<Output = Result<(), ClientError>> + use<I> {
        self.request_ack(self.ack_command(AckType::Individual, None, targets))
    }

    /// Like [`ack_cumulative`](Self::ack_cumulative), with a receipt.
    pub fn ack_cumulative_with_receipt<T: Into<AckTarget>>(
        &self,
        target: T,
    ) -> impl Future<Output = Result<(), ClientError>> + use<T> {
        self.request_ack(self.ack_command(AckType::Cumulative, None, [target]))
    }

    /// Like [`ack_with_receipt`](Self::ack_with_receipt), but it takes effect only if the
    /// transaction commits. The subscription must have been [added](super::Client::add_subscription).
    pub fn ack_in<I: IntoIterator<Item: Into<AckTarget>>>(
        &self,
        txn: TxnId,
        targets: I,
    ) -> impl Future<Output = Result<(), ClientError>> + use<I> {
        self.request_ack(self.ack_command(AckType::Individual, Some(txn), targets))
    }

    /// Like [`ack_in`](Self::ack_in), for the target and everything before it.
    pub fn ack_cumulative_in<T: Into<AckTarget>>(
        &self,
        txn: TxnId,
        target: T,
    ) -> impl Future<Output = Result<(), ClientError>> + use<T> {
        self.request_ack(self.ack_command(AckType::Cumulative, Some(txn), [target]))
    }

    /// Asks for these entries again, or with none for all that are unacknowledged. Entries that
    /// were already on their way still arrive first.
    pub fn redeliver(&self, ids: &[MessageId]) -> Result<(), ClientError> {
        self.send(CommandRedeliverUnacknowledgedMessages {
            consumer_id: self.id,
            message_ids: ids.iter().map(|&id| id.into()).collect(),
            consumer_epoch: None,
        })
    }

    /// Exclusive and Failover only: goes back to the first unacknowledged entry. What was already on
    /// its way is dropped, and its permits are given again.
    pub fn rewind(&self) -> Result<(), ClientError> {
        self.epoch.update(|epoch| epoch + 1);
        self.unpacked.take();
        self.send(CommandRedeliverUnacknowledgedMessages {
            consumer_id: self.id,
            message_ids: Vec::new(),
            consumer_epoch: Some(self.epoch.get()),
        })
    }

    /// The topic's last entry, and the one through which this subscription has acknowledged
    /// everything. Either is `None` if the broker names no entry.
    pub async fn last_and_acked_ids(
        &self,
    ) -> Result<(Option<MessageId>, Option<MessageId>), ClientError> {
        let reply = self
            .connection
            .request(|request_id| CommandGetLastMessageId {
                consumer_id: self.id,
                request_id,
            });
        match reply.await? {
            Command::GetLastMessageIdResponse(reply) => {
                let last = Some(MessageId::from(&reply.last_message_id));
                let acked = reply
                    .consumer_mark_delete_position
                    .as_ref()
                    .map(MessageId::from);
                Ok((
                    last.filter(|id| id.entry >= 0),
                    acked.filter(|id| id.ledger >= 0),
                ))
            }
            other => Err(ClientError::unexpected(&other)),
        }
    }

    /// Deletes the subscription, which ends this consumer. After a refusal it goes on.
    pub async fn unsubscribe(&self) -> Result<(), ClientError> {
        let reply = self.connection.request(|request_id| CommandUnsubscribe {
            consumer_id: self.id,
            request_id,
            force: None,
        });
        reply.success().await?;
        self.closed.set(true);
        self.inbox.fail(ClientError::Closed);
        Ok(())
    }

    /// Returns once the broker has seen the earlier acks and let go of the consumer.
    pub async fn close(self) -> Result<(), ClientError> {
        self.request_close().success().await
    }

    /// Its entries then no longer hold the connection up.
    fn leave(&self) {
        self.connection.consumers.borrow_mut().remove(&self.id);
        self.connection.resume();
    }

    fn request_close(&self) -> Reply {
        self.closed.set(true);
        self.leave();
        self.connection.request(|request_id| CommandCloseConsumer {
            consumer_id: self.id,
            request_id,
            ..CommandCloseConsumer::default()
        })
    }

    fn send(&self, command: impl Into<Command>) -> Result<(), ClientError> {
        self.inbox.check()?;
        self.connection.send(command)
    }

    fn send_flow(&self, message_permits: u32) -> Result<(), ClientError> {
        self.send(CommandFlow {
            consumer_id: self.id,
            message_permits,
        })
    }

    /// Gives permits back half a window at a time.
    fn return_permits(&self, count: u32) {
        self.permits_used.update(|used| used.saturating_add(count));
        if self.permits_used.get() > self.permits / 2 {
            // A failure reaches the caller once the entries before it have.
            self.send_flow(self.permits_used.take()).ok();
        }
    }

    fn ack_command(
        &self,
        kind: AckType,
        txn: Option<TxnId>,
        targets: impl IntoIterator<Item: Into<AckTarget>>,
    ) -> CommandAck {
        CommandAck {
            consumer_id: self.id,
            ack_type: kind.into(),
            message_id: ack::encode(kind, txn.is_some(), targets.into_iter().map(Into::into)),
            txnid_most_bits: txn.map(|txn| txn.coordinator),
            txnid_least_bits: txn.map(|txn| txn.sequence),
            ..CommandAck::default()
        }
    }

    fn request_ack(
        &self,
        ack: CommandAck,
    ) -> impl Future<Output = Result<(), ClientError>> + use<> {
        // A broker drops an ack for a consumer that it has closed, and would never answer.
        let reply = self.inbox.check().map(|()| {
            self.connection.request(|request_id| CommandAck {
                request_id: Some(request_id),
                ..ack
            })
        });
        async move {
            match reply?.await? {
                Command::AckResponse(reply) if reply.error.is_none() => Ok(()),
                Command::AckResponse(reply) => {
                    Err(ClientError::refused(reply.error(), reply.message()))
                }
                other => Err(ClientError::unexpected(&other)),
            }
        }
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.leave();
        if !self.closed.get() {
            self.request_close();
        }
    }
}
