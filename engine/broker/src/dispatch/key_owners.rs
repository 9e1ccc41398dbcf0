//! Key_Shared's three ways of sharing key hashes out among consumers.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::ConsumerKey;
use crate::BrokerError;
use crate::hash::{KeyHash, ring_points};

/// The hashes that a consumer asked for: at least one range, sorted, none overlapping.
#[derive(Clone, Debug)]
pub(crate) struct HashRanges(Vec<RangeInclusive<u16>>);

impl HashRanges {
    pub fn new(bounds: impl IntoIterator<Item = (i32, i32)>) -> Result<Self, BrokerError> {
        let mut ranges = bounds
            .into_iter()
            .map(
                |(start, end)| match (u16::try_from(start), u16::try_from(end)) {
                    (Ok(start), Ok(end)) if start <= end => Ok(start..=end),
                    _ => Err(BrokerError::HashRanges(
                        "A hash range must rise within 0 to 65535",
                    )),
                },
            )
            .collect::<Result<Vec<_>, _>>()?;
        ranges.sort_by_key(|range| *range.start());
        if ranges.is_empty() {
            return Err(BrokerError::HashRanges(
                "A sticky consumer needs a hash range",
            ));
        }
        if ranges
            .windows(2)
            .any(|pair| pair[0].end() >= pair[1].start())
        {
            return Err(BrokerError::HashRanges(
                "The consumer's hash ranges overlap",
            ));
        }
        Ok(Self(ranges))
    }

    pub fn contains(&self, hash: KeyHash) -> bool {
        let next = self.0.partition_point(|range| *range.end() < hash.0);
        self.0
            .get(next)
            .is_some_and(|range| range.contains(&hash.0))
    }
}

/// All consumers of a subscription must agree on this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyAssignment {
    /// Points on a ring, from each consumer's name.
    Ring,
    /// A joiner takes the lower half of the largest range.
    Split,
    /// Consumers name their own ranges.
    Sticky,
}

#[derive(Default)]
pub(super) struct Ring {
    points: BTreeSet<(u16, ConsumerKey)>,
    labels: BTreeMap<ConsumerKey, String>,
    taken: BTreeSet<String>,
}

impl Ring {
    fn owner(&self, hash: u16) -> Option<ConsumerKey> {
        let next = self.points.range((hash, ConsumerKey(0))..).next();
        next.or(self.points.first()).map(|&(_, key)| key)
    }

    /// By name, so that a consumer that reconnects gets its keys back.
    fn add(&mut self, key: ConsumerKey, name: &str) {
        let mut label = format!("{name}\0");
        // Namesakes would hide each other.
        if self.taken.contains(&label) {
            label += &format!("{}\0", key.0);
        }
        (self.points).extend(ring_points(&label).map(|point| (point as u16, key)));
        self.taken.insert(label.clone());
        self.labels.insert(key, label);
    }

    fn remove(&mut self, key: ConsumerKey) {
        if let Some(label) = self.labels.remove(&key) {
            self.taken.remove(&label);
            for point in ring_points(&label) {
                self.points.remove(&(point as u16, key));
            }
        }
    }
}

pub(super) enum KeyOwners {
    Ring(Ring),
    /// Each range by its last hash; it starts after the one below. The top one ends at 65535.
    Split(BTreeMap<u16, ConsumerKey>),
    /// Each range by its last hash, with its first.
    Sticky(BTreeMap<u16, (u16, ConsumerKey)>),
}

impl KeyOwners {
    pub fn new(assignment: KeyAssignment) -> Self {
        match assignment {
            KeyAssignment::Ring => Self::Ring(Ring::default()),
            KeyAssignment::Split => Self::Split(BTreeMap::new()),
            KeyAssignment::Sticky => Self::Sticky(BTreeMap::new()),
        }
    }

    pub fn owner(&self, KeyHash(hash): KeyHash) -> Option<ConsumerKey> {
        match self {
            Self::Ring(ring) => ring.owner(hash),
            Self::Split(ranges) => ranges.range(hash..).next().map(|(_, &key)| key),
            Self::Sticky(ranges) => {
                let (_, &(first, key)) = ranges.range(hash..).next()?;
                (first <= hash).then_some(key)
            }
        }
    }

    pub fn add(
        &mut self,
        key: ConsumerKey,
        name: &str,
        wanted: Option<&HashRanges>,
    ) -> Result<(), BrokerError> {
        match self {
            Self::Ring(ring) => ring.add(key, name),
            Self::Split(ranges) => {
                ranges.insert(split_point(ranges)?, key);
            }
            Self::Sticky(ranges) => {
                let wanted = wanted.map_or(&[][..], |wanted| &wanted.0);
                let taken = |range: &RangeInclusive<u16>| {
                    let next = ranges.range(range.start()..).next();
                    next.is_some_and(|(_, (first, _))| first <= range.end())
                };
                if wanted.iter().any(taken) {
                    return Err(BrokerError::HashRanges(
                        "Another consumer has some of these hashes",
                    ));
                }
                ranges.extend(
                    wanted
                        .iter()
                        .map(|range| (*range.end(), (*range.start(), key))),
                );
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, key: ConsumerKey) {
        match self {
            Self::Ring(ring) => ring.remove(key),
            Self::Split(ranges) => {
                ranges.retain(|_, owner| *owner != key);
                if let Some((_, top)) = ranges.pop_last() {
                    ranges.insert(u16::MAX, top);
                }
            }
            Self::Sticky(ranges) => ranges.retain(|_, (_, owner)| *owner != key),
        }
    }
}

/// Where a joiner's range ends. Pulsar measures ranges from 0 to 65536, and picks the lowest of
/// the largest; its client suites depend on the exact result.
fn split_point(ranges: &BTreeMap<u16, ConsumerKey>) -> Result<u16, BrokerError> {
    let mut below = 0;
    let mut largest: Option<(u32, u32)> = None;
    for &last in ranges.keys() {
        let top = if last == u16::MAX {
            1 << 16
        } else {
            u32::from(last)
        };
        if largest.is_none_or(|(_, size)| top - below > size) {
            largest = Some((top, top - below));
        }
        below = top;
    }
    match largest {
        None => Ok(u16::MAX),
        Some((top, size @ 4..)) => Ok((top - size / 2) as u16),
        Some(_) => Err(BrokerError::HashRanges("No hash range is left to split")),
    }
}
