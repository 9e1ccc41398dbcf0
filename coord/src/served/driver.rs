//! The task behind a client: it follows the leader, and sees every call through to an answer.
//!
//! A slow leader is never given up for nothing. While it owes an answer the others are asked who
//! leads, and the client moves only when it has somewhere to go.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use flatbuffers::FlatBufferBuilder;
use futures::FutureExt;
use futures::channel::oneshot;
use geminga_netproto::peer::{Broken, Connection, Dialer};
use geminga_shard::Pacer;
use geminga_shard::mailbox::{Receiver, Sender};
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, Instant, Sleep};

use super::messages::{Envelope, Request, Response};
use super::replica::{CHANGE_TIME_MAX, Declined, State};
use super::search::{Directory, Found, Search};
use super::{FILLS_MAX, REQUESTS_MAX, UNSENT_BYTES_MAX, blame};
use crate::metadata::REMOTE_TIME_OUT;
use crate::{MetadataError, Revision};

/// How often the clock is looked at while anything is open.
const TICK: Duration = Duration::from_millis(50);

/// How often the leader is asked for its report, which names the members and shows that it lives.
const REPORT_EVERY: Duration = Duration::from_secs(1);

/// An answer that takes longer starts a search for a newer leader.
const SUSPICION_AFTER: Duration = Duration::from_millis(250);

/// After this much silence the connection may be at fault, and another to the same leader replaces
/// it. That leaves a renewal time to arrive within the default lease.
const SILENCE_MAX: Duration = Duration::from_millis(750);

/// How long a hurried client goes without an answer. It covers a transfer of leadership.
const HURRIED_PATIENCE: Duration = Duration::from_secs(1);

/// Of the requests that may be open, these are kept for renewals and reports.
const RESERVED: usize = 16;

/// No call has it.
const REPORT_ID: u64 = 0;

type Reply = oneshot::Sender<Result<Response, MetadataError>>;

pub(super) struct Call {
    request: Request,
    reply: Reply,
    /// Where a watch's keys go.
    hints: Option<Sender<String>>,
    /// First for finding a leader, and then for its answer.
    deadline: Instant,
    first_sent: Option<Instant>,
    copies_sent: u32,
    /// The leader could not serve it, and the next tick has it sent again.
    is_put_off: bool,
    excuse: Option<String>,
}

impl Call {
    pub fn new(request: Request, reply: Reply, hints: Option<Sender<String>>) -> Self {
        Self {
            request,
            reply,
            hints,
            deadline: time::now() + REMOTE_TIME_OUT,
            first_sent: None,
            copies_sent: 0,
            is_put_off: false,
            excuse: None,
        }
    }

    fn changes_members(&self) -> bool {
        matches!(self.request, Request::Add(_) | Request::Remove(_))
    }

    fn answer(self, result: Result<Response, MetadataError>) {
        // The caller may no longer wait.
        let _ = self.reply.send(result);
    }
}

pub(super) struct Inboxes {
    pub calls: Receiver<Call>,
    pub renewals: Receiver<Call>,
    pub hurry: Stop,
}

struct Watching {
    prefix: String,
    hints: Sender<String>,
    /// It has been told of every change through this one.
    reached: Revision,
    /// The present leader has answered for it.
    is_known: bool,
}

/// The connection to the leader.
struct Link {
    address: String,
    connection: Connection,
    /// The calls that are yet to be sent on it.
    unsent: VecDeque<u64>,
    made: Instant,
    heard: Instant,
    report_asked: Instant,
    is_report_owed: bool,
}

pub(super) struct Driver<'a> {
    dialer: &'a Dialer,
    directory: &'a RefCell<Directory>,
    inboxes: Inboxes,
    builder: FlatBufferBuilder<'static>,
    last_id: u64,
    calls: BTreeMap<u64, Call>,
    watches: BTreeMap<u64, Watching>,
    link: Option<Link>,
    search: Option<Search<'a>>,
    /// The newest term whose leader has been followed.
    term: u64,
    /// The highest index of the log that any leader has said it has applied.
    applied: u64,
    /// [`SILENCE_MAX`], or more while a slow path makes every connection seem dead.
    silence_max: Duration,
    /// When a call was last answered, or there was none.
    served: Instant,
    tick: Sleep,
}

impl<'a> Driver<'a> {
    pub fn new(dialer: &'a Dialer, directory: &'a RefCell<Directory>, inboxes: Inboxes) -> Self {
        Self {
            dialer,
            directory,
            inboxes,
            builder: FlatBufferBuilder::new(),
            last_id: REPORT_ID,
            calls: BTreeMap::new(),
            watches: BTreeMap::new(),
            link: None,
            search: None,
            term: 0,
            applied: 0,
            silence_max: SILENCE_MAX,
            served: time::now(),
            tick: time::sleep(TICK),
        }
    }

    pub async fn run(mut self) {
        let mut pacer = Pacer::new();
        while poll_fn(|cx| self.poll_turn(cx)).await {
            pacer.pace().await;
        }
    }

    /// Does some of every kind of work, or gives `false` when it is to end. The clock comes after
    /// the connection, so that a process which was paused first reads what arrived meanwhile.
    fn poll_turn(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        let mut is_busy = self.on_link(cx, Self::receive);
        while let Poll::Ready(call) = self.poll_inboxes(cx) {
            let Some(call) = call else {
                return Poll::Ready(false);
            };
            self.admit(call);
            is_busy = true;
        }
        is_busy |= self.poll_search(cx).is_ready();
        if self.tick.poll_unpin(cx).is_ready() {
            if !self.look_at_clock() {
                return Poll::Ready(false);
            }
            is_busy = true;
        }
        match self.on_link(cx, Self::transmit) || is_busy {
            true => Poll::Ready(true),
            false => Poll::Pending,
        }
    }

    /// Returns whether there is more to do.
    fn on_link(
        &mut self,
        cx: &mut Context<'_>,
        work: fn(&mut Self, &mut Context<'_>) -> Result<bool, Broken>,
    ) -> bool {
        work(self, cx).unwrap_or_else(|broken| {
            self.leave(broken);
            true
        })
    }

    fn poll_inboxes(&mut self, cx: &mut Context<'_>) -> Poll<Option<Call>> {
        let open = self.calls.len();
        if open + 1 < REQUESTS_MAX
            && let Poll::Ready(call) = self.inboxes.renewals.poll_recv(cx)
        {
            return Poll::Ready(call);
        }
        match open + RESERVED < REQUESTS_MAX {
            true => self.inboxes.calls.poll_recv(cx),
            false => Poll::Pending,
        }
    }

    fn admit(&mut self, call: Call) {
        if call.hints.is_some() {
            self.forget_dropped_watches();
        }
        if self.calls.is_empty() {
            self.served = time::now();
            if self.tick.deadline() > self.served + TICK {
                self.tick = time::sleep(TICK);
            }
        }
        self.last_id += 1;
        match &mut self.link {
            Some(link) if matches!(call.request, Request::Renew(_)) => {
                link.unsent.push_front(self.last_id);
            }
            Some(link) => link.unsent.push_back(self.last_id),
            None => self.begin_search(None),
        }
        self.calls.insert(self.last_id, call);
    }

    fn receive(&mut self, cx: &mut Context<'_>) -> Result<bool, Broken> {
        let mut fills = 0..FILLS_MAX;
        while let Some(link) = &mut self.link {
            if let Some(frame) = link.connection.next_frame()? {
                let (envelope, response) = Response::decode(&frame)?;
                self.deliver(envelope, response)?;
            } else if fills.next().is_none() {
                return Ok(true);
            } else if link.connection.poll_fill(cx)?.is_ready() {
                link.heard = time::now();
            } else {
                break;
            }
        }
        Ok(false)
    }

    fn transmit(&mut self, cx: &mut Context<'_>) -> Result<bool, Broken> {
        let has_room = |link: &mut Link| link.connection.queue().len() < UNSENT_BYTES_MAX;
        while let Some(link) = &mut self.link {
            if has_room(link)
                && let Some(id) = link.unsent.pop_front()
            {
                self.send_call(id);
            } else {
                let _ = link.connection.poll_flush(cx)?;
                return Ok(has_room(link) && !link.unsent.is_empty());
            }
        }
        Ok(false)
    }

    fn send_call(&mut self, id: u64) {
        let (Some(link), Some(call)) = (&mut self.link, self.calls.get_mut(&id)) else {
            return;
        };
        if let (None, Request::Write(name, _)) = (call.first_sent, &mut call.request) {
            (name.sequence, name.after) = (id, self.applied);
        }
        let first_sent = *call.first_sent.get_or_insert_with(time::now);
        call.copies_sent += 1;
        call.deadline = match call.changes_members() {
            true => first_sent + CHANGE_TIME_MAX,
            false => first_sent + REMOTE_TIME_OUT,
        };
        let frame = call.request.encode(id, &mut self.builder);
        link.connection.send(frame, &[]);
    }

    fn send(&mut self, id: u64, request: &Request) {
        if let Some(link) = &mut self.link {
            let frame = request.encode(id, &mut self.builder);
            link.connection.send(frame, &[]);
        }
    }

    fn deliver(&mut self, envelope: Envelope, response: Response) -> Result<(), Broken> {
        let id = envelope.id;
        self.applied = self.applied.max(envelope.applied);
        match response {
            Response::Report(report) if report.state == State::Leader => {
                self.term = self.term.max(report.term);
                self.directory.borrow_mut().follow(&report);
                if let Some(link) = &mut self.link {
                    link.is_report_owed = false;
                }
            }
            Response::Report(_) => return Err(Broken::other(Declined::NotLeader)),
            Response::Changed { keys, through } => self.pass_on(id, keys, through),
            Response::Ended | Response::Declined(_) if self.watches.contains_key(&id) => {
                self.watches.remove(&id);
            }
            Response::Watching(start) => self.begin_watch(id, start),
            response => self.conclude(id, response),
        }
        for watch in self.watches.values_mut().filter(|watch| watch.is_known) {
            watch.reached = watch.reached.max(envelope.watched);
        }
        Ok(())
    }

    fn conclude(&mut self, id: u64, response: Response) {
        // It is gone if its caller is, or if it took too long.
        let (Some(link), Some(mut call)) = (&self.link, self.calls.remove(&id)) else {
            return;
        };
        let result = match response {
            Response::Declined(Declined::Refused(reason)) => Err(MetadataError::Invalid(reason)),
            Response::Declined(why @ Declined::Unavailable(_)) if call.changes_members() => {
                Err(MetadataError::Unavailable(blame(&link.address, why)))
            }
            // A leader says this too when one heartbeat is late, so the connection is kept.
            Response::Declined(why) => {
                (call.is_put_off, call.excuse) = (true, Some(blame(&link.address, why)));
                self.calls.insert(id, call);
                return self.begin_search(None);
            }
            // It was never applied, and only went out with an old index, as after a pause.
            Response::Forgotten if call.copies_sent == 1 => {
                call.first_sent = None;
                return self.admit(call);
            }
            response => Ok(response),
        };
        self.served = time::now();
        call.answer(result);
    }

    fn begin_watch(&mut self, id: u64, start: Revision) {
        if let Some(resumed) = self.watches.get_mut(&id) {
            resumed.is_known = true;
            return;
        }
        match self.calls.get(&id).map(|call| (&call.request, &call.hints)) {
            Some((Request::Watch { prefix, .. }, Some(hints))) => {
                let watch = Watching {
                    prefix: prefix.clone(),
                    hints: hints.clone(),
                    reached: start,
                    is_known: true,
                };
                self.watches.insert(id, watch);
            }
            _ => self.send(id, &Request::Unwatch),
        }
        self.conclude(id, Response::Watching(start));
    }

    fn pass_on(&mut self, id: u64, keys: Vec<String>, through: Revision) {
        let Some(watch) = self.watches.get_mut(&id) else {
            return;
        };
        watch.reached = through;
        if keys
            .into_iter()
            .any(|key| watch.hints.try_send(key).is_err())
        {
            self.unwatch(id);
        }
    }

    fn forget_dropped_watches(&mut self) {
        let dropped = self.watches.iter().filter(|(_, it)| it.hints.is_closed());
        for id in dropped.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.unwatch(id);
        }
    }

    /// One that the leader has yet to answer for is ended there when it does.
    fn unwatch(&mut self, id: u64) {
        if self.watches.remove(&id).is_some_and(|watch| watch.is_known) {
            self.send(id, &Request::Unwatch);
        }
    }

    fn leave(&mut self, why: Broken) {
        let Some(link) = self.link.take() else { return };
        tracing::debug!(address = link.address, %why, "left the metadata store's leader");
        for call in self.calls.values_mut() {
            call.deadline = call.deadline.min(time::now() + REMOTE_TIME_OUT);
        }
        self.begin_search(Some((link.address, why.to_string())));
    }

    fn begin_search(&mut self, left: Option<(String, String)>) {
        let (dialer, directory) = (self.dialer, self.directory);
        self.search
            .get_or_insert_with(|| Search::new(dialer, directory, left));
    }

    fn poll_search(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.search.is_none() {
            return Poll::Pending;
        }
        let is_adrift = self.link.is_none() || self.silence() >= self.silence_max;
        let (known, search) = (self.term, self.search.as_mut().expect("there is one"));
        let is_wanted = |term| term > known || (term == known && is_adrift);
        match std::task::ready!(search.poll(cx, is_wanted)) {
            Some(found) => self.follow(found),
            None if self.link.is_none() && search.is_hopeless() => {
                let error = MetadataError::Failed(search.explain());
                self.watches.clear();
                for call in std::mem::take(&mut self.calls).into_values() {
                    call.answer(Err(error.clone()));
                }
            }
            None => {}
        }
        Poll::Ready(())
    }

    fn follow(
        &mut self,
        Found {
            address,
            connection,
            report,
        }: Found,
    ) {
        if self.link.is_some() && report.term == self.term {
            self.silence_max = REMOTE_TIME_OUT.min(2 * self.silence_max);
        }
        tracing::debug!(
            address,
            term = report.term,
            "found the metadata store's leader"
        );
        self.directory.borrow_mut().follow(&report);
        (self.term, self.applied) = (report.term, self.applied.max(report.applied));
        let mut unsent = VecDeque::new();
        for (&id, call) in &mut self.calls {
            (call.is_put_off, call.excuse) = (false, None);
            match call.request {
                Request::Renew(_) => unsent.push_front(id),
                _ => unsent.push_back(id),
            }
        }
        let now = time::now();
        self.search = None;
        let link = self.link.insert(Link {
            address,
            connection,
            unsent,
            made: now,
            heard: now,
            report_asked: now,
            is_report_owed: false,
        });
        for (&id, watch) in &mut self.watches {
            watch.is_known = false;
            let (prefix, after) = (watch.prefix.clone(), Some(watch.reached));
            let frame = Request::Watch { prefix, after }.encode(id, &mut self.builder);
            link.connection.send(frame, &[]);
        }
    }

    /// Since when the present leader has owed an answer that should be quick.
    fn owed_since(&self) -> Option<Instant> {
        let link = self.link.as_ref()?;
        let quick = self.calls.values().filter(|call| !call.changes_members());
        let report = link.is_report_owed.then_some(link.report_asked);
        let oldest = quick.filter_map(|call| call.first_sent).chain(report).min();
        oldest.map(|oldest| oldest.max(link.made))
    }

    /// For how long it has owed a report and sent nothing. A slow write alone is no silence: a
    /// second copy would only make it slower.
    fn silence(&self) -> Duration {
        match &self.link {
            Some(link) if link.is_report_owed => link.report_asked.max(link.heard).elapsed(),
            _ => Duration::ZERO,
        }
    }

    /// Returns whether the client goes on.
    fn look_at_clock(&mut self) -> bool {
        let now = time::now();
        self.expire_calls(now);
        self.forget_dropped_watches();
        if self.silence() >= REMOTE_TIME_OUT {
            self.leave(Broken::Silent);
        }
        let is_suspect = self
            .owed_since()
            .is_some_and(|it| now - it >= SUSPICION_AFTER);
        let is_suspect = is_suspect || self.calls.values().any(|call| call.excuse.is_some());
        let is_needed = !self.calls.is_empty() || !self.watches.is_empty();
        match is_suspect || (self.link.is_none() && is_needed) {
            true => self.begin_search(None),
            false => self.search = None,
        }
        let mut next = now + REPORT_EVERY;
        if let Some(link) = &mut self.link {
            for (&id, call) in &mut self.calls {
                if std::mem::take(&mut call.is_put_off) {
                    link.unsent.push_back(id);
                }
            }
            next = link.report_asked + REPORT_EVERY;
            let is_in_doubt = is_suspect && now - link.report_asked >= SUSPICION_AFTER;
            if !link.is_report_owed && (now >= next || is_in_doubt) {
                (link.is_report_owed, link.report_asked) = (true, now);
                self.send(REPORT_ID, &Request::Report);
            }
        }
        let owed = self.owed_since();
        if owed.is_some() || !self.calls.is_empty() {
            next = now + TICK;
        } else {
            self.silence_max = SILENCE_MAX;
        }
        self.tick = time::sleep_until(next);
        let is_stuck = !self.calls.is_empty() && now - self.served >= HURRIED_PATIENCE;
        !(is_stuck && self.inboxes.hurry.is_stopped())
    }

    fn expire_calls(&mut self, now: Instant) {
        let is_over = |_: &u64, call: &mut Call| call.deadline <= now || call.reply.is_canceled();
        let over: Vec<_> = self.calls.extract_if(.., is_over).collect();
        let mut is_clogged = false;
        for (_, mut call) in over {
            // A new connection is not to blame for the time that a call spent on an older one.
            let made = self.link.as_ref().map(|link| link.made);
            is_clogged |= call.first_sent >= made && call.deadline <= now;
            let reason = match (call.excuse.take(), &self.link, &self.search) {
                (Some(excuse), Some(_), _) => excuse,
                (_, Some(link), _) => blame(&link.address, "it leads, but gave no answer in time"),
                (_, None, search) => search.as_ref().map(Search::explain).unwrap_or_default(),
            };
            call.answer(Err(MetadataError::Unavailable(reason)));
        }
        // What the leader still works on for nobody would take the room of later calls.
        if is_clogged {
            self.leave(Broken::Silent);
        }
    }
}
