//! Carries a connection's commands to topics on other shards, and their answers back.
//!
//! The far end is an ordinary `Session`, so a client that ignores steering gets the same service,
//! one hop slower. Each direction is a short mailbox, which carries back-pressure across.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use geminga_netproto::pulsar::{Command, Frame};
use geminga_shard::lane::Lane;
use geminga_shard::mailbox::{self, Receiver, Sender};
use geminga_shard::{ShardId, time};

use super::Hangup;
use super::session::{Id, Session};
use crate::broker::Broker;
use crate::outbox::{Client, Outbox};
use crate::{BrokerError, TenantName, TopicName};

/// One batch to work on while the next is filled.
const BATCHES_QUEUED: usize = 2;

/// From the owning shard to the socket.
struct Answers {
    bytes: Vec<Bytes>,
    /// Ids that had no binding once `handled` commands had been handled.
    released: Vec<Id>,
    handled: u64,
    /// Asks for a batch of commands, even an empty one, when the client next shows life.
    probe: bool,
    /// A rate holds up some of the connection's sends.
    holds_sends: bool,
    /// Said once, when it has become known.
    tenant: Option<TenantName>,
}

struct Relay {
    commands: Sender<Vec<Frame>>,
    answers: Receiver<Answers>,
    staged: Vec<Frame>,
    /// Commands ever staged.
    forwarded: u64,
    probing: bool,
    owes_sign_of_life: bool,
    holds_sends: bool,
}

struct Route {
    shard: ShardId,
    /// The number, on its relay, of the last command that opened the id.
    opened_by: u64,
}

/// The socket's end of all its relays.
#[derive(Default)]
pub(super) struct Relays {
    relays: BTreeMap<ShardId, Relay>,
    routes: BTreeMap<Id, Route>,
    /// The shard whose answers were taken last, so that a busy one cannot shut the others out.
    last_taken: Option<ShardId>,
}

impl Relays {
    /// Takes the command if its topic is on another shard, and otherwise gives it back.
    pub fn route(&mut self, session: &Session, frame: Frame) -> Option<Frame> {
        let (id, opening) = match &frame.command {
            Command::Producer(open) => (
                Id::Producer(open.producer_id),
                Some((&open.topic, open.request_id)),
            ),
            Command::Subscribe(open) => (
                Id::Consumer(open.consumer_id),
                Some((&open.topic, open.request_id)),
            ),
            _ if self.routes.is_empty() => return Some(frame),
            command => match subject(command) {
                Some(id) => (id, None),
                None => return Some(frame),
            },
        };
        let broker = &session.broker;
        let routed = self.routes.get(&id).map(|route| route.shard);
        let mut shard = routed.unwrap_or(broker.shard);
        if let Some((topic, request_id)) = opening {
            let owner = TopicName::parse(topic).map_or(shard, |topic| broker.handle.owner(&topic));
            if owner != shard && (routed.is_some() || session.knows(id)) {
                session
                    .outbox
                    .send(BrokerError::id_in_use().reply(request_id));
                return None;
            }
            shard = owner;
        }
        if shard == broker.shard {
            return Some(frame);
        }
        let relay = self
            .relays
            .entry(shard)
            .or_insert_with(|| Relay::open(session, shard));
        relay.forwarded += 1;
        if opening.is_some() {
            self.routes.insert(
                id,
                Route {
                    shard,
                    opened_by: relay.forwarded,
                },
            );
        }
        relay.staged.push(frame);
        None
    }

    pub fn hold_sends(&self) -> bool {
        self.relays.values().any(|relay| relay.holds_sends)
    }

    pub fn heard_from_client(&mut self) {
        for relay in self.relays.values_mut() {
            relay.owes_sign_of_life |= std::mem::take(&mut relay.probing);
        }
    }

    /// Ready once every staged command is on its way.
    pub fn poll_forward(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Hangup>> {
        let mut all_sent = Poll::Ready(Ok(()));
        for relay in self.relays.values_mut() {
            if relay.staged.is_empty() && !relay.owes_sign_of_life {
                continue;
            }
            if relay.commands.poll_ready(cx).is_pending() {
                all_sent = Poll::Pending;
                continue;
            }
            relay.owes_sign_of_life = false;
            relay
                .commands
                .try_send(std::mem::take(&mut relay.staged))
                .map_err(|_| Hangup::Relay)?;
        }
        all_sent
    }

    /// Moves one batch of answers into the outbox, if there is one.
    pub fn poll_collect(
        &mut self,
        cx: &mut Context<'_>,
        session: &Session,
    ) -> Poll<Result<(), Hangup>> {
        let (outbox, last_taken) = (&session.outbox, self.last_taken);
        for wrapped in [false, true] {
            let relays = self
                .relays
                .iter_mut()
                .filter(|(shard, _)| (Some(**shard) <= last_taken) == wrapped);
            for (&shard, relay) in relays {
                let Poll::Ready(answers) = relay.answers.poll_recv(cx) else {
                    continue;
                };
                let answers = answers.ok_or(Hangup::Relay)?;
                answers
                    .bytes
                    .iter()
                    .for_each(|bytes| outbox.queue().push_bytes(bytes));
                for id in answers.released {
                    if self.routes.get(&id).is_some_and(|route| {
                        route.shard == shard && route.opened_by <= answers.handled
                    }) {
                        self.routes.remove(&id);
                    }
                }
                relay.holds_sends = answers.holds_sends;
                if let Some(tenant) = answers.tenant {
                    outbox.note_tenancy(&session.broker.topics.shared.tenants.get(tenant));
                }
                if answers.probe {
                    relay.probing = true;
                    outbox.ask_probe();
                }
                self.last_taken = Some(shard);
                return Poll::Ready(Ok(()));
            }
        }
        Poll::Pending
    }

    /// Delivers the last commands, such as a leaving client's acks, before the far ends close.
    pub async fn close(self) {
        let relays = self
            .relays
            .into_values()
            // An empty batch would pass for a sign of life.
            .filter(|relay| !relay.staged.is_empty())
            .map(|relay| (relay.commands, relay.staged));
        for (commands, staged) in relays.collect::<Vec<_>>() {
            // A far end that has gone needs nothing more.
            let _ = commands.send(staged).await;
        }
    }
}

/// The producer or consumer that a command is about.
fn subject(command: &Command) -> Option<Id> {
    Some(match command {
        Command::Send(send) => Id::Producer(send.producer_id),
        Command::CloseProducer(close) => Id::Producer(close.producer_id),
        Command::Ack(ack) => Id::Consumer(ack.consumer_id),
        Command::Flow(flow) => Id::Consumer(flow.consumer_id),
        Command::RedeliverUnacknowledgedMessages(request) => Id::Consumer(request.consumer_id),
        Command::GetLastMessageId(request) => Id::Consumer(request.consumer_id),
        Command::Seek(request) => Id::Consumer(request.consumer_id),
        Command::ConsumerStats(request) => Id::Consumer(request.consumer_id),
        Command::Unsubscribe(request) => Id::Consumer(request.consumer_id),
        Command::CloseConsumer(close) => Id::Consumer(close.consumer_id),
        _ => return None,
    })
}

impl Relay {
    fn open(session: &Session, shard: ShardId) -> Self {
        let (commands, far_commands) = mailbox::channel(BATCHES_QUEUED);
        let (far_answers, answers) = mailbox::channel(BATCHES_QUEUED);
        let (handle, client) = (session.broker.handle.clone(), session.outbox.client.clone());
        session.broker.tasks.spawn(async move {
            handle
                .spawn_on(shard, |broker| {
                    FarEnd::run(broker, client, far_commands, far_answers)
                })
                .await;
        });
        Self {
            commands,
            answers,
            staged: Vec::new(),
            forwarded: 0,
            probing: false,
            owes_sign_of_life: false,
            holds_sends: false,
        }
    }
}

/// The end on the shard that owns the topics. It lasts until the socket's end is dropped.
struct FarEnd {
    session: Rc<Session>,
    commands: Receiver<Vec<Frame>>,
    answers: Sender<Answers>,
    handled: u64,
    probe_sent: bool,
    /// Not yet told to the socket's end.
    tenant: Option<TenantName>,
}

impl FarEnd {
    async fn run(
        broker: Rc<Broker>,
        client: Client,
        commands: Receiver<Vec<Frame>>,
        answers: Sender<Answers>,
    ) {
        let outbox = Outbox::new(client, broker.pool.clone());
        let session = Session::new(broker, outbox, true);
        let mut end = Self {
            session,
            commands,
            answers,
            handled: 0,
            probe_sent: false,
            tenant: None,
        };
        Lane::guests().enter();
        if let Err(hangup) = poll_fn(|cx| end.poll(cx)).await {
            hangup.log(end.session.outbox.client.address);
        }
        end.session.close();
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Hangup>> {
        if let Some(tenant) = self.session.enter_lane() {
            self.tenant = Some(tenant.clone());
        }
        self.send_answers(cx);
        let session = &self.session;
        // The socket has gone, and its last acks wait behind sends whose receipts nobody would get.
        if session.outbox.holds_too_much() && self.answers.is_closed() {
            session.drop_held_sends();
        }
        if session.outbox.offer_room() {
            cx.waker().wake_by_ref();
        }
        session.outbox.watch(cx.waker());
        if !session.is_being_read() {
            return Poll::Pending;
        }
        ready!(session.poll_capacity(cx));
        let Some(frames) = ready!(self.commands.poll_recv(cx)) else {
            return Poll::Ready(Ok(()));
        };
        self.probe_sent = false;
        session.outbox.heard_from_client();
        let relayed = &session.broker.topics.shared.counters.relayed_commands;
        relayed.update(|count| count + frames.len() as u64);
        let now_ms = time::wall_ms();
        for frame in frames {
            self.handled += 1;
            session.handle(frame, now_ms)?;
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn send_answers(&mut self, cx: &mut Context<'_>) {
        let outbox = &self.session.outbox;
        let probe = outbox.is_probed() && !self.probe_sent;
        if (outbox.queue().is_empty() && !probe) || self.answers.poll_ready(cx).is_pending() {
            return;
        }
        self.probe_sent |= probe;
        let relayed = &self.session.broker.topics.shared.counters.relayed_bytes;
        relayed.update(|count| count + outbox.queue().len() as u64);
        let bytes = outbox.queue().take();
        outbox.queue().release_idle();
        let answers = Answers {
            bytes,
            released: self.session.take_released(),
            handled: self.handled,
            probe,
            holds_sends: outbox.holds_sends(),
            tenant: self.tenant.take(),
        };
        // If the socket has gone, its commands end next.
        let _ = self.answers.try_send(answers);
    }
}
