//! The flags of `perf ledger`.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use geminga_coord::etcd;
use geminga_ledger_client::Quorum;
use geminga_netproto::peer::{Credentials, Quic, Transport};

use crate::{span, span_or_zero};

/// As in `perf run`.
const IN_FLIGHT_BYTES_DEFAULT: u64 = 16 << 20;

const ENTRY_BYTES_MAX: ByteSize = ByteSize::mib(16);

const PEERS: &str = "For a cluster with certificates between its nodes";
const ETCD: &str = "For an etcd with TLS or users";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Encrypted {
    Quic,
    Tls,
}

#[derive(clap::Args)]
pub struct Args {
    /// The cluster's metadata store: coord://HOST:PEER_PORT or etcd://HOST:PORT[,...]
    #[arg(long, value_name = "URL")]
    pub metadata: String,
    /// The cluster's name
    #[arg(long, value_name = "NAME", default_value = "standalone")]
    pub cluster_name: String,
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

    /// The cluster's CA, as a PEM file
    #[arg(long, value_name = "FILE", help_heading = PEERS, requires_all = ["cert_file", "key_file"])]
    ca_file: Option<PathBuf>,
    /// A certificate from that CA, such as a node's
    #[arg(long, value_name = "FILE", help_heading = PEERS, requires = "ca_file")]
    cert_file: Option<PathBuf>,
    /// Its key
    #[arg(long, value_name = "FILE", help_heading = PEERS, requires = "ca_file")]
    key_file: Option<PathBuf>,
    /// As the nodes have peer.transport
    #[arg(long, value_enum, default_value = "quic", help_heading = PEERS, requires = "ca_file")]
    transport: Encrypted,

    /// As the nodes have etcd.ca_file
    #[arg(long, value_name = "FILE", help_heading = ETCD)]
    etcd_ca_file: Option<PathBuf>,
    /// As the nodes have etcd.cert_file
    #[arg(long, value_name = "FILE", help_heading = ETCD)]
    etcd_cert_file: Option<PathBuf>,
    /// As the nodes have etcd.key_file
    #[arg(long, value_name = "FILE", help_heading = ETCD)]
    etcd_key_file: Option<PathBuf>,
    /// As the nodes have etcd.user
    #[arg(long, value_name = "NAME", help_heading = ETCD)]
    etcd_user: Option<String>,
    /// As the nodes have etcd.password_file
    #[arg(long, value_name = "FILE", help_heading = ETCD)]
    etcd_password_file: Option<PathBuf>,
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

    pub fn transport(&self) -> anyhow::Result<Transport> {
        let (Some(ca), Some(certificate), Some(key)) =
            (&self.ca_file, &self.cert_file, &self.key_file)
        else {
            return Ok(Transport::Tcp);
        };
        let credentials = Credentials::load(ca, certificate, key)?;
        Ok(match self.transport {
            Encrypted::Quic => Transport::Quic(Quic {
                credentials,
                first_shard_port: None,
            }),
            Encrypted::Tls => Transport::Tls(credentials),
        })
    }

    pub fn etcd(&self) -> etcd::Config {
        etcd::Config {
            ca_file: self.etcd_ca_file.clone(),
            cert_file: self.etcd_cert_file.clone(),
            key_file: self.etcd_key_file.clone(),
            user: self.etcd_user.clone(),
            password_file: self.etcd_password_file.clone(),
        }
    }

    /// The window of one ledger.
    pub fn entries_in_flight(&self) -> usize {
        let share = IN_FLIGHT_BYTES_DEFAULT / u64::from(self.ledgers) / self.size.0.max(1024);
        self.in_flight.map_or(share.max(2), u64::from) as usize
    }
}
