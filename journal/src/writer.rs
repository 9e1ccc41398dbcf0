//! Group commit.
//!
//! A batch is written as soon as the previous one is durable, with whatever has queued meanwhile,
//! so there is no timer to tune. Only full batches overlap, and all are confirmed in order.

use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_shard::Durations;
use geminga_shard::time::{self, Instant};

use crate::batch::{self, Record};
use crate::block::{self, FileTag, Kind, PAYLOAD_BYTES};
use crate::segment::Position;
use crate::{Segment, StorageError};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A larger record gets a batch of its own.
    pub batch_blocks_max: u32,
    pub batches_in_flight_max: usize,
}

pub enum Event<R> {
    /// These records are durable, one after another from `offset`.
    Durable {
        segment: FileTag,
        offset: u32,
        blocks: u32,
        records: Vec<R>,
    },
    /// The segment is complete and durable, and uses this many blocks.
    Ended { segment: FileTag, blocks: u32 },
}

/// What a writer has done since it was made, and has yet to do.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    /// Each synced write that succeeded.
    pub syncs: Durations,
    /// With their padding.
    pub written_bytes: u64,
    pub queued_records: usize,
    pub queued_bytes: usize,
    pub batches_in_flight: usize,
}

struct Active {
    segment: Rc<Segment>,
    position: Position,
    ending: bool,
    watermark_due: bool,
}

struct Flight<R> {
    segment: FileTag,
    kind: Kind,
    start: u32,
    end: u32,
    records: Vec<R>,
    began: Instant,
    /// `None` once the write has completed.
    write: Option<LocalBoxFuture<'static, Result<(), StorageError>>>,
}

/// Appends records to one segment after another.
///
/// Its owner calls [`Writer::poll`] from one task, again after every change, and gives it a
/// segment whenever it has none. The caller bounds the queue.
pub struct Writer<R> {
    limits: Limits,
    queue: VecDeque<R>,
    queued_bytes: usize,
    active: Option<Active>,
    in_flight: VecDeque<Flight<R>>,
    failure: Option<StorageError>,
    confirms_early: bool,
    syncs: Durations,
    written_bytes: u64,
}

impl<R: Record> Writer<R> {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            queue: VecDeque::new(),
            queued_bytes: 0,
            active: None,
            in_flight: VecDeque::new(),
            failure: None,
            confirms_early: geminga_shard::planted("ack_before_sync"),
            syncs: Durations::default(),
            written_bytes: 0,
        }
    }

    /// Queues a record. Returns whether a poll might now start a write that it would not have before.
    #[inline]
    pub fn push(&mut self, record: R) -> bool {
        self.queued_bytes += record.framed_bytes();
        self.queue.push_back(record);
        self.queue.len() == 1 || self.queued_bytes >= self.batch_bytes_max()
    }

    pub fn activity(&self) -> Activity {
        Activity {
            syncs: self.syncs.clone(),
            written_bytes: self.written_bytes,
            queued_records: self.queue.len(),
            queued_bytes: self.queued_bytes,
            batches_in_flight: self.in_flight.len(),
        }
    }

    pub fn next_queued(&self) -> Option<&R> {
        self.queue.front()
    }

    /// Takes back the queued records that `refused` picks.
    pub fn take_queued(&mut self, refused: impl FnMut(&R) -> bool) -> Vec<R> {
        let (taken, kept): (Vec<R>, Vec<R>) = self.queue.drain(..).partition(refused);
        self.queued_bytes = kept.iter().map(R::framed_bytes).sum();
        self.queue.extend(kept);
        taken
    }

    /// Stops writing and confirming, because something else on the disk has failed.
    pub fn fail(&mut self, error: StorageError) {
        self.failure.get_or_insert(error);
    }

    /// After a failure, takes back the records whose fate is unknown.
    pub fn take_unconfirmed(&mut self) -> Vec<R> {
        let flights = self.in_flight.drain(..);
        flights.flat_map(|flight| flight.records).collect()
    }

    /// Whether nothing is queued or being written.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.in_flight.is_empty()
    }

    /// The segment that takes the next batch, and how many of its blocks are used.
    pub fn active(&self) -> Option<(&Segment, u32)> {
        let active = self.active.as_ref()?;
        Some((&active.segment, active.position.next))
    }

    pub fn start_segment(&mut self, segment: Segment) {
        assert!(self.active.is_none(), "the last segment has not ended");
        self.active = Some(Active {
            segment: Rc::new(segment),
            position: Position::START,
            ending: false,
            watermark_due: false,
        });
    }

    /// Ends the active segment before it is full.
    pub fn end_segment(&mut self) {
        if let Some(active) = &mut self.active {
            active.ending = true;
        }
    }

    /// Asks for a batch even if there is nothing to put in it. Its watermark proves that the
    /// batches before it were durable, so that later damage to them cannot pass for a torn write.
    pub fn write_watermark(&mut self) {
        if let Some(active) = &mut self.active {
            active.watermark_due = active.position.next > Position::START.next;
        }
    }

    /// An error is final, and is returned only when no write is still under way.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event<R>, StorageError>> {
        loop {
            self.poll_writes(cx);
            if let Some(failure) = &self.failure {
                if self.in_flight.iter().any(|flight| flight.write.is_some()) {
                    return Poll::Pending;
                }
                return Poll::Ready(Err(failure.clone()));
            }
            if let Some(event) = self.confirm() {
                return Poll::Ready(Ok(event));
            }
            if !self.submit() {
                return Poll::Pending;
            }
        }
    }

    fn batch_bytes_max(&self) -> usize {
        self.limits.batch_blocks_max as usize * PAYLOAD_BYTES
    }

    fn poll_writes(&mut self, cx: &mut Context<'_>) {
        for flight in &mut self.in_flight {
            if let Some(Poll::Ready(outcome)) = flight.write.as_mut().map(|w| w.poll_unpin(cx)) {
                flight.write = None;
                if let Err(error) = outcome {
                    self.failure.get_or_insert(error);
                } else {
                    self.syncs.record(flight.began.elapsed(), 1);
                    self.written_bytes += block::bytes_of(flight.end - flight.start);
                }
            }
        }
    }

    fn confirm(&mut self) -> Option<Event<R>> {
        if self.confirms_early
            && let Some(flight) = self.in_flight.iter_mut().find(|f| !f.records.is_empty())
        {
            return Some(flight.event());
        }
        let mut flight = self.in_flight.pop_front_if(|f| f.write.is_none())?;
        if let Some(active) = &mut self.active
            && active.segment.tag() == flight.segment
        {
            active.position.durable = flight.end;
        }
        Some(flight.event())
    }

    /// Starts the next write, if one is due.
    fn submit(&mut self) -> bool {
        let batch_bytes_max = self.batch_bytes_max();
        let Some(active) = &mut self.active else {
            return false;
        };
        // The last block is kept for the end.
        let room = (active.segment.blocks() - 1 - active.position.next) as usize * PAYLOAD_BYTES;
        let next_bytes = self.queue.front().map_or(1, R::framed_bytes);
        if active.ending || next_bytes > room {
            // The end must vouch for the whole segment, so it waits for the writes before it. The
            // next segment's first batch does not wait for the end, but is confirmed after it.
            if !self.in_flight.is_empty() {
                return false;
            }
            self.in_flight.push_back(active.write(Kind::End, vec![]));
            self.active = None;
            return true;
        }

        let flights = self.in_flight.iter();
        let due = match flights.filter(|f| f.kind == Kind::Records).count() {
            0 => active.watermark_due || !self.queue.is_empty(),
            n => n < self.limits.batches_in_flight_max && self.queued_bytes >= batch_bytes_max,
        };
        if !due {
            return false;
        }
        let limit = room.min(batch_bytes_max).max(next_bytes);
        let (mut count, mut bytes) = (0, 0);
        for record in &self.queue {
            if bytes + record.framed_bytes() > limit {
                break;
            }
            count += 1;
            bytes += record.framed_bytes();
        }
        self.queued_bytes -= bytes;
        let mut records: Vec<R> = self.queue.drain(..count).collect();
        if !records.is_sorted_by_key(R::group) {
            // This moves each record once, where a plain sort would move it at every level.
            records.sort_by_cached_key(R::group);
        }
        active.watermark_due = false;
        let flight = active.write(Kind::Records, records);
        self.in_flight.push_back(flight);
        true
    }
}

impl Active {
    fn write<R: Record>(&mut self, kind: Kind, records: Vec<R>) -> Flight<R> {
        let start = self.position.next;
        let blocks = self.position.build(&self.segment, kind, &records);
        let segment = self.segment.clone();
        Flight {
            segment: segment.tag(),
            kind,
            start,
            end: self.position.next,
            records,
            began: time::now(),
            write: Some(async move { segment.write(blocks, start).await }.boxed_local()),
        }
    }
}

impl<R> Flight<R> {
    fn event(&mut self) -> Event<R> {
        match self.kind {
            Kind::End => Event::Ended {
                segment: self.segment,
                blocks: self.end,
            },
            _ => Event::Durable {
                segment: self.segment,
                offset: batch::offset_of(self.start),
                blocks: self.end - self.start,
                records: std::mem::take(&mut self.records),
            },
        }
    }
}
