//! Loads the ledger layer alone: the client that brokers use, against a cluster's bookies.

mod args;
mod cluster;
mod feeder;
mod report;
mod scratch;

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use futures::executor::block_on;
use futures::future::{Either, join_all, select};
use futures::stream::{self, FuturesUnordered};
use futures::{StreamExt, TryStreamExt};
use geminga_ledger_client::{Ledgers, Quorum};
use geminga_shard::sync::Stop;
use geminga_shard::{ShardId, Shards, Slot, time};

pub use self::args::Args;
use self::cluster::Cluster;
use self::feeder::Load;
use self::report::{Report, Swept, Tally};
use self::scratch::Scratch;
use crate::{interrupt, noise, on_first_shard, print, stored_bytes};

/// A run ends early once it could have filled this part of the fullest bookie's free space.
const FREE_SPACE_DIVISOR: u64 = 4;

const LEDGERS_READ_AT_ONCE: usize = 8;

/// What the CPUs of one run share.
struct Run {
    args: Arc<Args>,
    quorum: Quorum,
    cluster: Cluster,
    scratch: Scratch,
    /// What the disks allow each ledger, warm-up included.
    entries_max: u64,
    /// Given on Ctrl-C, or once any CPU has failed.
    abort: Stop,
}

pub fn run(args: Args, shards: &Shards, json: bool) -> Result<()> {
    let (quorum, args) = (args.validate()?, Arc::new(args));
    let joining = args.clone();
    let (cluster, _store, swept) = on_first_shard(shards, async move || {
        let (cluster, store) = Cluster::join(&joining.store).await?;
        let deleted_ledgers = scratch::sweep(&cluster.metadata, &cluster.ledgers(quorum)).await?;
        anyhow::Ok((cluster, store, Swept { deleted_ledgers }))
    })?;
    if args.clean_up {
        return print(&swept, json);
    }
    if swept.deleted_ledgers > 0 {
        interrupt::note(&swept);
    }
    let bytes_max = cluster.room_for(quorum)? / FREE_SPACE_DIVISOR;
    let entries_max = bytes_max / stored_bytes(args.size.0) / u64::from(args.ledgers);
    ensure!(
        entries_max > 0,
        "the bookies have too little free space for these --ledgers and --size"
    );

    let metadata = cluster.metadata.clone();
    let run = Arc::new(Run {
        scratch: on_first_shard(shards, || Scratch::begin(metadata))?,
        abort: interrupt::watch()?,
        entries_max,
        args,
        quorum,
        cluster,
    });
    let count = shards.count().min(run.args.ledgers as usize);
    let tallies = block_on(join_all((0..count).map(|index| {
        let run = run.clone();
        let work = async move || run.work(index, count).await;
        shards.spawn_on(ShardId(index as u16), work)
    })));
    let tally = tallies.into_iter().fold(Tally::default(), Tally::merge);
    let mut report = Report::new(&run.args, tally);
    if run.abort.is_stopped() {
        (report.failure).get_or_insert_with(|| "interrupted before the end".to_owned());
    }

    let (cluster, scratch) = (run.cluster.clone(), run.scratch.clone());
    let end = async move || scratch.end(&cluster.ledgers(quorum)).await;
    if let Err(error) = on_first_shard(shards, end) {
        let before = report.failure.map_or(String::new(), |it| it + "; ");
        report.failure = Some(format!(
            "{before}cannot delete the ledgers, which --clean-up or the next run will do: {error:#}"
        ));
    }
    print(&report, json)?;
    report.failure.map_or(Ok(()), |it| Err(anyhow!(it)))
}

impl Run {
    /// Works on every `count`th ledger, from the one at `index`.
    async fn work(&self, index: usize, count: usize) -> Tally {
        let (ledgers, tally) = (self.cluster.ledgers(self.quorum), RefCell::default());
        let places = (index as u64..self.args.ledgers.into()).step_by(count);
        let outcome = {
            let work = pin!(self.write_and_read(&ledgers, places, &tally));
            match select(self.abort.wait(), work).await {
                Either::Left(_) => Ok(()),
                Either::Right((outcome, _)) => outcome,
            }
        };
        let mut tally: Tally = tally.take();
        tally.events = ledgers.counters().snapshot().into_keys().collect();
        if let Err(error) = outcome {
            tally.failure = Some(format!("{error:#}"));
            self.abort.stop();
        }
        tally
    }

    async fn write_and_read(
        &self,
        ledgers: &Ledgers,
        places: impl Iterator<Item = u64>,
        tally: &RefCell<Tally>,
    ) -> Result<()> {
        // Consecutive slots spread the ledgers evenly over each bookie's shards.
        let create = async |place| {
            let writer = self.scratch.create(ledgers, Slot(place as u8)).await;
            anyhow::Ok((writer.context("cannot create a ledger")?, place))
        };
        let creating = stream::iter(places).map(&create);
        let creating = creating.buffer_unordered(scratch::CHANGES_AT_ONCE);
        let writers: Vec<_> = creating.try_collect().await?;

        let from_unix_ms = time::wall_ms() + self.args.warm_up.as_millis() as u64;
        tally.borrow_mut().measured_from_unix_ms = Some(from_unix_ms);
        let load = &Load {
            entries_max: self.entries_max,
            args: &self.args,
            payload: noise(self.args.size.0 as usize).into(),
            started: time::now(),
            tally,
        };
        let writing = writers.into_iter().map(|(it, place)| load.write(it, place));
        let writing: FuturesUnordered<_> = writing.collect();
        let written: Vec<_> = writing.try_collect().await?;

        let (pool, began) = (cluster::pool(), time::now());
        let reading = stream::iter(written).map(|it| load.read_back(ledgers, it, &pool));
        let reading = reading.buffer_unordered(LEDGERS_READ_AT_ONCE);
        let read: Result<()> = reading.try_collect().await;
        tally.borrow_mut().reading = began.elapsed();
        read.context("a confirmed entry does not read back")
    }
}
