//! Answering a read: from the ledger's extents to spans, and from spans to verified entries.

use std::sync::atomic::Ordering;

use bytes::Bytes;
use geminga_journal::StorageError;
use geminga_shard::BufferPool;

use super::Core;
use super::fetch::{Located, verify};
use super::seal::View;
use crate::format::index::Span;
use crate::format::record::ENTRY_PREFIX;
use crate::format::row::Extent;
use crate::site::FileId;
use crate::{Entry, EntryHeader, EntryId, LedgerId, Unknown};

/// One read takes one buffer, so it gives at most this much, whatever was asked.
const READ_BYTES_MAX: usize = 16 << 20;
/// Each extent may cost an index search, so a thinly spread ledger is read in several calls.
const READ_EXTENTS_MAX: usize = 32;
/// Each further attempt means that the entries were moved again during the one before.
const ATTEMPTS_MAX: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Answer {
    /// The entry asked for, then some that follow it, with their checksums verified.
    Found(Vec<Entry>),
    /// This bookie never confirmed the entry, or has deleted the ledger.
    Absent,
    /// Not found, but it may have been in an ambiguous tail that a restart discarded.
    Suspect,
    /// Not found, by a bookie that knows it has lost confirmed records.
    InLimbo,
    Unknown(Unknown),
}

/// Why part of a read failed, and in which segment.
type Fault = (FileId, StorageError);

/// The spans to read. They hold every entry of the ledger from `first` through `last`.
struct Plan {
    first: EntryId,
    last: EntryId,
    bytes_left: usize,
    spans: Vec<Located>,
}

impl Plan {
    /// Takes the next span of an extent, and returns whether to go on to the one after it.
    fn offer(&mut self, extent: &Extent, span: Span) -> bool {
        if !span.is_in(extent) || span.first > self.last {
            return false;
        }
        if span.bytes as usize > self.bytes_left && self.stop_before(span.first) {
            return false;
        }
        self.bytes_left = self.bytes_left.saturating_sub(span.bytes as usize);
        let segment = extent.segment;
        self.spans.push(Located { segment, span });
        span.last < self.last.min(extent.last)
    }

    /// Exact, unless ids have gaps or entries are stored twice.
    fn entries_max(&self) -> usize {
        let wanted = |Located { span, .. }: &Located| {
            let ids = span
                .last
                .min(self.last)
                .0
                .saturating_sub(span.first.max(self.first).0);
            ids.min(u64::from(span.bytes) / EntryHeader::BYTES as u64) as usize + 1
        };
        self.spans.iter().map(wanted).sum()
    }

    /// Shortens the read so that it ends before `entry`, unless that would leave out the first.
    fn stop_before(&mut self, entry: EntryId) -> bool {
        if entry > self.first {
            self.last = self.last.min(EntryId(entry.0 - 1));
        }
        entry > self.first
    }
}

impl Core {
    pub(super) async fn read(
        &self,
        ledger: LedgerId,
        first: EntryId,
        last: EntryId,
        bytes_max: usize,
        pool: &BufferPool,
    ) -> Answer {
        let answer = async {
            for _ in 0..ATTEMPTS_MAX {
                self.check_serves(ledger)?;
                let view = self.view(ledger).await?;
                let plan = Plan {
                    first,
                    last: last.max(first),
                    // What a read returns is sent in one stretch, which producers would wait out.
                    bytes_left: (bytes_max.min(READ_BYTES_MAX))
                        .min(self.headway.narrowed_bytes().unwrap_or(usize::MAX)),
                    spans: Vec::new(),
                };
                let is_suspect = view.marks.is_some_and(|m| m.tail_epoch < self.tail_epoch);
                let (segment, error) = match self.read_view(&view, plan, pool).await {
                    Ok(entries) if entries.is_empty() && is_suspect => return Ok(Answer::Suspect),
                    Ok(entries) if entries.is_empty() => return Ok(Answer::Absent),
                    Ok(entries) => return Ok(Answer::Found(within(entries, bytes_max))),
                    Err(fault) => fault,
                };
                let listed = self
                    .catalog
                    .call(async move |catalog| Ok(catalog.is_listed(segment)));
                if listed.await? {
                    tracing::error!("cannot read entry {first} of ledger {ledger}: {error}");
                    self.note_damage(ledger);
                    return Err(error.into());
                }
                self.holdings.forget_listings(std::iter::once(ledger));
            }
            Err(Unknown(format!(
                "ledger {ledger} kept moving while it was read"
            )))
        };
        answer.await.unwrap_or_else(Answer::Unknown)
    }

    /// Returns no entries only if the first is certainly not held here.
    async fn read_view(
        &self,
        view: &View,
        mut plan: Plan,
        pool: &BufferPool,
    ) -> Result<Vec<Entry>, Fault> {
        let first = plan.first;
        let wanted = |extent: &&Extent| extent.last >= first && extent.first <= plan.last;
        let mut extents: Vec<&Extent> = view.extents().filter(wanted).collect();
        extents.sort_by_key(|extent| extent.first);
        // The lowest id that a fault may be hiding.
        let mut doubt: Option<(EntryId, Fault)> = None;
        for (count, extent) in extents.into_iter().enumerate() {
            let has_first = plan.spans.iter().any(|at| at.span.first <= first);
            if extent.first > plan.last
                || (count >= READ_EXTENTS_MAX || !has_first) && plan.stop_before(extent.first)
            {
                break;
            }
            if let Some(unsealed) = view.unsealed(extent.segment) {
                let index = unsealed.index.borrow();
                let mut spans = index.spans(extent).skip_while(|span| span.last < first);
                _ = spans.all(|span| plan.offer(extent, span));
            } else if let Err(error) = self.plan_sealed(extent, &mut plan).await
                && !plan.stop_before(extent.first)
            {
                // Repair may have stored another copy.
                doubt = Some((first, (extent.segment, error)));
            }
        }
        if !plan.spans.iter().any(|at| at.span.first <= first) {
            return doubt.map_or(Ok(Vec::new()), |(_, fault)| Err(fault));
        }
        let bytes = plan.spans.iter().map(|at| u64::from(at.span.bytes)).sum();
        (self.site.backlog_bytes_read).fetch_add(bytes, Ordering::Relaxed);

        let mut entries = Vec::with_capacity(plan.entries_max());
        let take = |at: &Located, fetched: Result<Bytes, StorageError>| {
            let mut next = at.span.first;
            let mut note_fault = |hidden: EntryId, error| {
                if doubt.as_ref().is_none_or(|(lowest, _)| hidden < *lowest) {
                    doubt = Some((hidden, (at.segment, error)));
                }
            };
            match fetched {
                Err(error) => note_fault(next, error),
                Ok(fetched) => verify(&at.span, &fetched, |verified| match verified {
                    Err(error) => note_fault(next, self.damage(at, error)),
                    Ok((header, record)) => {
                        next = EntryId(header.entry.0.saturating_add(1));
                        if (first..=plan.last).contains(&header.entry) {
                            let start = record.start + ENTRY_PREFIX.len() + EntryHeader::BYTES;
                            let payload = fetched.slice(start..record.end);
                            entries.push(Entry { header, payload });
                        }
                    }
                }),
            }
        };
        self.fetch(&plan.spans, pool, take).await;
        if doubt.is_some() {
            // Most often a segment has been moved, and the next read should not try it again.
            (self.holdings).forget_listings(std::iter::once(plan.spans[0].span.ledger));
        }
        keep_certain(&mut entries, first, doubt.as_ref().map(|doubt| doubt.0));
        match doubt {
            Some((hidden, fault)) if entries.is_empty() && hidden <= first => Err(fault),
            _ => Ok(entries),
        }
    }

    async fn plan_sealed(&self, extent: &Extent, plan: &mut Plan) -> Result<(), StorageError> {
        let search = self.search_index(extent.segment, async |table| {
            let mut part = Plan {
                spans: Vec::new(),
                ..*plan
            };
            let is_before = |row: &_| Span::decode(row).is_before(extent, part.first);
            let mut rows = table.seek(is_before).await?;
            // The directory says that the extent reaches this far, so the index must agree.
            loop {
                let span = rows.next().await?.as_ref().map(Span::decode);
                match span.filter(|span| span.is_in(extent)) {
                    Some(span) if part.offer(extent, span) => {}
                    Some(_) => return Ok(part),
                    None => {
                        let why = format!("it lacks entries of ledger {}", extent.ledger);
                        return Err(StorageError::damaged(table.path(), why));
                    }
                }
            }
        });
        let part = search.await?;
        (plan.last, plan.bytes_left) = (part.last, part.bytes_left);
        plan.spans.extend(part.spans);
        Ok(())
    }
}

/// Sorts the entries, and keeps those from `first` on that no missing entry can precede.
fn keep_certain(entries: &mut Vec<Entry>, first: EntryId, doubt: Option<EntryId>) {
    let id = |entry: &Entry| entry.header.entry;
    if !entries.is_sorted_by_key(id) {
        entries.sort_by_key(id);
    }
    entries.dedup_by_key(|entry| id(entry));
    let mut next = first;
    let certain = entries.iter().take_while(|entry| {
        let gap_is_real = next != first && doubt.is_none_or(|hidden| id(entry) <= hidden);
        let follows = id(entry) == next || gap_is_real;
        next = EntryId(id(entry).0.saturating_add(1));
        follows
    });
    entries.truncate(certain.count());
}

fn within(mut entries: Vec<Entry>, bytes_max: usize) -> Vec<Entry> {
    let mut bytes = 0;
    let fitting = entries.iter().take_while(|entry| {
        bytes += entry.payload.len();
        bytes <= bytes_max
    });
    entries.truncate(fitting.count().max(1));
    entries
}
