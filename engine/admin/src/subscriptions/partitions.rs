//! Work on a subscription across all of a topic's partitions, wherever each is served.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use axum::http::{Method, StatusCode};
use futures::{StreamExt, TryStreamExt};
use geminga_broker::subscription::{Change, Properties, Target};
use geminga_broker::{BrokerError, TopicName};
use serde_json::json;

use super::parameters::{Place, Subscription};
use crate::Api;
use crate::error::ApiError;
use crate::owner::{self, Call};

const COPIES_AT_ONCE: usize = 32;

pub(super) const REPLICATED: &str = "/replicatedSubscriptionStatus";

/// Refuses a partitioned topic, whose partitions share no order and no ids.
pub(crate) async fn check_single(api: &Api, topic: &TopicName) -> Result<(), BrokerError> {
    match api.broker.partitions(topic.clone(), false).await? {
        0 => Ok(()),
        _ => Err(BrokerError::Inapplicable(format!(
            "This is not allowed on a partitioned topic; name a partition, such as {}",
            topic.partition(0)
        ))),
    }
}

/// Those that any partition has, in name order.
pub(super) async fn list(api: &Api, topic: &TopicName) -> Result<Vec<String>, ApiError> {
    let partitions = api.broker.partitions(topic.clone(), false).await?;
    let call = Call::new(Method::GET, "/subscriptions");
    let here = |part| api.broker.subscriptions(part);
    let lists = owner::at_owners(api, topic, partitions, &call, here).await?;
    let names: BTreeSet<_> = lists.into_iter().flatten().collect();
    Ok(names.into_iter().collect())
}

pub(super) async fn properties(
    api: &Api,
    topic: &TopicName,
    name: &str,
) -> Result<Properties, ApiError> {
    let call = Call::new(Method::GET, Subscription::route(name, "/properties"));
    let here = |part| api.broker.subscription_properties(part, name.into());
    let ask = |part| owner::at_owner(api, part, &call, here);
    let parts = on_any(api, topic, StatusCode::NOT_FOUND, ask).await?;
    Ok(parts.into_iter().flatten().collect())
}

/// Whether it is replicated, by the name of each partition that has it.
pub(super) async fn replicated(
    api: &Api,
    topic: &TopicName,
    name: &str,
) -> Result<BTreeMap<String, bool>, ApiError> {
    let call = Call::new(Method::GET, Subscription::route(name, REPLICATED));
    let here = |part: TopicName| async move {
        let key = part.to_string();
        let status = api.broker.is_subscription_replicated(part, name.into());
        status.await.map(|status| BTreeMap::from([(key, status)]))
    };
    let ask = |part| owner::at_owner(api, part, &call, here);
    let parts = on_any(api, topic, StatusCode::NOT_FOUND, ask).await?;
    Ok(parts.into_iter().flatten().collect())
}

/// Partitions that lack the subscription, or that have the one to be created, are passed over, so
/// that a request which failed midway can be repeated.
pub(super) async fn apply(
    api: &Api,
    topic: &TopicName,
    name: &str,
    change: &Change,
) -> Result<(), ApiError> {
    let excused = match change {
        Change::Create { .. } => StatusCode::CONFLICT,
        _ => StatusCode::NOT_FOUND,
    };
    let work = |part| apply_to_one(api, part, name, change);
    on_any(api, topic, excused, work).await.map(drop)
}

pub(super) async fn apply_to_all(
    api: &Api,
    topic: &TopicName,
    change: &Change,
) -> Result<(), ApiError> {
    for name in list(api, topic).await? {
        excuse(
            StatusCode::NOT_FOUND,
            apply(api, topic, &name, change).await,
        )?;
    }
    Ok(())
}

/// Gives a topic's `new` partitions the durable subscriptions of all those before, from their
/// beginning. Those that they have are left alone, so it can be repeated.
pub(crate) async fn copy_to_partitions(
    api: &Api,
    topic: &TopicName,
    new: Range<u32>,
) -> Result<(), ApiError> {
    if new.is_empty() {
        return Ok(());
    }
    let lists = owner::each_partition(topic, new.start, |old| durable_on(api, old)).await?;
    let all: BTreeMap<_, _> = lists.into_iter().rev().flatten().collect();
    for (name, change) in &all {
        let copy = |index| async move {
            let created = apply_to_one(api, topic.partition(index), name, change).await;
            excuse(StatusCode::CONFLICT, created)
        };
        let copies = futures::stream::iter(new.clone()).map(copy);
        copies.buffered(COPIES_AT_ONCE).try_collect::<()>().await?;
    }
    Ok(())
}

/// A partition's durable subscriptions, each with the change that creates it.
async fn durable_on(api: &Api, part: TopicName) -> Result<Vec<(String, Change)>, ApiError> {
    let call = Call::new(
        Method::GET,
        "/stats?excludePublishers=true&excludeConsumers=true",
    );
    let here = |part| api.broker.topic_stats(part);
    let stats = owner::at_owner(api, part, &call, here).await?;
    Ok(stats.into_durable_subscriptions().collect())
}

pub(super) fn excuse(status: StatusCode, result: Result<(), ApiError>) -> Result<(), ApiError> {
    match result {
        Err(error) if error.status == status => Ok(()),
        result => result,
    }
}

/// The partitions' answers. An error with the `excused` status counts only if all give it.
async fn on_any<T, F: Future<Output = Result<T, ApiError>>>(
    api: &Api,
    topic: &TopicName,
    excused: StatusCode,
    work: impl Fn(TopicName) -> F,
) -> Result<Vec<T>, ApiError> {
    let partitions = api.broker.partitions(topic.clone(), false).await?;
    let attempt = |part| {
        let result = work(part);
        async move {
            match result.await {
                Err(error) if error.status != excused => Err(error),
                result => Ok(result),
            }
        }
    };
    let results = owner::each_partition(topic, partitions, attempt).await?;
    match results.iter().any(Result::is_ok) {
        true => Ok(results.into_iter().flatten().collect()),
        false => results.into_iter().collect(),
    }
}

async fn apply_to_one(
    api: &Api,
    topic: TopicName,
    name: &str,
    change: &Change,
) -> Result<(), ApiError> {
    let here = |topic| (api.broker).change_subscription(topic, name.into(), change.clone());
    owner::at_owner(api, topic, &call_for(name, change), here).await
}

/// The request that asks another broker for the change.
fn call_for(name: &str, change: &Change) -> Call {
    let call = |method, rest: &str| Call::new(method, Subscription::route(name, rest));
    let post = |rest: &str| call(Method::POST, rest);
    match change {
        Change::Create {
            at,
            properties,
            replicated,
        } => {
            let mut place = Place::from(*at);
            place.properties = Some(properties.clone());
            call(Method::PUT, &format!("?replicated={replicated}")).with_body(&place.to_json())
        }
        Change::Delete { force } => call(Method::DELETE, &format!("?force={force}")),
        Change::SetProperties(all) => call(Method::PUT, "/properties").with_body(&json!(all)),
        Change::SetReplicated(wanted) => post(REPLICATED).with_body(&json!(wanted)),
        Change::Reset(Target::Time(time_ms)) => post(&format!("/resetcursor/{time_ms}")),
        Change::Reset(Target::Id(id) | Target::Members(id, _)) => {
            post("/resetcursor").with_body(&Place::from(*id).to_json())
        }
        Change::Skip(entries) => post(&format!("/skip/{entries}")),
        Change::SkipAll => post("/skip_all"),
        Change::ExpireOlder { seconds } => post(&format!("/expireMessages/{seconds}")),
        Change::ExpireThrough(id) => post("/expireMessages").with_body(&Place::from(*id).to_json()),
    }
}
