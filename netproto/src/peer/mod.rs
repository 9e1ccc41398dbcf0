//! Connections between the nodes of a cluster.
//!
//! A [`Dialer`] asks a node's peer port for one [`Service`]. The node, which called [`listen`],
//! checks that the dialer belongs to its cluster, agrees a version with it, and has its
//! [`Acceptor`] serve the [`Connection`] on the shard that the service lives on. What the frames
//! hold from then on is the service's business.

mod broken;
mod connection;
mod credentials;
mod dial;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod handshake;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod handshake_generated;
mod listen;
mod quic;
mod tcp;

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use geminga_shard::{ShardId, Slot, planted};

pub use broken::{Broken, drive};
pub use connection::{Connection, FRAME_BYTES_MAX};
pub use credentials::Credentials;
pub use dial::Dialer;
pub use error::{PeerError, Refusal};
pub use listen::{Acceptor, Desk, HANDSHAKES_MAX, Listening, Server, listen, listen_apart};
pub use quic::Quic;

/// The versions of the services' messages that this release speaks. A release that adds one keeps
/// the one before, so that nodes upgrade one at a time.
pub const VERSIONS: RangeInclusive<u16> = 1..=1;

/// How long either side gives a handshake. It covers two lost SYNs, which cost three seconds.
pub const HANDSHAKE_TIME_MAX: Duration = Duration::from_secs(5);

/// What a connection is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Service {
    /// The ledgers of one slot, on one incarnation of a bookie. An address does not name a bookie,
    /// since one that was wiped comes back there with none of its entries.
    Bookie { incarnation: u128, slot: Slot },
    /// The metadata store.
    Coord,
    /// What the members of the metadata store say to each other.
    Raft,
    /// The topics and transaction coordinators of the broker's shard that serves this slot.
    Broker { slot: Slot },
    /// Pulsar's protocol with that shard, for a client of the dialer's. The dialer speaks first.
    Proxied { slot: Slot },
}

impl Service {
    /// [`Acceptor::shard_for`] of a bookie with this incarnation and this many shards.
    pub fn bookie_shard(&self, own_incarnation: u128, shards: usize) -> Result<ShardId, String> {
        match *self {
            Service::Bookie { incarnation, slot }
                if incarnation == own_incarnation || planted("an_address_names_a_bookie") =>
            {
                Ok(slot.shard(shards))
            }
            Service::Bookie { incarnation, .. } => Err(format!(
                "this is bookie {own_incarnation:032x}, not {incarnation:032x}, \
                 which was wiped or has moved"
            )),
            Service::Coord | Service::Raft => {
                Err("this node does not have the coord role".to_owned())
            }
            Service::Broker { .. } | Service::Proxied { .. } => {
                Err("this node does not have the broker role".to_owned())
            }
        }
    }
}

/// The cluster that a node belongs to. Names must match, and so must ids if both sides have one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub cluster_name: String,
    /// Unknown before the node's first contact with the metadata store.
    pub cluster_id: Option<u128>,
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.cluster_name)?;
        self.cluster_id
            .map_or(Ok(()), |id| write!(f, " (id {id:032x})"))
    }
}

/// What carries the frames. All the nodes of a cluster use the same one.
#[derive(Clone)]
pub enum Transport {
    /// Neither encrypted nor authenticated.
    Tcp,
    /// TLS over TCP. Both sides show a certificate from the cluster's CA.
    Tls(Credentials),
    /// The same trust. It does not run in a simulation.
    Quic(Quic),
}

impl Transport {
    /// `None` if anyone can pass for a node.
    pub fn credentials(&self) -> Option<&Credentials> {
        match self {
            Transport::Tcp => None,
            Transport::Tls(credentials) | Transport::Quic(Quic { credentials, .. }) => {
                Some(credentials)
            }
        }
    }
}
