//! `geminga admin policies`. All that it knows of any one policy comes from the broker's table.

use std::path::PathBuf;

use anyhow::{Context, Result};
use geminga_broker::policy::Form;
use geminga_broker::{POLICIES, Policy};
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::input::read_json;
use super::level::{Level, Place};
use super::names::encoded;
use crate::answer::{Answer, members};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the policies that there are, and where each can be set
    Kinds,
    /// Show the policies that are set in one place
    List(Reading),
    /// Show one policy, as JSON
    Get {
        #[arg(value_parser = named)]
        policy: &'static Policy,
        #[command(flatten)]
        reading: Reading,
    },
    /// Set a policy
    Set {
        #[arg(value_parser = named)]
        policy: &'static Policy,
        /// As JSON, in the form that `policies list --applied` shows. A word needs no quotes
        #[arg(required_unless_present = "file", allow_negative_numbers = true)]
        value: Option<String>,
        /// Read the value from this file; - is standard input
        #[arg(short, long, conflicts_with = "value")]
        file: Option<PathBuf>,
        #[command(flatten)]
        place: Place,
    },
    /// Remove a policy, so that the level above decides
    Remove {
        #[arg(value_parser = named)]
        policy: &'static Policy,
        /// Of a policy that is a map, only this entry, such as message_age of backlogQuota
        entry: Option<String>,
        #[command(flatten)]
        place: Place,
    },
}

#[derive(clap::Args)]
pub(super) struct Reading {
    #[command(flatten)]
    place: Place,
    /// Show what is in force there, from whichever level
    #[arg(long)]
    applied: bool,
}

/// Whatever its case, and with or without hyphens.
fn named(text: &str) -> Result<&'static Policy, &'static str> {
    let text = text.replace(['-', '_'], "");
    let is_called = |name: &str| name.eq_ignore_ascii_case(&text);
    (POLICIES.iter())
        .find(|policy| is_called(policy.name) || policy.topic_route.is_some_and(is_called))
        .ok_or("there is no such policy; `geminga admin policies kinds` lists them")
}

/// For a map whose entries are changed one at a time: what to add to its path for one.
fn entry_route(policy: &Policy, key: &str) -> Option<String> {
    match policy.form {
        Form::EntryByQuery(parameter, _) => Some(format!("?{parameter}={}", encoded(key))),
        Form::EntryByPath => Some(format!("/{}", encoded(key))),
        _ => None,
    }
}

/// The requests that `value` takes: the end of the path, and the body.
fn parts<'a>(policy: &Policy, value: &'a Value) -> Vec<(String, &'a Value)> {
    let entry = |(key, value): (&String, _)| Some((entry_route(policy, key)?, value));
    let entries: Vec<_> = members(value).filter_map(entry).collect();
    match entries.is_empty() {
        true => vec![(String::new(), value)],
        false => entries,
    }
}

fn parse_value(text: &str) -> Result<Value> {
    let is_word = text
        .chars()
        .all(|it| it.is_alphanumeric() || "_-".contains(it));
    match serde_json::from_str(text) {
        Err(_) if is_word => Ok(json!(text)),
        parsed => parsed.context("the value is not JSON"),
    }
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    Ok(match command {
        Command::Kinds => kinds(),
        Command::List(Reading { place, applied }) => list(node, place.level(), applied)?,
        Command::Get { policy, reading } => {
            let value = &reading.place.level().policies(node, reading.applied)?[policy.name];
            Answer::new(value).line(&value.to_string())
        }
        Command::Set {
            policy,
            value,
            file,
            place,
        } => {
            let level = place.level();
            let value = match file {
                Some(path) => read_json(&path)?,
                None => parse_value(value.unwrap_or_default().trim())?,
            };
            for (route, body) in parts(policy, &value) {
                node.send(Method::POST, &(level.path(policy)? + &route), body)?;
            }
            Answer::done(format!("Set {} on the {}.", policy.name, level.kind()))
        }
        Command::Remove {
            policy,
            entry: Some(entry),
            place,
        } => {
            let (level, name) = (place.level(), policy.name);
            let route = entry_route(policy, &entry);
            let route = route.with_context(|| format!("{name} can only be removed as a whole"))?;
            node.ask(Method::DELETE, &(level.path(policy)? + &route))?;
            Answer::done(format!(
                "Removed {entry} from the {}'s {name}.",
                level.kind()
            ))
        }
        Command::Remove { policy, place, .. } => {
            let level = place.level();
            for (route, _) in parts(policy, &level.policies(node, false)?[policy.name]) {
                node.ask(Method::DELETE, &(level.path(policy)? + &route))?;
            }
            Answer::done(format!(
                "Removed {} from the {}.",
                policy.name,
                level.kind()
            ))
        }
    })
}

fn kinds() -> Answer {
    let levels = |policy: &Policy| {
        &["tenant", "namespace", "topic"][..2 + usize::from(policy.topic_route.is_some())]
    };
    let supported = || POLICIES.iter().filter(|policy| !policy.about.is_empty());
    let object = |policy: &Policy| json!({ "policy": policy.name, "levels": levels(policy), "about": policy.about, "default": policy.default_value() });
    let row = |policy: &Policy| {
        [
            json!(policy.name),
            json!(policy.topic_route.is_some()),
            json!(policy.about),
        ]
    };
    Answer::new(&supported().map(object).collect())
        .table(["policy", "on_topics", "meaning"], supported().map(row))
}

fn list(node: &Node, level: Level, applied: bool) -> Result<Answer> {
    let shown = level.policies(node, applied)?;
    let levels = std::iter::successors(Some(level), Level::above).take(if applied { 3 } else { 1 });
    let set = levels.map(|level| Ok((level.kind(), level.policies(node, false)?)));
    let set = set.collect::<Result<Vec<_>>>()?;
    let row = |(name, value): (&String, &Value)| {
        let source = set
            .iter()
            .find(|(_, policies)| policies.get(name).is_some());
        [
            json!(name),
            json!(source.map_or("broker", |&(kind, _)| kind)),
            json!(value.to_string()),
        ]
    };
    Ok(Answer::new(&shown).table(["policy", "set_on", "value"], members(&shown).map(row)))
}
