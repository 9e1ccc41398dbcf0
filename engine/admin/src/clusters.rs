//! Clusters. Geminga talks to no other, so their records are a directory for operators and tools.

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use geminga_broker::BrokerError;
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
    let host = lookup::own_host(&api, &headers)?;
    let (http, pulsar) = (lookup::http_ports(&api), api.broker.identity().ports());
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

/// Tools send every field there is. All but the addresses configure replication or peers.
fn addresses(body: Body<Fields>) -> Result<Fields, ApiError> {
    let mut fields = body.required()?;
    fields.retain(|name, value| {
        let is_default = name == "brokerClientTlsTrustStoreType"
            || name == "brokerClientTlsKeyStoreType"
            || name == "brokerClientSslFactoryPlugin";
        !is_default && ![Value::Null, json!(false), json!(""), json!([])].contains(value)
    });
    for (name, value) in &fields {
        if !URLS.contains(&name.as_str()) {
            let reason = format!("Geminga does not support a cluster's {name:?}");
            return Err(BrokerError::NotAllowed(reason).into());
        }
        let schemes = match name.starts_with("broker") {
            true => ["pulsar://", "pulsar+ssl://"],
            false => ["http://", "https://"],
        };
        if !value
            .as_str()
            .is_some_and(|url| schemes.iter().any(|scheme| url.starts_with(scheme)))
        {
            let reason = format!("{name} must begin with {}", schemes.join(" or "));
            return Err(BrokerError::Malformed(reason).into());
        }
    }
    Ok(fields)
}

async fn create(
    State(api): State<Api>,
    Name(name): Name,
    body: Body<Fields>,
) -> Result<StatusCode, ApiError> {
    api.broker.create_cluster(name, addresses(body)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn update(
    State(api): State<Api>,
    Name(name): Name,
    body: Body<Fields>,
) -> Result<StatusCode, ApiError> {
    api.broker.update_cluster(name, addresses(body)?).await?;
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
