//! What is reported of a topic's traffic with one other cluster.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

use super::survey::Rates;

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ReplicatorStats {
    pub msg_rate_in: f64,
    pub msg_throughput_in: f64,
    pub msg_in_count: u64,
    pub bytes_in_count: u64,
    pub msg_rate_out: f64,
    pub msg_throughput_out: f64,
    pub msg_out_count: u64,
    pub bytes_out_count: u64,
    pub msg_rate_expired: f64,
    pub msg_drop_rate: f64,
    pub replication_backlog: u64,
    pub replication_delay_in_seconds: u64,
    pub connected: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inbound_connection: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inbound_connected_since: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outbound_connection: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outbound_connected_since: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_error: Option<String>,
}

impl ReplicatorStats {
    pub fn add(&mut self, other: &Self) {
        self.msg_rate_in += other.msg_rate_in;
        self.msg_throughput_in += other.msg_throughput_in;
        self.msg_in_count += other.msg_in_count;
        self.bytes_in_count += other.bytes_in_count;
        self.msg_rate_out += other.msg_rate_out;
        self.msg_throughput_out += other.msg_throughput_out;
        self.msg_out_count += other.msg_out_count;
        self.bytes_out_count += other.bytes_out_count;
        self.msg_rate_expired += other.msg_rate_expired;
        self.msg_drop_rate += other.msg_drop_rate;
        self.replication_backlog += other.replication_backlog;
        self.replication_delay_in_seconds =
            (self.replication_delay_in_seconds).max(other.replication_delay_in_seconds);
        self.connected &= other.connected;
        self.last_error = self.last_error.take().or_else(|| other.last_error.clone());
    }
}

/// For a scrape: of one topic, or the sum over several.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplicationReading {
    pub inflow: Rates,
    pub outflow: Rates,
    pub expiry_rate: f64,
    pub backlog_entries: u64,
    /// Of several topics, the longest.
    pub delay_seconds: u64,
    pub connected: u64,
    /// Replicators whose last attempt has failed. One that needs no link is neither.
    pub disconnected: u64,
}

impl AddAssign<&Self> for ReplicationReading {
    fn add_assign(&mut self, other: &Self) {
        self.inflow += other.inflow;
        self.outflow += other.outflow;
        self.expiry_rate += other.expiry_rate;
        self.backlog_entries += other.backlog_entries;
        self.delay_seconds = self.delay_seconds.max(other.delay_seconds);
        self.connected += other.connected;
        self.disconnected += other.disconnected;
    }
}
