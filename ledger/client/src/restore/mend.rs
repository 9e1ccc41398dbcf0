//! Changing the restored records to fit what the bookies have reported.
//!
//! Nothing else writes them meanwhile, since no node serves yet. Each change is stored together
//! with its verdict, so whoever takes over after a crash goes on from there.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use geminga_bookie::{BookieId, LedgerId};
use geminga_coord::{Metadata, Revision, Txn};
use geminga_shard::planted;

use super::plan::Evidence;
use super::records::PAGE_ROWS;
use super::tenure::Tenure;
use super::{
    Change, Difference, Fate, Finding, Floor, Restore, RestoreError, Roll, Stage, Verdict,
};
use crate::{LedgerRecord, State, chores, ids, record};

/// The one node's hold on a restore that it mends. After an error, let go of it.
pub struct Mending {
    tenure: Tenure,
    verdicts: BTreeMap<LedgerId, Verdict>,
}

impl Mending {
    /// Takes over a restore that is still as it was `seen`, and mends the ledgers' records. What
    /// lists them is left to the caller.
    pub async fn begin(
        metadata: &Metadata,
        (mut restore, seen): (Restore, Revision),
    ) -> Result<Self, RestoreError> {
        restore.stage = Stage::Mending;
        restore.is_stale |= restore.is_forced;
        let mut mending = Self {
            tenure: Tenure::take(metadata, restore, Some(seen), Txn::new()).await?,
            verdicts: BTreeMap::new(),
        };
        let mut verdicts = Verdict::all(metadata).try_chunks(PAGE_ROWS);
        while let Some(page) = verdicts.try_next().await.map_err(|error| error.1)? {
            (mending.verdicts).extend(page.into_iter().map(|it| (it.ledger, it)));
            mending.flush().await?;
        }
        let roll = Roll::call(metadata).await?;
        let differences = mending.gather_differences(&roll).await?;
        mending.mend_ledgers(&roll, &differences).await?;
        mending.raise_counter(&roll).await?;
        mending.flush().await?;
        Ok(mending)
    }

    async fn gather_differences(
        &mut self,
        roll: &Roll,
    ) -> Result<BTreeMap<LedgerId, BTreeMap<BookieId, Difference>>, RestoreError> {
        let mut differences = BTreeMap::<_, BTreeMap<_, _>>::new();
        let mut findings = Finding::all(&self.tenure.metadata).try_chunks(PAGE_ROWS);
        while let Some(page) = findings.try_next().await.map_err(|error| error.1)? {
            for finding in page {
                let difference = finding.difference;
                self.tenure.restore.is_stale |= finding.is_stray();
                if difference != Difference::Unknown && roll.reported.contains(&finding.bookie) {
                    let of_ledger = differences.entry(finding.ledger).or_default();
                    of_ledger.insert(finding.bookie, difference);
                }
            }
            self.flush().await?;
        }
        Ok(differences)
    }

    async fn mend_ledgers(
        &mut self,
        roll: &Roll,
        differences: &BTreeMap<LedgerId, BTreeMap<BookieId, Difference>>,
    ) -> Result<(), RestoreError> {
        let (none, mut unclosed) = (BTreeMap::new(), 0);
        let mut pages = LedgerRecord::pages(&self.tenure.metadata);
        while let Some(page) = pages.try_next().await? {
            for (ledger, record) in page.into_iter().flatten() {
                unclosed += u64::from(!matches!(record.state, State::Closed(_)));
                let evidence = Evidence {
                    record: &record,
                    roll,
                    differences: differences.get(&ledger).unwrap_or(&none),
                };
                if !self.verdicts.contains_key(&ledger)
                    && let Some((fate, mended)) = evidence.plan()
                {
                    let change = mended.map(|it| (record::key(ledger), Some(it.encode())));
                    self.pronounce(ledger, fate, record.owner, Vec::from_iter(change))
                        .await?;
                }
            }
            self.flush().await?;
        }
        // A writer was at work, so there is no telling when the cluster stopped.
        self.tenure.restore.is_stale |= unclosed > 0;
        self.tenure.restore.unclosed = unclosed;
        Ok(())
    }

    /// Whatever the clock said at the restore, no id that a bookie holds is given out again.
    async fn raise_counter(&mut self, roll: &Roll) -> Result<(), RestoreError> {
        let stored = self.tenure.metadata.get(ids::KEY).await?;
        let next = stored.map(|it| ids::decode(&it.value)).transpose()?;
        match roll.highest.map(|it| it.counter() + 1) {
            Some(needed) if next < Some(needed) => {
                let raised = (ids::KEY.to_owned(), Some(ids::encode(needed)));
                self.write(vec![raised]).await
            }
            _ => Ok(()),
        }
    }

    async fn pronounce(
        &mut self,
        ledger: LedgerId,
        fate: Fate,
        owner: String,
        mut changes: Vec<Change>,
    ) -> Result<(), RestoreError> {
        let verdict = Verdict {
            ledger,
            fate,
            owner,
        };
        changes.push((Verdict::key(ledger), Some(verdict.encode())));
        self.tenure.restore.is_stale = true;
        self.verdicts.insert(ledger, verdict);
        self.write(changes).await
    }

    /// Whether the cluster may have gone on after the backup.
    pub fn is_stale(&self) -> bool {
        self.tenure.restore.is_stale
    }

    /// As it will be once the mending has ended.
    pub fn floor(&self) -> Floor {
        let restore = &self.tenure.restore;
        match restore.is_stale && !planted("a_restore_leaves_the_floor") {
            true => restore.floor.raised_at(restore.restored_ms),
            false => restore.floor,
        }
    }

    /// Whether the bookies have deleted this ledger since the backup.
    pub fn is_deleted(&self, ledger: LedgerId) -> bool {
        (self.verdicts.get(&ledger)).is_some_and(|it| it.fate.is_deleted())
    }

    /// Removes the record of a [deleted](Mending::is_deleted) ledger, together with the change
    /// that `unlists` it. It leaves no tombstone, nor a chore that would serve as one: a copy that
    /// turns up later is kept.
    pub async fn forget(&mut self, ledger: LedgerId, unlists: Change) -> Result<(), RestoreError> {
        let changes = vec![unlists, (record::key(ledger), None)];
        let Some((record, _)) = LedgerRecord::fetch(&self.tenure.metadata, ledger).await? else {
            return self.write(changes).await;
        };
        for bookie in record.bookies() {
            self.write(vec![(chores::key(bookie, ledger), None)])
                .await?;
        }
        self.pronounce(ledger, Fate::Dropped, record.owner, changes)
            .await
    }

    /// Notes that a [deleted](Mending::is_deleted) ledger stays in its log.
    pub async fn leave_hole(&mut self, ledger: LedgerId) -> Result<(), RestoreError> {
        let owner = self.verdicts.get(&ledger).map(|it| it.owner.clone());
        self.pronounce(ledger, Fate::Hole, owner.unwrap_or_default(), Vec::new())
            .await
    }

    /// Has these changes made together, and no sooner than those given before.
    pub async fn write(&mut self, changes: Vec<Change>) -> Result<(), RestoreError> {
        self.tenure.write(changes).await
    }

    /// Call it for every page that is read, so that no other node takes this one for dead.
    pub async fn flush(&mut self) -> Result<(), RestoreError> {
        self.tenure.flush().await
    }

    /// Lets the nodes serve.
    pub async fn end(mut self) -> Result<(), RestoreError> {
        self.flush().await?;
        self.tenure.restore.floor = self.floor();
        self.tenure.restore.stage = match self.is_stale() {
            true => Stage::Suspended,
            false => Stage::Finished,
        };
        self.flush().await?;
        if !self.is_stale() {
            super::operator::clear_away(&self.tenure.metadata).await?;
        }
        Ok(())
    }
}
