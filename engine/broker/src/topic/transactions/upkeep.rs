//! Keeping a load short: writing down the entries of open transactions, replacing the journal by a
//! snapshot, and deleting it once it has nothing to say.

use std::rc::Rc;
use std::time::Duration;

use geminga_log::{LogError, Offset};
use geminga_shard::time;
use tracing::debug;

use super::journal::Journal;
use super::record::{PIECE_PRINTS, Record, pieces};
use super::{Buffer, Transaction};
use crate::topic::Topic;
use crate::topic::dedup::{SNAPSHOT_AGE_MAX, SNAPSHOT_ENTRIES_MAX};

/// In place of `transactions.changes_bytes`, for a journal that lives off the reserve of a full disk
/// or is about to be left alone.
const FEW_CHANGES_BYTES: u64 = 64 << 10;

/// Each load that writes adds a ledger. Up to this many, closing writes nothing: thousands of topics
/// may close at once, and their bookies may be stopping too.
const LEDGERS_AT_REST_MAX: usize = 3;

/// A snapshot is also due once the journal has changed and is this old, so that a slow one gathers
/// no chain of ledgers. One with nothing to say is deleted after as long, since making another takes
/// a few metadata commits.
const JOURNAL_AGE_MAX: Duration = Duration::from_secs(600);

impl Topic {
    /// Called each second while the topic is open. The caller holds `changes`.
    pub(in crate::topic) async fn maintain_transactions(self: &Rc<Self>) {
        if let Some(buffer) = self.transactions.get()
            && let Ok(journal) = buffer.journal()
            // Boxed, so that upkeep is no larger for other topics.
            && let Err(error) = Box::pin(self.maintain_journal(buffer, &journal)).await
        {
            self.fail(&error);
        }
    }

    async fn maintain_journal(
        self: &Rc<Self>,
        buffer: &Buffer,
        journal: &Journal,
    ) -> Result<(), LogError> {
        if journal.written.get().at.elapsed() >= JOURNAL_AGE_MAX
            && buffer.is_blank(&self.log)
            && let Some(_lifecycle) = buffer.lifecycle.try_lock()
        {
            return buffer.delete_journal(&self.log).await;
        }
        self.ask_if_due(buffer);
        let uncovered = self.uncovered_entries();
        if uncovered >= SNAPSHOT_ENTRIES_MAX
            || uncovered > 0 && journal.covered_at.get().elapsed() >= SNAPSHOT_AGE_MAX
        {
            self.cover(buffer, journal)?;
        }
        let mut changes_bytes = self.shared.config.transactions.changes_bytes.as_u64();
        if self.shared.logs.is_full() {
            changes_bytes = changes_bytes.min(FEW_CHANGES_BYTES);
        }
        let is_old = journal.snapshot.get().at.elapsed() >= JOURNAL_AGE_MAX;
        if journal.has_changed() && (is_old || journal.has_grown_by(changes_bytes)) {
            self.replace_by_snapshot(buffer, journal).await?;
        }
        journal.annex.maintain(None).await
    }

    fn uncovered_entries(&self) -> u64 {
        let from = self.transactions_replayed_from();
        from.map_or(0, |from| self.log.end().0.saturating_sub(from.0))
    }

    /// Writes down the durable entries that the journal does not name yet.
    fn cover(&self, buffer: &Buffer, journal: &Journal) -> Result<(), LogError> {
        let until = self.log.end();
        for transaction in buffer.open.borrow().values() {
            let from = transaction.covered.replace(until);
            if transaction.ended_by.get().is_none() && from < until {
                transaction.write_entries(journal, from, until)?;
            }
        }
        journal.covered_at.set(time::now());
        journal.append(&Record::Covered(until)).map(drop)
    }

    pub(super) async fn replace_by_snapshot(
        &self,
        buffer: &Buffer,
        journal: &Journal,
    ) -> Result<(), LogError> {
        // Only whole ledgers can be trimmed.
        journal.annex.roll_over().await?;
        let start = journal.written.get().next;
        self.write_snapshot(buffer, journal)?;
        let written = journal.written.get();
        journal.until_durable(Offset(written.next.0 - 1)).await?;
        journal.annex.trim_below(start).await?;
        journal.snapshot.set(written);
        journal.snapshot_bytes.set(journal.annex.stored_bytes());
        journal.snapshot_ms.set(Some(time::wall_ms()));
        Ok(())
    }

    fn write_snapshot(&self, buffer: &Buffer, journal: &Journal) -> Result<(), LogError> {
        for piece in pieces(self.log.void_offsets()) {
            journal.append(&Record::Aborted(piece))?;
        }
        for (&id, transaction) in &*buffer.open.borrow() {
            if transaction.ended_by.get().is_some() {
                // Its entries are not void until that record is durable.
                transaction.write_if_aborted(journal)?;
                continue;
            }
            let (enlistment, from) = (transaction.enlistment.clone(), transaction.from);
            journal.append(&Record::Enlisted(enlistment, from))?;
            for body in buffer.pending.snapshot(id) {
                journal.append(&Record::Acks(id, body))?;
            }
            transaction.covered.set(from);
        }
        self.cover(buffer, journal)
    }

    /// Called once the topic is closing, before its log is closed or deleted. Unless it `saves`, the
    /// journal is left as it is.
    pub(in crate::topic) async fn close_transactions(&self, saves: bool) {
        if let Some(buffer) = self.transactions.get()
            && let Err(error) = Box::pin(self.close_journal(buffer, saves)).await
        {
            debug!(topic = %self.name, "its transactions are left to be recovered: {error}");
        }
    }

    async fn close_journal(&self, buffer: &Buffer, saves: bool) -> Result<(), LogError> {
        buffer.closing.stop();
        let _lifecycle = buffer.lifecycle.lock().await;
        let Ok(journal) = buffer.journal() else {
            return Ok(());
        };
        if saves && buffer.is_blank(&self.log) {
            return buffer.delete_journal(&self.log).await;
        }
        let mut saved = Ok(());
        let is_long = journal.has_grown_by(FEW_CHANGES_BYTES)
            || journal.annex.report().ledgers.len() > LEDGERS_AT_REST_MAX;
        if saves && is_long && journal.has_changed() {
            saved = self.replace_by_snapshot(buffer, &journal).await;
        }
        journal.annex.close().await.and(saved)
    }
}

impl Transaction {
    fn write_entries(
        &self,
        journal: &Journal,
        from: Offset,
        until: Offset,
    ) -> Result<(), LogError> {
        let (id, entries) = (self.enlistment.id, self.entries.borrow());
        if entries.range_cardinality(from.0..until.0) == 0 {
            return Ok(());
        }
        let mut news = entries.clone();
        news.remove_range(..from.0);
        news.remove_range(until.0..);
        for piece in pieces(news) {
            journal.append(&Record::Entries(id, piece))?;
        }
        for (producer, prints) in self.repeats.borrow().among(from..until) {
            for piece in prints.chunks(PIECE_PRINTS) {
                journal.append(&Record::Prints(id, producer, piece.into()))?;
            }
        }
        Ok(())
    }
}
