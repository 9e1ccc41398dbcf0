//! A Pulsar client that lives on one shard, real or simulated.
//!
//! It never reconnects or resends behind its caller's back. A broken connection, a close from the
//! broker or a time-out ends the producer or consumer with a [`ClientError`], so the caller always
//! knows what was confirmed. To go on, ask the same [`Client`] for a new one.
//!
//! ```no_run
//! # use geminga_netproto::client::*;
//! # async fn example() -> Result<(), ClientError> {
//! let client = Client::new("pulsar://localhost:6650", ClientConfig::default())?;
//! let consumer = client.subscribe("orders", ConsumerOptions::new("billing")).await?;
//! let producer = client.producer("orders", ProducerOptions::default()).await?;
//!
//! producer.send(&Outgoing::new("one").with_key("customer-7"))?;
//! let receipt = producer.receipt().await?;
//!
//! let message = consumer.receive().await?;
//! assert_eq!(message.id, receipt.id);
//! consumer.ack_with_receipt([&message]).await?;
//! client.close().await;
//! # Ok(())
//! # }
//! ```

mod ack;
mod address;
mod chunks;
mod connection;
mod consumer;
mod delivery;
mod driver;
mod error;
mod inbox;
mod login;
mod lookup;
mod outgoing;
mod prepared;
mod producer;
mod raw;
mod schemas;
mod transactions;
mod tunnel;
mod window;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use geminga_shard::{Budget, BufferPool};

pub use crate::pulsar::proto::command_subscribe::SubType;
pub use crate::pulsar::proto::schema::Type as SchemaType;
pub use crate::pulsar::proto::{
    FeatureFlags, ProducerAccessMode as AccessMode, Schema, ServerError,
};
pub use ack::{AckTarget, BatchPosition, MessageId};
pub use address::{Transport, check_url};
pub use chunks::{Assembled, Assembler};
pub use consumer::{Consumer, ConsumerOptions, Seek, Start};
pub use delivery::{Delivery, Message};
pub use error::ClientError;
pub use login::{Login, Method};
pub use lookup::Route;
pub use outgoing::{Chunk, Outgoing};
pub use prepared::Prepared;
pub use producer::{Producer, ProducerOptions, Receipt};
pub use raw::RawConnection;
pub use transactions::TxnId;
pub use tunnel::{Dig, Tunnel};

use crate::quic::Dialer;
use crate::tls::Connector;
use connection::Connection;

#[derive(Debug, Clone)]
pub struct ClientConfig {
    /// For dialling and the handshake together.
    pub connect_timeout: Duration,
    /// For a request's reply, and for a producer's next receipt.
    pub operation_timeout: Duration,
    /// A connection that is silent for this long is pinged, and given up after as long again.
    pub keep_alive: Duration,
    /// If false, a topic that is reached through the service URL is used on the lookup connection,
    /// whichever core of the broker that has landed on.
    pub follow_steering: bool,
    pub login: Option<Login>,
    /// Needed for a `pulsar+ssl://` or `pulsar+quic://` URL, and not used with a plain one.
    pub tls: Option<Connector>,
    /// What CONNECT claims, besides the renewal of credentials.
    pub features: FeatureFlags,
    /// Takes the place of dialling.
    pub tunnel: Option<Tunnel>,
    /// A connection is not read while its consumers have this much that they have not taken, and
    /// keeps no buffers while it is idle. Without it, only permits bound the memory.
    pub untaken_bytes_max: Option<usize>,
}

impl Default for ClientConfig {
    fn default() -> Self {
        Self {
            connect_timeout: Duration::from_secs(10),
            operation_timeout: Duration::from_secs(30),
            keep_alive: Duration::from_secs(30),
            follow_steering: true,
            login: None,
            tls: None,
            features: FeatureFlags::default(),
            tunnel: None,
            untaken_bytes_max: None,
        }
    }
}

/// One connection to each logical broker in use, made on demand and replaced once it has failed.
/// Over QUIC each producer and consumer has its own, as a stream, so that none waits for another's
/// lost packet.
#[derive(Clone)]
pub struct Client(Rc<Pool>);

struct Pool {
    /// Each `host:port` of the service URL, and the one that is asked first.
    services: Vec<String>,
    service_index: Cell<usize>,
    quic: Option<Rc<Dialer>>,
    config: ClientConfig,
    buffers: BufferPool,
    connections: RefCell<BTreeMap<Route, Connection>>,
    /// Where each transaction coordinator last answered.
    coordinators: RefCell<BTreeMap<u64, Connection>>,
}

impl Client {
    /// Checks the URL, `pulsar://host[:port][,...]` or that with `pulsar+ssl` or `pulsar+quic`, whose
    /// scheme then holds for every broker. Nothing is dialled until it is needed.
    pub fn new(url: &str, config: ClientConfig) -> Result<Self, ClientError> {
        Self::with_buffers(url, config, BufferPool::new(nominal_budget()))
    }

    /// Charges the sockets' buffers to the budget of `buffers`, but never waits for it.
    pub fn with_buffers(
        url: &str,
        mut config: ClientConfig,
        buffers: BufferPool,
    ) -> Result<Self, ClientError> {
        let (transport, services) = address::from_url(url)?;
        config.tls.take_if(|_| transport == Transport::Tcp);
        if transport != Transport::Tcp && config.tls.is_none() {
            return Err(address::bad(url, "the client has no settings for TLS"));
        }
        let quic = config.tls.as_ref().filter(|_| transport == Transport::Quic);
        Ok(Self(Rc::new(Pool {
            services,
            service_index: Cell::new(0),
            quic: quic.map(|tls| Rc::new(Dialer::new(tls))),
            config,
            buffers,
            connections: RefCell::default(),
            coordinators: RefCell::default(),
        })))
    }

    /// Opens a producer on a plain topic or on one partition.
    pub async fn producer(
        &self,
        topic: &str,
        options: ProducerOptions,
    ) -> Result<Producer, ClientError> {
        self.until_ready(async || {
            let connection = self.topic_connection(self.lookup(topic).await?);
            Producer::open(connection, topic, &options).await
        })
        .await
    }

    /// Opens a consumer or a reader on a plain topic or on one partition.
    pub async fn subscribe(
        &self,
        topic: &str,
        options: ConsumerOptions,
    ) -> Result<Consumer, ClientError> {
        self.until_ready(async || {
            let connection = self.topic_connection(self.lookup(topic).await?);
            Consumer::open(connection, topic, &options).await
        })
        .await
    }

    /// Closes every connection without waiting for replies, which ends their producers and
    /// consumers. Dropping the client and all of those does the same.
    pub async fn close(&self) {
        for connection in self.0.connections.take().into_values() {
            connection.close().await;
        }
        self.0.quic.iter().for_each(|dialer| dialer.close());
    }

    fn connection(&self, route: Route) -> Connection {
        let mut connections = self.0.connections.borrow_mut();
        connections.retain(|_, connection| connection.check().is_ok());
        let entry = connections.entry(route);
        (entry.or_insert_with_key(|route| self.open(route.clone()))).clone()
    }

    fn topic_connection(&self, route: Route) -> Connection {
        match self.0.quic {
            Some(_) => self.open(route),
            None => self.connection(route),
        }
    }

    fn open(&self, route: Route) -> Connection {
        let pool = &self.0;
        Connection::open(
            route,
            pool.config.clone(),
            pool.quic.clone(),
            pool.buffers.clone(),
        )
    }
}

/// Permits and send windows bound a client's memory, so its buffers never wait for this budget.
fn nominal_budget() -> Budget {
    Budget::new(1 << 30)
}
