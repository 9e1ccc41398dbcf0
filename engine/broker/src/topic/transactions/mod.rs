//! A topic's part in transactions: those that are open here, with their entries and pending acks.
//!
//! A transaction's entries go into the log like any other. The log withholds all from the first
//! entry of the oldest open one on, and an abort makes its entries void. The rest is written to one
//! annex, the [journal]. Log and journal are separate ledgers, so the order between them is made by
//! waiting: an entry is taken only once its enlistment is durable, and a record names only entries
//! that are.
//!
//! A topic that has had no transaction keeps nothing for them.

mod acking;
mod asking;
mod ending;
mod inspect;
mod journal;
mod record;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
mod recovery;
mod repeats;
mod sending;
mod upkeep;
mod vetting;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures::lock::Mutex;
use geminga_log::{LogError, Offset};
use geminga_shard::planted;
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Instant};
use roaring::RoaringTreemap;

use self::acking::Unconfirmed;
pub use self::inspect::Question;
use self::journal::Journal;
use self::record::Record;
use self::repeats::Repeats;
use self::vetting::Vetting;
use super::{Topic, Topics};
use crate::outbox::Client;
use crate::subscription::PendingAcks;
use crate::transaction::courier::Enlistment;
use crate::transaction::{Outcome, TxnId};
use crate::{BrokerError, TopicName};

#[derive(Default)]
pub(super) struct Buffer {
    /// There is one while any transaction is open, or any entry void.
    journal: RefCell<Option<Rc<Journal>>>,
    /// Held while the journal is created, closed or deleted.
    lifecycle: Mutex<()>,
    /// Each stays until its end is durable.
    open: RefCell<BTreeMap<TxnId, Rc<Transaction>>>,
    /// The first entry of each that has any.
    firsts: RefCell<BTreeSet<Offset>>,
    pending: PendingAcks,
    unconfirmed: Unconfirmed,
    vetting: Vetting,
    is_asking: Cell<bool>,
    closing: Stop,
    /// Since the load.
    committed: Cell<u64>,
    aborted: Cell<u64>,
}

/// One transaction, as far as it concerns one topic.
struct Transaction {
    enlistment: Enlistment,
    /// None of its entries lies before this. An enlistment that comes late, after the end, begins
    /// a new one under the same id, which must not claim the entries of the old.
    from: Offset,
    /// The record of its enlistment, unless that is from before the load.
    enlisted_by: Option<Offset>,
    entries: RefCell<RoaringTreemap>,
    /// The journal names all its entries below this. A load searches the log for the rest.
    covered: Cell<Offset>,
    repeats: RefCell<Repeats>,
    /// Those whose sequence ids deduplication holds in doubt until its end.
    producers: RefCell<BTreeSet<Rc<str>>>,
    /// Once this is set it takes nothing more.
    outcome: Cell<Option<Outcome>>,
    /// The record of its end. Nothing about it is written after that.
    ended_by: Cell<Option<Offset>>,
    ask_at: Cell<Instant>,
}

impl Transaction {
    fn new(topic: &Topic, enlistment: Enlistment, from: Offset, by: Option<Offset>) -> Rc<Self> {
        Rc::new(Self {
            enlistment,
            from,
            enlisted_by: by,
            entries: RefCell::default(),
            covered: Cell::new(from),
            repeats: Repeats::new(&topic.shared.repeat_memory).into(),
            producers: RefCell::default(),
            outcome: Cell::new(None),
            ended_by: Cell::new(None),
            ask_at: Cell::new(time::now() + by.map_or_else(Default::default, |_| asking::FIRST)),
        })
    }

    fn first(&self) -> Option<Offset> {
        self.entries.borrow().min().map(Offset)
    }

    fn may_be_used_by(&self, client: &Client) -> bool {
        let Some((owner, user)) = self
            .enlistment
            .owner
            .as_ref()
            .zip(client.principal.as_ref())
        else {
            return true;
        };
        user.role == *owner
    }
}

impl Buffer {
    fn journal(&self) -> Result<Rc<Journal>, LogError> {
        self.journal.borrow().clone().ok_or(LogError::Closed)
    }

    fn find(&self, id: TxnId) -> Option<Rc<Transaction>> {
        self.open.borrow().get(&id).cloned()
    }

    /// The same, if its enlistment is durable.
    fn enlisted(&self, id: TxnId) -> Option<Rc<Transaction>> {
        let (found, journal) = (self.find(id)?, self.journal().ok()?);
        (found.enlisted_by.is_none_or(|it| journal.is_durable(it))).then_some(found)
    }

    fn withhold(&self, topic: &Topic) {
        let first = self.firsts.borrow().first().copied();
        (topic.log).withhold_from(first.filter(|_| !planted("open_entries_are_delivered")));
    }
}

impl Topics {
    /// Lets the transaction publish to the topic and ack on it. That is durable on return.
    pub async fn enlist(
        self: &Rc<Self>,
        name: &TopicName,
        enlistment: Enlistment,
    ) -> Result<(), BrokerError> {
        name.check_persistent("take part in a transaction")?;
        self.load(name, false).await?.enlist(enlistment).await
    }
}

impl Topic {
    fn buffer(&self) -> &Buffer {
        self.transactions.get_or_init(Box::default)
    }

    pub(super) fn has_open_transactions(&self) -> bool {
        (self.transactions.get()).is_some_and(|buffer| !buffer.open.borrow().is_empty())
    }

    /// For an error of the log or the journal, either of which is final.
    fn failed(&self, error: LogError) -> BrokerError {
        self.fail(&error);
        match error {
            LogError::Closed => BrokerError::UNLOADING,
            error => error.into(),
        }
    }

    async fn enlist(&self, enlistment: Enlistment) -> Result<(), BrokerError> {
        let (buffer, id) = (self.buffer(), enlistment.id);
        let journal = self.open_journal().await?;
        self.check_open()?;
        let transaction = match buffer.find(id) {
            Some(known) => known,
            None => {
                let from = self.log.end();
                let written = journal.append(&Record::Enlisted(enlistment.clone(), from));
                let by = written.map_err(|error| self.failed(error))?;
                let new = Transaction::new(self, enlistment, from, Some(by));
                buffer.open.borrow_mut().insert(id, new.clone());
                new
            }
        };
        if let Some(record) = transaction.enlisted_by {
            let durable = journal.until_durable(record).await;
            durable.map_err(|error| self.failed(error))?;
        }
        Ok(())
    }

    /// The transaction, if this client may publish and ack in it here.
    fn admit(&self, id: TxnId, client: &Client) -> Result<Rc<Transaction>, BrokerError> {
        self.name.check_persistent("take part in a transaction")?;
        let found = self.transactions.get().and_then(|it| it.enlisted(id));
        let found = found.filter(|it| it.outcome.get().is_none());
        // Another role learns no more than of one that never was.
        found.filter(|it| it.may_be_used_by(client)).ok_or_else(|| {
            BrokerError::NotAllowed(format!(
                "Transaction {id} is not open on this topic: it has ended or timed out, or the \
                 topic was not added to it"
            ))
        })
    }
}
