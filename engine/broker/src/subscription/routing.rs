//! What an entry's metadata says about who should get it. Batches are never split, so the outer
//! metadata speaks for all the messages inside.

use std::io::Write;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use geminga_log::Offset;
use geminga_netproto::pulsar::message::Summary;

use crate::dispatch::delay::Due;
use crate::dispatch::{Chunk, ChunkedId, Route};
use crate::hash::{KeyHash, digest};

/// The ordering key, else the partition key, else the message's own identity.
pub(super) fn key_hash(summary: &Summary<'_>) -> KeyHash {
    match (summary.ordering_key, summary.partition_key) {
        (Some(key), _) => KeyHash::of(key),
        (None, Some(key)) if summary.partition_key_b64_encoded => {
            KeyHash::of(STANDARD.decode(key).as_deref().unwrap_or(key))
        }
        (None, Some(key)) => KeyHash::of(key),
        (None, None) => {
            let mut identity = Vec::with_capacity(summary.producer_name.len() + 21);
            identity.extend_from_slice(summary.producer_name);
            write!(identity, "-{}", summary.sequence_id.cast_signed())
                .expect("a vector takes any write");
            KeyHash::of(&identity)
        }
    }
}

pub(super) fn route(summary: &Summary<'_>, keyed: bool) -> Route {
    let hash = keyed.then(|| key_hash(summary));
    let chunk = match (summary.uuid, summary.chunk()) {
        (Some(uuid), Some((index, count))) => {
            // Producers that start again reuse their uuids, which must not join two keys.
            let seed = hash.map_or(0, |hash| hash.0.into());
            Some(Chunk {
                of: ChunkedId(digest(uuid, seed) as u64),
                is_last: index + 1 >= count,
            })
        }
        _ => None,
    };
    Route { hash, chunk }
}

/// Its delivery time, if it has one.
pub(super) fn due(offset: Offset, summary: &Summary<'_>) -> Option<Due> {
    let time_ms = u64::try_from(summary.deliver_at_time?).ok()?;
    Some(Due { time_ms, offset })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_is_chosen_as_in_pulsar() {
        let unkeyed = Summary {
            producer_name: b"p",
            sequence_id: 7,
            ..Summary::default()
        };
        let keyed = Summary {
            partition_key: Some(b"aGVsbG8="),
            ..unkeyed
        };
        let binary = Summary {
            partition_key_b64_encoded: true,
            ..keyed
        };
        let ordered = Summary {
            ordering_key: Some(b"order"),
            ..binary
        };
        assert_eq!(key_hash(&unkeyed), KeyHash::of(b"p-7"));
        assert_eq!(key_hash(&keyed), KeyHash::of(b"aGVsbG8="));
        assert_eq!(key_hash(&binary), KeyHash::of(b"hello"));
        assert_eq!(key_hash(&ordered), KeyHash::of(b"order"));
    }
}
