//! The stored forms of a restore's records. `records.fbs` explains the fields.

use std::ops::Range;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, future, stream};
use geminga_bookie::{BookieId, LedgerId, RESTORE_KEY, Registration};
use geminga_coord::{Metadata, MetadataError, RecordError, record};
use geminga_shard::random;

use super::{Floor, Origin, Restore, Stage, records_generated as stored};
use crate::ledger_in;
use crate::record::FORMAT_VERSION;

/// Of all but the restore's own record.
pub(super) const PREFIX: &str = "/restore/";
pub(super) const PAGE_ROWS: usize = 512;

/// Each variant's stored value is its place in its list.
const STAGES: [Stage; 5] = [
    Stage::Loading,
    Stage::Reporting,
    Stage::Mending,
    Stage::Suspended,
    Stage::Finished,
];
const DIFFERENCES: [Difference; 5] = [
    Difference::Unknown,
    Difference::Unnamed,
    Difference::Lacking,
    Difference::Partial,
    Difference::Beyond,
];
const FATES: [Fate; 7] = [
    Fate::Refilled,
    Fate::Gathered,
    Fate::Unreachable,
    Fate::Gone,
    Fate::Dropped,
    Fate::Hole,
    Fate::Emptied,
];

/// The stored number comes from those lists, so that the enums may be reordered.
fn number_in<T: PartialEq>(all: &[T], value: T) -> u8 {
    let place = all.iter().position(|it| *it == value);
    place.expect("the list is complete") as u8
}

fn variant<T: Copy>(key: &str, all: &[T], stored: u8) -> Result<T, RecordError> {
    let found = all.get(usize::from(stored)).copied();
    found.ok_or_else(|| RecordError::damaged(key, "it is of an unknown kind"))
}

fn bookie_in(key: &str) -> Result<BookieId, RecordError> {
    Registration::bookie_in(key).ok_or_else(|| RecordError::damaged(key, "it names no bookie"))
}

pub(super) type Rows<T> = BoxStream<'static, Result<T, MetadataError>>;

fn rows<T: Send + 'static>(
    metadata: &Metadata,
    prefix: &str,
    decode: fn(&str, &[u8]) -> Result<T, RecordError>,
) -> Rows<T> {
    let pages = metadata.pages(prefix, PAGE_ROWS);
    let rows = pages.map_ok(|page| stream::iter(page).map(Ok::<_, MetadataError>));
    rows.try_flatten()
        .and_then(move |(key, row)| future::ready(decode(&key, &row.value).map_err(Into::into)))
        .boxed()
}

impl Restore {
    pub(super) fn encode(&self) -> Bytes {
        let fields = stored::RestoreRecordArgs {
            stage: stored::Stage(number_in(&STAGES, self.stage)),
            backup: self.origin.id,
            taken_ms: self.origin.taken_ms,
            restored_ms: self.restored_ms,
            floor_ms: self.floor.0,
            is_stale: self.is_stale,
            is_forced: self.is_forced,
            unclosed: self.unclosed,
            write: random::u64(),
            was_running: self.origin.was_running,
        };
        let mut builder = FlatBufferBuilder::new();
        let root = stored::RestoreRecord::create(&mut builder, &fields);
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    pub(super) fn decode(sealed: &[u8]) -> Result<Self, RecordError> {
        let fields =
            record::open_table::<stored::RestoreRecord>(RESTORE_KEY, sealed, FORMAT_VERSION)?;
        Ok(Self {
            stage: variant(RESTORE_KEY, &STAGES, fields.stage().0)?,
            origin: Origin {
                id: fields.backup(),
                taken_ms: fields.taken_ms(),
                was_running: fields.was_running(),
            },
            restored_ms: fields.restored_ms(),
            floor: Floor(fields.floor_ms()),
            is_stale: fields.is_stale(),
            is_forced: fields.is_forced(),
            unclosed: fields.unclosed(),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Report {
    pub bookie: BookieId,
    pub highest: LedgerId,
    pub has_doubts: bool,
    pub is_late: bool,
}

impl Report {
    const PREFIX: &str = "/restore/reports/";

    pub fn key(bookie: BookieId) -> String {
        format!("{}{bookie}", Self::PREFIX)
    }

    pub fn all(metadata: &Metadata) -> Rows<Self> {
        rows(metadata, Self::PREFIX, Self::decode)
    }

    pub fn encode(&self) -> Bytes {
        let fields = stored::ReportRecordArgs {
            highest: self.highest.0,
            has_doubts: self.has_doubts,
            is_late: self.is_late,
        };
        let mut builder = FlatBufferBuilder::new();
        let root = stored::ReportRecord::create(&mut builder, &fields);
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    fn decode(key: &str, sealed: &[u8]) -> Result<Self, RecordError> {
        let fields = record::open_table::<stored::ReportRecord>(key, sealed, FORMAT_VERSION)?;
        Ok(Self {
            bookie: bookie_in(key)?,
            highest: LedgerId(fields.highest()),
            has_doubts: fields.has_doubts(),
            is_late: fields.is_late(),
        })
    }
}

/// How one bookie's part of a ledger differs from the ledger's record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {
    /// It has entries, and there is no record.
    Unknown,
    /// It has entries that the record does not look for there.
    Unnamed,
    /// It should have entries, and has never heard of the ledger or has deleted it.
    Lacking,
    /// It has only some of its share.
    Partial,
    /// It has entries that the ledger has been closed without, or may be read without.
    Beyond,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub ledger: LedgerId,
    pub bookie: BookieId,
    pub difference: Difference,
    pub entries: Range<u64>,
    pub bytes: u64,
}

impl Finding {
    const PREFIX: &str = "/restore/findings/";

    /// By ledger, and then by bookie.
    pub fn all(metadata: &Metadata) -> Rows<Self> {
        rows(metadata, Self::PREFIX, Self::decode)
    }

    pub(super) fn key(&self) -> String {
        Self::key_of(self.ledger, self.bookie)
    }

    fn key_of(ledger: LedgerId, bookie: BookieId) -> String {
        format!("{}{:016x}/{bookie}", Self::PREFIX, ledger.0)
    }

    /// Whether it is of entries that may be in no topic, which only an operator lets go.
    pub fn is_stray(&self) -> bool {
        matches!(self.difference, Difference::Unknown | Difference::Beyond)
    }

    /// Whether `bookie` must keep its copy of `ledger` for that reason.
    pub(crate) async fn protects(
        metadata: &Metadata,
        ledger: LedgerId,
        bookie: BookieId,
    ) -> Result<bool, MetadataError> {
        let key = Self::key_of(ledger, bookie);
        let found = metadata.get(&key).await?;
        let found = found.map(|it| Self::decode(&key, &it.value)).transpose()?;
        Ok(found.is_some_and(|it| it.is_stray()))
    }

    pub(super) fn encode(&self) -> Bytes {
        let fields = stored::FindingRecordArgs {
            difference: stored::Difference(number_in(&DIFFERENCES, self.difference)),
            first_entry: self.entries.start,
            end_entry: self.entries.end,
            bytes: self.bytes,
        };
        let mut builder = FlatBufferBuilder::new();
        let root = stored::FindingRecord::create(&mut builder, &fields);
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    fn decode(key: &str, sealed: &[u8]) -> Result<Self, RecordError> {
        let fields = record::open_table::<stored::FindingRecord>(key, sealed, FORMAT_VERSION)?;
        Ok(Self {
            ledger: ledger_in(key.rsplit_once('/').map_or(key, |(folder, _)| folder))?,
            bookie: bookie_in(key)?,
            difference: variant(key, &DIFFERENCES, fields.difference().0)?,
            entries: fields.first_entry()..fields.end_entry(),
            bytes: fields.bytes(),
        })
    }
}

/// What has become of a ledger whose record did not match the bookies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// Some members lack their shares, which repair copies from the others.
    Refilled,
    /// Its record now asks every bookie that has any of it for every entry.
    Gathered,
    /// None of the bookies that should have it has reported.
    Unreachable,
    /// It was deleted from the bookies after the backup, and no log needs their copy.
    Gone,
    /// The same, and its log now starts after it.
    Dropped,
    /// The same, but its log has earlier entries, and so cannot start after it.
    Hole,
    /// It was not closed, and no bookie has any of it: it was never written, or has been deleted.
    Emptied,
}

impl Fate {
    pub(super) fn is_deleted(self) -> bool {
        matches!(self, Self::Gone | Self::Dropped | Self::Hole)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub ledger: LedgerId,
    pub fate: Fate,
    pub owner: String,
}

impl Verdict {
    const PREFIX: &str = "/restore/verdicts/";

    pub fn all(metadata: &Metadata) -> Rows<Self> {
        rows(metadata, Self::PREFIX, Self::decode)
    }

    pub(super) fn key(ledger: LedgerId) -> String {
        format!("{}{:016x}", Self::PREFIX, ledger.0)
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut builder = FlatBufferBuilder::new();
        let fields = stored::VerdictRecordArgs {
            fate: stored::Fate(number_in(&FATES, self.fate)),
            owner: Some(builder.create_string(&self.owner)),
        };
        let root = stored::VerdictRecord::create(&mut builder, &fields);
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    fn decode(key: &str, sealed: &[u8]) -> Result<Self, RecordError> {
        let fields = record::open_table::<stored::VerdictRecord>(key, sealed, FORMAT_VERSION)?;
        Ok(Self {
            ledger: ledger_in(key)?,
            fate: variant(key, &FATES, fields.fate().0)?,
            owner: fields.owner().to_owned(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_records_stay_readable() {
        let (ledger, bookie) = (LedgerId(0x207), BookieId(9));
        let restore = Restore {
            stage: Stage::Suspended,
            origin: Origin {
                id: 1,
                taken_ms: 2,
                was_running: false,
            },
            restored_ms: 3,
            floor: Floor(4),
            is_stale: true,
            is_forced: true,
            unclosed: 5,
        };
        for sealed in [
            &restore.encode()[..],
            include_bytes!("../../samples/restore-v1.bin"),
        ] {
            assert_eq!(Restore::decode(sealed), Ok(restore));
        }
        let report = Report {
            bookie,
            highest: ledger,
            has_doubts: true,
            is_late: true,
        };
        for sealed in [
            &report.encode()[..],
            include_bytes!("../../samples/report-v1.bin"),
        ] {
            assert_eq!(Report::decode(&Report::key(bookie), sealed), Ok(report));
        }
        let finding = Finding {
            ledger,
            bookie,
            difference: Difference::Beyond,
            entries: 1..2,
            bytes: 3,
        };
        for sealed in [
            &finding.encode()[..],
            include_bytes!("../../samples/finding-v1.bin"),
        ] {
            assert_eq!(Finding::decode(&finding.key(), sealed), Ok(finding.clone()));
        }
        let verdict = Verdict {
            ledger,
            fate: Fate::Hole,
            owner: "t/n/topic".to_owned(),
        };
        for sealed in [
            &verdict.encode()[..],
            include_bytes!("../../samples/verdict-v1.bin"),
        ] {
            assert_eq!(
                Verdict::decode(&Verdict::key(ledger), sealed),
                Ok(verdict.clone())
            );
        }
    }
}
