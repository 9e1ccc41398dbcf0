//! Adding entries and reading them back.

use std::cell::Cell;
use std::rc::Rc;

use geminga_bookie::{AddClass, AddError, Answer, EntryId, Requests};
use geminga_shard::sim::Op;

use crate::machine::*;

fn ids(answer: Answer) -> Vec<u64> {
    match answer {
        Answer::Found(entries) => entries.iter().map(|it| it.header.entry.0).collect(),
        other => panic!("{other:?}"),
    }
}

#[test]
fn entries_read_back_while_open_once_sealed_and_after_each_kind_of_restart() {
    scenario(async |machine| {
        let ledgers = [1, 2, 3].map(ledger);
        let node = machine.start().await;
        node.write(&ledgers, 0..200, 1000).await;
        node.check(&ledgers, 0..200, 1000).await;
        assert_eq!(node.read_one(ledgers[0], 200).await, Answer::Absent);
        assert_eq!(node.read_one(ledger(4), 0).await, Answer::Absent);
        node.stop().await;

        let node = machine.start().await;
        assert_eq!(node.read_one(ledgers[0], 200).await, Answer::Absent);
        node.write(&ledgers, 200..250, 1000).await;
        node.process.kill();

        let node = machine.start().await;
        node.write(&ledgers, 250..300, 1000).await;
        node.cut_power();
        machine.start().await.check(&ledgers, 0..300, 1000).await;
    });
}

#[test]
fn entries_of_any_size_are_stored_even_those_larger_than_a_segment() {
    scenario(async |machine| {
        // 3,987 bytes fill a block exactly.
        let sizes = [0, 1, 3986, 3987, 3988, 40_000, 700_000, 5];
        let node = machine.start().await;
        for (number, bytes) in (1..).zip(sizes) {
            node.write(&[ledger(number)], 0..3, bytes).await;
        }
        node.cut_power();
        let node = machine.start().await;
        for (number, bytes) in (1..).zip(sizes) {
            node.check(&[ledger(number)], 0..3, bytes).await;
        }
    });
}

#[test]
fn refused_and_lost_adds_and_fruitless_reads_count_as_failed() {
    scenario(async |machine| {
        let (node, id) = (machine.start().await, ledger(1));
        let stream = node.open(id, AddClass::Data).await.unwrap();
        stream.add(&entry(id, 0, 10)).unwrap();
        confirmed(&stream, 0).await.unwrap();
        assert_eq!(node.read_one(id, 1).await, Answer::Absent);
        stream.add(&entry(id, 0, 10)).unwrap_err();
        machine.disk.fail_when(|op, _| op == Op::SyncedWrite);
        stream.add(&entry(id, 1, 10)).unwrap();
        confirmed(&stream, 1).await.unwrap_err();

        let reading = node.bookie(id).reading();
        let counts = |of: &Requests| (of.served.count(), of.failed.count(), of.bytes);
        assert_eq!(counts(&reading.adds), (1, 2, 10));
        assert_eq!(counts(&reading.reads), (0, 1, 0));
    });
}

#[test]
fn adds_to_many_ledgers_share_one_synced_write() {
    scenario(async |machine| {
        let node = machine.start().await;
        let mut streams = Vec::new();
        for id in (1..=50).map(ledger) {
            streams.push((id, node.open(id, AddClass::Data).await.unwrap()));
        }
        idle().await;
        let writes = Rc::new(Cell::new(0));
        let counter = writes.clone();
        let _watch = machine.disk.wait_for(move |op, _| {
            counter.update(|count| count + u32::from(op == Op::SyncedWrite));
            false
        });
        for (id, stream) in &streams {
            stream.add(&entry(*id, 0, 10)).unwrap();
        }
        for (_, stream) in &streams {
            confirmed(stream, 0).await.unwrap();
        }
        assert_eq!(writes.get(), 1);
    });
}

#[test]
fn a_read_keeps_to_its_range_and_its_bytes_but_always_gives_the_first_entry() {
    scenario(async |machine| {
        let (node, id) = (machine.start().await, ledger(1));
        node.write(&[id], 0..20, 100).await;
        assert_eq!(ids(node.read(id, 3, 5, 1 << 20).await), [3, 4, 5]);
        assert_eq!(ids(node.read(id, 3, 19, 250).await), [3, 4]);
        assert_eq!(ids(node.read(id, 3, 19, 1).await), [3]);
        assert_eq!(ids(node.read(id, 18, u64::MAX, 1 << 20).await), [18, 19]);
    });
}

#[test]
fn a_striped_ledger_has_gaps_that_recovery_may_fill_in_later() {
    scenario(async |machine| {
        let (node, id) = (machine.start().await, ledger(1));
        for (class, stored) in [(AddClass::Data, [0, 2, 5]), (AddClass::Recovery, [1, 4, 6])] {
            assert_eq!(node.read_one(id, 1).await, Answer::Absent);
            let stream = node.open(id, class).await.unwrap();
            for number in stored {
                stream.add(&entry(id, number, 10)).unwrap();
            }
            confirmed(&stream, stored[2]).await.unwrap();
        }
        assert_eq!(ids(node.read(id, 0, 9, 1000).await), [0, 1, 2, 4, 5, 6]);
        node.stop().await;
        let node = machine.start().await;
        assert_eq!(ids(node.read(id, 0, 9, 1000).await), [0, 1, 2, 4, 5, 6]);
        assert_eq!(node.read(id, 3, 9, 1000).await, Answer::Absent);
    });
}

#[test]
fn a_repeated_entry_is_confirmed_and_one_with_other_bytes_is_refused() {
    scenario(async |machine| {
        let (node, id) = (machine.start().await, ledger(1));
        node.write(&[id], 0..10, 100).await;
        node.write(&[id], 5..15, 100).await;

        let stream = node.open(id, AddClass::Recovery).await.unwrap();
        stream.add(&entry(id, 7, 101)).unwrap();
        let conflict = AddError::Conflict {
            ledger: id,
            entry: EntryId(7),
        };
        assert_eq!(confirmed(&stream, 7).await, Err(conflict));
        node.check(&[id], 0..15, 100).await;
    });
}

#[test]
fn entries_out_of_order_of_another_ledger_or_on_another_shard_are_refused() {
    scenario(async |mut machine| {
        machine.options.shards = 2;
        let (node, id) = (machine.start().await, ledger(1));
        let stream = node.open(id, AddClass::Data).await.unwrap();
        stream.add(&entry(id, 4, 10)).unwrap();
        let mut misstated = entry(id, 5, 10);
        misstated.payload.truncate(9);
        let too_high = entry(id, 1 << 63, 0);
        for bad in [
            entry(id, 4, 10),
            entry(ledger(3), 5, 10),
            misstated,
            too_high,
        ] {
            assert!(matches!(stream.add(&bad), Err(AddError::Invalid(_))));
        }
        confirmed(&stream, 4).await.unwrap();

        let (other, at) = (&node.bookies[0], EntryId(4));
        assert!(other.open_adds(id, AddClass::Data).await.is_err());
        let answer = other.read(id, at, at, 0, &node.pool, false).await;
        assert!(matches!(answer, Answer::Unknown(_)), "{answer:?}");
    });
}

#[test]
fn the_number_of_shards_may_change_at_any_restart() {
    scenario(async |mut machine| {
        let ledgers: Vec<_> = (1..=6).map(ledger).collect();
        for (round, shards) in (0..).zip([4, 1, 3, 2]) {
            machine.options.shards = shards;
            let node = machine.start().await;
            node.check(&ledgers, 0..40 * round, 900).await;
            node.write(&ledgers, 40 * round..40 * round + 40, 900).await;
            node.cut_power();
        }
        machine.options.shards = 5;
        let node = machine.start().await;
        node.check(&ledgers, 0..160, 900).await;
        node.delete(&ledgers).await;
        node.stop().await;
        assert_eq!(machine.files("segment").len(), 0);
    });
}

#[test]
fn what_a_dropped_local_stream_left_queued_counts_and_holds_its_successor_back() {
    scenario(async |machine| {
        let node = machine.start().await;
        let other = node.open(ledger(2), AddClass::Data).await.unwrap();
        let dropped = node.open(ledger(1), AddClass::Data).await.unwrap();
        dropped.mark_local();
        let entries: Vec<_> = (0..100).map(|id| entry(ledger(1), id, 4000)).collect();
        entries.iter().for_each(|it| dropped.add(it).unwrap());
        other.add(&entry(ledger(2), 0, 4000)).unwrap();
        drop(dropped);
        assert_eq!(other.local_backlog_bytes(), 100 * entries[0].stored_bytes());
        node.open(ledger(1), AddClass::Data).await.unwrap();
        assert_eq!(other.local_backlog_bytes(), 0);
    });
}
