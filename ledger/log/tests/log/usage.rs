//! What a log and its bookie count of their work.

use std::time::Duration;

use bytes::Bytes;
use geminga_coord::simulated::{Faults, Simulated};
use geminga_log::{Config, Log, Offset, Usage};
use geminga_shard::{sim, time};

use crate::node::*;

async fn append_sizes(log: &Log, sizes: &[usize]) {
    let append = |&size| log.append(Bytes::from(vec![7; size]), 1, 0).unwrap();
    let offsets = Vec::from_iter(sizes.iter().map(append));
    confirmed(log, *offsets.last().unwrap()).await.unwrap();
}

#[test]
fn every_layer_counts_each_entry_once() {
    scenario(ledgers_of(3), async |node| {
        let log = node.open("a").await;
        let sizes = [0, 128, 129, 1024, 1025, 102_400, 1 << 20, (1 << 20) + 1];
        append_sizes(&log, &sizes).await;
        let (usage, bytes) = (log.usage(), sizes.iter().sum::<usize>() as u64);
        assert_eq!(usage.appends_by_size, [2, 1, 1, 1, 0, 0, 1, 1, 1]);
        assert_eq!(usage.appended_bytes, bytes);
        assert_eq!(usage.writes_by_time.iter().sum::<u32>(), 8);

        let (quorum, bookie) = (node.ledgers.quorum_waits(), node.bookie.reading());
        assert_eq!((quorum.count(), bookie.adds.served.count()), (8, 8));
        assert_eq!((bookie.adds.bytes, bookie.adds.failed.count()), (bytes, 0));
        assert!(bookie.journal.written_bytes > bytes && bookie.journal.syncs.count() >= 3);
        let (in_bookie, in_log) = (bookie.adds.served.sum_seconds(), usage.write_micros);
        assert!(0.0 < in_bookie && in_bookie <= quorum.sum_seconds());
        assert!(quorum.sum_seconds() < in_log as f64 / 1e6);
    });
}

#[test]
fn the_wait_for_a_ledger_counts_in_the_write_and_not_in_the_quorum() {
    sim::run(1, async {
        let store = Simulated::new();
        let node = Node::boot(store.metadata(), Config::default()).await;
        let log = node.open("a").await;
        store.set_faults(Faults {
            latency_max: Duration::from_secs(10),
            ..Faults::default()
        });
        append(&log, 0..4).await;
        append(&log, 4..10).await;
        let by_time = log.usage().writes_by_time;
        assert_eq!((by_time[..8].iter().sum::<u32>(), by_time[9]), (6, 4));
        assert_eq!(node.ledgers.quorum_waits().count_below(1 << 18), 10);
    });
}

#[test]
fn reads_are_told_apart_and_a_quiet_log_falls_back_to_zero() {
    scenario(Config::default(), async |node| {
        let log = node.open("a").await;
        append(&log, 0..5).await;
        log.cache_from(Some(Offset(5)));
        append(&log, 5..12).await;
        expect(&mut log.reader(Offset(0)), 0..12).await;
        let usage = log.usage();
        assert_eq!((usage.bookie_reads, usage.cache_reads), (5, 7));
        assert_eq!(node.bookie.reading().reads.bytes, 50);
        assert_eq!(log.usage_per_minute(), usage);

        let mut appends = Vec::new();
        for _ in 0..4 {
            time::sleep(Duration::from_secs(30)).await;
            log.maintain(None).await.unwrap();
            appends.push(log.usage_per_minute().appends_by_size[0]);
        }
        assert_eq!(appends, [12, 12, 8, 0]);
        assert_eq!(log.usage_per_minute(), Usage::default());
        assert_eq!(log.usage(), usage);
    });
}

#[test]
fn a_backlog_is_estimated_without_a_read() {
    scenario(ledgers_of(4), async |node| {
        let log = node.open("a").await;
        append_sizes(&log, &[10, 10, 10, 370, 5, 5]).await;
        log.cache_from(Some(Offset(6)));
        append_sizes(&log, &[1, 989]).await;
        let estimates = [0, 2, 4, 7, 8, 99].map(|at| log.estimated_bytes_from(Offset(at)));
        assert_eq!(estimates, [1400, 1200, 1000, 989, 0, 0]);
        assert_eq!(node.bookie.reading().reads.served.count(), 0);
    });
}
