//! Compaction over HTTP, in a cluster.

use geminga_netproto::client::{ConsumerOptions, Outgoing, ProducerOptions, Start};
use serde_json::json;

use crate::cluster::nodes::Cluster;
use crate::support::{Server, eventually, patiently, run};

const TOPICS: &str = "/admin/v2/persistent/public/default";

fn set(server: &Server, topic: &str, values: &[&'static str]) {
    run(async {
        let client = server.client();
        let producer = client.producer(topic, ProducerOptions::default()).await;
        let producer = producer.unwrap();
        for &value in values {
            let message = Outgoing::new(value).with_key("key");
            producer.publish(&message).await.unwrap();
        }
        client.close().await;
    });
}

fn first_value(server: &Server, topic: &str) -> bytes::Bytes {
    run(async {
        let client = server.client();
        let options = ConsumerOptions {
            read_compacted: true,
            ..ConsumerOptions::reader(Start::Earliest)
        };
        let reader = client.subscribe(topic, options).await.unwrap();
        let message = patiently("a message", reader.receive()).await.unwrap();
        client.close().await;
        message.payload
    })
}

fn await_success(server: &Server, topic: &str) {
    eventually(|| {
        let status = server.get_json(&format!("{TOPICS}/{topic}/compaction"));
        let done = status == json!({"status": "SUCCESS", "lastError": ""});
        done.then_some(()).ok_or(status.to_string())
    });
}

#[test]
fn any_broker_compacts_every_partition_and_the_views_survive_a_takeover() {
    let flags = ["--set", "cluster.quorum=1/1/1"];
    let mut cluster = Cluster::start(&["coord,bookie", "broker", "broker"], &flags);
    let (asked, other) = (cluster[1].server(), cluster[2].server());
    let call = |method, path: &str, body| asked.http(method, &format!("{TOPICS}/{path}"), body).0;
    let volatile = |rest| format!("/admin/v2/non-persistent/public/default/t/{rest}");
    assert_eq!(asked.http("PUT", &volatile("partitions"), "2").0, 204);
    for method in ["PUT", "GET"] {
        assert_eq!(call(method, "missing/compaction", ""), 404);
        assert_eq!(asked.http(method, &volatile("compaction"), "").0, 405);
    }

    // The last partition is never used.
    assert_eq!(call("PUT", "t/partitions", "7"), 204);
    let parts: Vec<_> = (0..6).map(|index| format!("t-partition-{index}")).collect();
    for part in &parts {
        set(asked, part, &["old", "new"]);
    }
    let status = other.get_json(&format!("{TOPICS}/t/compaction"));
    assert_eq!(status, json!({"status": "NOT_RUN", "lastError": ""}));
    assert_eq!(call("PUT", "t/compaction", ""), 204);
    await_success(other, "t");

    let view = "t/subscription/__compaction";
    assert_eq!(call("DELETE", view, ""), 204);
    assert_eq!(call("DELETE", view, ""), 404);
    assert_eq!(first_value(other, &parts[0]), "old");
    assert_eq!(call("PUT", "t/compaction", ""), 204);
    await_success(other, "t");

    set(asked, "auto", &["old", "new"]);
    assert_eq!(call("POST", "auto/compactionThreshold", "1"), 204);
    await_success(other, "auto");

    let owners: Vec<_> = parts.iter().map(|part| cluster.owner(part)).collect();
    assert!(owners.contains(&1) && owners.contains(&2), "{owners:?}");
    cluster[1].kill();
    for topic in parts.iter().map(String::as_str).chain(["auto"]) {
        // Until the survivor notices, it names the dead broker, and this client does not retry.
        eventually(|| match cluster.owner(topic) {
            2 => Ok(()),
            owner => Err(format!("node {owner} owns {topic}")),
        });
        assert_eq!(first_value(cluster[2].server(), topic), "new");
    }
}
