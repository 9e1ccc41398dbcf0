//! One member of an ensemble: its add stream, what it has confirmed, and how far it lags.

use std::collections::VecDeque;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use geminga_bookie::{AddClass, AddError, BookieId, Entry, EntryId, LedgerId, Unknown};
use geminga_shard::time::{self, Instant};
use geminga_shard::{Task, spawn};

use crate::Ledgers;
use crate::link::Adds;

/// How finely a backlog is known, in parts of the lag that is allowed.
const MARKS_PER_LAG: usize = 16;

enum Stream {
    Opening(Task<Result<Box<dyn Adds>, AddError>>),
    Open(Box<dyn Adds>),
    Closed,
}

pub(crate) struct Member {
    pub bookie: BookieId,
    stream: Stream,
    /// Below this it has each entry that was meant for it, unless it has skipped some.
    pub stored_below: u64,
    /// The first entry that was confirmed without it, and that it will not be sent.
    pub skipped_from: Option<u64>,
    /// Whether an earlier stream failed.
    pub has_failed: bool,
    progress: Progress,
}

/// Of the present stream.
#[derive(Default)]
struct Progress {
    sent: Option<EntryId>,
    confirmed: Option<EntryId>,
    sent_bytes: usize,
    /// Lags the truth by up to `bytes_per_mark`, which saves a record for each entry.
    confirmed_bytes: usize,
    /// Unconfirmed entries, with `sent_bytes` after each.
    marks: VecDeque<(EntryId, usize)>,
    marked_bytes: usize,
    bytes_per_mark: usize,
    silent_ticks: u32,
    /// One unconfirmed entry at a time, and when it was sent.
    timed: Option<(EntryId, Instant)>,
    last_delay: Duration,
}

pub(crate) enum News {
    Opened,
    Failed(AddError),
}

impl Member {
    /// A member whose share starts at entry `first`.
    pub fn new(bookie: BookieId, first: u64) -> Self {
        Self {
            bookie,
            stream: Stream::Closed,
            stored_below: first,
            skipped_from: None,
            has_failed: false,
            progress: Progress::default(),
        }
    }

    pub fn open(&mut self, ledgers: &Ledgers, ledger: LedgerId, class: AddClass) {
        let link = ledgers.link(self.bookie);
        let open = async move { link.map_err(Unknown)?.open_adds(ledger, class).await };
        self.stream = Stream::Opening(spawn(open));
        self.progress = Progress {
            bytes_per_mark: ledgers.0.config.lag_bytes_max / MARKS_PER_LAG,
            ..Progress::default()
        };
    }

    /// What it has confirmed still counts. Nothing that it says later is heard.
    pub fn close(&mut self) {
        self.stream = Stream::Closed;
        self.has_failed = true;
    }

    pub fn is_open(&self) -> bool {
        matches!(self.stream, Stream::Open(_))
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.stream, Stream::Closed)
    }

    pub fn owes_confirmation(&self) -> bool {
        self.is_open() && self.progress.confirmed != self.progress.sent
    }

    /// Does nothing unless the stream is open.
    #[inline]
    pub fn add(&mut self, entry: &Entry) -> Result<(), AddError> {
        if let Stream::Open(adds) = &mut self.stream {
            adds.add(entry)?;
            self.progress.send(entry);
        }
        Ok(())
    }

    /// Takes in confirmations, and returns whatever else has happened.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<News> {
        let progress = &mut self.progress;
        match &mut self.stream {
            Stream::Opening(task) => task.poll_unpin(cx).map(|opened| match opened {
                Ok(adds) => {
                    self.stream = Stream::Open(adds);
                    News::Opened
                }
                Err(error) => News::Failed(error),
            }),
            Stream::Open(adds) => loop {
                match std::task::ready!(adds.poll_confirmed(cx, progress.confirmed)) {
                    Ok(entry) if Some(entry) <= progress.sent => {
                        progress.confirm(entry);
                        self.stored_below = entry.0 + 1;
                    }
                    Ok(entry) => {
                        let why = format!("it confirmed entry {entry}, which it was not sent");
                        return Poll::Ready(News::Failed(Unknown(why).into()));
                    }
                    Err(error) => return Poll::Ready(News::Failed(error)),
                }
            },
            Stream::Closed => Poll::Pending,
        }
    }

    /// The bytes that wait for this bookie: this ledger's, or those of all that share its link.
    pub fn backlog_bytes(&self) -> Option<usize> {
        let Stream::Open(adds) = &self.stream else {
            return None;
        };
        Some(self.progress.owed_bytes().max(adds.link_backlog_bytes()))
    }

    /// How many ledgers like this one would make up its backlog; at least 1.
    pub fn sharers(&self) -> f64 {
        let own = self.progress.owed_bytes().max(1);
        self.backlog_bytes().unwrap_or(0).max(own) as f64 / own as f64
    }

    /// Starts timing the entry that it was sent last, unless an earlier one is being timed.
    pub fn time_last(&mut self) {
        if let (None, Some(entry)) = (self.progress.timed, self.progress.sent) {
            self.progress.timed = Some((entry, time::recent()));
        }
    }

    /// How long it takes to confirm an entry, as far as those that were timed show.
    pub fn delay(&self) -> Duration {
        let waited = self.progress.timed.map(|(_, sent)| sent.elapsed());
        self.progress.last_delay.max(waited.unwrap_or_default())
    }

    /// Returns for how many ticks in a row it has owed an answer and given none.
    pub fn tick(&mut self) -> u32 {
        let progress = &mut self.progress;
        progress.silent_ticks = match self.stream {
            Stream::Open(_) if progress.confirmed == progress.sent => 0,
            Stream::Closed => 0,
            _ => progress.silent_ticks + 1,
        };
        progress.silent_ticks
    }
}

impl Progress {
    fn owed_bytes(&self) -> usize {
        self.sent_bytes - self.confirmed_bytes
    }

    #[inline]
    fn send(&mut self, entry: &Entry) {
        self.sent = Some(entry.header.entry);
        self.sent_bytes += entry.stored_bytes();
        if self.sent_bytes - self.marked_bytes >= self.bytes_per_mark {
            self.marks.push_back((entry.header.entry, self.sent_bytes));
            self.marked_bytes = self.sent_bytes;
        }
    }

    fn confirm(&mut self, entry: EntryId) {
        self.confirmed = Some(entry);
        self.silent_ticks = 0;
        if let Some((_, sent)) = self.timed.take_if(|timed| timed.0 <= entry) {
            self.last_delay = time::recent().duration_since(sent);
        }
        while let Some((_, bytes)) = self.marks.pop_front_if(|mark| mark.0 <= entry) {
            self.confirmed_bytes = bytes;
        }
        if self.confirmed == self.sent {
            (self.confirmed_bytes, self.marked_bytes) = (self.sent_bytes, self.sent_bytes);
        }
    }
}
