//! What a topic writes down about its transactions.
//!
//! Saying a thing twice is the same as saying it once. So a snapshot is only the present state, said
//! again in the same records, and needs neither a mark nor a commit point.

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_coord::{RecordError, record};
use geminga_log::Offset;
use roaring::RoaringTreemap;

pub(super) use super::records_generated::Print;
use super::records_generated::{Kind, TransactionRecord, TransactionRecordArgs};
use crate::bitmap;
use crate::transaction::TxnId;
use crate::transaction::courier::Enlistment;

/// Of `records.fbs`.
const FORMAT_VERSION: u16 = 1;

/// Names a record in errors.
const WHAT: &str = "of a topic's transactions";

/// The offsets in one record, which then take about 256 KiB at most.
const PIECE_OFFSETS: u64 = 1 << 17;

/// The same for prints.
pub(super) const PIECE_PRINTS: usize = 1 << 14;

/// `records.fbs` says what each means.
pub(super) enum Record {
    Enlisted(Enlistment, Offset),
    Entries(TxnId, RoaringTreemap),
    Prints(TxnId, u32, Vec<Print>),
    Acks(TxnId, Vec<u8>),
    Ended(TxnId),
    Covered(Offset),
    Aborted(RoaringTreemap),
}

impl Record {
    pub fn encode(&self) -> Bytes {
        let mut builder = FlatBufferBuilder::new();
        let mut args = TransactionRecordArgs::default();
        let (kind, id) = match self {
            Self::Enlisted(enlistment, from) => {
                args.owner = (enlistment.owner.as_ref()).map(|role| builder.create_string(role));
                (args.deadline_ms, args.offset) = (enlistment.deadline_ms, from.0);
                (Kind::Enlisted, Some(enlistment.id))
            }
            Self::Entries(id, offsets) => {
                args.offsets = Some(builder.create_vector(&bitmap::encode(offsets)));
                (Kind::Entries, Some(*id))
            }
            Self::Prints(id, producer, prints) => {
                (args.producer, args.prints) = (*producer, Some(builder.create_vector(prints)));
                (Kind::Prints, Some(*id))
            }
            Self::Acks(id, body) => {
                args.acks = Some(builder.create_vector(body));
                (Kind::Acks, Some(*id))
            }
            Self::Ended(id) => (Kind::Ended, Some(*id)),
            Self::Covered(until) => {
                args.offset = until.0;
                (Kind::Covered, None)
            }
            Self::Aborted(offsets) => {
                args.offsets = Some(builder.create_vector(&bitmap::encode(offsets)));
                (Kind::Aborted, None)
            }
        };
        args.kind = Some(kind);
        if let Some(id) = id {
            (args.coordinator, args.sequence) = (id.coordinator, id.sequence);
        }
        let root = TransactionRecord::create(&mut builder, &args);
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    pub fn decode(sealed: &[u8]) -> Result<Self, RecordError> {
        let stored = record::open_table::<TransactionRecord>(WHAT, sealed, FORMAT_VERSION)?;
        let id = TxnId {
            coordinator: stored.coordinator(),
            sequence: stored.sequence(),
        };
        let offsets = || bitmap::decode(WHAT, stored.offsets().unwrap_or_default().bytes());
        Ok(match stored.kind() {
            Some(Kind::Enlisted) => {
                let enlistment = Enlistment {
                    id,
                    owner: stored.owner().map(Into::into),
                    deadline_ms: stored.deadline_ms(),
                };
                Self::Enlisted(enlistment, Offset(stored.offset()))
            }
            Some(Kind::Entries) => Self::Entries(id, offsets()?),
            Some(Kind::Prints) => {
                let prints = stored.prints().iter().flatten().copied().collect();
                Self::Prints(id, stored.producer(), prints)
            }
            Some(Kind::Acks) => Self::Acks(id, stored.acks().unwrap_or_default().bytes().into()),
            Some(Kind::Ended) => Self::Ended(id),
            Some(Kind::Covered) => Self::Covered(Offset(stored.offset())),
            Some(Kind::Aborted) => Self::Aborted(offsets()?),
            _ => return Err(RecordError::damaged(WHAT, "its kind is unknown")),
        })
    }
}

/// Cuts a set into compressed parts that each fit a record.
pub(super) fn pieces(mut offsets: RoaringTreemap) -> impl Iterator<Item = RoaringTreemap> {
    std::iter::from_fn(move || {
        let low = offsets.min()?;
        let mut piece = RoaringTreemap::new();
        match offsets.select(PIECE_OFFSETS) {
            None => std::mem::swap(&mut piece, &mut offsets),
            Some(next) => {
                piece.insert_range(low..next);
                piece &= &offsets;
                offsets.remove_range(..next);
            }
        }
        piece.optimize();
        Some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: TxnId = TxnId {
        coordinator: 3,
        sequence: 77,
    };

    fn one_of_each() -> [Record; 7] {
        let enlistment = Enlistment {
            id: ID,
            owner: Some("etl".into()),
            deadline_ms: 1_800_000_000_000,
        };
        [
            Record::Enlisted(enlistment, Offset(40)),
            Record::Entries(ID, RoaringTreemap::from([41, 43, 1 << 33])),
            Record::Prints(ID, 9, vec![Print::new(41, 5 << 32 | 0xfeed)]),
            Record::Acks(ID, vec![1, 2, 3]),
            Record::Covered(Offset(44)),
            Record::Aborted(RoaringTreemap::from([41, 43])),
            Record::Ended(ID),
        ]
    }

    /// The sample has each record behind a byte that gives its length.
    #[test]
    fn stored_records_are_read_and_written_as_ever() {
        let mut written = Vec::new();
        for stored in one_of_each().map(|record| record.encode()) {
            assert_eq!(Record::decode(&stored).unwrap().encode(), stored);
            written.push(stored.len() as u8);
            written.extend(stored);
        }
        assert_eq!(
            written,
            include_bytes!("../../../samples/transactions-v1.bin")
        );
    }

    #[test]
    fn a_record_of_no_known_kind_is_damage() {
        for kind in [None, Some(Kind(200))] {
            let mut builder = FlatBufferBuilder::new();
            let args = TransactionRecordArgs {
                kind,
                ..TransactionRecordArgs::default()
            };
            let root = TransactionRecord::create(&mut builder, &args);
            let sealed = record::seal_table(FORMAT_VERSION, builder, root);
            assert!(matches!(
                Record::decode(&sealed),
                Err(RecordError::Damaged { .. })
            ));
        }
    }

    #[test]
    fn a_large_set_is_cut_into_pieces_that_make_it_up() {
        let mut all = RoaringTreemap::from([7]);
        all.insert_range(100..100 + 2 * PIECE_OFFSETS);
        let pieces: Vec<_> = pieces(all.clone()).collect();
        let sizes: Vec<_> = pieces.iter().map(RoaringTreemap::len).collect();
        assert_eq!(sizes, [PIECE_OFFSETS, PIECE_OFFSETS, 1]);
        let union = (pieces.iter()).fold(RoaringTreemap::new(), |union, piece| union | piece);
        assert_eq!(union.symmetric_difference_len(&all), 0);
    }
}
