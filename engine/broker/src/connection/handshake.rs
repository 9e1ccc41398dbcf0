//! Accepts sockets, with or without TLS, reads their CONNECT, and hands each to the shard that it asks for.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures::future::{OptionFuture, join};
use geminga_netproto::link::{FrameReader, LinkError, Pipe, SendQueue};
use geminga_netproto::pulsar::proto::{
    CommandConnect, CommandConnected, CommandError, FeatureFlags, ServerError,
};
use geminga_netproto::pulsar::{self, Command};
use geminga_netproto::tls::{self, Acceptor, Entrance, Failure};
use geminga_shard::lane::Lane;
use geminga_shard::net::{Listener, Stream};
use geminga_shard::{Charge, Pacer, ShardId, time};
use tracing::{debug, info, warn};

use super::Hangup;
use super::credential::Credential;
use super::liveness::HOARDING_MAX;
use super::quic::{self, Pass};
use super::socket::Socket;
use super::transport::{self, Transport};
use crate::broker::Broker;
use crate::outbox::{Client, Outbox, UNASKED};
use crate::{BrokerHandle, Label};

/// Room for a long token or certificate chain. Larger frames need a connection first.
const CONNECT_BYTES_MAX: usize = 256 << 10;

/// The version is kept for stats, once per producer and consumer.
const VERSION_CHARS_MAX: usize = 128;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// How a connection came.
pub(super) enum Way {
    Port,
    Quic(Pass),
    /// From a node, which is trusted to say who its client is.
    Proxy,
}

/// Sockets go to each of `shards` in turn.
pub(crate) async fn accept(
    handle: BrokerHandle,
    Entrance {
        listener,
        tls,
        quic,
    }: Entrance,
    shards: impl Iterator<Item = ShardId> + Clone,
) {
    let over_quic = quic.map(|port| quic::accept(handle.clone(), port, shards.clone()));
    let over_tcp = accept_sockets(handle, listener, tls, shards);
    join(over_tcp, OptionFuture::from(over_quic)).await;
}

async fn accept_sockets(
    handle: BrokerHandle,
    listener: Listener,
    tls: Option<Acceptor>,
    shards: impl Iterator<Item = ShardId> + Clone,
) {
    let mut refusing = false;
    Lane::guests().enter();
    let mut pacer = Pacer::new();
    for shard in shards.cycle() {
        pacer.pace().await;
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
        match tls.clone() {
            None => {
                let greet = move |broker| greet(broker, stream.bind().into(), seat, Way::Port);
                handle.spawn_on(shard, greet).await;
            }
            Some(acceptor) => {
                let turn = handle.handshakes().acquire(1).await;
                let greet =
                    move |broker| greet_over_tls(broker, stream.bind(), acceptor, seat, turn);
                handle.spawn_on(shard, greet).await;
            }
        }
    }
}

async fn greet_over_tls(
    broker: Rc<Broker>,
    stream: Stream,
    acceptor: Acceptor,
    seat: Charge,
    turn: Charge,
) {
    let client = stream.peer_addr();
    let secured = transport::secure(broker.clone(), stream.clone(), acceptor).await;
    drop(turn);
    match secured {
        Ok(secured) => {
            drop(stream);
            greet(broker, secured.into(), seat, Way::Port).await;
        }
        Err(Hangup::Link(LinkError::Io(error))) => match Failure::within(&error) {
            // Other brokers knock like this too, to see whether this one is alive.
            Some(Failure::NotTls) => {
                let refusal = CommandError {
                    request_id: UNASKED,
                    error: ServerError::NotAllowedError.into(),
                    message: "This port takes only TLS: use a pulsar+ssl:// URL".into(),
                };
                turn_away(&broker, &stream, refusal);
                debug!(%client, "disconnected: {error}");
            }
            Some(failure) => info!(%client, "disconnected: {failure}"),
            None => debug!(%client, "disconnected: {error}"),
        },
        Err(hangup) => hangup.log(client),
    }
}

pub(super) async fn greet(broker: Rc<Broker>, stream: Transport, seat: Charge, way: Way) {
    let address = stream.peer_addr();
    let mut frames = FrameReader::new(
        broker.pool.clone(),
        broker.large_frames.clone(),
        CONNECT_BYTES_MAX,
    );
    let connect = match read_connect(&broker, &stream, &mut frames).await {
        Ok(connect) => connect,
        Err(Hangup::Link(error)) if tls::was_read_as_frame(&error) => {
            return Hangup::Stalled("speaks TLS to a plain port").log(address);
        }
        Err(hangup) => return hangup.log(address),
    };
    let leftover = frames.into_leftover();
    let wanted = Label::parse(connect.proxy_to_broker_url()).map(|label| label.shard);
    let serve = async move |broker, stream| {
        serve(broker, stream, address, &connect, leftover, way).await;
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
            let serve = |broker: Rc<Broker>| {
                let stream = stream.bind(&broker.pool);
                serve(broker, stream)
            };
            broker.handle.spawn_on(shard, serve).await;
        }
        None => serve(broker, stream).await,
    }
}

async fn read_connect(
    broker: &Broker,
    stream: &Transport,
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
    let seats = broker.handle.connections();
    let is_crowded = || broker.memory_is_short() || seats.used() >= seats.limit();
    let deadline = time::now() + broker.config().keep_alive();
    let frame = loop {
        match time::timeout(HOARDING_MAX.min(deadline - time::now()), &mut first_frame).await {
            Ok(frame) => break frame?,
            Err(_) if time::now() < deadline && !is_crowded() => {}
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
    stream: Transport,
    address: SocketAddr,
    connect: &CommandConnect,
    leftover: Vec<u8>,
    way: Way,
) {
    let config = broker.config();
    let secured = match &stream {
        Transport::Plain(_) => None,
        Transport::Tls(_) | Transport::Quic(_) => Some(stream.clone()),
    };
    let is_proxied = matches!(way, Way::Proxy);
    if !is_proxied && (connect.client_address.is_some() || connect.client_certificate.is_some()) {
        let hangup = Hangup::Unauthenticated("Only a node may speak for another client".into());
        if let Some(refusal) = hangup.refusal() {
            turn_away(&broker, &stream, refusal);
        }
        return hangup.log(address);
    }
    let address = connect.client_address().parse().unwrap_or(address);
    let certificate = || match is_proxied {
        true => connect.client_certificate.clone().map(Into::into),
        false => secured.as_ref()?.certificate(),
    };
    let credential = match &broker.handle.identity().authenticator {
        None => None,
        Some(with) => match Box::pin(Credential::establish(
            &broker.handle,
            with,
            connect,
            certificate(),
            address.ip(),
        ))
        .await
        {
            Ok(credential) => Some(credential),
            Err(hangup) => {
                if let Some(refusal) = hangup.refusal() {
                    turn_away(&broker, &stream, refusal);
                }
                // Other brokers knock like this, to see whether this one is alive.
                if connect.auth_method_name.is_none() {
                    return debug!(client = %address, "disconnected: {hangup}");
                }
                return hangup.log(address);
            }
        },
    };
    if let Way::Quic(pass) = &way {
        pass.admit();
    }
    // Receipts for another cluster cross the same long path as its messages.
    if connect.is_from_another_cluster() && !is_proxied {
        stream.expect_loss();
    }
    let version = connect
        .client_version
        .chars()
        .take(VERSION_CHARS_MAX)
        .collect();
    let client = Client {
        address,
        version,
        principal: credential.as_ref().map(|it| it.principal().clone()),
        names_positions: (connect.feature_flags.as_ref())
            .is_some_and(FeatureFlags::supports_repl_dedup_by_lid_and_eid),
        is_proxied,
    };
    let outbox = Outbox::new(client, broker.pool.clone());
    outbox.send(CommandConnected {
        server_version: concat!("Geminga ", env!("CARGO_PKG_VERSION")).into(),
        protocol_version: Some(connect.protocol_version().min(pulsar::PROTOCOL_VERSION)),
        max_message_size: Some(config.max_message_bytes.as_u64() as i32),
        feature_flags: Some(FeatureFlags {
            supports_topic_watchers: Some(true),
            supports_get_partitioned_metadata_without_auto_creation: Some(true),
            supports_repl_dedup_by_lid_and_eid: Some(true),
            supports_source_position_fields: Some(true),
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
    if let Some(secured) = secured {
        secured.shutdown();
    }
}

/// Nothing has been sent yet, so the socket has room.
fn turn_away(broker: &Broker, stream: &dyn Pipe, refusal: CommandError) {
    let mut queue = SendQueue::new(broker.pool.clone());
    pulsar::encode(&mut queue, refusal);
    let _ = queue.poll_flush(&mut Context::from_waker(Waker::noop()), stream);
}
