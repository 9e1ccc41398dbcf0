//! A place for work that blocks: a thread, or in a simulation the caller's own task.

use std::cell::RefCell;
use std::io;
use std::sync::mpsc;
use std::time::Duration;

use futures::channel::oneshot;
use geminga_coord::SimulatedFile;
use geminga_shard::{random, time};

type Work<T> = Box<dyn FnOnce(&mut Option<T>) + Send>;

/// Owns a `T` until it is closed. Each caller waits for its work, which bounds the queue.
pub(super) enum Worker<T> {
    Thread(mpsc::Sender<Work<T>>),
    Inline {
        owned: RefCell<Option<T>>,
        file: SimulatedFile,
        /// Work takes up to this much simulated time, before and after its effect.
        delay_max: Duration,
    },
}

impl<T: Send + 'static> Worker<T> {
    pub(super) fn thread(name: &str, owned: T) -> io::Result<Self> {
        let (sender, inbox) = mpsc::channel::<Work<T>>();
        let mut owned = Some(owned);
        std::thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || inbox.into_iter().for_each(|work| work(&mut owned)))?;
        Ok(Self::Thread(sender))
    }

    pub(super) fn inline(owned: T, file: SimulatedFile, delay_max: Duration) -> Self {
        Self::Inline {
            owned: RefCell::new(Some(owned)),
            file,
            delay_max,
        }
    }

    /// `None` if it is closed, or its thread has died.
    pub(super) async fn run<R: Send + 'static>(
        &self,
        work: impl FnOnce(&mut T) -> R + Send + 'static,
    ) -> Option<R> {
        let (reply, answer) = oneshot::channel();
        let work = move |owned: &mut Option<T>| {
            if let Some(owned) = owned.as_mut().filter(|_| !reply.is_canceled()) {
                let _ = reply.send(work(owned));
            }
        };
        self.send(Box::new(work)).await;
        answer.await.ok()
    }

    /// Drops the `T` once the work before this is done.
    pub(super) async fn close(&self) {
        let (dropped, answer) = oneshot::channel::<()>();
        let work = move |owned: &mut Option<T>| drop((owned.take(), dropped));
        self.send(Box::new(work)).await;
        let _ = answer.await;
    }

    async fn send(&self, work: Work<T>) {
        match self {
            Self::Thread(sender) => drop(sender.send(work)),
            Self::Inline {
                owned,
                file,
                delay_max,
            } => {
                let half_ns = delay_max.as_nanos() as u64 / 2;
                let pause = || time::sleep(Duration::from_nanos(random::below(half_ns)));
                pause().await;
                while file.holds_syncs() {
                    time::sleep(Duration::from_millis(50)).await;
                }
                work(&mut owned.borrow_mut());
                pause().await;
            }
        }
    }
}
