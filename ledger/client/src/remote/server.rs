//! The bookie's end of one connection.
//!
//! Entries go to the journal in the buffer that they were read into, which is charged to the pool.
//! The connection is not read while that is spent and it has entries in flight, or while its
//! answers pile up.

use std::collections::BTreeMap;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::future::{Either, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use geminga_bookie::{AddError, AddStream, Bookie, Entry, EntryId, Unknown};
use geminga_netproto::peer::{self, Broken, Connection};
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Sleep};
use geminga_shard::{BufferPool, Task, spawn, spawn_background};

use super::messages::{Encoder, Reply, Request};
use crate::link::Link;

const REQUESTS_MAX: usize = 1024;

/// Of answers that are being read or wait to be sent. One more read may always begin.
const ANSWER_BYTES_MAX: usize = 4 << 20;

/// A client pings every ten seconds, so one that is silent for a whole period has gone.
const SILENCE_PERIOD: Duration = Duration::from_secs(30);

/// Serves a peer until it leaves, breaks the protocol or `stop` is given. `pool` is the connection's.
pub async fn serve_bookie(bookie: Bookie, connection: Connection, pool: BufferPool, stop: Stop) {
    let peer = connection.peer_addr();
    let server = Server {
        bookie,
        connection,
        pool,
        encoder: Encoder::new(),
        working: FuturesUnordered::new(),
        promised_bytes: 0,
        streams: BTreeMap::new(),
        unconfirmed: Vec::new(),
        clock: time::sleep(SILENCE_PERIOD),
        has_spoken: false,
    };
    match select(stop.wait(), pin!(server.run())).await {
        Either::Left(_) => {}
        Either::Right((error, _)) if error.is_hang_up() => {}
        Either::Right((error, _)) => tracing::info!(%peer, %error, "dropped a peer's connection"),
    }
}

enum Done {
    Opened(Result<AddStream, AddError>),
    /// With the bytes that were promised for it.
    Reply(Reply, usize),
}

#[derive(Default)]
struct Stream {
    /// `None` while it opens.
    adds: Option<AddStream>,
    accepted: Option<EntryId>,
    confirmed: Option<EntryId>,
    /// It ends once what it has accepted is confirmed, and then says why if there is a reason.
    ending: Option<Option<AddError>>,
}

struct Server {
    bookie: Bookie,
    connection: Connection,
    pool: BufferPool,
    encoder: Encoder,
    working: FuturesUnordered<Task<(u64, Done)>>,
    promised_bytes: usize,
    streams: BTreeMap<u64, Stream>,
    /// The streams that have accepted more than they have confirmed.
    unconfirmed: Vec<u64>,
    clock: Sleep,
    has_spoken: bool,
}

impl Server {
    async fn run(mut self) -> Broken {
        peer::drive(|cx| self.poll_step(cx)).await
    }

    /// Answers what is due, and then takes the frames of one read.
    fn poll_step(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        while let Poll::Ready(Some((id, done))) = self.working.poll_next_unpin(cx) {
            self.finish(id, done);
        }
        let mut unconfirmed = std::mem::take(&mut self.unconfirmed);
        unconfirmed.retain(|&id| self.poll_stream(id, cx).is_pending());
        self.unconfirmed = unconfirmed;
        _ = self.connection.poll_flush(cx)?;

        let budget = self.pool.budget();
        let has_memory = self.unconfirmed.is_empty() || budget.used() < budget.limit();
        if has_memory && self.has_room() && self.connection.poll_fill(cx)?.is_ready() {
            self.has_spoken = true;
            while self.has_room()
                && let Some(frame) = self.connection.next_frame()?
            {
                let (id, request) = Request::decode(&frame)?;
                self.start(id, request)?;
            }
            return Poll::Ready(Ok(()));
        }
        self.clock.poll_unpin(cx).map(|()| {
            self.clock = time::sleep(SILENCE_PERIOD);
            self.connection.release_idle();
            std::mem::take(&mut self.has_spoken)
                .then_some(())
                .ok_or(Broken::Silent)
        })
    }

    fn has_room(&mut self) -> bool {
        self.working.len() < REQUESTS_MAX
            && self.promised_bytes + self.connection.queue().len() < ANSWER_BYTES_MAX
    }

    fn start(&mut self, id: u64, request: Request) -> Result<(), Broken> {
        let bookie = self.bookie.clone();
        let done = move |outcome: Result<Option<EntryId>, Unknown>| {
            let reply = outcome.map_or_else(|why| Reply::Refused(why.into()), Reply::Done);
            (id, Done::Reply(reply, 0))
        };
        match request {
            Request::Add(entries) => self.add(id, entries)?,
            Request::Close => self.end(id, None),
            Request::Ping => self.send(id, &Reply::Done(None)),
            Request::Open(ledger, class) => {
                if self.streams.insert(id, Stream::default()).is_some() {
                    return Err(Broken::Unexpected);
                }
                self.working.push(spawn(async move {
                    (id, Done::Opened(bookie.open_adds(ledger, class).await))
                }));
            }
            Request::Fence(ledger) => self
                .working
                .push(spawn(async move { done(bookie.fence(ledger).await) })),
            Request::Delete(ledgers) => {
                self.working.push(spawn(async move {
                    done(bookie.delete(&ledgers).await.map(|()| None))
                }));
            }
            Request::Read(mut run) => {
                run.bytes_max = run.bytes_max.min(ANSWER_BYTES_MAX);
                self.promised_bytes += run.bytes_max;
                let pool = self.pool.clone();
                let read = async move {
                    let answer = Link::read(&bookie, run, &pool).await;
                    (id, Done::Reply(Reply::Answer(answer), run.bytes_max))
                };
                // A whole topic waits for a recovery.
                self.working.push(if run.fence {
                    spawn(read)
                } else {
                    spawn_background(read)
                });
            }
        }
        Ok(())
    }

    fn finish(&mut self, id: u64, done: Done) {
        match (done, self.streams.get_mut(&id)) {
            (Done::Reply(reply, promised_bytes), _) => {
                self.promised_bytes -= promised_bytes;
                self.send(id, &reply);
            }
            (Done::Opened(Ok(adds)), Some(stream)) => {
                stream.adds = Some(adds);
                self.send(id, &Reply::Done(None));
            }
            (Done::Opened(opened), _) => {
                self.streams.remove(&id);
                let closed = AddError::Invalid("the stream was closed before it had opened");
                self.send(id, &Reply::Refused(opened.err().unwrap_or(closed)));
            }
        }
    }

    /// Entries that were on their way when a stream ended are dropped.
    fn add(&mut self, id: u64, mut entries: Bytes) -> Result<(), Broken> {
        let Some(stream) = self.streams.get_mut(&id).filter(|it| it.ending.is_none()) else {
            return Ok(());
        };
        let adds = stream.adds.as_ref().ok_or(Broken::Unexpected)?;
        while !entries.is_empty() {
            let entry = Entry::split_from(&mut entries).map_err(Broken::other)?;
            if let Err(error) = adds.add(&entry) {
                self.end(id, Some(error));
                break;
            }
            if stream.accepted == stream.confirmed {
                self.unconfirmed.push(id);
            }
            stream.accepted = Some(entry.header.entry);
        }
        Ok(())
    }

    fn end(&mut self, id: u64, reason: Option<AddError>) {
        match self.streams.get_mut(&id) {
            Some(stream) if stream.accepted != stream.confirmed => stream.ending = Some(reason),
            _ => self.remove(id, reason),
        }
    }

    fn remove(&mut self, id: u64, reason: Option<AddError>) {
        self.streams.remove(&id);
        if let Some(error) = reason {
            self.send(id, &Reply::Refused(error));
        }
    }

    /// Passes confirmations on. Ready once the stream has nothing in flight.
    fn poll_stream(&mut self, id: u64, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(stream) = self.streams.get_mut(&id)
            && let Some(adds) = &stream.adds
        {
            if stream.accepted == stream.confirmed {
                if let Some(reason) = stream.ending.take() {
                    self.remove(id, reason);
                }
                break;
            }
            match std::task::ready!(adds.poll_confirmed(cx, stream.confirmed)) {
                Ok(entry) => {
                    stream.confirmed = Some(entry);
                    self.send(id, &Reply::Confirmed(entry));
                }
                Err(error) => self.remove(id, Some(error)),
            }
        }
        Poll::Ready(())
    }

    fn send(&mut self, id: u64, reply: &Reply) {
        self.encoder.reply(self.connection.queue(), id, reply);
    }
}
