//! A simulated machine that runs one bookie process after another, and the entries tests store.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all, try_join_all};
use geminga_bookie::{
    AddClass, AddError, AddStream, Admission, Answer, Bookie, BookieId, Entry, EntryFields,
    EntryId, LedgerId, OpenError, Options, Storage, testing,
};
use geminga_coord::simulated::Simulated;
use geminga_coord::{Metadata, MetadataError};
use geminga_shard::sim::{self, Disk, Host, Op, Process, Simulation};
use geminga_shard::{Budget, BufferPool, Slot, Task, time};

/// Far beyond what any test needs, so that one that waits in vain fails.
pub const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Runs a test on a new machine, under a few schedules.
pub fn scenario(test: impl AsyncFn(Machine)) {
    for seed in sim::seeds(4) {
        let simulation = Simulation::new(seed).time_limit(TIME_LIMIT);
        simulation.run(async { test(Machine::new()).await });
    }
}

pub async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        time::sleep(Duration::from_millis(20)).await;
    }
}

/// Lets the watermark be written and the background work finish.
pub async fn idle() {
    time::sleep(Duration::from_secs(3)).await;
}

/// Neighbouring numbers fall on different shards.
pub fn ledger(number: u64) -> LedgerId {
    LedgerId::new(number, Slot(number as u8))
}

pub fn ledgers(numbers: Range<u64>) -> Vec<LedgerId> {
    numbers.map(ledger).collect()
}

pub fn is_segment(path: &Path) -> bool {
    path.extension().is_some_and(|it| it == "segment")
}

/// An entry whose payload differs from that of every other.
pub fn entry(ledger: LedgerId, id: u64, bytes: usize) -> Entry {
    let fields = EntryFields {
        ledger,
        entry: EntryId(id),
        last_confirmed: id.checked_sub(1).map(EntryId),
        time_ms: 1000 + id,
        messages: 1,
        messages_total: id + 1,
        bytes_total: (id + 1) * bytes as u64,
    };
    let name = format!("<{ledger}:{id}>");
    let mut payload = name.repeat(bytes / name.len() + 1).into_bytes();
    payload.truncate(bytes);
    Entry::new(fields, payload.into())
}

pub async fn confirmed(stream: &AddStream, id: u64) -> Result<(), AddError> {
    let seen = id.checked_sub(1).map(EntryId);
    poll_fn(|cx| stream.poll_confirmed(cx, seen)).await?;
    Ok(())
}

/// Stands in for the ledgers' metadata: admits all but the closed ones, after a while.
#[derive(Default)]
pub struct Gate {
    pub closed: RefCell<BTreeSet<LedgerId>>,
    pub failure: RefCell<Option<MetadataError>>,
    pub delay: RefCell<Duration>,
}

impl Admission for Gate {
    fn admits(
        &self,
        ledger: LedgerId,
        _: BookieId,
    ) -> LocalBoxFuture<'static, Result<bool, MetadataError>> {
        let admitted = Ok(!self.closed.borrow().contains(&ledger));
        let answer = self.failure.borrow().clone().map_or(admitted, Err);
        let delay = time::sleep(*self.delay.borrow());
        delay.map(|()| answer).boxed_local()
    }
}

pub struct Machine {
    pub options: Options,
    pub metadata: Metadata,
    pub gate: Rc<Gate>,
    pub disk: Disk,
}

impl Machine {
    pub fn new() -> Self {
        Self {
            options: testing::options("/data", 1),
            metadata: Simulated::new().metadata(),
            gate: Rc::default(),
            disk: Host::current().disk(),
        }
    }

    pub fn with_separate_journal(mut self) -> Self {
        self.options.journal_dir = "/journal".into();
        self
    }

    pub fn launch(&self) -> (Process, Task<Result<Node, OpenError>>) {
        let process = Host::current().start();
        let (options, metadata) = (self.options.clone(), self.metadata.clone());
        let gate = self.gate.clone();
        let started = process.spawn(async move {
            let seeds = Storage::open(options, &metadata).await?;
            let ambiguous_tails = seeds[0].ambiguous_tails().to_vec();
            let mut bookies = Vec::new();
            for seed in seeds {
                bookies.push(seed.start(gate.clone()).await?);
            }
            Ok(Node {
                process,
                bookies,
                ambiguous_tails,
                pool: BufferPool::new(Budget::new(1 << 16)),
            })
        });
        (process, started)
    }

    pub async fn try_start(&self) -> Result<Node, String> {
        let (process, started) = self.launch();
        let started = started.await.map_err(|error| error.to_string());
        started.inspect_err(|_| process.kill())
    }

    pub async fn start(&self) -> Node {
        self.try_start().await.expect("the bookie starts")
    }

    /// Why the bookie does not start.
    pub async fn refusal(&self) -> String {
        self.try_start().await.err().expect("the start is refused")
    }

    /// The files with this extension, oldest first within a directory.
    pub fn files(&self, extension: &str) -> Vec<PathBuf> {
        let paths = self.disk.files().into_iter().map(|(path, _)| path);
        let wanted = |path: &PathBuf| path.extension().is_some_and(|it| it == extension);
        paths.filter(wanted).collect()
    }

    /// Counts disk operations from now on.
    pub fn count(&self, wanted: fn(Op, &Path) -> bool) -> impl Fn() -> u64 + use<> {
        let count = Rc::new(Cell::new(0));
        let counter = count.clone();
        let watch = self.disk.wait_for(move |op, path| {
            counter.update(|count| count + u64::from(wanted(op, path)));
            false
        });
        move || {
            let _kept = &watch;
            count.get()
        }
    }

    /// What all files take, apart from the reserve.
    pub fn stored_bytes(&self) -> u64 {
        let files = self.disk.files().into_iter();
        let reserves = files.filter(|(path, _)| path.ends_with("reserve"));
        self.disk.used_bytes() - reserves.map(|(_, bytes)| bytes).sum::<u64>()
    }
}

/// A running process, with a bookie for each shard.
#[derive(Clone)]
pub struct Node {
    pub process: Process,
    pub bookies: Vec<Bookie>,
    pub ambiguous_tails: Vec<PathBuf>,
    pub pool: BufferPool,
}

impl Node {
    pub fn bookie(&self, ledger: LedgerId) -> &Bookie {
        &self.bookies[usize::from(ledger.slot().shard(self.bookies.len()).0)]
    }

    pub async fn open(&self, ledger: LedgerId, class: AddClass) -> Result<AddStream, AddError> {
        self.bookie(ledger).open_adds(ledger, class).await
    }

    /// Stores the same ids in each ledger, interleaved, and waits after every eighth.
    pub async fn write(&self, ledgers: &[LedgerId], ids: Range<u64>, bytes: usize) {
        let opening = ledgers.iter().map(|&it| self.open(it, AddClass::Data));
        let streams = try_join_all(opening).await.unwrap();
        for id in ids.clone() {
            for (&ledger, stream) in ledgers.iter().zip(&streams) {
                stream.add(&entry(ledger, id, bytes)).unwrap();
            }
            if id % 8 == 7 || id + 1 == ids.end {
                for stream in &streams {
                    confirmed(stream, id).await.unwrap();
                }
            }
        }
    }

    pub async fn read(&self, ledger: LedgerId, first: u64, last: u64, bytes_max: usize) -> Answer {
        let (first, last) = (EntryId(first), EntryId(last));
        let bookie = self.bookie(ledger);
        let read = bookie.read(ledger, first, last, bytes_max, &self.pool, false);
        read.await
    }

    pub async fn read_one(&self, ledger: LedgerId, id: u64) -> Answer {
        self.read(ledger, id, id, 0).await
    }

    /// Checks that the ledgers hold what [`Node::write`] stored.
    pub async fn check(&self, ledgers: &[LedgerId], ids: Range<u64>, bytes: usize) {
        for &ledger in ledgers {
            let mut next = ids.start;
            while next < ids.end {
                let answer = self.read(ledger, next, ids.end - 1, 50_000).await;
                let Answer::Found(entries) = answer else {
                    panic!("entry {next} of ledger {ledger}: {answer:?}");
                };
                for found in entries {
                    assert!(found == entry(ledger, next, bytes), "{:?}", found.header);
                    next += 1;
                }
            }
            assert_eq!(next, ids.end);
        }
    }

    pub async fn delete(&self, ledgers: &[LedgerId]) {
        for (shard, bookie) in self.bookies.iter().enumerate() {
            let count = self.bookies.len();
            let is_own = |it: &LedgerId| usize::from(it.slot().shard(count).0) == shard;
            let own: Vec<_> = ledgers.iter().copied().filter(is_own).collect();
            bookie.delete(&own).await.unwrap();
        }
    }

    pub async fn stop(self) {
        join_all(self.bookies.iter().map(Bookie::stop)).await;
        let process = self.process;
        drop(self);
        until(|| process.tasks() == 0).await;
        process.kill();
    }

    pub fn cut_power(self) {
        Host::current().power_cut();
    }
}
