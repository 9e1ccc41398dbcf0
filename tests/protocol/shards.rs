//! What a shard holds, and what crosses between shards.

use std::time::Duration;

use geminga_broker::ShardStats;
use geminga_shard::time;

use crate::harness::*;

async fn total(server: &Server, of: fn(&ShardStats) -> u64) -> u64 {
    let shards = server.broker().shard_stats().await.unwrap();
    shards.iter().map(of).sum()
}

async fn exchange_five(mut client: Client) {
    client.consume(subscription(1, SubType::Shared), 5).await;
    let sent = client.publish(vec![plain(); 5]).await;
    assert_eq!(client.messages().await.len(), 5);
    for id in &sent {
        client.ack(AckType::Individual, id, &[]).await;
    }
    client.close_consumer(1).await;
}

#[test]
fn only_a_connection_on_another_shard_counts_as_relayed() {
    scenario(async |server| {
        let shards = server.broker().shard_stats().await.unwrap().len();
        exchange_five(server.connect_to(topic().slot().shard(shards).0).await).await;
        assert_eq!(total(server, |it| it.entries_in).await, 5);
        assert_eq!(total(server, |it| it.entries_out).await, 5);
        assert_eq!(total(server, |it| it.relayed_commands).await, 0);
        assert_eq!(total(server, |it| it.relayed_bytes).await, 0);

        exchange_five(server.connect().await).await;
        // SUBSCRIBE, FLOW, PRODUCER, five SENDs, five ACKs and CLOSE_CONSUMER.
        let commands = if shards > 1 { 14 } else { 0 };
        assert_eq!(total(server, |it| it.relayed_commands).await, commands);
        assert_eq!(total(server, |it| it.relayed_bytes).await > 0, shards > 1);
    });
}

#[test]
fn a_crowded_shard_unloads_idle_topics_and_keeps_those_in_use() {
    // Of 4 MiB, 2.5 are for buffers, which makes room for 160 topics.
    let small = |options: &mut geminga::standalone::Options| options.memory_bytes = 4 << 20;
    scenario_with(small, async |server| {
        let mut client = server.connect().await;
        client.consume(subscription(1, SubType::Exclusive), 9).await;
        let on = |number: u64| CommandSubscribe {
            topic: format!("idle-{number}"),
            ..subscription(2, SubType::Exclusive)
        };
        for number in 0..220 {
            client.ask(on(number)).await.unwrap();
            client.close_consumer(2).await;
            time::sleep(Duration::from_millis(50)).await;
        }
        let loaded = total(server, |it| it.loaded_topics as u64).await;
        // The last load on a shard may have looked only at topics that were just used.
        assert!((160..=162).contains(&loaded), "{loaded} are loaded");

        let sent = client.publish([plain()]).await;
        assert_eq!(ids(&client.messages().await), sent);
        for number in 0..10 {
            let name = geminga_broker::TopicName::parse(&on(number).topic).unwrap();
            let stats = serde_json::to_value(server.broker().topic_stats(name).await.unwrap());
            assert!(stats.unwrap()["subscriptions"]["billing"].is_object());
        }
    });
}
