//! The keys that only a cluster's node has.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use documented::DocumentedFields;
use geminga_coord::MetadataUrl;
use geminga_log::Quorum;
use geminga_netproto::peer::{Credentials, Quic, Transport};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Keys;
use crate::{node, wiring};

const PEER_PORT_DEFAULT: u16 = 3181;
const PEER_FILES: &str = "peer.ca_file, peer.cert_file and peer.key_file";

/// A list such as `"broker,bookie"` or `["broker", "bookie"]`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "String")]
pub struct Roles {
    pub broker: bool,
    pub bookie: bool,
    pub coord: bool,
    /// It goes with no other.
    pub proxy: bool,
}

impl Roles {
    /// All that can share a node.
    pub const ALL: Self = Self {
        broker: true,
        bookie: true,
        coord: true,
        proxy: false,
    };
}

impl TryFrom<Value> for Roles {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        const FIX: &str =
            "expected one or more of broker, bookie and coord, with commas between, or proxy alone";
        let names: Vec<String> = match value {
            Value::String(text) => text.split(',').map(str::to_owned).collect(),
            list => serde_json::from_value(list).or(Err(FIX))?,
        };
        let mut roles = Self::default();
        for name in names {
            match name.trim() {
                "broker" => roles.broker = true,
                "bookie" => roles.bookie = true,
                "coord" => roles.coord = true,
                "proxy" => roles.proxy = true,
                _ => return Err(FIX),
            }
        }
        if roles.proxy && (roles.broker || roles.bookie || roles.coord) {
            return Err(
                "expected proxy alone: it runs as a node of its own, in front of the others",
            );
        }
        (roles != Self::default()).then_some(roles).ok_or(FIX)
    }
}

impl From<Roles> for String {
    fn from(
        Roles {
            broker,
            bookie,
            coord,
            proxy,
        }: Roles,
    ) -> Self {
        let names = [
            (broker, "broker"),
            (bookie, "bookie"),
            (coord, "coord"),
            (proxy, "proxy"),
        ];
        let held: Vec<_> = names
            .into_iter()
            .filter_map(|(held, name)| held.then_some(name))
            .collect();
        held.join(",")
    }
}

/// The `[cluster]` table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, DocumentedFields)]
#[serde(default)]
pub struct ClusterKeys {
    /// Ensemble, write quorum and ack quorum, for namespaces with no `persistence` policy. Give
    /// every node the same.
    pub quorum: Quorum,
    /// How long a silent node counts as alive. A broker that refuses connections is replaced
    /// sooner.
    pub lease_seconds: std::num::NonZeroU32,
}

impl Default for ClusterKeys {
    fn default() -> Self {
        Self {
            quorum: Quorum::new(3, 3, 2).expect("these sizes are in order"),
            lease_seconds: const { std::num::NonZeroU32::new(3).unwrap() },
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TransportName {
    #[default]
    Tcp,
    Tls,
    Quic,
}

/// The `[peer]` table.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, DocumentedFields)]
#[serde(default)]
pub struct PeerKeys {
    /// `tcp`, or `tls` or `quic` with [mutual TLS](tls.md#between-nodes), which client
    /// authentication needs. All nodes must use the same.
    transport: TransportName,
    /// For `tls` and `quic`: the cluster's CA, as a [PEM file](peer-protocol.md#certificates).
    ca_file: Option<PathBuf>,
    /// This node's certificate, from that CA.
    cert_file: Option<PathBuf>,
    /// The key of `peer.cert_file`.
    key_file: Option<PathBuf>,
}

impl PeerKeys {
    fn transport(
        &self,
        first_shard_port: Option<u16>,
        clients_ca: Option<&Path>,
    ) -> Result<Transport> {
        let files = [&self.ca_file, &self.cert_file, &self.key_file];
        let credentials = |name| match files {
            [Some(ca), Some(certificate), Some(key)] => Ok(Credentials::load_apart_from(
                clients_ca,
                ca,
                certificate,
                key,
            )?),
            _ => bail!("peer.transport = {name} needs all of {PEER_FILES}"),
        };
        Ok(match self.transport {
            TransportName::Tcp if files.iter().any(|file| file.is_some()) => {
                bail!(
                    "{PEER_FILES} are only for peer.transport = tls or quic; tcp is not encrypted"
                )
            }
            TransportName::Tcp => Transport::Tcp,
            TransportName::Tls => Transport::Tls(credentials("tls")?),
            TransportName::Quic => Transport::Quic(Quic {
                credentials: credentials("quic")?,
                first_shard_port,
            }),
        })
    }
}

/// What a node's keys come to.
pub(crate) struct Membership {
    pub roles: Roles,
    pub metadata: MetadataUrl,
    host: String,
    pub peer_port: u16,
    pub transport: Transport,
}

impl Membership {
    pub fn options(self, keys: &Keys, base: wiring::Options, http_port: u16) -> node::Options {
        node::Options {
            base,
            roles: self.roles,
            host: self.host,
            peer_port: self.peer_port,
            http_port,
            shard_port_base: keys.shard_port_base,
            rack: keys.rack.clone().map(|name| name.0).unwrap_or_default(),
            transport: self.transport,
            lease: Duration::from_secs(keys.cluster.lease_seconds.get().into()),
            ledgers: geminga_ledger_client::Config::new(keys.cluster.quorum),
            repair: keys.repair.clone(),
        }
    }
}

impl Keys {
    pub fn check_standalone(&self) -> Result<()> {
        let given = [
            ("roles", self.roles.is_some()),
            ("metadata", self.metadata.is_some()),
            ("peer_port", self.peer_port.is_some()),
            ("rack", self.rack.is_some()),
            ("shard_port_base", self.shard_port_base.is_some()),
            ("[cluster]", self.cluster != ClusterKeys::default()),
            ("[peer]", self.peer != PeerKeys::default()),
            ("[repair]", self.repair != Default::default()),
            ("[proxy]", self.proxy != Default::default()),
        ];
        match given.into_iter().find(|&(_, is_given)| is_given) {
            Some((key, _)) => {
                bail!("{key} is only for `geminga node`; remove it, or run that command")
            }
            None => Ok(()),
        }
    }

    /// The rest of a cluster's settings are taken, so that its nodes can share one file.
    fn check_proxy(&self) -> Result<()> {
        let given = [
            ("peer_port", self.peer_port.is_some()),
            ("rack", self.rack.is_some()),
            ("shard_port_base", self.shard_port_base.is_some()),
            ("tls.quic", self.tls.quic),
        ];
        match given.into_iter().find(|&(_, is_given)| is_given) {
            Some((key, _)) => bail!("{key} is not for the proxy role; remove it"),
            None => Ok(()),
        }
    }

    /// For a command that dials nodes, and listens nowhere.
    pub fn transport(&self) -> Result<Transport> {
        (self.peer).transport(None, self.tls.client_ca_file.as_deref())
    }

    pub fn membership(&self, shards: usize) -> Result<Membership> {
        let roles = self
            .roles
            .context("a node needs --roles, such as --roles broker,bookie")?;
        let metadata = self
            .metadata
            .clone()
            .context("a node needs --metadata, such as --metadata coord://127.0.0.1:3181")?;
        ensure!(
            !roles.coord || matches!(metadata, MetadataUrl::Coord(_)),
            "the coord role serves a store of its own; drop it from --roles to use etcd or \
             ZooKeeper"
        );
        if roles.proxy {
            self.check_proxy()?;
        }
        let host = match (&self.advertise, self.bind.0) {
            (Some(host), _) => host.0.clone(),
            (None, ip) if ip.is_unspecified() && !roles.proxy => {
                bail!("a node that binds {ip} needs --advertise, to tell others where it is")
            }
            (None, IpAddr::V6(ip)) => format!("[{ip}]"),
            (None, ip) => ip.to_string(),
        };
        let count = self.shard_port_count(shards);
        let fits = |base: u16| base > 0 && usize::from(base) + count <= 1 << 16;
        ensure!(
            self.shard_port_base.is_none_or(fits),
            "shard_port_base must leave room for {count} ports between 1 and 65535"
        );
        let peer_port = self.peer_port.unwrap_or(PEER_PORT_DEFAULT);
        if let Some(base) = self.shard_port_base {
            let is_a_shards = |port: &u16| {
                port.checked_sub(base)
                    .is_some_and(|it| usize::from(it) < count)
            };
            if let Some(port) = self
                .ports()
                .map(|(_, port)| port)
                .chain([peer_port])
                .find(is_a_shards)
            {
                bail!(
                    "shard_port_base takes {count} ports from {base}, and the node has another use for {port}"
                );
            }
        }
        ensure!(
            !roles.coord || peer_port != 0,
            "the coord role needs a fixed --peer-port, since the other nodes remember it"
        );
        let clients_ca = self.tls.client_ca_file.as_deref();
        // Without plain ports, other clusters' QUIC has the first run of numbers.
        let taken = if self.tls.only && self.tls.quic {
            count as u16
        } else {
            0
        };
        let first_udp_port = self.shard_port_base.map(|base| base.saturating_add(taken));
        let transport = self.peer.transport(first_udp_port, clients_ca)?;
        if transport.credentials().is_none() {
            const FIX: &str = "set peer.transport to tls or quic, with";
            ensure!(
                !self.auth.is_on(),
                "a cluster that authenticates clients needs mutual TLS between its nodes, or anyone \
                 could pass for one; {FIX} {PEER_FILES}"
            );
            ensure!(
                !self.tls.only && !self.tls.require_client_certificate,
                "tls.only and tls.require_client_certificate need mutual TLS between nodes too; {FIX} {PEER_FILES}"
            );
        }
        Ok(Membership {
            roles,
            metadata,
            host,
            peer_port,
            transport,
        })
    }
}
