//! From a client's socket to its broker: TLS, CONNECT and the check of its credentials.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{Either, select};
use geminga_auth::Proof;
use geminga_broker::Label;
use geminga_netproto::link::LinkError;
use geminga_netproto::pulsar::proto::{CommandConnect, CommandConnected, ServerError};
use geminga_netproto::pulsar::{self, Command};
use geminga_netproto::tls::{self, Acceptor, Channel, Entrance, Failure};
use geminga_shard::net::Stream;
use geminga_shard::{Budget, Charge, Pacer, PerShard, ShardId, spawn_background, time};
use tracing::warn;

use super::link::Link;
use super::splice::Splice;
use super::switchboard::Switchboard;
use super::{Hangup, Site, watch};
use crate::Shared;

/// Twice the limit on credentials.
const CONNECT_BYTES_MAX: usize = 64 << 10;

/// TLS handshakes in progress at one port, each of which may hold 64 KiB.
const HANDSHAKES_MAX: usize = 512;

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// A client's TLS handshake, which has a turn among the port's.
struct Handshake {
    acceptor: Acceptor,
    turns: Budget,
    _turn: Charge,
}

/// Deals sockets to the shards in turn, until the stop.
pub(crate) async fn accept(shared: Arc<Shared>, sites: PerShard<Site>, entrance: Entrance) {
    let (turns, mut pacer, mut is_refusing) = (Budget::new(HANDSHAKES_MAX), Pacer::new(), false);
    for shard in (0..sites.shard_count() as u16).map(ShardId).cycle() {
        pacer.pace().await;
        let stream = match entrance.listener.accept(&shared.stopping).await {
            Ok(Some(stream)) => stream.into_portable(),
            Ok(None) => return,
            Err(error) => {
                warn!("cannot accept a connection: {error}");
                time::sleep(ACCEPT_RETRY).await;
                continue;
            }
        };
        let seat = shared.seats.try_charge(1);
        if !std::mem::replace(&mut is_refusing, seat.is_none()) && seat.is_none() {
            warn!("closing new connections: proxy.max_connections is reached");
        }
        let Some(seat) = seat else {
            shared.count_refusal();
            continue;
        };
        let handshake = match entrance.tls.clone() {
            Some(acceptor) => Some(Handshake {
                acceptor,
                _turn: turns.acquire(1).await,
                turns: turns.clone(),
            }),
            None => None,
        };
        let own = sites.clone();
        sites.shards().spawn_on(shard, async move || {
            if let Some(site) = own.get(shard) {
                let stream = stream.bind();
                let client = stream.peer_addr();
                let Err(hangup) = site.serve(stream, handshake).await;
                hangup.log(client);
            }
            drop(seat);
        });
    }
}

impl Site {
    async fn serve(
        self: Rc<Self>,
        stream: Stream,
        handshake: Option<Handshake>,
    ) -> Result<std::convert::Infallible, Hangup> {
        let channel = match handshake {
            Some(handshake) => self.clone().secure(stream, handshake).await?,
            None => stream.into(),
        };
        let mut client = self.link_to_client(channel.clone());
        let admitted = {
            let admission = Box::pin(self.admit(&mut client));
            match select(admission, self.shared.stopping.wait()).await {
                Either::Left((admitted, _)) => admitted,
                Either::Right(_) => Err(Hangup::Stopping),
            }
        };
        let hangup = match admitted {
            Ok((connect, broker, connected)) => {
                let message_bytes_max = connected.max_message_size().max(0) as usize;
                pulsar::encode(&mut client.queue, connected);
                if connect.proxy_to_broker_url().is_empty() {
                    (client.frames)
                        .set_frame_bytes_max(message_bytes_max + pulsar::FRAME_PADDING_BYTES);
                    watch::carry(
                        &self,
                        Switchboard::new(self.clone(), client, broker, connect),
                    )
                    .await
                } else {
                    drop(connect);
                    watch::carry(&self, Splice::new(self.clone(), client, broker)).await
                }
            }
            Err(hangup) => self.turn_away(client, hangup),
        };
        channel.shutdown();
        Err(hangup)
    }

    fn link_to_client(&self, channel: Channel) -> Link {
        Link::new(
            channel,
            &self.pool,
            self.large_frames.clone(),
            CONNECT_BYTES_MAX,
        )
    }

    /// Nothing has been sent yet, so the socket has room.
    fn turn_away(&self, mut client: Link, hangup: Hangup) -> Hangup {
        if let Some(refusal) = hangup.refusal() {
            self.shared.count_refusal();
            pulsar::encode(&mut client.queue, refusal);
            client.flush_now();
        }
        hangup
    }

    /// A signature can take a millisecond, so handshakes get the background's share of the core.
    async fn secure(
        self: Rc<Self>,
        stream: Stream,
        handshake: Handshake,
    ) -> Result<Channel, Hangup> {
        spawn_background(async move {
            let shaking = tls::accept(handshake.acceptor.config(), stream.clone(), &self.pool);
            let shaken = self
                .in_time(shaking, || handshake.turns.anyone_acquiring())
                .await?;
            drop(handshake);
            shaken.map(Channel::from).map_err(|error| {
                let reason = match Failure::within(&error) {
                    Some(Failure::NotTls) => "This port takes only TLS: use a pulsar+ssl:// URL",
                    Some(failure) => return Hangup::Tls(failure.to_string()),
                    None => return LinkError::Io(error).into(),
                };
                let refusal = Hangup::Refused(ServerError::NotAllowedError, reason.into());
                self.turn_away(self.link_to_client(stream.into()), refusal)
            })
        })
        .await
    }

    /// A stranger has less time for each step while others need what it holds.
    async fn in_time<F: Future>(
        &self,
        step: F,
        is_awaited: impl Fn() -> bool,
    ) -> Result<F::Output, Hangup> {
        let (mut step, mut stopping) = (pin!(step), self.shared.stopping.wait());
        let (seats, deadline) = (
            &self.shared.seats,
            time::now() + Acceptor::HANDSHAKE_TIME_MAX,
        );
        let is_crowded = || is_awaited() || seats.used() >= seats.limit() || self.memory_is_short();
        loop {
            let attempt = select(&mut step, &mut stopping);
            match time::timeout(Acceptor::CROWDED_HANDSHAKE_TIME_MAX, attempt).await {
                Ok(Either::Left((output, _))) => return Ok(output),
                Ok(Either::Right(_)) => return Err(Hangup::Stopping),
                Err(_) if time::now() < deadline && !is_crowded() => {}
                Err(_) => return Err(Hangup::Misbehaved("sent no CONNECT in time")),
            }
        }
    }

    /// Gives the client's CONNECT as brokers get it, and the first of those with its answer.
    async fn admit(
        &self,
        client: &mut Link,
    ) -> Result<(Box<CommandConnect>, Link, CommandConnected), Hangup> {
        let mut connect = match self.in_time(client.receive(), || false).await? {
            Ok(Command::Connect(connect)) => connect,
            Ok(_) => return Err(Hangup::Misbehaved("did not begin with CONNECT")),
            Err(Hangup::Link(error)) if tls::was_read_as_frame(&error) => {
                return Err(Hangup::Misbehaved("speaks TLS to a plain port"));
            }
            Err(hangup) => return Err(hangup),
        };
        // Brokers believe these two, so whatever the client has put there must go.
        connect.client_address = Some(client.channel.peer_addr().to_string());
        connect.client_certificate = client.channel.certificate().map(Into::into);
        connect.proxy_version = Some(concat!("Geminga ", env!("CARGO_PKG_VERSION")).into());
        if let Some(authenticator) = &self.shared.options.authenticator {
            let certificate = connect.client_certificate.as_deref();
            let proof =
                Proof::from_connect(connect.auth_method_name(), connect.auth_data(), certificate);
            let proof = proof.sent_from(client.channel.peer_addr().ip());
            let checked = authenticator.authenticate(&proof, time::wall_ms()).await;
            checked.map_err(|refusal| match refusal.is_temporary() {
                true => Hangup::not_now(refusal),
                false => Hangup::Refused(ServerError::AuthenticationError, refusal.to_string()),
            })?;
        }
        let label = match connect.proxy_to_broker_url() {
            "" => None,
            named => Some(Label::parse(named).ok_or_else(|| {
                let reason = "This proxy reaches only the brokers that its own lookups name";
                Hangup::Refused(ServerError::NotAllowedError, reason.into())
            })?),
        };
        if connect.is_from_another_cluster() {
            client.channel.expect_loss();
        }
        let (broker, connected) = self.open(label, &connect).await?;
        Ok((connect, broker, connected))
    }
}
