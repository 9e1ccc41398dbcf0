//! Starting executors, and saying what to change when this machine cannot run one.

use std::io;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::core::Core;
use super::scheduler::Queue;
use super::watchdog::{Pulse, Watchdog};
use super::{os_error, system};
use crate::Stalls;
use crate::backend::BoxedTask;
use crate::shards::{ShardId, ShardsConfig};
use crate::sync::lock;

/// glommio refuses to start below this.
const MEMLOCK_BYTES_MIN: u64 = 512 << 10;

/// The kernel pins glommio's pool of I/O memory at start, which makes all of it resident. So the
/// pool covers only the journal's usual writes, and the rest comes from the heap.
const PINNED_BYTES_MAX: usize = 4 << 20;

/// Enough for a tool with a few 1 MiB writes in flight.
const BLOCK_ON_IO_BYTES: usize = 4 << 20;

/// Why no executor could start. Each message is one line that says what to do.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "io_uring is denied here ({0}): in Docker, run with `--security-opt seccomp=unconfined` or a \
         seccomp profile that allows io_uring_setup, io_uring_enter and io_uring_register; on a host, \
         run `sysctl kernel.io_uring_disabled=0`"
    )]
    IoUringDenied(io::Error),
    #[error(
        "the locked-memory limit of {limit_kib} KiB is too low for io_uring: raise it with \
         `ulimit -l unlimited`, `LimitMEMLOCK=infinity` in systemd or `--ulimit memlock=-1` in Docker"
    )]
    Memlock { limit_kib: u64 },
    #[error("CPU {cpu} is not available to this process: choose from {allowed:?}")]
    Cpu { cpu: usize, allowed: Vec<usize> },
    #[error("cannot start {0} shards: choose between 1 and 256")]
    Count(usize),
    #[error("cannot start an executor: {0}; check the limits on open files, threads and memory")]
    System(io::Error),
}

/// The CPUs that the calling thread may run on, ascending.
pub fn allowed_cpus() -> Vec<usize> {
    match sched_getaffinity(None) {
        Ok(allowed) => (0..CpuSet::MAX_CPU)
            .filter(|cpu| allowed.is_set(*cpu))
            .collect(),
        Err(_) => vec![0],
    }
}

fn explain(error: io::Error) -> StartError {
    match (
        Errno::from_io_error(&error),
        getrlimit(Resource::Memlock).current,
    ) {
        (Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS), _) => StartError::IoUringDenied(error),
        (Some(Errno::NOMEM), Some(limit)) => StartError::Memlock {
            limit_kib: limit >> 10,
        },
        _ => StartError::System(error),
    }
}

/// glommio answers a denied io_uring with a panic about an old kernel, so ask first.
fn check_machine() -> Result<(), StartError> {
    match getrlimit(Resource::Memlock).current {
        Some(limit) if limit < MEMLOCK_BYTES_MIN => Err(StartError::Memlock {
            limit_kib: limit >> 10,
        }),
        _ => system::probe_io_uring().map_err(explain),
    }
}

fn executor(placement: Placement, io_memory_bytes: usize) -> Result<LocalExecutor, StartError> {
    LocalExecutorBuilder::new(placement)
        .io_memory(io_memory_bytes.min(PINNED_BYTES_MAX))
        // This applies only to the root task, whose first turn comes before the watchdog has a
        // waker to rescue it with. Every other task is in a queue with a short timer of its own.
        .preempt_timer(Duration::from_secs(3600))
        .make()
        .map_err(|error| explain(os_error(error)))
}

/// Runs a future on a new, unpinned executor on this thread, for tools and tests. Tasks still
/// pending when it finishes are dropped. A panic in any task comes out of this call.
pub fn block_on<F: Future>(future: F) -> Result<F::Output, StartError> {
    check_machine()?;
    let pulse = Arc::new(Pulse::default());
    let _watchdog = Watchdog::start(vec![pulse.clone()]).map_err(StartError::System)?;
    let executor = executor(Placement::Unbound, BLOCK_ON_IO_BYTES)?;
    let mut output = None;
    let main = async { output = Some(future.await) };
    if let Err(panic) = executor.run(Core::run(pulse, || (), false, main)) {
        resume_unwind(panic);
    }
    Ok(output.expect("only a panic ends an executor before its main task"))
}

type Job = Box<dyn FnOnce() -> BoxedTask + Send>;

/// The threads of a set of shards. Dropping this ends them.
pub(crate) struct Threads {
    jobs: Vec<UnboundedSender<Job>>,
    pulses: Vec<Arc<Pulse>>,
    running: Mutex<(Vec<JoinHandle<()>>, Option<Watchdog>)>,
}

impl Threads {
    pub(crate) fn start(config: &ShardsConfig, may_spin: bool) -> Result<Threads, StartError> {
        let allowed = allowed_cpus();
        if !(1..=256).contains(&config.cpus.len()) {
            return Err(StartError::Count(config.cpus.len()));
        }
        if let Some(&cpu) = config.cpus.iter().find(|cpu| !allowed.contains(cpu)) {
            return Err(StartError::Cpu { cpu, allowed });
        }
        check_machine()?;

        let pulses: Vec<Arc<Pulse>> = config.cpus.iter().map(|_| Arc::default()).collect();
        let watchdog = Watchdog::start(pulses.clone()).map_err(StartError::System)?;
        let mut threads = Threads {
            jobs: Vec::new(),
            pulses: pulses.clone(),
            running: Mutex::new((Vec::new(), Some(watchdog))),
        };
        // One at a time: a pool that is being pinned counts against the next shard's memlock limit.
        for (&cpu, pulse) in config.cpus.iter().zip(pulses) {
            let alone = config.cpus.iter().filter(|other| **other == cpu).count() == 1;
            let io_memory_bytes = config.io_memory_bytes;
            threads.add(pulse, alone && may_spin, move || {
                executor(Placement::Fixed(cpu), io_memory_bytes)
            })?;
        }
        Ok(threads)
    }

    fn add(
        &mut self,
        pulse: Arc<Pulse>,
        has_core: bool,
        make: impl FnOnce() -> Result<LocalExecutor, StartError> + Send + 'static,
    ) -> Result<(), StartError> {
        let (jobs, inbox) = unbounded();
        let (report, started) = mpsc::channel();
        let run = move || match make() {
            Ok(executor) => {
                let _ = report.send(Ok(()));
                // A shard that panicked has left shared state half changed, and its topics dead.
                let _ = executor.run(Core::run(
                    pulse,
                    || std::process::abort(),
                    has_core,
                    serve(inbox),
                ));
            }
            Err(error) => drop(report.send(Err(error))),
        };
        let name = format!("shard-{}", self.jobs.len());
        let thread = std::thread::Builder::new().name(name).spawn(|| {
            if std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).is_err() {
                std::process::abort();
            }
        });
        lock(&self.running)
            .0
            .push(thread.map_err(StartError::System)?);
        self.jobs.push(jobs);
        started.recv().expect("a shard reports or aborts")
    }

    /// A job for a shard that has ended is dropped.
    pub(crate) fn submit(&self, shard: ShardId, job: Job) {
        let _ = self.jobs[usize::from(shard.0)].unbounded_send(job);
    }

    pub(crate) fn stalls(&self, shard: ShardId) -> Stalls {
        self.pulses[usize::from(shard.0)].stalls()
    }

    pub(crate) fn join(&self) {
        self.jobs.iter().for_each(UnboundedSender::close_channel);
        let (threads, _watchdog) = std::mem::take(&mut *lock(&self.running));
        for thread in threads {
            thread.join().expect("a shard that panics aborts");
        }
    }
}

async fn serve(mut inbox: UnboundedReceiver<Job>) {
    while let Some(job) = inbox.next().await {
        Core::current().spawn(Queue::Foreground, job());
    }
}
