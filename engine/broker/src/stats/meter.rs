//! Counting traffic, and its recent rates.

use std::cell::Cell;
use std::time::Duration;

use geminga_shard::time::{self, Instant};
use serde::{Deserialize, Serialize};

/// A rate covers between one and two of these.
const RATE_WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Traffic {
    pub messages: u64,
    pub bytes: u64,
}

pub(crate) struct Meter {
    total: Cell<Traffic>,
    /// The totals at the starts of the last two windows, older first.
    marks: Cell<[(Instant, Traffic); 2]>,
}

impl Meter {
    pub fn new() -> Self {
        Self {
            total: Cell::default(),
            marks: Cell::new([(time::now(), Traffic::default()); 2]),
        }
    }

    pub fn count(&self, messages: u32, bytes: usize) {
        self.total.update(|total| Traffic {
            messages: total.messages + u64::from(messages),
            bytes: total.bytes + bytes as u64,
        });
    }

    pub fn tick(&self, now: Instant) {
        let [_, newer] = self.marks.get();
        if now.duration_since(newer.0) >= RATE_WINDOW {
            self.marks.set([newer, (now, self.total.get())]);
        }
    }

    pub fn total(&self) -> Traffic {
        self.total.get()
    }

    /// Messages and bytes a second.
    pub fn rates(&self) -> (f64, f64) {
        let ([(since, then), _], total) = (self.marks.get(), self.total.get());
        if total == then {
            return (0.0, 0.0);
        }
        let seconds = since.elapsed().as_secs_f64().max(1.0);
        let per_second = |count: u64| count as f64 / seconds;
        (
            per_second(total.messages - then.messages),
            per_second(total.bytes - then.bytes),
        )
    }

    /// Of whatever it counts as messages, each second.
    pub fn rate(&self) -> f64 {
        self.rates().0
    }

    /// What it costs a shard, in bytes a second. Each message counts as some bytes more.
    pub fn load(&self) -> u64 {
        const MESSAGE_COST_BYTES: f64 = 256.0;
        let (messages, bytes) = self.rates();
        (bytes + messages * MESSAGE_COST_BYTES) as u64
    }

    pub fn inflow(&self) -> Inflow {
        let (msg_rate_in, msg_throughput_in) = self.rates();
        let Traffic { messages, bytes } = self.total();
        Inflow {
            msg_rate_in,
            msg_throughput_in,
            msg_in_counter: messages,
            bytes_in_counter: bytes,
            average_msg_size: 0.0,
        }
        .averaged()
    }

    pub fn outflow(&self) -> Outflow {
        let (msg_rate_out, msg_throughput_out) = self.rates();
        let Traffic { messages, bytes } = self.total();
        Outflow {
            msg_rate_out,
            msg_throughput_out,
            msg_out_counter: messages,
            bytes_out_counter: bytes,
        }
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Inflow {
    msg_rate_in: f64,
    msg_throughput_in: f64,
    msg_in_counter: u64,
    bytes_in_counter: u64,
    average_msg_size: f64,
}

impl Inflow {
    fn averaged(mut self) -> Self {
        if self.msg_rate_in > 0.0 {
            self.average_msg_size = self.msg_throughput_in / self.msg_rate_in;
        }
        self
    }

    pub(super) fn add(&mut self, other: &Self) {
        self.msg_rate_in += other.msg_rate_in;
        self.msg_throughput_in += other.msg_throughput_in;
        self.msg_in_counter += other.msg_in_counter;
        self.bytes_in_counter += other.bytes_in_counter;
        *self = self.clone().averaged();
    }
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Outflow {
    pub msg_rate_out: f64,
    pub msg_throughput_out: f64,
    msg_out_counter: u64,
    bytes_out_counter: u64,
}

impl Outflow {
    pub(super) fn add(&mut self, other: &Self) {
        self.msg_rate_out += other.msg_rate_out;
        self.msg_throughput_out += other.msg_throughput_out;
        self.msg_out_counter += other.msg_out_counter;
        self.bytes_out_counter += other.bytes_out_counter;
    }
}
