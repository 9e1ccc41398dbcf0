//! Publishes to a topic as a whole: chooses each message's partition, and notices new ones.

use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all};
use geminga_broker::TopicName;
use geminga_netproto::client::Client;
use geminga_shard::{random, time};

use super::lane::{Lane, Letter, Report};
use super::options::Options;
use crate::Refusal;
use crate::alarm::Alarm;
use crate::site::Site;
use crate::topics::{Topics, open_each};

/// Each message comes with a tag, a `T`, which is given back with its outcome.
pub(crate) struct Publisher<T> {
    source: Rc<Source>,
    lanes: Vec<Lane<T>>,
    /// The lane for messages without a key.
    turn: usize,
    growth: LocalBoxFuture<'static, Result<Vec<Lane<T>>, Refusal>>,
    alarm: Alarm,
}

struct Source {
    client: Client,
    topic: Topics,
    options: Rc<Options>,
    /// How often the partitions are counted.
    period: Duration,
}

impl Source {
    async fn open_lanes<T>(&self, known: usize) -> Result<Vec<Lane<T>>, Refusal> {
        let parts = self.topic.parts(&self.client).await?;
        let open = |part| Lane::open(self.client.clone(), part, self.options.clone());
        open_each(parts.into_iter().skip(known), open).await
    }

    async fn open_later<T>(self: Rc<Self>, known: usize) -> Result<Vec<Lane<T>>, Refusal> {
        time::sleep(self.period).await;
        self.open_lanes(known).await
    }
}

impl<T: 'static> Publisher<T> {
    pub async fn open(
        site: &Site,
        topic: TopicName,
        options: Rc<Options>,
    ) -> Result<Self, Refusal> {
        let source = Rc::new(Source {
            client: site.client(),
            topic: Topics::Listed(vec![topic]),
            options,
            period: site.commons.keep_alive,
        });
        let lanes = source.open_lanes(0).await?;
        Ok(Self {
            turn: random::below(lanes.len() as u64) as usize,
            growth: source.clone().open_later(lanes.len()).boxed_local(),
            source,
            lanes,
            alarm: Alarm::default(),
        })
    }

    pub fn push(&mut self, letter: Letter, tag: T) {
        let options = &self.source.options;
        let index = match &letter.metadata.partition_key {
            Some(key) => (options.hash)(key) as usize % self.lanes.len(),
            None => {
                if options.is_round_robin && !self.lanes[self.turn].is_gathering() {
                    self.turn = (self.turn + 1) % self.lanes.len();
                }
                self.turn
            }
        };
        self.lanes[index].push(letter, tag);
    }

    pub fn seal_batches(&mut self) {
        self.lanes.iter_mut().for_each(Lane::seal);
    }

    /// An error is final. The other partitions can still be polled for their receipts.
    pub fn poll(&mut self, cx: &mut Context<'_>, report: Report<'_, T>) -> Result<(), Refusal> {
        while let Poll::Ready(added) = self.growth.poll_unpin(cx) {
            // After a failure the partitions that there are serve until the next count.
            self.lanes.extend(added.unwrap_or_default());
            let later = self.source.clone().open_later(self.lanes.len());
            self.growth = later.boxed_local();
        }
        for lane in &mut self.lanes {
            lane.poll(cx, report)?;
        }
        (self.alarm).set(cx, self.lanes.iter().filter_map(Lane::next_due).min());
        Ok(())
    }

    /// Returns once the brokers have let go of the producer's name.
    pub async fn close(self) {
        join_all(self.lanes.into_iter().map(Lane::close)).await;
    }
}
