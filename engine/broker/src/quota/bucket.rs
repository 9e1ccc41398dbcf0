//! A token bucket for messages and bytes at once. It is given the time, and waits for nothing.
//!
//! An entry cannot be split, and its size is not known before it has been read. So whoever owes
//! nothing may take any amount, and then waits until that is paid for. Debts are paid in the order
//! in which they were made, which is what shares one bucket evenly among shards.

use std::array::from_fn;
use std::time::Duration;

use geminga_shard::time::Instant;

/// Unused supply is kept for this part of a period.
const BURST: f64 = 0.1;

/// Messages, then bytes.
pub(super) type Amount = [f64; 2];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rate {
    /// Above zero, and infinite where there is no limit.
    pub(super) per_second: Amount,
    period_seconds: f64,
}

impl Rate {
    pub const UNLIMITED: Self = Self {
        per_second: [f64::INFINITY; 2],
        period_seconds: 1.0,
    };

    /// As Pulsar writes it, where 0 or less is no limit. `None` if neither is limited.
    pub fn new(messages: i64, bytes: i64, period_seconds: u32) -> Option<Self> {
        let period_seconds = f64::from(period_seconds.max(1));
        let per_second = [messages, bytes].map(|limit| match limit {
            1.. => limit as f64 / period_seconds,
            _ => f64::INFINITY,
        });
        (messages > 0 || bytes > 0).then_some(Self {
            per_second,
            period_seconds,
        })
    }

    pub fn plus(self, per_second: Amount) -> Self {
        let per_second = from_fn(|unit| self.per_second[unit] + per_second[unit]);
        Self { per_second, ..self }
    }

    pub(super) fn times(self, parts: Amount) -> Self {
        let per_second = from_fn(|unit| self.per_second[unit] * parts[unit]);
        Self { per_second, ..self }
    }
}

/// All that had been taken when a debt was made.
#[derive(Clone, Copy)]
pub(super) struct Debt(Amount);

pub(super) struct Bucket {
    rate: Rate,
    /// Running totals, so that a debt keeps its place when the rate changes.
    supplied: Amount,
    taken: Amount,
    filled: Instant,
}

impl Bucket {
    /// It starts empty, so that loading a topic again earns no burst.
    pub fn new(rate: Rate, now: Instant) -> Self {
        Self {
            rate,
            supplied: [0.0; 2],
            taken: [0.0; 2],
            filled: now,
        }
    }

    fn fill(&mut self, now: Instant) {
        let seconds = now.duration_since(self.filled).as_secs_f64();
        self.filled = self.filled.max(now);
        self.supplied = from_fn(|unit| match self.rate.per_second[unit] {
            f64::INFINITY => self.taken[unit],
            rate => (self.supplied[unit] + rate * seconds)
                .min(self.taken[unit] + rate * self.rate.period_seconds * BURST),
        });
    }

    pub fn set_rate(&mut self, rate: Rate, now: Instant) {
        self.fill(now);
        self.rate = rate;
    }

    /// The debt, if there was not enough.
    pub fn take(&mut self, amount: Amount, now: Instant) -> Option<Debt> {
        self.fill(now);
        self.taken = from_fn(|unit| self.taken[unit] + amount[unit]);
        let debt = Debt(self.taken);
        self.wait(debt, now).map(|_| debt)
    }

    /// How long it takes to pay at the present rate, unless it is paid.
    pub fn wait(&mut self, Debt(owed): Debt, now: Instant) -> Option<Duration> {
        self.fill(now);
        let [messages, bytes] =
            from_fn(|unit| (owed[unit] - self.supplied[unit]) / self.rate.per_second[unit]);
        let seconds = Some(messages.max(bytes)).filter(|&seconds| seconds > 0.0)?;
        Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
    }

    /// All that has been taken and paid for. Unlike what is taken, it rises smoothly.
    pub fn paid(&mut self, now: Instant) -> Amount {
        self.fill(now);
        from_fn(|unit| self.taken[unit].min(self.supplied[unit]))
    }
}

#[cfg(test)]
mod tests {
    use geminga_shard::time;
    use proptest::prelude::*;

    use super::*;

    fn rate(messages: i64, bytes: i64) -> Rate {
        Rate::new(messages, bytes, 1).unwrap()
    }

    proptest! {
        /// The taker wakes up to 20 ms late, as on a busy shard.
        #[test]
        fn a_greedy_taker_gets_the_tighter_limit(
            messages in 1i64..1_000_000,
            bytes in 1000i64..10_000_000_000,
            batch in 1u32..2000,
            message_bytes in 1u32..5000,
            late_ms in 0u64..20,
        ) {
            let (start, entries) = (time::now(), 2000);
            let entry = [batch, batch * message_bytes].map(f64::from);
            let (mut bucket, mut now) = (Bucket::new(rate(messages, bytes), start), start);
            for _ in 0..entries {
                if let Some(debt) = bucket.take(entry, now) {
                    now += bucket.wait(debt, now).unwrap() + Duration::from_millis(late_ms);
                }
            }
            let each = (entry[0] / messages as f64).max(entry[1] / bytes as f64);
            let (took, due) = ((now - start).as_secs_f64(), each * f64::from(entries));
            prop_assert!((due - 1e-5..due + 0.021).contains(&took), "{took} for {due}");
        }
    }

    #[test]
    fn idleness_earns_a_tenth_of_a_period() {
        let now = time::now();
        let mut bucket = Bucket::new(Rate::new(1000, -1, 60).unwrap(), now);
        let later = now + Duration::from_secs(3600);
        assert!(bucket.take([99.0, 1e9], later).is_none());
        assert!(bucket.take([2.0, 0.0], later).is_some());
    }

    #[test]
    fn a_debt_is_paid_at_the_rate_in_force() {
        let now = time::now();
        let mut bucket = Bucket::new(rate(1, -1), now);
        let debt = bucket.take([1000.0, 0.0], now).unwrap();
        assert_eq!(bucket.wait(debt, now), Some(Duration::from_secs(1000)));
        bucket.set_rate(rate(500, -1), now);
        assert_eq!(bucket.wait(debt, now), Some(Duration::from_secs(2)));
        assert_eq!(bucket.paid(now + Duration::from_secs(1))[0], 500.0);
        bucket.set_rate(Rate::UNLIMITED, now);
        assert_eq!(bucket.wait(debt, now), None);
    }
}
