//! Working around bookies that are dead, frozen or slow.

use std::time::Duration;

use geminga_coord::Txn;
use geminga_coord::simulated::Fate;
use geminga_ledger_client::{Event, LedgerError, Ledgers, Quorum};
use geminga_shard::{Slot, sim, time};

use crate::bookies::Cluster;
use crate::replication::{pool, read_all, write};

fn count(client: &Ledgers, event: Event) -> u64 {
    client.counters().snapshot().remove(&event).unwrap_or(0)
}

#[test]
fn a_frozen_member_is_replaced_and_an_earlier_reader_follows() {
    for (seed, shape) in (0..).zip([(1, 1, 1), (2, 2, 2), (3, 2, 2), (5, 3, 3)]) {
        sim::run(seed, async {
            let cluster = Cluster::with_spares(shape, 1);
            let client = cluster.client(0, 1);
            let mut writer = cluster.create(&client, Slot(0)).await;
            let ledger = writer.id();
            assert_eq!(write(&mut writer, 30).await, (30, Ok(())));
            let reader = client.reader(ledger).await.unwrap();
            let frozen = cluster.member(ledger, 0).await;
            frozen.frozen.set(true);
            cluster.store.script([Fate::AppliedLater, Fate::Lost]);
            assert_eq!(write(&mut writer, 60).await, (60, Ok(())));

            let record = cluster.close(writer).await;
            let starts: Vec<_> = record.fragments.iter().map(|it| it.first_entry).collect();
            assert_eq!(starts, [0, 30]);
            assert!((0..60).all(|entry| cluster.copies(ledger, entry) == shape.1.into()));
            frozen.frozen.set(false);
            for entry in 0..60 {
                let run = reader.read(entry..60, 0, &pool()).await.unwrap();
                assert_eq!(run[0].header.entry.0, entry);
            }
            assert!(count(&client, Event::ReaderFollowed) == 1 || shape.1 > 1);
        });
    }
}

#[test]
fn a_change_of_unknown_outcome_stops_all_confirmation() {
    sim::run(1, async {
        let cluster = Cluster::with_spares((3, 3, 2), 1);
        let mut writer = cluster.create(&cluster.client(0, 1), Slot(0)).await;
        cluster.member(writer.id(), 0).await.refuses_adds.set(true);
        cluster.store.script([Fate::Lost; 16]);
        let (confirmed, outcome) = write(&mut writer, 50).await;
        assert!(matches!(outcome, Err(LedgerError::Metadata(_))));
        time::sleep(Duration::from_secs(1)).await;
        let again = std::future::poll_fn(|cx| writer.poll_confirmed(cx)).await;
        assert_eq!(again, Err(outcome.unwrap_err()));
        assert_eq!(writer.close().1.entries, confirmed);
    });
}

#[test]
fn without_a_spare_ledgers_open_and_go_on_while_each_bookie_restarts_in_turn() {
    sim::run(1, async {
        let cluster = Cluster::new(3, 3, 2);
        let client = cluster.client(0, 1);
        cluster.bookies[0].frozen.set(true);
        let start = time::now();
        let mut writer = cluster.create(&client, Slot(0)).await;
        assert_eq!(write(&mut writer, 20).await, (20, Ok(())));
        assert!(start.elapsed() < Duration::from_millis(200));
        cluster.bookies[0].frozen.set(false);
        for (bookie, entries) in cluster.bookies.iter().zip([40, 60, 80]) {
            time::sleep(Duration::from_secs(1)).await;
            assert_eq!(write(&mut writer, entries - 10).await.1, Ok(()));
            bookie.refuses_adds.set(true);
            assert_eq!(write(&mut writer, entries).await, (entries, Ok(())));
            bookie.refuses_adds.set(false);
        }
        assert_eq!(count(&client, Event::MemberRejoined), 2);
        let ledger = writer.id();
        let record = cluster.close(writer).await;
        assert_eq!(record.fragments.len(), 1);
        assert!(record.fragments[0].doubtful.keys().eq(&[0, 1, 2]));
        read_all(&client, ledger, 80).await.unwrap();
    });
}

#[test]
fn a_writer_without_a_quorum_gives_up_and_an_oversized_ensemble_is_refused() {
    sim::run(1, async {
        let cluster = Cluster::new(2, 2, 2);
        let client = cluster.client(0, 1);
        let mut writer = cluster.create(&client, Slot(0)).await;
        cluster.bookies[0].frozen.set(true);
        let error = write(&mut writer, 1).await.1.unwrap_err();
        assert!(error.to_string().contains("is silent"), "{error}");
        let draft = client.draft(writer.id(), "log", Quorum::new(3, 2, 2).unwrap());
        let error = draft.err().unwrap().to_string();
        assert!(
            error.contains("needs 3 bookies, and there are 2"),
            "{error}"
        );
    });
}

#[test]
fn little_waits_for_a_frozen_member_and_the_record_says_what_it_missed() {
    sim::run(1, async {
        let cluster = Cluster::new(3, 3, 2);
        let client = cluster.client(0, 1);
        let mut writer = cluster.create(&client, Slot(0)).await;
        let frozen = cluster.member(writer.id(), 1).await;
        frozen.frozen.set(true);
        assert_eq!(write(&mut writer, 3000).await, (3000, Ok(())));
        assert!(frozen.sent.get() < 110, "{}", frozen.sent.get());
        assert_eq!(count(&client, Event::MemberTooSlow), 1);
        assert_eq!(
            cluster.close(writer).await.fragments[0].doubtful,
            [(1, 0)].into()
        );
    });
}

#[test]
fn a_striped_ledger_is_read_in_a_few_requests_even_past_a_frozen_member() {
    sim::run(1, async {
        let cluster = Cluster::new(5, 3, 3);
        let client = cluster.client(0, 1);
        let mut writer = cluster.create(&client, Slot(0)).await;
        assert_eq!(write(&mut writer, 1000).await, (1000, Ok(())));
        let reads = || -> u64 { cluster.bookies.iter().map(|it| it.reads.take()).sum() };
        let reader = client.reader(writer.id()).await.unwrap();
        let run = reader.read(7..1000, 4000, &pool()).await.unwrap();
        assert!(run.iter().map(|it| it.header.entry.0).eq(7..507));
        assert_eq!(reads(), 2);
        for bookie in &cluster.bookies {
            bookie.frozen.set(true);
            let start = time::now();
            read_all(&client, writer.id(), 1000).await.unwrap();
            assert!(start.elapsed() < Duration::from_millis(150));
            assert!(reads() <= 6);
            bookie.frozen.set(false);
            time::sleep(Duration::from_secs(1)).await;
            reads();
        }
        assert_eq!(count(&client, Event::SpeculativeRead), 2);
    });
}

#[test]
fn recovery_does_not_wait_for_a_frozen_member() {
    for (shape, spares) in [((3, 3, 2), 0), ((2, 2, 2), 1), ((5, 3, 2), 0)] {
        sim::run(1, async {
            let cluster = Cluster::with_spares(shape, spares);
            let mut writer = cluster.create(&cluster.client(0, 1), Slot(0)).await;
            assert_eq!(write(&mut writer, 20).await, (20, Ok(())));
            let (ledger, client) = (writer.id(), cluster.client(0, 1));
            cluster.member(ledger, 0).await.frozen.set(true);
            let start = time::now();
            let extent = client.recover(ledger, &Txn::new(), &pool()).await;
            assert_eq!(extent.unwrap().entries, 20);
            assert!(start.elapsed() < Duration::from_millis(300));
            let fragments = cluster.record(ledger).await.fragments.len();
            assert_eq!(fragments, 1 + usize::from(spares));
            assert_eq!(count(&client, Event::EnsembleChanged), 0);
            read_all(&client, ledger, 20).await.unwrap();
        });
    }
}

#[test]
fn a_silent_member_is_replaced_under_light_traffic_too() {
    sim::run(1, async {
        let cluster = Cluster::with_spares((3, 3, 2), 1);
        let client = cluster.client(0, 1);
        let mut writer = cluster.create(&client, Slot(0)).await;
        cluster.member(writer.id(), 0).await.frozen.set(true);
        for entries in 1..=5 {
            assert_eq!(write(&mut writer, entries).await.1, Ok(()));
            let idle = std::future::poll_fn(|cx| writer.poll_confirmed(cx));
            time::timeout(Duration::from_secs(1), idle)
                .await
                .unwrap_err();
        }
        assert_eq!(count(&client, Event::EnsembleChanged), 1);
    });
}

#[test]
fn a_member_that_opens_late_does_not_end_the_ledger_at_once() {
    sim::run(1, async {
        let cluster = Cluster::new(3, 3, 2);
        cluster.bookies[0].frozen.set(true);
        let mut writer = cluster.create(&cluster.client(0, 1), Slot(0)).await;
        assert_eq!(write(&mut writer, 5).await.1, Ok(()));
        cluster.bookies[0].frozen.set(false);
        time::sleep(Duration::from_secs(1)).await;
        assert_eq!(write(&mut writer, 10).await.1, Ok(()));
        assert!(!writer.is_degraded());
        time::sleep(Duration::from_secs(30)).await;
        assert!(writer.is_degraded());
    });
}

/// Writes with `window` in flight, to a laggard and two bookies that take up to 1 ms for each entry.
/// With one in flight the others hiccup, just before the first can lag by half of what is allowed.
/// Returns whether it was left behind, and the longest other time without a confirmation.
fn write_beside_a_laggard(seed: u64, window: u64, laggard_us: u64) -> (bool, Duration) {
    sim::run(seed, async move {
        const ENTRIES: u64 = 5_000;
        const HICCUP: u64 = 45;
        let cluster = Cluster::new(3, 3, 2);
        let client = cluster.client(0, 1);
        cluster.bookies[0].add_delay_us_max.set(laggard_us);
        let mut writer = cluster.create(&client, Slot(0)).await;
        let (mut confirmed, mut longest) = (0, Duration::ZERO);
        while confirmed < ENTRIES {
            let is_hiccup = window == 1 && confirmed == HICCUP;
            for bookie in &cluster.bookies[1..] {
                let us = if is_hiccup { 300_000 } else { 1000 };
                bookie.add_delay_us_max.set(us);
            }
            for entry in writer.sent().entries..ENTRIES.min(confirmed + window) {
                writer
                    .add(entry.to_le_bytes().to_vec().into(), 1, entry)
                    .unwrap();
            }
            let (start, next) = (
                time::now(),
                std::future::poll_fn(|cx| writer.poll_confirmed(cx)),
            );
            confirmed = next.await.unwrap().entries;
            if !is_hiccup {
                longest = longest.max(start.elapsed());
            }
        }
        time::sleep(Duration::from_secs(1)).await;
        let is_left = count(&client, Event::MemberTooSlow) > 0;
        assert_eq!(
            cluster.bookies[0].entries.borrow().len() as u64 != ENTRIES,
            is_left
        );
        (is_left, longest)
    })
}

#[test]
fn flat_out_a_somewhat_slower_member_sets_the_pace_and_misses_nothing() {
    for seed in 0..5 {
        assert!(!write_beside_a_laggard(seed, 60, 2000).0, "seed {seed}");
    }
}

#[test]
fn flat_out_a_much_slower_member_is_left_behind() {
    for seed in 0..5 {
        assert!(write_beside_a_laggard(seed, 60, 20_000).0, "seed {seed}");
    }
}

/// Writes that many ledgers over shared links, to a laggard and two bookies that take up to 1 ms
/// for each entry. Each ledger sends two, and takes a `rest` once they are confirmed.
/// Returns whether the laggard was left behind, and the longest time that a pair took.
fn share_a_laggard(seed: u64, ledgers: u8, laggard_us: u64, rest: Duration) -> (bool, Duration) {
    sim::run(seed, async move {
        let cluster = Cluster::new(3, 3, 2);
        let client = cluster.client(0, 1);
        for (bookie, us) in cluster.bookies.iter().zip([laggard_us, 1000, 1000]) {
            bookie.is_shared.set(true);
            bookie.add_delay_us_max.set(us);
        }
        let mut writers = Vec::new();
        for slot in 0..ledgers {
            writers.push(cluster.create(&client, Slot(slot)).await);
        }
        let writing = writers.iter_mut().map(|writer| async {
            let (mut confirmed, mut longest) = (0_u64, Duration::ZERO);
            while confirmed < 400 {
                for entry in confirmed..confirmed + 2 {
                    let payload = entry.to_le_bytes().to_vec();
                    writer.add(payload.into(), 1, entry).unwrap();
                }
                let start = time::now();
                while confirmed < writer.sent().entries {
                    let next = std::future::poll_fn(|cx| writer.poll_confirmed(cx));
                    confirmed = next.await.unwrap().entries;
                }
                longest = longest.max(start.elapsed());
                time::sleep(rest).await;
            }
            longest
        });
        let longest = futures::future::join_all(writing).await.into_iter().max();
        (count(&client, Event::MemberTooSlow) > 0, longest.unwrap())
    })
}

#[test]
fn many_ledgers_keep_a_somewhat_slower_member_and_leave_a_much_slower_one() {
    for seed in 0..5 {
        let is_left = |ledgers, us| share_a_laggard(seed, ledgers, us, Duration::ZERO).0;
        assert!(!is_left(12, 3000), "seed {seed}");
        assert!(is_left(12, 10_000) && is_left(4, 10_000), "seed {seed}");
    }
}

#[test]
fn waits_are_not_stretched_for_a_member_that_is_far_behind() {
    for seed in 0..5 {
        let (is_left, longest) = share_a_laggard(seed, 4, 100_000, Duration::from_millis(50));
        assert!(
            is_left && longest < Duration::from_millis(15),
            "seed {seed}: {longest:?}"
        );
    }
}

#[test]
fn a_member_that_alone_cannot_keep_up_hardly_delays_a_confirmation() {
    let (is_left, longest) = write_beside_a_laggard(1, 1, 50_000);
    assert!(
        is_left && longest < Duration::from_millis(10),
        "{longest:?}"
    );
}
