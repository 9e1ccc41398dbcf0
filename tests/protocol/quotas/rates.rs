//! The rates on a topic.

use geminga_broker::Level;
use geminga_netproto::client::{ConsumerOptions, SubType};
use serde_json::json;

use super::traffic::*;
use crate::harness::*;

#[test]
fn a_publish_rate_holds_from_ten_to_half_a_million_and_follows_changes() {
    scenario(async |server| {
        let site = Site::standalone();
        server.set_policy("publishRate", publish_rate(10, -1)).await;
        let singles = site.flood(TOPIC, entry(1, 10));
        assert_near(measure([&singles], 10.0).await, [10.0]);
        (server.set_topic_policy("publishRate", publish_rate(700, -1))).await;
        assert_near(measure([&singles], 1.0).await, [700.0]);
        drop(singles);

        (server.set_topic_policy("publishRate", publish_rate(500_000, -1))).await;
        let batches = site.flood(TOPIC, entry(400, 10));
        assert_near(measure([&batches], 1.0).await, [1250.0]);
        (server.set_topic_policy("publishRate", publish_rate(2000, -1))).await;
        assert_near(measure([&batches], 8.0).await, [5.0]);
        assert!(server.stats().await["publishRateLimitedTimes"].as_u64() > Some(2000));

        (server.set_topic_policy("publishRate", publish_rate(-1, -1))).await;
        let [unlimited] = measure([&batches], 0.1).await;
        assert!(unlimited > 2000.0, "{unlimited}");
    });
}

#[test]
fn the_tighter_of_a_tenants_limits_holds_and_producers_share_it_evenly() {
    scenario(async |server| {
        let tenant = Level::Tenant(topic().namespace().tenant());
        let rate = publish_rate(1000, 200_000);
        (server
            .broker()
            .set_policy(tenant, "publishRate", rate)
            .await)
            .unwrap();
        let site = Site::standalone();
        let greedy = site.produce(TOPIC, entry(1, 2000), 300, 0.0);
        let modest = site.produce(TOPIC, entry(1, 2000), 2, 0.0);
        let elsewhere = site.flood("non-persistent://public/default/other", entry(10, 100));
        let measured = measure([&greedy, &modest, &elsewhere], 3.0).await;
        assert_near(measured, [50.0, 50.0, 100.0]);
    });
}

#[test]
fn subscriptions_of_every_type_share_their_topics_dispatch_rate_evenly() {
    scenario(async |server| {
        let site = Site::standalone();
        site.fill(TOPIC, &entry(500, 1000), 1000).await;
        (server.set_policy("dispatchRate", dispatch_rate(500_000, -1))).await;
        let drain = |kind: SubType| site.drain(TOPIC, from_earliest(kind.as_str_name(), kind));
        let flows = [
            SubType::Exclusive,
            SubType::Failover,
            SubType::Shared,
            SubType::KeyShared,
        ]
        .map(drain);
        assert_near(measure(flows.each_ref(), 2.0).await, [250.0; 4]);
        (server.set_policy("dispatchRate", dispatch_rate(500_000, 42_000))).await;
        assert_near(measure(flows.each_ref(), 5.0).await, [10.0; 4]);
    });
}

#[test]
fn each_subscription_has_its_own_rate_within_its_topics() {
    scenario(async |server| {
        let site = Site::standalone();
        site.fill(TOPIC, &entry(1, 10), 600).await;
        let mut rate = dispatch_rate(600, -1);
        rate["ratePeriodInSecond"] = 60.into();
        server.set_policy("subscriptionDispatchRate", rate).await;
        let shared = [(); 2].map(|()| site.drain(TOPIC, from_earliest("a", SubType::Shared)));
        let reader = ConsumerOptions::reader(geminga_netproto::client::Start::Earliest);
        let reader = site.drain(TOPIC, reader);
        let both = async || {
            let [one, two, reader] = measure([&shared[0], &shared[1], &reader], 15.0).await;
            [one + two, reader]
        };
        assert_near(both().await, [10.0, 10.0]);
        server
            .set_policy("dispatchRate", dispatch_rate(8, -1))
            .await;
        assert_near(both().await, [4.0, 4.0]);
        let stats = server.stats().await;
        let own = &stats["subscriptions"]["a"]["dispatchThrottledEvents"];
        assert!(own.as_u64() > Some(100), "{own}");
        assert!(stats["dispatchThrottledEvents"].as_u64() > own.as_u64());
    });
}

#[test]
fn redelivering_and_seeking_get_nothing_past_a_rate() {
    scenario(async |server| {
        let mut client = server.connect().await;
        client.publish(vec![batch_of(100); 2]).await;
        (server.set_policy("subscriptionDispatchRate", dispatch_rate(5, -1))).await;
        client.consume(subscription(1, SubType::Shared), 1000).await;
        assert_eq!(client.messages().await.len(), 1);
        let again = CommandRedeliverUnacknowledgedMessages {
            consumer_id: 1,
            ..Default::default()
        };
        client.tell(again).await;
        let seek = CommandSeek {
            consumer_id: 1,
            message_publish_time: Some(0),
            ..Default::default()
        };
        assert!(matches!(
            client.ask(seek).await,
            Ok(Command::CloseConsumer(_))
        ));
        client.answer().await;
        client.consume(subscription(1, SubType::Shared), 1000).await;
        // The first batch takes 20 s to pay for, and each of these waits is 8 s.
        assert_eq!(client.messages().await.len(), 0);
        assert_eq!(client.messages().await.len(), 1);
    });
}

#[test]
fn a_relative_rate_comes_on_top_of_what_is_published() {
    scenario(async |server| {
        let site = Site::standalone();
        site.fill(TOPIC, &entry(1, 10), 1000).await;
        let mut rate = dispatch_rate(20, -1);
        rate["relativeToPublishRate"] = true.into();
        server.set_policy("dispatchRate", rate).await;
        server.set_policy("publishRate", publish_rate(50, -1)).await;
        let consumer = site.drain(TOPIC, from_earliest("a", SubType::Exclusive));
        let producer = site.flood(TOPIC, entry(1, 10));
        seconds(2.0).await;
        assert_near(measure([&producer, &consumer], 5.0).await, [50.0, 70.0]);
        drop(producer);
        seconds(2.0).await;
        assert_near(measure([&consumer], 5.0).await, [20.0]);
    });
}

#[test]
fn a_non_persistent_topic_is_delivered_at_its_rate_too() {
    scenario(async |server| {
        let (site, name) = (Site::standalone(), "non-persistent://public/default/t");
        server
            .set_policy("dispatchRate", dispatch_rate(100, -1))
            .await;
        let drain = |kind: SubType| site.drain(name, from_earliest(kind.as_str_name(), kind));
        let flows = [SubType::Exclusive, SubType::Shared].map(drain);
        seconds(1.0).await;
        site.fill(name, &entry(1, 10), 500).await;
        assert_near(measure(flows.each_ref(), 3.0).await, [50.0; 2]);
    });
}

#[test]
fn a_consumer_subscribes_only_so_often_in_a_period() {
    scenario(async |server| {
        let rate = json!({ "subscribeThrottlingRatePerConsumer": 2, "ratePeriodInSecond": 30 });
        server.set_policy("subscribeRate", rate).await;
        let mut client = server.connect().await;
        for _ in 0..2 {
            for _ in 0..2 {
                client.ask(subscription(1, SubType::Shared)).await.unwrap();
                client.close_consumer(1).await;
            }
            let refusal = client.refusal(subscription(1, SubType::Shared)).await;
            assert_eq!(refusal, ServerError::NotAllowedError);
            client.ask(subscription(2, SubType::Shared)).await.unwrap();
            client.close_consumer(2).await;
            seconds(30.0).await;
        }
        assert_eq!(server.stats().await["subscribeRateLimitedTimes"], 2);
    });
}

#[test]
fn only_the_enabled_types_of_subscription_are_admitted() {
    scenario(async |server| {
        let policy = "subscriptionTypesEnabled";
        server.set_policy(policy, json!(["Key_Shared"])).await;
        let mut client = server.connect().await;
        let refusal = client.refusal(subscription(1, SubType::Shared)).await;
        assert_eq!(refusal, ServerError::NotAllowedError);
        (client.ask(subscription(1, SubType::KeyShared)).await).unwrap();
        client.close_consumer(1).await;
        server.set_policy(policy, json!([])).await;
        client.ask(subscription(1, SubType::Shared)).await.unwrap();
    });
}
