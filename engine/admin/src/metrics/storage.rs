//! The ledger client and the bookie, summed over the shards, and under BookKeeper's names where it
//! has them.

use std::array;
use std::time::{Duration, Instant};

use geminga_bookie::{Reading, Space};
use geminga_ledger_client::Event;
use geminga_shard::Durations;

use super::cluster::View;
use super::shards::Shard;
use super::text::Kind::{Counter, Gauge, Histogram, Summary};
use super::text::{Family, Labels, Text, flag};

/// Quantiles cover between one and two of these, if scrapes come that often.
const WINDOW: Duration = Duration::from_secs(60);

/// BookKeeper's, spelt as dashboards ask for them.
const QUANTILES: [(&str, f64); 7] = [
    ("0.5", 0.5),
    ("0.75", 0.75),
    ("0.95", 0.95),
    ("0.99", 0.99),
    ("0.999", 0.999),
    ("0.9999", 0.9999),
    ("1.0", 1.0),
];

/// What a bookie times.
#[derive(Clone, Copy)]
enum Timed {
    Adds,
    FailedAdds,
    Reads,
    FailedReads,
    Syncs,
}

/// By [`Timed`].
type Timings = [Durations; 5];

fn timings_of(reading: &Reading) -> [&Durations; 5] {
    let Reading { adds, reads, .. } = reading;
    let syncs = &reading.journal.syncs;
    [
        &adds.served,
        &adds.failed,
        &reads.served,
        &reads.failed,
        syncs,
    ]
}

/// The totals at the starts of the last two windows.
pub(super) struct Windows {
    older: Timings,
    newer: (Instant, Timings),
}

impl Windows {
    pub fn new() -> Self {
        Self {
            older: Timings::default(),
            newer: (Instant::now(), Timings::default()),
        }
    }

    fn recent(&mut self, totals: &Timings, now: Instant) -> Timings {
        if now - self.newer.0 >= WINDOW {
            self.older = std::mem::replace(&mut self.newer, (now, totals.clone())).1;
        }
        array::from_fn(|it| totals[it].since(&self.older[it]).unwrap_or_default())
    }
}

pub(super) struct Storage {
    quorum_waits: Durations,
    events: Vec<(&'static str, u64)>,
    suspends_deletion: bool,
    bookie: Option<Bookie>,
}

struct Bookie {
    /// At least one.
    shards: Vec<Reading>,
    is_withdrawn: bool,
    totals: Timings,
    recent: Timings,
}

impl Storage {
    /// `None` if the node neither writes nor stores ledgers.
    pub fn of(shards: &[Shard], cluster: Option<&View>, windows: &mut Windows) -> Option<Self> {
        let probed = Vec::from_iter(shards.iter().filter_map(|shard| shard.probed.as_ref()));
        let (mut quorum_waits, mut totals) = (Durations::default(), Timings::default());
        probed
            .iter()
            .for_each(|it| quorum_waits += &it.quorum_waits);
        let shards = Vec::from_iter(probed.iter().filter_map(|it| it.bookie.clone()));
        for (total, part) in shards.iter().flat_map(|it| (0..).zip(timings_of(it))) {
            totals[total] += part;
        }
        let count = |event| probed.iter().filter_map(|it| it.events.get(&event)).sum();
        let bookie = shards.first().map(|first| first.id).map(|id| Bookie {
            shards,
            is_withdrawn: cluster.is_some_and(|view| view.has_withdrawn(id)),
            recent: windows.recent(&totals, Instant::now()),
            totals,
        });
        (!probed.is_empty()).then(|| Self {
            quorum_waits,
            events: Event::NAMED
                .map(|(event, name)| (name, count(event)))
                .into(),
            suspends_deletion: probed.iter().any(|it| it.suspends_deletion),
            bookie,
        })
    }

    pub fn write(&self, text: &mut Text, cluster: &Labels) {
        let help = "From sending an entry to bookies until an ack quorum has it on disk.";
        text.family("geminga_quorum_wait_seconds", Histogram, help);
        text.durations(cluster, &self.quorum_waits);
        let help = "Times that writing, reading or repairing a ledger worked around a fault.";
        text.family("geminga_ledger_events_total", Counter, help);
        for &(event, count) in &self.events {
            text.sample(&cluster.with("event", event), count as f64);
        }
        let help = "Whether nothing is deleted, since restored metadata may be out of date.";
        text.family("geminga_deletion_suspended", Gauge, help);
        text.sample(cluster, flag(self.suspends_deletion));
        if let Some(bookie) = &self.bookie {
            bookie.write(text, cluster);
        }
    }
}

#[rustfmt::skip]
const BOOKIE: &[Family<Bookie>] = &[
    ("bookie_SERVER_STATUS", Gauge, "1 if the bookie takes new ledgers, and 0 if it is full, in limbo or withdrawn.", |it| flag(!(it.is_withdrawn || it.shards[0].is_full || it.shards[0].in_limbo))),
    ("bookie_WRITE_BYTES", Counter, "Payload stored.", |it| it.sum(|shard| shard.adds.bytes)),
    ("bookie_READ_BYTES", Counter, "Payload read.", |it| it.sum(|shard| shard.reads.bytes)),
    ("bookie_journal_JOURNAL_WRITE_BYTES", Counter, "Written to the journal, with headers and padding.", |it| it.sum(|shard| shard.journal.written_bytes)),
    ("bookie_journal_JOURNAL_QUEUE_SIZE", Gauge, "Records that wait for a journal write to begin.", |it| it.sum(|shard| shard.journal.queued_records as u64)),
    ("bookie_journal_JOURNAL_FORCE_WRITE_QUEUE_SIZE", Gauge, "Journal writes under way.", |it| it.sum(|shard| shard.journal.batches_in_flight as u64)),
    ("bookie_ledger_writable_dirs", Gauge, "1 if the ledger directory takes data, and otherwise 0.", |it| flag(!it.shards[0].is_full)),
    ("geminga_storage_full", Gauge, "Whether the bookie has too little room for producers.", |it| flag(it.shards[0].is_full)),
    ("geminga_storage_in_limbo", Gauge, "Whether the bookie has lost data, and awaits repair.", |it| flag(it.shards[0].in_limbo)),
];

#[rustfmt::skip]
const SPACE: &[Family<Space>] = &[
    ("geminga_storage_capacity_bytes", Gauge, "The size of a directory's device, or storage.capacity_bytes if that is less.", |it| it.capacity_bytes as f64),
    ("geminga_storage_free_bytes", Gauge, "Free space above the reserve.", |it| it.free_bytes as f64),
];

/// With what succeeded and what failed. A failed sync ends the process.
#[rustfmt::skip]
const SUMMARIES: [(&str, &str, &[Timed]); 4] = [
    ("bookkeeper_server_ADD_ENTRY", "Milliseconds from accepting an entry until it is durable.", &[Timed::Adds, Timed::FailedAdds]),
    ("bookkeeper_server_READ_ENTRY", "Milliseconds for the read that fetched an entry.", &[Timed::Reads, Timed::FailedReads]),
    ("bookie_journal_JOURNAL_ADD_ENTRY", "The same as bookkeeper_server_ADD_ENTRY, since the journal is the store.", &[Timed::Adds, Timed::FailedAdds]),
    ("bookie_journal_JOURNAL_SYNC", "Milliseconds for a synced write of the journal.", &[Timed::Syncs]),
];

impl Bookie {
    fn sum(&self, of: fn(&Reading) -> u64) -> f64 {
        self.shards.iter().map(of).sum::<u64>() as f64
    }

    fn write(&self, text: &mut Text, cluster: &Labels) {
        text.singles(BOOKIE, cluster, self);
        let spaces = &self.shards[0].spaces;
        let directories = ["journal", "ledgers"].map(|name| cluster.with("directory", name));
        let rows = directories[directories.len() - spaces.len()..].iter();
        text.few(SPACE, &Vec::from_iter(rows.zip(spaces)));

        let help = "A synced write of the journal.";
        text.family("geminga_journal_sync_seconds", Histogram, help);
        text.durations(cluster, &self.totals[Timed::Syncs as usize]);
        for (name, help, outcomes) in SUMMARIES {
            text.family(name, Summary, help);
            for (&timed, success) in outcomes.iter().zip(["true", "false"]) {
                self.summary(text, &cluster.with("success", success), timed);
            }
        }
    }

    fn summary(&self, text: &mut Text, labels: &Labels, timed: Timed) {
        let (total, recent) = (&self.totals[timed as usize], &self.recent[timed as usize]);
        for (name, quantile) in QUANTILES {
            let time = recent.quantile(quantile);
            let ms = time.map_or(f64::NAN, |time| time.as_micros() as f64 / 1e3);
            text.sample(&labels.with("quantile", name), ms);
        }
        text.part("_sum", labels, total.sum_seconds() * 1e3);
        text.part("_count", labels, total.count() as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_write_stays_in_the_quantiles_for_one_to_two_minutes() {
        let (mut windows, mut totals) = (Windows::new(), Timings::default());
        let start = Instant::now();
        totals[0].record(Duration::from_secs(1), 1);
        let mut seen_at =
            |seconds| windows.recent(&totals, start + Duration::from_secs(seconds))[0].count() == 1;
        let seen = [0, 30, 60, 119, 120].map(&mut seen_at);
        assert_eq!(seen, [true, true, true, true, false]);
    }
}
