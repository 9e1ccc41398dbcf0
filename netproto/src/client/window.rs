//! A producer's outstanding sends, shared with its connection.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use geminga_shard::sync::Notify;
use geminga_shard::time::Instant;

use super::{ClientError, MessageId, Receipt, ServerError};
use crate::pulsar::proto::{CommandSendError, CommandSendReceipt};

/// No entry has this id. A plain receipt is smaller than one that could hold an error.
pub(super) const REJECTED: MessageId = MessageId::LATEST;

#[derive(Default)]
pub(super) struct Window {
    pub sends: RefCell<Sends>,
    pub changed: Notify,
    pub survives_rejections: Cell<bool>,
}

#[derive(Default)]
pub(super) struct Sends {
    pub unconfirmed: VecDeque<Unconfirmed>,
    pub receipts: VecDeque<Receipt>,
    /// The reason for each receipt that has the id [`REJECTED`].
    pub rejections: VecDeque<String>,
    pub failure: Option<ClientError>,
    /// The oldest unconfirmed send's end and how far the connection had written towards that, with
    /// the tick that first saw both so.
    watched: Option<((u64, u64), Instant)>,
}

pub(super) struct Unconfirmed {
    pub sequence_id: u64,
    pub source_position: Option<(u64, u64)>,
    /// Where it ends among all the bytes of its connection.
    pub end: u64,
}

impl Unconfirmed {
    fn is_named_by(&self, receipt: &CommandSendReceipt) -> bool {
        self.sequence_id == receipt.sequence_id
            || self.source_position == Some((receipt.sequence_id, receipt.highest_sequence_id()))
    }
}

impl Window {
    pub fn confirm(&self, receipt: &CommandSendReceipt) {
        let mut sends = self.sends.borrow_mut();
        if sends.failure.is_some() {
            return;
        }
        let oldest = sends.unconfirmed.pop_front_if(|it| it.is_named_by(receipt));
        match (oldest, &receipt.message_id) {
            (Some(Unconfirmed { sequence_id, .. }), Some(id)) => {
                let id = id.into();
                sends.receipts.push_back(Receipt { sequence_id, id });
            }
            _ => {
                sends.failure = Some(ClientError::Protocol(format!(
                    "the receipt for send {} is out of order or has no message id",
                    receipt.sequence_id
                )));
            }
        }
        self.changed.notify_all();
    }

    pub fn refuse(&self, refusal: &CommandSendError) {
        let mut sends = self.sends.borrow_mut();
        let sequence_id = refusal.sequence_id;
        let goes_on = self.survives_rejections.get()
            && sends.failure.is_none()
            && refusal.error() == ServerError::NotAllowedError;
        let is_named = |it: &mut Unconfirmed| goes_on && it.sequence_id == sequence_id;
        if sends.unconfirmed.pop_front_if(is_named).is_some() {
            let id = REJECTED;
            sends.receipts.push_back(Receipt { sequence_id, id });
            sends.rejections.push_back(refusal.message.clone());
        } else {
            let error = ClientError::refused(refusal.error(), &refusal.message);
            sends.failure.get_or_insert(error);
        }
        self.changed.notify_all();
    }

    pub fn fail(&self, error: ClientError) {
        self.sends.borrow_mut().failure.get_or_insert(error);
        self.changed.notify_all();
    }

    /// A send that waits its turn on a slow connection is not late. To give it up would only have
    /// it queued again, behind itself.
    pub fn expire(&self, now: Instant, after: Duration, flushed: u64) {
        let mut sends = self.sends.borrow_mut();
        let oldest = sends.unconfirmed.front();
        let progress = oldest.map(|it| (it.end, flushed.min(it.end)));
        match sends.watched {
            Some((watched, since)) if Some(watched) == progress => {
                drop(sends);
                if now.duration_since(since) >= after {
                    let command = "SEND";
                    self.fail(ClientError::TimedOut { command, after });
                }
            }
            _ => sends.watched = progress.map(|progress| (progress, now)),
        }
    }
}

#[cfg(test)]
mod tests {
    use geminga_shard::{sim, time};

    use super::*;

    #[test]
    fn a_send_is_late_only_once_its_connection_stands_still_or_has_written_it() {
        sim::run(0, async {
            let after = Duration::from_secs(30);
            let fails_after = |flushed: &[u64]| {
                let window = Window::default();
                window
                    .sends
                    .borrow_mut()
                    .unconfirmed
                    .push_back(Unconfirmed {
                        sequence_id: 0,
                        source_position: None,
                        end: 100,
                    });
                for (tick, &flushed) in (0..).zip(flushed) {
                    window.expire(time::now() + tick * after, after, flushed);
                }
                window.sends.borrow().failure.is_some()
            };
            assert!(!fails_after(&[10, 20, 30, 100]));
            assert!(fails_after(&[10, 20, 20]));
            assert!(fails_after(&[10, 100, 200]));
        });
    }
}
