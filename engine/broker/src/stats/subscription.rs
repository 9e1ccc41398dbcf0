//! The statistics of subscriptions, their consumers and their cursors.

use std::collections::BTreeMap;

use geminga_netproto::pulsar::proto::CommandConsumerStatsResponse;
use serde::{Deserialize, Serialize};

use super::Origin;
use super::meter::Outflow;

/// What consumers and subscriptions both report. A time is 0 if the thing never happened.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ActivityStats {
    #[serde(flatten)]
    pub outflow: Outflow,
    pub message_ack_rate: f64,
    pub msg_rate_redeliver: f64,
    pub last_consumed_timestamp: u64,
    pub last_acked_timestamp: u64,
    pub last_consumed_flow_timestamp: u64,
}

impl ActivityStats {
    fn add(&mut self, other: &Self) {
        self.outflow.add(&other.outflow);
        self.message_ack_rate += other.message_ack_rate;
        self.msg_rate_redeliver += other.msg_rate_redeliver;
        for (latest, time) in [
            (
                &mut self.last_consumed_timestamp,
                other.last_consumed_timestamp,
            ),
            (&mut self.last_acked_timestamp, other.last_acked_timestamp),
            (
                &mut self.last_consumed_flow_timestamp,
                other.last_consumed_flow_timestamp,
            ),
        ] {
            *latest = time.max(*latest);
        }
    }
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ConsumerStats {
    pub consumer_name: String,
    pub available_permits: i32,
    pub unacked_messages: u64,
    pub blocked_consumer_on_unacked_msgs: bool,
    #[serde(flatten)]
    pub activity: ActivityStats,
    #[serde(flatten)]
    pub origin: Origin,
}

impl From<ConsumerStats> for CommandConsumerStatsResponse {
    fn from(stats: ConsumerStats) -> Self {
        Self {
            msg_rate_out: Some(stats.activity.outflow.msg_rate_out),
            msg_throughput_out: Some(stats.activity.outflow.msg_throughput_out),
            msg_rate_redeliver: Some(stats.activity.msg_rate_redeliver),
            message_ack_rate: Some(stats.activity.message_ack_rate),
            consumer_name: Some(stats.consumer_name),
            available_permits: Some(stats.available_permits.try_into().unwrap_or(0)),
            unacked_messages: Some(stats.unacked_messages),
            blocked_consumer_on_unacked_msgs: Some(stats.blocked_consumer_on_unacked_msgs),
            address: Some(stats.origin.address),
            connected_since: Some(stats.origin.connected_since),
            ..Self::default()
        }
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SubscriptionStats {
    #[serde(rename = "type")]
    pub kind: String,
    pub is_durable: bool,
    /// The same again, under the name that the Java admin client reads.
    pub durable: bool,
    pub is_replicated: bool,
    /// Likewise.
    pub replicated: bool,
    /// In entries, as in Pulsar: a batch counts once.
    pub msg_backlog: u64,
    pub msg_backlog_no_delayed: u64,
    pub msg_delayed: u64,
    pub backlog_size: u64,
    pub unacked_messages: u64,
    pub blocked_subscription_on_unacked_msgs: bool,
    pub non_contiguous_deleted_messages_ranges: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub active_consumer_name: Option<String>,
    pub allow_out_of_order_delivery: bool,
    pub msg_rate_expired: f64,
    pub total_msg_expired: u64,
    pub last_expire_timestamp: u64,
    pub msg_drop_rate: f64,
    pub subscription_properties: BTreeMap<String, String>,
    /// Always empty, as in Pulsar 4: it belongs to an older way of moving keys. Tools expect it.
    pub consumers_after_mark_delete_position: BTreeMap<String, String>,
    #[serde(flatten)]
    pub activity: ActivityStats,
    #[serde(flatten)]
    pub quotas: crate::quota::SubscriptionQuotaStats,
    pub consumers: Vec<ConsumerStats>,
}

impl SubscriptionStats {
    pub(super) fn add(&mut self, other: &Self) {
        self.is_replicated |= other.is_replicated;
        self.replicated = self.is_replicated;
        self.msg_backlog += other.msg_backlog;
        self.msg_backlog_no_delayed += other.msg_backlog_no_delayed;
        self.msg_delayed += other.msg_delayed;
        self.backlog_size += other.backlog_size;
        self.unacked_messages += other.unacked_messages;
        self.blocked_subscription_on_unacked_msgs |= other.blocked_subscription_on_unacked_msgs;
        self.non_contiguous_deleted_messages_ranges += other.non_contiguous_deleted_messages_ranges;
        self.msg_rate_expired += other.msg_rate_expired;
        self.total_msg_expired += other.total_msg_expired;
        self.last_expire_timestamp = self.last_expire_timestamp.max(other.last_expire_timestamp);
        self.msg_drop_rate += other.msg_drop_rate;
        self.activity.add(&other.activity);
        self.quotas.add(&other.quotas);
        self.consumers.extend_from_slice(&other.consumers);
    }
}

/// A cursor in a topic's internal stats. Positions are written `ledger:entry`.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CursorStats {
    /// All up to and including this is acked.
    pub mark_delete_position: String,
    pub read_position: String,
    pub waiting_read_op: bool,
    pub messages_consumed_counter: u64,
    /// The first ranges acked beyond the mark, each as `(before..last]`.
    pub individually_deleted_messages: String,
    pub number_of_entries_since_first_not_acked_message: u64,
    pub total_non_contiguous_deleted_messages_range: u64,
    pub state: String,
    pub active: bool,
    /// Those sent with acks, which are refused. A subscription's own are in its stats.
    pub properties: BTreeMap<String, i64>,
}
