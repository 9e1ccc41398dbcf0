//! Three nodes that have been through a restore, lost files and a forced recovery, and are killed
//! while one of them is down and lacks entries.

use serde_json::{Value, json};

use super::messages::take;
use super::{FOREVER, SMALL, Story, get};
use crate::samples::steps::{Reading, Step};
use crate::support::{Process, eventually, segments};

const STORE: &str = "--metadata coord://{host}:13181 --cluster-name sample";
const TOPICS: &str = "persistent/public/default";

/// Each node's name and its own flags.
const NODES: [(&str, &str); 3] = [
    ("one", "--roles broker,bookie,coord --peer-port 13181"),
    ("two", "--roles bookie --peer-port 13182"),
    ("three", "--roles bookie --peer-port 13183"),
];
const LEASES_EXPIRED: &str = "Entry of kind 6";
const MOVED: &str = "--journal-dir two/journal";

fn nodes(names: &[&str], flags: &str, is_moved: bool) -> Step {
    let command = |&(name, own): &(&str, &str)| {
        let journal = if is_moved && name == "two" { MOVED } else { "" };
        let words =
            format!("node --data-dir {name} --bind {{host}} {STORE} {own} {flags} {journal}");
        let words = Vec::from_iter(words.split_whitespace()).join(" ");
        (name.to_owned(), words)
    };
    let wanted = NODES.iter().filter(|(name, _)| names.contains(name));
    Step::Start(wanted.map(command).collect())
}

fn start(story: &mut Story, names: &[&str], is_moved: bool) {
    let flags = format!("{SMALL} --shards 2");
    story.stage.perform(&nodes(names, &flags, is_moved));
    story.stage.perform(&Step::On("one".into()));
}

fn whole() -> Step {
    let up = json!({"state": "writable"});
    let wanted = json!({"bookies": [up, up, up], "underReplicatedLedgers": 0});
    get("/geminga/v1/bookies", wanted)
}

pub fn tale(story: &mut Story) {
    let all = NODES.map(|(name, _)| name);
    story.expect(nodes(&all, "--port 0 --http-port 0 --shards 1", true));
    start(story, &all, false);
    story.stage.perform(&whole());
    story.ask(&format!(
        "POST namespaces/public/default/retention {FOREVER}"
    ));
    restore_an_old_backup(story);
    use_the_tools(story);
    stop_with_a_topic_open(story);
    force_a_recovery(story);

    story.ask(r#"PUT resourcegroups/all {"publishRateInMsgs":1000}"#);
    story.ask("POST tenants/public/resourcegroup/all");
    let mut degraded = story.publish("degraded", 0..5);
    story.stop("three");
    degraded.extend(story.publish("degraded", 5..25));
    story.await_stored("one", "/groups/usage/");
    story.await_stored("one", "/chores/");
    story.kill("one");
    story.kill("two");

    story.expect_messages("degraded", degraded);
    story.expect(Step::Run(format!("metadata finish {STORE}"), Value::Null));
    story.expect(whole());
    for (name, journal) in [("three", ""), ("two", MOVED), ("one", "")] {
        story.expect(Step::Stop(name.into()));
        story.expect_sound(format!("--data-dir {name} {journal}").trim_end());
    }
}

/// Meanwhile the second node's journal is moved, and the third loses a segment and enters limbo.
fn restore_an_old_backup(story: &mut Story) {
    let schemas = "/admin/v2/schemas/public/default/typed";
    let schema = |fields| {
        let record = json!({"type": "record", "name": "R", "fields": fields});
        json!({"type": "AVRO", "schema": record.to_string()})
    };
    let mut restored = story.publish("restored", 0..15);
    story.publish("deleted", 0..3);
    let first = format!("POST {schemas}/schema {}", schema(json!([])));
    story.stage.perform(&Step::Http(first, 200, Value::Null));
    story.run(&format!("metadata backup old {STORE}"));
    // The open ledger returns with all that it was given, and the later ones do not.
    restored.extend(story.publish("restored", 15..20));
    story.publish("restored", 20..25);
    story.stop("one");
    story.stop("two");
    story.stop("three");

    let root = story.stage.root.clone();
    std::fs::remove_file(root.join("one/metadata.redb")).unwrap();
    for segment in segments(&root.join("three/storage")) {
        std::fs::remove_file(segment).unwrap();
    }
    story.run("move-journal --data-dir two --to two/journal");
    let alone = format!("{SMALL} --roles coord");
    story.stage.perform(&nodes(&["one"], &alone, false));
    story.run(&format!("metadata restore old {STORE}"));
    story.stop("one");
    std::fs::remove_file(root.join("old")).unwrap();
    start(story, &["one", "two", "three"], true);
    story.stage.perform(&whole());

    // Nothing is deleted until the restore is finished, so its grave stays.
    story.ask(&format!("DELETE {TOPICS}/deleted"));
    let second = schema(json!([{"name": "n", "type": "int", "default": 0}]));
    let (_, receipt) = story.stage.http(&format!("POST {schemas}/schema {second}"));
    let version = serde_json::from_str::<Value>(&receipt).unwrap()["version"].take();
    assert!(version["version"].as_u64().unwrap() > 1, "it leaves a gap");

    let status = format!("metadata status --json {STORE}");
    story.expect(Step::Run(status, json!({"stage": "suspended"})));
    story.expect_messages("restored", restored);
    let versions = json!({"getSchemaResponses": [{"version": 0}, version]});
    story.expect(get(&format!("{schemas}/schemas"), versions));
    let gone = format!("GET /admin/v2/{TOPICS}/deleted/stats");
    story.expect(Step::Http(gone, 404, Value::Null));
}

/// They have keys of their own. A backup writes its marks only while the store is changing.
fn use_the_tools(story: &mut Story) {
    story.run(&format!("perf ledger --entries 3 --rate 10 {STORE}"));
    let words = format!("perf metadata --shared --rate 100 --size 16B --duration 2s {STORE}");
    let mut changes = Process::spawn(&mut story.stage.command(&words));
    while changes.is_running() {
        story.run(&format!("metadata backup marked {STORE}"));
    }
    std::fs::remove_file(story.stage.root.join("marked")).unwrap();
}

/// The node says that it is stopping, and the topic's cursor ledger gets a tombstone, which stays.
fn stop_with_a_topic_open(story: &mut Story) {
    let reading = || Reading::Exclusive("half".into());
    let mut messages = story.publish("stopped", 0..2);
    story.stage.with_client(async |client| {
        let (consumer, first) = take(client, "stopped", reading(), 1).await;
        consumer.ack_with_receipt(&first).await.unwrap();
    });
    story.stop("one");
    start(story, &["one"], true);
    story.stage.perform(&whole());
    story.expect_all("stopped", vec![(reading(), messages.split_off(1))]);
}

/// It leaves a waiver, and leases that have expired.
fn force_a_recovery(story: &mut Story) {
    let mut forced = story.publish("forced", ["on any two bookies"]);
    let ledger = forced[0].split(':').next().unwrap().to_owned();
    story.kill("three");
    forced.extend(story.publish("forced", ["on the one that survives"]));
    story.kill("two");
    story.kill("one");
    start(story, &["one"], true);
    eventually(|| {
        // It fails, and leaves the ledger in recovery.
        (story.stage).http(&format!("GET /admin/v2/{TOPICS}/forced/internalStats"));
        let request = format!("PUT /geminga/v1/ledgers/{ledger}/force-close");
        let (status, reason) = story.stage.http(&request);
        (status < 300).then_some(()).ok_or(reason)
    });
    story.await_stored("one", LEASES_EXPIRED);
    start(story, &["two", "three"], true);
    story.stage.perform(&whole());
    story.expect_messages("forced", forced);
}
