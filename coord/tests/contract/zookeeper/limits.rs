//! More and larger keys than fit ZooKeeper's requests and listings, and what is left of them.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use geminga_coord::{Metadata, MetadataError, TXN_OPERATIONS_MAX, Txn};
use geminga_shard::{block_on, random, time};

use super::{Ensemble, comes_to, connect};
use crate::{applied, hint, keys, text};

/// Three pages, of which two have an entry.
const EMPTY_INDEX: usize = 5;

async fn settled(store: &Metadata, txn: Txn) {
    assert!(store.settle(txn).await.unwrap().is_some());
}

/// What ZooKeeper's own client, which takes 1 MiB, would be sent for the largest of them.
fn largest_listing(ensemble: &Ensemble, parent: &str) -> usize {
    ensemble.raw(async |zk| {
        let bytes = |names: &[String]| names.iter().map(|name| 4 + name.len()).sum::<usize>();
        let children = zk.list_children(parent).await.unwrap();
        let mut largest = bytes(&children);
        for child in children {
            let names = zk.list_children(&format!("{parent}/{child}")).await;
            largest = largest.max(bytes(&names.unwrap_or_default()));
        }
        largest
    })
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn a_prefix_with_many_keys_is_listed_in_order_and_leaves_nothing() {
    let wanted = std::env::var("GEMINGA_TEST_KEYS").map(|keys| keys.parse().unwrap());
    // Enough to split a page of the middle level, and for over 1 MiB of names.
    let count: usize = wanted.unwrap_or(12_000);
    let key = |n: usize| format!("/many/{n:090}");
    let ensemble = Ensemble::lone();
    let run = async {
        let (_client, store) = connect(&ensemble.clients).await;
        let (_other, reader) = connect(&ensemble.clients).await;
        let in_hundreds = async |change: fn(Txn, String) -> Txn| {
            let batch = |from: usize| {
                (from..count.min(from + 100))
                    .map(key)
                    .fold(Txn::new(), change)
            };
            let batches = stream::iter((0..count).step_by(100).map(batch));
            batches
                .for_each_concurrent(2, |txn| settled(&store, txn))
                .await;
        };
        let began = time::now();
        in_hundreds(|txn, key| txn.put(key, text("value"))).await;
        println!("{count} keys written in {:.1?}", began.elapsed());

        let began = time::now();
        let (mut pages, mut listed) = (reader.pages("/many/", 512), 0);
        while let Some(page) = pages.try_next().await.unwrap() {
            for (found, _) in page {
                assert_eq!(found, key(listed));
                listed += 1;
            }
        }
        assert_eq!(listed, count);
        println!("{count} keys listed in {:.1?}", began.elapsed());
        for parent in ["/geminga/index", "/geminga/keys/|many|"] {
            assert!(largest_listing(&ensemble, parent) < 1 << 20, "{parent}");
        }

        in_hundreds(|txn, key| txn.delete(key)).await;
        assert_eq!(reader.list_all("/").await, Ok(Vec::new()));
        comes_to(&ensemble, "/geminga/index", EMPTY_INDEX).await;
        assert_eq!(ensemble.count("/geminga/keys/|many|"), 256);
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn clients_that_split_and_merge_the_same_pages_lose_no_key() {
    let ensemble = Ensemble::lone();
    // Long keys make for small pages. The writers' keys alternate, so they share every page.
    let key = |writer: usize, n: u64| format!("/shared/{n:03}/{writer}/{}", "x".repeat(2000));
    let write = async |writer: usize| {
        let (client, store) = connect(&ensemble.clients).await;
        let mut model = BTreeMap::new();
        for round in 0..40 {
            let (from, deleting) = (random::below(100), random::below(5) < 1 + round / 12);
            let mut txn = Txn::new().put("/shared/stamp", text(""));
            let chosen: Vec<_> = (from..from + 16).map(|n| key(writer, n)).collect();
            for key in &chosen {
                txn = match model.remove(key) {
                    Some(revision) => txn.if_revision(key, revision),
                    None => txn.if_absent(key),
                };
                txn = if deleting {
                    txn.delete(key)
                } else {
                    txn.put(key, text(""))
                };
            }
            let revision = applied(&store, txn).await;
            model.extend(
                chosen
                    .into_iter()
                    .filter(|_| !deleting)
                    .map(|key| (key, revision)),
            );
            if round % 4 == 3 {
                let rows = store.list_all("/shared/").await.unwrap().into_iter();
                let own = rows.filter(|(key, _)| key.contains(&format!("/{writer}/")));
                let own: Vec<_> = own.map(|(key, row)| (key, row.revision)).collect();
                assert!(own == Vec::from_iter(model.clone()), "round {round}");
            }
        }
        for key in model.into_keys() {
            applied(&store, Txn::new().delete(key)).await;
        }
        client
    };
    let run = async {
        let clients = join_all((0..3).map(write)).await;
        let store = clients[0].metadata();
        assert_eq!(keys(&store, "").await, ["/shared/stamp"]);
        comes_to(&ensemble, "/geminga/index", EMPTY_INDEX + 1).await;
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn any_keys_and_the_largest_transactions_fit() {
    let ensemble = Ensemble::lone();
    let run = async {
        let (_client, store) = connect(&ensemble.clients).await;
        let mut watch = store.watch("").await.unwrap();
        let longest = "é".repeat(4096);
        let odd = [
            "\0", ".", "..", "/", "//", "/./", "/a/../b", "a@1", "|", "Į", &longest, "🦀",
        ];
        for key in odd {
            applied(&store, Txn::new().if_absent(key).put(key, text(key))).await;
            assert_eq!(store.get(key).await.unwrap().unwrap().value, text(key));
            assert_eq!(hint(&mut watch).await.as_deref(), Some(key));
        }
        let mut sorted = odd;
        sorted.sort_unstable();
        assert_eq!(keys(&store, "").await, sorted);
        applied(&store, odd.into_iter().fold(Txn::new(), Txn::delete)).await;

        // As many notes as a log writes at once, under the longest names that a broker takes.
        let each = |name: &str, change: &dyn Fn(Txn, String) -> Txn| {
            let keys = (0..TXN_OPERATIONS_MAX).map(|n| format!("/logs/notes/{n:025}/{name}"));
            keys.fold(Txn::new(), change)
        };
        let name = "é".repeat(512);
        for bytes in [9000, 100, 10_000] {
            let value = Bytes::from(vec![bytes as u8; bytes]);
            applied(&store, each(&name, &|txn, key| txn.put(key, value.clone()))).await;
            let rows = store.list_all("/logs/").await.unwrap();
            assert_eq!(rows.len(), TXN_OPERATIONS_MAX);
            assert!(rows.iter().all(|(_, row)| row.value == value));
        }
        assert!(largest_listing(&ensemble, "/geminga/index") < 1 << 20);
        applied(&store, each(&name, &|txn, key| txn.delete(key))).await;

        let too_long = Txn::new().put(longest + "x", text(""));
        let too_many = each(&name.repeat(4), &|txn, key| {
            txn.put(key, vec![0; 200].into())
        });
        for txn in [too_long, too_many] {
            let refused = store.settle(txn).await;
            assert!(
                matches!(refused, Err(MetadataError::Invalid(_))),
                "{refused:?}"
            );
        }
        assert_eq!(store.list_all("").await, Ok(Vec::new()));
        assert_eq!(ensemble.count("/geminga/parts"), 256);
        assert_eq!(ensemble.count("/geminga/staged"), 0);
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn a_large_value_is_read_whole_while_it_is_replaced() {
    let ensemble = Ensemble::lone();
    let run = async {
        let (_client, store) = connect(&ensemble.clients).await;
        let (_other, reader) = connect(&ensemble.clients).await;
        let value = |n: u8| Bytes::from(vec![n; 600_000]);
        applied(&store, Txn::new().put("/large", value(0))).await;
        let write = async {
            for n in 1..=20 {
                applied(&store, Txn::new().put("/large", value(n))).await;
            }
        };
        let read = async {
            let mut last = 0;
            while last < 20 {
                let found = reader.get("/large").await.unwrap().unwrap().value;
                assert!(found[0] >= last && found == value(found[0]));
                last = found[0];
            }
        };
        futures::join!(write, read);
        assert_eq!(ensemble.count("/geminga/parts"), 256 + 2);
    };
    block_on(run).unwrap();
}
