//! What the broker has told one consumer.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use bytes::Bytes;
use geminga_shard::sync::Notify;

use super::ClientError;
use crate::pulsar::proto::CommandMessage;

/// Apache Pulsar may send a read's worth of entries beyond the permits, but not this many.
const OVERRUN_ENTRIES_MAX: usize = 10_000;

/// The entries that a consumer has not taken yet, shared with its connection.
#[derive(Default)]
pub(super) struct Inbox {
    entries: RefCell<VecDeque<(CommandMessage, Bytes)>>,
    /// Of the payloads in `entries`.
    pub bytes: Cell<usize>,
    /// The most permits that can be out at once, which bounds `entries`.
    pub granted: Cell<usize>,
    pub active: Cell<Option<bool>>,
    pub has_ended: Cell<bool>,
    failure: RefCell<Option<ClientError>>,
    pub changed: Notify,
}

impl Inbox {
    pub fn put(&self, command: CommandMessage, payload: Bytes) {
        let mut entries = self.entries.borrow_mut();
        if entries.len().saturating_sub(self.granted.get()) >= OVERRUN_ENTRIES_MAX {
            self.fail(ClientError::Protocol(
                "it ignores the consumer's permits".into(),
            ));
        } else if self.failure.borrow().is_none() {
            self.bytes.update(|bytes| bytes + payload.len());
            entries.push_back((command, payload));
            self.changed.notify_all();
        }
    }

    pub fn take(&self) -> Option<(CommandMessage, Bytes)> {
        let (command, payload) = self.entries.borrow_mut().pop_front()?;
        self.bytes.update(|bytes| bytes - payload.len());
        Some((command, payload))
    }

    pub fn set_active(&self, active: bool) {
        self.active.set(Some(active));
    }

    pub fn end(&self) {
        self.has_ended.set(true);
        self.changed.notify_all();
    }

    pub fn fail(&self, error: ClientError) {
        self.failure.borrow_mut().get_or_insert(error);
        self.changed.notify_all();
    }

    pub fn check(&self) -> Result<(), ClientError> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }
}
