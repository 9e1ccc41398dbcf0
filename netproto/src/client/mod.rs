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
mod producer;
mod raw;
mod schemas;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use geminga_shard::{Budget, BufferPool};

pub use crate::pulsar::proto::command_subscribe::SubType;
pub use crate::pulsar::proto::schema::Type as SchemaType;
pub use crate::pulsar::proto::{ProducerAccessMode as AccessMode, Schema, ServerError};
pub use ack::{AckTarget, BatchPosition, MessageId};
pub use chunks::{Assembled, Assembler};
pub use consumer::{Consumer, ConsumerOptions, Seek, Start};
pub use delivery::{Delivery, Message};
pub use error::ClientError;
pub use login::{Login, Method};
pub use lookup::Route;
pub use outgoing::{Chunk, Outgoing};
pub use producer::{Producer, ProducerOptions, Receipt};
pub use raw::RawConnection;

use crate::tls::Connector;
use address::Scheme;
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
    /// Needed for a `pulsar+ssl://` URL, and not used with a plain one.
    pub tls: Option<Connector>,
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
        }
    }
}

/// One connection to each logical broker in use, made on demand and replaced once it has failed.
#[derive(Clone)]
pub struct Client(Rc<Pool>);

struct Pool {
    /// The `host:port` of the service URL.
    service: String,
    config: ClientConfig,
    buffers: BufferPool,
    connections: RefCell<BTreeMap<Route, Connection>>,
}

impl Client {
    /// Checks the URL, `pulsar://host[:port]` or `pulsar+ssl://host[:port]`, whose scheme then holds
    /// for every broker. Nothing is dialled until it is needed.
    pub fn new(url: &str, mut config: ClientConfig) -> Result<Self, ClientError> {
        let (scheme, service) = address::from_url(url)?;
        match scheme {
            Scheme::Plain => config.tls = None,
            Scheme::Tls if config.tls.is_none() => {
                return Err(address::bad(url, "the client has no settings for TLS"));
            }
            Scheme::Tls => {}
        }
        Ok(Self(Rc::new(Pool {
            service,
            config,
            buffers: BufferPool::new(nominal_budget()),
            connections: RefCell::default(),
        })))
    }

    /// Opens a producer on a plain topic or on one partition.
    pub async fn producer(
        &self,
        topic: &str,
        options: ProducerOptions,
    ) -> Result<Producer, ClientError> {
        self.until_ready(async || {
            let connection = self.connection(self.lookup(topic).await?);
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
            let connection = self.connection(self.lookup(topic).await?);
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
    }

    fn connection(&self, route: Route) -> Connection {
        let pool = &self.0;
        let mut connections = pool.connections.borrow_mut();
        connections.retain(|_, connection| connection.check().is_ok());
        let connection = connections.entry(route).or_insert_with_key(|route| {
            Connection::open(route.clone(), pool.config.clone(), pool.buffers.clone())
        });
        connection.clone()
    }
}

/// Permits and send windows bound a client's memory, so its buffers never wait for this budget.
fn nominal_budget() -> Budget {
    Budget::new(1 << 30)
}
