//! Very many topics, each with a subscription and a message: creating them, and checking a sample.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use geminga_netproto::client::{Client, ClientConfig, ConsumerOptions, Outgoing, Start};
use geminga_remote::Access;
use geminga_shard::{Shards, random, time};
use indicatif::{HumanCount, ProgressBar};
use serde::Serialize;

use crate::latency::{Latencies, Percentiles};
use crate::on_first_shard;

const SUBSCRIPTION: &str = "fleet";

/// A message that is there comes at once.
const DELIVERY_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Step {
    /// Give each topic a subscription and one message for it, and leave it idle
    Create,
    /// On topics picked at random, receive that message, then publish and consume another
    Check,
}

#[derive(clap::Args)]
pub struct Args {
    step: Step,
    /// The broker's service URL: pulsar://HOST:PORT, or pulsar+ssl://HOST:PORT for TLS
    #[arg(long, default_value = "pulsar://127.0.0.1:6650")]
    url: String,
    /// The stem of the names NAME-0, NAME-1...
    #[arg(long, value_name = "NAME", default_value = "fleet")]
    topic: String,
    /// How many topics
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=100_000_000))]
    topics: u64,
    /// How many of them a check picks [default: 1000]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1_000_000))]
    sample: Option<u64>,
    /// Topics to work on at a time
    #[arg(long, value_name = "N", default_value = "256", value_parser = clap::value_parser!(u16).range(1..=5000))]
    at_once: u16,
    #[command(flatten)]
    access: Access,
}

#[derive(Serialize)]
pub struct Report {
    step: Step,
    topics: u64,
    seconds: f64,
    topics_per_second: f64,
    /// Of all that is done on one topic.
    latency: Option<Percentiles>,
}

pub fn run(args: Args, shards: &Shards) -> anyhow::Result<Report> {
    ensure!(
        args.step == Step::Check || args.sample.is_none(),
        "--sample is for a check"
    );
    let config = args.access.open([&args.url])?.client_config();
    on_first_shard(shards, || work(args, config))
}

async fn work(args: Args, config: ClientConfig) -> anyhow::Result<Report> {
    let (topics, numbers): (_, Box<dyn Iterator<Item = u64>>) = match args.step {
        Step::Create => (args.topics, Box::new(0..args.topics)),
        Step::Check => {
            let count = args.sample.unwrap_or(1000).min(args.topics);
            (count, Box::new(sample(count, args.topics).into_iter()))
        }
    };
    let client = Client::new(&args.url, config)?;
    let (bar, latencies) = (ProgressBar::new(topics), RefCell::<Latencies>::default());
    let visit = async |number| {
        let (topic, began) = (format!("{}-{number}", args.topic), time::now());
        match args.step {
            Step::Create => create(&client, &topic).await,
            Step::Check => check(&client, &topic).await,
        }
        .with_context(|| format!("topic {topic:?} failed"))?;
        latencies.borrow_mut().record(began.elapsed(), 1);
        bar.inc(1);
        anyhow::Ok(())
    };
    let began = time::now();
    let visits = stream::iter(numbers).map(Ok);
    let outcome = (visits.try_for_each_concurrent(usize::from(args.at_once), &visit)).await;
    bar.finish_and_clear();
    let seconds = began.elapsed().as_secs_f64();
    outcome.map(|()| Report {
        step: args.step,
        topics,
        seconds,
        topics_per_second: topics as f64 / seconds,
        latency: latencies.borrow().percentiles(),
    })
}

/// `count` different numbers below `limit`, by Floyd's method.
fn sample(count: u64, limit: u64) -> BTreeSet<u64> {
    let mut picked = BTreeSet::new();
    for highest in limit - count..limit {
        if !picked.insert(random::below(highest + 1)) {
            picked.insert(highest);
        }
    }
    picked
}

/// A subscription that the broker has lost would begin anew after the message, and fail a check.
fn subscription(permits: u32) -> ConsumerOptions {
    ConsumerOptions {
        start: Start::Latest,
        permits,
        ..ConsumerOptions::new(SUBSCRIPTION)
    }
}

async fn create(client: &Client, topic: &str) -> anyhow::Result<()> {
    let consumer = client.subscribe(topic, subscription(0)).await?;
    consumer.close().await?;
    publish(client, topic, topic).await
}

async fn publish(client: &Client, topic: &str, text: &str) -> anyhow::Result<()> {
    let producer = client.producer(topic, Default::default()).await?;
    producer.publish(&Outgoing::new(text.to_owned())).await?;
    Ok(producer.close().await?)
}

/// The first message stays unacknowledged, so that a check can be repeated.
async fn check(client: &Client, topic: &str) -> anyhow::Result<()> {
    let consumer = client.subscribe(topic, subscription(16)).await?;
    let receive = async || {
        let received = time::timeout(DELIVERY_PATIENCE, consumer.receive()).await;
        anyhow::Ok(received.context("its message did not arrive")??)
    };
    let first = receive().await?;
    ensure!(first.payload == topic, "its first message is another");
    let news = format!("{:016x}", random::u64());
    publish(client, topic, &news).await?;
    loop {
        // An interrupted check may have left one behind.
        let next = receive().await?;
        consumer.ack_with_receipt([&next]).await?;
        if next.payload == news {
            return Ok(consumer.close().await?);
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let done = match self.step {
            Step::Create => "Created",
            Step::Check => "Checked",
        };
        writeln!(
            f,
            "{done} {} topics in {:.2} s: {} a second",
            HumanCount(self.topics),
            self.seconds,
            HumanCount(self.topics_per_second.round() as u64),
        )?;
        (self.latency.iter()).try_for_each(|latency| writeln!(f, "  for one topic: {latency}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_has_no_repeats_and_can_take_everything() {
        assert_eq!(sample(50, 50), (0..50).collect());
        let some = sample(50, 60);
        assert_eq!((some.len(), some.last() < Some(&60)), (50, true));
    }
}
