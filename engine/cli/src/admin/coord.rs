//! `geminga admin coord`.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::Value;
use ureq::http::Method;

use super::Node;
use super::names::encoded;
use crate::Trouble;
use crate::answer::{Answer, items, size};
use crate::table::cell;

const ROUTE: &str = "/geminga/v1/coord";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show the leader, each member's state, and how many more may fail
    ///
    /// It needs no quorum. Without one it says what is missing, and exits with 5.
    Status,
    /// Give a running node with the coord role a copy of the store, and then a vote
    ///
    /// That goes on if the command is interrupted.
    Add {
        /// The HOST:PORT of its peer port, as the other nodes reach it
        #[arg(value_parser = trimmed)]
        address: String,
    },
    /// Take a member out of the group, whether or not it runs
    ///
    /// It is refused if those that remain would have no quorum.
    Remove {
        /// Its id, or the HOST:PORT of its peer port
        #[arg(value_parser = trimmed)]
        member: String,
    },
}

fn trimmed(name: &str) -> Result<String, &'static str> {
    match name.trim() {
        "" => Err("it is empty"),
        name => Ok(name.to_owned()),
    }
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    let change =
        |method, name: &str| node.ask(method, &format!("{ROUTE}/members/{}", encoded(name)));
    let (answer, sentence) = match command {
        Command::Status => return Ok(status(&node.get(ROUTE)?)),
        // The node paces this, by holding each request for a while.
        Command::Add { address } => loop {
            match change(Method::PUT, &address)? {
                added if added["voter"] != false => break (added, format!("{address} votes.")),
                _ => writeln!(io::stderr(), "The store is still being copied.")?,
            }
        },
        Command::Remove { member } => {
            let removed = change(Method::DELETE, &member)?;
            let [id, address] = ["id", "address"].map(|it| cell(&removed[it]));
            (removed, format!("Removed {id}, at {address}."))
        }
    };
    // The change is made, whether or not the node can say what the group has become.
    let advice = node.get(ROUTE).ok().filter(|it| it["hasQuorum"] == true);
    let advice = advice.iter().flat_map(|it| [margin(it), reminder(it)]);
    Ok(Answer::new(&answer).lines([sentence].into_iter().chain(advice)))
}

fn voters(group: &Value) -> impl Iterator<Item = &Value> {
    items(&group["members"]).filter(|it| it["voter"] == true)
}

fn margin(group: &Value) -> String {
    match (group["canLose"].as_u64(), voters(group).count()) {
        (Some(count @ 1..), all) => format!("The group can lose {count} of its {all} voters."),
        _ => "The group cannot lose a voter.".to_owned(),
    }
}

/// A founder that names only itself would, once emptied, found a second group.
fn reminder(group: &Value) -> String {
    let addresses: Vec<_> = voters(group).map(|it| cell(&it["address"])).collect();
    let url = format!("coord://{}", addresses.join(","));
    format!("Before its next start, give every node --metadata {url}")
}

fn status(group: &Value) -> Answer {
    let columns = ["id", "address", "state", "votes", "term", "lag", "size"];
    let members = || items(&group["members"]);
    let row = |member: &Value| {
        let [id, address, state, votes, term, lag] =
            ["id", "address", "state", "voter", "term", "lag"].map(|it| member[it].clone());
        let size = size(&member["sizeBytes"]);
        [id, address, state, votes, term, lag, size]
    };
    let note = |it: &Value| format!("{}: {}", cell(&it["address"]), cell(&it["note"]));
    let notes = members().filter(|it| it["note"] != "").map(note);
    let answer = Answer::new(group).table(columns, members().map(row));
    if let Some(trouble) = group["trouble"].as_str() {
        let reason = format!("The metadata store has no quorum. {trouble}");
        let failure = Trouble::Unavailable.because(cell(&reason.into()));
        return answer.lines(notes).cut_short_by(Some(failure));
    }
    let (leader, margin) = (cell(&group["leaderAddress"]), margin(group));
    answer.lines(notes.chain([format!("{leader} leads. {margin}")]))
}
