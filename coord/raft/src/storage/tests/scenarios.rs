//! Outcomes, snapshots in transit, the ring and the log's length, one story at a time.

use futures::FutureExt;
use geminga_coord::TXN_BYTES_MAX;
use geminga_shard::{sim, time};

use super::*;

/// Has applied the entries up to `last`, each of which wrote a key.
async fn filled(limits: Limits, last: u64, value_bytes: usize) -> Storage {
    let storage = fresh(limits);
    let writes = (1..=last).map(|index| once(index, put(format!("/{index}"), value_bytes)));
    let entries: Vec<_> = [founding()].into_iter().chain(writes).collect();
    storage
        .log()
        .blocking_append(entries.clone())
        .await
        .unwrap();
    storage.apply(entries).await.unwrap();
    storage
}

fn is_refused<T>(result: Result<T, MetadataError>) -> bool {
    matches!(result, Err(MetadataError::Invalid(_)))
}

#[test]
fn a_repeated_write_keeps_its_outcome_until_it_is_forgotten_and_never_applies_again() {
    sim::run(1, async {
        let storage = filled(SMALL, 0, 0).await;
        let create = Write::Commit(Txn::new().if_absent("/a").put("/a", Bytes::new()));
        let (won, lost) = (write(1, 0, create.clone()), write(2, 0, create.clone()));
        let delete = write(3, 2, Write::Commit(Txn::new().delete("/a")));
        let first = [
            entry(1, 1, won.clone()),
            entry(1, 2, lost.clone()),
            entry(1, 3, delete),
        ];
        let results = storage.apply(first.to_vec()).await.unwrap();
        assert_eq!(
            results[..2],
            [Written::Applied(Revision(1)), Written::Rejected]
        );

        for index in 4..30 {
            let which = index as usize % 2;
            let repeat = entry(2, index, [&won, &lost][which].clone());
            let expected = match index <= SMALL.outcome_entries {
                true => results[which],
                false => Written::Forgotten,
            };
            assert_eq!(storage.apply(vec![repeat]).await.unwrap(), [expected]);
        }
        let from_another_store = entry(2, 30, write(4, 30, create));
        let results = storage.apply(vec![from_another_store]).await.unwrap();
        assert_eq!(results, [Written::Forgotten]);
        assert_eq!(storage.get("/a".into()).await, Ok(None));
    });
}

#[test]
fn a_snapshot_shows_the_moment_it_was_taken() {
    sim::run(1, async {
        let (leader, follower) = (filled(SMALL, 20, 100).await, filled(SMALL, 2, 5).await);
        let (then, old) = (contents(&leader).await, contents(&follower).await);
        follower.set_group(GroupId(5)).await.unwrap();
        let standing = follower.standing.borrow().clone();
        let mut data = leader.view().await.unwrap().snapshot;
        let mut index = 20;
        let whole = loop {
            index += 1;
            let change = Txn::new()
                .delete("/9")
                .put(format!("/z{index}"), Bytes::new());
            leader
                .apply(vec![once(index, Write::Commit(change))])
                .await
                .unwrap();
            let piece = data.next_piece().await.unwrap().unwrap();
            assert!(piece.len() < 3 * SMALL.piece_bytes);
            let received = follower.receive(piece).await.unwrap();
            assert_eq!(contents(&follower).await, old);
            if let Some(whole) = received {
                break whole;
            }
        };
        assert_eq!(data.next_piece().await, Ok(None));
        follower.install(whole.snapshot).await.unwrap();
        assert_eq!(contents(&follower).await, then);
        assert_eq!(*follower.standing.borrow(), standing);
        assert_eq!(follower.changes(Revision(19)), None);
        assert_eq!(follower.changes(Revision(20)).unwrap().keys, []);
    });
}

#[test]
fn stray_repeated_and_damaged_pieces_are_refused_and_leave_nothing_behind() {
    sim::run(1, async {
        let (old_leader, leader) = (filled(SMALL, 30, 9).await, filled(SMALL, 5, 200).await);
        let (old, new) = (pieces_of(&old_leader).await, pieces_of(&leader).await);
        let follower = fresh(SMALL);
        assert!(is_refused(follower.receive(new[1].clone()).await));
        for piece in &old[..old.len() - 1] {
            follower.receive(piece.clone()).await.unwrap();
        }
        for piece in &new[..2] {
            follower.receive(piece.clone()).await.unwrap();
        }
        let cut = new[2].slice(..new[2].len() - 1);
        for wrong in [
            &old[2],
            old.last().unwrap(),
            &new[1],
            &new[3],
            &cut,
            &Bytes::new(),
        ] {
            assert!(is_refused(follower.receive(wrong.clone()).await));
        }
        let whole = receive_all(&follower, &new[2..]).await.unwrap();
        assert!(is_refused(follower.receive(old[0].clone()).await));
        follower.install(whole.snapshot).await.unwrap();
        assert_eq!(contents(&follower).await, contents(&leader).await);

        drop(receive_all(&follower, &old).await.unwrap());
        assert_eq!(contents(&follower).await, contents(&leader).await);
        copy(&old_leader, &follower).await;
        assert_eq!(contents(&follower).await, contents(&old_leader).await);
    });
}

#[test]
fn the_largest_writes_go_through_bounded_messages_pages_and_pieces() {
    sim::run(1, async {
        let largest = TXN_BYTES_MAX - 100;
        let storage = filled(Limits::default(), 5, largest).await;
        let mut log = storage.log();
        let indexes =
            |entries: Vec<Entry>| entries.iter().map(|it| it.log_id.index).collect::<Vec<_>>();
        let (stored, recent) = storage.entries.borrow().select(0..6, u64::MAX);
        assert_eq!((stored, indexes(recent)), (0..4, vec![4, 5]));
        assert_eq!(
            indexes(log.try_get_log_entries(2..).await.unwrap()),
            [2, 3, 4, 5]
        );
        assert_eq!(
            indexes(log.limited_get_log_entries(0, 6).await.unwrap()),
            [0, 1]
        );
        assert_eq!(
            indexes(log.limited_get_log_entries(4, 6).await.unwrap()),
            [4]
        );
        assert_eq!(
            storage.list("/".into(), "/".into(), 9).await.unwrap().len(),
            1
        );
        let pieces = pieces_of(&storage).await;
        assert!(pieces.iter().all(|piece| piece.len() < 2 << 20));
        assert_eq!(pieces.len(), 6);
    });
}

#[test]
fn a_read_of_the_file_that_a_truncation_overtakes_mixes_no_two_logs() {
    for seed in sim::seeds(3) {
        sim::run(seed, async {
            let storage = filled(Limits::default(), 4, 1 << 20).await;
            let (mut reader, mut log) = (storage.log(), storage.log());
            let mut read = Box::pin(reader.try_get_log_entries(1..));
            assert!((&mut read).now_or_never().is_none());
            log.truncate_after(Some(log_id(1, 1))).await.unwrap();
            let other = entry(2, 2, Command::Spend(Vec::new()));
            log.blocking_append([other]).await.unwrap();
            let ids: Vec<_> = read.await.unwrap().iter().map(|it| it.log_id).collect();
            assert_eq!(ids, [log_id(1, 1), log_id(2, 2)]);
        });
    }
}

#[test]
fn changes_come_in_bounded_answers_of_whole_revisions() {
    let mut ring = Ring::new(Revision(0), 1 << 20);
    let keys = |at| (0..100).map(move |n| (Revision(at), format!("/{n:0100}")));
    let all: Vec<_> = (1..=20).flat_map(keys).collect();
    ring.advance(Revision(25), all.clone());
    let (mut seen, mut after) = (Vec::new(), Revision(0));
    while after < Revision(25) {
        let changes = ring.changes(after).unwrap();
        assert!(changes.keys.len() <= 500 && changes.through > after);
        after = changes.through;
        seen.extend(changes.keys);
    }
    assert_eq!(seen, all);
    // A watch may come from a member that was further on.
    assert_eq!(ring.changes(Revision(30)).unwrap().through, Revision(30));

    ring.advance(Revision(200), (100..200).flat_map(keys).collect());
    let oldest = (0..200).find(|after| ring.changes(Revision(*after)).is_some());
    assert_eq!(oldest, Some(129));
    assert_eq!(
        ring.changes(Revision(129)).unwrap().keys[..100],
        Vec::from_iter(keys(130))
    );
}

#[test]
fn the_log_is_cut_by_entries_and_by_bytes_but_not_past_what_is_applied() {
    sim::run(1, async {
        assert_eq!(filled(SMALL, 7, 1).await.surplus(), None);
        assert_eq!(filled(SMALL, 6, 300 << 10).await.surplus(), Some(3));
        let storage = filled(SMALL, 20, 1).await;
        assert_eq!(storage.surplus(), Some(12));
        let unapplied = (21..50).map(|index| once(index, put("/a", 1)));
        storage.log().blocking_append(unapplied).await.unwrap();
        assert_eq!(storage.surplus(), Some(20));
        storage.log().purge(log_id(1, 20)).await.unwrap();
        assert_eq!(storage.surplus(), None);
    });
}

#[test]
fn the_log_after_a_snapshot_in_transit_is_spared_within_bounds() {
    sim::run(1, async {
        let storage = filled(SMALL, 10, 1).await;
        pieces_of(&storage).await;
        for (new, surplus) in [(11..100, 10), (100..200, 199 - 16 * 8)] {
            let entries: Vec<_> = new.map(|index| once(index, put("/a", 1))).collect();
            storage
                .log()
                .blocking_append(entries.clone())
                .await
                .unwrap();
            storage.apply(entries).await.unwrap();
            assert_eq!(storage.surplus(), Some(surplus));
        }
        time::sleep(Duration::from_secs(30)).await;
        assert_eq!(storage.surplus(), Some(199 - 8));
    });
}

#[test]
fn the_file_stops_growing_under_endless_writes() {
    sim::run(1, async {
        let storage = filled(SMALL, 0, 0).await;
        let mut sizes = Vec::new();
        for index in 1..=600 {
            let entry = once(index, put(format!("/{}", index % 10), 3000));
            storage
                .log()
                .blocking_append([entry.clone()])
                .await
                .unwrap();
            storage.apply(vec![entry]).await.unwrap();
            if let Some(last) = storage.surplus() {
                storage.log().purge(log_id(1, last)).await.unwrap();
            }
            sizes.push(storage.size_bytes());
        }
        let (early, late) = sizes.split_at(100);
        assert!(late.iter().max() <= early.iter().max(), "{sizes:?}");
    });
}

#[test]
fn a_failed_sync_is_final_and_reported() {
    sim::run(1, async {
        let file = SimulatedFile::default();
        let storage = start(&file, SMALL);
        let waiting = storage.clone();
        let waiting = geminga_shard::spawn(async move { waiting.applied_after(Revision(5)).await });
        assert!(storage.failed().now_or_never().is_none());
        file.fail_next_sync();
        assert!(storage.log().blocking_append([founding()]).await.is_err());
        let error = storage.failed().await;
        assert!(error.to_string().contains("simulated.redb"), "{error}");
        waiting.await;

        let syncs = file.syncs();
        assert_eq!(storage.get("/a".into()).await, Err(error.clone()));
        assert_eq!(storage.apply(vec![founding()]).await, Err(error));
        assert!(storage.log().try_get_log_entries(..).await.is_err());
        assert!(
            storage
                .log()
                .save_vote(&Vote::new(1, MemberId(1)))
                .await
                .is_err()
        );
        storage.close().await;
        assert_eq!(file.syncs(), syncs);
    });
}
