//! Servers that die, freeze or lose their quorum, and clients that die half-way.

use std::time::Duration;

use geminga_coord::{MetadataError, Outcome, Session, Txn, record};
use geminga_shard::sync::Stop;
use geminga_shard::{block_on, spawn, time};
use zookeeper_client::{Acls, CreateMode};

use super::{Ensemble, PATIENCE, Relay, answers, comes_to, connect};
use crate::membership::{mirror, shows};
use crate::{applied, hint, keys, text};

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn a_session_outlives_a_frozen_and_then_a_killed_leader() {
    const TTL: Duration = Duration::from_secs(4);
    let mut ensemble = Ensemble::start(3, 5);
    let run = async {
        // The client can choose none but the server that will fail.
        let leader = ensemble.leader();
        let relays: Vec<_> = ensemble.clients.iter().map(|it| Relay::to(it)).collect();
        let addresses: Vec<_> = relays.iter().map(|relay| &relay.address).collect();
        (0..3).for_each(|server| relays[server].hold_answers(server != leader));
        let (_client, store) = connect(&addresses).await;
        relays.iter().for_each(|relay| relay.hold_answers(false));

        let (session, stop) = (Session::new(store.clone(), TTL), Stop::new());
        let (running, mirror) = (spawn(session.clone().run()), mirror(&store, &stop));
        session.publish("/members/a", text("1"));
        shows(&mirror, PATIENCE, &[("a", 1)]).await;
        let before = store.get("/members/a").await.unwrap();
        // This runs out no sooner than the session's lease would, were its renewals to stop.
        let unrenewed = store.grant(TTL + Duration::from_secs(1)).await.unwrap();
        let witness = Txn::new().put_leased("/members/unrenewed", text("0"), unrenewed.id);
        let early = applied(&store, witness).await;

        ensemble.freeze(leader);
        session.publish("/members/b", text("2"));
        session.settled().await;
        ensemble.thaw(leader);
        connect(&ensemble.clients[leader..=leader]).await;
        let next = ensemble.leader();
        assert_ne!(next, leader);
        ensemble.kill(next);
        session.publish("/members/c", text("3"));
        shows(&mirror, PATIENCE, &[("a", 1), ("b", 2), ("c", 3)]).await;
        assert_eq!(store.get("/members/a").await, Ok(before));
        assert!(store.get("/members/c").await.unwrap().unwrap().revision > early);
        session.end().await.unwrap();
        shows(&mirror, PATIENCE, &[]).await;
        stop.stop();
        running.await;
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn a_leader_without_a_quorum_proves_nothing_and_its_time_counts_against_no_lease() {
    // For all of the test it believes that it leads, and answers plain reads and `sync`.
    let ensemble = Ensemble::start(3, 200);
    let run = async {
        let leader = ensemble.leader();
        let (_client, store) = connect(&ensemble.clients[leader..=leader]).await;
        let lease = store.grant(Duration::from_secs(4)).await.unwrap();
        let revision = applied(&store, Txn::new().put_leased("/a", text("1"), lease.id)).await;
        let mut watch = store.watch("/").await.unwrap();

        let followers = [(leader + 1) % 3, (leader + 2) % 3];
        ensemble.raw_at(leader, async |zk| {
            followers.iter().for_each(|&server| ensemble.freeze(server));
            zk.sync("/").await.unwrap();
            zk.get_data("/geminga/layout").await.unwrap();
        });
        let (read, listed, checked) = futures::join!(
            store.get("/a"),
            store.list_all("/"),
            store.commit(Txn::new().if_absent("/a")),
        );
        let Err(MetadataError::Unavailable(reason)) = read else {
            panic!("{read:?}");
        };
        assert!(reason.contains(&ensemble.clients[leader]), "{reason}");
        assert!(listed.is_err() && matches!(checked, Outcome::Unknown(_)));
        assert_eq!(hint(&mut watch).await, None);

        followers.iter().for_each(|&server| ensemble.thaw(server));
        answers(&store).await;
        // Time for the lease to be judged several times over.
        time::sleep(Duration::from_secs(2)).await;
        assert_eq!(store.renew(lease).await, Ok(true));
        assert_eq!(store.get("/a").await.unwrap().unwrap().revision, revision);
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn a_write_whose_answer_is_lost_is_unknown_until_it_is_settled() {
    let ensemble = Ensemble::lone();
    let run = async {
        let relay = Relay::to(&ensemble.clients[0]);
        let (_client, store) = connect(&[&relay.address]).await;
        let (_direct, truth) = connect(&ensemble.clients).await;
        let first = applied(&store, Txn::new().put("/settled", text("1"))).await;
        relay.hold_answers_after(b"the last answered");
        let next = Txn::new().if_revision("/settled", first);
        let next = next.put("/settled", text("the last answered"));
        let outcome = store.commit(next.clone()).await;
        assert!(matches!(outcome, Outcome::Unknown(_)), "{outcome:?}");
        let stored = truth.get("/settled").await.unwrap().unwrap();
        assert_eq!(stored.value, text("the last answered"));

        let again = Txn::new().if_revision("/settled", stored.revision);
        relay.hold_answers(false);
        answers(&store).await;
        assert_eq!(store.commit(next).await, Outcome::Rejected);
        relay.hold_answers_after(b"settled later");
        let settling = store.settle(again.put("/settled", text("settled later")));
        let mut watch = store.watch("/").await.unwrap();
        let heal = async {
            while hint(&mut watch).await.is_some() {}
            relay.hold_answers(false);
        };
        let ((), settled) = futures::join!(heal, settling);
        let stored = truth.get("/settled").await.unwrap().unwrap();
        assert_eq!(stored.value, text("settled later"));
        assert_eq!(settled, Ok(Some(stored.revision)));
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn others_finish_what_a_dead_client_left() {
    let ensemble = Ensemble::lone();
    let run = async {
        let (dying, store) = connect(&ensemble.clients).await;
        let ended = store.grant(PATIENCE * 10).await.unwrap();
        let silent = store.grant(Duration::from_secs(2)).await.unwrap();
        let both = Txn::new().put_leased("/k/ended", text(""), ended.id);
        applied(&store, both.put_leased("/k/silent", text(""), silent.id)).await;
        drop(dying);
        ensemble.raw(async |zk| {
            let zk = zk.chroot("/geminga").unwrap();
            // It had revoked a lease but not deleted its keys,
            let lease = format!("/leases/{:016x}", ended.id.0);
            zk.delete(&lease, None).await.unwrap();
            // left a lease that nobody can read, and which must not hold up the others,
            let plain = CreateMode::Persistent.with_acls(Acls::anyone_all());
            zk.create("/leases/0000000000000001", b"?", &plain)
                .await
                .unwrap();
            // staged a value,
            let (mark, part) = ("/staged/0000000000000001", "/parts/01/0000000000000001");
            for path in [mark, part, &format!("{part}/1")] {
                zk.create(path, &[], &plain).await.unwrap();
            }
            // and marked the only leaf for splitting.
            for page in zk.list_children("/index").await.unwrap() {
                let page = format!("/index/{page}");
                if zk.list_children(&page).await.unwrap().len() == 2 {
                    let marked = record::seal(1, &[1, 0, 0]);
                    zk.set_data(&page, &marked, None).await.unwrap();
                }
            }
        });

        let (_client, store) = connect(&ensemble.clients).await;
        applied(&store, Txn::new().put("/k/new", text(""))).await;
        comes_to(&ensemble, "/geminga/leased", 0).await;
        assert_eq!(keys(&store, "/k/").await, ["/k/new"]);
        comes_to(&ensemble, "/geminga/staged", 0).await;
        assert_eq!(ensemble.count("/geminga/parts"), 256);
    };
    block_on(run).unwrap();
}
