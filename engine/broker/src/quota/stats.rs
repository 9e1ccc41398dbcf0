//! What quotas add to the statistics of topics and subscriptions.

use serde::{Deserialize, Serialize};

/// A topic's backlog quotas, and what its quotas have done since it was loaded.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TopicQuotaStats {
    /// SENDs that had to wait.
    pub publish_rate_limited_times: u64,
    pub publish_held_bytes: u64,
    /// Of all its subscriptions, past ones too.
    pub dispatch_throttled_events: u64,
    pub subscribe_rate_limited_times: u64,
    /// Bytes, or -1.
    pub backlog_quota_limit_size: i64,
    /// Seconds, or -1.
    pub backlog_quota_limit_time: i64,
    pub backlog_quota_size_evictions: u64,
    pub backlog_quota_time_evictions: u64,
    /// Closed or refused.
    pub backlog_quota_blocked_producers: u64,
}

impl Default for TopicQuotaStats {
    fn default() -> Self {
        Self {
            publish_rate_limited_times: 0,
            publish_held_bytes: 0,
            dispatch_throttled_events: 0,
            subscribe_rate_limited_times: 0,
            backlog_quota_limit_size: -1,
            backlog_quota_limit_time: -1,
            backlog_quota_size_evictions: 0,
            backlog_quota_time_evictions: 0,
            backlog_quota_blocked_producers: 0,
        }
    }
}

impl TopicQuotaStats {
    /// Partitions have the same limits, which do not add up.
    pub fn add(&mut self, other: &Self) {
        self.publish_rate_limited_times += other.publish_rate_limited_times;
        self.publish_held_bytes += other.publish_held_bytes;
        self.dispatch_throttled_events += other.dispatch_throttled_events;
        self.subscribe_rate_limited_times += other.subscribe_rate_limited_times;
        self.backlog_quota_limit_size =
            (self.backlog_quota_limit_size).max(other.backlog_quota_limit_size);
        self.backlog_quota_limit_time =
            (self.backlog_quota_limit_time).max(other.backlog_quota_limit_time);
        self.backlog_quota_size_evictions += other.backlog_quota_size_evictions;
        self.backlog_quota_time_evictions += other.backlog_quota_time_evictions;
        self.backlog_quota_blocked_producers += other.backlog_quota_blocked_producers;
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SubscriptionQuotaStats {
    /// How often delivery has had to wait.
    pub dispatch_throttled_events: u64,
    pub backlog_quota_evicted_entries: u64,
}

impl SubscriptionQuotaStats {
    pub fn add(&mut self, other: &Self) {
        self.dispatch_throttled_events += other.dispatch_throttled_events;
        self.backlog_quota_evicted_entries += other.backlog_quota_evicted_entries;
    }
}
