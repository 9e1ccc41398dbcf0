//! Seeded runs of a group under crashes, pauses, partitions, emptied disks and changes of members.
//!
//! `GEMINGA_SEEDS=1000` makes a long run of it.

mod nemesis;
mod workload;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::rc::Rc;

use geminga_raft::Limits;
use geminga_shard::sim::{self, Simulation};
use geminga_shard::{random, spawn, time};

use self::nemesis::Nemesis;
use self::workload::Workload;
use super::rig::{Nodes, SECOND};

const ROUNDS: usize = 8;

async fn form() -> Rc<Nodes> {
    // So short a log sends a snapshot, in pieces, to a member that was away for a moment.
    let limits = Limits {
        log_entries: [4, 16, 10_000][random::below(3) as usize],
        piece_bytes: 1024,
        ..Limits::default()
    };
    let nodes = Rc::new(Nodes::plan(4, 3, limits));
    spawn(there_is_one_group_and_one_leader_in_a_term(nodes.clone()));
    nemesis::start_in_disorder(&nodes).await;
    nodes
}

/// Returns how many writes were applied.
async fn run() -> usize {
    let nodes = form().await;
    let workload = Workload::start(&nodes).await;
    let nemesis = Nemesis::new(nodes, workload.clone());
    for _ in 0..ROUNDS {
        nemesis.strike().await;
    }
    nemesis.make_whole().await;
    workload.finish().await
}

async fn there_is_one_group_and_one_leader_in_a_term(nodes: Rc<Nodes>) {
    let (mut first, mut leaders) = (None, BTreeMap::new());
    loop {
        for report in nodes.0.iter().map(|node| node.report()) {
            if let Some(group) = report.group {
                assert_eq!(*first.get_or_insert(group), group, "there are two groups");
            }
            if let Some(leader) = report.leader {
                let known = *leaders.entry(report.term).or_insert(leader);
                assert_eq!(known, leader, "term {} has two leaders", report.term);
            }
        }
        time::sleep(SECOND / 10).await;
    }
}

fn simulation(seed: u64) -> Simulation {
    Simulation::new(seed).time_limit(600 * SECOND)
}

#[test]
fn a_group_keeps_its_promises_under_faults() {
    for seed in sim::seeds(2) {
        let applied = simulation(seed).run(run());
        assert!(applied >= 10, "seed {seed} applied only {applied} writes");
    }
}

/// Some seed must fail with one of the `symptoms`.
fn assert_caught<F: Future>(run: fn() -> F, bug: &'static str, symptoms: &[&str]) {
    let caught = |&seed: &u64| {
        let failure = catch_unwind(|| drop(simulation(seed).plant(bug).run(run()))).err();
        let message = failure.and_then(|failure| failure.downcast::<String>().ok());
        message.is_some_and(|message| symptoms.iter().any(|words| message.contains(words)))
    };
    match (0..40).find(caught) {
        Some(seed) => println!("{bug} was caught in seed {seed}"),
        None => panic!("{bug} went unnoticed"),
    }
}

#[test]
fn a_member_that_keeps_its_id_when_emptied_is_caught() {
    // A run meets this fault in one seed of several.
    let only_empty = || async {
        let nodes = form().await;
        let nemesis = Nemesis::new(nodes.clone(), Workload::start(&nodes).await);
        nemesis.make_whole().await;
        nemesis.empty_one_of_two_copies().await;
    };
    assert_caught(
        only_empty,
        "an_emptied_member_keeps_its_id",
        &[workload::STALE, workload::UNTRUE],
    );
}

#[test]
fn a_group_that_remembers_no_outcomes_is_caught() {
    assert_caught(run, "outcomes_are_not_remembered", &[workload::UNTRUE]);
}

#[test]
fn a_leader_that_reads_without_a_round_is_caught() {
    assert_caught(run, "reads_skip_their_round", &[workload::STALE]);
}

#[test]
fn a_group_that_a_majority_forms_is_caught() {
    let only_form = || async {
        let _ = time::timeout(6 * SECOND, form()).await;
        time::sleep(SECOND).await;
    };
    assert_caught(only_form, "a_majority_forms_a_group", &["two groups"]);
}
