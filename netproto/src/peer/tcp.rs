//! The peer port over TCP, with or without TLS, where a socket moves to the shard that serves it.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use geminga_shard::net::{Listener, Stream};
use geminga_shard::sync::Stop;
use geminga_shard::{ShardId, spawn};

use super::handshake::Answer;
use super::listen::{Handshakes, answer, cannot_listen};
use super::{Connection, Desk, Listening, PeerError, Refusal, Server};
use crate::tls::{self, Channel};

pub(super) fn listen(
    address: SocketAddr,
    server: Arc<Server>,
    desk: Option<Rc<dyn Desk>>,
    stop: Stop,
) -> io::Result<Listening> {
    let listener = Listener::bind(address).map_err(|error| cannot_listen(address, error))?;
    Ok(Listening {
        address: listener.local_addr(),
        tasks: vec![spawn(accept(listener, server, desk, stop))],
    })
}

async fn accept(listener: Listener, server: Arc<Server>, desk: Option<Rc<dyn Desk>>, stop: Stop) {
    let handshakes = Handshakes::new(stop.clone());
    while let Some(accepted) = listener.accept(&stop).await.transpose() {
        match accepted {
            Ok(stream) => {
                let peer = stream.peer_addr();
                let handshake = hand_off(stream, server.clone(), desk.clone());
                handshakes.start(peer, handshake).await;
            }
            Err(error) => {
                tracing::error!("the peer port takes no more connections: {error}");
                break;
            }
        }
    }
    drop(listener);
    handshakes.finish().await;
}

async fn hand_off(
    stream: Stream,
    server: Arc<Server>,
    desk: Option<Rc<dyn Desk>>,
) -> Result<(), PeerError> {
    let peer = stream.peer_addr();
    let pool = desk.as_deref().map_or(server.pool(ShardId(0)), Desk::pool);
    let greeted = async {
        let channel = match server.transport.credentials() {
            None => Channel::Plain(stream.clone()),
            Some(own) => tls::accept(own.listening(), stream.clone(), pool)
                .await?
                .into(),
        };
        let mut connection = Connection::new(channel.clone(), peer, pool);
        let admitted = server.admit(&mut connection, desk.as_deref()).await?;
        Ok((channel, admitted, connection.into_leftover()))
    };
    let (channel, admitted, leftover) = match greeted.await {
        // A dialer without TLS reads the reason, and one with TLS sees that this is none.
        Err(error @ PeerError::OtherTransport) => {
            let (kind, reason) = (Refusal::NotServed, error.to_string());
            let mut plain = Connection::new(stream, peer, pool);
            answer(&mut plain, Answer::Refused { kind, reason }).await?;
            return Err(error);
        }
        greeted => greeted?,
    };
    drop(stream);
    let Some(shard) = admitted.shard else {
        let mut connection = Connection::new(channel, peer, pool);
        connection.push_leftover(&leftover);
        spawn(server.clone().serve(admitted, connection, desk.clone()));
        return Ok(());
    };
    let channel = channel.into_portable();
    let shards = server.shards.clone();
    shards.spawn_on(shard, move || {
        let pool = server.pool(shard);
        let mut connection = Connection::new(channel.bind(pool), peer, pool);
        connection.push_leftover(&leftover);
        server.serve(admitted, connection, None)
    });
    Ok(())
}
