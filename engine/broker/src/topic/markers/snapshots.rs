//! The snapshots that a subscription may yet pass, and their stored form.

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_coord::record::{self, RecordError};
use geminga_log::{NOTE_BYTES_MAX, Offset};
use geminga_netproto::pulsar::marker::Place;

use super::records_generated as stored;

const FORMAT_VERSION: u16 = 1;

pub(crate) const NOTE: &str = "snapshots";

/// A consumer that changes cluster in the middle of a long backlog gets about 1% of it again.
const KEPT_MAX: usize = 128;

/// The rest of the note is for the clusters' names.
const KEPT_BYTES_MAX: usize = NOTE_BYTES_MAX / 4 * 3;

/// Whatever this log will ever get of another cluster's, up to that one's place, lies below `offset`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Snapshot {
    pub offset: Offset,
    /// In the order of the clusters.
    pub places: Vec<Place>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Snapshots {
    /// The other clusters, in name order.
    pub clusters: Vec<String>,
    /// The log's end when the last one was begun.
    pub covered: Option<Offset>,
    /// By offset.
    kept: Vec<Snapshot>,
}

impl Snapshots {
    pub fn across(clusters: Vec<String>) -> Self {
        Self {
            clusters,
            ..Self::default()
        }
    }

    pub fn count(&self) -> usize {
        self.kept.len()
    }

    fn words_each(&self) -> usize {
        1 + 2 * self.clusters.len()
    }

    /// When there are too many, the one goes whose loss leaves the smallest gap.
    pub fn push(&mut self, snapshot: Snapshot) {
        self.kept.pop_if(|last| last.offset == snapshot.offset);
        self.kept.push(snapshot);
        let fitting = KEPT_BYTES_MAX / (self.words_each() * size_of::<u64>());
        if self.kept.len() > fitting.clamp(2, KEPT_MAX) {
            let gap = |&at: &usize| self.kept[at + 1].offset.0 - self.kept[at - 1].offset.0;
            if let Some(least_missed) = (1..self.kept.len() - 1).min_by_key(gap) {
                self.kept.remove(least_missed);
            }
        }
    }

    fn count_passed(&self, first_unacked: Offset) -> usize {
        self.kept.partition_point(|it| it.offset <= first_unacked)
    }

    /// The latest one below which a subscription has acked everything.
    pub fn passed(&self, first_unacked: Offset) -> Option<&Snapshot> {
        self.kept[..self.count_passed(first_unacked)].last()
    }

    /// Keeps those that matter to subscriptions from this offset on.
    pub fn forget_before(&mut self, first_unacked: Offset) {
        let outdated = self.count_passed(first_unacked).saturating_sub(1);
        self.kept.drain(..outdated);
    }

    pub fn reach_beyond(&self, end: Offset) -> bool {
        self.kept.last().is_some_and(|last| last.offset > end)
    }

    /// If they do not fit in a note, only the incarnation is stored.
    pub fn encode(&self, incarnation: u64) -> Bytes {
        let mut builder = FlatBufferBuilder::new();
        let names: Vec<_> = (self.clusters.iter())
            .map(|name| builder.create_string(name))
            .collect();
        let mut words = Vec::with_capacity(self.kept.len() * self.words_each());
        for Snapshot { offset, places } in &self.kept {
            words.push(offset.0);
            words.extend(places.iter().flat_map(|it| [it.ledger_id, it.entry_id]));
        }
        let fields = stored::SnapshotsRecordArgs {
            incarnation,
            clusters: Some(builder.create_vector(&names)),
            covered: self.covered.map(|offset| offset.0),
            snapshots: Some(builder.create_vector(&words)),
        };
        let root = stored::SnapshotsRecord::create(&mut builder, &fields);
        match record::seal_table(FORMAT_VERSION, builder, root) {
            note if note.len() <= NOTE_BYTES_MAX => note,
            _ => Self::default().encode(incarnation),
        }
    }

    pub fn decode(note: &[u8]) -> Result<(u64, Self), RecordError> {
        let fields = record::open_table::<stored::SnapshotsRecord>(NOTE, note, FORMAT_VERSION)?;
        let names = fields.clusters().into_iter().flatten();
        let mut snapshots = Self::across(names.map(String::from).collect());
        snapshots.covered = fields.covered().map(Offset);
        let words: Vec<u64> = fields.snapshots().into_iter().flatten().collect();
        let rows = words.chunks_exact(snapshots.words_each());
        if !rows.remainder().is_empty() || !rows.clone().is_sorted_by_key(|row| row[0]) {
            return Err(RecordError::damaged(NOTE, "its snapshots are out of shape"));
        }
        let place = |&[ledger_id, entry_id]: &[u64; 2]| Place {
            ledger_id,
            entry_id,
        };
        snapshots.kept.extend(rows.map(|row| Snapshot {
            offset: Offset(row[0]),
            places: row[1..].as_chunks().0.iter().map(place).collect(),
        }));
        Ok((fields.incarnation(), snapshots))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taken(clusters: Vec<String>, offsets: impl IntoIterator<Item = u64>) -> Snapshots {
        let mut snapshots = Snapshots::across(clusters);
        for offset in offsets {
            let place = Place {
                ledger_id: 9,
                entry_id: offset + 1,
            };
            snapshots.push(Snapshot {
                offset: Offset(offset),
                places: vec![place; snapshots.clusters.len()],
            });
            snapshots.covered = Some(Offset(offset));
        }
        snapshots
    }

    #[test]
    fn a_subscription_passes_a_snapshot_with_the_last_entry_below_it() {
        let mut snapshots = taken(vec!["west".into()], [10, 20, 30]);
        let passed = |it: &Snapshots, first| it.passed(Offset(first)).map(|it| it.offset.0);
        let all = [9, 10, 29, 31].map(|first| passed(&snapshots, first));
        assert_eq!(all, [None, Some(10), Some(20), Some(30)]);
        snapshots.forget_before(Offset(29));
        assert_eq!((snapshots.count(), passed(&snapshots, 29)), (2, Some(20)));
    }

    #[test]
    fn a_long_backlog_keeps_snapshots_all_along_it() {
        let snapshots = taken(vec!["west".into()], 0..10_000);
        assert_eq!(snapshots.count(), KEPT_MAX);
        for first in 0..10_000 {
            let behind = first - snapshots.passed(Offset(first)).unwrap().offset.0;
            assert!(
                behind <= 200,
                "{behind} entries would come again at {first}"
            );
        }
    }

    #[test]
    fn the_note_fits_whatever_the_clusters() {
        for (clusters, name_bytes, survive) in [(1, 9, true), (30, 20, true), (9, 1024, false)] {
            let names = (0..clusters).map(|index| format!("{index:0name_bytes$}"));
            let snapshots = taken(names.collect(), 0..500);
            let note = snapshots.encode(7);
            assert!(note.len() <= NOTE_BYTES_MAX);
            let (incarnation, read) = Snapshots::decode(&note).unwrap();
            assert_eq!((incarnation, read == snapshots), (7, survive));
        }
    }

    #[test]
    fn the_first_format_still_reads() {
        let snapshots = taken(vec!["west".into()], [10, 20]);
        let sample = include_bytes!("snapshots-v1.bin");
        assert_eq!(Snapshots::decode(sample), Ok((7, snapshots)));
    }
}
