//! What the admin API asks about tiered storage, of plain topics and partitions that are owned here.

use geminga_log::{Log, LogError, OffloadStatus};
use serde::{Deserialize, Serialize};

use crate::compaction::Progress;
use crate::{BrokerError, BrokerHandle, EntryRef, TopicName};

/// Of the last request. The error may also be that of an offload that a policy began.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub status: Progress,
    pub last_error: String,
    pub first_unoffloaded_message: EntryRef,
}

impl Default for Status {
    fn default() -> Self {
        Self {
            status: Progress::NotRun,
            last_error: String::new(),
            first_unoffloaded_message: EntryRef {
                ledger_id: -1,
                entry_id: -1,
                partition_index: -1,
                batch_index: -1,
            },
        }
    }
}

impl Status {
    fn of(log: &Log) -> Self {
        let (report, mut status) = (log.offload_report(), Self::default());
        status.status = match report.status {
            OffloadStatus::NotRun => Progress::NotRun,
            OffloadStatus::Running => Progress::Running,
            OffloadStatus::Success => Progress::Success,
            OffloadStatus::Error => Progress::Error,
        };
        status.last_error = report.last_error.unwrap_or_default();
        let first = report.first_local_only;
        let after_last = || {
            let last = log.position(geminga_log::Offset(first.0.checked_sub(1)?))?;
            Some((last.ledger, last.entry.0 + 1))
        };
        let found = log.position(first).map(|it| (it.ledger, it.entry.0));
        if let Some((ledger, entry)) = found.or_else(after_last) {
            let id = &mut status.first_unoffloaded_message;
            (id.ledger_id, id.entry_id) = (ledger.0.cast_signed(), entry.cast_signed());
        }
        status
    }
}

impl BrokerHandle {
    /// Has the closed ledgers before this one offloaded. Returns once the request is durable.
    pub async fn start_offload(&self, name: TopicName, before: u64) -> Result<(), BrokerError> {
        name.check_persistent("be offloaded")?;
        self.on_loaded(name, async move |topic| {
            let below = topic.log.offset_at_or_after(before, 0);
            match topic.log.offload_below(below, topic.offload_rules()).await {
                Err(LogError::NoObjectStore(cause)) => {
                    Err(BrokerError::NotAllowed(format!("Cannot offload: {cause}")))
                }
                requested => Ok(requested?),
            }
        })
        .await
    }

    pub async fn offload_status(&self, name: TopicName) -> Result<Status, BrokerError> {
        name.check_persistent("be offloaded")?;
        self.on_existing(name, async move |topic| {
            Ok(topic
                .map(|topic| Status::of(&topic.log))
                .unwrap_or_default())
        })
        .await
    }
}
