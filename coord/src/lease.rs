//! Leases, and the table of them that our own back ends keep.
//!
//! A lease says that a process is probably alive. It gives no mutual exclusion: its holder may be
//! paused past its end, and a store may end every lease at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use geminga_shard::random;
use geminga_shard::time::Instant;

/// Added to every term when a store comes back, for the holders to notice and connect again.
pub(crate) const GRACE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LeaseId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: LeaseId,
    /// How long it lasts after each renewal. This may be more than was asked for.
    pub ttl: Duration,
}

impl Lease {
    /// Ids are random, so that the holder of one from a replaced store renews nobody else's. They
    /// are never zero, which on the wire means no lease.
    pub(crate) fn draw(ttl: Duration) -> Self {
        let id = LeaseId(random::u64() | 1);
        Self { id, ttl }
    }
}

struct Term {
    ttl: Duration,
    end: Instant,
    keys: BTreeSet<String>,
}

/// The leases that exist, each with its keys and the end of its time.
#[derive(Default)]
pub struct Leases {
    terms: BTreeMap<LeaseId, Term>,
    by_key: BTreeMap<String, LeaseId>,
}

impl Leases {
    pub(crate) fn is_empty(&self) -> bool {
        self.terms.is_empty()
    }

    pub(crate) fn contains(&self, id: LeaseId) -> bool {
        self.terms.contains_key(&id)
    }

    pub(crate) fn ids(&self) -> Vec<LeaseId> {
        self.terms.keys().copied().collect()
    }

    pub(crate) fn of_key(&self, key: &str) -> Option<LeaseId> {
        self.by_key.get(key).copied()
    }

    pub(crate) fn grant(&mut self, Lease { id, ttl }: Lease, now: Instant) {
        let (end, keys) = (now + ttl, BTreeSet::new());
        self.terms.insert(id, Term { ttl, end, keys });
    }

    /// Returns whether the lease still exists.
    pub(crate) fn renew(&mut self, id: LeaseId, now: Instant) -> bool {
        let term = self.terms.get_mut(&id);
        term.map(|term| term.end = now + term.ttl).is_some()
    }

    /// Nobody could renew before `back`, so that time counts against nobody.
    pub(crate) fn excuse_until(&mut self, back: Instant) {
        for term in self.terms.values_mut() {
            term.end = term.end.max(back + term.ttl + GRACE);
        }
    }

    pub(crate) fn overdue(&self, now: Instant) -> Vec<LeaseId> {
        let overdue = self.terms.iter().filter(|(_, term)| term.end <= now);
        overdue.map(|(&id, _)| id).collect()
    }

    /// Moves `key` to `lease`, or frees it from the one it had.
    pub(crate) fn attach(&mut self, key: &str, lease: Option<LeaseId>) {
        if let Some(old) = self.by_key.remove(key)
            && let Some(term) = self.terms.get_mut(&old)
        {
            term.keys.remove(key);
        }
        if let Some(id) = lease
            && let Some(term) = self.terms.get_mut(&id)
        {
            term.keys.insert(key.to_owned());
            self.by_key.insert(key.to_owned(), id);
        }
    }

    /// Returns the keys that end with the lease, or `None` if it has ended already.
    pub(crate) fn end(&mut self, id: LeaseId) -> Option<BTreeSet<String>> {
        let keys = self.terms.remove(&id)?.keys;
        for key in &keys {
            self.by_key.remove(key);
        }
        Some(keys)
    }
}
