//! How a client finds the leader, and what it takes along when that changes.

use std::time::Duration;

use futures::future::join;
use geminga_coord::served::State;
use geminga_coord::{MetadataError, Outcome, Txn};
use geminga_raft::Limits;
use geminga_shard::sim::{self, Host};
use geminga_shard::time;

use super::rig::{Nodes, SECOND, client};
use super::simulate;
use crate::{applied, hint, keys, text};

fn put(key: &str) -> Txn {
    Txn::new().if_absent(key).put(key, text(""))
}

/// A client on a machine of its own, which no fault of the test's host touches.
async fn bystander(nodes: &Nodes) -> geminga_coord::Metadata {
    let (process, seeds) = (Host::new("bystander").start(), nodes.seeds());
    process
        .spawn(async { client("test", seeds).metadata() })
        .await
}

#[test]
fn a_leader_that_dies_freezes_or_is_cut_off_is_left_as_soon_as_there_is_another() {
    simulate(1, 3, async |nodes| {
        // It knows one address, and learns the others there.
        let store = client("test", vec![nodes.0[0].address.clone()]).metadata();
        applied(&store, put("/first")).await;
        for fault in ["killed", "paused", "isolated"] {
            let old = nodes.leader().await;
            let term = old.report().term;
            match fault {
                "killed" => old.kill(),
                "paused" => old.process().unwrap().pause(),
                _ => nodes.isolate(old),
            }
            let succeeded = async {
                let next = || nodes.present_leader().filter(|it| it.report().term > term);
                nodes.eventually(next).await;
                time::now()
            };
            let (_, elected) = join(applied(&store, put(fault)), succeeded).await;
            let lag = elected.elapsed();
            assert!(lag < SECOND / 5, "{fault}: {lag:?}");
            old.start().await;
            old.process().unwrap().resume();
            sim::heal_network();
            time::sleep(3 * SECOND).await;
        }
    });
}

#[test]
fn a_leader_whose_disk_hangs_hands_over_and_no_lease_is_lost() {
    simulate(2, 3, async |nodes| {
        let store = nodes.client().metadata();
        let lease = store.grant(3 * SECOND).await.unwrap();
        let (old, start) = (nodes.leader().await, time::now());
        old.hang_disk(true);
        let renewing = async {
            while start.elapsed() < 12 * SECOND {
                assert_ne!(store.renew(lease).await, Ok(false));
                time::sleep(SECOND).await;
            }
        };
        let writing = async {
            assert!(store.settle(put("/a")).await.unwrap().is_some());
            assert!(start.elapsed() < 7 * SECOND, "{:?}", start.elapsed());
        };
        join(renewing, writing).await;
        assert_eq!(store.renew(lease).await, Ok(true));
        assert_ne!(nodes.leader().await.address, old.address);
        assert!(old.report().note.contains("this member's disk"));

        old.hang_disk(false);
        let reached = applied(&store, put("/b")).await.0;
        let is_back = || old.report().applied >= reached && old.report().note.is_empty();
        nodes.eventually(|| is_back().then_some(())).await;
    });
}

#[test]
fn a_watch_is_told_what_it_missed_and_ends_only_if_that_is_no_longer_known() {
    for seed in sim::seeds(2) {
        sim::run(seed, async {
            let limits = Limits {
                ring_bytes: 2000,
                ..Limits::default()
            };
            let nodes = Nodes::form(3, limits).await;
            let (store, other) = (nodes.client().metadata(), bystander(&nodes).await);
            let flood = async |round: &str| {
                for n in 0..8 {
                    applied(&other, put(&format!("/{round}/{n:0500}"))).await;
                }
            };
            let cut_off = || {
                nodes
                    .0
                    .iter()
                    .for_each(|it| it.host.partition(Host::current()))
            };
            let mut watch = store.watch("/w/").await.unwrap();
            // It keeps its place though nothing is for it.
            flood("before").await;
            time::sleep(2 * SECOND).await;

            cut_off();
            applied(&other, put("/w/old")).await;
            let old = nodes.leader().await;
            old.cut_power();
            applied(&other, put("/w/new")).await;
            old.start().await;
            sim::heal_network();
            for expected in ["/w/old", "/w/new"] {
                assert_eq!(hint(&mut watch).await.as_deref(), Some(expected));
            }

            cut_off();
            Host::current().reset_connections();
            applied(&other, put("/w/lost")).await;
            flood("after").await;
            sim::heal_network();
            assert_eq!(hint(&mut watch).await, None);
        });
    }
}

#[test]
fn a_write_whose_outcome_is_forgotten_is_unknown_and_not_applied_again() {
    sim::run(1, async {
        let limits = Limits {
            outcome_entries: 8,
            ..Limits::default()
        };
        let nodes = Nodes::form(3, limits).await;
        let (store, other) = (nodes.client().metadata(), bystander(&nodes).await);
        let outrun = async || {
            for _ in 0..10 {
                applied(&other, Txn::new().delete("/a")).await;
            }
        };
        // One that was sent only once is none the worse for its client being out of date.
        store.get("/connected").await.unwrap();
        outrun().await;
        applied(&store, put("/b")).await;

        let leader = nodes.leader().await;
        leader.host.partition_one_way(Host::current());
        let meanwhile = async {
            time::sleep(Duration::from_millis(100)).await;
            assert_eq!(keys(&other, "/").await, ["/a", "/b"]);
            outrun().await;
            leader.kill();
        };
        let (outcome, ()) = join(store.commit(put("/a")), meanwhile).await;
        let is_forgotten = |error: &MetadataError| error.to_string().contains("no longer knows");
        assert!(
            matches!(&outcome, Outcome::Unknown(error) if is_forgotten(error)),
            "{outcome:?}"
        );
        assert_eq!(keys(&store, "/").await, ["/b"]);
    });
}

#[test]
fn a_store_that_was_replaced_does_not_pass_for_the_old_one() {
    simulate(1, 1, async |nodes| {
        let store = nodes.client().metadata();
        let mut watch = store.watch("/").await.unwrap();
        nodes.0[0].wipe();
        nodes.start().await;
        nodes.leader().await;
        let refused = store.settle(put("/a")).await;
        assert!(
            matches!(&refused, Err(MetadataError::Failed(why)) if why.contains("another store")),
            "{refused:?}"
        );
        assert_eq!(hint(&mut watch).await, None);
        assert!(keys(&nodes.client().metadata(), "/").await.is_empty());
    });
}

#[test]
fn a_client_follows_its_group_away_from_every_address_that_it_was_given() {
    for seed in sim::seeds(2) {
        sim::run(seed, async {
            let nodes = Nodes::plan(3, 1, Limits::default());
            nodes.start().await;
            let (admin, store) = (nodes.client(), bystander(&nodes).await);
            applied(&store, put("/a")).await;
            let founder = nodes.0[0].report().id;
            let refused = admin.remove(founder).await;
            assert!(
                matches!(refused, Err(MetadataError::Invalid(_))),
                "{refused:?}"
            );
            for node in &nodes.0[1..] {
                admin.add(node.address.clone()).await.unwrap();
            }
            admin.remove(founder).await.unwrap();
            time::sleep(2 * SECOND).await;
            // It comes back as a store of its own.
            nodes.0[0].wipe();
            nodes.start().await;
            time::sleep(SECOND).await;
            nodes.0.iter().for_each(|it| it.host.reset_connections());
            assert_eq!(keys(&store, "/").await, ["/a"]);
        });
    }
}

#[test]
fn without_a_quorum_a_survey_and_an_error_say_what_each_member_does() {
    simulate(1, 3, async |nodes| {
        time::sleep(SECOND).await;
        let dead = nodes.leader().await;
        let [frozen, alive] = nodes.others(dead).collect::<Vec<_>>()[..] else {
            unreachable!()
        };
        frozen.process().unwrap().pause();
        dead.kill();
        let client = client("test", vec![alive.address.clone()]);
        let survey = client.survey().await;
        assert_eq!(survey.len(), 3);
        for (address, report) in survey {
            match report {
                Ok(report) => {
                    assert_eq!((&address, report.id), (&alive.address, alive.report().id));
                    assert_ne!(report.state, State::Leader);
                }
                Err(why) if address == dead.address => assert!(why.contains("refused"), "{why}"),
                Err(why) => assert!(address == frozen.address && why.contains("silent"), "{why}"),
            }
        }
        let error = client.metadata().get("/a").await.unwrap_err().to_string();
        assert!(
            nodes.0.iter().all(|it| error.contains(&it.address)),
            "{error}"
        );
    });
}

#[test]
fn a_hurried_client_outlasts_a_hand_over_but_not_the_quorum() {
    simulate(2, 3, async |nodes| {
        let client = nodes.client();
        let store = client.metadata();
        client.hurry();
        time::sleep(2 * SECOND).await;
        join(nodes.leader().await.stop(), applied(&store, put("/a"))).await;
        applied(&store, put("/b")).await;
        nodes.others(nodes.leader().await).for_each(|it| it.kill());
        let start = time::now();
        assert_eq!(store.settle(put("/c")).await, Err(MetadataError::Closed));
        assert!(start.elapsed() < 2 * SECOND);
    });
}
