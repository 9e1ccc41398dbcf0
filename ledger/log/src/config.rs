//! The `[log]` table of the configuration.

use bytesize::ByteSize;
use documented::DocumentedFields;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// A ledger is closed once its payloads reach this size. Space comes back a whole ledger at a
    /// time, and each rollover pauses the topic for one metadata commit.
    pub rollover_bytes: ByteSize,
    /// A ledger is closed once it has this many entries. A batch is one entry.
    pub rollover_entries: u64,
    /// A ledger is closed at this age, so that a slow topic also returns its space.
    pub rollover_seconds: u64,
    /// The consumed bytes that a node's open ledgers may hold together. Beyond that, those with the
    /// most are closed, so that they can be deleted.
    pub consumed_bytes: ByteSize,
    /// The least age of a ledger that is closed for `log.consumed_bytes`. It bounds the rate of
    /// rollovers.
    pub consumed_rollover_seconds: u64,
    /// How long a topic with no durable subscription and no retention keeps a closed ledger. After
    /// that its messages are gone.
    pub unsubscribed_keep_seconds: u64,
    /// The largest read for a consumer that is catching up. It holds up to two.
    pub read_ahead_bytes: ByteSize,
    /// How long an ack that asks for no receipt may wait to be written. A crash in that time
    /// delivers its message again. With acks waiting on over 1,000 topics of a shard, the wait
    /// grows in proportion.
    pub ack_flush_ms: u64,
    /// A subscription's stored acks are rewritten as a snapshot once the changes exceed both this
    /// and the last snapshot. It bounds the replay after a crash.
    pub cursor_changes_bytes: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            rollover_bytes: ByteSize::mib(256),
            rollover_entries: 1_000_000,
            rollover_seconds: 600,
            consumed_bytes: ByteSize::mib(128),
            consumed_rollover_seconds: 20,
            unsubscribed_keep_seconds: 600,
            read_ahead_bytes: ByteSize::mib(2),
            ack_flush_ms: 200,
            cursor_changes_bytes: ByteSize::mib(4),
        }
    }
}

impl Config {
    pub fn validate(&self) -> Result<(), String> {
        let positive = [
            ("rollover_bytes", self.rollover_bytes.as_u64()),
            ("rollover_entries", self.rollover_entries),
            ("rollover_seconds", self.rollover_seconds),
            ("read_ahead_bytes", self.read_ahead_bytes.as_u64()),
            ("cursor_changes_bytes", self.cursor_changes_bytes.as_u64()),
        ];
        match positive.iter().find(|(_, value)| *value == 0) {
            Some((field, _)) => Err(format!("{field} must be greater than 0")),
            None => Ok(()),
        }
    }
}
