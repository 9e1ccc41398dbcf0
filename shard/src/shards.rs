//! The set of executors that make up one server process, and how work is placed on them.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use crate::Stalls;
use crate::backend::Either;
use crate::real::{Io, StartError, Threads};
use crate::sim::{self, ProcessId};
use crate::task::{Task, reporting};

/// One executor of this process, numbered from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId(pub u16);

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A unit of placement that, unlike a shard, means the same whatever the number of cores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub u8);

impl Slot {
    /// The shard that serves this slot in a process with `count` shards.
    pub fn shard(self, count: usize) -> ShardId {
        ShardId((usize::from(self.0) % count) as u16)
    }
}

/// The result of a task on another shard. It can be awaited on any thread.
pub type Remote<T> = Task<T>;

#[derive(Clone, Debug)]
pub struct ShardsConfig {
    /// One shard is pinned to each. A CPU may appear more than once.
    pub cpus: Vec<usize>,
    /// Direct-I/O buffers that one shard may have in flight without taking page faults.
    pub io_memory_bytes: usize,
}

/// A handle on all the shards of a process. A panic on any of them aborts the process.
#[derive(Clone)]
pub struct Shards {
    count: usize,
    executors: Arc<Either<Threads, ProcessId>>,
}

impl Shards {
    pub fn start(config: ShardsConfig) -> Result<Shards, StartError> {
        Shards::start_on(Io::chosen(), config)
    }

    /// The same, whichever [`Io`] was chosen.
    pub fn start_on(io: Io, config: ShardsConfig) -> Result<Shards, StartError> {
        Shards::start_with(io, config, true)
    }

    /// Shards that sleep as soon as they have no work, since other programs need their CPUs.
    pub fn start_on_shared_cpus(config: ShardsConfig) -> Result<Shards, StartError> {
        Shards::start_with(Io::chosen(), config, false)
    }

    fn start_with(io: Io, config: ShardsConfig, may_spin: bool) -> Result<Shards, StartError> {
        let executors = Arc::new(Either::Real(Threads::start(io, &config, may_spin)?));
        Ok(Shards {
            count: config.cpus.len(),
            executors,
        })
    }

    /// Shards whose tasks all belong to the current simulated process.
    pub fn simulated(count: usize) -> Shards {
        let executors = Arc::new(Either::Simulated(sim::world().process()));
        Shards { count, executors }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// It does not ask the shard, so it answers during a stall too.
    pub fn stalls(&self, shard: ShardId) -> Stalls {
        match &*self.executors {
            Either::Real(threads) => threads.stalls(shard),
            Either::Simulated(_) => Stalls::default(),
        }
    }

    /// Calls `make` on a shard and runs the future it returns there. This is for starting and
    /// controlling things: requests are not bounded, so a stream of work belongs in a mailbox.
    #[track_caller]
    pub fn spawn_on<F>(
        &self,
        shard: ShardId,
        make: impl FnOnce() -> F + Send + 'static,
    ) -> Remote<F::Output>
    where
        F: Future<Output: Send> + 'static,
    {
        assert!(
            usize::from(shard.0) < self.count,
            "there is no shard {shard}"
        );
        let (result, remote) = Task::channel();
        let task = move || reporting(async move { make().await }, result);
        match &*self.executors {
            Either::Real(threads) => threads.submit(shard, Box::new(task)),
            Either::Simulated(process) => sim::world().spawn(*process, Location::caller(), task()),
        }
        remote
    }

    /// Ends every executor, dropping the tasks that are still pending, and waits for the threads.
    /// Call it from a plain thread, after stopping whatever must finish cleanly.
    pub fn join(self) {
        if let Either::Real(threads) = &*self.executors {
            threads.join();
        }
    }
}
