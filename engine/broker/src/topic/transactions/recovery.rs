//! Rebuilding a topic's transactions as it loads: from the journal, and then from the end of the log
//! that the journal does not cover. That is read only if a transaction is open.

use std::collections::BTreeMap;
use std::rc::Weak;

use geminga_log::{Entry, LogError, Offset};
use geminga_netproto::pulsar::transactional::named_in;
use geminga_shard::{Pacer, planted};
use roaring::RoaringTreemap;

use super::journal::{Journal, KIND};
use super::record::Record;
use super::repeats::Fingerprint;
use super::{Buffer, Transaction};
use crate::topic::Topic;
use crate::topic::doubts::Fate;
use crate::transaction::TxnId;

/// What the journal says besides which transactions are open.
#[derive(Default)]
struct Findings {
    aborted: RoaringTreemap,
    /// Those of open transactions.
    acks: BTreeMap<TxnId, Vec<Vec<u8>>>,
}

fn transaction_of(stored: &[u8]) -> Option<TxnId> {
    named_in(stored).map(|(coordinator, sequence)| TxnId {
        coordinator,
        sequence,
    })
}

impl Topic {
    /// Called before anything reads the log. Even after an error the transactions must be closed.
    pub(in crate::topic) async fn recover_transactions(&self) -> Result<(), LogError> {
        match self.log.annexes().iter().any(|kind| kind == KIND) {
            // Boxed, so that loading is no larger a task for other topics.
            true => Box::pin(self.recover_buffer(self.buffer())).await,
            false => Ok(()),
        }
    }

    async fn recover_buffer(&self, buffer: &Buffer) -> Result<(), LogError> {
        let journal = Journal::open(&self.log).await?;
        buffer.journal.replace(Some(journal.clone()));
        let (mut found, mut pacer) = (Findings::default(), Pacer::new());
        let mut reader = journal.annex.reader(Offset(0));
        while reader.next_offset() < journal.annex.end() {
            let (_, entry) = reader.take_next().await?;
            self.replay(buffer, Record::decode(&entry.payload)?, &mut found);
            pacer.pace().await;
        }
        drop(reader);
        // After a restore the journal may speak of entries that the log no longer has.
        let floor = self.log.floor().for_frequent();
        let is_from_before = |id: &TxnId| id.sequence < floor;
        let is_ahead = found.aborted.max() >= Some(self.log.end().0)
            || buffer.open.borrow().keys().any(is_from_before);
        found.acks.retain(|id, _| !is_from_before(id));
        if !planted("transactional_entries_are_not_replayed") {
            self.search_log(buffer).await?;
        }
        self.drop_strays(&mut found.aborted);
        if !planted("aborted_offsets_are_forgotten") {
            self.log.make_void(&found.aborted);
        }
        for transaction in buffer.open.borrow().values() {
            self.drop_strays(&mut transaction.entries.borrow_mut());
            buffer.firsts.borrow_mut().extend(transaction.first());
        }
        buffer.withhold(self);
        for (id, bodies) in found.acks {
            for body in bodies {
                buffer.pending.restore(self, id, &body)?;
                pacer.pace().await;
            }
        }
        // Before their offsets are used again, or the next load would take it at its word.
        if is_ahead && !planted("a_journal_speaks_for_lost_offsets") {
            self.replace_by_snapshot(buffer, &journal).await?;
        }
        Ok(())
    }

    fn drop_strays(&self, offsets: &mut RoaringTreemap) {
        offsets.remove_range(..self.log.start().0);
        offsets.remove_range(self.log.end().0..);
    }

    /// A record of a transaction that is not open is left over from before a snapshot.
    fn replay(&self, buffer: &Buffer, record: Record, found: &mut Findings) {
        let mut open = buffer.open.borrow_mut();
        match record {
            Record::Enlisted(enlistment, from) => {
                let from = from.min(self.log.end());
                (open.entry(enlistment.id))
                    .or_insert_with(|| Transaction::new(self, enlistment, from, None));
            }
            Record::Entries(id, offsets) => {
                if let Some(transaction) = open.get(&id) {
                    *transaction.entries.borrow_mut() |= offsets;
                }
            }
            Record::Prints(id, producer, prints) => {
                if let Some(transaction) = open.get(&id) {
                    let mut repeats = transaction.repeats.borrow_mut();
                    prints.into_iter().for_each(|it| repeats.add(producer, it));
                }
            }
            Record::Acks(id, body) => {
                if open.contains_key(&id) {
                    found.acks.entry(id).or_default().push(body);
                }
            }
            Record::Ended(id) => {
                open.remove(&id);
                found.acks.remove(&id);
            }
            Record::Covered(until) => {
                let until = until.min(self.log.end());
                for transaction in open.values() {
                    transaction.covered.update(|covered| covered.max(until));
                }
            }
            Record::Aborted(offsets) => found.aborted |= offsets,
        }
    }

    async fn search_log(&self, buffer: &Buffer) -> Result<(), LogError> {
        let Some(from) = self.transactions_replayed_from() else {
            return Ok(());
        };
        let (mut reader, mut pacer) = (self.log.replay(from), Pacer::new());
        reader.give_up_on_store();
        while reader.next_offset() < self.log.end() {
            let (offset, Entry { payload, .. }) = reader.take_next().await?;
            let named = transaction_of(&payload).and_then(|id| buffer.find(id));
            if let Some(transaction) = named.filter(|it| offset >= it.covered.get()) {
                transaction.entries.borrow_mut().insert(offset.0);
                (transaction.repeats.borrow_mut()).note(
                    offset,
                    Fingerprint::of(&payload),
                    Weak::new(),
                );
            }
            pacer.pace().await;
        }
        Ok(())
    }

    /// The first entry that a load would read in search of open transactions' entries.
    pub(in crate::topic) fn transactions_replayed_from(&self) -> Option<Offset> {
        let open = self.transactions.get()?.open.borrow();
        open.values().map(|it| it.covered.get()).min()
    }

    /// For deduplication as it recovers: what has become of an entry that this producer sent in a
    /// transaction. If that is open, deduplication is told of its end. Given the entry's bytes, it
    /// need not look through all transactions.
    pub(in crate::topic) fn fate_of(
        &self,
        entry: Offset,
        stored: Option<&[u8]>,
        producer: &str,
    ) -> Fate {
        // Nobody remembers, and it is better stored twice than dropped.
        if entry < self.log.start() || self.log.is_void(entry) {
            return Fate::Aborted;
        }
        let Some(buffer) = self.transactions.get() else {
            return Fate::Kept;
        };
        let open = buffer.open.borrow();
        let mut suspects = match stored.and_then(transaction_of) {
            Some(id) => open.range(id..=id),
            None => open.range(..),
        };
        match suspects.find(|(_, it)| it.entries.borrow().contains(entry.0)) {
            Some((&id, transaction)) => {
                transaction.note_producer(producer);
                Fate::Open(id, entry)
            }
            None => Fate::Kept,
        }
    }
}
