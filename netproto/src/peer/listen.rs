//! The side that takes connections: what is the same on every transport.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{self, Either, LocalBoxFuture};
use geminga_shard::sync::{Notify, Stop};
use geminga_shard::time::{self, Instant, timeout};
use geminga_shard::{BufferPool, ShardId, Shards, Task, spawn};

use super::handshake::{Answer, Hello};
use super::{
    Connection, HANDSHAKE_TIME_MAX, Identity, PeerError, Refusal, Service, Transport, VERSIONS,
    quic, tcp,
};

/// Handshakes in progress at one port. Further connections wait in the transport's backlog.
pub const HANDSHAKES_MAX: usize = 256;

/// A node that is refused keeps dialling, and must not fill the log.
const WARNING_GAP: Duration = Duration::from_secs(10);

/// The services of a node.
pub trait Acceptor: Send + Sync {
    /// The shard that serves `service`, or the reason that the dialer is to be given.
    fn shard_for(&self, service: &Service) -> Result<ShardId, String>;

    /// Called on that shard, where the future runs as a task. The listener's `Stop` does not end it.
    fn serve(&self, service: Service, connection: Connection) -> LocalBoxFuture<'static, ()>;

    /// For a node that has learnt it since it began to listen.
    fn cluster_id(&self) -> Option<u128> {
        None
    }
}

/// The services of an executor that is no shard, which no load on the data path can hold up.
pub trait Desk {
    /// For handshakes, and for the connections that stay here.
    fn pool(&self) -> &BufferPool;

    /// Any other service is the [`Acceptor`]'s to place or refuse.
    fn serves(&self, service: &Service) -> bool;

    fn serve(&self, service: Service, connection: Connection) -> LocalBoxFuture<'static, ()>;
}

/// What stands behind a peer port.
pub struct Server {
    pub identity: Identity,
    pub transport: Transport,
    pub shards: Shards,
    /// One for each shard.
    pub pools: Vec<BufferPool>,
    pub acceptor: Arc<dyn Acceptor>,
}

/// An open peer port. Dropping this leaves it open.
pub struct Listening {
    pub(super) address: SocketAddr,
    pub(super) tasks: Vec<Task<()>>,
}

impl Listening {
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Resolves once the listener has been stopped and takes no more connections.
    pub async fn stopped(self) {
        future::join_all(self.tasks).await;
    }
}

/// Opens the peer port on shard 0, and takes connections in the background until `stop`.
pub async fn listen(address: SocketAddr, server: Server, stop: Stop) -> io::Result<Listening> {
    open(address, server, None, stop)
}

/// As [`listen`], on the executor of `desk`.
pub fn listen_apart(
    address: SocketAddr,
    server: Server,
    desk: Rc<dyn Desk>,
    stop: Stop,
) -> io::Result<Listening> {
    open(address, server, Some(desk), stop)
}

fn open(
    address: SocketAddr,
    server: Server,
    desk: Option<Rc<dyn Desk>>,
    stop: Stop,
) -> io::Result<Listening> {
    assert_eq!(server.pools.len(), server.shards.count());
    let server = Arc::new(server);
    match &server.transport {
        Transport::Tcp | Transport::Tls(_) => tcp::listen(address, server.clone(), desk, stop),
        Transport::Quic(settings) => quic::listen(address, settings, &server, desk, stop),
    }
}

pub(super) fn cannot_listen(address: SocketAddr, error: io::Error) -> io::Error {
    let message = format!("cannot listen for peers on {address}: {error}");
    io::Error::new(error.kind(), message)
}

/// A dialer that is to be served.
pub(super) struct Admitted {
    /// `None` is the desk.
    pub(super) shard: Option<ShardId>,
    service: Service,
    version: u16,
}

impl Server {
    /// Reads the dialer's greeting, and answers it if it is to be refused.
    pub(super) async fn admit(
        &self,
        connection: &mut Connection,
        desk: Option<&dyn Desk>,
    ) -> Result<Admitted, PeerError> {
        let hello = Hello::decode(&connection.receive().await?)?;
        let mut own = self.identity.clone();
        own.cluster_id = own.cluster_id.or(self.acceptor.cluster_id());
        let place = |service: &Service| match desk.is_some_and(|desk| desk.serves(service)) {
            true => Ok(None),
            false => self.acceptor.shard_for(service).map(Some),
        };
        let (kind, reason) = match hello.agree(&own, VERSIONS) {
            Ok((version, service)) => match place(&service) {
                Ok(shard) => {
                    return Ok(Admitted {
                        shard,
                        service,
                        version,
                    });
                }
                Err(reason) => (Refusal::NotServed, reason),
            },
            Err(refusal) => refusal,
        };
        let refusal = Answer::Refused {
            kind,
            reason: reason.clone(),
        };
        answer(connection, refusal).await?;
        Err(PeerError::Refused { kind, reason })
    }

    /// Ends the handshake on the shard that serves it, so that a dialer never holds a connection
    /// to a shard that is not running.
    pub(super) async fn serve(
        self: Arc<Self>,
        admitted: Admitted,
        mut connection: Connection,
        desk: Option<Rc<dyn Desk>>,
    ) {
        let version = admitted.version;
        let welcome = answer(&mut connection, Answer::Welcome { version });
        if let Ok(Ok(())) = timeout(HANDSHAKE_TIME_MAX, welcome).await {
            connection.establish(version);
            match desk {
                Some(desk) => desk.serve(admitted.service, connection).await,
                None => self.acceptor.serve(admitted.service, connection).await,
            }
        }
    }

    pub(super) fn pool(&self, shard: ShardId) -> &BufferPool {
        &self.pools[usize::from(shard.0)]
    }
}

pub(super) async fn answer(connection: &mut Connection, answer: Answer) -> io::Result<()> {
    connection.send(&answer.encode(), &[]);
    connection.flush().await
}

/// The handshakes in progress at one port, bounded in number and in time.
pub(super) struct Handshakes {
    stop: Stop,
    running: Cell<usize>,
    ended: Notify,
    warned: Cell<Option<Instant>>,
}

impl Handshakes {
    pub(super) fn new(stop: Stop) -> Rc<Handshakes> {
        Rc::new(Handshakes {
            stop,
            running: Cell::new(0),
            ended: Notify::new(),
            warned: Cell::new(None),
        })
    }

    /// Runs a handshake as a task, then waits until there is room for another.
    pub(super) async fn start(
        self: &Rc<Self>,
        peer: SocketAddr,
        handshake: impl Future<Output = Result<(), PeerError>> + 'static,
    ) {
        self.running.update(|running| running + 1);
        let this = self.clone();
        spawn(async move {
            let handshake = pin!(timeout(HANDSHAKE_TIME_MAX, handshake));
            if let Either::Right((outcome, _)) = future::select(this.stop.wait(), handshake).await
                && let Err(error) = outcome.unwrap_or(Err(PeerError::TimedOut))
            {
                this.report(peer, error);
            }
            this.running.update(|running| running - 1);
            this.ended.notify_all();
        });
        let has_room = || self.running.get() < HANDSHAKES_MAX;
        self.ended.wait_until(has_room).await;
    }

    /// Waits for all to end, as they do at once after the stop.
    pub(super) async fn finish(&self) {
        self.ended.wait_until(|| self.running.get() == 0).await;
    }

    fn report(&self, peer: SocketAddr, error: PeerError) {
        // Health checks connect and hang up.
        let routine = matches!(error, PeerError::Io(_));
        let reason = match error {
            PeerError::Refused { reason, .. } => reason,
            other => other.to_string(),
        };
        let warned_lately = |at: Instant| at.elapsed() < WARNING_GAP;
        if routine || self.warned.get().is_some_and(warned_lately) {
            tracing::debug!("no peer connection from {peer}: {reason}");
        } else {
            self.warned.set(Some(time::now()));
            tracing::warn!("refused a peer connection from {peer}: {reason}");
        }
    }
}
