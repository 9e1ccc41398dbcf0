//! The etcd back end against real members. `tests/etcd` builds them and runs these tests.

mod access;
pub mod cluster;

use std::time::Duration;

use bytes::Bytes;
use geminga_coord::etcd::Etcd;
use geminga_coord::{Metadata, MetadataError, Outcome, Session, Txn};
use geminga_shard::sync::Stop;
use geminga_shard::{block_on, spawn, time};

use self::cluster::{Cluster, Relay};
use crate::membership::{mirror, shows};
use crate::{applied, contract, hint, text};

pub const PATIENCE: Duration = Duration::from_secs(60);

/// A client, once it is served.
async fn connect(addresses: &[impl AsRef<str>]) -> (Etcd, Metadata) {
    let etcd = Etcd::start(addresses, &Default::default()).unwrap();
    let store = etcd.metadata();
    answers(&store).await;
    (etcd, store)
}

pub async fn answers(store: &Metadata) {
    let asking = async { while let Err(MetadataError::Unavailable(_)) = store.get("/a").await {} };
    time::timeout(PATIENCE, asking)
        .await
        .expect("the store answers");
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn etcd_keeps_the_contract() {
    let cluster = Cluster::start("etcd", 1, &[]);
    let run = async {
        let (etcd, store) = connect(&cluster.clients).await;
        contract(store.clone()).await;
        drop(etcd);
        assert_eq!(store.get("/a").await, Err(MetadataError::Closed));
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn an_older_etcd_is_refused_with_the_remedy() {
    let cluster = Cluster::start("etcd-old", 1, &[]);
    let etcd = Etcd::start(&cluster.clients, &Default::default()).unwrap();
    let refusal = block_on(etcd.metadata().settle(Txn::new().put("/a", text("")))).unwrap();
    let Err(MetadataError::Failed(reason)) = refusal else {
        panic!("{refusal:?}");
    };
    for part in [&cluster.clients[0], "version 3.6.8", "3.6.9 or later"] {
        assert!(reason.contains(part), "{reason}");
    }
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn a_session_outlives_a_killed_member() {
    block_on(a_session_outlives(Cluster::kill)).unwrap();
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn a_session_outlives_a_frozen_member() {
    block_on(a_session_outlives(Cluster::freeze)).unwrap();
}

async fn a_session_outlives(fault: fn(&mut Cluster, usize)) {
    const TTL: Duration = Duration::from_secs(8);
    let mut cluster = Cluster::start("etcd", 3, &[]);
    for member in cluster.clients.chunks(1) {
        connect(member).await;
    }
    // The client can choose none but the member that will fail.
    let relays: Vec<_> = cluster.clients.iter().map(|it| Relay::to(it)).collect();
    let addresses: Vec<_> = relays.iter().map(|relay| &relay.address).collect();
    relays[1..]
        .iter()
        .for_each(|relay| relay.hold_answers(true));
    let (_etcd, store) = connect(&addresses).await;
    relays.iter().for_each(|relay| relay.hold_answers(false));

    let (session, stop) = (Session::new(store.clone(), TTL), Stop::new());
    let (running, mirror) = (spawn(session.clone().run()), mirror(&store, &stop));
    session.publish("/members/a", text("1"));
    shows(&mirror, PATIENCE, &[("a", 1)]).await;
    let before = store.get("/members/a").await.unwrap();
    // This runs out no sooner than the session's lease would, were its renewals to stop.
    let unrenewed = store.grant(TTL + Duration::from_secs(1)).await.unwrap();
    let witness = Txn::new().put_leased("/members/unrenewed", text("0"), unrenewed.id);
    applied(&store, witness).await;
    shows(&mirror, PATIENCE, &[("a", 1), ("unrenewed", 0)]).await;

    fault(&mut cluster, 0);
    session.publish("/members/b", text("2"));
    shows(&mirror, PATIENCE, &[("a", 1), ("b", 2)]).await;
    assert_eq!(store.get("/members/a").await, Ok(before));
    session.end().await.unwrap();
    shows(&mirror, PATIENCE, &[]).await;
    stop.stop();
    running.await;
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn a_member_without_a_quorum_ends_its_watches_and_serves_nothing() {
    let mut cluster = Cluster::start("etcd", 2, &[]);
    let run = async {
        let (_etcd, store) = connect(&cluster.clients[..1]).await;
        let revision = applied(&store, Txn::new().put("/a", text("1"))).await;
        let mut watch = store.watch("/").await.unwrap();
        cluster.kill(1);
        assert_eq!(hint(&mut watch).await, None);
        let (read, write) = futures::join!(store.get("/a"), store.commit(Txn::new().delete("/a")));
        let Err(MetadataError::Unavailable(reason)) = read else {
            panic!("{read:?}");
        };
        assert!(reason.contains("no leader"), "{reason}");
        assert!(matches!(write, Outcome::Unknown(_)), "{write:?}");
        cluster.restart(1);
        answers(&store).await;
        assert_eq!(store.get("/a").await.unwrap().unwrap().revision, revision);
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn a_write_whose_answer_is_lost_is_unknown_until_it_is_settled() {
    let cluster = Cluster::start("etcd", 1, &[]);
    let run = async {
        let relay = Relay::to(&cluster.clients[0]);
        let (_etcd, store) = connect(&[&relay.address]).await;
        let (_direct, truth) = connect(&cluster.clients).await;
        let first = applied(&store, Txn::new().put("/settled", text("1"))).await;
        relay.hold_answers(true);
        let next = Txn::new().if_revision("/settled", first);
        let settling = store.settle(next.put("/settled", text("2")));
        let once = async {
            let outcome = store.commit(Txn::new().put("/once", text(""))).await;
            assert!(matches!(outcome, Outcome::Unknown(_)), "{outcome:?}");
            assert!(truth.get("/once").await.unwrap().is_some());
            relay.hold_answers(false);
        };
        let (settled, ()) = futures::join!(settling, once);
        let stored = truth.get("/settled").await.unwrap().unwrap();
        assert_eq!(
            (settled, stored.value),
            (Ok(Some(stored.revision)), text("2"))
        );
        let last = applied(&store, Txn::new().put("/last", text(""))).await;
        assert_eq!(last.0, first.0 + 3, "each write was applied once");
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn compaction_ends_a_watch_that_lags_and_the_mirror_lists_again() {
    // More than the network and etcd hold for a watcher, and fewer than the client would.
    const WRITES: usize = 500;
    let cluster = Cluster::start("etcd", 1, &["--unsafe-no-fsync"]);
    let run = async {
        let relay = Relay::to(&cluster.clients[0]);
        let (_etcd, store) = connect(&[&relay.address]).await;
        let (_direct, writer) = connect(&cluster.clients).await;
        let stop = Stop::new();
        let mirror = mirror(&store, &stop);
        shows(&mirror, PATIENCE, &[]).await;
        let mut lagging = store.watch("/members/").await.unwrap();
        let mut current = writer.watch("/members/b").await.unwrap();

        relay.hold_answers(true);
        let bulk = Txn::new().put("/members/a", vec![b'0'; 32 << 10].into());
        for _ in 0..WRITES {
            applied(&writer, bulk.clone()).await;
        }
        applied(&writer, Txn::new().put("/members/a", text("1"))).await;
        cluster.compact(applied(&writer, Txn::new().put("/other", text(""))).await);
        relay.hold_answers(false);

        let mut heard = 0;
        while hint(&mut lagging).await.is_some() {
            heard += 1;
        }
        assert!(heard < WRITES, "{heard}");
        applied(&writer, Txn::new().put("/members/b", text("2"))).await;
        assert_eq!(hint(&mut current).await.as_deref(), Some("/members/b"));
        shows(&mirror, PATIENCE, &[("a", 1), ("b", 2)]).await;
        stop.stop();
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs etcd: run tests/etcd"]
fn a_full_etcd_serves_reads_and_names_the_remedy() {
    let cluster = Cluster::start("etcd", 1, &["--quota-backend-bytes=1048576"]);
    let run = async {
        let (_etcd, store) = connect(&cluster.clients).await;
        applied(&store, Txn::new().put("/a", text("1"))).await;
        let outcome = store
            .commit(Txn::new().put("/b", Bytes::from(vec![0; 1 << 20])))
            .await;
        let Outcome::Unknown(MetadataError::Unavailable(reason)) = outcome else {
            panic!("{outcome:?}");
        };
        assert!(reason.contains("--auto-compaction-retention"), "{reason}");
        assert!(store.get("/a").await.unwrap().is_some());
    };
    block_on(run).unwrap();
}
