//! What every kind of reader is shown of open and aborted transactions.

use geminga_broker::browse::Browse;
use geminga_broker::subscription::{Change, MessageId, Peek, Target};
use geminga_shard::time;

use super::*;
use crate::seeking::{LATEST, change, seek, to_entry, to_id};

async fn delivered(client: &mut Client) -> Vec<MessageIdData> {
    ids(&client.delivered().await)
}

async fn backlog(server: &Server) -> serde_json::Value {
    server.stats().await["subscriptions"]["billing"]["msgBacklog"].clone()
}

#[test]
fn consumers_wait_at_the_oldest_open_transaction_and_pass_over_what_is_aborted() {
    use SubType::{Exclusive, Failover, KeyShared, Shared};
    let durable = [Exclusive, Failover, Shared, KeyShared].map(|kind| subscription(1, kind));
    for subscribe in durable.into_iter().chain([reader(1, EARLIEST)]) {
        scenario(async |server| {
            let mut client = till(server.connect().await).await;
            client.consume(subscribe.clone(), 100).await;
            let [empty, first, doomed, last] = [
                begin(&mut client).await,
                begin(&mut client).await,
                begin(&mut client).await,
                begin(&mut client).await,
            ];
            let mut wanted = vec![put_plain(&mut client).await];
            wanted.push(put(&mut client, first, 1).await);
            wanted.push(put_plain(&mut client).await);
            put(&mut client, doomed, 2).await;
            wanted.push(put(&mut client, last, 3).await);
            client.send_in(doomed, &batch_of(5)).await.unwrap();
            wanted.push(client.send_in(first, &batch_of(2)).await.unwrap());
            client.commit(last).await;
            assert_eq!(delivered(&mut client).await, wanted[..1]);
            client.commit(first).await;
            assert_eq!(delivered(&mut client).await, wanted[1..3]);
            client.abort(doomed).await;
            assert_eq!(delivered(&mut client).await, wanted[3..]);
            client.abort(empty).await;

            let again = CommandRedeliverUnacknowledgedMessages {
                consumer_id: 1,
                ..Default::default()
            };
            client.tell(again).await;
            assert_eq!(delivered(&mut client).await, wanted);
        });
    }
}

#[test]
fn what_is_aborted_is_in_no_backlog_however_the_cursor_came_about() {
    scenario(async |server| {
        let mut client = till(server.connect().await).await;
        let (doomed, mut wanted) = (begin(&mut client).await, Vec::new());
        let first = put(&mut client, doomed, 0).await;
        for sequence_id in 1..3 {
            wanted.push(put_plain(&mut client).await);
            put(&mut client, doomed, sequence_id).await;
        }
        client.abort(doomed).await;
        client.consume(subscription(1, SubType::Shared), 9).await;
        assert_eq!(delivered(&mut client).await, wanted);
        assert_eq!(backlog(server).await, 2);
        for id in &wanted {
            client.ack(AckType::Individual, id, &[]).await;
        }
        assert_eq!(backlog(server).await, 0);
        seek(&mut client, to_id(&first)).await;
        server.restart().await;
        assert_eq!(backlog(server).await, 2);
        client = server.connect().await;
        client.consume(subscription(1, SubType::Shared), 9).await;
        assert_eq!(delivered(&mut client).await, wanted);
    });
}

#[test]
fn the_latest_place_is_before_what_an_open_transaction_holds_back() {
    let at_latest = CommandSubscribe {
        initial_position: Some(InitialPosition::Latest.into()),
        ..subscription(1, SubType::Exclusive)
    };
    for way in ["subscribing", "reading", "seeking", "skipping", "clearing"] {
        scenario(async |server| {
            let mut client = till(server.connect().await).await;
            put_plain(&mut client).await;
            let txn = begin(&mut client).await;
            let held = [put(&mut client, txn, 1).await, put_plain(&mut client).await];
            let subscribe = match way {
                "subscribing" => at_latest.clone(),
                "reading" => reader(1, Some(LATEST)),
                _ => subscription(1, SubType::Exclusive),
            };
            client.ask(subscribe.clone()).await.unwrap();
            match way {
                "seeking" => seek(&mut client, to_entry(LATEST)).await,
                "skipping" => change(server, Change::Skip(2)).await,
                "clearing" => change(server, Change::SkipAll).await,
                _ => {}
            }
            client.consume(subscribe, 9).await;
            assert_eq!(delivered(&mut client).await, [], "{way}");
            client.commit(txn).await;
            assert_eq!(delivered(&mut client).await, held, "{way}");
        });
    }
}

#[test]
fn a_seek_to_a_message_that_is_held_back_waits_for_it() {
    scenario(async |server| {
        let mut client = till(server.connect().await).await;
        let txn = begin(&mut client).await;
        put(&mut client, txn, 1).await;
        let sought = put(&mut client, txn, 2).await;
        let billing = subscription(1, SubType::Exclusive);
        client.ask(billing.clone()).await.unwrap();
        seek(&mut client, to_id(&sought)).await;
        client.consume(billing, 9).await;
        assert_eq!(delivered(&mut client).await, []);
        client.commit(txn).await;
        assert_eq!(delivered(&mut client).await, [sought]);
    });
}

/// The entry and the batch index.
async fn last_id(client: &mut Client) -> (i64, i32) {
    let request = CommandGetLastMessageId {
        consumer_id: 1,
        request_id: 5,
    };
    let Ok(Command::GetLastMessageIdResponse(response)) = client.ask(request).await else {
        panic!("no last message id")
    };
    let id = response.last_message_id;
    (id.entry_id as i64, id.batch_index())
}

#[test]
fn the_last_id_is_of_the_last_message_that_can_be_delivered() {
    scenario(async |server| {
        let mut client = till(server.connect().await).await;
        client.consume(reader(1, EARLIEST), 0).await;
        let (early, sound) = (begin(&mut client).await, begin(&mut client).await);
        put(&mut client, early, 0).await;
        assert_eq!(last_id(&mut client).await, (-1, -1));
        client.abort(early).await;
        assert_eq!(last_id(&mut client).await, (-1, -1));
        client.send_in(sound, &batch_of(3)).await.unwrap();
        let (doomed, open) = (begin(&mut client).await, begin(&mut client).await);
        for sequence_id in 1..4 {
            put(&mut client, doomed, sequence_id).await;
        }
        put(&mut client, open, 4).await;
        put_plain(&mut client).await;
        client.commit(sound).await;
        assert_eq!(last_id(&mut client).await, (1, 2));
        client.abort(doomed).await;
        assert_eq!(last_id(&mut client).await, (1, 2));
        client.commit(open).await;
        assert_eq!(last_id(&mut client).await, (6, -1));
    });
}

#[test]
fn an_operator_is_shown_only_what_a_consumer_would_be() {
    scenario(async |server| {
        let mut client = till(server.connect().await).await;
        let (doomed, open) = (begin(&mut client).await, begin(&mut client).await);
        let aborted = put(&mut client, doomed, 0).await;
        put_plain(&mut client).await;
        put(&mut client, doomed, 1).await;
        put_plain(&mut client).await;
        put(&mut client, doomed, 2).await;
        let held = put(&mut client, open, 3).await;
        client.abort(doomed).await;
        let by_id =
            |id: &MessageIdData| Peek::Id(MessageId::new(id.ledger_id as i64, id.entry_id as i64));
        let unacked = |skip| Peek::Unacked {
            subscription: "billing".into(),
            skip,
        };
        for (peek, entry) in [
            (by_id(&aborted), None),
            (by_id(&held), None),
            (unacked(1), Some(3)),
            (unacked(2), None),
            (Peek::FromEarliest { skip: 0 }, Some(1)),
            (Peek::FromEarliest { skip: 9 }, Some(3)),
            (Peek::FromLatest { skip: 0 }, Some(3)),
            (Peek::FromLatest { skip: 1 }, Some(1)),
            (Peek::FromLatest { skip: 2 }, None),
        ] {
            let found = server.broker().peek(topic(), peek.clone()).await;
            assert_eq!(found.ok().map(|it| it.entry), entry, "{peek:?}");
        }
        for (from, backwards, wanted) in [
            (MessageId::EARLIEST, false, [1, 3]),
            (MessageId::LATEST, true, [3, 1]),
            (MessageId::new(held.ledger_id as i64, 5), true, [3, 1]),
        ] {
            let browse = Browse {
                from: Target::Id(from),
                backwards,
                messages: 2,
            };
            let found = server.broker().browse(topic(), browse).await.unwrap();
            let entries = Vec::from_iter(found.entries.iter().map(|it| it.entry.entry));
            assert_eq!((entries, found.next), (wanted.into(), None));
        }
    });
}

#[test]
fn a_delayed_message_waits_for_both_its_time_and_its_commit() {
    scenario(async |server| {
        let mut client = till(server.connect().await).await;
        client.consume(subscription(1, SubType::Shared), 9).await;
        let due_in = |seconds: u64| MessageMetadata {
            deliver_at_time: Some((time::wall_ms() + 1000 * seconds) as i64),
            ..plain()
        };
        let (sound, doomed) = (begin(&mut client).await, begin(&mut client).await);
        let soon = client.send_in(sound, &due_in(1)).await.unwrap();
        client.send_in(doomed, &due_in(20)).await.unwrap();
        let late = client.send_in(sound, &due_in(24)).await.unwrap();
        assert_eq!(delivered(&mut client).await, []);
        client.commit(sound).await;
        client.abort(doomed).await;
        assert_eq!(delivered(&mut client).await, [soon]);
        sleep(Duration::from_secs(8)).await;
        assert_eq!(delivered(&mut client).await, [late]);
    });
}

#[test]
fn a_terminated_topic_ends_only_after_its_open_transactions() {
    scenario(async |server| {
        let mut client = till(server.connect().await).await;
        client.consume(subscription(1, SubType::Shared), 9).await;
        let (sound, doomed) = (begin(&mut client).await, begin(&mut client).await);
        let last = put(&mut client, sound, 0).await;
        put(&mut client, doomed, 1).await;
        let end = server.broker().terminate_topic(topic()).await.unwrap();
        assert_eq!(serde_json::to_value(end).unwrap()["entryId"], 1);
        assert_eq!(client.answer().await.name(), "CLOSE_PRODUCER");
        client.commit(sound).await;
        assert_eq!(delivered(&mut client).await, std::slice::from_ref(&last));
        client.ack(AckType::Individual, &last, &[]).await;
        assert_eq!(delivered(&mut client).await, []);
        server.connect().await.abort(doomed).await;
        assert_eq!(client.answer().await.name(), "REACHED_END_OF_TOPIC");
    });
}
