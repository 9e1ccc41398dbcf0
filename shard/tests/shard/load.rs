//! What a shard measures of itself and of others' work.

use std::sync::mpsc;
use std::time::Duration;

use futures::executor::block_on;
use geminga_shard::{Durations, ShardId, load, spawn, time, waits};

use crate::support::{each_io, start_shards};

const MILLISECOND: Duration = Duration::from_millis(1);

#[test]
fn quantiles_are_within_a_sixteenth_and_powers_of_two_are_exact() {
    let mut durations = Durations::default();
    assert_eq!(durations.quantile(0.5), None);
    (0..10_000).for_each(|micros| durations.record(Duration::from_micros(micros), 2));
    assert_eq!(durations.count_below(4096), 2 * 4096);
    assert_eq!(durations.sum_seconds(), 99.99);
    for (quantile, exact) in [(0.5, 4999), (0.99, 9899), (1.0, 9999)] {
        let micros = durations.quantile(quantile).unwrap().as_micros();
        assert!((exact..=exact + exact / 16).contains(&micros), "{micros}");
    }

    let earlier = durations.clone();
    durations.record(Duration::from_secs(86_400), 1);
    let news = durations.since(&earlier).unwrap();
    assert_eq!((news.count(), news.sum_seconds()), (1, 86_400.0));
    assert!(news.quantile(0.5) > Some(Duration::from_secs(120)));
    assert!(earlier.since(&durations).is_none());
}

#[test]
fn equal_starts_in_a_row_make_one_wait() {
    let now = time::now();
    let starts = [3, 3, 1, 3].map(|ago| now - ago * MILLISECOND);
    let expected = [(3, 2), (1, 1), (3, 1)].map(|(ago, count)| (ago * MILLISECOND, count));
    assert_eq!(Vec::from_iter(waits(starts.into_iter(), now)), expected);
}

#[test]
fn a_stall_is_seen_while_it_lasts_and_counts_as_busy_time() {
    for io in each_io() {
        let (shards, id) = (start_shards(io, 1), ShardId(0));
        let (release, held) = mpsc::channel::<()>();
        let stalled = shards.spawn_on(id, async move || {
            held.recv().unwrap();
            std::thread::sleep(20 * MILLISECOND);
        });
        let deadline = time::now() + Duration::from_secs(60);
        while shards.stalls(id).time < 50 * MILLISECOND {
            assert!(time::now() < deadline, "{:?}", shards.stalls(id));
            std::thread::sleep(MILLISECOND);
        }
        assert!(shards.stalls(id).count >= 1);
        release.send(()).unwrap();
        block_on(stalled);

        let load = block_on(shards.spawn_on(id, async || {
            time::sleep(MILLISECOND).await;
            (0..5).for_each(|_| drop(spawn(async {})));
            load()
        }));
        assert!(load.runs.quantile(1.0) >= Some(20 * MILLISECOND));
        assert!(load.foreground_queue >= 5 && load.tasks > 5, "{load:?}");
        shards.join();
    }
}

#[test]
fn the_recent_time_stands_still_within_a_turn_and_moves_between_them() {
    for io in each_io() {
        let shards = start_shards(io, 1);
        let look = async || {
            let before = time::recent();
            std::thread::sleep(MILLISECOND);
            assert_eq!(time::recent(), before);
            geminga_shard::yield_now().await;
            time::recent() - before
        };
        assert!(block_on(shards.spawn_on(ShardId(0), look)) >= MILLISECOND);
        shards.join();
    }
}
