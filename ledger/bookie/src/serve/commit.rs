//! The task that drives this shard's journal, and tells each record's sender how it went.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use geminga_journal::{BatchBuilder, Event, Record, StorageError};
use geminga_shard::time::{self, Instant, Sleep};
use geminga_shard::{Durations, prefetch, waits};

use super::adds::Stream;
use super::ledgers::Ledger;
use super::{Core, Phase};
use crate::catalog::Need;
use crate::format::record::{ENTRY_PREFIX, Item};
use crate::site::FileId;
use crate::{AddError, Entry};

pub(super) enum Queued {
    /// With when it was accepted.
    Add(Entry, Rc<Stream>, Instant),
    Note(Box<Note>),
}

/// A record that is not an entry.
pub(super) struct Note {
    item: Item,
    encoded: Vec<u8>,
    ledger: Rc<Ledger>,
    need: Need,
    outcome: oneshot::Sender<Result<(), AddError>>,
}

impl Queued {
    pub fn need(&self) -> Need {
        match self {
            Self::Add(_, stream, _) => stream.need,
            Self::Note(note) => note.need,
        }
    }

    fn ledger(&self) -> &Ledger {
        match self {
            Self::Add(_, stream, _) => &stream.ledger,
            Self::Note(note) => &note.ledger,
        }
    }

    #[inline]
    fn settle(self, outcome: Result<(), AddError>) {
        self.ledger().unsettled.update(|count| count - 1);
        if let Self::Add(entry, stream, _) = &self
            && let Some(local) = stream.local_bytes.get()
        {
            local.update(|bytes| bytes - entry.stored_bytes());
        }
        match (self, outcome) {
            (Self::Add(entry, stream, _), Ok(())) => stream.confirm(&entry.header),
            (Self::Add(_, stream, _), Err(error)) => stream.fail(error),
            (Self::Note(note), outcome) => _ = note.outcome.send(outcome),
        }
    }
}

fn time_adds(records: &[Queued], now: Instant, durations: &mut Durations) {
    let accepted = records.iter().filter_map(|record| match record {
        Queued::Add(.., accepted) => Some(*accepted),
        Queued::Note(_) => None,
    });
    waits(accepted, now).for_each(|(wait, entries)| durations.record(wait, entries));
}

impl Record for Queued {
    #[inline]
    fn bytes(&self) -> usize {
        match self {
            Self::Add(entry, ..) => ENTRY_PREFIX.len() + entry.stored_bytes(),
            Self::Note(note) => note.encoded.len(),
        }
    }

    #[inline]
    fn write(&self, batch: &mut BatchBuilder) {
        match self {
            Self::Add(entry, ..) => {
                batch.put(&ENTRY_PREFIX);
                batch.put(&entry.header.encode());
                batch.put(&entry.payload);
            }
            Self::Note(note) => batch.put(&note.encoded),
        }
    }

    #[inline]
    fn group(&self) -> u64 {
        match self {
            Self::Add(entry, ..) => entry.header.ledger.0,
            Self::Note(note) => note.ledger.id.0,
        }
    }
}

impl Core {
    /// The caller has checked that the bookie is running.
    #[inline]
    pub(super) fn enqueue(&self, record: Queued) {
        record.ledger().unsettled.update(|count| count + 1);
        if self.writer.borrow_mut().push(record) {
            self.writer_due.notify_all();
        }
    }

    /// Queues a record now. The future resolves once it is durable, and all before it settled.
    pub(super) fn note(
        &self,
        ledger: &Rc<Ledger>,
        item: Item,
        need: Need,
    ) -> Result<impl Future<Output = Result<(), AddError>> + use<>, StorageError> {
        self.check_running()?;
        let (outcome, settled) = oneshot::channel();
        self.enqueue(Queued::Note(Box::new(Note {
            item,
            encoded: item.encode(),
            ledger: ledger.clone(),
            need,
            outcome,
        })));
        Ok(settled.map(|outcome| outcome.unwrap_or(Err(StorageError::Stopped.into()))))
    }

    /// Fails the queued records that `refused` picks. It must treat a stream's records alike.
    pub(super) fn refuse(&self, error: &AddError, refused: impl Fn(Need) -> bool) {
        let mut writer = self.writer.borrow_mut();
        let records = writer.take_queued(|record| refused(record.need()));
        drop(writer);
        self.fail_all(records, error);
    }

    fn fail_all(&self, records: Vec<Queued>, error: &AddError) {
        time_adds(&records, time::now(), &mut self.adds.borrow_mut().failed);
        for record in records {
            record.settle(Err(error.clone()));
        }
        self.settled.notify_all();
    }

    pub(super) async fn run_journal(self: Rc<Self>) {
        let mut failed = self.site.failed.wait();
        let mut idle = IdleTimer {
            delay: Duration::from_millis(self.site.config.idle_watermark_ms),
            last_write: None,
            sleep: None,
        };
        let outcome = poll_fn(|cx| {
            self.writer_due.register(cx.waker());
            _ = failed.poll_unpin(cx);
            self.poll_journal(cx, &mut idle)
        });
        if let Err(error) = outcome.await {
            let error = AddError::Failed(self.site.fail(error));
            let unconfirmed = self.writer.borrow_mut().take_unconfirmed();
            self.fail_all(unconfirmed, &error);
            self.refuse(&error, |_| true);
        }
        self.enter(Phase::Drained);
    }

    fn poll_journal(
        &self,
        cx: &mut Context<'_>,
        idle: &mut IdleTimer,
    ) -> Poll<Result<(), StorageError>> {
        loop {
            if let Err(error) = self.site.check_in_service() {
                self.writer.borrow_mut().fail(error);
            }
            let polled = self.writer.borrow_mut().poll(cx);
            if let Poll::Ready(event) = polled {
                self.handle(event?, idle);
                continue;
            }

            let mut writer = self.writer.borrow_mut();
            let finishing = self.phase.get() != Phase::Running && writer.is_idle();
            match (writer.active().is_some(), finishing) {
                (true, true) => writer.end_segment(),
                (false, true) => return Poll::Ready(Ok(())),
                (true, false) if idle.poll(cx).is_ready() => writer.write_watermark(),
                (true, false) => return Poll::Pending,
                (false, false) => {
                    drop(writer);
                    if !self.start_spare() {
                        return Poll::Pending;
                    }
                }
            }
        }
    }

    fn handle(&self, event: Event<Queued>, idle: &mut IdleTimer) {
        match event {
            Event::Durable { records, .. } if records.is_empty() => {}
            Event::Durable {
                segment,
                mut offset,
                blocks,
                records,
            } => {
                let unsealed = self.holdings.unsealed(FileId(segment.file));
                let mut index = unsealed.index.borrow_mut();
                let now = time::now();
                records.iter().for_each(|record| prefetch(record.ledger()));
                if records.iter().any(|record| record.need() == Need::Data) {
                    self.headway.note_appends(blocks, now);
                }
                let mut adds = self.adds.borrow_mut();
                time_adds(&records, now, &mut adds.served);
                for record in records {
                    let bytes = record.framed_bytes() as u32;
                    match &record {
                        Queued::Add(entry, ..) => {
                            index.note_entry(offset, bytes, &entry.header);
                            adds.bytes += u64::from(entry.header.length);
                        }
                        Queued::Note(note) => index.note(offset, bytes, &note.item),
                    }
                    offset += bytes;
                    record.settle(Ok(()));
                }
                if index.memory_bytes() > 2 * self.site.sizes.memory_unit_bytes {
                    let mut writer = self.writer.borrow_mut();
                    if writer
                        .active()
                        .is_some_and(|(active, _)| active.tag() == segment)
                    {
                        writer.end_segment();
                    }
                }
                idle.last_write = Some(now);
                self.note_load(blocks, now);
                self.settled.notify_all();
            }
            Event::Ended { segment, blocks } => {
                let unsealed = self.holdings.unsealed(FileId(segment.file));
                unsealed.blocks.set(Some(blocks));
                self.changed.notify_all();
            }
        }
    }
}

/// Fires once after each pause in the writes. A busy journal resets it once a delay, not a batch.
struct IdleTimer {
    delay: Duration,
    last_write: Option<Instant>,
    sleep: Option<Sleep>,
}

impl IdleTimer {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(last_write) = self.last_write {
            let due = last_write + self.delay;
            let sleep = self.sleep.get_or_insert_with(|| time::sleep_until(due));
            std::task::ready!(sleep.poll_unpin(cx));
            let was_current = sleep.deadline() == due;
            self.sleep = None;
            if was_current {
                self.last_write = None;
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }
}
