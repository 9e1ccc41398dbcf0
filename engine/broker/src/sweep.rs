//! The periodic passes over a shard's topics that give memory and disk space back, and delete
//! what has expired.

use std::rc::Rc;
use std::time::Duration;

use futures::StreamExt;
use geminga_log::Resting;
use geminga_shard::Pacer;
use geminga_shard::time;
use tracing::warn;

use crate::broker::Broker;
use crate::stats::UnloadedLag;
use crate::transaction::names_coordinators;
use crate::{BrokerError, Owner, TopicName};

const LOADED_PERIOD: Duration = Duration::from_secs(1);

/// With more loaded topics than this, the passes over them are further apart in proportion.
const LOADED_PER_PERIOD: u32 = 2000;

/// Topics that roll over or trim together share their metadata syncs.
const LOADED_AT_ONCE: usize = 32;

/// Between passes over unloaded topics, unless the disk is full. The first follows start-up, since
/// a crash leaves ledgers that nobody may ever ask for again.
const UNLOADED_PERIOD: Duration = Duration::from_secs(60);

/// Between passes that also read each topic's policies. One follows every change of policy; the
/// others catch topics that were changing hands then.
const REVIEW_PERIOD: Duration = Duration::from_secs(3600);

/// With the pause, a pass reads at most 10,000 topics a second.
const UNLOADED_PAGE: usize = 100;
const UNLOADED_AT_ONCE: usize = 8;
const UNLOADED_PAUSE: Duration = Duration::from_millis(10);

pub(crate) async fn loaded_topics(broker: Rc<Broker>) {
    let mut last_pass = time::now();
    while broker.handle.rest(LOADED_PERIOD).await {
        let broker = &broker;
        let period = LOADED_PERIOD / LOADED_PER_PERIOD * broker.topics.count() as u32;
        if last_pass.elapsed() < period && !broker.topics.shared.logs.is_full() {
            continue;
        }
        last_pass = time::now();
        let mut topics = futures::stream::iter(broker.topics.loaded())
            .map(|topic| async move { broker.maintain(&topic).await })
            .buffer_unordered(LOADED_AT_ONCE);
        let mut pacer = Pacer::new();
        while topics.next().await.is_some() {
            pacer.pace().await;
        }
    }
}

pub(crate) async fn unloaded_topics(broker: Rc<Broker>) {
    let (mut next_pass, mut next_review, mut reviewed) = (time::now(), time::now(), 0);
    while broker.handle.rest(LOADED_PERIOD).await {
        let changes = broker.topics.policy_changes();
        let review = changes != reviewed || time::now() >= next_review;
        let logs = &broker.topics.shared.logs;
        if !review && time::now() < next_pass && !logs.is_full() && !logs.wants_sweep() {
            continue;
        }
        let passes = [
            visit_due(&broker, review).await,
            resume_deletions(&broker).await,
            visit_unused(&broker).await,
        ];
        next_pass = time::now() + UNLOADED_PERIOD;
        if review {
            (next_review, reviewed) = (time::now() + REVIEW_PERIOD, changes);
        }
        if let Some(error) = passes.into_iter().find_map(Result::err) {
            warn!("cannot look for space to reclaim: {error}");
            next_review = next_review.min(next_pass);
        }
    }
}

/// Works through a paged listing. A topic that fails has said why, and must not hold up the others.
async fn each<T>(
    broker: &Broker,
    page: impl AsyncFn(Option<&str>) -> Result<(Vec<T>, Option<String>), BrokerError>,
    work: impl AsyncFn(T) -> Result<(), BrokerError>,
) -> Result<(), BrokerError> {
    let mut after = None;
    loop {
        let (items, next) = page(after.as_deref()).await?;
        let works = futures::stream::iter(items).map(|item| work(item));
        works.buffer_unordered(UNLOADED_AT_ONCE).count().await;
        after = next;
        if after.is_none() || !broker.handle.rest(UNLOADED_PAUSE).await {
            return Ok(());
        }
    }
}

/// With `review`, also the topics whose deadlines were set under other policies. On the way it sums
/// up what the unloaded ones have yet to offload.
async fn visit_due(broker: &Broker, review: bool) -> Result<(), BrokerError> {
    let (topics, lags) = (&broker.topics, UnloadedLag::default());
    let page = async |after: Option<&str>| {
        let (mut logs, next) = topics.shared.logs.resting(after, UNLOADED_PAGE).await?;
        let common = match review {
            true => common_basis(broker, &logs).await,
            false => None,
        };
        logs.retain(|log| {
            log.due || log.offload_lag.is_some() || (review && Some(log.basis) != common)
        });
        Ok((logs, next))
    };
    each(broker, page, async |log| {
        let name = TopicName::parse(&log.name)?;
        // Coordinators look after their own logs.
        if names_coordinators(&name) {
            return Ok(());
        }
        if log.due
            || (review && log.basis != topics.catalog.rules(&name).await?.basis_of_deadline())
        {
            broker.visit(&name).await?;
        }
        // One that is loaded now speaks for itself.
        if let Some(lag) = log.offload_lag
            && !topics.has_open(&name)
            && matches!(topics.find_owner(&name, false).await?, Owner::Here)
        {
            lags.add(&name, lag);
        }
        Ok(())
    })
    .await?;
    topics.shared.counters.unloaded_lag.set(lags);
    Ok(())
}

/// The basis that all of these logs should have, if that is quick to tell. In a namespace of many
/// topics it saves reading the policies of each.
async fn common_basis(broker: &Broker, logs: &[Resting]) -> Option<u64> {
    let [first, last] = [logs.first()?, logs.last()?].map(|log| TopicName::parse(&log.name).ok());
    let first = first.filter(|it| last.is_some_and(|last| last.is_in(&it.namespace())))?;
    let rules = broker.topics.catalog.common_rules(&first).await.ok()??;
    Some(rules.basis_of_deadline())
}

async fn resume_deletions(broker: &Broker) -> Result<(), BrokerError> {
    let page = async |after: Option<&str>| {
        let after = after.map(TopicName::parse).transpose()?;
        let names = broker
            .topics
            .catalog
            .doomed(after.as_ref(), UNLOADED_PAGE)
            .await?;
        let next = names.get(UNLOADED_PAGE - 1).map(TopicName::to_string);
        Ok((names, next))
    };
    each(broker, page, async |name| {
        broker.resume_deletion(&name).await
    })
    .await
}

/// Starts the clock on topics that are to be deleted when inactive and have never been loaded.
async fn visit_unused(broker: &Broker) -> Result<(), BrokerError> {
    let topics = &broker.topics;
    let page = async |after: Option<&str>| topics.catalog.perishable(after, UNLOADED_PAGE).await;
    each(broker, page, async |name| {
        let is_idle_here = broker.handle.owner(&name) == broker.shard && !topics.holds(&name);
        if is_idle_here && !topics.shared.logs.exists(name.path()).await? {
            broker.visit(&name).await?;
        }
        Ok(())
    })
    .await
}
