//! Connections that a node makes for its own clients, as a proxy does.

use std::rc::Rc;

use geminga_netproto::tls::PortableChannel;
use geminga_shard::ShardId;
use tracing::debug;

use super::handshake::{Way, greet};
use crate::BrokerHandle;
use crate::broker::Broker;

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
}
