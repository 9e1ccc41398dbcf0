//! The flags of `perf quorum`.

use std::num::NonZeroU64;
use std::time::Duration;

use bytesize::ByteSize;
use geminga_ledger_client::Quorum;
use geminga_remote::Access;

use super::choice::Percentile;
use super::faults::Domain;
use crate::{span, span_or_zero};

const TARGET: &str = "The target";
const LOAD: &str = "The load";

#[derive(clap::Args)]
pub struct Args {
    /// The HTTP address of one of the cluster's brokers
    #[arg(long, value_name = "URL", default_value = "http://127.0.0.1:8080")]
    pub admin_url: String,
    /// What to try, such as 2/2/2,3/3/2 [default: the usual ones that the cluster has bookies for]
    #[arg(long, value_name = "E/QW/QA,...", value_delimiter = ',')]
    pub quorums: Vec<Quorum>,

    /// Messages a second that must be carried, and at which latency is measured [default: half of
    /// what the slowest quorum carries]
    #[arg(long, value_name = "N", help_heading = TARGET)]
    pub rate: Option<NonZeroU64>,
    /// The longest that a receipt may take at that rate, such as 5ms [default: any]
    #[arg(long, value_name = "TIME", value_parser = span, help_heading = TARGET)]
    pub latency: Option<Duration>,
    /// The percentile that --latency applies to
    #[arg(
        long,
        value_name = "PERCENTILE",
        default_value = "p99",
        requires = "latency",
        help_heading = TARGET
    )]
    pub at: Percentile,
    /// How many may be destroyed with no acknowledged message lost
    #[arg(long, value_name = "N", default_value = "1", help_heading = TARGET)]
    pub destroyed: u8,
    /// How many may be down with publishing going on, also if a topic's broker goes with them
    #[arg(long, value_name = "N", default_value = "1", help_heading = TARGET)]
    pub down: u8,
    /// How many may be very slow or frozen while receipts go on without them
    #[arg(long, value_name = "N", default_value = "0", help_heading = TARGET)]
    pub slow: u8,
    /// What those three count
    #[arg(long, value_name = "WHAT", default_value = "bookies", help_heading = TARGET)]
    pub of: Domain,

    /// The payload of one message
    #[arg(long, default_value = "1KiB", help_heading = LOAD)]
    pub size: ByteSize,
    /// Send batches with this much payload, such as 128KiB [default: unbatched]
    #[arg(long, value_name = "SIZE", help_heading = LOAD)]
    pub batch_bytes: Option<ByteSize>,
    /// The topic's partitions, each with one producer
    #[arg(long, value_name = "N", default_value = "4", value_parser = clap::value_parser!(u32).range(1..=1000), help_heading = LOAD)]
    pub partitions: u32,
    /// The length of one measurement
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = span, help_heading = LOAD)]
    pub duration: Duration,
    /// The rest before each, while the bookies free what the last one wrote
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = span_or_zero, help_heading = LOAD)]
    pub pause: Duration,
    /// How often to go through the quorums; each figure is the median
    #[arg(long, value_name = "N", default_value = "3", value_parser = clap::value_parser!(u8).range(1..), help_heading = LOAD)]
    pub rounds: u8,

    #[command(flatten)]
    pub access: Access,
}
