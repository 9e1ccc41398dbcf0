//! The threads that make one executor's blocking calls.
//!
//! A call owns all that it uses, and runs to its end whether or not anyone still waits for it. Its
//! result is handed over on the executor's thread, as a ring's would be.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::Waker;
use std::thread::{self, JoinHandle};

use crossbeam_queue::SegQueue;
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::sync::lock;
use crate::task::Task;

/// The journal's default of four batches in flight, and room for the mover, filler and indexes.
/// As many reads keep one NVMe queue busy.
const THREADS_MAX: usize = 8;

/// They do little but make system calls.
const STACK_BYTES: usize = 256 << 10;

/// Each has threads of its own, so that an append never waits in line behind a backlog's reads.
#[derive(Clone, Copy)]
pub enum Kind {
    InOrder,
    Write,
    Read,
}

impl Kind {
    fn name_and_threads_max(self) -> (&'static str, usize) {
        match self {
            Kind::InOrder => ("file-helper", 1),
            Kind::Write => ("file-writer", THREADS_MAX),
            Kind::Read => ("file-reader", THREADS_MAX),
        }
    }
}

/// Makes a call, and returns what hands its result over.
type Job = Box<dyn FnOnce() -> Delivery + Send>;
type Delivery = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct Line {
    state: Mutex<LineState>,
    changed: Condvar,
}

#[derive(Default)]
struct LineState {
    jobs: VecDeque<Job>,
    /// The jobs that wait or are under way.
    unfinished: usize,
    is_closed: bool,
}

impl Line {
    /// `None` once it is closed and empty.
    fn next(&self) -> Option<Job> {
        let is_idle = |state: &mut LineState| state.jobs.is_empty() && !state.is_closed;
        let woken = self.changed.wait_while(lock(&self.state), is_idle);
        woken
            .unwrap_or_else(PoisonError::into_inner)
            .jobs
            .pop_front()
    }
}

struct Shared {
    lines: [Line; 3],
    results: SegQueue<Delivery>,
    executor: Waker,
    /// Not just the executor's own: a call should start at once if any core is idle.
    cpus: CpuSet,
}

impl Shared {
    fn work(&self, kind: Kind) {
        // It fails only if those CPUs have been taken away, and then any other will do.
        let _ = sched_setaffinity(None, &self.cpus);
        let line = &self.lines[kind as usize];
        while let Some(job) = line.next() {
            // Its caller would wait for ever.
            let done = catch_unwind(AssertUnwindSafe(job));
            let delivery = done.unwrap_or_else(|_| std::process::abort());
            lock(&line.state).unfinished -= 1;
            self.results.push(delivery);
            self.executor.wake_by_ref();
        }
    }
}

pub struct Workers {
    shared: Arc<Shared>,
    /// By kind. A thread is started when all the others are busy, and then stays.
    threads: RefCell<[Vec<JoinHandle<()>>; 3]>,
    is_finished: Cell<bool>,
}

impl Workers {
    pub fn new(executor: Waker, cpus: CpuSet) -> Workers {
        let shared = Shared {
            lines: Default::default(),
            results: SegQueue::new(),
            executor,
            cpus,
        };
        Workers {
            shared: Arc::new(shared),
            threads: RefCell::default(),
            is_finished: Cell::new(false),
        }
    }

    pub fn call<T: Send + 'static>(
        &self,
        kind: Kind,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Task<io::Result<T>> {
        let ((result, task), line) = (Task::channel(), &self.shared.lines[kind as usize]);
        if let Err(error) = self.make_room(kind) {
            let _ = result.send(Err(error));
            return task;
        }
        let job = move || -> Delivery {
            let outcome = call();
            Box::new(move || drop(result.send(outcome)))
        };
        let mut state = lock(&line.state);
        state.jobs.push_back(Box::new(job));
        state.unfinished += 1;
        drop(state);
        line.changed.notify_one();
        task
    }

    /// It fails only if no thread at all would take a call.
    fn make_room(&self, kind: Kind) -> io::Result<()> {
        if self.is_finished.get() {
            return Err(io::Error::other("the file's executor has ended"));
        }
        let threads = &mut self.threads.borrow_mut()[kind as usize];
        let unfinished = lock(&self.shared.lines[kind as usize].state).unfinished;
        let (name, threads_max) = kind.name_and_threads_max();
        if unfinished < threads.len() || threads.len() == threads_max {
            return Ok(());
        }
        let (shared, builder) = (self.shared.clone(), thread::Builder::new());
        let builder = builder.name(name.to_owned()).stack_size(STACK_BYTES);
        match builder.spawn(move || shared.work(kind)) {
            Ok(thread) => threads.push(thread),
            Err(error) if threads.is_empty() => {
                return Err(io::Error::other(format!(
                    "cannot start a thread for files: {error}; raise the limit on threads"
                )));
            }
            Err(_) => {}
        }
        Ok(())
    }

    pub fn has_results(&self) -> bool {
        !self.shared.results.is_empty()
    }

    /// Wakes the tasks whose calls have ended.
    pub fn deliver(&self) {
        while let Some(delivery) = self.shared.results.pop() {
            delivery();
        }
    }

    /// Waits for every call that was asked for, and ends the threads.
    pub fn finish(&self) {
        self.is_finished.set(true);
        for line in &self.shared.lines {
            lock(&line.state).is_closed = true;
            line.changed.notify_all();
        }
        for thread in self.threads.take().into_iter().flatten() {
            thread.join().expect("a worker that panics aborts");
        }
    }
}
