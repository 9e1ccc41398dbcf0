//! Transactions' entries through crashes, unloading, trimming and a full disk.

use geminga::standalone::Options;
use geminga_broker::policy::Change;
use geminga_broker::{BrokerHandle, Level, Policy};
use geminga_coord::Txn;
use geminga_coord::simulated::Simulated;
use geminga_shard::time;

use super::*;

async fn keys(metadata: &Simulated, prefix: &str) -> Vec<String> {
    let rows = metadata.metadata().list_all(prefix).await.unwrap();
    rows.into_iter().map(|(key, _)| key).collect()
}

async fn journals(metadata: &Simulated) -> usize {
    keys(metadata, "/logs/annexes/").await.len()
}

async fn journal_ledgers(site: &Site) -> usize {
    let rows = site
        .metadata
        .metadata()
        .list_all("/ledgers/")
        .await
        .unwrap();
    let is_journals = |record: &[u8]| record.windows(13).any(|it| it == b"#transactions");
    rows.iter()
        .filter(|(_, row)| is_journals(&row.value))
        .count()
}

async fn stored_entries(broker: BrokerHandle) -> u64 {
    let stats = broker.internal_stats(topic()).await;
    let stats = serde_json::to_value(stats.unwrap()).unwrap();
    stats["numberOfEntries"].as_u64().unwrap()
}

fn quick_to_trim(options: &mut Options) {
    options.log.rollover_entries = 2;
    options.log.rollover_seconds = 5;
    options.log.unsubscribed_keep_seconds = 1;
}

#[test]
fn what_is_open_stays_hidden_and_what_is_aborted_stays_gone_whatever_befalls() {
    for (first, second) in [(0, 0), (0, 1), (1, 0), (1, 2), (2, 0), (2, 2)] {
        lone_site(async |site| {
            let mut client = till(site.connect().await).await;
            let [gone, sound, doomed] = [
                begin(&mut client).await,
                begin(&mut client).await,
                begin(&mut client).await,
            ];
            put(&mut client, gone, 0).await;
            let mut wanted = vec![put_plain(&mut client).await];
            wanted.push(put(&mut client, sound, 1).await);
            put(&mut client, gone, 2).await;
            put(&mut client, doomed, 3).await;
            client.abort(gone).await;

            client = BREAKS[first].befall(site).await;
            assert_eq!(readable(site.connect().await).await, wanted[..1]);
            put(&mut client, doomed, 4).await;
            wanted.push(put(&mut client, sound, 5).await);
            client = BREAKS[second].befall(site).await;
            client.commit(sound).await;
            assert_eq!(readable(site.connect().await).await, wanted[..2]);
            client.abort(doomed).await;
            assert_eq!(readable(BREAKS[first].befall(site).await).await, wanted);
        });
    }
}

#[test]
fn an_end_reaches_a_topic_that_has_been_unloaded() {
    scenario(async |server| {
        let mut client = till(server.connect().await).await;
        let (sound, doomed) = (begin(&mut client).await, begin(&mut client).await);
        put(&mut client, doomed, 0).await;
        let kept = put(&mut client, sound, 1).await;
        client = server.connect().await;
        server.broker().unload_topic(topic()).await.unwrap();
        client.commit(sound).await;
        server.broker().unload_topic(topic()).await.unwrap();
        client.abort(doomed).await;
        assert_eq!(readable(client).await, [kept]);
    });
}

#[test]
fn a_topic_aborts_what_its_coordinator_does_not_know_and_nothing_by_its_own_clock() {
    lone_site(async |site| {
        let mut client = till(site.connect().await).await;
        let orphan = client.coordinate(beginning(1, LONG)).await.unwrap();
        client.add_topic(orphan, TOPIC).await;
        let sound = begin(&mut client).await;
        put(&mut client, orphan, 0).await;
        let wanted = [
            put_plain(&mut client).await,
            put(&mut client, sound, 1).await,
        ];
        site.stop().await;
        let heads = keys(&site.metadata, "/logs/heads/").await;
        let head = heads.iter().find(|key| key.ends_with('1')).unwrap();
        let forgetting = Txn::new().delete(head.clone());
        site.metadata.metadata().settle(forgetting).await.unwrap();
        site.start().await;
        assert_eq!(readable(site.connect().await).await, wanted[..1]);
        minutes(3).await;
        site.connect().await.commit(sound).await;
        assert_eq!(readable(site.connect().await).await, wanted);
    });
}

#[test]
fn nothing_that_an_open_transaction_holds_back_is_trimmed_expired_or_evicted() {
    let evicting = |limit| json!({ "limitSize": 1, "limitTime": limit, "policy": "consumer_backlog_eviction" });
    for policy in [
        None,
        Some(("messageTTL", json!(5))),
        Some((
            "backlogQuota",
            json!({ "destination_storage": evicting(-1) }),
        )),
        Some(("backlogQuota", json!({ "message_age": evicting(5) }))),
    ] {
        scenario_with(quick_to_trim, async |server| {
            let mut client = till(server.connect().await).await;
            if let Some((name, value)) = policy.clone() {
                client.consume(subscription(1, SubType::Shared), 0).await;
                client.close_consumer(1).await;
                server.set_policy(name, value).await;
            }
            let txn = begin(&mut client).await;
            client.publish(vec![plain(); 2]).await;
            let mut held = vec![put(&mut client, txn, 0).await];
            held.extend(client.publish(vec![plain(); 3]).await);
            sleep(Duration::from_secs(20)).await;
            assert_eq!(stored_entries(server.broker()).await, 4, "{policy:?}");
            client.consume(subscription(1, SubType::Shared), 9).await;
            if let Some((name, _)) = policy {
                let (level, removal) = (Level::Namespace(topic().namespace()), Change::Remove);
                let (broker, policy) = (server.broker(), Policy::named(name).unwrap());
                broker.change_policy(level, policy, removal).await.unwrap();
            }
            client.commit(txn).await;
            assert_eq!(ids(&client.messages().await), held);
        });
    }
}

#[test]
fn the_journal_goes_once_the_aborted_entries_are_trimmed_or_with_the_topic() {
    for way in ["idling", "unloading", "deleting"] {
        world_with(&["solo"], quick_to_trim, async |world| {
            let site = &world["solo"];
            let mut client = till(site.connect().await).await;
            client.consume(subscription(1, SubType::Shared), 0).await;
            let unacked = put_plain(&mut client).await;
            assert_eq!(journals(&site.metadata).await, 0);
            let (doomed, open) = (begin(&mut client).await, client.begin().await);
            put(&mut client, doomed, 0).await;
            client.abort(doomed).await;
            site.restart().await;
            assert_eq!(journals(&site.metadata).await, 1);
            client = site.connect().await;
            client.consume(subscription(1, SubType::Shared), 0).await;
            client.ack(AckType::Individual, &unacked, &[]).await;
            assert_eq!(client.messages().await, []);
            assert_eq!(stored_entries(site.broker()).await, 0);
            match way {
                "idling" => {
                    // Its consumer keeps the topic loaded.
                    for _ in 0..76 {
                        assert_eq!(client.messages().await, []);
                    }
                }
                "unloading" => site.broker().unload_topic(topic()).await.unwrap(),
                _ => {
                    client.add_topic(open, TOPIC).await;
                    site.broker().delete_topic(topic(), true).await.unwrap();
                    site.connect().await.commit(open).await;
                }
            }
            assert_eq!(journals(&site.metadata).await, 0, "{way}");
        });
    }
}

#[test]
fn a_topic_with_an_open_transaction_is_not_inactive() {
    scenario(async |server| {
        let mut client = till(server.connect().await).await;
        let txn = begin(&mut client).await;
        let sent = put(&mut client, txn, 0).await;
        drop(client);
        let soon = json!({
            "inactiveTopicDeleteMode": "delete_when_no_subscriptions",
            "maxInactiveDurationSeconds": 30,
            "deleteWhileInactive": true,
        });
        server.set_policy("inactiveTopicPolicies", soon).await;
        minutes(1).await;
        client = server.connect().await;
        client.consume(reader(1, EARLIEST), 9).await;
        client.commit(txn).await;
        assert_eq!(ids(&client.messages().await), [sent]);
    });
}

#[test]
fn snapshots_keep_the_journal_of_a_busy_topic_short() {
    lone_site(async |site| {
        let mut client = till(site.connect().await).await;
        let (open, doomed) = (begin(&mut client).await, begin(&mut client).await);
        let kept = put(&mut client, open, 0).await;
        put(&mut client, doomed, 1).await;
        client.abort(doomed).await;
        for _ in 0..20 {
            let brief = begin(&mut client).await;
            client.commit(brief).await;
        }
        assert!(journal_ledgers(site).await > 40);
        for _ in 0..77 {
            assert_eq!(client.messages().await, []);
        }
        assert_eq!(journal_ledgers(site).await, 5);
        client = Break::PowerCut.befall(site).await;
        assert_eq!(readable(site.connect().await).await, []);
        client.commit(open).await;
        assert_eq!(readable(client).await, [kept]);
    });
}

#[test]
fn a_power_cut_at_any_moment_of_a_snapshot_changes_nothing() {
    let eager = |options: &mut Options| {
        options.broker.transactions.changes_bytes = bytesize::ByteSize::b(1);
        options.log.rollover_entries = 2;
        options.log.unsubscribed_keep_seconds = 1 << 30;
    };
    world_with(&["solo"], eager, async |world| {
        let site = &world["solo"];
        let mut client = till(site.connect().await).await;
        let (sound, doomed) = (begin(&mut client).await, begin(&mut client).await);
        let mut wanted = Vec::new();
        for writes in 0..10 {
            let brief = begin(&mut client).await;
            put(&mut client, brief, 3 * writes).await;
            wanted.push(put(&mut client, sound, 3 * writes + 1).await);
            put(&mut client, doomed, 3 * writes + 2).await;
            client.abort(brief).await;
            // Nothing else writes now, and each of a snapshot's ledgers takes a write of its own.
            for _ in 0..writes {
                let write = site.host.disk().wait_for(|op, _| op.syncs());
                let _ = time::timeout(Duration::from_secs(2), write).await;
            }
            client = Break::PowerCut.befall(site).await;
        }
        assert_eq!(readable(site.connect().await).await, []);
        client.abort(doomed).await;
        client.commit(sound).await;
        assert_eq!(readable(client).await, wanted);
    });
}

#[test]
fn a_disk_that_a_transaction_has_filled_drains_after_its_end() {
    let small = |options: &mut Options| options.storage.capacity_bytes = bytesize::ByteSize::mib(4);
    for action in [TxnAction::Commit, TxnAction::Abort] {
        scenario_with(small, async |server| {
            let mut client = till(server.connect().await).await;
            client
                .consume(subscription(1, SubType::Exclusive), 1000)
                .await;
            let (txn, mut sent) = (begin(&mut client).await, Vec::new());
            let (send, _) = sending_in(txn, &plain());
            let payload = message::build(&plain(), &[7; 30_000]);
            loop {
                (client.raw.send_with_payload(send.clone(), &payload).await).unwrap();
                match client.answer().await {
                    Command::SendReceipt(receipt) => sent.extend(receipt.message_id),
                    _ => break,
                }
            }
            assert!(client.ask(producer(1)).await.is_err());
            assert_eq!(client.coordinate(ending(txn, action)).await, Ok(txn));
            if action == TxnAction::Commit {
                assert_eq!(ids(&client.messages().await), sent);
                (client.ack(AckType::Cumulative, sent.last().unwrap(), &[])).await;
            }
            assert_eq!(client.messages().await, []);
            assert_eq!(client.publish([plain()]).await.len(), 1);
        });
    }
}
