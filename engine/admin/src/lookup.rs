//! Where a topic is served.

use std::net::Ipv6Addr;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use geminga_broker::BrokerError;
use geminga_broker::transaction::names_coordinators;
use geminga_netproto::tls::{Ports, Scheme};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::extract::{Query, Topic};
use crate::owner::OwnTopic;
use crate::{Api, Facade};

pub(crate) const LISTENER_HEADER: &str = "x-pulsar-listenername";

pub(crate) fn routes() -> Routes<Api> {
    const TOPIC: &str = "/lookup/v2/topic/{domain}/{tenant}/{namespace}/{topic}";
    Routes::new().route(TOPIC, get(look_up), Who::User).route(
        &format!("{TOPIC}/bundle"),
        get(bundle),
        Who::User,
    )
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LookupQuery {
    listener_name: String,
}

/// This answer cannot steer. Where shards have no ports of their own, the broker relays.
async fn look_up(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Query(query): Query<LookupQuery>,
    headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let in_header = headers
        .get(LISTENER_HEADER)
        .is_some_and(|name| !name.is_empty());
    if in_header || !query.listener_name.is_empty() {
        return Err(BrokerError::Unsupported("named listeners").into());
    }
    if !names_coordinators(&topic) {
        api.broker.check_namespace(topic.namespace()).await?;
    }
    let (host, ports, http_ports) = own_address(&api, &headers, api.broker.shard_ports(&topic))?;
    // The C++ client insists on finding every field.
    let pulsar = |scheme| ports.pulsar_url(scheme, &host).unwrap_or_default();
    let http = |scheme| http_ports.http_url(scheme, &host).unwrap_or_default();
    Ok(Json(json!({
        "brokerUrl": pulsar(Scheme::Plain),
        "nativeUrl": pulsar(Scheme::Plain),
        "httpUrl": http(Scheme::Plain),
        "brokerUrlTls": pulsar(Scheme::Tls),
        "httpUrlTls": http(Scheme::Tls),
    })))
}

/// The host, the binary protocol's ports and HTTP's by which this client reaches this broker. A
/// proxy's client gets the proxy's.
pub(crate) fn own_address(
    api: &Api,
    headers: &HeaderMap,
    shard_ports: Option<Ports>,
) -> Result<(String, Ports, Ports), ApiError> {
    if let Some(proxy) = Facade::in_front(headers) {
        let host = proxy.host.map_or_else(|| dialled_host(headers), Ok)?;
        return Ok((host, proxy.ports, proxy.http_ports));
    }
    let ports = shard_ports.unwrap_or(api.broker.identity().ports());
    Ok((own_host(api, headers)?, ports, http_ports(api)))
}

pub(crate) fn http_ports(api: &Api) -> Ports {
    Ports {
        first: api.http_port,
        tls: api.broker.identity().https_port,
    }
}

async fn bundle(State(api): State<Api>, Topic(topic): Topic) -> Result<String, ApiError> {
    let bundles = api.broker.bundles(topic.namespace()).await?;
    let range = bundles
        .into_iter()
        .find(|(range, _)| range.contains(&topic));
    Ok(range.expect("bundles cover every hash").0.to_string())
}

/// This broker's host, as it stands in a URL.
pub(crate) fn own_host(api: &Api, headers: &HeaderMap) -> Result<String, ApiError> {
    let identity = api.broker.identity();
    let host = match (&identity.advertise, identity.address.ip()) {
        (Some(host), _) => host.clone(),
        // Nobody can dial "every address", but this client has just reached us by some name.
        (None, ip) if ip.is_unspecified() => dialled_host(headers)?,
        (None, ip) => ip.to_string(),
    };
    Ok(if host.parse::<Ipv6Addr>().is_ok() {
        format!("[{host}]")
    } else {
        host
    })
}

fn dialled_host(headers: &HeaderMap) -> Result<String, ApiError> {
    let authority = crate::extract::authority(headers);
    let missing = || {
        ApiError::new(
            StatusCode::BAD_REQUEST,
            "The request has no valid Host header",
        )
    };
    Ok(authority.ok_or_else(missing)?.host().to_owned())
}
