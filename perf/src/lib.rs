//! `geminga perf`: a probe of what a disk can do, load generators for any Pulsar broker, for our
//! bookies and for the metadata store, and the quorum tuner.

mod alarm;
mod disk;
mod fleet;
mod interrupt;
mod latency;
mod ledger;
mod load;
mod metadata;
mod quorum;
mod store;
mod transactions;

use std::fmt::Display;
use std::io::Write;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use geminga_shard::{Io, ShardId, Shards, ShardsConfig, allowed_cpus, random};
use serde::Serialize;

pub use self::disk::time_small_writes;
pub use self::latency::Percentiles;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    tool: Tool,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// The CPUs to take for itself, such as 1 or 4-7,12 [default: shares the last one allowed]
    #[arg(long, global = true, value_name = "LIST", value_delimiter = ',', value_parser = cpu_range)]
    cpus: Vec<RangeInclusive<usize>>,
    /// Either uring or epoll [default: GEMINGA_IO, or else uring where that is allowed]
    #[arg(long, global = true, value_name = "NAME")]
    io: Option<Io>,
}

#[derive(clap::Subcommand)]
enum Tool {
    /// Measure the sync latency and the bandwidth of a directory's disk, and write a profile for it
    Disk(disk::Args),
    /// Create very many idle topics, or check that a sample of them is served
    Fleet(Box<fleet::Args>),
    /// Publish and consume against a broker, and check that every message arrives
    Run(Box<load::Args>),
    /// Consume, publish and commit in transactions, and check that every message arrives once
    Transactions(Box<transactions::Args>),
    /// Write ledgers straight to a cluster's bookies, with no broker, and read them back
    Ledger(Box<ledger::Args>),
    /// Read and compare-and-swap keys in a cluster's metadata store, and time that
    Metadata(Box<metadata::Args>),
    /// Measure ensembles and quorums on a running cluster, and recommend one
    Quorum(Box<quorum::Args>),
}

/// Prints the result. A run that was cut short or failed its checks is then an error too.
pub fn run(args: Args) -> anyhow::Result<()> {
    args.io.map_or_else(default_io, Ok)?.choose();
    let start = match args.cpus.is_empty() && !matches!(args.tool, Tool::Disk(_)) {
        true => Shards::start_on_shared_cpus,
        false => Shards::start,
    };
    let shards = start(ShardsConfig {
        cpus: choose_cpus(&args.cpus)?,
        io_memory_bytes: match args.tool {
            Tool::Disk(_) => disk::IO_MEMORY_BYTES,
            _ => 0,
        },
    })?;
    let result = match args.tool {
        Tool::Disk(disk) => disk::run(disk, &shards).and_then(|report| print(&report, args.json)),
        Tool::Fleet(fleet) => fleet::run(*fleet, &shards).and_then(|it| print(&it, args.json)),
        Tool::Run(load) => load.with_credentials().and_then(|load| {
            let report = load::run(load, &shards)?;
            print(&report, args.json)?;
            report.into_result()
        }),
        Tool::Transactions(load) => {
            transactions::run(*load, &shards).and_then(|it| print(&it, args.json))
        }
        Tool::Ledger(ledger) => ledger::run(*ledger, &shards, args.json),
        Tool::Metadata(load) => metadata::run(*load, &shards).and_then(|it| print(&it, args.json)),
        Tool::Quorum(quorum) => quorum::run(*quorum, &shards, args.json),
    };
    shards.join();
    result
}

/// The server's own variable comes first, so that a tool in its container measures what it uses.
fn default_io() -> anyhow::Result<Io> {
    let variable = std::env::var_os("GEMINGA_IO").unwrap_or_default();
    match variable.to_string_lossy().trim() {
        "" if Io::Uring.check().is_ok() => Ok(Io::Uring),
        "" => {
            eprintln!("note: io_uring cannot be used here, so this runs on the slower epoll");
            Ok(Io::Epoll)
        }
        name => (name.parse()).map_err(|why| anyhow!("bad value {name:?} for GEMINGA_IO: {why}")),
    }
}

fn cpu_range(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a CPU number or a range such as 4-7".into()),
    }
}

/// A length of time that is above zero, and short enough not to overflow the clock.
pub fn span(text: &str) -> Result<Duration, String> {
    let time = Some(span_or_zero(text)?).filter(|time| !time.is_zero());
    time.ok_or_else(|| "it must be above zero".into())
}

fn span_or_zero(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    match humantime::parse_duration(text) {
        Ok(time) if time > YEAR => Err("that is over a year".into()),
        parsed => parsed.map_err(|error| error.to_string()),
    }
}

fn on_first_shard<F>(shards: &Shards, make: impl FnOnce() -> F + Send + 'static) -> F::Output
where
    F: Future<Output: Send> + 'static,
{
    futures::executor::block_on(shards.spawn_on(ShardId(0), make))
}

fn choose_cpus(ranges: &[RangeInclusive<usize>]) -> anyhow::Result<Vec<usize>> {
    let allowed = allowed_cpus();
    let mut cpus = Vec::new();
    for cpu in ranges.iter().cloned().flatten() {
        ensure!(
            allowed.contains(&cpu),
            "--cpus names CPU {cpu}, but this process may use only {allowed:?}"
        );
        cpus.push(cpu);
    }
    if cpus.is_empty() {
        cpus.extend(allowed.last());
    }
    Ok(cpus)
}

fn print(report: &(impl Display + Serialize), json: bool) -> anyhow::Result<()> {
    let text = if json {
        serde_json::to_string_pretty(report)?
    } else {
        report.to_string()
    };
    writeln!(std::io::stdout(), "{}", text.trim_end()).context("cannot print the result")
}

/// About the most disk that one copy of a message takes. A small one is mostly headers.
fn stored_bytes(payload_bytes: u64) -> u64 {
    payload_bytes + 2 * geminga_bookie::EntryHeader::BYTES as u64
}

/// Bytes that no layer below can compress or skip.
fn noise(len: usize) -> Vec<u8> {
    let words = std::iter::repeat_with(|| random::u64().to_le_bytes());
    words.flatten().take(len).collect()
}
