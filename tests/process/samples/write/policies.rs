//! Every policy at every level, and every type of schema that has a canonical form.

use geminga_broker::policy::Policy;
use serde_json::{Map, Value, json};

use super::{Story, get};
use crate::samples::steps::Step;

/// `n` differs between the levels.
fn values(n: u64) -> Value {
    let is_odd = n % 2 == 1;
    let dispatch = |messages| {
        json!({
            "dispatchThrottlingRateInMsg": messages, "dispatchThrottlingRateInByte": 1_000_000,
            "ratePeriodInSecond": 2, "relativeToPublishRate": false,
        })
    };
    let counts = json!({
        "messageTTL": 100 + n,
        "deduplicationSnapshotInterval": 110 + n,
        "compactionThreshold": 10_000_000_000 + n,
        "subscriptionExpirationTime": 120 + n,
        "maxTopicsPerNamespace": 130 + n,
        "maxProducersPerTopic": 140 + n,
        "maxConsumersPerTopic": 150 + n,
        "maxConsumersPerSubscription": 160 + n,
        "maxSubscriptionsPerTopic": 170 + n,
        "maxUnackedMessagesPerConsumer": 180 + n,
        "maxUnackedMessagesPerSubscription": 190 + n,
        "maxMessageSize": 20_000 + n,
        "offloadThreshold": 210 + n,
        "offloadThresholdInSeconds": 220 + n,
        "offloadDeletionLagMs": 230 + n,
        "deduplication": is_odd,
        "encryptionRequired": !is_odd,
        "isAllowAutoUpdateSchema": is_odd,
        "schemaValidationEnforced": is_odd,
    });
    let mut values = json!({
        "persistence": {"bookkeeperEnsemble": 1, "bookkeeperWriteQuorum": 1, "bookkeeperAckQuorum": 1},
        "persistence/bookieAffinity": {"bookkeeperAffinityGroupPrimary": format!("group-{n}")},
        "retention": {"retentionTimeInMinutes": 240 + n, "retentionSizeInMB": 250 + n},
        "delayedDelivery": {"active": is_odd, "tickTime": 260 + n, "maxDeliveryDelayInMillis": 270 + n},
        "inactiveTopicPolicies": {
            "deleteWhileInactive": false, "maxInactiveDurationSeconds": 280 + n,
            "inactiveTopicDeleteMode": "delete_when_subscriptions_caught_up",
        },
        "autoTopicCreation": {"allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": n},
        "autoSubscriptionCreation": {"allowAutoSubscriptionCreation": is_odd},
        "schemaAutoUpdateCompatibilityStrategy": "Backward",
        "schemaCompatibilityStrategy": if is_odd { "FORWARD" } else { "FULL_TRANSITIVE" },
        "properties": {"level": n.to_string()},
        "replication": ["east"],
        "permissions": {format!("reader-{n}"): ["consume"]},
        "permissions/subscription": {"private": [format!("reader-{n}")]},
        "subscriptionAuthMode": "Prefix",
        "backlogQuota": {
            "destination_storage": {"limitSize": 290 + n, "policy": "producer_exception"},
            "message_age": {"limitTime": 300 + n, "policy": "consumer_backlog_eviction"},
        },
        "publishRate": {"publishThrottlingRateInMsg": 310 + n, "publishThrottlingRateInByte": -1},
        "dispatchRate": dispatch(320 + n),
        "subscriptionDispatchRate": dispatch(330 + n),
        "replicatorDispatchRate": dispatch(340 + n),
        "subscribeRate": {"subscribeThrottlingRatePerConsumer": 350 + n, "ratePeriodInSecond": 30},
        "resourcegroup": "metered",
        "subscriptionTypesEnabled": ["Shared"],
        "offloadPolicies": {"managedLedgerOffloadedReadPriority": "tiered-storage-first"},
    });
    let all = values.as_object_mut().unwrap();
    all.extend(counts.as_object().unwrap().clone());
    values
}

pub fn set_all(story: &mut Story) {
    let rates = json!({"publishRateInMsgs": 1000, "dispatchRateInBytes": 2_000_000});
    story.ask(&format!("PUT resourcegroups/metered {rates}"));
    story.expect(get("resourcegroups/metered", rates));
    story.ask("POST brokers/configuration/maxProducersPerTopic/77");
    let changes = json!({"maxProducersPerTopic": "77"});
    story.expect(get("brokers/configuration/values", changes));
    let applied = "persistent/public/default/plain/maxProducers?applied=true";
    story.expect(get(applied, json!(77)));

    story.ask(r#"PUT tenants/ruled {"allowedClusters":["east"]}"#);
    story.ask(r#"PUT namespaces/ruled/all {"bundles":{"numBundles":4}}"#);
    let bundles = json!({"numBundles": 4});
    story.expect(get("namespaces/ruled/all/bundles", bundles));
    story.ask("PUT persistent/ruled/all/over");
    for (n, flag, path) in [
        (1, "--tenant ruled", "ruled"),
        (2, "--namespace ruled/all", "ruled/all"),
        (3, "--topic ruled/all/over", "ruled/all/persistent/over"),
    ] {
        let mut set: Map<_, _> = serde_json::from_value(values(n)).unwrap();
        set.retain(|name, _| n < 3 || Policy::named(name).unwrap().topic_route.is_some());
        for (name, value) in &set {
            let url = "--admin-url http://{east.http}";
            story.run(&format!("admin policies set {name} {value} {flag} {url}"));
        }
        story.expect(get(&format!("/geminga/v1/policies/{path}"), set.into()));
    }
    // To refuse, it must have made rules of all three levels.
    story.expect(Step::Refuses("ruled/all/over".into(), "ncrypt".into()));
}

/// Such a limit gives way to a later one of a superuser's.
pub fn set_as_tenant_admin(story: &mut Story) {
    let policy = "namespaces/public/geo/maxConsumersPerTopic";
    story.ask(&format!("POST {policy} 50"));
    story.expect(get(&format!("{policy}?applied=true"), json!(50)));
    let limit = "POST /admin/v2/tenants/public/maxConsumersPerTopic 40";
    story.expect(Step::Http(limit.into(), 204, Value::Null));
    story.expect(get(&format!("{policy}?applied=true"), json!(40)));
}

/// A `FileDescriptorSet` with the file `a.proto`, which has the message `p.M`.
const DESCRIPTORS: &str = "ChEKB2EucHJvdG8SAXAiAwoBTQ==";

/// A schema's fingerprint is stored, so each must still be known by its text.
pub fn register_schemas(story: &mut Story) {
    let record = |fields| json!({"type": "record", "name": "shop.Order", "fields": fields});
    let suit = json!({"type": "enum", "name": "Suit", "symbols": ["A", "B"]});
    let time = json!({"type": "long", "logicalType": "timestamp-millis"});
    let rich = record(json!([
        {"name": "ratio", "type": "double", "default": 1.5e300},
        {"name": "note", "type": ["null", "string"], "default": null, "doc": "é"},
        {"name": "suit", "type": suit, "default": "A"},
        {"name": "times", "type": {"type": "array", "items": time}, "default": []},
        {"name": "sums", "type": {"type": "map", "values": "float"}, "default": {"a": 0.1}},
    ]));
    let (bare, none) = (record(json!([])), json!({}));
    let native = json!({
        "fileDescriptorSet": DESCRIPTORS, "rootFileDescriptorName": "a.proto",
        "rootMessageTypeName": "p.M",
    });
    let halves = json!({
        "key.schema.type": "STRING", "value.schema.type": "AVRO", "kv.encoding.type": "SEPARATED",
    });
    for (topic, version, kind, text, properties) in [
        ("avro", 0, "AVRO", bare.to_string(), json!({"by": "me"})),
        ("avro", 1, "AVRO", rich.to_string(), none.clone()),
        ("json", 0, "JSON", rich.to_string(), none.clone()),
        (
            "old",
            0,
            "JSON",
            r#"{"type":"object","id":"a"}"#.into(),
            none.clone(),
        ),
        ("protobuf", 0, "PROTOBUF", bare.to_string(), none.clone()),
        (
            "native",
            0,
            "PROTOBUF_NATIVE",
            native.to_string(),
            none.clone(),
        ),
        (
            "pair",
            0,
            "KEY_VALUE",
            json!({"key": "", "value": bare}).to_string(),
            halves,
        ),
        ("renewed", 0, "INT64", String::new(), none.clone()),
        ("renewed", 2, "STRING", String::new(), none),
    ] {
        let path = format!("/admin/v2/schemas/public/default/{topic}");
        let body = json!({"type": kind, "schema": text, "properties": properties});
        let upload = format!("POST {path}/schema {body}");
        let receipt = json!({"version": {"version": version}});
        story.stage.perform(&Step::Http(upload, 200, receipt));
        if kind == "INT64" {
            story.ask(&format!("DELETE schemas/public/default/{topic}/schema"));
            story.expect(Step::Http(format!("GET {path}/schema/0"), 404, Value::Null));
            continue;
        }
        let stored = json!({"type": kind, "data": text, "properties": properties});
        story.expect(get(&format!("{path}/schema/{version}"), stored));
        let known = format!("POST {path}/version {body}");
        story.expect(Step::Http(known, 202, json!({ "version": version })));
    }
}
