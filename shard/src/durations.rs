//! A histogram of how long things took, cheap enough for the data path.

use std::ops::AddAssign;
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::time::Instant;

/// Over two minutes. Anything longer counts as this.
const MICROS_MAX: u64 = 1 << 27;

/// Buckets are a sixteenth of their value wide at most, and one starts at each power of two of
/// microseconds. It takes 3 KiB, and never allocates once made.
#[derive(Clone, Debug)]
pub struct Durations {
    micros: Histogram<u64>,
    sum_nanos: u128,
}

impl Default for Durations {
    fn default() -> Self {
        Self {
            micros: Histogram::new_with_max(MICROS_MAX, 1).expect("the bounds are valid"),
            sum_nanos: 0,
        }
    }
}

impl Durations {
    #[inline]
    pub fn record(&mut self, took: Duration, times: u64) {
        let micros = took.as_micros().min(MICROS_MAX.into()) as u64;
        self.micros.saturating_record_n(micros, times);
        self.sum_nanos += took.as_nanos() * u128::from(times);
    }

    pub fn count(&self) -> u64 {
        self.micros.len()
    }

    pub fn sum_seconds(&self) -> f64 {
        self.sum_nanos as f64 / 1e9
    }

    /// Exact if `micros` is a power of two.
    pub fn count_below(&self, micros: u64) -> u64 {
        self.micros.count_between(0, micros.saturating_sub(1))
    }

    /// The upper end of its bucket. `None` if nothing was recorded.
    pub fn quantile(&self, quantile: f64) -> Option<Duration> {
        (self.count() > 0).then(|| Duration::from_micros(self.micros.value_at_quantile(quantile)))
    }

    /// What has been recorded since `earlier` was cloned from this. `None` if it never was.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let mut later = self.clone();
        later.micros.subtract(&earlier.micros).ok()?;
        later.sum_nanos = self.sum_nanos.checked_sub(earlier.sum_nanos)?;
        Some(later)
    }
}

impl AddAssign<&Self> for Durations {
    fn add_assign(&mut self, other: &Self) {
        self.micros.add(&other.micros).expect("all have one range");
        self.sum_nanos += other.sum_nanos;
    }
}

/// How long each of `starts` has waited by `now`, with a count for each run of equal ones. A batch
/// of messages shares one [`recent`](crate::time::recent) reading, and so costs one record.
#[inline]
pub fn waits(
    starts: impl Iterator<Item = Instant>,
    now: Instant,
) -> impl Iterator<Item = (Duration, u64)> {
    let mut starts = starts.peekable();
    std::iter::from_fn(move || {
        let (start, mut count) = (starts.next()?, 1);
        while starts.next_if_eq(&start).is_some() {
            count += 1;
        }
        Some((now - start, count))
    })
}
