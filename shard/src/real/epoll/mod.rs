//! An executor for where io_uring is denied. Sockets wait on epoll, and files go to threads.

pub(super) mod fs;
pub(super) mod net;
mod reactor;
mod workers;

use std::io;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use self::reactor::Reactor;
use self::workers::{Kind, Workers};
use super::ByIo;
use super::core::{Core, PREEMPTION, Panic, Setup};
use super::scheduler::Breaks;
use crate::BufferPool;
use crate::backend::Backend;
use crate::task::Task;
use crate::time::{self, Instant};

#[derive(Clone)]
pub(super) struct Driver {
    reactor: Rc<Reactor>,
    workers: Rc<Workers>,
    io_memory: BufferPool,
}

impl Driver {
    /// Makes a blocking call on the one helper thread, after those asked for earlier.
    pub fn blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Task<io::Result<T>> {
        self.workers.call(Kind::InOrder, call)
    }
}

pub(super) struct Executor(Driver);

impl Executor {
    pub fn new(cpu: Option<usize>, io_memory_bytes: usize) -> io::Result<Executor> {
        let allowed = sched_getaffinity(None)?;
        if let Some(cpu) = cpu {
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only)?;
        }
        let reactor = Rc::new(Reactor::new()?);
        Ok(Executor(Driver {
            workers: Rc::new(Workers::new(reactor.waker(), allowed)),
            reactor,
            io_memory: BufferPool::keeping(io_memory_bytes),
        }))
    }

    pub fn run(self, setup: Setup, main: impl Future<Output = ()>) -> Result<(), Panic> {
        let Driver {
            reactor, workers, ..
        } = &self.0;
        let core = Core::new(&setup, ByIo::Epoll(self.0.clone()));
        let _entered = Backend::Real(core.clone()).enter();
        let stint = Stint {
            workers,
            ends: time::now(),
        };
        let (mut tasks, waker) = (pin!(core.run_tasks(stint, main)), reactor.waker());
        waker.wake_by_ref();
        loop {
            if reactor.take_wake() {
                workers.deliver();
                if let Poll::Ready(outcome) = tasks.as_mut().poll(&mut Context::from_waker(&waker))
                {
                    workers.finish();
                    return outcome;
                }
            }
            let until = match setup.has_core && core.vigil.linger() {
                true => Some(time::recent()),
                false => core.timers.borrow().earliest(),
            };
            reactor.wait(until);
            core.timers.borrow_mut().fire(time::now());
        }
    }
}

/// One run of the scheduler. A look at I/O follows each, so a break is never outstanding.
struct Stint<'a> {
    workers: &'a Workers,
    ends: Instant,
}

impl Breaks for Stint<'_> {
    fn begin(&mut self, _comeback: &Waker) -> bool {
        self.ends = time::now() + PREEMPTION;
        false
    }

    /// The journal's next batch waits for the last one's result, so that ends a run too.
    fn is_due(&self) -> bool {
        self.workers.has_results() || time::now() >= self.ends
    }

    fn ask(&mut self, comeback: &Waker) {
        comeback.wake_by_ref();
    }
}
