//! What becomes of sends that a rate holds up, and of their connection.

use std::time::Duration;

use geminga_netproto::client::{Outgoing, ProducerOptions};
use geminga_netproto::pulsar::message;
use geminga_shard::time;
use serde_json::json;

use super::traffic::*;
use crate::harness::*;

fn named(name: &str) -> CommandProducer {
    CommandProducer {
        producer_name: Some(name.into()),
        ..producer(1)
    }
}

/// Its producer 1 has sent 1 to `count`, to a topic that takes 10 a second.
async fn throttled(server: &Server, count: u64) -> Client {
    server.set_policy("deduplication", json!(true)).await;
    let mut client = server.connect().await;
    client.ask(named("p")).await.unwrap();
    (server.set_topic_policy("publishRate", publish_rate(10, -1))).await;
    send(&mut client, 1..=count).await;
    client
}

async fn send(client: &mut Client, sequence_ids: impl IntoIterator<Item = u64>) {
    for sequence_id in sequence_ids {
        let metadata = MessageMetadata {
            sequence_id,
            ..plain()
        };
        let send = CommandSend {
            producer_id: 1,
            sequence_id,
            ..Default::default()
        };
        let payload = message::build(&metadata, b"body");
        client.raw.send_with_payload(send, &payload).await.unwrap();
    }
}

/// The receipts up to the next answer of another kind, and that answer.
async fn receipts(client: &mut Client) -> (Vec<CommandSendReceipt>, Command) {
    let mut receipts = Vec::new();
    loop {
        match client.answer().await {
            Command::SendReceipt(receipt) => receipts.push(receipt),
            other => return (receipts, other),
        }
    }
}

fn sequence_ids(receipts: &[CommandSendReceipt]) -> Vec<u64> {
    receipts.iter().map(|it| it.sequence_id).collect()
}

fn close() -> CommandCloseProducer {
    CommandCloseProducer {
        producer_id: 1,
        ..Default::default()
    }
}

async fn stat(server: &Server, name: &str) -> u64 {
    server.stats().await[name].as_u64().unwrap()
}

#[test]
fn the_rest_of_a_connection_goes_on_while_a_producer_waits() {
    scenario(async |server| {
        let mut client = throttled(server, 500).await;
        let began = time::now();
        let other = CommandProducer {
            topic: "other".into(),
            ..producer(2)
        };
        let send = CommandSend {
            producer_id: 2,
            ..Default::default()
        };
        client.tell(other).await;
        assert!(matches!(
            receipts(&mut client).await.1,
            Command::ProducerSuccess(_)
        ));
        let payload = message::build(&plain(), b"body");
        client.raw.send_with_payload(send, &payload).await.unwrap();
        while !matches!(client.answer().await, Command::SendReceipt(it) if it.producer_id == 2) {}

        client.tell(subscription(1, SubType::Exclusive)).await;
        assert!(matches!(receipts(&mut client).await.1, Command::Success(_)));
        client.flow(1, 1).await;
        let message_id = loop {
            if let Some(Command::Message(message)) = client.hear().await {
                break vec![message.message_id];
            }
        };
        let ack = CommandAck {
            consumer_id: 1,
            message_id,
            request_id: Some(7),
            ..Default::default()
        };
        client.tell(ack).await;
        assert!(matches!(
            receipts(&mut client).await.1,
            Command::AckResponse(_)
        ));
        client.tell(CommandPing {}).await;
        assert!(matches!(receipts(&mut client).await.1, Command::Pong(_)));
        assert!(began.elapsed() < Duration::from_secs(1));
        assert!(stat(server, "msgInCounter").await < 15);
    });
}

#[test]
fn held_sends_keep_their_order_and_closing_waits_for_them() {
    scenario(async |server| {
        let mut client = throttled(server, 20).await;
        send(&mut client, [19, 21]).await;
        client.tell(close()).await;
        let (receipts, closed) = receipts(&mut client).await;
        assert!(matches!(closed, Command::Success(_)));
        assert_eq!(
            sequence_ids(&receipts),
            Vec::from_iter((1..=20).chain([19, 21]))
        );
        assert_eq!(receipts[20].message_id.as_ref().unwrap().entry_id, u64::MAX);
        assert_eq!(stat(server, "msgInCounter").await, 21);
        assert_eq!(server.stats().await["publishers"], json!([]));
    });
}

#[test]
fn a_producer_that_is_sent_away_loses_and_repeats_nothing() {
    scenario(async |server| {
        let mut client = throttled(server, 30).await;
        seconds(1.0).await;
        server.broker().unload_topic(topic()).await.unwrap();
        let (before, evicted) = receipts(&mut client).await;
        assert!(matches!(evicted, Command::CloseProducer(_)));
        let stored = before.len() as u64;
        assert!((5..15).contains(&stored), "{stored}");
        let Ok(Command::ProducerSuccess(back)) = client.ask(named("p")).await else {
            panic!("the producer is not back")
        };
        assert_eq!(back.last_sequence_id, Some(stored as i64));
        send(&mut client, stored + 1..=30).await;
        client.tell(close()).await;
        let all = [before, receipts(&mut client).await.0].concat();
        assert_eq!(sequence_ids(&all), Vec::from_iter(1..=30));
        client.consume(subscription(1, SubType::Shared), 99).await;
        let stored: Vec<_> = all.into_iter().filter_map(|it| it.message_id).collect();
        assert_eq!(ids(&client.messages().await), stored);
    });
}

#[test]
fn a_client_that_goes_leaves_nothing_held_however_much_it_had_sent() {
    // The second is more than a connection may hold.
    for (count, closes) in [(100, true), (5000, false)] {
        let small = |options: &mut geminga::standalone::Options| options.memory_bytes = 8 << 20;
        scenario_with(small, async |server| {
            let mut client = throttled(server, 0).await;
            let _ = time::timeout(Duration::from_secs(1), send(&mut client, 1..=count)).await;
            if closes {
                client.tell(close()).await;
            }
            seconds(0.5).await;
            assert!(stat(server, "publishHeldBytes").await > 0);
            drop(client);
            seconds(1.0).await;
            assert_eq!(stat(server, "publishHeldBytes").await, 0);
            server.connect().await.ask(named("p")).await.unwrap();
        });
    }
}

#[test]
fn a_flood_over_many_connections_is_bounded_and_leaves_others_their_speed() {
    let small = |options: &mut geminga::standalone::Options| options.memory_bytes = 16 << 20;
    scenario_with(small, async |server| {
        let site = Site::standalone();
        let client = site.client();
        let quiet = client.producer("quiet", ProducerOptions::default());
        let quiet = quiet.await.unwrap();
        let median = async || {
            let mut times = Vec::new();
            for _ in 0..101 {
                let began = time::now();
                quiet.publish(&Outgoing::new("body")).await.unwrap();
                times.push(began.elapsed());
                seconds(0.01).await;
            }
            times.sort();
            times[50]
        };
        let alone = median().await;
        site.fill(TOPIC, &entry(1, 10), 1).await;
        (server.set_topic_policy("publishRate", publish_rate(100, -1))).await;
        // Together they offer more than all the memory.
        let floods = [(); 12].map(|()| site.produce(TOPIC, entry(1, 4000), 400, 0.0));
        let total: f64 = measure(floods.each_ref(), 3.0).await.iter().sum();
        assert_near([total], [100.0]);
        let beside = median().await;
        assert!(beside < 2 * alone, "{beside:?} against {alone:?}");
        // An eighth of the buffers' 10 MiB, and a read on each connection.
        let held = stat(server, "publishHeldBytes").await;
        assert!((1 << 18..3 << 20).contains(&held), "{held}");
    });
}

#[test]
fn large_sends_on_many_connections_are_bounded_and_hold_up_no_other_topics() {
    let small = |options: &mut geminga::standalone::Options| options.memory_bytes = 64 << 20;
    scenario_with(small, async |server| {
        let (site, large) = (Site::standalone(), entry(1, 1 << 20));
        site.fill(TOPIC, &entry(1, 10), 1).await;
        (server.set_topic_policy("publishRate", publish_rate(2, -1))).await;
        let floods = [(); 16].map(|()| site.produce(TOPIC, large.clone(), 2, 0.0));
        let total: f64 = measure(floods.each_ref(), 1.5).await.iter().sum();
        assert!(total > 1.0, "{total}");
        // A quarter of the buffers' 40 MiB, and one send more.
        let held = stat(server, "publishHeldBytes").await;
        assert!((1 << 20..12 << 20).contains(&held), "{held}");
        let began = time::now();
        site.fill("quiet", &large, 1).await;
        assert!(began.elapsed() < Duration::from_secs(1));
    });
}
