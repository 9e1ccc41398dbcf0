//! A topic's statistics.

use std::collections::BTreeMap;

use geminga_log::LogError;

use super::Topic;
use crate::BrokerError;
use crate::stats::{EntryRef, InternalStats, LedgerStats, OffloadStats, TopicStats};

impl Topic {
    pub async fn stats(&self) -> Result<TopicStats, BrokerError> {
        let mut subscriptions = BTreeMap::new();
        for subscription in self.subscription_list() {
            subscriptions.insert(
                subscription.name.to_string(),
                subscription.stats(&self.log).await?,
            );
        }
        let durable = subscriptions.values().filter(|stats| stats.is_durable);
        let mut backlog_size = durable.map(|stats| stats.backlog_size).max().unwrap_or(0);
        for replicator in self.replication_backlogs() {
            backlog_size = backlog_size.max(replicator.stats(&self.log).await?.backlog_size);
        }
        let deduplicates = self.dedup.borrow().is_some();
        Ok(TopicStats {
            inflow: self.publishing.meter.inflow(),
            outflow: self.outflow.outflow(),
            storage_size: self.log.stored_bytes(),
            backlog_size,
            publishers: self
                .producers
                .clients()
                .iter()
                .map(|producer| producer.stats())
                .collect(),
            waiting_publishers: self.producers.waiting(),
            topic_epoch: self.standing.get().epoch,
            last_publish_timestamp: self.log.last_time_ms(),
            subscriptions,
            replication: self.replication_stats(),
            quotas: self.quota_stats(),
            offload: OffloadStats::of(&self.log),
            transactions: self.transaction_counts(),
            ..TopicStats::unused(deduplicates)
        })
    }

    pub fn internal_stats(&self) -> InternalStats {
        let of_log = InternalStats::of_log(&self.log);
        InternalStats {
            pending_add_entries_count: self.publishing.pending_entries(&self.log),
            state: match self.is_terminated() {
                true => "Terminated".into(),
                false => of_log.state,
            },
            cursors: (self.backlog_holders().iter())
                .map(|subscription| {
                    (
                        subscription.name.to_string(),
                        subscription.cursor_stats(self),
                    )
                })
                .collect(),
            compacted_ledger: (self.compaction.report()).map_or_else(LedgerStats::none, |view| {
                LedgerStats::new(view.ledger, view.entries, view.bytes, None)
            }),
            ..of_log
        }
    }

    pub async fn last_entry(&self) -> Result<EntryRef, LogError> {
        Ok(EntryRef::of(&self.last_message_id().await?))
    }
}
