//! One connection to one shard of a bookie, and the task that drives it.
//!
//! Requests and entries wait here by reference, and are framed only when the socket has room. A
//! failure is final, and fails every request and stream: the link then makes another channel.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{Either, select};
use geminga_bookie::{AddError, Entry, EntryId, Unknown};
use geminga_netproto::peer::{self, Broken, Connection, PeerError};
use geminga_shard::spawn;
use geminga_shard::sync::{Notify, Stop};
use geminga_shard::time::{self, Instant, Sleep};

use super::messages::{Encoder, Reply, Request};

/// Entries share a frame up to this size. The frame that a read cuts in two is copied.
const FRAME_BYTES: usize = 64 << 10;

/// Enough to fill a socket's buffer.
const UNSENT_BYTES_MAX: usize = 1 << 20;

/// Silence is counted in ticks and not in time, so a pause of this process is not blamed on the
/// bookie. It is pinged after a second if it owes something, and otherwise after ten.
const TICK: Duration = Duration::from_millis(500);
const BUSY_PING_TICKS: u32 = 2;
const IDLE_PING_TICKS: u32 = 20;
const PING_TICKS_MAX: u32 = 6;
const UNUSED_TICKS_MAX: u32 = 120;

/// No call has this id.
const PING: u64 = 0;

enum Outgoing {
    Request(u64, Request),
    Add(u64, Entry),
}

/// What the bookie has said of one run of adds.
#[derive(Default)]
pub(super) struct Progress {
    pub confirmed: Option<EntryId>,
    pub error: Option<AddError>,
    pub waker: Option<Waker>,
}

impl Progress {
    fn hear(&mut self, news: Result<EntryId, AddError>) {
        match news {
            Ok(entry) => self.confirmed = self.confirmed.max(Some(entry)),
            Err(error) => _ = self.error.get_or_insert(error),
        }
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

#[derive(Default)]
pub(super) struct Channel {
    last_id: Cell<u64>,
    outgoing: RefCell<VecDeque<Outgoing>>,
    /// Of the entries in `outgoing`.
    backlog_bytes: Cell<usize>,
    calls: RefCell<BTreeMap<u64, oneshot::Sender<Reply>>>,
    streams: RefCell<BTreeMap<u64, Rc<RefCell<Progress>>>>,
    failure: RefCell<Option<(Instant, Unknown)>>,
    work: Notify,
}

impl Channel {
    /// `name` says which bookie it leads to, in errors.
    pub fn start(
        dial: impl Future<Output = Result<Connection, PeerError>> + 'static,
        name: String,
        stop: &Stop,
    ) -> Rc<Self> {
        let (channel, stopped) = (Rc::new(Self::default()), stop.wait());
        let driven = channel.clone();
        spawn(async move {
            let drive = async {
                match dial.await {
                    Ok(connection) => Driver::new(&driven, connection).run().await,
                    Err(error) => error.into(),
                }
            };
            let reason = match select(stopped, pin!(drive)).await {
                Either::Left(_) => Broken::Idle,
                Either::Right((broken, _)) => broken,
            };
            driven.fail(Unknown(format!("{name}: {reason}")));
        });
        channel
    }

    pub fn failed_at(&self) -> Option<Instant> {
        self.failure.borrow().as_ref().map(|(at, _)| *at)
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog_bytes.get()
    }

    pub fn next_id(&self) -> u64 {
        self.last_id.update(|id| id + 1);
        self.last_id.get()
    }

    pub async fn call(&self, id: u64, request: Request) -> Reply {
        let (sender, reply) = oneshot::channel();
        if self.push(Outgoing::Request(id, request)) {
            self.calls.borrow_mut().insert(id, sender);
        } else {
            drop(sender);
        }
        reply.await.unwrap_or_else(|_| {
            let failure = self.failure.borrow();
            let (_, reason) = failure.as_ref().expect("only a failure drops a call");
            Reply::Refused(reason.clone().into())
        })
    }

    /// Call it before the stream's `Open` is sent, and [`Channel::close`] afterwards in any case.
    pub fn follow(&self, id: u64) -> Rc<RefCell<Progress>> {
        self.streams.borrow_mut().entry(id).or_default().clone()
    }

    #[inline]
    pub fn add(&self, id: u64, entry: &Entry) {
        if self.push(Outgoing::Add(id, entry.clone())) {
            self.backlog_bytes
                .update(|bytes| bytes + entry.stored_bytes());
        }
    }

    pub fn close(&self, id: u64) {
        self.streams.borrow_mut().remove(&id);
        self.push(Outgoing::Request(id, Request::Close));
    }

    #[inline]
    fn push(&self, next: Outgoing) -> bool {
        if self.failure.borrow().is_some() {
            return false;
        }
        let mut outgoing = self.outgoing.borrow_mut();
        if outgoing.is_empty() {
            self.work.notify_all();
        }
        outgoing.push_back(next);
        true
    }

    fn fail(&self, reason: Unknown) {
        for progress in self.streams.take().into_values() {
            progress.borrow_mut().hear(Err(reason.clone().into()));
        }
        self.failure.replace(Some((time::now(), reason)));
        self.calls.take();
        self.outgoing.take();
        self.backlog_bytes.set(0);
    }

    /// What concerns nobody any more is dropped.
    fn deliver(&self, id: u64, reply: Reply) -> Result<(), Broken> {
        if let Some(caller) = self.calls.borrow_mut().remove(&id) {
            _ = caller.send(reply);
        } else if let Some(progress) = self.streams.borrow().get(&id) {
            progress.borrow_mut().hear(match reply {
                Reply::Confirmed(entry) => Ok(entry),
                Reply::Refused(error) => Err(error),
                _ => return Err(Broken::Unexpected),
            });
        }
        Ok(())
    }
}

struct Driver<'a> {
    channel: &'a Channel,
    connection: Connection,
    encoder: Encoder,
    run: Vec<Entry>,
    clock: Sleep,
    /// Ticks since anything was read, since the unanswered ping was sent, and since it was in use.
    silent_ticks: u32,
    ping_ticks: Option<u32>,
    unused_ticks: u32,
    /// Whether anything was sent after the last read.
    is_owed: bool,
}

impl<'a> Driver<'a> {
    fn new(channel: &'a Channel, connection: Connection) -> Self {
        Self {
            channel,
            connection,
            encoder: Encoder::new(),
            run: Vec::new(),
            clock: time::sleep(TICK),
            silent_ticks: 0,
            ping_ticks: None,
            unused_ticks: 0,
            is_owed: false,
        }
    }

    async fn run(mut self) -> Broken {
        peer::drive(|cx| self.poll_step(cx)).await
    }

    /// Writes once and reads once. The clock comes last, so that a process which was paused first
    /// reads what arrived meanwhile.
    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        self.channel.work.register(cx.waker());
        self.frame_outgoing();
        let is_flushed = self.connection.poll_flush(cx)?.is_ready();
        if self.connection.poll_fill(cx)?.is_ready() {
            (self.silent_ticks, self.ping_ticks, self.is_owed) = (0, None, false);
            while let Some(frame) = self.connection.next_frame()? {
                let (id, reply) = Reply::decode(&frame)?;
                self.channel.deliver(id, reply)?;
            }
            return Poll::Ready(Ok(()));
        }
        if is_flushed && !self.channel.outgoing.borrow().is_empty() {
            return Poll::Ready(Ok(()));
        }
        self.clock.poll_unpin(cx).map(|()| self.tick())
    }

    fn frame_outgoing(&mut self) {
        let (mut outgoing, queue) = (self.channel.outgoing.borrow_mut(), self.connection.queue());
        while queue.len() < UNSENT_BYTES_MAX
            && let Some(next) = outgoing.pop_front()
        {
            (self.is_owed, self.unused_ticks) = (true, 0);
            let (id, first) = match next {
                Outgoing::Request(id, request) => {
                    self.encoder.request(queue, id, &request, &[]);
                    continue;
                }
                Outgoing::Add(id, first) => (id, first),
            };
            let mut bytes = first.stored_bytes();
            self.run.push(first);
            while let Some(Outgoing::Add(_, entry)) = outgoing.pop_front_if(|next| {
                matches!(next, Outgoing::Add(of, entry) if *of == id && bytes + entry.stored_bytes() <= FRAME_BYTES)
            }) {
                bytes += entry.stored_bytes();
                self.run.push(entry);
            }
            self.encoder
                .request(queue, id, &Request::Add(Bytes::new()), &self.run);
            self.channel.backlog_bytes.update(|backlog| backlog - bytes);
            self.run.clear();
        }
    }

    fn tick(&mut self) -> Result<(), Broken> {
        self.clock = time::sleep(TICK);
        self.silent_ticks += 1;
        let has_calls = !self.channel.calls.borrow().is_empty();
        if !has_calls && self.channel.streams.borrow().is_empty() {
            self.unused_ticks += 1;
        }
        let ping_after = match self.is_owed || has_calls || !self.connection.queue().is_empty() {
            true => BUSY_PING_TICKS,
            false => IDLE_PING_TICKS,
        };
        match &mut self.ping_ticks {
            Some(PING_TICKS_MAX) => return Err(Broken::Silent),
            Some(ticks) => *ticks += 1,
            None if self.unused_ticks > UNUSED_TICKS_MAX => return Err(Broken::Idle),
            None if self.silent_ticks >= ping_after => {
                self.encoder
                    .request(self.connection.queue(), PING, &Request::Ping, &[]);
                self.ping_ticks = Some(1);
            }
            None if self.silent_ticks > 1 => self.connection.release_idle(),
            None => {}
        }
        Ok(())
    }
}
