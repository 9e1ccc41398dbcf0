//! `/metrics`, in Prometheus's text format.
//!
//! A scrape first gathers numbers from the shards, and then streams them as text, so the text is
//! never held whole. `docs/monitoring.md` lists the series.

mod cluster;
mod coord;
mod courtesy;
mod gather;
mod messaging;
mod process;
mod proxy;
mod replication;
mod shards;
mod storage;
mod tenants;
mod text;
mod transactions;
mod websocket;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use documented::DocumentedFields;
use geminga_broker::stats::survey::Detail;
use geminga_coord::Session;
use geminga_shard::{BufferPool, PerShard};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::timeout;
use tracing::debug;

use self::gather::{Gatherer, Snapshot};
pub use self::proxy::ProxyFigures;
pub use self::shards::Probe;
use self::text::{Abandoned, Kind, Labels, Text};
use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::front::Figures;
use crate::{Coordination, Services};

/// Each holds its figures until it ends. It leaves room for a pair of servers and someone's `curl`.
const SCRAPES_MAX: usize = 4;

/// How long a further one waits for its turn.
const SEAT_PATIENCE: Duration = Duration::from_secs(2);

const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The `[metrics]` table of the configuration.
#[derive(Clone, Debug, Default, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The finest series on [`/metrics`](monitoring.md#levels): `namespace`, `topic` (with
    /// subscriptions), `consumer`, or `all` (also producers).
    pub level: Detail,
}

/// What a process has to be measured by, besides its broker and the list of bookies.
pub struct Sources {
    pub cluster_name: String,
    /// As on the command line, with commas between.
    pub roles: String,
    /// The shards of a node that only keeps metadata have none.
    pub probes: PerShard<Probe>,
    /// Each shard's buffers for other nodes, if it serves any.
    pub peer_pools: Vec<BufferPool>,
    /// In a cluster.
    pub session: Option<Session>,
}

pub(crate) struct Scrapes {
    seats: Arc<Semaphore>,
    /// One gathers at a time, so that several cost a shard no more of its time than one.
    gatherer: Mutex<Gatherer>,
    cluster: Labels,
    roles: String,
    session: Option<Session>,
    coordination: Option<Coordination>,
    websocket: Option<geminga_websocket::Service>,
    proxy: Option<Figures>,
}

impl Scrapes {
    pub fn new(
        services: &Services,
        coordination: Option<Coordination>,
        config: Config,
    ) -> Arc<Self> {
        let cluster = Labels::default().with("cluster", &services.metrics.cluster_name);
        Arc::new(Self {
            seats: Arc::new(Semaphore::new(SCRAPES_MAX)),
            gatherer: Mutex::new(Gatherer::new(services, config.level, cluster.clone())),
            cluster,
            roles: services.metrics.roles.clone(),
            session: services.metrics.session.clone(),
            coordination,
            websocket: (services.websocket.clone()).filter(|_| services.broker.is_some()),
            proxy: services.front.as_ref().map(|it| it.figures.clone()),
        })
    }

    async fn write(&self, mut text: Text, snapshot: &Snapshot) -> Result<(), Abandoned> {
        let (cluster, version) = (&self.cluster, env!("CARGO_PKG_VERSION"));
        let help = "Always 1. The labels give the version and the roles.";
        text.family("geminga_node_info", Kind::Gauge, help);
        let node = cluster.with("version", version).with("roles", &self.roles);
        text.sample(&node, 1.0);
        if let Some(process) = &snapshot.process {
            process.write(&mut text, cluster);
        }
        shards::write(&mut text, cluster, &snapshot.shards);
        if let Some(storage) = &snapshot.storage {
            storage.write(&mut text, cluster);
        }
        if let Some(view) = &snapshot.cluster {
            view.write(&mut text, cluster);
        }
        if let Some(session) = &self.session {
            let help = "Times that this node's lease ran out, so that it was taken for dead.";
            text.family("geminga_metadata_leases_lost_total", Kind::Counter, help);
            text.sample(cluster, session.leases_lost() as f64);
        }
        if let Some(vitals) = (self.coordination.as_ref()).and_then(|it| it.member.as_ref()) {
            coord::write(&mut text, cluster, &vitals());
        }
        if let Some(service) = &self.websocket {
            text.singles(websocket::FAMILIES, cluster, &service.figures());
        }
        if let Some(figures) = &self.proxy {
            text.singles(proxy::FAMILIES, cluster, &figures());
        }
        if let Some(messaging) = &snapshot.messaging {
            tenants::write(&mut text, cluster, &messaging.namespaces).await?;
            messaging.write(&mut text, cluster).await?;
            let readings = snapshot.shards.iter().filter_map(|shard| shard.broker);
            transactions::write_coordinators(
                &mut text,
                cluster,
                readings.map(|it| it.coordinators),
            );
        }
        text.finish().await
    }
}

pub(crate) fn routes() -> Routes<Arc<Scrapes>> {
    Routes::new()
        .route("/metrics", get(scrape), Who::Metrics)
        .route("/metrics/", get(scrape), Who::Metrics)
}

async fn scrape(State(scrapes): State<Arc<Scrapes>>) -> Response {
    let seat = timeout(SEAT_PATIENCE, scrapes.seats.clone().acquire_owned());
    let Ok(Ok(seat)) = seat.await else {
        let reason = format!("{SCRAPES_MAX} scrapes are under way; try again when one has ended");
        let error = ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason);
        return ([(header::RETRY_AFTER, "5")], error).into_response();
    };
    let (text, body) = Text::new();
    // A task of its own, since counts that a shard has handed over must not go with the request.
    tokio::spawn(async move {
        let snapshot = scrapes.gatherer.lock().await.gather().await;
        if scrapes.write(text, &snapshot).await.is_err() {
            debug!("a scrape was not read to its end");
        }
        snapshot.free().await;
        drop(seat);
    });
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], body).into_response()
}

#[cfg(test)]
mod tests {
    use geminga_shard::{ShardId, Shards, ShardsConfig, allowed_cpus};

    use super::*;

    #[tokio::test]
    async fn a_scrape_reports_a_shard_that_hangs_and_does_not_hang_with_it() {
        let config = ShardsConfig {
            cpus: vec![allowed_cpus()[0]; 2],
            io_memory_bytes: 0,
        };
        let shards = Shards::start(config).unwrap();
        let services = Services {
            broker: None,
            bookies: None,
            is_bookie: false,
            front: None,
            websocket: None,
            metrics: Box::new(Sources {
                cluster_name: "a\nb".into(),
                roles: "coord".into(),
                probes: PerShard::new(shards.clone()),
                peer_pools: Vec::new(),
                session: None,
            }),
        };
        let (release, held) = std::sync::mpsc::channel::<()>();
        shards.spawn_on(ShardId(1), async move || held.recv());
        let answer = scrape(State(Scrapes::new(&services, None, Config::default()))).await;
        let body = axum::body::to_bytes(answer.into_body(), usize::MAX).await;
        drop(release);
        let text = String::from_utf8(body.unwrap().into()).unwrap();
        let value = |name: &str, shard: u16| {
            let series = format!(r#"geminga_shard_{name}{{cluster="a\nb",shard="{shard}"}} "#);
            let value = text.lines().find_map(|line| line.strip_prefix(&series));
            value.unwrap().parse::<f64>().unwrap()
        };
        assert_eq!((value("up", 0), value("up", 1)), (1.0, 0.0));
        assert!(value("stalls_total", 1) >= 1.0 && value("stalled_seconds_total", 1) > 0.1);
        shards.join();
    }
}
