//! Accepts QUIC connections. Each of their streams is then greeted as a socket is, and counts as one.

use std::future::pending;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{Either, select};
use geminga_netproto::link::LinkError;
use geminga_netproto::quic::{Arrival, Port, Visitor};
use geminga_shard::lane::Lane;
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, Charge, Pacer, ShardId, time};
use tracing::{debug, info};

use super::handshake::{Way, greet};
use super::liveness::TICK;
use super::{Hangup, transport};
use crate::BrokerHandle;
use crate::broker::Broker;

/// How long a connection has for its first admission, and may then be without a stream.
const EMPTY_TIME_MAX: Duration = Duration::from_secs(10);

/// A port's connections that have had no stream admitted. Each may hold 256 KiB, and no descriptor.
const STRANGERS_MAX: usize = 256;

/// QUIC's buffers are in this process, where TCP's are the kernel's. Those of a port's connections
/// together may take this part of a shard's budget, in each direction.
const WINDOWS_PART: usize = 4;

/// What a stream holds of its connection.
pub(super) struct Pass {
    _counted: Charge,
    admitted: Stop,
}

impl Pass {
    /// Its CONNECT has been accepted.
    pub fn admit(&self) {
        self.admitted.stop();
    }
}

/// Connections go to each of `shards` in turn. The port stays open until the last has ended.
pub(super) async fn accept(
    handle: BrokerHandle,
    port: Port,
    shards: impl Iterator<Item = ShardId> + Clone,
) {
    Lane::guests().enter();
    let (listener, mut pacer) = (port.listen(), Pacer::new());
    let (mut ended, trusted) = (handle.disconnecting().wait(), Budget::new(usize::MAX));
    let strangers = Budget::new(STRANGERS_MAX);
    for shard in shards.cycle() {
        pacer.pace().await;
        let Either::Right((Some(arrival), _)) = select(&mut ended, pin!(listener.next())).await
        else {
            break;
        };
        let room = (handle.connections().try_charge(1)).zip(strangers.try_charge(1));
        let Some((seat, stranger)) = room.filter(|_| !handle.draining().is_stopped()) else {
            debug!(client = %arrival.peer_addr(), "refused: the broker is full or stopping");
            continue;
        };
        let (turn, trusted) = (handle.handshakes().acquire(1).await, trusted.clone());
        let receive = move |broker| receive(broker, arrival, trusted, seat, stranger, turn);
        handle.spawn_on(shard, receive).await;
    }
    listener.close().await;
}

async fn receive(
    broker: Rc<Broker>,
    arrival: Arrival,
    trusted: Budget,
    _seat: Charge,
    stranger: Charge,
    turn: Charge,
) {
    let client = arrival.peer_addr();
    let shaken = transport::limit_handshake(broker.clone(), arrival.shake_hands()).await;
    drop(turn);
    match shaken {
        Ok(visitor) => take_streams(&broker, &visitor, &trusted, stranger)
            .await
            .log(client),
        Err(hangup) => info!(%client, "disconnected: {hangup}"),
    }
}

/// `trusted` counts the port's connections that have had a stream admitted.
async fn take_streams(
    broker: &Broker,
    visitor: &Visitor,
    trusted: &Budget,
    mut stranger: Charge,
) -> Hangup {
    let handle = &broker.handle;
    let (streams, admitted) = (Budget::new(usize::MAX), Stop::new());
    let (mut place, mut allowed, mut used) = (None, (0, 0), time::now());
    while !handle.disconnecting().is_stopped() {
        let first_admission = async {
            match place {
                None => admitted.wait().await,
                Some(_) => pending().await,
            }
        };
        let next = time::timeout(TICK, async {
            let first_admission = pin!(first_admission);
            let news = select(handle.disconnecting().wait(), first_admission);
            match select(news, pin!(visitor.next_stream())).await {
                Either::Left(_) => None,
                Either::Right((stream, _)) => Some(stream),
            }
        });
        match next.await {
            Ok(Some(Ok(stream))) => {
                if let Some(seat) = handle.connections().try_charge(1) {
                    let pass = Pass {
                        _counted: streams.charge(1),
                        admitted: admitted.clone(),
                    };
                    let greet = move |broker| greet(broker, stream.into(), seat, Way::Quic(pass));
                    handle.spawn_on(broker.shard, greet).await;
                }
            }
            Ok(Some(Err(error))) => return Hangup::Link(error.into()),
            Ok(None) | Err(_) => {}
        }
        if admitted.is_stopped() && streams.used() > 0 {
            used = time::now();
        } else if used.elapsed() >= EMPTY_TIME_MAX {
            visitor.close("it has no stream that was admitted");
            return Hangup::Link(LinkError::Closed);
        }
        if admitted.is_stopped() {
            stranger.resize(0);
            place.get_or_insert_with(|| trusted.charge(1));
            let wanted = (
                // Ahead of the need, since quinn keeps a little for each stream that it allows.
                (4 * streams.used()).next_power_of_two().max(allowed.0),
                broker.pool.budget().limit() / WINDOWS_PART / trusted.used(),
            );
            if std::mem::replace(&mut allowed, wanted) != wanted {
                visitor.allow(wanted.0, wanted.1);
            }
        }
    }
    Hangup::Stopping
}
