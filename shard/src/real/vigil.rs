//! Keeps a shard awake for a moment after its last work, since waking a sleeping core adds a good
//! part to a synced write on a fast disk.
//!
//! glommio's own spinning never gives the core up. But the kernel finishes a synced write in a
//! worker thread, often on this very core, and that thread would wait out the whole spin: it doubled
//! the time of a 4 KiB write. So this offers the core to other threads on every turn.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::time::{self, Instant};

/// Covers a synced write on a fast disk, or a quick client's next request.
const AWAKE: Duration = Duration::from_micros(200);

/// Beside the time of a longer write a wake is nothing, and staying awake only burns the core.
const QUICK_WRITE_BYTES_MAX: usize = 32 << 10;

/// No kernel worker keeps the core this long, so another program is using it. A thread that sleeps
/// takes the core back from such a rival when it is woken, and one that yields does not.
const RIVAL: Duration = Duration::from_micros(700);

/// So after losing time to one, the shard sleeps as usual for this many times as long.
const REST_FACTOR: u32 = 100;
const REST_MAX: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Vigil {
    worked: Cell<bool>,
    last_write_was_long: Cell<bool>,
    awake_until: Cell<Option<Instant>>,
    rests_until: Cell<Option<Instant>>,
    sleeper: Cell<Option<Waker>>,
}

impl Vigil {
    #[inline]
    pub fn note_work(&self) {
        self.worked.set(true);
        if let Some(sleeper) = self.sleeper.take() {
            sleeper.wake();
        }
    }

    pub fn note_write(&self, bytes: usize) {
        self.last_write_was_long.set(bytes > QUICK_WRITE_BYTES_MAX);
    }

    /// Takes one turn of staying awake, after which the caller looks at I/O without sleeping.
    /// False if it is time to sleep.
    pub fn linger(&self) -> bool {
        let now = time::now();
        let is_over = |end: &Cell<Option<Instant>>| end.get().is_none_or(|end| now >= end);
        if self.worked.take() && is_over(&self.rests_until) && !self.last_write_was_long.get() {
            self.awake_until.set(Some(now + AWAKE));
        }
        if is_over(&self.awake_until) {
            return false;
        }
        std::thread::yield_now();
        let lost = now.elapsed();
        if lost >= RIVAL {
            (self.rests_until).set(Some(now + REST_MAX.min(lost * REST_FACTOR)));
        }
        true
    }

    pub async fn next_work(&self) {
        poll_fn(|cx| {
            if self.worked.get() {
                return Poll::Ready(());
            }
            self.sleeper.set(Some(cx.waker().clone()));
            Poll::Pending
        })
        .await;
    }
}
