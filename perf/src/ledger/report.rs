//! What a run of `perf ledger` counts, and prints.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use geminga_ledger_client::Event;
use indicatif::HumanCount;
use serde::Serialize;

use super::Args;
use crate::latency::Latencies;
use crate::load::Figures;

/// What one CPU saw.
#[derive(Default)]
pub struct Tally {
    confirmed_with_warm_up: u64,
    counted: u64,
    /// Sent during the warm-up and confirmed after it.
    late: u64,
    /// From the end of the warm-up to the last confirmation.
    elapsed: Duration,
    latencies: Latencies,
    pub read_back: u64,
    pub reading: Duration,
    pub events: BTreeSet<Event>,
    pub measured_from_unix_ms: Option<u64>,
    pub cut_short: bool,
    pub failure: Option<String>,
}

impl Tally {
    pub fn confirm(&mut self, warm_up: Duration, due: Duration, now: Duration) {
        self.confirmed_with_warm_up += 1;
        if due >= warm_up {
            self.counted += 1;
            self.latencies.record(now - due, 1);
        } else if now >= warm_up {
            self.late += 1;
        }
        self.elapsed = now.saturating_sub(warm_up);
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.confirmed_with_warm_up += other.confirmed_with_warm_up;
        self.counted += other.counted;
        self.late += other.late;
        self.elapsed = self.elapsed.max(other.elapsed);
        self.latencies.merge(&other.latencies);
        self.read_back += other.read_back;
        self.reading = self.reading.max(other.reading);
        self.events.extend(other.events);
        self.measured_from_unix_ms = self.measured_from_unix_ms.or(other.measured_from_unix_ms);
        self.cut_short |= other.cut_short;
        self.failure = self.failure.or(other.failure);
        self
    }
}

#[derive(Serialize)]
pub struct Report {
    ledgers: u32,
    target_messages_per_second: Option<u32>,
    /// When the warm-up ended.
    measured_from_unix_ms: Option<u64>,
    /// An entry counts as a message.
    publish: Figures,
    /// Warm-up included.
    read_back: Figures,
    /// Entries that were confirmed, and not read back.
    missing: u64,
    /// A bookie failed or was left behind, so some entries had fewer copies than the write quorum.
    degraded: bool,
    /// It ended early, to spare the bookies' disks.
    cut_short: bool,
    pub failure: Option<String>,
}

impl Report {
    pub fn new(args: &Args, tally: Tally) -> Self {
        let figures = |messages: u64, late: u64, elapsed: Duration, latency| {
            let (payload_bytes, seconds) = (messages * args.size.0, elapsed.as_secs_f64());
            let rate = |count: u64| count as f64 / seconds.max(1e-9);
            Figures {
                messages,
                payload_bytes,
                messages_left_from_warm_up: late,
                seconds,
                messages_per_second: rate(messages + late),
                bytes_per_second: rate((messages + late) * args.size.0),
                latency,
            }
        };
        let losses = [
            Event::MemberTooSlow,
            Event::MemberTimedOut,
            Event::EnsembleChanged,
            Event::NoSpare,
        ];
        Self {
            ledgers: args.ledgers,
            target_messages_per_second: args.rate.map(Into::into),
            measured_from_unix_ms: tally.measured_from_unix_ms,
            cut_short: tally.cut_short,
            publish: figures(
                tally.counted,
                tally.late,
                tally.elapsed,
                tally.latencies.percentiles(),
            ),
            read_back: figures(tally.read_back, 0, tally.reading, None),
            missing: tally.confirmed_with_warm_up - tally.read_back,
            degraded: losses.iter().any(|it| tally.events.contains(it)),
            failure: tally.failure,
        }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (stage, figures) in [("Wrote", &self.publish), ("Read", &self.read_back)] {
            let entries = HumanCount(figures.messages);
            let rate = HumanCount(figures.messages_per_second.round() as u64);
            let (seconds, megabytes) = (figures.seconds, figures.bytes_per_second / 1e6);
            writeln!(
                f,
                "{stage} {entries} entries in {seconds:.2} s: {rate} a second, {megabytes:.1} MB/s"
            )?;
            if let Some(latency) = &figures.latency {
                writeln!(f, "  to the confirmation: {latency}")?;
            }
        }
        if self.degraded {
            writeln!(
                f,
                "A bookie failed or fell behind, so some entries had fewer copies than asked for."
            )?;
        }
        if self.cut_short {
            writeln!(f, "It was cut short, to spare the bookies' disks.")?;
        }
        f.write_str(match self.failure {
            Some(_) => "The run failed; the figures cover what was done.",
            None => "Every confirmed entry was read back, and the ledgers are deleted.",
        })
    }
}

/// The result of `--clean-up`.
#[derive(Serialize)]
pub struct Swept {
    pub deleted_ledgers: usize,
}

impl fmt::Display for Swept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.deleted_ledgers;
        write!(f, "Ledgers of earlier runs deleted: {count}.")
    }
}
