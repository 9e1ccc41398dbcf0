//! What operators can learn of a topic's part in transactions, in the shapes of Pulsar's admin API.

use geminga_log::Offset;
use geminga_shard::time;
use serde_json::{Value, json};

use super::journal::KIND;
use super::{Buffer, Transaction};
use crate::stats::{InternalStats, TxnCounts};
use crate::subscription::MessageId;
use crate::topic::Topic;
use crate::transaction::{Outcome, TxnId};
use crate::{BrokerError, BrokerHandle, TopicName};

/// Those with a string are about the subscription of that name.
pub enum Question {
    Buffer,
    BufferLog,
    InBuffer(TxnId),
    PendingAcks(String),
    PendingAckLog(String),
    InPendingAcks(String, TxnId),
    Position(String, MessageId),
}

impl BrokerHandle {
    /// About a plain topic or one partition that this broker owns.
    pub async fn inspect_transactions(
        &self,
        topic: TopicName,
        question: Question,
    ) -> Result<Value, BrokerError> {
        self.on_loaded(topic, async |topic| topic.answer(question))
            .await
    }
}

impl Topic {
    pub(in crate::topic) fn transaction_counts(&self) -> TxnCounts {
        let counts = |buffer: &Buffer| TxnCounts {
            ongoing_txn_count: buffer.open.borrow().len() as u64,
            committed_txn_count: buffer.committed.get(),
            aborted_txn_count: buffer.aborted.get(),
        };
        (self.transactions.get()).map_or_else(TxnCounts::default, |it| counts(it))
    }

    /// It grows while a coordinator is down, or cannot reach this broker.
    pub(in crate::topic) fn transaction_overdue_ms(&self) -> u64 {
        let deadline_ms = self.transactions.get().and_then(|buffer| {
            let open = buffer.open.borrow();
            open.values().map(|it| it.enlistment.deadline_ms).min()
        });
        deadline_ms.map_or(0, |it| time::wall_ms().saturating_sub(it))
    }

    fn answer(&self, question: Question) -> Result<Value, BrokerError> {
        Ok(match question {
            Question::Buffer => self.buffer_stats(),
            Question::BufferLog => json!({
                "snapshotType": "Single",
                "singleSnapshotSystemTopicInternalStats": self.journal_stats()?,
            }),
            Question::InBuffer(id) => {
                let found = self.transactions.get().and_then(|buffer| buffer.find(id));
                let found = found.as_deref();
                json!({
                    "startPosition": self.id_text(found.and_then(Transaction::first)),
                    "aborted": found.is_some_and(|it| it.outcome.get() == Some(Outcome::Aborted)),
                })
            }
            Question::PendingAcks(name) => {
                let subscription = self.subscription(&name)?;
                json!({
                    "state": "Ready",
                    "ongoingTxnSize": subscription.transactions_with_acks().len(),
                    "pendingEntries": subscription.pending_ack_entries(),
                })
            }
            Question::PendingAckLog(name) => {
                self.subscription(&name)?;
                json!({ "pendingAckLogStats": self.journal_stats()? })
            }
            Question::InPendingAcks(name, id) => {
                let through = self.subscription(&name)?.cumulative_ack_of(id);
                json!({ "cumulativeAckPosition": self.id_text(through) })
            }
            Question::Position(name, id) => {
                let subscription = self.subscription(&name)?;
                let state = match id.position().and_then(|it| self.compaction.offset(it)) {
                    None => "InvalidPosition",
                    Some(at) if subscription.has_acked_through(at) => "MarkDelete",
                    Some(at) if subscription.is_ack_pending(at, id.batch_index) => "PendingAck",
                    Some(_) => "NotInPendingAck",
                };
                json!({ "state": state })
            }
        })
    }

    fn id_text(&self, offset: Option<Offset>) -> Option<String> {
        Some(MessageId::at(self, offset?)?.to_string())
    }

    fn buffer_stats(&self) -> Value {
        let buffer = self.transactions.get();
        let journal = buffer.and_then(|it| it.journal().ok());
        let blocking = buffer.and_then(|buffer| {
            let open = buffer.open.borrow();
            let firsts = open.iter().filter_map(|(&id, it)| Some((it.first()?, id)));
            firsts.min().map(|(_, id)| id.to_string())
        });
        let last_readable = MessageId::before(self, self.log.readable_end());
        json!({
            "state": "Ready",
            "maxReadPosition": last_readable.unwrap_or(MessageId::EARLIEST).to_string(),
            "lastSnapshotTimestamps": journal.and_then(|it| it.snapshot_ms.get()).unwrap_or(0),
            "ongoingTxnSize": self.transaction_counts().ongoing_txn_count,
            "snapshotType": "Single",
            "blockingTxnId": blocking,
            "withheldEntries": self.log.end().0.saturating_sub(self.log.readable_end().0),
            "abortedEntries": self.log.void_count(),
        })
    }

    /// One journal serves the topic and all its subscriptions.
    fn journal_stats(&self) -> Result<Value, BrokerError> {
        let journal = self.transactions.get().and_then(|it| it.journal().ok());
        let journal = journal.ok_or_else(|| {
            BrokerError::Missing(format!("{} stores nothing about transactions", self.name))
        })?;
        let name = format!("{}/{KIND}", self.name.path());
        Ok(InternalStats::of_log(&journal.annex).named(&name))
    }
}
