//! WebSocket sessions as an operator meets them. `tests/clients/python` has the protocol itself.

mod cluster;
mod limits;
pub mod session;

use std::ops::RangeInclusive;

use geminga_netproto::client::{Outgoing, ProducerOptions};
use rustix::process::Signal;

use self::session::{Session, path};
use crate::metrics::exposition::Scrape;
use crate::support::{Server, eventually, run, scratch, standalone};

const TOPICS: &str = "/admin/v2/persistent/public/default";

/// Pings come every two seconds, and so do looks for new partitions.
const HASTY: &str = "--set=broker.keep_alive_seconds=2";

fn metric(server: &Server, name: &str) -> f64 {
    Scrape::of(server).sum(&format!("geminga_websocket_{name}"), &[])
}

#[track_caller]
fn await_metric(server: &Server, name: &str, expected: f64) {
    await_metric_within(server, name, expected..=expected);
}

#[track_caller]
fn await_metric_within(server: &Server, name: &str, expected: RangeInclusive<f64>) {
    eventually(|| match metric(server, name) {
        value if expected.contains(&value) => Ok(()),
        value => Err(format!("{name} is {value}")),
    });
}

#[test]
fn a_stop_answers_every_message_that_it_stores_and_keeps_every_ack() {
    let directory = scratch();
    let mut server = Server::start(&mut standalone(&directory));
    let mut consumer = Session::open(&server, &path("consumer", "t/s"));
    // Only the stop can end the second batch.
    let batching = "t?batchingEnabled=true&batchingMaxMessages=10&batchingMaxPublishDelay=600000";
    let mut producer = Session::open(&server, &path("producer", batching));
    (0..15).for_each(|number| producer.send_text(number));
    (0..10).for_each(|_| producer.expect_ok());
    (0..10).for_each(|number| assert_eq!(consumer.consume(), number.to_string()));
    for session in [&mut producer, &mut consumer] {
        session
            .0
            .send(tungstenite::Message::Ping("".into()))
            .unwrap();
        assert!(session.0.read().unwrap().is_pong());
    }
    assert_eq!(metric(&server, "published_messages_total"), 10.0);
    assert_eq!(metric(&server, "delivered_messages_total"), 10.0);

    rustix::process::kill_process(server.process.pid(), Signal::TERM).unwrap();
    (0..5).for_each(|_| producer.expect_ok());
    assert_eq!(producer.next().unwrap_err().0, 1001);
    assert_eq!(consumer.closing().0, 1001);
    drop((producer, consumer));
    assert_eq!(server.process.wait().code(), Some(0));

    let server = Server::start(&mut standalone(&directory));
    let mut consumer = Session::open(&server, &path("consumer", "t/s"));
    (10..15).for_each(|number| assert_eq!(consumer.consume(), number.to_string()));
}

#[test]
fn no_chunk_is_stranded_by_an_ack_from_a_session_that_does_not_have_the_message() {
    let directory = scratch();
    let server = Server::start(&mut standalone(&directory));
    let mut first = Session::open(&server, &path("consumer", "t/s"));
    run(async {
        let client = server.client();
        let producer = client.producer("t", ProducerOptions::default()).await;
        let producer = producer.unwrap();
        for chunk in Outgoing::new("abcdef").into_chunks(2) {
            producer.publish(&chunk).await.unwrap();
        }
    });
    let ack = serde_json::json!({ "messageId": first.next().unwrap()["messageId"] });
    first.close();
    let backlog = || {
        server.get_json(&format!("{TOPICS}/t/stats"))["subscriptions"]["s"]["msgBacklog"].clone()
    };

    let mut second = Session::open(&server, &path("consumer", "t/s?pullMode=true"));
    second.send(ack);
    second.close();
    assert_eq!(backlog(), 3);
    let mut third = Session::open(&server, &path("consumer", "t/s"));
    assert_eq!(third.consume(), "abcdef");
    third.close();
    assert_eq!(backlog(), 0);
}

#[test]
fn a_chunk_without_those_before_it_does_not_hold_up_its_subscription() {
    let directory = scratch();
    let server = Server::start(&mut standalone(&directory));
    let subscriptions = ["Exclusive", "Shared"].map(|kind| {
        let rest = format!("t/{kind}?subscriptionType={kind}");
        (kind, Session::open(&server, &path("consumer", &rest)))
    });
    run(async {
        let client = server.client();
        let producer = client.producer("t", ProducerOptions::default()).await;
        let (producer, chunks) = (producer.unwrap(), Outgoing::new("abcd").into_chunks(2));
        for entry in [&chunks[1], &Outgoing::new("whole")] {
            producer.publish(entry).await.unwrap();
        }
    });
    for (kind, mut session) in subscriptions {
        assert_eq!(session.consume(), "whole");
        eventually(|| {
            let stats = server.get_json(&format!("{TOPICS}/t/stats"));
            let is_drained = stats["subscriptions"][kind]["msgBacklog"] == 0;
            is_drained.then_some(()).ok_or(stats.to_string())
        });
    }
}

#[test]
fn another_site_s_page_is_let_in_only_if_its_origin_is_allowed() {
    let directory = scratch();
    let allowed = "--set=websocket.allowed_origins=https://shop.example,https://b.example";
    let server = Server::start(standalone(&directory).arg(allowed));
    let own = format!("http://{}", server.http_address);
    let status = |headers: &[_]| Session::status(&server, &path("consumer", "t/s"), headers);
    for origin in ["https://evil.example", "http://shop.example", "null"] {
        assert_eq!(status(&[("origin", origin)]), 403, "{origin}");
    }
    // A site that has pointed its own name at this machine.
    let rebound = [("origin", "http://evil.example"), ("host", "evil.example")];
    assert_eq!(status(&rebound), 403);
    assert_eq!(server.get_json(TOPICS), serde_json::json!([]));

    let status = |headers: &[_]| Session::status(&server, &path("reader", "t"), headers);
    let shop = [
        ("origin", "https://shop.example"),
        ("sec-fetch-site", "cross-site"),
    ];
    assert_eq!(
        [status(&shop), status(&[("origin", &*own)]), status(&[])],
        [101; 3]
    );
}

#[test]
fn sessions_take_up_new_partitions_and_topics() {
    let directory = scratch();
    let server = Server::start(standalone(&directory).arg(HASTY));
    let partitions = format!("{TOPICS}/t/partitions");
    assert_eq!(server.http("PUT", &partitions, "1").0, 204);
    let mut producer = Session::open(
        &server,
        &path("producer", "t?messageRoutingMode=RoundRobinPartition"),
    );
    let mut consumer = Session::open(&server, &path("consumer", "t/s"));
    assert_eq!(server.http("POST", &partitions, "2").0, 204);
    eventually(|| {
        producer.publish("any");
        assert_eq!(consumer.consume(), "any");
        let stats = server.get_json(&format!("{TOPICS}/t-partition-1/stats"));
        (stats["msgInCounter"] != 0)
            .then_some(())
            .ok_or(stats.to_string())
    });

    let mut matching = Session::open(&server, "v3/consumer/s?topicsPattern=new-.*");
    for topic in ["new-1", "new-2"] {
        Session::open(&server, &path("producer", topic)).publish(topic);
        assert_eq!(matching.consume(), topic);
        assert_eq!(
            server
                .http("DELETE", &format!("{TOPICS}/{topic}?force=true"), "")
                .0,
            204
        );
    }
    assert_eq!(
        server.http("GET", &format!("{TOPICS}/new-1/stats"), "").0,
        404
    );
}
