//! The tail cache: each log's newest entries, in the very buffers that they arrived in.
//!
//! Those buffers are already charged to the shard's pool, so the cache gives way to everything else:
//! while more than half of the pool's budget is in use, the oldest entries of any log are evicted.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::{Rc, Weak};

use geminga_bookie::Entry;
use geminga_shard::{Budget, Charge, touch};

/// What a run costs in the two collections that hold it.
const RUN_OVERHEAD_BYTES: usize = 96;

/// The order of eviction across the logs of a shard.
pub(crate) struct Cache {
    budget: Budget,
    /// The owner of each run, oldest first.
    runs: RefCell<BTreeMap<u64, Weak<Tail>>>,
    runs_made: Cell<u64>,
    /// Payload bytes in all runs. This bounds the cache even if payloads are not from the pool.
    bytes: Cell<usize>,
}

/// Entries that were confirmed together, and are evicted together.
struct Run {
    key: u64,
    end: u64,
    bytes: usize,
}

pub(crate) struct Tail {
    cache: Rc<Cache>,
    state: RefCell<State>,
}

struct State {
    keep_from: Option<u64>,
    /// The offset of `entries[0]`.
    first: u64,
    /// Without gaps. The last ones may not be confirmed yet; they are in no run.
    entries: VecDeque<Entry>,
    runs: VecDeque<Run>,
    /// For the two queues themselves.
    charge: Charge,
}

impl Cache {
    pub fn new(budget: Budget) -> Self {
        Self {
            budget,
            runs: RefCell::default(),
            runs_made: Cell::new(0),
            bytes: Cell::new(0),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    pub fn shed(&self) {
        while self.budget.used().max(self.bytes.get()) > self.budget.limit() / 2 {
            let Some((_, oldest)) = self.runs.borrow_mut().pop_first() else {
                return;
            };
            if let Some(tail) = oldest.upgrade() {
                let end = tail.state.borrow().runs.front().map_or(0, |run| run.end);
                tail.drop_below(end);
                tail.shrink();
            }
        }
    }
}

impl Tail {
    pub fn new(cache: Rc<Cache>) -> Self {
        let state = RefCell::new(State {
            keep_from: None,
            first: 0,
            entries: VecDeque::new(),
            runs: VecDeque::new(),
            charge: cache.budget.charge(0),
        });
        Self { cache, state }
    }

    pub fn keep_from(&self, from: Option<u64>) {
        self.state.borrow_mut().keep_from = from;
        self.drop_below(from.unwrap_or(u64::MAX));
        if from.is_none() {
            self.shrink();
        }
    }

    /// Offers the entry that was sent after the one offered before.
    pub fn push(&self, offset: u64, entry: Entry) {
        let keep_from = self.state.borrow().keep_from;
        if keep_from.is_some_and(|from| from <= offset) {
            self.push_unasked(offset, entry);
        }
    }

    /// The same, but keeps it at least until the next [`Tail::keep_from`].
    #[inline]
    pub fn push_unasked(&self, offset: u64, entry: Entry) {
        let mut state = self.state.borrow_mut();
        if state.entries.is_empty() {
            state.first = offset;
        }
        state.entries.push_back(entry);
        touch(self);
        touch(state.entries.as_slices().0);
    }

    /// Makes the entries below `end` readable. Those that this confirms hold `bytes` of payload.
    pub fn confirm(self: &Rc<Self>, end: u64, bytes: u64) {
        // First, so that readers at the tail get a turn at the new entries however short memory is.
        self.cache.shed();
        let (cache, mut state) = (&self.cache, self.state.borrow_mut());
        if state.entries.is_empty() || end <= state.first {
            return;
        }
        let (key, bytes) = (cache.runs_made.get(), bytes as usize);
        cache.runs_made.set(key + 1);
        cache.bytes.set(cache.bytes.get() + bytes);
        cache.runs.borrow_mut().insert(key, Rc::downgrade(self));
        state.runs.push_back(Run { key, end, bytes });
        state.recharge();
        touch(&**self);
        touch(state.entries.as_slices().0);
        touch(state.runs.as_slices().0);
    }

    pub fn get(&self, offset: u64) -> Option<Entry> {
        let state = self.state.borrow();
        let index = offset.checked_sub(state.first)?;
        let confirmed = offset < state.runs.back()?.end;
        state
            .entries
            .get(index as usize)
            .filter(|_| confirmed)
            .cloned()
    }

    /// The offset of the first cached entry.
    pub fn first(&self) -> Option<u64> {
        let state = self.state.borrow();
        (!state.entries.is_empty()).then_some(state.first)
    }

    pub fn drop_below(&self, offset: u64) {
        let (cache, mut state) = (&self.cache, self.state.borrow_mut());
        let count = offset
            .saturating_sub(state.first)
            .min(state.entries.len() as u64);
        state.entries.drain(..count as usize);
        state.first += count;
        while let Some(run) = state.runs.pop_front_if(|run| run.end <= offset) {
            cache.runs.borrow_mut().remove(&run.key);
            cache.bytes.set(cache.bytes.get() - run.bytes);
        }
        if state.runs.is_empty() {
            // Starts the ring again, where the trail expects it.
            state.runs.clear();
        }
    }

    /// Periodic upkeep, which is kept off the path of a reader that empties the cache all the time.
    pub fn tidy(&self) {
        self.cache.shed();
        self.shrink();
    }

    fn shrink(&self) {
        fn shrink<T>(queue: &mut VecDeque<T>) {
            if queue.len() <= queue.capacity() / 4 {
                queue.shrink_to(queue.len() * 2);
            }
        }
        let mut state = self.state.borrow_mut();
        shrink(&mut state.entries);
        shrink(&mut state.runs);
        state.recharge();
    }
}

impl State {
    fn recharge(&mut self) {
        let entries = self.entries.capacity() * size_of::<Entry>();
        self.charge
            .resize(entries + self.runs.capacity() * RUN_OVERHEAD_BYTES);
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.drop_below(u64::MAX);
    }
}
