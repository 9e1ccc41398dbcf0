//! Reading all of a shard's loaded topics for monitoring, a page at a time and in the background.
//!
//! A page holds only numbers and names. Nothing is formatted, loaded or read from disk for it.

use std::collections::BTreeMap;
use std::ops::AddAssign;

pub use geminga_log::{OffloadCounters, Usage};
use geminga_shard::{Pacer, ShardId, spawn_background};
use serde::{Deserialize, Serialize};

pub use super::replication::ReplicationReading;
use super::{Counts, NamespaceCounts, ShardStats, TxnCounts};
use crate::broker::Broker;
use crate::transaction::coordinator::CoordinatorReadings;
use crate::{BrokerError, BrokerHandle, NamespaceName, TopicName};

/// Listing this many takes about one slice of background work.
const PAGE_TOPICS_MAX: usize = 512;

/// A page ends after the topic that brings its subscriptions and clients to this many.
const PAGE_PARTS_MAX: u64 = 4096;

/// The finest things that get figures of their own. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Detail {
    Namespace,
    /// With subscriptions.
    Topic,
    #[default]
    Consumer,
    /// Also producers.
    All,
}

/// Each a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rates {
    pub messages: f64,
    pub bytes: f64,
}

impl From<(f64, f64)> for Rates {
    fn from((messages, bytes): (f64, f64)) -> Self {
        Self { messages, bytes }
    }
}

impl AddAssign for Rates {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
    }
}

/// The present state of a topic, or the sum over several.
#[derive(Clone, Copy, Debug, Default)]
pub struct Gauges {
    pub topics: u64,
    pub producers: u64,
    pub subscriptions: u64,
    pub consumers: u64,
    pub inflow: Rates,
    pub outflow: Rates,
    pub stored_bytes: u64,
    /// On the bookies.
    pub replicated_bytes: u64,
    pub offloaded_bytes: u64,
    /// Due to be offloaded.
    pub offload_lag_bytes: u64,
    /// How long the oldest of that has been due. Of several topics, the longest.
    pub offload_lag_seconds: u64,
    /// How long ago a transaction that is still open here was to time out. Of several, the longest.
    pub transaction_overdue_seconds: u64,
    /// Of the durable subscription that is furthest behind.
    pub backlog_bytes: u64,
    /// These three are sums over the subscriptions.
    pub backlog_entries: u64,
    pub delayed_entries: u64,
    pub unacked_messages: u64,
    /// Of sends that wait for a rate.
    pub held_bytes: u64,
    /// The backlog quotas in force. Of several topics, the largest.
    pub backlog_bytes_max: Option<u64>,
    pub backlog_seconds_max: Option<u64>,
    pub per_minute: Usage,
}

impl AddAssign<&Self> for Gauges {
    fn add_assign(&mut self, other: &Self) {
        self.topics += other.topics;
        self.producers += other.producers;
        self.subscriptions += other.subscriptions;
        self.consumers += other.consumers;
        self.inflow += other.inflow;
        self.outflow += other.outflow;
        self.stored_bytes += other.stored_bytes;
        self.replicated_bytes += other.replicated_bytes;
        self.offloaded_bytes += other.offloaded_bytes;
        self.offload_lag_bytes += other.offload_lag_bytes;
        self.offload_lag_seconds = self.offload_lag_seconds.max(other.offload_lag_seconds);
        self.transaction_overdue_seconds =
            (self.transaction_overdue_seconds).max(other.transaction_overdue_seconds);
        self.backlog_bytes += other.backlog_bytes;
        self.backlog_entries += other.backlog_entries;
        self.delayed_entries += other.delayed_entries;
        self.unacked_messages += other.unacked_messages;
        self.held_bytes += other.held_bytes;
        self.backlog_bytes_max = self.backlog_bytes_max.max(other.backlog_bytes_max);
        self.backlog_seconds_max = self.backlog_seconds_max.max(other.backlog_seconds_max);
        self.per_minute = self.per_minute.plus(&other.per_minute);
    }
}

pub struct TopicReading {
    pub name: TopicName,
    pub gauges: Gauges,
    /// Since it was loaded.
    pub counts: Counts,
    pub subscriptions: Vec<(String, SubscriptionReading, Vec<ConsumerReading>)>,
    pub producers: Vec<ProducerReading>,
    /// By the other cluster.
    pub replication: Vec<(String, ReplicationReading)>,
    pub transactions: TxnCounts,
}

/// What subscriptions and consumers both have.
#[derive(Clone, Copy, Debug)]
pub struct Deliveries {
    pub outflow: Rates,
    pub ack_rate: f64,
    pub redelivery_rate: f64,
    pub unacked_messages: u64,
    pub is_blocked: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct SubscriptionReading {
    pub deliveries: Deliveries,
    pub consumers: u64,
    pub backlog_entries: u64,
    pub delayed_entries: u64,
    pub messages_out: u64,
    pub bytes_out: u64,
    pub dispatch_throttles: u64,
    pub expired_entries: u64,
    pub expiry_rate: f64,
    pub drop_rate: f64,
    /// Wall times, or 0 for never.
    pub last_sent_ms: u64,
    pub last_acked_ms: u64,
}

pub struct ConsumerReading {
    pub name: String,
    /// Unique in its subscription, which neither its name nor its client's id for it is.
    pub number: u64,
    pub deliveries: Deliveries,
    pub permits: i64,
}

pub struct ProducerReading {
    pub name: String,
    pub id: u64,
    pub inflow: Rates,
}

/// A shard's broker, apart from its topics.
#[derive(Clone, Copy, Debug)]
pub struct ShardReading {
    pub stats: ShardStats,
    /// Taken from producers, and not answered yet.
    pub intake_bytes: usize,
    pub cached_bytes: usize,
    pub offload: OffloadCounters,
    pub coordinators: CoordinatorReadings,
}

impl Broker {
    async fn survey(&self, after: Option<&TopicName>, detail: Detail) -> Vec<TopicReading> {
        let (mut pacer, mut parts) = (Pacer::new(), 0);
        let topics = self.topics.loaded_after(after, PAGE_TOPICS_MAX);
        let mut page = Vec::with_capacity(topics.len());
        for topic in topics {
            pacer.pace().await;
            if parts < PAGE_PARTS_MAX {
                let reading = topic.reading(detail, &mut pacer).await;
                let gauges = &reading.gauges;
                parts += gauges.subscriptions + gauges.consumers + gauges.producers;
                page.push(reading);
            }
        }
        page
    }
}

impl BrokerHandle {
    /// The next topics in the order of their names. There are none after the last.
    pub async fn survey(
        &self,
        shard: ShardId,
        after: Option<TopicName>,
        detail: Detail,
    ) -> Result<Vec<TopicReading>, BrokerError> {
        self.call(shard, async move |broker| {
            let survey = async move { broker.survey(after.as_ref(), detail).await };
            Ok(spawn_background(survey).await)
        })
        .await
    }

    /// With what its namespaces have counted since the last call, as far as surveys and unloading
    /// have brought that in. So only one part of a process may call it.
    pub async fn end_survey(
        &self,
        shard: ShardId,
    ) -> Result<(ShardReading, BTreeMap<NamespaceName, NamespaceCounts>), BrokerError> {
        self.call(shard, async |broker| {
            let shared = &broker.topics.shared;
            let reading = ShardReading {
                stats: ShardStats::of(&broker),
                intake_bytes: shared.intake.bytes(),
                cached_bytes: shared.logs.cached_bytes(),
                offload: shared.logs.offload_counters(),
                coordinators: broker.coordinators.readings(&broker),
            };
            Ok((reading, shared.counters.namespaces.take()))
        })
        .await
    }

    /// The open connections of Pulsar's protocol, and how many there may be.
    pub fn connection_use(&self) -> (usize, usize) {
        (self.connections().used(), self.connections().limit())
    }
}
