//! Starting executors, and saying what to change when this machine cannot run one.

use std::io;
use std::panic::resume_unwind;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use futures::StreamExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::core::{Core, Setup};
use super::scheduler::Queue;
use super::watchdog::{Pulse, Watchdog};
use super::{ByIo, Io, by_io, epoll, uring};
use crate::Stalls;
use crate::backend::BoxedTask;
use crate::shards::{ShardId, ShardsConfig};
use crate::sync::lock;

/// Enough for a tool with a few 1 MiB writes in flight.
const BLOCK_ON_IO_BYTES: usize = 4 << 20;

/// Why no executor could start. Each message is one line that says what to do.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(
        "io_uring is denied here ({0}): run with `--io epoll`, which is slower and as durable; or allow \
         it, in a container with a seccomp profile that permits io_uring_setup, io_uring_enter and \
         io_uring_register, and on a host with `sysctl kernel.io_uring_disabled=0`"
    )]
    IoUringDenied(io::Error),
    #[error("this kernel's io_uring is too old: use Linux 5.8 or later, or run with `--io epoll`")]
    OldKernel,
    #[error(
        "the locked-memory limit of {limit_kib} KiB is too low for io_uring: raise it with \
         `ulimit -l unlimited`, `LimitMEMLOCK=infinity` in systemd or `--ulimit memlock=-1` in Docker, \
         or run with `--io epoll`"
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

type Executor = ByIo<uring::Executor, epoll::Executor>;

impl Io {
    /// Whether this machine lets an executor start.
    pub fn check(self) -> Result<(), StartError> {
        match self {
            Io::Uring => uring::check_machine(),
            Io::Epoll => Ok(()),
        }
    }

    /// As [`block_on`], whichever was chosen.
    pub fn block_on<F: Future>(self, future: F) -> Result<F::Output, StartError> {
        self.check()?;
        let setup = Setup {
            pulse: Arc::default(),
            on_panic: || (),
            has_core: false,
        };
        let _watchdog = Watchdog::start(vec![setup.pulse.clone()]).map_err(StartError::System)?;
        let executor = self.executor(None, BLOCK_ON_IO_BYTES)?;
        let (mut output, future) = (None, Box::pin(future));
        let main = async { output = Some(future.await) };
        if let Err(panic) = by_io!(executor, executor => executor.run(setup, main)) {
            resume_unwind(panic);
        }
        Ok(output.expect("only a panic ends an executor before its main task"))
    }

    /// For this thread, which it pins to `cpu`.
    fn executor(self, cpu: Option<usize>, io_memory_bytes: usize) -> Result<Executor, StartError> {
        Ok(match self {
            Io::Uring => ByIo::Uring(uring::Executor::new(cpu, io_memory_bytes)?),
            Io::Epoll => {
                ByIo::Epoll(epoll::Executor::new(cpu, io_memory_bytes).map_err(StartError::System)?)
            }
        })
    }
}

/// Runs a future on a new, unpinned executor on this thread, for tools and tests. Tasks still
/// pending when it finishes are dropped. A panic in any task comes out of this call.
pub fn block_on<F: Future>(future: F) -> Result<F::Output, StartError> {
    Io::chosen().block_on(future)
}

type Job = Box<dyn FnOnce() -> BoxedTask + Send>;

/// The threads of a set of shards. Dropping this ends them.
pub(crate) struct Threads {
    jobs: Vec<UnboundedSender<Job>>,
    pulses: Vec<Arc<Pulse>>,
    running: Mutex<(Vec<JoinHandle<()>>, Option<Watchdog>)>,
}

impl Threads {
    pub(crate) fn start(
        io: Io,
        config: &ShardsConfig,
        may_spin: bool,
    ) -> Result<Threads, StartError> {
        let allowed = allowed_cpus();
        if !(1..=256).contains(&config.cpus.len()) {
            return Err(StartError::Count(config.cpus.len()));
        }
        if let Some(&cpu) = config.cpus.iter().find(|cpu| !allowed.contains(cpu)) {
            return Err(StartError::Cpu { cpu, allowed });
        }
        io.check()?;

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
            let setup = Setup {
                pulse,
                // A shard that panicked has left shared state half changed, and its topics dead.
                on_panic: || std::process::abort(),
                has_core: alone && may_spin,
            };
            threads.add(setup, move || io.executor(Some(cpu), io_memory_bytes))?;
        }
        Ok(threads)
    }

    fn add(
        &mut self,
        setup: Setup,
        make: impl FnOnce() -> Result<Executor, StartError> + Send + 'static,
    ) -> Result<(), StartError> {
        let (jobs, inbox) = unbounded();
        let (report, started) = mpsc::channel();
        let run = move || match make() {
            Ok(executor) => {
                let _ = report.send(Ok(()));
                let _ = by_io!(executor, executor => executor.run(setup, serve(inbox)));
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
