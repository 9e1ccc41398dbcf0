//! What a session is given to work with: its limits, its counters, and its way to the brokers.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::FutureExt;
use geminga_broker::BrokerHandle;
use geminga_netproto::client::{Client, ClientConfig, Login, Tunnel};
use geminga_shard::{Budget, BufferPool};

/// It is never dialled, and appears only in errors.
const SERVICE_URL: &str = "pulsar://this-broker";

/// For each connection to a shard. It is twice what the consumers' permits aim at.
const UNTAKEN_BYTES_MAX: usize = 1 << 20;

/// The other end of a WebSocket.
pub struct Caller {
    pub address: SocketAddr,
    pub login: Option<Login>,
    /// In DER, as the TLS handshake proved it.
    pub certificate: Option<Vec<u8>>,
}

/// The same for all sessions.
pub(crate) struct Commons {
    pub sessions: Budget,
    /// Its budget is the sessions' whole memory.
    pub pool: BufferPool,
    /// Of one message from a client, with its JSON.
    pub frame_bytes_max: usize,
    pub keep_alive: Duration,
    pub published: AtomicU64,
    pub failed_sends: AtomicU64,
    pub delivered: AtomicU64,
}

impl Commons {
    pub fn memory(&self) -> &Budget {
        self.pool.budget()
    }

    /// For an entry that is decompressed or put together from chunks. It is then in memory up to
    /// three times, once in Base64.
    pub fn unpacked_bytes_max(&self) -> usize {
        self.memory().limit() / 4
    }
}

pub(crate) struct Site {
    pub commons: Arc<Commons>,
    pub broker: BrokerHandle,
    pub caller: Caller,
}

impl Site {
    /// One with connections of its own.
    pub fn client(&self) -> Client {
        let (broker, seats) = (self.broker.clone(), Mutex::new(BTreeMap::new()));
        let dig = move |label: Option<String>| {
            // Our end takes a descriptor too. A client has one connection for each label.
            let mut seats = seats.lock().expect("a panic ends the process");
            let seat = (seats.remove(&label)).or_else(|| broker.connections().try_charge(1));
            let is_seated = seat.is_some();
            seats.extend(seat.map(|seat| (label.clone(), seat)));
            let broker = broker.clone();
            let dug = async move {
                match is_seated {
                    true => (broker.tunnel(label.as_deref()).await).map_err(|it| it.to_string()),
                    false => Err("this broker has reached broker.max_connections".to_owned()),
                }
            };
            dug.boxed_local()
        };
        let config = ClientConfig {
            login: self.caller.login.clone(),
            tunnel: Some(Tunnel {
                dig: Arc::new(dig),
                client_address: self.caller.address,
                client_certificate: self.caller.certificate.clone(),
            }),
            untaken_bytes_max: Some(UNTAKEN_BYTES_MAX),
            keep_alive: self.commons.keep_alive,
            ..ClientConfig::default()
        };
        let client = Client::with_buffers(SERVICE_URL, config, self.commons.pool.clone());
        client.expect("the URL is valid")
    }
}
