//! The URL that names a cluster's store, and connecting to it from outside the cluster.

use std::any::Any;
use std::fmt;
use std::str::FromStr;

use geminga_netproto::host;
use geminga_netproto::peer::{Dialer, Identity, Transport};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, spawn};
use serde::{Deserialize, Serialize};

use crate::etcd::{self, Etcd};
use crate::zookeeper::{self, ZooKeeper};
use crate::{Metadata, served};

/// For a connection to the coord role, which paces itself.
const BUFFER_BYTES: usize = 64 << 20;

/// Each address is a `host:port`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum MetadataUrl {
    Coord(Vec<String>),
    Etcd(Vec<String>),
    /// With the path, which is empty if the URL has none.
    ZooKeeper(Vec<String>, String),
}

/// A store, which can be used until this is dropped.
pub struct Opened {
    pub metadata: Metadata,
    _owner: Box<dyn Any + Send>,
}

impl Opened {
    /// `owner` is what must live for as long as `metadata` is used.
    pub fn new(metadata: Metadata, owner: impl Any + Send) -> Self {
        Self {
            metadata,
            _owner: Box::new(owner),
        }
    }
}

impl MetadataUrl {
    /// Connects as a tool does, which is no node and knows only the cluster's name. The calling
    /// executor goes on to drive the connection. `transport` is called for the coord role alone,
    /// so that another store needs no peer certificate.
    pub fn connect<E: From<etcd::StartError> + From<zookeeper::StartError>>(
        &self,
        cluster_name: &str,
        transport: impl FnOnce() -> Result<Transport, E>,
        etcd: &etcd::Config,
        zookeeper: &zookeeper::Config,
    ) -> Result<Opened, E> {
        Ok(match self {
            Self::Coord(addresses) => {
                let identity = Identity {
                    cluster_name: cluster_name.to_owned(),
                    cluster_id: None,
                };
                let pool = BufferPool::new(Budget::new(BUFFER_BYTES));
                let dialer = Dialer::new(identity, transport()?, pool);
                let (client, driver) = served::connect(dialer, addresses.clone(), Stop::new());
                spawn(driver);
                Opened::new(client.metadata(), client)
            }
            Self::Etcd(members) => {
                let client = Etcd::start(members, etcd)?;
                Opened::new(client.metadata(), client)
            }
            Self::ZooKeeper(servers, path) => {
                let client = ZooKeeper::start(servers, path, zookeeper)?;
                Opened::new(client.metadata(), client)
            }
        })
    }
}

impl FromStr for MetadataUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FIX: &str = "expected coord://HOST:PEER_PORT[,...], etcd://HOST:PORT[,...] or \
                           zk://HOST:PORT[,...][/PATH]";
        let (scheme, list) = text
            .trim()
            .trim_end_matches('/')
            .split_once("://")
            .ok_or(FIX)?;
        let (list, path) = list.split_at(list.find('/').unwrap_or(list.len()));
        let address = |text: &str| {
            let (name, port) = text.trim().rsplit_once(':')?;
            Some(format!(
                "{}:{}",
                host::for_url(name)?,
                port.parse::<u16>().ok()?
            ))
        };
        let addresses: Vec<_> = list
            .split(',')
            .map(address)
            .collect::<Option<_>>()
            .ok_or(FIX)?;
        let is_repeat = |index: usize| addresses[..index].contains(&addresses[index]);
        match scheme {
            "zk" => zookeeper::check_path(path).map(|()| Self::ZooKeeper(addresses, path.into())),
            _ if !path.is_empty() => Err(FIX),
            // Most likely a slip, which would leave the group smaller than was meant.
            "coord" if (0..addresses.len()).any(is_repeat) => Err("expected each address once"),
            "coord" => Ok(Self::Coord(addresses)),
            "etcd" => Ok(Self::Etcd(addresses)),
            _ => Err(FIX),
        }
    }
}

impl fmt::Display for MetadataUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Coord(addresses) => write!(f, "coord://{}", addresses.join(",")),
            Self::Etcd(addresses) => write!(f, "etcd://{}", addresses.join(",")),
            Self::ZooKeeper(addresses, path) => write!(f, "zk://{}{path}", addresses.join(",")),
        }
    }
}

impl TryFrom<String> for MetadataUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<MetadataUrl> for String {
    fn from(url: MetadataUrl) -> Self {
        url.to_string()
    }
}
