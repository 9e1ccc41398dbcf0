//! The `[broker]` settings, and the fixed limits beside them.

use std::time::Duration;

use bytesize::ByteSize;
use documented::DocumentedFields;
use geminga_log::OffloadRules;
use geminga_netproto::pulsar::FRAME_PADDING_BYTES;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::policy::{Compatibility, InactiveMode};
use crate::transaction::coordinator;

/// Part of a frame's padding is kept for MESSAGE, which is longer than the SEND that brought the
/// payload. Without it a stored message could be too large for any client to receive.
const DELIVERY_COMMAND_BYTES: usize = 1024;

/// Ten times the largest count in published benchmarks.
pub const PARTITIONS_MAX: u32 = 100_000;

/// More than fit in an uncompressed frame of the default size. It bounds a stored ack set.
pub(crate) const BATCH_MESSAGES_MAX: u32 = 1 << 20;

const DELAYED_IN_MEMORY_MAX: usize = 262_144;

#[derive(Clone, Debug, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The largest message or batch that clients may send: 2 KiB above Pulsar's default, which [its
    /// replicator needs](migrating.md#1-prepare-geminga). Go clients drop the connection on a
    /// larger one, so do not lower it below a message that is still stored.
    #[serde(serialize_with = "exactly")]
    pub max_message_bytes: ByteSize,
    /// A connection silent this long is pinged, and closed after as long again.
    pub keep_alive_seconds: u32,
    /// Further connections to `port` are closed at once. It is lowered to fit the [limit on open
    /// files](configuration.md#open-files).
    pub max_connections: usize,
    /// Whether Key_Shared assigns keys by a hash ring, or else by splitting ranges.
    pub key_shared_consistent_hashing: bool,
    /// A topic without producers or consumers leaves memory after this long, or sooner if more than
    /// 40 topics are loaded for each MiB of `--memory`. Its messages stay.
    pub idle_topic_seconds: u32,
    /// Delayed messages that a subscription indexes in memory before it writes that part of the
    /// index to storage; at most 262,144.
    pub delayed_in_memory: usize,
    /// Whether compaction keeps messages that have no key.
    pub compaction_keeps_keyless: bool,
    /// Keys that a compaction holds in memory before it sorts them through storage.
    pub compaction_keys_in_memory: usize,
    /// A compacted topic without a threshold is compacted again once this much follows its view,
    /// and more than the view holds.
    pub compaction_tail_bytes: ByteSize,
    /// Namespaces whose bundles are never moved or split to even the load, as a list or with commas.
    #[serde(deserialize_with = "with_commas")]
    pub balance_excluded_namespaces: Option<String>,
    /// Whether producing or subscribing to a missing topic creates it.
    pub auto_create_topics: bool,
    /// The partitions of a topic that is created in this way, up to 100,000; 0 makes a plain topic.
    pub auto_create_partitions: u32,
    /// Whether a consumer may create a durable subscription.
    pub auto_create_subscriptions: bool,
    /// Shared and Key_Shared stop delivering to a consumer with this many unacked messages, and
    /// resume at half. At least 1.
    pub max_unacked_per_consumer: u64,
    /// Shared and Key_Shared stop delivering when all of a subscription's consumers together have
    /// this many unacked messages. At least 1.
    pub max_unacked_per_subscription: u64,
    /// Consumed messages are kept for this long, within `broker.retention_mib`. -1 means no limit,
    /// and 0 keeps nothing. Set both, or neither.
    pub retention_seconds: i64,
    /// Each topic keeps up to this many MiB of consumed messages, within
    /// `broker.retention_seconds`. -1 means no limit, and 0 keeps nothing.
    pub retention_mib: i64,
    /// An unacked message expires at this age.
    pub message_ttl_seconds: u32,
    /// Whether a message that repeats its producer's sequence id is dropped.
    pub deduplication: bool,
    /// The time between snapshots of the sequence ids. Only 1 to 19 have an effect, since one is
    /// taken every 20 s anyway.
    pub deduplication_snapshot_seconds: u32,
    /// Whether Shared and Key_Shared hold a message until its delivery time.
    pub delayed_delivery: bool,
    /// A message with a longer delay is refused.
    pub max_delivery_delay_ms: u64,
    /// A topic is compacted once this much has been published since the last time.
    pub compaction_threshold_bytes: ByteSize,
    /// Whether topics that nobody uses are deleted. Pulsar's default is `true`.
    pub delete_inactive_topics: bool,
    /// `delete_when_no_subscriptions`, or `delete_when_subscriptions_caught_up`, under which only a
    /// backlog keeps a topic.
    pub inactive_topic_mode: InactiveMode,
    /// How long a topic must have been unused to count as inactive; 0 does not wait.
    pub inactive_topic_seconds: u32,
    /// A subscription without consumers is deleted after this long.
    pub subscription_expiry_seconds: u64,
    /// Further producers are refused.
    pub max_producers_per_topic: u32,
    /// Further consumers are refused.
    pub max_consumers_per_topic: u32,
    /// Further consumers of that subscription are refused.
    pub max_consumers_per_subscription: u32,
    /// Further subscriptions are refused.
    pub max_subscriptions_per_topic: u32,
    /// Further topics are refused. Each partition counts as one.
    pub max_topics_per_namespace: u32,
    /// Whether producers must encrypt their messages.
    pub encryption_required: bool,
    /// What a new [schema](schemas.md) must have in common with earlier ones.
    pub schema_compatibility: Compatibility,
    /// Whether producers may add schemas.
    pub schema_auto_update: bool,
    /// Whether a topic that has a schema refuses producers without one.
    pub schema_required: bool,
    /// It comes from the `[offload]` table.
    #[serde(skip)]
    pub offload: OffloadRules,
    /// The `[transactions]` table.
    #[serde(skip)]
    pub transactions: coordinator::Config,
}

/// `ByteSize` would round the default to "5.0 MiB".
fn exactly<S: Serializer>(size: &ByteSize, to: S) -> Result<S::Ok, S::Error> {
    to.collect_str(&format_args!("{}KiB", size.as_u64() as f64 / 1024.0))
}

/// The form in which it is shown and changed over HTTP.
fn with_commas<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let names = geminga_auth::list(from)?;
    Ok((!names.is_empty()).then(|| names.join(",")))
}

impl Default for Config {
    fn default() -> Self {
        Self {
            // Pulsar's 5 MiB, and room for what its replicator adds: that drops a copy over our limit.
            max_message_bytes: ByteSize::kib(5122),
            keep_alive_seconds: 30,
            auto_create_topics: true,
            auto_create_partitions: 0,
            auto_create_subscriptions: true,
            max_connections: 100_000,
            max_unacked_per_consumer: 50_000,
            max_unacked_per_subscription: 200_000,
            key_shared_consistent_hashing: true,
            idle_topic_seconds: 300,
            delayed_in_memory: 16_384,
            compaction_keeps_keyless: false,
            compaction_keys_in_memory: 131_072,
            compaction_tail_bytes: ByteSize::mib(256),
            balance_excluded_namespaces: None,
            retention_seconds: 0,
            retention_mib: 0,
            message_ttl_seconds: 0,
            deduplication: false,
            deduplication_snapshot_seconds: 120,
            delayed_delivery: true,
            max_delivery_delay_ms: 0,
            compaction_threshold_bytes: ByteSize(0),
            delete_inactive_topics: false,
            inactive_topic_mode: InactiveMode::default(),
            inactive_topic_seconds: 60,
            subscription_expiry_seconds: 0,
            max_producers_per_topic: 0,
            max_consumers_per_topic: 0,
            max_consumers_per_subscription: 0,
            max_subscriptions_per_topic: 0,
            max_topics_per_namespace: 0,
            encryption_required: false,
            schema_compatibility: Compatibility::default(),
            schema_auto_update: true,
            schema_required: false,
            offload: OffloadRules {
                deletion_lag: Some(Duration::from_secs(4 * 3600)),
                ..OffloadRules::default()
            },
            transactions: coordinator::Config::default(),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{key} must be {range}")]
pub struct ConfigError {
    key: &'static str,
    range: String,
}

impl Config {
    /// Refuses values with which the broker could not serve, or that would have no effect.
    pub fn validate(&self) -> Result<(), ConfigError> {
        self.check_ranges()?;
        let (key, other) = match (self.retention_seconds, self.retention_mib) {
            (0, 0) => return Ok(()),
            (0, _) => ("retention_seconds", "retention_mib"),
            (_, 0) => ("retention_mib", "retention_seconds"),
            _ => return Ok(()),
        };
        let range = format!("set along with {other}, since 0 keeps nothing; -1 is no limit");
        Err(ConfigError { key, range })
    }

    /// Of each value by itself, as settings are changed one at a time while brokers run.
    pub(crate) fn check_ranges(&self) -> Result<(), ConfigError> {
        let refuse = |key, range: String| Err(ConfigError { key, range });
        let sizes = ByteSize::kib(1)..=ByteSize::b(geminga_log::PAYLOAD_BYTES_MAX as u64 / 2);
        if !sizes.contains(&self.max_message_bytes) {
            let range = format!("between {} and {}", sizes.start(), sizes.end());
            return refuse("max_message_bytes", range);
        }
        if self.auto_create_partitions > PARTITIONS_MAX {
            return refuse(
                "auto_create_partitions",
                format!("at most {PARTITIONS_MAX}"),
            );
        }
        if !(1..=DELAYED_IN_MEMORY_MAX).contains(&self.delayed_in_memory) {
            return refuse(
                "delayed_in_memory",
                format!("between 1 and {DELAYED_IN_MEMORY_MAX}"),
            );
        }
        let retention = [
            ("retention_seconds", self.retention_seconds),
            ("retention_mib", self.retention_mib),
        ];
        if let Some((key, _)) = retention.into_iter().find(|&(_, amount)| amount < -1) {
            return refuse(key, "at least -1".into());
        }
        let counts = [
            ("keep_alive_seconds", self.keep_alive_seconds.into()),
            ("max_connections", self.max_connections as u64),
            ("max_unacked_per_consumer", self.max_unacked_per_consumer),
            (
                "max_unacked_per_subscription",
                self.max_unacked_per_subscription,
            ),
            (
                "compaction_keys_in_memory",
                self.compaction_keys_in_memory as u64,
            ),
            ("idle_topic_seconds", self.idle_topic_seconds.into()),
        ];
        match counts.into_iter().find(|&(_, count)| count == 0) {
            Some((key, _)) => refuse(key, "at least 1".into()),
            None => Ok(()),
        }
    }

    pub(crate) fn frame_bytes_max(&self) -> usize {
        self.max_message_bytes.as_u64() as usize + FRAME_PADDING_BYTES
    }

    pub(crate) fn payload_bytes_max(&self) -> usize {
        self.frame_bytes_max() - DELIVERY_COMMAND_BYTES
    }

    pub(crate) fn keep_alive(&self) -> Duration {
        Duration::from_secs(self.keep_alive_seconds.into())
    }

    pub(crate) fn idle_topic(&self) -> Duration {
        Duration::from_secs(self.idle_topic_seconds.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retention_that_would_keep_nothing_is_refused() {
        let judge = |retention_seconds, retention_mib| {
            let config = Config {
                retention_seconds,
                retention_mib,
                ..Config::default()
            };
            config.validate().map_err(|refusal| refusal.key)
        };
        assert_eq!(judge(3600, 0), Err("retention_mib"));
        assert_eq!(judge(0, -1), Err("retention_seconds"));
        assert_eq!([judge(0, 0), judge(3600, -1), judge(-1, 512)], [Ok(()); 3]);
    }
}
