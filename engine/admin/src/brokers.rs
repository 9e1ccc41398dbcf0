//! Brokers: who they are, what they own, and their settings. A broker's id is its HTTP `host:port`.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{delete, get, post};
use geminga_broker::policy::dynamic;
use geminga_broker::{BrokerError, Member, NamespaceName, ShardStats, TenantName};
use geminga_netproto::tls::{Ports, Scheme};
use serde_json::{Map, Value, json};

use crate::access::{Routes, Who};
use crate::error::{ApiError, Reply};
use crate::extract::{Name, Path};
use crate::{Api, lookup};

pub(crate) fn routes() -> Routes<Api> {
    let path = |rest: &str| format!("/admin/v2/brokers{rest}");
    Routes::new()
        .route(&path(""), get(list), Who::Superuser)
        .route(&path("/{cluster}"), get(list_of), Who::Superuser)
        .route(
            &path("/{cluster}/{broker}/ownedNamespaces"),
            get(owned),
            Who::Superuser,
        )
        .route(&path("/leaderBroker"), get(leader), Who::Superuser)
        .route(&path("/health"), get(health), Who::Superuser)
        .route(&path("/ready"), get(health), Who::Superuser)
        .route(
            &path("/version"),
            get(env!("CARGO_PKG_VERSION")),
            Who::AnyRole,
        )
        .route(
            &path("/internal-configuration"),
            get(internal),
            Who::Superuser,
        )
        .route(
            &path("/configuration"),
            get(async || Json(Vec::from_iter(dynamic::names()))),
            Who::Superuser,
        )
        .route(
            &path("/configuration/values"),
            get(changed_settings),
            Who::Superuser,
        )
        .route(
            &path("/configuration/runtime"),
            get(settings),
            Who::Superuser,
        )
        .route(
            &path("/configuration/{name}"),
            delete(reset_setting),
            Who::Superuser,
        )
        .route(
            &path("/configuration/{name}/{value}"),
            post(change_setting),
            Who::Superuser,
        )
        .route("/geminga/v1/shards", get(shards), Who::Superuser)
}

async fn health(State(api): State<Api>) -> Result<&'static str, ApiError> {
    api.broker.check_health().await?;
    Ok("ok")
}

async fn shards(State(api): State<Api>) -> Reply<Vec<ShardStats>> {
    Ok(Json(api.broker.shard_stats().await?))
}

fn members(api: &Api, headers: &HeaderMap) -> Result<Vec<Member>, ApiError> {
    Ok(match &api.broker.identity().cluster {
        Some(cluster) => cluster.members(),
        None => {
            let address = format!("{}:{}", lookup::own_host(api, headers)?, api.http_port);
            let https_port = api.broker.identity().https_port;
            vec![Member::new("", &address, 0).with_tls(None, https_port)]
        }
    })
}

async fn list(State(api): State<Api>, headers: HeaderMap) -> Reply<Vec<String>> {
    let members = members(&api, &headers)?;
    Ok(Json(
        members
            .iter()
            .map(|member| member.http_address.to_string())
            .collect(),
    ))
}

async fn check_own(api: &Api, cluster: String) -> Result<(), BrokerError> {
    if !api.broker.is_own_cluster(&cluster) {
        api.broker.cluster(cluster).await?;
        return Err(BrokerError::Unsupported(
            "questions about another cluster's brokers",
        ));
    }
    Ok(())
}

async fn list_of(api: State<Api>, Name(cluster): Name, headers: HeaderMap) -> Reply<Vec<String>> {
    check_own(&api, cluster).await?;
    list(api, headers).await
}

/// No broker leads. Tools that look for one are all sent to the same.
async fn leader(State(api): State<Api>, headers: HeaderMap) -> Reply<Value> {
    let first = members(&api, &headers)?.into_iter().next();
    let first = first.ok_or(BrokerError::NotReady("No broker holds a lease"))?;
    let url = first.http_ports().http_url_for(Scheme::Plain, first.host());
    Ok(Json(
        json!({ "serviceUrl": url, "brokerId": *first.http_address }),
    ))
}

async fn owned(
    State(api): State<Api>,
    Path((cluster, id)): Path<(String, String)>,
    headers: HeaderMap,
) -> Reply<Map<String, Value>> {
    check_own(&api, cluster).await?;
    let member = members(&api, &headers)?
        .into_iter()
        .find(|member| *member.http_address == id);
    let member =
        member.ok_or_else(|| BrokerError::Missing(format!("No broker has the id {id:?}")))?;
    let is_alone = api.broker.identity().cluster.is_none();
    let status =
        json!({ "broker_assignment": "shared", "is_controlled": false, "is_active": true });
    let mut owned = Map::new();
    for tenant in api.broker.tenants().await? {
        for namespace in api.broker.namespaces(TenantName::new(&tenant)?).await? {
            for (range, owner) in api
                .broker
                .bundles(NamespaceName::parse(&namespace)?)
                .await?
            {
                if is_alone || owner.as_ref() == Some(&member.address) {
                    owned.insert(format!("{namespace}/{range}"), status.clone());
                }
            }
        }
    }
    Ok(Json(owned))
}

/// These name stores in Pulsar's layout, and Geminga has none that a Pulsar tool could read.
async fn internal() -> Json<Value> {
    Json(json!({
        "metadataStoreUrl": null,
        "configurationMetadataStoreUrl": null,
        "bookkeeperMetadataServiceUri": null,
        "stateStorageServiceUrl": null,
    }))
}

async fn changed_settings(State(api): State<Api>) -> Reply<Map<String, Value>> {
    Ok(Json(api.broker.changed_settings().await?))
}

/// Only what is named here and the dynamic settings, so that no new key can show a secret.
async fn settings(State(api): State<Api>) -> Reply<BTreeMap<&'static str, String>> {
    let (config, identity) = (api.broker.settings().await?, api.broker.identity());
    let (pulsar, http) = (identity.ports(), lookup::http_ports(&api));
    let port = |ports: Ports, scheme| ports.get(scheme).map_or(String::new(), |it| it.to_string());
    let fixed = [
        ("brokerServicePort", port(pulsar, Scheme::Plain)),
        ("brokerServicePortTls", port(pulsar, Scheme::Tls)),
        ("clusterName", identity.cluster_name.clone()),
        (
            "keepAliveIntervalSeconds",
            config.keep_alive_seconds.to_string(),
        ),
        (
            "maxMessageSize",
            config.max_message_bytes.as_u64().to_string(),
        ),
        (
            "subscriptionKeySharedUseConsistentHashing",
            config.key_shared_consistent_hashing.to_string(),
        ),
        ("webServicePort", port(http, Scheme::Plain)),
        ("webServicePortTls", port(http, Scheme::Tls)),
    ];
    Ok(Json(dynamic::values(&config).chain(fixed).collect()))
}

async fn change_setting(
    State(api): State<Api>,
    Path((name, value)): Path<(String, String)>,
) -> Result<StatusCode, ApiError> {
    api.broker.change_setting(name, Some(value)).await?;
    Ok(StatusCode::OK)
}

async fn reset_setting(State(api): State<Api>, Name(name): Name) -> Result<StatusCode, ApiError> {
    api.broker.change_setting(name, None).await?;
    Ok(StatusCode::NO_CONTENT)
}
