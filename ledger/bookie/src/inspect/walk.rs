//! Going through the records of a segment or the rows of a table, past whatever is damaged.

use std::ops::{ControlFlow, Range};

use geminga_journal::{Reads, Record, Scanner, Source, StorageError, Tail, batch};

use super::{Inspector, now};
use crate::EntryHeader;
use crate::catalog::state::SegmentInfo;
use crate::format::index::Summary;
use crate::format::indexer::Indexer;
use crate::format::record::{ENTRY_PREFIX, Item};
use crate::format::table::{PageCache, Table};
use crate::site::{FileId, FileKind};

impl Inspector {
    /// Passes on the sound records of the batches that reach into `offsets`, each with its offset
    /// and its bytes.
    pub(super) fn walk(
        &self,
        id: FileId,
        info: &SegmentInfo,
        offsets: Range<u32>,
        mut each: impl FnMut(u32, &[u8], &Item) -> ControlFlow<()>,
    ) {
        let path = self.path(FileKind::Segment, id);
        let mut blocks = batch::blocks_of(&offsets);
        if info.sealed {
            blocks.end = blocks.end.min(info.blocks);
        }
        let walk = async {
            let source = Source::open(&path, Reads::Plain).await?;
            let (mut scanner, header) = Scanner::salvage(source, self.tag(id)).await?;
            self.noting(header);
            scanner.seek(blocks.start).await?;
            while scanner.position() < blocks.end {
                let Some(batch) = scanner.next_batch().await? else {
                    let at = scanner.position();
                    if info.sealed {
                        self.note_damage(&path, format!("the batch at block {at} is unreadable"));
                    } else if !self.is_damaged(&path)
                        && let Some(tail) = self.noting(scanner.tail().await)
                    {
                        if tail == (Tail::Ambiguous { blank: false }) {
                            let why = format!(
                                "its last batch, at block {at}, was torn by a power cut or has \
                                 been damaged, and a start drops it"
                            );
                            self.note_damage(&path, why);
                        }
                        break;
                    }
                    match scanner.skip().await? {
                        true => continue,
                        false => break,
                    }
                };
                for (offset, record) in batch.records() {
                    match check(record) {
                        Ok(item) if each(offset, record, &item).is_break() => {
                            return Ok(());
                        }
                        Ok(_) => {}
                        Err(why) => self.note_damage(&path, format!("{why}, at offset {offset}")),
                    }
                }
            }
            Ok::<_, StorageError>(())
        };
        self.noting(now(walk));
    }

    /// What a segment holds according to its records, and how many of them are entries.
    pub(super) fn summarise(&self, id: FileId, info: &SegmentInfo) -> (Summary, u64) {
        let (mut indexer, mut entries) = (Indexer::new(id), 0);
        self.walk(id, info, 0..u32::MAX, |offset, record, item| {
            indexer.note(offset, record.framed_bytes() as u32, item);
            entries += u64::from(matches!(item, Item::Entry(_)));
            ControlFlow::Continue(())
        });
        (indexer.summary(info.blocks), entries)
    }

    /// Passes a table's rows to `each`, which says why if it cannot use one.
    pub(super) fn scan_table<const WORDS: usize>(
        &self,
        kind: FileKind,
        id: FileId,
        mut each: impl FnMut(&[u64; WORDS]) -> Result<(), String>,
    ) {
        let (path, cache) = (self.path(kind, id), PageCache::new(0));
        let scan = async {
            let source = Source::open(&path, Reads::Plain).await?;
            let table = Table::<WORDS>::over(source, self.tag(id), &cache).await?;
            let mut rows = table.scan();
            while let Some(row) = rows.next().await? {
                each(&row).map_err(|why| StorageError::damaged(&path, why))?;
            }
            Ok::<_, StorageError>(())
        };
        self.noting(now(scan));
    }
}

/// An entry has its writer's checksum as well as its blocks'.
fn check(record: &[u8]) -> Result<Item, String> {
    match record.strip_prefix(&ENTRY_PREFIX).map(EntryHeader::verify) {
        Some(verified) => verified.map(Item::Entry).map_err(|why| why.to_string()),
        None => Item::decode(record),
    }
}
