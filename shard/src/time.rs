//! The clock and timers, real or virtual.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::ops::{Add, AddAssign, Sub};
use std::pin::{Pin, pin};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use crate::backend::{Backend, simulation};

/// A reading of the monotonic clock, comparable across shards. Arithmetic saturates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Instant {
    pub(crate) nanos: u64,
}

impl Instant {
    /// Far enough from zero that subtracting any sensible duration from `now()` is exact.
    pub(crate) const START: Instant = Instant { nanos: 1 << 60 };

    pub fn duration_since(self, earlier: Instant) -> Duration {
        Duration::from_nanos(self.nanos.saturating_sub(earlier.nanos))
    }

    pub fn elapsed(self) -> Duration {
        now().duration_since(self)
    }
}

fn nanos(duration: Duration) -> u64 {
    u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX)
}

impl Add<Duration> for Instant {
    type Output = Instant;

    fn add(self, duration: Duration) -> Instant {
        Instant {
            nanos: self.nanos.saturating_add(nanos(duration)),
        }
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        *self = *self + duration;
    }
}

impl Sub<Duration> for Instant {
    type Output = Instant;

    fn sub(self, duration: Duration) -> Instant {
        Instant {
            nanos: self.nanos.saturating_sub(nanos(duration)),
        }
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Instant) -> Duration {
        self.duration_since(earlier)
    }
}

/// Works on any thread.
pub fn now() -> Instant {
    static FIRST_READING: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);
    match simulation() {
        Some(world) => world.now(),
        None => {
            let now = Instant::START + FIRST_READING.elapsed();
            LAST_READING.set(now);
            now
        }
    }
}

thread_local! {
    static LAST_READING: Cell<Instant> = const { Cell::new(Instant::START) };
}

/// This thread's last reading of [`now`], for timing each message without reading the clock for it.
/// A shard reads the clock whenever it has looked at I/O, and every few tasks after that.
#[inline]
pub fn recent() -> Instant {
    simulation().map_or_else(|| LAST_READING.get(), |world| world.now())
}

/// Every simulation starts at the beginning of 2030.
const SIMULATED_START_MS: u64 = 1_893_456_000_000;

/// Milliseconds since the Unix epoch. The real clock may jump, in either direction.
pub fn wall_ms() -> u64 {
    match simulation() {
        Some(world) => SIMULATED_START_MS + (world.now() - Instant::START).as_millis() as u64,
        None => SystemTime::UNIX_EPOCH
            .elapsed()
            .map_or(0, |since| since.as_millis() as u64),
    }
}

pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(now() + duration)
}

pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep {
        deadline,
        timer: None,
    }
}

/// Resolves at its deadline. Dropping it removes its timer.
#[derive(Debug)]
#[must_use = "a sleep does nothing unless awaited"]
pub struct Sleep {
    deadline: Instant,
    timer: Option<TimerId>,
}

impl Sleep {
    pub fn deadline(&self) -> Instant {
        self.deadline
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let deadline = self.deadline;
        if now() >= deadline {
            return Poll::Ready(());
        }
        let id = *self.timer.get_or_insert_with(TimerId::next);
        Backend::current()
            .timers()
            .borrow_mut()
            .set(deadline, id, cx.waker());
        Poll::Pending
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        if let Some(id) = self.timer
            && let Some(backend) = Backend::try_current()
        {
            backend
                .timers()
                .borrow_mut()
                .pending
                .remove(&(self.deadline, id));
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;

/// Drops `future` if it has not finished within `limit`.
pub async fn timeout<F: Future>(limit: Duration, future: F) -> Result<F::Output, TimedOut> {
    let mut future = pin!(future);
    let mut limit = sleep(limit);
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Ready(value) => Poll::Ready(Ok(value)),
        Poll::Pending => Pin::new(&mut limit).poll(cx).map(|()| Err(TimedOut)),
    })
    .await
}

/// Unique in the process, so a sleep that is dropped on another shard removes nothing there.
/// Only the order of ids matters, and a replay keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TimerId(u64);

impl TimerId {
    pub(crate) fn next() -> TimerId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        TimerId(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// The pending timers of one executor.
#[derive(Default)]
pub(crate) struct Timers {
    pending: BTreeMap<(Instant, TimerId), Waker>,
    /// Who fires the timers, and when it means to look next (`None`: never).
    driver: Option<(Waker, Option<Instant>)>,
}

impl Timers {
    pub(crate) fn set(&mut self, deadline: Instant, id: TimerId, waker: &Waker) {
        self.pending
            .entry((deadline, id))
            .and_modify(|known| known.clone_from(waker))
            .or_insert_with(|| waker.clone());
        let too_late =
            |(_, next): &mut (Waker, Option<Instant>)| next.is_none_or(|next| deadline < next);
        if let Some((driver, _)) = self.driver.take_if(too_late) {
            driver.wake();
        }
    }

    pub(crate) fn earliest(&self) -> Option<Instant> {
        self.pending
            .first_key_value()
            .map(|((deadline, _), _)| *deadline)
    }

    /// Asks for a wake if a timer is set that is earlier than all the present ones.
    pub(crate) fn watch_earliest(&mut self, driver: &Waker) {
        self.driver = Some((driver.clone(), self.earliest()));
    }

    pub(crate) fn fire(&mut self, now: Instant) {
        while let Some(timer) = self
            .pending
            .first_entry()
            .filter(|timer| timer.key().0 <= now)
        {
            timer.remove().wake();
        }
    }
}
