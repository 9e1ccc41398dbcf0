//! Adding and removing members, and what is refused.

use super::*;
use crate::cluster::traffic::Traffic;
use crate::support::{Server, scratch, standalone};

/// Starts a further node with the coord role, which waits to be added.
fn start_spare(cluster: &mut Cluster, roles: &str) -> usize {
    let node = cluster.add(roles);
    node.spawn();
    unhurriedly(|| node.group());
    cluster.nodes.len() - 1
}

#[track_caller]
fn add(cluster: &mut Cluster, asked: usize, node: usize) {
    assert!(!cluster[node].is_ready());
    let address = cluster[node].peer_address();
    let done = format!("{address} votes.");
    assert_says(&cluster[asked], &format!("add {address}"), 0, &done);
    cluster[node].wait_ready();
}

#[test]
fn a_lone_node_grows_to_three_and_loses_its_founder() {
    let mut cluster = Cluster::start(
        &["broker,bookie,coord", "broker,bookie", "broker,bookie"],
        &[],
    );
    await_status(&cluster[1], 0, "The group cannot lose a voter.");
    let idle = publish(cluster.broker(), "idle", 0..70);
    let mut traffic = Traffic::start(&cluster, &["a"]);
    for node in [1, 2] {
        cluster[node].stop();
        cluster[node].with(&["--roles", ALL_IN_ONE[0]]).spawn();
        unhurriedly(|| cluster[node].group());
        add(&mut cluster, 0, node);
    }
    cluster.await_whole_group(&ALL);

    cluster[0].kill();
    cluster[0].wipe("data");
    // The command waits for the election.
    let remove = format!("remove {}", cluster[0].peer_address());
    let left = [1, 2].map(|it| cluster[it].peer_address()).join(",");
    assert_says(
        &cluster[1],
        &remove,
        0,
        &format!("--metadata coord://{left}\n"),
    );
    traffic.rolls_over();
    cluster.await_whole_group(&[1, 2]);

    // Members know each other, although their --metadata names only the founder.
    traffic.stop();
    cluster.stop_all();
    cluster[1].spawn();
    cluster[2].start();
    cluster[1].wait_ready();
    assert_eq!(read_all(cluster.broker(), "idle"), idle);
    traffic.check(cluster.broker());
}

#[test]
fn a_group_moves_to_other_nodes_one_member_at_a_time() {
    let mut cluster = Cluster::start(&["coord", "coord", "coord", "bookie"], &[]);
    let bookie = cluster[3].bookies()["bookies"][0]["id"].clone();
    let mut members = ALL.to_vec();
    // The node without the role is asked, and has to follow the members as they change.
    for _ in 0..2 {
        let new = start_spare(&mut cluster, "coord");
        add(&mut cluster, 3, new);
        members.push(new);
        let leader = cluster.await_whole_group(&members);
        let again = format!("add {}", cluster[new].peer_address());
        assert_says(&cluster[new], &again, 0, "votes.");

        let id = row(&cluster[3], &cluster[leader])["id"].take();
        let remove = format!("remove {}", id.as_str().unwrap());
        assert_says(&cluster[3], &remove, 0, &cluster[leader].peer_address());
        members.retain(|&it| it != leader);
        cluster.await_whole_group(&members);
        assert_says(&cluster[3], &remove, 3, "No member has");

        // It goes on as any other node does, and its return disturbs nobody.
        let term = cluster[3].group().unwrap()["term"].take();
        cluster[leader].stop();
        cluster[leader].start();
        cluster.await_whole_group(&members);
        assert_eq!(cluster[3].group().unwrap()["term"], term);
        cluster[leader].stop();
    }
    assert_eq!(cluster[3].bookies()["bookies"][0]["id"], bookie);
}

#[test]
fn no_removal_costs_the_quorum() {
    let mut cluster = Cluster::start(&["coord"; 3], &[]);
    let leader = cluster.await_whole_group(&ALL);
    let (alive, dead) = ((leader + 1) % 3, (leader + 2) % 3);
    let remove = ALL.map(|it| format!("remove {}", cluster[it].peer_address()));
    cluster[dead].kill();
    for node in [alive, leader] {
        assert_says(&cluster[alive], &remove[node], 1, "quorum");
    }
    assert_says(&cluster[alive], &remove[dead], 0, "Removed");
    assert_says(&cluster[alive], &remove[alive], 0, "Removed");
    assert_eq!(cluster.await_whole_group(&[leader]), leader);
    assert_says(&cluster[leader], &remove[leader], 1, "only");
    assert_eq!(cluster.await_whole_group(&[leader]), leader);
}

#[test]
fn only_a_running_node_with_the_role_and_no_other_group_is_added() {
    let mut cluster = Cluster::start(&["coord", "bookie"], &[]);
    let other = Cluster::start(&["coord"], &[]);
    let stopped = cluster.add("coord").peer_address();
    for (address, reason) in [
        (stopped.clone(), stopped.as_str()),
        (cluster[1].peer_address(), "coord role"),
        (other[0].peer_address(), "another group"),
        (cluster[1].host.to_string(), "HOST:PORT"),
        (cluster.metadata.clone(), "HOST:PORT"),
    ] {
        assert_says(&cluster[1], &format!("add {address}"), 1, reason);
    }
    assert_says(&cluster[1], "remove nobody/..", 3, "No member has");
    assert_says(&cluster[1], "remove \t", 2, "empty");
    cluster.await_whole_group(&[0]);
    other.await_whole_group(&[0]);
}

#[test]
fn a_standalone_server_says_that_it_has_no_group() {
    let dir = scratch();
    let server = Server::start(&mut standalone(&dir));
    let (status, reason) = server.http("GET", "/geminga/v1/coord", "");
    assert!(status == 405 && reason.contains("standalone"), "{reason}");
}
