//! The tail cache and read-ahead keep to the budget, and readers still get through.

use std::cell::Cell;

use futures::FutureExt;
use futures::future::join_all;
use geminga_log::{Config, Log, Offset};

use crate::node::*;

const ENTRY_BYTES: usize = 4000;

/// Appends entries in buffers of the pool, as a socket would.
async fn fill(node: &Node, log: &Log, entries: u64) {
    for number in 0..entries {
        let mut buffer = node.pool.take(ENTRY_BYTES);
        buffer.extend_from_slice(&[log_byte(log.end().0 + number % 20); ENTRY_BYTES]);
        let offset = log.append(buffer.split_to(ENTRY_BYTES), 1, 0).unwrap();
        if number % 20 == 19 {
            confirmed(log, offset).await.unwrap();
        }
    }
}

fn log_byte(offset: u64) -> u8 {
    (offset % 251) as u8
}

/// Reads `entries` from `first`. Returns how often it had to wait, and raises `peak` to the most
/// memory that was in use.
async fn drain(node: &Node, log: &Log, first: u64, entries: u64, peak: &Cell<usize>) -> u64 {
    let (mut reader, mut waits) = (log.reader(Offset(first)), 0);
    for offset in first..first + entries {
        waits += u64::from(peek(&mut reader).now_or_never().is_none());
        let (at, entry) = peek(&mut reader).await.unwrap();
        assert_eq!((at.0, entry.payload[0]), (offset, log_byte(offset)));
        peak.set(peak.get().max(node.pool.budget().used()));
        reader.advance();
    }
    waits
}

#[test]
fn the_cache_evicts_the_oldest_entries_of_any_log_and_empties_when_asked() {
    scenario(Config::default(), async |node| {
        let (older, newer) = (node.open("older").await, node.open("newer").await);
        let (budget, peak) = (node.pool.budget(), Cell::new(0));
        fill(node, &older, 100).await;
        assert_eq!(budget.used(), 0);
        for log in [&older, &newer] {
            log.cache_from(Some(Offset(0)));
            fill(node, log, 700).await;
        }
        node.logs.shed_cache();
        assert!((POOL_BYTES / 3..=POOL_BYTES / 2).contains(&budget.used()));
        assert_eq!(drain(node, &newer, 0, 700, &peak).await, 0);
        assert_eq!(drain(node, &older, 700, 100, &peak).await, 0);
        assert!(drain(node, &older, 0, 800, &peak).await > 0);

        let before = budget.used();
        newer.cache_from(Some(Offset(600)));
        assert!(budget.used() <= before - 500 * ENTRY_BYTES);
        older.cache_from(None);
        newer.close().await.unwrap();
        assert_eq!(budget.used(), 0);
    });
}

#[test]
fn sequential_reads_grow_and_a_random_one_stays_small() {
    scenario(Config::default(), async |node| {
        let (log, peak) = (node.open("a").await, Cell::new(0));
        fill(node, &log, 2000).await;
        // A bookie keeps its reads small for a second after a producer's last entry.
        geminga_shard::time::sleep(std::time::Duration::from_secs(1)).await;
        let waits = drain(node, &log, 0, 2000, &peak).await;
        assert!(waits < 60, "{waits} reads");

        let mut reader = log.reader(Offset(0));
        let mut held = Vec::new();
        for offset in (0..100).chain([1500, 700, 30]) {
            reader.seek(Offset(offset));
            assert_eq!(
                peek(&mut reader).await.unwrap().1.payload[0],
                log_byte(offset)
            );
            held.push(node.pool.budget().used());
        }
        // The least that a bookie reads is one run of neighbouring entries, of up to 32 KiB.
        assert!(held[99] > 256 << 10, "{held:?}");
        assert!(held[102] < 48 << 10, "{held:?}");
        reader.release();
        assert_eq!(node.pool.budget().used(), 0);
    });
}

#[test]
fn hundreds_of_readers_share_the_budget_with_hundreds_that_have_stalled() {
    scenario(Config::default(), async |node| {
        let (log, peak) = (node.open("a").await, Cell::new(0));
        fill(node, &log, 400).await;
        let mut stalled = Vec::new();
        for _ in 0..200 {
            let mut reader = log.reader(Offset(0));
            for _ in 0..30 {
                peek(&mut reader).await.unwrap();
                reader.advance();
            }
            stalled.push(reader);
        }
        join_all((0..300).map(|first| drain(node, &log, first, 40, &peak))).await;
        assert!(peak.get() <= POOL_BYTES / 2, "{} bytes", peak.get());
        assert_eq!(peek(&mut stalled[0]).await.unwrap().0, Offset(30));
    });
}

#[test]
fn readers_get_through_while_others_have_overdrawn_the_budget() {
    scenario(Config::default(), async |node| {
        let (log, peak) = (node.open("a").await, Cell::new(0));
        let _others = node.pool.budget().charge(2 * POOL_BYTES);
        log.cache_from(Some(Offset(0)));
        fill(node, &log, 400).await;
        join_all((0..4).map(|_| drain(node, &log, 0, 400, &peak))).await;
        assert!(
            peak.get() < 2 * POOL_BYTES + (512 << 10),
            "{} bytes",
            peak.get()
        );
    });
}
