//! Latencies, recorded in nanoseconds and reported in microseconds.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

/// Anything longer counts as this.
const LATENCY_MAX: Duration = Duration::from_secs(3600);

/// A curve has this many points to each further nine (90%, 99%...), and ends at 99.999%.
const POINTS_PER_NINE: u32 = 8;
const NINES: u32 = 5;

pub struct Latencies(Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        let histogram = Histogram::new_with_max(LATENCY_MAX.as_nanos() as u64, 3);
        Self(histogram.expect("the bounds are valid"))
    }
}

impl Latencies {
    pub fn record(&mut self, latency: Duration, count: u64) {
        self.0.saturating_record_n(latency.as_nanos() as u64, count);
    }

    pub fn merge(&mut self, other: &Self) {
        self.0.add(&other.0).expect("all have the same bounds");
    }

    fn curve(&self) -> Vec<(f64, f64)> {
        (1..=NINES * POINTS_PER_NINE)
            .map(|point| 10f64.powf(f64::from(point) / f64::from(POINTS_PER_NINE)))
            .take_while(|&one_in| one_in <= self.0.len() as f64)
            .map(|one_in| {
                let quantile = 1.0 - 1.0 / one_in;
                let nanoseconds = self.0.value_at_quantile(quantile);
                (100.0 * quantile, nanoseconds as f64 / 1e3)
            })
            .collect()
    }

    /// `None` if nothing was recorded.
    pub fn percentiles(&self) -> Option<Percentiles> {
        let at = |quantile| self.0.value_at_quantile(quantile) as f64 / 1e3;
        (!self.0.is_empty()).then(|| Percentiles {
            samples: self.0.len(),
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p99_9_us: at(0.999),
            max_us: at(1.0),
            curve: self.curve(),
        })
    }
}

#[derive(Debug, Serialize)]
pub struct Percentiles {
    pub samples: u64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p99_9_us: f64,
    pub max_us: f64,
    /// Pairs of a percentile and its latency, as far as the samples can tell percentiles apart.
    pub curve: Vec<(f64, f64)>,
}

impl fmt::Display for Percentiles {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "p50 {:.0} µs, p90 {:.0} µs, p99 {:.0} µs, p99.9 {:.0} µs, max {:.0} µs",
            self.p50_us, self.p90_us, self.p99_us, self.p99_9_us, self.max_us
        )
    }
}
