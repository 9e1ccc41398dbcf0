//! Where in a segment each ledger's entries lie.
//!
//! The index is a function of the segment's records alone, so it can always be built again. Which
//! of them are still live is the directory's business.

use std::ops::Range;

use super::row::{self, Extent, Row};
use super::table::Table;
use crate::site::FileId;
use crate::{EntryId, LedgerId};

pub(crate) const SPAN_WORDS: usize = 4;
pub(crate) type IndexTable = Table<SPAN_WORDS>;

/// Neighbouring records that are all entries of one ledger, with rising ids. An index file lists
/// them by ledger, then by offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub ledger: LedgerId,
    pub first: EntryId,
    pub last: EntryId,
    pub offset: u32,
    pub bytes: u32,
}

impl Span {
    pub fn offsets(&self) -> Range<u32> {
        self.offset..self.offset.saturating_add(self.bytes)
    }

    pub fn is_in(&self, extent: &Extent) -> bool {
        self.ledger == extent.ledger && (extent.start..extent.end).contains(&self.offset)
    }

    /// Whether an index lists this span before the first of `extent` that reaches `entry`.
    pub fn is_before(&self, extent: &Extent, entry: EntryId) -> bool {
        (self.ledger, self.offset) < (extent.ledger, extent.start)
            || self.is_in(extent) && self.last < entry
    }

    pub fn encode(&self) -> [u64; SPAN_WORDS] {
        let place = row::join(self.offset, self.bytes);
        [self.ledger.0, self.first.0, self.last.0, place]
    }

    pub fn decode(&[ledger, first, last, place]: &[u64; SPAN_WORDS]) -> Self {
        let (offset, bytes) = row::split(place);
        Self {
            ledger: LedgerId(ledger),
            first: EntryId(first),
            last: EntryId(last),
            offset,
            bytes,
        }
    }
}

/// The part of a whole index that belongs to one extent.
pub(crate) fn spans_in<'a>(spans: &'a [Span], extent: &Extent) -> &'a [Span] {
    let rest = &spans[spans.partition_point(|span| span.is_before(extent, extent.first))..];
    &rest[..rest.partition_point(|span| span.is_in(extent))]
}

/// All that the catalog needs to seal a segment.
pub(crate) struct Summary {
    pub segment: FileId,
    /// The blocks that count, the header included.
    pub blocks: u32,
    pub spans: Vec<Span>,
    pub rows: Vec<Row>,
}
