//! What a seed chooses before the run begins.

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use bytesize::ByteSize;
use geminga::standalone::Options;
use geminga_coord::simulated::Faults;
use geminga_netproto::client::SubType;
use geminga_shard::random;
use geminga_shard::sim::Host;

pub fn one_in(odds: u64) -> bool {
    random::below(odds) == 0
}

pub fn pick<T: Clone>(choices: &[T]) -> T {
    choices[random::below(choices.len() as u64) as usize].clone()
}

/// A random time below one of these numbers of milliseconds.
pub fn up_to_ms(scales: &[u64]) -> Duration {
    Duration::from_micros(random::below(pick(scales) * 1000))
}

#[derive(Clone, Debug)]
pub struct SubscriptionPlan {
    pub name: String,
    pub kind: SubType,
    pub consumers: u64,
    /// Leaves each message until a later server process can deliver it, so that it comes from the
    /// disk and not from a cache.
    pub reads_back: bool,
}

/// A plain topic or one partition.
#[derive(Clone, Debug)]
pub struct LogPlan {
    pub topic: String,
    pub name: String,
    pub producers: u64,
    pub subscriptions: Vec<SubscriptionPlan>,
    pub has_reader: bool,
}

/// What the clients do.
#[derive(Clone, Debug)]
pub struct Traffic {
    pub brokers: Vec<SocketAddr>,
    pub logs: Vec<LogPlan>,
    /// The usual size of a message; a few are many times larger.
    pub message_bytes: u64,
    /// Between a producer's bursts, for [`up_to_ms`].
    pub pauses_ms: &'static [u64],
}

pub struct Plan {
    pub options: Options,
    pub disk_bytes: u64,
    pub metadata_faults: Faults,
    pub traffic: Traffic,
}

impl Plan {
    pub fn draw(host: Host) -> Plan {
        let partitions = pick(&[0, 0, 2, 3]);
        let topics = 1 + random::below(if partitions == 0 { 4 } else { 2 });
        let options = draw_options(host, partitions);
        Plan {
            disk_bytes: pick(&[6 << 20, 10 << 20, 20 << 20]),
            metadata_faults: draw_metadata_faults(),
            traffic: Traffic {
                brokers: vec![options.bind],
                logs: draw_logs(topics, partitions),
                message_bytes: pick(&[20, 300, 1500]),
                pauses_ms: &[1, 1, 20, 1000],
            },
            options,
        }
    }
}

pub fn draw_metadata_faults() -> Faults {
    let unknown_percent = pick(&[0, 0, 2, 10]);
    Faults {
        unknown_percent,
        failed_read_percent: pick(&[0, unknown_percent / 2]),
        ..Faults::default()
    }
}

pub fn draw_logs(topics: u64, partitions: u32) -> Vec<LogPlan> {
    let mut logs = Vec::new();
    for topic in 0..topics {
        let topic = format!("persistent://public/default/topic-{topic}");
        let names = match partitions {
            0 => vec![topic.clone()],
            _ => (0..partitions)
                .map(|index| format!("{topic}-partition-{index}"))
                .collect(),
        };
        logs.extend(names.into_iter().map(|name| draw_log(&topic, name)));
    }
    logs
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = &self.options;
        f.debug_struct("Plan")
            .field("disk_bytes", &self.disk_bytes)
            .field("memory_bytes", &options.memory_bytes)
            .field("ledger_dir", &options.ledger_dir)
            .field("storage", &options.storage)
            .field("log", &options.log)
            .field("metadata_faults", &self.metadata_faults)
            .field("logs", &self.traffic.logs)
            .finish_non_exhaustive()
    }
}

fn draw_log(topic: &str, name: String) -> LogPlan {
    let subscription = |index| {
        let kind = pick(&[
            SubType::Exclusive,
            SubType::Failover,
            SubType::Shared,
            SubType::KeyShared,
        ]);
        let consumers = if kind == SubType::Exclusive {
            1
        } else {
            1 + random::below(3)
        };
        SubscriptionPlan {
            name: format!("sub-{index}"),
            kind,
            consumers,
            reads_back: false,
        }
    };
    let mut subscriptions: Vec<_> = (0..1 + random::below(2)).map(subscription).collect();
    if !one_in(3) {
        let name = "read-back".to_owned();
        subscriptions.push(SubscriptionPlan {
            name,
            kind: SubType::Exclusive,
            consumers: 1,
            reads_back: true,
        });
    }
    LogPlan {
        topic: topic.to_owned(),
        name,
        producers: 1 + random::below(2),
        subscriptions,
        has_reader: one_in(2),
    }
}

/// Everything is tiny, so that a short run rolls over, seals, moves and deletes many times.
pub fn draw_options(host: Host, partitions: u32) -> Options {
    let storage = geminga_bookie::Config {
        segment_bytes: ByteSize::kib(pick(&[64, 256, 1024])),
        batches_in_flight: pick(&[1, 3, 8]),
        prewrite: !one_in(3),
        recycled_segments: pick(&[0, 1, 3]),
        reorder_below_run_bytes: ByteSize::kib(pick(&[4, 64])),
        reorder_delay_ms: pick(&[0, 0, 20, 500]),
        capacity_bytes: ByteSize::mib(pick(&[0, 0, 0, 5])),
        ..geminga_bookie::Config::tiny()
    };
    let log = geminga_log::Config {
        rollover_bytes: ByteSize::kib(pick(&[16, 64, 1024])),
        rollover_entries: pick(&[3, 20, 200]),
        rollover_seconds: pick(&[1, 5]),
        read_ahead_bytes: ByteSize::kib(pick(&[1, 16, 256])),
        ack_flush_ms: pick(&[1, 200]),
        cursor_changes_bytes: ByteSize::b(pick(&[200, 4000])),
        ..Default::default()
    };
    let mut broker = geminga_broker::Config {
        auto_create_partitions: partitions,
        idle_topic_seconds: pick(&[1, 300]),
        max_unacked_per_consumer: pick(&[50, 50_000]),
        key_shared_consistent_hashing: one_in(2),
        ..Default::default()
    };
    crate::features::shrink(&mut broker);
    Options {
        cluster_name: "simulated".to_owned(),
        bind: (host.ip(), 6650).into(),
        advertise: None,
        journal_dir: "/data/storage".into(),
        ledger_dir: pick(&["/data/storage", "/data/storage", "/data/ledgers"]).into(),
        memory_bytes: pick(&[2 << 20, 64 << 20]),
        storage,
        log,
        broker,
        authenticator: None,
        tls: None,
        offloading: None,
        gateway: Default::default(),
    }
}
