//! Spawning tasks, and sharing a core between them.

use std::future::poll_fn;
use std::panic::Location;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::channel::oneshot;

use crate::backend::{Backend, BoxedTask, simulation, with_core};
use crate::real::Queue;
use crate::time::{self, Instant};

/// The result of a spawned task. Dropping it detaches the task, which runs on.
///
/// It never resolves if the task's shard has ended or its simulated process was killed.
pub struct Task<T>(oneshot::Receiver<T>);

impl<T> Task<T> {
    pub(crate) fn channel() -> (oneshot::Sender<T>, Task<T>) {
        let (sender, receiver) = oneshot::channel();
        (sender, Task(receiver))
    }
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match Pin::new(&mut self.0).poll(cx) {
            Poll::Ready(Ok(value)) => Poll::Ready(value),
            Poll::Ready(Err(oneshot::Canceled)) | Poll::Pending => Poll::Pending,
        }
    }
}

/// Boxes a future as a task that sends its result, if anyone still waits for it.
pub(crate) fn reporting<F: Future + 'static>(
    future: F,
    result: oneshot::Sender<F::Output>,
) -> BoxedTask {
    // An async block would hold the future twice, as a capture and while awaiting it.
    Box::pin(futures::FutureExt::map(future, move |value| {
        let _ = result.send(value);
    }))
}

#[track_caller]
fn spawn_into<F: Future + 'static>(queue: Queue, future: F) -> Task<F::Output> {
    let (result, task) = Task::channel();
    let future = reporting(future, result);
    match Backend::current() {
        Backend::Real(core) => core.spawn(queue, future),
        Backend::Simulated(world) => world.spawn(world.process(), Location::caller(), future),
    }
    task
}

/// Runs a task on this shard, in the queue that serves clients. It starts after the caller yields.
#[track_caller]
pub fn spawn<F: Future + 'static>(future: F) -> Task<F::Output> {
    spawn_into(Queue::Foreground, future)
}

/// Runs a task on this shard with a smaller share of the core. Long loops should use a [`Pacer`].
#[track_caller]
pub fn spawn_background<F: Future + 'static>(future: F) -> Task<F::Output> {
    spawn_into(Queue::Background, future)
}

/// How often another thread has woken a task of this shard. A simulation has no other thread.
pub fn wakes_from_other_threads() -> u64 {
    with_core(|core| core.scheduler.foreign_wakes()).unwrap_or(0)
}

/// Lets other tasks run, queued I/O be submitted and finished I/O be noticed. On a real shard
/// that takes a few system calls, so yield per batch and not per message.
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        Backend::current().defer(cx.waker());
        Poll::Pending
    })
    .await
}

/// About one synced write: an append that waits behind a slice of other work at most doubles.
pub(crate) const SLICE: Duration = Duration::from_micros(100);

/// Breaks a long loop into slices of about 100 µs.
pub struct Pacer {
    slice_start: Instant,
}

impl Pacer {
    pub fn new() -> Pacer {
        Pacer {
            slice_start: time::now(),
        }
    }

    /// Yields if the current slice is used up. Time before the shard last looked at I/O does not count.
    pub async fn pace(&mut self) {
        // Computing takes no virtual time, so there the seed says when a slice is over.
        let used_up = match simulation() {
            Some(world) => world.one_in(4),
            None => {
                let resumed = with_core(|core| core.scheduler.run_began());
                let start = resumed.map_or(self.slice_start, |at| at.max(self.slice_start));
                start.elapsed() >= SLICE
            }
        };
        if used_up {
            yield_now().await;
            self.slice_start = time::now();
        }
    }
}

impl Default for Pacer {
    fn default() -> Pacer {
        Pacer::new()
    }
}
