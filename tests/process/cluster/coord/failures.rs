//! Members that die, freeze, stop or lose their disks.

use rustix::process::{Signal, kill_process};

use super::*;
use crate::cluster::traffic::Traffic;
use crate::metrics::exposition::Scrape;

fn metric(node: &Node, name: &str) -> f64 {
    Scrape::of(node.server()).sum(name, &[])
}

fn others(node: usize) -> [usize; 2] {
    [(node + 1) % 3, (node + 2) % 3]
}

#[test]
fn each_node_in_turn_is_wiped_and_every_acknowledged_message_still_reads() {
    let mut cluster = Cluster::start(&ALL_IN_ONE, &[]);
    let idle = publish(cluster.broker(), "idle", 0..70);
    let leader = cluster.await_whole_group(&ALL);
    let group = cluster[0].group().unwrap()["group"].clone();
    let mut rounds = Vec::new();
    for node in [leader].into_iter().chain(others(leader)) {
        let before = row(&cluster[node], &cluster[node])["id"].clone();
        let bookies = cluster[node].bookies();
        let mut traffic = Traffic::start(&cluster, &[&format!("round-{node}")]);
        cluster[node].kill();
        traffic.rolls_over();
        cluster[node].wipe("data");
        cluster[node].start();
        // Being ready means having the vote.
        let after = row(&cluster[node], &cluster[node]);
        assert!(after["id"] != before && after["voter"] == true, "{after}");
        traffic.stop();
        rounds.push(traffic);
        cluster.await_whole_group(&ALL);
        // It closes the open ledgers, which would otherwise be left alone for a while.
        let unload = "/admin/v2/namespaces/public/default/unload";
        assert_eq!(cluster.broker().http("PUT", unload, "").0, 204);
        await_refill(&cluster[node], &bookies);
    }
    // No original copy of anything is left, and now nothing is in memory either.
    cluster.nodes.iter_mut().for_each(Node::kill);
    cluster.start_all();
    assert_eq!(cluster[0].group().unwrap()["group"], group);
    assert_eq!(read_all(cluster.broker(), "idle"), idle);
    for mut traffic in rounds {
        traffic.check(cluster.broker());
    }
}

/// Until the bookie that `node` was has left the list, as it does once no ledger names it.
#[track_caller]
fn await_refill(node: &Node, before: &Value) {
    let mut rows = before["bookies"].as_array().unwrap().iter();
    let own = rows.find(|it| it["address"] == node.peer_address() && it["state"] == "writable");
    let former = &own.unwrap()["id"];
    unhurriedly(|| {
        let list = node.bookies();
        let mut rows = list["bookies"].as_array().unwrap().iter();
        let is_needed = rows.any(|it| it["id"] == *former && it["ledgers"] != 0);
        let is_whole = !is_needed && list["underReplicatedLedgers"] == 0;
        is_whole.then_some(()).ok_or(list.to_string())
    });
}

#[test]
fn two_wiped_members_found_no_second_group() {
    let mut cluster = Cluster::start(&["coord"; 3], &[]);
    let survivor = cluster.await_whole_group(&ALL);
    let group = cluster[survivor].group().unwrap()["group"].clone();
    cluster.nodes.iter_mut().for_each(Node::kill);
    for node in others(survivor) {
        cluster[node].wipe("data");
        cluster[node].spawn();
    }
    let [wiped, _] = others(survivor);
    let missing = cluster[survivor].peer_address();
    unhurriedly(|| match cluster[wiped].server().process.log().join("\n") {
        log if log.contains(&missing) => Ok(()),
        log => Err(log),
    });
    cluster[survivor].spawn();
    for node in &cluster.nodes {
        unhurriedly(|| match await_status(node, 5, "1 of 3 voters answer") {
            table if table.matches(" replaced ").count() == 2 => Ok(()),
            table => Err(table),
        });
        assert_eq!(node.group().unwrap()["group"], group);
        assert!(!node.is_ready());
    }
}

#[test]
fn a_new_leader_keeps_the_leases_and_is_counted() {
    let mut cluster = Cluster::start(&["coord", "coord", "coord", "bookie"], &[]);
    let first = cluster.await_whole_group(&ALL);
    let sum = |cluster: &Cluster, name| -> f64 {
        others(first)
            .map(|it| metric(&cluster[it], name))
            .iter()
            .sum()
    };
    for node in ALL {
        Scrape::once(cluster[node].server(), "geminga_coord_has_leader", &[], 1.0);
    }
    assert_eq!(metric(&cluster[first], "geminga_coord_is_leader"), 1.0);
    assert_eq!(metric(&cluster[first], "geminga_coord_voters"), 3.0);
    assert_eq!(sum(&cluster, "geminga_coord_is_leader"), 0.0);
    let counters = [
        "geminga_coord_term",
        "geminga_coord_elections_total",
        "geminga_coord_leader_changes_total",
        "geminga_coord_commit_seconds_count",
    ];
    let before = counters.map(|name| sum(&cluster, name));

    cluster[first].kill();
    let order = format!("read-only {}", cluster[3].peer_address());
    cluster[3].admin(&order).unwrap();
    let second = cluster.leader();
    for (name, before) in counters.into_iter().zip(before) {
        let has_risen = || (sum(&cluster, name) > before).then_some(());
        unhurriedly(|| has_risen().ok_or(format!("{name} is still {before}")));
    }
    let dead = row(&cluster[3], &cluster[first]);
    assert!(dead["state"] == "down" && dead["note"] != "", "{dead}");
    let address = cluster[first].peer_address();
    unhurriedly(|| {
        let scrape = Scrape::once(
            cluster[second].server(),
            "geminga_coord_is_leader",
            &[],
            1.0,
        );
        let lag = scrape.sum("geminga_coord_member_lag_entries", &[("address", &address)]);
        (lag > 0.0)
            .then_some(())
            .ok_or("the dead member does not lag".to_owned())
    });
    assert!(metric(&cluster[second], "geminga_coord_size_bytes") > 0.0);
    assert!(!Scrape::of(cluster[3].server()).has("geminga_coord_term"));

    cluster[first].start();
    cluster.await_whole_group(&ALL);
    cluster[second].stop();
    assert_ne!(cluster.leader(), second);
    assert_eq!(
        metric(&cluster[3], "geminga_metadata_leases_lost_total"),
        0.0
    );
}

#[test]
fn a_frozen_leader_is_replaced_and_alone_loses_its_lease() {
    let cluster = Cluster::start(&["coord,bookie"; 3], &[]);
    let frozen = cluster.await_whole_group(&ALL);
    let signal = |signal| kill_process(cluster[frozen].server().process.pid(), signal).unwrap();
    signal(Signal::STOP);
    let asked = &cluster[others(frozen)[0]];
    await_status(asked, 0, "The group cannot lose a voter.");
    assert_eq!(row(asked, &cluster[frozen])["state"], "down");
    unhurriedly(|| match asked.bookies().to_string() {
        list if list.contains("down") => Ok(()),
        list => Err(list),
    });
    signal(Signal::CONT);
    let lost = "geminga_metadata_leases_lost_total";
    Scrape::once(cluster[frozen].server(), lost, &[], 1.0);
    assert_ne!(cluster.await_whole_group(&ALL), frozen);
    assert_eq!(
        others(frozen).map(|it| metric(&cluster[it], lost)),
        [0.0; 2]
    );
}
