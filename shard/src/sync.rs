//! Signals between tasks.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use crate::backend::with_core;
use crate::wakers::WakerSet;

/// Locks regardless of poison. No lock here is held while an invariant is broken, and a second
/// panic, from a destructor, would hide the first.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Wakes the tasks of one shard that wait for some state to change. It remembers no
/// notification: waiters check the state, then register.
#[derive(Default)]
pub struct Notify(RefCell<WakerSet>);

impl Notify {
    pub fn new() -> Notify {
        Notify::default()
    }

    #[inline]
    pub fn notify_all(&self) {
        self.0.borrow_mut().wake_all();
    }

    /// The same, but the waiters run next, while what they share with the caller is in the processor's
    /// cache. They must not hand back, or no other task would run.
    pub fn hand_over(&self) {
        with_core(|core| core.scheduler.set_handing_over(true));
        self.notify_all();
        with_core(|core| core.scheduler.set_handing_over(false));
    }

    /// Has the next `notify_all` wake this waker, once however often it was registered.
    #[inline]
    pub fn register(&self, waker: &Waker) {
        self.0.borrow_mut().insert(waker);
    }

    pub async fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        poll_fn(|cx| {
            if condition() {
                return Poll::Ready(());
            }
            self.register(cx.waker());
            Poll::Pending
        })
        .await
    }
}

/// A request to stop, which any thread may make or wait for. It cannot be taken back.
#[derive(Clone, Default)]
pub struct Stop(Arc<StopState>);

#[derive(Default)]
struct StopState {
    stopped: AtomicBool,
    waiters: Mutex<StopWaiters>,
}

#[derive(Default)]
struct StopWaiters {
    next_key: u64,
    wakers: BTreeMap<u64, Waker>,
}

impl Stop {
    pub fn new() -> Stop {
        Stop::default()
    }

    pub fn stop(&self) {
        self.0.stopped.store(true, Ordering::Release);
        let wakers = std::mem::take(&mut lock(&self.0.waiters).wakers);
        wakers.into_values().for_each(Waker::wake);
    }

    pub fn is_stopped(&self) -> bool {
        self.0.stopped.load(Ordering::Acquire)
    }

    pub fn wait(&self) -> Stopped {
        Stopped {
            stop: self.clone(),
            registered: None,
        }
    }
}

/// Resolves once its [`Stop`] is stopped. Polling it again from the same task takes no lock.
#[must_use = "a future does nothing unless awaited"]
pub struct Stopped {
    stop: Stop,
    registered: Option<(u64, Waker)>,
}

impl Future for Stopped {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Stopped { stop, registered } = &mut *self;
        if !registered
            .as_ref()
            .is_some_and(|(_, known)| known.will_wake(cx.waker()))
        {
            let mut waiters = lock(&stop.0.waiters);
            waiters.next_key += 1;
            let key = registered
                .as_ref()
                .map_or(waiters.next_key, |(key, _)| *key);
            waiters.wakers.insert(key, cx.waker().clone());
            *registered = Some((key, cx.waker().clone()));
        }
        if stop.is_stopped() {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        if let Some((key, _)) = &self.registered {
            lock(&self.stop.0.waiters).wakers.remove(key);
        }
    }
}
