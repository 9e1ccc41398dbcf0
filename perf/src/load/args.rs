//! The flags of `perf run`, and the quantities that follow from them.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use anyhow::ensure;
use bytesize::ByteSize;
use geminga_netproto::client::{ClientConfig, SubType};
use geminga_remote::{Access, Remote};
use serde::Serialize;

use crate::span_or_zero;

const DURATION_DEFAULT: Duration = Duration::from_secs(10);

/// Enough that a disk is never idle for want of data, and little beside a broker's memory.
const IN_FLIGHT_BYTES_DEFAULT: u64 = 16 << 20;

/// Far above any broker's limit; it only keeps a slip of the finger from exhausting memory.
const ENTRY_BYTES_MAX: u64 = 128 << 20;

/// Likewise, for messages so small that their count is what takes the memory.
const BATCH_MESSAGES_MAX: u64 = 1 << 20;

const PUBLISHING: &str = "Publishing";
const CONSUMING: &str = "Consuming";
const LENGTH: &str = "Length (the first limit reached ends the run)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Publish with nobody subscribed
    Publish,
    /// Publish while consuming, on subscriptions that are deleted afterwards
    EndToEnd,
    /// Create subscriptions, then publish a backlog for them
    Backlog,
    /// Consume a backlog, and delete the subscriptions that it empties
    Drain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    Exclusive,
    Failover,
    Shared,
    KeyShared,
}

#[derive(clap::Args)]
pub struct Args {
    /// The broker's service URL: pulsar://HOST:PORT, or pulsar+ssl://HOST:PORT for TLS
    #[arg(long, default_value = "pulsar://127.0.0.1:6650")]
    pub url: String,
    /// Consume in another cluster, to which the topics are replicated [default: --url]
    #[arg(long, value_name = "URL")]
    pub consumer_url: Option<String>,
    /// What to do
    #[arg(long, value_enum, default_value = "end-to-end")]
    pub mode: Mode,
    /// The topic, or with --topics the stem of NAME-0, NAME-1...
    #[arg(long, value_name = "NAME", default_value = "perf")]
    pub topic: String,
    /// How many topics
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub topics: u32,
    /// Create each topic with this many partitions [default: use the topics as they are]
    #[arg(long, value_name = "N", requires = "admin_url")]
    pub partitions: Option<NonZeroU32>,
    /// The broker's HTTP address, such as http://127.0.0.1:8080, for --partitions
    #[arg(long, value_name = "URL", requires = "partitions")]
    pub admin_url: Option<String>,
    /// Spread each CPU's producers over this many connections, and its consumers over as many
    /// others [default: all share one]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    pub connections: Option<u32>,
    /// Give up on a broker that makes no progress for this long
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = span_or_zero)]
    pub timeout: Duration,

    /// Producers on each topic or partition
    #[arg(
        long,
        value_name = "N",
        default_value = "1",
        help_heading = PUBLISHING
    )]
    pub producers: NonZeroU32,
    /// The payload of one message
    #[arg(long, default_value = "1KiB", help_heading = PUBLISHING)]
    pub size: ByteSize,
    /// Send batches with this much payload, such as 128KiB [default: unbatched]
    #[arg(long, value_name = "SIZE", help_heading = PUBLISHING)]
    pub batch_bytes: Option<ByteSize>,
    /// Messages or batches that one producer may have unconfirmed [default: 16MiB among all]
    #[arg(long, value_name = "N", help_heading = PUBLISHING)]
    pub in_flight: Option<NonZeroU32>,
    /// Messages a second, over all producers; a batch is due as a whole [default: flat out]
    #[arg(long, value_name = "N", help_heading = PUBLISHING)]
    pub rate: Option<NonZeroU64>,
    /// Cycle through this many keys [default: no key]
    #[arg(long, value_name = "N", help_heading = PUBLISHING)]
    pub keys: Option<NonZeroU64>,

    /// The stem of the subscriptions' names
    #[arg(
        long,
        value_name = "NAME",
        default_value = "perf",
        help_heading = CONSUMING
    )]
    pub subscription: String,
    /// Subscriptions on each topic
    #[arg(
        long,
        value_name = "N",
        default_value = "1",
        help_heading = CONSUMING
    )]
    pub subscriptions: NonZeroU32,
    /// Their type
    #[arg(
        long = "type",
        value_name = "TYPE",
        value_enum,
        default_value = "exclusive",
        help_heading = CONSUMING
    )]
    pub kind: Kind,
    /// Consumers on each subscription, in end-to-end mode
    #[arg(
        long,
        value_name = "N",
        default_value = "1",
        help_heading = CONSUMING
    )]
    pub consumers: NonZeroU32,

    /// Publish for this long first, without measuring
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = span_or_zero, help_heading = LENGTH)]
    pub warm_up: Duration,
    /// Stop after this long [default: 10s if publishing with no other limit]
    #[arg(long, value_name = "TIME", value_parser = span_or_zero, help_heading = LENGTH)]
    pub duration: Option<Duration>,
    /// Stop after this many messages; a drain fails if the backlog has fewer
    #[arg(
        long,
        value_name = "N",
        help_heading = LENGTH
    )]
    pub messages: Option<NonZeroU64>,
    /// The same, as this much payload in messages of --size
    #[arg(
        long,
        value_name = "SIZE",
        help_heading = LENGTH
    )]
    pub bytes: Option<ByteSize>,
    /// For scripts: warm up until a line comes on standard input, and stop when that input ends
    #[arg(
        long,
        conflicts_with_all = ["warm_up", "duration"],
        help_heading = LENGTH
    )]
    pub cued: bool,

    #[command(flatten)]
    access: Access,
    /// What `access` comes to, once its files are read.
    #[arg(skip)]
    pub remote: Remote,
}

impl Args {
    pub fn with_credentials(mut self) -> anyhow::Result<Self> {
        self.remote = self.access.open(
            [&self.url]
                .into_iter()
                .chain(&self.consumer_url)
                .chain(&self.admin_url),
        )?;
        Ok(self)
    }

    pub fn validate(&self) -> anyhow::Result<()> {
        let entry_bytes = self.size.max(self.batch_bytes.unwrap_or_default());
        ensure!(
            entry_bytes.0 <= ENTRY_BYTES_MAX,
            "--size and --batch-bytes may be at most 128MiB"
        );
        ensure!(
            self.entry_messages() <= BATCH_MESSAGES_MAX,
            "a batch may hold at most {BATCH_MESSAGES_MAX} messages"
        );
        ensure!(
            self.size.0 > 0 || (self.bytes.is_none() && self.batch_bytes.is_none()),
            "--bytes and --batch-bytes need a --size above zero"
        );
        ensure!(
            self.bytes != Some(ByteSize(0)),
            "--bytes must be above zero"
        );
        ensure!(
            self.duration != Some(Duration::ZERO),
            "--duration must be above zero"
        );
        ensure!(
            self.consumer_url.is_none() || self.mode != Mode::Publish,
            "--consumer-url needs a mode that subscribes"
        );
        ensure!(!self.timeout.is_zero(), "--timeout must be above zero");
        ensure!(
            self.consumers.get() == 1
                || (self.mode == Mode::EndToEnd && self.kind != Kind::Exclusive),
            "--consumers needs end-to-end mode and a --type other than exclusive"
        );
        ensure!(
            self.mode != Mode::Drain
                || (self.warm_up.is_zero() && self.rate.is_none() && !self.cued),
            "a drain runs flat out from the start, so it takes no --warm-up, --rate or --cued"
        );
        Ok(())
    }

    pub fn client_config(&self) -> ClientConfig {
        let default = self.remote.client_config();
        ClientConfig {
            connect_timeout: default.connect_timeout.min(self.timeout),
            operation_timeout: self.timeout,
            ..default
        }
    }

    pub fn topic_names(&self) -> Vec<String> {
        match self.topics {
            1 => vec![self.topic.clone()],
            count => (0..count)
                .map(|index| format!("{}-{index}", self.topic))
                .collect(),
        }
    }

    pub fn sub_type(&self) -> SubType {
        match self.kind {
            Kind::Exclusive => SubType::Exclusive,
            Kind::Failover => SubType::Failover,
            Kind::Shared => SubType::Shared,
            Kind::KeyShared => SubType::KeyShared,
        }
    }

    /// Whether a subscription gives all its messages, in order, to one consumer.
    pub fn is_ordered(&self) -> bool {
        matches!(self.kind, Kind::Exclusive | Kind::Failover)
    }

    /// Where order holds for each key: how far apart a producer's sequence ids of one key are.
    pub fn key_stride(&self) -> Option<u64> {
        let is_keyed = self.kind == Kind::KeyShared && self.mode == Mode::EndToEnd;
        let keys = self.keys.filter(|_| is_keyed)?;
        Some(keys.get().saturating_mul(self.entry_messages()))
    }

    /// The messages in one send.
    pub fn entry_messages(&self) -> u64 {
        let batch = self
            .batch_bytes
            .and_then(|bytes| bytes.0.checked_div(self.size.0));
        batch.unwrap_or(1).max(1)
    }

    pub fn messages_max(&self) -> Option<u64> {
        let by_bytes = self.bytes.map(|bytes| bytes.0.div_ceil(self.size.0));
        by_bytes
            .into_iter()
            .chain(self.messages.map(NonZeroU64::get))
            .min()
    }

    /// When to stop, counted from the start of the warm-up.
    pub fn deadline(&self) -> Option<Duration> {
        let endless = self.messages_max().is_none() && self.mode != Mode::Drain && !self.cued;
        let duration = self.duration.or(endless.then_some(DURATION_DEFAULT));
        duration.map(|duration| self.warm_up + duration)
    }

    /// The window of one of `producers`.
    pub fn sends_in_flight(&self, producers: u64) -> usize {
        let entry_bytes = (self.entry_messages() * self.size.0).max(1024);
        let share = (IN_FLIGHT_BYTES_DEFAULT / producers / entry_bytes).max(2);
        self.in_flight
            .map_or(share as usize, |count| count.get() as usize)
    }
}
