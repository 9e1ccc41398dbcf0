//! Delayed delivery, with an index so small that a few messages spill it.

mod sharing;

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use geminga::standalone::Options;
use geminga_netproto::pulsar::message;
use geminga_shard::{random, sim, time};
use serde_json::{Value, json};

use crate::harness::*;

const YEAR_MS: u64 = 365 * 24 * 3600 * 1000;

fn tiny_index(options: &mut Options) {
    options.broker.delayed_in_memory = 4;
}

fn at(due_ms: u64) -> MessageMetadata {
    MessageMetadata {
        deliver_at_time: Some(due_ms as i64),
        ..plain()
    }
}

fn shared() -> CommandSubscribe {
    subscription(1, SubType::Shared)
}

async fn stat(server: &Server, name: &str) -> Value {
    server.stats().await["subscriptions"]["billing"][name].clone()
}

async fn unload(server: &Server) {
    server.broker().unload_topic(topic()).await.unwrap();
}

async fn stored_indexes(server: &Server) -> usize {
    let listed = server.metadata.metadata().list_all("/logs/annexes/").await;
    listed.unwrap().len()
}

/// Waits, well within the keep-alive interval, for a state that upkeep brings about.
async fn until(condition: impl AsyncFn() -> bool) {
    let deadline = time::now() + Duration::from_secs(20);
    while !condition().await {
        assert!(time::now() < deadline, "it did not come about");
        time::sleep(Duration::from_millis(200)).await;
    }
}

/// Messages with their delivery times, in the order of publishing.
struct Schedule(Vec<(u64, MessageIdData)>);

impl Schedule {
    /// Publishes `count` messages, due at random among three times from `first_ms` on.
    async fn publish(client: &mut Client, count: usize, first_ms: u64) -> Self {
        let times: Vec<u64> = (0..count)
            .map(|_| first_ms + 5_000 * random::below(3))
            .collect();
        let ids = client.publish(times.iter().map(|&ms| at(ms))).await;
        Self(times.into_iter().zip(ids).collect())
    }

    /// Takes all that is delivered until `end_ms`. That must be each message due by then, once, not
    /// early, and after the earlier ones of its time. Returns them.
    async fn expect_until(&mut self, client: &mut Client, end_ms: u64) -> Vec<MessageIdData> {
        let mut arrived = Vec::new();
        while let Some(wait_ms) = end_ms.checked_sub(time::wall_ms()).filter(|&ms| ms > 0) {
            let heard = time::timeout(Duration::from_millis(wait_ms), client.hear()).await;
            let id = match heard.ok().flatten() {
                Some(Command::Message(message)) => message.message_id,
                Some(other) => panic!("{other:?} among the messages"),
                None => continue,
            };
            let place = self.0.iter().position(|(_, other)| *other == id);
            let place = place.expect("a message came twice");
            let (due_ms, _) = self.0.remove(place);
            assert!(time::wall_ms() >= due_ms, "{id:?} is early");
            let overtaken = self.0[..place].iter().find(|(ms, _)| *ms == due_ms);
            assert_eq!(overtaken, None, "overtaken by {id:?}");
            arrived.push(id);
        }
        assert_eq!(self.0.iter().find(|(ms, _)| *ms < end_ms), None, "missing");
        arrived
    }

    async fn expect_all(&mut self, client: &mut Client) -> Vec<MessageIdData> {
        let last_ms = self.0.iter().map(|&(ms, _)| ms).max().unwrap();
        let end_ms = last_ms.max(time::wall_ms()) + 3_000;
        self.expect_until(client, end_ms).await
    }
}

async fn ack_all(client: &mut Client, ids: &[MessageIdData]) {
    for id in ids {
        client.ack(AckType::Individual, id, &[]).await;
    }
}

#[test]
fn messages_with_one_delivery_time_arrive_in_publish_order_and_none_early() {
    scenario_with(tiny_index, async |server| {
        let mut client = server.connect().await;
        let reader = CommandSubscribe {
            subscription: "passing".into(),
            durable: Some(false),
            ..shared()
        };
        let keyed = subscription(1, SubType::KeyShared);
        for subscribe in [shared(), keyed, reader] {
            let latest = CommandSubscribe {
                initial_position: None,
                ..subscribe
            };
            client.consume(latest, 100).await;
            let mut schedule = Schedule::publish(&mut client, 30, time::wall_ms() + 5_000).await;
            let arrived = schedule.expect_all(&mut client).await;
            ack_all(&mut client, &arrived).await;
            client.close_consumer(1).await;
        }
    });
}

#[test]
fn a_message_read_after_its_time_does_not_overtake_those_in_the_index() {
    scenario_with(tiny_index, async |server| {
        let mut client = server.connect().await;
        client.consume(shared(), 1).await;
        let due_ms = time::wall_ms() + 5_000;
        let mut published = client.publish(vec![at(due_ms); 10]).await;
        let blocker = client.publish([plain()]).await;
        assert_eq!(ids(&client.messages().await), blocker);
        published.extend(client.publish(vec![at(due_ms); 3]).await);
        client.flow(1, 100).await;
        assert_eq!(ids(&client.messages().await), published);
    });
}

#[test]
fn nothing_is_lost_or_early_over_departures_unloading_and_restart() {
    scenario_with(tiny_index, async |server| {
        let mut client = server.connect().await;
        client.consume(shared(), 100).await;
        let first_ms = time::wall_ms() + 20_000;
        let mut schedule = Schedule::publish(&mut client, 21, first_ms).await;
        until(async || stat(server, "msgDelayed").await == 21).await;
        client.close_consumer(1).await;
        client.consume(shared(), 100).await;
        schedule
            .0
            .extend(Schedule::publish(&mut client, 9, first_ms).await.0);

        // Every other message stays unacked, and must come again.
        for (round, due_ms) in [first_ms, first_ms + 5_000].into_iter().enumerate() {
            let arrived = schedule.expect_until(&mut client, due_ms + 1_000).await;
            for (place, id) in arrived.into_iter().enumerate() {
                match place % 2 {
                    0 => client.ack(AckType::Individual, &id, &[]).await,
                    _ => schedule.0.push((0, id)),
                }
            }
            if round == 0 {
                unload(server).await;
            } else {
                server.restart().await;
            }
            assert_eq!(stored_indexes(server).await, 1);
            // Those of different times may now come in any order.
            (schedule.0.iter_mut().zip(1..)).for_each(|((ms, _), n)| *ms = n.max(*ms));
            client = server.connect().await;
            client.consume(shared(), 100).await;
        }
        let arrived = schedule.expect_all(&mut client).await;
        assert_eq!(stat(server, "msgDelayed").await, 0);
        ack_all(&mut client, &arrived).await;
        until(async || stored_indexes(server).await == 0).await;
    });
}

#[test]
fn a_run_of_several_pages_outlasts_a_restart_and_failing_reads() {
    let index_of_520 = |options: &mut Options| options.broker.delayed_in_memory = 520;
    scenario_with(index_of_520, async |server| {
        let mut client = server.connect().await;
        client.consume(shared(), 1).await;
        let first_ms = time::wall_ms() + 40_000;
        let mut schedule = Schedule::publish(&mut client, 530, first_ms).await;
        until(async || stored_indexes(server).await == 1).await;
        server.restart().await;
        let mut client = server.connect().await;
        client.consume(shared(), 1000).await;
        schedule.expect_until(&mut client, first_ms + 2_000).await;

        // The page that is wanted next cannot be read, and for a while nor can the log.
        let healed_ms = first_ms + 6_000;
        let disk = sim::Host::current().disk();
        disk.fail_when(move |op, _| op == sim::Op::Read && time::wall_ms() < healed_ms);
        schedule.expect_until(&mut client, first_ms + 20_000).await;
    });
}

#[test]
fn a_reloaded_topic_does_not_read_what_its_stored_index_covers() {
    let index_of_64 = |options: &mut Options| options.broker.delayed_in_memory = 64;
    scenario_with(index_of_64, async |server| {
        let mut client = server.connect().await;
        client.consume(shared(), 1).await;
        client.ask(producer(1)).await.unwrap();
        let payload = message::build(&at(time::wall_ms() + YEAR_MS), &[7; 12_000]);
        for _ in 0..128 {
            client.send(&payload).await;
            client.answer().await;
        }
        let last = client.publish([plain()]).await;
        assert_eq!(ids(&client.messages().await), last);

        let reads = Rc::new(Cell::new(0));
        let counted = reads.clone();
        sim::Host::current().disk().fail_when(move |op, _| {
            counted.update(|reads| reads + u32::from(op == sim::Op::Read));
            false
        });
        let reads_to_reach_the_last = async |name: &str| {
            unload(server).await;
            reads.set(0);
            let mut client = server.connect().await;
            let subscription = name.into();
            (client.consume(
                CommandSubscribe {
                    subscription,
                    ..shared()
                },
                1,
            ))
            .await;
            assert_eq!(ids(&client.messages().await), last);
            reads.get()
        };
        let indexed = reads_to_reach_the_last("billing").await;
        let unindexed = reads_to_reach_the_last("audit").await;
        assert!(indexed * 2 < unindexed, "{indexed} and {unindexed} reads");
    });
}

#[test]
fn a_seek_or_another_type_of_consumer_changes_no_delivery_time() {
    scenario_with(tiny_index, async |server| {
        let mut client = server.connect().await;
        client.consume(shared(), 100).await;
        let mut schedule = Schedule::publish(&mut client, 20, time::wall_ms() + 30_000).await;
        let published: Vec<_> = schedule.0.iter().map(|(_, id)| id.clone()).collect();
        client.close_consumer(1).await;

        // Exclusive ignores the times. The index is then rebuilt around what it has acked.
        let exclusive = subscription(1, SubType::Exclusive);
        client.consume(exclusive, 100).await;
        assert_eq!(ids(&client.messages().await), published);
        for id in published[..17].iter().filter(|id| id.entry_id % 3 != 0) {
            client.ack(AckType::Individual, id, &[]).await;
        }
        client.close_consumer(1).await;
        let keyed = || subscription(1, SubType::KeyShared);
        client.consume(keyed(), 100).await;
        assert_eq!(client.messages().await, []);

        let seek = CommandSeek {
            consumer_id: 1,
            message_id: Some(published[2].clone()),
            ..Default::default()
        };
        client.tell(seek).await;
        while !matches!(client.answer().await, Command::Success(_)) {}
        client.consume(keyed(), 100).await;
        schedule.0.drain(..2);
        schedule.expect_all(&mut client).await;
    });
}

#[test]
fn a_full_disk_holds_back_neither_delayed_messages_nor_those_behind_them() {
    let small = |options: &mut Options| {
        tiny_index(options);
        options.storage.capacity_bytes = bytesize::ByteSize::mib(4);
    };
    scenario_with(small, async |server| {
        let mut producing = server.connect().await;
        let mut client = server.connect().await;
        client.consume(shared(), 0).await;
        let mut schedule = Schedule::publish(&mut producing, 20, time::wall_ms() + 20_000).await;
        schedule
            .0
            .push((0, producing.publish([plain()]).await.remove(0)));
        let ballast = message::build(&at(time::wall_ms() + YEAR_MS), &[7; 30_000]);
        producing.send(&ballast).await;
        while let Command::SendReceipt(_) = producing.answer().await {
            producing.send(&ballast).await;
        }
        client.flow(1, 100).await;
        let soon_ms = time::wall_ms() + 3_000;
        assert_eq!(schedule.expect_until(&mut client, soon_ms).await.len(), 1);
        assert_eq!(stored_indexes(server).await, 0);
        schedule.expect_all(&mut client).await;
    });
}

#[test]
fn the_stored_index_goes_with_its_subscription_or_with_its_messages() {
    scenario_with(tiny_index, async |server| {
        let mut client = server.connect().await;
        let audit = CommandSubscribe {
            subscription: "audit".into(),
            ..subscription(2, SubType::Shared)
        };
        client.consume(shared(), 100).await;
        client.consume(audit, 100).await;
        Schedule::publish(&mut client, 10, time::wall_ms() + YEAR_MS).await;
        until(async || stored_indexes(server).await == 2).await;
        until(async || stat(server, "msgDelayed").await == 10).await;
        assert_eq!(stat(server, "msgBacklogNoDelayed").await, 0);

        let unsubscribe = CommandUnsubscribe {
            consumer_id: 2,
            ..Default::default()
        };
        client.ask(unsubscribe).await.unwrap();
        unload(server).await;
        assert_eq!(stored_indexes(server).await, 1);

        let mut client = server.connect().await;
        client.consume(shared(), 100).await;
        until(async || stat(server, "msgDelayed").await == 10).await;
        server.set_topic_policy("messageTTL", json!(1)).await;
        until(async || stored_indexes(server).await == 0).await;
        assert_eq!(stat(server, "msgDelayed").await, 0);
        assert_eq!(client.messages().await, []);
    });
}

#[test]
fn turning_delayed_delivery_off_frees_what_waits() {
    scenario_with(tiny_index, async |server| {
        let mut client = server.connect().await;
        client.consume(shared(), 100).await;
        let never = vec![at(i64::MAX as u64); 10];
        let mut published = client.publish(never.clone()).await;
        assert_eq!(client.messages().await, []);
        let off = json!({"active": false, "tickTime": 1000});
        server.set_topic_policy("delayedDelivery", off).await;
        assert_eq!(ids(&client.messages().await), published);
        published = client.publish(never).await;
        assert_eq!(ids(&client.messages().await), published);
    });
}
