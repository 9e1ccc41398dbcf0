//! The messages that a consumer's client has, and when each is to be given back to its broker.

use std::collections::{BTreeMap, BTreeSet};

use geminga_netproto::client::AckTarget;
use geminga_shard::time::Instant;

use super::inflow::{FeedId, Origin};

/// About what one takes in both trees.
const FLIGHT_BYTES: usize = 192;

struct Flight {
    origin: Origin,
    due: Option<Instant>,
    is_nacked: bool,
}

/// Ledger ids are never shared, so a target names a message in any topic.
#[derive(Default)]
pub(super) struct Flights {
    all: BTreeMap<AckTarget, Flight>,
    by_due: BTreeSet<(Instant, AckTarget)>,
    nacked: usize,
}

impl Flights {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Those with neither an ack nor a negative one.
    pub fn unanswered(&self) -> usize {
        self.all.len() - self.nacked
    }

    pub fn bytes(&self) -> usize {
        self.all.len() * FLIGHT_BYTES
    }

    pub fn has(&self, target: &AckTarget) -> bool {
        self.all.contains_key(target)
    }

    pub fn add(&mut self, target: AckTarget, origin: Origin, due: Option<Instant>) {
        self.insert(target, origin, due, false);
    }

    /// Of one that is here, or else comes from `otherwise`. A second changes nothing.
    pub fn nack(&mut self, target: AckTarget, otherwise: Option<Origin>, due: Instant) {
        if !self.all.get(&target).is_some_and(|it| it.is_nacked)
            && let Some(origin) = self.remove(&target).or(otherwise)
        {
            self.insert(target, origin, Some(due), true);
        }
    }

    fn insert(&mut self, target: AckTarget, origin: Origin, due: Option<Instant>, is_nacked: bool) {
        self.by_due.extend(due.map(|due| (due, target)));
        self.nacked += usize::from(is_nacked);
        let flight = Flight {
            origin,
            due,
            is_nacked,
        };
        self.all.insert(target, flight);
    }

    pub fn remove(&mut self, target: &AckTarget) -> Option<Origin> {
        let flight = self.all.remove(target)?;
        if let Some(due) = flight.due {
            self.by_due.remove(&(due, *target));
        }
        self.nacked -= usize::from(flight.is_nacked);
        Some(flight.origin)
    }

    pub fn remove_all_of(&mut self, feed: FeedId) {
        let own = self.all.iter().filter(|(_, it)| it.origin.feed == feed);
        for target in Vec::from_iter(own.map(|(&target, _)| target)) {
            self.remove(&target);
        }
    }

    /// Forgets the lowest that have no chunks and will never fall due, until no more than `count` are left.
    pub fn forget_beyond(&mut self, count: usize) {
        let undated = self
            .all
            .iter()
            .filter(|(_, it)| it.due.is_none() && it.origin.chunks.is_empty());
        let excess = undated.take(self.all.len().saturating_sub(count));
        for target in Vec::from_iter(excess.map(|(&target, _)| target)) {
            self.remove(&target);
        }
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.by_due.first().map(|&(due, _)| due)
    }

    pub fn take_due(&mut self, now: Instant) -> Option<(AckTarget, Origin)> {
        let &(_, target) = self.by_due.first().filter(|&&(due, _)| due <= now)?;
        Some((target, self.remove(&target)?))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use geminga_netproto::client::MessageId;
    use geminga_shard::time;

    use super::*;

    fn target(entry: i64) -> AckTarget {
        MessageId { ledger: 1, entry }.into()
    }

    fn origin(feed: usize) -> Origin {
        Origin {
            feed: FeedId(feed),
            term: 0,
            chunks: Vec::new(),
        }
    }

    #[test]
    fn a_negative_ack_frees_the_window_and_replaces_the_time_out() {
        let (mut flights, start) = (Flights::default(), time::now());
        let at = |seconds| start + Duration::from_secs(seconds);
        for entry in 0..3 {
            flights.add(target(entry), origin(0), Some(at(10)));
        }
        flights.nack(target(0), None, at(20));
        flights.nack(target(0), None, at(1));
        flights.nack(target(7), None, at(1));
        flights.remove(&target(1));
        assert_eq!((flights.unanswered(), flights.count()), (1, 2));
        assert_eq!(flights.take_due(at(9)), None);
        assert_eq!(flights.take_due(at(19)), Some((target(2), origin(0))));
        assert_eq!(flights.take_due(at(19)), None);
        assert_eq!(flights.take_due(at(20)), Some((target(0), origin(0))));
        assert_eq!((flights.unanswered(), flights.next_due()), (0, None));
    }

    #[test]
    fn what_has_to_be_given_back_is_never_forgotten() {
        let mut flights = Flights::default();
        (0..4).for_each(|entry| flights.add(target(entry), origin(entry as usize % 2), None));
        flights.nack(target(0), None, time::now());
        flights.forget_beyond(3);
        let left = |flights: &Flights| [0, 1, 2, 3].map(|entry| flights.has(&target(entry)));
        assert_eq!(left(&flights), [true, false, true, true]);
        flights.remove_all_of(FeedId(0));
        assert_eq!(left(&flights), [false, false, false, true]);
        assert_eq!(flights.next_due(), None);
    }
}
