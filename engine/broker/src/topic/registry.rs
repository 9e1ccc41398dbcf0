//! The topics that a shard has loaded. At most one `Topic` of a name is ever at work.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::channel::oneshot;
use geminga_coord::Txn;
use geminga_log::{Log, LogError};
use geminga_shard::sync::Notify;
use geminga_shard::time;
use tracing::error;

use super::crowding::Crowding;
use super::policies::Following;
use super::{Dedup, Erasure, Shared, Standing, Topic};
use crate::catalog::Catalog;
use crate::cluster::{Owner, Ownership};
use crate::compaction::Compaction;
use crate::transaction::names_coordinators;
use crate::{BrokerError, TopicName};

#[derive(Default)]
pub(super) struct Place {
    /// Empty while the topic loads.
    pub topic: Option<Rc<Topic>>,
    changed: Notify,
}

pub(crate) struct Topics {
    pub shared: Rc<Shared>,
    pub catalog: Catalog,
    /// `None` for a lone broker, which owns everything.
    pub ownership: Option<Ownership>,
    pub(super) places: RefCell<BTreeMap<TopicName, Place>>,
    pub(super) crowding: Crowding,
    pub(super) policies: Following,
    stopping: Cell<bool>,
}

impl Topics {
    pub fn new(
        shared: Shared,
        catalog: Catalog,
        ownership: Option<Ownership>,
        memory_bytes: usize,
    ) -> Rc<Self> {
        Rc::new(Self {
            crowding: Crowding::new(memory_bytes),
            shared: Rc::new(shared),
            catalog,
            ownership,
            places: RefCell::default(),
            policies: Following::default(),
            stopping: Cell::new(false),
        })
    }

    /// Returns the open topic, after waiting out any load or unload under way. Clients are better
    /// held than told to retry: some double their back-off, and some never do.
    pub async fn load(
        self: &Rc<Self>,
        name: &TopicName,
        may_create: bool,
    ) -> Result<Rc<Topic>, BrokerError> {
        self.settled(name, |topic| !topic.closing.get()).await;
        if self.stopping.get() {
            return Err(BrokerError::STOPPING);
        }
        if let Some(topic) = self.get(name) {
            topic.last_asked.set(time::now());
            topic.wanted_again.set(true);
            return Ok(topic);
        }
        self.places
            .borrow_mut()
            .insert(name.clone(), Place::default());
        self.make_room().await;
        let topic = self
            .open(name, may_create)
            .await
            .inspect_err(|_| self.vacate(name))?;
        if let Some(place) = self.places.borrow_mut().get_mut(name) {
            place.topic = Some(topic.clone());
            place.changed.notify_all();
        }
        let (topics, running) = (self.clone(), topic.clone());
        geminga_shard::spawn(async move {
            running.clone().run().await;
            running.report_counts();
            topics.vacate(&running.name);
        });
        if self.stopping.get() {
            topic.close();
        }
        Ok(topic)
    }

    /// The same for an operator, who must not be answered from what a deposed owner remembers.
    pub async fn load_current(
        self: &Rc<Self>,
        name: &TopicName,
        may_create: bool,
    ) -> Result<Rc<Topic>, BrokerError> {
        let topic = self.load(name, may_create).await?;
        topic.check_owner().await?;
        Ok(topic)
    }

    async fn open(&self, name: &TopicName, may_create: bool) -> Result<Rc<Topic>, BrokerError> {
        let licence = self.catalog.admit(name, may_create).await?;
        let logs = &self.shared.logs;
        if logs.is_full() && name.is_persistent() && !logs.exists(name.path()).await? {
            self.shared.claim_record()?;
        }
        let opened = async {
            let (log, term) = self.open_log(name, &licence).await?;
            self.bring_up(name, log, term).await
        };
        opened.await.inspect_err(|error| {
            if !matches!(error, BrokerError::NotReady(_)) {
                error!(topic = %name, "cannot load: {error}");
            }
        })
    }

    /// On an error the log is closed.
    async fn bring_up(
        &self,
        name: &TopicName,
        log: Log,
        term: Option<u64>,
    ) -> Result<Rc<Topic>, BrokerError> {
        let parts =
            async { Ok::<_, BrokerError>((Standing::of(&log)?, Compaction::open(&log).await?)) };
        let (standing, compaction) = match parts.await {
            Ok(parts) => parts,
            Err(error) => {
                // The next load recovers whatever this leaves.
                let _ = log.close().await;
                return Err(error);
            }
        };
        let topic = Topic::new(
            name.clone(),
            log,
            standing,
            compaction,
            term,
            self.shared.clone(),
        );
        if let Err(error) = topic.recover_transactions().await {
            topic.abandon().await;
            return Err(error.into());
        }
        let recovered = match standing.sequences_until {
            Some(until) => (Dedup::recover(&topic, until).await)
                .map(|dedup| drop(topic.dedup.replace(Some(dedup)))),
            None => Ok(()),
        };
        // Switching deduplication off is the way out if its entries cannot be read.
        let applied = async {
            topic.recover_replication()?;
            self.apply_current_policies(&topic).await
        };
        let ready = applied
            .await
            .and_then(|()| match topic.rules().deduplication {
                true => recovered,
                false => Ok(()),
            });
        if let Err(error) = ready {
            topic.abandon().await;
            return Err(error);
        }
        Ok(topic)
    }

    pub async fn open_log(
        &self,
        name: &TopicName,
        licence: &Txn,
    ) -> Result<(Log, Option<u64>), BrokerError> {
        let logs = &self.shared.logs;
        let Some(ownership) = &self.ownership else {
            return Ok(match name.is_persistent() {
                true => (logs.open_if(name.path(), name.slot(), licence).await?, None),
                false => (logs.open_volatile(name.path(), name.slot()), None),
            });
        };
        let (log, term) = ownership.open_log(logs, name, licence).await?;
        Ok((log, Some(term)))
    }

    /// Deletes the topic's log, if it has one, along with `txn`, and sends its clients away. Nothing
    /// is deleted if `check` objects; that is given the topic if it is loaded.
    pub(super) async fn erase(
        &self,
        name: &TopicName,
        txn: Txn,
        check: impl Fn(Option<&Topic>) -> Result<(), BrokerError>,
    ) -> Result<(), BrokerError> {
        self.settled(name, |topic| !topic.closing.get()).await;
        if self.stopping.get() {
            return Err(BrokerError::STOPPING);
        }
        let loaded = self.get(name);
        check(loaded.as_deref())?;
        let Some(topic) = loaded else {
            self.places
                .borrow_mut()
                .insert(name.clone(), Place::default());
            let erased = self.erase_unloaded(name, txn).await;
            self.vacate(name);
            return erased;
        };
        if !name.is_persistent() {
            self.commit(txn).await?;
            self.unload_one(name).await;
            return Ok(());
        }
        let (done, erased) = oneshot::channel();
        topic.erasure.set(Some(Erasure { txn, done }));
        topic.close();
        Ok(erased.await.unwrap_or(Err(LogError::Closed))?)
    }

    async fn erase_unloaded(&self, name: &TopicName, txn: Txn) -> Result<(), BrokerError> {
        if !self.shared.logs.exists(name.path()).await? {
            return self.commit(txn).await;
        }
        let (log, _) = self.open_log(name, &txn.conditions()).await?;
        Ok(log.delete(txn).await?)
    }

    pub(super) async fn commit(&self, txn: Txn) -> Result<(), BrokerError> {
        let committed = self.shared.metadata.settle(txn).await?;
        committed
            .map(drop)
            .ok_or(BrokerError::NotReady("The topic was changed meanwhile"))
    }

    pub fn get(&self, name: &TopicName) -> Option<Rc<Topic>> {
        self.places.borrow().get(name)?.topic.clone()
    }

    pub fn has_open(&self, name: &TopicName) -> bool {
        self.get(name).is_some_and(|topic| !topic.closing.get())
    }

    /// Whether it is loaded, or on its way in or out.
    pub fn holds(&self, name: &TopicName) -> bool {
        self.places.borrow().contains_key(name)
    }

    fn vacate(&self, name: &TopicName) {
        if let Some(place) = self.places.borrow_mut().remove(name) {
            place.changed.notify_all();
        }
    }

    /// Waits until the name has no topic, or has one that `will_do`.
    async fn settled(&self, name: &TopicName, will_do: impl Fn(&Topic) -> bool) {
        std::future::poll_fn(|cx| match self.places.borrow().get(name) {
            Some(place) if !place.topic.as_deref().is_some_and(&will_do) => {
                place.changed.register(cx.waker());
                std::task::Poll::Pending
            }
            _ => std::task::Poll::Ready(()),
        })
        .await;
    }

    /// `None` for a topic that has never been used, which is not given a log just to be looked at.
    pub async fn load_existing(
        self: &Rc<Self>,
        name: &TopicName,
    ) -> Result<Option<Rc<Topic>>, BrokerError> {
        if !self.holds(name) && !self.shared.logs.exists(name.path()).await? {
            drop(self.catalog.admit(name, false).await?);
            return Ok(None);
        }
        self.load_current(name, false).await.map(Some)
    }

    /// `redirected` says that another broker has named this one.
    pub async fn find_owner(
        &self,
        name: &TopicName,
        redirected: bool,
    ) -> Result<Owner, BrokerError> {
        let Some(ownership) = &self.ownership else {
            return Ok(Owner::Here);
        };
        if !ownership.has_bundles(name) && !names_coordinators(name) {
            self.catalog.check_namespace(&name.namespace()).await?;
        }
        ownership.find(name, redirected).await
    }

    /// Closes the loaded topics that `chosen` picks, and returns once they have gone. Their clients
    /// come back by themselves.
    pub async fn unload(&self, chosen: impl Fn(&TopicName) -> bool) {
        let mut topics = self.loaded();
        topics.retain(|topic| chosen(&topic.name));
        self.unload_all(topics).await;
    }

    pub(super) async fn unload_one(&self, name: &TopicName) {
        self.unload_all(Vec::from_iter(self.get(name))).await;
    }

    pub(super) async fn unload_all(&self, topics: Vec<Rc<Topic>>) {
        topics.iter().for_each(|topic| topic.close());
        for topic in topics {
            self.settled(&topic.name, |next| !next.closing.get()).await;
        }
    }

    /// The loaded topics whose paths begin with that of `first`, which its partitions' do.
    pub(super) fn loaded_from(&self, first: &TopicName) -> Vec<Rc<Topic>> {
        (self.places.borrow().range(first..))
            .take_while(|(name, _)| name.path().starts_with(first.path()))
            .filter_map(|(_, place)| place.topic.clone())
            .collect()
    }

    /// With those on their way in or out.
    pub fn count(&self) -> usize {
        self.places.borrow().len()
    }

    pub fn loaded(&self) -> Vec<Rc<Topic>> {
        self.places
            .borrow()
            .values()
            .filter_map(|place| place.topic.clone())
            .collect()
    }

    /// Closes every topic, and loads no more.
    pub async fn stop(&self) {
        self.stopping.set(true);
        self.loaded().iter().for_each(|topic| topic.close());
        let names: Vec<TopicName> = self.places.borrow().keys().cloned().collect();
        for name in names {
            self.settled(&name, |_| false).await;
        }
    }
}
