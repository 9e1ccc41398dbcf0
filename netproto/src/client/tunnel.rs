//! How a node reaches brokers for a client of its own, without their clients' ports.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use futures::future::LocalBoxFuture;

use crate::tls::PortableChannel;

/// A connection to the broker with a [logical address](super::Route::logical), or without one to any.
pub type Dig = dyn Fn(Option<String>) -> LocalBoxFuture<'static, Result<PortableChannel, String>>
    + Send
    + Sync;

#[derive(Clone)]
pub struct Tunnel {
    pub dig: Arc<Dig>,
    pub client_address: SocketAddr,
    /// In DER, as the client's TLS handshake proved it.
    pub client_certificate: Option<Vec<u8>>,
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tunnel({})", self.client_address)
    }
}
