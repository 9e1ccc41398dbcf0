//! Reading, moving and freeing all leave the device to appends.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;

use bytesize::ByteSize;
use geminga_bookie::{AddClass, Answer};
use geminga_shard::sim::{self, Op};

use crate::machine::*;

#[test]
fn reads_are_kept_small_beside_producers_but_not_beside_cursors() {
    scenario(async |machine| {
        let node = machine.start().await;
        node.write(&[ledger(1)], 0..100, 2000).await;
        let entries_read = async || match node.read(ledger(1), 0, 99, 1 << 20).await {
            Answer::Found(entries) => entries.len(),
            other => panic!("{other:?}"),
        };
        for id in 0..50 {
            node.write(&[ledger(2)], id..id + 1, 10).await;
        }
        let bytes_max = machine.options.config.read_bytes_beside_appends.as_u64();
        assert!(entries_read().await as u64 * 2000 <= bytes_max);

        idle().await;
        // A read stops short at a segment that has been moved since the last.
        node.check(&[ledger(1)], 0..100, 2000).await;
        let cursor = node.open(ledger(3), AddClass::Reserved).await.unwrap();
        cursor.add(&entry(ledger(3), 0, 10)).unwrap();
        confirmed(&cursor, 0).await.unwrap();
        assert_eq!(entries_read().await, 100);
    });
}

/// Whether two of the moves that four shards make ever overlap.
fn moves_overlap(move_delay_ms: u64) -> bool {
    sim::run(1, async {
        let mut machine = Machine::new();
        machine.options.shards = 4;
        machine.options.memory_bytes = 4 << 20;
        machine.options.config.prewrite = false;
        machine.options.config.reorder_below_run_bytes = ByteSize(0);
        machine.options.config.move_delay_ms = move_delay_ms;
        let (node, all) = (machine.start().await, ledgers(1..17));
        node.write(&all, 0..200, 4000).await;
        idle().await;

        let written = Rc::<RefCell<Vec<PathBuf>>>::default();
        let (log, before) = (written.clone(), machine.stored_bytes());
        let _watch = machine.disk.wait_for(move |op, path| {
            if op == Op::Write && is_segment(path) {
                log.borrow_mut().push(path.to_owned());
            }
            false
        });
        node.delete(&all[4..]).await;
        until(|| machine.stored_bytes() < before * 2 / 3).await;
        node.check(&all[..4], 0..200, 4000).await;

        let mut turns = written.take();
        turns.dedup();
        assert!(turns.len() > 2, "{turns:?}");
        (1..turns.len()).any(|turn| turns[..turn].contains(&turns[turn]))
    })
}

#[test]
fn moves_take_turns_unless_they_have_fallen_behind() {
    assert!(!moves_overlap(2000));
    // With no delay, every move is late.
    assert!(moves_overlap(0));
}

#[test]
fn a_freed_segment_goes_in_steps_and_a_power_cut_among_them_loses_nothing() {
    scenario(async |mut machine| {
        machine.options.memory_bytes = 4 << 20;
        let config = &mut machine.options.config;
        (config.segment_bytes, config.reserve_bytes) = (ByteSize::mib(4), ByteSize::mib(8));
        (config.prewrite, config.recycled_segments) = (false, 0);
        let node = machine.start().await;
        node.write(&[ledger(1)], 0..50, 100_000).await;
        node.write(&[ledger(2)], 0..10, 100_000).await;
        idle().await;

        let doomed = machine.files("segment").remove(0);
        let (watched, mut steps) = (doomed.clone(), 0);
        let third_step = machine.disk.wait_for(move |op, path| {
            steps += u32::from(op == Op::Resize && path == watched);
            steps == 3
        });
        node.delete(&[ledger(1)]).await;
        third_step.await;
        node.cut_power();

        let node = machine.start().await;
        assert!(machine.disk.contents(&doomed).is_none());
        assert_eq!(node.read_one(ledger(1), 0).await, Answer::Absent);
        node.check(&[ledger(2)], 0..10, 100_000).await;
    });
}
