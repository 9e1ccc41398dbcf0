//! Backing metadata up, restoring it, and moving a cluster from one store to another.

use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use rustix::process::{Signal, kill_process};
use serde_json::Value;

use super::nodes::{ALL_IN_ONE, Cluster, Node};
use super::traffic::Traffic;
use crate::support::{
    Process, Server, assert_refused, eventually, publish, read_all, scratch, standalone,
};

impl Node {
    /// Runs `geminga metadata` on its machine. The backup lies beside the nodes' directories.
    fn metadata(&self, words: &str, url: &str) -> Result<Value, String> {
        let words = format!("metadata {words} --metadata {url} --cluster-name test --json");
        Ok(serde_json::from_str(&self.run(&words)?).unwrap())
    }
}

/// Has all three nodes use the store at `url` from their next start.
fn point_at(cluster: &mut Cluster, roles: &str, url: &str) {
    for node in &mut cluster.nodes {
        node.with(&["--roles", roles, "--metadata", url]);
    }
}

/// As `docs/backup.md` says: the nodes form a group with that role alone, and are then stopped.
fn restore_into_coord(cluster: &mut Cluster) {
    let url = cluster.metadata.clone();
    point_at(cluster, "coord", &url);
    cluster.nodes.iter_mut().for_each(Node::spawn);
    cluster.nodes.iter_mut().for_each(Node::wait_ready);
    cluster[0].metadata("restore ../backup", &url).unwrap();
    cluster.stop_all();
    point_at(cluster, ALL_IN_ONE[0], &url);
}

/// Leaves messages that were acknowledged, and a backup of the stopped cluster.
fn use_and_stop(cluster: &mut Cluster) -> Traffic {
    cluster.start_all();
    let mut traffic = Traffic::start(cluster, &["a", "b"]);
    traffic.stop();
    // All at once, so that a group outlasts the brokers that need it to close their ledgers.
    for node in &cluster.nodes {
        kill_process(node.server().process.pid(), Signal::TERM).unwrap();
    }
    for node in &mut cluster.nodes {
        node.await_exit();
    }
    traffic
}

/// The cluster serves from the store at `url` with no further step, and has lost nothing.
fn check_moved(cluster: &mut Cluster, mut traffic: Traffic, url: &str) {
    cluster.start_all();
    let status = cluster[0].metadata("status", url).unwrap();
    assert_eq!(status["stage"], "finished", "{status}");
    let ids = traffic.check(cluster.broker());
    assert!(ids.len() > 200);
    let refusal = cluster[0].metadata("restore ../backup", url).unwrap_err();
    assert!(refusal.contains("a node is using this store"), "{refusal}");
}

fn await_port(address: &str) {
    eventually(|| TcpStream::connect(address).map_err(|error| error.to_string()));
}

mod etcd {
    use super::*;

    #[test]
    #[ignore = "needs etcd: run tests/etcd"]
    fn every_acknowledged_message_is_read_after_a_move_to_coord() {
        let mut cluster = Cluster::plan(&ALL_IN_ONE, &[]);
        let built = std::env::var_os("GEMINGA_TEST_ETCD_DIR").expect("run this through tests/etcd");
        let [clients, peers] = [12379, 12380].map(|port| format!("{}:{port}", cluster[0].host));
        let mut command = Command::new(Path::new(&built).join("etcd"));
        command.current_dir(cluster.dir.path()).env_clear().args([
            format!("--listen-client-urls=http://{clients}"),
            format!("--advertise-client-urls=http://{clients}"),
            format!("--listen-peer-urls=http://{peers}"),
            format!("--initial-advertise-peer-urls=http://{peers}"),
            format!("--initial-cluster=default=http://{peers}"),
            "--log-level=error".to_owned(),
        ]);
        let (etcd, old) = (Process::spawn(&mut command), format!("etcd://{clients}"));
        await_port(&clients);
        point_at(&mut cluster, "broker,bookie", &old);
        let traffic = use_and_stop(&mut cluster);

        cluster[0].metadata("backup ../backup", &old).unwrap();
        drop(etcd);
        restore_into_coord(&mut cluster);
        let new = cluster.metadata.clone();
        check_moved(&mut cluster, traffic, &new);
    }
}

mod zookeeper {
    use super::*;

    #[test]
    #[ignore = "needs ZooKeeper: run tests/zookeeper"]
    fn every_acknowledged_message_is_read_after_a_move_from_coord() {
        let mut cluster = Cluster::plan(&ALL_IN_ONE, &[]);
        let program = std::env::var_os("GEMINGA_TEST_ZOOKEEPER");
        let (host, dir) = (cluster[0].host, cluster.dir.path().join("zookeeper"));
        let settings = format!(
            "tickTime=500\npreAllocSize=1024\ndataDir={}\nclientPortAddress={host}\n\
             clientPort=12181\n",
            dir.display()
        );
        std::fs::create_dir(&dir).unwrap();
        std::fs::write(dir.join("zoo.cfg"), settings).unwrap();
        let mut command = Command::new(program.expect("run this through tests/zookeeper"));
        let _zookeeper = Process::spawn(command.arg(dir.join("zoo.cfg")));
        let (traffic, old) = (use_and_stop(&mut cluster), cluster.metadata.clone());
        point_at(&mut cluster, "coord", &old);
        cluster.nodes.iter_mut().for_each(Node::spawn);
        cluster.nodes.iter_mut().for_each(Node::wait_ready);
        cluster[0].metadata("backup ../backup", &old).unwrap();
        cluster.stop_all();

        let new = format!("zk://{host}:12181/moved");
        await_port(&format!("{host}:12181"));
        cluster[0].metadata("restore ../backup", &new).unwrap();
        point_at(&mut cluster, "broker,bookie", &new);
        check_moved(&mut cluster, traffic, &new);
        let busy = Traffic::start(&cluster, &["c"]);
        let backup = cluster[0].metadata("backup ../backup", &new).unwrap();
        assert!(backup["keys"].as_u64() > Some(10));
        assert_eq!(busy.failures(), []);
    }
}

#[test]
fn one_node_of_three_is_enough_to_read_what_it_had() {
    // Every bookie has every entry that was acknowledged.
    let mut cluster = Cluster::start(&ALL_IN_ONE, &["--set", "cluster.quorum=3/3/3"]);
    let url = cluster.metadata.clone();
    let mut traffic = Traffic::start(&cluster, &["a"]);
    let busy = cluster[0].metadata("backup ../backup", &url).unwrap();
    assert_eq!(busy["cluster"], "test");
    traffic.stop();
    // The survivor's log has every change if it was the leader.
    let survivor = cluster.leader();
    cluster.nodes.iter_mut().for_each(Node::kill);
    for lost in (0..3).filter(|&it| it != survivor) {
        cluster[lost].wipe("data");
    }

    let node = &cluster[survivor];
    let refusal = node.run("metadata restore ../backup").unwrap_err();
    assert!(refusal.contains("coord member's"), "{refusal}");
    node.run("metadata backup ../backup --data-dir data")
        .unwrap();
    std::fs::rename(node.dir.join("data/metadata.redb"), node.dir.join("old")).unwrap();
    restore_into_coord(&mut cluster);
    cluster.nodes.iter_mut().for_each(Node::spawn);
    eventually(|| {
        let status = cluster[0].metadata("status", &url)?.to_string();
        let counts = ["\"reported\"", "\"absent\""].map(|it| status.matches(it).count());
        (counts == [3, 2]).then_some(()).ok_or(status)
    });
    assert!(!cluster[survivor].is_ready());
    let without = cluster[0].metadata("proceed", &url).unwrap();
    assert_eq!(without["without"].as_array().unwrap().len(), 2);
    cluster.nodes.iter_mut().for_each(Node::wait_ready);

    traffic.check(cluster.broker());
    eventually(|| match cluster[0].bookies() {
        list if list["underReplicatedLedgers"] == 0 => Ok(()),
        list => Err(format!("the bookies are {list}")),
    });
    assert_eq!(
        cluster[0].metadata("status", &url).unwrap()["stage"],
        "suspended"
    );
    let is_suspended = || {
        let (_, metrics) = cluster[survivor].server().http("GET", "/metrics", "");
        let mut lines = metrics.lines();
        let gauge = lines.find(|it| it.starts_with("geminga_deletion_suspended"));
        gauge.unwrap().ends_with(" 1")
    };
    assert!(is_suspended());
    cluster[0].metadata("finish", &url).unwrap();
    eventually(|| (!is_suspended()).then_some(()).ok_or("still".to_owned()));
}

#[test]
fn a_standalone_server_becomes_a_cluster() {
    let mut cluster = Cluster::plan(&ALL_IN_ONE, &[]);
    let data = cluster[0].dir.join("data");
    let server = Server::start(standalone(&data).args(["--cluster-name", "test"]));
    let mut sent = publish(&server, "t", 0..10);
    let refusal = cluster[0].run("metadata backup ../backup").unwrap_err();
    assert!(refusal.contains("another process is using it"), "{refusal}");
    server.stop();
    cluster[0].run("metadata backup ../backup").unwrap();
    std::fs::remove_file(data.join("metadata.redb")).unwrap();

    restore_into_coord(&mut cluster);
    cluster.start_all();
    sent.extend(publish(cluster.broker(), "t", 10..20));
    assert_eq!(read_all(cluster[2].server(), "t"), sent);
    let url = cluster.metadata.clone();
    assert_eq!(
        cluster[1].metadata("status", &url).unwrap()["stage"],
        "finished"
    );
}

/// The exit code, and the output or the errors.
fn offline(dir: &Path, words: &str) -> (i32, String) {
    let mut command = crate::support::geminga();
    let output = command.args(words.split(' ')).current_dir(dir).output();
    let output = output.unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    (output.status.code().unwrap(), text)
}

#[test]
fn messages_from_after_an_old_backup_are_listed_and_can_be_printed() {
    let scratch = scratch();
    let (dir, data) = (scratch.path(), scratch.path().join("data"));
    let expect = |words: &str, code: i32, expected: &str| {
        let (got, text) = offline(dir, words);
        assert!(
            got == code && text.contains(expected),
            "{words}: {got}: {text}"
        );
        text
    };
    expect("metadata backup old", 1, "--data-dir");
    let server = Server::start(&mut standalone(&data));
    let before = publish(&server, "t", ["first"]);
    server.stop();
    expect("metadata status", 0, "has not been restored");
    expect("metadata backup data/metadata.redb", 1, "is not a backup");
    for _ in 0..2 {
        expect("metadata backup old", 0, "keys of cluster standalone");
    }
    let mode = dir.join("old").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    let server = Server::start(&mut standalone(&data));
    let lost = publish(&server, "t", ["second", "third"])[0].0.ledger;
    server.stop();

    expect("metadata restore old", 4, "not empty");
    std::fs::remove_file(data.join("metadata.redb")).unwrap();
    let whole = std::fs::read(dir.join("old")).unwrap();
    std::fs::write(dir.join("cut"), &whole[..whole.len() - 1]).unwrap();
    expect("metadata restore cut", 1, "cut short");
    assert!(!data.join("metadata.redb").exists());
    assert_refused(
        Process::spawn(&mut standalone(&data)),
        &["restore the metadata"],
    );
    expect("metadata restore old", 0, "Restored");
    expect("metadata finish", 4, "start the nodes");

    let server = Server::start(&mut standalone(&data));
    assert_eq!(read_all(&server, "t"), before);
    assert!(publish(&server, "t", ["fourth"])[0].0.ledger > lost);
    server.stop();
    let status = expect("metadata status", 0, "suspended");
    assert!(status.contains(&format!("\n{lost} ")) && status.contains("unknown:"));
    let lines = expect(&format!("inspect messages {lost}"), 0, "");
    let value = |line| serde_json::from_str::<Value>(line).unwrap()["value"].take();
    assert_eq!(
        Vec::from_iter(lines.lines().map(value)),
        ["second", "third"]
    );
    expect("metadata discard --all", 4, "finish");
    expect("metadata finish", 0, "deletion goes on");
    expect("metadata discard 1", 4, "not among");
    expect("metadata discard --all", 0, "delete 1 ledgers");
    eventually(|| {
        Server::start(&mut standalone(&data)).stop();
        let (_, text) = offline(dir, &format!("inspect messages {lost}"));
        text.contains("holds no ledger").then_some(()).ok_or(text)
    });
}
