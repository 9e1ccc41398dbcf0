//! Writes a segment in one go, from records that are already stored elsewhere.

use std::cell::RefCell;

use bytes::Bytes;
use geminga_journal::block::PAYLOAD_BYTES;
use geminga_journal::{Appender, Record, StorageError, batch};

use super::index::Summary;
use super::indexer::Indexer;
use super::record::Item;
use crate::site::{FileId, FileKind, Site};

/// Small enough that an append does not wait long behind one, large enough to pad by under 1%.
const PIECE_BYTES: usize = 256 << 10;

pub(crate) struct Packer {
    appender: Appender,
    indexer: Indexer,
    piece: Vec<Bytes>,
    piece_bytes: usize,
}

impl Packer {
    /// The most blocks that records of this total size can take, lengths included.
    pub fn blocks_for(bytes: u64) -> u32 {
        let pieces = bytes / PIECE_BYTES as u64 + 1;
        (1 + bytes / PAYLOAD_BYTES as u64 + pieces).max(3) as u32
    }

    /// The file must exist, with `blocks` blocks allocated.
    pub async fn start(site: &Site, segment: FileId, blocks: u32) -> Result<Self, StorageError> {
        let path = site.path(FileKind::Segment, segment);
        Ok(Self {
            appender: Appender::start(&path, site.tag(segment), blocks).await?,
            indexer: Indexer::new(segment),
            piece: Vec::new(),
            piece_bytes: 0,
        })
    }

    pub async fn push(&mut self, record: Bytes, item: &Item) -> Result<(), StorageError> {
        let offset = batch::offset_of(self.appender.blocks_used()) + self.piece_bytes as u32;
        self.indexer
            .note(offset, record.framed_bytes() as u32, item);
        self.piece_bytes += record.framed_bytes();
        self.piece.push(record);
        if self.piece_bytes >= PIECE_BYTES {
            self.write_piece().await?;
        }
        Ok(())
    }

    pub fn has_written_all(&self) -> bool {
        self.piece.is_empty()
    }

    /// Makes the file's contents durable.
    pub async fn finish(mut self) -> Result<Summary, StorageError> {
        if !self.has_written_all() {
            self.write_piece().await?;
        }
        self.appender.sync().await?;
        let blocks = self.appender.blocks_used();
        Ok(Indexer::paced_summary(&RefCell::new(self.indexer), blocks).await)
    }

    async fn write_piece(&mut self) -> Result<(), StorageError> {
        self.appender.append(&self.piece).await?;
        self.piece.clear();
        self.piece_bytes = 0;
        Ok(())
    }
}
