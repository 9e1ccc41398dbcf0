//! The settings that can be changed while brokers run, under Pulsar's names for them.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::settings::{NON_PARTITIONED, PARTITIONED, retention_minutes, topic_type};
use crate::{BrokerError, Config};

const RETENTION_SIZE: &str = "defaultRetentionSizeInMB";
const RETENTION_TIME: &str = "defaultRetentionTimeInMinutes";

struct Dynamic {
    name: &'static str,
    /// The key in `[broker]` that it overrides.
    key: &'static str,
    get: fn(&Config) -> Value,
    /// `None` if the text is no value of this setting.
    set: fn(&mut Config, &str) -> Option<()>,
}

macro_rules! dynamic {
    ($name:literal, $field:ident, $read:expr) => {
        Dynamic {
            name: $name,
            key: stringify!($field),
            get: |config| json!(config.$field),
            set: |config, text| $read(text).map(|value| config.$field = value),
        }
    };
}

/// They are applied in this order.
#[rustfmt::skip]
static SETTINGS: &[Dynamic] = &[
    dynamic!("allowAutoSubscriptionCreation", auto_create_subscriptions, flag),
    dynamic!("allowAutoTopicCreation", auto_create_topics, flag),
    Dynamic {
        name: "allowAutoTopicCreationType",
        key: "auto_create_partitions",
        get: |config| topic_type(config).into(),
        set: |config, text| {
            config.auto_create_partitions = match &*text.to_ascii_lowercase().replace('_', "-") {
                PARTITIONED => config.auto_create_partitions.max(1),
                NON_PARTITIONED => 0,
                _ => return None,
            };
            Some(())
        },
    },
    Dynamic {
        name: "defaultNumPartitions",
        key: "auto_create_partitions",
        get: |config| config.auto_create_partitions.max(1).into(),
        set: |config, text| {
            let count = number(text).filter(|count| (1..=crate::config::PARTITIONS_MAX).contains(count))?;
            if config.auto_create_partitions > 0 {
                config.auto_create_partitions = count;
            }
            Some(())
        },
    },
    dynamic!("brokerDeduplicationEnabled", deduplication, flag),
    dynamic!("brokerDeduplicationSnapshotIntervalSeconds", deduplication_snapshot_seconds, number),
    dynamic!("brokerDeleteInactiveTopicsEnabled", delete_inactive_topics, flag),
    dynamic!("brokerDeleteInactiveTopicsMaxInactiveDurationSeconds", inactive_topic_seconds, number),
    dynamic!("brokerDeleteInactiveTopicsMode", inactive_topic_mode, word),
    Dynamic {
        name: "brokerServiceCompactionThresholdInBytes",
        key: "compaction_threshold_bytes",
        get: |config| config.compaction_threshold_bytes.0.into(),
        set: |config, text| number(text).map(|bytes| config.compaction_threshold_bytes.0 = bytes),
    },
    Dynamic {
        name: RETENTION_SIZE,
        key: "retention_mib",
        get: |config| config.retention_mib.into(),
        set: |config, text| number(text).map(|mib| config.retention_mib = mib),
    },
    Dynamic {
        name: RETENTION_TIME,
        key: "retention_seconds",
        get: |config| retention_minutes(config).into(),
        set: |config, text| {
            let minutes = i64::from(number::<i32>(text)?);
            config.retention_seconds = if minutes > 0 { minutes * 60 } else { minutes };
            Some(())
        },
    },
    dynamic!("delayedDeliveryEnabled", delayed_delivery, flag),
    dynamic!("delayedDeliveryMaxDelayInMillis", max_delivery_delay_ms, number),
    dynamic!("encryptionRequireOnProducer", encryption_required, flag),
    dynamic!("isAllowAutoUpdateSchemaEnabled", schema_auto_update, flag),
    dynamic!("isSchemaValidationEnforced", schema_required, flag),
    dynamic!("loadBalancerSheddingExcludedNamespaces", balance_excluded_namespaces, word),
    dynamic!("maxConsumersPerSubscription", max_consumers_per_subscription, number),
    dynamic!("maxConsumersPerTopic", max_consumers_per_topic, number),
    dynamic!("maxProducersPerTopic", max_producers_per_topic, number),
    dynamic!("maxSubscriptionsPerTopic", max_subscriptions_per_topic, number),
    dynamic!("maxTopicsPerNamespace", max_topics_per_namespace, number),
    dynamic!("maxUnackedMessagesPerConsumer", max_unacked_per_consumer, number),
    dynamic!("maxUnackedMessagesPerSubscription", max_unacked_per_subscription, number),
    dynamic!("schemaCompatibilityStrategy", schema_compatibility, word),
    Dynamic {
        name: "subscriptionExpirationTimeMinutes",
        key: "subscription_expiry_seconds",
        get: |config| config.subscription_expiry_seconds.div_ceil(60).into(),
        set: |config, text| {
            config.subscription_expiry_seconds = u64::from(number::<u32>(text)?) * 60;
            Some(())
        },
    },
    dynamic!("ttlDurationDefaultInSeconds", message_ttl_seconds, number),
];

/// As in Pulsar, whatever is not `true` is false.
fn flag(text: &str) -> Option<bool> {
    Some(text.eq_ignore_ascii_case("true"))
}

fn number<T: std::str::FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn word<T: DeserializeOwned>(text: &str) -> Option<T> {
    serde_json::from_value(text.into()).ok()
}

pub fn names() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().map(|setting| setting.name)
}

/// The names that override this key of `[broker]`.
pub fn names_for(key: &str) -> impl Iterator<Item = &'static str> {
    let settings = SETTINGS.iter().filter(move |setting| setting.key == key);
    settings.map(|setting| setting.name)
}

/// Checks a new value, or with `None` only the name.
pub(super) fn check(name: &str, text: Option<&str>) -> Result<(), BrokerError> {
    let refuse = |reason| BrokerError::NotAllowed(format!("The setting {name:?} {reason}"));
    let setting = SETTINGS.iter().find(|setting| setting.name == name);
    let setting = setting.ok_or_else(|| refuse("cannot be changed while brokers run".into()))?;
    let Some(text) = text else {
        return Ok(());
    };
    let mut config = Config::default();
    (setting.set)(&mut config, text).ok_or_else(|| refuse(format!("cannot be {text:?}")))?;
    (config.check_ranges()).map_err(|rule| refuse(format!("is out of range: {rule}")))
}

/// Adds a checked value to the changes, or with `None` takes the setting's out.
pub(super) fn record(changes: &mut Map<String, Value>, name: &str, text: Option<&str>) {
    let Some(text) = text else {
        changes.remove(name);
        return;
    };
    changes.insert(name.into(), text.into());
    // The 0 that once turned retention off would undo this.
    let other = match name {
        RETENTION_TIME => RETENTION_SIZE,
        RETENTION_SIZE => RETENTION_TIME,
        _ => return,
    };
    let is_zero = |text: &str| number(text) == Some(0i64);
    let stored = changes.get(other).and_then(Value::as_str);
    if !is_zero(text) && stored.is_some_and(is_zero) {
        changes.remove(other);
    }
}

/// A change that only a newer release understands has no effect here.
pub(super) fn changed(config: &Config, changes: &Map<String, Value>) -> Config {
    let mut config = config.clone();
    for setting in SETTINGS {
        if let Some(Value::String(text)) = changes.get(setting.name) {
            (setting.set)(&mut config, text);
        }
    }
    // They are changed one at a time, and either at 0 would make the other keep nothing.
    match (config.retention_seconds, config.retention_mib) {
        (0, 0) => {}
        (0, _) if !changes.contains_key(RETENTION_TIME) => config.retention_seconds = -1,
        (_, 0) if !changes.contains_key(RETENTION_SIZE) => config.retention_mib = -1,
        _ => {}
    }
    config
}

/// Each setting's value as text.
pub fn values(config: &Config) -> impl Iterator<Item = (&'static str, String)> {
    SETTINGS.iter().map(|setting| match (setting.get)(config) {
        Value::String(text) => (setting.name, text),
        Value::Null => (setting.name, String::new()),
        other => (setting.name, other.to_string()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIME: &str = RETENTION_TIME;
    const SIZE: &str = RETENTION_SIZE;

    fn retention_after(steps: &[(&str, &str)]) -> (i64, i64) {
        let mut changes = Map::new();
        for (name, text) in steps {
            record(&mut changes, name, Some(text));
        }
        let config = changed(&Config::default(), &changes);
        (config.retention_seconds, config.retention_mib)
    }

    #[test]
    fn one_half_of_retention_leaves_the_other_unlimited_unless_that_is_set_too() {
        assert_eq!(retention_after(&[]), (0, 0));
        assert_eq!(retention_after(&[(TIME, "60")]), (3600, -1));
        assert_eq!(retention_after(&[(SIZE, "5")]), (-1, 5));
        assert_eq!(retention_after(&[(SIZE, "5"), (TIME, "60")]), (3600, 5));
        assert_eq!(retention_after(&[(TIME, "60"), (SIZE, "0")]), (3600, 0));
    }

    #[test]
    fn retention_that_was_turned_off_comes_back_with_either_half() {
        let off_and_then = |step| retention_after(&[(TIME, "0"), (SIZE, "0"), step]);
        assert_eq!(off_and_then((TIME, "60")), (3600, -1));
        assert_eq!(off_and_then((SIZE, "5")), (-1, 5));
        assert_eq!(off_and_then((TIME, "0")), (0, 0));
    }
}
