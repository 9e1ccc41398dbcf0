//! `geminga admin resource-groups`.

use anyhow::{Result, bail};
use bytesize::ByteSize;
use geminga_broker::Policy;
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::level::Place;
use super::names::encoded;
use crate::Trouble;
use crate::answer::{Answer, items, size};
use crate::table::cell;

const ROUTE: &str = "/admin/v2/resourcegroups";

/// In the order of [`Group`]'s flags.
const FIELDS: [&str; 4] = [
    "publishRateInMsgs",
    "publishRateInBytes",
    "dispatchRateInMsgs",
    "dispatchRateInBytes",
];

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List the groups, with their rates
    List,
    /// Show one group's rates
    Get { name: String },
    /// Create a group. A rate that is left out has no limit
    Create(Group),
    /// Change a group. A rate that is left out stays, and 0 lifts one
    Update(Group),
    /// Delete a group that nothing is in
    Delete { name: String },
    /// Put a tenant, with all its namespaces, or one namespace in a group
    Assign {
        name: String,
        #[command(flatten)]
        place: Place,
    },
    /// Take a tenant or a namespace out of its group
    Unassign(Place),
}

#[derive(clap::Args)]
pub(super) struct Group {
    name: String,
    /// Messages a second that its members may publish together, over all brokers
    #[arg(long, value_name = "N")]
    publish_messages: Option<u32>,
    /// Likewise in bytes a second, such as 10MiB
    #[arg(long, value_name = "SIZE")]
    publish_bytes: Option<ByteSize>,
    /// Messages a second that their consumers may be sent
    #[arg(long, value_name = "N")]
    dispatch_messages: Option<u32>,
    /// Likewise in bytes a second
    #[arg(long, value_name = "SIZE")]
    dispatch_bytes: Option<ByteSize>,
}

impl Group {
    fn write(&self, node: &Node) -> Result<()> {
        let rates = [
            self.publish_messages.map(u64::from),
            self.publish_bytes.map(|size| size.0),
            self.dispatch_messages.map(u64::from),
            self.dispatch_bytes.map(|size| size.0),
        ];
        let given =
            (FIELDS.into_iter().zip(rates)).filter_map(|(field, rate)| Some((field, rate?)));
        node.send(Method::PUT, &path(&self.name), &given.collect())
            .map(drop)
    }
}

fn path(name: &str) -> String {
    format!("{ROUTE}/{}", encoded(name))
}

fn membership() -> &'static Policy {
    Policy::named("resourcegroup").expect("the table has it")
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    Ok(match command {
        Command::List => {
            let (names, mut groups) = (node.get(ROUTE)?, Vec::new());
            for name in items(&names).filter_map(Value::as_str) {
                groups.push((name, node.get(&path(name))?));
            }
            table(Answer::new(&groups.iter().cloned().collect()), &groups)
        }
        Command::Get { name } => {
            let group = node.get(&path(&name))?;
            table(Answer::new(&group), &[(&name, group)])
        }
        // One route does both, and a slip in the name would otherwise pass unseen.
        Command::Create(group) => {
            let name = &group.name;
            match node.get(&path(name)) {
                Ok(_) => bail!(Trouble::Conflict.because(format!("the group {name:?} exists"))),
                Err(error) if Trouble::of(&error) == Some(Trouble::Missing) => group.write(node)?,
                Err(error) => return Err(error),
            }
            Answer::done(format!("Created the resource group {name}."))
        }
        Command::Update(group) => {
            node.get(&path(&group.name))?;
            group.write(node)?;
            Answer::done(format!("Changed the resource group {}.", group.name))
        }
        Command::Delete { name } => {
            node.ask(Method::DELETE, &path(&name))?;
            Answer::done(format!("Deleted the resource group {name}."))
        }
        Command::Assign { name, place } => {
            let level = place.level();
            let path = format!("{}/{}", level.path(membership())?, encoded(&name));
            node.ask(Method::POST, &path)?;
            Answer::done(format!("Put the {} in the group {name}.", level.kind()))
        }
        Command::Unassign(place) => {
            let level = place.level();
            node.ask(Method::DELETE, &level.path(membership())?)?;
            Answer::done(format!("The {} has no group of its own now.", level.kind()))
        }
    })
}

fn table(answer: Answer, groups: &[(&str, Value)]) -> Answer {
    let row = |(name, group): &(&str, Value)| {
        let rate = |field: &str, show: fn(&Value) -> Value| match group[field].as_u64() {
            Some(1..) => json!(format!("{}/s", cell(&show(&group[field])))),
            _ => Value::Null,
        };
        [
            json!(name),
            rate(FIELDS[0], Value::clone),
            rate(FIELDS[1], size),
            rate(FIELDS[2], Value::clone),
            rate(FIELDS[3], size),
        ]
    };
    let columns = [
        "group",
        "publish_messages",
        "publish_bytes",
        "dispatch_messages",
        "dispatch_bytes",
    ];
    answer.table(columns, groups.iter().map(row))
}
