//! Creates partitioned topics in the other clusters before they have messages to take there.
//!
//! A client in another cluster would otherwise create a plain topic of the same name, and then
//! neither could be replicated. One broker does this for its whole cluster.

use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{join_all, select};
use geminga_coord::Revision;
use geminga_shard::time;
use tracing::warn;

use super::RemoteError;
use crate::broker::Broker;
use crate::{BrokerError, NamespaceName, TopicName};

/// Between passes. Listing takes at most a tenth of the time, however many topics there are.
const REST_MIN: Duration = Duration::from_secs(2);
const REST_FACTOR: u32 = 10;

/// A cluster that is silent holds up the next pass for no longer. What was done stays done.
const ASKING_MAX: Duration = Duration::from_secs(20);
const TOPICS_AT_ONCE: usize = 16;

/// A topic that a cluster has refused is not offered again for this long.
const REFUSAL_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Namespace {
    /// Its stamp and the count of changes to policies, from before it was listed.
    listed_at: Option<(Option<Revision>, u64)>,
    /// By cluster and topic.
    twins: BTreeMap<(String, TopicName), Twin>,
}

struct Twin {
    partitions: u32,
    state: State,
}

enum State {
    Owed,
    /// It is not asked about again, so a topic that was deleted there does not come back by itself.
    There,
    Refused(time::Instant),
}

pub(crate) async fn spread_partitioned_topics(broker: Rc<Broker>) {
    let work = async {
        let (mut namespaces, mut idle_at) = (BTreeMap::new(), None);
        let mut rest = REST_MIN;
        loop {
            time::sleep(rest).await;
            let (began, changes) = (time::now(), broker.topics.policy_changes());
            let cluster = &broker.handle.identity().cluster;
            if idle_at == Some(changes) || cluster.as_ref().is_some_and(|it| !it.is_first()) {
                continue;
            }
            match list(&broker, &mut namespaces, changes).await {
                // Replication begins with a change of policy.
                Ok(is_in_use) => idle_at = (!is_in_use).then_some(changes),
                Err(error) => warn!("cannot look for topics to create in other clusters: {error}"),
            }
            rest = REST_MIN.max(began.elapsed() * REST_FACTOR);
            let _ = time::timeout(ASKING_MAX, offer_all(&broker, &mut namespaces)).await;
        }
    };
    select(broker.handle.draining().wait(), pin!(work)).await;
}

/// Returns false if no other cluster is known.
async fn list(
    broker: &Broker,
    namespaces: &mut BTreeMap<NamespaceName, Namespace>,
    changes: u64,
) -> Result<bool, BrokerError> {
    let catalog = &broker.topics.catalog;
    if !catalog.knows_other_clusters().await? {
        namespaces.clear();
        return Ok(false);
    }
    let stamps = catalog.namespace_stamps().await?;
    namespaces.retain(|name, _| stamps.contains_key(name));
    for (name, stamp) in stamps {
        let namespace = namespaces.entry(name.clone()).or_default();
        if namespace.listed_at == Some((stamp, changes)) {
            continue;
        }
        let wanted = catalog.partitions_to_spread(&name).await?;
        let mut before = std::mem::take(&mut namespace.twins);
        for (cluster, topic, partitions) in wanted {
            let (key, state) = ((cluster, topic), State::Owed);
            let same = (before.remove(&key)).filter(|twin| twin.partitions == partitions);
            let twin = same.unwrap_or(Twin { partitions, state });
            namespace.twins.insert(key, twin);
        }
        namespace.listed_at = Some((stamp, changes));
    }
    Ok(true)
}

async fn offer_all(broker: &Broker, namespaces: &mut BTreeMap<NamespaceName, Namespace>) {
    let mut due = BTreeMap::<&str, Vec<_>>::new();
    for ((cluster, topic), twin) in namespaces.values_mut().flat_map(|it| &mut it.twins) {
        match twin.state {
            State::There => {}
            State::Refused(when) if when.elapsed() < REFUSAL_PAUSE => {}
            _ => due.entry(cluster).or_default().push((topic, twin)),
        }
    }
    let offers = due.into_iter().map(|(cluster, mut twins)| {
        // Or many refusals would keep new topics from their turn.
        twins.sort_by_key(|(_, twin)| match twin.state {
            State::Refused(when) => Some(when),
            _ => None,
        });
        offer(broker, cluster, twins)
    });
    join_all(offers).await;
}

async fn offer(broker: &Broker, cluster: &str, twins: Vec<(&TopicName, &mut Twin)>) {
    let remotes = &broker.topics.shared.remotes;
    let offers = futures::stream::iter(twins).map(|(topic, twin)| async move {
        let ensuring = async { (remotes.link(cluster).await?.ensure(topic, twin.partitions)).await };
        let Err(error) = ensuring.await else {
            twin.state = State::There;
            return true;
        };
        if matches!(twin.state, State::Owed) {
            warn!(%topic, cluster, "cannot create the partitions in the other cluster yet: {error}");
        }
        twin.state = State::Refused(time::now());
        !matches!(error, RemoteError::Client(error) if error.code().is_none())
    });
    // The rest wait for the next pass if the cluster cannot be reached.
    let offers = offers.buffer_unordered(TOPICS_AT_ONCE);
    offers.all(|is_reachable| async move { is_reachable }).await;
}
