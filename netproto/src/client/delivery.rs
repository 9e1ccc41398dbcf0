//! What a consumer receives: entries, and the messages inside them.

use bytes::Bytes;

use super::{AckTarget, BatchPosition, ClientError, MessageId, ack};
use crate::pulsar::compression::decompress;
use crate::pulsar::message::{self, MessageError, Summary};
use crate::pulsar::proto::{CommandMessage, KeyValue, MessageMetadata, SingleMessageMetadata};

/// For an entry once it is decompressed. Stock clients batch 128 KiB, so one that claims more than
/// this is likelier a bomb.
const BODY_BYTES_MAX: usize = 128 << 20;

/// Stock clients stop at 1,000. An unpacked message takes up to 30 times its packed size.
const BATCH_MESSAGES_MAX: i32 = 1 << 20;

/// One entry, whose checksum has been verified.
#[derive(Debug, Clone)]
pub struct Delivery {
    pub id: MessageId,
    pub redelivery_count: u32,
    /// For a batch that is acknowledged in part: a set bit is a message still to be handled.
    pub ack_set: Vec<i64>,
    /// The bytes that the producer sent, in the form that [`message`] reads.
    pub stored: Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    /// That of its entry.
    pub id: MessageId,
    pub batch: Option<BatchPosition>,
    pub redelivery_count: u32,
    pub key: Option<String>,
    /// Whether the key is bytes, written in Base64.
    pub key_is_base64: bool,
    /// Whether the producer sent no value, as opposed to an empty one.
    pub is_null: bool,
    pub event_time: Option<u64>,
    pub properties: Vec<KeyValue>,
    pub payload: Bytes,
}

impl From<&Message> for AckTarget {
    fn from(message: &Message) -> Self {
        Self {
            id: message.id,
            batch: message.batch,
        }
    }
}

impl Delivery {
    pub(super) fn verify(command: CommandMessage, payload: Bytes) -> Result<Self, ClientError> {
        let id = MessageId::from(&command.message_id);
        Ok(Self {
            id,
            redelivery_count: command.redelivery_count(),
            ack_set: command.ack_set,
            stored: message::verify(payload)
                .map_err(|cause| ClientError::BadEntry { id, cause })?,
        })
    }

    /// The entry's main metadata, without allocating.
    pub fn summary(&self) -> Result<Summary<'_>, ClientError> {
        Summary::parse(&self.stored).map_err(|cause| self.bad(cause))
    }

    /// All of the entry's metadata, and its body as it was sent.
    pub fn open(&self) -> Result<(MessageMetadata, Bytes), ClientError> {
        message::open(&self.stored).map_err(|cause| self.bad(cause))
    }

    /// The number of messages still to be handled, which is what the entry costs in permits.
    pub fn unacked_count(&self) -> Result<u32, ClientError> {
        Ok(match self.ack_set[..] {
            [] => self.summary()?.num_messages_in_batch.unwrap_or(1).max(1) as u32,
            _ => self.ack_set.iter().map(|word| word.count_ones()).sum(),
        })
    }

    /// The messages still to be handled, from an entry that is not encrypted.
    pub fn messages(&self) -> Result<Vec<Message>, ClientError> {
        let (metadata, messages) = self.unpack(BODY_BYTES_MAX)?;
        match metadata.encryption_keys[..] {
            [] => Ok(messages),
            _ => Err(self.unsupported("encrypted")),
        }
    }

    /// The entry's metadata and the messages still to be handled, unless they would decompress to
    /// more than `body_bytes_max`. Encryption covers compression and batching, so an encrypted
    /// entry is one message, with the body as it was sent.
    pub fn unpack(
        &self,
        body_bytes_max: usize,
    ) -> Result<(MessageMetadata, Vec<Message>), ClientError> {
        let (metadata, mut body) = self.open()?;
        if metadata.num_chunks_from_msg() > 1 {
            return Err(self.unsupported("a chunk of a larger message"));
        }
        let is_sealed = !metadata.encryption_keys.is_empty();
        if !is_sealed {
            body = decompress(&metadata, &body, body_bytes_max)
                .map_err(|cause| ClientError::BadCompression { id: self.id, cause })?;
        }
        let messages = match metadata.num_messages_in_batch.filter(|_| !is_sealed) {
            None => vec![self.message(None, own_part(&metadata), body)],
            Some(size) if size > BATCH_MESSAGES_MAX => {
                return Err(self.unsupported("a batch of over a million"));
            }
            Some(size) => self.split(size, body).map_err(|cause| self.bad(cause))?,
        };
        Ok((metadata, messages))
    }

    fn split(&self, size: i32, mut body: Bytes) -> Result<Vec<Message>, MessageError> {
        let size = u32::try_from(size).map_err(|_| MessageError::Malformed)?;
        // Not reserved from `size`: only the body can vouch for that many.
        let mut messages = Vec::new();
        for index in 0..size {
            let (single, payload) = message::pop_from_batch(&mut body)?;
            if ack::is_unacked(&self.ack_set, index) && !single.compacted_out() {
                let batch = Some(BatchPosition { index, size });
                messages.push(self.message(batch, single, payload));
            }
        }
        Ok(messages)
    }

    fn message(
        &self,
        batch: Option<BatchPosition>,
        single: SingleMessageMetadata,
        payload: Bytes,
    ) -> Message {
        Message {
            id: self.id,
            batch,
            redelivery_count: self.redelivery_count,
            key_is_base64: single.partition_key_b64_encoded(),
            is_null: single.null_value(),
            event_time: single.event_time.filter(|&time| time != 0),
            key: single.partition_key,
            properties: single.properties,
            payload,
        }
    }

    fn bad(&self, cause: MessageError) -> ClientError {
        ClientError::BadEntry { id: self.id, cause }
    }

    pub(super) fn unsupported(&self, form: &'static str) -> ClientError {
        ClientError::UnsupportedEntry { id: self.id, form }
    }
}

/// What an entry that is no batch says of its one message.
fn own_part(metadata: &MessageMetadata) -> SingleMessageMetadata {
    SingleMessageMetadata {
        partition_key: metadata.partition_key.clone(),
        partition_key_b64_encoded: metadata.partition_key_b64_encoded,
        null_value: metadata.null_value,
        event_time: metadata.event_time,
        properties: metadata.properties.clone(),
        ..SingleMessageMetadata::default()
    }
}
