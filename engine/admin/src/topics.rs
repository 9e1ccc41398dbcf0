//! Creating, listing, growing and labelling topics.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::iter::once;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use futures::StreamExt;
use geminga_broker::{BrokerError, BundleRange, Domain, TopicDefinition};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::access::{Routes, Who, origin};
use crate::error::{ApiError, Reply};
use crate::extract::{Body, Deletion, Query, Scope, Topic};
use crate::{Api, NAMESPACE, TOPIC, operations, subscriptions};

const NAMES_AT_ONCE: usize = 256;

type Properties = BTreeMap<String, String>;

pub(crate) fn routes() -> Routes<Api> {
    const TOPICS: &str = "/admin/v2/{domain}/{tenant}/{namespace}";
    Routes::new()
        .route(&format!("{NAMESPACE}/topics"), get(list), Who::User)
        .route(TOPICS, get(list), Who::User)
        .route(
            &format!("{TOPICS}/partitioned"),
            get(list_partitioned)
                .put(create_named_partitioned)
                .delete(delete_named_partitioned),
            (Who::User, Who::Admin),
        )
        .route(TOPIC, put(create), Who::Admin)
        .route(
            &format!("{TOPIC}/partitions"),
            get(partitions).put(create_partitioned).post(grow),
            (Who::User, Who::Admin),
        )
        .route(
            &format!("{TOPIC}/createMissedPartitions"),
            post(create_missed_partitions),
            Who::Admin,
        )
        .route(
            &format!("{TOPIC}/properties"),
            get(properties).put(add_properties).delete(remove_property),
            (Who::User, Who::Admin),
        )
}

/// No topic is a system topic, so the parameter that asks for those changes nothing.
#[derive(Deserialize)]
struct ListQuery {
    mode: Option<Mode>,
    bundle: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum Mode {
    Persistent,
    NonPersistent,
    All,
}

/// Plain topics, and each partition of the others. It is streamed, since one small record can stand
/// for 100,000 names.
async fn list(
    State(api): State<Api>,
    scope: Scope,
    Query(query): Query<ListQuery>,
) -> Result<Response, ApiError> {
    let domains = match query.mode {
        None => vec![scope.domain],
        Some(Mode::Persistent) => vec![Domain::Persistent],
        Some(Mode::NonPersistent) => vec![Domain::NonPersistent],
        Some(Mode::All) => Domain::BOTH.into(),
    };
    let bundle = match query.bundle.as_deref() {
        None | Some("") => None,
        Some(text) => Some(BundleRange::parse(text).ok_or_else(|| {
            BrokerError::Malformed(format!("A bundle is named like {}", BundleRange::ALL))
        })?),
    };
    let names = (api
        .broker
        .list_topics(scope.namespace, domains)
        .await?
        .into_iter())
    .flat_map(|(topic, partitions)| topic.parts(partitions))
    .filter(move |topic| bundle.is_none_or(|bundle| bundle.contains(topic)))
    .map(|topic| topic.to_string());
    let items = names
        .enumerate()
        .map(|(index, name)| format!("{}{}", if index > 0 { "," } else { "" }, json!(name)));
    let text = once("[".to_owned())
        .chain(items)
        .chain(once("]".to_owned()));
    let chunks = futures::stream::iter(text)
        .chunks(NAMES_AT_ONCE)
        .map(|pieces| Ok::<_, Infallible>(pieces.concat()));
    Ok((
        [(header::CONTENT_TYPE, "application/json")],
        axum::body::Body::from_stream(chunks),
    )
        .into_response())
}

async fn list_partitioned(State(api): State<Api>, scope: Scope) -> Reply<Vec<String>> {
    let topics = api
        .broker
        .list_topics(scope.namespace, vec![scope.domain])
        .await?
        .into_iter();
    Ok(Json(
        topics
            .filter(|&(_, partitions)| partitions > 0)
            .map(|(topic, _)| topic.to_string())
            .collect(),
    ))
}

async fn create(
    State(api): State<Api>,
    Topic(topic): Topic,
    Body(properties): Body<Properties>,
) -> Result<StatusCode, ApiError> {
    let definition = TopicDefinition {
        partitions: 0,
        properties: properties.unwrap_or_default(),
        ..TopicDefinition::default()
    };
    api.broker.create_topic(topic, definition).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A topic may be called `partitioned`, though that is also the path of a listing.
async fn create_named_partitioned(
    api: State<Api>,
    scope: Scope,
    body: Body<Properties>,
) -> Result<StatusCode, ApiError> {
    create(api, Topic(scope.topic("partitioned")?), body).await
}

async fn delete_named_partitioned(
    State(api): State<Api>,
    scope: Scope,
    Query(Deletion { force }): Query<Deletion>,
) -> Result<StatusCode, ApiError> {
    let topic = scope.topic("partitioned")?;
    if api.broker.partitions_to_delete(topic.clone()).await? > 0 {
        let reason = format!("{topic} is partitioned; delete its partitions");
        return Err(BrokerError::Conflict(reason).into());
    }
    operations::delete_topic(&api, &topic, force).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Java sends the first form and Go the second.
#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "a partition count, or an object with `partitions` and `properties`"
)]
enum Partitioning {
    Count(i32),
    Full {
        partitions: i32,
        properties: Option<Properties>,
    },
}

/// One cluster asks so of another, which must not ask back.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reach {
    create_local_topic_only: bool,
    update_local_topic_only: bool,
}

async fn create_partitioned(
    State(api): State<Api>,
    Topic(topic): Topic,
    Query(reach): Query<Reach>,
    Body(body): Body<Partitioning>,
) -> Result<StatusCode, ApiError> {
    let (count, properties) = match body {
        Some(Partitioning::Count(partitions)) => (partitions, None),
        Some(Partitioning::Full {
            partitions,
            properties,
        }) => (partitions, properties),
        None => (0, None),
    };
    let (partitions, is_kept_local) = (positive(count)?, reach.create_local_topic_only);
    let definition = TopicDefinition {
        partitions,
        properties: properties.unwrap_or_default(),
        is_kept_local,
        ..TopicDefinition::default()
    };
    api.broker.create_topic(topic.clone(), definition).await?;
    if !is_kept_local {
        api.broker.spread_partitions(topic, partitions).await;
    }
    Ok(StatusCode::NO_CONTENT)
}

fn positive(partitions: i32) -> Result<u32, ApiError> {
    u32::try_from(partitions)
        .ok()
        .filter(|&count| count > 0)
        .ok_or_else(|| {
            ApiError::new(
                StatusCode::NOT_ACCEPTABLE,
                "The number of partitions must be more than 0",
            )
        })
}

/// New partitions have the topic's subscriptions before any producer hears of them.
async fn grow(
    State(api): State<Api>,
    Topic(topic): Topic,
    Query(reach): Query<Reach>,
    count: Body<i32>,
) -> Result<StatusCode, ApiError> {
    let count = positive(count.required()?)?;
    let new = api.broker.prepare_partitions(topic.clone(), count).await?;
    if new.start > count {
        let reason = format!(
            "{topic} has {} partitions, and cannot have fewer",
            new.start
        );
        return Err(ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, reason));
    }
    subscriptions::copy_to_partitions(&api, &topic, new.clone()).await?;
    api.broker.grow_partitions(topic.clone(), count).await?;
    // For a subscription that was created meanwhile, by a client that knew the old count.
    subscriptions::copy_to_partitions(&api, &topic, new).await?;
    if !reach.update_local_topic_only {
        api.broker.share_topic(topic.clone()).await?;
        api.broker.spread_partitions(topic, count).await;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// A topic's record stands for all of its partitions, so none is ever missing.
async fn create_missed_partitions(
    State(api): State<Api>,
    Topic(topic): Topic,
) -> Result<StatusCode, ApiError> {
    api.broker.topic(topic).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PartitionsQuery {
    check_allow_auto_creation: bool,
}

async fn partitions(
    State(api): State<Api>,
    Topic(topic): Topic,
    Query(query): Query<PartitionsQuery>,
    request: HeaderMap,
) -> Reply<Value> {
    if query.check_allow_auto_creation {
        origin::check_creating_read(&request)?;
    }
    let partitions = api
        .broker
        .partitions(topic, query.check_allow_auto_creation)
        .await?;
    Ok(Json(json!({ "partitions": partitions })))
}

async fn properties(State(api): State<Api>, Topic(topic): Topic) -> Reply<Properties> {
    Ok(Json(api.broker.topic(topic).await?.properties))
}

async fn add_properties(
    State(api): State<Api>,
    Topic(topic): Topic,
    Body(added): Body<Properties>,
) -> Result<StatusCode, ApiError> {
    let changes = added
        .into_iter()
        .flatten()
        .map(|(key, value)| (key, Some(value)));
    api.broker
        .change_topic_properties(topic, changes.collect())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct PropertyQuery {
    key: String,
}

async fn remove_property(
    State(api): State<Api>,
    Topic(topic): Topic,
    Query(PropertyQuery { key }): Query<PropertyQuery>,
) -> Result<StatusCode, ApiError> {
    api.broker
        .change_topic_properties(topic, [(key, None)].into())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
