//! Pipelined publishing: sends never wait, and receipts come back in the order of the sends.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};

use geminga_shard::time;

use super::connection::{Connection, Reply};
use super::window::{REJECTED, Unconfirmed, Window};
use super::{
    AccessMode, ClientError, FeatureFlags, MessageId, Outgoing, Prepared, Schema, TxnId, schemas,
};
use crate::pulsar::proto::{
    CommandCloseProducer, CommandProducer, CommandSend, KeyValue, MessageMetadata,
};
use crate::pulsar::{self, Command, message};

/// What the command and the frame's own sizes may take of a frame's padding.
const COMMAND_BYTES_MAX: usize = 64;

#[derive(Debug, Clone)]
pub struct ProducerOptions {
    /// The broker chooses one by default.
    pub name: Option<String>,
    /// The most sends whose receipts have not been taken.
    pub outstanding_max: usize,
    /// With `WaitForExclusive`, opening the producer takes as long as the wait.
    pub access: AccessMode,
    /// For an exclusive producer that comes back: its [`Producer::topic_epoch`].
    pub topic_epoch: Option<u64>,
    /// Registered with the topic. Each message then carries its version.
    pub schema: Option<Schema>,
    /// Shown in the topic's stats.
    pub metadata: Vec<(String, String)>,
    /// Says that its messages come encrypted, as a topic may demand.
    pub encrypted: bool,
    /// Names an entry's transaction in its metadata as well as in its SEND. Java's client does, and
    /// Go's does not.
    pub transaction_in_metadata: bool,
    /// A message that the topic does not allow gets [`ClientError::Rejected`], and does not end the
    /// producer.
    pub survives_rejections: bool,
}

impl Default for ProducerOptions {
    fn default() -> Self {
        Self {
            name: None,
            outstanding_max: 1000,
            access: AccessMode::Shared,
            topic_epoch: None,
            schema: None,
            metadata: Vec::new(),
            encrypted: false,
            transaction_in_metadata: true,
            survives_rejections: false,
        }
    }
}

/// The broker's word that an entry is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Receipt {
    /// That of the entry's first message, as [`Producer::send`] returned it.
    pub sequence_id: u64,
    /// [`MessageId::EARLIEST`] for a duplicate, or for a non-persistent message that was dropped.
    pub id: MessageId,
}

/// Dropping a producer closes it without waiting.
pub struct Producer {
    connection: Connection,
    topic: String,
    id: u64,
    window: Rc<Window>,
    outstanding_max: usize,
    transaction_in_metadata: bool,
    next_sequence_id: Cell<u64>,
    topic_epoch: Option<u64>,
    /// Both are reused, so that a send allocates nothing.
    metadata: RefCell<MessageMetadata>,
    header: RefCell<Vec<u8>>,
    closed: Cell<bool>,
}

impl Producer {
    pub(super) async fn open(
        connection: Connection,
        topic: &str,
        options: &ProducerOptions,
    ) -> Result<Self, ClientError> {
        let (id, window) = (connection.next_id(), Rc::<Window>::default());
        window.survives_rejections.set(options.survives_rejections);
        connection.producers.borrow_mut().insert(id, window.clone());
        // Made first, so that its drop withdraws a request that was given up.
        let mut producer = Self {
            connection,
            topic: topic.to_owned(),
            id,
            window,
            outstanding_max: options.outstanding_max,
            transaction_in_metadata: options.transaction_in_metadata,
            next_sequence_id: Cell::new(0),
            topic_epoch: None,
            metadata: RefCell::default(),
            header: RefCell::default(),
            closed: Cell::new(false),
        };
        let metadata = options.metadata.iter().cloned();
        let reply = producer.connection.request(|request_id| CommandProducer {
            topic: topic.to_owned(),
            producer_id: id,
            request_id,
            producer_name: options.name.clone(),
            user_provided_producer_name: Some(options.name.is_some()),
            producer_access_mode: Some(options.access.into()),
            topic_epoch: options.topic_epoch,
            schema: options.schema.clone(),
            metadata: metadata
                .map(|(key, value)| KeyValue { key, value })
                .collect(),
            encrypted: options.encrypted.then_some(true),
            ..CommandProducer::default()
        });
        let success = match reply.await? {
            Command::ProducerSuccess(success) => success,
            other => return Err(ClientError::unexpected(&other)),
        };
        // A broker that deduplicates would drop anything at or below its last id.
        let next = u64::try_from(success.last_sequence_id()).map_or(0, |last| last + 1);
        producer.next_sequence_id.set(next);
        producer.topic_epoch = success.topic_epoch;
        let metadata = producer.metadata.get_mut();
        metadata.producer_name = success.producer_name;
        metadata.schema_version = success
            .schema_version
            .filter(|version| options.schema.is_some() && !version.is_empty());
        Ok(producer)
    }

    pub fn name(&self) -> String {
        self.metadata.borrow().producer_name.clone()
    }

    /// For an exclusive producer: how many had the topic before it.
    pub fn topic_epoch(&self) -> Option<u64> {
        self.topic_epoch
    }

    /// That of the schema in its options.
    pub fn schema_version(&self) -> Option<Vec<u8>> {
        self.metadata.borrow().schema_version.clone()
    }

    /// It starts after the last that a deduplicating broker has stored under this name.
    pub fn next_sequence_id(&self) -> u64 {
        self.next_sequence_id.get()
    }

    /// For sending again what an earlier producer of this name has sent.
    pub fn set_next_sequence_id(&self, sequence_id: u64) {
        self.next_sequence_id.set(sequence_id);
    }

    /// The broker's limit on an entry's body.
    pub fn message_bytes_max(&self) -> usize {
        self.connection.message_bytes_max.get()
    }

    /// What the broker claimed in CONNECTED.
    pub fn broker_features(&self) -> FeatureFlags {
        self.connection.broker_features.get()
    }

    /// The `host:port` that was dialled.
    pub fn address(&self) -> String {
        self.connection.route.dial.clone()
    }

    /// Why it has ended, if it has.
    pub fn failure(&self) -> Option<ClientError> {
        self.window.sends.borrow().failure.clone()
    }

    /// As [`Client::register_schema`](super::Client::register_schema), but in this producer's name,
    /// and on its connection. The request is sent by the call.
    pub fn register_schema(
        &self,
        schema: &Schema,
    ) -> impl Future<Output = Result<Vec<u8>, ClientError>> + use<> {
        schemas::register(&self.connection, &self.topic, schema, Some(self.name()))
    }

    /// The sends whose receipts have not been taken.
    pub fn outstanding(&self) -> usize {
        let sends = self.window.sends.borrow();
        sends.unconfirmed.len() + sends.receipts.len()
    }

    pub fn has_room(&self) -> bool {
        self.outstanding() < self.outstanding_max
    }

    /// Queues one entry, and returns the sequence id of its first message. Ids count messages.
    /// It is written once the caller next waits.
    pub fn send(&self, entry: &Outgoing) -> Result<u64, ClientError> {
        self.check_room()?;
        let sequence_id = self.next_sequence_id.get();
        let next = sequence_id + entry.sequence_ids();
        let batch_size = entry.batch_size.map(|size| size as i32);
        let highest_sequence_id = batch_size.map(|_| next.saturating_sub(1));

        let mut metadata = self.metadata.borrow_mut();
        metadata.sequence_id = sequence_id;
        metadata.highest_sequence_id = highest_sequence_id;
        metadata.event_time = entry.event_time;
        metadata.partition_key.clone_from(&entry.key);
        metadata.num_messages_in_batch = batch_size;
        metadata.deliver_at_time = entry.deliver_at_ms.map(|time| time as i64);
        let txn = entry.transaction.filter(|_| self.transaction_in_metadata);
        metadata.txnid_most_bits = txn.map(|txn| txn.coordinator);
        metadata.txnid_least_bits = txn.map(|txn| txn.sequence);
        let chunk = entry.chunk.as_deref();
        let publish_time_ms = chunk.map(|it| it.publish_time_ms).or(entry.publish_time_ms);
        metadata.publish_time = publish_time_ms.unwrap_or_else(time::wall_ms);
        metadata.uuid = chunk.map(|chunk| chunk.uuid.clone());
        metadata.chunk_id = chunk.map(|chunk| chunk.index as i32);
        metadata.num_chunks_from_msg = chunk.map(|chunk| chunk.count as i32);
        metadata.total_chunk_msg_size = chunk.map(|chunk| chunk.message_bytes as i32);
        metadata.uncompressed_size =
            Some(chunk.map_or(entry.body.len() as u32, |chunk| chunk.message_bytes));
        let mut header = self.header.borrow_mut();
        message::write_header(&mut header, &metadata, &entry.body);

        let (bytes, bytes_max) = (header.len() + entry.body.len(), self.message_bytes_max());
        if entry.body.len() > bytes_max {
            return Err(ClientError::TooLarge { bytes, bytes_max });
        }
        let prepared = Prepared {
            header: &header,
            body: &entry.body,
            sequence_id,
            highest_sequence_id,
            num_messages: batch_size,
            is_chunk: chunk.is_some(),
            is_marker: false,
            source_position: None,
        };
        self.queue(&prepared, entry.transaction)?;
        self.next_sequence_id.set(next);
        Ok(sequence_id)
    }

    /// Queues an entry as it is. It may fill a frame, and so be a little over the broker's limit
    /// on a message.
    pub fn send_prepared(&self, entry: &Prepared<'_>) -> Result<(), ClientError> {
        self.check_room()?;
        self.queue(entry, None)
    }

    #[inline]
    fn check_room(&self) -> Result<(), ClientError> {
        match &self.window.sends.borrow().failure {
            Some(failure) => Err(failure.clone()),
            None if self.has_room() => Ok(()),
            None => Err(ClientError::WindowFull),
        }
    }

    #[inline]
    fn queue(&self, entry: &Prepared<'_>, txn: Option<TxnId>) -> Result<(), ClientError> {
        let (bytes, bytes_max) = (
            entry.header.len() + entry.body.len(),
            self.message_bytes_max(),
        );
        if bytes + COMMAND_BYTES_MAX > bytes_max + pulsar::FRAME_PADDING_BYTES {
            return Err(ClientError::TooLarge { bytes, bytes_max });
        }
        let command = Command::Send(CommandSend {
            producer_id: self.id,
            sequence_id: entry.sequence_id,
            num_messages: entry.num_messages,
            highest_sequence_id: entry.highest_sequence_id,
            is_chunk: entry.is_chunk.then_some(true),
            marker: entry.is_marker.then_some(true),
            txnid_most_bits: txn.map(|txn| txn.coordinator),
            txnid_least_bits: txn.map(|txn| txn.sequence),
            ..CommandSend::default()
        });
        self.connection.write(|queue| {
            pulsar::encode_head(queue, &command, bytes);
            queue.push_slice(entry.header);
            queue.push_bytes(entry.body);
            let mut sends = self.window.sends.borrow_mut();
            sends.unconfirmed.push_back(Unconfirmed {
                sequence_id: entry.sequence_id,
                source_position: entry.source_position,
                end: queue.flushed() + queue.len() as u64,
            });
        });
        Ok(())
    }

    /// The oldest receipt not yet taken. All that came before a failure are returned before it,
    /// and the failure is final: the remaining sends may or may not have been stored.
    pub fn poll_receipt(&self, cx: &mut Context<'_>) -> Poll<Result<Receipt, ClientError>> {
        let mut sends = self.window.sends.borrow_mut();
        if let Some(receipt) = sends.receipts.pop_front() {
            return Poll::Ready(
                match sends.rejections.pop_front_if(|_| receipt.id == REJECTED) {
                    Some(reason) => Err(ClientError::Rejected(reason)),
                    None => Ok(receipt),
                },
            );
        }
        if let Some(failure) = &sends.failure {
            return Poll::Ready(Err(failure.clone()));
        }
        self.window.changed.register(cx.waker());
        Poll::Pending
    }

    /// See [`poll_receipt`](Self::poll_receipt). Dropping this future loses nothing.
    pub async fn receipt(&self) -> Result<Receipt, ClientError> {
        poll_fn(|cx| self.poll_receipt(cx)).await
    }

    /// Sends one entry and waits for its receipt, discarding those of earlier sends.
    pub async fn publish(&self, entry: &Outgoing) -> Result<Receipt, ClientError> {
        self.send(entry)?;
        loop {
            let receipt = self.receipt().await?;
            if self.outstanding() == 0 {
                return Ok(receipt);
            }
        }
    }

    /// Returns once the broker has finished the outstanding sends and let go of the producer.
    pub async fn close(self) -> Result<(), ClientError> {
        self.request_close().success().await
    }

    fn request_close(&self) -> Reply {
        self.closed.set(true);
        self.connection.request(|request_id| CommandCloseProducer {
            producer_id: self.id,
            request_id,
            ..CommandCloseProducer::default()
        })
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.connection.producers.borrow_mut().remove(&self.id);
        if !self.closed.get() {
            self.request_close();
        }
    }
}
