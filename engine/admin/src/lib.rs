//! The HTTP port: Pulsar's admin and lookup routes, and Geminga's own for bookies.

mod bookies;
mod brokers;
mod clusters;
mod compaction;
mod error;
mod extract;
mod json;
mod ledgers;
mod lookup;
mod namespaces;
mod operations;
mod owner;
mod policies;
mod schemas;
mod server;
mod subscriptions;
mod topics;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::{Method, StatusCode, Uri, header};
use axum::routing::get;
use geminga_broker::BrokerHandle;
use geminga_ledger_client::{Quorum, Roster};

use crate::error::ApiError;
pub use crate::server::serve;

const TENANT: &str = "/admin/v2/tenants/{tenant}";
const NAMESPACE: &str = "/admin/v2/namespaces/{tenant}/{namespace}";
const TOPIC: &str = "/admin/v2/{domain}/{tenant}/{namespace}/{topic}";

/// What a ready process has to offer.
pub struct Services {
    pub broker: Option<BrokerHandle>,
    /// In a cluster: its bookies, and its default quorum.
    pub bookies: Option<(Roster, Quorum)>,
}

/// What every handler of a broker is given.
#[derive(Clone)]
struct Api {
    broker: BrokerHandle,
    http_port: u16,
}

fn routes(Services { broker, bookies }: Services, http_port: u16) -> Router {
    let router = match broker {
        Some(broker) => broker_routes(Api { broker, http_port }).fallback(unsupported),
        None => Router::new().fallback(no_broker),
    };
    router
        .merge(bookies.map_or_else(bookies::routes_when_standalone, bookies::routes))
        .route("/status.html", get("OK"))
        .method_not_allowed_fallback(unsupported)
        .layer(DefaultBodyLimit::max(extract::BODY_BYTES_MAX))
}

/// A connection keeps the routes that it began with, so these close it.
fn routes_while_starting() -> Router {
    Router::new().fallback(async || {
        let error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "The server is starting");
        ([(header::CONNECTION, "close")], error)
    })
}

fn broker_routes(api: Api) -> Router {
    Router::new()
        .merge(brokers::routes())
        .merge(clusters::routes())
        .merge(lookup::routes())
        .merge(policies::routes())
        .merge(topics::routes())
        .merge(compaction::routes())
        .merge(operations::routes())
        .merge(schemas::routes())
        .merge(subscriptions::routes())
        .merge(namespaces::routes())
        .with_state(api)
}

/// Not 404, which Pulsar's tools take to mean that the topic or policy does not exist.
async fn unsupported(method: Method, uri: Uri) -> ApiError {
    ApiError::unsupported(&method, uri.path())
}

async fn no_broker() -> ApiError {
    let reason = "This node does not have the broker role; ask one that has";
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, reason)
}
