//! One glommio executor, from its start to its end, and its timers.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use glommio::timer::Timer;
use glommio::{Latency, Shares};

use super::scheduler::{Entry, Queue, Scheduler};
use super::vigil::Vigil;
use super::watchdog::Pulse;
use crate::backend::{Backend, BoxedTask};
use crate::sync::lock;
use crate::task::{Task, reporting};
use crate::time::{self, TimerId, Timers};

/// How long tasks may run before I/O is looked at. glommio's default is 100 ms; well below 1 ms,
/// its timer often fires before the first task has run, and the shard parks with work to do.
const PREEMPTION: Duration = Duration::from_millis(1);

/// glommio tasks can only reach the reactor by sleeping, and this is long enough to count as that.
pub(super) const SHORTEST_SLEEP: Duration = Duration::from_nanos(500);

pub(super) type Panic = Box<dyn Any + Send>;

pub(crate) struct Core {
    pub(crate) timers: RefCell<Timers>,
    pub(crate) scheduler: Scheduler,
    /// The block devices for which this thread's glommio has chosen a ring.
    pub(super) known_devices: RefCell<Vec<u64>>,
    pub(super) vigil: Vigil,
    ending: Cell<bool>,
    on_panic: fn(),
    panic: Cell<Option<Panic>>,
}

impl Core {
    /// The root future of a glommio executor. Once `main` has finished, or any task has
    /// panicked, it drops the remaining tasks. Only an executor that `has_core` to itself stays
    /// awake between tasks.
    pub(super) async fn run(
        pulse: Arc<Pulse>,
        on_panic: fn(),
        has_core: bool,
        main: impl Future<Output = ()>,
    ) -> Result<(), Panic> {
        let latency = Latency::Matters(PREEMPTION);
        let queue = glommio::executor().create_task_queue(Shares::default(), latency, "shard");
        *lock(&pulse.nudge) = Some(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
        let core = Rc::new(Core {
            timers: RefCell::default(),
            scheduler: Scheduler::new(pulse.clone()),
            known_devices: RefCell::default(),
            vigil: Vigil::default(),
            ending: Cell::new(false),
            on_panic,
            panic: Cell::new(None),
        });
        let _entered = Backend::Real(core.clone()).enter();
        core.spawn(Queue::Foreground, Box::pin(core.clone().fire_timers()));
        let vigil = has_core.then(|| {
            let core = core.clone();
            let keep = async move { core.vigil.keep(|| core.ending.get()).await };
            glommio::spawn_local_into(keep, queue).expect("the queue is never removed")
        });
        let main = async {
            // This first turn has no preemption timer; the next one has.
            crate::yield_now().await;
            main.await;
            core.end();
        };
        // SAFETY: the task may borrow from our caller, so it must end before they return. It is
        // awaited here, in a root future that glommio runs to its end, and it catches panics.
        #[allow(unsafe_code)]
        let tasks = unsafe { glommio::spawn_scoped_local_into(core.run_tasks(main), queue) };
        tasks.expect("the queue is never removed").await;

        if let Some(vigil) = vigil {
            core.vigil.note_work();
            vigil.await;
        }
        lock(&pulse.nudge).take();
        core.panic.take().map_or(Ok(()), Err)
    }

    /// Ends once every task has.
    async fn run_tasks(&self, main: impl Future<Output = ()>) {
        // The scheduler cannot hold a future that borrows, so a stand-in takes this one's turns.
        let stand_in = (self.scheduler).spawn(Queue::Foreground, Box::pin(pending()));
        let mut main = Some(Box::pin(main));
        let mut poll = |task: &mut Entry| match &mut main {
            Some(future) if task.key() == stand_in => {
                let polled = self.poll_task(future.as_mut(), &task.waker, Queue::Foreground);
                polled.map(|()| main = None)
            }
            _ => {
                let queue = task.queue();
                self.poll_task(task.future.as_mut(), &task.waker, queue)
            }
        };
        let mut shares = Default::default();
        poll_fn(|cx| {
            if self.scheduler.run(cx.waker(), &mut shares, &mut poll) {
                self.vigil.note_work();
            }
            match self.scheduler.is_empty() {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await
    }

    #[inline]
    fn poll_task<F>(&self, future: Pin<&mut F>, waker: &Waker, queue: Queue) -> Poll<()>
    where
        F: Future<Output = ()> + ?Sized,
    {
        if self.ending.get() && queue != Queue::Finishing {
            return Poll::Ready(());
        }
        let poll = || future.poll(&mut Context::from_waker(waker));
        catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| {
            (self.on_panic)();
            self.panic.set(Some(panic));
            self.end();
            Poll::Ready(())
        })
    }

    fn end(&self) {
        self.ending.set(true);
        self.scheduler.wake_all();
    }

    pub(crate) fn spawn(&self, queue: Queue, future: BoxedTask) {
        self.scheduler.spawn(queue, future);
    }

    /// glommio's own yield does not look at I/O until the preemption timer fires.
    pub(crate) fn defer(&self, waker: &Waker) {
        self.timers
            .borrow_mut()
            .set(time::now(), TimerId::next(), waker);
    }

    /// Keeps one glommio timer set for the earliest of ours.
    async fn fire_timers(self: Rc<Self>) {
        let mut armed: Option<Timer> = None;
        poll_fn(|cx| {
            let mut timers = self.timers.borrow_mut();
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

    pub(super) fn current() -> Rc<Core> {
        match Backend::current() {
            Backend::Real(core) => core,
            Backend::Simulated(_) => unreachable!("the caller chose the real back end"),
        }
    }
}

/// A timer that glommio has yet to fire, so that it looks at I/O before it wakes `cx`.
pub(super) fn arm(cx: &mut Context<'_>, wait: Duration) -> Timer {
    let mut wait = wait.max(SHORTEST_SLEEP);
    loop {
        let mut timer = Timer::new(wait);
        if Pin::new(&mut timer).poll(cx).is_pending() {
            return timer;
        }
        wait = PREEMPTION.min(wait * 2);
    }
}

/// Makes a blocking call on the shard's one helper thread, after those asked for earlier.
pub(super) fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Task<T> {
    // glommio's helper thread panics if its executor ends while it is busy.
    let (result, task) = Task::channel();
    let finish = async { glommio::executor().spawn_blocking(call).await };
    Core::current().spawn(Queue::Finishing, reporting(finish, result));
    task
}
