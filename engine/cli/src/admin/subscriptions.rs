//! `geminga admin subscriptions`.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use geminga_netproto::client::MessageId;
use serde_json::{Value, json};
use ureq::http::Method;

use super::names::{Topic, encoded, topic_path};
use super::{Node, peek, stats};
use crate::answer::{Answer, members};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List a topic's subscriptions, with their backlogs
    List(Topic),
    /// Create a subscription, which keeps messages from then on
    Create {
        #[command(flatten)]
        named: Named,
        /// earliest, latest, or a message's LEDGER:ENTRY
        #[arg(long, default_value = "latest", value_name = "PLACE", value_parser = parse_id)]
        from: MessageId,
        /// Keep it in step with the topic's other clusters
        #[arg(long)]
        replicated: bool,
    },
    /// Show or set whether its progress moves it in the topic's other clusters too
    Replicated {
        #[command(flatten)]
        named: Named,
        /// true or false
        #[arg(action = clap::ArgAction::Set)]
        value: Option<bool>,
    },
    /// Move it, so that all before a place is acknowledged and all from there on is not
    Reset {
        #[command(flatten)]
        named: Named,
        /// earliest, latest, LEDGER:ENTRY, an age such as 90m, or a time such as 2026-01-31T12:00:00Z
        #[arg(long, value_name = "PLACE", value_parser = parse_place)]
        to: Place,
    },
    /// Acknowledge the oldest entries of its backlog
    Skip {
        #[command(flatten)]
        named: Named,
        /// How many
        #[arg(required_unless_present = "all")]
        count: Option<NonZeroU64>,
        /// The whole backlog
        #[arg(long, conflicts_with = "count")]
        all: bool,
    },
    /// Acknowledge all that is older than an age
    Expire {
        #[command(flatten)]
        named: Named,
        /// Such as 30s, 90m or 7d
        #[arg(long, value_name = "AGE", value_parser = parse_age)]
        older_than: Duration,
    },
    /// Show the oldest entries of its backlog, and leave them there
    Peek {
        #[command(flatten)]
        named: Named,
        /// How many entries
        #[arg(short = 'n', long, default_value = "1", value_name = "N")]
        count: NonZeroU64,
    },
    /// Delete it, and let go of its backlog
    Delete {
        #[command(flatten)]
        named: Named,
        /// Even if it has consumers
        #[arg(long)]
        force: bool,
    },
}

#[derive(clap::Args)]
pub(super) struct Named {
    #[command(flatten)]
    pub on: Topic,
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub subscription: String,
}

impl Named {
    /// Pulsar's routes take the name encoded twice.
    pub fn path(&self, rest: &str) -> String {
        let name = encoded(&encoded(&self.subscription));
        format!("{}/subscription/{name}{rest}", topic_path(&self.on.topic))
    }

    fn done(&self, what: &str) -> Answer {
        Answer::done(format!(
            "{what} the subscription {} of {}.",
            self.subscription, self.on.topic
        ))
    }
}

#[derive(Clone, Copy)]
pub(super) enum Place {
    Id(MessageId),
    Time(SystemTime),
}

fn parse_id(text: &str) -> Result<MessageId, &'static str> {
    let number = |text: &str| text.parse().ok().filter(|&it: &i64| it >= 0);
    let pair = |(ledger, entry)| {
        let (ledger, entry) = (number(ledger)?, number(entry)?);
        Some(MessageId { ledger, entry })
    };
    match text {
        "earliest" => Ok(MessageId::EARLIEST),
        "latest" => Ok(MessageId::LATEST),
        _ => {
            (text.split_once(':').and_then(pair)).ok_or("expected earliest, latest or LEDGER:ENTRY")
        }
    }
}

/// A bare 0 is refused too: as an age it drops the backlog, and as a time in Pulsar's routes it keeps all.
fn parse_age(text: &str) -> Result<Duration, &'static str> {
    let age = humantime::parse_duration(text).ok();
    age.filter(|_| text.contains(char::is_alphabetic))
        .ok_or("expected an age with its unit, such as 30s, 90m or 7d")
}

fn parse_place(text: &str) -> Result<Place, &'static str> {
    let ago = |age| SystemTime::now().checked_sub(age).unwrap_or(UNIX_EPOCH);
    let time = || humantime::parse_rfc3339(text).or_else(|_| parse_age(text).map(ago));
    (parse_id(text).map(Place::Id))
        .or_else(|_| time().map(Place::Time))
        .map_err(|_| "expected earliest, latest, LEDGER:ENTRY, an age such as 90m, or a UTC time such as 2026-01-31T12:00:00Z")
}

fn id_body(id: MessageId) -> Value {
    json!({ "ledgerId": id.ledger, "entryId": id.entry, "partitionIndex": -1 })
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    let post = |named: &Named, rest: &str| node.ask(Method::POST, &named.path(rest));
    Ok(match command {
        Command::List(Topic { topic }) => {
            let all = &stats::fetch(node, &topic)?["subscriptions"];
            Answer::new(all).table(stats::SUBSCRIPTION_COLUMNS, stats::subscription_rows(all))
        }
        Command::Create {
            named,
            from,
            replicated,
        } => {
            let path = named.path(&format!("?replicated={replicated}"));
            node.send(Method::PUT, &path, &id_body(from))?;
            named.done("Created")
        }
        Command::Replicated { named, value } => {
            let path = named.path("/replicatedSubscriptionStatus");
            let Some(wanted) = value else {
                let all = node.ask(Method::GET, &path)?;
                let parts = members(&all);
                let rows = parts.map(|(topic, status)| [json!(topic), status.clone()]);
                return Ok(Answer::new(&all).table(["topic", "replicated"], rows));
            };
            node.send(Method::POST, &path, &json!(wanted))?;
            named.done(if wanted {
                "Began replicating"
            } else {
                "Stopped replicating"
            })
        }
        Command::Reset { named, to } => {
            let to_time = |time_ms: u128| post(&named, &format!("/resetcursor/{time_ms}"));
            match to {
                // Only times and skips reach all the partitions of a topic.
                Place::Id(MessageId::EARLIEST) => to_time(0),
                Place::Id(MessageId::LATEST) => post(&named, "/skip_all"),
                Place::Id(id) => node.send(Method::POST, &named.path("/resetcursor"), &id_body(id)),
                Place::Time(time) => to_time(
                    time.duration_since(UNIX_EPOCH)
                        .unwrap_or_default()
                        .as_millis(),
                ),
            }?;
            named.done("Moved")
        }
        Command::Skip { named, count, .. } => {
            post(
                &named,
                &count.map_or("/skip_all".to_owned(), |it| format!("/skip/{it}")),
            )?;
            named.done("Skipped messages on")
        }
        Command::Expire { named, older_than } => {
            let seconds = older_than.as_secs_f64().ceil() as i64;
            post(&named, &format!("/expireMessages/{seconds}"))?;
            named.done("Expired messages on")
        }
        Command::Peek { named, count } => peek::run(node, &named, count.get())?,
        Command::Delete { named, force } => {
            node.ask(Method::DELETE, &named.path(&format!("?force={force}")))?;
            named.done("Deleted")
        }
    })
}
