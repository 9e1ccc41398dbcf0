//! Starting compaction, asking how it went, and dropping its view.

use axum::Json;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use axum::routing::{delete, get};
use geminga_broker::compaction::Status;
use geminga_broker::{BrokerError, TopicName};

use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::owner::{self, Call, OwnTopic};
use crate::{Api, TOPIC};

const ROUTE: &str = "/compaction";

/// Pulsar keeps the view in a subscription of this name, and drops it by deleting that.
const VIEW_ROUTE: &str = "/subscription/__compaction";

pub(crate) fn routes() -> Routes<Api> {
    let path = |rest| format!("{TOPIC}{rest}");
    Routes::new()
        .route(&path(ROUTE), get(status).put(start), Who::Admin)
        .route(&path(VIEW_ROUTE), delete(drop_view), Who::Admin)
}

/// A partition that refuses, say because it is being compacted, does not keep the others from it.
async fn start(State(api): State<Api>, OwnTopic(topic): OwnTopic) -> Result<StatusCode, ApiError> {
    let partitions = api.broker.partitions(topic.clone(), false).await?;
    let (api, call) = (&api, &Call::new(Method::PUT, ROUTE));
    let starts = owner::each_partition(&topic, partitions, |part| async move {
        Ok(owner::at_owner(api, part, call, |part| api.broker.start_compaction(part)).await)
    });
    starts.await?.into_iter().collect::<Result<(), _>>()?;
    Ok(StatusCode::NO_CONTENT)
}

async fn drop_view(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
) -> Result<StatusCode, ApiError> {
    let partitions = api.broker.partitions(topic.clone(), false).await?;
    let (api, call) = (&api, &Call::new(Method::DELETE, VIEW_ROUTE));
    let here = move |part: TopicName| async move {
        let had_one = api.broker.drop_compacted_view(part.clone()).await?;
        had_one.then_some(()).ok_or_else(|| no_view(&part))
    };
    let drops = owner::each_partition(&topic, partitions, |part| async move {
        match owner::at_owner(api, part, call, here).await {
            Err(error) if error.status == StatusCode::NOT_FOUND => Ok(false),
            dropped => dropped.map(|()| true),
        }
    });
    match drops.await?.contains(&true) {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(no_view(&topic).into()),
    }
}

fn no_view(topic: &TopicName) -> BrokerError {
    BrokerError::Missing(format!("{topic} has no compacted view"))
}

async fn status(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
) -> Result<Json<Status>, ApiError> {
    let partitions = api.broker.partitions(topic.clone(), false).await?;
    let call = Call::new(Method::GET, ROUTE);
    let parts = owner::at_owners(&api, &topic, partitions, &call, |part| {
        api.broker.compaction_status(part)
    });
    let whole = parts.await?.into_iter().max_by_key(|part| part.status);
    Ok(Json(whole.unwrap_or_default()))
}
