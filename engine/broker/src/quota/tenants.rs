//! Each tenant's part of a shard: its turns on the core, and its room for sends that a rate holds up.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use geminga_shard::lane::Lane;

use crate::TenantName;

/// With the clients' default of 1,000 sends in flight, it covers messages of 8 KiB.
const CONNECTION_BYTES_MAX: usize = 8 << 20;

/// What a connection may hold even though its tenant has no room left, so that one which waits for
/// each receipt is not paused for the floods of others.
const CONNECTION_BYTES_MIN: usize = 32 << 10;

/// For held sends.
struct Room {
    bytes: usize,
    /// The tenants that hold any.
    users: Cell<usize>,
}

pub(crate) struct Tenants {
    room: Rc<Room>,
    present: RefCell<BTreeMap<TenantName, Weak<Tenancy>>>,
}

impl Tenants {
    pub fn new(memory_bytes: usize) -> Self {
        let room = Room {
            bytes: memory_bytes / 4,
            users: Cell::new(0),
        };
        Self {
            room: Rc::new(room),
            present: RefCell::default(),
        }
    }

    pub fn get(&self, name: TenantName) -> Rc<Tenancy> {
        let mut present = self.present.borrow_mut();
        present
            .get(&name)
            .and_then(Weak::upgrade)
            .unwrap_or_else(|| {
                let tenancy = Rc::new(Tenancy {
                    name: name.clone(),
                    lane: Lane::new(),
                    room: self.room.clone(),
                    held_bytes: Cell::new(0),
                });
                present.retain(|_, tenancy| tenancy.strong_count() > 0);
                present.insert(name, Rc::downgrade(&tenancy));
                tenancy
            })
    }
}

/// It lasts while the tenant has a topic or a connection on the shard.
pub(crate) struct Tenancy {
    pub name: TenantName,
    pub lane: Lane,
    room: Rc<Room>,
    held_bytes: Cell<usize>,
}

impl Tenancy {
    pub fn change_held(&self, by_bytes: isize) {
        let before = self.held_bytes.get();
        let after = before.saturating_add_signed(by_bytes);
        self.held_bytes.set(after);
        (self.room.users).update(|users| users + usize::from(after > 0) - usize::from(before > 0));
    }

    fn part_bytes(&self) -> usize {
        self.room.bytes / self.room.users.get().max(2)
    }

    /// Pausing comes only after a read, which may bring a whole large frame on each of many
    /// connections. So far beyond its part, a connection may go no further than its least and one small read.
    pub fn has_no_room_for(&self, connection_bytes: usize) -> bool {
        connection_bytes > 4 * CONNECTION_BYTES_MIN
            && self.held_bytes.get() >= 2 * self.part_bytes()
    }

    /// How much one of its connections may hold at present before it is no longer read.
    pub fn connection_bytes_max(&self) -> usize {
        match self.held_bytes.get() < self.part_bytes() {
            true => CONNECTION_BYTES_MAX.min(self.room.bytes / 4),
            false => CONNECTION_BYTES_MIN,
        }
    }
}
