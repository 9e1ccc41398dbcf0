//! The peer port over QUIC, with TLS in both directions.
//!
//! A QUIC connection cannot leave its endpoint, so each shard has one. The peer port is the desk's,
//! or else shard 0's. It answers a greeting for another shard with that shard's port, and the dialer
//! starts again there.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};
use geminga_shard::sync::Stop;
use geminga_shard::{ShardId, spawn};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, Endpoint, Incoming, ServerConfig, TransportConfig};

use super::handshake::Answer;
use super::listen::{HANDSHAKES_MAX, Handshakes, answer, cannot_listen};
use super::{Connection, Credentials, Desk, Listening, PeerError, Server};
use crate::quic::runtime::{self, Endpoints, Socket};
use crate::quic::stream::explain;
use crate::quic::{QuicStream, SUPPORTED};

/// What quinn may hold for a connection in each direction, outside the shard's budget. It is
/// enough for 25 Gbit/s at a round trip of a millisecond.
const WINDOW_BYTES: u32 = 4 << 20;

/// A dead peer closes nothing, so silence is the only sign of one. Until it has lasted this long,
/// a node that has restarted is not dialled again.
const SILENCE_MAX: Duration = Duration::from_secs(4);
const KEEP_ALIVE: Duration = Duration::from_millis(500);

/// QUIC's default suits the internet, and would wait a second to resend a lost first packet.
const FIRST_ROUND_TRIP: Duration = Duration::from_millis(20);

/// The settings of [`Transport::Quic`](super::Transport::Quic).
#[derive(Clone)]
pub struct Quic {
    pub credentials: Credentials,
    /// The first shard that does not have the peer port takes this UDP port, the next shard the
    /// next, and so on. `None` takes any free ones.
    pub first_shard_port: Option<u16>,
}

fn limits(streams_from_peer: u8) -> Arc<TransportConfig> {
    let mut limits = runtime::transport(SILENCE_MAX, KEEP_ALIVE);
    limits
        .max_concurrent_bidi_streams(streams_from_peer.into())
        .stream_receive_window(WINDOW_BYTES.into())
        .receive_window(WINDOW_BYTES.into())
        .send_window(WINDOW_BYTES.into())
        .initial_rtt(FIRST_ROUND_TRIP);
    Arc::new(limits)
}

fn dialling(tls: Arc<rustls::ClientConfig>) -> ClientConfig {
    let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).expect(SUPPORTED)));
    config.transport_config(limits(0));
    config
}

/// Made anew for each connection, since the credentials are renewed.
fn listening(credentials: &Credentials) -> ServerConfig {
    let tls = QuicServerConfig::try_from(credentials.listening()).expect(SUPPORTED);
    runtime::server(tls, limits(1), HANDSHAKES_MAX)
}

/// The dialling side of one shard.
pub(super) struct Connector {
    credentials: Credentials,
    endpoints: Endpoints,
}

impl Connector {
    pub(super) fn new(credentials: Credentials) -> Connector {
        Connector {
            credentials,
            endpoints: Endpoints::default(),
        }
    }

    /// Connects to `target`, whose certificate must name `host`.
    pub(super) async fn connect(&self, target: SocketAddr, host: &str) -> io::Result<QuicStream> {
        let config = dialling(self.credentials.connector().config());
        let connection = self.endpoints.connect(config, target, host).await?;
        let halves = connection.open_bi().await.map_err(explain)?;
        Ok(QuicStream::new(connection, halves))
    }
}

pub(super) fn listen(
    address: SocketAddr,
    quic: &Quic,
    server: &Arc<Server>,
    desk: Option<Rc<dyn Desk>>,
    stop: Stop,
) -> io::Result<Listening> {
    let bind = |address| Socket::bind(address).map_err(|error| cannot_listen(address, error));
    let peer_port = bind(address)?;
    let bound = peer_port.address();
    let (own, mut sockets) = match desk {
        Some(desk) => (Some((desk, peer_port)), Vec::new()),
        None => (None, vec![peer_port]),
    };
    for offset in 0..(server.shards.count() - sockets.len()) as u16 {
        let port = shard_port(quic.first_shard_port, offset)?;
        sockets.push(bind(SocketAddr::new(address.ip(), port))?);
    }
    let port = Port {
        shard: None,
        ports: sockets.iter().map(|each| each.address().port()).collect(),
        credentials: quic.credentials.clone(),
        server: server.clone(),
    };

    let config = listening(&quic.credentials);
    let start = |(shard, socket): (u16, Socket)| {
        let port = Port {
            shard: Some(ShardId(shard)),
            ..port.clone()
        };
        let (config, stop) = (config.clone(), stop.clone());
        let accept = move || port.accept(socket.into_endpoint(Some(config)), None, stop);
        server.shards.spawn_on(ShardId(shard), accept)
    };
    let mut tasks: Vec<_> = (0..).zip(sockets).map(start).collect();
    if let Some((desk, socket)) = own {
        let endpoint = socket.into_endpoint(Some(config));
        tasks.push(spawn(port.accept(endpoint, Some(desk), stop)));
    }
    Ok(Listening {
        address: bound,
        tasks,
    })
}

fn shard_port(first: Option<u16>, offset: u16) -> io::Result<u16> {
    let Some(first) = first else { return Ok(0) };
    let port = first.checked_add(offset).filter(|_| first > 0);
    port.ok_or_else(|| {
        let message =
            format!("the shards' peer ports cannot start at {first}: all must be from 1 to 65535");
        io::Error::new(io::ErrorKind::InvalidInput, message)
    })
}

/// The listening side of one shard, or of the desk.
#[derive(Clone)]
struct Port {
    shard: Option<ShardId>,
    ports: Arc<[u16]>,
    credentials: Credentials,
    server: Arc<Server>,
}

impl Port {
    async fn accept(self, endpoint: Endpoint, desk: Option<Rc<dyn Desk>>, stop: Stop) {
        let handshakes = Handshakes::new(stop.clone());
        let mut stopped = stop.wait();
        while let Either::Right((Some(incoming), _)) =
            select(&mut stopped, pin!(endpoint.accept())).await
        {
            let peer = incoming.remote_address();
            handshakes
                .start(peer, self.clone().greet(incoming, desk.clone()))
                .await;
        }
        handshakes.finish().await;
        spawn(refuse_until_idle(endpoint));
    }

    async fn greet(self, incoming: Incoming, desk: Option<Rc<dyn Desk>>) -> Result<(), PeerError> {
        let peer = incoming.remote_address();
        let securing = incoming.accept_with(Arc::new(listening(&self.credentials)));
        let secured = securing.map_err(explain)?.await.map_err(explain)?;
        let halves = secured.accept_bi().await.map_err(explain)?;
        let stream = QuicStream::new(secured, halves);
        let own = self.server.pool(self.shard.unwrap_or(ShardId(0)));
        let mut connection = Connection::new(stream, peer, desk.as_deref().map_or(own, Desk::pool));
        let admitted = self.server.admit(&mut connection, desk.as_deref()).await?;
        match admitted.shard.filter(|&shard| Some(shard) != self.shard) {
            None => drop(spawn(self.server.serve(admitted, connection, desk))),
            Some(shard) => {
                let port = self.ports[usize::from(shard.0)];
                answer(&mut connection, Answer::Redirect { port }).await?;
            }
        }
        Ok(())
    }
}

/// The socket must stay open for the connections that it carries, so the kernel cannot refuse
/// newcomers for us.
async fn refuse_until_idle(endpoint: Endpoint) {
    let mut idle = pin!(endpoint.wait_idle());
    while let Either::Right((Some(incoming), _)) = select(&mut idle, pin!(endpoint.accept())).await
    {
        incoming.refuse();
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use futures::future::join;

    use super::*;

    /// No `Dialer` can be made without a certificate, so this one is put together from its parts.
    #[test]
    fn a_dialer_with_no_certificate_is_refused() {
        let node = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        let path = file.path();
        std::fs::write(path, node.cert.pem() + &node.signing_key.serialize_pem()).unwrap();
        let credentials = Credentials::load(path, path, path).unwrap();

        let mut roots = rustls::RootCertStore::empty();
        roots.add(node.cert.der().clone()).unwrap();
        let mut anonymous = rustls::ClientConfig::builder_with_provider(crate::tls::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        anonymous.alpn_protocols = vec![Credentials::ALPN.to_vec()];

        let judged = geminga_shard::block_on(async {
            let socket = Socket::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
            let (address, config) = (socket.address(), dialling(Arc::new(anonymous)));
            let endpoint = socket.into_endpoint(Some(listening(&credentials)));
            let dial = endpoint.connect_with(config, address, "localhost").unwrap();
            join(async { endpoint.accept().await.unwrap().await }, dial)
                .await
                .0
        });
        let error = explain(judged.unwrap().unwrap_err()).to_string();
        assert!(error.contains("no certificates"), "{error}");
    }
}
