//! An executor on io_uring, through glommio. No glommio type leaves `real`, and neither do its
//! faults: each is described where it is contained, and has a test in `tests/`.
//!
//! All the tasks of a shard run inside one glommio task. glommio leaks a task that is cancelled, or
//! still pending at exit, and panics once 32,767 wakes from other threads are queued for one task.
//! Its tasks also cost several cache misses a wake, and its queues keep the core for a whole
//! millisecond. So it is left only the I/O.

pub(super) mod fs;
pub(super) mod net;
mod system;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use glommio::timer::Timer;
use glommio::{Latency, LocalExecutor, LocalExecutorBuilder, Placement, Shares};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::core::{Core, PREEMPTION, Panic, Setup};
use super::scheduler::{Breaks, Queue};
use super::{ByIo, StartError};
use crate::backend::Backend;
use crate::sync::lock;
use crate::task::{Task, reporting};
use crate::time;

/// glommio refuses to start below this.
const MEMLOCK_BYTES_MIN: u64 = 512 << 10;

/// The kernel pins glommio's pool of I/O memory at start, which makes all of it resident. So the
/// pool covers only the journal's usual writes, and the rest comes from the heap.
const PINNED_BYTES_MAX: usize = 4 << 20;

/// glommio tasks can only reach the reactor by sleeping, and this is long enough to count as that.
const SHORTEST_SLEEP: Duration = Duration::from_nanos(500);

/// glommio answers a denied io_uring with a panic about an old kernel, so ask first.
pub(super) fn check_machine() -> Result<(), StartError> {
    // A denial comes first, or a container's user would raise its limit in vain.
    system::probe_io_uring().map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::INVAL) => StartError::OldKernel,
        _ => explain(error),
    })?;
    match getrlimit(Resource::Memlock).current {
        Some(limit) if limit < MEMLOCK_BYTES_MIN => Err(StartError::Memlock {
            limit_kib: limit >> 10,
        }),
        _ => Ok(()),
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

/// glommio's own conversion drops the error number, which callers need to tell a full disk.
fn os_error(error: glommio::GlommioError<()>) -> io::Error {
    match error {
        glommio::GlommioError::EnhancedIoError { source, .. } => source,
        other => other.into(),
    }
}

pub(super) struct Executor(LocalExecutor);

impl Executor {
    pub fn new(cpu: Option<usize>, io_memory_bytes: usize) -> Result<Executor, StartError> {
        LocalExecutorBuilder::new(cpu.map_or(Placement::Unbound, Placement::Fixed))
            .io_memory(io_memory_bytes.min(PINNED_BYTES_MAX))
            // This applies only to the root task, whose first turn comes before the watchdog has a
            // waker to rescue it with. Every other task is in a queue with a short timer of its own.
            .preempt_timer(Duration::from_secs(3600))
            .make()
            .map(Executor)
            .map_err(|error| explain(os_error(error)))
    }

    pub fn run(self, setup: Setup, main: impl Future<Output = ()>) -> Result<(), Panic> {
        self.0.run(root(setup, main))
    }
}

async fn root(setup: Setup, main: impl Future<Output = ()>) -> Result<(), Panic> {
    let latency = Latency::Matters(PREEMPTION);
    let queue = glommio::executor().create_task_queue(Shares::default(), latency, "shard");
    *lock(&setup.pulse.nudge) = Some(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
    let core = Core::new(&setup, ByIo::Uring(Driver::default()));
    let _entered = Backend::Real(core.clone()).enter();
    core.spawn(Queue::Foreground, Box::pin(fire_timers(core.clone())));
    let vigil = setup.has_core.then(|| {
        glommio::spawn_local_into(keep_vigil(core.clone()), queue)
            .expect("the queue is never removed")
    });
    let main = async {
        // This first turn has no preemption timer; the next one has.
        crate::yield_now().await;
        main.await;
    };
    let tasks = core.run_tasks(Pause(None), main);
    // SAFETY: the task may borrow from our caller, so it must end before they return. It is
    // awaited here, in a root future that glommio runs to its end, and it catches panics.
    #[allow(unsafe_code)]
    let tasks = unsafe { glommio::spawn_scoped_local_into(tasks, queue) };
    let outcome = tasks.expect("the queue is never removed").await;

    if let Some(vigil) = vigil {
        core.vigil.note_work();
        vigil.await;
    }
    lock(&setup.pulse.nudge).take();
    outcome
}

/// A bare glommio task, so that its own turns do not count as work.
async fn keep_vigil(core: Rc<Core>) {
    while !core.is_ending() {
        if core.vigil.linger() {
            // Only a timer makes glommio look at I/O before its preemption timer fires.
            Timer::new(SHORTEST_SLEEP).await;
        } else {
            core.vigil.next_work().await;
        }
    }
}

/// Keeps one glommio timer set for the earliest of ours.
async fn fire_timers(core: Rc<Core>) {
    let mut armed: Option<Timer> = None;
    poll_fn(|cx| {
        core.scheduler.note_errand();
        let mut timers = core.timers.borrow_mut();
        if armed
            .take()
            .is_some_and(|mut timer| Pin::new(&mut timer).poll(cx).is_ready())
        {
            timers.fire(time::now());
        }
        if let Some(earliest) = timers.earliest() {
            // glommio adds this to its clock without checking for overflow.
            let wait = (earliest - time::now()).min(Duration::from_secs(3600));
            armed = Some(arm(cx, wait));
        }
        timers.watch_earliest(cx.waker());
        Poll::Pending
    })
    .await
}

/// A timer that glommio has yet to fire, so that it looks at I/O before it wakes `cx`.
fn arm(cx: &mut Context<'_>, wait: Duration) -> Timer {
    let mut wait = wait.max(SHORTEST_SLEEP);
    loop {
        let mut timer = Timer::new(wait);
        if Pin::new(&mut timer).poll(cx).is_pending() {
            return timer;
        }
        wait = PREEMPTION.min(wait * 2);
    }
}

/// A break is a timer, since glommio's own yield does not look at I/O until its preemption timer
/// fires.
struct Pause(Option<Timer>);

impl Breaks for Pause {
    #[inline]
    fn begin(&mut self, comeback: &Waker) -> bool {
        let cx = &mut Context::from_waker(comeback);
        self.0.take_if(|pause| Pin::new(pause).poll(cx).is_ready());
        self.0.is_some()
    }

    #[inline]
    fn is_due(&self) -> bool {
        glommio::executor().need_preempt()
    }

    fn ask(&mut self, comeback: &Waker) {
        self.0 = Some(arm(&mut Context::from_waker(comeback), SHORTEST_SLEEP));
    }
}

#[derive(Default)]
pub(super) struct Driver {
    /// The block devices for which this thread's glommio has chosen a ring.
    known_devices: RefCell<Vec<u64>>,
}

/// Makes a blocking call on glommio's one helper thread, after those asked for earlier.
pub(super) fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Task<T> {
    // That thread panics if its executor ends while it is busy.
    let (result, task) = Task::channel();
    let finish = async { glommio::executor().spawn_blocking(call).await };
    Core::current().spawn(Queue::Finishing, reporting(finish, result));
    task
}
