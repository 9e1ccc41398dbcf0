//! The one writer of a ledger: numbers entries, stamps their running totals, and reports how many
//! have an ack quorum.

use std::collections::VecDeque;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use geminga_bookie::{AddClass, Entry, EntryId, Fact, LedgerId};
use geminga_coord::{Revision, Txn};
use geminga_shard::time::{self, Instant};
use geminga_shard::{touch, waits, witness};

use crate::record::{LedgerRecord, State};
use crate::replicas::Replicas;
use crate::{Extent, LedgerError, Ledgers, Totals};

/// It replaces failed bookies by itself, while it is polled. Errors are final: close the ledger and
/// write to another.
pub struct Writer {
    id: LedgerId,
    replicas: Replicas,
    confirmed: Extent,
    /// Each entry that is sent and not confirmed. The caller bounds these.
    in_flight: VecDeque<Sent>,
}

struct Sent {
    /// Through this entry.
    totals: Totals,
    at: Instant,
}

impl Writer {
    pub(crate) async fn open(
        ledgers: &Ledgers,
        id: LedgerId,
        record: LedgerRecord,
        revision: Revision,
        class: AddClass,
        totals: Totals,
    ) -> Self {
        Self {
            replicas: Replicas::open(ledgers, id, (record, revision), class, 0).await,
            id,
            confirmed: Extent { entries: 0, totals },
            in_flight: VecDeque::new(),
        }
    }

    pub fn id(&self) -> LedgerId {
        self.id
    }

    pub fn sent(&self) -> Extent {
        Extent {
            entries: self.confirmed.entries + self.in_flight.len() as u64,
            totals: (self.in_flight.back()).map_or(self.confirmed.totals, |last| last.totals),
        }
    }

    pub fn is_drained(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Whether it lacks copies or has an unfit member, while a new ledger would not. Repair works
    /// on closed ledgers, so the caller should move on.
    pub fn is_degraded(&self) -> bool {
        self.replicas.is_degraded()
    }

    /// Sends the next entry, without waiting, and returns it.
    pub fn add(
        &mut self,
        payload: Bytes,
        messages: u32,
        time_ms: u64,
    ) -> Result<Entry, LedgerError> {
        let sent = self.sent();
        let totals = Totals {
            messages: sent.totals.messages + u64::from(messages),
            bytes: sent.totals.bytes + payload.len() as u64,
            time_ms: sent.totals.time_ms.max(time_ms),
        };
        let fields = geminga_bookie::EntryFields {
            ledger: self.id,
            entry: EntryId(sent.entries),
            last_confirmed: self.confirmed.entries.checked_sub(1).map(EntryId),
            time_ms: totals.time_ms,
            messages,
            messages_total: totals.messages,
            bytes_total: totals.bytes,
        };
        let entry = Entry::new(fields, payload);
        witness(|| Fact::Sent(entry.header));
        // Counted even if sending fails, since some members may have taken it.
        let at = time::recent();
        self.in_flight.push_back(Sent { totals, at });
        touch(self.in_flight.as_slices().0);
        self.replicas.send(&entry)?;
        Ok(entry)
    }

    /// Ready whenever more entries are confirmed than it last reported.
    pub fn poll_confirmed(&mut self, cx: &mut Context<'_>) -> Poll<Result<Extent, LedgerError>> {
        self.poll_timed(cx, |_, _| {})
    }

    /// The same, and tells `note` in order how long the new entries took, and how many took that.
    pub fn poll_timed(
        &mut self,
        cx: &mut Context<'_>,
        mut note: impl FnMut(Duration, u64),
    ) -> Poll<Result<Extent, LedgerError>> {
        let entries = ready!(self.replicas.poll_confirmed(cx))?;
        let newly = (entries - self.confirmed.entries) as usize;
        let totals = self.in_flight[newly - 1].totals;
        touch(self.in_flight.as_slices().0);
        let mut quorum_waits = self.replicas.ledgers.0.quorum_waits.borrow_mut();
        let sent = self.in_flight.drain(..newly).map(|sent| sent.at);
        for (wait, entries) in waits(sent, time::recent()) {
            quorum_waits.record(wait, entries);
            note(wait, entries);
        }
        self.confirmed = Extent { entries, totals };
        witness(|| Fact::Confirmed(self.id, entries));
        Poll::Ready(Ok(self.confirmed))
    }

    /// Stops confirming, and returns the transaction that closes the ledger after the last entry
    /// reported as confirmed. It is rejected if a recovery has begun.
    pub fn close(self) -> (Txn, Extent) {
        let (mut record, revision) = self.replicas.finish();
        record.state = State::Closed(self.confirmed);
        (record.replacing(self.id, revision), self.confirmed)
    }
}
