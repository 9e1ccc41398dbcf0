//! Which of one producer's messages have reached one subscription.

use std::collections::BTreeMap;
use std::ops::Range;

/// Sequence ids as runs, so memory follows the gaps and not the messages.
#[derive(Default)]
pub struct Arrivals {
    /// From the first id of each run to the id after its last. No two runs touch.
    runs: BTreeMap<u64, u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Arrived {
    /// How many had not been seen before.
    pub new: u64,
    /// Whether later ones came first.
    pub late: bool,
}

impl Arrivals {
    pub fn record(&mut self, ids: Range<u64>) -> Arrived {
        let mut new = ids.end - ids.start;
        let mut late = false;
        if let Some(mut last) = self.runs.last_entry() {
            if *last.get() == ids.start {
                last.insert(ids.end);
                return Arrived { new, late };
            }
            late = *last.get() > ids.start;
        }
        let mut merged = ids.clone();
        while let Some((&start, &end)) = self.runs.range(..=ids.end).next_back()
            && end >= ids.start
        {
            new -= end.min(ids.end) - start.max(ids.start);
            merged = merged.start.min(start)..merged.end.max(end);
            self.runs.remove(&start);
        }
        self.runs.insert(merged.start, merged.end);
        Arrived { new, late }
    }

    pub fn has(&self, id: u64) -> bool {
        let run = self.runs.range(..=id).next_back();
        run.is_some_and(|(_, &end)| id < end)
    }

    /// The ids missing between the lowest and the highest that have arrived.
    pub fn gaps(&self) -> u64 {
        let starts = self.runs.keys().skip(1);
        starts
            .zip(self.runs.values())
            .map(|(next, end)| next - end)
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use geminga_shard::{random, sim};

    use super::*;

    #[test]
    fn runs_agree_with_a_plain_set() {
        for seed in sim::seeds(200) {
            sim::run(seed, async {
                let (mut arrivals, mut set) = (Arrivals::default(), BTreeSet::new());
                for _ in 0..40 {
                    let start = random::below(100);
                    let ids = start..start + 1 + random::below(6);
                    let late = set.last().is_some_and(|&last| last >= start);
                    let new = ids.clone().filter(|&id| set.insert(id)).count() as u64;
                    assert_eq!(arrivals.record(ids), Arrived { new, late });
                    assert!((0..110).all(|id| arrivals.has(id) == set.contains(&id)));
                    let span = set.last().unwrap() - set.first().unwrap() + 1;
                    assert_eq!(arrivals.gaps(), span - set.len() as u64);
                }
            });
        }
    }
}
