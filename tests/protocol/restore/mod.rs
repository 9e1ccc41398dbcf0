//! A server whose metadata is taken back to a backup, under storage that has gone on.

mod cluster;

use std::collections::BTreeSet;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use bytes::Bytes;
use futures::TryStreamExt;
use geminga::standalone::Options;
use geminga_broker::schema::Schema as Definition;
use geminga_coord::Metadata;
use geminga_coord::simulated::Simulated;
use geminga_ledger_client::restore::{
    self, Difference, Fate, Finding, Loader, Origin, Restore, RestoreError, Stage, Verdict,
};
use geminga_log::simulated::SimulatedStore;
use geminga_shard::random;
use geminga_shard::sim::Simulation;
use geminga_shard::time::{self, sleep};
use serde_json::json;

use crate::compaction::support as compacting;
use crate::harness::*;
use crate::transactions::ending;

const SECOND: Duration = Duration::from_secs(1);
/// Long enough for the sweep and the collector of tombstones to have come round.
const WHILE: Duration = Duration::from_secs(150);

struct Backup {
    origin: Origin,
    rows: Vec<(String, Bytes)>,
}

impl Backup {
    /// One page is read at one moment.
    async fn of(metadata: &Metadata) -> Self {
        let mut rows = metadata.list("/", None, usize::MAX).await.unwrap();
        let was_running = rows.iter().any(|(_, row)| row.lease.is_some());
        rows.retain(|(_, row)| row.lease.is_none());
        let (id, taken_ms) = (random::u64(), time::wall_ms());
        Self {
            origin: Origin {
                id,
                taken_ms,
                was_running,
            },
            rows: rows
                .into_iter()
                .map(|(key, row)| (key, row.value))
                .collect(),
        }
    }

    async fn load(&self, metadata: &Metadata) -> Result<(), RestoreError> {
        let Some(mut loader) = Loader::begin(metadata, self.origin).await? else {
            return Ok(());
        };
        for (key, value) in self.rows.clone() {
            loader.put(key, value).await?;
        }
        loader.finish().await
    }

    async fn restored(&self) -> Simulated {
        let store = Simulated::new();
        self.load(&store.metadata()).await.unwrap();
        store
    }
}

async fn stage(metadata: &Metadata) -> Stage {
    Restore::fetch(metadata).await.unwrap().unwrap().0.stage
}

async fn found(metadata: &Metadata, difference: Difference) -> BTreeSet<u64> {
    let findings: Vec<_> = Finding::all(metadata).try_collect().await.unwrap();
    let findings = findings.iter().filter(|it| it.difference == difference);
    findings.map(|it| it.ledger.0).collect()
}

async fn judged(metadata: &Metadata, fate: Fate) -> BTreeSet<u64> {
    let verdicts: Vec<_> = Verdict::all(metadata).try_collect().await.unwrap();
    let verdicts = verdicts.iter().filter(|it| it.fate == fate);
    verdicts.map(|it| it.ledger.0).collect()
}

fn ledgers(ids: &[MessageIdData]) -> BTreeSet<u64> {
    ids.iter().map(|it| it.ledger_id).collect()
}

/// The story must hold, and must not once `bug` is planted.
fn guards_against(
    bug: &'static str,
    configure: impl Fn(&mut Options),
    story: impl AsyncFn(&mut Server),
) {
    scenario_with(&configure, &story);
    let planted = || scenario_in(|seed| Simulation::new(seed).plant(bug), configure, story);
    let outcome = std::panic::catch_unwind(AssertUnwindSafe(planted));
    assert!(outcome.is_err(), "the story holds despite {bug}");
}

fn small_ledgers(options: &mut Options) {
    options.log.rollover_entries = 4;
    options.log.unsubscribed_keep_seconds = 2;
}

impl Server {
    fn store(&self) -> Metadata {
        self.metadata.metadata()
    }

    async fn back_up(&self) -> Backup {
        Backup::of(&self.store()).await
    }

    async fn go_back_to(&mut self, backup: &Backup) {
        self.stop().await;
        sleep(60 * SECOND).await;
        self.metadata = backup.restored().await;
        self.start().await;
    }

    async fn add(&self, count: usize) -> Vec<MessageIdData> {
        self.connect().await.publish(vec![plain(); count]).await
    }

    /// Of the subscription `billing`, which is created if need be.
    async fn backlog(&self) -> Vec<MessageIdData> {
        self.backlog_of(subscription(1, SubType::Shared)).await
    }

    async fn backlog_of(&self, subscribe: CommandSubscribe) -> Vec<MessageIdData> {
        let mut client = self.connect().await;
        client.consume(subscribe, 1000).await;
        let messages = client.messages().await;
        client.close_consumer(1).await;
        let bare = |id: MessageIdData| MessageIdData {
            ledger_id: id.ledger_id,
            entry_id: id.entry_id,
            ..Default::default()
        };
        ids(&messages).into_iter().map(bare).collect()
    }

    async fn ack_through(&self, id: &MessageIdData) {
        let mut client = self.connect().await;
        client.consume(subscription(1, SubType::Exclusive), 0).await;
        client.ack(AckType::Cumulative, id, &[]).await;
        client.close_consumer(1).await;
    }
}

#[track_caller]
fn assert_same(read: &[MessageIdData], sent: &[MessageIdData]) {
    let places =
        |ids: &[MessageIdData]| Vec::from_iter(ids.iter().map(|it| (it.ledger_id, it.entry_id)));
    assert_eq!(places(read), places(sent));
}

async fn upload(server: &Server, field: &str) -> u64 {
    let fields = json!([{"name": field, "type": "int", "default": 0}]);
    let schema = Schema {
        r#type: schema::Type::Avro.into(),
        schema_data: (json!({"type": "record", "name": "Order", "fields": fields}).to_string())
            .into(),
        ..Default::default()
    };
    let (broker, schema) = (server.broker(), Definition::from_wire(&schema).unwrap());
    broker.upload_schema(topic(), schema).await.unwrap().0
}

#[test]
fn a_backup_of_a_stopped_server_needs_no_further_step() {
    scenario_with(small_ledgers, async |server| {
        server.backlog().await;
        let sent = server.add(10).await;
        assert_eq!(upload(server, "a").await, 0);
        server.stop().await;
        server.metadata = server.back_up().await.restored().await;
        server.start().await;

        assert_eq!(stage(&server.store()).await, Stage::Finished);
        assert_eq!(
            server.store().list_all("/restore/findings/").await,
            Ok(Vec::new())
        );
        assert_same(&server.backlog().await, &sent);
        assert_eq!(upload(server, "b").await, 1);
        server.ack_through(&sent[9]).await;
        sleep(WHILE).await;
        assert_eq!(
            server.store().list_all("/logs/links/").await,
            Ok(Vec::new())
        );
    });
}

#[test]
fn later_ledgers_are_kept_until_they_are_discarded_and_no_id_is_used_again() {
    scenario_with(small_ledgers, async |server| {
        server.backlog().await;
        let mut sent = server.add(6).await;
        let backup = server.back_up().await;
        sent.extend(server.add(10).await);

        let mut lost = ledgers(&sent[8..]);
        for _ in 0..2 {
            server.go_back_to(&backup).await;
            assert_eq!(stage(&server.store()).await, Stage::Suspended);
            assert_eq!(found(&server.store(), Difference::Unknown).await, lost);
            // The ledger that was open has all that it was given.
            assert_same(&server.backlog().await, &sent[..8]);
            let later = ledgers(&server.add(2).await);
            assert!(later.first() > lost.last(), "{later:?} after {lost:?}");
            lost.extend(later);
        }
        let refusal = restore::discard(&server.store(), None).await.unwrap_err();
        assert!(refusal.to_string().contains("finish"), "{refusal}");
        restore::finish(&server.store()).await.unwrap();
        server.restart().await;
        sleep(WHILE).await;

        server.go_back_to(&backup).await;
        assert_eq!(found(&server.store(), Difference::Unknown).await, lost);
        restore::finish(&server.store()).await.unwrap();
        let chosen = [geminga_log::LedgerId(lost.pop_first().unwrap())].into();
        let discard = async || restore::discard(&server.store(), Some(&chosen)).await;
        assert_eq!(discard().await.unwrap(), 1);
        assert!(discard().await.is_err());
        server.restart().await;
        sleep(WHILE).await;
        server.go_back_to(&backup).await;
        assert_eq!(found(&server.store(), Difference::Unknown).await, lost);
    });
}

#[test]
fn the_policies_of_an_old_backup_delete_nothing_until_the_restore_is_finished() {
    guards_against("an_old_backup_deletes", small_ledgers, async |server| {
        server.backlog().await;
        let sent = server.add(10).await;
        let inactive = json!({
            "inactiveTopicDeleteMode": "delete_when_no_subscriptions",
            "maxInactiveDurationSeconds": 30,
            "deleteWhileInactive": true,
        });
        let policies = [
            ("messageTTL", json!(50)),
            ("subscriptionExpirationTime", json!(1)),
            ("inactiveTopicPolicies", inactive),
        ];
        for (name, value) in policies {
            server.set_policy(name, value).await;
        }
        let backup = server.back_up().await;

        server.go_back_to(&backup).await;
        sleep(WHILE).await;
        let stats = server.stats().await;
        assert_eq!(stats["subscriptions"]["billing"]["msgBacklog"], 10);
        // Without the subscription, trimming and then inactivity would take the rest.
        let mut client = server.connect().await;
        client.consume(subscription(1, SubType::Exclusive), 0).await;
        let unsubscribe = CommandUnsubscribe {
            consumer_id: 1,
            ..Default::default()
        };
        client.ask(unsubscribe).await.unwrap();
        sleep(WHILE).await;
        assert_same(&server.backlog().await, &sent);

        restore::finish(&server.store()).await.unwrap();
        server.restart().await;
        sleep(2 * WHILE).await;
        assert_eq!(server.store().list_all("/ledgers/").await, Ok(Vec::new()));
    });
}

#[test]
fn a_topic_that_is_deleted_meanwhile_stays_on_the_disk() {
    guards_against("an_old_backup_deletes", small_ledgers, async |server| {
        server.backlog().await;
        let sent = server.add(10).await;
        let backup = server.back_up().await;
        server.go_back_to(&backup).await;
        // The cursor ledger that this opens leaves a tombstone.
        server.ack_through(&sent[9]).await;
        server.broker().unload_topic(topic()).await.unwrap();
        server.broker().delete_topic(topic(), true).await.unwrap();
        sleep(WHILE).await;
        for left in ["/tombstones/", "/logs/graves/"] {
            assert_ne!(
                server.store().list_all(left).await,
                Ok(Vec::new()),
                "{left}"
            );
        }
        server.go_back_to(&backup).await;
        assert_same(&server.backlog().await, &sent);
    });
}

#[test]
fn a_topic_starts_after_the_ledgers_that_were_trimmed_since() {
    guards_against("a_restore_leaves_the_logs", small_ledgers, async |server| {
        server.backlog().await;
        let sent = server.add(14).await;
        let backup = server.back_up().await;
        server.ack_through(&sent[8]).await;
        server.broker().unload_topic(topic()).await.unwrap();
        sleep(WHILE).await;

        server.go_back_to(&backup).await;
        let dropped = judged(&server.store(), Fate::Dropped).await;
        assert_eq!(dropped, ledgers(&sent[..8]));
        let later = server.add(1).await;
        assert_same(&server.backlog().await, &[&sent[8..], &later].concat());
    });
}

#[test]
fn a_new_subscription_does_not_inherit_the_acks_of_a_forgotten_one() {
    guards_against(
        "a_restore_leaves_the_logs",
        |_| {},
        async |server| {
            let named = |name: &str| CommandSubscribe {
                subscription: name.into(),
                ..subscription(1, SubType::Exclusive)
            };
            server.backlog().await;
            let sent = server.add(5).await;
            server.ack_through(&sent[0]).await;
            let backup = server.back_up().await;
            let mut client = server.connect().await;
            client.consume(named("forgotten"), 0).await;
            client.ack(AckType::Cumulative, &sent[4], &[]).await;
            // Cut off from its store, the server leaves the cursor ledger as a crash would.
            server.metadata.cut(true);
            server.go_back_to(&backup).await;

            server.backlog_of(named("new")).await;
            let crashed = server.back_up().await;
            server.metadata.cut(true);
            server.go_back_to(&crashed).await;
            assert_same(&server.backlog_of(named("new")).await, &sent);
        },
    );
}

#[test]
fn schema_versions_epochs_and_transaction_ids_are_not_given_out_again() {
    guards_against(
        "a_restore_leaves_the_floor",
        |_| {},
        async |server| {
            let take_over = async |server: &Server| {
                let exclusive = CommandProducer {
                    producer_access_mode: Some(ProducerAccessMode::ExclusiveWithFencing.into()),
                    ..producer(1)
                };
                match server.connect().await.ask(exclusive).await {
                    Ok(Command::ProducerSuccess(success)) => success.topic_epoch.unwrap(),
                    other => panic!("{other:?}"),
                }
            };
            let draw = async |server: &Server, field| {
                let mut client = server.connect().await;
                let txn = client.begin().await;
                client.commit(txn).await;
                let (epoch, version) = (take_over(server).await, upload(server, field).await);
                (txn, [txn.sequence, epoch, version])
            };
            draw(server, "a").await;
            server.restart().await;
            server.stop().await;
            let backup = server.back_up().await;
            server.start().await;
            let mut last = draw(server, "b").await;
            for field in ["c", "d"] {
                server.go_back_to(&backup).await;
                let next = draw(server, field).await;
                assert!(next.1.iter().zip(last.1).all(|(next, last)| *next > last));
                // Nobody knows what became of it.
                let repeated = ending(last.0, TxnAction::Commit);
                let answer = server.connect().await.coordinate(repeated).await;
                assert_eq!(answer, Err(ServerError::TransactionNotFound));
                last = next;
            }

            let (broker, version) = (server.broker(), last.1[2]);
            assert_eq!(upload(server, "e").await, version + 1);
            let versions = broker.schema_versions(topic()).await.unwrap();
            let numbers = Vec::from_iter(versions.iter().map(|it| it.0));
            assert_eq!(numbers, [0, version, version + 1]);
            assert_eq!(broker.schemas(topic()).await.unwrap().len(), 3);
            broker.delete_schemas(topic(), false).await.unwrap();
            let left = server.store().list_all("/schema-versions/").await;
            assert_eq!(left, Ok(Vec::new()));
            assert_eq!(upload(server, "f").await, version + 3);
        },
    );
}

#[test]
fn offsets_that_were_aborted_after_the_backup_are_not_void_when_used_again() {
    guards_against(
        "a_journal_speaks_for_lost_offsets",
        |it| it.log.rollover_entries = 20,
        async |server| {
            server.backlog().await;
            let mut sent = server.add(18).await;
            let mut client = server.connect().await;
            // It has the journal's ledger opened, which then goes on beyond the backup.
            let first = client.begin_on_topic().await;
            client.publish([]).await;
            client.send_in(first, &plain()).await.unwrap();
            client.abort(first).await;
            let backup = server.back_up().await;
            sent.extend(client.publish([plain()]).await);
            let txn = client.begin_on_topic().await;
            client.send_in(txn, &plain()).await.unwrap();
            client.abort(txn).await;
            sleep(SECOND).await;

            server.go_back_to(&backup).await;
            sent.extend(server.add(2).await);
            server.restart().await;
            assert_same(&server.backlog().await, &sent);
        },
    );
}

#[test]
fn a_compacted_view_that_was_replaced_since_does_not_keep_its_topic_from_loading() {
    guards_against(
        "a_restore_leaves_the_logs",
        |_| {},
        async |server| {
            let publish = async |server: &Server, text| {
                compacting::publish(&mut server.connect().await, [compacting::single(text)]).await
            };
            server.backlog().await;
            publish(server, "a=1").await;
            compacting::compact(server).await;
            let backup = server.back_up().await;
            publish(server, "a=2").await;
            compacting::compact(server).await;
            sleep(WHILE).await;

            server.go_back_to(&backup).await;
            let seen = compacting::read_all(server).await;
            assert_eq!(compacting::texts(&seen), ["a=1", "a=2"]);
            compacting::compact(server).await;
            let seen = compacting::read_all(server).await;
            assert_eq!(compacting::texts(&seen), ["a=2"]);
        },
    );
}

#[test]
fn a_delay_index_does_not_speak_for_offsets_that_are_used_again() {
    let configure = |options: &mut Options| {
        options.broker.delayed_in_memory = 4;
        options.log.rollover_entries = 8;
    };
    guards_against("a_restore_leaves_the_logs", configure, async |server| {
        let delayed = MessageMetadata {
            deliver_at_time: Some(time::wall_ms() as i64 + 86_400_000),
            ..plain()
        };
        let mut client = server.connect().await;
        client.consume(subscription(1, SubType::Shared), 100).await;
        client.publish(vec![delayed.clone(); 8]).await;
        sleep(3 * SECOND).await;
        let backup = server.back_up().await;
        client.publish(vec![delayed; 8]).await;
        sleep(3 * SECOND).await;

        server.go_back_to(&backup).await;
        let at_once = server.add(8).await;
        assert_same(&server.backlog().await, &at_once);
    });
}

#[test]
fn an_upload_that_the_backup_saw_unfinished_keeps_its_objects() {
    let objects = std::cell::RefCell::new(SimulatedStore::new());
    let configure = |options: &mut Options| {
        objects.replace(SimulatedStore::new());
        options.offloading = Some(objects.borrow().offloading());
        options.log.rollover_entries = 4;
        options.broker.offload.threshold_bytes = Some(0);
        options.broker.offload.deletion_lag = Some(Duration::ZERO);
    };
    guards_against("a_restore_leaves_the_logs", configure, async |server| {
        server.backlog().await;
        server.add(4).await;
        let backup = loop {
            let backup = server.back_up().await;
            if (backup.rows.iter()).any(|(key, _)| key.starts_with("/logs/objects/")) {
                break backup;
            }
        };
        sleep(5 * SECOND).await;
        let only_copy = objects.borrow().names();
        assert!(!only_copy.is_empty());

        server.go_back_to(&backup).await;
        restore::finish(&server.store()).await.unwrap();
        server.restart().await;
        sleep(WHILE).await;
        assert_eq!(objects.borrow().names(), only_copy);
    });
}

#[test]
fn a_ledger_that_was_offloaded_since_is_a_hole_that_a_subscription_can_be_reset_past() {
    crate::offload::offloading(async |server, objects| {
        server.backlog().await;
        let mut sent = server.add(10).await;
        sleep(3 * SECOND).await;
        objects.go_down(10 * SECOND);
        sent.extend(server.add(12).await);
        let backup = server.back_up().await;
        sleep(WHILE).await;

        server.go_back_to(&backup).await;
        let holes = judged(&server.store(), Fate::Hole).await;
        assert_eq!(holes, ledgers(&sent[10..20]));
        let mut client = server.connect().await;
        client
            .consume(subscription(1, SubType::Exclusive), 10)
            .await;
        assert_same(&ids(&client.messages().await), &sent[..10]);
        let seek = CommandSeek {
            consumer_id: 1,
            message_id: Some(sent[20].clone()),
            ..Default::default()
        };
        client.tell(seek).await;
        sleep(SECOND).await;
        sent.extend(server.add(1).await);
        assert_same(&server.backlog().await, &sent[20..]);
    });
}

#[test]
fn only_an_empty_store_is_filled_and_no_server_starts_on_half_a_backup() {
    scenario(async |server| {
        server.backlog().await;
        let sent = server.add(3).await;
        let backup = server.back_up().await;
        let refusal = backup.load(&server.store()).await.unwrap_err();
        assert!(refusal.to_string().contains("not empty"), "{refusal}");
        server.stop().await;

        // The attempt that crashed had another backup, with keys that this one lacks.
        server.metadata = Simulated::new();
        let store = server.store();
        let mut crashed = Loader::begin(&store, backup.origin).await.unwrap().unwrap();
        for number in 0..200 {
            let key = format!("/stray/{number}");
            crashed.put(key, Bytes::new()).await.unwrap();
        }
        let joined = geminga_bookie::cluster_id(&store, "standalone").await;
        assert!(joined.unwrap_err().to_string().contains("partly restored"));
        for _ in 0..2 {
            backup.load(&store).await.unwrap();
        }
        let late = (crashed.put("/cluster".into(), Bytes::new()).await).and(crashed.finish().await);
        assert!(matches!(late, Err(RestoreError::Overtaken)), "{late:?}");
        assert_eq!(store.list_all("/stray/").await, Ok(Vec::new()));
        server.start().await;
        assert_same(&server.backlog().await, &sent);

        let future = Origin {
            id: 1,
            taken_ms: time::wall_ms() + 3_600_000,
            was_running: false,
        };
        let refusal = Loader::begin(&Simulated::new().metadata(), future).await;
        assert!(refusal.err().unwrap().to_string().contains("clock"));
    });
}
