use std::time::Duration;

use geminga_netproto::pulsar::message;
use geminga_shard::time;

use crate::harness::*;

fn named(id: u64) -> CommandProducer {
    CommandProducer {
        producer_name: Some("till".into()),
        ..producer(id)
    }
}

#[test]
fn receipts_refusals_and_the_close_come_in_the_order_of_sending() {
    scenario(async |server| {
        let mut client = server.connect().await;
        client.ask(producer(1)).await.unwrap();
        let good = message::build(&plain(), b"body");
        let mut flipped = good.to_vec();
        *flipped.last_mut().unwrap() ^= 1;
        let unsealed = good.slice(6..);
        for payload in [
            good.clone(),
            flipped.into(),
            message::build(&batch_of(0), b""),
            unsealed,
        ] {
            client.send(&payload).await;
        }
        client
            .tell(CommandCloseProducer {
                producer_id: 1,
                ..Default::default()
            })
            .await;
        let mut heard = Vec::new();
        while let Some(command) = client.hear().await {
            heard.push(match command {
                Command::SendReceipt(receipt) => format!("{} stored", receipt.sequence_id),
                Command::SendError(error) => format!("{} {:?}", error.sequence_id, error.error()),
                other => other.name().into(),
            });
        }
        assert_eq!(
            heard,
            [
                "1 stored",
                "2 ChecksumError",
                "3 NotAllowedError",
                "4 stored",
                "SUCCESS"
            ]
        );

        client
            .consume(subscription(1, SubType::Exclusive), 10)
            .await;
        for _ in 0..2 {
            assert_eq!(client.raw.receive().await.unwrap().payload, good);
        }
    });
}

#[test]
fn a_send_from_an_unknown_producer_ends_the_connection() {
    scenario(async |server| {
        let mut client = server.connect().await;
        client.send(&message::build(&plain(), b"body")).await;
        assert!(client.wait_for_hangup().await < Duration::from_secs(1));
    });
}

#[test]
fn a_name_is_kept_by_a_live_holder_and_taken_from_a_dead_one() {
    scenario(async |server| {
        let (mut holder, mut rival) = (server.connect().await, server.connect().await);
        holder.ask(named(1)).await.unwrap();
        assert_eq!(holder.refusal(named(2)).await, ServerError::ProducerBusy);
        let (refusal, _) = futures::join!(rival.refusal(named(1)), holder.hear());
        assert_eq!(refusal, ServerError::ProducerBusy);
        rival.ask(named(1)).await.unwrap();
        assert!(holder.wait_for_hangup().await < Duration::from_secs(1));
    });
}

#[test]
fn a_producer_closed_while_it_opens_leaves_nothing_behind() {
    scenario(async |server| {
        let mut client = server.connect().await;
        geminga_netproto::pulsar::encode(client.raw.queue(), named(1));
        client
            .tell(CommandCloseProducer {
                producer_id: 1,
                ..Default::default()
            })
            .await;
        while client.hear().await.is_some() {}
        assert_eq!(server.stats().await["publishers"], serde_json::json!([]));
    });
}

#[test]
fn a_producer_can_create_the_subscription_that_keeps_its_messages() {
    scenario(async |server| {
        let mut client = server.connect().await;
        client
            .ask(CommandProducer {
                initial_subscription_name: Some("dead".into()),
                ..producer(1)
            })
            .await
            .unwrap();
        client.publish([batch_of(4), plain()]).await;
        let stats = server.stats().await;
        assert_eq!(stats["msgInCounter"], 5);
        assert_eq!(stats["subscriptions"]["dead"]["msgBacklog"], 2);
        assert_eq!(stats["backlogSize"], stats["bytesInCounter"]);
    });
}

#[test]
fn a_stop_sends_a_receipt_for_exactly_what_it_stored() {
    scenario(async |server| {
        let mut client = server.connect().await;
        let mut receipts = client.publish([plain()]).await;
        for _ in 0..50 {
            client.send(&message::build(&plain(), b"body")).await;
        }
        server.stop().await;
        while let Ok(frame) = client.raw.receive().await {
            if let Command::SendReceipt(receipt) = frame.command {
                receipts.extend(receipt.message_id);
            }
        }
        server.start().await;
        let mut client = server.connect().await;
        client
            .consume(subscription(1, SubType::Exclusive), 100)
            .await;
        assert_eq!(ids(&client.messages().await), receipts);
    });
}

#[test]
fn unsubscribed_messages_stay_ten_minutes_after_their_topic_unloads() {
    scenario(async |server| {
        let reader = CommandSubscribe {
            durable: Some(false),
            ..subscription(1, SubType::Exclusive)
        };
        let published = server.connect().await.publish([plain()]).await;
        time::sleep(Duration::from_secs(800)).await;
        let mut client = server.connect().await;
        client.consume(reader.clone(), 10).await;
        assert_eq!(ids(&client.messages().await), published);
        drop(client);

        time::sleep(Duration::from_secs(400)).await;
        assert_eq!(server.stats().await["storageSize"], 0);
        let mut client = server.connect().await;
        client.consume(reader, 10).await;
        let next = client.publish([plain()]).await;
        assert_eq!(ids(&client.messages().await), next);
        assert!(next[0].ledger_id > published[0].ledger_id);
    });
}

#[test]
fn a_full_disk_takes_no_topic_but_a_subscription_and_drops_a_producer_that_stays() {
    let small = |options: &mut geminga::standalone::Options| {
        options.storage.capacity_bytes = bytesize::ByteSize::mib(4)
    };
    scenario_with(small, async |server| {
        let mut client = server.connect().await;
        client.ask(producer(1)).await.unwrap();
        client.consume(subscription(1, SubType::Shared), 0).await;
        let payload = message::build(&plain(), &[7; 30_000]);
        client.send(&payload).await;
        while let Command::SendReceipt(_) = client.answer().await {
            client.send(&payload).await;
        }
        let elsewhere = CommandSubscribe {
            topic: "new".into(),
            ..subscription(2, SubType::Shared)
        };
        assert_eq!(
            client.refusal(elsewhere).await,
            ServerError::ProducerBlockedQuotaExceededError
        );
        let another = CommandSubscribe {
            subscription: "audit".into(),
            ..subscription(3, SubType::Shared)
        };
        client.ask(another).await.unwrap();

        time::sleep(Duration::from_secs(11)).await;
        client.send(&payload).await;
        assert!(client.wait_for_hangup().await < Duration::from_secs(1));
    });
}
