//! Work on a topic as a whole: inspecting, unloading, terminating and deleting it.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use axum::routing::{delete, get, post, put};
use geminga_broker::{
    BrokerError, EntryRef, InternalStats, PartitionedStats, TopicName, TopicStats,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::access::{Routes, Who};
use crate::error::{ApiError, Reply};
use crate::extract::{Deletion, Query, Topic};
use crate::owner::{self, Call, OwnTopic};
use crate::{Api, TOPIC};

pub(crate) fn routes() -> Routes<Api> {
    let path = |rest: &str| format!("{TOPIC}{rest}");
    Routes::new()
        .route(&path("/stats"), get(stats), Who::User)
        .route(
            &path("/partitioned-stats"),
            get(partitioned_stats),
            Who::User,
        )
        .route(&path("/internalStats"), get(internal_stats), Who::User)
        .route(
            &path("/partitioned-internalStats"),
            get(partitioned_internal_stats),
            Who::User,
        )
        .route(&path("/lastMessageId"), get(last_message_id), Who::Consumer)
        .route(&path("/unload"), put(unload), Who::Admin)
        .route(&path("/terminate"), post(terminate), Who::Admin)
        .route(
            &path("/terminate/partitions"),
            post(terminate_partitions),
            Who::Admin,
        )
        .route(&path(""), delete(delete_plain), Who::Admin)
        .route(&path("/partitions"), delete(delete_partitioned), Who::Admin)
        .route(
            &path("/deletion"),
            get(check_unused).put(erase_partition),
            Who::Admin,
        )
}

/// Backlogs are always exact and sized, so the parameters that ask for that change nothing.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StatsQuery {
    exclude_publishers: bool,
    exclude_consumers: bool,
    get_earliest_time_in_backlog: bool,
    per_partition: Option<bool>,
}

async fn stats_of(api: &Api, topic: TopicName, query: &StatsQuery) -> Result<TopicStats, ApiError> {
    if query.get_earliest_time_in_backlog {
        return Err(BrokerError::Unsupported("getEarliestTimeInBacklog").into());
    }
    let call = Call::new(Method::GET, "/stats");
    let mut stats =
        owner::at_owner(api, topic, &call, |topic| api.broker.topic_stats(topic)).await?;
    stats.exclude(query.exclude_publishers, query.exclude_consumers);
    Ok(stats)
}

async fn unload(State(api): State<Api>, OwnTopic(topic): OwnTopic) -> Result<StatusCode, ApiError> {
    let partitions = api.broker.partitions(topic.clone(), false).await?;
    let call = Call::new(Method::PUT, "/unload");
    owner::at_owners(&api, &topic, partitions, &call, |part| {
        api.broker.unload_topic(part)
    })
    .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn stats(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Query(query): Query<StatsQuery>,
) -> Reply<TopicStats> {
    check_plain(
        &api,
        &topic,
        BrokerError::Missing,
        "ask for its partitioned-stats",
    )
    .await?;
    Ok(Json(stats_of(&api, topic, &query).await?))
}

async fn partitioned_stats(
    State(api): State<Api>,
    Topic(topic): Topic,
    Query(query): Query<StatsQuery>,
) -> Reply<PartitionedStats> {
    let partitions = partitions_of(&api, &topic).await?;
    let parts =
        owner::each_partition(&topic, partitions, |part| stats_of(&api, part, &query)).await?;
    let names = topic.parts(partitions).map(|part| part.to_string());
    let mut stats = PartitionedStats::sum(names.zip(parts).collect());
    if query.per_partition == Some(false) {
        stats.partitions.clear();
    }
    Ok(Json(stats))
}

async fn internal_stats(State(api): State<Api>, OwnTopic(topic): OwnTopic) -> Reply<InternalStats> {
    check_plain(
        &api,
        &topic,
        BrokerError::Missing,
        "ask for its partitioned-internalStats",
    )
    .await?;
    Ok(Json(api.broker.internal_stats(topic).await?))
}

async fn partitioned_internal_stats(State(api): State<Api>, Topic(topic): Topic) -> Reply<Value> {
    let partitions = partitions_of(&api, &topic).await?;
    let call = Call::new(Method::GET, "/internalStats");
    let parts = owner::at_owners(&api, &topic, partitions, &call, |part| {
        api.broker.internal_stats(part)
    })
    .await?;
    let names = topic.parts(partitions).map(|part| part.to_string());
    let parts: BTreeMap<_, _> = names.zip(parts).collect();
    Ok(Json(
        json!({ "metadata": { "partitions": partitions }, "partitions": parts }),
    ))
}

async fn last_message_id(State(api): State<Api>, OwnTopic(topic): OwnTopic) -> Reply<EntryRef> {
    check_plain(
        &api,
        &topic,
        BrokerError::Inapplicable,
        "ask one of its partitions",
    )
    .await?;
    Ok(Json(api.broker.last_entry(topic).await?))
}

async fn terminate(State(api): State<Api>, OwnTopic(topic): OwnTopic) -> Reply<EntryRef> {
    check_plain(
        &api,
        &topic,
        BrokerError::Inapplicable,
        "terminate it as a partitioned topic",
    )
    .await?;
    Ok(Json(api.broker.terminate_topic(topic).await?))
}

async fn terminate_partitions(
    State(api): State<Api>,
    Topic(topic): Topic,
) -> Reply<BTreeMap<usize, EntryRef>> {
    let partitions = api.broker.partitions(topic.clone(), false).await?;
    if partitions == 0 {
        return Err(BrokerError::Inapplicable(format!("{topic} is not partitioned")).into());
    }
    let call = Call::new(Method::POST, "/terminate");
    let ends = owner::at_owners(&api, &topic, partitions, &call, |part| {
        api.broker.terminate_topic(part)
    })
    .await?;
    Ok(Json(ends.into_iter().enumerate().collect()))
}

async fn delete_plain(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Query(query): Query<Deletion>,
) -> Result<StatusCode, ApiError> {
    api.broker.delete_topic(topic, query.force).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete_partitioned(
    State(api): State<Api>,
    Topic(topic): Topic,
    Query(query): Query<Deletion>,
) -> Result<StatusCode, ApiError> {
    if api.broker.partitions_to_delete(topic.clone()).await? == 0 {
        return Err(BrokerError::Conflict(format!(
            "{topic} is not partitioned; delete it as a plain topic"
        ))
        .into());
    }
    delete_topic(&api, &topic, query.force).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Deletes a plain or partitioned topic, wherever it is served.
pub(crate) async fn delete_topic(
    api: &Api,
    topic: &TopicName,
    force: bool,
) -> Result<(), ApiError> {
    let broker = &api.broker;
    let partitions = broker.partitions_to_delete(topic.clone()).await?;
    if partitions == 0 {
        let call = Call::new(Method::DELETE, format!("?force={force}"));
        return owner::at_owner(api, topic.clone(), &call, |topic| {
            broker.delete_topic(topic, force)
        })
        .await;
    }
    if !force {
        let call = Call::new(Method::GET, "/deletion");
        owner::at_owners(api, topic, partitions, &call, |part| {
            broker.check_unused(part)
        })
        .await?;
    }
    let partitions = broker.begin_deletion(topic.clone()).await?;
    let call = Call::new(Method::PUT, "/deletion");
    owner::at_owners(api, topic, partitions, &call, |part| {
        broker.erase_partition(part)
    })
    .await?;
    Ok(broker.finish_deletion(topic.clone()).await?)
}

/// This route and the next are how brokers delete each other's partitions.
async fn check_unused(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
) -> Result<StatusCode, ApiError> {
    api.broker.check_unused(topic).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn erase_partition(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
) -> Result<StatusCode, ApiError> {
    api.broker.erase_partition(topic).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn check_plain(
    api: &Api,
    topic: &TopicName,
    refusal: fn(String) -> BrokerError,
    advice: &str,
) -> Result<(), BrokerError> {
    match api.broker.partitions(topic.clone(), false).await? {
        0 => Ok(()),
        _ => Err(refusal(format!("{topic} is partitioned; {advice}"))),
    }
}

async fn partitions_of(api: &Api, topic: &TopicName) -> Result<u32, BrokerError> {
    match api.broker.partitions(topic.clone(), false).await? {
        0 => Err(BrokerError::Missing(format!("{topic} is not partitioned"))),
        partitions => Ok(partitions),
    }
}
