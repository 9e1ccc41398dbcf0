//! Following a log: from the tail cache while a reader keeps up, and through read-ahead otherwise.

mod allowance;
mod cache;
mod search;
mod span;
mod window;

use std::rc::Rc;
use std::task::{Context, Poll, ready};

use geminga_bookie::Entry;
use geminga_shard::touch;

pub(crate) use self::allowance::Allowance;
pub(crate) use self::cache::{Cache, Tail};
pub(crate) use self::span::Span;
use self::window::Window;
use crate::log::Shared;
use crate::{Log, LogError, Offset};

pub struct LogReader {
    log: Rc<Shared>,
    next: u64,
    /// The entry at `next`, once it has been peeked at.
    peeked: Option<Entry>,
    window: Rc<Window>,
}

impl Log {
    pub fn reader(&self, from: Offset) -> LogReader {
        LogReader {
            log: self.0.clone(),
            next: from.0,
            peeked: None,
            window: Rc::new(Window::new(self.0.shard.allowance.clone())),
        }
    }

    /// Keeps entries from this offset on in memory, as far as the budget allows. Pass the slowest
    /// attached reader as it advances. With `None`, as at first, nothing is kept.
    pub fn cache_from(&self, from: Option<Offset>) {
        self.0.tail.keep_from(from.map(|offset| offset.0));
    }
}

impl LogReader {
    /// The next entry, without moving past it. Pending at the confirmed end, and while reading.
    /// Trimmed entries are skipped. After a failed read the next call tries again.
    pub fn poll_peek(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Offset, &Entry), LogError>> {
        self.seek(self.next_offset());
        let entry = match self.peeked.take() {
            Some(entry) => entry,
            None => ready!(self.poll_load(cx))?,
        };
        Poll::Ready(Ok((Offset(self.next), self.peeked.insert(entry))))
    }

    fn poll_load(&mut self, cx: &mut Context<'_>) -> Poll<Result<Entry, LogError>> {
        touch(&*self.window);
        if let Some(entry) = self.log.tail.get(self.next) {
            self.window.clear();
            self.log.meter.note_read(true);
            return Poll::Ready(Ok(entry));
        }
        if self.next >= self.log.end() {
            self.window.clear();
        }
        ready!(self.log.poll_end(cx, self.next))?;
        let entry = ready!(self.window.poll_entry(&self.log, self.next, cx))?;
        self.log.meter.note_read(false);
        Poll::Ready(Ok(entry))
    }

    /// Moves past the entry that was peeked at.
    pub fn advance(&mut self) {
        self.seek(Offset(self.next + 1));
    }

    /// Costs no read if the entry there is cached or has been read ahead.
    pub fn seek(&mut self, offset: Offset) {
        if offset.0 != self.next {
            (self.next, self.peeked) = (offset.0, None);
        }
    }

    pub fn next_offset(&self) -> Offset {
        Offset(self.next.max(self.log.start()))
    }

    /// Frees all that the reader holds, for a consumer that has stalled. Read-ahead is also taken
    /// away when others need it, but a peeked entry pins its buffer until this is called.
    pub fn release(&mut self) {
        self.peeked = None;
        self.window.release(self.next);
    }
}

impl Drop for LogReader {
    fn drop(&mut self) {
        self.log.reader_left.set(true);
        self.window.clear();
    }
}
