//! Serves HTTP and HTTPS connections, with a bound on how many and on how long each may say nothing.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use axum::extract::ConnectInfo;
use axum::http::{HeaderValue, Request, StatusCode, header};
use axum::response::Response;
use bytes::Bytes;
use futures::TryFutureExt;
use futures::channel::oneshot;
use futures::future::OptionFuture;
use geminga_auth::Authenticator;
use geminga_netproto::peer::Credentials;
use geminga_netproto::tls::{Acceptor, RECORD_HANDSHAKE};
use geminga_shard::sync::Stop;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::{debug, info, warn};

use crate::drain::Drained;
use crate::error::ApiError;
use crate::{Coordination, Services, routes, routes_while_starting};

/// For a request's head to arrive, which also ends idle connections.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);

/// An older connection takes no further request, and has as long again to finish its last. So a
/// client that never reads its answer cannot keep its seat.
const CONNECTION_AGE: Duration = Duration::from_secs(60);

const HEAD_BYTES_MAX: usize = 64 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// An extension of each request that came over TLS.
#[derive(Clone)]
pub(crate) struct Secured {
    /// The client's own, in DER, which the handshake has verified against the clients' CA.
    pub certificate: Option<Bytes>,
    /// Whether it showed a certificate from the nodes' CA instead, and speaks for itself.
    pub is_node: bool,
    /// Whether such a node speaks for a client of its own, whose `certificate` this then is.
    pub is_proxy: bool,
}

/// What a process hands over as it starts, in this order.
pub struct Offers {
    /// It never comes unless the metadata is with the `coord` role.
    pub coordination: Option<oneshot::Receiver<Coordination>>,
    pub services: oneshot::Receiver<Services>,
}

/// Serves until `stop`, with 503 for what is not on offer yet. It runs on tokio; open connections
/// end with that runtime. Beyond `connections_max` they wait in the listen queue, so HTTP clients
/// cannot use up the descriptors.
pub async fn serve(
    plain: Option<std::net::TcpListener>,
    secure: Option<(std::net::TcpListener, Acceptor)>,
    connections_max: usize,
    authenticator: Option<Authenticator>,
    metrics: crate::metrics::Config,
    mut offers: Offers,
    stop: Stop,
) -> io::Result<()> {
    let adopt = |listener: std::net::TcpListener| {
        listener.set_nonblocking(true)?;
        TcpListener::from_std(listener)
    };
    let (secure, acceptor) = secure.unzip();
    let (plain, secure) = (
        plain.map(adopt).transpose()?,
        secure.map(adopt).transpose()?,
    );
    let first = plain.as_ref().or(secure.as_ref());
    let http_port = first.expect("one port is open").local_addr()?.port();
    let (mut router, mut nodes, mut coordination) = (routes_while_starting(None, None), None, None);
    let seats = Arc::new(Semaphore::new(connections_max));
    loop {
        let next = async {
            let seat = seats.clone().acquire_owned().await;
            let accept = |listener| OptionFuture::from(Option::map(listener, TcpListener::accept));
            tokio::select! {
                Some(accepted) = accept(plain.as_ref()) => (seat, accepted, None),
                Some(accepted) = accept(secure.as_ref()) => (seat, accepted, acceptor.clone()),
            }
        };
        let (seat, accepted, acceptor) = tokio::select! {
            () = stop.wait() => return Ok(()),
            next = next => next,
        };
        // The later offer is looked for first, so that the earlier one cannot be missed.
        let services = offers.services.try_recv();
        if let Some(Ok(Some(offered))) = offers.coordination.as_mut().map(|it| it.try_recv()) {
            coordination = Some(offered);
            router = routes_while_starting(coordination.clone(), authenticator.clone());
        }
        if let Ok(Some(services)) = services {
            nodes =
                (services.broker.as_ref()).and_then(|it| it.identity().node_credentials.clone());
            let (group, authenticator) = (coordination.take(), authenticator.clone());
            router = routes(services, group, authenticator, metrics.clone(), http_port);
        }
        match accepted {
            Ok((stream, client)) => {
                // A streamed answer ends in a small write. If this fails, so will the first read.
                let _ = stream.set_nodelay(true);
                let (router, nodes, seats) = (router.clone(), nodes.clone(), seats.clone());
                let stop = stop.clone();
                tokio::spawn(async move {
                    let opening = in_time(&seats, open(stream, acceptor, nodes)).await;
                    follow(opening, client, router, stop).await;
                    drop(seat);
                });
            }
            Err(error) => {
                warn!("cannot accept an HTTP connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

/// How a connection began.
enum Opening {
    Plain(TcpStream),
    Secured(Box<TlsStream<TcpStream>>, Secured),
    /// On the HTTPS port.
    NotTls(TcpStream),
}

/// `clients` is `None` on the plain port. On either, another broker is met with the node's
/// certificate and judged by the cluster's CA, so it needs nothing that clients have.
async fn open(
    stream: TcpStream,
    clients: Option<Acceptor>,
    nodes: Option<Credentials>,
) -> io::Result<Opening> {
    let mut first = [0];
    let is_tls = stream.peek(&mut first).await? > 0 && first == [RECORD_HANDSHAKE];
    match clients {
        Some(_) if !is_tls => return Ok(Opening::NotTls(stream)),
        None if !is_tls || nodes.is_none() => return Ok(Opening::Plain(stream)),
        _ => {}
    }
    let begun = LazyConfigAcceptor::new(Default::default(), stream).await?;
    let is_of_nodes = |name: &[u8]| [Credentials::ALPN, Credentials::PROXY_ALPN].contains(&name);
    let claims_node = (begun.client_hello().alpn()).is_some_and(|mut names| names.any(is_of_nodes));
    let nodes = nodes.filter(|_| claims_node);
    let config = match (&nodes, clients) {
        (Some(nodes), _) => nodes.listening(),
        (None, Some(clients)) => clients.config(),
        (None, None) => return Err(io::Error::new(ErrorKind::InvalidData, "this port is plain")),
    };
    let stream = begun.into_stream(config).await?;
    let own = (stream.get_ref().1.peer_certificates()).and_then(<[_]>::first);
    let agreed = stream.get_ref().1.alpn_protocol();
    let is_node_by = |name: &[u8]| nodes.is_some() && own.is_some() && agreed == Some(name);
    let secured = Secured {
        is_node: is_node_by(Credentials::ALPN),
        is_proxy: is_node_by(Credentials::PROXY_ALPN),
        certificate: (own.filter(|_| nodes.is_none())).map(|own| Bytes::copy_from_slice(own)),
    };
    Ok(Opening::Secured(Box::new(stream), secured))
}

/// A silent client or a slow handshake gives its seat up early if there is no other.
async fn in_time<T>(
    seats: &Semaphore,
    handshake: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let (mut handshake, began) = (pin!(handshake), Instant::now());
    loop {
        match timeout(Acceptor::CROWDED_HANDSHAKE_TIME_MAX, &mut handshake).await {
            Ok(ended) => return ended,
            Err(_)
                if began.elapsed() < Acceptor::HANDSHAKE_TIME_MAX
                    && seats.available_permits() > 0 => {}
            Err(_) => return Err(ErrorKind::TimedOut.into()),
        }
    }
}

async fn follow(opening: io::Result<Opening>, client: SocketAddr, router: Router, stop: Stop) {
    match opening {
        Ok(Opening::Plain(stream)) => converse(stream, client, router, None, stop).await,
        Ok(Opening::Secured(stream, secured)) => {
            converse(stream, client, router, Some(secured), stop).await
        }
        Ok(Opening::NotTls(stream)) => {
            let refusal = Router::new().fallback(async || {
                let reason = "This port takes only TLS: use an https:// URL";
                let error = ApiError::new(StatusCode::BAD_REQUEST, reason);
                ([(header::CONNECTION, "close")], error)
            });
            let answer = converse(stream, client, refusal, None, stop);
            let _ = timeout(Acceptor::CROWDED_HANDSHAKE_TIME_MAX, answer).await;
        }
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            info!(%client, "refused an HTTPS connection: {error}");
        }
        Err(error) => debug!(%client, "an HTTP connection never began: {error}"),
    }
}

async fn converse(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    client: SocketAddr,
    router: Router,
    secured: Option<Secured>,
    stop: Stop,
) {
    let (router, began) = (TowerToHyperService::new(router), Instant::now());
    // A busy client is told in an answer, or its next request could cross the close and be lost.
    let warn_if_old = move |mut answer: Response| {
        let is_old = began.elapsed() >= CONNECTION_AGE - HEAD_TIMEOUT;
        if is_old && answer.status() != StatusCode::SWITCHING_PROTOCOLS {
            (answer.headers_mut()).insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        answer
    };
    let service = service_fn(move |mut request: Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(ConnectInfo(client));
        if let Some(mut secured) = secured.clone() {
            if secured.is_proxy {
                crate::front::recognise_client(&mut request, &mut secured);
            }
            request.extensions_mut().insert(secured);
        }
        router.call(request.map(Drained::new)).map_ok(warn_if_old)
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(HEAD_BYTES_MAX)
        .serve_connection(TokioIo::new(stream), service)
        .with_upgrades();
    let mut connection = pin!(connection);
    // After a stop too, so that a client which keeps its connections, as a proxy does, goes elsewhere.
    let ended = tokio::select! {
        ended = &mut connection => Ok(ended),
        _ = timeout(CONNECTION_AGE, stop.wait()) => {
            connection.as_mut().graceful_shutdown();
            timeout(CONNECTION_AGE, connection).await
        }
    };
    debug!(%client, "HTTP connection ended: {ended:?}");
}
