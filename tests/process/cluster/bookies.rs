//! Where ledgers are put, and writing on while bookies come and go.

use std::collections::BTreeSet;

use geminga_netproto::client::MessageId;
use serde_json::json;

use super::nodes::Cluster;
use super::traffic::Traffic;
use crate::support::{eventually, publish, read_all};

/// Nodes 1 to 3 are the bookies.
pub const BROKER_AND_THREE_BOOKIES: [&str; 4] = ["coord,broker", "bookie", "bookie", "bookie"];

/// Stops the cluster, and gives the bookies whose disks hold each of `ids`.
pub fn copies(cluster: &mut Cluster, ids: &[MessageId]) -> Vec<BTreeSet<usize>> {
    cluster.stop_all();
    let disks: Vec<_> = (1..cluster.nodes.len())
        .map(|node| (node, cluster[node].holdings()))
        .collect();
    let holders = |id: &MessageId| {
        let holding = disks.iter().filter(|(_, disk)| {
            disk.get(&id.ledger)
                .is_some_and(|it| it.contains(&id.entry))
        });
        holding.map(|&(node, _)| node).collect()
    };
    ids.iter().map(holders).collect()
}

#[test]
fn ledgers_roll_over_and_topics_are_created_with_one_of_three_bookies_dead() {
    let mut cluster = Cluster::start(&BROKER_AND_THREE_BOOKIES, &[]);
    let mut traffic = Traffic::start(&cluster, &["a", "b"]);
    cluster[2].kill();
    traffic.rolls_over();
    let stored = publish(cluster.broker(), "new", 0..60);
    assert_eq!(traffic.failures(), []);

    // A broker that never saw the bookie alive does as well.
    cluster[0].kill();
    cluster[0].start();
    traffic.rolls_over();
    assert_eq!(read_all(cluster.broker(), "new"), stored);
    publish(cluster.broker(), "newer", 0..60);
    traffic.check(cluster.broker());
}

#[test]
fn a_namespace_has_its_own_quorum_within_the_number_of_bookies() {
    let mut cluster = Cluster::start(&BROKER_AND_THREE_BOOKIES, &[]);
    let broker = cluster.broker();
    let set = |namespace: &str, [ensemble, write, ack]: [u8; 3]| {
        let policy = json!({"bookkeeperEnsemble": ensemble, "bookkeeperWriteQuorum": write, "bookkeeperAckQuorum": ack});
        broker.http(
            "POST",
            &format!("/admin/v2/namespaces/public/{namespace}/persistence"),
            &policy.to_string(),
        )
    };
    let (status, reason) = set("default", [4, 3, 2]);
    assert!(
        status == 412 && reason.contains("the cluster has 3"),
        "{status} {reason}"
    );
    let mut ids = Vec::new();
    for (namespace, quorum) in [
        ("single", [1, 1, 1]),
        ("striped", [3, 2, 2]),
        ("full", [3, 3, 3]),
    ] {
        assert_eq!(
            broker
                .http(
                    "PUT",
                    &format!("/admin/v2/namespaces/public/{namespace}"),
                    ""
                )
                .0,
            204
        );
        assert_eq!(set(namespace, quorum).0, 204);
        let topic = format!("public/{namespace}/t");
        let stored = publish(broker, &topic, 0..30);
        assert_eq!(read_all(broker, &topic), stored);
        ids.extend(stored.iter().map(|&(id, _)| id));
    }
    let copies = copies(&mut cluster, &ids);
    for (copies, (write_quorum, write_sets)) in copies.chunks(30).zip([(1, 1), (2, 3), (3, 1)]) {
        assert!(
            copies.iter().all(|it| it.len() == write_quorum),
            "{write_quorum}: {copies:?}"
        );
        assert_eq!(
            copies.iter().collect::<BTreeSet<_>>().len(),
            write_sets,
            "{copies:?}"
        );
    }
}

#[test]
fn a_new_bookie_takes_new_ledgers() {
    // With a smaller ack quorum, a bookie could be stopped before it has its copy.
    let mut cluster = Cluster::start(&BROKER_AND_THREE_BOOKIES, &["--set=cluster.quorum=3/3/3"]);
    cluster.stop_all();
    (1..=3).for_each(|node| _ = cluster[node].with(&["--rack", "old"]));
    cluster.start_all();
    let mut ids = vec![publish(cluster.broker(), "before", 0..1)[0].0];
    cluster.add("bookie").with(&["--rack", "new"]).start();
    // The policy is refused until the broker has heard of a fourth.
    let route = "/admin/v2/namespaces/public/default/persistence";
    let four = r#"{"bookkeeperEnsemble": 4, "bookkeeperWriteQuorum": 4, "bookkeeperAckQuorum": 4}"#;
    eventually(|| match cluster.broker().http("POST", route, four) {
        (204, _) => Ok(()),
        (_, reason) => Err(reason),
    });
    assert_eq!(cluster.broker().http("DELETE", route, "").0, 204);
    for topic in 0..8 {
        ids.push(publish(cluster.broker(), &format!("after{topic}"), 0..1)[0].0);
    }
    // Alone in its rack, it is in every ensemble. Old ledgers stay where they are.
    let copies = copies(&mut cluster, &ids);
    assert_eq!(copies[0], [1, 2, 3].into());
    assert!(
        copies[1..]
            .iter()
            .all(|it| it.len() == 3 && it.contains(&4)),
        "{copies:?}"
    );
}

#[test]
fn each_bookie_in_turn_moves_its_journal_and_no_publish_fails() {
    let mut cluster = Cluster::start(&BROKER_AND_THREE_BOOKIES, &[]);
    let mut traffic = Traffic::start(&cluster, &["a", "b", "c"]);
    for bookie in 1..=3 {
        let node = &mut cluster[bookie];
        node.stop();
        node.run("move-journal --to journal").unwrap();
        traffic.rolls_over();
        node.with(&["--journal-dir", "journal"]).start();
    }
    traffic.rolls_over();
    assert_eq!(traffic.failures(), []);
    traffic.check(cluster.broker());
}
