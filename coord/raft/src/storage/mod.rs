//! One member's storage: its identity, vote, log and state machine, all in one redb file.
//!
//! A write costs one synced commit, which it shares with those that arrive beside it. The revision of
//! a key is the index of the entry that wrote it.

mod disk;
mod entries;
mod file;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod log;
mod machine;
mod pieces;
mod records;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
mod ring;
mod shorten;
mod snapshot;
mod state;
mod stopped;
mod tables;
mod worker;
mod writer;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use geminga_coord::embedded::tables::Rows;
use geminga_coord::served::{Changes, GroupId, MemberId, PAGE_BYTES};
use geminga_coord::{LeaseId, MetadataError, Revision, Versioned};
use geminga_shard::time::Instant;

use self::disk::Disk;
use self::entries::Entries;
pub use self::file::{Limits, StoreFile};
pub(crate) use self::log::Log;
pub(crate) use self::machine::Machine;
use self::records::{Held, Standing};
pub(crate) use self::records::{decode_entry, encode_entry};
use self::ring::Ring;
use self::snapshot::Reception;
pub(crate) use self::snapshot::SnapshotData;
pub use self::stopped::read_stopped;
use self::writer::{Job, Writer};

/// What it says of keys and leases is this member's applied state, which is current before a write
/// is answered. Dropping the last handle closes the file.
#[derive(Clone)]
pub(crate) struct Storage(Rc<Shared>);

pub(crate) struct Shared {
    disk: Rc<Disk>,
    limits: Limits,
    /// These two are as the file will have them once the queued jobs are done.
    standing: RefCell<Standing>,
    entries: RefCell<Entries>,
    leases: RefCell<BTreeMap<LeaseId, Held>>,
    ring: RefCell<Ring>,
    reception: RefCell<Reception>,
    /// The last index of each snapshot that was sent lately, and until when the log after it is kept.
    spared: RefCell<BTreeMap<u64, Instant>>,
}

impl Deref for Storage {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        drop(self.disk.close());
    }
}

impl Storage {
    pub(crate) fn start(file: StoreFile) -> io::Result<Self> {
        let revision = snapshot::revision_of(&file.state.applied);
        let disk = Disk::start(Writer {
            database: Arc::new(file.database),
            place: file.place,
            state: file.state,
            outcome_entries: file.limits.outcome_entries,
        })?;
        Ok(Self(Rc::new(Shared {
            disk,
            limits: file.limits,
            standing: RefCell::new(file.standing),
            entries: RefCell::new(file.entries),
            leases: RefCell::new(by_id(file.leases)),
            ring: RefCell::new(Ring::new(revision, file.limits.ring_bytes)),
            reception: RefCell::default(),
            spared: RefCell::default(),
        })))
    }

    pub(crate) fn log(&self) -> Log {
        Log(self.clone())
    }

    pub(crate) fn machine(&self) -> Machine {
        Machine(self.clone())
    }

    /// Finishes what was begun and lets go of the file. Later calls get [`MetadataError::Closed`].
    pub(crate) async fn close(&self) {
        self.disk.close().await;
    }

    /// Resolves once the file has failed. That is final, so the node should stop.
    pub(crate) fn failed(&self) -> impl Future<Output = MetadataError> + use<> {
        let disk = self.disk.clone();
        async move { disk.failed().await }
    }

    pub(crate) fn member_id(&self) -> MemberId {
        self.standing.borrow().member
    }

    /// It is set as soon as [`Self::set_group`] is first polled, and is durable before any later vote
    /// or entry.
    pub(crate) fn group(&self) -> Option<GroupId> {
        self.standing.borrow().group
    }

    /// A member is in one group for life.
    pub(crate) async fn set_group(&self, group: GroupId) -> Result<(), MetadataError> {
        if let Some(own) = self.group().filter(|own| *own != group) {
            let reason = format!("this member is in the group {own}, and cannot join {group}");
            return Err(MetadataError::Invalid(reason));
        }
        let standing = self.restand(|standing| standing.group = Some(group));
        self.disk.write(Job::Promise(standing)).await.map(drop)
    }

    /// The caller queues the result at once.
    fn restand(&self, change: impl FnOnce(&mut Standing)) -> Standing {
        let mut standing = self.standing.borrow_mut();
        change(&mut standing);
        standing.clone()
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.disk.bytes.get()
    }

    /// How long the commit in progress has taken, if there is one.
    pub(crate) fn committing_for(&self) -> Duration {
        let since = self.disk.committing_since.get();
        since.map_or(Duration::ZERO, Instant::elapsed)
    }

    /// The index of the last entry that was applied.
    pub(crate) fn revision(&self) -> Revision {
        self.ring.borrow().revision()
    }

    pub(crate) async fn get(&self, key: String) -> Result<Option<Versioned>, MetadataError> {
        let get = move |view| Rows::committed(&view, true)?.get(&key);
        self.disk.read(get).await
    }

    /// Stops after the row that takes the keys and values past [`PAGE_BYTES`].
    pub(crate) async fn list(
        &self,
        prefix: String,
        from: String,
        limit: usize,
    ) -> Result<Vec<(String, Versioned)>, MetadataError> {
        let list =
            move |view| Rows::committed(&view, true)?.list(&prefix, &from, limit, PAGE_BYTES);
        self.disk.read(list).await
    }

    /// Some or all of what changed above `after`, or `None` if that is no longer all known.
    pub(crate) fn changes(&self, after: Revision) -> Option<Changes> {
        self.ring.borrow().changes(after)
    }

    /// Resolves once a later revision is applied, or the file has failed or is closed.
    pub(crate) async fn applied_after(&self, after: Revision) {
        let ready = || self.revision() > after || self.disk.check().is_err();
        self.disk.changed.wait_until(ready).await;
    }

    pub(crate) fn leases(&self) -> Vec<Held> {
        self.leases.borrow().values().copied().collect()
    }

    pub(crate) fn lease(&self, id: LeaseId) -> Option<Held> {
        self.leases.borrow().get(&id).copied()
    }
}

fn by_id(leases: Vec<Held>) -> BTreeMap<LeaseId, Held> {
    leases.into_iter().map(|held| (held.0.id, held)).collect()
}

#[cfg(test)]
mod tests;
