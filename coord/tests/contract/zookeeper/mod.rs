//! The ZooKeeper back end against real servers. `tests/zookeeper` runs these tests.

mod access;
mod ensemble;
mod failures;
mod limits;

use std::time::Duration;

use geminga_coord::zookeeper::ZooKeeper;
use geminga_coord::{Metadata, MetadataError, Outcome, Txn};
use geminga_shard::{block_on, time};

use self::ensemble::Ensemble;
use crate::etcd::cluster::Relay;
use crate::etcd::{PATIENCE, answers};
use crate::{applied, contract, text};

/// A client, once it is served.
async fn connect(addresses: &[impl AsRef<str>]) -> (ZooKeeper, Metadata) {
    let client = ZooKeeper::start(addresses, "", &Default::default()).unwrap();
    let store = client.metadata();
    answers(&store).await;
    (client, store)
}

/// Waits until just `expected` nodes lie below `path`.
async fn comes_to(ensemble: &Ensemble, path: &str, expected: usize) {
    let began = time::now();
    while ensemble.count(path) != expected && began.elapsed() < PATIENCE {
        time::sleep(Duration::from_millis(200)).await;
    }
    assert_eq!(ensemble.count(path), expected, "{path}");
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn zookeeper_keeps_the_contract() {
    let ensemble = Ensemble::lone();
    let run = async {
        let (client, store) = connect(&ensemble.clients).await;
        contract(store.clone()).await;
        drop(client);
        assert_eq!(store.get("/a").await, Err(MetadataError::Closed));
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn what_changes_between_a_commit_s_reads_and_its_write_is_noticed() {
    let ensemble = Ensemble::lone();
    let run = async {
        let relay = Relay::to(&ensemble.clients[0]);
        let (_slow, store) = connect(&[&relay.address]).await;
        let (_quick, rival) = connect(&ensemble.clients).await;
        let put = |key: &str| Txn::new().put(key, text("rival"));
        let overtaken = async |txn: Txn, meanwhile: Vec<Txn>| {
            relay.hold_answers(true);
            let overtake = async {
                // Were the reads later still, the outcome would only be easier to get right.
                time::sleep(Duration::from_millis(300)).await;
                for txn in meanwhile {
                    applied(&rival, txn).await;
                }
                relay.hold_answers(false);
            };
            futures::join!(store.commit(txn), overtake).0
        };
        // From now on the client knows the index, and reads all that it needs at once.
        applied(&store, Txn::new().put("/k/first", text(""))).await;

        // The node comes back with the version that it had.
        for then in [put("/k/a"), put("/k/other"), Txn::new().delete("/k/a")] {
            applied(&rival, Txn::new().delete("/k/a")).await;
            let unchanged = Txn::new().if_revision("/k/a", applied(&rival, put("/k/a")).await);
            let again = vec![Txn::new().delete("/k/a"), put("/k/a")];
            assert_eq!(
                overtaken(unchanged.and(then), again).await,
                Outcome::Rejected
            );
        }

        let absent = Txn::new().if_absent("/k/b").put("/k/c", text(""));
        assert_eq!(
            overtaken(absent, vec![put("/k/b")]).await,
            Outcome::Rejected
        );

        let deleted = overtaken(Txn::new().delete("/k/d"), vec![put("/k/d")]).await;
        assert!(matches!(deleted, Outcome::Applied(_)), "{deleted:?}");
        assert_eq!(rival.get("/k/d").await, Ok(None));

        // A write without a condition must still clear away what the key has gained.
        let lease = rival.grant(PATIENCE).await.unwrap();
        let large = Txn::new().put_leased("/k/a", vec![1; 100_000].into(), lease.id);
        let outcome = overtaken(Txn::new().put("/k/a", text("ours")), vec![large]).await;
        assert!(matches!(outcome, Outcome::Applied(_)), "{outcome:?}");
        assert_eq!(ensemble.count("/geminga/parts"), 256);
        assert_eq!(ensemble.count("/geminga/leased"), 1);

        // The key's place in the index moves to another page.
        let fill =
            |from| (from..from + 100).fold(Txn::new(), |txn, n| txn.and(put(&format!("/k/m{n}"))));
        let outcome = overtaken(put("/k/z"), vec![fill(100), fill(200), fill(300)]).await;
        assert!(matches!(outcome, Outcome::Applied(_)), "{outcome:?}");
        assert_eq!(crate::keys(&rival, "/k/z").await, ["/k/z"]);
    };
    block_on(run).unwrap();
}
