//! The `geminga` command line.

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use geminga::config::{Config, Flags, reference};
use geminga::server;

/// glibc's allocator cannot reuse page-aligned buffers, and scatters the state of a topic.
#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(version, about, args_override_self = true)]
struct CommandLine {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a broker, its storage and its metadata store in one process
    Standalone(Box<Flags>),
    /// Run a node of a cluster, with any of the broker, bookie and coord roles, or a proxy
    Node(Box<Flags>),
    /// Check that this machine suits a server with these flags, and say what to change
    Doctor(Box<geminga::doctor::Args>),
    /// Look after a running cluster
    Admin(geminga_cli::AdminArgs),
    /// Back up or restore the metadata, or move it to another store
    Metadata(geminga::metadata::Args),
    /// Measure a disk, or a server that speaks Pulsar's protocol
    Perf(geminga_perf::Args),
    /// Publish messages to a topic
    Produce(geminga_cli::ProduceArgs),
    /// Print a topic's messages
    Consume(geminga_cli::ConsumeArgs),
    /// Make keys and tokens, and check tokens
    Token(geminga_cli::TokenArgs),
    /// Show or check a stopped node's storage
    Inspect(geminga_cli::InspectArgs),
    /// Move a stopped node's journal to another directory or device
    MoveJournal(geminga_cli::MoveJournalArgs),
    /// List every setting of a server, with its default and its meaning
    Settings,
    /// Print the script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

fn run(command: Command) -> anyhow::Result<()> {
    let is_for_clients =
        |name: &OsString| geminga_cli::VARIABLES.iter().any(|listed| name == *listed);
    let variables = std::env::vars_os().filter(|(name, _)| !is_for_clients(name));
    // A server and `perf` choose for themselves. The other commands gain nothing from io_uring,
    // and must work where it is denied.
    geminga_shard::Io::Epoll.choose();
    match command {
        Command::Standalone(flags) => server::run_standalone(Config::load(&flags, variables)?),
        Command::Node(flags) => server::run_node(Config::load(&flags, variables)?),
        Command::Doctor(args) => geminga::doctor::run(&args, variables, print),
        Command::Admin(args) => geminga_cli::admin(args),
        Command::Metadata(args) => geminga::metadata::run(args, variables),
        Command::Perf(args) => geminga_perf::run(args),
        Command::Produce(args) => geminga_cli::produce(args),
        Command::Consume(args) => geminga_cli::consume(args),
        Command::Token(args) => geminga_cli::token(args),
        Command::Inspect(args) => geminga_cli::inspect(args),
        Command::MoveJournal(args) => geminga_cli::move_journal(args),
        Command::Settings => print(&reference()?),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut CommandLine::command(), "geminga", &mut script);
            print(str::from_utf8(&script)?)
        }
    }
}

/// A reader such as `head` may leave early.
fn print(text: &str) -> anyhow::Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn main() -> ExitCode {
    match run(CommandLine::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // Supervisors often show only the last line. So a shard that is still running may log
            // nothing after this one, and it is one line whatever a path or a cause holds.
            std::mem::forget(std::io::stderr().lock());
            eprintln!("error: {}", format!("{error:#}").replace('\n', "\\n"));
            geminga_cli::exit_code(&error).into()
        }
    }
}
