//! What a run counts, and the verdict on it.

use std::fmt;
use std::mem::take;
use std::time::Duration;

use indicatif::HumanCount;
use serde::Serialize;

use super::Run;
use super::args::Mode;
use super::window::Window;
use crate::latency::{Latencies, Percentiles};

/// The messages that passed one point: their receipts, or their consumers.
#[derive(Default)]
pub struct Meter {
    pub messages_with_warm_up: u64,
    messages: u64,
    bytes: u64,
    /// Sent during the warm-up and passed after it. They take measured time, so the rates count them.
    late_messages: u64,
    late_bytes: u64,
    /// From the end of the warm-up to the last message.
    elapsed: Duration,
    latencies: Latencies,
    timeline: Vec<Second>,
}

/// What passed in one second after the warm-up.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Second {
    pub messages: u64,
    pub max_us: u64,
}

impl Second {
    fn add(&mut self, other: Self) {
        self.messages += other.messages;
        self.max_us = self.max_us.max(other.max_us);
    }
}

impl Meter {
    /// `due` is when the messages should have been sent, if that was in this run.
    #[inline]
    pub fn record(
        &mut self,
        window: Window,
        due: Option<Duration>,
        now: Duration,
        messages: u64,
        bytes: u64,
    ) {
        self.messages_with_warm_up += messages;
        let is_of_warm_up = due.is_some_and(|due| due < window.from);
        if messages == 0 || (is_of_warm_up && now < window.from) {
            return;
        }
        if is_of_warm_up {
            self.late_messages += messages;
            self.late_bytes += bytes;
        } else {
            self.messages += messages;
            self.bytes += bytes;
        }
        self.elapsed = now.saturating_sub(window.from);
        let latency = due
            .filter(|_| !is_of_warm_up)
            .map(|due| now.saturating_sub(due));
        if let Some(latency) = latency {
            self.latencies.record(latency, messages);
        }
        let max_us = latency.unwrap_or_default().as_micros() as u64;
        self.second(self.elapsed.as_secs() as usize)
            .add(Second { messages, max_us });
    }

    fn second(&mut self, index: usize) -> &mut Second {
        if index >= self.timeline.len() {
            self.timeline.resize(index + 1, Second::default());
        }
        &mut self.timeline[index]
    }

    fn merge(&mut self, other: &Self) {
        self.messages_with_warm_up += other.messages_with_warm_up;
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.late_messages += other.late_messages;
        self.late_bytes += other.late_bytes;
        self.elapsed = self.elapsed.max(other.elapsed);
        self.latencies.merge(&other.latencies);
        for (index, &second) in other.timeline.iter().enumerate() {
            self.second(index).add(second);
        }
    }

    fn figures(&self) -> Figures {
        let seconds = self.elapsed.as_secs_f64();
        let rate = |count: u64| {
            if seconds > 0.0 {
                count as f64 / seconds
            } else {
                0.0
            }
        };
        Figures {
            messages: self.messages,
            payload_bytes: self.bytes,
            messages_left_from_warm_up: self.late_messages,
            seconds,
            messages_per_second: rate(self.messages + self.late_messages),
            bytes_per_second: rate(self.bytes + self.late_bytes),
            latency: self.latencies.percentiles(),
        }
    }
}

/// What one worker saw.
#[derive(Default)]
pub struct Tally {
    pub publish: Meter,
    pub consume: Meter,
    pub missing: u64,
    pub duplicates: u64,
    /// Messages that broke the order which their subscription's type promises.
    pub disordered: u64,
    pub reopened: u64,
    /// When the warm-up ended, if it did.
    pub measured_from_unix_ms: Option<u64>,
    pub failure: Option<String>,
}

impl Tally {
    pub fn merge(mut self, other: Self) -> Self {
        self.publish.merge(&other.publish);
        self.consume.merge(&other.consume);
        self.missing += other.missing;
        self.duplicates += other.duplicates;
        self.disordered += other.disordered;
        self.reopened += other.reopened;
        self.measured_from_unix_ms = self.measured_from_unix_ms.or(other.measured_from_unix_ms);
        self.failure = self.failure.or(other.failure);
        self
    }
}

#[derive(Debug, Serialize)]
pub struct Figures {
    pub messages: u64,
    pub payload_bytes: u64,
    /// Still under way when the warm-up ended: part of the rates, and of nothing else here.
    pub messages_left_from_warm_up: u64,
    pub seconds: f64,
    pub messages_per_second: f64,
    pub bytes_per_second: f64,
    /// From the time that each message was due to be sent.
    pub latency: Option<Percentiles>,
}

#[derive(Debug, Serialize)]
pub struct Report {
    mode: Mode,
    /// Over all topics, a plain topic counting as one.
    partitions: usize,
    target_messages_per_second: Option<u64>,
    pub measured_from_unix_ms: Option<u64>,
    pub publish: Option<Figures>,
    /// Over all subscriptions.
    pub consume: Option<Figures>,
    pub publish_timeline: Vec<Second>,
    pub consume_timeline: Vec<Second>,
    pub missing: u64,
    pub duplicates: u64,
    /// How often a broker sent a producer or a consumer away, as when its topic moved.
    pub reopened: u64,
    /// Why the figures are those of an unfinished or faulty run.
    pub failure: Option<String>,
}

impl Report {
    pub(super) fn new(run: &Run, partitions: usize, mut tally: Tally) -> Self {
        let args = &run.args;
        Self {
            mode: args.mode,
            partitions,
            target_messages_per_second: args.rate.map(Into::into),
            measured_from_unix_ms: tally.measured_from_unix_ms,
            publish: (args.mode != Mode::Drain).then(|| tally.publish.figures()),
            consume: matches!(args.mode, Mode::EndToEnd | Mode::Drain)
                .then(|| tally.consume.figures()),
            publish_timeline: take(&mut tally.publish.timeline),
            consume_timeline: take(&mut tally.consume.timeline),
            missing: tally.missing,
            duplicates: tally.duplicates,
            reopened: tally.reopened,
            failure: failure(run, tally),
        }
    }

    pub fn into_result(self) -> anyhow::Result<()> {
        self.failure
            .map_or(Ok(()), |failure| Err(anyhow::anyhow!(failure)))
    }
}

fn failure(run: &Run, tally: Tally) -> Option<String> {
    let args = &run.args;
    let drained = tally.consume.messages / u64::from(args.subscriptions.get());
    let out_of_time = args
        .deadline()
        .is_some_and(|deadline| tally.consume.elapsed >= deadline);
    Some(match args.messages_max() {
        _ if tally.failure.is_some() => return tally.failure,
        _ if run.abort.is_stopped() => "interrupted before the end".into(),
        _ if tally.missing > 0 => format!("{} messages never arrived", tally.missing),
        _ if tally.disordered > 0 => {
            format!("{} messages arrived out of order", tally.disordered)
        }
        _ if args.mode != Mode::Drain || out_of_time => return None,
        _ if drained == 0 => {
            "there is no backlog; build one with --mode backlog and the same topics".into()
        }
        Some(expected) if drained < expected => {
            format!("the backlog ended after {drained} of {expected} messages")
        }
        _ => return None,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stages = [
            ("Published", "receipt", &self.publish),
            ("Consumed", "consumer", &self.consume),
        ];
        for (stage, goal, figures) in stages {
            let Some(figures) = figures else { continue };
            writeln!(
                f,
                "{stage} {} messages ({:.1} MB) in {:.2} s: {} a second, {:.1} MB/s",
                HumanCount(figures.messages),
                figures.payload_bytes as f64 / 1e6,
                figures.seconds,
                HumanCount(figures.messages_per_second.round() as u64),
                figures.bytes_per_second / 1e6,
            )?;
            if figures.messages_left_from_warm_up > 0 {
                let left = HumanCount(figures.messages_left_from_warm_up);
                writeln!(f, "  the rates include {left} more, left from the warm-up")?;
            }
            if let Some(latency) = &figures.latency {
                writeln!(f, "  to the {goal}: {latency}")?;
            }
        }
        if self.reopened > 0 {
            writeln!(
                f,
                "A broker sent a producer or a consumer away {} times.",
                HumanCount(self.reopened)
            )?;
        }
        if self.duplicates > 0 {
            writeln!(
                f,
                "{} messages arrived more than once.",
                HumanCount(self.duplicates)
            )?;
        }
        writeln!(
            f,
            "{}",
            match (&self.failure, self.mode) {
                (Some(_), _) => "The run failed; the figures cover what was done.",
                (None, Mode::Publish | Mode::Backlog) => "Every message was confirmed.",
                (None, Mode::EndToEnd) => "Every message arrived.",
                (None, Mode::Drain) => "No message was skipped.",
            }
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deep_queue_at_the_end_of_the_warm_up_does_not_lower_the_rate() {
        let seconds = Duration::from_secs;
        let window = Window {
            from: seconds(10),
            until: seconds(14),
        };
        // 100 messages pass each second, four seconds after they were sent.
        let mut meter = Meter::default();
        for sent in 0..14 {
            let now = seconds(sent + 4) + seconds(1) / 2;
            meter.record(window, Some(seconds(sent)), now, 100, 1000);
        }
        let figures = meter.figures();
        assert_eq!(figures.messages, 400);
        assert_eq!(figures.messages_left_from_warm_up, 400);
        assert_eq!(figures.seconds, 7.5);
        assert_eq!(figures.messages_per_second, 800.0 / 7.5);
        assert_eq!(figures.bytes_per_second, 8000.0 / 7.5);
        assert_eq!(figures.latency.unwrap().samples, 400);
    }
}
