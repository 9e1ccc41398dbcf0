//! Clearing backlogs, and removing a subscription, on every persistent topic of a namespace.

use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::post;
use futures::{StreamExt, TryStreamExt};
use geminga_broker::Domain;
use geminga_broker::subscription::Change;

use super::DONE;
use super::parameters::SubscriptionEverywhere;
use super::partitions::{apply, apply_to_all, excuse};
use crate::access::{Routes, Who};
use crate::error::Done;
use crate::extract::Scope;
use crate::{Api, NAMESPACE};

/// Each may be working on many partitions.
const TOPICS_AT_ONCE: usize = 8;

pub(super) fn routes() -> Routes<Api> {
    let path = |rest: &str| format!("{NAMESPACE}{rest}");
    Routes::new()
        .route(&path("/clearBacklog"), post(clear_all), Who::Admin)
        .route(
            &path("/clearBacklog/{subscription}"),
            post(clear),
            Who::Admin,
        )
        .route(
            &path("/unsubscribe/{subscription}"),
            post(unsubscribe),
            Who::Admin,
        )
}

async fn clear_all(State(api): State<Api>, scope: Scope) -> Done {
    on_every_topic(&api, scope, None, &Change::SkipAll).await
}

async fn clear(
    State(api): State<Api>,
    scope: Scope,
    SubscriptionEverywhere(name): SubscriptionEverywhere,
) -> Done {
    on_every_topic(&api, scope, Some(&name), &Change::SkipAll).await
}

async fn unsubscribe(
    State(api): State<Api>,
    scope: Scope,
    SubscriptionEverywhere(name): SubscriptionEverywhere,
) -> Done {
    on_every_topic(&api, scope, Some(&name), &Change::Delete { force: false }).await
}

/// Without a name, it is done to every subscription.
async fn on_every_topic(api: &Api, scope: Scope, name: Option<&str>, change: &Change) -> Done {
    let topics = api
        .broker
        .list_topics(scope.namespace, vec![Domain::Persistent])
        .await?;
    let work = futures::stream::iter(topics).map(|(topic, _)| async move {
        let result = match name {
            Some(name) => apply(api, &topic, name, change).await,
            None => apply_to_all(api, &topic, change).await,
        };
        excuse(StatusCode::NOT_FOUND, result)
    });
    let done = work.buffered(TOPICS_AT_ONCE).try_collect::<()>().await;
    done.and(DONE)
}
