//! The services behind a node's peer port.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Result;
use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_bookie::BookieId;
use geminga_broker::BrokerHandle;
use geminga_coord::served;
use geminga_ledger_client::serve_bookie;
use geminga_netproto::peer::{self, Acceptor, Connection, Server, Service};
use geminga_shard::{BufferPool, ShardId};

use super::Site;

struct Services {
    site: Site,
    bookie: Option<BookieId>,
    broker: Option<BrokerHandle>,
    pools: Vec<BufferPool>,
}

impl Acceptor for Services {
    fn shard_for(&self, service: &Service) -> Result<ShardId, String> {
        let lacks = |role| format!("this node does not have the {role} role");
        match (service, self.bookie) {
            (Service::Coord, _) if self.site.options.roles.coord => Ok(ShardId(0)),
            (Service::Broker { slot }, _) if self.broker.is_some() => {
                Ok(slot.shard(self.pools.len()))
            }
            (_, Some(bookie)) => service.bookie_shard(bookie.0, self.pools.len()),
            (Service::Bookie { .. }, None) => Err(lacks("bookie")),
            (Service::Broker { .. }, None) => Err(lacks("broker")),
            (Service::Coord | Service::Raft, None) => Err(lacks("coord")),
        }
    }

    fn serve(&self, service: Service, connection: Connection) -> LocalBoxFuture<'static, ()> {
        let site = &self.site;
        let slot = match service {
            Service::Bookie { slot, .. } => slot,
            Service::Broker { .. } => {
                let broker = self.broker.clone().expect("only a broker admits it");
                return broker.serve_peer(connection).boxed_local();
            }
            Service::Coord | Service::Raft => {
                let (metadata, stop) = (site.metadata.clone(), site.stopped.clone());
                return served::serve(metadata, connection, stop).boxed_local();
            }
        };
        let shard = slot.shard(self.pools.len());
        let (pool, stop) = (
            self.pools[usize::from(shard.0)].clone(),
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
}

impl Site {
    pub(super) async fn open_peer_port(
        &self,
        bookie: Option<BookieId>,
        broker: Option<BrokerHandle>,
    ) -> Result<SocketAddr> {
        let options = &self.options;
        let pools = self.peer_pools.clone();
        let server = Server {
            identity: self.identity.clone(),
            transport: options.transport.clone(),
            shards: self.shards.clone(),
            pools: pools.clone(),
            acceptor: Arc::new(Services {
                site: self.clone(),
                bookie,
                broker,
                pools,
            }),
        };
        let (address, stop) = (
            SocketAddr::new(options.base.bind.ip(), options.peer_port),
            self.stopping.clone(),
        );
        let listen = async move || {
            peer::listen(address, server, stop)
                .await
                .map(|it| it.local_addr())
        };
        Ok(self.shards.spawn_on(ShardId(0), listen).await?)
    }
}
