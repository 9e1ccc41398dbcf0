//! The server's flags. Each but `--set` stands for the key with its field's name.

use serde::Serialize;

const NODE_ONLY: &str = "For `geminga node` only";

/// Values stay text here, so that a bad one is reported like a bad value from any other source.
#[derive(clap::Args, Default, Serialize)]
#[command(
    after_help = "Flags beat GEMINGA_* variables, which beat the file, which beats the profile.\n\
                  `geminga settings` lists every key."
)]
pub struct Flags {
    /// Where metadata is kept, and by default messages too [default: data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<String>,
    /// Where messages are first written [default: storage, in the data directory]
    #[arg(long, value_name = "DIR")]
    journal_dir: Option<String>,
    /// Where messages are moved for keeping [default: storage, in the data directory]
    #[arg(long, value_name = "DIR")]
    ledger_dir: Option<String>,
    /// The IP address to listen on [default: 127.0.0.1]
    #[arg(long, value_name = "ADDR")]
    bind: Option<String>,
    /// The host that lookups send clients to, and that other nodes dial
    #[arg(long, value_name = "HOST")]
    advertise: Option<String>,
    /// The port for Pulsar clients; 0 picks a free one [default: 6650]
    #[arg(long)]
    port: Option<String>,
    /// The port for HTTP; 0 picks a free one [default: 8080]
    #[arg(long, value_name = "PORT")]
    http_port: Option<String>,
    /// How many shards to run [default: one for each CPU]
    #[arg(long, value_name = "N")]
    shards: Option<String>,
    /// The CPUs to run on, such as 0-3,8 [default: those the process may use]
    #[arg(long, value_name = "LIST")]
    cpus: Option<String>,
    /// The memory budget, such as 512MiB [default: 256MiB a shard]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// Either uring, or the slower epoll where io_uring is denied [default: uring]
    #[arg(long, value_name = "NAME")]
    io: Option<String>,
    /// The cluster's name [default: standalone]
    #[arg(long, value_name = "NAME")]
    cluster_name: Option<String>,
    /// One of error, warn, info, debug and trace [default: info]
    #[arg(long, value_name = "LEVEL")]
    log_level: Option<String>,
    /// One of nvme, separate-devices, sata-ssd, cloud-block and dev, or a TOML file such as
    /// `geminga perf disk --write-profile` makes [default: default]
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<String>,
    /// A TOML configuration file
    #[arg(long, value_name = "FILE")]
    config: Option<String>,
    /// What this node does: any of broker, bookie and coord, such as broker,bookie; or proxy alone
    #[arg(long, value_name = "LIST", help_heading = NODE_ONLY)]
    roles: Option<String>,
    /// The metadata store: coord://HOST:PEER_PORT[,...], etcd://HOST:PORT[,...] or
    /// zk://HOST:PORT[,...][/PATH]
    #[arg(long, value_name = "URL", help_heading = NODE_ONLY)]
    metadata: Option<String>,
    /// The port for other nodes [default: 3181]
    #[arg(long, value_name = "PORT", help_heading = NODE_ONLY)]
    peer_port: Option<String>,
    /// The rack or zone of this bookie; a ledger's copies go to different ones
    #[arg(long, value_name = "NAME", help_heading = NODE_ONLY)]
    rack: Option<String>,
    /// The first of the ports for clients, one for each shard, or two with TLS [default: any free ports]
    #[arg(long, value_name = "PORT", help_heading = NODE_ONLY)]
    shard_port_base: Option<String>,
    /// Set any key, such as broker.max_message_bytes=1048576; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    #[serde(skip)]
    pub(super) set: Vec<String>,
}

/// Those of a node's flags that lead to its metadata store.
#[derive(clap::Args)]
pub(crate) struct StoreFlags {
    /// A cluster's store, as its nodes name it
    #[arg(long, global = true, value_name = "URL")]
    metadata: Option<String>,
    /// Or the directory of a stopped standalone server or coord member [default: data]
    #[arg(long, global = true, value_name = "DIR", conflicts_with = "metadata")]
    data_dir: Option<String>,
    /// The cluster's name, which coord nodes ask for [default: standalone]
    #[arg(long, global = true, value_name = "NAME")]
    cluster_name: Option<String>,
    /// A node's TOML configuration file
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<String>,
    /// Set any key, such as etcd.user=geminga; may be repeated
    #[arg(long, global = true, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

impl StoreFlags {
    /// The flag then beats a store that the file or a variable names.
    pub fn names_directory(&self) -> bool {
        self.data_dir.is_some()
    }
}

impl From<StoreFlags> for Flags {
    fn from(store: StoreFlags) -> Self {
        Self {
            metadata: store.metadata,
            data_dir: store.data_dir,
            cluster_name: store.cluster_name,
            config: store.config,
            set: store.set,
            ..Self::default()
        }
    }
}
