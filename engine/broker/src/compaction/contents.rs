//! What compaction sees in an entry, and rebuilding a batch without its superseded members.

use std::io::Read;

use bytes::Bytes;
use geminga_netproto::pulsar::compression;
use geminga_netproto::pulsar::message::{self, MessageError};
use geminga_netproto::pulsar::proto::{CompressionType, MessageMetadata, SingleMessageMetadata};

use super::job::Job;
use crate::{BrokerError, hash};

/// Stock clients batch 128 KiB. Decompressing cannot be paced, so a larger batch is kept whole.
const BATCH_BYTES_MAX: usize = 16 << 20;

/// A hash of a key. Two of a billion keys share one with a chance of under 1 in 10^20.
pub(super) type Digest = u128;

fn digest(parts: [&str; 2]) -> Digest {
    let bytes = parts[0].as_bytes().chain(parts[1].as_bytes());
    hash::digest(bytes, parts[0].len() as u32)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Value {
    pub key: Option<Digest>,
    pub is_tombstone: bool,
}

impl Value {
    fn new(key: Option<&str>, key_is_null: bool, is_tombstone: bool) -> Self {
        Self {
            key: key.filter(|_| !key_is_null).map(|key| digest([key, ""])),
            is_tombstone,
        }
    }

    pub fn of_member(member: &SingleMessageMetadata) -> Self {
        let is_tombstone = member.null_value() || member.payload_size == 0;
        let key = member.partition_key.as_deref();
        Self::new(key, member.null_partition_key(), is_tombstone)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Chunk {
    /// Of its producer and its uuid.
    pub message: Digest,
    pub index: i32,
    pub is_last: bool,
    pub value: Value,
}

pub(super) enum Contents {
    Single(Value),
    Chunk(Chunk),
    Batch(Batch),
    /// Its keys cannot be read: it is an encrypted batch, or too large, or malformed.
    Opaque,
    /// Written by a broker, and never for consumers.
    Marker,
}

impl Contents {
    pub fn of(stored: &Bytes) -> Self {
        let Ok((metadata, body)) = message::open(stored) else {
            return Self::Opaque;
        };
        let is_encrypted = !metadata.encryption_keys.is_empty();
        let value = |is_tombstone| {
            let key = metadata.partition_key.as_deref();
            Value::new(key, metadata.null_partition_key(), is_tombstone)
        };
        match metadata.num_messages_in_batch {
            _ if metadata.marker_type.is_some() => Self::Marker,
            _ if metadata.num_chunks_from_msg() > 1 => Self::Chunk(Chunk {
                message: digest([&metadata.producer_name, metadata.uuid()]),
                index: metadata.chunk_id(),
                is_last: metadata.chunk_id() == metadata.num_chunks_from_msg() - 1,
                value: value(false),
            }),
            None => {
                let is_encoded = is_encrypted || metadata.compression() != CompressionType::None;
                let was_empty = is_encoded && metadata.uncompressed_size == Some(0);
                Self::Single(value(metadata.null_value() || body.is_empty() || was_empty))
            }
            // The outer key is that of the first member, and says nothing of any others.
            Some(1) if is_encrypted && metadata.partition_key.is_some() => {
                Self::Single(value(false))
            }
            Some(_) if is_encrypted => Self::Opaque,
            Some(members) => {
                let body = compression::decompress(&metadata, &body, BATCH_BYTES_MAX);
                match (u32::try_from(members), body) {
                    (Ok(members), Ok(body)) => Self::Batch(Batch {
                        metadata: Box::new(metadata),
                        members,
                        body,
                    }),
                    _ => Self::Opaque,
                }
            }
        }
    }
}

/// Whether bit `index` is set, where no bits at all stand for all.
pub(super) fn is_live(live: &[u64], index: u32) -> bool {
    let word = live.get((index / u64::BITS) as usize);
    live.is_empty() || word.is_some_and(|word| word >> (index % u64::BITS) & 1 == 1)
}

pub(super) struct Batch {
    metadata: Box<MessageMetadata>,
    pub members: u32,
    body: Bytes,
}

impl Batch {
    pub fn iter(
        &self,
    ) -> impl Iterator<Item = Result<(SingleMessageMetadata, Bytes), MessageError>> {
        let mut body = self.body.clone();
        (0..self.members).map(move |_| message::pop_from_batch(&mut body))
    }

    pub async fn is_well_formed(&self, job: &Job) -> Result<bool, BrokerError> {
        for member in self.iter() {
            if member.is_err() {
                return Ok(false);
            }
            job.pace().await?;
        }
        Ok(true)
    }

    /// The message with an empty placeholder for each member that is not `live`, so that the others
    /// keep their indexes.
    pub async fn rebuild(&self, live: &[u64], job: &Job) -> Result<Bytes, BrokerError> {
        let placeholder = SingleMessageMetadata {
            compacted_out: Some(true),
            ..SingleMessageMetadata::default()
        };
        let mut body = Vec::new();
        for (index, (member, payload)) in (0..).zip(self.iter().map_while(Result::ok)) {
            match is_live(live, index) {
                true => message::push_to_batch(&mut body, member, &payload),
                false => message::push_to_batch(&mut body, placeholder.clone(), &[]),
            }
            job.pace().await?;
        }
        let mut metadata = self.metadata.clone();
        metadata.uncompressed_size = Some(body.len() as u32);
        if metadata.compression() != CompressionType::None {
            body = compression::compress(&mut metadata, &body);
        }
        Ok(message::build(&metadata, &body))
    }
}
