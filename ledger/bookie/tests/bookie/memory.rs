//! What a bookie keeps in memory does not follow what it stores.

use bytesize::ByteSize;
use geminga_shard::sim;

use crate::machine::*;

/// The heap that a bookie holds after writing and reading this many ledgers of 1,000 entries.
fn held_bytes(ledgers: u64) -> i64 {
    sim::run(1, async {
        let mut machine = Machine::new();
        // The simulated disk keeps a removed file's old bytes while it is open, and they would count.
        machine.options.config.reorder_below_run_bytes = ByteSize(0);
        let node = machine.start().await;
        let all: Vec<_> = (1..=ledgers).map(ledger).collect();
        for interleaved in all.chunks(10) {
            node.write(interleaved, 0..1000, 20).await;
        }
        node.check(&all, 0..1000, 20).await;
        idle().await;
        // The simulated disk is on the heap too, so count what the end of the process frees.
        let ending = allocation_counter::measure(move || {
            node.process.kill();
            drop(node);
        });
        -ending.bytes_current
    })
}

#[test]
fn ten_times_the_entries_and_ledgers_take_little_more_memory() {
    let (few, many) = (held_bytes(40), held_bytes(400));
    assert!(few > 20_000, "{few} bytes cannot be all that it holds");
    // One word for each further entry would be 2.9 MB.
    assert!(many < few + 100_000, "{few} bytes grew to {many}");
}
