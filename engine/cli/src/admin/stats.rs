//! A topic's figures, for people. `--json` gives Pulsar's full form.

use anyhow::Result;
use geminga_broker::TopicName;
use serde_json::{Value, json};

use super::names::topic_path;
use super::{Node, topics};
use crate::answer::{Answer, date, items, members, rate, size};
use crate::table::cell;

/// Those of a partitioned topic are the sum over its partitions, which are listed too.
pub(super) fn fetch(node: &Node, topic: &TopicName) -> Result<Value> {
    fetch_as(node, topic, "stats")
}

fn fetch_as(node: &Node, topic: &TopicName, route: &str) -> Result<Value> {
    let prefix = match topics::partitions(node, topic)? {
        0 => "",
        _ => "partitioned-",
    };
    node.get(&format!("{}/{prefix}{route}", topic_path(topic)))
}

pub(super) fn show(stats: &Value) -> Answer {
    let flow = |way: &str| {
        let [count, rate, bytes] = [
            stats[format!("msg{way}Counter")].clone(),
            rate(&stats[format!("msgRate{way}")]),
            size(&stats[format!("msgThroughput{way}")]),
        ]
        .map(|it| cell(&it));
        json!(format!("{count} messages, now {rate} and {bytes}/s"))
    };
    let partitions = members(&stats["partitions"]).map(|(name, it)| {
        [
            json!(name),
            rate(&it["msgRateIn"]),
            rate(&it["msgRateOut"]),
            size(&it["storageSize"]),
            size(&it["backlogSize"]),
        ]
    });
    let producers = items(&stats["publishers"]).map(|it| {
        [
            it["producerName"].clone(),
            it["accessMode"].clone(),
            rate(&it["msgRateIn"]),
            it["address"].clone(),
        ]
    });
    let consumers = members(&stats["subscriptions"]).flat_map(|(name, subscription)| {
        items(&subscription["consumers"]).map(move |it| {
            let [consumer, permits, unacked, address] = [
                "consumerName",
                "availablePermits",
                "unackedMessages",
                "address",
            ]
            .map(|field| it[field].clone());
            [
                consumer,
                json!(name),
                permits,
                unacked,
                rate(&it["msgRateOut"]),
                address,
            ]
        })
    });
    let replicators = members(&stats["replication"]).map(|(name, it)| {
        [
            json!(name),
            it["connected"].clone(),
            it["replicationBacklog"].clone(),
            rate(&it["msgRateIn"]),
            rate(&it["msgRateOut"]),
            it["lastError"].clone(),
        ]
    });
    Answer::new(stats)
        .fields([
            ("In", flow("In")),
            ("Out", flow("Out")),
            ("Stored", size(&stats["storageSize"])),
            ("Backlog", size(&stats["backlogSize"])),
        ])
        .table_if_any(["partition", "in", "out", "stored", "backlog"], partitions)
        .table_if_any(["producer", "access", "in", "address"], producers)
        .table_if_any(
            SUBSCRIPTION_COLUMNS,
            subscription_rows(&stats["subscriptions"]),
        )
        .table_if_any(
            [
                "consumer",
                "subscription",
                "permits",
                "unacked",
                "out",
                "address",
            ],
            consumers,
        )
        .table_if_any(
            ["cluster", "connected", "backlog", "in", "out", "last_error"],
            replicators,
        )
}

pub(super) const SUBSCRIPTION_COLUMNS: [&str; 7] = [
    "subscription",
    "type",
    "backlog",
    "unacked",
    "delayed",
    "consumers",
    "out",
];

pub(super) fn subscription_rows(subscriptions: &Value) -> impl Iterator<Item = [Value; 7]> {
    members(subscriptions).map(|(name, it)| {
        let [kind, backlog, unacked, delayed] =
            ["type", "msgBacklog", "unackedMessages", "msgDelayed"].map(|field| it[field].clone());
        // A subscription has no type while it has no consumer.
        let kind = if kind == "None" { Value::Null } else { kind };
        let consumers = json!(items(&it["consumers"]).count());
        [
            json!(name),
            kind,
            backlog,
            unacked,
            delayed,
            consumers,
            rate(&it["msgRateOut"]),
        ]
    })
}

pub(super) fn internal(node: &Node, topic: &TopicName) -> Result<Answer> {
    let stats = fetch_as(node, topic, "internalStats")?;
    let answer = Answer::new(&stats);
    let own = |answer, (name, log): (&String, _)| show_log(answer, name, log);
    Ok(match stats.get("partitions") {
        Some(partitions) => members(partitions).fold(answer, own),
        None => show_log(answer, &topic.to_string(), &stats),
    })
}

fn show_log(answer: Answer, name: &str, log: &Value) -> Answer {
    let ledgers = items(&log["ledgers"]).map(|it| {
        [
            it["ledgerId"].clone(),
            it["entries"].clone(),
            size(&it["size"]),
            date(&it["timestamp"]),
            json!(
                match (it["offloaded"] == true, it["bookkeeperDeleted"] == true) {
                    (false, _) => "bookies",
                    (true, false) => "both",
                    (true, true) => "store",
                }
            ),
        ]
    });
    let cursors = members(&log["cursors"]).map(|(name, it)| {
        let [acked, next, ranges] = [
            "markDeletePosition",
            "readPosition",
            "totalNonContiguousDeletedMessagesRange",
        ]
        .map(|field| it[field].clone());
        [json!(name), acked, next, ranges]
    });
    answer
        .fields([
            ("Topic", json!(name)),
            ("Entries", log["numberOfEntries"].clone()),
            ("Size", size(&log["totalSize"])),
            ("Last entry", log["lastConfirmedEntry"].clone()),
        ])
        .table_if_any(["ledger", "entries", "size", "closed", "kept_by"], ledgers)
        .table_if_any(
            ["cursor", "acked_through", "reads_next", "acked_ranges"],
            cursors,
        )
}
