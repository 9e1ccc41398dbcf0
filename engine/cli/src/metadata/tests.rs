use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::pin::pin;

use bytes::Bytes;
use futures::future::{Either, select};
use geminga_coord::simulated::{Faults, Simulated};
use geminga_coord::{Revision, Txn};
use geminga_ledger_client::restore::Origin;
use geminga_shard::sim::{self, Simulation};
use geminga_shard::{random, time};

use super::file::{Draft, Row};
use super::*;

const ORIGIN: Origin = Origin {
    id: 7,
    taken_ms: 9,
    was_running: false,
};

fn row(key: &str, value: impl Into<Bytes>) -> Row {
    Row {
        key: key.to_owned(),
        revision: Revision(3),
        value: value.into(),
    }
}

fn written(origin: Origin, rows: &[Row]) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("backup");
    let mut draft = Draft::beside(&path, origin).unwrap();
    rows.iter().for_each(|row| draft.push(row).unwrap());
    draft.end().unwrap();
    assert!(!path.exists());
    draft.publish(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    std::fs::read(path).unwrap()
}

fn rows_in(path: &Path) -> Result<Vec<Row>> {
    let mut backup = Backup::open(path)?;
    std::iter::from_fn(|| backup.next_row().transpose()).collect()
}

fn read(bytes: &[u8]) -> Result<Vec<Row>, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), bytes).unwrap();
    rows_in(file.path()).map_err(|error| format!("{error:#}"))
}

#[test]
fn a_version_1_file_stays_readable() {
    let rows = vec![row("/a", "one"), row("/b\0é", "")];
    let stored = include_bytes!("backup-v1.bin");
    assert_eq!(written(ORIGIN, &rows), stored);
    assert_eq!(read(stored), Ok(rows));
}

#[test]
fn every_cut_and_every_flipped_bit_is_refused() {
    let sound = written(ORIGIN, &[row("/a", "one")]);
    for length in 0..sound.len() {
        assert!(read(&sound[..length]).is_err(), "{length} bytes");
    }
    for bit in 0..sound.len() * 8 {
        let mut flipped = sound.clone();
        flipped[bit / 8] ^= 1 << (bit % 8);
        assert!(read(&flipped).is_err(), "bit {bit}");
    }
    assert!(read(&[&sound[..], b"\n"].concat()).is_err());
}

#[test]
fn frames_that_are_missing_or_from_elsewhere_are_refused() {
    let largest = vec![1; geminga_coord::TXN_BYTES_MAX];
    let rows = ["/a", "/b"].map(|key| row(key, largest.clone()));
    let [ours, theirs] = [7, 8].map(|id| written(Origin { id, ..ORIGIN }, &rows));
    assert!(read(&ours) == Ok(rows.into()));
    let frame = 4 + u32::from_le_bytes(ours[8..12].try_into().unwrap()) as usize;
    let (second, third) = (8 + frame, 8 + 2 * frame);
    let faults = [
        (ours[..third].to_vec(), "cut short"),
        ([&ours[..second], &ours[third..]].concat(), "somewhere else"),
        (
            [&ours[..second], &theirs[second..]].concat(),
            "somewhere else",
        ),
    ];
    for (bytes, expected) in faults {
        assert!(read(&bytes).is_err_and(|it| it.contains(expected)));
    }
    let newer = geminga_coord::record::seal(2, &[]);
    let newer = [&ours[..8], &8u32.to_le_bytes(), &newer[..]].concat();
    assert!(read(&newer).is_err_and(|it| it.contains("newer Geminga")));
}

type Contents = BTreeMap<String, Bytes>;

/// Backs up a store of several pages while transactions each change keys all over it.
async fn back_up_a_busy_store() {
    let (store, dir) = (Simulated::new(), tempfile::tempdir().unwrap());
    let (metadata, path) = (store.metadata(), dir.path().join("backup"));
    let key = |number: u64| format!("/keys/{number:03}");
    let first = Contents::from_iter((0..600).map(|it| (key(it), Bytes::new())));
    for some in Vec::from_iter(&first).chunks(100) {
        let put = |txn: Txn, (key, value): &(&String, &Bytes)| txn.put(*key, (*value).clone());
        metadata
            .settle(some.iter().fold(Txn::new(), put))
            .await
            .unwrap();
    }
    let lease = metadata.grant(std::time::Duration::from_secs(3600)).await;
    let lease = lease.unwrap().id;

    let history = Cell::new(Vec::new());
    let change = async {
        for step in 0u64.. {
            // Two hot keys, on the first page and the last, and one that comes or goes.
            let (hot, value) = (random::below(6), Bytes::from(step.to_string()));
            let changes = [
                (key(hot), Some(value.clone())),
                (key(599 - hot), Some(value.clone())),
                (
                    key(10 + random::below(500)),
                    (step % 2 == 0).then_some(value.clone()),
                ),
            ];
            let mut txn = Txn::new().put_leased("/members/load", value, lease);
            for (key, value) in changes.clone() {
                txn = match value {
                    Some(value) => txn.put(key, value),
                    None => txn.delete(key),
                };
            }
            history.set([history.take(), vec![changes]].concat());
            metadata.settle(txn).await.unwrap();
            time::sleep(std::time::Duration::from_micros(random::below(200))).await;
        }
    };
    let snapshot = match select(pin!(snapshot::take(&metadata, &path)), pin!(change)).await {
        Either::Left((snapshot, _)) => snapshot,
        Either::Right(_) => unreachable!(),
    };
    let snapshot = snapshot.unwrap();
    assert!(snapshot.was_busy);
    snapshot.draft.publish(&path).unwrap();
    assert_eq!(dir.path().read_dir().unwrap().count(), 1);
    let rows = rows_in(&path).unwrap();
    assert!(rows.is_sorted_by(|a, b| a.key < b.key));
    let copy = Contents::from_iter(rows.into_iter().map(|it| (it.key, it.value)));
    let mut state = first;
    let was_so = history.take().into_iter().any(|changes| {
        for (key, value) in changes {
            match value {
                Some(value) => state.insert(key, value),
                None => state.remove(&key),
            };
        }
        state == copy
    });
    assert!(was_so, "the store was never like this");
}

#[test]
fn a_backup_of_a_busy_store_is_that_store_at_one_moment() {
    for seed in sim::seeds(20) {
        sim::run(seed, back_up_a_busy_store());
    }
}

#[test]
#[should_panic(expected = "never like this")]
fn without_a_still_moment_it_would_not_be() {
    for seed in 0..40 {
        let simulation = Simulation::new(seed).plant("a_backup_takes_keys_that_changed_again");
        simulation.run(back_up_a_busy_store());
    }
}

#[test]
fn a_change_that_the_watch_misses_is_noticed() {
    sim::run(1, async {
        let (store, dir) = (Simulated::new(), tempfile::tempdir().unwrap());
        let (metadata, path) = (store.metadata(), dir.path().join("backup"));
        let put = async |key: &str| metadata.settle(Txn::new().put(key, Bytes::new())).await;
        let change = async {
            // The first draft is of the store at rest, and the second has a watch.
            let (mut drafts, mut has_missed) = (BTreeSet::new(), false);
            loop {
                put("/busy").await.unwrap();
                let files = dir.path().read_dir().unwrap().map(|it| it.unwrap());
                drafts.extend(files.map(|it| it.file_name()));
                if drafts.len() > 1 && !std::mem::replace(&mut has_missed, true) {
                    store.set_faults(Faults {
                        dropped_event_percent: 100,
                        ..Faults::default()
                    });
                    put("/a-missed").await.unwrap();
                    store.set_faults(Faults::default());
                    return std::future::pending::<()>().await;
                }
            }
        };
        for number in 0..2000 {
            put(&format!("/keys/{number}")).await.unwrap();
        }
        let (taking, change) = (pin!(snapshot::take(&metadata, &path)), pin!(change));
        let Either::Left((snapshot, _)) = select(taking, change).await else {
            unreachable!()
        };
        assert_eq!(store.dropped_events(), 1);
        assert_eq!(snapshot.unwrap().keys, 2002);
    });
}

#[test]
fn a_backup_says_whether_nodes_were_running() {
    sim::run(1, async {
        let (metadata, dir) = (Simulated::new().metadata(), tempfile::tempdir().unwrap());
        let path = dir.path().join("backup");
        let lease = metadata.grant(std::time::Duration::from_secs(60)).await;
        let member = Txn::new().put_leased("/members/a", Bytes::new(), lease.unwrap().id);
        for is_running in [false, true] {
            let snapshot = snapshot::take(&metadata, &path).await.unwrap();
            snapshot.draft.publish(&path).unwrap();
            assert_eq!(Backup::open(&path).unwrap().origin.was_running, is_running);
            metadata.settle(member.clone()).await.unwrap();
        }
    });
}

#[test]
fn a_store_at_rest_is_only_read() {
    sim::run(1, async {
        let (metadata, dir) = (Simulated::new().metadata(), tempfile::tempdir().unwrap());
        let put = async || metadata.settle(Txn::new().put("/a", Bytes::new())).await;
        let before = put().await.unwrap().unwrap();
        let snapshot = snapshot::take(&metadata, &dir.path().join("b")).await;
        assert!(snapshot.is_ok_and(|it| it.keys == 1 && !it.was_busy));
        assert_eq!(put().await, Ok(Some(Revision(before.0 + 1))));
    });
}
