//! Many ledgers at once.

use bytesize::ByteSize;
use geminga_shard::sim;

use crate::machine::*;

/// A tenth of the ledgers that a shard should take at once, in a tenth of its default memory.
#[test]
fn ledgers_written_at_once_do_not_end_their_segment_early() {
    sim::run(1, async {
        let mut machine = Machine::new();
        machine.options.memory_bytes = (16 << 20) / 10;
        machine.options.config.prewrite = false;
        machine.options.config.segment_bytes = ByteSize::mib(4);
        machine.options.config.reserve_bytes = ByteSize::mib(8);
        let (node, all) = (machine.start().await, ledgers(1..1001));
        node.write(&all, 0..6, 100).await;
        node.check(&all, 0..6, 100).await;
        node.stop().await;
        assert_eq!(machine.files("segment").len(), 1);
    });
}

/// The disk operations in the life of this many ledgers of one entry, a crash included.
fn operations_for(count: u64) -> u64 {
    sim::run(1, async {
        let mut machine = Machine::new();
        machine.options.memory_bytes = 1 << 20;
        let operations = machine.count(|_, _| true);
        let (node, all) = (machine.start().await, ledgers(1..count + 1));
        for some in all.chunks(500) {
            node.write(some, 0..1, 100).await;
        }
        node.cut_power();
        let node = machine.start().await;
        node.check(&all, 0..1, 100).await;
        for some in all.chunks(100) {
            node.delete(some).await;
        }
        node.stop().await;
        assert!(machine.files("segment").is_empty());
        operations()
    })
}

#[test]
fn ten_times_the_ledgers_cost_about_ten_times_the_disk_operations() {
    let (few, many) = (operations_for(1000), operations_for(10_000));
    assert!(many <= 12 * few, "{few} operations grew to {many}");
}
