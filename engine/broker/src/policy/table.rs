//! Every policy: its routes, its value, what it does to the rules, and the broker's setting for it.

use std::time::Duration;

use serde_json::{Value, json};

use super::offload::{
    self, AMOUNTS, Amount, BYTES, LAG_MS, OFFLOAD_POLICIES, OffloadPolicies, SECONDS,
};
use super::persistence::Persistence;
use super::quotas::{
    BacklogQuotas, DispatchRate, Group, OF_REPLICATOR, OF_SUBSCRIPTION, OF_TOPIC, PublishRate,
    SubscribeRate, SubscriptionTypes,
};
use super::settings::{
    AutoSubscriptions, AutoTopics, BookieAffinity, DelayedDelivery, InactiveTopics, MessageSize,
    OldCompatibility, Properties, Replication, Retention,
};
use super::{Compatibility, Form, Kind, Policy, Unset, is_blank};
use crate::Config;
use crate::permission::{
    Grants, PERMISSIONS, SUBSCRIPTION_MODE, SUBSCRIPTION_ROLES, SubscriptionMode,
    SubscriptionRoles, grants_all_to_anyone,
};
use crate::quota::RESOURCE_GROUP;

/// Within one level, a later row overrides an earlier one.
#[rustfmt::skip]
pub static POLICIES: &[Policy] = &[
    row("persistence", Kind::of::<Persistence>())
        .about(r#"Copies of each entry: {"bookkeeperEnsemble":3,"bookkeeperWriteQuorum":3,"bookkeeperAckQuorum":2}"#)
        .field("persistence"),
    row("persistence/bookieAffinity", Kind::of::<BookieAffinity>())
        .about("Preferred bookie groups; no bookie is in one, so all are used")
        .for_superusers()
        .topic(None),
    row(RETENTION, Kind::of::<Retention>())
        .about("Consumed data to keep; -1 is no limit")
        .limit()
        .field("retention_policies")
        .broker(|config| Some(json!(Retention::of(config)))),
    row("messageTTL", Kind::Count(
        |rules, seconds| rules.message_ttl = seconds.map(Duration::from_secs),
        "Invalid value for message TTL"))
        .about("Seconds until an unacknowledged message expires")
        .field("message_ttl_in_seconds")
        .form(Form::BodyOrQuery)
        .broker(|config| Some(config.message_ttl_seconds.into())),
    row("deduplication", Kind::Flag(|rules, on| rules.deduplication = on))
        .about("Whether repeated sequence ids are dropped")
        .topic(Some("deduplicationEnabled"))
        .field("deduplicationEnabled")
        .broker(|config| Some(config.deduplication.into())),
    row("deduplicationSnapshotInterval", Kind::Count(
        |rules, seconds| rules.deduplication_snapshot_interval = seconds.map(Duration::from_secs),
        "interval must be 0 or more"))
        .about("Seconds between snapshots of sequence ids")
        .field("deduplicationSnapshotIntervalSeconds")
        .broker(|config| Some(config.deduplication_snapshot_seconds.into())),
    row("delayedDelivery", Kind::of::<DelayedDelivery>())
        .about("Whether delivery times are kept, and the longest delay")
        .field("delayed_delivery_policies")
        .broker(|config| Some(json!(DelayedDelivery::of(config)))),
    row(COMPACTION, Kind::Count(
        |rules, bytes| rules.compaction_threshold_bytes = bytes,
        "compactionThreshold must be 0 or more"))
        .limit()
        .about("Bytes of new data that start a compaction")
        .field("compaction_threshold")
        .broker(|config| Some(config.compaction_threshold_bytes.as_u64().into())),
    row("inactiveTopicPolicies", Kind::of::<InactiveTopics>())
        .about("When an unused topic is deleted")
        .field("inactive_topic_policies")
        .broker(|config| Some(json!(InactiveTopics::of(config)))),
    row("subscriptionExpirationTime", Kind::Count(
        |rules, minutes| rules.subscription_expiry = minutes.map(super::settings::minutes),
        "Invalid value for subscription expiration time"))
        .about("Minutes until an unused subscription is deleted")
        .field("subscription_expiration_time_minutes")
        .form(Form::BodyOrQuery)
        .broker(|config| Some(config.subscription_expiry_seconds.div_ceil(60).into())),
    row("autoTopicCreation", Kind::of::<AutoTopics>())
        .about("Whether and how clients create missing topics")
        .topic(None)
        .field("autoTopicCreationOverride")
        .broker(|config| Some(json!(AutoTopics::of(config)))),
    row("autoSubscriptionCreation", Kind::of::<AutoSubscriptions>())
        .about("Whether consumers create missing subscriptions")
        .field("autoSubscriptionCreationOverride")
        .broker(|config| Some(json!(AutoSubscriptions::of(config)))),

    row("maxTopicsPerNamespace", Kind::Count(
        |rules, count| rules.topics_max = count,
        "maxTopicsPerNamespace must be 0 or more"))
        .about("Most topics, counting each partition")
        .topic(None)
        .field("max_topics_per_namespace")
        .limit()
        .unset(Unset::Json("0"))
        .broker(|config| Some(config.max_topics_per_namespace.into())),
    row("maxProducersPerTopic", Kind::Count(
        |rules, count| rules.producers_max = size(count),
        "maxProducersPerTopic must be 0 or more"))
        .about("Most producers on a topic")
        .topic(Some("maxProducers"))
        .field("max_producers_per_topic")
        .limit()
        .broker(|config| Some(config.max_producers_per_topic.into())),
    row("maxConsumersPerTopic", Kind::Count(
        |rules, count| rules.consumers_max = size(count),
        "maxConsumersPerTopic must be 0 or more"))
        .about("Most consumers on a topic")
        .topic(Some("maxConsumers"))
        .field("max_consumers_per_topic")
        .limit()
        .broker(|config| Some(config.max_consumers_per_topic.into())),
    row("maxConsumersPerSubscription", Kind::Count(
        |rules, count| rules.consumers_per_subscription_max = size(count),
        "maxConsumersPerSubscription must be 0 or more"))
        .about("Most consumers on a subscription")
        .field("max_consumers_per_subscription")
        .limit()
        .broker(|config| Some(config.max_consumers_per_subscription.into())),
    row("maxSubscriptionsPerTopic", Kind::Count(
        |rules, count| rules.subscriptions_max = size(count),
        "maxSubscriptionsPerTopic must be 0 or more"))
        .about("Most subscriptions on a topic")
        .field("max_subscriptions_per_topic")
        .limit()
        .broker(|config| Some(config.max_subscriptions_per_topic.into())),
    row("maxUnackedMessagesPerConsumer", Kind::Count(
        |rules, count| rules.unacked_per_consumer_max = count,
        "maxUnackedMessagesPerConsumer must be 0 or more"))
        .about("Unacknowledged messages at which a shared consumer is paused")
        .topic(Some("maxUnackedMessagesOnConsumer"))
        .field("max_unacked_messages_per_consumer")
        .limit()
        .broker(|config| Some(config.max_unacked_per_consumer.into())),
    row("maxUnackedMessagesPerSubscription", Kind::Count(
        |rules, count| rules.unacked_per_subscription_max = count,
        "maxUnackedMessagesPerSubscription must be 0 or more"))
        .about("Unacknowledged messages at which a shared subscription is paused")
        .topic(Some("maxUnackedMessagesOnSubscription"))
        .field("max_unacked_messages_per_subscription")
        .limit()
        .broker(|config| Some(config.max_unacked_per_subscription.into())),
    row("maxMessageSize", Kind::of::<MessageSize>())
        .about("Most bytes in a message")
        .limit(),
    row("encryptionRequired", Kind::Flag(|rules, on| rules.encryption_required = on))
        .about("Whether producers must encrypt")
        .topic(None)
        .field("encryption_required")
        .limit()
        .unset(Unset::Json("false"))
        .broker(|config| Some(config.encryption_required.into())),

    row("schemaAutoUpdateCompatibilityStrategy", Kind::of::<OldCompatibility>())
        .about(r#"The deprecated form of schemaCompatibilityStrategy: "Backward", say"#)
        .topic(None)
        .field("schema_auto_update_compatibility_strategy")
        .unset(Unset::Json(r#""Full""#)),
    row(COMPATIBILITY, Kind::of::<Compatibility>())
        .about("What a new schema must share with earlier ones")
        .field("schema_compatibility_strategy")
        .unset(Unset::Json(r#""UNDEFINED""#))
        .broker(|config| Some(json!(config.schema_compatibility))),
    row("isAllowAutoUpdateSchema", Kind::Flag(|rules, on| rules.schema_auto_update = on))
        .about("Whether producers may add schemas")
        .topic(None)
        .field("is_allow_auto_update_schema")
        .unset(Unset::Applied)
        .broker(|config| Some(config.schema_auto_update.into())),
    row("schemaValidationEnforced", Kind::Flag(|rules, on| rules.schema_required = on))
        .about("Whether producers need a schema once the topic has one")
        .field("schema_validation_enforced")
        .unset_anywhere(Unset::Json("false"))
        .broker(|config| Some(config.schema_required.into())),

    row("properties", Kind::of::<Properties>())
        .about(r#"Labels: {"team":"billing"}"#)
        .topic(None)
        .field("properties")
        .form(Form::Entries)
        .unset(Unset::Json("{}")),
    row(REPLICATION, Kind::of::<Replication>())
        .about(r#"The clusters that messages are copied to, and this one: ["east","west"]"#)
        .field("replication_clusters")
        .unset(Unset::OwnCluster),

    row(PERMISSIONS, Kind::of::<Grants>())
        .about(r#"What a role may do: ["produce","consume"]"#)
        .field("namespace_auth")
        .form(Form::EntryByPath)
        .when_open(grants_all_to_anyone)
        .unset_anywhere(Unset::Json("{}")),
    row(SUBSCRIPTION_ROLES, Kind::of::<SubscriptionRoles>())
        .about(r#"The only roles that may use a subscription: ["billing"]"#)
        .topic(None)
        .field("subscription_auth_roles")
        .form(Form::EntryByPath)
        .when_open(is_blank)
        .unset(Unset::Json("{}")),
    row(SUBSCRIPTION_MODE, Kind::of::<SubscriptionMode>())
        .about(r#""Prefix" if a subscription's name must start with its consumer's role"#)
        .topic(None)
        .field("subscription_auth_mode")
        .when_open(|mode| mode == "None")
        .unset(Unset::Json(r#""None""#)),

    row(BACKLOG_QUOTA, Kind::of::<BacklogQuotas>())
        .about(r#"Most backlog, by size or by "message_age": {"destination_storage":{"limitSize":1000000,"policy":"producer_exception"}}"#)
        .field("backlog_quota_map")
        .form(Form::EntryByQuery("backlogQuotaType", "destination_storage"))
        .limit()
        .unset_anywhere(Unset::Json("{}")),
    row("publishRate", Kind::of::<PublishRate>())
        .about(r#"What a topic takes each second: {"publishThrottlingRateInMsg":1000,"publishThrottlingRateInByte":-1}"#)
        .field_by_cluster("publishMaxMessageRate")
        .limit()
        .for_superusers(),
    row("dispatchRate", Kind::of::<DispatchRate<OF_TOPIC>>())
        .about(r#"What a topic delivers: {"dispatchThrottlingRateInMsg":1000,"dispatchThrottlingRateInByte":-1,"ratePeriodInSecond":1}"#)
        .field_by_cluster("topicDispatchRate")
        .limit()
        .for_superusers(),
    row("subscriptionDispatchRate", Kind::of::<DispatchRate<OF_SUBSCRIPTION>>())
        .about("The same, for each subscription")
        .field_by_cluster("subscriptionDispatchRate")
        .limit()
        .for_superusers(),
    row("replicatorDispatchRate", Kind::of::<DispatchRate<OF_REPLICATOR>>())
        .about("The same, for what a topic sends to each other cluster")
        .field_by_cluster("replicatorDispatchRate")
        .limit()
        .for_superusers(),
    row("subscribeRate", Kind::of::<SubscribeRate>())
        .about(r#"How often a consumer subscribes: {"subscribeThrottlingRatePerConsumer":10,"ratePeriodInSecond":30}"#)
        .field_by_cluster("clusterSubscribeRate")
        .limit()
        .for_superusers(),
    row(RESOURCE_GROUP, Kind::of::<Group>())
        .about("The resource group whose rates the topics share")
        .topic(None)
        .field("resource_group_name")
        .unset(Unset::Applied)
        .for_superusers(),
    row(SUBSCRIPTION_TYPES, Kind::of::<SubscriptionTypes>())
        .about(r#"The only types that consumers may use: ["Shared","Key_Shared"]"#)
        .field("subscription_types_enabled")
        .limit()
        .unset(Unset::Json("[]")),

    row(OFFLOAD_POLICIES, Kind::of::<OffloadPolicies>())
        .about(r#"The next three, and the bucket: {"managedLedgerOffloadThresholdInBytes":0}"#)
        .field("offload_policies")
        .limit(),
    row(AMOUNTS[BYTES].0, Kind::of::<Amount<BYTES>>())
        .about("Bytes that stay with the bookies before older ledgers are offloaded; -1 is never")
        .topic(None)
        .field("offload_threshold")
        .unset(Unset::Json("-1"))
        .broker(|config| Some(offload::amount(&config.offload, BYTES))),
    row(AMOUNTS[SECONDS].0, Kind::of::<Amount<SECONDS>>())
        .about("The age at which a closed ledger is offloaded; -1 is never")
        .topic(None)
        .field("offload_threshold_in_seconds")
        .unset(Unset::Json("-1"))
        .broker(|config| Some(offload::amount(&config.offload, SECONDS))),
    row(AMOUNTS[LAG_MS].0, Kind::of::<Amount<LAG_MS>>())
        .about("How long the bookies keep an offloaded ledger; -1 is for good")
        .topic(None)
        .field("offload_deletion_lag_ms")
        .broker(|config| Some(offload::amount(&config.offload, LAG_MS))),

    row("antiAffinity", Kind::Lacking("anti-affinity groups", is_blank)).topic(None),
];

/// The one count that Pulsar's clients hold in 64 bits.
pub(super) const COMPACTION: &str = "compactionThreshold";
pub(super) const COMPATIBILITY: &str = "schemaCompatibilityStrategy";
pub(super) const BACKLOG_QUOTA: &str = "backlogQuota";
pub const REPLICATION: &str = "replication";
pub(super) const RETENTION: &str = "retention";
const SUBSCRIPTION_TYPES: &str = "subscriptionTypesEnabled";

/// Whether setting this value is Pulsar's way to remove the policy.
pub(super) fn means_unset(policy: &Policy, value: &Value) -> bool {
    policy.name == COMPATIBILITY && value == "UNDEFINED"
        || offload::concerns(policy) && value.is_null()
        || policy.name == SUBSCRIPTION_TYPES && is_blank(value)
}

fn size(count: Option<u64>) -> Option<usize> {
    count.and_then(|count| count.try_into().ok())
}

const fn row(name: &'static str, kind: Kind) -> Policy {
    Policy {
        name,
        about: "",
        topic_route: Some(name),
        form: Form::Body,
        field: None,
        by_cluster: false,
        kind,
        is_limit: false,
        for_superusers: false,
        when_open: None,
        of_broker: |_| None,
        unset: Unset::Nothing,
        unset_on_topic: Unset::Nothing,
    }
}

impl Policy {
    const fn about(self, about: &'static str) -> Self {
        Self { about, ..self }
    }

    const fn topic(self, topic_route: Option<&'static str>) -> Self {
        Self {
            topic_route,
            ..self
        }
    }

    const fn field(self, field: &'static str) -> Self {
        Self {
            field: Some(field),
            ..self
        }
    }

    const fn field_by_cluster(self, field: &'static str) -> Self {
        Self {
            by_cluster: true,
            ..self.field(field)
        }
    }

    const fn limit(self) -> Self {
        Self {
            is_limit: true,
            ..self
        }
    }

    const fn form(self, form: Form) -> Self {
        Self { form, ..self }
    }

    const fn for_superusers(self) -> Self {
        Self {
            for_superusers: true,
            ..self
        }
    }

    const fn when_open(self, asks_nothing: fn(&Value) -> bool) -> Self {
        Self {
            when_open: Some(asks_nothing),
            ..self
        }
    }

    const fn broker(self, of_broker: fn(&Config) -> Option<Value>) -> Self {
        Self { of_broker, ..self }
    }

    const fn unset(self, unset: Unset) -> Self {
        Self { unset, ..self }
    }

    const fn unset_anywhere(self, unset: Unset) -> Self {
        Self {
            unset,
            unset_on_topic: unset,
            ..self
        }
    }
}
