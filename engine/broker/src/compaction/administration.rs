//! What the admin API asks about compaction, of a plain topic or one partition that is owned here.

use serde::{Deserialize, Serialize};

use crate::{BrokerError, BrokerHandle, TopicName};

/// Of the last compaction since the topic was loaded. A partitioned topic has the greatest of
/// its partitions'.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Progress {
    Success,
    #[default]
    NotRun,
    Error,
    Running,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub status: Progress,
    /// Empty unless it failed.
    pub last_error: String,
}

impl BrokerHandle {
    /// Returns once it has begun. It will cover every message that consumers can be given.
    pub async fn start_compaction(&self, name: TopicName) -> Result<(), BrokerError> {
        name.check_persistent("be compacted")?;
        self.on_loaded(name, async move |topic| topic.compaction.begin(&topic))
            .await
    }

    /// Returns whether the topic had a view.
    pub async fn drop_compacted_view(&self, name: TopicName) -> Result<bool, BrokerError> {
        name.check_persistent("be compacted")?;
        self.on_existing(name, async |topic| match topic {
            Some(topic) => topic.compaction.drop_view(&topic).await,
            None => Ok(false),
        })
        .await
    }

    pub async fn compaction_status(&self, name: TopicName) -> Result<Status, BrokerError> {
        name.check_persistent("be compacted")?;
        self.on_existing(name, async move |topic| {
            let status = topic.map(|topic| topic.compaction.status.borrow().clone());
            Ok(status.unwrap_or_default())
        })
        .await
    }
}
