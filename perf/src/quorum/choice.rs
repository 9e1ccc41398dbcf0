//! Which quorums to try, and which of them to recommend.

use std::cmp::Reverse;

use geminga_ledger_client::Quorum;
use serde::Serialize;

use super::faults::{Domain, Layout, Tolerance};

/// Striping wider than this is tried only on request.
const ENSEMBLE_USUAL_MAX: u8 = 6;

/// The search for a quorum that meets the fault target ends at this many copies.
const COPIES_MAX: u8 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Percentile {
    P50,
    P90,
    P99,
    #[value(name = "p99.9")]
    #[serde(rename = "p99.9")]
    P999,
}

impl Percentile {
    pub fn name(self) -> &'static str {
        ["p50", "p90", "p99", "p99.9"][self as usize]
    }

    /// The share of receipts that take longer.
    pub fn tail(self) -> f64 {
        [0.5, 0.1, 0.01, 0.001][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Target {
    pub messages_per_second: u64,
    pub latency_us: Option<f64>,
    pub at: Percentile,
    pub destroyed: u8,
    pub down: u8,
    pub slow: u8,
    pub of: Domain,
}

/// What is known of one quorum, as far as the choice depends on it.
#[derive(Clone, Copy)]
pub struct Standing {
    pub quorum: Quorum,
    pub tolerance: Tolerance,
    pub messages_per_second: f64,
    /// At the target's rate and percentile. It is measured wherever that rate is carried.
    pub latency_us: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Miss {
    Destroyed,
    Down,
    Slow,
    Rate,
    Latency,
}

impl Target {
    fn fault_misses(&self, tolerance: Tolerance) -> impl Iterator<Item = Miss> {
        let misses = [
            (tolerance.destroyed < self.destroyed).then_some(Miss::Destroyed),
            (tolerance.down < self.down).then_some(Miss::Down),
            (tolerance.slow < self.slow).then_some(Miss::Slow),
        ];
        misses.into_iter().flatten()
    }

    pub fn misses(&self, it: &Standing) -> Vec<Miss> {
        let is_short = it.messages_per_second < self.messages_per_second as f64;
        let is_late = it
            .latency_us
            .zip(self.latency_us)
            .is_some_and(|(it, max)| it > max);
        let mut misses: Vec<_> = self.fault_misses(it.tolerance).collect();
        misses.extend(is_short.then_some(Miss::Rate));
        misses.extend(is_late.then_some(Miss::Latency));
        misses
    }

    /// Of those that meet it: the fewest copies, then the most failures survived, then the
    /// smallest ensemble. Speed beyond the target decides nothing, so noise cannot either.
    pub fn recommend(&self, standings: &[Standing]) -> Option<Quorum> {
        let meeting = standings.iter().filter(|it| self.misses(it).is_empty());
        let best = meeting.min_by_key(
            |Standing {
                 quorum,
                 tolerance: it,
                 ..
             }| {
                let (ensemble, write, _) = quorum.sizes();
                (write, Reverse((it.down, it.destroyed, it.slow)), ensemble)
            },
        );
        best.map(|it| it.quorum)
    }

    /// The cheapest quorum that survives the failures asked for, if the cluster has any. A wider
    /// ensemble never survives more.
    pub fn cheapest_safe(&self, layout: &Layout) -> Option<Quorum> {
        let survives = |it: &Quorum| self.fault_misses(layout.tolerance(*it)).count() == 0;
        unstriped(layout, COPIES_MAX).find(survives)
    }

    /// Up to three copies with each ack quorum, two striped ones, the cluster's own, and the
    /// cheapest that is safe enough.
    pub fn candidates(&self, layout: &Layout, default: Quorum) -> Vec<Quorum> {
        let wide = layout.bookies().min(ENSEMBLE_USUAL_MAX.into()) as u8;
        let others = [
            Quorum::new(wide, 2, 2),
            Quorum::new(wide, 3, 2),
            Some(default).filter(|it| usize::from(it.sizes().0) <= layout.bookies()),
            self.cheapest_safe(layout),
        ];
        let mut all: Vec<_> = unstriped(layout, 3).collect();
        all.extend(others.into_iter().flatten());
        all.sort_by_key(|it| (it.sizes().1, it.sizes().2, it.sizes().0));
        all.dedup();
        all
    }
}

/// The cheapest first.
fn unstriped(layout: &Layout, copies_max: u8) -> impl Iterator<Item = Quorum> {
    let copies = 1..=layout.bookies().min(copies_max.into()) as u8;
    copies.flat_map(|write| (1..=write).filter_map(move |ack| Quorum::new(write, write, ack)))
}

/// The lower of the middle two is the slower rate, and the upper the longer latency: `pessimism`
/// picks which.
pub fn median(values: impl Iterator<Item = f64>, pessimism: fn(f64, f64) -> f64) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)?;
    Some(pessimism(values[last / 2], values[last.div_ceil(2)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    const TARGET: Target = Target {
        messages_per_second: 1000,
        latency_us: Some(500.0),
        at: Percentile::P99,
        destroyed: 1,
        down: 1,
        slow: 0,
        of: Domain::Bookies,
    };

    fn bookies(count: usize) -> Layout {
        Layout::new(Domain::Bookies, std::iter::repeat_n(None, count))
    }

    #[test]
    fn the_cheapest_that_meets_every_part_of_the_target_is_recommended() {
        let standings = [
            ("1/1/1", 9000.0, 100.0),
            ("3/2/2", 3000.0, 300.0),
            ("2/2/2", 2000.0, 400.0),
            ("3/3/2", 4000.0, 200.0),
            ("3/3/3", 1500.0, 450.0),
        ];
        let standings = standings.map(|(quorum, messages_per_second, latency_us)| Standing {
            quorum: quorum.parse().unwrap(),
            tolerance: bookies(3).tolerance(quorum.parse().unwrap()),
            messages_per_second,
            latency_us: Some(latency_us),
        });
        let recommended = |change: fn(&mut Target)| {
            let mut target = TARGET;
            change(&mut target);
            target.recommend(&standings).map(|it| it.to_string())
        };
        assert_eq!(recommended(|_| ()).unwrap(), "2/2/2");
        assert_eq!(recommended(|it| it.down = 0).unwrap(), "2/2/2");
        assert_eq!(recommended(|it| it.slow = 1).unwrap(), "3/3/2");
        assert_eq!(
            recommended(|it| it.latency_us = Some(399.0)).unwrap(),
            "3/3/2"
        );
        assert_eq!(
            recommended(|it| it.messages_per_second = 2001).unwrap(),
            "3/3/2"
        );
        assert_eq!(
            recommended(|it| (it.destroyed, it.down) = (2, 0)).unwrap(),
            "3/3/3"
        );
        assert_eq!(
            recommended(|it| (it.destroyed, it.down) = (0, 0)).unwrap(),
            "1/1/1"
        );
        assert_eq!(recommended(|it| it.destroyed = 2), None);
        assert_eq!(recommended(|it| it.latency_us = Some(150.0)), None);
    }

    #[test]
    fn the_candidates_fit_the_cluster_and_include_one_that_is_safe_enough() {
        let candidates = |target: Target, count| {
            let all = target.candidates(&bookies(count), "3/3/2".parse().unwrap());
            all.iter()
                .map(Quorum::to_string)
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(candidates(TARGET, 2), "1/1/1 2/2/1 2/2/2");
        let strict = Target {
            down: 2,
            slow: 2,
            ..TARGET
        };
        assert_eq!(
            candidates(strict, 5),
            "1/1/1 2/2/1 2/2/2 5/2/2 3/3/1 3/3/2 5/3/2 3/3/3 5/5/3"
        );
        assert_eq!(strict.cheapest_safe(&bookies(4)), None);
    }

    #[test]
    fn an_even_number_of_rounds_counts_against_a_quorum() {
        assert_eq!(median([9.0, 1.0, 2.0].into_iter(), f64::min), Some(2.0));
        assert_eq!(median([9.0, 1.0].into_iter(), f64::min), Some(1.0));
        assert_eq!(median([9.0, 1.0].into_iter(), f64::max), Some(9.0));
        assert_eq!(median([].into_iter(), f64::max), None);
    }
}
