//! The consumers that wait for room on one connection.
//!
//! Calling all at once would let the first take the room every time. Calling one at a time leaves
//! most of it unused when thousands have a message each. So as many are called as the room served
//! last time, and those that come too late for it keep their places.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use geminga_shard::sync::Notify;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Outside,
    Waiting,
    /// It has not found room since.
    Called,
}

pub(crate) struct Waiter {
    place: Cell<Place>,
    room: Rc<Notify>,
}

impl Waiter {
    pub fn new(room: Rc<Notify>) -> Rc<Self> {
        let place = Cell::new(Place::Outside);
        Rc::new(Self { place, room })
    }

    pub fn note_served(&self) {
        if self.place.get() == Place::Called {
            self.place.set(Place::Outside);
        }
    }
}

#[derive(Default)]
pub(crate) struct Line {
    waiting: VecDeque<Rc<Waiter>>,
    /// Of those that were called last.
    called: usize,
    too_late: Vec<Rc<Waiter>>,
}

impl Line {
    pub fn join(&mut self, waiter: &Rc<Waiter>) {
        match waiter.place.replace(Place::Waiting) {
            Place::Outside => self.waiting.push_back(waiter.clone()),
            Place::Called => self.too_late.push(waiter.clone()),
            Place::Waiting => {}
        }
    }

    /// Wakes those at the front. Returns whether there were any.
    pub fn call(&mut self) -> bool {
        let wanted = match self.too_late.len() {
            0 => 2 * self.called,
            too_late => self.called.saturating_sub(too_late),
        };
        for waiter in self.too_late.drain(..).rev() {
            self.waiting.push_front(waiter);
        }
        let count = wanted.max(1).min(self.waiting.len());
        for waiter in self.waiting.drain(..count) {
            waiter.place.set(Place::Called);
            waiter.room.notify_all();
        }
        if count > 0 {
            self.called = count;
        }
        count > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each round has room for `room` consumers, which all want more. Returns how often each was
    /// served, and how many calls that took.
    fn serve(consumers: usize, room: usize, rounds: usize) -> (Vec<usize>, usize) {
        let waiters: Vec<_> = (0..consumers).map(|_| Waiter::new(Rc::default())).collect();
        let (mut line, mut served, mut calls) = (Line::default(), vec![0; consumers], 0);
        waiters.iter().for_each(|waiter| line.join(waiter));
        for _ in 0..rounds {
            let order: Vec<_> = line.too_late.iter().chain(&line.waiting).cloned().collect();
            assert!(line.call());
            let called = order.iter().filter(|it| it.place.get() == Place::Called);
            for (turn, waiter) in called.enumerate() {
                calls += 1;
                if turn < room {
                    served[waiters
                        .iter()
                        .position(|it| Rc::ptr_eq(it, waiter))
                        .unwrap()] += 1;
                    waiter.note_served();
                }
                line.join(waiter);
            }
        }
        (served, calls)
    }

    #[test]
    fn all_are_served_alike_and_the_room_is_used_without_many_calls_in_vain() {
        for room in [1, 7, 100] {
            let (served, calls) = serve(300, room, 1000);
            let (least, most) = (served.iter().min().unwrap(), served.iter().max().unwrap());
            let total: usize = served.iter().sum();
            assert!(most - least <= 1);
            assert!(total >= room * 990, "{total}");
            assert!(calls <= total * 3 / 2, "{calls} for {total}");
        }
    }
}
