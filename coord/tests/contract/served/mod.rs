//! The store of the coord role: real groups, asked through the real client.

mod busy;
mod connection;
mod faults;
mod following;
mod rig;

use std::time::Duration;

use futures::future::{join_all, select};
use geminga_raft::{Limits, StoreFile};
use geminga_shard::sim::{self, Host};
use geminga_shard::{Shards, ShardsConfig, random, spawn, time};

use self::rig::{Nodes, Port, SECOND};
use crate::contract;

/// Runs `test` on a group of `size` that has a leader.
fn simulate(seeds: u64, size: usize, test: impl AsyncFn(Nodes)) {
    for seed in sim::seeds(seeds) {
        sim::run(seed, async {
            test(Nodes::form(size, Limits::default()).await).await;
        });
    }
}

#[test]
fn a_group_of_one_keeps_the_contract() {
    simulate(1, 1, async |nodes| {
        contract(nodes.client().metadata()).await
    });
}

#[test]
fn a_group_of_three_keeps_the_contract_while_its_leaders_change() {
    simulate(1, 3, async |nodes| {
        // Slow at first, or much of the contract would be over before the first fault.
        for node in &nodes.0 {
            node.host.delay(Host::current(), Duration::from_millis(20));
        }
        // Some seeds have socket buffers so small that the largest pages would never get through.
        spawn(async {
            time::sleep(2 * SECOND).await;
            sim::heal_network();
        });
        let unrest = async {
            for round in 0.. {
                // Leaders must last a second or two for a lease to run out at all.
                if round >= 6 {
                    time::sleep(2 * SECOND).await;
                }
                for _ in 0..3 {
                    time::sleep(Duration::from_millis(random::below(300))).await;
                    Host::current().reset_connections();
                }
                let leader = nodes.leader().await;
                match random::below(2) {
                    0 => leader.kill(),
                    _ => leader.stop().await,
                }
                time::sleep(SECOND / 4).await;
                leader.start().await;
            }
        };
        let checking = contract(nodes.client().metadata());
        select(Box::pin(checking), Box::pin(unrest)).await;
        let term = nodes.leader().await.report().term;
        assert!(term >= 6, "there were only {term} terms");
    });
}

#[test]
fn a_group_of_three_keeps_the_contract_on_real_files_and_sockets() {
    let dir = tempfile::tempdir().unwrap();
    let config = ShardsConfig {
        cpus: geminga_shard::allowed_cpus()[..1].to_vec(),
        io_memory_bytes: 1 << 20,
    };
    let shards = Shards::start(config).unwrap();
    let run = async {
        let ports = [(); 3].map(|()| Port::open("127.0.0.1:0".parse().unwrap(), shards.clone()));
        let seeds = Vec::from_iter(ports.iter().map(|(_, address)| address.to_string()));
        for ((port, address), own) in ports.iter().zip(&seeds) {
            let file = StoreFile::open(dir.path().join(address.port().to_string())).unwrap();
            port.seat(rig::start_member(file, own.clone(), seeds.clone()).await);
        }
        let store = rig::client("test", seeds).metadata();
        // A busy machine may take longer to form the group than one request waits.
        let formed = async { while store.get("/a").await.is_err() {} };
        time::timeout(60 * SECOND, formed).await.unwrap();
        contract(store).await;
        join_all(ports.iter().map(|(port, _)| port.stop())).await;
    };
    geminga_shard::block_on(run).unwrap();
    shards.join();
}
