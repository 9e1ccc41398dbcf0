//! One subscription on one partition: its consumers count, time and acknowledge what arrives.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::try_join_all;
use geminga_netproto::client::{
    ClientError, Consumer, ConsumerOptions, Delivery, MessageId, Start,
};
use geminga_netproto::pulsar::message::{self, Summary};
use geminga_shard::time::{self, Sleep};

use super::args::{Args, Mode};
use super::arrivals::Arrivals;
use super::clients::{Clients, Place};
use super::window::Window;
use super::worker::Worker;

/// Keeps the socket full between two grants of permits.
const PREFETCH_BYTES: u64 = 32 << 20;

/// Under the 50,000 unacknowledged messages that brokers allow a Shared consumer.
const PREFETCH_MESSAGES_MAX: u64 = 32_768;

/// As the stock clients do, end-to-end runs acknowledge after this long or this many messages.
const ACK_DELAY: Duration = Duration::from_millis(100);
const ACK_MESSAGES: u64 = 1000;

/// What one consumer has taken since it last acknowledged.
#[derive(Default)]
struct Unacked {
    ids: Vec<MessageId>,
    messages: u64,
    /// A broker may send nothing more until these are acknowledged, so the wait needs a timer.
    delay: Option<Sleep>,
}

impl Unacked {
    fn is_due(&mut self, cx: &mut Context<'_>) -> bool {
        if self.messages >= ACK_MESSAGES {
            return true;
        }
        let delay = self.delay.get_or_insert_with(|| time::sleep(ACK_DELAY));
        let is_over = Pin::new(delay).poll(cx).is_ready();
        self.delay.take_if(|_| is_over).is_some()
    }
}

impl Place<ConsumerOptions> {
    async fn subscribe(&self) -> Result<Consumer, ClientError> {
        (self.client.subscribe(&self.topic, self.options.clone())).await
    }
}

pub struct Subscription {
    places: Vec<Place<ConsumerOptions>>,
    /// One for each place.
    consumers: RefCell<Vec<Consumer>>,
    /// By producer name.
    arrivals: RefCell<BTreeMap<Vec<u8>, Arrivals>>,
    /// In a drain, the backlog's last entry until it has arrived.
    last: Cell<Option<MessageId>>,
}

impl Subscription {
    pub async fn open(
        clients: &Clients,
        args: &Args,
        topic: &str,
        name: String,
    ) -> Result<Self, ClientError> {
        let mut prefetch = (PREFETCH_BYTES / args.size.0.max(64)).max(2);
        if !args.is_ordered() {
            prefetch = prefetch.min(PREFETCH_MESSAGES_MAX);
        }
        let options = ConsumerOptions {
            kind: args.sub_type(),
            start: Start::Latest,
            permits: if args.mode == Mode::Backlog {
                0
            } else {
                prefetch as u32
            },
            ..ConsumerOptions::new(name)
        };
        let places = (0..args.consumers.get()).map(|_| clients.place(topic, options.clone()));
        let (places, mut consumers) = (Vec::from_iter(places), Vec::new());
        for place in &places {
            consumers.push(place.subscribe().await?);
        }
        let (last, acked) = match args.mode {
            Mode::Drain => consumers[0].last_and_acked_ids().await?,
            _ => (None, None),
        };
        Ok(Self {
            places,
            consumers: RefCell::new(consumers),
            arrivals: RefCell::default(),
            last: Cell::new(last.filter(|_| last > acked)),
        })
    }

    pub fn consumer_count(&self) -> usize {
        self.places.len()
    }

    /// End to end, only the messages of producers named here are counted.
    pub fn expect_producer(&self, name: &str) {
        self.arrivals
            .borrow_mut()
            .insert(name.into(), Arrivals::default());
    }

    /// Whether a drain has more to read here.
    pub fn has_backlog(&self) -> bool {
        self.last.get().is_some()
    }

    /// Messages that were passed over, though earlier and later ones of their producer came.
    pub fn gaps(&self) -> u64 {
        self.arrivals.borrow().values().map(Arrivals::gaps).sum()
    }

    /// Ends only at the end of a backlog, or on an error.
    pub async fn consume(&self, worker: &Worker, index: usize) -> Result<(), ClientError> {
        loop {
            let mut unacked = Unacked::default();
            let ended = poll_fn(|cx| {
                self.take_deliveries(cx, worker, &self.consumers.borrow()[index], &mut unacked)?;
                match worker.run.args.mode == Mode::Drain && !self.has_backlog() {
                    true => Poll::Ready(Ok(())),
                    false => Poll::Pending,
                }
            });
            match ended.await {
                // What it had not acknowledged comes again, and counts as duplicates.
                Err(ClientError::ClosedByBroker) => {
                    let consumer = worker.reopen(async || self.places[index].subscribe().await);
                    let consumer = consumer.await?;
                    self.consumers.borrow_mut()[index] = consumer;
                }
                ended => return ended,
            }
        }
    }

    pub async fn close(self) -> Result<(), ClientError> {
        let consumers = self.consumers.into_inner().into_iter();
        try_join_all(consumers.map(Consumer::close)).await.map(drop)
    }

    /// Deletes the subscription, which only its last consumer may do.
    pub async fn delete(self) -> Result<(), ClientError> {
        let mut consumers = self.consumers.into_inner();
        for consumer in consumers.split_off(1) {
            consumer.close().await?;
        }
        match consumers[0].unsubscribe().await {
            // The topic has moved since this consumer last looked.
            Err(_) if consumers[0].flow(0) == Err(ClientError::ClosedByBroker) => {
                self.places[0].subscribe().await?.unsubscribe().await
            }
            outcome => outcome,
        }
    }

    fn take_deliveries(
        &self,
        cx: &mut Context<'_>,
        worker: &Worker,
        consumer: &Consumer,
        unacked: &mut Unacked,
    ) -> Result<(), ClientError> {
        let (now, mut received) = (worker.clock(), 0);
        let window = worker.window(now);
        let failure = loop {
            let delivery = match consumer.poll_delivery(cx) {
                Poll::Ready(Ok(delivery)) => delivery,
                Poll::Ready(Err(failure)) => break Some(failure),
                Poll::Pending => break None,
            };
            received += self.count(worker, window, &delivery, now)?;
            self.last
                .update(|last| last.filter(|&last| last > delivery.id));
            unacked.ids.push(delivery.id);
        };
        worker.run.received.fetch_add(received, Ordering::Relaxed);
        if received > 0 {
            worker.progressed.notify_all();
        }
        failure.map_or(Ok(()), Err)?;
        unacked.messages += received;
        let Some(&last) = unacked.ids.last() else {
            return Ok(());
        };
        // A drain that stops early must leave only what it has not read.
        if worker.run.args.mode == Mode::Drain || unacked.is_due(cx) {
            match worker.run.args.is_ordered() {
                true => consumer.ack_cumulative(last)?,
                false => consumer.ack(unacked.ids.iter().copied())?,
            }
            unacked.ids.clear();
            unacked.messages = 0;
        }
        Ok(())
    }

    /// Returns how many of the entry's messages are new.
    fn count(
        &self,
        worker: &Worker,
        window: Window,
        delivery: &Delivery,
        now: Duration,
    ) -> Result<u64, ClientError> {
        let (args, summary) = (&worker.run.args, delivery.summary()?);
        let mut by_producer = self.arrivals.borrow_mut();
        let arrivals = match by_producer.get_mut(summary.producer_name) {
            Some(arrivals) => arrivals,
            None if args.mode == Mode::Drain => {
                by_producer.entry(summary.producer_name.into()).or_default()
            }
            None => return Ok(0),
        };
        let messages = summary.num_messages_in_batch.unwrap_or(1).max(1) as u64;
        let first = summary.sequence_id;
        let arrived = arrivals.record(first..first.saturating_add(messages));

        let mut tally = worker.tally.borrow_mut();
        tally.duplicates += messages - arrived.new;
        let is_disordered = match args.key_stride() {
            Some(stride) => (first.checked_sub(stride)).is_some_and(|id| !arrivals.has(id)),
            None => arrived.late && args.is_ordered(),
        };
        tally.disordered += if is_disordered { arrived.new } else { 0 };
        let due = summary
            .event_time
            .filter(|_| args.mode == Mode::EndToEnd)
            .map(Duration::from_nanos);
        let bytes = payload_bytes(delivery, &summary, messages) / messages * arrived.new;
        tally.consume.record(window, due, now, arrived.new, bytes);
        Ok(arrived.new)
    }
}

/// Our own batches repeat one message, so the first tells the size of all. Any other body counts
/// whole, with the metadata inside it.
fn payload_bytes(delivery: &Delivery, summary: &Summary<'_>, messages: u64) -> u64 {
    let body_bytes = summary.body.len() as u64;
    if summary.num_messages_in_batch.is_none() {
        return body_bytes;
    }
    let mut rest = delivery.stored.slice_ref(summary.body);
    match message::pop_from_batch(&mut rest) {
        Ok((_, first)) if (body_bytes - rest.len() as u64) * messages == body_bytes => {
            first.len() as u64 * messages
        }
        _ => body_bytes,
    }
}
