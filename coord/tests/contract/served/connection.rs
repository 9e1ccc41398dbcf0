//! One client's connection: what it carries at once, and what a broken one means.

use std::time::Duration;

use futures::future::{join, join_all};
use geminga_coord::{MetadataError, Outcome, Session, Txn};
use geminga_netproto::peer::Service;
use geminga_shard::sim::Host;
use geminga_shard::sync::Stop;
use geminga_shard::{random, spawn, time};

use super::rig::{SECOND, client, dialer};
use super::simulate;
use crate::membership::{TTL, mirror, shows};
use crate::{applied, hint, keys, text};

#[test]
fn requests_are_pipelined_and_a_renewal_waits_behind_none() {
    simulate(1, 1, async |nodes| {
        let store = nodes.client().metadata();
        let lease = store.grant(60 * SECOND).await.unwrap();
        nodes.0[0].host.delay(Host::current(), SECOND / 5);
        let start = time::now();
        let reads = join_all((0..1500).map(|_| store.get("/a")));
        let renewal = async {
            time::sleep(SECOND / 10).await;
            assert_eq!(store.renew(lease).await, Ok(true));
            start.elapsed()
        };
        let (reads, renewed_after) = join(reads, renewal).await;
        assert!(reads.iter().all(|read| *read == Ok(None)));
        // One at a time would take five minutes.
        let took = start.elapsed();
        assert!(SECOND < took && took < 30 * SECOND, "{took:?}");
        assert!(renewed_after < took / 3, "{renewed_after:?} of {took:?}");
    });
}

#[test]
fn a_write_is_unknown_if_no_answer_gets_through_and_its_watch_goes_on() {
    simulate(3, 1, async |nodes| {
        let (node, store) = (&nodes.0[0], nodes.client().metadata());
        let mut watch = store.watch("/").await.unwrap();
        node.host.partition_one_way(Host::current());
        let outcome = store.commit(Txn::new().put("/a", text(""))).await;
        let Outcome::Unknown(MetadataError::Unavailable(reason)) = outcome else {
            panic!("{outcome:?}");
        };
        assert!(reason.contains(&node.address), "{reason}");
        node.host.heal(Host::current());
        assert_eq!(hint(&mut watch).await.as_deref(), Some("/a"));
        assert_eq!(keys(&store, "/").await, ["/a"]);
    });
}

#[test]
fn every_write_gets_its_true_outcome_while_connections_break() {
    simulate(2, 1, async |nodes| {
        let (host, store) = (nodes.0[0].host, nodes.client().metadata());
        host.delay(Host::current(), Duration::from_millis(10));
        spawn(async move {
            loop {
                time::sleep(Duration::from_millis(100 + random::below(20))).await;
                host.reset_connections();
            }
        });
        let mut revision = applied(&store, Txn::new().put("/n", text(""))).await;
        for _ in 0..40 {
            // Applied a second time, it would be rejected.
            let next = Txn::new().if_revision("/n", revision).put("/n", text(""));
            revision = applied(&store, next).await;
        }
        assert_eq!(store.get("/n").await.unwrap().unwrap().revision, revision);
    });
}

#[test]
fn a_path_so_slow_that_it_seems_dead_still_serves() {
    simulate(2, 1, async |nodes| {
        let store = nodes.client().metadata();
        nodes.0[0].host.delay(Host::current(), SECOND);
        for key in ["/a", "/b", "/c"] {
            applied(&store, Txn::new().put(key, text(""))).await;
        }
    });
}

#[test]
fn a_slow_write_is_sent_once() {
    simulate(1, 3, async |nodes| {
        let store = nodes.client().metadata();
        let before = applied(&store, Txn::new().put("/a", text(""))).await;
        let leader = nodes.leader().await;
        let followers = || nodes.others(leader).filter_map(|it| it.process());
        followers().for_each(|it| it.pause());
        let resume = async {
            time::sleep(2 * SECOND).await;
            followers().for_each(|it| it.resume());
        };
        join(applied(&store, Txn::new().put("/a", text(""))), resume).await;
        time::sleep(SECOND).await;
        assert_eq!(leader.report().applied, before.0 + 1);
    });
}

#[test]
fn members_outlast_a_minute_without_the_store() {
    simulate(2, 1, async |nodes| {
        let store = nodes.client().metadata();
        let session = Session::new(store.clone(), TTL);
        let mirror = mirror(&store, &Stop::new());
        spawn(session.clone().run());
        session.publish("/members/a", text("1"));
        shows(&mirror, SECOND, &[("a", 1)]).await;
        let before = store.get("/members/a").await.unwrap();
        nodes.0[0].cut_power();
        session.publish("/members/b", text("2"));
        let (read, ()) = join(store.get("/a"), time::sleep(60 * SECOND)).await;
        assert!(
            matches!(read, Err(MetadataError::Unavailable(_))),
            "{read:?}"
        );
        nodes.start().await;
        shows(&mirror, 2 * SECOND, &[("a", 1), ("b", 2)]).await;
        time::sleep(20 * SECOND).await;
        assert_eq!(store.get("/members/a").await, Ok(before));
    });
}

#[test]
fn a_node_of_another_cluster_is_told_so() {
    simulate(1, 3, async |nodes| {
        let stranger = client("other", nodes.seeds()).metadata();
        let refused = stranger.settle(Txn::new().put("/a", text(""))).await;
        assert!(
            matches!(&refused, Err(MetadataError::Failed(why)) if why.contains("cluster")),
            "{refused:?}"
        );
        assert!(keys(&nodes.client().metadata(), "/").await.is_empty());
    });
}

#[test]
fn nonsense_or_silence_closes_only_its_own_connection() {
    simulate(1, 1, async |nodes| {
        let (store, dialer) = (nodes.client().metadata(), dialer("test"));
        let mut watch = store.watch("/").await.unwrap();
        let dial = || dialer.dial(&nodes.0[0].address, Service::Coord);
        let (mut babbler, mut mute) = (dial().await.unwrap(), dial().await.unwrap());
        babbler.send(b"not a request", &[]);
        babbler.flush().await.unwrap();
        for (connection, within) in [(&mut babbler, SECOND), (&mut mute, 130 * SECOND)] {
            let closed = time::timeout(within, connection.receive()).await;
            assert!(closed.unwrap().is_err());
        }
        applied(&store, Txn::new().put("/a", text(""))).await;
        assert_eq!(hint(&mut watch).await.as_deref(), Some("/a"));
    });
}

#[test]
fn dropped_watches_do_not_count_against_the_limit() {
    simulate(1, 1, async |nodes| {
        let (store, mut kept) = (nodes.client().metadata(), Vec::new());
        while let Ok(watch) = store.watch("/").await {
            kept.push(watch);
        }
        assert_eq!(kept.len(), 256);
        kept.clear();
        assert!(store.watch("/").await.is_ok());
    });
}
