//! What the manifest says: the live files, and the directory's most recent rows.

use std::collections::BTreeMap;

use bytes::BufMut;
use geminga_journal::block;

use crate::LedgerId;
use crate::format::row::{Extent, Key, ROW_WORDS, Row, Words, join, split};
use crate::site::{FileId, Place};

/// Kinds below these are directory rows.
const COUNTERS: u32 = 16;
const SEGMENT: u32 = 17;
const RUN: u32 = 18;
const RUN_FREED: u32 = 19;
const RECENT_FLUSHED: u32 = 20;
const LIMBO: u32 = 21;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SegmentInfo {
    /// Otherwise a shard may be writing to it, and only `file_blocks` is known.
    pub sealed: bool,
    /// The blocks that count. Whatever follows was discarded, and is never read.
    pub blocks: u32,
    pub file_blocks: u32,
    pub index_blocks: u32,
    /// The sum of its extents in the directory.
    pub live_bytes: u32,
    /// The sum of their [`Extent::avoidable_reads`].
    pub avoidable_reads: u32,
}

impl SegmentInfo {
    /// Frees a segment whatever its file holds, which is therefore not recycled.
    pub const DISCARDED: Self = Self {
        sealed: true,
        blocks: 0,
        file_blocks: 1,
        index_blocks: 0,
        live_bytes: 0,
        avoidable_reads: 0,
    };

    /// A change to this takes the segment off the list.
    pub fn is_dead(&self) -> bool {
        self.sealed && self.live_bytes == 0
    }
}

/// One file of directory rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RunInfo {
    /// Of two rows with one key, that in the run of higher rank counts.
    pub rank: u64,
    pub blocks: u32,
    pub first: LedgerId,
    pub last: LedgerId,
}

impl RunInfo {
    pub fn may_hold(&self, ledger: LedgerId) -> bool {
        (self.first..=self.last).contains(&ledger)
    }
}

/// The last time that a start found confirmed records lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LimboState {
    /// The tail epoch that it began, or 0. Ledgers first heard of under a lower one are fenced.
    pub epoch: u64,
    pub active: bool,
}

/// An edit is a list of these, and a snapshot is the edit that leads there from nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    Row(Row),
    Counters {
        last_file: u64,
        tail_epoch: u64,
    },
    Segment(FileId, SegmentInfo),
    Run(FileId, RunInfo),
    RunFreed(FileId),
    /// The recent rows are now in a run.
    RecentFlushed,
    Limbo(LimboState),
}

impl Change {
    pub fn row(&self) -> Option<Row> {
        match *self {
            Self::Row(row) => Some(row),
            _ => None,
        }
    }

    fn encode(&self) -> Words {
        let (kind, [a, b, c, d, e]) = match *self {
            Self::Row(row) => return row.encode(),
            Self::Counters {
                last_file,
                tail_epoch,
            } => (COUNTERS, [last_file, tail_epoch, 0, 0, 0]),
            Self::Segment(id, info) => {
                let blocks = join(info.blocks, info.file_blocks);
                let sizes = join(info.index_blocks, info.live_bytes);
                let reads = info.avoidable_reads.into();
                (SEGMENT, [id.0, info.sealed.into(), blocks, sizes, reads])
            }
            Self::Run(id, run) => {
                let blocks = run.blocks.into();
                (RUN, [id.0, run.rank, blocks, run.first.0, run.last.0])
            }
            Self::RunFreed(id) => (RUN_FREED, [id.0, 0, 0, 0, 0]),
            Self::RecentFlushed => (RECENT_FLUSHED, [0; 5]),
            Self::Limbo(limbo) => (LIMBO, [limbo.epoch, limbo.active.into(), 0, 0, 0]),
        };
        [kind.into(), a, b, c, d, e, 0, 0]
    }

    fn decode(words: &Words) -> Result<Self, String> {
        let [kind, a, b, c, d, e, ..] = *words;
        Ok(match split(kind).0 {
            COUNTERS => Self::Counters {
                last_file: a,
                tail_epoch: b,
            },
            SEGMENT => {
                let info = SegmentInfo {
                    sealed: b != 0,
                    blocks: split(c).0,
                    file_blocks: split(c).1,
                    index_blocks: split(d).0,
                    live_bytes: split(d).1,
                    avoidable_reads: split(e).0,
                };
                Self::Segment(FileId(a), info)
            }
            RUN => {
                let run = RunInfo {
                    rank: b,
                    blocks: split(c).0,
                    first: LedgerId(d),
                    last: LedgerId(e),
                };
                Self::Run(FileId(a), run)
            }
            RUN_FREED => Self::RunFreed(FileId(a)),
            RECENT_FLUSHED => Self::RecentFlushed,
            LIMBO => Self::Limbo(LimboState {
                epoch: a,
                active: b != 0,
            }),
            _ => Self::Row(Row::decode(words)?),
        })
    }
}

pub(crate) fn encode(changes: impl Iterator<Item = Change>) -> Vec<u8> {
    let mut edit = Vec::new();
    for word in changes.flat_map(|change| change.encode()) {
        edit.put_u64_le(word);
    }
    edit
}

#[derive(Debug, Default)]
pub(crate) struct State {
    /// The counter of the newest file id.
    pub last_file: u64,
    /// How many ambiguous tails have been discarded, and how often limbo has begun.
    pub tail_epoch: u64,
    pub limbo: LimboState,
    pub segments: BTreeMap<FileId, SegmentInfo>,
    pub runs: BTreeMap<FileId, RunInfo>,
    /// Directory rows newer than those of every run.
    pub recent: BTreeMap<Key, Row>,
}

impl State {
    pub fn new_file(&mut self, place: Place) -> FileId {
        self.last_file += 1;
        FileId::new(self.last_file, place)
    }

    /// Whether this is a removal with nothing to hide in any run.
    pub fn is_needless(&self, row: &Row) -> bool {
        matches!(row, Row::Removed(key) if !self.runs.values().any(|run| run.may_hold(key.ledger)))
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Row(row) if self.is_needless(&row) => _ = self.recent.remove(&row.key()),
            Change::Row(row) => _ = self.recent.insert(row.key(), row),
            Change::Counters {
                last_file,
                tail_epoch,
            } => {
                self.last_file = self.last_file.max(last_file);
                self.tail_epoch = tail_epoch;
            }
            Change::Segment(id, info) => {
                self.last_file = self.last_file.max(id.counter());
                match info.is_dead() {
                    true => self.segments.remove(&id),
                    false => self.segments.insert(id, info),
                };
            }
            Change::Run(id, run) => {
                self.last_file = self.last_file.max(id.counter());
                self.runs.insert(id, run);
            }
            Change::RunFreed(id) => _ = self.runs.remove(&id),
            Change::RecentFlushed => self.recent.clear(),
            Change::Limbo(limbo) => self.limbo = limbo,
        }
    }

    pub fn apply_encoded(&mut self, edit: &[u8]) -> Result<(), String> {
        let (changes, []) = edit.as_chunks::<{ 8 * ROW_WORDS }>() else {
            return Err("an edit ends in the middle of a change".to_owned());
        };
        for change in changes {
            let words = change.as_chunks().0;
            let words = std::array::from_fn(|word| u64::from_le_bytes(words[word]));
            self.apply(Change::decode(&words)?);
        }
        Ok(())
    }

    pub fn counters(&self, tail_epoch: u64) -> Change {
        Change::Counters {
            last_file: self.last_file,
            tail_epoch,
        }
    }

    /// Runs come before rows, since a removal is kept only if a run may hold its row.
    pub fn snapshot(&self) -> impl Iterator<Item = Change> {
        let segments = self.segments.iter();
        std::iter::once(self.counters(self.tail_epoch))
            .chain((self.limbo.epoch > 0).then_some(Change::Limbo(self.limbo)))
            .chain(segments.map(|(&id, &info)| Change::Segment(id, info)))
            .chain(self.runs.iter().map(|(&id, &run)| Change::Run(id, run)))
            .chain(self.recent.values().copied().map(Change::Row))
    }

    /// The size of each listed segment with its index, and of each run.
    pub fn file_bytes(&self) -> impl Iterator<Item = (FileId, u64)> {
        let segments = self.segments.iter();
        let segments = segments.map(|(&id, info)| (id, info.file_blocks + info.index_blocks));
        let runs = self.runs.iter().map(|(&id, run)| (id, run.blocks));
        let files = segments.chain(runs);
        files.map(|(id, blocks)| (id, block::bytes_of(blocks)))
    }

    /// Takes an extent off its segment, in `touched`.
    pub fn release(&self, touched: &mut BTreeMap<FileId, SegmentInfo>, extent: &Extent) {
        if let Some(&listed) = self.segments.get(&extent.segment) {
            let info = touched.entry(extent.segment).or_insert(listed);
            let left = info.live_bytes.checked_sub(extent.bytes);
            info.live_bytes = left.expect("a segment's live bytes are the sum of its extents");
            info.avoidable_reads = info
                .avoidable_reads
                .saturating_sub(extent.avoidable_reads());
        }
    }
}
