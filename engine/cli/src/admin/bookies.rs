//! `geminga admin bookies`.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use ureq::http::Method;

use super::Node;
use super::names::encoded;
use crate::answer::{Answer, items, size};
use crate::table::cell;

const ROUTE: &str = "/geminga/v1/bookies";

const POLL_MIN: Duration = Duration::from_secs(1);

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show each bookie's state and ledgers, and how many ledgers await repair
    List,
    /// Keep new ledgers off a bookie
    ReadOnly(Named),
    /// Give a bookie new ledgers again, and call off its decommissioning
    Writable(Named),
    /// Move a bookie's ledgers to others, and wait until it has none
    ///
    /// If the bookie is down, this declares its data lost. The move goes on if the command is
    /// interrupted.
    Decommission(Named),
}

#[derive(clap::Args)]
pub(super) struct Named {
    /// Its id, or the HOST:PORT of its peer port
    bookie: String,
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    let order = |method, Named { bookie }, order| -> Result<Value> {
        let bookie = encoded(bookie.trim());
        Ok(node.ask(method, &format!("{ROUTE}/{bookie}/{order}"))?["id"].take())
    };
    let (id, outcome) = match command {
        Command::List => return Ok(list(&node.get(ROUTE)?)),
        Command::ReadOnly(named) => (order(Method::PUT, named, "read-only")?, "is read-only"),
        Command::Writable(named) => (order(Method::DELETE, named, "read-only")?, "is writable"),
        Command::Decommission(named) => {
            let id = order(Method::PUT, named, "decommission")?;
            follow_decommissioning(node, &id)?;
            (id, "holds no ledgers, and can be stopped for good")
        }
    };
    Ok(Answer::new(&json!({ "id": id })).line(&format!("Bookie {} {outcome}.", cell(&id))))
}

fn list(census: &Value) -> Answer {
    let columns = [
        "id",
        "address",
        "rack",
        "state",
        "free",
        "ledgers",
        "incomplete",
    ];
    let mut bookies: Vec<_> = items(&census["bookies"]).collect();
    bookies.sort_by_key(|it| it["address"].as_str());
    let row = |bookie: &Value| {
        let [id, address, rack, state, ledgers, incomplete] = [
            "id",
            "address",
            "rack",
            "state",
            "ledgers",
            "incompleteLedgers",
        ]
        .map(|it| bookie[it].clone());
        [
            id,
            address,
            rack,
            state,
            size(&bookie["freeBytes"]),
            ledgers,
            incomplete,
        ]
    };
    let [all, under] = ["ledgers", "underReplicatedLedgers"].map(|it| cell(&census[it]));
    Answer::new(census)
        .table(columns, bookies.into_iter().map(row))
        .line(&format!("Under-replicated: {under} of {all} ledgers"))
}

/// Progress goes to standard error.
fn follow_decommissioning(node: &Node, id: &Value) -> Result<()> {
    let (mut most, mut shown) = (0, None);
    loop {
        let asked = Instant::now();
        let census = node.get(ROUTE)?;
        let Some(bookie) = items(&census["bookies"]).find(|it| it["id"] == *id) else {
            return Ok(());
        };
        if let Some("writable" | "read-only" | "full") = bookie["state"].as_str() {
            bail!("the decommissioning has been called off");
        }
        let left = bookie["ledgers"].as_u64().unwrap_or_default();
        most = most.max(left);
        if shown.replace(left) != Some(left) {
            writeln!(io::stderr(), "{left} of {most} ledgers are left to move")?;
        }
        if left == 0 {
            return Ok(());
        }
        // A large cluster is kept busy counting for a fifth of the time at most.
        std::thread::sleep(POLL_MIN.max(4 * asked.elapsed()));
    }
}
