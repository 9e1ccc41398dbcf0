//! A file of sorted, fixed-size rows, written once: a segment's index, or a directory run.
//!
//! A search bisects the pages through a cache, so an open table takes no memory of its own.

use std::cell::{Cell, RefCell};
use std::path::Path;
use std::rc::Rc;

use bytes::BufMut;
use geminga_journal::block::{self, Kind, PAYLOAD_BYTES, Stamp};
use geminga_journal::{FileTag, IoContext, Reads, Source, StorageError};
use geminga_shard::fs::{File, IoBuffer, Writes};

use crate::cache::Cache;

/// Pages in one read or write, when a table is gone through from end to end.
const CHUNK_PAGES: u32 = 32;

/// A table's serial, and the index of one of its pages.
type PageKey = (u64, u32);

type Pages = Rc<RefCell<Cache<PageKey, Rc<[u64]>>>>;

pub(crate) struct PageCache {
    pages: Pages,
    tables_opened: Cell<u64>,
}

impl PageCache {
    pub fn new(bytes_max: usize) -> Self {
        Self {
            pages: Rc::new(RefCell::new(Cache::new(bytes_max))),
            tables_opened: Cell::new(0),
        }
    }
}

/// Rows of `WORDS` 64-bit words each.
pub(crate) struct Table<const WORDS: usize> {
    source: Source,
    tag: FileTag,
    pages: u32,
    /// Keys the cache. A rebuilt index has the same tag, and its pages must not mix with these.
    serial: u64,
    cached: Pages,
}

/// Nothing can ask for its pages again, and they would slowly fill the cache.
impl<const WORDS: usize> Drop for Table<WORDS> {
    fn drop(&mut self) {
        let own = (self.serial, 0)..(self.serial, self.pages);
        self.cached.borrow_mut().remove_range(own);
    }
}

impl<const WORDS: usize> Table<WORDS> {
    pub const PAGE_ROWS: usize = PAYLOAD_BYTES / (8 * WORDS);

    pub fn pages_for(rows: usize) -> u32 {
        rows.div_ceil(Self::PAGE_ROWS).max(1) as u32
    }

    pub async fn open(path: &Path, tag: FileTag, cache: &PageCache) -> Result<Self, StorageError> {
        Self::over(Source::open(path, Reads::Direct).await?, tag, cache).await
    }

    pub async fn over(
        source: Source,
        tag: FileTag,
        cache: &PageCache,
    ) -> Result<Self, StorageError> {
        let pages = source.blocks().await?.max(1);
        cache.tables_opened.update(|count| count + 1);
        let table = Self {
            source,
            tag,
            pages,
            serial: cache.tables_opened.get(),
            cached: cache.pages.clone(),
        };
        // Only the true last page says that it is, so this finds a file that was cut short.
        table.page(table.pages - 1).await?;
        Ok(table)
    }

    pub fn path(&self) -> &Path {
        self.source.path()
    }

    /// Every row, read in large pieces and past the cache.
    pub fn scan(&self) -> Rows<'_, WORDS> {
        Rows {
            table: self,
            is_cached: false,
            words: Rc::default(),
            next_row: 0,
            next_page: 0,
        }
    }

    /// The rows from the first for which `is_before` is false.
    pub async fn seek(
        &self,
        is_before: impl Fn(&[u64; WORDS]) -> bool,
    ) -> Result<Rows<'_, WORDS>, StorageError> {
        let (mut low, mut high) = (0, self.pages - 1);
        while low < high {
            let middle = low.midpoint(high);
            let words = self.page(middle).await?;
            match words.as_chunks().0.last().is_some_and(&is_before) {
                true => low = middle + 1,
                false => high = middle,
            }
        }
        let words = self.page(low).await?;
        Ok(Rows {
            table: self,
            is_cached: true,
            next_row: words.as_chunks().0.partition_point(is_before),
            words,
            next_page: low + 1,
        })
    }

    async fn page(&self, index: u32) -> Result<Rc<[u64]>, StorageError> {
        let key = (self.serial, index);
        if let Some(words) = self.cached.borrow_mut().get(key) {
            return Ok(words);
        }
        let words = self.read(index, 1).await?;
        let mut pages = self.cached.borrow_mut();
        pages.insert(key, words.clone(), block::BYTES);
        Ok(words)
    }

    async fn read(&self, first: u32, count: u32) -> Result<Rc<[u64]>, StorageError> {
        let read = self.source.read(first, count).await?;
        let mut blocks = read.chunks(block::BYTES);
        let mut words = Vec::with_capacity(read.len() / 8);
        for index in first..first + count {
            let block = blocks.next().unwrap_or_default();
            let (stamp, payload) = Stamp::expect(block, self.tag, index, self.path())?;
            let (kind, rows_min) = match index + 1 == self.pages {
                true => (Kind::LastPage, 0),
                false => (Kind::Page, Self::PAGE_ROWS),
            };
            let whole_rows = payload.len().is_multiple_of(8 * WORDS);
            if stamp.kind != kind || !whole_rows || payload.len() < rows_min * 8 * WORDS {
                let why = format!("block {index} is not the page that belongs there");
                return Err(StorageError::damaged(self.path(), why));
            }
            words.extend(
                payload
                    .as_chunks()
                    .0
                    .iter()
                    .copied()
                    .map(u64::from_le_bytes),
            );
        }
        Ok(words.into())
    }
}

pub(crate) struct Rows<'a, const WORDS: usize> {
    table: &'a Table<WORDS>,
    is_cached: bool,
    words: Rc<[u64]>,
    next_row: usize,
    next_page: u32,
}

impl<const WORDS: usize> Rows<'_, WORDS> {
    pub async fn next(&mut self) -> Result<Option<[u64; WORDS]>, StorageError> {
        loop {
            if let Some(row) = self.words.as_chunks().0.get(self.next_row) {
                self.next_row += 1;
                return Ok(Some(*row));
            }
            let (page, left) = (self.next_page, self.table.pages - self.next_page);
            (self.words, self.next_page) = match (self.is_cached, left.min(CHUNK_PAGES)) {
                (_, 0) => return Ok(None),
                (true, _) => (self.table.page(page).await?, page + 1),
                (false, count) => (self.table.read(page, count).await?, page + count),
            };
            self.next_row = 0;
        }
    }
}

pub(crate) struct TableWriter<const WORDS: usize> {
    file: File,
    tag: FileTag,
    pages_written: u32,
    unwritten: Vec<u8>,
}

impl<const WORDS: usize> TableWriter<WORDS> {
    const PAGE_BYTES: usize = Table::<WORDS>::PAGE_ROWS * 8 * WORDS;

    /// The file must exist, with space allocated.
    pub async fn open(path: &Path, tag: FileTag) -> Result<Self, StorageError> {
        let file = File::open(path, Writes::Unsynced).await;
        Ok(Self {
            file: file.doing("open", path)?,
            tag,
            pages_written: 0,
            unwritten: Vec::new(),
        })
    }

    pub async fn push(&mut self, row: [u64; WORDS]) -> Result<(), StorageError> {
        // Pages are written only when a row follows them, so that the last can be marked.
        if self.unwritten.len() == CHUNK_PAGES as usize * Self::PAGE_BYTES {
            self.write(Kind::Page).await?;
        }
        for word in row {
            self.unwritten.put_u64_le(word);
        }
        Ok(())
    }

    /// Syncs the file, and returns how many pages it must be cut down to.
    pub async fn finish(mut self) -> Result<u32, StorageError> {
        self.write(Kind::LastPage).await?;
        self.file.sync().await.doing("sync", self.file.path())?;
        Ok(self.pages_written)
    }

    async fn write(&mut self, last_kind: Kind) -> Result<(), StorageError> {
        let first = self.pages_written;
        let count = self.unwritten.len().div_ceil(Self::PAGE_BYTES).max(1);
        self.pages_written += count as u32;
        let mut buffer = IoBuffer::new(count * block::BYTES);
        let mut pages = self.unwritten.chunks(Self::PAGE_BYTES);
        for (index, block) in (first..).zip(buffer.chunks_exact_mut(block::BYTES)) {
            let is_last = index + 1 == self.pages_written;
            let kind = if is_last { last_kind } else { Kind::Page };
            Stamp::single(kind, self.tag, index).write(block, pages.next().unwrap_or_default());
        }
        self.unwritten.clear();
        let written = self.file.write_at(buffer, block::bytes_of(first)).await;
        written.doing("write", self.file.path())
    }
}
