//! Real files and threads: identity, refusals, damage, shared syncs, and a stopped member's keys.

use std::path::Path;
use std::{env, fs};

use futures::future::join_all;
use geminga_coord::Outcome;
use geminga_coord::embedded::file::Kind;
use geminga_coord::embedded::{Embedded, is_replicated};
use geminga_shard::time;
use openraft::storage::IOFlushed;
use openraft::type_config::TypeConfigExt;

use super::super::file::{Place, fill};
use super::*;
use crate::types::Types;

fn real<T>(test: impl Future<Output = T>) -> T {
    geminga_shard::block_on(Box::pin(test)).unwrap()
}

fn open(path: &Path) -> Storage {
    Storage::start(StoreFile::open(path).unwrap()).unwrap()
}

fn refusal(path: &Path) -> String {
    let message = StoreFile::open(path).err().expect("refused").to_string();
    assert!(message.contains(path.to_str().unwrap()), "{message}");
    message
}

/// Gives it a group, a vote, and a log whose last entry is not applied.
async fn populate(storage: &Storage) {
    storage.set_group(GroupId(5)).await.unwrap();
    let leased = Txn::new().put_leased("/leased", Bytes::new(), LeaseId(3));
    let spend = Command::Spend(vec![(LeaseId(3), Duration::from_millis(700))]);
    let applied = vec![
        founding(),
        once(1, Write::Grant(lease(3))),
        once(2, Write::Commit(leased)),
        entry(1, 3, spend),
    ];
    let mut log = storage.log();
    log.blocking_append(applied.clone()).await.unwrap();
    storage.apply(applied).await.unwrap();
    log.purge(log_id(1, 1)).await.unwrap();
    log.save_vote(&Vote::new_committed(1, MemberId(7)))
        .await
        .unwrap();
    log.blocking_append([once(4, put("/last", 200))])
        .await
        .unwrap();
}

/// Leaves at `path` the file of a member that was killed, and gives its id.
async fn killed_member(path: &Path) -> MemberId {
    let running = path.with_extension("running");
    let storage = open(&running);
    populate(&storage).await;
    fs::copy(&running, path).unwrap();
    assert!(refusal(&running).contains("another process"));
    storage.close().await;
    assert_eq!(storage.get("/a".into()).await, Err(MetadataError::Closed));
    storage.member_id()
}

/// Checks what [`populate`] stored, as it did in the sample file.
pub(super) async fn assert_populated(storage: &Storage) {
    let mut log = storage.log();
    assert_eq!(storage.group(), Some(GroupId(5)));
    assert_eq!(
        log.read_vote().await.unwrap(),
        Some(Vote::new_committed(1, MemberId(7)))
    );
    let state = log.get_log_state().await.unwrap();
    assert_eq!(state.last_purged_log_id, Some(log_id(1, 1)));
    assert_eq!(state.last_log_id, Some(log_id(1, 4)));
    assert_eq!(storage.revision(), Revision(3));
    assert_eq!(storage.leases(), [(lease(3), Duration::from_millis(700))]);
    let row = storage.get("/leased".into()).await.unwrap().unwrap();
    assert_eq!((row.revision, row.lease), (Revision(2), Some(LeaseId(3))));
    let mut rest = log.try_get_log_entries(4..).await.unwrap();
    rest.push(entry(1, 5, write(1, 0, Write::Grant(lease(3)))));
    let expected = [4, 1].map(|at| Written::Applied(Revision(at)));
    assert_eq!(storage.apply(rest).await.unwrap(), expected);
}

#[test]
fn a_member_is_itself_after_a_kill_and_another_once_its_file_is_gone() {
    real(async {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store");
        let id = killed_member(&path).await;
        let storage = open(&path);
        assert_eq!(storage.member_id(), id);
        assert_populated(&storage).await;
        assert_eq!(storage.set_group(GroupId(5)).await, Ok(()));
        assert!(storage.set_group(GroupId(6)).await.is_err());
        storage.close().await;

        fs::remove_file(&path).unwrap();
        let storage = open(&path);
        assert_ne!(storage.member_id(), id);
        assert_eq!(storage.group(), None);
        storage.close().await;
    });
}

#[test]
fn standalone_and_a_member_refuse_each_others_file() {
    let dir = tempfile::tempdir().unwrap();
    let (alone, member) = (dir.path().join("alone"), dir.path().join("member"));
    Embedded::open(&alone).unwrap().close();
    drop(StoreFile::open(&member).unwrap());
    assert!(refusal(&alone).contains("it belongs to `geminga standalone`"));
    let message = Embedded::open(&member).err().unwrap().to_string();
    assert!(message.contains("with the coord role"), "{message}");
    assert!(!is_replicated(&alone).unwrap() && is_replicated(&member).unwrap());
    assert!(read_stopped(&alone).is_err());
}

/// Taking the commit before the last for the file's state would withdraw a promise.
#[test]
fn damage_is_refused_with_advice_and_never_undoes_a_commit() {
    real(async {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store");
        killed_member(&path).await;
        let whole = fs::read(&path).unwrap();
        let mut damaged = vec![
            Vec::new(),
            whole[..100].to_vec(),
            whole[..whole.len() / 2].to_vec(),
        ];
        for (page, bytes) in whole.chunks(4096).enumerate() {
            if bytes.iter().any(|byte| *byte != 0) {
                damaged.push(whole.clone());
                damaged.last_mut().unwrap()[page * 4096 + 6] ^= 0x40;
            }
        }
        let mut refused = 0;
        for bytes in damaged {
            fs::write(&path, bytes).unwrap();
            match StoreFile::open(&path) {
                Err(error) => {
                    assert!(error.to_string().contains("move this file away"), "{error}");
                    refused += 1;
                }
                // The page was not in use.
                Ok(file) => {
                    let storage = Storage::start(file).unwrap();
                    assert_populated(&storage).await;
                    storage.close().await;
                }
            }
        }
        assert!(refused >= 8, "{refused}");
    });
}

#[test]
fn a_log_with_a_hole_or_a_newer_entry_is_refused() {
    let newer = geminga_coord::record::seal(2, b"");
    for (entry, expected) in [
        (None, "lacks entry 3"),
        (Some(newer), "run a newer Geminga"),
    ] {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store");
        real(killed_member(&path));
        let database = redb::Database::open(&path).unwrap();
        let write = database.begin_write().unwrap();
        let mut log = write.open_table(tables::LOG).unwrap();
        log.remove(3).unwrap();
        if let Some(entry) = &entry {
            log.insert(3, &entry[..]).unwrap();
        }
        drop(log);
        write.commit().unwrap();
        drop(database);
        let message = refusal(&path);
        assert!(message.contains(expected), "{message}");
        assert_eq!(message.contains("move this file away"), entry.is_none());
    }
}

#[test]
fn a_stopped_members_keys_include_its_whole_log_and_reading_them_changes_nothing() {
    real(async {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store");
        assert!(read_stopped(&path).is_err() && !path.exists());
        drop(StoreFile::open(&path).unwrap());
        let message = read_stopped(&path).err().unwrap().to_string();
        assert!(message.contains("never joined a group"), "{message}");

        killed_member(&path).await;
        let metadata = read_stopped(&path).unwrap();
        let rows = metadata.list_all("/").await.unwrap().into_iter();
        let rows: Vec<_> = rows.map(|(key, row)| (key, row.lease)).collect();
        assert_eq!(
            rows,
            [("/last".into(), None), ("/leased".into(), Some(LeaseId(3)))]
        );
        assert_eq!(
            metadata.get("/last").await.unwrap().unwrap().value.len(),
            200
        );
        let outcome = metadata.commit(Txn::new().delete("/last")).await;
        assert!(matches!(
            outcome,
            Outcome::Unknown(MetadataError::Invalid(_))
        ));
        assert!(refusal(&path).contains("another process"));
        drop(metadata);
        let storage = open(&path);
        assert_populated(&storage).await;
        storage.close().await;
    });
}

#[test]
fn appends_share_a_sync_and_neither_reads_nor_applying_need_one() {
    real(async {
        let file = SimulatedFile::default();
        let database = redb::Builder::new()
            .create_with_backend(file.open())
            .unwrap();
        Kind::Replicated.initialise(&database, &fill).unwrap();
        let opened = StoreFile::read(database, Place::Path("watched.redb".into()));
        let storage = Storage::start(opened.unwrap()).unwrap();
        populate(&storage).await;

        let (before, mut log, mut flushes) = (file.syncs(), storage.log(), Vec::new());
        file.hold_syncs(true);
        for index in 5..300 {
            let (sender, flushed) = Types::oneshot();
            let entries = [once(index, put("/a", 10))];
            log.append(entries, IOFlushed::signal(sender))
                .await
                .unwrap();
            flushes.push(flushed);
            while file.syncs() == before {
                time::sleep(Duration::from_millis(1)).await;
            }
        }
        let entries = log.try_get_log_entries(4..).await.unwrap();
        assert_eq!(entries.len(), 296);
        let read = time::timeout(Duration::from_secs(30), storage.get("/leased".into())).await;
        let confirmed = futures::FutureExt::now_or_never(&mut flushes[0]).is_some();
        file.hold_syncs(false);
        assert!(read.unwrap().unwrap().is_some() && !confirmed);
        assert!(
            join_all(flushes)
                .await
                .iter()
                .all(|it| matches!(it, Ok(Ok(()))))
        );
        // Two commits, of two syncs each, and perhaps one because the file has grown.
        let syncs = file.syncs();
        assert!(syncs - before <= 5, "{}", syncs - before);
        storage.apply(entries[..10].to_vec()).await.unwrap();
        assert!(file.syncs() - syncs <= 1);
        storage.close().await;
    });
}

/// `GEMINGA_SNAPSHOT_KEYS=2000000` with `--nocapture` measures a store of that size.
#[test]
fn a_large_store_is_copied_a_piece_at_a_time() {
    let keys = env::var("GEMINGA_SNAPSHOT_KEYS").map_or(5000, |keys| keys.parse::<u64>().unwrap());
    let key = |number: u64| format!("/ledgers/{number:016x}");
    real(async {
        let dir = tempfile::tempdir().unwrap();
        let [leader, follower] = ["leader", "follower"].map(|name| open(&dir.path().join(name)));
        for index in 1..=keys / 100 {
            let numbers = (index - 1) * 100..index * 100;
            let txn = numbers.fold(Txn::new(), |txn, n| txn.put(key(n), vec![1; 200].into()));
            leader
                .apply(vec![once(index, Write::Commit(txn))])
                .await
                .unwrap();
        }
        let began = time::now();
        let (mut data, mut pieces) = (leader.view().await.unwrap().snapshot, 0);
        while let Some(piece) = data.next_piece().await.unwrap() {
            assert!(piece.len() < 2 * leader.limits.piece_bytes);
            pieces += 1;
            if let Some(whole) = follower.receive(piece).await.unwrap() {
                follower.install(whole.snapshot).await.unwrap();
            }
        }
        let copied = began.elapsed();
        follower.close().await;
        let follower = open(&dir.path().join("follower"));
        let opened = began.elapsed() - copied;
        let last = follower.list("/".into(), key(keys - 1), 9).await.unwrap();
        assert_eq!((last.len(), follower.revision()), (1, leader.revision()));
        assert!(pieces > 3);
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let peak = status
            .lines()
            .find(|line| line.starts_with("VmHWM"))
            .unwrap();
        let bytes = follower.size_bytes();
        println!("{keys} keys, {bytes} bytes: copied in {copied:?}, opened in {opened:?}; {peak}");
        leader.close().await;
        follower.close().await;
    });
}
