//! The `[transactions]` settings.

use bytesize::ByteSize;
use documented::DocumentedFields;
use serde::{Deserialize, Serialize};

use crate::BrokerError;

/// For a client that names no time-out. It is the Java client's default.
const TIMEOUT_MS: u64 = 60_000;

#[derive(Clone, Debug, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Whether clients may use transactions. Without it they get `NotAllowedError`, and those that
    /// have begun still time out or finish.
    pub enabled: bool,
    /// The longest time-out that a client may ask for.
    pub max_timeout_seconds: u32,
    /// Transactions that are open, or whose outcome some topic has yet to store.
    pub max_open: usize,
    /// One role's share of `transactions.max_open`. It does not count without authentication.
    pub max_open_per_role: usize,
    /// The topics that one transaction publishes to, plus the subscriptions that it acks on. Each
    /// partition counts.
    pub max_participants: usize,
    /// A coordinator's log, or a topic's annex for transactions, is rewritten as a snapshot once
    /// the changes exceed both this and the last snapshot. It bounds the replay after a crash.
    pub changes_bytes: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            enabled: true,
            max_timeout_seconds: 7 * 24 * 3600,
            max_open: 10_000,
            max_open_per_role: 2_500,
            max_participants: 10_000,
            changes_bytes: ByteSize::mib(2),
        }
    }
}

impl Config {
    pub fn validate(&self) -> Result<(), String> {
        let counts = [
            ("max_timeout_seconds", self.max_timeout_seconds as usize),
            ("max_open", self.max_open),
            ("max_open_per_role", self.max_open_per_role),
            ("max_participants", self.max_participants),
        ];
        match counts.into_iter().find(|&(_, count)| count == 0) {
            Some((key, _)) => Err(format!("{key} must be at least 1")),
            None => Ok(()),
        }
    }

    pub(crate) fn check_enabled(&self) -> Result<(), BrokerError> {
        // Applications match on its first words, which are Pulsar's.
        let reason = "Transactions are not enabled: transactions.enabled is false";
        (self.enabled.then_some(())).ok_or_else(|| BrokerError::NotAllowed(reason.into()))
    }

    /// The time-out of a transaction for which a client has asked for this one.
    pub(super) fn timeout_ms(&self, asked_ms: u64) -> Result<u64, BrokerError> {
        let most_ms = u64::from(self.max_timeout_seconds) * 1000;
        match asked_ms {
            0 => Ok(TIMEOUT_MS.min(most_ms)),
            _ if asked_ms <= most_ms => Ok(asked_ms),
            _ => Err(BrokerError::NotAllowed(format!(
                "A time-out of {asked_ms} ms is above transactions.max_timeout_seconds, which is {}",
                self.max_timeout_seconds
            ))),
        }
    }

    pub(crate) fn too_many_participants(&self) -> BrokerError {
        BrokerError::NotAllowed(format!(
            "A transaction may have {} topics and subscriptions, which is \
             transactions.max_participants",
            self.max_participants
        ))
    }
}
