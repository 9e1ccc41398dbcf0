//! The replicated `coord` role, as an operator meets it.

mod failures;
mod members;
mod stopping;

use serde_json::Value;

use super::nodes::{ALL_IN_ONE, Cluster, Node, unhurriedly};
use crate::support::{geminga, publish, read_all};

const ALL: [usize; 3] = [0, 1, 2];

/// What `geminga admin coord` printed to both streams, and its exit code.
fn coord(node: &Node, words: &str) -> (i32, String) {
    let url = format!("http://{}", node.server().http_address);
    let mut command = geminga();
    command.args(["admin", "coord", "--admin-url", &url]);
    let output = command.args(words.split(' ')).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.code().unwrap(), text.unwrap())
}

#[track_caller]
fn assert_says(node: &Node, words: &str, code: i32, expected: &str) {
    let (actual, text) = coord(node, words);
    assert!(
        actual == code && text.contains(expected),
        "{words}: exit code {actual}\n{text}"
    );
}

#[track_caller]
fn await_status(node: &Node, code: i32, expected: &str) -> String {
    unhurriedly(|| match coord(node, "status") {
        (actual, text) if actual == code && text.contains(expected) => Ok(text),
        (actual, text) => Err(format!("exit code {actual}\n{text}")),
    })
}

/// Of the member at `subject`'s address.
#[track_caller]
fn row(asked: &Node, subject: &Node) -> Value {
    let group = asked.group().unwrap();
    let mut rows = group["members"].as_array().unwrap().iter();
    let found = rows.find(|it| it["address"] == subject.peer_address() && it["member"] == true);
    found.unwrap_or_else(|| panic!("{group}")).clone()
}

#[test]
fn three_commands_make_a_cluster_and_any_two_bring_it_back() {
    let mut cluster = Cluster::start(&ALL_IN_ONE, &[]);
    let leader = cluster.await_whole_group(&ALL);
    let verdict = format!(
        "{} leads. The group can lose 1 of its 3 voters.\n",
        cluster[leader].peer_address()
    );
    let table = await_status(&cluster[2], 0, &verdict);
    assert_eq!(table.matches(" follower ").count(), 2, "{table}");
    let json: Value = serde_json::from_str(&coord(&cluster[1], "status --json").1).unwrap();
    assert_eq!(json["leader"], row(&cluster[0], &cluster[leader])["id"]);
    let stored = publish(cluster.broker(), "t", 0..60);
    cluster.stop_all();

    cluster[2].spawn();
    await_status(&cluster[2], 5, "1 of 3 voters answer, and it takes 2");
    assert!(!cluster[2].is_ready());
    let remove = format!("remove {}", cluster[0].peer_address());
    assert_says(&cluster[2], &remove, 5, "cannot change without a quorum");
    cluster[1].start();
    cluster[2].wait_ready();
    await_status(&cluster[2], 0, "The group cannot lose a voter.");
    assert_eq!(read_all(cluster.broker(), "t"), stored);
    assert_eq!(cluster[1].group().unwrap()["group"], json["group"]);
}

#[test]
fn a_group_forms_in_any_order_and_only_once_all_have_started() {
    for [first, second, last] in [[0, 1, 2], [2, 0, 1], [1, 2, 0]] {
        let mut cluster = Cluster::plan(&["coord"; 3], &[]);
        cluster[first].spawn();
        cluster[second].spawn();
        let missing = cluster[last].peer_address();
        for node in [first, second] {
            let node = &cluster[node];
            unhurriedly(|| {
                let (log, group) = (node.server().process.log().join("\n"), node.group()?);
                let waiting = group.to_string().matches(r#""state":"waiting""#).count();
                let is_told = log.contains(&missing) && waiting == 2;
                is_told.then_some(()).ok_or(format!("{group}\n{log}"))
            });
            assert_says(
                node,
                "status",
                5,
                "once every address in --metadata answers",
            );
            assert!(!node.is_ready());
        }
        cluster[last].start();
        cluster.await_whole_group(&ALL);
    }
}
