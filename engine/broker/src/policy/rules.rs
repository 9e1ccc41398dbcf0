//! The policies in force for one topic, in the form that the broker acts on.

use std::time::Duration;

use geminga_log::{OffloadRules, Quorum};
use serde::{Deserialize, Serialize};

use super::Layers;
use crate::Config;
use crate::hash::murmur;
use crate::quota::{BacklogQuota, DispatchRate, Rate, Remedy, SubscribeRate};

/// `None` means no limit, or never.
#[derive(Clone, Debug, Default)]
pub(crate) struct Rules {
    pub quorum: Option<Quorum>,
    /// How long, and how much, consumed data is kept. Either at zero keeps nothing.
    pub retention_time: Option<Duration>,
    pub retention_bytes: Option<u64>,
    pub offload: OffloadRules,
    pub message_ttl: Option<Duration>,
    pub deduplication: bool,
    pub deduplication_snapshot_interval: Option<Duration>,
    pub delayed_delivery: bool,
    pub delivery_delay_max: Option<Duration>,
    pub compaction_threshold_bytes: Option<u64>,
    pub inactive_topic: Option<InactiveTopic>,
    pub subscription_expiry: Option<Duration>,
    pub auto_create_subscriptions: bool,
    pub unacked_per_consumer_max: Option<u64>,
    pub unacked_per_subscription_max: Option<u64>,
    pub producers_max: Option<usize>,
    pub consumers_max: Option<usize>,
    pub consumers_per_subscription_max: Option<usize>,
    pub subscriptions_max: Option<usize>,
    pub message_bytes_max: Option<usize>,
    pub encryption_required: bool,
    pub schema_compatibility: Compatibility,
    pub schema_auto_update: bool,
    pub schema_required: bool,
    /// The partitions that a missing topic is created with, if it may be.
    pub auto_create_topics: Option<u32>,
    pub topics_max: Option<u64>,
    pub subscription_types: Option<Vec<String>>,
    pub publish_rate: Option<Rate>,
    pub dispatch_rate: Option<DispatchRate>,
    pub subscription_dispatch_rate: Option<DispatchRate>,
    pub replicator_dispatch_rate: Option<DispatchRate>,
    pub subscribe_rate: Option<SubscribeRate>,
    pub resource_group: Option<String>,
    /// In order, and with this one, unless there are none.
    pub replication_clusters: Vec<String>,
    /// By measure.
    pub backlog_quotas: [Option<BacklogQuota>; 2],
    /// What all this was made from, so that a change at one level needs no reading of the others.
    pub layers: Option<Layers>,
}

/// When a topic that nobody uses is deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InactiveTopic {
    pub after: Duration,
    /// Whether subscriptions without a backlog do not keep it.
    pub when_caught_up: bool,
}

/// What a new schema must have in common with the earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Compatibility {
    AlwaysIncompatible,
    AlwaysCompatible,
    Backward,
    Forward,
    #[default]
    Full,
    BackwardTransitive,
    ForwardTransitive,
    FullTransitive,
}

impl Rules {
    pub fn of_broker(config: &Config) -> Self {
        let mut rules = Self::default();
        for policy in super::POLICIES {
            if let Some(value) = (policy.of_broker)(config) {
                (policy.apply(&value, &mut rules)).expect("every setting makes a readable policy");
            }
        }
        rules.offload = config.offload.clone();
        // These settings are finer than their policies, which count minutes.
        rules.retention_time =
            (u64::try_from(config.retention_seconds).ok()).map(Duration::from_secs);
        rules.subscription_expiry = (rules.subscription_expiry).and(Some(Duration::from_secs(
            config.subscription_expiry_seconds,
        )));
        rules
    }

    /// Tells whether an unloaded topic's deadline was worked out under these rules. It is stored,
    /// so a change in how it is made has every topic loaded once.
    pub fn basis_of_deadline(&self) -> u64 {
        let ms = |time: Option<Duration>| time.map(|it| it.as_millis() as u64);
        let evicting = |quota: Option<BacklogQuota>| quota.filter(|it| it.remedy == Remedy::Evict);
        let [by_size, by_age] = self
            .backlog_quotas
            .map(|quota| Some(evicting(quota)?.limit));
        let amounts = [
            ms(self.message_ttl),
            ms(self.subscription_expiry),
            ms(self.inactive_topic.map(|it| it.after)),
            self.inactive_topic.map(|it| it.when_caught_up.into()),
            by_size,
            by_age,
            ms(self.retention_time),
            self.retention_bytes,
            self.compaction_threshold_bytes,
            self.offload.threshold_bytes,
            ms(self.offload.threshold_time),
            ms(self.offload.deletion_lag),
        ];
        let amounts = amounts.map(|amount| amount.map(|it| it.to_string()).unwrap_or_default());
        let store = self.offload.store.as_deref().unwrap_or_default();
        let (amounts, clusters) = (amounts.join(","), self.replication_clusters.join(","));
        murmur(format!("{amounts} {clusters} {store}").as_bytes()).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_basis_of_a_deadline_stays_as_it_is_stored() {
        let mut rules = Rules::of_broker(&Config::default());
        let basis = |text: &str| u64::from(murmur(text.as_bytes()));
        assert_eq!(rules.basis_of_deadline(), basis(",,,,,,0,0,,,,14400000  "));
        rules.message_ttl = Some(Duration::from_secs(5));
        rules.replication_clusters = vec!["east".into(), "west".into()];
        rules.producers_max = Some(3);
        assert_eq!(
            rules.basis_of_deadline(),
            basis("5000,,,,,,0,0,,,,14400000 east,west ")
        );
    }
}
