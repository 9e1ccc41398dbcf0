//! `geminga admin topics offload` and `offload-status`.

use std::time::Duration;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use geminga_broker::TopicName;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::names::{Topic, topic_path};
use super::topics::partitions;
use crate::answer::{Answer, items, message_id};
use crate::table::cell;

const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    named: Topic,
    /// Leave the newest ledgers with the bookies, up to this size for each partition
    #[arg(long, value_name = "SIZE")]
    keep: Option<ByteSize>,
    /// Return once the request is stored
    #[arg(long)]
    no_wait: bool,
}

fn route(topic: &TopicName) -> String {
    format!("{}/offload", topic_path(topic))
}

pub(super) fn start(node: &Node, args: Args) -> Result<Answer> {
    let topic = &args.named.topic;
    match args.keep {
        None => drop(node.ask(Method::PUT, &route(topic))?),
        Some(keep) => {
            for part in topic.parts(partitions(node, topic)?) {
                let stats = node.get(&format!("{}/internalStats", topic_path(&part)))?;
                let first = json!({ "ledgerId": first_to_stay(&stats["ledgers"], keep.as_u64()) });
                node.send(Method::PUT, &route(&part), &first)?;
            }
        }
    }
    if args.no_wait {
        return Ok(Answer::done(format!("Offloading {topic}.")));
    }
    loop {
        let status = node.get(&route(topic))?;
        match status["status"].as_str() {
            Some("RUNNING") => std::thread::sleep(POLL),
            Some("ERROR") => bail!(
                "the offload failed, and the broker will keep trying: {}",
                cell(&status["lastError"])
            ),
            _ => return Ok(Answer::new(&status).line(&format!("Offloaded {topic}."))),
        }
    }
}

/// The oldest ledger that fits in `keep_bytes` along with all that follow it.
fn first_to_stay(ledgers: &Value, keep_bytes: u64) -> i64 {
    let (mut first, mut bytes) = (i64::MAX, 0u64);
    for ledger in Vec::from_iter(items(ledgers)).into_iter().rev() {
        bytes = bytes.saturating_add(ledger["size"].as_u64().unwrap_or(0));
        if bytes > keep_bytes {
            break;
        }
        first = ledger["ledgerId"].as_i64().unwrap_or(first);
    }
    first
}

pub(super) fn status(node: &Node, topic: &TopicName) -> Result<Answer> {
    let status = node.get(&route(topic))?;
    let error = status["lastError"].as_str().filter(|it| !it.is_empty());
    let first = &status["firstUnoffloadedMessage"];
    let first = (first["ledgerId"] != -1).then(|| message_id(first));
    Ok(Answer::new(&status).fields([
        ("Status", status["status"].clone()),
        ("Last error", json!(error)),
        ("First not offloaded", json!(first)),
    ]))
}
