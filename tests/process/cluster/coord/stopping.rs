//! Stopping nodes whose metadata store stops with them.

use rustix::process::{Signal, kill_process};

use crate::cluster::nodes::{ALL_IN_ONE, Cluster, Node};
use crate::support::{publish, read_all};

/// What a node logs after it has waited ten seconds in vain.
const GAVE_UP: &str = "did not close in time";

fn terminate(node: &Node) {
    kill_process(node.server().process.pid(), Signal::TERM).unwrap();
}

#[test]
fn a_whole_cluster_stops_at_once_and_its_last_node_waits_for_no_quorum() {
    let mut cluster = Cluster::start(&ALL_IN_ONE, &[]);
    let topics = ["a", "b", "c", "d", "e", "f"];
    let stored = topics.map(|topic| publish(cluster.broker(), topic, 0..5));
    cluster.nodes.iter().for_each(terminate);
    for node in &mut cluster.nodes {
        let log = node.await_exit();
        assert!(!log.contains(GAVE_UP), "{log}");
    }

    cluster.start_all();
    assert_eq!(topics.map(|it| read_all(cluster.broker(), it)), stored);
    publish(cluster.broker(), "a", 5..6);
    let last = cluster.owner("a");
    (0..3)
        .filter(|&it| it != last)
        .for_each(|it| cluster[it].kill());
    terminate(&cluster[last]);
    let log = cluster[last].await_exit();
    assert!(
        log.contains("cannot give up this node's lease") && !log.contains(GAVE_UP),
        "{log}"
    );
}
