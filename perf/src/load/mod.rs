//! The load generator. Each CPU runs one worker on its share of the partitions, while the calling
//! thread shows progress and watches for Ctrl-C.

mod args;
mod arrivals;
mod clients;
mod publisher;
mod report;
mod subscriber;
#[cfg(test)]
mod tests;
mod topics;
mod window;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::{Either, join_all};
use geminga_shard::sync::Stop;
use geminga_shard::{ShardId, Shards};
use indicatif::{HumanCount, ProgressBar};

pub use args::Args;
pub use report::Figures;
use report::{Report, Tally};
use window::Cues;

use crate::{interrupt, on_first_shard};

/// How soon the end of a run, or Ctrl-C, is noticed. Figures never depend on it.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(1);

/// What all the workers of one run share.
struct Run {
    args: Args,
    /// Ends the run early: on Ctrl-C, or once any worker has failed.
    abort: Stop,
    cues: Cues,
    /// Messages so far, warm-up included.
    confirmed: AtomicU64,
    received: AtomicU64,
}

impl Run {
    fn new(args: Args) -> Arc<Self> {
        Arc::new(Self {
            args,
            abort: Stop::new(),
            cues: Cues::default(),
            confirmed: AtomicU64::new(0),
            received: AtomicU64::new(0),
        })
    }

    /// The output of `work`, or `None` if the run is aborted first.
    async fn unless_aborted<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        match futures::future::select(self.abort.wait(), std::pin::pin!(work)).await {
            Either::Left(_) => None,
            Either::Right((output, _)) => Some(output),
        }
    }
}

pub fn run(args: Args, shards: &Shards) -> anyhow::Result<Report> {
    args.validate()?;
    topics::create(&args)?;
    let run = Run::new(args);
    let asking = run.clone();
    let partitions = on_first_shard(shards, async move || topics::partitions(&asking.args).await)?;

    let interrupted = interrupt::watch()?;
    if run.args.cued {
        window::follow_standard_input(run.clone());
    }
    let count = shards.count().min(partitions.len());
    let partitions = Arc::<[String]>::from(partitions);
    let mut workers = join_all((0..count).map(|index| {
        let (run, partitions) = (run.clone(), partitions.clone());
        shards.spawn_on(ShardId(index as u16), move || {
            worker::work(run, partitions, index, count)
        })
    }));

    let mut progress = Progress::new();
    let tallies = loop {
        if let Some(tallies) = (&mut workers).now_or_never() {
            break tallies;
        }
        if interrupted.is_stopped() {
            run.abort.stop();
        }
        progress.show(&run);
        std::thread::sleep(WATCH_INTERVAL);
    };
    progress.bar.finish_and_clear();
    let tally = tallies.into_iter().fold(Tally::default(), Tally::merge);
    Ok(Report::new(&run, partitions.len(), tally))
}

/// One line on standard error: redrawn on a terminal, and otherwise repeated.
struct Progress {
    bar: ProgressBar,
    started: Instant,
    shown: Instant,
    counts: [u64; 2],
}

impl Progress {
    fn new() -> Self {
        Self {
            bar: ProgressBar::new_spinner(),
            started: Instant::now(),
            shown: Instant::now(),
            counts: [0; 2],
        }
    }

    fn show(&mut self, run: &Run) {
        let interval = self.shown.elapsed();
        if interval < PROGRESS_INTERVAL {
            return;
        }
        self.shown += interval;
        let mut line = format!("{:>4.0} s", self.started.elapsed().as_secs_f64());
        let counters = [("confirmed", &run.confirmed), ("received", &run.received)];
        for ((name, counter), shown) in counters.into_iter().zip(&mut self.counts) {
            let count = counter.load(Ordering::Relaxed);
            let rate = (count - std::mem::replace(shown, count)) as f64 / interval.as_secs_f64();
            if count > 0 {
                line += &format!(
                    "   {name} {} ({}/s)",
                    HumanCount(count),
                    HumanCount(rate as u64)
                );
            }
        }
        if self.bar.is_hidden() {
            interrupt::note(line);
        } else {
            self.bar.set_message(line);
        }
    }
}
