//! A whole cluster under seeded faults: the production nodes, real clients, and the invariants of
//! replication checked at every step.

pub mod faults;
mod invariants;
pub mod node;
mod plan;
pub mod run;

use std::time::{Duration, Instant};

use geminga_ledger_client::Event;
use geminga_shard::sim;

use self::faults::Fault;
use self::invariants::BROKEN;
use self::run::Met;
use crate::features::Feature;
use crate::history::DATA_LOST;
use crate::tally::Seen;
use crate::{assert_caught_in, is_replay, run_seeds};

/// A seed with stories takes two or three times as long as one without.
const STORY_PERIOD: u64 = 4;

#[test]
fn no_fault_within_the_promise_loses_anything_and_the_cluster_heals() {
    let seconds = std::env::var("GEMINGA_TEST_SECONDS").ok();
    let deadline = seconds
        .map(|it| Instant::now() + Duration::from_secs(it.parse().expect("a number of seconds")));
    let seeds = sim::seeds(if deadline.is_some() { 1 << 40 } else { 220 });
    let seeds = seeds.take_while(|_| deadline.is_none_or(|it| Instant::now() < it));
    let total = run_seeds(seeds, |seed| {
        sim::run(seed, run::cluster(Feature::of_seed(seed, STORY_PERIOD)))
    });
    if is_replay() {
        return;
    }
    let fired =
        |path: &dyn std::fmt::Debug| assert!(total.paths(path) > 0, "{path:?} never happened");
    Fault::PASSING
        .iter()
        .chain(&Fault::DESTRUCTIVE)
        .for_each(|it| fired(it));
    use Met::*;
    for (event, _) in Event::NAMED {
        fired(&event);
    }
    for met in [
        StripedQuorum,
        Recovery,
        SendByDeposedOwner,
        LostLease,
        MissedWatchEvent,
        CopyReadBack,
    ] {
        fired(&met);
    }
    for seen in [
        Seen::UnknownMetadataOutcome,
        Seen::UnconfirmedSendStored,
        Seen::ReadBack,
    ] {
        assert!(total.seen(seen) > 0, "{seen:?} never happened");
    }
    for event in [
        sim::Event::TornWrite,
        sim::Event::FailedSync,
        sim::Event::HeldRead,
        sim::Event::HungConnect,
    ] {
        assert!(total.events[event] > 0, "{event:?} never happened");
    }
    Feature::assert_all_checked(&total);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..3 {
        let course = || {
            sim::run(seed, async {
                run::cluster(Feature::of_seed(seed, STORY_PERIOD)).await;
                sim::fingerprint()
            })
        };
        assert_eq!(course(), course());
    }
}

const LOSS: &[&str] = &[BROKEN, DATA_LOST];

/// A test for each bug, which must make some seed fail with one of its symptoms.
macro_rules! caught {
    ($($bug:ident: $symptoms:expr,)+) => {
        mod planted {
            use super::*;
            $(#[test]
            fn $bug() {
                assert_caught_in(2000, || run::cluster(Vec::new()), stringify!($bug), $symptoms);
            })+
        }
    };
}

caught! {
    recovery_read_does_not_fence: LOSS,
    recovery_starts_before_the_last_fragment: LOSS,
    recovery_stores_its_ensemble_early: LOSS,
    recovery_skips_write_back: LOSS,
    fence_counts_over_the_ensemble: LOSS,
    failed_read_counts_as_absent: LOSS,
    an_error_reads_as_success: LOSS,
    bookie_denies_what_it_has_lost: LOSS,
    an_address_names_a_bookie: LOSS,
    bookie_skips_admission: LOSS,
    repair_swaps_a_member_of_an_open_ledger: LOSS,
    a_copy_is_dropped_on_a_stale_listing: LOSS,
    load_drops_a_ledger_that_it_cannot_recover: LOSS,
    a_deposed_owner_changes_metadata: LOSS,
    fragment_starts_after_what_was_sent: LOSS,
    replaced_member_keeps_its_votes: LOSS,
    ensemble_change_ignores_recovery: LOSS,
    ack_before_sync: LOSS,
    ack_receipt_before_write: LOSS,
}
