//! Forming a cluster, being refused by one, and losing its metadata store for a while.

use super::nodes::Cluster;
use super::traffic::Traffic;
use crate::support::certificates::Authority;
use crate::support::{Process, assert_refused, eventually, geminga, publish, read_all, scratch};

#[test]
fn nodes_with_one_role_each_start_in_any_order() {
    let mut cluster = Cluster::plan(&["coord", "bookie", "bookie", "bookie", "broker"], &[]);
    let mut stored = Vec::new();
    for order in [[4, 3, 2, 1, 0], [0, 4, 1, 2, 3]] {
        for node in order {
            cluster[node].spawn();
            let process = &cluster[node].server().process;
            eventually(|| process.log().pop().ok_or("it has said nothing".to_owned()));
            assert!(order[0] == 0 || node == 0 || !cluster[node].is_ready());
        }
        cluster.nodes.iter_mut().for_each(|node| node.wait_ready());
        let broker = cluster.broker();
        assert_eq!(
            broker.http("GET", "/admin/v2/brokers/health", ""),
            (200, "ok".into())
        );
        stored.extend(publish(broker, "t", 0..60));
        assert_eq!(read_all(broker, "t"), stored);
        // Nor does a stop depend on the order: here the store goes first.
        cluster.nodes.iter_mut().for_each(|node| node.stop());
    }
    assert!(!cluster[4].dir.join("data/storage").exists());
}

#[test]
fn nodes_with_every_role_all_die_and_come_back() {
    let mut cluster = Cluster::start(
        &["broker,bookie,coord", "broker,bookie", "broker,bookie"],
        &[],
    );
    let mut traffic = Traffic::start(&cluster, &["a", "b", "c"]);
    cluster.nodes.iter_mut().for_each(|node| node.kill());
    cluster.start_all();
    traffic.rolls_over();
    traffic.check(cluster.broker());
    cluster.stop_all();
}

#[test]
fn the_cluster_resumes_when_its_coord_node_is_back() {
    let mut cluster = Cluster::start(&["coord", "broker,bookie", "broker,bookie", "bookie"], &[]);
    let mut traffic = Traffic::start(&cluster, &["a", "b"]);
    cluster[0].kill();
    // By now a ledger is full, and its successor cannot be recorded.
    let log = || cluster[1].server().process.log();
    eventually(|| {
        let noticed = log().iter().any(|line| line.contains("cannot renew"));
        noticed
            .then_some(())
            .ok_or("the loss went unnoticed".to_owned())
    });
    cluster[0].start();
    traffic.rolls_over();
    cluster.nodes.iter_mut().for_each(|node| node.wait_ready());
    publish(cluster.broker(), "new", 0..1);
    traffic.check(cluster.broker());
}

#[test]
fn a_node_of_another_cluster_is_refused() {
    let mut ours = Cluster::start(&["coord,bookie"], &[]);
    let misnamed = ours.add("broker,bookie").with(&["--cluster-name", "other"]);
    assert_stops(
        Process::spawn(&mut misnamed.command()),
        &["\"other\"", "\"test\""],
    );

    // The same name does not make it the same cluster.
    let mut theirs = Cluster::start(&["coord", "bookie"], &[]);
    theirs[1].stop();
    let astray = theirs[1].with(&["--metadata", &format!("coord://{}", ours[0].peer_address())]);
    assert_stops(Process::spawn(&mut astray.command()), &["another cluster"]);
    assert!(ours[0].is_ready());
}

#[test]
fn a_bookie_does_not_depose_a_running_one_whose_address_it_claims() {
    let mut cluster = Cluster::start(&["coord,bookie"], &[]);
    let taken = cluster[0].host.to_string();
    cluster.add("bookie").with(&["--advertise", &taken]).spawn();
    eventually(|| match cluster[1].server().process.log().join("\n") {
        log if log.contains("an --advertise of its own") => Ok(()),
        log => Err(log),
    });
    let list = cluster[0].bookies().to_string();
    assert!(
        list.contains("writable") && !cluster[1].is_ready(),
        "{list}"
    );
}

#[test]
fn a_partly_wiped_node_stops_and_names_the_fix() {
    for (wiped, kept) in [("journal", "ledgers"), ("ledgers", "journal")] {
        let mut cluster = Cluster::start(&["coord"], &[]);
        let node = cluster.add("bookie");
        node.with(&["--journal-dir", "journal", "--ledger-dir", "ledgers"])
            .start();
        node.stop();
        node.wipe(wiped);
        assert_stops(
            Process::spawn(&mut node.command()),
            &[wiped, "empty", kept, "new bookie"],
        );
        node.wipe(kept);
        node.start();
    }
}

/// The process must fail, with a last line that holds each of `expected`.
#[track_caller]
fn assert_stops(mut process: Process, expected: &[&str]) {
    assert_eq!(process.wait().code(), Some(1));
    let last = process.log().pop().unwrap();
    assert!(
        expected.iter().all(|part| last.contains(part)),
        "{expected:?}"
    );
}

#[test]
fn bad_flags_get_one_line() {
    const GOOD: &str = "node --roles bookie --metadata coord://127.0.0.1:1";
    let dir = scratch();
    for (words, expected) in [
        (
            "node --roles bookie".to_owned(),
            &["--metadata", "coord://"][..],
        ),
        (
            "node --metadata etcd://127.0.0.1:1".to_owned(),
            &["--roles", "broker,bookie"],
        ),
        (
            "standalone --roles bookie".to_owned(),
            &["roles", "geminga node"],
        ),
        (
            format!("{GOOD} --roles bookies"),
            &["--roles", "broker, bookie and coord"],
        ),
        (
            format!("{GOOD} --metadata oxia://127.0.0.1:1"),
            &["--metadata", "etcd://", "zk://"],
        ),
        (
            format!("{GOOD} --metadata coord://127.0.0.1"),
            &["--metadata", "PORT"],
        ),
        (
            format!("{GOOD} --roles coord --metadata etcd://127.0.0.1:1"),
            &["coord role", "etcd"],
        ),
        (
            format!("{GOOD} --roles coord --peer-port 0"),
            &["coord role", "--peer-port"],
        ),
        (
            format!("{GOOD},127.0.0.1:2,127.0.0.1:1"),
            &["--metadata", "each address once"],
        ),
        (
            format!("{GOOD} --shard-port-base 6649 --shards 2"),
            &["shard_port_base", "6650"],
        ),
        (
            format!("{GOOD} --peer-port 70000"),
            &["--peer-port", "70000"],
        ),
        (
            format!("{GOOD} --shard-port-base 65535 --shards 2"),
            &["shard_port_base", "2 ports"],
        ),
        (
            format!("{GOOD} --set cluster.quorum=2/3/2"),
            &["cluster.quorum", "3/3/2"],
        ),
        (
            format!("{GOOD} --set cluster.qourum=3/3/2"),
            &["cluster.quorum"],
        ),
        (
            format!("{GOOD} --set peer.transport=udp"),
            &["peer.transport", "quic"],
        ),
        (
            format!("{GOOD} --set peer.transport=quic"),
            &["peer.", "_file"],
        ),
    ] {
        println!("{words}");
        assert_refused(
            Process::spawn(geminga().current_dir(&dir).args(words.split(' '))),
            expected,
        );
    }

    let running = Cluster::start(&["coord"], &[]);
    let mut twin = running[0].command();
    twin.current_dir(&dir)
        .args(["--port", "0", "--http-port", "0"]);
    assert_stops(
        Process::spawn(&mut twin),
        &[&running[0].peer_address(), "in use", "--peer-port"],
    );
}

#[test]
fn a_cluster_on_quic_outlives_a_node() {
    outlives_a_node("quic");
}

#[test]
fn a_cluster_on_tls_outlives_a_node() {
    outlives_a_node("tls");
}

fn outlives_a_node(transport: &str) {
    let settings = format!(
        "--set peer.transport={transport} --set peer.ca_file=nodes.pem --set peer.cert_file=node.pem --set peer.key_file=node.key"
    );
    let flags: Vec<_> = settings.split(' ').collect();
    let mut cluster = Cluster::plan(&["coord,bookie", "broker,bookie", "broker,bookie"], &flags);
    let authority = Authority::new("nodes");
    cluster
        .nodes
        .iter()
        .for_each(|node| node.certify(&authority));
    cluster.start_all();
    let takes_tcp = std::net::TcpStream::connect(cluster[0].peer_address()).is_ok();
    assert_eq!(takes_tcp, transport == "tls");
    let mut traffic = Traffic::start(&cluster, &["a", "b"]);
    let owner = cluster.owner("a");
    cluster[owner].kill();
    traffic.rolls_over();
    cluster[owner].start();
    traffic.check(cluster[owner].server());
    cluster.stop_all();
}
