//! Connections that a node makes for its own clients, as a proxy does.

use std::rc::Rc;

use geminga_netproto::tls::PortableChannel;
use geminga_shard::{ShardId, net};
use tracing::debug;

use super::handshake::{Way, greet};
use crate::broker::Broker;
use crate::{BrokerError, BrokerHandle, Label};

const UNREACHABLE: BrokerError = BrokerError::NotReady("The topic's broker cannot be reached");
const NO_SOCKET: BrokerError = BrokerError::NotReady("The broker can open no more sockets");

impl BrokerHandle {
    /// Serves Pulsar's protocol, from CONNECT on. The client is authenticated like any other, but
    /// the other end is trusted for its address and certificate. A full broker hangs up.
    pub async fn serve_proxied(self, shard: ShardId, channel: PortableChannel) {
        let Some(seat) = self.connections().try_charge(1) else {
            return debug!("refused a proxy's client: broker.max_connections is reached");
        };
        let greet = move |broker: Rc<Broker>| {
            let channel = channel.bind(&broker.pool);
            greet(broker, channel, seat, Way::Proxy)
        };
        self.spawn_on(shard, greet).await;
    }

    /// A proxied connection to the shard that a lookup on another named, or else to this broker.
    pub async fn tunnel(&self, label: Option<&str>) -> Result<PortableChannel, BrokerError> {
        let label = label.and_then(Label::parse);
        let shard = label.map_or(ShardId(0), |label| label.shard);
        let here = ShardId(shard.0 % self.shards().len() as u16);
        let cluster = self.identity().cluster.as_ref();
        let elsewhere = label
            .zip(cluster)
            .filter(|(label, cluster)| !label.is_of(cluster.own()));
        let Some((label, cluster)) = elsewhere else {
            let pair = net::pair().map_err(|_| NO_SOCKET)?;
            let [near, far] = pair.map(PortableChannel::from);
            self.clone().serve_proxied(here, far).await;
            return Ok(near);
        };
        let member = cluster.members().into_iter().find(|it| label.is_of(it));
        let member = member.ok_or(UNREACHABLE)?;
        self.call(here, async move |broker| {
            let dialer = broker.dialer.as_ref().expect("a cluster's broker has one");
            let dialled = member.dial_for_client(dialer, shard).await;
            dialled.map(|it| it.into_portable()).map_err(|error| {
                debug!(broker = %member.address, "cannot open a tunnel: {error}");
                UNREACHABLE
            })
        })
        .await
    }
}
