//! The parameters of a producer.

use std::collections::BTreeMap;
use std::time::Duration;

use geminga_broker::{java_string_hash, murmur};
use geminga_netproto::pulsar::proto::{CompressionType, EncryptionKeys, KeyValue};
use geminga_shard::random;
use serde::Deserialize;

use crate::Refusal;
use crate::encoding::from_base64;
use crate::query::{INT_MAX, Query};

pub(super) const CODECS: &[(&str, CompressionType)] = &[
    ("NONE", CompressionType::None),
    ("LZ4", CompressionType::Lz4),
    ("ZLIB", CompressionType::Zlib),
    ("ZSTD", CompressionType::Zstd),
    ("SNAPPY", CompressionType::Snappy),
];

/// Of a key, to choose its partition.
type Hash = fn(&str) -> u32;

#[derive(Clone, Copy)]
pub(super) struct Batching {
    pub messages_max: usize,
    pub delay: Duration,
}

pub(crate) struct Options {
    /// The same on every partition and after every move, since deduplication goes by it.
    pub(super) name: String,
    pub(super) first_sequence_id: Option<u64>,
    pub(super) send_timeout: Option<Duration>,
    pub(super) pending_max: usize,
    pub(super) batching: Option<Batching>,
    pub(super) is_round_robin: bool,
    pub(super) hash: Hash,
    pub(super) codec: CompressionType,
    /// Those that the client itself has encrypted its payloads with.
    pub(super) encryption_keys: Vec<EncryptionKeys>,
    /// Whether a message over the broker's limit is cut up rather than refused.
    pub(super) chunks: bool,
}

impl Options {
    pub fn for_dead_letters() -> Self {
        let defaults = Query::parse("").and_then(|mut none| Self::take(&mut none));
        Self {
            send_timeout: None,
            chunks: true,
            ..defaults.expect("every parameter has a default")
        }
    }

    pub(super) fn take(query: &mut Query) -> Result<Self, Refusal> {
        let is_batching = query.flag("batchingEnabled")?;
        let messages_max = query.number("batchingMaxMessages", 1..=INT_MAX)?;
        let delay = query.millis("batchingMaxPublishDelay")?;
        let batching = Batching {
            messages_max: messages_max.unwrap_or(1000) as usize,
            delay: delay.unwrap_or(Duration::from_millis(1)),
        };
        let before_first = query.number("initialSequenceId", -1..=i64::MAX - 1)?;
        let send_timeout = query.millis("sendTimeoutMillis")?;
        let routing = [("SinglePartition", false), ("RoundRobinPartition", true)];
        let hashes: [(_, Hash); 2] = [
            ("JavaStringHash", java_string_hash),
            ("Murmur3_32Hash", |key| murmur(key.as_bytes())),
        ];
        let keys = query.base64("encryptionKeys").map(|text| parse_keys(&text));
        let options = Self {
            name: (query.text("producerName").filter(|name| !name.is_empty()))
                .unwrap_or_else(|| format!("websocket-{:016x}", random::u64())),
            first_sequence_id: before_first.map(|id| (id + 1).cast_unsigned()),
            send_timeout: Some(send_timeout.unwrap_or(Duration::from_secs(30)))
                .filter(|timeout| !timeout.is_zero()),
            pending_max: match query.number("maxPendingMessages", 0..=INT_MAX)? {
                None => 1000,
                Some(0) => usize::MAX,
                Some(count) => count as usize,
            },
            batching: is_batching.then_some(batching),
            is_round_robin: query.choice("messageRoutingMode", &routing)?,
            hash: query.choice("hashingScheme", &hashes)?,
            codec: query.choice("compressionType", CODECS)?,
            encryption_keys: keys.transpose()?.unwrap_or_default(),
            chunks: false,
        };
        let repacks = is_batching || options.codec != CompressionType::None;
        if repacks && !options.encryption_keys.is_empty() {
            return Err(Refusal::invalid(
                "Payloads that come encrypted cannot be batched or compressed here",
            ));
        }
        Ok(options)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Key {
    key_value: String,
    metadata: Option<BTreeMap<String, String>>,
}

fn parse_keys(text: &str) -> Result<Vec<EncryptionKeys>, Refusal> {
    let parsed = || {
        let json = from_base64("", text).ok()?;
        let keys: BTreeMap<String, Key> = serde_json::from_slice(&json).ok()?;
        let convert = |(key, given): (String, Key)| {
            let metadata = given.metadata.into_iter().flatten();
            Some(EncryptionKeys {
                key,
                value: from_base64("", &given.key_value).ok()?,
                metadata: (metadata.map(|(key, value)| KeyValue { key, value })).collect(),
            })
        };
        keys.into_iter().map(convert).collect::<Option<Vec<_>>>()
    };
    parsed().filter(|keys| !keys.is_empty()).ok_or_else(|| {
        Refusal::invalid(
            "The server holds no keys, so the client must encrypt. encryptionKeys is then the \
             Base64 of {\"NAME\": {\"keyValue\": BASE64, \"metadata\": {}}}",
        )
    })
}
