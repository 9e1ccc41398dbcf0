//! A topic's schemas as they are stored: a record for each version, and one that lists them.
//!
//! Every transaction checks and rewrites that list, so changes to a history have one order.

use std::fmt;
use std::ops::Range;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_coord::{Metadata, RecordError, Revision, TXN_OPERATIONS_MAX, Txn, record};
use geminga_log::Floor;
use geminga_shard::time;

use super::records_generated as stored;
use super::{Fingerprint, Schema, SchemaType};
use crate::{BrokerError, Domain, NamespaceName, TopicName};

const FORMAT_VERSION: u16 = 1;

/// Each client with a schema reads the list, at 16 bytes a version.
const VERSIONS_MAX: usize = 1000;

/// A transitive strategy reads all of it, and the admin API returns it in one answer.
const HISTORY_BYTES_MAX: u64 = 32 << 20;

/// Counted from 0, and not used twice while the topic exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SchemaVersion(pub u64);

impl SchemaVersion {
    pub(crate) fn to_wire(self) -> Vec<u8> {
        self.0.to_be_bytes().into()
    }

    pub(crate) fn from_wire(bytes: &[u8]) -> Result<Self, BrokerError> {
        let wrong = |_| BrokerError::InvalidSchema("A schema version has 8 bytes".into());
        Ok(Self(u64::from_be_bytes(bytes.try_into().map_err(wrong)?)))
    }
}

#[derive(Clone, Debug)]
pub struct StoredSchema {
    pub version: SchemaVersion,
    pub registered_ms: u64,
    pub schema: Schema,
}

/// Whose history it is: `tenant/namespace/topic`. The admin API's paths have no more than that, so
/// a persistent and a non-persistent topic of one name share it, as do partitions.
#[derive(Clone)]
pub(crate) struct Subject(String);

impl Subject {
    pub fn of(topic: &TopicName) -> Self {
        Self(topic.whole().without_scheme().into())
    }

    pub(super) fn topic_in(&self, domain: Domain) -> Result<TopicName, BrokerError> {
        TopicName::parse(&format!("{domain}://{self}"))
    }

    /// Some of those in a namespace that have a history; none once all are forgotten.
    pub(super) async fn some_in(
        metadata: &Metadata,
        namespace: &NamespaceName,
    ) -> Result<Vec<Self>, BrokerError> {
        let prefix = Self(format!("{namespace}/")).list_key();
        let listed = metadata.list(&prefix, None, 64).await?.into_iter();
        Ok(listed
            .map(|(key, _)| Self(format!("{namespace}/{}", &key[prefix.len()..])))
            .collect())
    }

    fn list_key(&self) -> String {
        format!("/schemas/{self}")
    }

    fn version_key(&self, version: u64) -> String {
        format!("/schema-versions/{self}/{version:016x}")
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The list as it was read. A change consumes it, and fails if the list has changed since.
pub(super) struct History<'a> {
    metadata: &'a Metadata,
    subject: &'a Subject,
    /// `None` if there is no list yet.
    pub revision: Option<Revision>,
    /// Deleted versions whose records may remain. It ends at the first live version.
    litter: Range<u64>,
    fingerprints: Vec<Fingerprint>,
    live_bytes: u64,
    /// Numbers that are passed over, in order.
    gaps: Vec<Range<u64>>,
    floor: Floor,
}

impl<'a> History<'a> {
    pub async fn read(
        metadata: &'a Metadata,
        subject: &'a Subject,
        floor: Floor,
    ) -> Result<Self, BrokerError> {
        let mut history = Self {
            metadata,
            subject,
            revision: None,
            litter: 0..0,
            fingerprints: Vec::new(),
            live_bytes: 0,
            gaps: Vec::new(),
            floor,
        };
        let key = subject.list_key();
        if let Some(found) = metadata.get(&key).await? {
            let list =
                record::open_table::<stored::HistoryRecord>(&key, &found.value, FORMAT_VERSION)
                    .map_err(unreadable)?;
            let (fingerprints, _) = list
                .fingerprints()
                .map_or(&[][..], |all| all.bytes())
                .as_chunks();
            history.revision = Some(found.revision);
            history.litter = list.stored_from()..list.live_from();
            history.fingerprints = (fingerprints.iter())
                .map(|&bytes| Fingerprint(u128::from_le_bytes(bytes)))
                .collect();
            history.live_bytes = list.live_bytes();
            let gaps = list.gaps().into_iter().flatten();
            history.gaps = gaps.map(|gap| gap.start()..gap.end()).collect();
        }
        Ok(history)
    }

    /// The live ones, oldest first.
    pub fn versions(&self) -> impl DoubleEndedIterator<Item = (SchemaVersion, Fingerprint)> {
        let numbered = self.fingerprints.iter().enumerate();
        numbered.map(|(index, &print)| (SchemaVersion(self.nth(self.litter.end, index)), print))
    }

    /// The number that lies `n` after `from`, or after the gap that `from` is in.
    fn nth(&self, from: u64, n: usize) -> u64 {
        let past = |number: u64, gap: &Range<u64>| match gap.end > from && gap.start <= number {
            true => number.saturating_add(gap.end.saturating_sub(gap.start.max(from))),
            false => number,
        };
        self.gaps.iter().fold(from + n as u64, past)
    }

    pub fn latest(&self) -> Option<SchemaVersion> {
        self.versions().next_back().map(|(version, _)| version)
    }

    pub fn find(&self, fingerprint: Fingerprint) -> Option<SchemaVersion> {
        let found = self.versions().find(|&(_, other)| other == fingerprint);
        found.map(|(version, _)| version)
    }

    /// The number that the latest deletion took.
    pub fn last_deletion(&self) -> Option<SchemaVersion> {
        self.litter.end.checked_sub(1).map(SchemaVersion)
    }

    /// Whether nothing is stored but the list.
    pub fn is_clear(&self) -> bool {
        self.fingerprints.is_empty() && self.litter.is_empty()
    }

    /// Reads one of the live versions.
    pub async fn load(&self, version: SchemaVersion) -> Result<StoredSchema, BrokerError> {
        let key = self.subject.version_key(version.0);
        let found = self.metadata.get(&key).await?;
        let found = found.ok_or(BrokerError::NotReady(
            "The topic's schemas are being deleted",
        ))?;
        decode(&key, &found.value, version).map_err(unreadable)
    }

    /// Adds a version if `conditions` hold too. `None` means that the list must be read again.
    pub async fn append(
        mut self,
        schema: &Schema,
        fingerprint: Fingerprint,
        conditions: Txn,
    ) -> Result<Option<SchemaVersion>, BrokerError> {
        let (next, floor) = (self.next(), self.floor.for_rare());
        if next < floor {
            self.gaps.push(next..floor);
        }
        let version = self.next();
        self.fingerprints.push(fingerprint);
        self.live_bytes += schema.size_bytes() as u64;
        if self.fingerprints.len() > VERSIONS_MAX || self.live_bytes > HISTORY_BYTES_MAX {
            return Err(BrokerError::IncompatibleSchema(format!(
                "A topic has at most {VERSIONS_MAX} schema versions, of {HISTORY_BYTES_MAX} bytes \
                 together; delete its schemas to start again"
            )));
        }
        let txn = self
            .rewrite()
            .put(self.subject.version_key(version), encode(schema));
        let settled = self.metadata.settle(txn.and(conditions)).await?;
        Ok(settled.map(|_| SchemaVersion(version)))
    }

    /// Deletes all versions at once, which takes a number as in Pulsar, and removes as many of their
    /// records as one transaction can.
    pub async fn clear_some(mut self, conditions: &Txn) -> Result<(), BrokerError> {
        if !self.fingerprints.is_empty() {
            self.litter.end = self.next() + 1;
            self.fingerprints.clear();
            self.live_bytes = 0;
        }
        let littered = (0..TXN_OPERATIONS_MAX - 1).map(|n| self.nth(self.litter.start, n));
        let doomed = Vec::from_iter(littered.filter(|version| self.litter.contains(version)));
        self.litter.start = (self.nth(self.litter.start, doomed.len())).min(self.litter.end);
        self.gaps.retain(|gap| gap.end > self.litter.start);
        let txn = (doomed.into_iter()).fold(self.rewrite(), |txn, version| {
            txn.delete(self.subject.version_key(version))
        });
        self.metadata.settle(txn.and(conditions.clone())).await?;
        Ok(())
    }

    /// Removes a clear list, after which versions count from 0 again.
    pub async fn forget(self, conditions: &Txn) -> Result<(), BrokerError> {
        assert!(self.is_clear(), "records would be left with no list");
        if self.revision.is_some() {
            let txn = self.unchanged().delete(self.subject.list_key());
            self.metadata.settle(txn.and(conditions.clone())).await?;
        }
        Ok(())
    }

    fn next(&self) -> u64 {
        self.nth(self.litter.end, self.fingerprints.len())
    }

    fn unchanged(&self) -> Txn {
        Txn::new().if_unchanged(self.subject.list_key(), self.revision)
    }

    /// Rivals that write the same list have made the same change, so it serves as the witness.
    fn rewrite(&self) -> Txn {
        let mut builder = FlatBufferBuilder::new();
        let fingerprints = self
            .fingerprints
            .iter()
            .flat_map(|print| print.0.to_le_bytes());
        let gaps = self
            .gaps
            .iter()
            .map(|it| stored::Gap::new(it.start, it.end));
        let list = stored::HistoryRecordArgs {
            stored_from: self.litter.start,
            live_from: self.litter.end,
            fingerprints: Some(builder.create_vector(&fingerprints.collect::<Vec<_>>())),
            live_bytes: self.live_bytes,
            gaps: (!self.gaps.is_empty()).then(|| builder.create_vector_from_iter(gaps)),
        };
        let root = stored::HistoryRecord::create(&mut builder, &list);
        let sealed = record::seal_table(FORMAT_VERSION, builder, root);
        self.unchanged().put(self.subject.list_key(), sealed)
    }
}

fn encode(schema: &Schema) -> Bytes {
    let mut builder = FlatBufferBuilder::new();
    let store = |(key, value): (&String, &String)| {
        let [key, value] = [key, value].map(|text| Some(builder.create_string(text)));
        stored::SchemaProperty::create(&mut builder, &stored::SchemaPropertyArgs { key, value })
    };
    let properties: Vec<_> = schema.properties.iter().map(store).collect();
    let version = stored::VersionRecordArgs {
        kind: schema.kind.into(),
        data: Some(builder.create_vector(&schema.data)),
        properties: Some(builder.create_vector(&properties)),
        registered_ms: time::wall_ms(),
    };
    let root = stored::VersionRecord::create(&mut builder, &version);
    record::seal_table(FORMAT_VERSION, builder, root)
}

fn decode(key: &str, sealed: &[u8], version: SchemaVersion) -> Result<StoredSchema, RecordError> {
    let found = record::open_table::<stored::VersionRecord>(key, sealed, FORMAT_VERSION)?;
    let properties = found.properties().into_iter().flatten();
    let schema = Schema {
        kind: SchemaType::try_from(found.kind())
            .map_err(|error| RecordError::damaged(key, error))?,
        data: found
            .data()
            .map_or_else(Vec::new, |data| data.bytes().into()),
        properties: properties
            .map(|pair| (pair.key().into(), pair.value().into()))
            .collect(),
    };
    Ok(StoredSchema {
        version,
        registered_ms: found.registered_ms(),
        schema,
    })
}

fn unreadable(error: RecordError) -> BrokerError {
    BrokerError::Metadata(error.to_string())
}
