//! `east`, a standalone server with every feature in use, which is killed; and `west`, with which it
//! replicates, which is stopped and backed up.

use serde_json::{Value, json};

use super::{CENTURY_SECONDS, FOREVER, SMALL, Story, THEN_SECONDS, get, messages, policies, start};
use crate::samples::steps::{Reading, Step};
use crate::support::request;

/// The store's URL is recorded with each object, and this one is right wherever the sample lies.
/// Grants need authentication, so there is some, which takes everybody for a superuser.
const EAST: &str = "standalone --data-dir east --cluster-name east --bind {host} \
                    --set offload.url=file:///proc/self/cwd/objects \
                    --set auth.token_secret_file=secret --set auth.superuser_roles=root \
                    --set auth.anonymous_role=root";
const WEST: &str = "standalone --data-dir west --cluster-name west --bind {host}";

/// So that a little of each fills several of its records.
const TINY: &str = "--set broker.delayed_in_memory=4 --set offload.object_bytes=4KiB \
                    --set transactions.max_timeout_seconds=4000000000";

fn start_east(story: &mut Story, flags: &str) {
    story.start("east", &format!("{EAST} {SMALL} {TINY} --shards 2 {flags}"));
}

pub fn tale(story: &mut Story) {
    let secret = story.stage.root.join("secret");
    std::fs::write(secret, "this key is public, and signs no token").unwrap();
    story.expect_sound("--data-dir east");
    let free_ports = "--port 0 --http-port 0";
    story.expect(start("east", &format!("{EAST} {free_ports} --shards 3")));

    // A producer's sequence ids are forgotten six hours after it was last seen.
    story.set_clock(THEN_SECONDS + CENTURY_SECONDS);
    start_east(story, "");
    story.ask(&format!("POST tenants/public/retention {FOREVER}"));
    let deduplicated = messages::deduplicate(story);
    story.stop("east");

    story.set_clock(THEN_SECONDS);
    start_east(story, "--set transactions.changes_bytes=1");
    let west_flags = format!("{WEST} {SMALL} --port 16650 --http-port 18080 --shards 1");
    story.start("west", &west_flags);
    let replicated = replicate(story);
    policies::set_all(story);
    policies::register_schemas(story);
    messages::of_every_shape(story);
    messages::compact(story);
    messages::delay(story);
    messages::offload(story);
    messages::transact(story, "settled", 0);
    // These wait for a timer.
    story.await_stored("east", "TransactionRecord of kind 3");
    story.await_stored("east", "CoordinatorRecord with field 2");
    story.stop("west");
    story.run("metadata backup west.backup --data-dir west");
    story.stop("east");

    start_east(story, "--set auth.anonymous_role=keeper");
    policies::set_as_tenant_admin(story);
    story.stop("east");

    // What follows lies in open ledgers and segments, and in no snapshot.
    start_east(story, "");
    deduplicated(story);
    messages::acknowledge(story);
    messages::transact(story, "recent", 1);
    let unsent = story.publish("public/geo/both", ["while west was down"]);
    kill_while_deleting(story);

    expect_replication(story, replicated, unsent);
    for name in ["east", "west"] {
        story.expect(Step::Stop(name.into()));
        story.expect_sound(&format!("--data-dir {name}"));
    }
}

fn record_of(name: &str) -> Value {
    json!({
        "brokerServiceUrl": format!("pulsar://{{{name}}}"),
        "serviceUrl": format!("http://{{{name}.http}}"),
    })
}

/// Returns the messages as east and as west hold them.
fn replicate(story: &mut Story) -> [Vec<String>; 2] {
    let on = |story: &mut Story, name: &str| story.stage.perform(&Step::On(name.into()));
    for (name, other) in [("west", "east"), ("east", "west")] {
        on(story, name);
        story.ask(&format!("PUT clusters/{other} {}", record_of(other)));
        let tenant = r#"{"adminRoles":["keeper"],"allowedClusters":["east","west"]}"#;
        story.ask(&format!("POST tenants/public {tenant}"));
        story.ask("PUT namespaces/public/geo");
        story.ask(&format!("POST namespaces/public/geo/retention {FOREVER}"));
        story.ask(r#"POST namespaces/public/geo/replication ["east","west"]"#);
    }
    story.expect(get("tenants/public", json!({"adminRoles": ["keeper"]})));
    story.ask("PUT persistent/public/geo/both");
    let roaming = "persistent/public/geo/both/subscription/roaming";
    story.ask(&format!("PUT {roaming}?replicated=true"));
    let mut held = [Vec::new(), Vec::new()];
    for (index, name, other) in [(0, "east", "west"), (1, "west", "east")] {
        on(story, name);
        let text = format!("from {name}");
        held[index].extend(story.publish("public/geo/both", [&text]));
        held[1 - index].push(format!("* {text}"));
        on(story, other);
        let arrived = Step::Receive(
            "public/geo/both".into(),
            Reading::Reader,
            held[1 - index].clone(),
        );
        story.stage.perform(&arrived);
    }
    story.await_stored("east", "/replication/stamp");
    let status = json!({"persistent://public/geo/both": true});
    story.expect(get(
        &format!("{roaming}/replicatedSubscriptionStatus"),
        status,
    ));
    held
}

/// West is rebuilt from its backup. Each side then has every message once.
fn expect_replication(story: &mut Story, held: [Vec<String>; 2], unsent: Vec<String>) {
    let ([mut east, mut west], topic) = (held, "public/geo/both");
    let run = |words: &str| Step::Run(words.into(), Value::Null);
    story.expect(run("metadata backup again.backup --data-dir west"));
    story.expect(Step::Remove("west/metadata.redb".into()));
    story.expect(run("metadata restore west.backup --data-dir west"));
    let flags = "--port 0 --http-port 0 --shards 2";
    story.expect(start("west", &format!("{WEST} {flags}")));
    for (name, other) in [("west", "east"), ("east", "west")] {
        story.expect(Step::On(name.into()));
        let request = format!("POST /admin/v2/clusters/{other} {}", record_of(other));
        story.expect(Step::Http(request, 204, Value::Null));
    }
    east.extend(unsent);
    story.expect_messages(topic, east);
    story.expect(Step::On("west".into()));
    west.extend(["* while west was down", "* end"].map(String::from));
    story.expect(Step::Receive(topic.into(), Reading::Reader, west));
}

/// The topic is marked, and still has a log.
fn kill_while_deleting(story: &mut Story) {
    let topic = "persistent/public/default/doomed";
    story.ask(&format!("PUT {topic}/partitions 300"));
    story.publish("doomed-partition-299", ["to be deleted"]);
    story.publish("brief", ["deleted in the segment that took it"]);
    story.ask("DELETE persistent/public/default/brief");
    story.await_kind("east/storage", "record 3");
    let address = story.stage.server().http_address;
    let url = format!("http://{address}/admin/v2/{topic}/partitions");
    let deletion = std::thread::spawn(move || request("DELETE", &url, "").is_ok());
    story.pause_once_stored("east", "/doomed/");
    story.kill("east");
    assert!(!deletion.join().unwrap());
    let gone = format!("GET /admin/v2/{topic}-partition-299/stats");
    story.expect(Step::Http(gone, 404, Value::Null));
}
