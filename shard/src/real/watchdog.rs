//! A thread that watches shards make progress.
//!
//! If glommio's preemption timer fires before the first task of a turn has run, the executor may
//! park with runnable tasks, and none of its own timers brings it back. A wake from another thread
//! does. Only a shard that is due to run is woken, so an idle one stays asleep.

use std::io;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::Stalls;
use crate::sync::lock;

const TICK: Duration = Duration::from_millis(10);

/// At the first, an idle shard may only just have been woken.
const COUNTED_TICKS: u32 = 2;

/// Half a second: longer than a busy machine usually keeps a thread waiting.
const STALL_TICKS: u32 = 50;

/// Wakes in a row that a shard may ignore. glommio panics if 32,767 of them pile up.
const NUDGES_MAX: u32 = 10_000;

/// What other threads can see of one executor.
#[derive(Default)]
pub(super) struct Pulse {
    /// A glommio waker of this executor, kept for as long as it runs. One on epoll needs none.
    pub(super) nudge: Mutex<Option<Waker>>,
    /// It has been woken, and has not run since.
    due: AtomicBool,
    polls: AtomicU64,
    polling: AtomicBool,
    stalls: AtomicU64,
    stalled_nanos: AtomicU64,
}

impl Pulse {
    pub(super) fn set_due(&self) {
        self.due.swap(true, AcqRel);
    }

    pub(super) fn take_due(&self) -> bool {
        self.due.swap(false, AcqRel)
    }

    /// Counts a task's turn. Only the executor's own thread calls this.
    pub(super) fn count_poll(&self) {
        self.polls.store(self.polls.load(Relaxed) + 1, Relaxed);
    }

    pub(super) fn stalls(&self) -> Stalls {
        Stalls {
            count: self.stalls.load(Relaxed),
            time: Duration::from_nanos(self.stalled_nanos.load(Relaxed)),
        }
    }

    pub(super) fn set_polling(&self, polling: bool) {
        self.polling.store(polling, Relaxed);
    }
}

/// Stops its thread when dropped.
pub(super) struct Watchdog {
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Watchdog {
    pub(super) fn start(pulses: Vec<Arc<Pulse>>) -> io::Result<Watchdog> {
        let (alive, dropped) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("watchdog".into())
            .spawn(move || {
                let mut watches: Vec<_> = pulses.into_iter().map(Watch::new).collect();
                while dropped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                    watches
                        .iter_mut()
                        .enumerate()
                        .for_each(|(shard, watch)| watch.tick(shard));
                }
            })?;
        Ok(Watchdog {
            running: Some((alive, thread)),
        })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.running.take() {
            drop(alive);
            let _ = thread.join();
        }
    }
}

struct Watch {
    pulse: Arc<Pulse>,
    polls: u64,
    stalled_ticks: u32,
    last_tick: Instant,
}

impl Watch {
    fn new(pulse: Arc<Pulse>) -> Watch {
        Watch {
            pulse,
            polls: 0,
            stalled_ticks: 0,
            last_tick: Instant::now(),
        }
    }

    fn tick(&mut self, shard: usize) {
        let polls = self.pulse.polls.load(Relaxed);
        let advanced = std::mem::replace(&mut self.polls, polls) != polls;
        let polling = self.pulse.polling.load(Relaxed);
        let due = self.pulse.due.load(Relaxed);
        self.stalled_ticks = match !advanced && (polling || due) {
            true => self.stalled_ticks.saturating_add(1),
            false => 0,
        };
        let gap = std::mem::replace(&mut self.last_tick, Instant::now()).elapsed();
        if self.stalled_ticks >= COUNTED_TICKS {
            let is_new = self.stalled_ticks == COUNTED_TICKS;
            self.pulse.stalls.fetch_add(is_new.into(), Relaxed);
            (self.pulse.stalled_nanos).fetch_add(gap.as_nanos() as u64, Relaxed);
        }
        if self.stalled_ticks == STALL_TICKS {
            tracing::warn!(
                shard,
                "the shard has finished no task turn for {:?}",
                TICK * STALL_TICKS
            );
        }
        if due
            && !polling
            && self.stalled_ticks < NUDGES_MAX
            && let Some(nudge) = &*lock(&self.pulse.nudge)
        {
            nudge.wake_by_ref();
        }
    }
}
