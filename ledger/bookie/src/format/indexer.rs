//! The index of a segment that is still being written or replayed.
//!
//! Ten thousand ledgers may share a segment, with a span for each entry. So no ledger has an
//! allocation of its own: extents and spans lie in one array each, and are chained by position.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::Bound;

use geminga_journal::block;
use geminga_shard::Pacer;

use super::index::{Span, Summary};
use super::record::{Item, Marks};
use super::row::{Extent, Row};
use crate::site::FileId;
use crate::{EntryHeader, EntryId, LedgerId};

/// A span is read whole, so this bounds what is read in vain for one entry. It also sets the index
/// at a thousandth of a busy segment, however small the entries.
const SPAN_BYTES_MAX: u32 = 32 << 10;
/// Padding never parts two spans by more than this, so a wider gap holds other ledgers' records.
const PADDING_BYTES_MAX: u32 = block::BYTES as u32;
/// Roughly what a [`Tally`] takes in a half-full tree.
const TALLY_MEMORY_BYTES: usize = 64;
/// Rows and spans in one step of a summary, which is some tens of microseconds.
const STEP_PIECES: usize = 1024;

/// Ends a chain. No array is that long.
const END: u32 = u32::MAX;

struct Tally {
    marks: Option<Marks>,
    first_extent: u32,
    last_extent: u32,
}

struct ExtentLink {
    extent: Extent,
    first_span: u32,
    last_span: u32,
    next: u32,
}

struct SpanLink {
    first: EntryId,
    /// From the first id to the last.
    reach: u32,
    offset: u32,
    bytes: u32,
    next: u32,
}

pub(crate) struct Indexer {
    segment: FileId,
    ledgers: BTreeMap<LedgerId, Tally>,
    extents: Vec<ExtentLink>,
    spans: Vec<SpanLink>,
    /// The extent of the last entry. A batch is sorted by ledger, so the next often follows on.
    latest: u32,
    live_bytes: u32,
}

impl Tally {
    const EMPTY: Self = Self {
        marks: None,
        first_extent: END,
        last_extent: END,
    };
}

impl ExtentLink {
    #[inline]
    fn is_continued_by(&self, header: &EntryHeader) -> bool {
        self.extent.ledger == header.ledger && self.extent.last < header.entry
    }
}

impl Indexer {
    pub fn new(segment: FileId) -> Self {
        Self {
            segment,
            ledgers: BTreeMap::new(),
            extents: Vec::new(),
            spans: Vec::new(),
            latest: END,
            live_bytes: 0,
        }
    }

    pub fn holds(&self, ledger: LedgerId) -> bool {
        self.ledgers.contains_key(&ledger)
    }

    pub fn ledgers(&self) -> impl Iterator<Item = LedgerId> {
        self.ledgers.keys().copied()
    }

    pub fn marks(&self, ledger: LedgerId) -> Option<Marks> {
        self.ledgers.get(&ledger)?.marks
    }

    pub fn extents(&self, ledger: LedgerId) -> impl Iterator<Item = Extent> {
        self.links(ledger).map(|link| link.extent)
    }

    /// The spans of an extent, with those that it has gained since it was looked at.
    pub fn spans(&self, extent: &Extent) -> impl Iterator<Item = Span> {
        let mut links = self.links(extent.ledger);
        let link = links.find(|link| link.extent.start == extent.start);
        link.into_iter().flat_map(|link| self.spans_of(link))
    }

    fn links(&self, ledger: LedgerId) -> impl Iterator<Item = &ExtentLink> {
        self.links_of(self.ledgers.get(&ledger).unwrap_or(&Tally::EMPTY))
    }

    fn links_of(&self, tally: &Tally) -> impl Iterator<Item = &ExtentLink> {
        let at = |position: u32| self.extents.get(position as usize);
        successors(at(tally.first_extent), move |link| at(link.next))
    }

    fn spans_of(&self, link: &ExtentLink) -> impl Iterator<Item = Span> {
        let at = |position: u32| self.spans.get(position as usize);
        let ledger = link.extent.ledger;
        successors(at(link.first_span), move |span| at(span.next)).map(move |span| Span {
            ledger,
            first: span.first,
            last: EntryId(span.first.0 + u64::from(span.reach)),
            offset: span.offset,
            bytes: span.bytes,
        })
    }

    pub fn live_bytes(&self) -> u32 {
        self.live_bytes
    }

    /// What forgotten ledgers took is not given back.
    pub fn memory_bytes(&self) -> usize {
        self.ledgers.len() * TALLY_MEMORY_BYTES
            + size_of_val(&self.extents[..])
            + size_of_val(&self.spans[..])
    }

    /// Takes in the record at `offset`. `bytes` includes its length.
    pub fn note(&mut self, offset: u32, bytes: u32, item: &Item) {
        match item {
            Item::Entry(header) => self.note_entry(offset, bytes, header),
            Item::Marks(ledger, marks) => {
                self.ledgers.entry(*ledger).or_insert(Tally::EMPTY).marks = Some(*marks);
            }
            Item::Deleted(ledger) => self.forget(*ledger),
        }
    }

    #[inline]
    pub fn note_entry(&mut self, offset: u32, bytes: u32, header: &EntryHeader) {
        let latest = self.extents.get(self.latest as usize);
        if !latest.is_some_and(|link| link.is_continued_by(header)) {
            self.latest = self.extent_for(offset, header);
        }
        let link = &mut self.extents[self.latest as usize];
        let gap = offset - link.extent.end;
        link.extent.gaps += u32::from(gap > PADDING_BYTES_MAX);
        link.extent.end = offset + bytes;
        link.extent.bytes += bytes;
        link.extent.last = header.entry;
        link.extent.last_confirmed = link.extent.last_confirmed.max(header.last_confirmed);
        self.live_bytes += bytes;

        let position = self.spans.len() as u32;
        match self.spans.get_mut(link.last_span as usize) {
            Some(span) => match u32::try_from(header.entry.0 - span.first.0) {
                Ok(reach) if gap == 0 && span.bytes + bytes <= SPAN_BYTES_MAX => {
                    (span.reach, span.bytes) = (reach, span.bytes + bytes);
                    return;
                }
                _ => span.next = position,
            },
            None => link.first_span = position,
        }
        link.last_span = position;
        self.spans.push(SpanLink {
            first: header.entry,
            reach: 0,
            offset,
            bytes,
            next: END,
        });
    }

    /// The ledger's last extent if the entry continues it, or else a new and empty one.
    fn extent_for(&mut self, offset: u32, header: &EntryHeader) -> u32 {
        let tally = self.ledgers.entry(header.ledger).or_insert(Tally::EMPTY);
        let position = self.extents.len() as u32;
        match self.extents.get_mut(tally.last_extent as usize) {
            Some(last) if last.is_continued_by(header) => return tally.last_extent,
            Some(last) => last.next = position,
            None => tally.first_extent = position,
        }
        tally.last_extent = position;
        self.extents.push(ExtentLink {
            extent: Extent {
                ledger: header.ledger,
                segment: self.segment,
                start: offset,
                end: offset,
                bytes: 0,
                gaps: 0,
                first: header.entry,
                last: header.entry,
                last_confirmed: None,
            },
            first_span: END,
            last_span: END,
            next: END,
        });
        position
    }

    pub fn forget(&mut self, ledger: LedgerId) {
        self.live_bytes -= self.extents(ledger).map(|it| it.bytes).sum::<u32>();
        self.ledgers.remove(&ledger);
        self.latest = END;
    }

    pub fn summary(&self, blocks: u32) -> Summary {
        let (mut summary, mut from) = (self.empty_summary(blocks), Some(Bound::Unbounded));
        while let Some(start) = from {
            from = self.summarise(start, &mut summary);
        }
        summary
    }

    /// The same, beside appends. The index must not change meanwhile.
    pub async fn paced_summary(index: &RefCell<Self>, blocks: u32) -> Summary {
        let mut summary = index.borrow().empty_summary(blocks);
        let (mut from, mut pacer) = (Some(Bound::Unbounded), Pacer::new());
        while let Some(start) = from {
            pacer.pace().await;
            from = index.borrow().summarise(start, &mut summary);
        }
        summary
    }

    fn empty_summary(&self, blocks: u32) -> Summary {
        Summary {
            segment: self.segment,
            blocks,
            spans: Vec::with_capacity(self.spans.len()),
            rows: Vec::with_capacity(self.ledgers.len() + self.extents.len()),
        }
    }

    /// Adds some ledgers to a summary, and returns where to go on unless they were the last.
    fn summarise(&self, from: Bound<LedgerId>, summary: &mut Summary) -> Option<Bound<LedgerId>> {
        let Summary { spans, rows, .. } = summary;
        let enough = spans.len() + rows.len() + STEP_PIECES;
        for (&ledger, tally) in self.ledgers.range((from, Bound::Unbounded)) {
            if spans.len() + rows.len() >= enough {
                return Some(Bound::Included(ledger));
            }
            rows.extend(tally.marks.map(|marks| Row::Marks(ledger, marks)));
            for link in self.links_of(tally) {
                rows.push(Row::Extent(link.extent));
                spans.extend(self.spans_of(link));
            }
        }
        None
    }
}
