//! The server's configuration: its keys, and the rules that bind them together.

mod cluster;
mod flags;
mod layers;
mod reference;
mod resources;
mod secrets;
mod sources;
mod tls;
mod values;

use std::ffi::OsString;
use std::fmt::Display;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use bytesize::ByteSize;
use documented::DocumentedFields;
pub(crate) use geminga_coord::MetadataUrl;
use serde::{Deserialize, Serialize};

pub(crate) use self::cluster::Membership;
pub use self::cluster::Roles;
use self::cluster::{ClusterKeys, PeerKeys};
pub use self::flags::Flags;
pub(crate) use self::flags::StoreFlags;
use self::layers::{PROFILES, with_sources};
pub use self::reference::reference;
pub(crate) use self::resources::Resources;
use self::tls::TlsKeys;
use self::values::{BindAddress, ClusterName, CpuList, Host, IoName, LogLevel};
use crate::machine::Machine;

/// Every key, as given. `None` stands for a default that depends on other keys or on the machine.
///
/// The fields' comments, here and in each table, are the text of the [`reference()`].
#[derive(Serialize, Deserialize, DocumentedFields)]
#[serde(default)]
pub(crate) struct Keys {
    /// Holds the metadata store and, by default, the messages. Created if missing, and locked while
    /// the server runs.
    pub data_dir: PathBuf,
    /// Where messages are first written. By default `storage`, in the data directory.
    pub journal_dir: Option<PathBuf>,
    /// Where messages are kept. By default `storage`, in the data directory. If it is not the
    /// journal's directory, every sealed segment is moved here, so that reads stay off the
    /// journal's device.
    pub ledger_dir: Option<PathBuf>,
    /// The IP address of all ports. Without [authentication](security.md), anyone who can reach it
    /// may do anything.
    pub bind: BindAddress,
    /// The host that lookups send clients to; by default the bound address. A standalone server
    /// needs it only for HTTP lookups, and with `bind` at `0.0.0.0` or `::` takes the host in the
    /// request. For a node it is the name that all clients and other nodes dial: no two nodes may
    /// share it with the same ports, and with such a `bind` it is required. A [proxy](proxy.md) needs
    /// none, and names the host in the request unless it has one.
    pub advertise: Option<Host>,
    /// The port for Pulsar's protocol. With 0 a free one is picked, and the `ready` log line names
    /// it.
    pub port: u16,
    /// The port for HTTP. With 0 a free one is picked.
    pub http_port: u16,
    /// Threads that own topics, from 1 to 256. By default one for each CPU, lowered to fit a
    /// container's CPU quota, `memory` and the limit on open files. It may change between starts.
    /// Each is pinned to a CPU if `cpus` is set, or if no CPU is left without a shard.
    pub shards: Option<usize>,
    /// The CPUs for all threads, such as `0-3,8`. By default those that the process may use.
    pub cpus: Option<CpuList>,
    /// The budget for queues and caches, at least 32 MiB a shard. By default 256 MiB a shard, up to
    /// half of the machine or container. When it is spent, the server stops reading from producers.
    pub memory: Option<ByteSize>,
    /// How shards wait for sockets and disks: `uring`, or `epoll` where io_uring is denied. The
    /// second is slower and just as durable. Neither ever falls back to the other.
    pub io: IoName,
    /// The cluster's name, of ASCII letters, digits, `-`, `_` and `.`. A data directory keeps the
    /// name that it was created with, and so does a metadata store: give a cluster its own before the
    /// first start, since `geminga node` has the same default.
    pub cluster_name: ClusterName,
    /// `error`, `warn`, `info`, `debug` or `trace`. Logs go to standard error, in colour on a
    /// terminal unless `NO_COLOR` is set.
    pub log_level: LogLevel,
    /// A [built-in profile's](tuning.md#built-in-profiles) name, or a file. For a file with such a
    /// name, write `./nvme`.
    profile: String,
    /// The [configuration file](configuration.md#sources).
    config: Option<String>,
    /// Required by `geminga node`: any of `broker`, `bookie` and `coord`, with commas between; or
    /// `proxy` alone. A proxy, or a node that is only a broker, keeps no files.
    pub roles: Option<Roles>,
    /// Required by `geminga node`. The [metadata store](metadata.md): `coord://HOST:PEER_PORT,...`,
    /// `etcd://HOST:PORT,...` or `zk://HOST:PORT,...[/PATH]`. A `coord://` list names the first
    /// members, and later any of the present ones.
    pub metadata: Option<MetadataUrl>,
    /// Where other nodes reach this node, unless it is a proxy; by default 3181. It may be 0, for any
    /// free port, except with the `coord` role.
    pub peer_port: Option<u16>,
    /// A bookie's rack or zone. A ledger's copies go to different ones where they can.
    pub rack: Option<ClusterName>,
    /// A node's shard N takes clients on this TCP port plus N, and lookups send them there. Under
    /// QUIC, each shard takes peers on the UDP port of the same number; with both `tls.only` and
    /// `tls.quic`, on the run of numbers after those. With TLS, a second port for each shard
    /// follows those. By default they take any free ports, so set it behind a firewall.
    pub shard_port_base: Option<u16>,
    /// For `geminga node` only. See [Running a cluster](cluster.md).
    pub cluster: ClusterKeys,
    /// For `geminga node` only: the links between nodes.
    pub peer: PeerKeys,
    /// For `geminga node` only: how bookies [restore lost copies](replication.md#repair).
    pub repair: geminga_ledger_client::repair::Config,
    /// For the [proxy role](proxy.md) only.
    pub proxy: geminga_proxy::Config,
    /// Encryption for clients. See [TLS](tls.md).
    pub tls: TlsKeys,
    /// For `--metadata etcd://...`. See [Metadata](metadata.md#tls-and-passwords).
    pub etcd: geminga_coord::etcd::Config,
    /// For `--metadata zk://...`. See [ZooKeeper](zookeeper.md).
    pub zookeeper: geminga_coord::zookeeper::Config,
    /// Any method of [authentication](authentication.md) also turns [authorization](security.md)
    /// on.
    pub auth: geminga_auth::Config,
    /// See [Monitoring](monitoring.md).
    pub metrics: geminga_admin::metrics::Config,
    /// The keys from `auto_create_topics` on apply where no [policy](admin.md#policies) is set.
    /// Give every broker the same. For those keys 0 means no limit, or never, unless the row says
    /// otherwise.
    pub broker: geminga_broker::Config,
    /// The limits on open [transactions](transactions.md) hold at each of the 16 coordinators,
    /// which clients use in turn.
    pub transactions: geminga_broker::transaction::coordinator::Config,
    /// Producers, consumers and readers over [WebSocket](websocket.md), on the HTTP ports of each broker.
    pub websocket: geminga_websocket::Config,
    /// A topic is a chain of ledgers. A closed ledger is deleted once every durable subscription
    /// has acked all of it, unless retention keeps it.
    pub log: geminga_log::Config,
    /// For brokers. See [Tiered storage](tiered-storage.md).
    pub offload: geminga_store::Config,
    /// A bookie's files. [`default.toml`](../hw-profiles/default.toml) gives the reason for each
    /// default.
    pub storage: geminga_bookie::Config,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            data_dir: "data".into(),
            journal_dir: None,
            ledger_dir: None,
            bind: BindAddress(Ipv4Addr::LOCALHOST.into()),
            advertise: None,
            port: 6650,
            http_port: 8080,
            shards: None,
            cpus: None,
            memory: None,
            io: IoName::Uring,
            cluster_name: ClusterName("standalone".to_owned()),
            log_level: LogLevel::Info,
            roles: None,
            metadata: None,
            peer_port: None,
            rack: None,
            shard_port_base: None,
            cluster: ClusterKeys::default(),
            peer: PeerKeys::default(),
            tls: TlsKeys::default(),
            etcd: Default::default(),
            zookeeper: Default::default(),
            auth: Default::default(),
            metrics: Default::default(),
            repair: Default::default(),
            proxy: Default::default(),
            profile: PROFILES[0].0.to_owned(),
            config: None,
            storage: Default::default(),
            log: Default::default(),
            offload: Default::default(),
            broker: Default::default(),
            transactions: Default::default(),
            websocket: Default::default(),
        }
    }
}

impl Keys {
    /// The journal's directory and the ledgers'. By default they are one, so that each byte is
    /// written once.
    pub fn storage_dirs(&self) -> [PathBuf; 2] {
        let inside = || self.data_dir.join("storage");
        [&self.journal_dir, &self.ledger_dir].map(|given| given.clone().unwrap_or_else(inside))
    }

    /// What each shard may have in flight to its disks.
    pub fn io_memory_bytes(&self, roles: Roles) -> usize {
        match roles.bookie {
            true => self.storage.io_memory_bytes(),
            false => 0,
        }
    }

    /// Rules beyond a value's type. A message names, in full, each key that it concerns.
    fn check(&self) -> Result<()> {
        self.tls.check()?;
        self.check_ports_differ()?;
        within("storage", self.storage.validate())?;
        within("repair", self.repair.validate())?;
        within("auth", self.auth.validate())?;
        ensure!(
            !self.auth.certificates || self.tls.client_ca_file.is_some(),
            "auth.certificates needs tls.client_ca_file, the CA that clients' certificates come from"
        );
        within("etcd", self.etcd.validate())?;
        ensure!(
            !self.etcd.is_set() || matches!(self.metadata, Some(MetadataUrl::Etcd(_))),
            "the etcd settings need --metadata etcd://..."
        );
        within("zookeeper", self.zookeeper.validate())?;
        ensure!(
            !self.zookeeper.is_set() || matches!(self.metadata, Some(MetadataUrl::ZooKeeper(..))),
            "the zookeeper settings need --metadata zk://..."
        );
        within("websocket", self.websocket.validate())?;
        self.offload.validate().map_err(anyhow::Error::msg)?;
        within("log", self.log.validate())?;
        within("transactions", self.transactions.validate())?;
        within("broker", self.broker.validate())
    }
}

/// A table's rule begins with the name of a key, which this completes.
fn within(table: &str, checked: Result<(), impl Display>) -> Result<()> {
    checked.map_err(|rule| anyhow!("{table}.{rule}"))
}

/// A complete configuration that this machine can run.
pub struct Config {
    pub(crate) keys: Keys,
    pub(crate) resources: Resources,
}

impl Config {
    pub fn load(
        flags: &Flags,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        Self::load_for(&Machine::probe(), flags, variables)
    }

    fn load_for(
        machine: &Machine,
        flags: &Flags,
        variables: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Result<Self> {
        let (keys, given) = Keys::load(flags, variables)?;
        let resources = Resources::plan(&keys, machine);
        let resources = resources.map_err(|error| with_sources(&error.to_string(), &given))?;
        Ok(Self { keys, resources })
    }
}

#[cfg(test)]
mod tests;
