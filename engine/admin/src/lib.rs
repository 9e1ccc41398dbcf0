//! The HTTP port: Pulsar's admin, lookup and WebSocket routes, Geminga's own, metrics and the
//! console. Also the [`gateway()`], by which brokers call other clusters.

mod access;
mod bookies;
mod brokers;
mod caught_up;
mod clusters;
mod compaction;
mod console;
mod coord;
mod dial;
mod drain;
mod error;
mod extract;
mod forward;
mod front;
mod gateway;
mod json;
mod ledgers;
mod lookup;
pub mod metrics;
mod namespaces;
mod offload;
mod operations;
mod owner;
mod policies;
mod resource_groups;
mod schemas;
mod server;
mod subscriptions;
mod topics;
mod transactions;
mod websocket;

use axum::extract::{DefaultBodyLimit, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::map_response;
use axum::response::Response;
use axum::routing::get;
use axum::{Extension, Router};
use geminga_auth::Authenticator;
use geminga_broker::BrokerHandle;
use geminga_ledger_client::{Quorum, Roster};
use geminga_shard::PerShard;

use crate::access::{Gate, Routes, Who};
use crate::caught_up::CatchingUp;
pub use crate::coord::{Coordination, Vitals};
pub use crate::dial::dial;
pub use crate::error::ApiError;
pub use crate::front::{Facade, Front};
pub use crate::gateway::gateway;
pub use crate::server::{Offers, serve};

const TENANT: &str = "/admin/v2/tenants/{tenant}";
const NAMESPACE: &str = "/admin/v2/namespaces/{tenant}/{namespace}";
const TOPIC: &str = "/admin/v2/{domain}/{tenant}/{namespace}/{topic}";

/// What a ready process has to offer.
pub struct Services {
    pub broker: Option<BrokerHandle>,
    /// In a cluster: its bookies, and its default quorum.
    pub bookies: Option<(Roster, Quorum)>,
    /// Whether this node is one of those.
    pub is_bookie: bool,
    /// A proxy has this instead of all those.
    pub front: Option<Front>,
    pub metrics: Box<metrics::Sources>,
    /// Only a broker serves it.
    pub websocket: Option<geminga_websocket::Service>,
}

impl Services {
    pub fn standalone(broker: BrokerHandle, probes: PerShard<metrics::Probe>) -> Self {
        Self {
            metrics: Box::new(metrics::Sources {
                cluster_name: broker.identity().cluster_name.clone(),
                roles: "standalone".to_owned(),
                probes,
                peer_pools: Vec::new(),
                session: None,
            }),
            broker: Some(broker),
            bookies: None,
            is_bookie: false,
            websocket: None,
            front: None,
        }
    }

    pub fn proxy(front: Front, metrics: metrics::Sources) -> Self {
        Self {
            broker: None,
            bookies: None,
            is_bookie: false,
            front: Some(front),
            metrics: Box::new(metrics),
            websocket: None,
        }
    }
}

/// What every handler of a broker is given.
#[derive(Clone)]
struct Api {
    broker: BrokerHandle,
    http_port: u16,
}

fn routes(
    services: Services,
    coordination: Option<Coordination>,
    authenticator: Option<Authenticator>,
    metrics: metrics::Config,
    http_port: u16,
) -> Router {
    let scrapes = metrics::Scrapes::new(&services, coordination.clone(), metrics);
    if let Some(front) = services.front {
        return front::routes(front, scrapes, authenticator);
    }
    let node = console::Node::new(&services, http_port);
    let client = coordination.as_ref().map(|it| it.client.clone());
    let own_roster = services.bookies.clone().filter(|_| services.is_bookie);
    let catching_up = CatchingUp::new(coordination.clone(), own_roster.map(|(roster, _)| roster));
    let sessions = services.broker.clone().zip(services.websocket);
    let sessions = sessions.map(|(broker, service)| websocket::Sessions { broker, service });
    let api = services.broker.map(|broker| Api { broker, http_port });
    let gate = Gate {
        authenticator,
        broker: api.as_ref().map(|api| api.broker.clone()),
    };
    let router = match api {
        Some(api) => broker_routes().into_router(api).fallback(unsupported),
        None => Router::new().fallback(no_broker),
    };
    router
        .merge(match services.bookies {
            Some(state) => {
                (bookies::routes().into_router(state)).merge(coord::routes().into_router(client))
            }
            None => bookies::routes_when_standalone().into_router(()),
        })
        .merge(sessions.map_or_else(Router::new, |it| websocket::routes().into_router(it)))
        .merge(caught_up::routes().into_router(catching_up))
        .merge(metrics::routes().into_router(scrapes))
        .merge(console::node_routes().into_router(node))
        .merge(node_routes().into_router(coordination))
        .method_not_allowed_fallback(unsupported)
        .layer(DefaultBodyLimit::max(extract::BODY_BYTES_MAX))
        .layer(Extension(gate))
}

/// The pattern of every route that a node with all the roles has.
pub fn paths() -> Vec<String> {
    let (broker, bookies) = (broker_routes(), bookies::routes());
    [
        broker.into_paths(),
        bookies.into_paths(),
        caught_up::routes().into_paths(),
        coord::routes().into_paths(),
        metrics::routes().into_paths(),
        console::node_routes().into_paths(),
        node_routes().into_paths(),
        websocket::routes().into_paths(),
    ]
    .concat()
}

fn node_routes() -> Routes<Option<Coordination>> {
    Routes::new().route("/status.html", get(readiness), Who::Anyone)
}

/// A member without its vote does not yet serve its role. This does not follow the quorum: open
/// ledgers take messages without one.
async fn readiness(
    State(coordination): State<Option<Coordination>>,
) -> Result<&'static str, ApiError> {
    let reason = "This node's coord role has no vote yet; see `geminga admin coord status`";
    match coordination.is_some_and(|it| it.is_joining()) {
        true => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)),
        false => Ok("OK"),
    }
}

/// A node starts only once its store has a quorum, so it must be able to say why there is none.
/// A connection keeps the routes that it began with, so these close it.
fn routes_while_starting(
    coordination: Option<Coordination>,
    authenticator: Option<Authenticator>,
) -> Router {
    let starting =
        async || ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "The server is starting");
    let close = async |answer: Response| ([(header::CONNECTION, "close")], answer);
    let gate = Gate {
        authenticator,
        broker: None,
    };
    let router = match coordination {
        Some(coordination) => coord::routes().into_router(Some(coordination.client)),
        None => Router::new(),
    };
    router
        .fallback(starting)
        .method_not_allowed_fallback(unsupported)
        .layer(Extension(gate))
        .layer(map_response(close))
}

fn broker_routes() -> Routes<Api> {
    Routes::new()
        .merge(brokers::routes())
        .merge(clusters::routes())
        .merge(console::broker_routes())
        .merge(lookup::routes())
        .merge(policies::routes())
        .merge(topics::routes())
        .merge(compaction::routes())
        .merge(offload::routes())
        .merge(operations::routes())
        .merge(resource_groups::routes())
        .merge(schemas::routes())
        .merge(subscriptions::routes())
        .merge(transactions::routes())
        .merge(namespaces::routes())
}

/// Not 404, which Pulsar's tools take to mean that the topic or policy does not exist.
async fn unsupported(method: Method, uri: Uri) -> ApiError {
    ApiError::unsupported(&method, uri.path())
}

async fn no_broker() -> ApiError {
    let reason = "This node does not have the broker role; ask one that has";
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, reason)
}
