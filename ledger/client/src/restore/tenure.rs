//! The right to write a restore's keys.
//!
//! Every transaction requires the revision of the restore's record that its holder wrote last, and
//! rewrites that. So a process that was taken for dead changes nothing, and nor does a late write.

use std::collections::BTreeMap;

use bytes::Bytes;
use geminga_bookie::RESTORE_KEY;
use geminga_coord::{Metadata, Revision, TXN_BYTES_MAX, TXN_OPERATIONS_MAX, Txn};

use super::{Restore, RestoreError};

/// A key, and its new value. `None` deletes it.
pub type Change = (String, Option<Bytes>);

/// Leaves room for the restore's record, and for what a store adds to each write.
const WRITES_MAX: usize = TXN_OPERATIONS_MAX - 1;
const BYTES_MAX: usize = TXN_BYTES_MAX / 2;
/// ZooKeeper takes only 128 KiB of keys in a transaction.
const KEY_WEIGHT: usize = 8;

pub(super) struct Tenure {
    pub metadata: Metadata,
    /// It is stored with the next transaction.
    pub restore: Restore,
    revision: Revision,
    waiting: BTreeMap<String, Option<Bytes>>,
    waiting_bytes: usize,
}

impl Tenure {
    /// Stores `restore` in place of the record that had the revision `seen`, if `also` holds.
    pub async fn take(
        metadata: &Metadata,
        restore: Restore,
        seen: Option<Revision>,
        also: Txn,
    ) -> Result<Self, RestoreError> {
        let unchanged = Txn::new().if_unchanged(RESTORE_KEY, seen);
        let txn = unchanged.put(RESTORE_KEY, restore.encode()).and(also);
        let applied = metadata.settle(txn).await?;
        Ok(Self {
            metadata: metadata.clone(),
            restore,
            revision: applied.ok_or(RestoreError::Overtaken)?,
            waiting: BTreeMap::new(),
            waiting_bytes: 0,
        })
    }

    /// Has these changes made together, by the next [`Tenure::flush`] at the latest.
    pub async fn write(&mut self, changes: Vec<Change>) -> Result<(), RestoreError> {
        let size =
            |(key, value): &Change| KEY_WEIGHT * key.len() + value.as_ref().map_or(0, Bytes::len);
        let bytes: usize = changes.iter().map(size).sum();
        if self.waiting.len() + changes.len() > WRITES_MAX || self.waiting_bytes + bytes > BYTES_MAX
        {
            self.flush().await?;
        }
        self.waiting.extend(changes);
        self.waiting_bytes += bytes;
        Ok(())
    }

    /// Even with nothing waiting, it shows rivals that the holder is alive.
    pub async fn flush(&mut self) -> Result<(), RestoreError> {
        let mut txn = Txn::new();
        for (key, value) in std::mem::take(&mut self.waiting) {
            txn = match value {
                Some(value) => txn.put(key, value),
                None => txn.delete(key),
            };
        }
        *self = Self::take(&self.metadata, self.restore, Some(self.revision), txn).await?;
        Ok(())
    }
}
