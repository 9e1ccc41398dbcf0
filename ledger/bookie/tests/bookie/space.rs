//! Disk space: what is written, what the mover gives back, and what happens when none is left.

use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use bytesize::ByteSize;
use geminga_bookie::{AddClass, AddError, Config, LedgerId, testing};
use geminga_shard::sim::{self, Op};
use geminga_shard::time;

use crate::machine::*;

const SEGMENT_BYTES: u64 = 256 << 10;
/// The active, spare and recycled segments of a shard, and the manifest.
const EMPTY_BYTES_MAX: u64 = 4 * SEGMENT_BYTES;

#[test]
fn deleting_every_ledger_returns_the_space() {
    scenario(async |mut machine| {
        machine.options.memory_bytes = 64 << 10;
        let (node, all) = (machine.start().await, ledgers(1..21));
        node.write(&all, 0..100, 4000).await;
        assert!(machine.stored_bytes() > 8_000_000);
        assert!(!machine.files("directory").is_empty());
        node.delete(&all).await;
        until(|| machine.stored_bytes() <= EMPTY_BYTES_MAX).await;
    });
}

#[test]
fn many_shards_give_up_their_large_segments_once_heavy_load_is_over() {
    const SHARDS: u64 = 8;
    sim::run(1, async {
        let mut machine = Machine::new();
        machine.disk.set_capacity(100 << 30);
        machine.options = testing::options("/data", SHARDS as usize);
        machine.options.config = Config {
            prewrite: false,
            ..Config::default()
        };
        let (node, all) = (machine.start().await, ledgers(1..SHARDS + 1));
        node.write(&all, 0..36, 500_000).await;
        idle().await;
        assert!(machine.stored_bytes() > SHARDS * (64 << 20));
        node.delete(&all[1..]).await;
        time::sleep(Duration::from_secs(30)).await;
        let stored = machine.stored_bytes();
        assert!(stored < 18_000_000 + (384 << 20), "{stored}");
        node.write(&all[..1], 36..37, 500_000).await;
        node.cut_power();
        machine.start().await.check(&all[..1], 0..37, 500_000).await;
    });
}

#[test]
fn the_directory_forgets_deleted_ledgers() {
    scenario(async |mut machine| {
        machine.options.memory_bytes = 64 << 10;
        let node = machine.start().await;
        for first in (1..3000).step_by(100) {
            let batch = ledgers(first..first + 100);
            node.write(&batch, 0..3, 1000).await;
            node.delete(&batch[1..]).await;
        }
        idle().await;
        let runs = machine.files("directory").into_iter();
        let bytes: usize = runs
            .map(|it| machine.disk.contents(it).unwrap().len())
            .sum();
        // The rows of all 3,000 ledgers would take over 380 kB.
        assert!(bytes < 100_000, "{bytes}");
        let kept: Vec<_> = (1..3000).step_by(100).map(ledger).collect();
        node.check(&kept, 0..3, 1000).await;
    });
}

#[test]
fn the_mover_gives_back_mostly_dead_segments_while_their_survivors_are_read() {
    scenario(async |machine| {
        let (node, all) = (machine.start().await, ledgers(1..9));
        node.write(&all, 0..250, 4000).await;
        node.delete(&all[1..]).await;
        while machine.stored_bytes() > 1_200_000 + EMPTY_BYTES_MAX {
            node.check(&all[..1], 0..250, 4000).await;
        }
        node.cut_power();
        machine.start().await.check(&all[..1], 0..250, 4000).await;
    });
}

#[test]
fn segments_that_are_mostly_live_are_written_once() {
    scenario(async |mut machine| {
        machine.options.config.batch_bytes = ByteSize::kib(128);
        machine.options.config.prewrite = false;
        let (node, all) = (machine.start().await, ledgers(1..5));
        node.write(&all, 0..200, 8000).await;
        idle().await;
        let (before, stored) = (machine.files("segment"), machine.stored_bytes());
        assert!(stored < 6_400_000 * 11 / 10 + EMPTY_BYTES_MAX, "{stored}");
        let reads = machine.count(|op, _| op == Op::Read);
        node.delete(&all[..1]).await;
        idle().await;
        assert!(before.iter().all(|it| machine.disk.contents(it).is_some()));
        assert!(reads() < 5);
    });
}

#[test]
fn the_padding_of_one_small_write_after_another_is_given_back() {
    scenario(async |machine| {
        let (node, id) = (machine.start().await, ledger(1));
        for number in 0..1500 {
            node.write(&[id], number..number + 1, 100).await;
        }
        until(|| machine.stored_bytes() <= 400_000 + EMPTY_BYTES_MAX).await;
        node.check(&[id], 0..1500, 100).await;
    });
}

#[test]
fn restarts_do_not_leave_a_file_each() {
    scenario(async |machine| {
        for number in 0..40 {
            let node = machine.start().await;
            node.write(&[ledger(1)], number..number + 1, 100).await;
            idle().await;
            node.stop().await;
        }
        assert!(machine.files("segment").len() < 16);
        machine.start().await.check(&[ledger(1)], 0..40, 100).await;
    });
}

#[test]
fn a_steady_flow_reuses_its_segments_and_writes_no_more_filler() {
    scenario(async |machine| {
        let node = machine.start().await;
        let flow = async |numbers: Range<u64>| {
            for id in numbers.map(ledger) {
                for number in 0..30 {
                    node.write(&[id], number..number + 1, 3900).await;
                }
                node.delete(&[id]).await;
                idle().await;
            }
        };
        flow(1..20).await;
        let created = machine.count(|op, path| op == Op::Create && is_segment(path));
        flow(20..60).await;
        assert!(created() <= 2, "{} new segments", created());
    });
}

#[test]
fn with_a_separate_journal_sealed_segments_leave_it_and_are_read_elsewhere() {
    scenario(async |machine| {
        let machine = machine.with_separate_journal();
        let (node, all) = (machine.start().await, ledgers(1..4));
        node.write(&all, 0..300, 3000).await;
        node.stop().await;

        let node = machine.start().await;
        let in_journal = |path: &Path| path.starts_with("/journal");
        until(|| !machine.files("index").iter().any(|path| in_journal(path))).await;
        let disk = &machine.disk;
        disk.fail_when(move |op, path| op == Op::Read && in_journal(path));
        node.check(&all, 0..300, 3000).await;
    });
}

/// Adds to the ledgers in turn until one is refused. Returns how many entries all of them hold.
async fn fill(node: &Node, all: &[LedgerId]) -> u64 {
    let mut streams = Vec::new();
    for &id in all {
        streams.push((id, node.open(id, AddClass::Data).await.unwrap()));
    }
    for number in 0.. {
        for (id, stream) in &streams {
            let added = async {
                stream.add(&entry(*id, number, 12_000))?;
                confirmed(stream, number).await
            };
            if let Err(error) = added.await {
                assert_eq!(error, AddError::NoSpace);
                assert!(node.bookie(*id).is_full());
                return number;
            }
        }
    }
    unreachable!()
}

/// What consumers need: a cursor ledger that takes far more writes than the reserve could hold.
async fn write_cursors(node: &Node, numbers: Range<u64>) {
    for id in numbers.map(ledger) {
        let stream = node.open(id, AddClass::Reserved).await.unwrap();
        for number in 0..20 {
            stream.add(&entry(id, number, 50)).unwrap();
            confirmed(&stream, number).await.unwrap();
            time::sleep(Duration::from_millis(100)).await;
        }
        node.bookie(id).fence(id).await.unwrap();
        node.delete(&[id]).await;
    }
}

#[test]
fn a_full_disk_refuses_data_keeps_cursors_restarts_and_drains() {
    const DISK_BYTES: u64 = 12 << 20;
    for (by_setting, separate) in [(false, false), (true, false), (false, true)] {
        scenario(async |mut machine| {
            if separate {
                machine = machine.with_separate_journal();
            }
            machine.options.shards = 2;
            match by_setting {
                true => machine.options.config.capacity_bytes = ByteSize(DISK_BYTES),
                false => machine.disk.set_capacity(DISK_BYTES),
            }
            let (node, all) = (machine.start().await, ledgers(1..7));
            let stored = fill(&node, &all).await;
            assert!(stored * 6 * 12_000 > DISK_BYTES / 2, "{stored}");
            assert!(machine.stored_bytes() <= DISK_BYTES);
            write_cursors(&node, 100..130).await;
            node.cut_power();

            let node = machine.start().await;
            node.check(&all, 0..stored, 12_000).await;
            write_cursors(&node, 130..135).await;
            // Every segment keeps a third of its entries, so only the mover can make room.
            node.delete(&all[2..]).await;
            until(|| !node.bookies[0].is_full()).await;
            node.write(&ledgers(7..9), 0..20, 12_000).await;
            node.check(&all[..2], 0..stored, 12_000).await;
        });
    }
}

#[test]
fn a_full_journal_directory_is_rid_of_padding_that_live_cursors_pin() {
    scenario(async |machine| {
        let machine = machine.with_separate_journal();
        let (node, id) = (machine.start().await, ledger(1));
        let stream = node.open(id, AddClass::Reserved).await.unwrap();
        machine.disk.fill(0);
        // A block each, which is more than both reserves hold.
        for number in 0..1100 {
            stream.add(&entry(id, number, 10)).unwrap();
            confirmed(&stream, number).await.unwrap();
            time::sleep(Duration::from_millis(100)).await;
        }
        node.check(&[id], 0..1100, 10).await;
    });
}

#[test]
fn the_reserve_keeps_cursors_going_while_something_else_takes_all_it_can() {
    scenario(async |mut machine| {
        machine.options.shards = 2;
        let (node, all) = (machine.start().await, ledgers(1..3));
        node.write(&all, 0..100, 4000).await;
        for _ in 0..20 {
            machine.disk.fill(0);
            idle().await;
        }
        assert!(node.bookies[0].is_full());
        write_cursors(&node, 100..130).await;
        machine.disk.fill(0);
        node.cut_power();

        let node = machine.start().await;
        write_cursors(&node, 130..135).await;
        node.check(&all, 0..100, 4000).await;
        machine.disk.unfill();
        until(|| !node.bookies[0].is_full()).await;
        node.write(&all, 100..200, 4000).await;
    });
}

#[test]
fn cursors_that_used_up_their_share_leave_room_for_fences_and_resume_after_a_deletion() {
    scenario(async |machine| {
        let (node, hog) = (machine.start().await, ledger(1));
        let stream = node.open(hog, AddClass::Reserved).await.unwrap();
        machine.disk.fill(0);
        for number in 0.. {
            let added = async {
                stream.add(&entry(hog, number, 3900))?;
                confirmed(&stream, number).await
            };
            if let Err(error) = added.await {
                assert_eq!(error, AddError::NoSpace);
                break;
            }
        }
        node.bookie(hog).fence(hog).await.unwrap();
        node.delete(&[hog]).await;
        idle().await;
        assert!(node.bookies[0].is_full());
        write_cursors(&node, 2..4).await;
    });
}
