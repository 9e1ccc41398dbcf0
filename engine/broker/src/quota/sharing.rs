//! Divides a resource group's rates among brokers.
//!
//! Each broker says in the metadata store what part of each limit it has just used and whether it
//! wants more, and allows itself what it would get in a fair division if it wanted everything. So one
//! that needs little leaves the rest to the others, and can still rise to an equal part at once. What
//! they overshoot meanwhile, they make up for afterwards.

use std::array::from_fn;
use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::select;
use geminga_coord::Revision;
use geminga_shard::time::{self, Instant};
use tracing::debug;

use super::Rate;
use super::bucket::Amount;
use super::groups::KEEPER;
use super::limiter::Supply;
use crate::broker::Broker;
use crate::catalog::{USAGE_PREFIX, Usage, Use};
use crate::{BrokerError, Cluster};

const ROUND: Duration = Duration::from_millis(500);

/// Usage is written in thousandths, so that a steady one is not written again.
const WHOLE: f64 = 1000.0;

/// A broker that uses this much of its share wants more. What such a one leaves unused is not free:
/// all the others would take it at once, and the shares would swing.
const WANTING_MIN: f64 = 0.95;

/// An overshoot is made up for over about this time. It must be well above the age of the reports,
/// or the shares would swing.
const REPAY_SECONDS: f64 = 2.0;

/// In seconds of the limit. The group keeps a quarter of its rate however much it owes...
const EXCESS_MAX: f64 = 3.0;
const POOL_MIN: f64 = 0.25;

/// ...and an overshoot fades, so that brokers which saw different parts of it come to agree.
const FADE_SECONDS: f64 = 20.0;

/// One broker's share of one limit, which counts as 1.
#[derive(Clone, Copy)]
struct Share {
    part: f64,
    excess: f64,
}

impl Share {
    const ALL: Self = Self {
        part: 1.0,
        excess: 0.0,
    };

    fn report(self, used: f64) -> Use {
        Use {
            thousandths: (used.min(1.0) * WHOLE).round() as u16,
            wants_more: used >= self.part * WANTING_MIN,
        }
    }

    fn update(&mut self, own: Use, mut others: Vec<Use>, seconds: f64) {
        let part = |it: &Use| f64::from(it.thousandths) / WHOLE;
        let over = part(&own) + others.iter().map(part).sum::<f64>() - 1.0;
        let kept = self.excess * (-seconds / FADE_SECONDS).exp();
        self.excess = (kept + over * seconds).clamp(0.0, EXCESS_MAX);
        let mut pool = (1.0 - self.excess / REPAY_SECONDS).max(POOL_MIN);
        let mut takers = others.len() as f64 + 1.0;
        others.sort_by_key(|it| it.thousandths);
        for used in others.iter().filter(|it| !it.wants_more).map(part) {
            if used * takers < pool {
                (pool, takers) = (pool - used, takers - 1.0);
            }
        }
        self.part = pool / takers;
    }
}

/// A group's publishing, or its dispatch, on this broker.
pub(super) struct Account {
    pub supply: Arc<Supply>,
    limit: Rate,
    shares: [Share; 2],
    /// At the last round.
    paid: Amount,
}

impl Account {
    pub fn new(limit: Rate) -> Self {
        Self {
            supply: Supply::new(limit),
            limit,
            shares: [Share::ALL; 2],
            paid: [0.0; 2],
        }
    }

    pub fn set_limit(&mut self, limit: Rate) {
        self.limit = limit;
        (self.supply).set_rate(limit.times(self.shares.map(|share| share.part)));
    }

    /// Since the last call.
    fn usage(&mut self, seconds: f64) -> [Use; 2] {
        let before = std::mem::replace(&mut self.paid, self.supply.paid());
        from_fn(|unit| {
            let part = (self.paid[unit] - before[unit]) / seconds / self.limit.per_second[unit];
            self.shares[unit].report(part)
        })
    }

    fn divide(&mut self, own: [Use; 2], others: &[[Use; 2]], seconds: f64) {
        for (unit, share) in self.shares.iter_mut().enumerate() {
            share.update(
                own[unit],
                others.iter().map(|it| it[unit]).collect(),
                seconds,
            );
        }
        self.set_limit(self.limit);
    }
}

/// It has work only on the keeper of a cluster's broker, and ends when that stops.
pub(crate) async fn share_with_other_brokers(broker: Rc<Broker>) {
    let cluster = broker.handle.identity().cluster.as_ref();
    let Some(cluster) = cluster.filter(|_| broker.shard == KEEPER) else {
        return;
    };
    let rounds = pin!(async {
        let (mut last_round, mut stamp) = (time::now(), None);
        loop {
            time::sleep(ROUND).await;
            let since = std::mem::replace(&mut last_round, time::now());
            if !broker.topics.shared.groups.accounts.borrow().is_empty()
                && let Err(error) = round(&broker, cluster, since, &mut stamp).await
            {
                debug!("resource groups keep their shares: {error}");
            }
        }
    });
    select(broker.handle.draining().wait(), rounds).await;
}

async fn round(
    broker: &Broker,
    cluster: &Cluster,
    since: Instant,
    stamp: &mut Option<Revision>,
) -> Result<(), BrokerError> {
    let (catalog, groups) = (&broker.topics.catalog, &broker.topics.shared.groups);
    let seconds = since.elapsed().as_secs_f64();
    let own = Usage(
        (groups.accounts.borrow_mut().iter_mut())
            .map(|(name, both)| (name.clone(), both.each_mut().map(|it| it.usage(seconds))))
            .filter(|(_, usage)| usage.as_flattened().iter().any(|it| it.thousandths > 0))
            .collect(),
    );
    let own_key = cluster.announce(USAGE_PREFIX, own.encode());

    let latest = catalog.groups_stamp().await?;
    if latest != *stamp {
        groups.reread(catalog).await?;
        *stamp = latest;
    }
    let mut others = BTreeMap::<String, Vec<_>>::new();
    for Usage(report) in catalog.usage_except(&own_key).await? {
        for (name, usage) in report {
            others.entry(name).or_default().push(usage);
        }
    }
    for (name, both) in groups.accounts.borrow_mut().iter_mut() {
        let own = own.0.get(name).copied().unwrap_or_default();
        for (way, account) in both.iter_mut().enumerate() {
            let others = others.get(name).into_iter().flatten();
            account.divide(own[way], &Vec::from_iter(others.map(|it| it[way])), seconds);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// What each broker uses in each round, when it sees the others' usage a round late.
    fn play(brokers: usize, rounds: usize, demand: impl Fn(usize, usize) -> f64) -> Vec<Vec<f64>> {
        let (mut shares, mut seen) = (vec![Share::ALL; brokers], vec![Use::default(); brokers]);
        let one_round = |round| {
            let uses = |(broker, share): (usize, &Share)| share.part.min(demand(round, broker));
            let used: Vec<_> = shares.iter().enumerate().map(uses).collect();
            let reports = shares.iter().zip(&used).map(|(it, &used)| it.report(used));
            let earlier = std::mem::replace(&mut seen, reports.collect());
            for (broker, share) in shares.iter_mut().enumerate() {
                let mut others = earlier.clone();
                others.remove(broker);
                others.retain(|it| it.thousandths > 0);
                share.update(seen[broker], others, ROUND.as_secs_f64());
            }
            used
        };
        (0..rounds).map(one_round).collect()
    }

    proptest! {
        #[test]
        fn steady_demands_settle_on_a_fair_division(
            demands in prop::collection::vec(prop_oneof![0.0..0.3, 0.3..5.0], 1..30),
        ) {
            let last = play(demands.len(), 60, |_, broker| demands[broker]).pop().unwrap();
            let wanted = demands.iter().sum::<f64>().min(1.0);
            prop_assert!((last.iter().sum::<f64>() - wanted).abs() < 0.05, "{last:?}");
            let most = last.iter().copied().fold(0.0, f64::max);
            for (used, demand) in last.iter().zip(&demands) {
                prop_assert!(*used > demand.min(most) - 0.02, "{last:?}");
            }
        }
    }

    #[test]
    fn floods_that_come_and_go_gain_nothing() {
        for spell in [1, 2, 3, 4, 8, 20] {
            let is_on = |round: usize, broker: usize| broker == 0 || (round / spell) % 3 == broker;
            let history = play(3, 600, |round, broker| f64::from(is_on(round, broker)));
            let mean = history.iter().flatten().sum::<f64>() / 600.0;
            assert!((0.85..1.05).contains(&mean), "{mean} in spells of {spell}");
        }
    }
}
