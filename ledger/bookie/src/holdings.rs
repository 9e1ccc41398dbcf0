//! What an opened bookie holds before it serves, for comparing with metadata from a backup.

use std::ops::RangeInclusive;

use crate::format::row::{Extent, Listing};
use crate::{BookieSeed, EntryId, LedgerId, Unknown};

/// One bookie's part of a ledger.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Held {
    /// Rising, and apart from each other. Within one, ids may have gaps.
    pub entries: Vec<RangeInclusive<EntryId>>,
    pub last_confirmed: Option<EntryId>,
    pub bytes: u64,
}

impl Held {
    pub(crate) fn in_extents(extents: &mut [Extent]) -> Self {
        extents.sort_by_key(|extent| extent.first);
        let mut entries: Vec<RangeInclusive<EntryId>> = Vec::new();
        for extent in &*extents {
            match entries.last_mut() {
                Some(range) if extent.first.0 <= range.end().0.saturating_add(1) => {
                    *range = *range.start()..=extent.last.max(*range.end());
                }
                _ => entries.push(extent.first..=extent.last),
            }
        }
        Self {
            entries,
            last_confirmed: extents.iter().filter_map(|it| it.last_confirmed).max(),
            bytes: extents.iter().map(|extent| u64::from(extent.bytes)).sum(),
        }
    }
}

/// Replay has sealed every segment, so until a shard starts the directory is the whole truth.
impl BookieSeed {
    /// The lowest ids above `after`, of every shard. It gives at most `limit`, and none only at
    /// the end.
    pub async fn ledgers(
        &self,
        after: Option<LedgerId>,
        limit: usize,
    ) -> Result<Vec<LedgerId>, Unknown> {
        let listed = (self.catalog).call(async move |catalog| catalog.ledgers(after, limit).await);
        Ok(listed.await?)
    }

    /// `None` if the bookie has never heard of the ledger, or has deleted it.
    pub async fn held(&self, ledger: LedgerId) -> Result<Option<Held>, Unknown> {
        let listed = (self.catalog).call(async move |catalog| catalog.listing(ledger).await);
        let Listing { marks, mut extents } = listed.await?;
        Ok((marks.is_some() || !extents.is_empty()).then(|| Held::in_extents(&mut extents)))
    }
}
