//! What every back end must do, and how unknown outcomes are settled.

mod etcd;
mod membership;
mod served;
mod zookeeper;

use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::future::join_all;
use geminga_coord::embedded::Embedded;
use geminga_coord::simulated::{Fate, Faults, Simulated};
use geminga_coord::{Metadata, MetadataError, Outcome, Revision, Txn, Watch};
use geminga_coord::{TXN_BYTES_MAX, TXN_OPERATIONS_MAX};
use geminga_shard::{sim, time};

fn text(value: &str) -> Bytes {
    Bytes::copy_from_slice(value.as_bytes())
}

async fn applied(store: &Metadata, txn: Txn) -> Revision {
    match store.commit(txn).await {
        Outcome::Applied(revision) => revision,
        other => panic!("not applied: {other:?}"),
    }
}

async fn conditions_guard_all_writes(store: &Metadata) {
    let create = Txn::new().if_absent("/a").put("/a", text("1"));
    let first = applied(store, create.clone().put("/b", text(""))).await;
    for (key, value) in [("/a", "1"), ("/b", "")] {
        let stored = store.get(key).await.unwrap().unwrap();
        assert_eq!((stored.value, stored.revision), (text(value), first));
    }
    let half_true = Txn::new().if_revision("/a", first).if_absent("/b");
    let outcome = store.commit(half_true.put("/c", text("1"))).await;
    assert_eq!(outcome, Outcome::Rejected);
    assert_eq!(store.get("/c").await, Ok(None));

    let delete = Txn::new().if_revision("/a", first).delete("/a");
    applied(store, delete.clone()).await;
    assert_eq!(store.commit(delete.clone()).await, Outcome::Rejected);
    assert!(applied(store, create).await > first);
    assert_eq!(store.commit(delete).await, Outcome::Rejected);
    let absent = Txn::new().if_revision("/c", Revision::NONE).delete("/a");
    assert_eq!(store.commit(absent).await, Outcome::Rejected);
    assert_eq!(store.get("").await, Ok(None));

    applied(store, Txn::new().if_absent("/c")).await;
    let check = Txn::new().if_absent("/a");
    assert_eq!(store.commit(check).await, Outcome::Rejected);
}

async fn listing_is_ordered_and_paged(store: &Metadata) {
    let inside = ["/l/", "/l/a", "/l/a\0", "/l/a/b", "/l/z", "/l/é"];
    let keys = inside.iter().rev().chain(&["/l", "/l0", "/k"]);
    applied(
        store,
        keys.fold(Txn::new(), |txn, &key| txn.put(key, text(key))),
    )
    .await;
    for (after, limit, expected) in [
        (None, 100, &inside[..]),
        (None, 0, &[]),
        (Some("/a"), 2, &inside[..2]),
        (Some("/l/a"), 2, &inside[2..4]),
        (Some("/l/b"), 9, &inside[4..]),
        (Some("/m"), 9, &[]),
    ] {
        let page = store.list("/l/", after, limit).await.unwrap();
        assert!(
            page.iter()
                .all(|(key, stored)| stored.value == key.as_bytes())
        );
        assert_eq!(
            page.iter().map(|(key, _)| key).collect::<Vec<_>>(),
            expected
        );
    }
    for hundred in 0..12 {
        let keys = (0..100).map(|n| format!("/many/{hundred}/{n}"));
        applied(
            store,
            keys.fold(Txn::new(), |txn, key| txn.put(key, text(""))),
        )
        .await;
    }
    assert_eq!(store.list_all("/many/").await.unwrap().len(), 1200);
}

async fn limits_are_enforced(store: &Metadata) {
    let deletes = |count| (0..count).fold(Txn::new(), |txn, n| txn.delete(format!("/x{n}")));
    applied(store, deletes(TXN_OPERATIONS_MAX)).await;
    for txn in [
        deletes(TXN_OPERATIONS_MAX + 1),
        Txn::new().put("/x", vec![0; TXN_BYTES_MAX].into()),
        Txn::new().delete("/x").put("/x", text("")),
        Txn::new().put("", text("")),
    ] {
        let refused = store.settle(txn).await;
        assert!(
            matches!(refused, Err(MetadataError::Invalid(_))),
            "{refused:?}"
        );
    }
    assert_eq!(store.get("/x").await, Ok(None));

    let largest = Bytes::from(vec![7; TXN_BYTES_MAX - 70]);
    for key in ["/big/1", "/big/2", "/big/3", "/big/4"] {
        applied(store, Txn::new().put(key, largest.clone())).await;
    }
    let page = store.list("/big/", None, 9).await.unwrap();
    assert_eq!(page.len(), 4);
    assert!(page.iter().all(|(_, stored)| stored.value == largest));
}

async fn keys(store: &Metadata, prefix: &str) -> Vec<String> {
    let rows = store.list_all(prefix).await.unwrap();
    rows.into_iter().map(|(key, _)| key).collect()
}

async fn hint(watch: &mut Watch) -> Option<String> {
    let next = time::timeout(Duration::from_secs(30), watch.next());
    next.await.expect("the watch speaks or ends")
}

async fn keys_end_with_their_lease(store: &Metadata) {
    let ttl = Duration::from_millis(600_001);
    let (first, second) = (
        store.grant(ttl).await.unwrap(),
        store.grant(ttl).await.unwrap(),
    );
    assert_eq!(first.ttl, Duration::from_secs(601));
    for key in ["/e/ends", "/e/freed", "/e/moved", "/e/remade"] {
        applied(store, Txn::new().put_leased(key, text(""), first.id)).await;
    }
    let changes = Txn::new().put("/e/freed", text("")).delete("/e/remade");
    applied(store, changes.put_leased("/e/moved", text(""), second.id)).await;
    applied(store, Txn::new().put("/e/remade", text(""))).await;
    let rows = store.list_all("/e/").await.unwrap();
    let leases: Vec<_> = rows.iter().map(|(_, stored)| stored.lease).collect();
    assert_eq!(leases, [Some(first.id), None, Some(second.id), None]);

    assert_eq!(store.renew(first).await, Ok(true));
    for _ in 0..2 {
        assert_eq!(store.revoke(first.id).await, Ok(()));
    }
    assert_eq!(store.renew(first).await, Ok(false));
    let late = Txn::new()
        .delete("/e/freed")
        .put_leased("/e/late", text(""), first.id);
    assert_eq!(store.commit(late).await, Outcome::Rejected);
    assert_eq!(
        keys(store, "/e/").await,
        ["/e/freed", "/e/moved", "/e/remade"]
    );
}

async fn only_an_unrenewed_lease_runs_out(store: &Metadata) {
    // The older lease would be the first to go if renewing did nothing.
    let renewed = store.grant(Duration::from_secs(3)).await.unwrap();
    let left = store.grant(Duration::from_secs(4)).await.unwrap();
    let both = Txn::new().put_leased("/r/left", text(""), left.id);
    applied(store, both.put_leased("/r/renewed", text(""), renewed.id)).await;
    let mut watch = store.watch("/r/").await.unwrap();
    let mut lost = None;
    for _ in 0..150 {
        assert_eq!(store.renew(renewed).await, Ok(true));
        if let Ok(key) = time::timeout(Duration::from_millis(200), watch.next()).await {
            lost = key;
            break;
        }
    }
    assert_eq!(lost.as_deref(), Some("/r/left"));
    assert_eq!(keys(store, "/r/").await, ["/r/renewed"]);
    assert_eq!(store.renew(left).await, Ok(false));
}

async fn a_watch_names_what_changes_under_its_prefix(store: &Metadata) {
    applied(store, Txn::new().put("/w/before", text(""))).await;
    let mut watch = store.watch("/w/").await.unwrap();
    drop(store.watch("/w/").await.unwrap());
    let outside = Txn::new().put("/w", text("")).put("/w0", text(""));
    applied(store, outside.delete("/w/never")).await;
    let rejected = Txn::new().if_absent("/w").put("/w/rejected", text(""));
    assert_eq!(store.commit(rejected).await, Outcome::Rejected);
    applied(store, Txn::new().put("/w/é", text(""))).await;
    applied(store, Txn::new().delete("/w/before")).await;
    for expected in ["/w/é", "/w/before"] {
        assert_eq!(hint(&mut watch).await.as_deref(), Some(expected));
    }
}

async fn a_watch_that_nobody_reads_ends(store: &Metadata) {
    let mut watch = store.watch("/flood/").await.unwrap();
    let hundred = (0..100).fold(Txn::new(), |txn, n| {
        txn.put(format!("/flood/{n}"), text(""))
    });
    for _ in 0..30 {
        applied(store, hundred.clone()).await;
    }
    // Were all 3,000 kept, the watch would fall silent after them, and not end.
    while hint(&mut watch).await.is_some() {}
}

async fn one_rival_wins(store: &Metadata, revision: Revision) {
    let claims = ["a", "b", "c", "d"].map(|name| async move {
        let claim = Txn::new()
            .if_revision("/race", revision)
            .put("/race", text(name));
        store
            .settle(claim)
            .await
            .unwrap()
            .map(|won| (text(name), won))
    });
    let winners: Vec<_> = join_all(claims).await.into_iter().flatten().collect();
    let stored = store.get("/race").await.unwrap().unwrap();
    assert_eq!(winners, [(stored.value, stored.revision)]);
}

async fn contract(store: Metadata) {
    conditions_guard_all_writes(&store).await;
    listing_is_ordered_and_paged(&store).await;
    limits_are_enforced(&store).await;
    let revision = applied(&store, Txn::new().put("/race", text("-"))).await;
    one_rival_wins(&store, revision).await;
    keys_end_with_their_lease(&store).await;
    a_watch_names_what_changes_under_its_prefix(&store).await;
    a_watch_that_nobody_reads_ends(&store).await;
    only_an_unrenewed_lease_runs_out(&store).await;
}

#[test]
fn the_embedded_store_keeps_the_contract() {
    let dir = tempfile::tempdir().unwrap();
    let store = Embedded::open(dir.path().join("store")).unwrap();
    geminga_shard::block_on(contract(store.metadata())).unwrap();
}

#[test]
fn the_simulated_store_keeps_the_contract() {
    sim::run(1, contract(Simulated::new().metadata()));
}

#[test]
fn an_unknown_commit_meets_its_fate() {
    sim::run(1, async {
        let simulated = Simulated::new();
        let store = simulated.metadata();
        simulated.script([Fate::AppliedAtOnce, Fate::AppliedLater, Fate::Lost]);
        for key in ["/at-once", "/later", "/never"] {
            let outcome = store.commit(Txn::new().put(key, text(""))).await;
            assert!(matches!(outcome, Outcome::Unknown(_)));
        }
        for expected in [&["/at-once"][..], &["/at-once", "/later"]] {
            let keys = store.list_all("/").await.unwrap();
            assert_eq!(
                keys.iter().map(|(key, _)| key).collect::<Vec<_>>(),
                expected
            );
            time::sleep(Duration::from_secs(3)).await;
        }
    });
}

#[test]
fn settling_names_exactly_one_winner() {
    for seed in sim::seeds(200) {
        sim::run(seed, async {
            let simulated = Simulated::new();
            let store = simulated.metadata();
            let revision = applied(&store, Txn::new().put("/race", text("-"))).await;
            simulated.set_faults(Faults {
                unknown_percent: 40,
                lateness_max: Duration::from_millis(2),
                ..Faults::default()
            });
            one_rival_wins(&store, revision).await;
        });
    }
}

#[test]
fn settling_reads_the_witness_with_care() {
    sim::run(1, async {
        let simulated = Simulated::new();
        let store = simulated.metadata();
        let revision = applied(&store, Txn::new().put("/a", text("same"))).await;
        let guarded = Txn::new().if_revision("/a", revision);

        simulated.script([Fate::Lost]);
        let doomed = guarded.clone().if_absent("/a").put("/a", text("same"));
        assert_eq!(store.settle(doomed).await, Ok(None));

        simulated.script([Fate::AppliedAtOnce]);
        assert_eq!(
            store.settle(guarded.delete("/a")).await,
            Ok(Some(Revision::NONE))
        );

        simulated.script([Fate::Lost; 100]);
        let unsettled = store.settle(Txn::new().put("/a", text(""))).await;
        assert!(matches!(unsettled, Err(MetadataError::Unavailable(_))));
    });
}
