//! Applies acks to a subscription's cursor, confirms them once they are durable, and takes back
//! what a consumer will not ack.

use std::rc::Rc;
use std::task::{Context, Poll, ready};

use geminga_log::{EntryId, LedgerId, Log, Offset, Position, Ticket};
use geminga_netproto::pulsar::proto::command_ack::AckType;
use geminga_netproto::pulsar::proto::{
    CommandAck, CommandAckResponse, CommandRedeliverUnacknowledgedMessages, MessageIdData,
};
use geminga_shard::touch;
use tracing::warn;

use super::{Consumer, Delivery, Subscription};
use crate::BrokerError;
use crate::outbox::Request;
use crate::topic::Topic;

/// Ack sets are stored, so their length is bounded by the batches that the topic has seen. Those for
/// batches up to this size, above what clients make by default, are taken on trust.
pub(super) const USUAL_BATCH_MESSAGES: u32 = 2048;

/// A request that is answered when the acks before it are durable.
pub(crate) enum Confirmation {
    Ack { request: Request, consumer_id: u64 },
    Close(Request),
}

impl Confirmation {
    pub fn conclude(self, result: Result<(), BrokerError>) {
        match self {
            Self::Close(request) => request.conclude(result),
            Self::Ack {
                request,
                consumer_id,
            } => {
                let response = CommandAckResponse {
                    consumer_id,
                    request_id: Some(request.id),
                    error: result.as_ref().err().map(|error| error.code().into()),
                    message: result.err().map(|error| error.to_string()),
                    ..CommandAckResponse::default()
                };
                request.answer(response);
            }
        }
    }
}

/// The entry that an id names, if the log or the compacted view holds it.
pub(super) fn offset_of(topic: &Topic, id: &MessageIdData) -> Option<Offset> {
    topic.compaction.offset(position_of(id))
}

fn position_of(id: &MessageIdData) -> Position {
    Position {
        ledger: LedgerId(id.ledger_id),
        entry: EntryId(id.entry_id),
    }
}

/// Whether an id lies after the log's last entry. Ids with a negative part are clients' markers.
pub(super) fn is_ahead_of(log: &Log, id: &MessageIdData) -> bool {
    let last = log
        .end()
        .0
        .checked_sub(1)
        .and_then(|last| log.position(Offset(last)));
    let is_marker = id.ledger_id.cast_signed() < 0 || id.entry_id.cast_signed() < 0;
    !is_marker && last.is_some_and(|last| position_of(id) > last)
}

pub(super) fn not_yet_published() -> BrokerError {
    BrokerError::NotAllowed("The topic has no such message yet".into())
}

impl Subscription {
    /// Ids from before the log's start are skipped: they were trimmed, so are acked already.
    pub fn ack(
        &self,
        topic: &Topic,
        consumer: &Consumer,
        ack: &CommandAck,
    ) -> Result<(), BrokerError> {
        self.touch();
        touch(consumer);
        touch(topic);
        check(ack, topic.largest_batch.get())?;
        if !topic.name.is_persistent() {
            // Each message counted as acked when it was sent.
            return Ok(());
        }
        if ack.validation_error.is_some() && !consumer.has_discarded.replace(true) {
            let reason = ack.validation_error().as_str_name();
            warn!(topic = %topic.name, subscription = %self.name, reason, "a consumer is discarding messages");
        }
        let mut state = self.state.borrow_mut();
        let mut shared = match &mut state.delivery {
            Some(Delivery::Shared(shared)) => Some(shared),
            _ => None,
        };
        let mut acked = ack.message_id.len() as u64;
        if ack.ack_type() == AckType::Cumulative {
            if shared.is_some() {
                // It would ack what other consumers hold. Pulsar too drops it without an error.
                return Ok(());
            }
            let before = self.cursor.first_unacked();
            self.ack_all_before(topic, &ack.message_id[0]);
            acked += self.cursor.first_unacked().0 - before.0;
        }
        for id in &ack.message_id {
            let Some(offset) = offset_of(topic, id) else {
                continue;
            };
            if id.ack_set.is_empty() {
                self.cursor.ack(offset);
            } else {
                let unacked: Vec<u64> =
                    id.ack_set.iter().map(|word| word.cast_unsigned()).collect();
                self.cursor.ack_batch(offset, &unacked);
            }
            if let Some(shared) = &mut shared {
                shared.settle(offset, self);
            }
        }
        self.count_acked(consumer, acked);
        if shared.is_some() || topic.is_terminated() {
            self.stir();
        }
        if ack.message_id.iter().any(|id| is_ahead_of(&topic.log, id)) {
            return Err(not_yet_published());
        }
        Ok(())
    }

    pub(super) fn count_acked(&self, consumer: &Consumer, acked: u64) {
        consumer.activity.acked.count(acked);
        self.history.activity.acked.count(acked);
    }

    fn ack_all_before(&self, topic: &Topic, id: &MessageIdData) {
        // To ack up to part of a ledger's first batch, clients name its entry -1.
        let entry_id = if id.entry_id == u64::MAX {
            0
        } else {
            id.entry_id
        };
        let named = offset_of(
            topic,
            &MessageIdData {
                ledger_id: id.ledger_id,
                entry_id,
                ..MessageIdData::default()
            },
        );
        if let Some(offset) = named {
            self.ack_below(offset);
        }
    }

    pub fn redeliver(
        &self,
        topic: &Topic,
        consumer: &Consumer,
        command: &CommandRedeliverUnacknowledgedMessages,
    ) {
        consumer
            .epoch
            .update(|epoch| epoch.max(command.consumer_epoch));
        match &mut self.state.borrow_mut().delivery {
            Some(Delivery::Single(single)) => single.redeliver(consumer.key, &self.cursor),
            Some(Delivery::Shared(shared)) => {
                let ids = &command.message_ids;
                let listed = ids.iter().filter_map(|id| offset_of(topic, id));
                shared
                    .dispatch
                    .redeliver(consumer.key, (!ids.is_empty()).then(|| listed.collect()));
            }
            None => {}
        }
        self.stir();
    }

    pub fn confirm_when_durable(self: &Rc<Self>, topic: &Rc<Topic>, confirmation: Confirmation) {
        let ticket: Ticket = self.cursor.flush();
        self.state
            .borrow_mut()
            .confirmations
            .push_back((ticket, confirmation));
        self.wake(topic);
    }

    /// Ready once nothing is left to confirm.
    pub(super) fn poll_confirm(&self, cx: &mut Context<'_>, topic: &Topic) -> Poll<()> {
        loop {
            let Some(ticket) = self
                .state
                .borrow()
                .confirmations
                .front()
                .map(|&(ticket, _)| ticket)
            else {
                return Poll::Ready(());
            };
            let durable = ready!(self.cursor.poll_durable(cx, ticket));
            if let Err(error) = &durable {
                topic.fail(error);
            }
            if let Some((_, confirmation)) = self.state.borrow_mut().confirmations.pop_front() {
                confirmation.conclude(durable.map_err(BrokerError::from));
            }
        }
    }
}

/// The largest batch that an ack may speak of.
pub(super) fn batch_max(largest_batch: u32) -> u32 {
    largest_batch.max(USUAL_BATCH_MESSAGES)
}

pub(super) fn check(ack: &CommandAck, largest_batch: u32) -> Result<(), BrokerError> {
    let refuse = |reason: &str| Err(BrokerError::NotAllowed(reason.into()));
    let words_max = batch_max(largest_batch).div_ceil(u64::BITS) as usize;
    if !ack.properties.is_empty() {
        Err(BrokerError::Unsupported("properties on an ack"))
    } else if ack.ack_type() == AckType::Cumulative && ack.message_id.len() != 1 {
        refuse("A cumulative ack names exactly one message")
    } else if ack.message_id.iter().any(|id| id.ack_set.len() > words_max) {
        refuse("The ack set is longer than any batch sent since the topic was loaded")
    } else {
        Ok(())
    }
}
