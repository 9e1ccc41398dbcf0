//! One client as the topics of a shard see it: where its replies go, and what it has under way.
//!
//! A task behind it, the socket's or a relay's, moves the queued bytes on.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use bytes::Bytes;
use geminga_auth::Principal;
use geminga_netproto::link::SendQueue;
use geminga_netproto::pulsar::{self, Command};
use geminga_shard::sync::Notify;
use geminga_shard::time::{self, Instant};
use geminga_shard::{Budget, BufferPool};

use crate::line::{Line, Waiter};
use crate::quota::Tenancy;

/// Dispatch fills the queue to here. It makes a full write.
pub(crate) const DISPATCH_BYTES_MAX: usize = 512 << 10;

/// What it may add while the socket takes everything and memory is plentiful, to keep up with the
/// shard's producers. The two are all that a consumer who stops reading can hold.
pub(crate) const EXTRA_BYTES_MAX: usize = 2 << 20;

#[derive(Clone)]
pub(crate) struct Client {
    pub address: SocketAddr,
    pub version: String,
    /// `None` if authentication is off.
    pub principal: Option<Principal>,
    /// Its replicators name each message's position in their own log.
    pub names_positions: bool,
    /// It can dial no broker, and reaches them all through the node that brought it here.
    pub is_proxied: bool,
}

impl Client {
    /// Whether it is Apache's Go client, which expects other answers about transactions than the rest.
    pub fn is_go(&self) -> bool {
        self.version.starts_with("Pulsar-Go") || self.version.starts_with("Pulsar Go")
    }

    /// Whether it closes its whole connection on REACHED_END_OF_TOPIC. Python is built on the C++ client.
    pub fn hangs_up_at_the_end(&self) -> bool {
        self.is_go() || self.version.starts_with("Pulsar-CPP")
    }
}

pub(crate) struct Outbox {
    pub client: Client,
    queue: RefCell<SendQueue>,
    /// Wakes the task behind the outbox.
    attention: Notify,
    line: RefCell<Line>,
    extra_bytes: Cell<usize>,
    memory: Budget,
    /// Bytes published and not yet answered.
    publishing_bytes: Cell<usize>,
    /// Bytes of sends that a rate holds up.
    held_bytes: Cell<usize>,
    /// When they last became too many or ceased to be, and which.
    overfull: Cell<Option<(Instant, bool)>>,
    /// Of the first topic that it was let into. Its work counts as that tenant's.
    tenancy: OnceCell<Rc<Tenancy>>,
    /// Other requests not yet answered.
    requests: Cell<usize>,
    probed: Cell<bool>,
    probe_ended: Notify,
    dismissed: Cell<bool>,
    closed: Cell<bool>,
}

impl Outbox {
    pub fn new(client: Client, pool: BufferPool) -> Rc<Self> {
        Rc::new(Self {
            client,
            memory: pool.budget().clone(),
            queue: RefCell::new(SendQueue::new(pool)),
            attention: Notify::default(),
            line: RefCell::default(),
            extra_bytes: Cell::new(0),
            publishing_bytes: Cell::new(0),
            held_bytes: Cell::new(0),
            overfull: Cell::new(None),
            tenancy: OnceCell::new(),
            requests: Cell::new(0),
            probed: Cell::new(false),
            probe_ended: Notify::default(),
            dismissed: Cell::new(false),
            closed: Cell::new(false),
        })
    }

    pub fn send(&self, command: impl Into<Command>) {
        self.push(|queue| pulsar::encode(queue, command));
    }

    pub fn send_with_payload(&self, command: impl Into<Command>, payload: &Bytes) {
        self.push(|queue| pulsar::encode_with_payload(queue, command, payload));
    }

    fn push(&self, encode: impl FnOnce(&mut SendQueue)) {
        if !self.closed.get() {
            encode(&mut self.queue());
            self.attention.notify_all();
        }
    }

    pub fn queue(&self) -> RefMut<'_, SendQueue> {
        self.queue.borrow_mut()
    }

    pub fn watch(&self, waker: &Waker) {
        self.attention.register(waker);
    }

    pub fn has_room(&self) -> bool {
        let queued = self.queue.borrow().len();
        queued < DISPATCH_BYTES_MAX
            || queued < DISPATCH_BYTES_MAX + self.extra_bytes.get()
                && self.memory.used() < self.memory.limit() / 4 * 3
    }

    pub fn allow_extra(&self, bytes: usize) {
        self.extra_bytes.set(bytes.min(EXTRA_BYTES_MAX));
    }

    /// Whether a consumer may send now. If not, it is woken when it may.
    pub fn admits(&self, waiter: &Rc<Waiter>) -> bool {
        let has_room = self.has_room();
        match has_room {
            true => waiter.note_served(),
            false => self.line.borrow_mut().join(waiter),
        }
        has_room
    }

    /// Offers any room to the consumers that wait. If there were some, the caller must yield and
    /// come back.
    pub fn offer_room(&self) -> bool {
        self.has_room() && self.line.borrow_mut().call()
    }

    pub fn publishing_bytes(&self) -> usize {
        self.publishing_bytes.get()
    }

    pub fn begin_publish(&self, bytes: usize) {
        self.publishing_bytes.update(|held| held + bytes);
    }

    pub fn end_publish(&self, bytes: usize) {
        self.publishing_bytes.update(|held| held - bytes);
        self.attention.notify_all();
    }

    pub fn change_held(&self, by_bytes: isize, bytes_max: usize) {
        (self.held_bytes).update(|held| held.saturating_add_signed(by_bytes));
        let is_overfull = self.held_bytes.get() >= bytes_max;
        if is_overfull != self.holds_too_much() {
            self.overfull.set(Some((time::now(), is_overfull)));
            self.attention.notify_all();
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.get()
    }

    pub fn holds_sends(&self) -> bool {
        self.held_bytes.get() > 0
    }

    pub fn holds_too_much(&self) -> bool {
        matches!(self.overfull.get(), Some((_, true)))
    }

    /// Whether what is read now may have waited in the socket for long.
    pub fn held_too_much_within(&self, time: Duration) -> bool {
        (self.overfull.get()).is_some_and(|(at, is_still)| is_still || at.elapsed() < time)
    }

    pub fn tenancy(&self) -> Option<&Rc<Tenancy>> {
        self.tenancy.get()
    }

    pub fn note_tenancy(&self, tenancy: &Rc<Tenancy>) {
        self.tenancy.get_or_init(|| tenancy.clone());
    }

    pub fn requests(&self) -> usize {
        self.requests.get()
    }

    pub fn begin_request(self: &Rc<Self>, id: u64) -> Request {
        self.requests.update(|count| count + 1);
        Request {
            id,
            outbox: self.clone(),
        }
    }

    /// Pings the client, and returns once it has answered or has been disconnected for not doing
    /// so. A client that died silently thus cannot keep its name or its exclusive place.
    pub async fn probe(&self) {
        self.ask_probe();
        self.probe_ended
            .wait_until(|| !self.probed.get() || self.closed.get())
            .await;
    }

    pub fn ask_probe(&self) {
        self.probed.set(true);
        self.attention.notify_all();
    }

    pub fn is_probed(&self) -> bool {
        self.probed.get()
    }

    pub fn heard_from_client(&self) {
        self.probed.set(false);
        self.probe_ended.notify_all();
    }

    /// Has the socket's task hang up. It means nothing behind a relay.
    pub fn dismiss(&self) {
        self.dismissed.set(true);
        self.attention.notify_all();
    }

    pub fn is_dismissed(&self) -> bool {
        self.dismissed.get()
    }

    pub fn close(&self) {
        self.closed.set(true);
        self.line.take();
        self.queue().take();
        self.queue().release_idle();
        self.probe_ended.notify_all();
    }
}

/// A request that is answered later. It counts against its connection until then.
pub(crate) struct Request {
    pub id: u64,
    outbox: Rc<Outbox>,
}

impl Request {
    pub fn answer(self, command: impl Into<Command>) {
        self.outbox.send(command);
    }

    /// Answers with SUCCESS or ERROR.
    pub fn conclude(self, result: Result<(), crate::BrokerError>) {
        let request_id = self.id;
        match result {
            Ok(()) => self.answer(pulsar::proto::CommandSuccess {
                request_id,
                schema: None,
            }),
            Err(error) => self.answer(error.reply(request_id)),
        }
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.outbox.requests.update(|count| count - 1);
    }
}

/// The request id of a command that the server sends unasked.
pub(crate) const UNASKED: u64 = u64::MAX;
