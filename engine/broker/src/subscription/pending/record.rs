//! A transaction's acks on one subscription as a value, and their stored form.

use std::collections::BTreeMap;

use flatbuffers::{FlatBufferBuilder, WIPOffset};
use geminga_coord::RecordError;
use geminga_log::Offset;
use roaring::RoaringTreemap;

use super::holds::WEIGHT_MAX;
use super::members::Members;
use super::records_generated as stored;
use crate::bitmap;

/// Names these records in errors.
const WHAT: &str = "pending acks";

/// Together these keep a piece of a snapshot near 256 KiB, however scattered its entries are.
const PIECE_ENTRIES: usize = 8192;
const PIECE_BATCH_BYTES: usize = 128 << 10;
const BATCH_OVERHEAD_BYTES: usize = 32;

/// An entry, but for the members that are `left`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Part {
    pub offset: Offset,
    pub left: Members,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::subscription) struct Acks {
    /// Acked whole.
    pub entries: RoaringTreemap,
    /// Acked but for these members.
    pub batches: BTreeMap<Offset, Members>,
    /// Acked with all before it.
    pub(super) through: Option<Part>,
}

impl Acks {
    pub fn offsets(&self) -> impl Iterator<Item = Offset> {
        (self.entries.iter().map(Offset)).chain(self.batches.keys().copied())
    }

    pub(super) fn encode(&self, cursor: u64) -> Vec<u8> {
        let mut builder = FlatBufferBuilder::with_capacity(128);
        let entries = (!self.entries.is_empty())
            .then(|| builder.create_vector(&bitmap::encode(&self.entries)));
        let batches: Vec<_> = (self.batches.iter())
            .map(|(&offset, left)| build_part(&mut builder, offset, left))
            .collect();
        let through =
            (self.through.as_ref()).map(|it| build_part(&mut builder, it.offset, &it.left));
        let fields = stored::AcksRecordArgs {
            cursor,
            entries,
            batches: (!batches.is_empty()).then(|| builder.create_vector(&batches)),
            through,
        };
        let root = stored::AcksRecord::create(&mut builder, &fields);
        builder.finish_minimal(root);
        builder.finished_data().to_vec()
    }

    /// Records of bounded size that add up to these acks.
    pub(super) fn encode_pieces(mut self, cursor: u64) -> Vec<Vec<u8>> {
        let (mut entries, mut pieces) = (self.entries.into_iter(), Vec::new());
        loop {
            let mut piece = Self {
                entries: entries.by_ref().take(PIECE_ENTRIES).collect(),
                batches: BTreeMap::new(),
                through: self.through.take(),
            };
            piece.entries.optimize();
            let mut bytes = 0;
            while bytes < PIECE_BATCH_BYTES
                && let Some((offset, left)) = self.batches.pop_first()
            {
                bytes += BATCH_OVERHEAD_BYTES + size_of_val(left.words());
                piece.batches.insert(offset, left);
            }
            if piece == Self::default() {
                return pieces;
            }
            pieces.push(piece.encode(cursor));
        }
    }

    /// Returns the cursor's id too.
    pub(super) fn decode(body: &[u8]) -> Result<(u64, Self), RecordError> {
        let record = flatbuffers::root::<stored::AcksRecord>(body)
            .map_err(|error| RecordError::damaged(WHAT, error))?;
        let entries = match record.entries() {
            Some(entries) => bitmap::decode(WHAT, entries.bytes())?,
            None => RoaringTreemap::new(),
        };
        if entries.len() > WEIGHT_MAX {
            return Err(RecordError::damaged(WHAT, "it names too many entries"));
        }
        let batches = record.batches().into_iter().flatten().map(read_part);
        let acks = Self {
            entries,
            batches: batches.map(|part| (part.offset, part.left)).collect(),
            through: record.through().map(read_part),
        };
        Ok((record.cursor(), acks))
    }
}

fn build_part<'a>(
    builder: &mut FlatBufferBuilder<'a>,
    offset: Offset,
    left: &Members,
) -> WIPOffset<stored::Part<'a>> {
    let fields = stored::PartArgs {
        offset: offset.0,
        left: Some(builder.create_vector(left.words())),
    };
    stored::Part::create(builder, &fields)
}

fn read_part(part: stored::Part<'_>) -> Part {
    Part {
        offset: Offset(part.offset()),
        left: part.left().into_iter().flatten().collect(),
    }
}
