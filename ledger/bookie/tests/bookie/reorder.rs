//! Finely interleaved segments: which are rewritten in ledger order, when, and at what risk.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytesize::ByteSize;
use geminga_bookie::{LedgerId, Reordered};
use geminga_shard::sim::{self, Op, Simulation};
use geminga_shard::time;

use crate::machine::*;

const ENTRIES: u64 = 32;
const ENTRY_BYTES: usize = 500;
const DELAY: Duration = Duration::from_secs(10);

/// Gives it whole segments from the start, and counts those that are reordered.
fn prepare(machine: &mut Machine) -> Rc<Cell<u64>> {
    machine.options.memory_bytes = 1 << 20;
    machine.options.config.prewrite = false;
    machine.options.config.reorder_delay_ms = DELAY.as_millis() as u64;
    let count = Rc::new(Cell::new(0));
    let counter = count.clone();
    sim::observe(move |_: &Reordered| counter.update(|count| count + 1));
    count
}

/// Fills about four segments, in which no two entries of a ledger can share a read.
async fn interleave(machine: &Machine) -> Vec<LedgerId> {
    let (node, all) = (machine.start().await, ledgers(1..61));
    node.write(&all, 0..ENTRIES, ENTRY_BYTES).await;
    node.stop().await;
    all
}

async fn reads_to_check(machine: &Machine, node: &Node, ledger: LedgerId) -> u64 {
    // The first read after a move finds out about it.
    node.check(&[ledger], 0..ENTRIES, ENTRY_BYTES).await;
    let reads = machine.count(|op, path| op == Op::Read && is_segment(path));
    node.check(&[ledger], 0..ENTRIES, ENTRY_BYTES).await;
    reads()
}

#[test]
fn an_interleaved_backlog_is_rewritten_after_a_restart_and_only_once() {
    scenario(async |mut machine| {
        let reordered = prepare(&mut machine);
        let all = interleave(&machine).await;
        let node = machine.start().await;
        time::sleep(DELAY / 2).await;
        let before = reads_to_check(&machine, &node, all[7]).await;
        assert_eq!(reordered.get(), 0);

        time::sleep(DELAY).await;
        let (after, once) = (
            reads_to_check(&machine, &node, all[7]).await,
            reordered.get(),
        );
        assert!(after * 4 <= before, "{before} reads became {after}");
        node.cut_power();

        let node = machine.start().await;
        time::sleep(3 * DELAY).await;
        assert_eq!(reordered.get(), once);
        node.check(&all, 0..ENTRIES, ENTRY_BYTES).await;
    });
}

#[test]
fn runs_that_are_long_or_would_not_grow_are_left_alone() {
    for (count, entries, bytes) in [(1500, 1, 500), (600, 2, 500), (1, 1500, 500), (6, 24, 6000)] {
        sim::run(1, async {
            let mut machine = Machine::new();
            let reordered = prepare(&mut machine);
            let node = machine.start().await;
            node.write(&ledgers(1..count + 1), 0..entries, bytes).await;
            time::sleep(3 * DELAY).await;
            assert!(machine.files("index").len() > 1);
            assert_eq!(reordered.get(), 0, "{count} ledgers of {entries}");
        });
    }
}

#[test]
fn a_backlog_that_is_being_read_or_deleted_waits() {
    scenario(async |mut machine| {
        let reordered = prepare(&mut machine);
        let all = interleave(&machine).await;
        let node = machine.start().await;
        for _ in 0..4 {
            node.check(&all[..20], 0..ENTRIES, ENTRY_BYTES).await;
            time::sleep(DELAY / 2).await;
        }
        time::sleep(DELAY / 4).await;
        assert_eq!(reordered.get(), 0, "while it was read");
        for doomed in all[..24].chunks(12) {
            node.delete(doomed).await;
            time::sleep(DELAY * 3 / 4).await;
        }
        assert_eq!(reordered.get(), 0, "while it was deleted");
        until(|| reordered.get() > 0).await;
        node.check(&all[24..], 0..ENTRIES, ENTRY_BYTES).await;
    });
}

#[test]
fn a_reader_that_never_stops_does_not_put_it_off_for_ever() {
    scenario(async |mut machine| {
        let reordered = prepare(&mut machine);
        let all = interleave(&machine).await;
        let (node, began) = (machine.start().await, time::now());
        while reordered.get() == 0 {
            node.check(&all[..20], 0..ENTRIES, ENTRY_BYTES).await;
            time::sleep(DELAY / 2).await;
        }
        assert!((9 * DELAY..12 * DELAY).contains(&began.elapsed()));
    });
}

#[test]
fn nothing_is_reordered_on_a_nearly_full_disk_or_against_the_setting() {
    scenario(async |mut machine| {
        let reordered = prepare(&mut machine);
        interleave(&machine).await;
        let usual = std::mem::take(&mut machine.options.config.reorder_below_run_bytes);
        let node = machine.start().await;
        time::sleep(3 * DELAY).await;
        node.stop().await;

        machine.options.config.reorder_below_run_bytes = usual;
        machine.options.config.capacity_bytes = ByteSize::mib(64);
        let node = machine.start().await;
        idle().await;
        // Above the reserve, that leaves the grace of 4 MiB and two segments.
        machine.disk.fill((4 << 20) + (512 << 10));
        time::sleep(3 * DELAY).await;
        assert!(!node.bookies[0].is_full());
        assert_eq!(reordered.get(), 0);
        machine.disk.unfill();
        until(|| reordered.get() > 0).await;
    });
}

#[test]
fn a_power_cut_at_any_step_of_a_rewrite_loses_nothing() {
    for step in 1.. {
        let simulation = Simulation::new(step).time_limit(TIME_LIMIT);
        let had_finished = simulation.run(async {
            let mut machine = Machine::new();
            let reordered = prepare(&mut machine);
            // So little that the move writes a directory file too.
            machine.options.memory_bytes = 256 << 10;
            let (node, all) = (machine.start().await, ledgers(1..61));
            node.write(&all, 0..16, ENTRY_BYTES).await;
            time::sleep(DELAY / 2).await;
            let mut left = step;
            let reached = machine.disk.wait_for(move |op, _| {
                left -= u64::from(op != Op::Read);
                left == 0
            });
            let had_finished = time::timeout(2 * DELAY, reached).await.is_err();
            node.cut_power();

            let node = machine.start().await;
            node.check(&all, 0..16, ENTRY_BYTES).await;
            time::sleep(3 * DELAY).await;
            node.check(&all, 0..16, ENTRY_BYTES).await;
            assert!(!had_finished || reordered.get() > 0);
            node.delete(&all).await;
            node.stop().await;
            assert!(machine.files("segment").is_empty());
            had_finished
        });
        if had_finished {
            return assert!(step > 10, "a rewrite takes more than {step} steps");
        }
    }
}
