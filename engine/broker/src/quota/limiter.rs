//! Drawing on a bucket from a shard, and the line of those that wait for it.

use std::array::from_fn;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use geminga_shard::sync::Notify;
use geminga_shard::time::{self, Instant};

use super::Tenancy;
use super::bucket::{Amount, Bucket, Debt, Rate};

/// A shard draws on the bucket in steps of this many messages or bytes, or of what comes within the
/// times below. In driblets a flood would keep the core and the disk busy. It is the debts that
/// must be this large: a shard that only slept longer would take the others' supply on waking.
const STEP: Amount = [128.0, 262_144.0];
const STEP_TIME_MIN: Duration = Duration::from_millis(1);
const STEP_TIME_MAX: Duration = Duration::from_millis(10);

/// Another thread changes a shared bucket's rate without telling those that wait.
const SHARED_LOOK_AGAIN: Duration = Duration::from_millis(100);

/// Whoever is called may have to read its entry first. Until it answers, or for this long, nobody
/// else is called, or those whose entries are in memory would take every turn.
const ANSWER_TIME_MAX: Duration = Duration::from_millis(20);

/// A bucket that any thread may use.
pub(super) struct Supply {
    bucket: Mutex<Bucket>,
    /// What comes in one step.
    step: [AtomicU64; 2],
}

impl Supply {
    pub fn new(rate: Rate) -> Arc<Self> {
        let supply = Self {
            bucket: Mutex::new(Bucket::new(rate, time::now())),
            step: Default::default(),
        };
        supply.set_rate(rate);
        Arc::new(supply)
    }

    fn bucket(&self) -> MutexGuard<'_, Bucket> {
        self.bucket.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_rate(&self, rate: Rate) {
        self.bucket().set_rate(rate, time::now());
        let [messages, bytes] = from_fn(|unit| match rate.per_second[unit] {
            f64::INFINITY => f64::INFINITY,
            per_second => STEP[unit] / per_second,
        });
        let seconds =
            (messages.min(bytes)).clamp(STEP_TIME_MIN.as_secs_f64(), STEP_TIME_MAX.as_secs_f64());
        for (step, per_second) in self.step.iter().zip(rate.per_second) {
            step.store((per_second * seconds).ceil() as u64, Relaxed);
        }
    }

    pub fn paid(&self) -> Amount {
        self.bucket().paid(time::now())
    }

    fn wait(&self, debt: Debt) -> Option<Duration> {
        self.bucket().wait(debt, time::now())
    }
}

/// One shard's use of a bucket.
pub(crate) struct Limiter {
    supply: Arc<Supply>,
    look_again: Duration,
    /// Used, and not yet taken from the bucket.
    unsettled: Cell<[u64; 2]>,
    debt: Cell<Option<Debt>>,
    /// Whoever has gone longest without is first, whichever limiters it waited at.
    line: RefCell<BTreeMap<(Instant, u64), Weak<Valve>>>,
    joins: Cell<u64>,
    is_calling: Cell<bool>,
    changed: Notify,
    /// A valve has let an entry pass, or has found another of its limiters closed.
    answered: Notify,
}

impl Limiter {
    pub(super) fn sharing(supply: Arc<Supply>) -> Rc<Self> {
        Self::new(supply, SHARED_LOOK_AGAIN)
    }

    fn new(supply: Arc<Supply>, look_again: Duration) -> Rc<Self> {
        Rc::new(Self {
            supply,
            look_again,
            unsettled: Cell::default(),
            debt: Cell::new(None),
            line: RefCell::default(),
            joins: Cell::new(0),
            is_calling: Cell::new(false),
            changed: Notify::new(),
            answered: Notify::new(),
        })
    }

    /// Makes, changes or removes a limiter with a bucket of its own. A debt outlasts a change.
    pub fn adjust(place: &RefCell<Option<Rc<Self>>>, rate: Option<Rate>) -> Option<Rc<Self>> {
        let old = place.take().inspect(|limiter| {
            limiter.supply.set_rate(rate.unwrap_or(Rate::UNLIMITED));
            limiter.changed.notify_all();
        });
        let new =
            rate.map(|rate| old.unwrap_or_else(|| Self::new(Supply::new(rate), Duration::MAX)));
        place.replace(new.clone());
        new
    }

    /// While there is a line, only its caller opens it.
    #[inline]
    fn is_open(&self) -> bool {
        if let Some(debt) = self.debt.get() {
            if self.is_calling.get() || self.supply.wait(debt).is_some() {
                return false;
            }
            self.debt.set(None);
        }
        true
    }

    #[inline]
    fn take(&self, amount: [u64; 2]) {
        let step: [u64; 2] = from_fn(|unit| self.supply.step[unit].load(Relaxed));
        // What was used under a higher rate is not charged at this one.
        let earlier = self.unsettled.take();
        let used: [u64; 2] = from_fn(|unit| earlier[unit].min(step[unit]) + amount[unit]);
        if used[0] < step[0] && used[1] < step[1] {
            return self.unsettled.set(used);
        }
        let used = used.map(|count| count as f64);
        self.debt.set(self.supply.bucket().take(used, time::now()));
    }

    fn join(self: &Rc<Self>, valve: &Rc<Valve>, since: Instant) {
        self.joins.update(|count| count + 1);
        (self.line.borrow_mut()).insert((since, self.joins.get()), Rc::downgrade(valve));
        if !self.is_calling.replace(true) {
            // In the lane of those that it calls, so that they run before it does again.
            (valve.tenancy.lane).host(|| drop(geminga_shard::spawn(self.clone().call_in_turn())));
        }
    }

    /// Calls one at a time, or twice as many each time that they leave the limiter open.
    async fn call_in_turn(self: Rc<Self>) {
        let mut count = 1;
        while !self.line.borrow().is_empty() {
            if let Some(debt) = self.debt.get() {
                count = 1;
                if let Some(wait) = self.supply.wait(debt) {
                    await_within(wait.clamp(STEP_TIME_MIN, self.look_again), &self.changed).await;
                    continue;
                }
                self.debt.set(None);
            }
            let next = || self.line.borrow_mut().pop_first();
            let called = std::iter::from_fn(next).take(count);
            (called.filter_map(|(_, valve)| valve.upgrade())).for_each(|valve| valve.call());
            count = count.saturating_mul(2);
            await_within(ANSWER_TIME_MAX, &self.answered).await;
        }
        self.is_calling.set(false);
    }
}

async fn await_within(limit: Duration, signal: &Notify) {
    let mut is_woken = false;
    let woken = signal.wait_until(|| std::mem::replace(&mut is_woken, true));
    // Either way the caller looks again.
    let _ = time::timeout(limit, woken).await;
}

/// What one topic's publishing, or one subscription's delivery, has to pass.
pub(crate) struct Valve {
    tenancy: Rc<Tenancy>,
    limiters: RefCell<Vec<Rc<Limiter>>>,
    /// Set while it is in a line.
    waker: RefCell<Option<Waker>>,
    /// When it was first held up since anything passed.
    since: Cell<Option<Instant>>,
}

impl Valve {
    pub fn new(tenancy: Rc<Tenancy>) -> Rc<Self> {
        Rc::new(Self {
            tenancy,
            limiters: RefCell::default(),
            waker: RefCell::default(),
            since: Cell::new(None),
        })
    }

    pub fn set_limiters(&self, limiters: impl IntoIterator<Item = Rc<Limiter>>) {
        let old = self.limiters.replace(limiters.into_iter().collect());
        let is_same =
            (self.limiters.borrow().iter().map(Rc::as_ptr)).eq(old.iter().map(Rc::as_ptr));
        if !is_same {
            self.call();
        }
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.limiters.borrow().iter().all(|it| it.is_open())
    }

    /// Calls `on_wait` at most once between two entries.
    pub fn poll_open(self: &Rc<Self>, cx: &mut Context<'_>, on_wait: impl FnOnce()) -> Poll<()> {
        if self.waker.take().is_none() {
            let limiters = self.limiters.borrow();
            let Some(closed) = limiters.iter().find(|it| !it.is_open()) else {
                return Poll::Ready(());
            };
            let since = self.since.get().unwrap_or_else(|| {
                on_wait();
                time::now()
            });
            self.since.set(Some(since));
            closed.join(self, since);
            limiters.iter().for_each(|it| it.answered.notify_all());
        }
        self.waker.replace(Some(cx.waker().clone()));
        Poll::Pending
    }

    pub fn is_waiting(&self) -> bool {
        self.waker.borrow().is_some()
    }

    /// Counts an entry that has passed.
    #[inline]
    pub fn take(&self, messages: u32, bytes: usize) {
        self.since.set(None);
        for limiter in self.limiters.borrow().iter() {
            limiter.take([messages.into(), bytes as u64]);
            limiter.answered.notify_all();
        }
    }

    fn call(&self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
