//! What tiered storage adds to statistics and scrapes.

use std::cell::RefCell;
use std::collections::BTreeMap;

use geminga_log::{Log, OffloadLag};
use geminga_shard::{ShardId, time};
use serde::{Deserialize, Serialize};

use super::survey::Gauges;
use crate::{BrokerError, BrokerHandle, NamespaceName, TopicName};

/// A topic's share of the stats.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct OffloadStats {
    offloaded_storage_size: u64,
    /// Due, and not offloaded yet.
    offload_lag_size: u64,
    last_offload_ledger_id: u64,
    last_offload_success_time_stamp: u64,
    last_offload_failure_time_stamp: u64,
}

impl OffloadStats {
    pub fn of(log: &Log) -> Self {
        let report = log.offload_report();
        Self {
            offloaded_storage_size: report.offloaded_bytes,
            offload_lag_size: report.lag_bytes,
            last_offload_ledger_id: report.last_ledger.map_or(0, |ledger| ledger.0),
            last_offload_success_time_stamp: report.last_success_ms,
            last_offload_failure_time_stamp: report.last_failure_ms,
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.offloaded_storage_size += other.offloaded_storage_size;
        self.offload_lag_size += other.offload_lag_size;
        for (ours, theirs) in [
            (
                &mut self.last_offload_ledger_id,
                other.last_offload_ledger_id,
            ),
            (
                &mut self.last_offload_success_time_stamp,
                other.last_offload_success_time_stamp,
            ),
            (
                &mut self.last_offload_failure_time_stamp,
                other.last_offload_failure_time_stamp,
            ),
        ] {
            *ours = theirs.max(*ours);
        }
    }
}

/// The lag of a shard's unloaded topics, as one sweep has found it.
#[derive(Default)]
pub(crate) struct UnloadedLag(RefCell<BTreeMap<NamespaceName, OffloadLag>>);

impl UnloadedLag {
    pub fn add(&self, topic: &TopicName, lag: OffloadLag) {
        let mut sums = self.0.borrow_mut();
        let sum = (sums.entry(topic.namespace())).or_insert(OffloadLag { bytes: 0, ..lag });
        sum.bytes += lag.bytes;
        sum.since_ms = sum.since_ms.min(lag.since_ms);
    }

    pub fn set(&self, found: Self) {
        self.0.replace(found.0.into_inner());
    }
}

impl BrokerHandle {
    /// What a shard's unloaded topics add to their namespaces' gauges.
    pub async fn unloaded_offload_lag(
        &self,
        shard: ShardId,
    ) -> Result<Vec<(NamespaceName, Gauges)>, BrokerError> {
        self.call(shard, async |broker| {
            let gauges = |lag: &OffloadLag| Gauges {
                offload_lag_bytes: lag.bytes,
                offload_lag_seconds: time::wall_ms().saturating_sub(lag.since_ms) / 1000,
                ..Gauges::default()
            };
            let sums = broker.topics.shared.counters.unloaded_lag.0.borrow();
            Ok(sums
                .iter()
                .map(|(name, lag)| (name.clone(), gauges(lag)))
                .collect())
        })
        .await
    }
}
