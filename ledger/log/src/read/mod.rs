//! Following a log: from the tail cache while a reader keeps up, and otherwise through read-ahead
//! from the bookies or from an object store.

mod allowance;
mod cache;
mod download;
mod search;
mod span;
mod window;

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use geminga_bookie::Entry;
use geminga_shard::touch;

pub(crate) use self::allowance::Allowance;
use self::allowance::Holder;
pub(crate) use self::cache::{Cache, Tail};
use self::download::Download;
pub use self::search::Rough;
pub(crate) use self::span::{Span, count_read};
use self::window::Window;
use crate::log::Shared;
use crate::{Log, LogError, Offset};

pub struct LogReader {
    log: Rc<Shared>,
    next: u64,
    /// The entry at `next`, once it has been peeked at.
    peeked: Option<Entry>,
    window: Rc<Window>,
    /// While it is among ledgers that have an archive.
    download: Option<Rc<Download>>,
    waits_for_store: bool,
    sees_withheld: bool,
}

impl Log {
    pub fn reader(&self, from: Offset) -> LogReader {
        LogReader {
            log: self.0.clone(),
            next: from.0,
            peeked: None,
            window: Rc::new(Window::new(self.0.shard.allowance.clone())),
            download: None,
            waits_for_store: true,
            sees_withheld: false,
        }
    }

    /// A reader that also gets withheld entries, for rebuilding what is known about the log.
    pub fn replay(&self, from: Offset) -> LogReader {
        let mut reader = self.reader(from);
        reader.sees_withheld = true;
        reader
    }

    /// Keeps entries from this offset on in memory, as far as the budget allows. Pass the slowest
    /// attached reader as it advances. With `None`, as at first, nothing is kept.
    pub fn cache_from(&self, from: Option<Offset>) {
        self.0.tail.keep_from(from.map(|offset| offset.0));
    }
}

impl LogReader {
    /// The next entry, without moving past it. Pending at the readable end, and while reading.
    /// Trimmed entries are skipped, but void ones are not. After a failed read the next call tries
    /// again. An object store that fails, or gives damaged bytes, is no error: the reader waits
    /// until it is well.
    pub fn poll_peek(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Offset, &Entry), LogError>> {
        self.seek(self.next_offset());
        let entry = match self.peeked.take() {
            Some(entry) => entry,
            None => ready!(self.poll_load(cx))?,
        };
        Poll::Ready(Ok((Offset(self.next), self.peeked.insert(entry))))
    }

    /// Waits for the next entry as [`poll_peek`](Self::poll_peek) does, and moves past it.
    pub async fn take_next(&mut self) -> Result<(Offset, Entry), LogError> {
        let next = poll_fn(|cx| self.poll_peek(cx).map_ok(|(at, it)| (at, it.clone()))).await?;
        self.advance();
        Ok(next)
    }

    fn poll_load(&mut self, cx: &mut Context<'_>) -> Poll<Result<Entry, LogError>> {
        touch(&*self.window);
        if self.log.isolation.withholds(self.next) && !self.sees_withheld {
            self.log.check_failure()?;
            self.log.extended.register(cx.waker());
            return Poll::Pending;
        }
        if let Some(entry) = self.log.tail.get(self.next) {
            self.clear();
            self.log.meter.note_read(true);
            return Poll::Ready(Ok(entry));
        }
        if self.next >= self.log.end() {
            self.clear();
        }
        ready!(self.log.poll_end(cx, self.next))?;
        let entry = ready!(self.poll_stored(cx))?;
        self.log.meter.note_read(false);
        Poll::Ready(Ok(entry))
    }

    /// While a ledger is both on the bookies and in a store, either stands in for the other.
    fn poll_stored(&mut self, cx: &mut Context<'_>) -> Poll<Result<Entry, LogError>> {
        if let Some(entry) = (self.download.as_ref()).and_then(|it| it.get(self.next)) {
            return Poll::Ready(Ok(entry));
        }
        let Some(link) = self.log.chain.borrow().archived_at(self.next) else {
            self.end_download();
            return self.window.poll_entry(&self.log, self.next, cx);
        };
        let log = &self.log;
        let download = (self.download).get_or_insert_with(|| Rc::new(Download::new(log.clone())));
        loop {
            let from_store = download.is_preferred(&link);
            let outcome = ready!(if from_store {
                self.window.clear();
                log.check_open()?;
                download.poll_entry(&link, self.next, cx)
            } else {
                download.clear();
                self.window.poll_entry(log, self.next, cx)
            });
            let gives_up = || !self.waits_for_store && download.keeps_failing();
            if outcome.is_ok() || gives_up() {
                return Poll::Ready(outcome);
            }
            download.detour(link.ledger, !from_store);
        }
    }

    /// Makes it an error if an object store fails several times in a row.
    pub fn give_up_on_store(&mut self) {
        self.waits_for_store = false;
    }

    fn end_download(&mut self) {
        if let Some(download) = self.download.take() {
            download.clear();
        }
    }

    fn clear(&mut self) {
        self.window.clear();
        self.end_download();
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
        self.end_download();
    }
}

impl Drop for LogReader {
    fn drop(&mut self) {
        self.log.reader_left.set(true);
        self.clear();
    }
}
