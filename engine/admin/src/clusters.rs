//! Clusters. A record may hold credentials, so only superusers read one.

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use geminga_netproto::tls::Scheme;
use serde_json::{Map, Value, json};

use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::extract::{Body, Name};
use crate::{Api, lookup};

type Fields = Map<String, Value>;

const URLS: [&str; 4] = [
    "serviceUrl",
    "serviceUrlTls",
    "brokerServiceUrl",
    "brokerServiceUrlTls",
];

pub(crate) fn routes() -> Routes<Api> {
    const CLUSTER: &str = "/admin/v2/clusters/{cluster}";
    Routes::new()
        .route("/admin/v2/clusters", get(list), Who::AnyRole)
        .route(
            CLUSTER,
            get(describe).put(create).post(update).delete(delete),
            Who::Superuser,
        )
        .route(
            &format!("{CLUSTER}/peers"),
            get(|api, name| none(api, name, json!([]))),
            Who::Superuser,
        )
        .route(
            &format!("{CLUSTER}/failureDomains"),
            get(|api, name| none(api, name, json!({}))),
            Who::Superuser,
        )
        .route(
            &format!("{CLUSTER}/namespaceIsolationPolicies"),
            get(|api, name| none(api, name, json!({}))),
            Who::Superuser,
        )
}

async fn list(State(api): State<Api>) -> Result<Json<Vec<String>>, ApiError> {
    Ok(Json(api.broker.clusters().await?))
}

async fn describe(
    State(api): State<Api>,
    Name(name): Name,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    if let Some(fields) = api.broker.cluster(name).await? {
        return Ok(Json(fields.into()));
    }
    let (host, pulsar, http) = lookup::own_address(&api, &headers, None)?;
    let urls = [
        http.http_url(Scheme::Plain, &host),
        http.http_url(Scheme::Tls, &host),
        pulsar.pulsar_url(Scheme::Plain, &host),
        pulsar.pulsar_url(Scheme::Tls, &host),
    ];
    let open = URLS
        .into_iter()
        .zip(urls)
        .filter_map(|(name, url)| Some((name, url?)));
    Ok(Json(open.collect()))
}

async fn create(
    State(api): State<Api>,
    Name(name): Name,
    body: Body<Fields>,
) -> Result<StatusCode, ApiError> {
    api.broker.create_cluster(name, body.required()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn update(
    State(api): State<Api>,
    Name(name): Name,
    body: Body<Fields>,
) -> Result<StatusCode, ApiError> {
    api.broker.update_cluster(name, body.required()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete(State(api): State<Api>, Name(name): Name) -> Result<StatusCode, ApiError> {
    api.broker.delete_cluster(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// For what no cluster can be given.
async fn none(
    State(api): State<Api>,
    Name(name): Name,
    empty: Value,
) -> Result<Json<Value>, ApiError> {
    api.broker.cluster(name).await?;
    Ok(Json(empty))
}
