//! Counts a log's writes and reads, in the classes that Pulsar's monitoring knows.

use std::array;
use std::cell::{Cell, RefCell};
use std::time::Duration;

use geminga_shard::time::{self, Instant};

use crate::Log;

/// The largest value of each class. One more class takes the rest.
pub const WRITE_MICROS: [u64; 9] = [
    500, 1000, 5000, 10_000, 20_000, 50_000, 100_000, 200_000, 1_000_000,
];
const ENTRY_BYTES: [u64; 8] = [
    128,
    512,
    1 << 10,
    2 << 10,
    4 << 10,
    16 << 10,
    100 << 10,
    1 << 20,
];

const MINUTE: Duration = Duration::from_secs(60);

/// Counted in entries. Every loaded topic has these, so they are narrow, and wrap around.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// From the append to its confirmation, which includes any wait for a new ledger.
    pub writes_by_time: [u32; WRITE_MICROS.len() + 1],
    pub write_micros: u64,
    pub appends_by_size: [u32; ENTRY_BYTES.len() + 1],
    pub appended_bytes: u64,
    pub cache_reads: u32,
    pub bookie_reads: u32,
}

impl Usage {
    pub fn plus(&self, other: &Self) -> Self {
        self.zip(other, u64::wrapping_add)
    }

    pub fn since(&self, earlier: &Self) -> Self {
        self.zip(earlier, u64::wrapping_sub)
    }

    fn zip(&self, other: &Self, wide: impl Fn(u64, u64) -> u64) -> Self {
        let narrow = |ours: u32, theirs: u32| wide(ours.into(), theirs.into()) as u32;
        Self {
            writes_by_time: array::from_fn(|class| {
                narrow(self.writes_by_time[class], other.writes_by_time[class])
            }),
            write_micros: wide(self.write_micros, other.write_micros),
            appends_by_size: array::from_fn(|class| {
                narrow(self.appends_by_size[class], other.appends_by_size[class])
            }),
            appended_bytes: wide(self.appended_bytes, other.appended_bytes),
            cache_reads: narrow(self.cache_reads, other.cache_reads),
            bookie_reads: narrow(self.bookie_reads, other.bookie_reads),
        }
    }
}

#[inline]
fn class_of(value: u64, bounds: &[u64]) -> usize {
    bounds.iter().take_while(|&&bound| value > bound).count()
}

pub(crate) struct Meter {
    total: RefCell<Usage>,
    /// The totals at the starts of the last two minutes, older first. The box keeps them out of
    /// what is fetched for each entry.
    marks: Box<Cell<[(Instant, Usage); 2]>>,
}

impl Meter {
    pub fn new() -> Self {
        Self {
            total: RefCell::default(),
            marks: Box::new(Cell::new([(time::now(), Usage::default()); 2])),
        }
    }

    #[inline]
    pub fn note_append(&self, bytes: usize) {
        let total = &mut *self.total.borrow_mut();
        let count = &mut total.appends_by_size[class_of(bytes as u64, &ENTRY_BYTES)];
        *count = count.wrapping_add(1);
        total.appended_bytes = total.appended_bytes.wrapping_add(bytes as u64);
    }

    #[inline]
    pub fn note_writes(&self, took: Duration, entries: u64) {
        let (total, micros) = (&mut *self.total.borrow_mut(), took.as_micros() as u64);
        let count = &mut total.writes_by_time[class_of(micros, &WRITE_MICROS)];
        *count = count.wrapping_add(entries as u32);
        total.write_micros = total.write_micros.wrapping_add(micros * entries);
    }

    #[inline]
    pub fn note_read(&self, was_cached: bool) {
        let total = &mut *self.total.borrow_mut();
        let count = match was_cached {
            true => &mut total.cache_reads,
            false => &mut total.bookie_reads,
        };
        *count = count.wrapping_add(1);
    }

    pub fn tick(&self) {
        let ([_, newer], now) = (self.marks.get(), time::recent());
        if now - newer.0 >= MINUTE {
            self.marks.set([newer, (now, *self.total.borrow())]);
        }
    }
}

impl Log {
    /// Since it was opened.
    pub fn usage(&self) -> Usage {
        *self.0.meter.total.borrow()
    }

    /// Averaged over the last one to two minutes, and rounded up so that a rare event shows.
    pub fn usage_per_minute(&self) -> Usage {
        let [(since, then), _] = self.0.meter.marks.get();
        let share = MINUTE.div_duration_f64(MINUTE.max(time::recent() - since));
        let news = self.usage().since(&then);
        news.zip(&news, |count, _| (count as f64 * share).ceil() as u64)
    }
}
