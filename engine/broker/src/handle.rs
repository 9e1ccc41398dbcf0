//! The broker as seen from outside its shards: starting it, reaching a shard, stopping it.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::join_all;
use geminga_auth::Authenticator;
use geminga_netproto::peer::Credentials;
use geminga_netproto::tls::{Entrance, Ports};
use geminga_shard::lane::Lane;
use geminga_shard::mailbox::{self, Sender};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, ShardId, time};

use crate::broker::{Broker, BrokerSeed, Job};
use crate::remote::Gateway;
use crate::{BrokerError, Cluster, Config, TopicName, connection};

/// Jobs are rare and quick to start; senders wait when this many are queued.
const INBOX_JOBS: usize = 256;

/// TLS handshakes in progress, each of which may hold 64 KiB. They also leave three seats in four
/// to clients that have finished theirs.
const HANDSHAKES_MAX: usize = 512;

/// How the broker presents itself to clients.
pub struct Identity {
    pub cluster_name: String,
    /// Where the binary protocol listens: the plain port, unless that is closed.
    pub address: SocketAddr,
    pub tls_port: Option<u16>,
    pub https_port: Option<u16>,
    /// By which brokers know each other, if their nodes have mutual TLS.
    pub node_credentials: Option<Credentials>,
    /// The host to name in HTTP lookups instead of that address.
    pub advertise: Option<String>,
    /// `None` for a lone broker.
    pub cluster: Option<Cluster>,
    /// `None` lets every client do everything.
    pub authenticator: Option<Authenticator>,
    /// The way to other clusters.
    pub gateway: Gateway,
}

impl Identity {
    pub fn ports(&self) -> Ports {
        Ports {
            first: self.address.port(),
            tls: self.tls_port,
        }
    }
}

/// Usable from any thread and any runtime.
#[derive(Clone)]
pub struct BrokerHandle(Arc<Inner>);

struct Inner {
    identity: Identity,
    /// `None` ends the inbox.
    inboxes: Vec<Sender<Option<Job>>>,
    /// Counted in connections.
    connections: Budget,
    role_seats: connection::RoleSeats,
    handshakes: Budget,
    /// In a cluster, the ports that lead straight to each shard.
    shard_ports: Vec<OnceLock<Ports>>,
    draining: Stop,
    disconnecting: Stop,
}

impl BrokerHandle {
    /// Returns the handle, and a seed for each shard to run.
    pub fn new(identity: Identity, config: &Config, shards: usize) -> (Self, Vec<BrokerSeed>) {
        let (inboxes, receivers): (_, Vec<_>) =
            (0..shards).map(|_| mailbox::channel(INBOX_JOBS)).unzip();
        let handle = Self(Arc::new(Inner {
            identity,
            inboxes,
            connections: Budget::new(config.max_connections),
            role_seats: Default::default(),
            handshakes: Budget::new((config.max_connections / 4).clamp(1, HANDSHAKES_MAX)),
            shard_ports: vec![OnceLock::new(); shards],
            draining: Stop::new(),
            disconnecting: Stop::new(),
        }));
        let seeds = (0..).zip(receivers).map(|(shard, inbox)| BrokerSeed {
            shard: ShardId(shard),
            config: config.clone(),
            handle: handle.clone(),
            inbox,
        });
        let seeds = seeds.collect();
        (handle, seeds)
    }

    /// Gives a new cluster its default namespace. Call it once the seeds run.
    pub async fn initialise(&self) -> Result<(), BrokerError> {
        self.call(ShardId(0), async |broker| {
            broker
                .topics
                .catalog
                .initialise(&broker.handle.identity().cluster_name)
                .await
        })
        .await
    }

    /// Accepts clients until the broker stops. It runs on a shard.
    pub async fn accept(self, entrances: Vec<Entrance>) {
        let accept = |entrance| connection::accept(self.clone(), entrance, self.shards());
        join_all(entrances.into_iter().map(accept)).await;
    }

    /// Has a shard of a cluster's broker accept clients on ports of its own, which lookups then name.
    /// Steering through one port is not enough there: clients keep to the address that they dialled.
    pub async fn listen_on_shard<E: Send + 'static>(
        &self,
        shard: ShardId,
        open: impl FnOnce() -> Result<Vec<Entrance>, E> + Send + 'static,
    ) -> Result<Result<(), E>, BrokerError> {
        self.call(shard, async move |broker| {
            Ok(open().map(|entrances| {
                let handle = &broker.handle;
                handle.0.shard_ports[usize::from(shard.0)].get_or_init(|| Ports::of(&entrances));
                for entrance in entrances {
                    let here = std::iter::once(shard);
                    (broker.tasks).spawn(connection::accept(handle.clone(), entrance, here));
                }
            }))
        })
        .await
    }

    /// The ports of the shard that would serve the topic here, if shards have their own.
    pub fn shard_ports(&self, topic: &TopicName) -> Option<Ports> {
        self.0.shard_ports[usize::from(self.owner(topic).0)]
            .get()
            .copied()
    }

    /// Makes a cluster's broker known, so that it is given bundles. Call it once it accepts clients.
    pub async fn join(&self, peer_port: u16) -> Result<(), BrokerError> {
        let Some(cluster) = self.identity().cluster.clone() else {
            return Ok(());
        };
        cluster.join(peer_port).await?;
        self.spawn_on(ShardId(0), async move |broker| {
            Lane::common().enter();
            cluster.attend(&broker.handle).await
        })
        .await;
        Ok(())
    }

    /// Sends the receipts that are due, closes every topic, and then disconnects every client.
    pub async fn stop(&self) {
        self.0.draining.stop();
        let drain = |shard| {
            self.call(shard, async |broker| {
                Lane::common().enter();
                broker.topics.stop().await;
                Ok(())
            })
        };
        join_all(self.shards().map(drain)).await;
        if let Some(cluster) = &self.identity().cluster {
            cluster.leave();
        }
        self.0.disconnecting.stop();
        for inbox in &self.0.inboxes {
            // A broker that never ran has nothing to end.
            let _ = inbox.send(None).await;
        }
    }

    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// Succeeds if every shard answers and can read metadata.
    pub async fn check_health(&self) -> Result<(), BrokerError> {
        let check = |shard| {
            self.call(shard, async |broker| {
                Lane::common().enter();
                if broker.handle.draining().is_stopped() {
                    return Err(BrokerError::STOPPING);
                }
                broker.topics.catalog.is_initialised().await.map(drop)
            })
        };
        join_all(self.shards().map(check))
            .await
            .into_iter()
            .collect()
    }

    pub(crate) fn shards(&self) -> impl ExactSizeIterator<Item = ShardId> + Clone + use<> {
        (0..self.0.inboxes.len() as u16).map(ShardId)
    }

    pub(crate) fn owner(&self, topic: &TopicName) -> ShardId {
        topic.slot().shard(self.0.inboxes.len())
    }

    /// Counted in descriptors.
    pub fn connections(&self) -> &Budget {
        &self.0.connections
    }

    pub(crate) fn role_seats(&self) -> &connection::RoleSeats {
        &self.0.role_seats
    }

    /// Counted in TLS handshakes.
    pub(crate) fn handshakes(&self) -> &Budget {
        &self.0.handshakes
    }

    /// Set first: no new connections, topics or sweeps.
    pub(crate) fn draining(&self) -> &Stop {
        &self.0.draining
    }

    /// Returns false as soon as the broker is stopping.
    pub(crate) async fn rest(&self, period: Duration) -> bool {
        time::timeout(period, self.draining().wait()).await.is_err()
    }

    /// Set once the topics are closed.
    pub(crate) fn disconnecting(&self) -> &Stop {
        &self.0.disconnecting
    }

    /// Starts a task on a shard's broker. If that has stopped, `task` is dropped.
    ///
    /// It begins among the guests, as clients cause most tasks. The broker's own duties leave that lane.
    pub(crate) async fn spawn_on<F: Future<Output = ()> + 'static>(
        &self,
        shard: ShardId,
        task: impl FnOnce(Rc<Broker>) -> F + Send + 'static,
    ) {
        // From its first poll on, or a burst of connections would queue up ahead of the journal.
        let job: Job =
            Box::new(|broker| Lane::guests().host(|| broker.tasks.spawn(task(broker.clone()))));
        let _ = self.0.inboxes[usize::from(shard.0)].send(Some(job)).await;
    }

    pub(crate) async fn call<T: Send + 'static>(
        &self,
        shard: ShardId,
        work: impl AsyncFnOnce(Rc<Broker>) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        let (reply, result) = oneshot::channel();
        // The caller may have given up; the work is done all the same.
        self.spawn_on(shard, |broker| async {
            drop(reply.send(work(broker).await))
        })
        .await;
        result.await.unwrap_or(Err(BrokerError::STOPPING))
    }
}
