//! The log and the vote, as openraft sees them.
//!
//! openraft's core waits for each of these calls, and sends no heartbeat meanwhile. So only saving a
//! vote waits for the disk.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};

use geminga_coord::MetadataError;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogIdOptionExt, LogState, RaftLogReader};

use super::Storage;
use super::records::encode_entry;
use super::tables::{self, LOG};
use super::writer::Job;
use crate::types::{Entry, LogId, Types, Vote};

/// One message to a member ends with the entry that takes it past this.
const MESSAGE_BYTES: u64 = 1 << 20;

/// Appending waits while the disk is this far behind.
const UNSYNCED_BYTES_MAX: u64 = 32 << 20;

pub(crate) struct Log(pub(super) Storage);

impl Log {
    async fn read(&self, range: Range<u64>, bytes_max: u64) -> Result<Vec<Entry>, MetadataError> {
        let (disk, entries) = (&self.0.disk, &self.0.entries);
        loop {
            disk.check()?;
            let removals = entries.borrow().removals;
            let (stored, recent) = entries.borrow().select(range.clone(), bytes_max);
            let Range { start, end } = stored;
            if stored.is_empty() {
                return Ok(recent);
            }
            let read = disk.read(move |view| {
                let (log, mut found) = (view.open_table(LOG)?, Vec::new());
                let read = tables::read_log(&log, start, end, &mut |entry, _| found.push(entry));
                Ok(read.and_then(|()| match start + found.len() as u64 {
                    next if next < end => Err(tables::lacks_entry(next)),
                    _ => Ok(found),
                }))
            });
            let read = read.await?;
            // Otherwise entries may be missing, or be another leader's, through no fault of the file.
            if entries.borrow().removals == removals {
                let mut found = read.map_err(|error| disk.fail(error))?;
                found.extend(recent);
                return Ok(found);
            }
        }
    }

    fn submit(&self, job: Job) -> io::Result<()> {
        self.0.disk.submit(job, drop);
        self.0.disk.check().map_err(io::Error::other)
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<Entry>> {
        let start = match range.start_bound() {
            Bound::Included(index) => *index,
            Bound::Excluded(index) => index.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(index) => index.saturating_add(1),
            Bound::Excluded(index) => *index,
            Bound::Unbounded => u64::MAX,
        };
        self.read(start..end, u64::MAX)
            .await
            .map_err(io::Error::other)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.read(start..end, MESSAGE_BYTES)
            .await
            .map_err(io::Error::other)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.0.standing.borrow().vote)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last_purged_log_id = self.0.standing.borrow().purged;
        Ok(LogState {
            last_purged_log_id,
            last_log_id: self.0.entries.borrow().last().or(last_purged_log_id),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.0.log()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        let standing = self.0.restand(|standing| standing.vote = Some(*vote));
        let saved = self.0.disk.write(Job::Promise(standing)).await;
        saved.map(drop).map_err(io::Error::other)
    }

    async fn append<I: IntoIterator<Item = Entry>>(
        &mut self,
        entries: I,
        flushed: IOFlushed<Types>,
    ) -> io::Result<()> {
        let storage = self.0.clone();
        let disk = &self.0.disk;
        let has_room = || storage.entries.borrow().unsynced_bytes < UNSYNCED_BYTES_MAX;
        disk.changed
            .wait_until(|| has_room() || disk.check().is_err())
            .await;

        let (mut encoded, mut total) = (Vec::new(), 0);
        for entry in entries {
            let bytes = encode_entry(&entry);
            total += bytes.len() as u64;
            encoded.push((entry.log_id.index, bytes.clone()));
            storage.entries.borrow_mut().append(entry, bytes.len());
        }
        disk.submit(Job::Append(encoded), move |done| {
            if done.is_ok() {
                storage.entries.borrow_mut().synced(total);
                storage.disk.changed.notify_all();
            }
            flushed.io_completed(done.map(drop).map_err(io::Error::other));
        });
        disk.check().map_err(io::Error::other)
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        let from = last.next_index();
        self.0.entries.borrow_mut().remove_all(from..u64::MAX);
        self.submit(Job::Truncate(from))
    }

    async fn purge(&mut self, last: LogId) -> io::Result<()> {
        let end = last.index.saturating_add(1);
        self.0.entries.borrow_mut().remove_all(0..end);
        let standing = self.0.restand(|standing| standing.purged = Some(last));
        self.submit(Job::Purge(standing))
    }
}
