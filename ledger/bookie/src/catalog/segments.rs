//! A segment's life in the catalog: listed while open, sealed with an index, and freed once the
//! ledgers in it have been deleted.

use std::collections::BTreeMap;

use geminga_journal::{IoContext, StorageError, block};
use geminga_shard::fs;

use super::Catalog;
use super::state::{Change, SegmentInfo};
use crate::LedgerId;
use crate::format::index::{IndexTable, Span, Summary};
use crate::format::row::Row;
use crate::format::table::TableWriter;
use crate::site::{FileId, FileKind};

/// Ledgers deleted in one turn. A shard that needs a segment may be waiting for the next.
const DELETIONS_PER_TURN: usize = 256;

impl Catalog {
    /// Lists a granted segment whose header is durable. Only now may records be written to it.
    pub async fn list_open(&self, segment: FileId, file_blocks: u32) -> Result<(), StorageError> {
        let dir = self.site.dir(segment.place());
        fs::sync_dir(dir).await.doing("sync", dir)?;
        let info = SegmentInfo {
            file_blocks,
            ..SegmentInfo::default()
        };
        let changes = vec![Change::Segment(segment, info)];
        self.commit(&self.turn().await, changes).await
    }

    /// Frees a granted segment that no record was written to, whether or not it was listed.
    pub async fn discard(&self, segment: FileId) -> Result<(), StorageError> {
        let changes = vec![Change::Segment(segment, SegmentInfo::DISCARDED)];
        self.commit(&self.turn().await, changes).await
    }

    pub fn is_listed(&self, segment: FileId) -> bool {
        self.state.borrow().segments.contains_key(&segment)
    }

    /// Seals a segment whose end is durable.
    pub async fn seal(&self, summary: Summary) -> Result<(), StorageError> {
        self.site.check_in_service()?;
        let info = self.finish_files(&summary).await?;
        let changes = sealing(summary.segment, info, summary.rows);
        self.commit(&self.turn().await, changes.collect()).await
    }

    /// Cuts a segment down to the blocks that count, and writes its index.
    pub(super) async fn finish_files(
        &self,
        summary: &Summary,
    ) -> Result<SegmentInfo, StorageError> {
        let path = self.site.path(FileKind::Segment, summary.segment);
        let volume = self.volume(summary.segment.place());
        volume.trim(&path, block::bytes_of(summary.blocks)).await?;
        self.index(summary, summary.blocks).await
    }

    /// Writes a segment's index, if it needs one.
    pub(super) async fn index(
        &self,
        summary: &Summary,
        file_blocks: u32,
    ) -> Result<SegmentInfo, StorageError> {
        let index_blocks = match summary.spans.is_empty() {
            true => 0,
            false => self.write_index(summary.segment, &summary.spans).await?,
        };
        Ok(SegmentInfo {
            sealed: true,
            blocks: summary.blocks,
            file_blocks,
            index_blocks,
            ..SegmentInfo::default()
        })
    }

    async fn write_index(&self, segment: FileId, spans: &[Span]) -> Result<u32, StorageError> {
        let path = self.site.path(FileKind::Index, segment);
        let bytes = block::bytes_of(IndexTable::pages_for(spans.len()));
        self.volume(segment.place()).create(&path, bytes).await?;
        let mut writer = TableWriter::open(&path, self.site.tag(segment)).await?;
        for span in spans {
            writer.push(span.encode()).await?;
        }
        let blocks = writer.finish().await?;
        let dir = self.site.dir(segment.place());
        fs::sync_dir(dir).await.doing("sync", dir)?;
        Ok(blocks)
    }

    /// Builds a sealed segment's index again, unless it turns out to be sound.
    pub async fn repair_index(&self, segment: FileId) -> Result<(), StorageError> {
        // The turn keeps the segment from being freed meanwhile, and other repairs out.
        let _turn = self.turn().await;
        self.site.check_in_service()?;
        let listed = self.state.borrow().segments.get(&segment).copied();
        let Some(info) = listed.filter(|info| info.sealed) else {
            return Ok(());
        };
        let path = self.site.path(FileKind::Index, segment);
        let checked = async {
            let table = IndexTable::open(&path, self.site.tag(segment), &self.pages).await?;
            let mut rows = table.scan();
            while rows.next().await?.is_some() {}
            Ok(())
        };
        match checked.await {
            Err(error @ (StorageError::Damaged { .. } | StorageError::Io { .. })) => {
                tracing::warn!("rebuilding an index from its segment: {error}");
            }
            outcome => return outcome,
        }
        let summary = self.scan_sealed(segment, info.blocks).await?;
        let rewritten = async {
            self.volume(segment.place()).remove(&path).await?;
            self.write_index(segment, &summary.spans).await
        };
        rewritten.await.map_err(|error| self.site.fail(error))?;
        Ok(())
    }

    /// Removes all that sealed segments hold of these ledgers, and their marks.
    pub async fn delete(&self, mut ledgers: Vec<LedgerId>) -> Result<(), StorageError> {
        ledgers.sort_unstable();
        ledgers.dedup();
        for ledgers in ledgers.chunks(DELETIONS_PER_TURN) {
            let turn = self.turn().await;
            let rows = self.rows_of(ledgers, FileId::ALL).await?;
            if !rows.is_empty() {
                self.commit(&turn, self.removing(&rows)).await?;
            }
            // Not sooner: a move that began during the commit still saw the rows.
            self.moves.borrow_mut().note_deleted(ledgers);
        }
        Ok(())
    }

    /// The changes that take live rows out of the directory, and their bytes off their segments.
    pub(super) fn removing(&self, rows: &[Row]) -> Vec<Change> {
        let state = self.state.borrow();
        let mut touched = BTreeMap::new();
        for extent in rows.iter().filter_map(|row| row.extent()) {
            state.release(&mut touched, &extent);
        }
        let removals = rows.iter().map(|row| Change::Row(Row::Removed(row.key())));
        let segments = touched
            .into_iter()
            .map(|(id, info)| Change::Segment(id, info));
        removals.chain(segments).collect()
    }
}

/// The changes that list a sealed segment with these rows. With no extent, it is freed at once.
pub(super) fn sealing(
    segment: FileId,
    mut info: SegmentInfo,
    rows: Vec<Row>,
) -> impl Iterator<Item = Change> {
    for extent in rows.iter().filter_map(|row| row.extent()) {
        info.live_bytes += extent.bytes;
        info.avoidable_reads += extent.avoidable_reads();
    }
    let rows = rows.into_iter().map(Change::Row);
    rows.chain([Change::Segment(segment, info)])
}
