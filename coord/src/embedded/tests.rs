//! What only the embedded store does: keep a file, share syncs, and fail for good.

use bytes::Bytes;
use futures::executor::block_on;
use futures::future::join_all;
use geminga_shard::{sim, time};

use super::*;
use crate::SimulatedFile;
use crate::lease::GRACE;

fn watched() -> (Embedded, SimulatedFile) {
    let disk = SimulatedFile::default();
    let database = redb::Builder::new()
        .create_with_backend(disk.open())
        .unwrap();
    file::Kind::Standalone
        .initialise(&database, &|_| Ok(()))
        .unwrap();
    let database = Database::new(database).unwrap();
    (
        Embedded::start(database, "watched.redb".into()).unwrap(),
        disk,
    )
}

fn put(key: impl Into<String>) -> Txn {
    Txn::new().put(key, Bytes::from_static(b"value"))
}

fn refusal(path: &Path) -> String {
    let message = Embedded::open(path).err().expect("refused").to_string();
    assert!(message.contains(path.to_str().unwrap()), "{message}");
    message
}

#[test]
fn waiting_commits_share_a_sync() {
    let (store, disk) = watched();
    let metadata = store.metadata();
    let before = disk.syncs();
    disk.hold_syncs(true);
    let mut commits: Vec<_> = (0..500)
        .map(|n| Box::pin(metadata.commit(put(format!("/{n}")))))
        .collect();
    assert!(commits.iter_mut().all(|sent| sent.now_or_never().is_none()));
    disk.hold_syncs(false);
    let outcomes = block_on(join_all(commits));
    assert!(outcomes.iter().all(|it| matches!(it, Outcome::Applied(_))));
    assert!(disk.syncs() - before <= 10);
}

#[test]
fn a_failed_sync_is_final_and_reported() {
    let (store, disk) = watched();
    let metadata = store.metadata();
    assert!(store.failed().now_or_never().is_none());
    disk.fail_next_sync();
    let error = block_on(metadata.settle(put("/a"))).unwrap_err();
    assert!(error.to_string().contains("watched.redb"), "{error}");
    assert_eq!(block_on(store.failed()), error);

    assert_eq!(block_on(metadata.get("/a")), Err(error.clone()));
    assert_eq!(
        block_on(metadata.commit(put("/b"))),
        Outcome::Unknown(error)
    );
}

#[test]
fn keys_and_revisions_survive_a_stop_without_closing() {
    let dir = tempfile::tempdir().unwrap();
    let (path, copy) = (dir.path().join("a/b/store"), dir.path().join("copy"));
    let store = Embedded::open(&path).unwrap();
    let metadata = store.metadata();
    let kept = block_on(metadata.settle(put("/kept"))).unwrap();
    let last = block_on(metadata.settle(Txn::new().delete("/other"))).unwrap();
    std::fs::copy(&path, &copy).unwrap();
    assert!(refusal(&path).contains("another process"));
    store.close();
    assert_eq!(block_on(metadata.get("/kept")), Err(MetadataError::Closed));

    for path in [path, copy] {
        let store = Embedded::open(path).unwrap();
        let metadata = store.metadata();
        let stored = block_on(metadata.get("/kept")).unwrap();
        assert_eq!(stored.map(|stored| stored.revision), kept);
        assert!(block_on(metadata.settle(put("/next"))).unwrap() > last);
    }
}

#[test]
fn leases_and_their_keys_survive_a_restart() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    let store = Embedded::open(&path).unwrap();
    let metadata = store.metadata();
    let [kept, ended] =
        [(); 2].map(|()| block_on(metadata.grant(Duration::from_secs(600))).unwrap());
    let leased = |key, lease: Lease| Txn::new().put_leased(key, Bytes::new(), lease.id);
    for txn in [
        leased("/kept", kept),
        leased("/freed", kept),
        put("/freed"),
        leased("/ended", ended),
    ] {
        block_on(metadata.settle(txn)).unwrap().unwrap();
    }
    block_on(metadata.revoke(ended.id)).unwrap();
    store.close();

    let store = Embedded::open(&path).unwrap();
    let metadata = store.metadata();
    let keys = || -> Vec<_> {
        let rows = block_on(metadata.list_all("/")).unwrap().into_iter();
        rows.map(|(key, stored)| (key, stored.lease)).collect()
    };
    let freed = ("/freed".to_owned(), None);
    assert_eq!(keys(), [freed.clone(), ("/kept".to_owned(), Some(kept.id))]);
    assert_eq!(block_on(metadata.renew(kept)), Ok(true));
    assert_eq!(block_on(metadata.renew(ended)), Ok(false));
    block_on(metadata.revoke(kept.id)).unwrap();
    assert_eq!(keys(), [freed]);
}

#[test]
fn neither_a_restart_nor_a_stall_counts_against_a_lease() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    let (ttl, away) = (Duration::from_secs(3), Duration::from_secs(60));
    sim::run(1, async {
        let grant = Change::Grant(Lease::draw(ttl));
        let mut database = Database::open(&path).unwrap();
        database.commit([&grant], &mut |_| {}).unwrap();
        drop(database);
        for stall in [Duration::ZERO, away] {
            time::sleep(away).await;
            let database = Database::open(&path).unwrap();
            let mut worker = Worker::new(database, path.clone(), Arc::default());
            time::sleep(stall).await;
            let back = time::now();
            while worker.overdue().is_empty() {
                time::sleep(Duration::from_millis(200)).await;
            }
            assert_eq!(back.elapsed().as_secs(), (ttl + GRACE).as_secs());
        }
    });
}

#[test]
fn a_half_made_file_is_made_again() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("store.new"), [7; 5000]).unwrap();
    let store = Embedded::open(dir.path().join("store")).unwrap();
    assert_eq!(block_on(store.metadata().list_all("/")), Ok(Vec::new()));
}

#[test]
fn a_newer_damaged_or_emptied_file_is_refused_by_name() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    Embedded::open(&path).unwrap().close();
    let database = redb::Database::open(&path).unwrap();
    let write = database.begin_write().unwrap();
    let mut facts = write.open_table(file::FACTS).unwrap();
    facts.insert("format", 2).unwrap();
    drop(facts);
    write.commit().unwrap();
    drop(database);
    assert!(refusal(&path).contains("format version 2"));

    let mut bytes = std::fs::read(&path).unwrap();
    bytes[4096..].fill(0x55);
    for damaged in [&bytes[..], &bytes[..100], &[]] {
        std::fs::write(&path, damaged).unwrap();
        refusal(&path);
    }
}
