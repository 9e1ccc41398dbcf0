//! Limits how often one consumer subscribes to a topic.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use geminga_shard::time::Instant;

use crate::hash::murmur;
use crate::subscription::ConsumerSpec;

/// Different consumers in one period. Clients choose their names, and a period may be long.
const CONSUMERS_MAX: usize = 100_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SubscribeRate {
    pub times: u32,
    pub period: Duration,
}

/// As in Pulsar, a consumer is known by its host, id and name, and all counts start afresh together.
#[derive(Default)]
pub(crate) struct Subscribers {
    period_began: Option<Instant>,
    times: BTreeMap<(IpAddr, u64, u32), u32>,
}

impl Subscribers {
    pub fn admit(&mut self, consumer: &ConsumerSpec, rate: SubscribeRate, now: Instant) -> bool {
        self.forget_if_over(Some(rate), now);
        self.period_began.get_or_insert(now);
        let host = consumer.outbox.client.address.ip();
        let key = (host, consumer.id, murmur(consumer.name.as_bytes()));
        if self.times.len() >= CONSUMERS_MAX && !self.times.contains_key(&key) {
            return false;
        }
        let times = self.times.entry(key).or_default();
        *times = times.saturating_add(1);
        *times <= rate.times
    }

    pub fn forget_if_over(&mut self, rate: Option<SubscribeRate>, now: Instant) {
        let period = rate.map_or(Duration::ZERO, |rate| rate.period);
        if self.period_began.is_some_and(|began| now - began >= period) {
            *self = Self::default();
        }
    }
}
