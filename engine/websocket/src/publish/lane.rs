//! The messages on their way to one partition. They are kept until their receipts, and sent again
//! in order and unchanged whenever the producer has to be opened anew.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use geminga_broker::TopicName;
use geminga_netproto::client::{
    AckTarget, BatchPosition, Client, ClientError, MessageId, Prepared, Producer, ProducerOptions,
};
use geminga_netproto::pulsar::compression::compress_as;
use geminga_netproto::pulsar::message;
use geminga_netproto::pulsar::proto::{CompressionType, MessageMetadata, SingleMessageMetadata};
use geminga_shard::time::{self, Instant};
use prost::Message;

use super::Options;
use crate::Refusal;
use crate::id::Id;
use crate::link::Link;
use crate::topics::partition_of;

/// As in the stock clients.
const BATCH_BYTES_MAX: usize = 128 << 10;

/// Takes a message's tag, with its id or why it has none.
pub(crate) type Report<'a, T> = &'a mut dyn FnMut(T, Result<Id, String>);

/// A message, without what its producer adds.
pub(crate) struct Letter {
    pub metadata: MessageMetadata,
    pub payload: Bytes,
    /// In place of the next one.
    pub sequence_id: Option<u64>,
}

impl Letter {
    pub fn bytes(&self) -> usize {
        self.metadata.encoded_len() + self.payload.len()
    }

    /// Brokers read these from the entry, and never from a batch's members.
    fn needs_own_entry(&self) -> bool {
        self.sequence_id.is_some()
            || self.metadata.deliver_at_time.is_some()
            || !self.metadata.replicate_to.is_empty()
    }
}

/// Its members have one key, by which Key_Shared and compaction take the whole.
struct Batch<T> {
    key: Option<String>,
    body: Vec<u8>,
    tags: Vec<T>,
    began: Instant,
}

struct Entry<T> {
    stored: Bytes,
    sequence_id: u64,
    highest_sequence_id: Option<u64>,
    num_messages: Option<i32>,
    is_chunk: bool,
    /// None on a chunk but the last.
    tags: Vec<T>,
    began: Instant,
    /// Why it is not to be sent.
    flaw: Option<String>,
}

pub(super) struct Lane<T> {
    client: Client,
    topic: TopicName,
    options: Rc<Options>,
    link: Link<Producer>,
    message_bytes_max: usize,
    next_sequence_id: u64,
    batch: Option<Batch<T>>,
    entries: VecDeque<Entry<T>>,
    /// How many of the first entries the open producer has been given.
    sent: usize,
    /// Why an earlier chunk of the oldest message was rejected.
    spoilt: Option<String>,
}

async fn open(client: &Client, topic: &TopicName, options: &Options) -> Result<Producer, Refusal> {
    let options = ProducerOptions {
        name: Some(options.name.clone()),
        outstanding_max: usize::MAX,
        encrypted: !options.encryption_keys.is_empty(),
        survives_rejections: true,
        ..ProducerOptions::default()
    };
    Ok(client.producer(&topic.to_string(), options).await?)
}

impl<T> Lane<T> {
    pub async fn open(
        client: Client,
        topic: TopicName,
        options: Rc<Options>,
    ) -> Result<Self, Refusal> {
        let producer = open(&client, &topic, &options).await?;
        Ok(Self {
            message_bytes_max: producer.message_bytes_max(),
            next_sequence_id: (options.first_sequence_id).unwrap_or(producer.next_sequence_id()),
            link: Link::Open(producer),
            client,
            topic,
            options,
            batch: None,
            entries: VecDeque::new(),
            sent: 0,
            spoilt: None,
        })
    }

    pub fn is_gathering(&self) -> bool {
        self.batch.is_some()
    }

    pub fn push(&mut self, letter: Letter, tag: T) {
        // Half leaves room for each member's framing, and for a body that compression enlarges.
        let (bytes, room) = (
            letter.bytes(),
            BATCH_BYTES_MAX.min(self.message_bytes_max / 2),
        );
        let batching =
            (self.options.batching).filter(|_| bytes <= room && !letter.needs_own_entry());
        let key = &letter.metadata.partition_key;
        let fits = |batch: &Batch<T>| batch.key == *key && batch.body.len() + bytes <= room;
        if batching.is_none() || !self.batch.as_ref().is_some_and(fits) {
            self.seal();
        }
        let Some(batching) = batching else {
            return self.enqueue(letter, vec![tag], time::now());
        };
        let batch = self.batch.get_or_insert_with(|| Batch {
            key: key.clone(),
            body: Vec::new(),
            tags: Vec::new(),
            began: time::now(),
        });
        let member = SingleMessageMetadata {
            partition_key: letter.metadata.partition_key,
            properties: letter.metadata.properties,
            event_time: letter.metadata.event_time,
            sequence_id: Some(self.next_sequence_id + batch.tags.len() as u64),
            ..SingleMessageMetadata::default()
        };
        message::push_to_batch(&mut batch.body, member, &letter.payload);
        batch.tags.push(tag);
        if batch.tags.len() >= batching.messages_max {
            self.seal();
        }
    }

    pub fn seal(&mut self) {
        let Some(batch) = self.batch.take() else {
            return;
        };
        let count = batch.tags.len();
        let whole = Letter {
            metadata: MessageMetadata {
                partition_key: batch.key,
                num_messages_in_batch: Some(count as i32),
                highest_sequence_id: Some(self.next_sequence_id + count as u64 - 1),
                ..MessageMetadata::default()
            },
            payload: batch.body.into(),
            sequence_id: None,
        };
        self.enqueue(whole, batch.tags, batch.began);
    }

    fn enqueue(&mut self, letter: Letter, mut tags: Vec<T>, began: Instant) {
        let (mut metadata, mut body) = (letter.metadata, letter.payload);
        metadata.producer_name.clone_from(&self.options.name);
        metadata.publish_time = time::wall_ms();
        metadata.sequence_id = letter.sequence_id.unwrap_or(self.next_sequence_id);
        let after = metadata.sequence_id + tags.len() as u64;
        self.next_sequence_id = self.next_sequence_id.max(after);
        metadata.uncompressed_size.get_or_insert(body.len() as u32);
        if self.options.codec != CompressionType::None {
            body = compress_as(self.options.codec, &mut metadata, &body).into();
        }
        let mut add = |metadata: &MessageMetadata, body: &[u8], tags, flaw| {
            self.entries.push_back(Entry {
                stored: message::build(metadata, body),
                sequence_id: metadata.sequence_id,
                highest_sequence_id: metadata.highest_sequence_id,
                num_messages: metadata.num_messages_in_batch,
                is_chunk: metadata.chunk_id.is_some(),
                tags,
                began,
                flaw,
            });
        };
        let (bytes, bytes_max) = (body.len(), self.message_bytes_max);
        if bytes <= bytes_max {
            return add(&metadata, &body, tags, None);
        }
        if !self.options.chunks {
            let error = ClientError::TooLarge { bytes, bytes_max };
            return add(&metadata, &[], tags, Some(error.to_string()));
        }
        let pieces = body.chunks(bytes_max - metadata.encoded_len().min(bytes_max / 2));
        let count = pieces.len() as i32;
        metadata.uuid = Some(format!(
            "{}-{}",
            metadata.producer_name, metadata.sequence_id
        ));
        metadata.num_chunks_from_msg = Some(count);
        metadata.total_chunk_msg_size = Some(bytes as i32);
        for (index, piece) in (0..).zip(pieces) {
            metadata.chunk_id = Some(index);
            let own = (index + 1 == count).then(|| std::mem::take(&mut tags));
            add(&metadata, piece, own.unwrap_or_default(), None);
        }
    }

    fn batch_due(&self) -> Option<Instant> {
        Some(self.batch.as_ref()?.began + self.options.batching?.delay)
    }

    fn receipt_due(&self) -> Option<Instant> {
        Some(self.entries.front()?.began + self.options.send_timeout?)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.batch_due().into_iter().chain(self.receipt_due()).min()
    }

    pub fn poll(&mut self, cx: &mut Context<'_>, report: Report<'_, T>) -> Result<(), Refusal> {
        let is_past = |due: Option<Instant>| due.is_some_and(|due| due <= time::now());
        if is_past(self.batch_due()) {
            self.seal();
        }
        if let Err(refusal) = self.link.poll(cx) {
            self.fail_all(&refusal.reason, report);
            return Err(refusal);
        }
        let mut is_lost = self.exchange(cx, report).is_err();
        // As in the stock clients, none behind a late one is left to take its place in the order.
        if is_past(self.receipt_due()) {
            let reason = "No receipt came within sendTimeoutMillis; the message may yet be stored";
            is_lost |= self.sent > 0;
            self.fail_all(reason, report);
        }
        if is_lost {
            let (client, topic) = (self.client.clone(), self.topic.clone());
            let options = self.options.clone();
            self.link = Link::opening(async move || open(&client, &topic, &options).await);
            self.sent = 0;
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    /// Sends what is new and takes the receipts. An error is the end of the open producer.
    fn exchange(&mut self, cx: &mut Context<'_>, report: Report<'_, T>) -> Result<(), ClientError> {
        let Some(producer) = self.link.get() else {
            return Ok(());
        };
        for entry in self.entries.range_mut(self.sent..) {
            let prepared = Prepared {
                header: &[],
                body: &entry.stored,
                sequence_id: entry.sequence_id,
                highest_sequence_id: entry.highest_sequence_id,
                num_messages: entry.num_messages,
                is_chunk: entry.is_chunk,
                is_marker: false,
                source_position: None,
            };
            match entry
                .flaw
                .is_none()
                .then(|| producer.send_prepared(&prepared))
            {
                None | Some(Ok(())) => {}
                Some(Err(error @ ClientError::TooLarge { .. })) => {
                    entry.flaw = Some(error.to_string());
                }
                // Receipts may have come before the failure.
                Some(Err(_)) => break,
            }
            self.sent += 1;
        }
        loop {
            let oldest = self.entries.front_mut().filter(|_| self.sent > 0);
            let outcome = match oldest.and_then(|it| it.flaw.take()) {
                Some(flaw) => Err(flaw),
                None => match producer.poll_receipt(cx) {
                    Poll::Pending => return Ok(()),
                    Poll::Ready(Ok(receipt)) => Ok(receipt.id),
                    Poll::Ready(Err(ClientError::Rejected(reason))) => Err(reason),
                    Poll::Ready(Err(error)) => return Err(error),
                },
            };
            let entry = self
                .entries
                .pop_front()
                .expect("each receipt is for a send");
            self.sent -= 1;
            let outcome = self.spoilt.take().map_or(outcome, Err);
            match outcome {
                Err(reason) if entry.tags.is_empty() => self.spoilt = Some(reason),
                outcome => entry.conclude(&outcome, partition_of(&self.topic), report),
            }
        }
    }

    fn fail_all(&mut self, reason: &str, report: Report<'_, T>) {
        self.seal();
        self.sent = 0;
        for tag in self.entries.drain(..).flat_map(|entry| entry.tags) {
            report(tag, Err(reason.to_owned()));
        }
    }

    pub async fn close(self) {
        if let Some(producer) = self.link.into_open() {
            // Either way it is gone.
            let _ = producer.close().await;
        }
    }
}

impl<T> Entry<T> {
    fn conclude(
        self,
        outcome: &Result<MessageId, String>,
        partition: Option<u32>,
        report: Report<'_, T>,
    ) {
        let size = self.highest_sequence_id.map(|_| self.tags.len() as u32);
        for (index, tag) in (0..).zip(self.tags) {
            let batch = size.map(|size| BatchPosition { index, size });
            let name = |id| Id {
                target: AckTarget { id, batch },
                partition,
                first_chunk: None,
            };
            report(tag, outcome.clone().map(name));
        }
    }
}
