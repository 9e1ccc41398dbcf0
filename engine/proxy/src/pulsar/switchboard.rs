//! A connection that names no broker, and so may have business with all of them.
//!
//! Most carry only lookups. But an HTTP lookup can give no label, so its client opens producers and
//! consumers here too. Each shard that those need gets a line, over which frames pass unchanged. The
//! client sees one broker: when any line ends, so does its connection.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use geminga_broker::Label;
use geminga_netproto::pulsar::proto::{CommandConnect, CommandLookupTopicResponse};
use geminga_netproto::pulsar::{self, Command};
use geminga_shard::time;

use super::line::Line;
use super::link::{Link, pass_on};
use super::routes::{HOME, Routes, Step};
use super::watch::{Carrier, Traffic};
use super::{Hangup, SMALL_READ_BYTES, Site};

/// In each direction. Reading pauses once this much is waiting to be passed on.
const QUEUED_BYTES_MAX: usize = 512 << 10;

/// While others wait for the memory of a large frame, this much of it must come in each second.
const LARGE_FRAME_BYTES_MIN: u64 = 128 << 10;

/// A broker has this long to answer a ping, however short the keep-alive interval.
const SILENCE_MIN: Duration = Duration::from_secs(45);

pub(super) struct Switchboard {
    site: Rc<Site>,
    client: Link,
    /// With the latest credentials.
    connect: Box<CommandConnect>,
    lines: Vec<Line>,
    routes: Routes,
    /// The lines whose challenges the client has yet to answer, oldest first.
    challenges: VecDeque<usize>,
    /// The line that was read last, so that a busy one cannot shut the others out.
    last_read: usize,
    received: u64,
    is_reading_client: bool,
    /// The client has sent its last frame, and the lines have yet to take it.
    farewell: Option<Hangup>,
}

impl Switchboard {
    pub fn new(site: Rc<Site>, client: Link, home: Link, connect: Box<CommandConnect>) -> Self {
        Self {
            site,
            client,
            connect,
            lines: vec![Line::home(home)],
            routes: Routes::default(),
            challenges: VecDeque::new(),
            last_read: HOME,
            received: 0,
            is_reading_client: true,
            farewell: None,
        }
    }

    fn queued_bytes_max(&self) -> usize {
        match self.site.memory_is_short() {
            true => SMALL_READ_BYTES,
            false => QUEUED_BYTES_MAX,
        }
    }

    fn bytes_for_brokers(&mut self) -> usize {
        let queued = self.lines.iter_mut().map(|line| line.queue().len());
        queued.sum::<usize>() + self.routes.waiting_bytes()
    }

    /// Returns whether anything was read.
    fn step(&mut self, cx: &mut Context<'_>, takes_more: bool) -> Result<bool, Hangup> {
        self.flush(cx)?;
        let mut has_read = false;
        if takes_more && self.farewell.is_none() {
            match self.poll_client(cx) {
                Poll::Ready(Ok(())) => has_read = true,
                Poll::Ready(Err(hangup @ Hangup::Link(_))) => self.farewell = Some(hangup),
                Poll::Ready(Err(hangup)) => return Err(hangup),
                Poll::Pending => {}
            }
        }
        let (first, count) = (self.last_read + 1, self.lines.len());
        for index in (first..first + count).map(|index| index % count) {
            if self.poll_line(cx, index)?.is_ready() {
                (self.last_read, has_read) = (index, true);
            }
        }
        if has_read {
            self.flush(cx)?;
        }
        let is_delivered = self.farewell.is_some() && self.bytes_for_brokers() == 0;
        match self.farewell.take_if(|_| is_delivered) {
            Some(hangup) => Err(hangup),
            None => Ok(has_read),
        }
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Hangup> {
        for line in &mut self.lines {
            let _ = line.poll_flush(cx)?;
        }
        // Its last acks may still be in the socket, and reading will find the end after them.
        if let Poll::Ready(Err(_)) = self.client.poll_flush(cx) {
            self.client.queue.take();
        }
        Ok(())
    }

    fn poll_client(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Hangup>> {
        // A large frame is finished regardless, since others may be waiting for its memory.
        self.is_reading_client = self.client.frames.in_large_frame()
            || self.bytes_for_brokers() < self.queued_bytes_max();
        if !self.is_reading_client {
            self.client.frames.stop_waiting();
            return Poll::Pending;
        }
        self.received += ready!(self.client.poll_fill(cx, &self.site))? as u64;
        while let Some(frame) = self.client.frames.next_frame()? {
            self.pass_up(&frame)?;
        }
        Poll::Ready(Ok(()))
    }

    fn pass_up(&mut self, frame: &Bytes) -> Result<(), Hangup> {
        let index = match pulsar::decode(frame)?.command {
            Command::Ping(_) => {
                for line in &mut self.lines {
                    line.silent_since.get_or_insert_with(time::now);
                    pass_on(line.queue(), frame);
                }
                return Ok(());
            }
            Command::Pong(_) => {
                for line in self.lines.iter_mut().filter(|line| line.awaits_pong) {
                    line.awaits_pong = false;
                    pass_on(line.queue(), frame);
                }
                return Ok(());
            }
            Command::AuthResponse(answer) => {
                self.connect.auth_data = answer.response.and_then(|it| it.auth_data);
                self.challenges.pop_front().unwrap_or(HOME)
            }
            command => match self.routes.route(&command, frame)? {
                Step::Take(index) => index,
                Step::Wait => return Ok(()),
                Step::LookUp(lookup) => {
                    pulsar::encode(self.lines[HOME].queue(), lookup);
                    return Ok(());
                }
            },
        };
        pass_on(self.lines[index].queue(), frame);
        Ok(())
    }

    fn poll_line(&mut self, cx: &mut Context<'_>, index: usize) -> Poll<Result<(), Hangup>> {
        let is_full = self.client.queue.len() >= self.queued_bytes_max();
        let line = &mut self.lines[index];
        if is_full {
            line.silent_since = None;
            return Poll::Pending;
        }
        let Some(link) = line.link() else {
            return Poll::Pending;
        };
        ready!(link.poll_fill(cx, &self.site)).map_err(|_| Hangup::Broker("hung up"))?;
        line.silent_since = None;
        while let Some(link) = self.lines[index].link()
            && let Some(frame) = link.frames.next_frame()?
        {
            self.pass_down(index, &frame)?;
        }
        Poll::Ready(Ok(()))
    }

    fn pass_down(&mut self, index: usize, frame: &Bytes) -> Result<(), Hangup> {
        // What a later release of the broker has to say is the client's business.
        match pulsar::decode(frame).map(|frame| frame.command) {
            Ok(Command::LookupTopicResponse(answer))
                if self.routes.has_asked(answer.request_id) =>
            {
                return self.put_through(&answer);
            }
            Ok(Command::Pong(_)) if index != HOME => return Ok(()),
            Ok(Command::Ping(_)) => self.lines[index].awaits_pong = true,
            Ok(Command::AuthChallenge(_)) => self.challenges.push_back(index),
            _ => {}
        }
        pass_on(&mut self.client.queue, frame);
        Ok(())
    }

    /// What cannot be looked up goes to the home broker, which refuses it in the proper words.
    fn put_through(&mut self, answer: &CommandLookupTopicResponse) -> Result<(), Hangup> {
        let label = Label::parse(answer.broker_service_url());
        let index = match (
            self.lines.iter().position(|line| line.label == label),
            label,
        ) {
            (None, Some(label)) => {
                let line = Line::open(&self.site, label, (*self.connect).clone())?;
                self.lines.push(line);
                self.lines.len() - 1
            }
            (known, _) => known.unwrap_or(HOME),
        };
        for frame in self.routes.answer(answer.request_id, index) {
            pass_on(self.lines[index].queue(), &frame);
        }
        Ok(())
    }
}

impl Carrier for Switchboard {
    fn poll(&mut self, cx: &mut Context<'_>, takes_more: bool) -> Poll<Hangup> {
        match self.step(cx, takes_more) {
            // After one read of each side the task yields, so that others get their turns.
            Ok(true) => cx.waker().wake_by_ref(),
            Ok(false) => {}
            Err(hangup) => {
                self.client.flush_now();
                return Poll::Ready(hangup);
            }
        }
        Poll::Pending
    }

    fn traffic(&self) -> Traffic {
        Traffic {
            received: self.received,
            sent: self.client.queue.flushed(),
        }
    }

    fn tick(&mut self, before: Traffic) -> Result<bool, Hangup> {
        // The client cannot tell that one broker has frozen, since another answers its pings. A
        // broker that holds a client off pings it twice in this time.
        let silence_max = (self.site.shared.options.keep_alive * 3 / 2).max(SILENCE_MIN);
        let now = self.traffic();
        for line in &mut self.lines {
            if line
                .silent_since
                .is_some_and(|since| since.elapsed() >= silence_max)
            {
                return Err(Hangup::Broker("did not answer a ping"));
            }
            if let Some(link) = line.link().filter(|_| now == before) {
                link.release_idle();
            }
        }
        if now == before {
            self.client.release_idle();
        }
        let (frames, received) = (&self.client.frames, now.received - before.received);
        let dawdles = frames.in_large_frame() && received < LARGE_FRAME_BYTES_MIN;
        let is_unfinished = self.is_reading_client && frames.held_bytes() > 0 && received == 0;
        let is_unread = !self.client.queue.is_empty() && now.sent == before.sent;
        Ok((dawdles && self.site.large_frames.anyone_acquiring())
            || ((is_unfinished || is_unread) && self.site.memory_is_short()))
    }
}
