//! Connections between nodes, against a node that echoes.

pub mod authority;
mod contract;
mod credentials;
mod faults;
mod quic;
mod trust;

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;

use futures::future::LocalBoxFuture;
use geminga_netproto::link::LinkError;
use geminga_netproto::peer::{
    self, Acceptor, Connection, Dialer, Identity, PeerError, Refusal, Server, Service, Transport,
};
use geminga_shard::sync::Stop;
use geminga_shard::{ShardId, Shards, Slot};

use crate::pool;

const SHARDS: usize = 3;
const INCARNATION: u128 = 0xb00c << 100 | 0x1e;
const CLUSTER_ID: u128 = 0xc1 << 90 | 0x1d;

fn identity(name: &str, cluster_id: Option<u128>) -> Identity {
    Identity {
        cluster_name: name.to_owned(),
        cluster_id,
    }
}

fn east() -> Identity {
    identity("east", Some(CLUSTER_ID))
}

fn bookie(slot: u8) -> Service {
    Service::Bookie {
        incarnation: INCARNATION,
        slot: Slot(slot),
    }
}

/// Says what it serves and on which thread, then sends every frame back. After an empty one it
/// hangs up.
struct Echo;

impl Acceptor for Echo {
    fn shard_for(&self, service: &Service) -> Result<ShardId, String> {
        service.bookie_shard(INCARNATION, SHARDS)
    }

    fn serve(&self, service: Service, mut connection: Connection) -> LocalBoxFuture<'static, ()> {
        let thread = std::thread::current();
        let (thread, version) = (thread.name().unwrap_or_default(), connection.version());
        let greeting = format!("{service:?} in version {version} on {thread}");
        connection.send(greeting.as_bytes(), &[]);
        Box::pin(async move {
            while connection.flush().await.is_ok()
                && let Ok(frame) = connection.receive().await
                && !frame.is_empty()
            {
                connection.send(&[], &[frame]);
            }
        })
    }
}

async fn start_echo(
    address: SocketAddr,
    transport: &Transport,
    shards: &Shards,
    stop: &Stop,
) -> std::io::Result<peer::Listening> {
    peer::listen(address, echo(transport, shards), stop.clone()).await
}

fn echo(transport: &Transport, shards: &Shards) -> Server {
    Server {
        identity: east(),
        transport: transport.clone(),
        shards: shards.clone(),
        pools: (0..SHARDS).map(|_| pool()).collect(),
        acceptor: Arc::new(Echo),
    }
}

/// A connection that is past the echo's greeting.
async fn greeted(dialer: &Dialer, address: &str, slot: u8) -> Connection {
    let mut connection = dialer.dial(address, bookie(slot)).await.unwrap();
    connection.receive().await.unwrap();
    connection
}

/// The next frame, while sending what is queued.
async fn exchange(connection: &mut Connection) -> Result<bytes::Bytes, LinkError> {
    poll_fn(|cx| {
        let _ = connection.poll_flush(cx)?;
        loop {
            if let Some(frame) = connection.next_frame()? {
                return Poll::Ready(Ok(frame));
            }
            std::task::ready!(connection.poll_fill(cx))?;
        }
    })
    .await
}

async fn assert_echoes(connection: &mut Connection) {
    connection.send(b"anyone there?", &[]);
    assert_eq!(exchange(connection).await.unwrap(), "anyone there?");
}

#[track_caller]
fn refusal(dialled: Result<Connection, PeerError>) -> (Refusal, String) {
    match dialled.err() {
        Some(PeerError::Refused { kind, reason }) => (kind, reason),
        other => panic!("not refused: {other:?}"),
    }
}
