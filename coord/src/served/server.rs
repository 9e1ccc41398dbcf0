//! The serving end of one connection.

use std::collections::BTreeMap;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use flatbuffers::FlatBufferBuilder;
use futures::future::{Either, LocalBoxFuture, select};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use geminga_netproto::peer::{self, Broken, Connection};
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Sleep};

use super::messages::{Envelope, Request, Response};
use super::replica::{Changes, Declined, Replica, Reply, Write};
use super::{FILLS_MAX, FRAME_BYTES_MAX, PAGE_BYTES, REQUESTS_MAX, UNSENT_BYTES_MAX, WATCHES_MAX};
use crate::metadata::TTL_SECONDS_MAX;
use crate::watch::BACKLOG_MAX;
use crate::{Lease, MetadataError, Revision, TXN_BYTES_MAX};

const PAGE_ROWS_MAX: usize = 512;

/// A client asks for a report every second, so such a one is gone.
const SILENCE_MAX: Duration = Duration::from_secs(120);

/// Answers a client from `replica` until it leaves, breaks the protocol or `stop` is given.
pub async fn serve(replica: Rc<dyn Replica>, mut connection: Connection, stop: Stop) {
    connection.set_frame_bytes_max(FRAME_BYTES_MAX);
    let peer = connection.peer_addr();
    let server = Server {
        replica: &*replica,
        connection,
        builder: FlatBufferBuilder::new(),
        working: FuturesUnordered::new(),
        watches: BTreeMap::new(),
        following: None,
        silence: time::sleep(SILENCE_MAX),
    };
    match select(stop.wait(), pin!(server.run())).await {
        Either::Left(_) => {}
        // A client that looks for the leader hangs up on the others, whatever is on its way.
        Either::Right((error, _)) if error.is_hang_up() => {}
        Either::Right((error, _)) => tracing::info!(%peer, %error, "dropped a metadata client"),
    }
}

enum Done {
    Respond(Response),
    Watching(Watched),
}

struct Watched {
    prefix: String,
    /// The client has been told of every change through this one.
    reached: Revision,
}

struct Server<'a> {
    replica: &'a dyn Replica,
    connection: Connection,
    builder: FlatBufferBuilder<'static>,
    working: FuturesUnordered<LocalBoxFuture<'a, (u64, Done)>>,
    watches: BTreeMap<u64, Watched>,
    /// One reading of the changes serves all the watches. It is for those after this revision.
    following: Option<(Revision, Reply<'a, Option<Changes>>)>,
    silence: Sleep,
}

impl Server<'_> {
    async fn run(mut self) -> Broken {
        peer::drive(|cx| self.poll_turn(cx)).await
    }

    /// Does some of every kind of work. On a busy executor turns are rare, and a kind that waited
    /// for the others to run out would never be done.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        let (mut is_busy, mut fills) = (false, 0..FILLS_MAX);
        while self.has_room() && self.working.len() < REQUESTS_MAX {
            if let Some(frame) = self.connection.next_frame()? {
                let (id, request) = Request::decode(&frame)?;
                self.start(id, request);
            } else if fills.next().is_some() && self.connection.poll_fill(cx)?.is_ready() {
                self.silence = time::sleep(SILENCE_MAX);
            } else {
                break;
            }
            is_busy = true;
        }
        while self.has_room()
            && let Poll::Ready(Some((id, done))) = self.working.poll_next_unpin(cx)
        {
            self.finish(id, done);
            is_busy = true;
        }
        is_busy |= self.has_room() && self.poll_changes(cx)?.is_ready();
        let was_full = !self.has_room();
        let _ = self.connection.poll_flush(cx)?;
        if self.silence.poll_unpin(cx).is_ready() {
            return Poll::Ready(Err(Broken::Silent));
        }
        match is_busy || (was_full && self.has_room()) {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }

    fn has_room(&mut self) -> bool {
        self.connection.queue().len() < UNSENT_BYTES_MAX
    }

    fn start(&mut self, id: u64, request: Request) {
        match request {
            Request::Unwatch => drop(self.watches.remove(&id)),
            request => {
                let work = perform(self.replica, request);
                self.working.push(Box::pin(work.map(move |done| {
                    (
                        id,
                        done.unwrap_or_else(|why| Done::Respond(Response::Declined(why))),
                    )
                })));
            }
        }
    }

    fn finish(&mut self, id: u64, done: Done) {
        let response = match done {
            Done::Respond(response) => response,
            Done::Watching(_) if self.watches.len() >= WATCHES_MAX => {
                let reason = format!("a client may have {WATCHES_MAX} watches at most");
                Response::Declined(Declined::Refused(reason))
            }
            Done::Watching(watched) => {
                let start = watched.reached;
                self.watches.insert(id, watched);
                Response::Watching(start)
            }
        };
        self.send(id, &response);
    }

    fn watched(&self) -> Option<Revision> {
        self.watches.values().map(|watch| watch.reached).min()
    }

    fn poll_changes(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Broken>> {
        let Some(after) = self.watched() else {
            self.following = None;
            return Poll::Pending;
        };
        self.following.take_if(|(asked, _)| *asked != after);
        let replica = self.replica;
        let (_, next) = (self.following).get_or_insert_with(|| (after, replica.changes(after)));
        let changes = std::task::ready!(next.poll_unpin(cx)).map_err(Broken::other)?;
        self.following = None;
        for id in self.watches.keys().copied().collect::<Vec<_>>() {
            let watch = self.watches.get_mut(&id).expect("it was just listed");
            match watch.advance(after, changes.as_ref()) {
                Some(keys) if keys.is_empty() => {}
                Some(keys) => {
                    let through = watch.reached;
                    self.send(id, &Response::Changed { keys, through });
                }
                None => {
                    // First, or the envelope would say that it has been told more than it has.
                    self.send(id, &Response::Ended);
                    self.watches.remove(&id);
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn send(&mut self, id: u64, response: &Response) {
        let envelope = Envelope {
            id,
            applied: self.replica.applied(),
            watched: self.watched().unwrap_or(Revision::NONE),
        };
        self.connection
            .send(response.encode(envelope, &mut self.builder), &[]);
    }
}

impl Watched {
    /// Its share of what changed after `after`, or `None` if it cannot go on.
    fn advance(&mut self, after: Revision, changes: Option<&Changes>) -> Option<Vec<String>> {
        let Some(changes) = changes else {
            return (self.reached > after).then(Vec::new);
        };
        let keys = (changes.keys.iter())
            .filter(|(revision, key)| *revision > self.reached && key.starts_with(&self.prefix));
        let bytes: usize = keys.clone().map(|(_, key)| key.len()).sum();
        if keys.clone().count() > BACKLOG_MAX || bytes > TXN_BYTES_MAX {
            return None;
        }
        let keys = keys.map(|(_, key)| key.clone()).collect();
        self.reached = self.reached.max(changes.through);
        Some(keys)
    }
}

async fn perform(replica: &dyn Replica, request: Request) -> Result<Done, Declined> {
    Ok(Done::Respond(match request {
        Request::Get(key) => {
            let stored = replica.get(key.clone()).await?;
            let rows = stored.map(|stored| (key, stored)).into_iter().collect();
            Response::Rows { rows, more: false }
        }
        Request::List {
            prefix,
            from,
            limit,
        } => page(replica, prefix, from, limit).await?,
        Request::Write(id, write) => {
            check(&write).map_err(Declined::Refused)?;
            replica.write(id, write).await?.into()
        }
        Request::Renew(lease) => match replica.renew(lease).await? {
            true => Response::Yes,
            false => Response::No,
        },
        Request::Watch { prefix, after } => {
            let reached = match after {
                Some(reached) => reached,
                None => replica.revision().await?,
            };
            return Ok(Done::Watching(Watched { prefix, reached }));
        }
        Request::Report => Response::Report(replica.report()),
        Request::Add(address) => replica.add(address).await.map(|()| Response::Yes)?,
        Request::Remove(member) => replica.remove(member).await.map(|()| Response::Yes)?,
        Request::Unwatch => unreachable!("it needs no work"),
    }))
}

/// What enters the log reaches every member, so no client is trusted to have checked it.
fn check(write: &Write) -> Result<(), String> {
    match write {
        Write::Commit(txn) => txn.check_limits().map_err(|error| match error {
            MetadataError::Invalid(reason) => reason,
            other => other.to_string(),
        }),
        Write::Grant(Lease { id, ttl })
            if id.0 == 0 || !(1..=TTL_SECONDS_MAX).contains(&ttl.as_secs()) =>
        {
            Err(format!(
                "a lease needs an id, and from 1 to {TTL_SECONDS_MAX} seconds"
            ))
        }
        Write::Grant(_) | Write::Revoke(_) => Ok(()),
    }
}

async fn page(
    replica: &dyn Replica,
    prefix: String,
    from: String,
    limit: usize,
) -> Result<Response, Declined> {
    let mut rows = replica.list(prefix, from, limit.min(PAGE_ROWS_MAX)).await?;
    let mut more = limit > PAGE_ROWS_MAX && rows.len() == PAGE_ROWS_MAX;
    let mut bytes = 0;
    let last = rows.iter().position(|(key, stored)| {
        bytes += key.len() + stored.value.len();
        bytes > PAGE_BYTES
    });
    if let Some(last) = last {
        more = true;
        rows.truncate(last + 1);
    }
    Ok(Response::Rows { rows, more })
}
