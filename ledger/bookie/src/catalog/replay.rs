//! Starting up: checking the files against the manifest, and sealing what a crash left open.
//!
//! Every step may be cut short by another crash and repeated. When this is done no segment is
//! open, so nothing depends on how many shards wrote them.

use std::collections::{BTreeSet, VecDeque};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use geminga_journal::{Batch, IoContext, Manifest, Record, Scanner, StorageError, Tail, block};
use geminga_shard::{Pacer, fs};

use super::Catalog;
use super::segments::sealing;
use super::state::{Change, SegmentInfo};
use crate::format::index::Summary;
use crate::format::indexer::Indexer;
use crate::format::record::Item;
use crate::site::{FileId, FileKind, Place};

impl Catalog {
    /// Returns the segments whose tails were ambiguous in a way that deserves a look.
    pub(super) async fn recover(&self) -> Result<Vec<PathBuf>, StorageError> {
        let (strays, missing) = self.check_files().await?;
        let runs: Vec<FileId> = self.state.borrow().runs.keys().copied().collect();
        for run in runs {
            self.open_run(run).await?;
        }
        // What was read may not be durable, until this has written it anew.
        self.write_edit(&self.turn().await, Vec::new()).await?;
        for (kind, id) in strays {
            let path = self.site.path(kind, id);
            fs::remove(&path).await.doing("remove", &path)?;
        }
        if !missing.is_empty() {
            self.forget_missing(&missing).await?;
            self.remove_freed().await?;
        }

        let mut ambiguous = Vec::new();
        // A shard uses its segments in the order of their ids, and later marks must win.
        for (id, info) in self.segments_where(|info| !info.sealed) {
            match self.replay(id, info.file_blocks).await {
                Ok(Tail::Ambiguous { blank: false }) => {
                    ambiguous.push(self.site.path(FileKind::Segment, id));
                }
                Ok(_) => {}
                Err(error @ StorageError::Damaged { .. }) if self.site.has_peers => {
                    tracing::error!("entering limbo, since {error}");
                    self.salvage(id).await?;
                }
                Err(error) => return Err(error),
            }
            self.remove_freed().await?;
        }
        // A discarded tail is evidence, so it is cut off only now that the verdict is stored.
        let mut trimmed = Vec::new();
        for (id, mut info) in self.segments_where(|info| info.file_blocks > info.blocks) {
            let path = self.site.path(FileKind::Segment, id);
            let volume = self.volume(id.place());
            volume.trim(&path, block::bytes_of(info.blocks)).await?;
            info.file_blocks = info.blocks;
            trimmed.push(Change::Segment(id, info));
        }
        if !trimmed.is_empty() {
            self.commit(&self.turn().await, trimmed).await?;
        }
        for (&id, &info) in &self.state.borrow().segments {
            self.moves.borrow_mut().consider(&self.site, id, info);
        }
        self.count_files();
        self.measure().await?;
        Ok(ambiguous)
    }

    /// Only now does the manifest have every length right, since a seal cuts its file down first.
    fn count_files(&self) {
        let state = self.state.borrow();
        for volume in &self.volumes {
            let files = state.file_bytes();
            let own = files.filter(|(id, _)| std::ptr::eq(self.volume(id.place()), volume));
            volume.set_used(own.map(|(_, bytes)| bytes).sum());
        }
    }

    fn segments_where(&self, test: impl Fn(&SegmentInfo) -> bool) -> Vec<(FileId, SegmentInfo)> {
        let state = self.state.borrow();
        let segments = state.segments.iter().filter(|(_, info)| test(info));
        segments.map(|(&id, &info)| (id, info)).collect()
    }

    /// Returns the files that are not listed, and the listed segments that are missing. Only a
    /// bookie with peers can do without those.
    async fn check_files(
        &self,
    ) -> Result<(BTreeSet<(FileKind, FileId)>, BTreeSet<FileId>), StorageError> {
        let (mut files, mut missing) = (BTreeSet::new(), BTreeSet::new());
        for place in [Place::Journal, Place::Ledgers] {
            let dir = self.site.dir(place);
            let names = fs::list(dir).await.doing("list", dir)?;
            let numbered = names.iter().filter_map(|name| FileKind::parse(name));
            files.extend(numbered.filter(|(_, id)| id.place() == place));
        }
        let last_file = {
            let state = self.state.borrow();
            for (&id, info) in &state.segments {
                if !files.remove(&(FileKind::Segment, id)) {
                    missing.insert(id);
                }
                // A missing index is rebuilt when it is first needed.
                if info.sealed {
                    files.remove(&(FileKind::Index, id));
                }
            }
            for &id in state.runs.keys() {
                files.remove(&(FileKind::Run, id));
            }
            state.last_file
        };
        if let Some(&id) = missing.first().filter(|_| !self.site.has_peers) {
            let path = self.site.path(FileKind::Segment, id);
            let why = "the manifest lists it, but it is missing";
            return Err(StorageError::damaged(&path, why));
        }
        // Records are written to a journal segment only after the manifest lists it.
        for &(kind, id) in &files {
            let unheard_of = id.counter() > last_file && id.place() == Place::Journal;
            if kind == FileKind::Segment && unheard_of && self.holds_records(id).await {
                let segment = self.site.path(kind, id);
                let why = format!("it is older than {}", segment.display());
                let manifest = self.site.ledger_dir.join(Manifest::NAME);
                return Err(StorageError::damaged(&manifest, why));
            }
        }
        Ok((files, missing))
    }

    async fn holds_records(&self, id: FileId) -> bool {
        let path = self.site.path(FileKind::Segment, id);
        match Scanner::open(&path, self.site.tag(id)).await {
            Ok(mut scanner) => matches!(scanner.next_batch().await, Ok(Some(_))),
            Err(_) => false,
        }
    }

    /// Seals an open segment, in one edit with the verdict on its tail.
    async fn replay(&self, id: FileId, file_blocks: u32) -> Result<Tail, StorageError> {
        let path = self.site.path(FileKind::Segment, id);
        let mut scanner = Scanner::open(&path, self.site.tag(id)).await?;
        let mut indexer = Indexer::new(id);
        let mut unvouched: VecDeque<Batch> = VecDeque::new();
        while let Some(batch) = scanner.next_batch().await? {
            while let Some(vouched) = unvouched.pop_front_if(|held| held.end <= batch.watermark) {
                note_batch(&mut indexer, &vouched, &path)?;
            }
            unvouched.push_back(batch);
        }
        let tail = scanner.tail().await?;

        let mut changes = Vec::new();
        let blocks = unvouched.front().map_or(1, |batch| batch.start);
        let copy = self.copy_unvouched(&unvouched, &mut indexer, &path).await?;
        let summary = indexer.summary(blocks);
        let info = self.index(&summary, file_blocks).await?;
        changes.extend(sealing(id, info, summary.rows));
        if let Some(copy) = copy {
            let info = self.finish_files(&copy).await?;
            changes.extend(sealing(copy.segment, info, copy.rows));
        }
        if let Tail::Ambiguous { blank } = tail {
            let state = self.state.borrow();
            changes.push(state.counters(state.tail_epoch + 1));
            let (path, block) = (path.display(), scanner.position());
            match blank {
                true => tracing::info!("{path} was not closed, and ends at block {block}"),
                false => tracing::warn!(
                    "{path} ends in an unreadable batch at block {block}, which is dropped. After \
                     a power cut this is a write that was never acknowledged; otherwise the disk \
                     may have damaged the last one that was"
                ),
            }
        }
        self.commit(&self.turn().await, changes).await?;
        Ok(tail)
    }

    /// Copies the last batches, which read back but which no watermark proves durable, to a segment
    /// of their own. If their sync had failed, syncing them again would prove nothing.
    async fn copy_unvouched(
        &self,
        batches: &VecDeque<Batch>,
        original: &mut Indexer,
        path: &Path,
    ) -> Result<Option<Summary>, StorageError> {
        let records = || batches.iter().flat_map(Batch::records);
        let bytes: usize = records().map(|(_, record)| record.framed_bytes()).sum();
        if bytes == 0 {
            return Ok(None);
        }
        let mut packer = self.start_copy(bytes as u64).await?;
        for (_, record) in records() {
            let item = decode(record, path)?;
            if let Item::Deleted(ledger) = item {
                original.forget(ledger);
            }
            packer.push(Bytes::copy_from_slice(record), &item).await?;
        }
        packer.finish().await.map(Some)
    }

    /// Reads a sealed segment for its index.
    pub(super) async fn scan_sealed(
        &self,
        id: FileId,
        blocks: u32,
    ) -> Result<Summary, StorageError> {
        let path = self.site.path(FileKind::Segment, id);
        let mut scanner = Scanner::open(&path, self.site.tag(id)).await?;
        let mut indexer = Indexer::new(id);
        let mut pacer = Pacer::new();
        while scanner.position() < blocks {
            let Some(batch) = scanner.next_batch().await? else {
                let why = format!("the batch at block {} is unreadable", scanner.position());
                return Err(StorageError::damaged(&path, why));
            };
            note_batch(&mut indexer, &batch, &path)?;
            pacer.pace().await;
        }
        Ok(indexer.summary(blocks))
    }
}

fn note_batch(indexer: &mut Indexer, batch: &Batch, path: &Path) -> Result<(), StorageError> {
    for (offset, record) in batch.records() {
        indexer.note(offset, record.framed_bytes() as u32, &decode(record, path)?);
    }
    Ok(())
}

pub(super) fn decode(record: &[u8], path: &Path) -> Result<Item, StorageError> {
    Item::decode(record).map_err(|why| StorageError::damaged(path, why))
}
