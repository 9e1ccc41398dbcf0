//! Backlog quotas.

use geminga_broker::policy::{Change, Setter};
use geminga_broker::{BrokerError, Level, Policy};
use geminga_netproto::pulsar::message;
use serde_json::{Value, json};

use super::traffic::*;
use crate::harness::*;

const HOLD: &str = "producer_request_hold";
const FAIL: &str = "producer_exception";
const EVICT: &str = "consumer_backlog_eviction";

/// Of an entry that the harness publishes.
fn entry_bytes() -> u64 {
    message::build(&plain(), b"body").len() as u64
}

fn by_size(entries: u64, policy: &str) -> Value {
    json!({ "destination_storage": { "limitSize": entries * entry_bytes(), "policy": policy } })
}

fn by_age(seconds: u64, policy: &str) -> Value {
    json!({ "message_age": { "limitTime": seconds, "policy": policy } })
}

/// Its consumer 1 takes nothing.
async fn idle_consumer(server: &Server) -> Client {
    let mut client = server.connect().await;
    client.consume(subscription(1, SubType::Shared), 0).await;
    client
}

async fn backlog(server: &Server) -> Value {
    server.stats().await["subscriptions"]["billing"].clone()
}

async fn closed_ledgers(server: &Server) -> usize {
    let links = server.metadata.metadata().list_all("/logs/links/").await;
    links.unwrap().len()
}

#[test]
fn a_full_backlog_keeps_producers_out_until_it_is_acked() {
    for (policy, code) in [
        (HOLD, ServerError::ProducerBlockedQuotaExceededError),
        (FAIL, ServerError::ProducerBlockedQuotaExceededException),
    ] {
        scenario(async |server| {
            server.set_policy("backlogQuota", by_size(10, policy)).await;
            let mut client = idle_consumer(server).await;
            let sent = client.publish(vec![plain(); 9]).await;
            assert!(client.hear().await.is_none());
            client.publish([plain()]).await;
            assert!(matches!(
                client.hear().await,
                Some(Command::CloseProducer(_))
            ));
            assert_eq!(client.refusal(producer(1)).await, code);
            assert_eq!(server.stats().await["backlogQuotaBlockedProducers"], 2);

            server.restart().await;
            let mut client = server.connect().await;
            assert_eq!(client.refusal(producer(1)).await, code);
            client.consume(subscription(1, SubType::Shared), 0).await;
            client.ack(AckType::Individual, &sent[0], &[]).await;
            client.ask(producer(1)).await.unwrap();
        });
    }
}

#[test]
fn a_flood_is_stopped_near_the_quota_and_not_at_the_next_upkeep() {
    scenario(async |server| {
        let quota = json!({ "destination_storage": { "limitSize": 100_000, "policy": HOLD } });
        server.set_policy("backlogQuota", quota).await;
        let _consumer = idle_consumer(server).await;
        let _flood = Site::standalone().produce(TOPIC, entry(1, 1000), 5, 0.0);
        seconds(3.0).await;
        let bytes = backlog(server).await["backlogSize"].as_u64().unwrap();
        assert!((100_000..300_000).contains(&bytes), "{bytes}");
    });
}

/// They stay on disk for as long as it does, so leaving them out would let a tenant fill the disk.
#[test]
fn aborted_entries_count_only_behind_one_that_is_not_acked() {
    scenario(async |server| {
        let mut client = idle_consumer(server).await;
        let abort_ten = async |client: &mut Client| {
            client.ask(producer(1)).await.unwrap();
            let txn = client.begin_on_topic().await;
            for sequence_id in 0..10 {
                let message = MessageMetadata {
                    sequence_id,
                    ..plain()
                };
                client.send_in(txn, &message).await.unwrap();
            }
            client.abort(txn).await;
        };
        abort_ten(&mut client).await;
        let unacked = client.publish([plain()]).await;
        assert_eq!(backlog(server).await["backlogSize"], entry_bytes());
        abort_ten(&mut client).await;
        assert_eq!(backlog(server).await["msgBacklog"], 1);

        server.set_policy("backlogQuota", by_size(5, FAIL)).await;
        let mut other = server.connect().await;
        let full = ServerError::ProducerBlockedQuotaExceededException;
        assert_eq!(other.refusal(producer(1)).await, full);
        other.consume(subscription(1, SubType::Shared), 0).await;
        other.ack(AckType::Individual, &unacked[0], &[]).await;
        other.ask(producer(1)).await.unwrap();
    });
}

#[test]
fn only_what_a_durable_subscription_has_not_acked_counts() {
    scenario(async |server| {
        server.set_policy("backlogQuota", by_size(3, FAIL)).await;
        let mut client = server.connect().await;
        let reader = CommandSubscribe {
            subscription: "reader".into(),
            durable: Some(false),
            ..subscription(2, SubType::Exclusive)
        };
        client.consume(reader, 0).await;
        client.publish(vec![plain(); 5]).await;
        let from_now = CommandSubscribe {
            initial_position: None,
            ..subscription(1, SubType::Shared)
        };
        client.consume(from_now, 0).await;
        for _ in 0..10 {
            let sent = client.publish([plain()]).await;
            client.ack(AckType::Individual, &sent[0], &[]).await;
        }
        assert!(client.hear().await.is_none());
    });
}

#[test]
fn an_old_backlog_keeps_producers_out_and_each_measure_comes_from_its_nearest_level() {
    scenario(async |server| {
        server.set_policy("backlogQuota", by_age(12, HOLD)).await;
        let mut client = idle_consumer(server).await;
        (server.set_topic_policy("backlogQuota", by_size(99, FAIL))).await;
        let sent = client.publish([plain()]).await;
        assert!(client.hear().await.is_none());
        client.publish([plain()]).await;
        assert!(matches!(
            client.hear().await,
            Some(Command::CloseProducer(_))
        ));
        let refusal = client.refusal(producer(1)).await;
        assert_eq!(refusal, ServerError::ProducerBlockedQuotaExceededError);
        client.ack(AckType::Individual, &sent[0], &[]).await;
        client.ask(producer(1)).await.unwrap();
        let stats = server.stats().await;
        assert_eq!(stats["backlogQuotaLimitTime"], 12);
        assert_eq!(stats["backlogQuotaLimitSize"], 99 * entry_bytes());
    });
}

#[test]
fn eviction_by_size_leaves_the_newest_nine_tenths() {
    scenario(async |server| {
        let mut client = idle_consumer(server).await;
        let sent = client.publish(vec![plain(); 50]).await;
        server.set_policy("backlogQuota", by_size(20, EVICT)).await;
        seconds(2.0).await;
        client.flow(1, 99).await;
        assert_eq!(ids(&client.messages().await), sent[32..]);
        assert_eq!(backlog(server).await["backlogQuotaEvictedEntries"], 32);
        assert_eq!(server.stats().await["backlogQuotaSizeEvictions"], 1);

        server.set_policy("backlogQuota", by_size(0, EVICT)).await;
        seconds(2.0).await;
        assert_eq!(backlog(server).await["msgBacklog"], 1);
    });
}

#[test]
fn eviction_by_age_spares_what_is_young() {
    scenario(async |server| {
        server.set_policy("backlogQuota", by_age(20, EVICT)).await;
        let mut client = idle_consumer(server).await;
        client.publish(vec![plain(); 3]).await;
        seconds(18.0).await;
        let young = client.publish(vec![plain(); 2]).await;
        assert_eq!(backlog(server).await["msgBacklog"], 5);
        seconds(4.0).await;
        client.flow(1, 99).await;
        assert_eq!(ids(&client.messages().await), young);
        assert_eq!(server.stats().await["backlogQuotaTimeEvictions"], 1);
    });
}

#[test]
fn an_unloaded_topic_is_evicted_and_trimmed_when_due_or_when_given_a_quota() {
    scenario(async |server| {
        server.set_policy("backlogQuota", by_age(3600, EVICT)).await;
        for _ in 0..2 {
            let mut client = idle_consumer(server).await;
            client.publish(vec![plain(); 10]).await;
            server.broker().unload_topic(topic()).await.unwrap();
        }
        seconds(900.0).await;
        assert_eq!(closed_ledgers(server).await, 2);
        (server.set_topic_policy("backlogQuota", by_size(5, EVICT))).await;
        seconds(900.0).await;
        assert_eq!(closed_ledgers(server).await, 1);
        seconds(2000.0).await;
        assert_eq!(closed_ledgers(server).await, 0);
    });
}

#[test]
fn a_topic_that_has_just_been_loaded_delivers_nothing_beyond_its_quota() {
    scenario(async |server| {
        server.set_policy("backlogQuota", by_age(60, EVICT)).await;
        idle_consumer(server).await.publish([plain()]).await;
        server.stop().await;
        seconds(61.0).await;
        server.start().await;
        let mut client = server.connect().await;
        client.consume(subscription(1, SubType::Shared), 9).await;
        assert_eq!(client.messages().await.len(), 0);
    });
}

#[test]
fn what_a_tenants_admins_set_gives_way_to_a_superusers_quota() {
    scenario(async |server| {
        let mut client = idle_consumer(server).await;
        client.publish([plain(), plain()]).await;
        let (broker, policy) = (server.broker(), Policy::named("backlogQuota").unwrap());
        let as_admin = async |level, change| {
            (broker.change_policy_as(Setter::TenantAdmin, level, policy, change)).await
        };
        let (on_topic, on_namespace) =
            (Level::Topic(topic()), Level::Namespace(topic().namespace()));
        let roomy = || Change::Set(by_size(99, FAIL));
        as_admin(on_topic.clone(), roomy()).await.unwrap();
        server.set_policy("backlogQuota", by_size(2, FAIL)).await;
        assert!(matches!(
            client.hear().await,
            Some(Command::CloseProducer(_))
        ));
        for (level, change) in [(on_topic, roomy()), (on_namespace, Change::Remove)] {
            let refused = as_admin(level, change).await;
            assert!(matches!(refused, Err(BrokerError::Forbidden(_))));
        }
        // A superuser's change to the other entry leaves the admins' one without force.
        let Value::Object(age) = by_age(600, FAIL) else {
            unreachable!()
        };
        let added = broker.change_policy(Level::Topic(topic()), policy, Change::AddEntries(age));
        added.await.unwrap();
        let refusal = client.refusal(producer(1)).await;
        assert_eq!(refusal, ServerError::ProducerBlockedQuotaExceededException);
        (server.set_topic_policy("backlogQuota", by_size(99, FAIL))).await;
        client.ask(producer(1)).await.unwrap();
    });
}

#[test]
fn a_reader_that_stands_still_keeps_no_more_than_the_quota() {
    let brief = |options: &mut geminga::standalone::Options| {
        (
            options.log.rollover_seconds,
            options.log.unsubscribed_keep_seconds,
        ) = (2, 0);
    };
    scenario_with(brief, async |server| {
        let mut client = server.connect().await;
        let reader = CommandSubscribe {
            durable: Some(false),
            ..subscription(1, SubType::Exclusive)
        };
        client.consume(reader, 0).await;
        for _ in 0..3 {
            client.publish(vec![plain(); 10]).await;
            seconds(5.0).await;
        }
        assert_eq!(closed_ledgers(server).await, 3);
        server.set_policy("backlogQuota", by_size(15, FAIL)).await;
        seconds(5.0).await;
        assert_eq!(closed_ledgers(server).await, 2);
    });
}
