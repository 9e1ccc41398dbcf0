//! Loads the topics that have something to replicate and no client to load them: those that were
//! unloaded here, and those of brokers that have gone or given bundles up.
//!
//! The sweep would find them too, but only within a minute.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use geminga_shard::time::{self, Instant};
use tracing::debug;

use crate::broker::Broker;
use crate::{BrokerError, Owner, TopicName};

const PERIOD: Duration = Duration::from_secs(1);

/// The wait for a topic that cannot be loaded doubles. Beyond this it is left to the sweep.
const RETRY_MAX: Duration = Duration::from_secs(32);

const PAGE: usize = 100;
const PAGE_PAUSE: Duration = Duration::from_millis(10);
const AT_ONCE: usize = 8;

pub(crate) async fn resume_replication(broker: Rc<Broker>) {
    let (topics, stopping) = (&broker.topics, broker.handle.draining());
    // When each is to be tried, and how long it has waited for that.
    let mut wanted = BTreeMap::<TopicName, (Instant, Duration)>::new();
    let mut searched = None;
    while broker.handle.rest(PERIOD).await {
        let mut found = topics.shared.replicating.unfinished.take();
        let owners = (topics.ownership.as_ref()).map(|it| it.cluster.version_of_owners());
        if owners != searched {
            match unattended(&broker).await {
                Ok(names) => {
                    found.extend(names);
                    searched = owners;
                }
                Err(error) => debug!("cannot look for topics to replicate: {error}"),
            }
        }
        let now = time::now();
        wanted.extend(found.into_iter().map(|name| (name, (now, PERIOD))));
        let due: Vec<_> = wanted.extract_if(.., |_, (at, _)| *at <= now).collect();
        let broker = &broker;
        let mut visits = futures::stream::iter(due)
            // On a crowded shard it would only push out another.
            .filter(|_| std::future::ready(!topics.is_crowded() && !stopping.is_stopped()))
            .map(|(name, (_, wait))| async move { (broker.visit(&name).await, name, wait) })
            .buffer_unordered(AT_ONCE);
        while let Some((visited, name, wait)) = visits.next().await {
            if visited.is_err_and(|error| error.is_passing()) && wait <= RETRY_MAX {
                wanted.insert(name, (time::now() + wait, wait * 2));
            }
        }
    }
}

/// This shard's replicated topics that were left open, or were closed with a backlog.
async fn unattended(broker: &Broker) -> Result<Vec<TopicName>, BrokerError> {
    let (topics, mut names) = (&broker.topics, Vec::new());
    if !topics.catalog.knows_other_clusters().await? {
        return Ok(names);
    }
    // Asking for the very first page would also begin a sweep.
    let mut after = Some(String::new());
    while after.is_some() && !broker.handle.draining().is_stopped() {
        let (logs, next) = topics.shared.logs.resting(after.as_deref(), PAGE).await?;
        for log in logs.iter().filter(|log| log.due) {
            let name = TopicName::parse(&log.name)?;
            if is_unattended(broker, &name).await? {
                names.push(name);
            }
        }
        after = next;
        time::sleep(PAGE_PAUSE).await;
    }
    Ok(names)
}

async fn is_unattended(broker: &Broker, name: &TopicName) -> Result<bool, BrokerError> {
    let topics = &broker.topics;
    let check = async {
        if matches!(topics.find_owner(name, false).await?, Owner::Elsewhere(_)) {
            return Ok(false);
        }
        let rules = topics.catalog.rules(name).await?;
        Ok::<_, BrokerError>(topics.shared.remotes.named_in(&rules).next().is_some())
    };
    // One that is being deleted must not hide the others.
    match check.await {
        Err(error) if !error.is_passing() => Ok(false),
        checked => checked,
    }
}
