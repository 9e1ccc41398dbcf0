//! Loads a cluster's metadata store with reads and compare-and-swaps, through the client that
//! nodes use.

mod client;
mod history;

use std::cell::{Cell, RefCell};
use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use futures::TryStreamExt;
use futures::future::join_all;
use geminga_coord::{Metadata, TXN_OPERATIONS_MAX, Txn};
use geminga_shard::Shards;
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Instant};
use indicatif::HumanCount;
use serde::Serialize;

use self::client::Client;
use self::history::{History, now_ns};
use crate::latency::{Latencies, Percentiles};
use crate::{interrupt, noise, on_first_shard, span, store};

/// Every run uses the same names, so whatever a killed one leaves, the next one deletes.
const PREFIX: &str = "/perf/keys/";

/// How many pairs of keys the clients of all runs share, under `--shared`.
const SHARED_PAIRS: usize = 64;

/// A value begins with the number that tells it from all others.
const HEAD_BYTES: u64 = 8;

/// Far above the store's usual records, and two fit any store's transaction.
const VALUE_BYTES_MAX: u64 = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// Clients at work, each with one request under way
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u16).range(1..=1000))]
    clients: u16,
    /// Rounds of a read and a commit that each client begins in a second [default: flat out]
    #[arg(long, value_name = "N")]
    rate: Option<NonZeroU32>,
    /// The size of a value
    #[arg(long, default_value = "100B")]
    size: ByteSize,
    /// Work for this long, or until Ctrl-C
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = span)]
    duration: Duration,
    /// Compete for the same keys, also with other runs, and leave them in the store
    #[arg(long)]
    shared: bool,
    /// Write each request and its answer to this new file, as lines of JSON
    #[arg(long, value_name = "FILE")]
    history: Option<PathBuf>,
    #[command(flatten)]
    store: store::Args,
}

#[derive(Serialize)]
pub struct Report {
    clients: u16,
    seconds: f64,
    reads_per_second: f64,
    writes_per_second: f64,
    read: Option<Percentiles>,
    /// Commits that were applied, and changed a key.
    write: Option<Percentiles>,
    /// Those that had only conditions, which held.
    comparison: Option<Percentiles>,
    rejection: Option<Percentiles>,
    unanswered_reads: u64,
    unknown_outcomes: u64,
}

#[derive(Default)]
struct Tally {
    read: Latencies,
    write: Latencies,
    comparison: Latencies,
    rejection: Latencies,
    unanswered_reads: u64,
    unknown_outcomes: u64,
}

struct Run {
    args: Args,
    metadata: Metadata,
    filler: Vec<u8>,
    history: Option<RefCell<History>>,
    tally: RefCell<Tally>,
    started: Cell<Instant>,
    /// Given on Ctrl-C, or once any client has failed.
    stop: Stop,
}

pub fn run(args: Args, shards: &Shards) -> Result<Report> {
    ensure!(
        (HEAD_BYTES..=VALUE_BYTES_MAX).contains(&args.size.0),
        "--size must be from 8B to 64KiB"
    );
    let stop = interrupt::watch()?;
    on_first_shard(shards, || measure(args, stop))
}

async fn measure(args: Args, stop: Stop) -> Result<Report> {
    let store = args.store.connect()?;
    // So that a wrong address leaves no file behind.
    store.metadata.list(PREFIX, None, 1).await?;
    let history = args.history.as_deref().map(History::create).transpose()?;
    let mut run = Run {
        metadata: store.metadata.clone(),
        filler: noise((args.size.0 - HEAD_BYTES) as usize),
        history: history.map(RefCell::new),
        tally: RefCell::default(),
        started: Cell::new(time::now()),
        args,
        stop,
    };
    let worked = run.work().await;
    let report = run.report();
    if let Some(history) = run.history.take() {
        history.into_inner().finish()?;
    }
    let deleted = match run.args.shared {
        true => Ok(()),
        false => delete_keys(&run.metadata).await,
    };
    worked?;
    deleted.with_context(|| format!("cannot delete the keys under {PREFIX}"))?;
    Ok(report)
}

async fn delete_keys(metadata: &Metadata) -> Result<()> {
    let mut pages = metadata.pages(PREFIX, TXN_OPERATIONS_MAX);
    while let Some(page) = pages.try_next().await? {
        if !page.is_empty() {
            let deletion = (page.into_iter()).fold(Txn::new(), |txn, (key, _)| txn.delete(key));
            metadata.settle(deletion).await?;
        }
    }
    Ok(())
}

impl Run {
    async fn work(&self) -> Result<()> {
        let clients = Client::hire(self).await?;
        self.started.set(time::now());
        // None is dropped half-way, or the history would lack a commit that may be applied.
        let working = clients.into_iter().map(|client| async move {
            let worked = client.work().await;
            worked.inspect_err(|_| self.stop.stop())
        });
        join_all(working).await.into_iter().collect()
    }

    /// Waits until a round is due, unless the run is over. At one rate, the rounds of every client
    /// on the machine begin together, so that their requests overlap however few they are.
    async fn next_round(&self) -> bool {
        if let Some(rate) = self.args.rate {
            let period_ns = (1_000_000_000 / u64::from(rate.get())).max(1);
            time::sleep(Duration::from_nanos(period_ns - now_ns() % period_ns)).await;
        }
        self.started.get().elapsed() < self.args.duration && !self.stop.is_stopped()
    }

    fn report(&self) -> Report {
        let (tally, seconds) = (self.tally.borrow(), self.started.get().elapsed());
        let (read, write) = (tally.read.percentiles(), tally.write.percentiles());
        let rate = |done: &Option<Percentiles>| {
            (done.as_ref()).map_or(0.0, |it| it.samples as f64 / seconds.as_secs_f64())
        };
        Report {
            clients: self.args.clients,
            seconds: seconds.as_secs_f64(),
            reads_per_second: rate(&read),
            writes_per_second: rate(&write),
            read,
            write,
            comparison: tally.comparison.percentiles(),
            rejection: tally.rejection.percentiles(),
            unanswered_reads: tally.unanswered_reads,
            unknown_outcomes: tally.unknown_outcomes,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{} reads and {} writes a second for {:.2} s, {} at a time",
            HumanCount(self.reads_per_second.round() as u64),
            HumanCount(self.writes_per_second.round() as u64),
            self.seconds,
            self.clients,
        )?;
        for (name, latency) in [
            ("reads", &self.read),
            ("writes", &self.write),
            ("commits that only compare", &self.comparison),
            ("rejected commits", &self.rejection),
        ] {
            if let Some(latency) = latency {
                writeln!(f, "  {} {name}: {latency}", HumanCount(latency.samples))?;
            }
        }
        if self.unanswered_reads + self.unknown_outcomes > 0 {
            writeln!(
                f,
                "  The store did not answer {} reads and {} commits",
                HumanCount(self.unanswered_reads),
                HumanCount(self.unknown_outcomes),
            )?;
        }
        Ok(())
    }
}
