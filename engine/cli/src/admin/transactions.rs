//! `geminga admin transactions`.

use std::time::Duration;

use anyhow::Result;
use geminga_broker::transaction::coordinator::LISTED_MAX;
use geminga_broker::transaction::{COORDINATORS, TxnId};
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::names::{Topic, without_domain};
use super::topics::partitions;
use crate::Trouble;
use crate::answer::{Answer, date, items, members};
use crate::table::harmless;

const ROUTE: &str = "/admin/v3/transactions";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the transactions that have not finished, oldest first
    List {
        /// Only those begun at least this long ago, such as 30s or 5m
        #[arg(long, value_name = "AGE", value_parser = humantime::parse_duration)]
        older_than: Option<Duration>,
    },
    /// Show one transaction, with its topics and subscriptions
    Get(Id),
    /// Abort a transaction that its client has left open
    Abort(Id),
    /// List the coordinators, with their brokers
    Coordinators,
    /// Show how far a topic can be read, and which transactions hold it back
    Topic(Topic),
}

#[derive(clap::Args)]
pub(super) struct Id {
    /// As COORDINATOR:SEQUENCE, or as clients print it: (3,17)
    #[arg(value_name = "ID", value_parser = parse_id)]
    id: TxnId,
}

impl Id {
    fn path(&self, route: &str) -> String {
        format!(
            "{ROUTE}/{route}/{}/{}",
            self.id.coordinator, self.id.sequence
        )
    }
}

fn parse_id(text: &str) -> Result<TxnId, &'static str> {
    let halves = text.trim().trim_matches(['(', ')']).split_once([':', ',']);
    let number = |half: &str| half.trim().parse().ok();
    let id = halves.and_then(|(most, least)| TxnId::from_bits(number(most), number(least)));
    id.ok_or("expected two numbers, as in 3:17")
}

/// In the form that needs no quotes in a shell.
fn shown(id: &Value) -> Value {
    let id = id.as_str().and_then(|text| parse_id(text).ok());
    json!(id.map(|id| format!("{}:{}", id.coordinator, id.sequence)))
}

/// Of an unfinished transaction. A coordinator keeps no times of the others.
fn deadline(txn: &Value) -> Value {
    let times = txn["openTimestamp"].as_u64().zip(txn["timeoutAt"].as_u64());
    date(&json!(
        times.map(|(opened, timeout)| opened.saturating_add(timeout))
    ))
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    match command {
        Command::List { older_than } => list(node, older_than.unwrap_or_default()),
        Command::Get(id) => Ok(describe(&node.get(&id.path("transactionMetadata"))?)),
        Command::Abort(id) => {
            node.ask(Method::POST, &id.path("abortTransaction"))?;
            Ok(Answer::done(format!("Aborted the transaction {}.", id.id)))
        }
        Command::Coordinators => coordinators(node),
        Command::Topic(named) => buffers(node, &named),
    }
}

/// Each coordinator is asked by itself, so that one that is down hides no other.
fn list(node: &Node, age: Duration) -> Result<Answer> {
    let age_ms = u64::try_from(age.as_millis()).unwrap_or(u64::MAX);
    let stats = node.get(&format!("{ROUTE}/coordinatorStats"))?;
    let (mut found, mut failures, mut is_cut) = (json!({}), Vec::new(), false);
    for index in 0..COORDINATORS {
        if let Some(error) = stats[index.to_string()]["error"].as_str() {
            failures.push(harmless(error));
            continue;
        }
        let part = node.get(&format!(
            "{ROUTE}/slowTransactions/{age_ms}?coordinatorId={index}"
        ))?;
        is_cut |= members(&part).count() >= LISTED_MAX;
        members(&part).for_each(|(id, txn)| found[id] = txn.clone());
    }
    let mut txns = Vec::from_iter(members(&found).map(|(_, txn)| txn));
    txns.sort_by_key(|txn| txn["openTimestamp"].as_u64());
    let row = |txn: &Value| {
        let count = |field: &str| json!(members(&txn[field]).count());
        [
            shown(&txn["txnId"]),
            txn["status"].clone(),
            txn["owner"].clone(),
            date(&txn["openTimestamp"]),
            deadline(txn),
            count("producedPartitions"),
            count("ackedPartitions"),
        ]
    };
    let columns = [
        "id",
        "status",
        "owner",
        "begun",
        "times_out",
        "publishes_to",
        "acks_on",
    ];
    let mut answer = Answer::new(&found).table(columns, txns.into_iter().map(row));
    if is_cut {
        answer = answer.line(&format!(
            "Each coordinator lists only its oldest {LISTED_MAX}."
        ));
    }
    let failure = (!failures.is_empty()).then(|| Trouble::Unavailable.because(failures.join("; ")));
    Ok(answer.cut_short_by(failure))
}

fn describe(txn: &Value) -> Answer {
    let published = members(&txn["producedPartitions"]).map(|(topic, it)| {
        [
            json!(topic),
            it["startPosition"].clone(),
            it["error"].clone(),
        ]
    });
    let acked = members(&txn["ackedPartitions"]).flat_map(|(topic, subscriptions)| {
        members(subscriptions).map(move |(name, it)| {
            let (through, error) = (it["cumulativeAckPosition"].clone(), it["error"].clone());
            [json!(topic), json!(name), through, error]
        })
    });
    let fields = [
        ("Id", shown(&txn["txnId"])),
        ("Status", txn["status"].clone()),
        ("Owner", txn["owner"].clone()),
        ("Begun", date(&txn["openTimestamp"])),
        ("Times out", deadline(txn)),
    ];
    (Answer::new(txn).fields(fields))
        .table_if_any(["publishes_to", "first_entry", "error"], published)
        .table_if_any(
            ["acks_on", "subscription", "cumulative_ack", "error"],
            acked,
        )
}

fn coordinators(node: &Node) -> Result<Answer> {
    let mut stats = node.get(&format!("{ROUTE}/coordinatorStats"))?;
    let mut rows = Vec::new();
    for listed in items(&node.get(&format!("{ROUTE}/coordinators"))?) {
        let (id, broker) = (&listed["id"], &listed["brokerServiceUrl"]);
        if let Some(Value::Object(own)) = stats.get_mut(id.to_string()) {
            own.insert("brokerServiceUrl".into(), broker.clone());
            let field = |name: &str| own.get(name).cloned().unwrap_or_default();
            rows.push([
                id.clone(),
                broker.clone(),
                field("ongoingTxnSize"),
                field("error"),
            ]);
        }
    }
    Ok(Answer::new(&stats).table(["coordinator", "broker", "unfinished", "error"], rows))
}

fn buffers(node: &Node, Topic { topic }: &Topic) -> Result<Answer> {
    anyhow::ensure!(
        topic.is_persistent(),
        "a non-persistent topic has no transactions"
    );
    let mut parts = Vec::new();
    for part in topic.parts(partitions(node, topic)?) {
        let route = format!("{ROUTE}/transactionBufferStats/{}", without_domain(&part));
        parts.push((part.to_string(), node.get(&route)?));
    }
    let row = |(name, stats): &(String, Value)| {
        [
            json!(name),
            stats["ongoingTxnSize"].clone(),
            stats["maxReadPosition"].clone(),
            shown(&stats["blockingTxnId"]),
        ]
    };
    let columns = ["topic", "open", "readable_through", "held_back_by"];
    Ok(Answer::new(&parts.iter().cloned().collect()).table(columns, parts.iter().map(row)))
}
