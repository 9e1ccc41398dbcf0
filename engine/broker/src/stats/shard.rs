//! What each shard has done since the start, and how much of it involved another core.

use std::cell::Cell;

use futures::future::try_join_all;
use serde::Serialize;

use super::UnloadedLag;
use super::tally::Unclaimed;
use crate::broker::Broker;
use crate::{BrokerError, BrokerHandle};

#[derive(Default)]
pub(crate) struct Counters {
    pub entries_in: Cell<u64>,
    pub entries_out: Cell<u64>,
    pub relayed_commands: Cell<u64>,
    pub relayed_bytes: Cell<u64>,
    pub namespaces: Unclaimed,
    pub unloaded_lag: UnloadedLag,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ShardStats {
    pub shard: u16,
    pub loaded_topics: usize,
    /// Messages or batches that have had their receipts.
    pub entries_in: u64,
    pub entries_out: u64,
    /// For this shard's topics, from connections on other shards.
    pub relayed_commands: u64,
    /// The answers and messages that went back that way.
    pub relayed_bytes: u64,
    /// For any reason, so that no kind of hop goes uncounted.
    pub wakes_from_other_threads: u64,
}

impl ShardStats {
    pub(super) fn of(broker: &Broker) -> Self {
        let counters = &broker.topics.shared.counters;
        Self {
            shard: broker.shard.0,
            loaded_topics: broker.topics.count(),
            entries_in: counters.entries_in.get(),
            entries_out: counters.entries_out.get(),
            relayed_commands: counters.relayed_commands.get(),
            relayed_bytes: counters.relayed_bytes.get(),
            wakes_from_other_threads: geminga_shard::wakes_from_other_threads(),
        }
    }
}

impl BrokerHandle {
    pub async fn shard_stats(&self) -> Result<Vec<ShardStats>, BrokerError> {
        let ask = |shard| self.call(shard, async |broker| Ok(ShardStats::of(&broker)));
        try_join_all(self.shards().map(ask)).await
    }
}
