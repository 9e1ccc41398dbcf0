//! The coordinators that a shard has loaded, and the loading of those that nobody asks for.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use geminga_coord::Txn;
use geminga_shard::sync::Notify;
use geminga_shard::{planted, time};
use tracing::warn;

use super::ration::Ration;
use super::store::Store;
use super::{Coordinator, Counts};
use crate::broker::Broker;
use crate::transaction::{COORDINATORS, coordinator_topic, coordinators_topic, names_coordinators};
use crate::{BrokerError, Owner, TopicName};

const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// The wait for a coordinator that cannot be loaded doubles up to this.
const RETRY_MAX: Duration = Duration::from_secs(16);

#[derive(Default)]
pub(crate) struct Coordinators {
    /// With those that are closing.
    pub(super) loaded: RefCell<BTreeMap<u64, Rc<Coordinator>>>,
    loading: RefCell<BTreeSet<u64>>,
    changed: Notify,
    /// They outlast unloading.
    pub(super) counts: RefCell<BTreeMap<u64, Rc<Counts>>>,
    /// One may have unfinished transactions, and not be loaded anywhere.
    is_one_left: Cell<bool>,
    pub(super) ration: Ration,
}

impl Coordinators {
    fn counts_of(&self, index: u64) -> Rc<Counts> {
        self.counts.borrow_mut().entry(index).or_default().clone()
    }
}

/// Succeeds if this broker is to serve the coordinator. It loads and stores nothing.
pub(crate) async fn check_served_here(broker: &Broker, index: u64) -> Result<(), BrokerError> {
    if index < COORDINATORS.into()
        && let Owner::Here = (broker.topics.find_owner(&coordinator_topic(index), true)).await?
    {
        return Ok(());
    }
    Err(BrokerError::NoCoordinator(index))
}

/// Call it on the coordinator's shard, and run it to its end. `None` for one that has never been
/// used, unless `may_create`.
pub(super) async fn load(
    broker: &Rc<Broker>,
    index: u64,
    may_create: bool,
) -> Result<Option<Rc<Coordinator>>, BrokerError> {
    let all = &broker.coordinators;
    let get = || all.loaded.borrow().get(&index).cloned();
    let is_settled =
        || !all.loading.borrow().contains(&index) && get().is_none_or(|it| !it.closing.get());
    all.changed.wait_until(is_settled).await;
    if broker.handle.draining().is_stopped() {
        return Err(BrokerError::STOPPING);
    }
    if let Some(coordinator) = get() {
        coordinator.last_asked.set(time::now());
        return Ok(Some(coordinator));
    }
    all.loading.borrow_mut().insert(index);
    let opened = Box::pin(open(broker, index, may_create)).await;
    all.loading.borrow_mut().remove(&index);
    all.changed.notify_all();
    let Some(coordinator) = opened.inspect_err(|error| {
        if !matches!(
            error,
            BrokerError::NoCoordinator(_) | BrokerError::NotReady(_)
        ) {
            all.counts_of(index).failures.update(|count| count + 1);
            warn!(coordinator = index, "cannot load: {error}");
        }
    })?
    else {
        return Ok(None);
    };
    all.loaded.borrow_mut().insert(index, coordinator.clone());
    coordinator.resume();
    let running = coordinator.clone();
    broker.tasks.spawn(async move {
        running.run().await;
        let all = &running.broker.coordinators;
        all.loaded.borrow_mut().remove(&index);
        all.is_one_left.set(true);
        all.changed.notify_all();
    });
    Ok(Some(coordinator))
}

async fn open(
    broker: &Rc<Broker>,
    index: u64,
    may_create: bool,
) -> Result<Option<Rc<Coordinator>>, BrokerError> {
    check_served_here(broker, index).await?;
    let (name, logs) = (coordinator_topic(index), &broker.topics.shared.logs);
    if !may_create && !logs.exists(name.path()).await? {
        return Ok(None);
    }
    let recovered = async {
        let (log, term) = broker.topics.open_log(&name, &Txn::new()).await?;
        Ok::<_, BrokerError>((Store::recover(name.path(), log).await?, term))
    };
    let all = &broker.coordinators;
    let (store, term) = (recovered.await).inspect_err(|_| all.is_one_left.set(true))?;
    if planted("recovery_forgets_decisions") {
        let unfinished = Vec::from_iter(store.state().unfinished.keys().copied());
        unfinished.into_iter().for_each(|it| store.finish(it));
    }
    Ok(Some(Rc::new(Coordinator {
        index,
        broker: broker.clone(),
        term,
        store,
        counts: all.counts_of(index),
        last_asked: Cell::new(time::now()),
        closing: Cell::new(false),
        stirred: Notify::new(),
        finished: Notify::new(),
    })))
}

/// Loads the coordinator whose log has this name, unless another broker is to serve it.
async fn visit(broker: &Rc<Broker>, name: &TopicName) -> Result<(), BrokerError> {
    let Some((_, index)) = name.as_partition() else {
        return Ok(());
    };
    match load(broker, index.into(), false).await {
        Ok(_) | Err(BrokerError::NoCoordinator(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Transactions must time out, and decisions reach their participants, with no client around. So a
/// shard looks for coordinators that were left with some: when it starts, when one of its own has
/// closed, and when a bundle changes hands or a broker leaves.
pub(crate) async fn resume_coordinators(broker: Rc<Broker>) {
    let (all, ownership) = (&broker.coordinators, broker.topics.ownership.as_ref());
    let (mut searched, mut pause) = (None, LOOK_AGAIN);
    while broker.handle.rest(pause).await {
        let owners = Some(ownership.map(|it| it.cluster.version_of_owners()));
        if !all.is_one_left.take() && owners == searched {
            continue;
        }
        (searched, pause) = match Box::pin(visit_due(&broker)).await {
            Ok(()) => (owners, LOOK_AGAIN),
            Err(_) => (None, RETRY_MAX.min(pause * 2)),
        };
    }
}

async fn visit_due(broker: &Rc<Broker>) -> Result<(), BrokerError> {
    let (logs, before_all) = (&broker.topics.shared.logs, coordinators_topic());
    let mut after = Some(before_all.path().to_owned());
    let mut visited = Ok(());
    while let Some(from) = after.filter(|it| it.starts_with(before_all.path())) {
        let (resting, next) = logs.resting(Some(&from), COORDINATORS as usize + 1).await?;
        for log in resting.iter().filter(|log| log.due) {
            let name = TopicName::parse(&log.name)?;
            if names_coordinators(&name) {
                visited = visit(broker, &name).await.and(visited);
            }
        }
        after = next;
    }
    visited
}
