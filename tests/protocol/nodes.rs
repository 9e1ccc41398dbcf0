//! A node of a simulated cluster.

use std::time::Duration;

use geminga::config::Roles;
use geminga::node::{self, Store};
use geminga_broker::BrokerHandle;
use geminga_coord::simulated::Simulated;
use geminga_ledger_client::{Config, Quorum};
use geminga_netproto::peer::Transport;
use geminga_shard::Shards;
use geminga_shard::sim::{Host, Process};

use crate::harness::options;

pub fn node_options(cluster: &str, name: &str, host: Host, roles: Roles) -> node::Options {
    let mut base = options();
    base.bind.set_ip(host.ip());
    base.cluster_name = cluster.into();
    node::Options {
        base,
        roles,
        host: name.to_owned(),
        peer_port: 3181,
        http_port: 8080,
        shard_port_base: None,
        rack: "rack".into(),
        transport: Transport::Tcp,
        lease: Duration::from_secs(3),
        ledgers: Config::new(Quorum::new(1, 1, 1).unwrap()),
        repair: Default::default(),
    }
}

/// `nodeINDEX`. The first has the only bookie.
pub async fn start_node(cluster: &str, index: usize, store: &Simulated) -> (Process, BrokerHandle) {
    let roles = Roles {
        broker: true,
        bookie: index == 0,
        coord: false,
        proxy: false,
    };
    let (process, broker) = start_with(cluster, &format!("node{index}"), roles, store).await;
    (process, broker.unwrap())
}

pub async fn start_with(
    cluster: &str,
    name: &str,
    roles: Roles,
    store: &Simulated,
) -> (Process, Option<BrokerHandle>) {
    let host = Host::new(name);
    let options = node_options(cluster, name, host, roles);
    let (process, store) = (host.start(), Store::At(store.another_route().metadata()));
    let (started, broker) = futures::channel::oneshot::channel();
    process.spawn(async move {
        let node = node::start(Shards::simulated(2), options, store)
            .await
            .unwrap();
        drop(started.send(node.broker.clone()));
        panic!("{}", node.failed().await);
    });
    (process, broker.await.unwrap())
}
