//! What an executor has whichever way it waits for I/O: its tasks and its timers.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::scheduler::{Breaks, Entry, Queue, Scheduler};
use super::vigil::Vigil;
use super::watchdog::Pulse;
use super::{ByIo, epoll, uring};
use crate::backend::{Backend, BoxedTask};
use crate::time::{self, TimerId, Timers};

/// How long tasks may run before I/O is looked at. glommio's default is 100 ms; well below 1 ms,
/// its timer often fires before the first task has run, and the shard parks with work to do.
pub(super) const PREEMPTION: Duration = Duration::from_millis(1);

pub(super) type Panic = Box<dyn Any + Send>;

pub(super) type Driver = ByIo<uring::Driver, epoll::Driver>;

/// What an executor is started with.
pub(super) struct Setup {
    pub pulse: Arc<Pulse>,
    pub on_panic: fn(),
    /// Only an executor that has a core to itself stays awake between tasks.
    pub has_core: bool,
}

pub(crate) struct Core {
    pub(crate) timers: RefCell<Timers>,
    pub(crate) scheduler: Scheduler,
    pub(super) driver: Driver,
    pub(super) vigil: Vigil,
    ending: Cell<bool>,
    on_panic: fn(),
    panic: Cell<Option<Panic>>,
}

impl Core {
    pub(super) fn new(setup: &Setup, driver: Driver) -> Rc<Core> {
        Rc::new(Core {
            timers: RefCell::default(),
            scheduler: Scheduler::new(setup.pulse.clone()),
            driver,
            vigil: Vigil::default(),
            ending: Cell::new(false),
            on_panic: setup.on_panic,
            panic: Cell::new(None),
        })
    }

    /// Once `main` has finished, or any task has panicked, it drops the remaining tasks.
    pub(super) async fn run_tasks(
        &self,
        mut breaks: impl Breaks,
        main: impl Future<Output = ()>,
    ) -> Result<(), Panic> {
        // The scheduler cannot hold a future that borrows, so a stand-in takes this one's turns.
        let stand_in = (self.scheduler).spawn(Queue::Foreground, Box::pin(pending()));
        let mut main = Some(Box::pin(main));
        let mut poll = |task: &mut Entry| match &mut main {
            Some(future) if task.key() == stand_in => {
                let polled = self.poll_task(future.as_mut(), &task.waker, Queue::Foreground);
                polled.map(|()| {
                    main = None;
                    self.end();
                })
            }
            _ => {
                let queue = task.queue();
                self.poll_task(task.future.as_mut(), &task.waker, queue)
            }
        };
        let mut shares = Default::default();
        poll_fn(|cx| {
            if (self.scheduler).run(cx.waker(), &mut breaks, &mut shares, &mut poll) {
                self.vigil.note_work();
            }
            match self.scheduler.is_empty() {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
        self.panic.take().map_or(Ok(()), Err)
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

    pub(super) fn is_ending(&self) -> bool {
        self.ending.get()
    }

    pub(crate) fn spawn(&self, queue: Queue, future: BoxedTask) {
        self.scheduler.spawn(queue, future);
    }

    /// Timers fire only after a look at I/O.
    pub(crate) fn defer(&self, waker: &Waker) {
        self.timers
            .borrow_mut()
            .set(time::now(), TimerId::next(), waker);
    }

    pub(super) fn current() -> Rc<Core> {
        match Backend::current() {
            Backend::Real(core) => core,
            Backend::Simulated(_) => unreachable!("the caller chose the real back end"),
        }
    }
}
