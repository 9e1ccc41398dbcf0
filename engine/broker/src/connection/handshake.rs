//! Accepts sockets, reads their CONNECT, and hands each to the shard that it asks for.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use geminga_netproto::link::{FrameReader, LinkError, SendQueue};
use geminga_netproto::pulsar::proto::{
    CommandConnect, CommandConnected, CommandError, FeatureFlags, ServerError,
};
use geminga_netproto::pulsar::{self, Command};
use geminga_shard::net::{Listener, Stream};
use geminga_shard::{Charge, ShardId, time};
use tracing::warn;

use super::credential::Credential;
use super::liveness::HOARDING_MAX;
use super::socket::Socket;
use super::{Hangup, lookup};
use crate::BrokerHandle;
use crate::broker::Broker;
use crate::outbox::{Client, Outbox, UNASKED};

/// Room for a long token or certificate chain. Larger frames need a connection first.
const CONNECT_BYTES_MAX: usize = 256 << 10;

/// The version is kept for stats, once per producer and consumer.
const VERSION_CHARS_MAX: usize = 128;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// Sockets go to each of `shards` in turn.
pub(crate) async fn accept(
    handle: BrokerHandle,
    listener: Listener,
    shards: impl Iterator<Item = ShardId> + Clone,
) {
    let mut refusing = false;
    for shard in shards.cycle() {
        let stream = match listener.accept(handle.draining()).await {
            Ok(Some(stream)) => stream,
            Ok(None) => return,
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                time::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        let Some(seat) = handle.connections().try_charge(1) else {
            if !std::mem::replace(&mut refusing, true) {
                warn!("closing new connections: broker.max_connections is reached");
            }
            continue;
        };
        refusing = false;
        let stream = stream.into_portable();
        handle
            .spawn_on(shard, move |broker| greet(broker, stream.bind(), seat))
            .await;
    }
}

async fn greet(broker: Rc<Broker>, stream: Stream, seat: Charge) {
    let address = stream.peer_addr();
    let mut frames = FrameReader::new(
        broker.pool.clone(),
        broker.large_frames.clone(),
        CONNECT_BYTES_MAX,
    );
    let connect = match read_connect(&broker, &stream, &mut frames).await {
        Ok(connect) => connect,
        Err(hangup) => return hangup.log(address),
    };
    let leftover = frames.into_leftover();
    let wanted = connect
        .proxy_to_broker_url
        .as_deref()
        .and_then(lookup::steered_shard);
    let serve = async move |broker, stream| {
        serve(broker, stream, address, &connect, leftover).await;
        drop(seat);
    };
    // A client may name a shard that a restart has since removed. Relaying will serve it.
    match broker
        .handle
        .shards()
        .find(|&shard| Some(shard) == wanted && shard != broker.shard)
    {
        Some(shard) => {
            let stream = stream.into_portable();
            broker
                .handle
                .spawn_on(shard, |broker| serve(broker, stream.bind()))
                .await;
        }
        None => serve(broker, stream).await,
    }
}

async fn read_connect(
    broker: &Broker,
    stream: &Stream,
    frames: &mut FrameReader,
) -> Result<Box<CommandConnect>, Hangup> {
    let mut stopping = broker.handle.draining().wait();
    let mut first_frame = poll_fn(|cx| {
        if Pin::new(&mut stopping).poll(cx).is_ready() {
            return Poll::Ready(Err(LinkError::Closed));
        }
        loop {
            match frames.next_frame()? {
                Some(frame) => return Poll::Ready(Ok(frame)),
                None => ready!(frames.poll_fill(cx, stream))?,
            }
        }
    });
    let deadline = time::now() + broker.config().keep_alive();
    let frame = loop {
        match time::timeout(HOARDING_MAX.min(deadline - time::now()), &mut first_frame).await {
            Ok(frame) => break frame?,
            Err(_) if time::now() < deadline && !broker.memory_is_short() => {}
            Err(_) => return Err(Hangup::Stalled("sent no CONNECT")),
        }
    };
    match pulsar::decode(&frame)?.command {
        Command::Connect(connect) => Ok(connect),
        other => Err(Hangup::Unexpected(other.name())),
    }
}

async fn serve(
    broker: Rc<Broker>,
    stream: Stream,
    address: SocketAddr,
    connect: &CommandConnect,
    leftover: Vec<u8>,
) {
    let config = broker.config();
    let credential = match &broker.handle.identity().authenticator {
        None => None,
        Some(with) => match Box::pin(Credential::establish(with, connect, None)).await {
            Ok(credential) => Some(credential),
            Err(hangup) => {
                turn_away(&broker, &stream, &hangup);
                return hangup.log(address);
            }
        },
    };
    let version = connect
        .client_version
        .chars()
        .take(VERSION_CHARS_MAX)
        .collect();
    let client = Client {
        address,
        version,
        principal: credential.as_ref().map(|it| it.principal().clone()),
    };
    let outbox = Outbox::new(client, broker.pool.clone());
    outbox.send(CommandConnected {
        server_version: concat!("Geminga ", env!("CARGO_PKG_VERSION")).into(),
        protocol_version: Some(connect.protocol_version().min(pulsar::PROTOCOL_VERSION)),
        max_message_size: Some(config.max_message_bytes.as_u64() as i32),
        feature_flags: Some(FeatureFlags {
            supports_topic_watchers: Some(true),
            supports_get_partitioned_metadata_without_auto_creation: Some(true),
            ..FeatureFlags::default()
        }),
    });
    let mut frames = FrameReader::new(
        broker.pool.clone(),
        broker.large_frames.clone(),
        config.frame_bytes_max(),
    );
    frames.push_leftover(&leftover);
    drop(leftover);
    Socket::new(broker, stream, frames, outbox, credential)
        .run()
        .await
        .log(address);
}

/// Nothing has been sent yet, so the socket has room.
fn turn_away(broker: &Broker, stream: &Stream, hangup: &Hangup) {
    let mut queue = SendQueue::new(broker.pool.clone());
    let error = CommandError {
        request_id: UNASKED,
        error: ServerError::AuthenticationError.into(),
        message: hangup.to_string(),
    };
    pulsar::encode(&mut queue, error);
    let _ = queue.poll_flush(&mut Context::from_waker(Waker::noop()), stream);
}
