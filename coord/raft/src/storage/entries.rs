//! What is known of the log without reading the file: every entry's id and size, and the newest
//! entries themselves, so that they are replicated while they are being synced.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::types::{Entry, LogId};

/// Entries stay in memory up to this, and beyond it for as long as they are not in the file.
const RECENT_BYTES_MAX: u64 = 2 << 20;

#[derive(Default)]
pub(super) struct Entries {
    all: BTreeMap<u64, (LogId, u64)>,
    bytes: u64,
    /// An unbroken end of the log.
    recent: BTreeMap<u64, Entry>,
    recent_bytes: u64,
    /// Of appends that the file has not confirmed, including ones that were truncated since.
    pub(super) unsynced_bytes: u64,
    /// Counts removals, which overtake a read of the file.
    pub(super) removals: u64,
}

impl Entries {
    pub(super) fn found(&mut self, id: LogId, bytes: usize) {
        self.remove(id.index);
        self.bytes += bytes as u64;
        self.all.insert(id.index, (id, bytes as u64));
    }

    pub(super) fn append(&mut self, entry: Entry, bytes: usize) {
        self.found(entry.log_id, bytes);
        self.recent_bytes += bytes as u64;
        self.unsynced_bytes += bytes as u64;
        self.recent.insert(entry.log_id.index, entry);
    }

    /// Appends are synced in order, so those that are not yet lie within the last `unsynced_bytes`.
    pub(super) fn synced(&mut self, bytes: u64) {
        self.unsynced_bytes -= bytes;
        while let Some(oldest) = self.recent.first_entry() {
            let rest = self.recent_bytes - self.all[oldest.key()].1;
            if rest < RECENT_BYTES_MAX.max(self.unsynced_bytes) {
                break;
            }
            oldest.remove();
            self.recent_bytes = rest;
        }
    }

    pub(super) fn remove_all(&mut self, range: Range<u64>) {
        self.removals += 1;
        let indexes: Vec<_> = self.all.range(range).map(|(index, _)| *index).collect();
        indexes.into_iter().for_each(|index| self.remove(index));
    }

    fn remove(&mut self, index: u64) {
        if let Some((_, bytes)) = self.all.remove(&index) {
            self.bytes -= bytes;
            self.recent_bytes -= self.recent.remove(&index).map_or(0, |_| bytes);
        }
    }

    pub(super) fn last(&self) -> Option<LogId> {
        self.all.values().next_back().map(|(id, _)| *id)
    }

    /// How many entries there are, and their bytes.
    pub(super) fn size(&self) -> (u64, u64) {
        (self.all.len() as u64, self.bytes)
    }

    /// The entries of `range` that exist, up to the one that takes them past `bytes_max`: first the
    /// indexes of those that must be read from the file, then the others.
    pub(super) fn select(&self, range: Range<u64>, bytes_max: u64) -> (Range<u64>, Vec<Entry>) {
        let (mut stored, mut recent, mut total) = (0..0, Vec::new(), 0);
        for (&index, (_, bytes)) in self.all.range(range.start..range.end.max(range.start)) {
            match self.recent.get(&index) {
                Some(entry) => recent.push(entry.clone()),
                None if stored.is_empty() => stored = index..index + 1,
                None => stored.end = index + 1,
            }
            total += bytes;
            if total > bytes_max {
                break;
            }
        }
        (stored, recent)
    }

    /// The newest entry that does not fit, counting back from the end.
    pub(super) fn beyond(&self, entries_max: u64, bytes_max: u64) -> Option<u64> {
        let (mut entries, mut total) = (0, 0);
        let beyond = self.all.iter().rev().find(|(_, (_, bytes))| {
            (entries, total) = (entries + 1, total + bytes);
            entries > entries_max || total > bytes_max
        });
        beyond.map(|(index, _)| *index)
    }
}
