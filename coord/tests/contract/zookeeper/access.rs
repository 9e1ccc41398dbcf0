//! Whose nodes a client uses, and who else may.

use std::fs;
use std::time::Duration;

use geminga_coord::zookeeper::{Config, ZooKeeper};
use geminga_coord::{MetadataError, Txn, record};
use geminga_shard::{block_on, time};
use zookeeper_client::{Acls, CreateMode, Error};

use super::{Ensemble, answers, connect};
use crate::{applied, text};

async fn refusal(ensemble: &Ensemble, path: &str, config: &Config) -> String {
    let client = ZooKeeper::start(&ensemble.clients, path, config).unwrap();
    match client.metadata().settle(Txn::new().delete("/a")).await {
        Err(MetadataError::Failed(reason)) if reason.contains(&ensemble.clients[0]) => reason,
        other => panic!("{other:?}"),
    }
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn only_a_store_of_our_own_is_used() {
    let mut ensemble = Ensemble::lone();
    let run = async {
        let plain = CreateMode::Persistent.with_acls(Acls::anyone_all());
        ensemble.raw(async |zk| {
            for path in ["/pulsar/ledgers", "/other/layout", "/newer", "/prepared"] {
                zk.mkdir(path, &plain).await.unwrap();
            }
            let newer = record::seal(2, b"");
            zk.create("/newer/layout", &newer, &plain).await.unwrap();
        });
        for (path, why) in [
            ("/pulsar", "/pulsar holds another program's nodes"),
            ("/other", "/other holds another program's nodes"),
            ("/newer", "run a newer Geminga"),
        ] {
            let reason = refusal(&ensemble, path, &Config::default()).await;
            assert!(reason.contains(why), "{reason}");
            assert_eq!(ensemble.count(path), 1);
        }

        // Each has its own keys, whichever of its clients lays it out.
        let paths = ["/prepared", "/apps/a", "/apps/a", "/apps/b"];
        let start = |path| ZooKeeper::start(&ensemble.clients, path, &Config::default()).unwrap();
        let mut created = Vec::new();
        for client in paths.map(start) {
            let create = Txn::new().if_absent("/a").put("/a", text(""));
            answers(&client.metadata()).await;
            created.push(client.metadata().settle(create).await.unwrap().is_some());
        }
        assert_eq!(created, [true, true, false, true]);

        let (_old, store) = connect(&ensemble.clients).await;
        ensemble.kill(0);
        ensemble.wipe(0);
        ensemble.restart(0);
        for is_laid_out_anew in [false, true] {
            if is_laid_out_anew {
                connect(&ensemble.clients).await;
                // A refusal stands until the next greeting.
                time::sleep(Duration::from_secs(3)).await;
            }
            answers(&store).await;
            let Err(MetadataError::Failed(reason)) = store.get("/a").await else {
                panic!("an emptied ZooKeeper passes for the store");
            };
            assert!(reason.contains("no longer holds the store"), "{reason}");
        }
    };
    block_on(run).unwrap();
}

#[test]
#[ignore = "needs ZooKeeper: run tests/zookeeper"]
fn a_password_protects_every_node() {
    let (ensemble, files) = (Ensemble::lone(), tempfile::tempdir().unwrap());
    let config = |name: &str, contents: &str| {
        fs::write(files.path().join(name), contents).unwrap();
        Config {
            user: Some("geminga".into()),
            password_file: Some(files.path().join(name)),
        }
    };
    let run = async {
        let (right, saved) = (
            config("a", "open: sesame"),
            config("b", "\u{feff}open: sesame\r\n"),
        );
        let open = CreateMode::Persistent.with_acls(Acls::anyone_all());
        ensemble.raw(async |zk| zk.mkdir("/apps/safe", &open).await.unwrap());
        let writer = ZooKeeper::start(&ensemble.clients, "/apps/safe", &right).unwrap();
        let store = writer.metadata();
        answers(&store).await;
        let lease = store.grant(super::PATIENCE).await.unwrap();
        applied(
            &store,
            Txn::new().put_leased("/k/a", vec![1; 600_000].into(), lease.id),
        )
        .await;
        let reader = ZooKeeper::start(&ensemble.clients, "/apps/safe", &saved).unwrap();
        answers(&reader.metadata()).await;
        assert!(reader.metadata().get("/k/a").await.unwrap().is_some());

        let paths = ensemble.raw(async |zk| {
            zk.auth("digest", b"geminga:open: sesame").await.unwrap();
            let (mut paths, mut listed) = (vec!["/apps/safe".to_owned()], 0);
            while let Some(parent) = paths.get(listed).cloned() {
                let names = zk.list_children(&parent).await.unwrap();
                paths.extend(names.iter().map(|name| format!("{parent}/{name}")));
                listed += 1;
            }
            paths
        });
        assert!(paths.iter().any(|path| path.ends_with("|k|a")));
        ensemble.raw(async |zk| {
            for path in &paths {
                assert_eq!(zk.get_data(path).await, Err(Error::NoAuth), "{path}");
            }
        });

        for wrong in [config("c", "open: barley"), Config::default()] {
            let reason = refusal(&ensemble, "/apps/safe", &wrong).await;
            assert!(reason.contains("zookeeper.password_file"), "{reason}");
        }
        connect(&ensemble.clients).await;
        let made = ZooKeeper::start(&ensemble.clients, "/made", &right).unwrap();
        answers(&made.metadata()).await;
        assert_eq!(
            ensemble.raw(async |zk| zk.list_children("/made").await),
            Err(Error::NoAuth)
        );
        let reason = refusal(&ensemble, "", &right).await;
        assert!(reason.contains("/geminga is open to everybody"), "{reason}");
    };
    block_on(run).unwrap();
}
