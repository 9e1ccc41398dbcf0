//! Clients that go as fast as they are let, and measuring them.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use geminga_netproto::client::{
    Client, ClientConfig, ClientError, ConsumerOptions, Outgoing, ProducerOptions, Start, SubType,
};
use geminga_shard::{sim, spawn, time};
use serde_json::{Value, json};

pub async fn seconds(count: f64) {
    time::sleep(Duration::from_secs_f64(count)).await;
}

pub fn publish_rate(messages: i64, bytes: i64) -> Value {
    json!({ "publishThrottlingRateInMsg": messages, "publishThrottlingRateInByte": bytes })
}

pub fn dispatch_rate(messages: i64, bytes: i64) -> Value {
    json!({ "dispatchThrottlingRateInMsg": messages, "dispatchThrottlingRateInByte": bytes })
}

/// The broker does not look inside a batch, so the body need not be one.
pub fn entry(messages: u32, bytes: usize) -> Outgoing {
    Outgoing {
        batch_size: Some(messages),
        ..Outgoing::new(vec![0; bytes])
    }
}

pub fn from_earliest(subscription: &str, kind: SubType) -> ConsumerOptions {
    ConsumerOptions {
        kind,
        start: Start::Earliest,
        permits: 1 << 20,
        ..ConsumerOptions::new(subscription)
    }
}

/// Counts a client's entries. The client stops once this is dropped.
pub struct Flow(Rc<Cell<u64>>);

/// Where clients connect, each on a connection of its own.
#[derive(Clone)]
pub struct Site(pub String);

impl Site {
    pub fn standalone() -> Self {
        Self(format!("pulsar://{}:6650", sim::Host::current().ip()))
    }

    pub fn client(&self) -> Client {
        Client::new(&self.0, ClientConfig::default()).unwrap()
    }

    /// `work` is given a function that counts an entry and says whether to go on.
    fn keep_at(
        &self,
        work: impl AsyncFn(&Client, &dyn Fn() -> bool) -> Result<(), ClientError> + 'static,
    ) -> Flow {
        let (flow, site) = (Flow(Rc::default()), self.clone());
        let entries = Rc::downgrade(&flow.0);
        spawn(async move {
            let count = || entries.upgrade().map(|it| it.update(|n| n + 1)).is_some();
            while entries.strong_count() > 0 {
                let client = site.client();
                let _ = work(&client, &count).await;
                client.close().await;
                seconds(0.1).await;
            }
        });
        flow
    }

    /// With `window` sends under way, and `pause` seconds after each receipt.
    pub fn produce(&self, topic: &str, entry: Outgoing, window: usize, pause: f64) -> Flow {
        let topic = topic.to_owned();
        self.keep_at(async move |client, count| {
            let producer = client.producer(&topic, ProducerOptions::default()).await?;
            loop {
                while producer.outstanding() < window {
                    producer.send(&entry)?;
                }
                producer.receipt().await?;
                if !count() {
                    return Ok(());
                }
                seconds(pause).await;
            }
        })
    }

    pub fn flood(&self, topic: &str, entry: Outgoing) -> Flow {
        self.produce(topic, entry, 30, 0.0)
    }

    pub fn drain(&self, topic: &str, options: ConsumerOptions) -> Flow {
        let topic = topic.to_owned();
        self.keep_at(async move |client, count| {
            let consumer = client.subscribe(&topic, options.clone()).await?;
            while count() {
                consumer.ack([consumer.delivery().await?.id])?;
            }
            Ok(())
        })
    }

    pub async fn fill(&self, topic: &str, entry: &Outgoing, entries: usize) {
        let client = self.client();
        let producer = client.producer(topic, ProducerOptions::default());
        let producer = producer.await.unwrap();
        for _ in 0..entries {
            if !producer.has_room() {
                producer.receipt().await.unwrap();
            }
            producer.send(entry).unwrap();
        }
        while producer.outstanding() > 0 {
            producer.receipt().await.unwrap();
        }
        client.close().await;
    }
}

/// Entries a second, after a moment in which to connect.
pub async fn measure<const N: usize>(flows: [&Flow; N], time: f64) -> [f64; N] {
    seconds(0.3).await;
    let before = flows.map(|flow| flow.0.get());
    seconds(time).await;
    std::array::from_fn(|index| (flows[index].0.get() - before[index]) as f64 / time)
}

/// Within 10%.
#[track_caller]
pub fn assert_near<const N: usize>(measured: [f64; N], expected: [f64; N]) {
    let is_near = |(measured, expected): (&f64, f64)| (measured / expected - 1.0).abs() <= 0.1;
    assert!(
        measured.iter().zip(expected).all(is_near),
        "{measured:?}, not {expected:?}"
    );
}
