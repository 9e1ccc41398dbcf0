//! `geminga perf`: a probe of what a disk can do, and a load generator for any Pulsar broker.

mod disk;
mod fleet;
mod latency;
mod load;

use std::fmt::Display;
use std::io::Write;
use std::ops::RangeInclusive;

use anyhow::{Context, ensure};
use geminga_shard::{Shards, ShardsConfig, allowed_cpus, random};
use serde::Serialize;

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
}

#[derive(clap::Subcommand)]
enum Tool {
    /// Measure the sync latency and the bandwidth of a directory's disk
    Disk(disk::Args),
    /// Create very many idle topics, or check that a sample of them is served
    Fleet(fleet::Args),
    /// Publish and consume against a broker, and check that every message arrives
    Run(Box<load::Args>),
}

/// Room for the disk probe's largest write.
const IO_MEMORY_BYTES: usize = 4 << 20;

/// Prints the result. A run that was cut short or failed its checks is then an error too.
pub fn run(args: Args) -> anyhow::Result<()> {
    let shards = Shards::start(ShardsConfig {
        cpus: choose_cpus(&args.cpus)?,
        io_memory_bytes: IO_MEMORY_BYTES,
    })?;
    let result = match args.tool {
        Tool::Disk(disk) => disk::run(disk, &shards).and_then(|report| print(&report, args.json)),
        Tool::Fleet(fleet) => fleet::run(fleet, &shards).and_then(|it| print(&it, args.json)),
        Tool::Run(load) => load::run(*load, &shards, !args.cpus.is_empty()).and_then(|report| {
            print(&report, args.json)?;
            report.into_result()
        }),
    };
    shards.join();
    result
}

fn cpu_range(text: &str) -> Result<RangeInclusive<usize>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a CPU number or a range such as 4-7".into()),
    }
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

/// Bytes that no layer below can compress or skip.
fn noise(len: usize) -> Vec<u8> {
    let words = std::iter::repeat_with(|| random::u64().to_le_bytes());
    words.flatten().take(len).collect()
}
