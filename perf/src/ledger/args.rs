//! The flags of `perf ledger`.

use std::num::{NonZeroU32, NonZeroU64};
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use geminga_ledger_client::Quorum;

use crate::{span, span_or_zero, store};

/// As in `perf run`.
const IN_FLIGHT_BYTES_DEFAULT: u64 = 16 << 20;

const ENTRY_BYTES_MAX: ByteSize = ByteSize::mib(16);

#[derive(clap::Args)]
pub struct Args {
    /// The bookies that a ledger lies on
    #[arg(long, value_name = "N", default_value = "3")]
    ensemble: u8,
    /// Those that each entry is sent to
    #[arg(long, value_name = "N", default_value = "3")]
    write_quorum: u8,
    /// Those that must sync it before it is confirmed
    #[arg(long, value_name = "N", default_value = "2")]
    ack_quorum: u8,
    /// Ledgers to write at once
    #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub ledgers: u32,
    /// The payload of one entry
    #[arg(long, default_value = "1KiB")]
    pub size: ByteSize,
    /// Entries that one ledger may have unconfirmed [default: 16MiB among all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    in_flight: Option<u32>,
    /// Entries a second, over all ledgers [default: flat out]
    #[arg(long, value_name = "N")]
    pub rate: Option<NonZeroU32>,
    /// Write for this long first, without measuring
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = span_or_zero)]
    pub warm_up: Duration,
    /// Then write for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = span)]
    pub duration: Duration,
    /// Or until this many entries are counted
    #[arg(long, value_name = "N")]
    pub entries: Option<NonZeroU64>,
    /// Write nothing, and only delete the ledgers of runs that were killed
    #[arg(long, conflicts_with_all = ["ensemble", "write_quorum", "ack_quorum", "ledgers", "size", "in_flight", "rate", "warm_up", "duration", "entries"])]
    pub clean_up: bool,
    #[command(flatten)]
    pub store: store::Args,
}

impl Args {
    pub fn validate(&self) -> anyhow::Result<Quorum> {
        ensure!(
            self.size <= ENTRY_BYTES_MAX,
            "--size may be at most {ENTRY_BYTES_MAX}"
        );
        let (ensemble, write, ack) = (self.ensemble, self.write_quorum, self.ack_quorum);
        Quorum::new(ensemble, write, ack).with_context(|| {
            format!(
                "--ensemble, --write-quorum and --ack-quorum are {ensemble}/{write}/{ack}, but \
                 none may be above the one before it or below 1"
            )
        })
    }

    /// The window of one ledger.
    pub fn entries_in_flight(&self) -> usize {
        let share = IN_FLIGHT_BYTES_DEFAULT / u64::from(self.ledgers) / self.size.0.max(1024);
        self.in_flight.map_or(share.max(2), u64::from) as usize
    }
}
