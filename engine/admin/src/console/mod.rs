//! The web console: its files, and the routes that it needs beyond Pulsar's.

mod activity;
mod assets;
mod listings;
mod load;
mod messages;
mod shown;

use std::time::Duration;

use axum::extract::State;
use axum::routing::get;
use axum::{Extension, Json};
use futures::future::join_all;
use geminga_shard::PerShard;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::access::{Caller, Routes, Who};
use crate::metrics::Probe;
use crate::owner::{Call, ask_broker};
use crate::{Api, Services};

/// Figures are most wanted when a broker hangs, so they go out without its share.
const BROKER_PATIENCE: Duration = Duration::from_secs(3);

/// What every node can say of itself.
#[derive(Clone)]
pub(crate) struct Node {
    api: Option<Api>,
    cluster_name: String,
    roles: String,
    probes: PerShard<Probe>,
}

impl Node {
    pub fn new(services: &Services, http_port: u16) -> Self {
        Self {
            api: (services.broker.clone()).map(|broker| Api { broker, http_port }),
            cluster_name: services.metrics.cluster_name.clone(),
            roles: services.metrics.roles.clone(),
            probes: services.metrics.probes.clone(),
        }
    }
}

pub(crate) fn node_routes() -> Routes<Node> {
    Routes::new()
        .route("/", get(assets::page), Who::Anyone)
        .route("/console/{file}", get(assets::file), Who::Anyone)
        .route("/geminga/v1/caller", get(caller), Who::AnyRole)
        .route("/geminga/v1/load", get(load::of_nodes), Who::Metrics)
}

pub(crate) fn broker_routes() -> Routes<Api> {
    (listings::routes().merge(activity::routes())).merge(messages::routes())
}

async fn caller(State(node): State<Node>, Extension(caller): Extension<Caller>) -> Json<Value> {
    let principal = caller.principal();
    Json(json!({
        "role": principal.map(|it| &*it.role),
        "anonymous": principal.is_some_and(|it| it.is_anonymous),
        "superuser": caller.is_superuser(),
        "readsMetrics": principal.is_none_or(|it| it.is_superuser || it.reads_metrics),
        "cluster": node.cluster_name,
        "nodeRoles": Vec::from_iter(node.roles.split(',')),
        "version": env!("CARGO_PKG_VERSION"),
    }))
}

/// The query by which one broker asks another for its own share alone.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Reach {
    local: bool,
}

/// What the other brokers said, each with its id.
struct Poll<T> {
    answers: Vec<(String, T)>,
    silent: Vec<String>,
}

impl<T: DeserializeOwned> Poll<T> {
    /// Nobody is asked on a standalone server, or without an `api`.
    async fn of_others(api: Option<&Api>, call: Call) -> Self {
        let (mut answers, mut silent) = (Vec::new(), Vec::new());
        if let Some(api) = api
            && let Some(cluster) = &api.broker.identity().cluster
        {
            let mut others = cluster.members();
            others.retain(|member| member.address != cluster.own().address);
            let ask = |member| timeout(BROKER_PATIENCE, ask_broker(api, member, call.clone()));
            for (member, answer) in others.iter().zip(join_all(others.iter().map(ask)).await) {
                let id = member.http_address.to_string();
                match answer {
                    Ok(Ok(answer)) => answers.push((id, answer)),
                    _ => silent.push(id),
                }
            }
        }
        Self { answers, silent }
    }
}

/// An answer that is put together from several brokers'.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Gathered<T> {
    #[serde(flatten)]
    value: T,
    /// Their shares are missing.
    silent_brokers: Vec<String>,
}

/// `None` on a standalone server.
fn own_id(api: &Api) -> Option<String> {
    let cluster = api.broker.identity().cluster.as_ref()?;
    Some(cluster.own().http_address.to_string())
}
