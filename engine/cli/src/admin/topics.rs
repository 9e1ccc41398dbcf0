//! `geminga admin topics`. Each command finds out by itself whether the topic is partitioned.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Result, bail};
use geminga_broker::{NamespaceName, TopicName};
use serde_json::{Value, json};
use ureq::http::Method;

use super::names::{Topic, in_path, property, topic_path, without_domain};
use super::{Node, offload, stats};
use crate::answer::{Answer, items, message_id};
use crate::table::cell;

const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List a namespace's topics, with their numbers of partitions
    List {
        #[arg(default_value = "public/default", value_parser = NamespaceName::parse)]
        namespace: NamespaceName,
    },
    /// Create a topic
    Create {
        #[command(flatten)]
        named: Topic,
        /// Make it a partitioned topic
        #[arg(short, long, value_name = "N")]
        partitions: Option<NonZeroU32>,
        /// A label to keep with it; may be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = property)]
        property: Vec<(String, String)>,
    },
    /// Give a partitioned topic more partitions
    Grow {
        #[command(flatten)]
        named: Topic,
        /// How many it is to have
        partitions: NonZeroU32,
    },
    /// Show rates, sizes, producers, subscriptions and consumers
    Stats(Topic),
    /// Show ledgers and cursors
    InternalStats(Topic),
    /// Show which broker serves it
    Lookup(Topic),
    /// Show the id of its last message
    LastId(Topic),
    /// Build the view that has only each key's latest message, and wait for it
    Compact {
        #[command(flatten)]
        named: Topic,
        /// Return once it has begun
        #[arg(long)]
        no_wait: bool,
    },
    /// Show how the last compaction since it was loaded has fared
    CompactionStatus(Topic),
    /// Move its closed ledgers to the object store, and wait for that
    Offload(offload::Args),
    /// Show how the last offload has fared
    OffloadStatus(Topic),
    /// Close it, so that its clients look it up again
    Unload(Topic),
    /// Refuse further messages, for good
    Terminate(Topic),
    /// Delete it with its messages, subscriptions, policies and schemas
    ///
    /// One partition loses its messages and subscriptions, and stays part of its topic.
    Delete {
        #[command(flatten)]
        named: Topic,
        /// Even if it has producers or consumers
        #[arg(long)]
        force: bool,
    },
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    let at = |topic: &TopicName, rest: &str| topic_path(topic) + rest;
    Ok(match command {
        Command::List { namespace } => list(node, &namespace)?,
        Command::Create {
            named: Topic { topic },
            partitions,
            property,
        } => {
            let properties = json!(BTreeMap::from_iter(property));
            match partitions {
                None => node.send(Method::PUT, &at(&topic, ""), &properties)?,
                Some(count) => {
                    let body = json!({ "partitions": count, "properties": properties });
                    node.send(Method::PUT, &at(&topic, "/partitions"), &body)?
                }
            };
            Answer::done(format!("Created {topic}."))
        }
        Command::Grow {
            named: Topic { topic },
            partitions,
        } => {
            node.send(Method::POST, &at(&topic, "/partitions"), &json!(partitions))?;
            Answer::done(format!("{topic} has {partitions} partitions."))
        }
        Command::Stats(Topic { topic }) => stats::show(&stats::fetch(node, &topic)?),
        Command::InternalStats(Topic { topic }) => stats::internal(node, &topic)?,
        Command::Lookup(Topic { topic }) => {
            let path = |part: &TopicName| {
                format!(
                    "/lookup/v2/topic/{}/{}",
                    part.domain(),
                    without_domain(part)
                )
            };
            each_partition(node, &topic, "broker", |part| {
                Ok(cell(&node.get(&path(part))?["brokerUrl"]))
            })?
        }
        Command::LastId(Topic { topic }) => each_partition(node, &topic, "last_id", |part| {
            Ok(message_id(&node.get(&at(part, "/lastMessageId"))?))
        })?,
        Command::Terminate(Topic { topic }) => each_partition(node, &topic, "last_id", |part| {
            Ok(message_id(
                &node.ask(Method::POST, &at(part, "/terminate"))?,
            ))
        })?,
        Command::Compact {
            named: Topic { topic },
            no_wait,
        } => {
            node.ask(Method::PUT, &at(&topic, "/compaction"))?;
            match no_wait {
                true => Answer::done(format!("Compacting {topic}.")),
                false => await_compaction(node, &topic)?,
            }
        }
        Command::CompactionStatus(Topic { topic }) => {
            let status = node.get(&at(&topic, "/compaction"))?;
            let error = status["lastError"].as_str().filter(|it| !it.is_empty());
            Answer::new(&status).fields([
                ("Status", status["status"].clone()),
                ("Last error", json!(error)),
            ])
        }
        Command::Offload(args) => offload::start(node, args)?,
        Command::OffloadStatus(Topic { topic }) => offload::status(node, &topic)?,
        Command::Unload(Topic { topic }) => {
            node.ask(Method::PUT, &at(&topic, "/unload"))?;
            Answer::done(format!("Unloaded {topic}."))
        }
        Command::Delete {
            named: Topic { topic },
            force,
        } => {
            let route = if partitions(node, &topic)? > 0 {
                "/partitions"
            } else {
                ""
            };
            node.ask(
                Method::DELETE,
                &at(&topic, &format!("{route}?force={force}")),
            )?;
            Answer::done(match topic.as_partition() {
                None => format!("Deleted {topic}."),
                Some((whole, index)) => format!(
                    "Deleted the messages and subscriptions of partition {index}, which is still part of {whole}."
                ),
            })
        }
    })
}

/// 0 for a plain topic.
pub(super) fn partitions(node: &Node, topic: &TopicName) -> Result<u32> {
    let metadata = node.get(&format!("{}/partitions", topic_path(topic)))?;
    Ok(metadata["partitions"].as_u64().unwrap_or(0) as u32)
}

fn list(node: &Node, namespace: &NamespaceName) -> Result<Answer> {
    let mut topics = BTreeMap::<String, u32>::new();
    for domain in ["persistent", "non-persistent"] {
        let path = format!("/admin/v2/{domain}/{}", in_path(namespace));
        let partitioned = node.get(&format!("{path}/partitioned"))?;
        let partitioned: BTreeSet<_> = items(&partitioned).filter_map(Value::as_str).collect();
        for name in items(&node.get(&path)?).filter_map(Value::as_str) {
            let whole = TopicName::parse(name)?.whole().to_string();
            match partitioned.contains(&*whole) {
                true => *topics.entry(whole).or_default() += 1,
                false => drop(topics.insert(name.to_owned(), 0)),
            }
        }
    }
    let object = |(topic, partitions)| json!({ "topic": topic, "partitions": partitions });
    let row = |(topic, &count): (_, &u32)| [json!(topic), json!(NonZeroU32::new(count))];
    Ok(Answer::new(&topics.iter().map(object).collect())
        .table(["topic", "partitions"], topics.iter().map(row)))
}

/// One fact about a plain topic, or about each partition. In JSON, an object by topic.
fn each_partition(
    node: &Node,
    topic: &TopicName,
    column: &'static str,
    ask: impl Fn(&TopicName) -> Result<String>,
) -> Result<Answer> {
    let parts = topic.parts(partitions(node, topic)?);
    let facts = parts.map(|part| Ok((part.to_string(), ask(&part)?)));
    let facts = facts.collect::<Result<Vec<_>>>()?;
    let rows = facts.iter().map(|(part, fact)| [json!(part), json!(fact)]);
    Ok(Answer::new(&facts.iter().cloned().collect()).table(["topic", column], rows))
}

fn await_compaction(node: &Node, topic: &TopicName) -> Result<Answer> {
    loop {
        let status = node.get(&format!("{}/compaction", topic_path(topic)))?;
        match status["status"].as_str() {
            Some("RUNNING") => std::thread::sleep(POLL),
            Some("SUCCESS") => return Ok(Answer::new(&status).line(&format!("Compacted {topic}."))),
            Some("ERROR") => bail!("the compaction failed: {}", cell(&status["lastError"])),
            _ => bail!("{topic} was unloaded before its compaction was seen to end; try again"),
        }
    }
}
