//! `geminga admin brokers`.

use anyhow::Result;
use serde_json::json;
use ureq::http::Method;

use super::Node;
use super::names::encoded;
use crate::answer::{Answer, items, members, pairs};
use crate::table::cell;

const ROUTE: &str = "/admin/v2/brokers";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the brokers, each by its HTTP address
    List,
    /// Fail unless the broker at --admin-url can serve
    Health,
    /// List the bundles that a broker serves
    Bundles {
        /// As `brokers list` names it
        broker: String,
    },
    /// Show what each shard of the broker at --admin-url has done, and what crossed between cores
    Shards,
    /// Show the settings of the broker at --admin-url
    Settings,
    /// Change a setting on every broker, now and after restarts
    Set {
        /// As `brokers settings` names it
        setting: String,
        #[arg(allow_negative_numbers = true)]
        value: String,
    },
    /// Go back to the value that each broker started with
    Unset { setting: String },
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    let setting_path = |name| format!("{ROUTE}/configuration/{}", encoded(name));
    Ok(match command {
        Command::List => Answer::names(&node.get(ROUTE)?),
        Command::Health => {
            node.exchange(Method::GET, &format!("{ROUTE}/health"), "")?;
            Answer::done("The broker is healthy.".to_owned())
        }
        Command::Bundles { broker } => {
            let cluster = encoded(&cell(&settings(node)?["clusterName"]));
            let owned = node.get(&format!(
                "{ROUTE}/{cluster}/{}/ownedNamespaces",
                encoded(&broker)
            ))?;
            Answer::names(&json!(Vec::from_iter(
                members(&owned).map(|(name, _)| name)
            )))
        }
        Command::Shards => shards(&node.get("/geminga/v1/shards")?),
        Command::Settings => {
            let settings = settings(node)?;
            Answer::new(&settings).table(["setting", "value"], pairs(&settings))
        }
        Command::Set { setting, value } => {
            node.ask(
                Method::POST,
                &format!("{}/{}", setting_path(&setting), encoded(&value)),
            )?;
            Answer::done(format!("Set {setting} to {value}."))
        }
        Command::Unset { setting } => {
            node.ask(Method::DELETE, &setting_path(&setting))?;
            Answer::done(format!("Unset {setting}."))
        }
    })
}

fn shards(shards: &serde_json::Value) -> Answer {
    let columns = [
        ("shard", "shard"),
        ("topics", "loadedTopics"),
        ("in", "entriesIn"),
        ("out", "entriesOut"),
        ("relayed_commands", "relayedCommands"),
        ("relayed_bytes", "relayedBytes"),
        ("outside_wakes", "wakesFromOtherThreads"),
    ];
    let row = |shard: &serde_json::Value| columns.map(|(_, field)| shard[field].clone());
    Answer::new(shards).table(columns.map(|(name, _)| name), items(shards).map(row))
}

/// Among them is `clusterName`, which tells this cluster from the others that it knows.
pub(super) fn settings(node: &Node) -> Result<serde_json::Value> {
    node.get(&format!("{ROUTE}/configuration/runtime"))
}
