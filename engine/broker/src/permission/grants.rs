//! The policies that grant access, and what they add up to for a role.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::policy::{Layers, Setting};

pub(crate) const PERMISSIONS: &str = "permissions";
pub const SUBSCRIPTION_ROLES: &str = "permissions/subscription";
pub(crate) const SUBSCRIPTION_MODE: &str = "subscriptionAuthMode";

/// What a role may want to do with a topic.
#[derive(Clone)]
pub enum Action {
    /// To find it, and to read its stats and schemas. Either grant will do.
    LookUp,
    Produce,
    /// Through this subscription, or else by no subscription at all.
    Consume(Option<String>),
}

/// To go before a topic's name.
impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LookUp => f.write_str("look up"),
            Self::Produce => f.write_str("produce to"),
            Self::Consume(None) => f.write_str("consume from"),
            Self::Consume(Some(name)) => write!(f, "use subscription {name:?} of"),
        }
    }
}

/// Tools grant the last four along with the rest. They are for routes that are refused to everyone.
#[derive(Deserialize, Serialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
enum Verb {
    Produce,
    Consume,
    Functions,
    Sources,
    Sinks,
    Packages,
}

/// By role.
#[derive(Deserialize, Serialize)]
pub(crate) struct Grants(BTreeMap<String, BTreeSet<Verb>>);

impl Setting for Grants {}

/// By subscription. One that has no roles is open to every role that may consume.
#[derive(Deserialize, Serialize)]
pub(crate) struct SubscriptionRoles(BTreeMap<String, BTreeSet<String>>);

impl Setting for SubscriptionRoles {}

#[derive(Deserialize, Serialize)]
pub(crate) enum SubscriptionMode {
    None,
    /// A subscription's name must start with the role.
    Prefix,
}

impl Setting for SubscriptionMode {}

fn lists(list: &Value, word: &str) -> bool {
    (list.as_array()).is_some_and(|list| list.iter().any(|item| item == word))
}

/// Without authentication every client is anonymous, and may produce and consume.
pub(crate) fn grants_all_to_anyone(grants: &Value) -> bool {
    grants.as_object().is_some_and(|grants| {
        grants.iter().all(|(role, verbs)| {
            role == "anonymous" && lists(verbs, "produce") && lists(verbs, "consume")
        })
    })
}

/// Grants add up over the levels, and so do the restrictions on a subscription.
pub(crate) fn is_granted(layers: &Layers, role: &str, action: &Action) -> bool {
    let may = |verb| (layers.values(PERMISSIONS)).any(|grants| lists(&grants[role], verb));
    let may_use = |name: &str| {
        let admits =
            |roles: &Value| roles.as_array().is_none_or(Vec::is_empty) || lists(roles, role);
        let needs_prefix = layers.values(SUBSCRIPTION_MODE).any(|it| it == "Prefix");
        (layers.values(SUBSCRIPTION_ROLES)).all(|all| admits(&all[name]))
            && (!needs_prefix || name.starts_with(role))
    };
    match action {
        Action::LookUp => may("produce") || may("consume"),
        Action::Produce => may("produce"),
        Action::Consume(name) => may("consume") && name.as_deref().is_none_or(may_use),
    }
}
