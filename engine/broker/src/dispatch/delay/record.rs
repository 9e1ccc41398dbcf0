//! The stored form of a run: pages of sorted entries, and then a trailer that describes it.

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_coord::{RecordError, record};
use geminga_log::Offset;
use roaring::RoaringTreemap;

use super::records_generated as stored;
use super::{Due, Extent};
use crate::bitmap;

const FORMAT_VERSION: u16 = 1;

/// Names these records in errors.
const WHAT: &str = "delay index";

/// Of every page but a run's last: 8 KiB.
pub(crate) const PAGE_ENTRIES: usize = 512;

/// The parts of a run, in the order in which they are stored.
pub(crate) fn encode(extent: &Extent, sorted: &[Due]) -> Vec<Bytes> {
    let stored_due = |due: &Due| stored::Due::new(due.time_ms, due.offset.0);
    let mut parts = Vec::new();
    for page in sorted.chunks(PAGE_ENTRIES) {
        let mut builder = FlatBufferBuilder::with_capacity(size_of_val(page) + 64);
        let part = stored::RunPartArgs {
            place: parts.len() as u32,
            page: Some(builder.create_vector_from_iter(page.iter().map(stored_due))),
            trailer: None,
        };
        let root = stored::RunPart::create(&mut builder, &part);
        parts.push(record::seal_table(FORMAT_VERSION, builder, root));
    }

    let mut offsets: Vec<u64> = sorted.iter().map(|due| due.offset.0).collect();
    offsets.sort_unstable();
    let mut members = RoaringTreemap::from_iter(offsets);
    members.optimize();

    let mut builder = FlatBufferBuilder::new();
    let trailer = stored::TrailerArgs {
        start: extent.offsets.start.0,
        end: extent.offsets.end.0,
        count: extent.count as u32,
        earliest: Some(&stored_due(&extent.earliest)),
        members: Some(builder.create_vector(&bitmap::encode(&members))),
    };
    let part = stored::RunPartArgs {
        place: parts.len() as u32,
        page: None,
        trailer: Some(stored::Trailer::create(&mut builder, &trailer)),
    };
    let root = stored::RunPart::create(&mut builder, &part);
    parts.push(record::seal_table(FORMAT_VERSION, builder, root));
    parts
}

/// The place of a run's trailer among its parts.
pub(crate) fn trailer_place(count: usize) -> usize {
    count.div_ceil(PAGE_ENTRIES)
}

/// A page or a trailer.
pub(crate) struct Part<'a>(stored::RunPart<'a>);

impl<'a> Part<'a> {
    pub fn open(sealed: &'a [u8]) -> Result<Self, RecordError> {
        record::open_table::<stored::RunPart>(WHAT, sealed, FORMAT_VERSION).map(Self)
    }

    /// How many parts of its run precede it.
    pub fn place(&self) -> usize {
        self.0.place() as usize
    }

    /// `None` unless it is a trailer that makes sense.
    pub fn extent(&self) -> Option<Extent> {
        let trailer = self.0.trailer()?;
        let extent = Extent {
            offsets: Offset(trailer.start())..Offset(trailer.end()),
            count: trailer.count() as usize,
            earliest: due(trailer.earliest()),
        };
        let is_sound = extent.count > 0
            && extent.offsets.contains(&extent.earliest.offset)
            && self.place() == trailer_place(extent.count);
        is_sound.then_some(extent)
    }

    /// The offsets in the run `of`, if this is its trailer.
    pub fn members(&self, of: &Extent) -> Result<RoaringTreemap, RecordError> {
        let trailer = self.0.trailer();
        let trailer = trailer
            .filter(|_| self.extent().as_ref() == Some(of))
            .ok_or_else(|| RecordError::damaged(WHAT, "a run's trailer is missing"))?;
        bitmap::decode(WHAT, trailer.members().bytes())
    }

    /// The entries of the run `of` from its `first` to the end of this page, which must hold it.
    pub fn entries_from(&self, of: &Extent, first: usize) -> Result<Vec<Due>, RecordError> {
        let page: Vec<Due> = self.0.page().iter().flatten().map(due).collect();
        let skipped = first % PAGE_ENTRIES;
        let is_sound = first < of.count
            && self.place() == first / PAGE_ENTRIES
            && page.len() == PAGE_ENTRIES.min(of.count - (first - skipped))
            && page.is_sorted()
            && page.iter().all(|due| of.offsets.contains(&due.offset));
        match is_sound {
            true => Ok(page[skipped..].to_vec()),
            false => Err(RecordError::damaged(WHAT, "a page does not fit its run")),
        }
    }
}

fn due(stored: &stored::Due) -> Due {
    Due {
        time_ms: stored.time_ms(),
        offset: Offset(stored.offset()),
    }
}
