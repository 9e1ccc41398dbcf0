//! Nodes that stop together, and with them the store that they need in order to stop.

use std::time::Duration;

use bytes::Bytes;
use futures::future::{join, join_all};
use geminga::config::Roles;
use geminga::node::{self, Node, Store};
use geminga_coord::{Metadata, SimulatedFile, Txn, served};
use geminga_netproto::peer::{Dialer, Identity, Transport};
use geminga_raft::StoreFile;
use geminga_shard::sim::{self, Host, Process};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, Shards, spawn, time};

use crate::nodes::node_options;

const SECOND: Duration = Duration::from_secs(1);

/// Three nodes with every role, and a client of their store.
async fn start() -> (Vec<(Process, Node)>, Metadata) {
    let names = ["node0", "node1", "node2"];
    let seeds = Vec::from(names.map(|name| format!("{name}:3181")));
    let starts = names.map(|name| {
        let (host, seeds) = (Host::new(name), seeds.clone());
        let (process, options) = (host.start(), node_options("test", name, host, Roles::ALL));
        process.spawn(async move {
            let file = StoreFile::simulated(&SimulatedFile::default()).unwrap();
            let file = Some(Box::new(file));
            let starting = node::start(Shards::simulated(1), options, Store::Coord { seeds, file });
            (process, starting.await.unwrap())
        })
    });
    let identity = Identity {
        cluster_name: "test".to_owned(),
        cluster_id: None,
    };
    let dialer = Dialer::new(
        identity,
        Transport::Tcp,
        BufferPool::new(Budget::new(8 << 20)),
    );
    let (client, driver) = served::connect(dialer, seeds, Stop::new());
    spawn(driver);
    (join_all(starts).await, client.metadata())
}

async fn stop((process, node): (Process, Node)) {
    process.spawn(node.stop()).await;
    process.kill();
}

fn put(key: &str) -> Txn {
    Txn::new().put(key, Bytes::new())
}

#[test]
fn members_that_stop_serve_on_until_no_other_node_is_stopping() {
    for seed in sim::seeds(2) {
        sim::run(seed, async {
            let (nodes, store) = start().await;
            let lease = store.grant(60 * SECOND).await.unwrap();
            let slow = Txn::new().put_leased("/stopping/slow:3181", Bytes::new(), lease.id);
            store.settle(slow).await.unwrap();
            let dawdle = async {
                time::sleep(5 * SECOND).await;
                assert_eq!(store.list_all("/members/").await, Ok(Vec::new()));
                store.settle(put("/late")).await.unwrap();
                store.revoke(lease.id).await.unwrap();
                time::now()
            };
            let (_, released) = join(join_all(nodes.into_iter().map(stop)), dawdle).await;
            assert!(released.elapsed() < SECOND, "{:?}", released.elapsed());
        });
    }
}

#[test]
fn nodes_stop_promptly_one_after_another_though_the_last_has_no_quorum() {
    for seed in sim::seeds(2) {
        sim::run(seed, async {
            for node in start().await.0 {
                let began = time::now();
                stop(node).await;
                assert!(began.elapsed() < 2 * SECOND, "{:?}", began.elapsed());
            }
        });
    }
}
