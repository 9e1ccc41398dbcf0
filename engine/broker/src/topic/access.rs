//! Who may publish: names, the four access modes, and termination.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use geminga_netproto::pulsar::proto::ProducerAccessMode::{
    Exclusive, ExclusiveWithFencing, Shared, WaitForExclusive,
};

use super::{Producer, Topic};
use crate::BrokerError;

const FENCED: BrokerError =
    BrokerError::ProducerFenced("Another producer has taken the topic for itself");

#[derive(Default)]
pub(super) struct Producers {
    attached: RefCell<BTreeMap<Rc<str>, Rc<Producer>>>,
    /// How many of those are other clusters' replicators.
    replicators: Cell<usize>,
    /// Those that wait for exclusive access, longest first.
    line: RefCell<VecDeque<Rc<Producer>>>,
}

impl Producers {
    /// Replicators do not count.
    pub fn is_empty(&self) -> bool {
        self.client_count() == 0 && self.line.borrow().is_empty()
    }

    fn client_count(&self) -> usize {
        self.attached.borrow().len() - self.replicators.get()
    }

    pub fn has_replicators(&self) -> bool {
        self.replicators.get() > 0
    }

    pub fn replicators(&self) -> Vec<Rc<Producer>> {
        let attached = self.attached.borrow();
        let replicators = attached.values().filter(|it| it.inbound.is_some());
        replicators.take(self.replicators.get()).cloned().collect()
    }

    pub fn clients(&self) -> Vec<Rc<Producer>> {
        let mut all = self.list();
        all.retain(|it| it.inbound.is_none());
        all
    }

    pub fn has(&self, name: &str) -> bool {
        self.attached.borrow().contains_key(name)
    }

    pub fn list(&self) -> Vec<Rc<Producer>> {
        self.attached.borrow().values().cloned().collect()
    }

    pub fn in_line(&self) -> Vec<Rc<Producer>> {
        self.line.borrow().iter().cloned().collect()
    }

    pub fn waiting(&self) -> usize {
        self.line.borrow().len()
    }

    fn insert(&self, producer: &Rc<Producer>) {
        (self.attached.borrow_mut()).insert(producer.name.clone(), producer.clone());
        (self.replicators).update(|count| count + usize::from(producer.inbound.is_some()));
    }

    pub fn remove(&self, name: &str) {
        if (self.attached.borrow_mut().remove(name)).is_some_and(|it| it.inbound.is_some()) {
            self.replicators.update(|count| count - 1);
        }
        self.call_next();
    }

    /// An exclusive producer is alone, so any one tells.
    fn first(&self) -> Option<Rc<Producer>> {
        let attached = self.attached.borrow();
        attached.values().find(|it| it.inbound.is_none()).cloned()
    }

    /// A cluster's replicator has more than one possible name.
    fn namesake_of(&self, newcomer: &Producer) -> Option<Rc<Producer>> {
        match &newcomer.inbound {
            Some(inbound) => self.replicator_from(&inbound.cluster),
            None => self.attached.borrow().get(&newcomer.name).cloned(),
        }
    }

    pub fn replicator_from(&self, cluster: &str) -> Option<Rc<Producer>> {
        let is_from = |it: &Producer| {
            it.inbound
                .as_ref()
                .is_some_and(|it| *it.cluster == *cluster)
        };
        self.replicators().into_iter().find(|it| is_from(it))
    }

    /// The one whose silent death would keep `newcomer` out.
    fn rival_of(&self, newcomer: &Producer) -> Option<Rc<Producer>> {
        let namesake = self.namesake_of(newcomer);
        match newcomer.claim.mode {
            _ if newcomer.inbound.is_some() => namesake.filter(|it| !newcomer.is_successor_of(it)),
            Shared => namesake.or_else(|| self.first().filter(|first| first.is_exclusive())),
            Exclusive => namesake.or_else(|| self.first()),
            WaitForExclusive | ExclusiveWithFencing => None,
        }
    }

    fn call_next(&self) {
        if let Some(next) = self.line.borrow().front() {
            next.turn.notify_all();
        }
    }

    fn is_turn_of(&self, producer: &Rc<Producer>) -> bool {
        self.client_count() == 0
            && self
                .line
                .borrow()
                .front()
                .is_some_and(|next| Rc::ptr_eq(next, producer))
    }

    fn leave_line(&self, producer: &Rc<Producer>) {
        self.line
            .borrow_mut()
            .retain(|waiting| !Rc::ptr_eq(waiting, producer));
        self.call_next();
    }
}

impl Topic {
    /// Calls `on_wait` if the producer has to wait for exclusive access, which may take any time.
    pub async fn add_producer(
        self: &Rc<Self>,
        producer: &Rc<Producer>,
        on_wait: impl FnOnce(),
    ) -> Result<(), BrokerError> {
        if let Some(rival) = self.producers.rival_of(producer) {
            rival.outbox.probe().await;
        }
        if producer.claim.mode != WaitForExclusive {
            return self.attach(producer).await;
        }
        self.check_producer(producer)?;
        self.check_producer_count()?;
        self.producers.line.borrow_mut().push_back(producer.clone());
        if !self.producers.is_turn_of(producer) {
            on_wait();
        }
        let attached = loop {
            producer
                .turn
                .wait_until(|| producer.withdrawn.get() || self.producers.is_turn_of(producer))
                .await;
            match self.attach(producer).await {
                // One that was being attached as this one joined the line has come first.
                Err(BrokerError::ProducerBusy(_)) => {}
                attached => break attached,
            }
        };
        self.producers.leave_line(producer);
        attached
    }

    async fn attach(self: &Rc<Self>, producer: &Rc<Producer>) -> Result<(), BrokerError> {
        let _changes = self.changes.lock().await;
        self.check_producer(producer)?;
        self.check_backlog(producer).await?;
        self.make_room_for(producer)?;
        if let Some(inbound) = &producer.inbound {
            Box::pin(self.meet_source(inbound)).await?;
        }
        if producer.is_exclusive() {
            let epoch = match self.standing.get().epoch {
                Some(epoch) if producer.claim.epoch == Some(epoch) => epoch,
                epoch => (epoch.map_or(0, |epoch| epoch + 1)).max(self.log.floor().for_rare()),
            };
            self.change_standing(|standing| standing.epoch = Some(epoch))
                .await?;
            producer.welcome.borrow_mut().epoch = Some(epoch);
        }
        if self.sequences_are_outdated() {
            self.save_sequences().await?;
        }
        let highest = (self.dedup.borrow().as_ref())
            .and_then(|dedup| dedup.sequences.highest(&producer.name));
        if highest.is_some() {
            // The producer takes all up to this id as stored.
            self.flush().await?;
        }
        producer.welcome.borrow_mut().last_sequence_id = highest;
        self.check_producer(producer)?;
        self.producers.insert(producer);
        producer.topic.replace(Rc::downgrade(self));
        producer.outbox.note_tenancy(&self.tenancy);
        Ok(())
    }

    /// What would keep the producer out even if it were alone.
    fn check_producer(&self, producer: &Producer) -> Result<(), BrokerError> {
        self.check_open()?;
        let standing = self.standing.get();
        if standing.terminated {
            return Err(BrokerError::Terminated);
        }
        let is_outdated = producer
            .claim
            .epoch
            .is_some_and(|epoch| Some(epoch) < standing.epoch);
        // If its client has withdrawn it, nobody is listening for the reason.
        if producer.withdrawn.get() || (producer.is_exclusive() && is_outdated) {
            return Err(FENCED);
        }
        if self.rules().encryption_required && producer.may_send_unencrypted() {
            return Err(BrokerError::unencrypted());
        }
        Ok(self.log.check_bookies()?)
    }

    fn check_producer_count(&self) -> Result<(), BrokerError> {
        let count = self.producers.client_count() + self.producers.waiting();
        match self.rules().producers_max {
            Some(max) if count >= max => Err(BrokerError::ProducerBusy(format!(
                "The topic has reached its limit of {max} producers"
            ))),
            _ => Ok(()),
        }
    }

    fn make_room_for(&self, producer: &Rc<Producer>) -> Result<(), BrokerError> {
        let producers = &self.producers;
        let busy = |reason: String| Err(BrokerError::ProducerBusy(reason));
        let is_claimed =
            producers.waiting() > 0 || producers.first().is_some_and(|first| first.is_exclusive());
        if let Some(old) =
            (producers.namesake_of(producer)).filter(|it| producer.is_successor_of(it))
        {
            self.evict(&old);
        }
        let is_client = producer.inbound.is_none();
        match producer.claim.mode {
            Shared if is_claimed && is_client => {
                busy("An exclusive producer holds the topic, or waits for it".into())
            }
            Shared if producers.namesake_of(producer).is_some() => busy(format!(
                "A producer named {} is already connected to the topic",
                producer.name
            )),
            Shared if is_client => self.check_producer_count(),
            Shared => Ok(()),
            _ if !is_client => Err(BrokerError::NotAllowed(
                "A replicator cannot have exclusive access".into(),
            )),
            Exclusive if !producers.is_empty() => Err(BrokerError::ProducerFenced(
                "Another producer is connected to the topic",
            )),
            WaitForExclusive if !producers.is_turn_of(producer) => {
                busy("Another producer has come first".into())
            }
            Exclusive | WaitForExclusive => Ok(()),
            ExclusiveWithFencing => {
                self.evict_producers();
                Ok(())
            }
        }
    }

    /// Those in line too.
    pub(super) fn evict_producers(&self) {
        self.producers
            .line
            .take()
            .iter()
            .for_each(|waiting| waiting.detach());
        self.producers
            .list()
            .iter()
            .for_each(|producer| self.evict(producer));
    }

    /// Takes no more messages, for good. Those that are on their way to disk are its last.
    pub(super) async fn terminate(&self) -> Result<(), BrokerError> {
        self.name.check_persistent("be terminated")?;
        let _changes = self.changes.lock().await;
        self.check_open()?;
        self.evict_producers();
        self.flush().await?;
        self.change_standing(|standing| standing.terminated = true)
            .await?;
        self.stir_subscriptions();
        Ok(())
    }
}
