//! A log's head record, and the right to change the log's metadata.
//!
//! Opening a log rewrites its head under a higher epoch. Every later transaction requires the
//! revision that this owner wrote last, and rewrites the head too. So a deposed owner changes
//! nothing, and a transaction that arrives late is rejected.

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use futures::future::{try_join, try_join_all};
use geminga_bookie::LedgerId;
use geminga_coord::{Metadata, RecordError, Revision, Txn, record};
use geminga_ledger_client::{Extent, Ledgers};
use geminga_shard::{Slot, planted, random};

use crate::chain::{Mark, encode_link, link_key};
use crate::logs::Shard;
use crate::{FORMAT_VERSION, LogError, OffloadLag, deletion, records_generated as stored};

pub(crate) const HEADS_PREFIX: &str = "/logs/heads/";

/// What a log's last owner left for the next, by closing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Closure {
    pub closed_ms: u64,
    pub due_ms: Option<u64>,
    pub last_active_ms: u64,
    pub basis: u64,
    pub offload_lag: Option<OffloadLag>,
    pub awaits_store: bool,
}

/// The fields are explained in `records.fbs`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    pub id: u64,
    epoch: u64,
    pub owner: u64,
    pub end: Mark,
    pub open_ledger: Option<LedgerId>,
    pub last_ledger: Option<LedgerId>,
    pub cursor_ledger: Option<LedgerId>,
    pub next_cursor_ledger: Option<LedgerId>,
    pub last_cursor: u64,
    pub closure: Option<Closure>,
    pub offload_below: Option<u64>,
}

impl Head {
    pub fn slot(&self) -> Slot {
        LedgerId(self.id).slot()
    }

    /// The log's next ledger of entries must have a higher id than this.
    pub fn highest_id(&self) -> LedgerId {
        self.last_ledger.unwrap_or(LedgerId(self.id))
    }

    /// Moves the open ledger, which ends at `extent`, into the list of closed ones.
    pub fn list_closed(&mut self, ledger: LedgerId, extent: Extent, closed_ms: u64) -> Txn {
        let link = encode_link(self.end, extent.entries, closed_ms, None);
        self.end = self.end.after(extent);
        Txn::new().put(link_key(self.id, ledger), link)
    }

    pub fn encode(&self) -> Bytes {
        let id = |ledger: Option<LedgerId>| ledger.map_or(0, |ledger| ledger.0);
        let lag = self.closure.and_then(|it| it.offload_lag);
        let fields = stored::HeadRecordArgs {
            id: self.id,
            epoch: self.epoch,
            owner: self.owner,
            end: Some(&self.end.stored()),
            open_ledger: id(self.open_ledger),
            last_ledger: id(self.last_ledger),
            cursor_ledger: id(self.cursor_ledger),
            next_cursor_ledger: id(self.next_cursor_ledger),
            last_cursor: self.last_cursor,
            closed_ms: self.closure.map_or(0, |it| it.closed_ms.max(1)),
            due_ms: self.closure.and_then(|it| it.due_ms),
            last_active_ms: self.closure.map_or(0, |it| it.last_active_ms),
            basis: self.closure.map_or(0, |it| it.basis),
            offload_below: self.offload_below,
            offload_lag_bytes: lag.map_or(0, |it| it.bytes),
            offload_lag_since_ms: lag.map_or(0, |it| it.since_ms),
            awaits_store: self.closure.is_some_and(|it| it.awaits_store),
        };
        let mut builder = FlatBufferBuilder::new();
        let root = stored::HeadRecord::create(&mut builder, &fields);
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    pub fn decode(key: &str, sealed: &[u8]) -> Result<Self, RecordError> {
        let fields = record::open_table::<stored::HeadRecord>(key, sealed, FORMAT_VERSION)?;
        let ledger = |id| (id != 0).then_some(LedgerId(id));
        Ok(Self {
            id: fields.id(),
            epoch: fields.epoch(),
            owner: fields.owner(),
            end: fields.end().into(),
            open_ledger: ledger(fields.open_ledger()),
            last_ledger: ledger(fields.last_ledger()),
            cursor_ledger: ledger(fields.cursor_ledger()),
            next_cursor_ledger: ledger(fields.next_cursor_ledger()),
            last_cursor: fields.last_cursor(),
            closure: (fields.closed_ms() != 0).then(|| Closure {
                closed_ms: fields.closed_ms(),
                due_ms: fields.due_ms(),
                last_active_ms: fields.last_active_ms(),
                basis: fields.basis(),
                offload_lag: (fields.offload_lag_bytes() > 0).then(|| OffloadLag {
                    bytes: fields.offload_lag_bytes(),
                    since_ms: fields.offload_lag_since_ms(),
                }),
                awaits_store: fields.awaits_store(),
            }),
            offload_below: fields.offload_below(),
        })
    }
}

pub(crate) struct Ownership {
    metadata: Metadata,
    ledgers: Ledgers,
    key: String,
    head: Head,
    /// Of the head. An error once the log is deleted, or its head may differ from `head`.
    revision: Result<Revision, LogError>,
    /// `None` if the log is new, or its last owner did not close it.
    pub inherited: Option<Closure>,
}

impl Ownership {
    /// Deposes the owner of the head at `key`, or creates it, if `licence` still holds.
    pub async fn take(
        shard: &Shard,
        key: String,
        slot: Slot,
        licence: &Txn,
    ) -> Result<Self, LogError> {
        // An old owner that is still at work keeps changing the head, a commit at a time.
        const ATTEMPTS_MAX: usize = 32;
        let (metadata, marker) = (&shard.metadata, deletion::marker_key(slot));
        let mut tried = None;
        for _ in 0..ATTEMPTS_MAX {
            let (found, deleted) = try_join(metadata.get(&key), metadata.get(&marker)).await?;
            let deleted = deleted.map(|marker| marker.revision);
            // What the transaction requires has not changed, so the licence is what failed.
            let required = found.as_ref().map(|found| found.revision).ok_or(deleted);
            if tried.replace(required) == Some(required) {
                break;
            }
            let (txn, mut head) = match found {
                Some(found) => (
                    Txn::new().if_revision(&key, found.revision),
                    Head::decode(&key, &found.value)?,
                ),
                None => {
                    let txn = Txn::new().if_unchanged(&marker, deleted);
                    let id = shard.ledgers.allocate_after(slot, deleted).await?.0;
                    let head = Head {
                        id,
                        ..Head::default()
                    };
                    (txn.if_absent(&key), head)
                }
            };
            head.epoch += 1;
            head.owner = random::u64();
            let inherited = head.closure.take();
            let txn = txn.put(&key, head.encode()).and(licence.clone());
            if let Some(revision) = metadata.settle(txn).await? {
                return Ok(Self {
                    key,
                    head,
                    revision: Ok(revision),
                    inherited,
                    ..Self::none(shard)
                });
            }
        }
        Err(LogError::Fenced)
    }

    /// For a log that has no head.
    pub fn none(shard: &Shard) -> Self {
        Self {
            metadata: shard.metadata.clone(),
            ledgers: shard.ledgers.clone(),
            key: String::new(),
            head: Head::default(),
            revision: Err(LogError::Volatile),
            inherited: None,
        }
    }

    pub fn head(&self) -> Head {
        self.head
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn is_first_owner(&self) -> bool {
        self.head.epoch == 1
    }

    /// The condition that holds for as long as nobody else has opened the log.
    pub fn guard(&self) -> Result<Txn, LogError> {
        Ok(Txn::new().if_revision(&self.key, self.revision.clone()?))
    }

    pub async fn is_deposed(&self) -> Result<bool, LogError> {
        let stored = self.metadata.get(&self.key).await?;
        Ok(stored.map(|stored| stored.revision) != Some(self.revision.clone()?))
    }

    /// Commits `txn` together with the new `head`. After an error nothing more can be committed.
    pub async fn commit(&mut self, head: Head, txn: Txn) -> Result<Revision, LogError> {
        self.commit_deleting(head, txn, &[]).await
    }

    /// The same, and deletes the `doomed` ledgers.
    pub async fn commit_deleting(
        &mut self,
        head: Head,
        txn: Txn,
        doomed: &[LedgerId],
    ) -> Result<Revision, LogError> {
        let mut guard = self.guard()?;
        if planted("a_deposed_owner_changes_metadata") {
            guard = Txn::new();
        }
        let txn = guard.put(&self.key, head.encode()).and(txn);
        self.revision = self.settle(txn, doomed).await;
        if self.revision.is_ok() {
            self.head = head;
            if !doomed.is_empty() {
                self.ledgers.collect_soon();
            }
        }
        self.revision.clone()
    }

    async fn settle(&self, txn: Txn, doomed: &[LedgerId]) -> Result<Revision, LogError> {
        // Repair may change a doomed ledger's record meanwhile, which deposes nobody.
        const ATTEMPTS_MAX: usize = 8;
        for _ in 0..ATTEMPTS_MAX {
            let deletions =
                try_join_all(doomed.iter().map(|&it| self.ledgers.deletion(it))).await?;
            let whole = deletions.into_iter().fold(txn.clone(), Txn::and);
            if let Some(applied) = self.metadata.settle(whole).await? {
                return Ok(applied);
            }
            if doomed.is_empty() || self.is_deposed().await? {
                break;
            }
        }
        Err(LogError::Fenced)
    }

    /// Moves the head to a grave, together with `also`. False if a condition does not hold.
    pub async fn bury(&mut self, also: Txn) -> Result<bool, LogError> {
        let txn = self.guard()?.and(deletion::burial(&self.key, &self.head));
        self.revision = Err(LogError::Closed);
        Ok(self.metadata.settle(txn.and(also)).await?.is_some())
    }
}

#[cfg(test)]
mod tests {
    use geminga_coord::Versioned;
    use geminga_ledger_client::Totals;

    use super::*;
    use crate::chain::Chain;

    fn mark(offset: u64) -> Mark {
        let totals = Totals {
            messages: offset * 2,
            bytes: offset * 3,
            time_ms: offset * 4,
        };
        Mark { offset, totals }
    }

    #[test]
    fn a_version_1_head_and_link_stay_readable() {
        let head = Head {
            id: 0x107,
            epoch: 2,
            owner: 3,
            end: mark(15),
            open_ledger: Some(LedgerId(0x407)),
            last_ledger: Some(LedgerId(0x407)),
            cursor_ledger: Some(LedgerId(0x307)),
            next_cursor_ledger: None,
            last_cursor: 5,
            closure: Some(Closure {
                closed_ms: 99,
                due_ms: Some(0),
                last_active_ms: 98,
                basis: 97,
                offload_lag: None,
                awaits_store: false,
            }),
            offload_below: None,
        };
        assert_eq!(
            Head::decode("k", include_bytes!("../samples/head-v1.bin")),
            Ok(head)
        );
        assert_eq!(Head::decode("k", &head.encode()), Ok(head));

        let key = "/logs/links/0000000000000107/0000000000000207".to_owned();
        assert_eq!(link_key(head.id, LedgerId(0x207)), key);
        let value = Bytes::from_static(include_bytes!("../samples/link-v1.bin"));
        let row = Versioned {
            value,
            revision: Revision(1),
            lease: None,
        };
        let link = &Chain::decode(&[(key, row)], head.end).unwrap().links[0];
        assert_eq!(
            (link.ledger.0, link.start, link.closed_ms),
            (0x207, mark(10), Some(99))
        );
    }
}
