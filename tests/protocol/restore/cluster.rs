//! A cluster whose ledgers have moved between bookies since the backup.

use std::collections::BTreeMap;

use geminga::config::Roles;
use geminga::node::{self, Store};
use geminga_coord::simulated::Faults;
use geminga_ledger_client::{Config, LedgerRecord, Quorum};
use geminga_netproto::client::{
    self, ClientConfig, ConsumerOptions, MessageId, Outgoing, Producer, ProducerOptions, Start,
};
use geminga_shard::Shards;
use geminga_shard::sim::{self, Host, Process};

use super::*;
use crate::nodes::node_options;

/// Node 0 is the broker, and the others are bookies.
struct Cluster {
    store: Simulated,
    quorum: Quorum,
    hosts: Vec<Host>,
    running: BTreeMap<usize, Process>,
}

impl Cluster {
    /// With the bookies 1 to 3 of six.
    async fn start(quorum: &str) -> Self {
        let mut cluster = Self {
            store: Simulated::new(),
            quorum: quorum.to_owned().try_into().unwrap(),
            hosts: (0..=6).map(|it| Host::new(&format!("node{it}"))).collect(),
            running: BTreeMap::new(),
        };
        cluster.run(0..=3).await;
        let client = connect();
        let consumer = client.subscribe(TOPIC, ConsumerOptions::new("keeps")).await;
        consumer.unwrap().close().await.unwrap();
        cluster
    }

    fn spawn(&mut self, nodes: impl IntoIterator<Item = usize>) {
        for index in nodes {
            let roles = Roles {
                broker: index == 0,
                bookie: index > 0,
                coord: false,
                proxy: false,
            };
            let host = self.hosts[index];
            let mut options = node_options("test", &format!("node{index}"), host, roles);
            options.ledgers = Config::new(self.quorum);
            options.repair.delay_seconds = 20;
            let (process, store) = (host.start(), Store::At(self.metadata()));
            process.spawn(async move {
                let node = node::start(Shards::simulated(1), options, store).await;
                panic!("{}", node.unwrap().failed().await);
            });
            self.running.insert(index, process);
        }
    }

    async fn run(&mut self, nodes: impl IntoIterator<Item = usize>) {
        self.spawn(nodes);
        let began = time::now();
        while self.serving().await < self.running.len() {
            assert!(began.elapsed() < 60 * SECOND, "the nodes do not start");
            sleep(SECOND / 2).await;
        }
        sleep(SECOND).await;
    }

    async fn serving(&self) -> usize {
        self.metadata().list_all("/members/").await.unwrap().len()
    }

    fn metadata(&self) -> Metadata {
        self.store.metadata()
    }

    fn kill(&mut self, node: usize) {
        self.running.remove(&node).unwrap().kill();
    }

    async fn go_back_to(&mut self, backup: &Backup) {
        while let Some((_, process)) = self.running.pop_first() {
            process.kill();
        }
        sleep(SECOND).await;
        self.store = backup.restored().await;
    }

    async fn record(&self, id: MessageId) -> LedgerRecord {
        let ledger = geminga_log::LedgerId(id.ledger as u64);
        let found = LedgerRecord::fetch(&self.metadata(), ledger).await;
        found.unwrap().unwrap().0
    }

    async fn await_repair(&self, id: MessageId) {
        let began = time::now();
        while !self.record(id).await.doubtful().is_empty() {
            assert!(began.elapsed() < 60 * SECOND, "it is not repaired");
            sleep(SECOND).await;
        }
    }
}

fn connect() -> client::Client {
    client::Client::new("pulsar://node0:6650", ClientConfig::default()).unwrap()
}

async fn open_producer(client: &client::Client) -> Producer {
    let opened = client.producer(TOPIC, ProducerOptions::default()).await;
    opened.unwrap()
}

async fn publish(producer: &Producer, sent: &mut Vec<MessageId>) {
    for _ in 0..7 {
        let receipt = producer.publish(&Outgoing::new("body")).await;
        sent.push(receipt.unwrap().id);
    }
}

async fn read_all() -> Vec<MessageId> {
    let client = connect();
    let reader = client.subscribe(TOPIC, ConsumerOptions::reader(Start::Earliest));
    let (reader, mut read) = (reader.await.unwrap(), Vec::new());
    while let Ok(message) = time::timeout(5 * SECOND, reader.receive()).await {
        read.push(message.unwrap().id);
    }
    read
}

/// The backup's open ledger goes on at the bookies 4 to 6. Returns what it was given.
async fn leave_the_ensemble(cluster: &mut Cluster) -> (Backup, Vec<MessageId>) {
    let (client, mut sent) = (connect(), Vec::new());
    let producer = open_producer(&client).await;
    publish(&producer, &mut sent).await;
    let backup = Backup::of(&cluster.metadata()).await;
    cluster.run(4..=6).await;
    (1..=3).for_each(|bookie| cluster.kill(bookie));
    publish(&producer, &mut sent).await;
    assert!(sent.iter().all(|it| it.ledger == sent[0].ledger));
    cluster.go_back_to(&backup).await;
    (backup, sent)
}

async fn follow_an_open_ledger(quorum: &str) {
    let mut cluster = Cluster::start(quorum).await;
    let (_, sent) = leave_the_ensemble(&mut cluster).await;
    cluster.run(0..=6).await;
    assert_eq!(read_all().await, sent, "the ledger was cut short");
    cluster.await_repair(sent[0]).await;
    (1..=5).for_each(|bookie| cluster.kill(bookie));
    cluster.kill(0);
    cluster.spawn([0]);
    sleep(5 * SECOND).await;
    assert_eq!(read_all().await, sent);
}

#[test]
fn an_open_ledger_is_followed_to_bookies_that_the_backup_does_not_know() {
    for seed in sim::seeds(1) {
        for quorum in ["3/3/2", "3/2/2"] {
            sim::run(seed, follow_an_open_ledger(quorum));
        }
    }
}

#[test]
#[should_panic(expected = "cut short")]
fn recovery_from_the_backups_ensemble_would_lose_messages() {
    let simulation = Simulation::new(1).plant("a_restore_trusts_the_last_ensemble");
    simulation.run(follow_an_open_ledger("3/3/2"));
}

#[test]
fn mending_outlives_its_node_and_unknown_outcomes() {
    for seed in sim::seeds(2) {
        sim::run(seed, async {
            let mut cluster = Cluster::start("3/3/2").await;
            let (_, sent) = leave_the_ensemble(&mut cluster).await;
            cluster.store.set_faults(Faults {
                unknown_percent: 20,
                ..Faults::default()
            });
            cluster.spawn(0..=6);
            while stage(&cluster.metadata()).await == Stage::Reporting {}
            sleep(Duration::from_micros(random::below(4000))).await;
            (0..=6).for_each(|node| cluster.kill(node));
            assert_eq!(stage(&cluster.metadata()).await, Stage::Mending);
            cluster.run(0..=6).await;
            assert_eq!(read_all().await, sent);
        });
    }
}

#[test]
fn a_bookie_that_comes_too_late_says_what_the_ledger_lacks_and_keeps_it() {
    sim::run(1, async {
        let mut cluster = Cluster::start("3/3/2").await;
        let (backup, sent) = leave_the_ensemble(&mut cluster).await;
        cluster.run(0..=3).await;
        assert_eq!(read_all().await, sent[..7]);
        restore::finish(&cluster.metadata()).await.unwrap();
        cluster.run([4]).await;
        let longer = found(&cluster.metadata(), Difference::Beyond).await;
        assert_eq!(longer, [sent[0].ledger as u64].into());
        // Repair takes its copy for a surplus one.
        sleep(20 * SECOND).await;
        cluster.go_back_to(&backup).await;
        cluster.run(0..=4).await;
        assert_eq!(read_all().await, sent);
    });
}

#[test]
fn a_backup_of_a_running_cluster_is_not_trusted_although_no_ledger_differs() {
    sim::run(1, async {
        let mut cluster = Cluster::start("3/3/2").await;
        let backup = Backup::of(&cluster.metadata()).await;
        cluster.go_back_to(&backup).await;
        cluster.run(0..=3).await;
        let (restore, _) = Restore::fetch(&cluster.metadata()).await.unwrap().unwrap();
        assert_eq!((restore.stage, restore.unclosed), (Stage::Suspended, 0));
    });
}

#[test]
fn nothing_is_served_without_a_bookie_until_an_operator_proceeds() {
    sim::run(1, async {
        let mut cluster = Cluster::start("3/3/2").await;
        let (client, mut sent) = (connect(), Vec::new());
        publish(&open_producer(&client).await, &mut sent).await;
        sleep(SECOND).await;
        let backup = Backup::of(&cluster.metadata()).await;
        cluster.go_back_to(&backup).await;
        let refusal = restore::proceed(&cluster.metadata()).await.unwrap_err();
        assert!(refusal.to_string().contains("no bookie has"), "{refusal}");

        cluster.spawn([0, 1, 4, 5]);
        sleep(60 * SECOND).await;
        assert_eq!(cluster.serving().await, 0);
        assert!(restore::finish(&cluster.metadata()).await.is_err());
        let left = restore::proceed(&cluster.metadata()).await.unwrap().awaited;
        let addresses = BTreeSet::from_iter(left.values().map(String::as_str));
        assert_eq!(addresses, ["node2:3181", "node3:3181"].into());
        cluster.run([]).await;
        assert_eq!(read_all().await, sent);
        cluster.await_repair(sent[0]).await;
        assert_eq!(cluster.record(sent[0]).await.bookies().len(), 3);
    });
}

#[test]
fn a_closed_ledger_is_found_where_repair_has_moved_it() {
    sim::run(1, async {
        let mut cluster = Cluster::start("1/1/1").await;
        let (client, mut sent) = (connect(), Vec::new());
        publish(&open_producer(&client).await, &mut sent).await;
        cluster.kill(0);
        cluster.run([0]).await;
        assert_eq!(read_all().await, sent);
        let (backup, before) = (
            Backup::of(&cluster.metadata()).await,
            cluster.record(sent[0]).await,
        );
        let roster = geminga_ledger_client::Roster::new(cluster.metadata());
        geminga_shard::spawn(roster.clone().follow(Default::default()));
        roster.loaded().await;
        let holder = before.fragments[0].ensemble[0];
        roster.decommission(holder, cluster.quorum).await.unwrap();
        sleep(15 * SECOND).await;

        cluster.go_back_to(&backup).await;
        cluster.run(0..=3).await;
        let gathered = judged(&cluster.metadata(), Fate::Gathered).await;
        assert_eq!(gathered, [sent[0].ledger as u64].into());
        assert_eq!(read_all().await, sent);
    });
}
