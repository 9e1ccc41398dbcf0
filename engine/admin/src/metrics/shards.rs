//! Each shard's load, queues, stalls and memory.

use std::collections::BTreeMap;

use geminga_bookie::Bookie;
use geminga_broker::stats::survey::ShardReading;
use geminga_ledger_client::{Event, Ledgers};
use geminga_shard::{BufferPool, Durations, Load, PerShard, ShardId, Stalls};
use tokio::time::timeout;

use super::gather::SHARD_PATIENCE;
use super::text::Kind::{Counter, Gauge, Histogram};
use super::text::{Family, Labels, Text, flag};

/// What a scrape looks at on one shard, besides the broker.
pub struct Probe {
    ledgers: Ledgers,
    bookie: Option<Bookie>,
    pool: BufferPool,
}

impl Probe {
    pub fn new(ledgers: &Ledgers, bookie: Option<&Bookie>, pool: &BufferPool) -> Self {
        Self {
            ledgers: ledgers.clone(),
            bookie: bookie.cloned(),
            pool: pool.clone(),
        }
    }

    fn read(&self) -> Probed {
        Probed {
            quorum_waits: self.ledgers.quorum_waits(),
            events: self.ledgers.counters().snapshot(),
            suspends_deletion: self.ledgers.suspends_deletion(),
            bookie: self.bookie.as_ref().map(Bookie::reading),
            memory: Memory::of(&self.pool),
        }
    }
}

#[derive(Clone)]
pub(super) struct Probed {
    pub quorum_waits: Durations,
    pub events: BTreeMap<Event, u64>,
    pub suspends_deletion: bool,
    pub bookie: Option<geminga_bookie::Reading>,
    memory: Memory,
}

#[derive(Clone, Copy)]
struct Memory {
    used_bytes: usize,
    limit_bytes: usize,
}

impl Memory {
    fn of(pool: &BufferPool) -> Self {
        Self {
            used_bytes: pool.budget().used(),
            limit_bytes: pool.budget().limit(),
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Shard {
    has_answered: bool,
    /// Its topics are read in the background, which may lag on a shard that serves clients well.
    pub is_surveyed: Option<bool>,
    pub probed: Option<Probed>,
    pub broker: Option<ShardReading>,
    load: Load,
    stalls: Stalls,
    peer_memory: Option<Memory>,
}

impl Shard {
    pub async fn refresh(
        &mut self,
        id: ShardId,
        probes: &PerShard<Probe>,
        peer_pool: Option<&BufferPool>,
    ) {
        let own = probes.clone();
        let look = async move || (geminga_shard::load(), own.get(id).map(|it| it.read()));
        let answer = timeout(SHARD_PATIENCE, probes.shards().spawn_on(id, look)).await;
        self.has_answered = answer.is_ok();
        if let Ok(answer) = answer {
            (self.load, self.probed) = answer;
        }
        self.stalls = probes.shards().stalls(id);
        self.peer_memory = peer_pool.map(Memory::of);
    }
}

#[rustfmt::skip]
const RUNTIME: &[Family<Shard>] = &[
    ("geminga_shard_up", Gauge, "Whether the shard answered this scrape. If not, its figures are old.", |it| flag(it.has_answered)),
    ("geminga_shard_busy_seconds_total", Counter, "Time spent running tasks.", |it| it.load.runs.sum_seconds()),
    ("geminga_shard_stalls_total", Counter, "Times that it had work and finished no task's turn for 10 ms or more.", |it| it.stalls.count as f64),
    ("geminga_shard_stalled_seconds_total", Counter, "Time spent in stalls.", |it| it.stalls.time.as_secs_f64()),
    ("geminga_shard_tasks", Gauge, "Tasks, whether ready or waiting.", |it| it.load.tasks as f64),
    ("geminga_shard_queued_tasks", Gauge, "Tasks that serve clients and wait for the core.", |it| it.load.foreground_queue as f64),
    ("geminga_shard_queued_background_tasks", Gauge, "Background tasks that wait for the core.", |it| it.load.background_queue as f64),
    ("geminga_shard_foreign_wakes_total", Counter, "Times that another thread woke one of its tasks.", |it| it.load.wakes_from_other_threads as f64),
];

#[rustfmt::skip]
const SURVEY: &[Family<bool>] = &[
    ("geminga_shard_topics_complete", Gauge, "Whether this scrape has all of its topics.", |it| flag(*it)),
];

#[rustfmt::skip]
const BROKER: &[Family<ShardReading>] = &[
    ("geminga_shard_topics", Gauge, "Topics in memory.", |it| it.stats.loaded_topics as f64),
    ("geminga_shard_in_entries_total", Counter, "Messages or batches that have had their receipts.", |it| it.stats.entries_in as f64),
    ("geminga_shard_out_entries_total", Counter, "Messages or batches sent to consumers.", |it| it.stats.entries_out as f64),
    ("geminga_shard_relayed_commands_total", Counter, "Commands for its topics from connections on other shards.", |it| it.stats.relayed_commands as f64),
    ("geminga_shard_publish_queue_bytes", Gauge, "Taken from producers and not answered yet.", |it| it.intake_bytes as f64),
    ("geminga_offload_ledgers_total", Counter, "Ledgers offloaded and verified.", |it| it.offload.offloaded_ledgers as f64),
    ("geminga_offload_written_bytes_total", Counter, "Written to object stores.", |it| it.offload.written_bytes as f64),
    ("geminga_offload_read_bytes_total", Counter, "Read from object stores.", |it| it.offload.read_bytes as f64),
    ("geminga_offload_write_errors_total", Counter, "Attempts to offload a ledger that failed.", |it| it.offload.write_errors as f64),
    ("geminga_offload_read_errors_total", Counter, "Reads from object stores that failed or were damaged.", |it| it.offload.read_errors as f64),
    ("geminga_offload_delete_errors_total", Counter, "Attempts to delete objects that failed.", |it| it.offload.delete_errors as f64),
];

#[rustfmt::skip]
const BOOKIE: &[Family<geminga_bookie::Reading>] = &[
    ("geminga_shard_journal_queue_bytes", Gauge, "Records that wait for a journal write to begin.", |it| it.journal.queued_bytes as f64),
];

#[rustfmt::skip]
const MEMORY: &[Family<Memory>] = &[
    ("geminga_shard_memory_used_bytes", Gauge, "Buffers charged to a pool's budget.", |it| it.used_bytes as f64),
    ("geminga_shard_memory_limit_bytes", Gauge, "A pool's budget, at which its sockets are no longer read.", |it| it.limit_bytes as f64),
];

pub(super) fn write(text: &mut Text, cluster: &Labels, shards: &[Shard]) {
    let label = |id: usize| cluster.with("shard", &id.to_string());
    let labels = Vec::from_iter((0..shards.len()).map(label));
    let rows = Vec::from_iter(labels.iter().zip(shards));
    text.few(RUNTIME, &rows);
    text.few(SURVEY, &having(&rows, |it| it.is_surveyed.as_ref()));
    text.few(BROKER, &having(&rows, |it| it.broker.as_ref()));
    text.few(
        BOOKIE,
        &having(&rows, |it| it.probed.as_ref()?.bookie.as_ref()),
    );

    let mut pools = Vec::new();
    for (labels, shard) in &rows {
        let own = shard.probed.as_ref().map(|it| it.memory);
        for (pool, memory) in [("main", own), ("peers", shard.peer_memory)] {
            pools.extend(memory.map(|memory| (labels.with("pool", pool), memory)));
        }
    }
    let pools = Vec::from_iter(pools.iter().map(|(labels, memory)| (labels, memory)));
    text.few(MEMORY, &pools);

    let help = "How long tasks ran between two looks at I/O.";
    text.family("geminga_shard_run_seconds", Histogram, help);
    for (labels, shard) in rows {
        text.durations(labels, &shard.load.runs);
    }
}

fn having<'a, T>(
    rows: &[(&'a Labels, &'a Shard)],
    part: fn(&Shard) -> Option<&T>,
) -> Vec<(&'a Labels, &'a T)> {
    let row = |&(labels, shard)| Some((labels, part(shard)?));
    rows.iter().filter_map(row).collect()
}
