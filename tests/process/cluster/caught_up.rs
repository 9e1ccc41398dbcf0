//! The sign that the next node may be restarted.

use std::time::{Duration, Instant};

use super::bookies::BROKER_AND_THREE_BOOKIES;
use super::nodes::{ALL_IN_ONE, Cluster, Node};
use crate::support::{eventually, publish};

fn caught_up(node: &Node) -> (u16, String) {
    node.server().http("GET", "/geminga/v1/caught-up", "")
}

#[track_caller]
fn await_answer(node: &Node, status: u16, words: &str) {
    eventually(|| match caught_up(node) {
        (found, body) if found == status && body.contains(words) => Ok(()),
        other => Err(format!("it answers {other:?}")),
    });
}

#[test]
fn a_bookie_has_caught_up_once_the_ledgers_that_lacked_a_copy_are_whole() {
    let mut cluster = Cluster::start(&BROKER_AND_THREE_BOOKIES, &[]);
    cluster[1].stop();
    publish(cluster.broker(), "t", 0..3);
    let unload = "/admin/v2/namespaces/public/default/unload";
    assert_eq!(cluster.broker().http("PUT", unload, "").0, 204);

    cluster[3].stop();
    cluster[3].start();
    await_answer(&cluster[3], 503, "repair");
    assert_eq!(caught_up(&cluster[0]).0, 200, "a broker keeps nothing");

    cluster[1].start();
    await_answer(&cluster[3], 200, "OK");
    assert_eq!(cluster[0].bookies()["underReplicatedLedgers"], 0);
    cluster[1].stop();
    assert_eq!(caught_up(&cluster[3]).0, 200);
}

#[test]
fn a_ledger_that_is_lost_altogether_is_not_waited_for() {
    let mut cluster = Cluster::start(&["coord,broker", "bookie"], &["--set=cluster.quorum=1/1/1"]);
    let admin = |cluster: &Cluster, path: &str| {
        let path = format!("/admin/v2/persistent/public/default/t/{path}");
        assert_eq!(cluster.broker().http("PUT", &path, "").0, 204);
    };
    admin(&cluster, "subscription/s");
    publish(cluster.broker(), "t", 0..3);
    admin(&cluster, "unload");
    cluster[1].kill();
    cluster[1].wipe("data");
    cluster[1].start();
    await_answer(&cluster[1], 200, "OK");
    assert_ne!(cluster[0].bookies()["underReplicatedLedgers"], 0);
}

#[test]
fn a_bookie_gives_open_ledgers_the_time_to_show_their_gaps() {
    let cluster = Cluster::start(&BROKER_AND_THREE_BOOKIES, &[]);
    publish(cluster.broker(), "t", 0..1);
    let first_asked = Instant::now();
    await_answer(&cluster[1], 200, "OK");
    assert!(first_asked.elapsed() >= Duration::from_secs(15));
}

#[test]
fn a_member_has_caught_up_once_the_group_is_whole() {
    let mut cluster = Cluster::start(&ALL_IN_ONE, &[]);
    cluster[0].stop();
    await_answer(&cluster[1], 503, "every member");
    cluster[0].start();
    await_answer(&cluster[1], 200, "OK");
}
