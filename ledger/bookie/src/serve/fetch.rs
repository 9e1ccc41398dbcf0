//! Reading spans from segments: neighbours together, many reads at once, and one copy.
//!
//! A segment may be freed or recycled under a reader, which holds no claim on it. So every entry
//! is verified, and a failure counts as damage only if the segment is still listed afterwards.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures::{StreamExt, stream};
use geminga_journal::{IoContext, StorageError, batch, block};
use geminga_shard::fs::File;
use geminga_shard::{BufferPool, Pacer};

use super::{Core, headway};
use crate::cache::Cache;
use crate::format::index::{IndexTable, Span};
use crate::format::record::ENTRY_PREFIX;
use crate::format::table::PageCache;
use crate::site::{FileId, FileKind, Site};
use crate::{EntryError, EntryHeader};

/// Segments, and as many indexes, that a shard keeps open.
const OPEN_FILES_MAX: usize = 64;
/// With the blocks at its edges a read stays within 256 KiB, so appends never wait long behind one.
const READ_BYTES_MAX: u32 = 240 << 10;
/// Reading over a gap of this size costs about as much as another request.
const GAP_BYTES_MAX: u32 = 16 << 10;
const READS_AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Located {
    pub segment: FileId,
    pub span: Span,
}

pub(super) struct Files {
    segments: RefCell<Cache<FileId, File>>,
    indexes: RefCell<Cache<FileId, Rc<IndexTable>>>,
    pages: PageCache,
}

impl Files {
    pub fn new(site: &Site) -> Self {
        Self {
            segments: RefCell::new(Cache::new(OPEN_FILES_MAX)),
            indexes: RefCell::new(Cache::new(OPEN_FILES_MAX)),
            pages: PageCache::new(2 * site.sizes.memory_unit_bytes),
        }
    }

    pub fn close(&self) {
        self.segments.borrow_mut().clear();
        self.indexes.borrow_mut().clear();
    }
}

impl Core {
    /// Runs `search` on a sealed segment's index, which is rebuilt first if it cannot be read.
    pub(super) async fn search_index<T>(
        &self,
        segment: FileId,
        search: impl AsyncFn(&IndexTable) -> Result<T, StorageError>,
    ) -> Result<T, StorageError> {
        let attempt = async || search(&*self.open_index(segment).await?).await;
        if let Ok(found) = attempt().await {
            return Ok(found);
        }
        let repair = self
            .catalog
            .call(async move |catalog| catalog.repair_index(segment).await);
        repair.await?;
        self.files.indexes.borrow_mut().remove(segment);
        attempt().await
    }

    async fn open_index(&self, segment: FileId) -> Result<Rc<IndexTable>, StorageError> {
        if let Some(table) = self.files.indexes.borrow_mut().get(segment) {
            return Ok(table);
        }
        let path = self.site.path(FileKind::Index, segment);
        let table = IndexTable::open(&path, self.site.tag(segment), &self.files.pages).await?;
        let table = Rc::new(table);
        let mut indexes = self.files.indexes.borrow_mut();
        indexes.insert(segment, table.clone(), 1);
        Ok(table)
    }

    async fn open_segment(&self, segment: FileId) -> Result<File, StorageError> {
        if let Some(file) = self.files.segments.borrow_mut().get(segment) {
            return Ok(file);
        }
        let path = self.site.path(FileKind::Segment, segment);
        let file = File::open_read(&path).await.doing("open", &path)?;
        let mut segments = self.files.segments.borrow_mut();
        segments.insert(segment, file.clone(), 1);
        Ok(file)
    }

    /// Passes on the records of each span, in order and unverified, while they are still in the
    /// processor's cache. They all lie in one buffer from `pool`.
    ///
    /// Records run on across the blocks' stamps, so they cannot be used where the disk puts them.
    pub(super) async fn fetch(
        &self,
        spans: &[Located],
        pool: &BufferPool,
        mut each: impl FnMut(&Located, Result<Bytes, StorageError>),
    ) {
        let mut buffer = pool.take(spans.iter().map(|at| at.span.bytes as usize).sum());
        let reads = stream::iter(neighbours(spans))
            // In order, so that no read holds memory while it waits for an earlier one to get some.
            .then(async |group: &[Located]| {
                let blocks = blocks_of(group);
                let file = self.open_segment(group[0].segment).await;
                let charge = self.headway.admit(blocks.len() * block::BYTES).await;
                (group, blocks, file, charge)
            })
            .map(async |(group, blocks, file, charge)| {
                let read = async {
                    let (file, bytes) = (file?, blocks.len() * block::BYTES);
                    let read = file.read_at(block::bytes_of(blocks.start), bytes).await;
                    read.doing("read", file.path())
                };
                (group, blocks.start, read.await, charge)
            })
            .buffered(READS_AT_ONCE);
        let mut reads = std::pin::pin!(reads);

        let mut pacer = Pacer::new();
        while let Some((group, first_block, read, charge)) = reads.next().await {
            for at in group {
                let records = read.as_ref().map_err(Clone::clone).map(|blocks| {
                    for piece in batch::pieces(blocks, first_block, at.span.offsets()) {
                        buffer.extend_from_slice(piece);
                    }
                    buffer.split_to(buffer.len())
                });
                each(at, records);
            }
            drop((read, charge));
            pacer.pace().await;
        }
    }

    pub(super) fn damage(&self, at: &Located, error: EntryError) -> StorageError {
        let Span {
            ledger,
            first,
            last,
            ..
        } = at.span;
        let block = batch::blocks_of(&at.span.offsets()).start;
        let why =
            format!("{error}, among {first} to {last} of ledger {ledger}, from block {block}");
        StorageError::damaged(&self.site.path(FileKind::Segment, at.segment), why)
    }
}

/// Divides spans into groups that are each worth one read.
fn neighbours(mut spans: &[Located]) -> impl Iterator<Item = &[Located]> {
    std::iter::from_fn(move || {
        let start = spans.first()?.span.offset;
        let joins = |[before, next]: &[Located; 2]| {
            let gap = next.span.offset.checked_sub(before.span.offsets().end);
            next.segment == before.segment
                && gap.is_some_and(|gap| gap <= GAP_BYTES_MAX)
                && next.span.offsets().end - start <= READ_BYTES_MAX
        };
        let count = 1 + spans.array_windows().take_while(|pair| joins(pair)).count();
        spans.split_off(..count)
    })
}

fn blocks_of(group: &[Located]) -> Range<u32> {
    batch::blocks_of(&(group[0].span.offset..group[group.len() - 1].span.offsets().end))
}

/// Divides spans into portions of at least one read, whose reads cost at most `bytes_max`.
pub(super) fn portions(
    mut spans: &[Located],
    bytes_max: usize,
) -> impl Iterator<Item = &[Located]> {
    std::iter::from_fn(move || {
        let (mut count, mut bytes) = (0, 0);
        for group in neighbours(spans) {
            bytes += headway::cost(blocks_of(group).len() * block::BYTES);
            if count > 0 && bytes > bytes_max {
                break;
            }
            count += group.len();
        }
        spans.split_off(..count).filter(|_| count > 0)
    })
}

/// Passes on each sound entry of a span, with its whole record and in order, and each place where
/// one may be missing. Only the entry's own checksum is verified, not its blocks'.
pub(super) fn verify(
    span: &Span,
    fetched: &[u8],
    mut each: impl FnMut(Result<(EntryHeader, Range<usize>), EntryError>),
) {
    let (mut previous, mut end) = (None, 0);
    for record in batch::records(fetched) {
        end = record.end;
        let stored = fetched[record.clone()].strip_prefix(&ENTRY_PREFIX);
        let header = stored
            .ok_or(EntryError::Damaged)
            .and_then(EntryHeader::verify);
        each(header.and_then(|header| {
            // A recycled file may hold another sound entry in the very same place.
            let belongs = header.ledger == span.ledger
                && (span.first..=span.last).contains(&header.entry)
                && Some(header.entry) > previous
                && (record.start > batch::FRAME_BYTES || header.entry == span.first);
            if !belongs {
                return Err(EntryError::Damaged);
            }
            previous = Some(header.entry);
            Ok((header, record))
        }));
    }
    if end != span.bytes as usize || previous != Some(span.last) {
        each(Err(EntryError::Damaged));
    }
}
