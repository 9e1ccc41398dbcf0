//! The side that dials: one connection to each address, and any number of streams on it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, Shared, select_ok};
use geminga_shard::net;
use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Connection};

use super::runtime::Endpoints;
use super::stream::explain;
use super::{ALPN, QuicStream, SUPPORTED, WINDOW_BYTES_MAX, limits};
use crate::tls::Connector;

/// All the streams that wait for a connection share its one handshake, and its failure.
type Attempt = Shared<LocalBoxFuture<'static, Result<Connection, Rc<io::Error>>>>;

pub(crate) struct Dialer {
    config: ClientConfig,
    endpoints: Rc<Endpoints>,
    /// By `host:port`.
    attempts: RefCell<BTreeMap<String, Attempt>>,
}

impl Dialer {
    pub fn new(connector: &Connector) -> Self {
        let mut tls = Arc::unwrap_or_clone(connector.config());
        tls.alpn_protocols = vec![ALPN.to_vec()];
        let tls = QuicClientConfig::try_from(tls).expect(SUPPORTED);
        let mut config = ClientConfig::new(Arc::new(tls));
        config.transport_config(limits(0, WINDOW_BYTES_MAX));
        Self {
            config,
            endpoints: Rc::default(),
            attempts: RefCell::default(),
        }
    }

    /// A new stream to `host:port`, whose certificate must name the host. The caller limits the time.
    pub async fn open(&self, address: &str) -> Result<QuicStream, Rc<io::Error>> {
        let connection = self.attempt(address).await?;
        let halves = connection.open_bi().await.map_err(explain)?;
        Ok(QuicStream::new(connection, halves))
    }

    /// Ends every stream.
    pub fn close(&self) {
        for attempt in self.attempts.take().into_values() {
            if let Some(Ok(connection)) = attempt.peek() {
                connection.close(0u8.into(), b"");
            }
        }
    }

    fn attempt(&self, address: &str) -> Attempt {
        let mut attempts = self.attempts.borrow_mut();
        attempts.retain(|_, attempt| match attempt.peek() {
            Some(outcome) => outcome.as_ref().is_ok_and(|it| it.close_reason().is_none()),
            // One that all have given up on would report an old failure to the next.
            None => attempt.strong_count() > Some(1),
        });
        let attempt = attempts.entry(address.to_owned()).or_insert_with(|| {
            let (endpoints, config) = (self.endpoints.clone(), self.config.clone());
            let connecting = connect(endpoints, config, address.to_owned());
            connecting
                .map(|it| it.map_err(Rc::new))
                .boxed_local()
                .shared()
        });
        attempt.clone()
    }
}

/// Tries all of a host's addresses at once, since a closed UDP port is known only by its silence.
async fn connect(
    endpoints: Rc<Endpoints>,
    config: ClientConfig,
    address: String,
) -> io::Result<Connection> {
    let host = crate::host::of(&address);
    let targets = net::resolve(&address).await?;
    if targets.is_empty() {
        return Err(io::Error::other("the host has no address"));
    }
    let telling = RefCell::new(None);
    let try_one = |target: SocketAddr| {
        let (connecting, telling) = (endpoints.connect(config.clone(), target, host), &telling);
        Box::pin(async move {
            connecting.await.map_err(|error| {
                if error.kind() != ErrorKind::TimedOut {
                    telling.replace(Some(error));
                }
            })
        })
    };
    let first = select_ok(targets.into_iter().map(try_one)).await;
    first.map(|(connection, _)| connection).map_err(|()| {
        let silence =
            "no answer over QUIC: the broker is down or lacks tls.quic, or UDP is blocked";
        (telling.take()).unwrap_or_else(|| io::Error::new(ErrorKind::TimedOut, silence))
    })
}
