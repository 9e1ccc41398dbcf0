//! Serves HTTP connections, with a bound on how many and on how long each may say nothing.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use geminga_auth::Authenticator;
use geminga_shard::sync::Stop;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tracing::{debug, warn};

use crate::{Services, routes, routes_while_starting};

/// For a request's head to arrive, which also ends idle connections.
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);

/// An older connection takes no further request, and has as long again to finish its last. So a
/// client that never reads its answer cannot keep its seat.
const CONNECTION_AGE: Duration = Duration::from_secs(60);

const HEAD_BYTES_MAX: usize = 64 << 10;
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Serves until `stop`, with 503 until it is given `services`. It runs on tokio; open connections end with that runtime. Beyond
/// `connections_max` they wait in the listen queue, so HTTP clients cannot use up the descriptors.
pub async fn serve(
    listener: std::net::TcpListener,
    connections_max: usize,
    authenticator: Option<Authenticator>,
    metrics: crate::metrics::Config,
    mut services: oneshot::Receiver<Services>,
    stop: Stop,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let http_port = listener.local_addr()?.port();
    let mut service = TowerToHyperService::new(routes_while_starting());
    let seats = Arc::new(Semaphore::new(connections_max));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(HEAD_BYTES_MAX);
    loop {
        let next = async { (seats.clone().acquire_owned().await, listener.accept().await) };
        let (seat, accepted) = tokio::select! {
            () = stop.wait() => return Ok(()),
            next = next => next,
        };
        if let Ok(Some(services)) = services.try_recv() {
            service = TowerToHyperService::new(routes(
                services,
                authenticator.clone(),
                metrics.clone(),
                http_port,
            ));
        }
        match accepted {
            Ok((stream, client)) => {
                // A streamed answer ends in a small write. If this fails, so will the first read.
                let _ = stream.set_nodelay(true);
                let connection = http.serve_connection(TokioIo::new(stream), service.clone());
                tokio::spawn(async move {
                    let mut connection = std::pin::pin!(connection);
                    let ended = match timeout(CONNECTION_AGE, &mut connection).await {
                        Err(_) => {
                            connection.as_mut().graceful_shutdown();
                            timeout(CONNECTION_AGE, connection).await
                        }
                        ended => ended,
                    };
                    debug!(%client, "HTTP connection ended: {ended:?}");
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
