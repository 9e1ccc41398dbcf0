//! Traffic meters, and topic statistics in the JSON shape of Pulsar's admin API.

pub mod activity;
mod internal;
mod replication;
mod shard;
mod subscription;
pub mod survey;
mod tally;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use geminga_netproto::pulsar::proto::KeyValue;
use geminga_shard::time::{self, Instant};
use serde::{Deserialize, Serialize};

pub(crate) use self::internal::LedgerStats;
pub use self::internal::{EntryRef, InternalStats};
pub(crate) use self::replication::ReplicatorStats;
pub(crate) use self::shard::Counters;
pub use self::shard::ShardStats;
pub(crate) use self::subscription::*;
pub use self::tally::{Counts, NamespaceCounts};
use crate::BrokerError;
use crate::outbox::Client;

/// It is only kept to be shown in stats.
const CLIENT_METADATA_BYTES_MAX: usize = 4 << 10;

/// A rate covers between one and two of these.
const RATE_WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

pub(crate) struct Meter {
    total: Cell<Traffic>,
    /// The totals at the starts of the last two windows, older first.
    marks: Cell<[(Instant, Traffic); 2]>,
}

impl Meter {
    pub fn new() -> Self {
        Self {
            total: Cell::default(),
            marks: Cell::new([(time::now(), Traffic::default()); 2]),
        }
    }

    pub fn count(&self, messages: u32, bytes: usize) {
        self.total.update(|total| Traffic {
            messages: total.messages + u64::from(messages),
            bytes: total.bytes + bytes as u64,
        });
    }

    pub fn tick(&self, now: Instant) {
        let [_, newer] = self.marks.get();
        if now.duration_since(newer.0) >= RATE_WINDOW {
            self.marks.set([newer, (now, self.total.get())]);
        }
    }

    pub fn total(&self) -> Traffic {
        self.total.get()
    }

    /// Messages and bytes a second.
    pub fn rates(&self) -> (f64, f64) {
        let ([(since, then), _], total) = (self.marks.get(), self.total.get());
        if total == then {
            return (0.0, 0.0);
        }
        let seconds = since.elapsed().as_secs_f64().max(1.0);
        let per_second = |count: u64| count as f64 / seconds;
        (
            per_second(total.messages - then.messages),
            per_second(total.bytes - then.bytes),
        )
    }

    /// What it costs a shard, in bytes a second. Each message counts as some bytes more.
    pub fn load(&self) -> u64 {
        const MESSAGE_COST_BYTES: f64 = 256.0;
        let (messages, bytes) = self.rates();
        (bytes + messages * MESSAGE_COST_BYTES) as u64
    }

    pub fn inflow(&self) -> Inflow {
        let (msg_rate_in, msg_throughput_in) = self.rates();
        let Traffic { messages, bytes } = self.total();
        Inflow {
            msg_rate_in,
            msg_throughput_in,
            msg_in_counter: messages,
            bytes_in_counter: bytes,
            average_msg_size: 0.0,
        }
        .averaged()
    }

    pub fn outflow(&self) -> Outflow {
        let (msg_rate_out, msg_throughput_out) = self.rates();
        let Traffic { messages, bytes } = self.total();
        Outflow {
            msg_rate_out,
            msg_throughput_out,
            msg_out_counter: messages,
            bytes_out_counter: bytes,
        }
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Inflow {
    msg_rate_in: f64,
    msg_throughput_in: f64,
    msg_in_counter: u64,
    bytes_in_counter: u64,
    average_msg_size: f64,
}

impl Inflow {
    fn averaged(mut self) -> Self {
        if self.msg_rate_in > 0.0 {
            self.average_msg_size = self.msg_throughput_in / self.msg_rate_in;
        }
        self
    }

    fn add(&mut self, other: &Self) {
        self.msg_rate_in += other.msg_rate_in;
        self.msg_throughput_in += other.msg_throughput_in;
        self.msg_in_counter += other.msg_in_counter;
        self.bytes_in_counter += other.bytes_in_counter;
        *self = self.clone().averaged();
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Outflow {
    msg_rate_out: f64,
    msg_throughput_out: f64,
    msg_out_counter: u64,
    bytes_out_counter: u64,
}

impl Outflow {
    fn add(&mut self, other: &Self) {
        self.msg_rate_out += other.msg_rate_out;
        self.msg_throughput_out += other.msg_throughput_out;
        self.msg_out_counter += other.msg_out_counter;
        self.bytes_out_counter += other.bytes_out_counter;
    }
}

/// The present time, as statistics show it.
pub(crate) fn timestamp() -> String {
    let now = UNIX_EPOCH + Duration::from_millis(time::wall_ms());
    humantime::format_rfc3339_millis(now).to_string()
}

/// Where a producer or consumer came from, and when.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Origin {
    pub address: String,
    client_version: String,
    pub connected_since: String,
    metadata: BTreeMap<String, String>,
}

impl Origin {
    pub fn new(client: &Client, metadata: Vec<KeyValue>) -> Result<Self, BrokerError> {
        let bytes = metadata
            .iter()
            .map(|pair| pair.key.len() + pair.value.len() + 1);
        if bytes.sum::<usize>() > CLIENT_METADATA_BYTES_MAX {
            return Err(BrokerError::NotAllowed(format!(
                "A producer's or consumer's metadata has at most {CLIENT_METADATA_BYTES_MAX} bytes"
            )));
        }
        Ok(Self {
            address: format!("/{}", client.address),
            client_version: client.version.clone(),
            connected_since: timestamp(),
            metadata: metadata
                .into_iter()
                .map(|pair| (pair.key, pair.value))
                .collect(),
        })
    }
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct PublisherStats {
    pub producer_id: u64,
    pub producer_name: String,
    pub access_mode: String,
    #[serde(flatten)]
    pub inflow: Inflow,
    #[serde(flatten)]
    pub origin: Origin,
}

/// A topic's transactions: those that are open, and those that have ended since it was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TxnCounts {
    pub ongoing_txn_count: u64,
    pub committed_txn_count: u64,
    pub aborted_txn_count: u64,
}

impl TxnCounts {
    pub fn add(&mut self, other: &Self) {
        self.ongoing_txn_count += other.ongoing_txn_count;
        self.committed_txn_count += other.committed_txn_count;
        self.aborted_txn_count += other.aborted_txn_count;
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicStats {
    #[serde(flatten)]
    pub(crate) inflow: Inflow,
    #[serde(flatten)]
    pub(crate) outflow: Outflow,
    pub(crate) storage_size: u64,
    pub(crate) backlog_size: u64,
    pub(crate) publishers: Vec<PublisherStats>,
    pub(crate) waiting_publishers: usize,
    pub(crate) subscriptions: BTreeMap<String, SubscriptionStats>,
    pub(crate) replication: BTreeMap<String, ReplicatorStats>,
    pub(crate) deduplication_status: String,
    pub(crate) topic_epoch: Option<u64>,
    pub(crate) topic_creation_time_stamp: u64,
    pub(crate) last_publish_timestamp: u64,
    #[serde(flatten)]
    pub(crate) quotas: crate::quota::TopicQuotaStats,
    #[serde(flatten)]
    pub(crate) offload: crate::offload::OffloadStats,
    #[serde(flatten)]
    pub(crate) transactions: TxnCounts,
}

impl TopicStats {
    pub(crate) fn unused(deduplicates: bool) -> Self {
        Self {
            deduplication_status: if deduplicates { "Enabled" } else { "Disabled" }.into(),
            ..Self::default()
        }
    }

    /// Leaves out the lists that grow with the number of clients.
    pub fn exclude(&mut self, publishers: bool, consumers: bool) {
        self.publishers.retain(|_| !publishers);
        for subscription in self.subscriptions.values_mut() {
            subscription.consumers.retain(|_| !consumers);
        }
    }

    fn add(&mut self, other: &Self) {
        self.inflow.add(&other.inflow);
        self.outflow.add(&other.outflow);
        self.quotas.add(&other.quotas);
        self.offload.add(&other.offload);
        self.transactions.add(&other.transactions);
        self.storage_size += other.storage_size;
        self.backlog_size += other.backlog_size;
        self.waiting_publishers += other.waiting_publishers;
        self.deduplication_status
            .clone_from(&other.deduplication_status);
        self.topic_creation_time_stamp = other.topic_creation_time_stamp;
        self.last_publish_timestamp = self
            .last_publish_timestamp
            .max(other.last_publish_timestamp);
        self.publishers.extend_from_slice(&other.publishers);
        for (cluster, part) in &other.replication {
            (self.replication.entry(cluster.clone()))
                .and_modify(|sum| sum.add(part))
                .or_insert_with(|| part.clone());
        }
        for (name, part) in &other.subscriptions {
            (self.subscriptions.entry(name.clone()))
                .and_modify(|sum| sum.add(part))
                .or_insert_with(|| part.clone());
        }
    }
}

/// The sums over a partitioned topic, and each partition by its full name.
#[derive(Serialize)]
pub struct PartitionedStats {
    #[serde(flatten)]
    total: TopicStats,
    metadata: PartitionCount,
    pub partitions: BTreeMap<String, TopicStats>,
}

#[derive(Serialize)]
struct PartitionCount {
    partitions: usize,
}

impl PartitionedStats {
    pub fn sum(partitions: BTreeMap<String, TopicStats>) -> Self {
        let mut total = TopicStats::default();
        partitions.values().for_each(|part| total.add(part));
        Self {
            total,
            metadata: PartitionCount {
                partitions: partitions.len(),
            },
            partitions,
        }
    }
}
