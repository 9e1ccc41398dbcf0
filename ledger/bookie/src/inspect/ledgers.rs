//! The ledgers that a stopped bookie holds, and the entries of one.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, RangeInclusive};
use std::path::Path;

use super::Inspector;
use crate::catalog::state::State;
use crate::format::record::Item;
use crate::format::row::{Extent, Key, Listing, Row};
use crate::site::FileKind;
use crate::{EntryHeader, EntryId, Held, LedgerId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LedgerReport {
    pub ledger: LedgerId,
    pub fenced: bool,
    /// An ambiguous tail has been discarded since the bookie first heard of it.
    pub suspect: bool,
    /// Rising, and apart from each other. Within one, a striped ledger's ids have gaps.
    pub entries: Vec<RangeInclusive<EntryId>>,
    pub last_confirmed: Option<EntryId>,
    pub bytes: u64,
    pub segments: usize,
}

pub struct StoredEntry<'a> {
    pub header: EntryHeader,
    pub payload: &'a [u8],
    pub segment: &'a Path,
    /// Counted as in an index: without the blocks' stamps.
    pub offset: u32,
}

impl Inspector {
    /// In the order of their ids.
    pub fn ledgers(&self) -> Vec<LedgerReport> {
        let Some(state) = &self.state else {
            return Vec::new();
        };
        let rows = self.replayed_rows(state, |_| true);
        let ledgers = rows.chunk_by(|a, b| a.key().ledger == b.key().ledger);
        ledgers.map(|rows| report(state, rows)).collect()
    }

    /// Passes on the ledger's entries whose checksums hold, in rising runs, until `each` breaks.
    /// Returns whether the bookie knows the ledger.
    pub fn entries(
        &self,
        ledger: LedgerId,
        mut each: impl FnMut(StoredEntry<'_>) -> ControlFlow<()>,
    ) -> bool {
        let Some(state) = &self.state else {
            return false;
        };
        let rows = self.replayed_rows(state, |id| id == ledger);
        let mut extents: Vec<Extent> = rows.iter().filter_map(|row| row.extent()).collect();
        extents.sort_by_key(|extent| extent.first);
        let mut flow = ControlFlow::Continue(());
        for extent in extents {
            // Only a directory that has lost rows names a segment that is gone.
            let Some(info) = state.segments.get(&extent.segment) else {
                continue;
            };
            let segment = &self.path(FileKind::Segment, extent.segment);
            let offsets = extent.start..extent.end;
            self.walk(
                extent.segment,
                info,
                offsets.clone(),
                |offset, record, item| {
                    if let Item::Entry(header) = *item
                        && header.ledger == ledger
                        && offsets.contains(&offset)
                    {
                        flow = each(StoredEntry {
                            header,
                            payload: &record[record.len() - header.length as usize..],
                            segment,
                            offset,
                        });
                    }
                    flow
                },
            );
            if flow.is_break() {
                break;
            }
        }
        !rows.is_empty()
    }

    /// The live rows of the ledger directory, for the ledgers that `wanted` picks.
    pub(super) fn sealed_rows(
        &self,
        state: &State,
        wanted: impl Fn(LedgerId) -> bool,
    ) -> BTreeMap<Key, Row> {
        let mut rows = BTreeMap::new();
        let mut apply = |row: Row| match row {
            Row::Removed(key) => _ = rows.remove(&key),
            _ if wanted(row.key().ledger) => _ = rows.insert(row.key(), row),
            _ => {}
        };
        let mut runs: Vec<_> = state.runs.iter().collect();
        runs.sort_by_key(|(_, info)| info.rank);
        for (&id, _) in runs {
            self.scan_table(FileKind::Run, id, |words| {
                Row::decode(words).map(&mut apply)
            });
        }
        state.recent.values().copied().for_each(apply);
        rows
    }

    /// The same in key order, with those that a replay of the open segments would add.
    fn replayed_rows(&self, state: &State, wanted: impl Fn(LedgerId) -> bool) -> Vec<Row> {
        let mut rows = self.sealed_rows(state, &wanted);
        for (&id, info) in state.segments.iter().filter(|(_, info)| !info.sealed) {
            let replayed = self.summarise(id, info).0.rows.into_iter();
            let replayed = replayed.filter(|row| wanted(row.key().ledger));
            rows.extend(replayed.map(|row| (row.key(), row)));
        }
        rows.into_values().collect()
    }
}

fn report(state: &State, rows: &[Row]) -> LedgerReport {
    let Listing { marks, mut extents } = rows.iter().copied().collect();
    let held = Held::in_extents(&mut extents);
    let segments: BTreeSet<_> = extents.iter().map(|extent| extent.segment).collect();
    LedgerReport {
        ledger: rows[0].key().ledger,
        fenced: marks.is_some_and(|marks| marks.is_fenced(state.limbo.epoch)),
        suspect: marks.is_some_and(|marks| marks.tail_epoch < state.tail_epoch),
        entries: held.entries,
        last_confirmed: held.last_confirmed,
        bytes: held.bytes,
        segments: segments.len(),
    }
}
