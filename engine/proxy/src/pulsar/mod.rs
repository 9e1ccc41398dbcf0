//! Pulsar's protocol, on the shards.
//!
//! Brokers answer the lookups of a proxy's client with the label of a broker's shard. A connection
//! whose CONNECT names one is spliced to that shard. Any other gets a switchboard.

mod door;
mod line;
mod link;
mod routes;
mod splice;
mod switchboard;
mod watch;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use geminga_broker::{Label, Member};
use geminga_netproto::link::LinkError;
use geminga_netproto::peer::Dialer;
use geminga_netproto::pulsar::proto::{
    CommandConnect, CommandConnected, CommandError, ServerError,
};
use geminga_netproto::pulsar::{Command, DecodeError};
use geminga_shard::{Budget, BufferPool, PerShard, ShardId, random, time};

pub(crate) use self::door::accept;
use self::link::Link;
use crate::Shared;

/// For a turn to dial, the peer handshake, and the broker's check of the credentials.
const OPENING_TIME_MAX: Duration = Duration::from_secs(10);

/// Well above any broker's usual limit, since a stored message may predate a lowered one.
const BROKER_FRAME_BYTES_MAX: usize = 256 << 20;

/// While memory is short.
const SMALL_READ_BYTES: usize = 4 << 10;

/// Why a client's connection ended.
#[derive(Debug, thiserror::Error)]
enum Hangup {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Decode(#[from] DecodeError),
    /// The client is told.
    #[error("{1}")]
    Refused(ServerError, String),
    #[error("{0}")]
    Tls(String),
    #[error("the client {0}")]
    Misbehaved(&'static str),
    #[error("its broker {0}")]
    Broker(&'static str),
    #[error("the proxy is stopping")]
    Stopping,
}

impl Hangup {
    fn not_now(reason: impl ToString) -> Self {
        Self::Refused(ServerError::ServiceNotReady, reason.to_string())
    }

    fn refusal(&self) -> Option<CommandError> {
        let Self::Refused(code, message) = self else {
            return None;
        };
        Some(CommandError {
            request_id: u64::MAX,
            error: (*code).into(),
            message: message.clone(),
        })
    }

    fn log(&self, client: SocketAddr) {
        match self {
            Self::Link(LinkError::Closed | LinkError::Io(_))
            | Self::Refused(ServerError::ServiceNotReady, _)
            | Self::Broker(_)
            | Self::Stopping => tracing::debug!(%client, "disconnected: {self}"),
            _ => tracing::info!(%client, "disconnected: {self}"),
        }
    }
}

/// What the connections of one shard share.
pub(crate) struct Site {
    shared: Arc<Shared>,
    pool: BufferPool,
    /// The part of the pool's budget that clients' unfinished large frames may take.
    large_frames: Budget,
    dialer: Dialer,
}

impl Site {
    /// Returns once the shard has its site, which lasts until the stop.
    pub async fn settle(
        sites: &PerShard<Self>,
        shard: ShardId,
        shared: &Arc<Shared>,
        pool: BufferPool,
    ) {
        let (own, shared, (done, is_done)) = (sites.clone(), shared.clone(), oneshot::channel());
        sites.shards().spawn_on(shard, async move || {
            let (options, stopping) = (&shared.options, shared.stopping.wait());
            let site = Self {
                dialer: Dialer::new(
                    options.identity.clone(),
                    options.transport.clone(),
                    pool.clone(),
                ),
                large_frames: Budget::new(pool.budget().limit() / 4),
                pool,
                shared,
            };
            let _installed = own.install(shard, site);
            // Nobody listens if the start has been given up.
            let _ = done.send(());
            stopping.await;
        });
        is_done.await.expect("a shard runs its tasks");
    }

    /// Nothing waits for memory, so the other half is for all connections to go on in small reads.
    fn memory_is_short(&self) -> bool {
        self.pool.budget().used() >= self.pool.budget().limit() / 2
    }

    /// Connects the client to the shard of that label, or else to any broker that takes it.
    async fn open(
        &self,
        label: Option<Label>,
        connect: &CommandConnect,
    ) -> Result<(Link, CommandConnected), Hangup> {
        let (brokers, lot) = (&self.shared.brokers, random::u64());
        let (members, shard) = match label {
            Some(label) => (
                Vec::from_iter(brokers.find(|it| label.is_of(it))),
                label.shard,
            ),
            None => (brokers.in_turn(lot), ShardId((lot >> 56) as u16)),
        };
        for member in &members {
            match time::timeout(OPENING_TIME_MAX, self.greet(member, shard, connect)).await {
                Ok(Some((link, Command::Connected(connected)))) => return Ok((link, connected)),
                Ok(Some((_, Command::Error(error)))) => {
                    return Err(Hangup::Refused(error.error(), error.message));
                }
                Ok(Some((_, other))) => brokers.blame(member, format!("it sent {}", other.name())),
                Ok(None) => {}
                Err(late) => brokers.blame(member, late),
            }
        }
        Err(Hangup::not_now(match label {
            Some(_) => "The proxy cannot reach that broker; look the topic up again",
            None => "The proxy can reach no broker",
        }))
    }

    /// Gives the broker's answer to `connect`.
    async fn greet(
        &self,
        member: &Member,
        shard: ShardId,
        connect: &CommandConnect,
    ) -> Option<(Link, Command)> {
        let brokers = &self.shared.brokers;
        let dial = member.dial_for_client(&self.dialer, shard);
        let channel = brokers.dial(member, dial).await?;
        // A budget of its own, or a broker that froze in the middle of a frame would hold up others.
        let large_frames = Budget::new(BROKER_FRAME_BYTES_MAX);
        let mut link = Link::new(channel, &self.pool, large_frames, BROKER_FRAME_BYTES_MAX);
        let answer = async {
            link.send(connect.clone()).await?;
            link.receive().await
        };
        let answer = answer.await.map_err(|error| brokers.blame(member, error));
        Some((link, answer.ok()?))
    }
}
