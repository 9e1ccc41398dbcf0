//! The time of the leases, as one leader keeps it.
//!
//! The log says which leases exist. Renewals are the leader's memory, so the next leader gives each
//! lease its whole time again. That alone would keep a dead node's lease for as long as leaders keep
//! changing, so the time that a quiet lease has *spent* goes through the log too, and so does the
//! renewal that cancels it.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use geminga_coord::{Lease, LeaseId};
use geminga_shard::planted;
use geminga_shard::time::Instant;

/// What holders are given to find the store again: little while their connections stand, and
/// after a long outage enough to outlast a dial that began during it.
const GRACE: Duration = Duration::from_secs(1);
const LONG_GRACE: Duration = Duration::from_secs(5);
const LONG_OUTAGE: Duration = Duration::from_secs(5);

/// A longer gap in service is an outage.
const GAP_MAX: Duration = Duration::from_millis(500);

/// The least that passes before a lease's spent time is noted, or noted again.
const NOTE_AFTER: Duration = Duration::from_secs(1);

struct Term {
    ttl: Duration,
    end: Instant,
    /// It has spent the time since.
    idle_from: Instant,
    note_at: Instant,
    /// How often its spent time has been proposed, and how many of those a renewal has cancelled.
    notes: u64,
    cancelled: u64,
    /// Its end has been proposed, and may be committed whatever this leader hears later.
    is_ending: bool,
    /// Each renewal that waits for its answer holds a clone.
    waiting: Rc<()>,
}

/// What must be committed before a renewal is answered.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Renewal {
    Nothing,
    /// That it has spent no time. Pass the number to [`Terms::cancelled`].
    Cancel(u64),
    End,
}

pub(super) struct Terms {
    /// The Raft term in which this member leads.
    pub(super) reign: u64,
    terms: BTreeMap<LeaseId, Term>,
    served_at: Instant,
}

impl Terms {
    /// `outage` is for how long the group had no leader, if that is known.
    pub(super) fn inherit(
        reign: u64,
        leases: &[(Lease, Duration)],
        outage: Option<Duration>,
        now: Instant,
    ) -> Terms {
        let grace = match outage.is_some_and(|outage| outage <= LONG_OUTAGE) {
            true => GRACE,
            false => LONG_GRACE,
        };
        let terms = leases.iter().map(|&(Lease { id, ttl }, mut spent)| {
            if planted("every_leader_gives_a_lease_its_whole_time") {
                spent = Duration::ZERO;
            }
            let term = Term {
                end: now + ttl.saturating_sub(spent) + grace,
                idle_from: now - spent,
                note_at: now + NOTE_AFTER,
                notes: u64::from(!spent.is_zero()),
                ..Term::new(ttl, now)
            };
            (id, term)
        });
        Terms {
            reign,
            terms: terms.collect(),
            served_at: now,
        }
    }

    /// Says that the store serves at `now`, and has these leases.
    pub(super) fn observe(&mut self, leases: &[(Lease, Duration)], now: Instant) {
        let gap = now - std::mem::replace(&mut self.served_at, now);
        let mut known = std::mem::take(&mut self.terms);
        for &(Lease { id, ttl }, _) in leases {
            let term = match known.remove(&id) {
                Some(term) if gap > GAP_MAX && !planted("an_outage_counts_against_leases") => {
                    term.excused(gap, now)
                }
                Some(term) => term,
                None => Term::new(ttl, now),
            };
            self.terms.insert(id, term);
        }
    }

    pub(super) fn renew(&mut self, Lease { id, ttl }: Lease, now: Instant) -> Renewal {
        let term = self.terms.entry(id).or_insert_with(|| Term::new(ttl, now));
        if term.is_ending {
            return Renewal::End;
        }
        (term.end, term.idle_from, term.note_at) = (now + ttl, now, now + ttl / 2);
        match term.notes > term.cancelled {
            true => Renewal::Cancel(term.notes),
            false => Renewal::Nothing,
        }
    }

    /// The lease does not run out while the result is held: its holder cannot renew again before it
    /// has been answered.
    pub(super) fn await_renewal(&mut self, lease: Lease, now: Instant) -> Rc<()> {
        self.renew(lease, now);
        self.terms[&lease.id].waiting.clone()
    }

    pub(super) fn cancelled(&mut self, id: LeaseId, notes: u64) {
        if let Some(term) = self.terms.get_mut(&id) {
            term.cancelled = term.cancelled.max(notes);
        }
    }

    pub(super) fn has_work(&self, now: Instant) -> bool {
        let is_due = |term: &Term| term.is_overdue(now) || term.note_at <= now;
        self.terms.values().any(is_due)
    }

    /// The leases whose end is to be proposed. No renewal saves them from here on.
    pub(super) fn take_overdue(&mut self, now: Instant, most: usize) -> Vec<LeaseId> {
        let terms = self.terms.iter_mut();
        let overdue = terms.filter(|(_, term)| term.is_overdue(now));
        let overdue = overdue.take(most).map(|(&id, term)| {
            term.is_ending = true;
            id
        });
        overdue.collect()
    }

    /// The spent times that are to be proposed.
    pub(super) fn take_notes(&mut self, now: Instant, most: usize) -> Vec<(LeaseId, Duration)> {
        let terms = self.terms.iter_mut();
        let due = terms.filter(|(_, term)| term.note_at <= now && !term.is_ending);
        let notes = due.take(most).map(|(&id, term)| {
            let spent = now - term.idle_from;
            term.notes += 1;
            term.note_at = now + NOTE_AFTER.max(spent / 4);
            (id, spent)
        });
        notes.collect()
    }
}

impl Term {
    fn new(ttl: Duration, now: Instant) -> Term {
        Term {
            ttl,
            end: now + ttl,
            idle_from: now,
            // A holder renews after a third, so this is one that has missed a renewal.
            note_at: now + ttl / 2,
            notes: 0,
            cancelled: 0,
            is_ending: false,
            waiting: Rc::new(()),
        }
    }

    fn is_overdue(&self, now: Instant) -> bool {
        self.is_ending || (self.end <= now && Rc::strong_count(&self.waiting) == 1)
    }

    /// Nobody could renew during `outage`, so it counts against nobody.
    fn excused(self, outage: Duration, now: Instant) -> Term {
        let left = (self.end + outage - now).min(self.ttl);
        if left.is_zero() {
            return self;
        }
        // Short stalls may come again and again, and must not add up to a longer life.
        let left = match outage > LONG_OUTAGE {
            true => left + LONG_GRACE,
            false => left.max(GRACE.min(outage)),
        };
        Term {
            end: self.end.max(now + left),
            idle_from: now.min(self.idle_from + outage),
            note_at: (self.note_at + outage).min(now + self.ttl / 2),
            ..self
        }
    }
}
