//! A bookie's comparison of its disk with the restored records, and the list of who has made one.

use std::collections::{BTreeMap, BTreeSet};

use futures::TryStreamExt;
use geminga_bookie::{
    BookieId, BookieSeed, Duty, EntryId, Held, LedgerId, RESTORE_KEY, Registration,
};
use geminga_coord::{Metadata, MetadataError, TXN_OPERATIONS_MAX, Txn};

use super::records::{PAGE_ROWS, Report};
use super::{Difference, Finding, Restore, RestoreError, Stage, Verdict, plan};
use crate::{LedgerRecord, State, chores, tombstones};

/// Who has reported, and who is to.
#[derive(Debug, Default)]
pub struct Roll {
    /// In time to be taken account of.
    pub reported: BTreeSet<BookieId>,
    pub late: BTreeSet<BookieId>,
    /// Registered bookies that have not reported and are not lost, with their last addresses.
    pub awaited: BTreeMap<BookieId, String>,
    /// Whether bookies that the backup does not know may have something to add.
    pub has_doubts: bool,
    pub(super) lost: BTreeSet<BookieId>,
    pub(super) highest: Option<LedgerId>,
}

impl Roll {
    pub async fn call(metadata: &Metadata) -> Result<Self, MetadataError> {
        let (mut roll, mut reports) = (Self::default(), Report::all(metadata));
        while let Some(report) = reports.try_next().await? {
            match report.is_late {
                true => roll.late.insert(report.bookie),
                false => roll.reported.insert(report.bookie),
            };
            roll.has_doubts |= report.has_doubts;
            roll.highest = roll.highest.max(Some(report.highest));
        }
        for (key, row) in metadata.list_all(Registration::PREFIX).await? {
            let registration = Registration::decode(&key, &row.value)?;
            match Registration::bookie_in(&key) {
                Some(bookie) if roll.reported.contains(&bookie) || roll.late.contains(&bookie) => {}
                Some(bookie) if registration.duty == Duty::Lost => _ = roll.lost.insert(bookie),
                Some(bookie) => _ = roll.awaited.insert(bookie, registration.address),
                None => {}
            }
        }
        Ok(roll)
    }
}

/// Stores what differs on this bookie, unless it has done so before. Call it before the bookie
/// serves, with the restore as it was last seen.
pub async fn report(
    metadata: &Metadata,
    bookie: &BookieSeed,
    restore: &Restore,
) -> Result<(), RestoreError> {
    let key = Report::key(bookie.id());
    if metadata.get(&key).await?.is_some() {
        return Ok(());
    }
    let mut survey = Survey {
        metadata,
        bookie,
        report: Report {
            bookie: bookie.id(),
            highest: LedgerId(0),
            has_doubts: false,
            is_late: restore.stage != Stage::Reporting,
        },
        waiting: Vec::new(),
        found: 0,
    };
    let named = survey.compare_named().await?;
    survey.compare_the_rest(&named).await?;
    survey.flush().await?;
    let (report, found) = (survey.report, survey.found);
    // Every lost race is a step of the restore, of which few can come before mending begins.
    loop {
        let mut txn = Txn::new();
        match Restore::fetch(metadata).await? {
            Some((it, revision)) if it.stage == Stage::Reporting => {
                txn = txn.if_revision(RESTORE_KEY, revision)
            }
            // It has come too late after all, and must look again at the mended records.
            _ if !report.is_late => return Err(RestoreError::Overtaken),
            _ => {}
        }
        let stored = metadata.settle(txn.put(&key, report.encode()));
        if stored.await?.is_some() {
            break;
        }
    }
    match found {
        0 => tracing::info!("this bookie agrees with the restored metadata"),
        _ => tracing::warn!(
            "this bookie differs from the restored metadata in {found} ledgers; see `geminga \
             metadata status`"
        ),
    }
    Ok(())
}

struct Survey<'a> {
    metadata: &'a Metadata,
    bookie: &'a BookieSeed,
    report: Report,
    waiting: Vec<Finding>,
    found: u64,
}

impl Survey<'_> {
    /// Returns the ledgers that name the bookie, in order.
    async fn compare_named(&mut self) -> Result<Vec<LedgerId>, RestoreError> {
        let (mut named, mut pages) = (Vec::new(), LedgerRecord::pages(self.metadata));
        while let Some(page) = pages.try_next().await? {
            for (ledger, record) in page.into_iter().flatten() {
                if record.bookies().contains(&self.bookie.id()) {
                    named.push(ledger);
                    self.report.has_doubts |= !matches!(record.state, State::Closed(_));
                    self.compare(ledger, Some(&record)).await?;
                }
            }
        }
        Ok(named)
    }

    async fn compare_the_rest(&mut self, named: &[LedgerId]) -> Result<(), RestoreError> {
        let mut after = None;
        loop {
            let held = self.bookie.ledgers(after, PAGE_ROWS).await?;
            let Some(&last) = held.last() else {
                return Ok(());
            };
            (after, self.report.highest) = (Some(last), last);
            for ledger in held
                .into_iter()
                .filter(|it| named.binary_search(it).is_err())
            {
                match LedgerRecord::fetch(self.metadata, ledger).await {
                    Ok(Some((record, _))) => self.compare(ledger, Some(&record)).await?,
                    Ok(None) if self.is_to_be_deleted(ledger).await? => {}
                    Ok(None) => self.compare(ledger, None).await?,
                    // The pass over the records has named it.
                    Err(MetadataError::Record(_)) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
    }

    async fn is_to_be_deleted(&self, ledger: LedgerId) -> Result<bool, MetadataError> {
        let chore = chores::key(self.bookie.id(), ledger);
        Ok(
            tombstones::names(self.metadata, ledger, self.bookie.id()).await?
                || self.metadata.get(&chore).await?.is_some(),
        )
    }

    /// Whether a copy that no record names may have entries that the named ones lack.
    async fn may_be_missed(
        &self,
        ledger: LedgerId,
        record: Option<&LedgerRecord>,
        held: &Option<Held>,
    ) -> Result<bool, MetadataError> {
        let Some(State::Closed(extent)) = record.map(|it| it.state) else {
            return Ok(true);
        };
        let last = held.as_ref().and_then(|it| it.entries.last());
        Ok(last.is_some_and(|it| it.end().0 >= extent.entries)
            || self.metadata.get(&Verdict::key(ledger)).await?.is_some())
    }

    async fn compare(
        &mut self,
        ledger: LedgerId,
        record: Option<&LedgerRecord>,
    ) -> Result<(), RestoreError> {
        let (bookie, held) = (self.bookie.id(), self.bookie.held(ledger).await?);
        let difference = match plan::difference(record, bookie, held.as_ref()) {
            Some(Difference::Unnamed)
                if self.report.is_late && self.may_be_missed(ledger, record, &held).await? =>
            {
                Difference::Beyond
            }
            Some(difference @ (Difference::Unknown | Difference::Beyond)) => difference,
            // The cluster has gone on, and repair sees to the rest.
            Some(_) if self.report.is_late => return Ok(()),
            Some(difference) => difference,
            None => return Ok(()),
        };
        let Held { entries, bytes, .. } = held.unwrap_or_default();
        let first = entries.first().map_or(0, |it| it.start().0);
        self.waiting.push(Finding {
            ledger,
            bookie,
            difference,
            entries: first..EntryId::after(entries.last().map(|it| *it.end())).0,
            bytes,
        });
        (self.found, self.report.has_doubts) = (self.found + 1, true);
        if self.waiting.len() == TXN_OPERATIONS_MAX {
            self.flush().await?;
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<(), MetadataError> {
        if !self.waiting.is_empty() {
            let put = |txn: Txn, finding: Finding| txn.put(finding.key(), finding.encode());
            let txn = self.waiting.drain(..).fold(Txn::new(), put);
            self.metadata.settle(txn).await?;
        }
        Ok(())
    }
}
