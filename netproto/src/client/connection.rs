//! The state that a connection's users share with its driver: what is to be sent, and who is
//! waiting for what. Nothing here touches the socket.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use geminga_shard::sync::Notify;
use geminga_shard::time::{self, Instant};
use geminga_shard::{BufferPool, Task, spawn};
use rustc_hash::FxHashMap;

use super::inbox::Inbox;
use super::window::Window;
use super::{ClientConfig, ClientError, FeatureFlags, Route, driver};
use crate::link::SendQueue;
use crate::pulsar::proto::{CommandAuthResponse, CommandPong};
use crate::pulsar::{self, Command, Frame};
use crate::quic::Dialer;

/// Any command shows life, so behind this much a pong adds nothing. It also bounds what a peer
/// that pings and never reads can make us hold.
const PONG_QUEUE_BYTES_MAX: usize = 1 << 20;

/// Likewise for a peer that keeps asking for credentials. Behind this much, an answer would be late.
const RENEWAL_QUEUE_BYTES_MAX: usize = 256 << 20;

/// The request id of an ERROR about the connection itself: Java's -1.
const NO_REQUEST: u64 = u64::MAX;

/// The driver stops once the last clone of this is gone.
#[derive(Clone)]
pub(super) struct Connection(Rc<Owner>);

struct Owner {
    shared: Rc<Shared>,
    driver: Cell<Option<Task<()>>>,
}

pub(super) struct Shared {
    pub route: Route,
    pub config: ClientConfig,
    pub queue: RefCell<SendQueue>,
    /// Wakes the driver.
    pub work: Notify,
    /// The driver has stopped reading, until consumers take what they have.
    pub is_paused: Cell<bool>,
    pub message_bytes_max: Cell<usize>,
    pub broker_features: Cell<FeatureFlags>,
    pub producers: RefCell<FxHashMap<u64, Rc<Window>>>,
    pub consumers: RefCell<FxHashMap<u64, Rc<Inbox>>>,
    requests: RefCell<BTreeMap<u64, Request>>,
    /// Requests, producers and consumers draw on one series, so a mix-up of them shows.
    last_id: Cell<u64>,
    failure: RefCell<Option<ClientError>>,
}

struct Request {
    command: &'static str,
    /// `None` once the broker has said that the answer will take its time.
    deadline: Option<Instant>,
    outcome: Option<Result<Command, ClientError>>,
    waker: Option<Waker>,
}

impl Request {
    fn settle(&mut self, outcome: Result<Command, ClientError>) {
        self.outcome.get_or_insert(outcome);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl Connection {
    /// Usable at once: what is queued goes out after the handshake.
    pub fn open(
        route: Route,
        config: ClientConfig,
        quic: Option<Rc<Dialer>>,
        buffers: BufferPool,
    ) -> Self {
        let shared = Rc::new(Shared {
            route,
            config,
            queue: RefCell::new(SendQueue::new(buffers.clone())),
            work: Notify::default(),
            is_paused: Cell::new(false),
            message_bytes_max: Cell::new(pulsar::MESSAGE_BYTES_DEFAULT_MAX),
            broker_features: Cell::default(),
            producers: RefCell::default(),
            consumers: RefCell::default(),
            requests: RefCell::default(),
            last_id: Cell::new(0),
            failure: RefCell::default(),
        });
        let driver = Cell::new(Some(spawn(driver::run(shared.clone(), quic, buffers))));
        Self(Rc::new(Owner { shared, driver }))
    }

    /// Sends a request now, whether or not its reply is ever awaited.
    pub fn request<C: Into<Command>>(&self, build: impl FnOnce(u64) -> C) -> Reply {
        let id = self.next_id();
        let command: Command = build(id).into();
        let request = Request {
            command: command.name(),
            deadline: Some(time::now() + self.config.operation_timeout),
            outcome: self.send(command).err().map(Err),
            waker: None,
        };
        self.requests.borrow_mut().insert(id, request);
        Reply {
            connection: self.clone(),
            id,
        }
    }

    pub async fn close(&self) {
        self.fail(ClientError::Closed);
        if let Some(driver) = self.0.driver.take() {
            driver.await;
        }
    }
}

impl std::ops::Deref for Connection {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0.shared
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.fail(ClientError::Closed);
    }
}

impl Shared {
    pub fn next_id(&self) -> u64 {
        self.last_id.update(|id| id + 1);
        self.last_id.get()
    }

    pub fn untaken_bytes(&self) -> usize {
        let consumers = self.consumers.borrow();
        consumers.values().map(|inbox| inbox.bytes.get()).sum()
    }

    /// Call it when `untaken_bytes` has fallen.
    pub fn resume(&self) {
        if self.is_paused.take() {
            self.work.notify_all();
        }
    }

    pub fn check(&self) -> Result<(), ClientError> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    pub fn send(&self, command: impl Into<Command>) -> Result<(), ClientError> {
        self.check()?;
        self.write(|queue| pulsar::encode(queue, command));
        Ok(())
    }

    #[inline]
    pub fn write(&self, encode: impl FnOnce(&mut SendQueue)) {
        let mut queue = self.queue.borrow_mut();
        // Otherwise the driver has been woken already, or is waiting for the socket.
        if queue.is_empty() {
            self.work.notify_all();
        }
        encode(&mut queue);
    }

    /// Ends the connection and everything on it. The first cause stands.
    pub fn fail(&self, error: ClientError) {
        let error = self.failure.borrow_mut().get_or_insert(error).clone();
        for request in self.requests.borrow_mut().values_mut() {
            request.settle(Err(error.clone()));
        }
        for window in self.producers.take().into_values() {
            window.fail(error.clone());
        }
        for inbox in self.consumers.take().into_values() {
            inbox.fail(error.clone());
        }
        self.work.notify_all();
    }

    /// Fails the requests and producers that have waited too long.
    pub fn expire(&self, now: Instant) {
        let after = self.config.operation_timeout;
        for request in self.requests.borrow_mut().values_mut() {
            if request.deadline.is_some_and(|deadline| deadline <= now) {
                let command = request.command;
                request.settle(Err(ClientError::TimedOut { command, after }));
            }
        }
        let flushed = self.queue.borrow().flushed();
        for window in self.producers.borrow().values() {
            window.expire(now, after, flushed);
        }
    }

    /// Hands a frame to whoever waits for it. One for an id that is gone has crossed our close.
    pub fn handle(&self, frame: Frame) -> Result<(), ClientError> {
        match frame.command {
            Command::SendReceipt(receipt) => {
                self.to_producer(receipt.producer_id, |window| window.confirm(&receipt));
            }
            Command::SendError(error) => {
                self.to_producer(error.producer_id, |window| window.refuse(&error));
            }
            Command::CloseProducer(close) => self.to_producer(close.producer_id, |window| {
                window.fail(ClientError::ClosedByBroker);
            }),
            Command::Message(message) => {
                self.to_consumer(message.consumer_id, |inbox| {
                    inbox.put(message, frame.payload)
                });
            }
            Command::ActiveConsumerChange(change) => {
                self.to_consumer(change.consumer_id, |inbox| {
                    inbox.set_active(change.is_active())
                });
            }
            Command::CloseConsumer(close) => self.to_consumer(close.consumer_id, |inbox| {
                inbox.fail(ClientError::ClosedByBroker);
            }),
            Command::Ping(_) if self.queue.borrow().len() < PONG_QUEUE_BYTES_MAX => {
                self.send(CommandPong {})?;
            }
            // A migration is followed by a close.
            Command::Ping(_) | Command::Pong(_) | Command::TopicMigrated(_) => {}
            Command::ReachedEndOfTopic(end) => self.to_consumer(end.consumer_id, Inbox::end),
            Command::ProducerSuccess(waiting) if !waiting.producer_ready() => {
                if let Some(request) = self.requests.borrow_mut().get_mut(&waiting.request_id) {
                    request.deadline = None;
                }
            }
            Command::AuthChallenge(_) => self.renew_credentials()?,
            Command::Error(error) if error.request_id == NO_REQUEST => {
                return Err(ClientError::refused(error.error(), &error.message));
            }
            Command::Error(error) => {
                let refusal = ClientError::refused(error.error(), &error.message);
                self.settle(error.request_id, Err(refusal));
            }
            reply => {
                let id = request_id(&reply).ok_or_else(|| ClientError::unexpected(&reply))?;
                self.settle(id, Ok(reply));
            }
        }
        Ok(())
    }

    fn renew_credentials(&self) -> Result<(), ClientError> {
        let Some(login) = &self.config.login else {
            return Err(ClientError::Protocol(
                "it asked to renew credentials that were never given".into(),
            ));
        };
        if self.queue.borrow().len() >= RENEWAL_QUEUE_BYTES_MAX {
            return Ok(());
        }
        self.send(CommandAuthResponse {
            response: Some(login.auth_data()?),
            ..CommandAuthResponse::default()
        })
    }

    fn to_producer(&self, id: u64, act: impl FnOnce(&Window)) {
        if let Some(window) = self.producers.borrow().get(&id) {
            act(window);
        }
    }

    fn to_consumer(&self, id: u64, act: impl FnOnce(&Inbox)) {
        if let Some(inbox) = self.consumers.borrow().get(&id) {
            act(inbox);
        }
    }

    fn settle(&self, id: u64, outcome: Result<Command, ClientError>) {
        if let Some(request) = self.requests.borrow_mut().get_mut(&id) {
            request.settle(outcome);
        }
    }
}

/// The request that a command answers, among those that this client makes.
fn request_id(reply: &Command) -> Option<u64> {
    match reply {
        Command::Success(reply) => Some(reply.request_id),
        Command::ProducerSuccess(reply) => Some(reply.request_id),
        Command::PartitionMetadataResponse(reply) => Some(reply.request_id),
        Command::LookupTopicResponse(reply) => Some(reply.request_id),
        Command::GetLastMessageIdResponse(reply) => Some(reply.request_id),
        Command::GetTopicsOfNamespaceResponse(reply) => Some(reply.request_id),
        Command::GetSchemaResponse(reply) => Some(reply.request_id),
        Command::GetOrCreateSchemaResponse(reply) => Some(reply.request_id),
        Command::AckResponse(reply) => Some(reply.request_id()),
        Command::TcClientConnectResponse(reply) => Some(reply.request_id),
        Command::NewTxnResponse(reply) => Some(reply.request_id),
        Command::AddPartitionToTxnResponse(reply) => Some(reply.request_id),
        Command::AddSubscriptionToTxnResponse(reply) => Some(reply.request_id),
        Command::EndTxnResponse(reply) => Some(reply.request_id),
        _ => None,
    }
}

/// The answer to a request. An ERROR arrives as `ClientError::Refused`.
pub(super) struct Reply {
    connection: Connection,
    id: u64,
}

impl Reply {
    /// Awaits a plain SUCCESS.
    pub async fn success(self) -> Result<(), ClientError> {
        match self.await? {
            Command::Success(_) => Ok(()),
            other => Err(ClientError::unexpected(&other)),
        }
    }
}

impl Future for Reply {
    type Output = Result<Command, ClientError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut requests = self.connection.requests.borrow_mut();
        let request = requests.get_mut(&self.id).expect("removed only on drop");
        request.waker = Some(cx.waker().clone());
        request.outcome.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.connection.requests.borrow_mut().remove(&self.id);
    }
}
