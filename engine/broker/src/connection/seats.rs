//! Counts each role's connections, so that one role cannot take every seat.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use geminga_auth::Principal;
use geminga_shard::Budget;

/// A role may hold this many seats for each free one. Alone it gets eight ninths of them, and
/// however many roles crowd in, each leaves some for the next.
const HELD_PER_FREE_MAX: usize = 8;

/// Shared by all shards, and locked only when a connection begins or ends.
#[derive(Clone, Default)]
pub(crate) struct RoleSeats(Arc<Mutex<BTreeMap<Arc<str>, usize>>>);

pub(super) struct RoleSeat(RoleSeats, Arc<str>);

impl RoleSeats {
    /// `all` counts the broker's connections, this one included.
    pub(super) fn take(&self, principal: &Principal, all: &Budget) -> Option<RoleSeat> {
        let free = all.limit().saturating_sub(all.used());
        let mut roles = self.0.lock().expect("a panic ends the process");
        let held = roles.entry(principal.role.clone()).or_default();
        if *held > free.saturating_mul(HELD_PER_FREE_MAX) && !principal.is_superuser {
            return None;
        }
        *held += 1;
        Some(RoleSeat(self.clone(), principal.role.clone()))
    }
}

impl Drop for RoleSeat {
    fn drop(&mut self) {
        let mut roles = self.0.0.lock().expect("a panic ends the process");
        match roles.get_mut(&self.1) {
            Some(held @ 2..) => *held -= 1,
            _ => drop(roles.remove(&self.1)),
        }
    }
}
