//! Clients do not notice where a ledger is.

use geminga_netproto::client::{
    Consumer, ConsumerOptions, Outgoing, ProducerOptions, Seek, Start, SubType,
};
use geminga_shard::time;
use serde_json::json;

use super::site::{SETTINGS, Site, TOPICS, admin, await_ledgers, output_of, texts};
use super::store::{Kind, Store};
use crate::cluster::nodes::Cluster;
use crate::support::{
    Server, Stored, eventually, geminga, patiently, publish, read_all, run, standalone,
};

pub async fn receive(consumer: &Consumer, count: usize) -> Stored {
    let mut received = Stored::new();
    for _ in 0..count {
        let message = patiently("a message", consumer.receive()).await.unwrap();
        received.push((message.id, String::from_utf8_lossy(&message.payload).into()));
    }
    received
}

pub fn consumers_readers_and_seeks_cross_the_boundary(store: Store) {
    let mut site = Site::start(store, &[]);
    let mut stored = site.fill("t", 0..15);
    let between_ms = run(async {
        time::sleep(std::time::Duration::from_millis(2)).await;
        time::wall_ms()
    });
    stored.extend(site.fill("t", 15..45));
    let boundary = stored[35].0;
    let body = json!({ "ledgerId": boundary.ledger, "entryId": 0, "partitionIndex": -1 });
    assert_eq!(
        site.server
            .http("PUT", &format!("{TOPICS}/t/offload"), &body.to_string())
            .0,
        204
    );
    let first = &site.await_status("t", "SUCCESS")["firstUnoffloadedMessage"];
    assert_eq!(
        [&first["ledgerId"], &first["entryId"]],
        [boundary.ledger, 0]
    );
    site.await_ledgers("t", "ssssb");
    site.await_objects_of(&stored[..35]);

    // No cache survives this.
    site.kill();
    site.start_again(&[]);
    stored.extend(publish(&site.server, "t", texts(45..48)));
    site.assert_holds("t", &stored);
    run(async {
        let client = site.server.client();
        let reader = ConsumerOptions::reader(Start::At(stored[13].0));
        let reader = client.subscribe("t", reader).await.unwrap();
        assert!(receive(&reader, 35).await == stored[13..]);
        for kind in [SubType::Exclusive, SubType::Shared] {
            let options = ConsumerOptions {
                kind,
                ..ConsumerOptions::new(format!("{kind:?}"))
            };
            let mut consumer = client.subscribe("t", options.clone()).await.unwrap();
            assert!(receive(&consumer, 48).await == stored);
            for (target, index) in [
                (Seek::Entry(stored[27].0), 27),
                (Seek::TimeMs(between_ms), 15),
            ] {
                consumer.seek(target).await.unwrap();
                consumer = client.subscribe("t", options.clone()).await.unwrap();
                assert!(receive(&consumer, 48 - index).await == stored[index..]);
            }
        }
        client.close().await;
    });

    site.call("DELETE", "t?force=true");
    site.await_objects_of(&[]);
}

#[test]
fn compaction_reads_offloaded_ledgers() {
    let site = Site::start(
        Store::new(Kind::Directory),
        &["--set=offload.threshold_bytes=0"],
    );
    run(async {
        let client = site.server.client();
        let producer = client
            .producer("t", ProducerOptions::default())
            .await
            .unwrap();
        for number in 0..25 {
            let key = if number == 3 { "once" } else { "often" };
            let message = Outgoing::new(number.to_string()).with_key(key);
            producer.publish(&message).await.unwrap();
        }
        client.close().await;
    });
    site.await_ledgers("t", "ssb");
    site.admin("topics compact t").unwrap();
    run(async {
        let client = site.server.client();
        let options = ConsumerOptions {
            read_compacted: true,
            ..ConsumerOptions::reader(Start::Earliest)
        };
        let received = receive(&client.subscribe("t", options).await.unwrap(), 2).await;
        assert_eq!([&received[0].1, &received[1].1], ["3", "24"]);
        client.close().await;
    });
}

#[test]
fn the_bookies_are_emptied_and_another_broker_reads_every_partition() {
    let store = Store::new(Kind::Directory);
    let flags = store.flags();
    let flags = flags.iter().map(String::as_str).chain(SETTINGS);
    let flags = Vec::from_iter(flags.chain(["--set=cluster.quorum=1/1/1"]));
    let mut cluster = Cluster::start(&["coord,bookie", "broker", "broker"], &flags);
    admin(cluster[1].server(), "topics create t --partitions 6").unwrap();
    let parts = Vec::from_iter((0..6).map(|index| format!("t-partition-{index}")));
    let stored = Vec::from_iter(
        parts
            .iter()
            .map(|it| publish(cluster[1].server(), it, texts(0..12))),
    );
    admin(cluster[1].server(), "topics unload t").unwrap();
    let ledgers_of_bookies = || {
        let route = |stored: &Stored| format!("/geminga/v1/ledgers/{}", stored[0].0.ledger);
        let is_there =
            |stored: &&Stored| cluster[2].server().http("GET", &route(stored), "").0 == 200;
        stored.iter().filter(is_there).count()
    };
    assert_eq!(ledgers_of_bookies(), 6);
    admin(cluster[2].server(), "topics offload t").unwrap();
    eventually(|| {
        (ledgers_of_bookies() == 0)
            .then_some(())
            .ok_or("some are left".into())
    });
    parts
        .iter()
        .for_each(|part| await_ledgers(cluster[1].server(), part, "ss"));

    let owners = Vec::from_iter(parts.iter().map(|part| cluster.owner(part)));
    assert!(owners.contains(&1) && owners.contains(&2), "{owners:?}");
    cluster[1].kill();
    for (part, stored) in parts.iter().zip(&stored) {
        eventually(|| (cluster.owner(part) == 2).then_some(()).ok_or(part.clone()));
        assert!(read_all(cluster[2].server(), part) == *stored);
    }
}

#[test]
fn objects_stay_readable_when_the_url_changes_or_goes() {
    let (mut site, second) = (
        Site::start(Store::new(Kind::Directory), &[]),
        Store::new(Kind::Directory),
    );
    let mut stored = site.fill("t", 0..10);
    site.admin("topics offload t").unwrap();
    site.await_ledgers("t", "s");
    site.kill();
    site.start_again(&[&second.flags()[0]]);
    stored.extend(site.fill("t", 10..20));
    site.admin("topics offload t").unwrap();
    site.await_ledgers("t", "ss");
    site.await_objects_of(&stored[..10]);
    assert!(!second.objects().is_empty());

    site.kill();
    site.server = Server::start(standalone(site.store.files.path().join("data")).args(SETTINGS));
    site.assert_holds("t", &stored);
    site.call("DELETE", "t");
    site.await_objects_of(&[]);
    eventually(|| second.objects().pop_first().map_or(Ok(()), Err));
}

#[test]
fn an_object_describes_itself_and_shows_damage() {
    let site = Site::start(Store::new(Kind::Directory), &[]);
    let stored = site.fill("t", 0..3);
    site.admin("topics offload t").unwrap();
    let path = site
        .store
        .directory()
        .join(site.store.objects().pop_first().unwrap());
    let inspect = || output_of(geminga().args(["inspect", "--json", "object"]).arg(&path));
    let shown: serde_json::Value = serde_json::from_str(&inspect().unwrap()).unwrap();
    assert_eq!(shown["topic"], "public/default/t");
    let numbers = ["ledger", "firstEntry", "lastEntry"].map(|field| &shown[field]);
    assert_eq!(numbers, [stored[0].0.ledger, 0, 2]);

    let mut bytes = std::fs::read(&path).unwrap();
    bytes[20_000] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    assert!(inspect().unwrap_err().contains("cannot use"));
    std::fs::write(&path, "a note").unwrap();
    assert!(inspect().unwrap_err().contains("not an object"));
}
