//! `geminga admin ledgers`.

use anyhow::Result;
use ureq::http::Method;

use super::Node;
use crate::answer::Answer;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Let a ledger that cannot be recovered close, at the risk of losing its last messages
    ///
    /// Use it only when the bookies that its recovery waits for are gone for good.
    ForceClose {
        /// Its id, from the error of the topic that does not load
        ledger: u64,
    },
}

pub(super) fn run(node: &Node, command: Command) -> Result<Answer> {
    let Command::ForceClose { ledger } = command;
    let path = format!("/geminga/v1/ledgers/{ledger}/force-close");
    let line = format!("Ledger {ledger} will close when its topic is next loaded.");
    Ok(Answer::new(&node.ask(Method::PUT, &path)?).line(&line))
}
