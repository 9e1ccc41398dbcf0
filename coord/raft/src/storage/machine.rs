//! The state machine, as openraft sees it.
//!
//! Applying is not synced. The entries are, and each sync also takes along whatever was applied
//! before it, so a member that crashes applies its last few entries again.

use std::io;

use futures::{Stream, TryStreamExt};
use geminga_coord::served::Written;
use geminga_coord::{MetadataError, Revision};
use openraft::RaftSnapshotBuilder;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::StoredMembershipOf;

use super::writer::{Done, Job};
use super::{SnapshotData, Storage};
use crate::types::{Entry, LogId, Snapshot, SnapshotMeta, Types};

pub(crate) struct Machine(pub(super) Storage);

impl Storage {
    /// Gives each entry's result.
    pub(super) async fn apply(&self, entries: Vec<Entry>) -> Result<Vec<Written>, MetadataError> {
        let Some(revision) = entries.last().map(|entry| Revision(entry.log_id.index)) else {
            return Ok(Vec::new());
        };
        let Done::Applied(effects) = self.disk.write(Job::Apply(entries)).await? else {
            unreachable!("applying has effects");
        };
        for (id, held) in effects.leases {
            match held {
                Some(held) => self.leases.borrow_mut().insert(id, held),
                None => self.leases.borrow_mut().remove(&id),
            };
        }
        self.ring.borrow_mut().advance(revision, effects.keys);
        self.disk.changed.notify_all();
        Ok(effects.results)
    }
}

impl Machine {
    async fn view(&self) -> io::Result<Snapshot> {
        self.0.view().await.map_err(io::Error::other)
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Built;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, StoredMembershipOf<Types>)> {
        let meta = self.view().await?.meta;
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, stream: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin,
    {
        let (entries, responders): (Vec<_>, Vec<_>) = stream.try_collect().await?;
        let results = self.0.apply(entries).await.map_err(io::Error::other)?;
        for (responder, result) in responders.into_iter().zip(results) {
            if let Some(responder) = responder {
                responder.send(result);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Built {
        Built(Some(self.view().await))
    }

    async fn install_snapshot(&mut self, _: &SnapshotMeta, data: SnapshotData) -> io::Result<()> {
        self.0.install(data).await.map_err(io::Error::other)
    }

    /// The state as it is now, which covers at least as much as any snapshot that was built.
    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let view = self.view().await?;
        Ok(view.meta.last_log_id.is_some().then_some(view))
    }
}

/// Building a snapshot is taking a view, which is done before the next entry is applied.
pub(crate) struct Built(Option<io::Result<Snapshot>>);

impl RaftSnapshotBuilder<Types> for Built {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let built = self.0.take();
        built.unwrap_or_else(|| Err(io::Error::other("the snapshot was built already")))
    }
}
