//! A namespace's bundles: ranges of topic hashes, each with the broker that serves it.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_coord::{RecordError, Revision, Txn, Versioned, record};

use super::{FORMAT_VERSION, records_generated as stored};
use crate::{NamespaceName, TopicName};

pub(super) const PREFIX: &str = "/bundles/";

/// Enough that the partitions of one topic spread over a small cluster from the start.
const BUNDLES_AT_FIRST: u32 = 16;

/// Pulsar's default limit. It keeps the record small.
pub(super) const BUNDLES_MAX: usize = 128;

/// Pulsar's hash for bundles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct TopicHash(pub u32);

impl TopicHash {
    pub fn of(topic: &TopicName) -> Self {
        Self(crc32fast::hash(topic.to_string().as_bytes()))
    }
}

/// A bundle as Pulsar names it. The end belongs to the next bundle, if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BundleRange {
    pub start: u32,
    pub end: u32,
}

impl BundleRange {
    pub const ALL: Self = Self {
        start: 0,
        end: u32::MAX,
    };

    /// The reverse of its display.
    pub fn parse(text: &str) -> Option<Self> {
        let hash = |text: &str| u32::from_str_radix(text.strip_prefix("0x")?, 16).ok();
        let (start, end) = text.split_once('_')?;
        Some(Self {
            start: hash(start)?,
            end: hash(end)?,
        })
    }

    pub fn contains(self, topic: &TopicName) -> bool {
        self.holds(TopicHash::of(topic))
    }

    fn holds(self, TopicHash(hash): TopicHash) -> bool {
        self.start <= hash && (hash < self.end || self.end == u32::MAX)
    }
}

impl fmt::Display for BundleRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#010x}_{:#010x}", self.start, self.end)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Bundle {
    pub start: TopicHash,
    pub owner: Option<Arc<str>>,
    pub term: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Bundles {
    /// The first starts at 0, and the starts rise strictly.
    list: Vec<Bundle>,
    /// `None` while the namespace has no record.
    pub revision: Option<Revision>,
}

impl Default for Bundles {
    fn default() -> Self {
        Self::evenly(BUNDLES_AT_FIRST)
    }
}

impl Bundles {
    /// `count` is between 1 and [`BUNDLES_MAX`].
    pub fn evenly(count: u32) -> Self {
        let width = (1 << 32) / u64::from(count);
        let bundle = |index| Bundle {
            start: TopicHash((u64::from(index) * width) as u32),
            owner: None,
            term: 0,
        };
        Self {
            list: (0..count).map(bundle).collect(),
            revision: None,
        }
    }

    pub fn key(namespace: &NamespaceName) -> String {
        format!("{PREFIX}{namespace}")
    }

    fn index_of(&self, hash: TopicHash) -> usize {
        self.list.partition_point(|bundle| bundle.start <= hash) - 1
    }

    pub fn holding(&self, hash: TopicHash) -> &Bundle {
        &self.list[self.index_of(hash)]
    }

    pub fn count_owned_by(&self, address: &str) -> usize {
        self.list
            .iter()
            .filter(|bundle| bundle.owner.as_deref() == Some(address))
            .count()
    }

    pub fn assign(&mut self, hash: TopicHash, owner: Arc<str>) {
        let index = self.index_of(hash);
        self.list[index].owner = Some(owner);
        self.list[index].term += 1;
    }

    /// Each bundle with its range.
    pub fn ranges(&self) -> impl Iterator<Item = (BundleRange, &Bundle)> {
        self.list.iter().enumerate().map(|(index, bundle)| {
            let end = self
                .list
                .get(index + 1)
                .map_or(u32::MAX, |next| next.start.0);
            (
                BundleRange {
                    start: bundle.start.0,
                    end,
                },
                bundle,
            )
        })
    }

    pub fn disown(&mut self, range: BundleRange) {
        for bundle in self
            .list
            .iter_mut()
            .filter(|bundle| range.holds(bundle.start))
        {
            bundle.owner = None;
        }
    }

    pub fn can_split(&self) -> bool {
        self.list.len() < BUNDLES_MAX
    }

    /// Starts a new bundle at `start`. Both parts stay with their owner, so no client notices.
    pub fn split(&mut self, start: TopicHash) {
        let index = self.index_of(start);
        if self.list[index].start < start && self.can_split() {
            let whole = self.list[index].clone();
            self.list.insert(index + 1, Bundle { start, ..whole });
        }
    }

    /// The condition that the record is still as it was read.
    pub fn unchanged(&self, namespace: &NamespaceName) -> Txn {
        Txn::new().if_unchanged(Self::key(namespace), self.revision)
    }

    pub fn encode(&self) -> Bytes {
        let mut builder = FlatBufferBuilder::new();
        let mut bundles = Vec::new();
        for bundle in &self.list {
            let owner = bundle
                .owner
                .as_ref()
                .map(|owner| builder.create_shared_string(owner));
            bundles.push(stored::Bundle::create(
                &mut builder,
                &stored::BundleArgs {
                    start: bundle.start.0,
                    owner,
                    term: bundle.term,
                },
            ));
        }
        let bundles = Some(builder.create_vector(&bundles));
        let root =
            stored::BundlesRecord::create(&mut builder, &stored::BundlesRecordArgs { bundles });
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    pub fn decode(key: &str, row: &Versioned) -> Result<Self, RecordError> {
        let fields = record::open_table::<stored::BundlesRecord>(key, &row.value, FORMAT_VERSION)?;
        let bundle = |stored: stored::Bundle<'_>| Bundle {
            start: TopicHash(stored.start()),
            owner: stored.owner().map(Arc::from),
            term: stored.term(),
        };
        let list: Vec<_> = fields.bundles().iter().map(bundle).collect();
        let covers_all = list.first().is_some_and(|first| first.start.0 == 0)
            && list.is_sorted_by(|a, b| a.start < b.start);
        if !covers_all {
            return Err(RecordError::damaged(
                key,
                "its bundles do not cover every hash once",
            ));
        }
        Ok(Self {
            list,
            revision: Some(row.revision),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_keeps_the_owner_and_then_each_part_can_move_alone() {
        let mut bundles = Bundles::default();
        bundles.assign(TopicHash(5), "a:1".into());
        bundles.split(TopicHash(100));
        bundles.split(TopicHash(100));
        assert_eq!(bundles.count_owned_by("a:1"), 2);
        bundles.assign(TopicHash(0x0fff_ffff), "b:1".into());
        let owner = |hash| bundles.holding(TopicHash(hash)).owner.as_deref();
        assert_eq!(
            [0, 99, 100, 0x1000_0000, u32::MAX].map(owner),
            [Some("a:1"), Some("a:1"), Some("b:1"), None, None]
        );

        (1..1000).for_each(|start| bundles.split(TopicHash(start)));
        assert_eq!(bundles.list.len(), BUNDLES_MAX);
    }
}
