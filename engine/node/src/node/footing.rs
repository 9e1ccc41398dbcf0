//! What a node has before its broker and bookie start, and until they have stopped: the peer port,
//! its way to the metadata store, and any member of that store.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Error, Result};
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_coord::{Metadata, Session, record, served};
use geminga_netproto::peer::{Connection, Desk, Dialer, Identity, Service, Transport};
use geminga_raft::{Group, Settings, StoreFile, Tuning};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, Shards, spawn, time};

use super::peer_port::PeerPort;
use super::{HAND_OVER_TIME_MAX, Options};

/// For the connections of the metadata store, which pace themselves.
pub(crate) const CONTROL_BYTES: usize = 8 << 20;

/// A node that is stopping has a key here, under its lease.
const STOPPING_PREFIX: &str = "/stopping/";
const STOPPING_VERSION: u16 = 1;
const STOPPING_CHECK_EVERY: Duration = Duration::from_millis(20);
const STOPPING_CHECK_TIME_MAX: Duration = Duration::from_millis(500);

/// Where the cluster's metadata is.
pub enum Store {
    /// In a store of another kind.
    At(Metadata),
    /// With the nodes that have the coord role.
    Coord {
        /// Those that `--metadata` names.
        seeds: Vec<String>,
        /// If this node has the role.
        file: Option<Box<StoreFile>>,
    },
}

/// It stays on the executor that laid it.
#[derive(Clone)]
pub struct Footing {
    /// If the store is the coord role's.
    pub client: Option<served::Client>,
    /// If this node has that role.
    pub member: Option<Group>,
    pub(super) metadata: Metadata,
    pub(super) port: PeerPort,
    /// It has no cluster id, which only the store can tell.
    pub(super) identity: Identity,
    pub(super) options: Options,
    pub(super) shards: Shards,
    closed: Stop,
}

impl Footing {
    /// It waits for no other node.
    pub async fn lay(shards: Shards, options: Options, store: Store) -> Result<Self> {
        let (closed, pool) = (Stop::new(), BufferPool::new(Budget::new(CONTROL_BYTES)));
        let identity = Identity {
            cluster_name: options.base.cluster_name.clone(),
            cluster_id: None,
        };
        let (metadata, client, member) = match store {
            Store::At(metadata) => (metadata, None, None),
            Store::Coord { mut seeds, file } => {
                let dialer = Dialer::new(identity.clone(), options.transport.clone(), pool.clone());
                let member = match file {
                    Some(file) => Some(start_member(*file, &options, &seeds, &dialer).await?),
                    None => None,
                };
                // Those that `--metadata` names may all have left, and this member knows the rest.
                seeds.extend(member.is_some().then(|| options.member_address()));
                let (client, driver) = served::connect(dialer, seeds, closed.clone());
                spawn(driver);
                (client.metadata(), Some(client), member)
            }
        };
        let desk = Rc::new(Coord {
            member: member.clone(),
            pool,
            stop: closed.clone(),
        });
        let port = PeerPort::open(&shards, &options, identity.clone(), desk, closed.clone())?;
        Ok(Self {
            client,
            member,
            metadata,
            port,
            identity,
            options,
            shards,
            closed,
        })
    }

    /// Resolves if the coord role can go on no longer.
    pub async fn failed(&self) -> String {
        match &self.member {
            Some(member) => member.failed().await,
            None => std::future::pending().await,
        }
    }

    /// Asks members and bookies that stop meanwhile to serve this node until its `session` ends.
    /// Should the members be gone already, the node does not wait for them.
    pub(super) async fn announce_stop(&self, session: &Session) {
        if let Some(client) = &self.client {
            let (host, port) = (&self.options.host, self.port.address.port());
            session.publish(
                format!("{STOPPING_PREFIX}{host}:{port}"),
                record::seal(STOPPING_VERSION, &[]),
            );
            client.hurry();
        }
        if let Some(member) = &self.member {
            member.hand_over().await;
        }
    }

    /// When a whole cluster is stopped at once, its store and bookies last until every topic is closed.
    pub(super) async fn outlast_stopping_nodes(&self) {
        let is_needed = async || {
            let stopping = self.metadata.list(STOPPING_PREFIX, None, 1);
            let stopping = time::timeout(STOPPING_CHECK_TIME_MAX, stopping).await;
            matches!(stopping, Ok(Ok(nodes)) if !nodes.is_empty())
        };
        let deadline = time::now() + HAND_OVER_TIME_MAX;
        let serves = self.client.is_some() && (self.member.is_some() || self.options.roles.bookie);
        while serves && time::now() < deadline && is_needed().await {
            time::sleep(STOPPING_CHECK_EVERY).await;
        }
    }

    /// Passes on the leadership, if this node has it, and closes the store and the port.
    pub async fn close(&self) {
        if let Some(member) = &self.member {
            member.stop().await;
        }
        self.closed.stop();
    }
}

impl Options {
    fn member_address(&self) -> String {
        format!("{}:{}", self.host, self.peer_port)
    }
}

async fn start_member(
    file: StoreFile,
    options: &Options,
    seeds: &[String],
    dialer: &Dialer,
) -> Result<Group> {
    let tuning = match options.transport {
        // The others learn only from its silence that their connection to this address is dead.
        Transport::Quic(_) => Tuning {
            lone_wait: Duration::from_secs(4),
        },
        Transport::Tcp | Transport::Tls(_) => Tuning::default(),
    };
    let settings = Settings {
        own_address: options.member_address(),
        seeds: seeds.to_vec(),
        dialer: dialer.clone(),
        tuning,
    };
    Group::start(file, settings).await.map_err(Error::msg)
}

/// The services of the coord role.
struct Coord {
    member: Option<Group>,
    pool: BufferPool,
    stop: Stop,
}

impl Desk for Coord {
    fn pool(&self) -> &BufferPool {
        &self.pool
    }

    fn serves(&self, service: &Service) -> bool {
        self.member.is_some() && matches!(service, Service::Coord | Service::Raft)
    }

    fn serve(&self, service: Service, connection: Connection) -> LocalBoxFuture<'static, ()> {
        let member = self.member.as_ref().expect("only a member admits it");
        match service {
            Service::Raft => member.serve_peer(connection),
            _ => served::serve(member.replica(), connection, self.stop.clone()).boxed_local(),
        }
    }
}
