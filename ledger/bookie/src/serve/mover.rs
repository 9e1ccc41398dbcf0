//! The mover: copies what is live in some sealed segments to a new one, in ledger order.
//!
//! The catalog picks the segments, and any shard's mover may get them. Nothing refers to the copy
//! until the catalog switches over to it, so a move can be dropped at any point.

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::rc::Rc;

use bytes::Bytes;
use geminga_journal::StorageError;
use geminga_shard::Pacer;
use geminga_shard::time::{self, Instant};

use super::fetch::{Located, portions, verify};
use super::{Core, Phase};
use crate::catalog::{Move, MoveOutcome, Urgency};
use crate::format::index::{Span, spans_in};
use crate::format::packer::Packer;
use crate::format::record::Item;
use crate::format::row::Extent;
use crate::site::{FileId, FileKind, TICK};

/// A window is read in the order of the disk, and then written in the order of the ledgers. The
/// more ledgers it takes in, the more of its spans are neighbours and share a read.
const WINDOW_BYTES_MIN: usize = 1 << 20;
const WINDOW_BYTES_MAX: usize = 8 << 20;
/// Sorting a window does not yield.
const WINDOW_SPANS_MAX: usize = 4096;
/// Unless it is pressing, a move rests after each read or write, this many times as long as that
/// took. An append then meets at most one of them on its way through the device.
const REST_FACTOR: u32 = 2;
/// What it reads between two rests, which is as much as it writes.
const PORTION_BYTES_MAX: u64 = 256 << 10;

/// The copy that one move is writing.
struct Job {
    packer: Packer,
    urgency: Urgency,
    working_since: Instant,
}

impl Core {
    pub(super) async fn run_mover(self: Rc<Self>) {
        while !self.is_stopping() {
            if !self.site.move_due.get() {
                let stopping = self.changed.wait_until(|| self.is_stopping());
                _ = time::timeout(TICK / 2, stopping).await;
            } else if let Err(error) = self.move_once().await {
                self.site.fail(error);
                return;
            }
        }
    }

    fn is_stopping(&self) -> bool {
        self.phase.get() != Phase::Running
    }

    async fn move_once(&self) -> Result<(), StorageError> {
        let started = self
            .catalog
            .call(async |catalog| catalog.start_move().await);
        let Some(order) = started.await? else {
            return Ok(());
        };
        let (target, outcome) = (order.target, self.copy(&order).await?);
        let finish = self
            .catalog
            .call(async move |catalog| catalog.finish_move(target, outcome).await);
        finish.await
    }

    /// An error is a failed write. A failed read is an outcome.
    async fn copy(&self, order: &Move) -> Result<MoveOutcome, StorageError> {
        let (mut extents, mut indexes) = (Vec::new(), BTreeMap::new());
        for &source in &order.sources {
            match self.find_live(source, &mut extents).await {
                Ok(index) => indexes.insert(source, index),
                Err(error) => return Ok(MoveOutcome::Unreadable(source, error)),
            };
        }
        extents.sort_by_key(|extent| (extent.ledger, extent.first));
        let spans = extents.iter().flat_map(|extent| {
            let (segment, spans) = (extent.segment, spans_in(&indexes[&extent.segment], extent));
            spans.iter().map(move |&span| Located { segment, span })
        });

        let mut job = Job {
            packer: Packer::start(&self.site, order.target, order.blocks).await?,
            urgency: order.urgency,
            working_since: time::now(),
        };
        let window_bytes =
            (self.site.sizes.memory_unit_bytes).clamp(WINDOW_BYTES_MIN, WINDOW_BYTES_MAX);
        let mut spans = spans.peekable();
        while spans.peek().is_some() {
            let is_unaffordable = job.urgency == Urgency::Optional && self.site.full.get();
            if self.check_running().is_err() || is_unaffordable {
                return Ok(MoveOutcome::Abandoned);
            }
            let window = next_window(&mut spans, window_bytes);
            if let Some((source, error)) = self.copy_window(&window, &mut job).await? {
                return Ok(MoveOutcome::Unreadable(source, error));
            }
        }
        Ok(MoveOutcome::Copied(job.packer.finish().await?, extents))
    }

    fn is_hurried(&self, job: &Job) -> bool {
        let site = &self.site;
        job.urgency == Urgency::Pressing || site.move_pressing.get() || site.full.get()
    }

    async fn rest(&self, job: &mut Job) {
        if !self.is_hurried(job) {
            let rest = job.working_since.elapsed() * REST_FACTOR;
            _ = time::timeout(rest, self.changed.wait_until(|| self.is_stopping())).await;
        }
        job.working_since = time::now();
    }

    /// Returns the source that could not be read, if any.
    async fn copy_window(
        &self,
        window: &[Located],
        job: &mut Job,
    ) -> Result<Option<(FileId, StorageError)>, StorageError> {
        let mut places: Vec<usize> = (0..window.len()).collect();
        places.sort_by_cached_key(|&place| (window[place].segment, window[place].span.offset));
        let by_disk: Vec<_> = places.iter().map(|&place| window[place]).collect();
        let (mut fetched, mut places) = (vec![Bytes::new(); window.len()], places.into_iter());
        let mut fault = None;
        let mut keep = |at: &Located, records| {
            let place = places.next().expect("each span is fetched once");
            match records {
                Ok(records) => fetched[place] = records,
                Err(error) => fault = Some((at.segment, error)),
            }
        };
        let portion_bytes = match self.is_hurried(job) {
            true => usize::MAX,
            false => {
                PORTION_BYTES_MAX.min(self.site.config.read_bytes_beside_appends.as_u64()) as usize
            }
        };
        for portion in portions(&by_disk, portion_bytes) {
            self.fetch(portion, &self.pool, &mut keep).await;
            self.rest(job).await;
        }
        if fault.is_some() {
            return Ok(fault);
        }

        let (mut records, mut pacer) = (Vec::new(), Pacer::new());
        for (at, fetched) in window.iter().zip(fetched) {
            verify(&at.span, &fetched, |record| records.push(record));
            for record in records.drain(..) {
                let (item, record) = match record {
                    Ok((header, record)) => (Item::Entry(header), fetched.slice(record)),
                    Err(error) => return Ok(Some((at.segment, self.damage(at, error)))),
                };
                job.packer.push(record, &item).await?;
                if job.packer.has_written_all() {
                    self.rest(job).await;
                }
            }
            pacer.pace().await;
        }
        Ok(None)
    }

    /// Adds a segment's live extents, and returns its index.
    async fn find_live(
        &self,
        segment: FileId,
        extents: &mut Vec<Extent>,
    ) -> Result<Vec<Span>, StorageError> {
        let scanned = self.search_index(segment, async |table| {
            let (mut rows, mut spans, mut ledgers) = (table.scan(), Vec::new(), Vec::new());
            while let Some(row) = rows.next().await? {
                let span = Span::decode(&row);
                if ledgers.last() != Some(&span.ledger) {
                    ledgers.push(span.ledger);
                }
                spans.push(span);
            }
            Ok((spans, ledgers))
        });
        let (spans, ledgers) = scanned.await?;
        let live = self
            .catalog
            .call(async move |catalog| catalog.extents_in(segment, ledgers).await);
        let (live, mut pacer) = (live.await?, Pacer::new());
        for extent in live {
            // The extent is about to be dropped, so all of it must be copied.
            let own = spans_in(&spans, &extent).iter();
            if own.map(|span| u64::from(span.bytes)).sum::<u64>() != extent.bytes.into() {
                let path = self.site.path(FileKind::Index, segment);
                let why = format!(
                    "it disagrees with the directory on ledger {}",
                    extent.ledger
                );
                return Err(StorageError::damaged(&path, why));
            }
            extents.push(extent);
            pacer.pace().await;
        }
        Ok(spans)
    }
}

/// At least one span, if there is any.
fn next_window(
    spans: &mut Peekable<impl Iterator<Item = Located>>,
    bytes_max: usize,
) -> Vec<Located> {
    let (mut window, mut bytes) = (Vec::new(), 0);
    while window.len() < WINDOW_SPANS_MAX
        && let Some(at) =
            spans.next_if(|at| bytes == 0 || bytes + at.span.bytes as usize <= bytes_max)
    {
        bytes += at.span.bytes as usize;
        window.push(at);
    }
    window
}
