//! Runs all the tasks of a shard, between its looks at I/O.

mod lanes;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use crossbeam_queue::SegQueue;
use futures::task::AtomicWaker;
use slab::Slab;

use self::lanes::Lanes;
use super::watchdog::Pulse;
use crate::backend::{BoxedTask, with_core};
use crate::lane::{COMMON, LaneId};
use crate::task::SLICE;
use crate::trail::{Trail, prefetch, touch};
use crate::{Durations, Load, time};

/// While both queues have work, the foreground gets this many times the background's share.
const FOREGROUND_SHARES: u32 = 5;

/// While lanes share the core, I/O is looked at after this much work. Otherwise a quiet lane's request,
/// its write and its answer would each wait up to a millisecond for a busy one.
const SHARED_IO_GAP: Duration = Duration::from_micros(50);

/// Behind this many tasks, one has waited long enough for its memory to have left the cache.
const LONG_QUEUE: usize = 8;

/// Tasks that are handed over to run as part of the one before, up to this many.
const HEIRS_MAX: usize = 3;

/// Tasks with higher keys have none, which keeps a shard's trails within 20 MiB.
const TRAILS_MAX: usize = 1 << 16;

/// Keeps [`time::recent`] fresh through a long queue of small tasks, at a nanosecond for each.
const TURNS_PER_CLOCK_READING: u32 = 32;

/// Five cache lines, with its count of uses.
type TaskTrail = Trail<39>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Queue {
    Foreground,
    Background,
    /// In the foreground, and waited for at exit instead of dropped.
    Finishing,
}

/// When the scheduler gives the core back, so that I/O is looked at.
pub(super) trait Breaks {
    /// Called before each run. Returns whether a break that was asked for has yet to be taken.
    fn begin(&mut self, comeback: &Waker) -> bool;

    /// Whether the run must end now.
    fn is_due(&self) -> bool;

    /// Has `comeback` woken so that queued I/O is submitted, and finished I/O noticed, before the
    /// next run.
    fn ask(&mut self, comeback: &Waker);
}

/// The part of a scheduler that other threads can reach. As a waker, it has the executor run it.
struct Door {
    woken: SegQueue<Arc<TaskWaker>>,
    runner: AtomicWaker,
    pulse: Arc<Pulse>,
}

impl Wake for Door {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.pulse.set_due();
        self.runner.wake();
    }
}

struct TaskWaker {
    key: usize,
    queue: Queue,
    /// Only its own thread looks.
    lane: AtomicU32,
    /// It is queued already, or has ended. Only its own thread looks, and so needs no locked
    /// instruction, which would wait for every store before it.
    runnable: AtomicBool,
    /// Another thread has left it at the door.
    at_door: AtomicBool,
    door: Arc<Door>,
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if with_core(|core| core.scheduler.enqueue_own(self)) != Some(true)
            && !self.at_door.swap(true, Ordering::AcqRel)
        {
            self.door.woken.push(self.clone());
            self.door.wake_by_ref();
        }
    }
}

pub(super) struct Entry {
    pub future: BoxedTask,
    pub waker: Waker,
    state: Arc<TaskWaker>,
}

impl Entry {
    pub fn key(&self) -> usize {
        self.state.key
    }

    pub fn queue(&self) -> Queue {
        self.state.queue
    }
}

pub(crate) struct Scheduler {
    /// `None` while a task runs.
    tasks: RefCell<Slab<Option<Entry>>>,
    /// Keys. That of a task which has ended costs at most a needless poll of its successor.
    foreground: RefCell<VecDeque<usize>>,
    background: RefCell<VecDeque<usize>>,
    /// While there are several, each of those queues holds the keys of just one. Both have the same
    /// lanes, and count their time apart.
    foreground_lanes: RefCell<Lanes>,
    background_lanes: RefCell<Lanes>,
    has_lanes: Cell<bool>,
    /// What the lanes have run for since I/O was last looked at.
    in_lanes: Cell<Duration>,
    /// The lane of tasks that are spawned now.
    spawning_into: Cell<LaneId>,
    running_lane: Cell<LaneId>,
    door: Arc<Door>,
    /// It is running, or the executor has been asked to run it.
    is_awake: Cell<bool>,
    run_began: Cell<time::Instant>,
    /// The foreground task that ran last has queued no I/O.
    was_errand: Cell<bool>,
    /// While set, a foreground task that is woken goes to the front.
    hands_over: Cell<bool>,
    /// How many have gone there since this was last cleared.
    heirs: Cell<usize>,
    /// By key. That of a task which has ended costs its successor a few needless fetches.
    trails: RefCell<Vec<TaskTrail>>,
    foreign_wakes: Cell<u64>,
    runs: RefCell<Durations>,
}

/// When the background may run.
#[derive(Default)]
pub(super) struct Shares {
    /// What it has earned by waiting behind the foreground, in nanoseconds.
    credit: i64,
    /// It has earned a whole slice, and goes first until that is spent.
    is_spending: bool,
}

impl Drop for Scheduler {
    /// A waker that is left at the door holds the door.
    fn drop(&mut self) {
        while self.door.woken.pop().is_some() {}
    }
}

impl Scheduler {
    pub(super) fn new(pulse: Arc<Pulse>) -> Self {
        let door = Door {
            woken: SegQueue::new(),
            runner: AtomicWaker::new(),
            pulse,
        };
        Self {
            tasks: RefCell::default(),
            foreground: RefCell::default(),
            background: RefCell::default(),
            foreground_lanes: RefCell::default(),
            background_lanes: RefCell::default(),
            has_lanes: Cell::new(false),
            in_lanes: Cell::default(),
            spawning_into: Cell::new(COMMON),
            running_lane: Cell::new(COMMON),
            door: Arc::new(door),
            is_awake: Cell::new(false),
            run_began: Cell::new(time::Instant::START),
            was_errand: Cell::new(false),
            hands_over: Cell::new(false),
            heirs: Cell::new(0),
            trails: RefCell::default(),
            foreign_wakes: Cell::new(0),
            runs: RefCell::default(),
        }
    }

    /// Returns the task's key.
    pub(crate) fn spawn(&self, queue: Queue, future: BoxedTask) -> usize {
        let mut tasks = self.tasks.borrow_mut();
        let key = tasks.vacant_key();
        let lane = match (self.spawning_into.get(), queue) {
            (COMMON, Queue::Background) => self.running_lane.get(),
            (lane, _) => lane,
        };
        let state = Arc::new(TaskWaker {
            key,
            queue,
            lane: lane.into(),
            runnable: AtomicBool::new(true),
            at_door: AtomicBool::new(false),
            door: self.door.clone(),
        });
        tasks.insert(Some(Entry {
            future,
            waker: Waker::from(state.clone()),
            state,
        }));
        self.enqueue(key, queue, lane);
        key
    }

    pub(crate) fn open_lane(&self) -> LaneId {
        self.background_lanes.borrow_mut().open();
        let mut lanes = self.foreground_lanes.borrow_mut();
        let lane = lanes.open();
        self.has_lanes.set(lanes.are_several());
        lane
    }

    pub(crate) fn close_lane(&self, lane: LaneId) {
        for (lanes, queue) in [
            (&self.foreground_lanes, &self.foreground),
            (&self.background_lanes, &self.background),
        ] {
            let mut lanes = lanes.borrow_mut();
            lanes.close(lane);
            if !lanes.are_several() {
                self.has_lanes.set(false);
                lanes.merge_into(&mut queue.borrow_mut());
            }
        }
    }

    pub(crate) fn spawn_into(&self, lane: LaneId) {
        self.spawning_into.set(lane);
    }

    pub(crate) fn move_running_task(&self, lane: LaneId) {
        self.running_lane.set(lane);
    }

    pub(crate) fn set_handing_over(&self, hands_over: bool) {
        self.hands_over.set(hands_over);
    }

    /// When the present run began, which is nearly always just after a look at I/O.
    pub(crate) fn run_began(&self) -> time::Instant {
        self.run_began.get()
    }

    /// The running task queues no I/O, so the background need not wait for a break after it.
    pub(super) fn note_errand(&self) {
        self.was_errand.set(true);
    }

    pub(crate) fn foreign_wakes(&self) -> u64 {
        self.foreign_wakes.get()
    }

    pub(crate) fn load(&self) -> Load {
        Load {
            runs: self.runs.borrow().clone(),
            tasks: self.tasks.borrow().len(),
            foreground_queue: self.foreground.borrow().len()
                + self.foreground_lanes.borrow().queued(),
            background_queue: self.background.borrow().len()
                + self.background_lanes.borrow().queued(),
            wakes_from_other_threads: self.foreign_wakes(),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tasks.borrow().is_empty()
    }

    pub(super) fn wake_all(&self) {
        let tasks = self.tasks.borrow();
        let waiting = tasks.iter().filter_map(|(_, entry)| entry.as_ref());
        waiting.for_each(|entry| entry.waker.wake_by_ref());
    }

    /// False if the task belongs to another thread.
    #[inline]
    fn enqueue_own(&self, task: &TaskWaker) -> bool {
        let is_own = Arc::ptr_eq(&self.door, &task.door);
        if is_own && !task.runnable.load(Ordering::Relaxed) {
            task.runnable.store(true, Ordering::Relaxed);
            self.enqueue(task.key, task.queue, task.lane.load(Ordering::Relaxed));
        }
        is_own
    }

    #[inline]
    fn enqueue(&self, key: usize, queue: Queue, lane: LaneId) {
        match queue {
            _ if self.has_lanes.get() && self.divert(key, queue, lane) => {}
            Queue::Background => self.background.borrow_mut().push_back(key),
            _ if self.hands_over.get() => {
                self.heirs.update(|count| count + 1);
                self.foreground.borrow_mut().push_front(key);
            }
            Queue::Foreground | Queue::Finishing => self.foreground.borrow_mut().push_back(key),
        }
        if !self.is_awake.replace(true) {
            self.door.wake_by_ref();
        }
    }

    /// Whether the task has been queued in a lane whose turn it is not.
    fn divert(&self, key: usize, queue: Queue, lane: LaneId) -> bool {
        match queue {
            Queue::Background => self.background_lanes.borrow_mut().divert(lane, key, false),
            _ => (self.foreground_lanes.borrow_mut()).divert(lane, key, self.hands_over.get()),
        }
    }

    #[inline]
    fn has_background(&self) -> bool {
        !self.background.borrow().is_empty()
            || self.has_lanes.get() && self.background_lanes.borrow().any_waits()
    }

    /// Gives runnable tasks to `poll`, until there are none or I/O needs attention. It arranges for
    /// `runner` to be woken when it should be called again. Returns whether any task ran.
    pub(super) fn run(
        &self,
        runner: &Waker,
        breaks: &mut impl Breaks,
        shares: &mut Shares,
        mut poll: impl FnMut(&mut Entry) -> Poll<()>,
    ) -> bool {
        let (door, pulse) = (&self.door, &self.door.pulse);
        self.is_awake.set(true);
        pulse.take_due();
        pulse.set_polling(true);
        let comeback = Waker::from(door.clone());
        let awaits_break = breaks.begin(&comeback);

        // How long the background may run just because the foreground has nothing to do.
        let mut spare = if awaits_break { Duration::ZERO } else { SLICE };
        let (began, mut turns) = (time::now(), 0_u32);
        self.run_began.set(began);
        let is_preempted = loop {
            while let Some(task) = door.woken.pop() {
                self.foreign_wakes.update(|count| count + 1);
                task.at_door.swap(false, Ordering::AcqRel);
                self.enqueue_own(&task);
            }
            if !self.step(shares, &mut spare, &mut poll) {
                break false;
            }
            turns += 1;
            if turns.is_multiple_of(TURNS_PER_CLOCK_READING) {
                time::now();
            }
            pulse.count_poll();
            if breaks.is_due() {
                break true;
            }
            if self.in_lanes.get() >= SHARED_IO_GAP {
                break false;
            }
        };

        let has_run = turns > 0;
        if has_run {
            self.runs.borrow_mut().record(began.elapsed(), 1);
        }
        let is_cut_short = self.in_lanes.take() >= SHARED_IO_GAP;
        if !awaits_break && (is_cut_short || self.has_background()) {
            breaks.ask(&comeback);
        }
        pulse.set_polling(false);
        self.is_awake.set(false);
        door.runner.register(runner);
        if is_preempted || pulse.take_due() {
            door.wake_by_ref();
        }
        has_run
    }

    /// Runs one task, if any may run now.
    #[inline]
    fn step(
        &self,
        shares: &mut Shares,
        spare: &mut Duration,
        poll: &mut impl FnMut(&mut Entry) -> Poll<()>,
    ) -> bool {
        if !self.has_background() {
            return self.run_foreground(spare, poll);
        }
        let (began, nanos) = (time::now(), |time: Duration| time.as_nanos() as i64);
        if shares.is_spending {
            self.run_background(poll);
            shares.credit -= nanos(began.elapsed());
            *spare = Duration::ZERO;
        } else if self.run_foreground(spare, poll) {
            let earned = nanos(began.elapsed() / FOREGROUND_SHARES);
            shares.credit = nanos(2 * SLICE).min(shares.credit + earned);
        } else if spare.is_zero() {
            return false;
        } else {
            self.run_background(poll);
            let took = began.elapsed();
            *spare = spare.saturating_sub(took);
            shares.credit = (shares.credit - nanos(took)).max(0);
        }
        let needed = if shares.is_spending { 0 } else { nanos(SLICE) };
        shares.is_spending = shares.credit > needed;
        true
    }

    /// What the task has queued must not wait for the background, which so loses its `spare` time.
    #[inline]
    fn run_foreground(
        &self,
        spare: &mut Duration,
        poll: &mut impl FnMut(&mut Entry) -> Poll<()>,
    ) -> bool {
        let has_run = self.in_turn(&self.foreground_lanes, &self.foreground, || {
            self.run_first(poll)
        });
        if has_run && !self.was_errand.take() {
            *spare = Duration::ZERO;
        }
        has_run
    }

    fn run_background(&self, poll: &mut impl FnMut(&mut Entry) -> Poll<()>) {
        self.in_turn(&self.background_lanes, &self.background, || {
            self.run_next(&self.background, poll)
        });
    }

    /// Has `run` find the right lane's tasks in `queue`, and charges that lane for them.
    #[inline]
    fn in_turn(
        &self,
        lanes: &RefCell<Lanes>,
        queue: &RefCell<VecDeque<usize>>,
        run: impl FnOnce() -> bool,
    ) -> bool {
        let began = self.has_lanes.get().then(|| {
            lanes.borrow_mut().choose(&mut queue.borrow_mut());
            time::now()
        });
        let has_run = run();
        if let Some(took) = began.filter(|_| has_run).map(time::Instant::elapsed) {
            lanes.borrow_mut().charge(took);
            self.in_lanes.update(|time| time + took);
        }
        has_run
    }

    /// In a long queue, the memory of each task is fetched while the one before it runs.
    #[inline]
    fn run_first(&self, poll: &mut impl FnMut(&mut Entry) -> Poll<()>) -> bool {
        let keys = self.foreground.borrow();
        if keys.len() < LONG_QUEUE || keys[0] >= TRAILS_MAX {
            drop(keys);
            return self.run_next(&self.foreground, poll);
        }
        let (key, mut trails) = (keys[0], self.trails.borrow_mut());
        if key >= trails.len() {
            trails.resize_with((key + 1).next_power_of_two(), Trail::default);
        }
        trails.get(keys[2]).inspect(|trail| prefetch(*trail));
        trails.get(keys[1]).inspect(|trail| trail.fetch());
        drop(keys);
        trails[key].follow(|| {
            self.heirs.set(0);
            self.run_next(&self.foreground, poll);
            let mut run = 0;
            while run < self.heirs.get().min(HEIRS_MAX) {
                self.run_next(&self.foreground, poll);
                run += 1;
            }
        });
        true
    }

    #[inline]
    fn run_next(
        &self,
        queue: &RefCell<VecDeque<usize>>,
        poll: &mut impl FnMut(&mut Entry) -> Poll<()>,
    ) -> bool {
        let Some(key) = queue.borrow_mut().pop_front() else {
            return false;
        };
        let take = |place: &mut Option<Entry>| {
            touch(place);
            place.take()
        };
        let Some(mut entry) = self.tasks.borrow_mut().get_mut(key).and_then(take) else {
            return true;
        };
        touch(&*entry.state);
        touch(&*entry.future);
        entry.state.runnable.store(false, Ordering::Relaxed);
        (self.running_lane).set(entry.state.lane.load(Ordering::Relaxed));
        let polled = poll(&mut entry);
        (entry.state.lane).store(self.running_lane.get(), Ordering::Relaxed);
        if polled.is_pending() {
            self.tasks.borrow_mut()[key] = Some(entry);
        } else {
            // Wakers may outlive the task. From here on they do nothing.
            entry.state.runnable.store(true, Ordering::Relaxed);
            entry.state.at_door.store(true, Ordering::Relaxed);
            drop(entry);
            self.tasks.borrow_mut().remove(key);
        }
        true
    }
}
