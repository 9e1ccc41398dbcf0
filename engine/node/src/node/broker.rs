//! Starting the broker role, on either side of the start of its shards.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use futures::channel::oneshot;
use geminga_broker::{BrokerError, BrokerHandle, BrokerSeed, Cluster, Identity, Member};
use geminga_shard::net::Listener;
use geminga_shard::{ShardId, spawn};

use super::{Site, patiently};
use crate::wiring::cannot_listen;

/// A broker whose port is open, and not yet accepting.
pub(super) struct Planned {
    handle: BrokerHandle,
    accept: oneshot::Sender<BrokerHandle>,
}

impl Site {
    pub(super) async fn plan_broker(&self) -> Result<(Planned, Vec<BrokerSeed>)> {
        let (options, shards) = (&self.options, self.shards.count());
        let (bind, host) = (options.base.bind, &options.host);
        let (accept, may_accept) = oneshot::channel::<BrokerHandle>();
        let listening = self.shards.spawn_on(ShardId(0), async move || {
            let listener = Listener::bind(bind)?;
            let address = listener.local_addr();
            spawn(async {
                if let Ok(handle) = may_accept.await {
                    handle.accept(listener).await;
                }
            });
            Ok(address)
        });
        let address = listening
            .await
            .map_err(|error| cannot_listen(bind, "--port", error))?;

        let own = Member::new(
            &format!("{host}:{}", address.port()),
            &format!("{host}:{}", options.http_port),
            shards,
        );
        let cluster = Cluster::new(self.metadata.clone(), self.session.clone(), own);
        spawn(cluster.clone().follow(self.stopped.clone()));
        let identity = Identity {
            cluster_name: options.base.cluster_name.clone(),
            address,
            advertise: Some(host.clone()),
            cluster: Some(cluster),
            authenticator: options.base.authenticator.clone(),
        };
        let (handle, seeds) = BrokerHandle::new(identity, &options.base.broker, shards);
        Ok((Planned { handle, accept }, seeds))
    }

    pub(super) async fn start_broker(
        &self,
        Planned { handle, accept }: Planned,
    ) -> Result<BrokerHandle> {
        let options = &self.options;
        patiently(async || handle.initialise().await, BrokerError::is_passing).await?;
        for shard in self.shard_ids() {
            let port = options.shard_port_base.map_or(0, |base| base + shard.0);
            let bind = SocketAddr::new(options.base.bind.ip(), port);
            let listening = handle
                .listen_on_shard(shard, bind, options.host.clone())
                .await?;
            listening.map_err(|error| cannot_listen(bind, "--shard-port-base", error))?;
        }
        accept
            .send(handle.clone())
            .ok()
            .context("a shard ended while starting")?;
        patiently(async || handle.join().await, BrokerError::is_passing).await?;
        Ok(handle)
    }
}
