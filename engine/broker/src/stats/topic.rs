//! The statistics of topics and their producers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::meter::{Inflow, Outflow};
use super::{OffloadStats, Origin, ReplicatorStats, SubscriptionStats};
use crate::quota::TopicQuotaStats;
use crate::subscription::{Change, MessageId};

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
    pub(crate) quotas: TopicQuotaStats,
    #[serde(flatten)]
    pub(crate) offload: OffloadStats,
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

    /// The name of each, and the change that creates its like on a new partition.
    pub fn into_durable_subscriptions(self) -> impl Iterator<Item = (String, Change)> {
        let like = |stats: SubscriptionStats| Change::Create {
            at: MessageId::EARLIEST,
            properties: stats.subscription_properties,
            replicated: stats.is_replicated,
        };
        (self.subscriptions.into_iter())
            .filter(|(_, stats)| stats.is_durable)
            .map(move |(name, stats)| (name, like(stats)))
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
