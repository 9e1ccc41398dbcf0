//! The whole server under seeded faults, and in `cluster` a whole cluster.
//!
//! Each seed plans a server, topics and clients, runs the production code on the simulated back
//! end, and injects one fault after another. The checks are made on what the clients saw.
//! `docs/testing.md` tells how to replay a seed and how to run many more.

mod clients;
mod cluster;
mod faults;
mod features;
mod geo;
mod history;
mod objects;
mod plan;
mod run;
mod server;
mod tally;
mod transcript;
#[path = "../transfers/mod.rs"]
mod transfers;

use std::panic::catch_unwind;
use std::sync::Mutex;

use geminga_shard::sim::{self, Event, Simulation};

use faults::{Fault, Moment};
use features::Feature;
use history::DATA_LOST;
use tally::{Seen, Tally};

const FAULTS_BY_DEFAULT: u64 = 600;

/// Power cuts, full disks and failed syncs in the life of one data directory. The other kinds
/// of fault come on top.
const FAULTS_PER_SEED: u64 = 20;

/// Runs the seeds on every core, and fails after all have run if any of them did.
fn run_seeds(
    seeds: impl Iterator<Item = u64> + Send,
    run: impl Fn(u64) -> Tally + Sync + std::panic::RefUnwindSafe,
) -> Tally {
    let seeds = Mutex::new(seeds);
    let results = Mutex::new((Tally::default(), Vec::new()));
    let next_seed = || seeds.lock().unwrap().next();
    std::thread::scope(|scope| {
        for _ in geminga_shard::allowed_cpus() {
            scope.spawn(|| {
                while let Some(seed) = next_seed() {
                    match catch_unwind(|| run(seed)) {
                        Ok(tally) => results.lock().unwrap().0 += tally,
                        Err(_) => results.lock().unwrap().1.push(seed),
                    }
                }
            });
        }
    });
    let (total, failed) = results.into_inner().unwrap();
    println!("{total}");
    assert!(
        failed.is_empty(),
        "{} seeds failed: {failed:?}",
        failed.len()
    );
    total
}

/// One seed cannot be expected to meet everything.
fn is_replay() -> bool {
    std::env::var_os("GEMINGA_SEED").is_some()
}

#[test]
fn nothing_acknowledged_is_lost_and_the_server_always_comes_back() {
    let faults = std::env::var("GEMINGA_TEST_FAULTS").map(|text| text.parse());
    let faults = faults
        .unwrap_or(Ok(FAULTS_BY_DEFAULT))
        .expect("GEMINGA_TEST_FAULTS is a number");
    let total = run_seeds(sim::seeds(faults.div_ceil(FAULTS_PER_SEED)), |seed| {
        sim::run(
            seed,
            run::crashes(FAULTS_PER_SEED, Feature::of_seed(seed, 2)),
        )
    });
    if is_replay() {
        return;
    }
    for fault in Fault::ALL {
        assert!(total.faults(fault) > 0, "no {fault:?} was injected");
    }
    for moment in Moment::ALL {
        assert!(
            total.strikes(Fault::PowerCut, moment) > 0,
            "no power cut fell in {moment:?}"
        );
    }
    use Event::*;
    let damage = [
        LostWrite,
        TornWrite,
        ReorderedWrite,
        GarbageSector,
        LostSize,
        LostDirectoryChange,
    ];
    for event in damage
        .into_iter()
        .chain([NoSpace, FailedSync, ConnectionReset])
    {
        assert!(total.events[event] > 0, "{event:?} never happened");
    }
    for seen in Seen::IN_CRASH_RUNS {
        assert!(total.seen(seen) > 0, "{seen:?} never happened");
    }
    Feature::assert_all_checked(&total);
}

#[test]
fn a_flipped_bit_never_reaches_a_client_and_any_harm_names_the_file() {
    let total = run_seeds(sim::seeds(150), |seed| sim::run(seed, run::corruption()));
    if !is_replay() {
        for outcome in [
            Seen::FlipWasHarmless,
            Seen::FlipStoppedServer,
            Seen::FlipCostData,
        ] {
            assert!(total.seen(outcome) > 0, "{outcome:?} never happened");
        }
    }
}

/// Bugs that few seeds show, and the seed to try first. A change to the server may give every seed
/// another course. The search then only takes longer, and prints the seed to put here.
const LAST_CAUGHT_IN: [(&str, u64); 10] = [
    ("a_marker_overtakes_messages", 36),
    ("a_snapshot_takes_one_round", 9),
    ("an_address_names_a_bookie", 62),
    ("bookie_denies_what_it_has_lost", 52),
    ("ensemble_change_ignores_recovery", 411),
    ("failed_read_counts_as_absent", 74),
    ("recovery_read_does_not_fence", 26),
    ("recovery_starts_before_the_last_fragment", 287),
    ("replaced_member_keeps_its_votes", 442),
    ("snapshots_leave_transactions_out", 3),
];

/// Some seed must fail, with a message that holds one of the `symptoms`.
fn assert_caught_in<F: Future>(seeds: u64, run: fn() -> F, bug: &'static str, symptoms: &[&str]) {
    let caught = |seed| {
        let planted = Simulation::new(seed).plant(bug);
        let failure = catch_unwind(|| drop(planted.run(run()))).err()?;
        let message = failure.downcast::<String>().ok()?;
        symptoms
            .iter()
            .any(|words| message.contains(words))
            .then_some((seed, message))
    };
    let last = LAST_CAUGHT_IN.iter().find(|(name, _)| *name == bug);
    let mut seeds_to_try = last.map(|&(_, seed)| seed).into_iter().chain(0..seeds);
    let Some((seed, message)) = seeds_to_try.find_map(caught) else {
        panic!("{bug} went unnoticed in {seeds} seeds");
    };
    println!("{bug} was caught in seed {seed}: {message}");
}

fn assert_caught(bug: &'static str, symptoms: &[&str]) {
    assert_caught_in(
        20,
        || run::crashes(FAULTS_PER_SEED, Vec::new()),
        bug,
        symptoms,
    );
}

#[test]
fn acknowledging_before_the_sync_is_caught() {
    assert_caught("ack_before_sync", &[DATA_LOST]);
}

#[test]
fn confirming_an_ack_before_it_is_written_is_caught() {
    assert_caught("ack_receipt_before_write", &[DATA_LOST]);
}

#[test]
fn a_missing_sync_of_a_file_or_a_directory_is_caught() {
    for bug in ["disk-ignores-file-syncs", "disk-ignores-directory-syncs"] {
        assert_caught(bug, &[DATA_LOST, "the server gave up"]);
    }
}

#[test]
fn a_seed_replays_exactly() {
    let course = || {
        sim::run(1, async {
            run::crashes(5, Feature::ALL.into()).await;
            sim::fingerprint()
        })
    };
    assert_eq!(course(), course());
}
