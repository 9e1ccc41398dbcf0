//! The ledgers of a log in order, the arithmetic between offsets and positions, and the stored form
//! of one link.

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_bookie::{EntryHeader, EntryId, LedgerId};
use geminga_coord::{RecordError, Versioned, record};
use geminga_ledger_client::{Extent, Reader, Totals, ledger_in};
use geminga_shard::touch;

use crate::offload::{Archive, Archived};
use crate::{FORMAT_VERSION, records_generated as stored};

/// An entry's index in its log. Offsets are dense across ledgers, and trimming does not change them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Offset(pub u64);

/// Where an entry is stored, which is how clients name it. Positions sort as offsets do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Position {
    pub ledger: LedgerId,
    pub entry: EntryId,
}

/// A point between two entries, with the totals of everything before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    pub offset: u64,
    pub totals: Totals,
}

impl Mark {
    /// The end of a ledger that starts here and holds at least one entry.
    pub fn after(self, extent: Extent) -> Self {
        Self {
            offset: self.offset + extent.entries,
            totals: extent.totals,
        }
    }

    pub fn stored(self) -> stored::Mark {
        let Totals {
            messages,
            bytes,
            time_ms,
        } = self.totals;
        stored::Mark::new(self.offset, messages, bytes, time_ms)
    }
}

/// Of payload.
pub(crate) fn bytes_between(start: Mark, end: Mark) -> u64 {
    end.totals.bytes.saturating_sub(start.totals.bytes)
}

impl From<&stored::Mark> for Mark {
    fn from(mark: &stored::Mark) -> Self {
        Self {
            offset: mark.entries(),
            totals: Totals {
                messages: mark.messages(),
                bytes: mark.bytes(),
                time_ms: mark.time_ms(),
            },
        }
    }
}

#[derive(Clone)]
pub(crate) struct Link {
    pub ledger: LedgerId,
    pub start: Mark,
    /// `None` while it is open, which only the last can be.
    pub closed_ms: Option<u64>,
    /// Kept from the first read.
    pub reader: Option<Rc<Reader>>,
    pub archive: Option<Rc<Archive>>,
}

impl Link {
    pub fn is_on_bookies(&self) -> bool {
        !self.archive.as_ref().is_some_and(|it| it.is_only)
    }
}

#[derive(Default)]
pub(crate) struct Chain {
    pub links: VecDeque<Link>,
    /// After the last confirmed entry.
    pub end: Mark,
}

pub(crate) const LINKS_PREFIX: &str = "/logs/links/";

pub(crate) fn links_prefix(log: u64) -> String {
    format!("{LINKS_PREFIX}{log:016x}/")
}

pub(crate) fn link_key(log: u64, ledger: LedgerId) -> String {
    format!("{}{:016x}", links_prefix(log), ledger.0)
}

pub(crate) fn encode_link(
    start: Mark,
    entries: u64,
    closed_ms: u64,
    archive: Option<&Archive>,
) -> Bytes {
    let mut builder = FlatBufferBuilder::new();
    let fields = stored::LinkRecordArgs {
        start: Some(&start.stored()),
        entries,
        closed_ms,
        archive: archive.map(|archive| archive.build(&mut builder)),
    };
    let root = stored::LinkRecord::create(&mut builder, &fields);
    record::seal_table(FORMAT_VERSION, builder, root)
}

impl Chain {
    /// Rebuilds the chain from its listed links, which must run without a gap up to `end`.
    pub fn decode(rows: &[(String, Versioned)], end: Mark) -> Result<Self, RecordError> {
        let mut links = VecDeque::<Link>::with_capacity(rows.len());
        let mut next = end.offset;
        for (key, row) in rows.iter().rev() {
            let fields = record::open_table::<stored::LinkRecord>(key, &row.value, FORMAT_VERSION)?;
            let start = Mark::from(fields.start());
            if start.offset.checked_add(fields.entries()) != Some(next) {
                return Err(RecordError::damaged(key, "the ledger after it is missing"));
            }
            next = start.offset;
            let neighbour = links.front().and_then(|link| link.archive.as_deref());
            let archive = fields.archive().map(|it| Archive::decode(it, neighbour));
            links.push_front(Link {
                ledger: ledger_in(key)?,
                start,
                closed_ms: Some(fields.closed_ms()),
                reader: None,
                archive: archive.map(Rc::new),
            });
        }
        Ok(Self { links, end })
    }

    /// The stored form of the closed link at `index`, once it has this `archive`.
    pub fn encode(&self, index: usize, archive: &Archive) -> Bytes {
        let (link, end) = (&self.links[index], self.start_of(index + 1));
        let (entries, closed_ms) = (end.offset - link.start.offset, link.closed_ms);
        encode_link(link.start, entries, closed_ms.unwrap_or(0), Some(archive))
    }

    pub fn start(&self) -> Mark {
        self.start_of(0)
    }

    /// Where the link at `index` starts, which is where the one before it ends.
    pub fn start_of(&self, index: usize) -> Mark {
        self.links.get(index).map_or(self.end, |link| link.start)
    }

    pub fn open_link(&self) -> Option<&Link> {
        self.links.back().filter(|link| link.closed_ms.is_none())
    }

    /// The index of the link that holds a confirmed, untrimmed `offset`.
    pub fn index_of(&self, offset: u64) -> Option<usize> {
        if offset >= self.end.offset {
            return None;
        }
        let starts_by = |link: &Link| link.start.offset <= offset;
        let last = self.links.back()?;
        touch(last);
        if starts_by(last) {
            return Some(self.links.len() - 1);
        }
        self.links.partition_point(starts_by).checked_sub(1)
    }

    /// The size of the entries of the link at `index`, with their headers.
    pub fn stored_bytes(&self, index: usize) -> u64 {
        let (start, end) = (self.start_of(index), self.start_of(index + 1));
        bytes_between(start, end) + (end.offset - start.offset) * EntryHeader::BYTES as u64
    }

    /// How many links have an archive. They are the first.
    pub fn archived_links(&self) -> usize {
        self.links.partition_point(|link| link.archive.is_some())
    }

    /// How many links have only their archive. They are the first.
    pub fn freed_links(&self) -> usize {
        self.links.partition_point(|link| !link.is_on_bookies())
    }

    pub fn archived(&self, index: usize) -> Option<Archived> {
        let link = self.links.get(index)?;
        Some(Archived {
            archive: link.archive.clone()?,
            ledger: link.ledger,
            offsets: link.start.offset..self.start_of(index + 1).offset,
            bytes: self.stored_bytes(index),
        })
    }

    /// The link that holds `offset`, if it has an archive.
    pub fn archived_at(&self, offset: u64) -> Option<Archived> {
        self.links.front()?.archive.as_ref()?;
        self.archived(self.index_of(offset)?)
    }

    pub fn position(&self, offset: u64) -> Option<Position> {
        let link = &self.links[self.index_of(offset)?];
        Some(Position {
            ledger: link.ledger,
            entry: EntryId(offset - link.start.offset),
        })
    }

    /// The offsets of the one ledger in which the totals stop being `is_before`.
    pub fn offsets_around(&self, is_before: impl Fn(Totals) -> bool) -> Range<u64> {
        if is_before(self.end.totals) {
            return self.end.offset..self.end.offset;
        }
        let follows_earlier = |link: &Link| is_before(link.start.totals);
        let after = self.links.partition_point(follows_earlier);
        self.start_of(after.saturating_sub(1)).offset..self.start_of(after).offset
    }

    pub fn offset_at_or_after(&self, ledger: u64, entry: u64) -> u64 {
        let index = self.links.partition_point(|link| link.ledger.0 < ledger);
        match self.links.get(index) {
            Some(link) if link.ledger.0 == ledger => {
                let end = self.start_of(index + 1).offset;
                link.start.offset.saturating_add(entry).min(end)
            }
            _ => self.start_of(index).offset,
        }
    }
}

#[cfg(test)]
mod tests {
    use geminga_coord::Revision;

    use super::*;

    fn at(offset: u64) -> Mark {
        let totals = Totals::default();
        Mark { offset, totals }
    }

    fn chain(links: &[(u64, u64, u64)], end: u64) -> Result<Chain, RecordError> {
        let row = |&(ledger, start, entries)| {
            let (value, revision) = (encode_link(at(start), entries, 1, None), Revision(1));
            (
                link_key(7, LedgerId(ledger)),
                Versioned {
                    value,
                    revision,
                    lease: None,
                },
            )
        };
        Chain::decode(&links.iter().map(row).collect::<Vec<_>>(), at(end))
    }

    #[test]
    fn offsets_and_positions_map_both_ways() {
        let chain = chain(&[(0x100, 10, 3), (0x500, 13, 2)], 15).unwrap();
        let position = |offset| chain.position(offset).map(|it| (it.ledger.0, it.entry.0));
        let expected = [
            None,
            Some((0x100, 0)),
            Some((0x100, 2)),
            Some((0x500, 0)),
            None,
        ];
        assert_eq!([9, 10, 12, 13, 15].map(position), expected);
        for (ledger, entry, offset) in [
            (0, 5, 10),
            (0x100, 2, 12),
            (0x100, u64::MAX, 13),
            (0x200, 0, 13),
            (0x500, 1, 14),
            (0x500, 2, 15),
            (u64::MAX, 0, 15),
        ] {
            assert_eq!(chain.offset_at_or_after(ledger, entry), offset);
        }
    }

    #[test]
    fn a_missing_link_is_an_error_and_not_a_shorter_log() {
        assert!(chain(&[(0x100, 10, 3)], 15).is_err());
        assert!(chain(&[(0x100, 10, 2), (0x500, 13, 2)], 15).is_err());
    }
}
