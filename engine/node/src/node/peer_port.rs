//! The services behind a node's peer port.
//!
//! The port is open for the whole of the node's life, since the metadata store may need this node
//! before it can start its other roles, and while they stop.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_bookie::BookieId;
use geminga_broker::BrokerHandle;
use geminga_ledger_client::serve_bookie;
use geminga_netproto::peer::{self, Acceptor, Connection, Desk, Identity, Server, Service};
use geminga_shard::sync::Stop;
use geminga_shard::{BufferPool, ShardId, Shards};

use super::{Options, Site, shard};

#[derive(Clone)]
pub(super) struct PeerPort {
    pub address: SocketAddr,
    /// For each shard, what other nodes send to it and read from it.
    pub pools: Vec<BufferPool>,
    services: Arc<Services>,
}

/// What the shards serve, once they do.
#[derive(Default)]
struct Services(OnceLock<Started>);

struct Started {
    site: Site,
    bookie: Option<BookieId>,
    broker: Option<BrokerHandle>,
}

impl PeerPort {
    /// `desk` is what the calling executor serves itself.
    pub fn open(
        shards: &Shards,
        options: &Options,
        identity: Identity,
        desk: Rc<dyn Desk>,
        stop: Stop,
    ) -> std::io::Result<Self> {
        let sixteenths = shard::peer_sixteenths(options.roles).max(1);
        let pool = |_| options.base.pool(sixteenths, shards.count());
        let pools: Vec<_> = (0..shards.count()).map(pool).collect();
        let services = Arc::new(Services::default());
        let server = Server {
            identity,
            transport: options.transport.clone(),
            shards: shards.clone(),
            pools: pools.clone(),
            acceptor: services.clone(),
        };
        let address = SocketAddr::new(options.base.bind.ip(), options.peer_port);
        Ok(Self {
            address: peer::listen_apart(address, server, desk, stop)?.local_addr(),
            pools,
            services,
        })
    }

    pub fn admit(&self, site: Site, bookie: Option<BookieId>, broker: Option<BrokerHandle>) {
        self.services.0.get_or_init(|| Started {
            site,
            bookie,
            broker,
        });
    }
}

impl Acceptor for Services {
    fn shard_for(&self, service: &Service) -> Result<ShardId, String> {
        let lacks = |role| format!("this node does not have the {role} role");
        if let Service::Coord | Service::Raft = service {
            return Err(lacks("coord"));
        }
        let started = self.0.get().ok_or("this node is still starting")?;
        if started.site.stopping.is_stopped() {
            return Err("this node is stopping".to_owned());
        }
        let shards = started.site.shards.count();
        match (service, started.bookie) {
            (Service::Broker { slot } | Service::Proxied { slot }, _) => match started.broker {
                Some(_) => Ok(slot.shard(shards)),
                None => Err(lacks("broker")),
            },
            (_, Some(bookie)) => service.bookie_shard(bookie.0, shards),
            (_, None) => Err(lacks("bookie")),
        }
    }

    fn serve(&self, service: Service, connection: Connection) -> LocalBoxFuture<'static, ()> {
        let Started { site, broker, .. } = self.0.get().expect("nothing is admitted before");
        let Service::Bookie { slot, .. } = service else {
            let broker = broker.clone().expect("only a broker admits it");
            return match service {
                Service::Proxied { slot } => {
                    let channel = connection.into_channel().into_portable();
                    let shard = slot.shard(site.shards.count());
                    broker.serve_proxied(shard, channel).boxed_local()
                }
                _ => broker.serve_peer(connection).boxed_local(),
            };
        };
        let shard = slot.shard(site.shards.count());
        let (pool, stop) = (
            site.peer_pools[usize::from(shard.0)].clone(),
            site.stopping.clone(),
        );
        let keeper = site.keepers.get(shard);
        async move {
            if let Some(keeper) = keeper {
                serve_bookie(keeper.bookie.clone(), connection, pool, stop).await;
            }
        }
        .boxed_local()
    }

    fn cluster_id(&self) -> Option<u128> {
        self.0.get()?.site.identity.cluster_id
    }
}
