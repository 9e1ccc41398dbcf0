//! The rows of the directory, which maps a ledger to its marks and to the segments that hold it.

use super::record::Marks;
use crate::site::FileId;
use crate::{EntryId, LedgerId};

/// Directory rows and the manifest's other changes are all this many 64-bit words.
pub(crate) const ROW_WORDS: usize = 8;
pub(crate) type Words = [u64; ROW_WORDS];

const MARKS: u32 = 1;
const EXTENT: u32 = 2;
const REMOVED: u32 = 3;

/// A ledger's entries within a range of one segment, in which their ids only rise.
///
/// Ids may have gaps, and an entry that arrives out of order starts another extent, so the ids of
/// a ledger's extents may overlap. Their offsets never do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub ledger: LedgerId,
    pub segment: FileId,
    pub start: u32,
    pub end: u32,
    /// What its own records take, since other ledgers' lie between them.
    pub bytes: u32,
    /// How often more than a block of those lies between two of its own, which costs another read.
    pub gaps: u32,
    pub first: EntryId,
    pub last: EntryId,
    pub last_confirmed: Option<EntryId>,
}

impl Extent {
    /// The reads that a copy in ledger order would save. A copy costs more than reading back once,
    /// so none count unless it would make the extent's runs at least four times as long.
    pub fn avoidable_reads(&self) -> u32 {
        if self.gaps >= 3 { self.gaps } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    pub ledger: LedgerId,
    /// [`FileId::NONE`] for the marks.
    pub segment: FileId,
    pub start: u32,
}

impl Key {
    /// The lowest key of a ledger in a segment.
    pub fn new(ledger: LedgerId, segment: FileId) -> Self {
        Self {
            ledger,
            segment,
            start: 0,
        }
    }

    pub fn of(words: &Words) -> Self {
        Self {
            ledger: LedgerId(words[1]),
            segment: FileId(words[2]),
            start: split(words[0]).1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Row {
    Marks(LedgerId, Marks),
    Extent(Extent),
    /// Hides the row with this key in older runs.
    Removed(Key),
}

impl Row {
    pub fn key(&self) -> Key {
        match *self {
            Self::Marks(ledger, _) => Key::new(ledger, FileId::NONE),
            Self::Extent(extent) => Key {
                start: extent.start,
                ..Key::new(extent.ledger, extent.segment)
            },
            Self::Removed(key) => key,
        }
    }

    pub fn extent(self) -> Option<Extent> {
        match self {
            Self::Extent(extent) => Some(extent),
            _ => None,
        }
    }

    pub fn encode(&self) -> Words {
        let (kind, [a, b, c, d, e]) = match *self {
            Self::Marks(_, marks) => (MARKS, [marks.tail_epoch, marks.fenced.into(), 0, 0, 0]),
            Self::Extent(extent) => {
                let sizes = join(extent.end, extent.bytes);
                let confirmed = EntryId::pack(extent.last_confirmed);
                let (first, last) = (extent.first.0, extent.last.0);
                (EXTENT, [sizes, first, last, confirmed, extent.gaps.into()])
            }
            Self::Removed(_) => (REMOVED, [0; 5]),
        };
        let key = self.key();
        [
            join(kind, key.start),
            key.ledger.0,
            key.segment.0,
            a,
            b,
            c,
            d,
            e,
        ]
    }

    pub fn decode(words: &Words) -> Result<Self, String> {
        let key = Key::of(words);
        let [kind, _, _, a, b, c, d, e] = *words;
        match split(kind).0 {
            MARKS => {
                let (tail_epoch, fenced) = (a, b != 0);
                Ok(Self::Marks(key.ledger, Marks { fenced, tail_epoch }))
            }
            EXTENT => Ok(Self::Extent(Extent {
                ledger: key.ledger,
                segment: key.segment,
                start: key.start,
                end: split(a).0,
                bytes: split(a).1,
                gaps: split(e).0,
                first: EntryId(b),
                last: EntryId(c),
                last_confirmed: EntryId::unpack(d),
            })),
            REMOVED => Ok(Self::Removed(key)),
            kind => Err(format!("it holds a row of the unknown kind {kind}")),
        }
    }
}

/// Two 32-bit fields as one word, `first` in the bytes that are stored first.
pub(crate) fn join(first: u32, second: u32) -> u64 {
    u64::from(first) | u64::from(second) << 32
}

pub(crate) fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

/// What is known about one ledger.
#[derive(Clone, Debug, Default)]
pub(crate) struct Listing {
    pub marks: Option<Marks>,
    pub extents: Vec<Extent>,
}

impl FromIterator<Row> for Listing {
    fn from_iter<I: IntoIterator<Item = Row>>(rows: I) -> Self {
        let mut listing = Self::default();
        for row in rows {
            match row {
                Row::Marks(_, marks) => listing.marks = Some(marks),
                Row::Extent(extent) => listing.extents.push(extent),
                Row::Removed(_) => {}
            }
        }
        listing
    }
}
