//! `geminga admin permissions`: the two policies that say what roles may do, an entry at a time.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};
use geminga_broker::Policy;
use geminga_broker::permission::SUBSCRIPTION_ROLES;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::level::{Level, Place};
use super::names::{encoded, role};
use crate::Trouble;
use crate::answer::{Answer, items, joined, members};

const GRANTS: &str = "permissions";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show the grants that count in one place: its own, and those from above
    List(Place),
    /// Let a role produce or consume, besides what it may do already
    Grant {
        #[arg(value_parser = role)]
        role: String,
        /// With commas between them
        #[arg(required = true, value_delimiter = ',', value_parser = ["produce", "consume"])]
        actions: Vec<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Take back what a role was granted in one place
    Revoke {
        #[arg(value_parser = role)]
        role: String,
        /// With commas between them [default: all]
        #[arg(value_delimiter = ',', value_parser = ["produce", "consume"])]
        actions: Vec<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Add roles to the only ones that may use a subscription. They need to be granted consume too
    GrantSubscription {
        subscription: String,
        #[arg(required = true, value_name = "ROLE", value_parser = role)]
        roles: Vec<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Take a role off a subscription's list. With none left, every consumer may use it
    RevokeSubscription {
        subscription: String,
        #[arg(value_parser = role)]
        role: String,
        #[command(flatten)]
        place: Place,
    },
}

/// One role's actions, or one subscription's roles, at one level.
struct Entry<'a> {
    node: &'a Node,
    path: String,
    words: BTreeSet<String>,
}

impl<'a> Entry<'a> {
    fn read(node: &'a Node, level: &Level, policy: &str, key: &str) -> Result<Self> {
        let path = level.path(Policy::named(policy).expect("the table has it"))?;
        let all = level.policies(node, false)?;
        let words = items(&all[policy][key]).filter_map(Value::as_str);
        Ok(Self {
            node,
            path: format!("{path}/{}", encoded(key)),
            words: words.map(Into::into).collect(),
        })
    }

    fn grants(node: &'a Node, level: &Level, role: &str) -> Result<Self> {
        // Pulsar's route for subscriptions has this name's place.
        ensure!(
            role != "subscription",
            "a role cannot be called subscription"
        );
        Self::read(node, level, GRANTS, role)
    }

    /// Returns the words, for a sentence.
    fn write(&self) -> Result<String> {
        match self.words.is_empty() {
            true => self.node.ask(Method::DELETE, &self.path)?,
            false => (self.node).send(Method::POST, &self.path, &json!(self.words))?,
        };
        Ok(Vec::from_iter(self.words.clone()).join(", "))
    }
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    Ok(Answer::done(match command {
        Command::List(place) => return list(node, place.level()),
        Command::Grant {
            role,
            actions,
            place,
        } => {
            let level = place.level();
            let mut entry = Entry::grants(node, &level, &role)?;
            entry.words.extend(actions);
            format!("On the {}, {role} may {}.", level.kind(), entry.write()?)
        }
        Command::Revoke {
            role,
            actions,
            place,
        } => revoke(node, &place.level(), &role, &actions)?,
        Command::GrantSubscription {
            subscription,
            roles,
            place,
        } => {
            let mut entry = Entry::read(node, &place.level(), SUBSCRIPTION_ROLES, &subscription)?;
            entry.words.extend(roles);
            format!(
                "The subscription {subscription} is only for {}.",
                entry.write()?
            )
        }
        Command::RevokeSubscription {
            subscription,
            role,
            place,
        } => revoke_subscription(node, &place.level(), &subscription, &role)?,
    }))
}

/// Revoking nothing is an error, since the role may well have its grant from another level.
fn revoke(node: &Node, level: &Level, role: &str, actions: &[String]) -> Result<String> {
    let (mut entry, kind) = (Entry::grants(node, level, role)?, level.kind());
    let before = entry.words.len();
    (entry.words).retain(|action| !actions.is_empty() && !actions.contains(action));
    if entry.words.len() == before {
        bail!(Trouble::Missing.because(format!(
            "{role:?} has no such grant on the {kind} itself; see `geminga admin permissions list`"
        )));
    }
    Ok(match &*entry.write()? {
        "" => format!("On the {kind}, {role} has no grant left."),
        left => format!("On the {kind}, {role} may still {left}."),
    })
}

fn revoke_subscription(node: &Node, level: &Level, name: &str, role: &str) -> Result<String> {
    let mut entry = Entry::read(node, level, SUBSCRIPTION_ROLES, name)?;
    if !entry.words.remove(role) {
        let reason = format!("the {} does not list {role:?} for {name:?}", level.kind());
        bail!(Trouble::Missing.because(reason));
    }
    let base = level.path(Policy::named(GRANTS).expect("the table has it"))?;
    node.ask(
        Method::DELETE,
        &format!("{base}/{}/{}", encoded(name), encoded(role)),
    )?;
    Ok(match Vec::from_iter(entry.words).join(", ").as_str() {
        "" => format!("The subscription {name} is open to every role that may consume."),
        left => format!("The subscription {name} is only for {left}."),
    })
}

fn list(node: &Node, level: Level) -> Result<Answer> {
    let (mut all, mut grants, mut subscriptions) = (json!({}), Vec::new(), Vec::new());
    for level in std::iter::successors(Some(level), Level::above) {
        let (set, kind) = (level.policies(node, false)?, level.kind());
        for (rows, policy) in [
            (&mut grants, GRANTS),
            (&mut subscriptions, SUBSCRIPTION_ROLES),
        ] {
            for (key, words) in members(&set[policy]) {
                rows.push([json!(key), joined(words), json!(kind)]);
                all[kind][policy][key] = words.clone();
            }
        }
    }
    Ok(Answer::new(&all)
        .table(["role", "may", "set_on"], grants)
        .table_if_any(["subscription", "only_for", "set_on"], subscriptions))
}
