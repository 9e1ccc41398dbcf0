//! Clients that publish and consume in the background, through whichever broker answers, and the
//! check of all that they were promised.

use std::collections::{BTreeSet, VecDeque};
use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::JoinHandle;
use std::time::Duration;

use futures::future::{join, join_all, select};
use geminga_netproto::client::{
    Client, ClientError, ConsumerOptions, MessageId, ProducerOptions, ServerError,
};
use geminga_shard::sync::Stop;
use geminga_shard::time::sleep;

use super::nodes::Cluster;
use crate::support::history::{History, Shape, Subscription};
use crate::support::{Server, client, eventually, patiently, run};

/// Reads nothing until the end, and so keeps every message.
const AUDIT: &str = "audit";
const TAIL: &str = "tail";

const SHAPE: Shape = Shape {
    batch_size: None,
    message_bytes: 500,
};

/// Sends in flight, and the pause after each receipt that leaves the nodes most of the processor.
const WINDOW: usize = 8;
const PAUSE: Duration = Duration::from_millis(3);

#[derive(Default)]
struct Record {
    history: History,
    tail: Subscription,
    /// Of the messages that got a receipt.
    ledgers: BTreeSet<i64>,
    /// Of the messages that the consumer got, and acknowledged with a receipt.
    consumed_ledger: Option<i64>,
    failures: Vec<ClientError>,
}

struct Flow {
    topic: String,
    record: Mutex<Record>,
}

pub struct Traffic {
    flows: Arc<[Flow]>,
    stop: Stop,
    thread: Option<JoinHandle<()>>,
}

impl Traffic {
    /// Returns once it flows.
    pub fn start(cluster: &Cluster, topics: &[&str]) -> Self {
        let urls = cluster.brokers().map(|node| node.url()).collect();
        Self::through(urls, cluster, topics)
    }

    pub fn through(urls: Vec<String>, cluster: &Cluster, topics: &[&str]) -> Self {
        let flow = |&topic: &&str| Flow {
            topic: topic.to_owned(),
            record: Mutex::default(),
        };
        let flows: Arc<[Flow]> = topics.iter().map(flow).collect();
        run(async {
            let client = cluster.broker().client();
            for (topic, name) in topics.iter().flat_map(|it| [(it, AUDIT), (it, TAIL)]) {
                let consumer = client.subscribe(topic, ConsumerOptions::new(name)).await;
                consumer.unwrap().close().await.unwrap();
            }
            client.close().await;
        });
        let (theirs, stop) = (flows.clone(), Stop::new());
        let stopped = stop.wait();
        let thread = std::thread::spawn(move || {
            let flowing = join_all(theirs.iter().map(|flow| flow.run(&urls)));
            run(async { drop(select(stopped, flowing).await) });
        });
        let traffic = Self {
            flows,
            stop,
            thread: Some(thread),
        };
        traffic.rolls_over();
        traffic
    }

    /// Waits until each topic has begun three more ledgers, and its consumer has reached them. So at
    /// least one was opened, filled and closed from now on.
    #[track_caller]
    pub fn rolls_over(&self) {
        let counts: Vec<_> = self
            .flows
            .iter()
            .map(|it| it.record().ledgers.len())
            .collect();
        for (flow, count) in self.flows.iter().zip(counts) {
            eventually(|| {
                assert!(
                    !self.thread.as_ref().unwrap().is_finished(),
                    "a client's check failed"
                );
                let record = flow.record();
                match record.ledgers.iter().nth(count + 2) {
                    Some(&ledger) if record.consumed_ledger >= Some(ledger) => Ok(()),
                    _ => Err(format!(
                        "{} is stuck: {:?}",
                        flow.topic,
                        record.failures.last()
                    )),
                }
            });
        }
    }

    /// All that has gone wrong for a producer or a consumer.
    pub fn failures(&self) -> Vec<ClientError> {
        self.flows
            .iter()
            .flat_map(|flow| flow.record().failures.clone())
            .collect()
    }

    /// Ends the clients, whose last sends may or may not be stored.
    pub fn stop(&mut self) {
        self.stop.stop();
        if let Some(thread) = self.thread.take() {
            thread.join().expect("the clients' checks hold");
        }
    }

    /// Ends the clients and reads every topic from its start. Returns the ids of all the messages.
    pub fn check(&mut self, broker: &Server) -> Vec<MessageId> {
        self.stop();
        run(async {
            let (client, mut ids) = (broker.client(), Vec::new());
            for flow in self.flows.iter() {
                flow.check(&client).await;
                ids.extend(flow.record().history.ids());
            }
            client.close().await;
            ids
        })
    }
}

impl Drop for Traffic {
    fn drop(&mut self) {
        self.stop.stop();
    }
}

impl Flow {
    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().expect("the clients' checks hold")
    }

    async fn run(&self, urls: &[String]) {
        join(
            self.insist(urls, async |client| self.publish(client).await),
            self.insist(urls, async |client| self.consume(client).await),
        )
        .await;
    }

    /// After each failure it starts again through the next broker, as a stock client does.
    async fn insist(
        &self,
        urls: &[String],
        work: impl AsyncFn(&Client) -> Result<Infallible, ClientError>,
    ) {
        for url in urls.iter().cycle() {
            let client = client(url);
            let Err(failure) = work(&client).await;
            self.record().failures.push(failure);
            client.close().await;
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn publish(&self, client: &Client) -> Result<Infallible, ClientError> {
        let producer = client
            .producer(&self.topic, ProducerOptions::default())
            .await?;
        let mut unconfirmed = VecDeque::new();
        loop {
            while unconfirmed.len() < WINDOW {
                let (number, entry) = self.record().history.send(SHAPE);
                if let Err(failure) = producer.send(&entry) {
                    // Receipts that came before the failure are promises all the same.
                    if unconfirmed.is_empty() {
                        return Err(failure);
                    }
                    break;
                }
                unconfirmed.push_back(number);
            }
            let id = producer.receipt().await?.id;
            self.record()
                .history
                .stored_as(unconfirmed.pop_front().unwrap(), id);
            self.record().ledgers.insert(id.ledger);
            sleep(PAUSE).await;
        }
    }

    async fn consume(&self, client: &Client) -> Result<Infallible, ClientError> {
        let consumer = client
            .subscribe(&self.topic, ConsumerOptions::new(TAIL))
            .await?;
        let mut last = self.record().tail.confirmed.through;
        loop {
            let message = consumer.receive().await?;
            let place = Some(self.record().history.delivered(&message));
            assert!(
                place > last,
                "{}: {place:?} came after {last:?}",
                self.topic
            );
            last = place;
            if message.id.entry % 10 == 0 {
                let sent = self.record().tail.sent.through.max(place);
                self.record().tail.sent.through = sent;
                consumer.ack_cumulative_with_receipt(&message).await?;
                self.record().tail.confirmed.through = place;
                self.record().consumed_ledger = Some(message.id.ledger);
            }
        }
    }

    async fn check(&self, client: &Client) {
        let producer = client.producer(&self.topic, ProducerOptions::default());
        let (last, entry) = self.record().history.send(SHAPE);
        let receipt = producer.await.unwrap().publish(&entry).await.unwrap();
        self.record().history.stored_as(last, receipt.id);
        for name in [AUDIT, TAIL] {
            // The broker may not have noticed yet that the last consumer is gone.
            let options = ConsumerOptions::new(name);
            let subscribing = async {
                loop {
                    match client.subscribe(&self.topic, options.clone()).await {
                        Err(error) if error.code() == Some(ServerError::ConsumerBusy) => {
                            sleep(PAUSE).await
                        }
                        other => return other.unwrap(),
                    }
                }
            };
            let consumer = patiently("the subscription", subscribing).await;
            let mut places = Vec::new();
            while places.last() != Some(&(last, 0)) {
                let message = patiently(&self.topic, consumer.receive()).await.unwrap();
                places.push(self.record().history.delivered(&message));
            }
            let (record, untouched) = (self.record(), Subscription::default());
            let acks = if name == TAIL {
                &record.tail
            } else {
                &untouched
            };
            record
                .history
                .check_backlog(&format!("{name} of {}", self.topic), acks, &places);
        }
    }
}
