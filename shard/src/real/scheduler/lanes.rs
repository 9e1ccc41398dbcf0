//! Decides whose turn it is: that of the lane which has had the least of the core.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::mem::swap;
use std::time::Duration;

use crate::lane::{COMMON, GUESTS, LaneId};

/// A lane that has been idle may use this much before it has to take turns with the busy ones.
const HEAD_START_NANOS: u64 = 500_000;

/// A lane keeps the core until it is this far ahead, so that small tasks still run in series.
const STINT_NANOS: u64 = 20_000;

#[derive(Default)]
struct Lane {
    keys: VecDeque<usize>,
    spent_nanos: u64,
}

/// The queue of the current lane is with the scheduler, which runs it as if there were no other.
pub(super) struct Lanes {
    lanes: Vec<Lane>,
    closed: Vec<LaneId>,
    current: LaneId,
    /// The other lanes that have tasks to run, by what they have spent.
    waiting: BinaryHeap<Reverse<(u64, LaneId)>>,
    /// What a lane that never rests has spent.
    busy_nanos: u64,
}

impl Default for Lanes {
    fn default() -> Self {
        Self {
            lanes: (0..=GUESTS).map(|_| Lane::default()).collect(),
            closed: Vec::new(),
            current: COMMON,
            waiting: BinaryHeap::new(),
            busy_nanos: 0,
        }
    }
}

impl Lanes {
    pub fn open(&mut self) -> LaneId {
        self.closed.pop().unwrap_or_else(|| {
            self.lanes.push(Lane::default());
            self.lanes.len() as LaneId - 1
        })
    }

    /// Its place stays, since tasks may still name it.
    pub fn close(&mut self, lane: LaneId) {
        self.closed.push(lane);
    }

    pub fn are_several(&self) -> bool {
        self.lanes.len() - self.closed.len() > GUESTS as usize + 2
    }

    pub fn any_waits(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// The runnable tasks of all but the current lane.
    pub fn queued(&self) -> usize {
        self.lanes.iter().map(|lane| lane.keys.len()).sum()
    }

    /// Moves every waiting task to the one queue that there is from now on.
    pub fn merge_into(&mut self, running: &mut VecDeque<usize>) {
        while let Some(Reverse((_, lane))) = self.waiting.pop() {
            running.append(&mut self.lanes[lane as usize].keys);
        }
        self.current = COMMON;
    }

    /// Queues the task, unless it is of the current lane.
    pub fn divert(&mut self, id: LaneId, key: usize, to_front: bool) -> bool {
        if id == self.current {
            return false;
        }
        let lane = &mut self.lanes[id as usize];
        if lane.keys.is_empty() {
            let least = self.busy_nanos.saturating_sub(HEAD_START_NANOS);
            lane.spent_nanos = lane.spent_nanos.max(least);
            self.waiting.push(Reverse((lane.spent_nanos, id)));
        }
        match to_front {
            true => lane.keys.push_front(key),
            false => lane.keys.push_back(key),
        }
        true
    }

    /// Leaves in `running` the queue of the lane whose turn it is.
    pub fn choose(&mut self, running: &mut VecDeque<usize>) {
        let current = &mut self.lanes[self.current as usize];
        if let Some(&Reverse((least, next))) = self.waiting.peek()
            && (running.is_empty() || least + STINT_NANOS < current.spent_nanos)
        {
            self.waiting.pop();
            if !running.is_empty() {
                (self.waiting).push(Reverse((current.spent_nanos, self.current)));
            }
            swap(running, &mut current.keys);
            swap(running, &mut self.lanes[next as usize].keys);
            self.current = next;
        }
        let spent_nanos = self.lanes[self.current as usize].spent_nanos;
        self.busy_nanos = self.busy_nanos.max(spent_nanos);
    }

    /// Tasks in no lane, such as the journal's, work for all. They get as much as the lanes together.
    pub fn charge(&mut self, took: Duration) {
        let sharers = match self.current {
            COMMON => self.waiting.len().max(1),
            _ => 1,
        };
        self.lanes[self.current as usize].spent_nanos += took.as_nanos() as u64 / sharers as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A task's key is its lane, and it is runnable again as soon as it has run.
    #[derive(Default)]
    struct Bench {
        lanes: Lanes,
        running: VecDeque<usize>,
    }

    impl Bench {
        fn wake(&mut self, lane: LaneId) {
            if !self.lanes.divert(lane, lane as usize, false) {
                self.running.push_back(lane as usize);
            }
        }

        fn run(&mut self, micros: impl Fn(LaneId) -> u64) -> LaneId {
            self.lanes.choose(&mut self.running);
            let lane = self.running.pop_front().unwrap() as LaneId;
            self.lanes.charge(Duration::from_micros(micros(lane)));
            lane
        }

        /// The microseconds that each lane gets.
        fn toil(&mut self, turns: usize, micros: impl Fn(LaneId) -> u64) -> [u64; 5] {
            let mut spent = [0; 5];
            for _ in 0..turns {
                let lane = self.run(&micros);
                spent[lane as usize] += micros(lane);
                self.wake(lane);
            }
            spent
        }
    }

    #[test]
    fn neither_many_tasks_nor_long_ones_earn_more_time() {
        let mut bench = Bench::default();
        let [crowded, slow, lone] = [(); 3].map(|()| bench.lanes.open());
        (0..300).for_each(|_| bench.wake(crowded));
        for lane in [slow, lone, COMMON] {
            bench.wake(lane);
        }
        let spent = bench.toil(100_000, |lane| if lane == slow { 400 } else { 7 });
        let each = spent[lone as usize];
        for lane in [crowded, slow] {
            assert!(
                spent[lane as usize].abs_diff(each) < each / 100,
                "{spent:?}"
            );
        }
        assert!(spent[0].abs_diff(3 * each) < each / 10, "{spent:?}");
    }

    #[test]
    fn a_quiet_lane_runs_next_but_saves_up_no_more_than_its_head_start() {
        let mut bench = Bench::default();
        let [flood, quiet] = [(); 2].map(|()| bench.lanes.open());
        (0..300).for_each(|_| bench.wake(flood));
        for _ in 0..100 {
            bench.toil(37, |_| 30);
            bench.wake(quiet);
            assert_eq!(bench.run(|_| 10), quiet);
        }
        bench.wake(quiet);
        let spent = bench.toil(1000, |_| 30);
        assert!(
            spent[quiet as usize] < spent[flood as usize] + 700,
            "{spent:?}"
        );
    }
}
