//! Sending and receiving snapshots, a piece at a time.

use std::sync::Arc;

use bytes::Bytes;
use geminga_coord::{MetadataError, Revision};
use geminga_shard::random;
use redb::ReadTransaction;

use super::Storage;
use super::pieces::{self, Position};
use super::records::Piece;
use super::ring::Ring;
use super::tables::{self, RECORDS};
use super::writer::{Done, Job};
use crate::types::{Snapshot, SnapshotMeta};

pub(crate) struct SnapshotData {
    storage: Storage,
    applied: SnapshotMeta,
    /// `None` for one that was received, and waits in the file to be installed.
    outgoing: Option<Outgoing>,
}

struct Outgoing {
    /// While it lives, no page of the file is used again.
    view: Arc<ReadTransaction>,
    transfer: u64,
    number: u64,
    /// `None` after the last piece.
    position: Option<Position>,
}

/// What the tables for incoming rows hold.
#[derive(Default)]
pub(super) enum Reception {
    #[default]
    Nothing,
    Partial {
        transfer: u64,
        next: u64,
        applied: SnapshotMeta,
    },
    /// Until its [`SnapshotData`] is dropped.
    Whole,
}

impl SnapshotData {
    /// `None` after the last. The first is small, and so a cheap way to learn that nobody listens.
    pub(crate) async fn next_piece(&mut self) -> Result<Option<Bytes>, MetadataError> {
        let Some(outgoing) = &mut self.outgoing else {
            return Err(invalid("a snapshot that was received cannot be sent on"));
        };
        let Some(position) = outgoing.position.clone() else {
            return Ok(None);
        };
        let mut piece = Piece {
            transfer: outgoing.transfer,
            number: outgoing.number,
            ..Piece::default()
        };
        let encoded = if piece.number == 0 {
            piece.applied = Some(self.applied.clone());
            piece.encode()
        } else {
            self.storage.spare_log_after(revision_of(&self.applied).0);
            let (view, bytes) = (outgoing.view.clone(), self.storage.limits.piece_bytes);
            let cut = self.storage.disk.aside(move |_| {
                let next = pieces::cut(&view, position, bytes, &mut piece)?;
                piece.is_last = next.is_none();
                Ok((piece.encode(), next))
            });
            let (encoded, next) = cut.await?;
            outgoing.position = next;
            encoded
        };
        outgoing.number += 1;
        Ok(Some(encoded))
    }
}

impl Drop for SnapshotData {
    fn drop(&mut self) {
        if self.outgoing.is_none() {
            self.storage.reception.take();
            self.storage.disk.submit(Job::Discard, drop);
        }
    }
}

impl Storage {
    pub(super) async fn view(&self) -> Result<Snapshot, MetadataError> {
        let read = self.disk.read(|view| {
            let applied = tables::read_applied(&view.open_table(RECORDS)?)?;
            Ok((view, applied))
        });
        let (view, applied) = read.await?;
        let outgoing = Outgoing {
            view: Arc::new(view),
            transfer: random::u64(),
            number: 0,
            position: Some(Position::FIRST),
        };
        Ok(self.snapshot(applied, Some(outgoing)))
    }

    fn snapshot(&self, applied: SnapshotMeta, outgoing: Option<Outgoing>) -> Snapshot {
        Snapshot {
            meta: applied.clone(),
            snapshot: SnapshotData {
                storage: self.clone(),
                applied,
                outgoing,
            },
        }
    }

    /// Stores a piece, and after the last gives the snapshot for openraft to install. A first piece
    /// ends any unfinished reception. [`MetadataError::Invalid`] has changed nothing, and tells the
    /// sender to start again.
    pub(crate) async fn receive(&self, piece: Bytes) -> Result<Option<Snapshot>, MetadataError> {
        let decoded = self.disk.aside(move |_| Ok(Piece::decode(&piece))).await?;
        let mut piece = decoded.map_err(|error| invalid(&error.to_string()))?;
        let whole = self.admit(&mut piece)?;
        let snapshot = whole.map(|applied| self.snapshot(applied, None));
        self.disk.write(Job::Gather(piece)).await?;
        Ok(snapshot)
    }

    /// Says what the snapshot covers if `piece` completes it.
    fn admit(&self, piece: &mut Piece) -> Result<Option<SnapshotMeta>, MetadataError> {
        let mut reception = self.reception.borrow_mut();
        let applied = match (&*reception, piece.applied.take()) {
            (Reception::Whole, _) => return Err(invalid("another snapshot is being installed")),
            (_, Some(applied)) if piece.number == 0 => {
                self.disk.submit(Job::Discard, drop);
                applied
            }
            (
                Reception::Partial {
                    transfer,
                    next,
                    applied,
                },
                None,
            ) if (*transfer, *next) == (piece.transfer, piece.number) => applied.clone(),
            _ => return Err(invalid("a piece of a snapshot is out of turn")),
        };
        if piece.is_last {
            *reception = Reception::Whole;
            return Ok(Some(applied));
        }
        *reception = Reception::Partial {
            transfer: piece.transfer,
            next: piece.number + 1,
            applied,
        };
        Ok(None)
    }

    pub(super) async fn install(&self, mut data: SnapshotData) -> Result<(), MetadataError> {
        // openraft's storage suite hands over another store's snapshot without sending it.
        while data.outgoing.is_some() {
            let piece = data.next_piece().await?;
            let piece = piece.ok_or_else(|| invalid("the snapshot was sent already"))?;
            if let Some(received) = self.receive(piece).await? {
                data = received.snapshot;
            }
        }
        let done = self.disk.write(Job::Install(data.applied.clone())).await?;
        let Done::Installed(leases) = done else {
            unreachable!("installing gives the leases");
        };
        self.leases.replace(super::by_id(leases));
        let revision = revision_of(&data.applied);
        self.ring
            .replace(Ring::new(revision, self.limits.ring_bytes));
        self.disk.changed.notify_all();
        Ok(())
    }
}

pub(super) fn revision_of(applied: &SnapshotMeta) -> Revision {
    Revision(applied.last_log_id.map_or(0, |id| id.index))
}

fn invalid(reason: &str) -> MetadataError {
    MetadataError::Invalid(reason.to_owned())
}
