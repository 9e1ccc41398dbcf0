//! Filling an empty store with a backup's keys.
//!
//! The restore's record is written first and the cluster's last. No node joins a store that has
//! only the first, so whatever else it holds came from a backup, and the next attempt clears it.

use bytes::Bytes;
use futures::TryStreamExt;
use geminga_bookie::{CLUSTER_KEY, LedgerId, RESTORE_KEY};
use geminga_coord::{Metadata, Txn};
use geminga_shard::time;

use super::records::{PAGE_ROWS, PREFIX};
use super::tenure::Tenure;
use super::{EPOCH_MS, Floor, Restore, RestoreError, Stage};
use crate::{ids, waiver};

/// More than a cluster claims on average: it is a block every 16 ms.
const COUNTERS_PER_MS: u64 = 64;

/// How far two machines' clocks may disagree before it is taken for a mistake.
const SKEW_MS_MAX: u64 = 60_000;

/// Under which running nodes publish themselves.
pub const MEMBERS_PREFIX: &str = "/members/";

/// Which backup it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub id: u64,
    pub taken_ms: u64,
    /// Nodes were running, and so may have changed what no bookie can tell of, such as a policy.
    pub was_running: bool,
}

pub struct Loader {
    tenure: Tenure,
    cluster: Option<Bytes>,
    next_counter: u64,
}

impl Loader {
    /// `None` if the store has this very backup already, and no node has served from it.
    pub async fn begin(metadata: &Metadata, origin: Origin) -> Result<Option<Self>, RestoreError> {
        let restored_ms = time::wall_ms();
        if origin.taken_ms > restored_ms.saturating_add(SKEW_MS_MAX) {
            return Err(RestoreError::Refused(format!(
                "this machine's clock is {} s behind the time of the backup; set it right, since \
                 new ids are drawn from it",
                (origin.taken_ms - restored_ms) / 1000
            )));
        }
        let seen = match Restore::fetch(metadata).await? {
            Some((it, revision)) if it.stage == Stage::Loading => Some(revision),
            Some((it, _)) if it.stage == Stage::Reporting && it.origin == origin => {
                return Ok(None);
            }
            _ => {
                refuse_any(metadata, MEMBERS_PREFIX).await?;
                refuse_any(metadata, "/").await?;
                None
            }
        };
        let restore = Restore {
            stage: Stage::Loading,
            origin,
            restored_ms,
            floor: Floor::default(),
            is_stale: origin.was_running,
            is_forced: false,
            unclosed: 0,
        };
        let has_no_cluster = Txn::new().if_absent(CLUSTER_KEY);
        let mut tenure = Tenure::take(metadata, restore, seen, has_no_cluster).await?;
        let mut pages = metadata.pages("/", PAGE_ROWS);
        while let Some(page) = pages.try_next().await? {
            // A running node's keys stay, to give it away at the end.
            let left = page.into_iter().filter(|(_, row)| row.lease.is_none());
            for (key, _) in left.filter(|(key, _)| key != RESTORE_KEY) {
                tenure.write(vec![(key, None)]).await?;
            }
        }
        Ok(Some(Self {
            tenure,
            cluster: None,
            next_counter: 1,
        }))
    }

    pub async fn put(&mut self, key: String, value: Bytes) -> Result<(), RestoreError> {
        match key.as_str() {
            CLUSTER_KEY => self.cluster = Some(value),
            ids::KEY => self.next_counter = ids::decode(&value)?,
            RESTORE_KEY => {
                let (earlier, restore) = (Restore::decode(&value)?, &mut self.tenure.restore);
                restore.floor = earlier.floor;
                restore.is_stale |= earlier.is_stale && earlier.stage != Stage::Finished;
            }
            // The bookies report afresh.
            earlier if earlier.starts_with(PREFIX) => {}
            // It was given for the bookies that were missing then.
            waiver if waiver.starts_with(waiver::PREFIX) => {}
            _ => self.tenure.write(vec![(key, Some(value))]).await?,
        }
        Ok(())
    }

    /// Lets nodes join. Call it only once the whole backup has proved sound.
    pub async fn finish(mut self) -> Result<(), RestoreError> {
        let no_cluster = || RestoreError::Refused("the backup holds no cluster".to_owned());
        let cluster = self.cluster.ok_or_else(no_cluster)?;
        self.tenure.flush().await?;
        refuse_any(&self.tenure.metadata, MEMBERS_PREFIX).await?;
        let counter = ids::encode(jumped(self.next_counter, &self.tenure.restore));
        let last = [(CLUSTER_KEY, cluster), (ids::KEY, counter)];
        let last = last.map(|(key, value)| (key.to_owned(), Some(value)));
        self.tenure.write(last.into()).await?;
        self.tenure.restore.stage = Stage::Reporting;
        self.tenure.flush().await
    }
}

async fn refuse_any(metadata: &Metadata, prefix: &str) -> Result<(), RestoreError> {
    let Some((key, _)) = metadata.list(prefix, None, 1).await?.pop() else {
        return Ok(());
    };
    Err(RestoreError::Refused(match prefix {
        MEMBERS_PREFIX => format!(
            "a node is using this store ({key:?}); stop every broker and bookie, and restore into \
             an empty store"
        ),
        _ => format!("the store is not empty: it has {key:?}; restore into an empty one"),
    }))
}

/// A counter above all that any cluster has claimed from this backup on. The clock alone sees to
/// that, also after other restores, unless the counter has run ahead of it.
fn jumped(next: u64, restore: &Restore) -> u64 {
    let since = |then_ms| {
        let elapsed_ms = restore.restored_ms.saturating_sub(then_ms);
        elapsed_ms.saturating_mul(COUNTERS_PER_MS)
    };
    let ahead = next.saturating_add(since(restore.origin.taken_ms));
    since(EPOCH_MS).max(ahead).min(LedgerId::COUNTER_MAX)
}
