//! A topic's subscriptions, and looking at its messages.

mod headers;
mod messages;
mod namespaces;
mod parameters;
mod partitions;

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post, put};
use geminga_broker::TopicName;
use geminga_broker::subscription::{Change, MessageId, Properties, Target};
use serde::Deserialize;

pub(crate) use self::parameters::Subscription;
use self::parameters::{Number, Place};
use self::partitions::{apply, apply_to_all};
pub(crate) use self::partitions::{check_single, copy_to_partitions};
use crate::access::{Routes, Who};
use crate::error::{ApiError, Done};
use crate::extract::{Body, Deletion, Query};
use crate::owner::OwnTopic;
use crate::{Api, TOPIC};

const DONE: Done = Ok(StatusCode::NO_CONTENT);

pub(crate) fn routes() -> Routes<Api> {
    let topic = |rest: &str| format!("{TOPIC}{rest}");
    let subscription = |rest: &str| topic(&format!("/subscription/{{subscription}}{rest}"));
    Routes::new()
        .route(&topic("/subscriptions"), get(list), Who::Consumer)
        .route(&subscription(""), put(create).delete(delete), Who::Consumer)
        .route(
            &subscription("/properties"),
            get(properties).put(set_properties),
            Who::Consumer,
        )
        .route(
            &subscription(partitions::REPLICATED),
            get(replicated).post(set_replicated),
            Who::Consumer,
        )
        .route(
            &subscription("/resetcursor"),
            post(reset_to_id),
            Who::Consumer,
        )
        .route(
            &subscription("/resetcursor/{number}"),
            post(reset_to_time),
            Who::Consumer,
        )
        .route(&subscription("/skip/{number}"), post(skip), Who::Consumer)
        .route(&subscription("/skip_all"), post(skip_all), Who::Consumer)
        .route(
            &subscription("/expireMessages"),
            post(expire_through),
            Who::Consumer,
        )
        .route(
            &subscription("/expireMessages/{number}"),
            post(expire),
            Who::Consumer,
        )
        .route(
            &topic("/all_subscription/expireMessages/{number}"),
            post(expire_for_all),
            Who::Admin,
        )
        .route(
            &subscription("/position/{number}"),
            get(messages::peek),
            Who::Consumer,
        )
        .route(
            &topic("/examinemessage"),
            get(messages::examine),
            Who::Consumer,
        )
        .route(
            &topic("/ledger/{ledger}/entry/{entry}"),
            get(messages::by_id),
            Who::Consumer,
        )
        .route(
            &topic("/messageid/{number}"),
            get(messages::id_at_time),
            Who::Consumer,
        )
        .route(
            &topic("/backlogSize"),
            put(messages::backlog_size),
            Who::Consumer,
        )
        .merge(namespaces::routes())
}

async fn list(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
) -> Result<Json<Vec<String>>, ApiError> {
    partitions::list(&api, &topic).await.map(Json)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CreateQuery {
    replicated: bool,
}

async fn create(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    Query(query): Query<CreateQuery>,
    Body(place): Body<Option<Place>>,
) -> Done {
    if !topic.is_persistent() {
        let reason = "Only a consumer can create a subscription on a non-persistent topic";
        return Err(ApiError::new(StatusCode::BAD_REQUEST, reason));
    }
    let place = place.flatten();
    let change = Change::Create {
        at: place.as_ref().map_or(MessageId::LATEST, Place::id),
        properties: place.and_then(|place| place.properties).unwrap_or_default(),
        replicated: query.replicated,
    };
    // Either way the topic is created too, if it may be.
    match api.broker.partitions(topic.clone(), true).await? {
        0 => api.broker.change_subscription(topic, name, change).await?,
        _ => apply(&api, &topic, &name, &change).await?,
    }
    DONE
}

async fn delete(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    Query(Deletion { force }): Query<Deletion>,
) -> Done {
    let change = Change::Delete { force };
    apply(&api, &topic, &name, &change).await.and(DONE)
}

async fn properties(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
) -> Result<Json<Properties>, ApiError> {
    partitions::properties(&api, &topic, &name).await.map(Json)
}

async fn set_properties(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    Body(properties): Body<Option<Properties>>,
) -> Done {
    let change = Change::SetProperties(properties.flatten().unwrap_or_default());
    apply(&api, &topic, &name, &change).await.and(DONE)
}

async fn replicated(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
) -> Result<Json<BTreeMap<String, bool>>, ApiError> {
    partitions::replicated(&api, &topic, &name).await.map(Json)
}

async fn set_replicated(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    wanted: Body<bool>,
) -> Done {
    let change = Change::SetReplicated(wanted.required()?);
    apply(&api, &topic, &name, &change).await.and(DONE)
}

/// For a change that makes sense on one log only.
async fn apply_here(api: &Api, topic: TopicName, name: String, change: Change) -> Done {
    check_single(api, &topic).await?;
    api.broker.change_subscription(topic, name, change).await?;
    DONE
}

async fn reset_to_id(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    place: Body<Place>,
) -> Done {
    let target = Target::Id(place.required()?.id());
    apply_here(&api, topic, name, Change::Reset(target)).await
}

async fn reset_to_time(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    time_ms: Number,
) -> Done {
    let change = Change::Reset(Target::Time(time_ms.or_zero()));
    apply(&api, &topic, &name, &change).await.and(DONE)
}

async fn skip(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    entries: Number,
) -> Done {
    let change = Change::Skip(entries.at_least(0, "The number of messages")?);
    apply_here(&api, topic, name, change).await
}

async fn skip_all(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
) -> Done {
    apply(&api, &topic, &name, &Change::SkipAll).await.and(DONE)
}

fn expire_older(seconds: Number) -> Result<Change, ApiError> {
    let seconds = seconds.at_least(0, "The age in seconds")?;
    Ok(Change::ExpireOlder { seconds })
}

async fn expire(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    seconds: Number,
) -> Done {
    let change = expire_older(seconds)?;
    apply(&api, &topic, &name, &change).await.and(DONE)
}

async fn expire_for_all(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    seconds: Number,
) -> Done {
    let change = expire_older(seconds)?;
    apply_to_all(&api, &topic, &change).await.and(DONE)
}

async fn expire_through(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Subscription(name): Subscription,
    place: Body<Place>,
) -> Done {
    let place = place.required()?;
    // Ledger ids rise across topics, so an id from elsewhere would expire some arbitrary amount.
    if let Some(index @ 0..) = place.partition_index
        && !topic.local_name().ends_with(&format!("-partition-{index}"))
    {
        let reason = format!("The message id is of partition {index}, which {topic} is not");
        return Err(ApiError::new(StatusCode::PRECONDITION_FAILED, reason));
    }
    apply_here(&api, topic, name, Change::ExpireThrough(place.id())).await
}
