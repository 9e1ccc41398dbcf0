//! One shard's repair work on single ledgers: checking its copy, filling it, and dropping it.
//!
//! Only closed ledgers are changed, so a writer never meets a rival for its record. A copy is
//! durable before the record names it, and is dropped only after the record has ceased to.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::poll_fn;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use geminga_bookie::{AddStream, Answer, Bookie, BookieId, Entry, EntryId, LedgerId};
use geminga_coord::{Revision, Txn};
use geminga_shard::{BufferPool, planted, spawn_background, time};

use super::Throttle;
use crate::record::{self, LedgerRecord, State};
use crate::restore::Finding;
use crate::{Event, LedgerError, Ledgers, Reader, chores};

const READ_BYTES: usize = 512 << 10;

/// A lasting fault fails many jobs, which must not fill the log.
const COMPLAINT_GAP: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub(super) enum Job {
    /// The chore had this revision when it was listed.
    Chore(Revision),
    Check(Depth),
    /// Take these places, each the first entry of a fragment and its member that has gone.
    TakeOver(Vec<(u64, BookieId)>),
    Recover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Depth {
    /// Only what the record says may be lacking.
    Doubts,
    /// Also the last entry of each share, which is what a discarded tail would have held.
    Ends,
    Whole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Done,
    /// Some entries could not be copied, and the record now says so.
    Doubted,
    /// The ledger is not closed, or something failed.
    Later,
}

pub struct Keeper {
    pub bookie: Bookie,
    pub(super) ledgers: Ledgers,
    pool: BufferPool,
    throttle: Throttle,
    /// One job at a time for a ledger, or a chore could drop a copy that is being made.
    busy: RefCell<BTreeSet<LedgerId>>,
    complained: Cell<Option<time::Instant>>,
}

impl Keeper {
    pub fn new(bookie: Bookie, ledgers: Ledgers, pool: BufferPool, throttle: Throttle) -> Self {
        Self {
            bookie,
            ledgers,
            pool,
            throttle,
            busy: RefCell::default(),
            complained: Cell::default(),
        }
    }

    pub(super) async fn work(self: Rc<Self>, ledger: LedgerId, job: Job) -> Outcome {
        if !self.busy.borrow_mut().insert(ledger) {
            return Outcome::Later;
        }
        let working = spawn_background(async move {
            let outcome = self.perform(ledger, job).await;
            self.busy.borrow_mut().remove(&ledger);
            if let Err(error) = &outcome {
                self.complain(ledger, error).await;
            }
            outcome.unwrap_or(Outcome::Later)
        });
        working.await
    }

    /// A ledger that is trimmed during its repair seems to have lost every copy, which is no fault.
    async fn complain(&self, ledger: LedgerId, error: &LedgerError) {
        let complained = self.complained.get();
        if complained.is_some_and(|at| at.elapsed() < COMPLAINT_GAP) {
            return;
        }
        let record = LedgerRecord::fetch(&self.ledgers.0.metadata, ledger).await;
        if !matches!(record, Ok(None)) {
            self.complained.set(Some(time::now()));
            tracing::warn!("a repair has failed, and will be tried again: {error}");
        }
    }

    async fn perform(&self, ledger: LedgerId, job: Job) -> Result<Outcome, LedgerError> {
        let (metadata, own) = (&self.ledgers.0.metadata, self.bookie.id());
        let Some((record, revision)) = LedgerRecord::fetch(metadata, ledger).await? else {
            return match job {
                Job::Chore(chore) => self.drop_copy(ledger, chore, Txn::new()).await,
                _ => Ok(Outcome::Done),
            };
        };
        let entries = match (record.state, &job) {
            (State::Closed(extent), _) => extent.entries,
            (_, Job::Recover) => {
                self.ledgers
                    .recover(ledger, &Txn::new(), &self.pool)
                    .await?;
                self.ledgers.0.counters.count(Event::ClosedForRepair);
                return Ok(Outcome::Later);
            }
            (_, Job::TakeOver(_)) if planted("repair_swaps_a_member_of_an_open_ledger") => {
                record.last_fragment().first_entry
            }
            _ => return Ok(Outcome::Later),
        };
        let mut copy = OwnCopy {
            keeper: self,
            ledger,
            record,
            revision,
            entries,
            chore: None,
        };
        match job {
            Job::Chore(chore)
                if !copy.record.bookies().contains(&own)
                    || planted("a_copy_is_dropped_on_a_stale_listing") =>
            {
                let unnamed = Txn::new().if_revision(record::key(ledger), revision);
                self.drop_copy(ledger, chore, unnamed).await
            }
            Job::Chore(chore) => {
                copy.chore = Some(chore);
                copy.check(Depth::Doubts).await
            }
            Job::Check(depth) => copy.check(depth).await,
            Job::Recover => Ok(Outcome::Later),
            Job::TakeOver(places) => copy.take_over(&places).await,
        }
    }

    /// The chore is rewritten first. That defeats an earlier attempt to have the record name this
    /// copy, which may still be on its way.
    async fn drop_copy(
        &self,
        ledger: LedgerId,
        chore: Revision,
        unnamed: Txn,
    ) -> Result<Outcome, LedgerError> {
        let (metadata, own) = (&self.ledgers.0.metadata, self.bookie.id());
        if self.ledgers.suspends_deletion()
            || self.ledgers.is_restored() && Finding::protects(metadata, ledger, own).await?
        {
            return Ok(Outcome::Later);
        }
        let key = chores::key(own, ledger);
        let claim = chores::give_one(own, ledger)
            .if_revision(&key, chore)
            .and(unnamed);
        // Not `settle`, which could take another's rewriting of the chore for this one.
        let geminga_coord::Outcome::Applied(claimed) = metadata.commit(claim).await else {
            return Ok(Outcome::Later);
        };
        let deleted = self.bookie.delete(&[ledger]).await;
        deleted.map_err(|error| failure(ledger, error))?;
        self.ledgers.0.counters.count(Event::DroppedSurplus);
        metadata
            .settle(Txn::new().if_revision(&key, claimed).delete(key))
            .await?;
        Ok(Outcome::Done)
    }
}

fn failure(ledger: LedgerId, reason: impl ToString) -> LedgerError {
    let reason = reason.to_string();
    LedgerError::Bookies { ledger, reason }
}

/// This bookie's copy of one closed ledger.
struct OwnCopy<'a> {
    keeper: &'a Keeper,
    ledger: LedgerId,
    record: LedgerRecord,
    revision: Revision,
    entries: u64,
    /// Of this bookie's chore for the ledger. There is one before anything is written, so that a
    /// copy which ends up unnamed, or outlives the ledger, is dropped.
    chore: Option<Revision>,
}

impl OwnCopy<'_> {
    async fn check(&mut self, depth: Depth) -> Result<Outcome, LedgerError> {
        let (own, mut checked) = (self.keeper.bookie.id(), self.record.clone());
        for fragment in &mut checked.fragments {
            let Some(position) = fragment.ensemble.iter().position(|&it| it == own) else {
                continue;
            };
            let mut share = self.span_of(fragment.first_entry);
            let doubt = fragment.doubtful.remove(&(position as u8));
            let holds = |entry: &u64| self.record.quorum.holds(position, *entry);
            let first = match (depth, share.clone().rfind(holds)) {
                (Depth::Whole, _) => Some(0),
                (Depth::Ends, Some(last)) if self.held(last..share.end, 0).await.is_none() => {
                    Some(0)
                }
                _ => doubt,
            };
            if let Some(first) = first {
                share.start = share.start.max(first);
                match self.fill(position, &mut share).await {
                    Ok(true) if doubt.is_none() => {
                        tracing::warn!(ledger = %self.ledger, "healed entries that were damaged or missing here")
                    }
                    Ok(_) => {}
                    // One entry that nobody can read must not keep the whole bookie in limbo.
                    Err(error) => {
                        self.keeper.complain(self.ledger, &error).await;
                        fragment.doubtful.insert(position as u8, share.start);
                    }
                }
            }
        }
        let is_doubted = checked.doubtful().contains(&own);
        Ok(match self.conclude(checked).await? {
            Outcome::Done if is_doubted => Outcome::Doubted,
            outcome => outcome,
        })
    }

    async fn take_over(&mut self, places: &[(u64, BookieId)]) -> Result<Outcome, LedgerError> {
        let (own, mut mended) = (self.keeper.bookie.id(), self.record.clone());
        self.leave_chore().await?;
        for fragment in &mut mended.fragments {
            let has_gone = |&member: &BookieId| places.contains(&(fragment.first_entry, member));
            if let Some(position) = fragment.ensemble.iter().position(has_gone)
                && !fragment.ensemble.contains(&own)
            {
                self.fill(position, &mut self.span_of(fragment.first_entry))
                    .await?;
                fragment.ensemble[position] = own;
                fragment.doubtful.remove(&(position as u8));
                self.keeper.ledgers.0.counters.count(Event::TookShareOver);
            }
        }
        self.conclude(mended).await
    }

    /// Stores the record as the work has left it, and ends the chore.
    async fn conclude(&self, record: LedgerRecord) -> Result<Outcome, LedgerError> {
        let (own, key) = (self.keeper.bookie.id(), record::key(self.ledger));
        let mut txn = Txn::new().if_revision(&key, self.revision);
        if record != self.record {
            let unnamed = &self.record.bookies() - &record.bookies();
            txn = txn
                .put(key, record.encode())
                .and(chores::give(unnamed, self.ledger));
        } else if self.chore.is_none() {
            return Ok(Outcome::Done);
        }
        if let Some(chore) = self.chore {
            let key = chores::key(own, self.ledger);
            txn = txn.if_revision(&key, chore);
            if record.bookies().contains(&own) && !record.doubtful().contains(&own) {
                txn = txn.delete(key);
            }
        }
        let applied = self.keeper.ledgers.0.metadata.settle(txn).await?;
        Ok(applied.map_or(Outcome::Later, |_| Outcome::Done))
    }

    async fn leave_chore(&mut self) -> Result<(), LedgerError> {
        if self.chore.is_none() {
            let chore = chores::give_one(self.keeper.bookie.id(), self.ledger);
            let left = self.keeper.ledgers.0.metadata.settle(chore).await?;
            self.chore =
                Some(left.ok_or_else(|| failure(self.ledger, "its chore was not stored"))?);
        }
        Ok(())
    }

    fn span_of(&self, first_entry: u64) -> Range<u64> {
        first_entry..self.record.fragment_end(first_entry).min(self.entries)
    }

    /// Makes sure of a sound copy here of each entry in `span` that is meant for `position`.
    /// Returns whether any had to be fetched. After an error, `span` starts where it stopped.
    async fn fill(&mut self, position: usize, span: &mut Range<u64>) -> Result<bool, LedgerError> {
        let (keeper, ledger, quorum) = (self.keeper, self.ledger, self.record.quorum);
        let reader = Reader::new(keeper.ledgers.clone(), ledger, self.record.clone());
        let is_own = |entry: &u64| quorum.holds(position, *entry);
        let mut refill = None;
        while let Some(next) = span.clone().find(is_own) {
            span.start = next;
            let run = match self.held(span.clone(), READ_BYTES).await {
                Some(run) => run,
                None => {
                    let began = time::now();
                    let mut run = reader.read(span.clone(), READ_BYTES, &keeper.pool).await?;
                    keeper.throttle.pay(bytes_of(&run), began).await;
                    run.retain(|entry| is_own(&entry.header.entry.0));
                    self.store(&mut refill, &run).await?;
                    run
                }
            };
            // What is held may have gaps, and entries that a different place once called for.
            for entry in run {
                if span.clone().find(is_own) == Some(entry.header.entry.0) {
                    span.start = entry.header.entry.0 + 1;
                }
            }
        }
        Ok(refill.is_some())
    }

    /// The first of `span` and some after it, if this bookie can read it.
    async fn held(&self, span: Range<u64>, bytes_max: usize) -> Option<Vec<Entry>> {
        let (keeper, began) = (self.keeper, time::now());
        let (first, last) = (EntryId(span.start), EntryId(span.end - 1));
        let read = keeper
            .bookie
            .read(self.ledger, first, last, bytes_max, &keeper.pool, false);
        let Answer::Found(run) = read.await else {
            return None;
        };
        keeper.throttle.pay(bytes_of(&run), began).await;
        Some(run)
    }

    async fn store(
        &mut self,
        refill: &mut Option<AddStream>,
        run: &[Entry],
    ) -> Result<(), LedgerError> {
        self.leave_chore().await?;
        let stored = async {
            let stream = match refill {
                Some(stream) => stream,
                None => refill.insert(self.keeper.bookie.open_refill(self.ledger).await?),
            };
            run.iter().try_for_each(|entry| stream.add(entry))?;
            let (last, mut seen) = (run.last().map(|entry| entry.header.entry), None);
            while seen < last {
                seen = Some(poll_fn(|cx| stream.poll_confirmed(cx, seen)).await?);
            }
            Ok::<_, geminga_bookie::AddError>(())
        };
        stored.await.map_err(|error| failure(self.ledger, error))?;
        self.keeper.ledgers.0.counters.count(Event::Refilled);
        Ok(())
    }
}

fn bytes_of(run: &[Entry]) -> usize {
    run.iter().map(Entry::stored_bytes).sum()
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;
    use bytesize::ByteSize;
    use futures::future::join;
    use geminga_bookie::AddClass;
    use geminga_bookie::testing::{AdmitAll, start_one};
    use geminga_coord::Metadata;
    use geminga_coord::simulated::Simulated;
    use geminga_shard::{Budget, ShardId, Slot, sim};

    use super::*;
    use crate::repair::Config;
    use crate::{Extent, Quorum, Totals};

    /// A closed ledger of two entries, of which only the first exists.
    async fn ledger_with_a_lost_entry(ledgers: &Ledgers, metadata: &Metadata) -> LedgerId {
        let ledger = ledgers.allocate(Slot(0), None).await.unwrap();
        let draft = ledgers.draft(ledger, "log", Quorum::SINGLE).unwrap();
        let created = metadata.settle(draft.txn()).await.unwrap().unwrap();
        let mut writer = draft.open(created, AddClass::Data, Totals::default()).await;
        writer.add(Bytes::from_static(b"kept"), 1, 0).unwrap();
        let extent = poll_fn(|cx| writer.poll_confirmed(cx)).await.unwrap();
        let (mut record, revision) = ledgers.fetch(ledger).await.unwrap();
        record.state = State::Closed(Extent {
            entries: 2,
            ..extent
        });
        let closed = metadata.settle(record.replacing(ledger, revision)).await;
        assert!(closed.unwrap().is_some());
        ledger
    }

    #[test]
    fn a_lost_entry_is_complained_of_unless_its_ledger_was_trimmed_meanwhile() {
        sim::run(1, async {
            let metadata = Simulated::new().metadata();
            let bookie = start_one("/data", &metadata, Rc::new(AdmitAll)).await;
            let ledgers = Ledgers::new(metadata.clone(), bookie.clone(), ShardId(0), 1);
            // The first entry then takes a second to check.
            let throttle = Throttle::new(&Config {
                rate_bytes: ByteSize::kib(16),
                ..Config::default()
            });
            let pool = BufferPool::new(Budget::new(1 << 20));
            let keeper = Rc::new(Keeper::new(bookie, ledgers.clone(), pool, throttle));
            let check = |ledger| keeper.clone().work(ledger, Job::Check(Depth::Whole));

            let trimmed = ledger_with_a_lost_entry(&ledgers, &metadata).await;
            let trim = async {
                time::sleep(Duration::from_millis(500)).await;
                let deletion = Txn::new().delete(record::key(trimmed));
                metadata.settle(deletion).await.unwrap();
            };
            assert_eq!(join(check(trimmed), trim).await.0, Outcome::Later);
            assert_eq!(keeper.complained.get(), None);

            let damaged = ledger_with_a_lost_entry(&ledgers, &metadata).await;
            assert_eq!(check(damaged).await, Outcome::Doubted);
            let first = keeper.complained.get();
            assert!(first.is_some());
            check(damaged).await;
            assert_eq!(keeper.complained.get(), first);
            time::sleep(COMPLAINT_GAP).await;
            check(damaged).await;
            assert!(keeper.complained.get() > first);
        });
    }
}
