//! Writing down the acks that are made in transactions, and answering them once that is durable.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use geminga_log::Offset;
use geminga_netproto::pulsar::proto::CommandAck;

use super::journal::Journal;
use super::record::Record;
use crate::BrokerError;
use crate::subscription::{Confirmation, Consumer, Subscription};
use crate::topic::Topic;
use crate::transaction::TxnId;

/// A connection's requests are bounded, but an ack need not be one.
const UNCONFIRMED_BYTES_MAX: usize = 32 << 20;

/// What a record costs on its way, beyond the acks in it.
const OVERHEAD_BYTES: usize = 256;

struct Written {
    record: Offset,
    cost_bytes: usize,
    confirmation: Option<Confirmation>,
}

/// A task works on it while it is not empty.
#[derive(Default)]
pub(super) struct Unconfirmed {
    queue: RefCell<VecDeque<Written>>,
    bytes: Cell<usize>,
}

impl Topic {
    pub fn ack_in_transaction(
        self: &Rc<Self>,
        id: TxnId,
        subscription: &Rc<Subscription>,
        consumer: &Consumer,
        ack: &CommandAck,
        mut confirmation: Option<Confirmation>,
    ) {
        let held = self.hold_acks(id, subscription, consumer, ack);
        let written = held.and_then(|body| match body {
            Some(body) => self.write_acks(id, body, &mut confirmation),
            None => Ok(()),
        });
        match (confirmation, written) {
            (Some(confirmation), Err(error)) if self.may_be_open_elsewhere(id) => {
                self.vet(Box::new(|is_owner| {
                    confirmation.conclude(Err(if is_owner {
                        error
                    } else {
                        BrokerError::NOT_OWNED
                    }))
                }));
            }
            (Some(confirmation), written) => confirmation.conclude(written),
            (None, Err(error)) => consumer.note_refused_ack(&error),
            (None, Ok(())) => {}
        }
    }

    /// Returns what is to be stored.
    fn hold_acks(
        &self,
        id: TxnId,
        subscription: &Rc<Subscription>,
        consumer: &Consumer,
        ack: &CommandAck,
    ) -> Result<Option<Vec<u8>>, BrokerError> {
        self.check_open()?;
        self.admit(id, &consumer.outbox.client)?;
        let buffer = self.buffer();
        if buffer.unconfirmed.bytes.get() >= UNCONFIRMED_BYTES_MAX {
            return Err(BrokerError::NotReady("Too many acks wait for the disk"));
        }
        buffer.pending.ack(self, id, subscription, consumer, ack)
    }

    /// Takes the confirmation unless it fails.
    fn write_acks(
        self: &Rc<Self>,
        id: TxnId,
        body: Vec<u8>,
        confirmation: &mut Option<Confirmation>,
    ) -> Result<(), BrokerError> {
        let (buffer, failed) = (self.buffer(), |error| self.failed(error));
        let (journal, cost_bytes) = (
            buffer.journal().map_err(failed)?,
            body.len() + OVERHEAD_BYTES,
        );
        let record = journal.append(&Record::Acks(id, body)).map_err(failed)?;
        let Unconfirmed { queue, bytes } = &buffer.unconfirmed;
        bytes.update(|bytes| bytes + cost_bytes);
        queue.borrow_mut().push_back(Written {
            record,
            cost_bytes,
            confirmation: confirmation.take(),
        });
        if queue.borrow().len() == 1 {
            let topic = self.clone();
            self.spawn(poll_fn(move |cx| topic.poll_confirm_acks(cx, &journal)));
        }
        Ok(())
    }

    fn poll_confirm_acks(&self, cx: &mut Context<'_>, journal: &Journal) -> Poll<()> {
        let Unconfirmed { queue, bytes } = &self.buffer().unconfirmed;
        loop {
            let Some(record) = queue.borrow().front().map(|it| it.record) else {
                queue.take();
                return Poll::Ready(());
            };
            let durable = ready!(journal.annex.poll_confirmed(cx, record));
            let written = queue.borrow_mut().pop_front().expect("it has a front");
            bytes.update(|bytes| bytes - written.cost_bytes);
            let durable = durable.map(drop).map_err(|error| self.failed(error));
            if let Some(confirmation) = written.confirmation {
                confirmation.conclude(durable);
            }
        }
    }
}
