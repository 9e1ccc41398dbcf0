//! Every route and method, from every kind of caller.

use std::collections::BTreeSet;

use geminga_broker::POLICIES;

use super::*;

type Roles = &'static [&'static str];

const ANYONE: Roles = &[
    "anonymous",
    "stranger",
    "scraper",
    "reader",
    "writer",
    "owner",
    "root",
];
const ANY_ROLE: Roles = ANYONE.split_at(1).1;
const USERS: Roles = &["reader", "writer", "owner", "root"];
const READERS: Roles = &["reader", "owner", "root"];
const ADMINS: Roles = &["owner", "root"];
const ROOT: Roles = &["root"];

/// By the start of a path, the endings that may follow it. An ending holds for one method if it
/// names one, and otherwise for the rest.
#[rustfmt::skip]
const RULES: &[(&str, Roles, &str)] = &[
    ("/status.html", ANYONE, "."),
    ("/geminga/v1/caught-up", ANYONE, "."),
    ("/metrics", &["scraper", "root"], ". /"),
    ("/admin/v2/clusters", ANY_ROLE, "."),
    ("/admin/v2/clusters/{cluster}", ROOT, ". /peers /failureDomains /namespaceIsolationPolicies"),
    ("/admin/v2/brokers", ANY_ROLE, "/version"),
    ("/admin/v2/brokers", ROOT, ". /{cluster} /{cluster}/{broker}/ownedNamespaces /leaderBroker /health /ready
        /internal-configuration /configuration /configuration/values /configuration/runtime
        /configuration/{name} /configuration/{name}/{value}"),
    ("/admin/v2/resourcegroups", ROOT, ". /{group}"),
    ("/", ANYONE, ". console/{file}"),
    ("/geminga/v1", ANY_ROLE, "/caller /tenants /grants"),
    ("/geminga/v1", &["scraper", "root"], "/load GET:/activity"),
    ("/geminga/v1", ROOT, "/shards /activity"),
    ("/geminga/v1", ADMINS, "/namespaces/{tenant} /activity/{tenant}"),
    ("/geminga/v1", USERS, "/topics/{tenant}/{namespace} /activity/{tenant}/{namespace} /activity/{tenant}/{namespace}/{domain}/{topic}"),
    ("/geminga/v1", READERS, "/messages/{tenant}/{namespace}/{domain}/{topic}"),
    // A standalone server refuses these. A cluster's test tries them.
    ("/geminga/v1/bookies", ROOT, ". /{bookie}/read-only /{bookie}/decommission"),
    ("/geminga/v1/coord", ROOT, ". /members/{member}"),
    ("/geminga/v1/ledgers/{ledger}", ROOT, ". /force-close"),
    ("/geminga/v1/policies/{tenant}", ADMINS, ". /{namespace} /{namespace}/{domain}/{topic}"),
    ("/admin/v2/tenants", ROOT, ". /{tenant}"),
    ("/admin/v2/tenants", ADMINS, "GET:/{tenant}"),
    ("/admin/v2/namespaces/{tenant}", ADMINS, "."),
    (NS, USERS, "/bundles /topics"),
    (NS, ADMINS, ". /removeOffloadPolicies /clearBacklog /clearBacklog/{subscription} /unsubscribe/{subscription} /property/{key} /property/{key}/{value}"),
    (NS, ROOT, "/unload /{bundle}/unload /{bundle}/split"),
    ("/admin/v2/{domain}/{tenant}/{namespace}", USERS, ". GET:/partitioned"),
    ("/admin/v2/{domain}/{tenant}/{namespace}", ADMINS, "/partitioned"),
    ("/lookup/v2/topic/{domain}/{tenant}/{namespace}/{topic}", USERS, ". /bundle"),
    (T, USERS, "/stats /partitioned-stats /internalStats /partitioned-internalStats GET:/partitions GET:/properties"),
    (T, READERS, "/subscriptions /lastMessageId /examinemessage /ledger/{ledger}/entry/{entry} /messageid/{number} /backlogSize"),
    (T, ADMINS, ". /partitions /properties /createMissedPartitions /unload /terminate /terminate/partitions /deletion
        /compaction /offload /subscription/__compaction /all_subscription/expireMessages/{number}"),
    ("/admin/v2/{domain}/{tenant}/{namespace}/{topic}/subscription/{subscription}", READERS,
        ". /properties /resetcursor /resetcursor/{number} /skip/{number} /skip_all /expireMessages
        /expireMessages/{number} /position/{number} /replicatedSubscriptionStatus"),
    // For the handshake. The topic's broker then decides as it does for any client.
    ("/ws/v2", USERS, "/producer/{domain}/{tenant}/{namespace}/{topic} /reader/{domain}/{tenant}/{namespace}/{topic}
        /consumer/{domain}/{tenant}/{namespace}/{topic}/{subscription}"),
    ("/ws/v3/consumer/{subscription}", ANY_ROLE, "."),
    (TXNS, ROOT, "/coordinators /coordinatorStats /coordinatorInternalStats/{coordinator} /slowTransactions/{number}
        /transactionMetadata/{coordinator}/{sequence} /abortTransaction/{coordinator}/{sequence}"),
    (TXNS, USERS, "/transactionBufferStats/{tenant}/{namespace}/{topic}
        /transactionBufferInternalStats/{tenant}/{namespace}/{topic}
        /transactionInBufferStats/{tenant}/{namespace}/{topic}/{coordinator}/{sequence}
        /pendingAckStats/{tenant}/{namespace}/{topic}/{subscription}
        /pendingAckInternalStats/{tenant}/{namespace}/{topic}/{subscription}
        /transactionInPendingAckStats/{tenant}/{namespace}/{topic}/{subscription}/{coordinator}/{sequence}
        /positionStatsInPendingAck/{tenant}/{namespace}/{topic}/{subscription}/{ledger}/{entry}"),
    (SCHEMAS, USERS, "GET:/schema /schema/{version} /schemas /metadata /compatibility /version"),
    (SCHEMAS, ADMINS, "/schema"),
];

const NS: &str = "/admin/v2/namespaces/{tenant}/{namespace}";
const T: &str = "/admin/v2/{domain}/{tenant}/{namespace}/{topic}";
const TXNS: &str = "/admin/v3/transactions";
const SCHEMAS: &str = "/admin/v2/schemas/{tenant}/{namespace}/{topic}";

/// The policies that a tenant's admins may change on a namespace, and those that they may not.
const FOR_ADMINS: &str = "persistence retention messageTTL deduplication deduplicationSnapshotInterval
    delayedDelivery compactionThreshold inactiveTopicPolicies subscriptionExpirationTime autoTopicCreation
    autoSubscriptionCreation maxTopicsPerNamespace maxProducersPerTopic maxConsumersPerTopic
    maxConsumersPerSubscription maxSubscriptionsPerTopic maxUnackedMessagesPerConsumer
    maxUnackedMessagesPerSubscription maxMessageSize encryptionRequired schemaAutoUpdateCompatibilityStrategy
    schemaCompatibilityStrategy isAllowAutoUpdateSchema schemaValidationEnforced properties replication
    permissions permissions/subscription subscriptionAuthMode backlogQuota subscriptionTypesEnabled
    offloadPolicies offloadThreshold offloadThresholdInSeconds offloadDeletionLagMs antiAffinity";
const FOR_ROOT: &str =
    "persistence/bookieAffinity publishRate dispatchRate subscriptionDispatchRate
    replicatorDispatchRate subscribeRate resourcegroup";

fn has(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|it| it == word)
}

fn rule_of_policy(path: &str, method: &str) -> Option<Roles> {
    let mut bases = ["/admin/v2/tenants/{tenant}", NS, T].into_iter();
    let (base, route) = bases.find_map(|base| Some((base, path.strip_prefix(base)?)))?;
    let route = route.strip_prefix('/')?.split("/{").next()?;
    let route = Some(route.trim_end_matches("Map"));
    let mut policies = POLICIES.iter();
    let name = policies
        .find(|it| Some(it.name) == route || it.topic_route == route)?
        .name;
    match (has(FOR_ADMINS, name), has(FOR_ROOT, name)) {
        (false, false) => None,
        _ if method == "GET" => Some(ADMINS),
        _ if base == T => Some(ADMINS),
        (true, _) if base == NS => Some(ADMINS),
        _ => Some(ROOT),
    }
}

fn rule(path: &str, method: &str) -> Roles {
    let with = |prefix: &str| {
        RULES.iter().find_map(|&(start, roles, endings)| {
            let ending = Some(path.strip_prefix(start)?).filter(|it| !it.is_empty());
            has(endings, &format!("{prefix}{}", ending.unwrap_or("."))).then_some(roles)
        })
    };
    let found = with(&format!("{method}:")).or_else(|| with(""));
    let found = found.or_else(|| rule_of_policy(path, method));
    found.unwrap_or_else(|| panic!("this test has no rule for {path}"))
}

fn filled_in(path: &str) -> String {
    let parts = path.split('/').map(|part| match part {
        "{domain}" => "persistent",
        "{tenant}" => "acme",
        "{namespace}" => "shop",
        "{topic}" => "orders",
        "{bundle}" => "0x00000000_0x10000000",
        _ if part.starts_with('{') => "7",
        _ => part,
    });
    Vec::from_iter(parts).join("/")
}

#[test]
fn every_route_admits_just_the_callers_of_its_rule() {
    let guarded = Guarded::start(&[]);
    assert_eq!(guarded.status("root", "PUT", TOPIC, Value::Null), 204);
    let mut wrong = Vec::new();
    for pattern in BTreeSet::from_iter(geminga_admin::paths()) {
        let (path, mut methods) = (filled_in(&pattern), 0);
        for method in ["GET", "PUT", "POST", "DELETE", "PATCH"] {
            let allowed = rule(&pattern, method);
            // Only the router answers this to an unknown caller.
            if guarded.status("anonymous", method, &path, Value::Null) == 405 {
                continue;
            }
            methods += 1;
            for &role in ANYONE {
                let (status, body) = guarded.call(role, method, &path, Value::Null);
                let is_right = match status {
                    _ if body.contains("This is a standalone server") => role != "anonymous",
                    401 => role == "anonymous" && !allowed.contains(&role),
                    403 => role != "anonymous" && !allowed.contains(&role),
                    500 => false,
                    _ => allowed.contains(&role),
                };
                wrong.extend((!is_right).then(|| format!("{role}: {method} {pattern}: {status}")));
                if method != "GET" && status < 300 {
                    guarded.furnish();
                    guarded.status("root", "PUT", TOPIC, Value::Null);
                }
            }
        }
        assert!(methods > 0, "{pattern} was not reached");
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}
