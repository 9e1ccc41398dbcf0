//! The proxy role: one address in front of a cluster.
//!
//! A proxy is a node, and keeps nothing but a mirror of the list of brokers. It has no role of its
//! own at them: it passes on each client's credentials, and the brokers decide what those allow.

mod brokers;
mod http;
mod pulsar;

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use documented::DocumentedFields;
use futures::future::{join, join_all};
use geminga_admin::metrics::ProxyFigures;
use geminga_admin::{Facade, Front};
use geminga_auth::Authenticator;
use geminga_coord::Metadata;
use geminga_netproto::peer::{Identity, Transport};
use geminga_netproto::tls::{Entrance, Ports};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, PerShard, ShardId, Shards, spawn, time};
use serde::{Deserialize, Serialize};

use crate::brokers::Brokers;
use crate::pulsar::Site;

/// How long a stop waits for the HTTP requests that are under way.
const STOP_TIME_MAX: Duration = Duration::from_secs(5);

/// The `[proxy]` table of the configuration.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The most connections to brokers that a proxy holds for Pulsar and WebSocket clients. Each
    /// client's connection has one, or more if it came by an HTTP lookup. The limit on open files
    /// may lower it.
    pub max_connections: NonZeroUsize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            max_connections: const { NonZeroUsize::new(100_000).unwrap() },
        }
    }
}

pub struct Options {
    pub connections_max: usize,
    pub identity: Identity,
    pub transport: Transport,
    /// `None` leaves all checks to the brokers.
    pub authenticator: Option<Authenticator>,
    /// The host that HTTP lookups name, instead of the one that their request was sent to.
    pub advertise: Option<String>,
    pub http_ports: Ports,
    pub is_on_loopback: bool,
    /// How often brokers ping a silent client.
    pub keep_alive: Duration,
}

/// Usable from any thread and any runtime.
#[derive(Clone)]
pub struct Proxy(Arc<Shared>);

struct Shared {
    options: Options,
    ports: Ports,
    brokers: Brokers,
    /// Counted in connections to brokers.
    seats: Budget,
    /// Counted in HTTP requests, until their answers have been passed on. Only a stop waits for it.
    requests: Budget,
    counters: Counters,
    stopping: Stop,
}

#[derive(Default)]
struct Counters {
    refused_connections: AtomicU64,
    received_bytes: AtomicU64,
    sent_bytes: AtomicU64,
    http_requests: AtomicU64,
}

impl Proxy {
    /// Waits for the list of brokers, which the calling executor goes on following, and then has
    /// shard 0 `listen`. There is a pool for each shard.
    pub async fn start<E: Send + 'static>(
        options: Options,
        metadata: Metadata,
        shards: &Shards,
        pools: Vec<BufferPool>,
        listen: impl FnOnce() -> Result<Vec<Entrance>, E> + Send + 'static,
        stopping: Stop,
    ) -> Result<Self, E> {
        let brokers = Brokers::follow(metadata, stopping.clone()).await;
        let sites = PerShard::<Site>::new(shards.clone());
        let open = async move || {
            let entrances = listen()?;
            let shared = Arc::new(Shared {
                ports: Ports::of(&entrances),
                seats: Budget::new(options.connections_max),
                requests: Budget::new(1),
                counters: Counters::default(),
                options,
                brokers,
                stopping,
            });
            let settle = |(shard, pool)| Site::settle(&sites, ShardId(shard), &shared, pool);
            join_all((0..).zip(pools).map(settle)).await;
            for entrance in entrances {
                spawn(pulsar::accept(shared.clone(), sites.clone(), entrance));
            }
            Ok(Self(shared))
        };
        shards.spawn_on(ShardId(0), open).await
    }

    /// Those of Pulsar's protocol.
    pub fn ports(&self) -> Ports {
        self.0.ports
    }

    /// What its HTTP ports serve.
    pub fn front(&self) -> Front {
        let shared = self.0.clone();
        Front {
            forward: http::forward(shared.clone()),
            facade: Facade {
                host: shared.options.advertise.clone(),
                ports: shared.ports,
                http_ports: shared.options.http_ports,
                is_on_loopback: shared.options.is_on_loopback,
            },
            figures: Arc::new(move || shared.figures()),
        }
    }

    /// Call it after the stop. It returns once the clients have had their last answers.
    pub async fn finish(self) {
        let all_free = |budget: &Budget| budget.acquire(budget.limit());
        let ended = join(all_free(&self.0.seats), all_free(&self.0.requests));
        if time::timeout(STOP_TIME_MAX, ended).await.is_err() {
            tracing::warn!("some HTTP requests did not end in time");
        }
    }
}

impl Shared {
    fn figures(&self) -> ProxyFigures {
        let counters = &self.counters;
        ProxyFigures {
            brokers: self.brokers.count(),
            connections: self.seats.used(),
            connections_max: self.seats.limit(),
            refused_connections: counters.refused_connections.load(Relaxed),
            dial_failures: self.brokers.failures(),
            received_bytes: counters.received_bytes.load(Relaxed),
            sent_bytes: counters.sent_bytes.load(Relaxed),
            http_requests: counters.http_requests.load(Relaxed),
        }
    }

    /// After this long without a byte either way, both the client and its broker have vanished.
    fn idle_max(&self) -> Duration {
        (10 * self.options.keep_alive).max(Duration::from_secs(300))
    }

    fn count_bytes(&self, received: u64, sent: u64) {
        self.counters.received_bytes.fetch_add(received, Relaxed);
        self.counters.sent_bytes.fetch_add(sent, Relaxed);
    }

    fn count_refusal(&self) {
        self.counters.refused_connections.fetch_add(1, Relaxed);
    }
}
