//! The directory on disk: recent rows in the manifest, and older ones in sorted runs.
//!
//! Recent rows go to a new run when there are too many. The newest runs are merged whenever they
//! outweigh the one before them, so their number is logarithmic and so is the cost of a row.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use futures::{StreamExt, TryStreamExt, stream};
use geminga_journal::{IoContext, StorageError, block};
use geminga_shard::{Charge, Pacer, fs, time};

use super::Catalog;
use super::state::{Change, RunInfo};
use crate::LedgerId;
use crate::format::row::{Extent, Key, Listing, ROW_WORDS, Row, Words};
use crate::format::table::{Rows, Table, TableWriter};
use crate::site::{FileId, FileKind, Place, TICK};

const LOOKUPS_AT_ONCE: usize = 8;
/// Rows handled between two looks at the clock.
const ROWS_PER_STEP: usize = 256;

pub(super) type RunTable = Table<ROW_WORDS>;

struct Run {
    id: FileId,
    info: RunInfo,
    table: Rc<RunTable>,
}

impl Catalog {
    pub async fn listing(&self, ledger: LedgerId) -> Result<Listing, StorageError> {
        let rows = self.rows(ledger, FileId::ALL).await?;
        Ok(rows.into_iter().collect())
    }

    /// The same as [`Catalog::rows`], for many ledgers.
    pub(super) async fn rows_of(
        &self,
        ledgers: &[LedgerId],
        segments: Range<FileId>,
    ) -> Result<Vec<Row>, StorageError> {
        let lookups = stream::iter(ledgers).map(|&ledger| self.rows(ledger, segments.clone()));
        let mut lookups = lookups.buffered(LOOKUPS_AT_ONCE);
        let (mut rows, mut pacer) = (Vec::new(), Pacer::new());
        while let Some(found) = lookups.try_next().await? {
            rows.extend(found);
            pacer.pace().await;
        }
        Ok(rows)
    }

    /// A ledger's live rows for some segments, as they were when the call began.
    async fn rows(
        &self,
        ledger: LedgerId,
        segments: Range<FileId>,
    ) -> Result<Vec<Row>, StorageError> {
        let keys = Key::new(ledger, segments.start)..Key::new(ledger, segments.end);
        let mut found: BTreeMap<Key, Row> = {
            let state = self.state.borrow();
            let recent = state.recent.range(keys.clone());
            recent.map(|(&key, &row)| (key, row)).collect()
        };
        for run in self.runs_newest_first() {
            if !run.info.may_hold(ledger) {
                continue;
            }
            let is_before = |words: &Words| Key::of(words) < keys.start;
            let mut rows = run.table.seek(is_before).await?;
            while let Some(words) = rows.next().await?
                && Key::of(&words) < keys.end
            {
                let row = run.decode(&words)?;
                found.entry(row.key()).or_insert(row);
            }
        }
        let rows = found.into_values();
        Ok(rows.filter(|row| !matches!(row, Row::Removed(_))).collect())
    }

    /// Up to `limit` ledgers above `after` that have a live row, in order.
    pub async fn ledgers(
        &self,
        mut after: Option<LedgerId>,
        limit: usize,
    ) -> Result<Vec<LedgerId>, StorageError> {
        let (mut ledgers, mut pacer) = (Vec::new(), Pacer::new());
        while ledgers.len() < limit
            && let Some(ledger) = self.next_with_any_row(after).await?
        {
            let listing = self.listing(ledger).await?;
            if listing.marks.is_some() || !listing.extents.is_empty() {
                ledgers.push(ledger);
            }
            after = Some(ledger);
            pacer.pace().await;
        }
        Ok(ledgers)
    }

    async fn next_with_any_row(
        &self,
        after: Option<LedgerId>,
    ) -> Result<Option<LedgerId>, StorageError> {
        let Some(from) = after.map_or(Some(0), |ledger| ledger.0.checked_add(1)) else {
            return Ok(None);
        };
        let from = Key::new(LedgerId(from), FileId::NONE);
        let recent = self
            .state
            .borrow()
            .recent
            .range(from..)
            .next()
            .map(|row| *row.0);
        let mut keys = Vec::from_iter(recent);
        for run in self.runs_newest_first() {
            if run.info.last >= from.ledger {
                let is_before = |words: &Words| Key::of(words) < from;
                let mut rows = run.table.seek(is_before).await?;
                keys.extend(rows.next().await?.as_ref().map(Key::of));
            }
        }
        Ok(keys.into_iter().min().map(|key| key.ledger))
    }

    /// The live extents of some segments, for when their indexes cannot say which ledgers to look
    /// up. It reads the whole directory.
    pub async fn all_extents_in(
        &self,
        segments: &BTreeSet<FileId>,
    ) -> Result<Vec<Extent>, StorageError> {
        let is_wanted = |row: &Row| segments.contains(&row.key().segment);
        let mut found = self.state.borrow().recent.clone();
        found.retain(|_, row| is_wanted(row));
        let runs = self.runs_newest_first();
        let (mut merger, mut pacer) = (Merger::new(&runs), Pacer::new());
        while let Some(row) = merger.next().await? {
            if is_wanted(&row) {
                found.entry(row.key()).or_insert(row);
            }
            pacer.pace().await;
        }
        Ok(found.into_values().filter_map(Row::extent).collect())
    }

    fn runs_newest_first(&self) -> Vec<Run> {
        let (state, tables) = (self.state.borrow(), self.runs.borrow());
        let open = |(&id, &info)| {
            let table = Rc::clone(tables.get(&id)?);
            Some(Run { id, info, table })
        };
        let mut runs: Vec<Run> = state.runs.iter().filter_map(open).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.info.rank));
        runs
    }

    pub(super) async fn open_run(&self, id: FileId) -> Result<(), StorageError> {
        let path = self.site.path(FileKind::Run, id);
        let table = RunTable::open(&path, self.site.tag(id), &self.pages).await?;
        self.runs.borrow_mut().insert(id, Rc::new(table));
        Ok(())
    }

    /// The edit that has the effect of `changes`. If they would leave too many recent rows, all of
    /// those go to a new run first, and the edit lists that in their place.
    pub(super) async fn spill_rows(
        &self,
        _turn: &Charge,
        mut changes: Vec<Change>,
    ) -> Result<Vec<Change>, StorageError> {
        let rows_max = self.site.sizes.recent_rows_max;
        if self.state.borrow().recent.len() + changes.len() <= rows_max {
            return Ok(changes);
        }
        let (mut rows, mut pacer) = (self.state.borrow().recent.clone(), Pacer::new());
        for step in changes.chunks(ROWS_PER_STEP) {
            for row in step.iter().filter_map(Change::row) {
                match self.state.borrow().is_needless(&row) {
                    true => rows.remove(&row.key()),
                    false => rows.insert(row.key(), row),
                };
            }
            pacer.pace().await;
        }
        if rows.len() > rows_max {
            changes.retain(|change| change.row().is_none());
            changes.extend([self.write_run(rows).await?, Change::RecentFlushed]);
        }
        Ok(changes)
    }

    /// Returns the change that lists the run. There must be a row.
    async fn write_run(&self, rows: BTreeMap<Key, Row>) -> Result<Change, StorageError> {
        let ledger = |end: Option<&Key>| end.expect("there is a row").ledger;
        let (first, last) = (ledger(rows.keys().next()), ledger(rows.keys().next_back()));
        let id = self.state.borrow_mut().new_file(Place::Ledgers);
        let path = self.site.path(FileKind::Run, id);
        let bytes = block::bytes_of(RunTable::pages_for(rows.len()));
        self.volume(Place::Ledgers).create(&path, bytes).await?;
        let mut writer = TableWriter::open(&path, self.site.tag(id)).await?;
        for row in rows.into_values() {
            writer.push(row.encode()).await?;
        }
        let info = RunInfo {
            rank: id.counter(),
            blocks: writer.finish().await?,
            first,
            last,
        };
        self.publish_run(id).await?;
        Ok(Change::Run(id, info))
    }

    async fn publish_run(&self, id: FileId) -> Result<(), StorageError> {
        let dir = &self.site.ledger_dir;
        fs::sync_dir(dir).await.doing("sync", dir)?;
        self.open_run(id).await
    }

    pub(super) async fn merge_runs(self: Rc<Self>) {
        // Runs up to this rank are left alone, since one of them could not be read.
        let mut stuck_rank = 0;
        loop {
            let mut inputs = Vec::new();
            let due = || {
                inputs = self.runs_newest_first();
                inputs.retain(|run| run.info.rank > stuck_rank);
                inputs.truncate(runs_to_merge(inputs.iter().map(|run| run.info.blocks)));
                inputs.len() > 1 || self.is_closing()
            };
            self.changed.wait_until(due).await;
            if self.is_closing() || self.site.check_in_service().is_err() {
                return;
            }
            match self.merge(&inputs).await {
                Ok(Merged::Done) => {}
                Ok(Merged::Postponed) => {
                    let closing = self.changed.wait_until(|| self.is_closing());
                    _ = time::timeout(4 * TICK, closing).await;
                }
                Ok(Merged::Unreadable(error)) => {
                    tracing::error!("the ledger directory cannot be compacted: {error}");
                    stuck_rank = inputs[0].info.rank;
                }
                Err(error) => _ = self.site.fail(error),
            }
        }
    }

    /// `inputs` are the newest runs, newest first.
    async fn merge(&self, inputs: &[Run]) -> Result<Merged, StorageError> {
        let is_everything = inputs.len() == self.state.borrow().runs.len();
        let id = self.state.borrow_mut().new_file(Place::Ledgers);
        let (path, volume) = (
            self.site.path(FileKind::Run, id),
            self.volume(Place::Ledgers),
        );
        let bytes = block::bytes_of(inputs.iter().map(|run| run.info.blocks).sum());
        let floor = self.site.sizes.reserve_bytes / 2;
        if !volume.try_create(&path, bytes, floor).await? {
            return Ok(Merged::Postponed);
        }

        let mut writer = TableWriter::open(&path, self.site.tag(id)).await?;
        let mut merger = Merger::new(inputs);
        let mut ledgers = None;
        let mut pacer = Pacer::new();
        for count in 0_usize.. {
            let row = match merger.next().await {
                Ok(Some(row)) if !self.is_closing() => row,
                Ok(None) => break,
                interrupted => {
                    volume.remove(&path).await?;
                    return Ok(interrupted.map_or_else(Merged::Unreadable, |_| Merged::Postponed));
                }
            };
            // A removal has done its work once no older run is left.
            if !(is_everything && matches!(row, Row::Removed(_))) {
                let ledger = row.key().ledger;
                ledgers.get_or_insert((ledger, ledger)).1 = ledger;
                writer.push(row.encode()).await?;
            }
            if count.is_multiple_of(ROWS_PER_STEP) {
                pacer.pace().await;
            }
        }

        let mut changes: Vec<_> = inputs.iter().map(|run| Change::RunFreed(run.id)).collect();
        if let Some((first, last)) = ledgers {
            let info = RunInfo {
                rank: inputs[0].info.rank,
                blocks: writer.finish().await?,
                first,
                last,
            };
            volume.trim(&path, block::bytes_of(info.blocks)).await?;
            self.publish_run(id).await?;
            changes.push(Change::Run(id, info));
        } else {
            volume.remove(&path).await?;
        }
        self.commit(&self.turn().await, changes).await?;
        for run in inputs {
            self.runs.borrow_mut().remove(&run.id);
            // A lookup that began earlier may still be reading it.
            let bytes = block::bytes_of(run.info.blocks);
            volume.unlink(run.table.path(), bytes).await?;
        }
        Ok(Merged::Done)
    }
}

enum Merged {
    Done,
    Postponed,
    Unreadable(StorageError),
}

/// How many of the newest runs to merge, given their sizes: through the oldest that is no larger
/// than all the newer ones together.
fn runs_to_merge(blocks_newest_first: impl Iterator<Item = u32>) -> usize {
    let (mut newer, mut count) = (0, 0);
    for (index, blocks) in blocks_newest_first.enumerate() {
        if u64::from(blocks) <= newer {
            count = index + 1;
        }
        newer += u64::from(blocks);
    }
    count
}

impl Run {
    fn decode(&self, words: &Words) -> Result<Row, StorageError> {
        Row::decode(words).map_err(|why| StorageError::damaged(self.table.path(), why))
    }
}

/// The rows of several runs in key order, the newest of each key only.
struct Merger<'a> {
    /// Each run, its unread rows, and the row read ahead.
    inputs: Vec<(&'a Run, Rows<'a, ROW_WORDS>, Option<Row>)>,
}

impl<'a> Merger<'a> {
    fn new(newest_first: &'a [Run]) -> Self {
        let inputs = newest_first.iter().map(|run| (run, run.table.scan(), None));
        Self {
            inputs: inputs.collect(),
        }
    }

    async fn next(&mut self) -> Result<Option<Row>, StorageError> {
        for (run, rows, head) in &mut self.inputs {
            if head.is_none()
                && let Some(words) = rows.next().await?
            {
                *head = Some(run.decode(&words)?);
            }
        }
        let heads = self.inputs.iter().filter_map(|(_, _, head)| *head);
        let Some(lowest) = heads.min_by_key(Row::key) else {
            return Ok(None);
        };
        for (_, _, head) in &mut self.inputs {
            head.take_if(|row| row.key() == lowest.key());
        }
        Ok(Some(lowest))
    }
}
