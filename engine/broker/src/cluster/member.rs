//! A broker as the others see it.

use std::sync::Arc;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use geminga_coord::{Metadata, Mirror, RecordError, Versioned, record};
use geminga_netproto::peer::{Dialer, PeerError, Service};
use geminga_netproto::tls::{Channel, Ports};
use geminga_shard::{ShardId, Slot};

use super::{FORMAT_VERSION, records_generated as stored};

const PREFIX: &str = "/members/brokers/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    /// The `host:port` of the binary protocol. It also names the broker, across restarts.
    pub address: Arc<str>,
    pub http_address: Arc<str>,
    /// If the plain ports are closed, the addresses have these.
    pub(super) tls_port: Option<u16>,
    pub(super) https_port: Option<u16>,
    pub(super) peer_port: u16,
    pub(super) shards: u16,
    pub(super) load: u64,
}

fn split(address: &str) -> (&str, u16) {
    let (host, port) = address.rsplit_once(':').unwrap_or_default();
    (host, port.parse().unwrap_or_default())
}

impl Member {
    pub fn new(address: &str, http_address: &str, shards: usize) -> Self {
        Self {
            address: address.into(),
            http_address: http_address.into(),
            tls_port: None,
            https_port: None,
            peer_port: 0,
            shards: shards as u16,
            load: 0,
        }
    }

    /// Of the brokers that hold a lease.
    pub fn mirror(metadata: Metadata) -> Mirror<Self> {
        Mirror::new(metadata, PREFIX, Self::decode)
    }

    pub fn with_tls(self, tls_port: Option<u16>, https_port: Option<u16>) -> Self {
        Self {
            tls_port,
            https_port,
            ..self
        }
    }

    /// As it stands in a URL.
    pub fn host(&self) -> &str {
        split(&self.http_address).0
    }

    pub fn ports(&self) -> Ports {
        Ports {
            first: split(&self.address).1,
            tls: self.tls_port,
        }
    }

    pub fn http_ports(&self) -> Ports {
        Ports {
            first: split(&self.http_address).1,
            tls: self.https_port,
        }
    }

    pub(crate) fn peer_address(&self) -> String {
        format!("{}:{}", self.host(), self.peer_port)
    }

    /// A connection that the broker serves by [`serve_proxied`](crate::BrokerHandle::serve_proxied).
    pub async fn dial_for_client(
        &self,
        dialer: &Dialer,
        shard: ShardId,
    ) -> Result<Channel, PeerError> {
        let (address, slot) = (self.peer_address(), Slot(shard.0 as u8));
        let connection = dialer.dial(&address, Service::Proxied { slot }).await?;
        Ok(connection.into_channel())
    }

    pub(crate) fn shard_of(&self, slot: Slot) -> ShardId {
        slot.shard(self.shards.max(1).into())
    }

    pub(super) fn key(address: &str) -> String {
        format!("{PREFIX}{address}")
    }

    /// What each of its shards would carry under `load`.
    pub(super) fn share_of(&self, load: u64) -> u64 {
        load / u64::from(self.shards.max(1))
    }

    pub(super) fn encode(&self) -> Bytes {
        let mut builder = FlatBufferBuilder::new();
        let fields = stored::BrokerRecordArgs {
            http_address: Some(builder.create_string(&self.http_address)),
            shards: self.shards,
            load: self.load,
            tls_port: self.tls_port.unwrap_or(0),
            https_port: self.https_port.unwrap_or(0),
            peer_port: self.peer_port,
        };
        let root = stored::BrokerRecord::create(&mut builder, &fields);
        record::seal_table(FORMAT_VERSION, builder, root)
    }

    fn decode(key: &str, row: &Versioned) -> Result<Self, RecordError> {
        let fields = record::open_table::<stored::BrokerRecord>(key, &row.value, FORMAT_VERSION)?;
        Ok(Self {
            address: key[PREFIX.len()..].into(),
            http_address: fields.http_address().into(),
            tls_port: Some(fields.tls_port()).filter(|&port| port > 0),
            https_port: Some(fields.https_port()).filter(|&port| port > 0),
            peer_port: fields.peer_port(),
            shards: fields.shards(),
            load: fields.load(),
        })
    }
}
