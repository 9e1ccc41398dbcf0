//! What is going on in a tenant, a namespace or a topic, in a few numbers that add up over brokers.
//! Only topics that are in memory count, and none is loaded or kept loaded for it.

use std::cmp::Reverse;
use std::ops::AddAssign;

use futures::future::try_join_all;
use geminga_log::WRITE_MICROS;
use geminga_shard::{Pacer, spawn_background};
use serde::{Deserialize, Serialize};

use super::survey::Detail;
use crate::broker::Broker;
use crate::topic::Topic;
use crate::{BrokerError, BrokerHandle, Domain, Level, TopicName};

const TOPICS_AT_ONCE: usize = 512;
const LEADERS_MAX: usize = 5;

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Figures {
    /// Each partition is one.
    pub loaded_topics: u64,
    producers: u64,
    consumers: u64,
    msg_rate_in: f64,
    msg_rate_out: f64,
    msg_throughput_in: f64,
    msg_throughput_out: f64,
    msg_backlog: u64,
    backlog_size: u64,
    storage_size: u64,
    /// Since each was loaded, in the classes of [`Self::WRITE_MICROS`].
    writes_by_time: [u64; WRITE_MICROS.len() + 1],
    write_micros: u64,
}

impl Figures {
    pub const WRITE_MICROS: [u64; WRITE_MICROS.len()] = WRITE_MICROS;

    async fn of(topic: &Topic, pacer: &mut Pacer) -> Self {
        let gauges = topic.reading(Detail::Namespace, pacer).await.gauges;
        let usage = topic.log.usage();
        Self {
            loaded_topics: 1,
            producers: gauges.producers,
            consumers: gauges.consumers,
            msg_rate_in: gauges.inflow.messages,
            msg_rate_out: gauges.outflow.messages,
            msg_throughput_in: gauges.inflow.bytes,
            msg_throughput_out: gauges.outflow.bytes,
            msg_backlog: gauges.backlog_entries,
            backlog_size: gauges.backlog_bytes,
            storage_size: gauges.stored_bytes,
            writes_by_time: usage.writes_by_time.map(u64::from),
            write_micros: usage.write_micros,
        }
    }
}

impl AddAssign<&Self> for Figures {
    fn add_assign(&mut self, other: &Self) {
        self.msg_rate_in += other.msg_rate_in;
        self.msg_rate_out += other.msg_rate_out;
        self.msg_throughput_in += other.msg_throughput_in;
        self.msg_throughput_out += other.msg_throughput_out;
        let counts = [
            (&mut self.loaded_topics, &other.loaded_topics),
            (&mut self.producers, &other.producers),
            (&mut self.consumers, &other.consumers),
            (&mut self.msg_backlog, &other.msg_backlog),
            (&mut self.backlog_size, &other.backlog_size),
            (&mut self.storage_size, &other.storage_size),
            (&mut self.write_micros, &other.write_micros),
        ];
        let classes = self.writes_by_time.iter_mut().zip(&other.writes_by_time);
        for (sum, part) in counts.into_iter().chain(classes) {
            *sum = sum.saturating_add(*part);
        }
    }
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Leader {
    topic: String,
    figures: Figures,
}

/// The sums, and the few topics or partitions that lead by rate and by backlog.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Activity {
    pub total: Figures,
    busiest: Vec<Leader>,
    furthest_behind: Vec<Leader>,
}

/// In thousandths, so that a rare message counts too.
fn traffic(figures: &Figures) -> u64 {
    ((figures.msg_rate_in + figures.msg_rate_out) * 1000.0) as u64
}

fn backlog(figures: &Figures) -> u64 {
    figures.msg_backlog
}

fn rank(leaders: &mut Vec<Leader>, by: fn(&Figures) -> u64, topic: &impl ToString, it: &Figures) {
    let bar = (leaders.get(LEADERS_MAX - 1)).map_or(0, |last| by(&last.figures));
    if by(it) > bar {
        leaders.push(Leader {
            topic: topic.to_string(),
            figures: *it,
        });
        leaders.sort_by_key(|leader| Reverse(by(&leader.figures)));
        leaders.truncate(LEADERS_MAX);
    }
}

impl Activity {
    fn count(&mut self, topic: &TopicName, figures: &Figures) {
        self.total += figures;
        rank(&mut self.busiest, traffic, topic, figures);
        rank(&mut self.furthest_behind, backlog, topic, figures);
    }

    pub fn add(&mut self, other: &Self) {
        self.total += &other.total;
        for Leader { topic, figures } in &other.busiest {
            rank(&mut self.busiest, traffic, topic, figures);
        }
        for Leader { topic, figures } in &other.furthest_behind {
            rank(&mut self.furthest_behind, backlog, topic, figures);
        }
    }
}

impl Broker {
    /// It looks only at topics whose names begin as the level's must.
    async fn activity(&self, level: &Level, pacer: &mut Pacer) -> Activity {
        let mut activity = Activity::default();
        let stem = match level {
            Level::Brokers => String::new(),
            Level::Tenant(name) => format!("{name}/"),
            Level::Namespace(name) => format!("{name}/"),
            Level::Topic(name) => {
                if let Some(topic) = self.topics.get(name) {
                    activity.count(name, &Figures::of(&topic, pacer).await);
                }
                name.stem_of_partitions()
            }
        };
        for domain in Domain::BOTH {
            let floor = TopicName::floor(domain, &stem);
            let is_within = |name: &TopicName| name.path().starts_with(floor.path());
            let (mut after, mut count) = (floor.clone(), 1);
            // The first look is short, since most topics have no partitions.
            loop {
                let page = self.topics.loaded_after(Some(&after), count);
                for topic in page.iter().take_while(|it| is_within(&it.name)) {
                    if topic.name.domain() == domain && level.covers(&topic.name) {
                        activity.count(&topic.name, &Figures::of(topic, pacer).await);
                    }
                    pacer.pace().await;
                }
                let Some(last) = page.last().filter(|it| is_within(&it.name)) else {
                    break;
                };
                (after, count) = (last.name.clone(), TOPICS_AT_ONCE);
            }
        }
        activity
    }
}

impl BrokerHandle {
    /// This broker's share of each of the `levels`. Here a partition stands for itself.
    pub async fn activities(&self, levels: Vec<Level>) -> Result<Vec<Activity>, BrokerError> {
        let ask = |shard| {
            let levels = levels.clone();
            self.call(shard, async move |broker| {
                let look = async move {
                    let (mut parts, mut pacer) = (Vec::new(), Pacer::new());
                    for level in &levels {
                        parts.push(broker.activity(level, &mut pacer).await);
                    }
                    parts
                };
                Ok(spawn_background(look).await)
            })
        };
        let mut sums = Vec::from_iter(levels.iter().map(|_| Activity::default()));
        for parts in try_join_all(self.shards().map(ask)).await? {
            (sums.iter_mut().zip(&parts)).for_each(|(sum, part)| sum.add(part));
        }
        Ok(sums)
    }
}
