//! Mending an ensemble: timing members out, replacing them, and trying them again.
//!
//! A replacement starts a fragment at the first entry that is not confirmed. A writer stores it at
//! once, and confirms nothing until it knows that it has. A recovery keeps it in memory: stored
//! early, it would send the next recovery to ask bookies that never had the entries.
//!
//! A change begins only while an entry is unconfirmed, so a drained writer has none under way.

use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures::FutureExt;
use geminga_bookie::{AddClass, BookieId, LedgerId, Unknown};
use geminga_coord::{Revision, Txn};
use geminga_shard::time::{self, Sleep};
use geminga_shard::{Task, planted, random, spawn};

use super::Replicas;
use super::member::Member;
use super::patience::Patience;
use crate::record::LedgerRecord;
use crate::{Event, LedgerError, Ledgers, chores, placement};

/// Time-outs count ticks and not time, so a pause of this process is not blamed on a bookie.
const TICKS_PER_TIMEOUT: u32 = 12;
const STALLED_TICKS_MAX: u32 = 3 * TICKS_PER_TIMEOUT;

/// Keeps a record to a few kilobytes. Beyond it a ledger is written as if there were no spare.
const FRAGMENTS_MAX: usize = 64;

#[derive(Default)]
pub(super) struct Upkeep {
    /// Runs while any member has entries to confirm.
    clock: Option<Sleep>,
    stalled_ticks: u32,
    is_loss_new: bool,
    last_loss: Option<LedgerError>,
    waker: Option<Waker>,
    pub patience: Patience,
}

pub(super) enum Change {
    None,
    Storing(Task<Result<(LedgerRecord, Revision), LedgerError>>),
    /// It may yet be stored, so nothing more is ever confirmed.
    Failed,
}

impl Upkeep {
    /// Has the next poll look for members to replace.
    pub fn new() -> Self {
        Self {
            is_loss_new: true,
            ..Self::default()
        }
    }

    pub fn start_clock(&mut self) {
        if self.clock.is_none() || self.is_loss_new {
            self.wake();
        }
    }

    pub fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }

    pub fn note_progress(&mut self) {
        self.stalled_ticks = 0;
    }

    pub fn note_loss(&mut self, error: LedgerError) {
        (self.is_loss_new, self.last_loss) = (true, Some(error));
    }

    fn poll_tick(&mut self, cx: &mut Context<'_>, period: Duration, wanted: bool) -> bool {
        let due = |clock: &mut Sleep| clock.poll_unpin(cx).is_ready();
        let ticked = self.clock.take_if(due).is_some();
        if wanted && self.clock.is_none() {
            _ = self.clock.insert(time::sleep(period)).poll_unpin(cx);
        }
        if !self
            .waker
            .as_ref()
            .is_some_and(|it| it.will_wake(cx.waker()))
        {
            self.waker = Some(cx.waker().clone());
        }
        ticked
    }
}

impl Replicas {
    /// Ready if it has done something, after which the members and this must be polled again.
    pub(super) fn poll_upkeep(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Change::Storing(task) = &mut self.change {
            match ready!(task.poll_unpin(cx)) {
                Ok((record, revision)) => {
                    self.ledgers.0.counters.count(Event::EnsembleChanged);
                    (self.change, self.revision) = (Change::None, revision);
                    self.adopt(record);
                }
                Err(error) => {
                    self.change = Change::Failed;
                    self.failure.get_or_insert(error);
                }
            }
            return Poll::Ready(());
        }
        let (Some(upkeep), None) = (&mut self.upkeep, &self.failure) else {
            return Poll::Pending;
        };
        let period = self.ledgers.0.config.add_timeout / TICKS_PER_TIMEOUT;
        let is_busy = !self.unconfirmed.is_empty();
        let is_owed = is_busy || self.members.iter().any(Member::owes_confirmation);
        let ticked = upkeep.poll_tick(cx, period, is_owed);
        // A writer that is always drained at the tick must still mend its ensemble.
        if !is_busy {
            upkeep.is_loss_new |= ticked && self.members.iter().any(Member::is_closed);
            if !ticked {
                return Poll::Pending;
            }
            self.reopen_closed();
            self.time_members_out();
            return Poll::Ready(());
        }
        if !(std::mem::take(&mut upkeep.is_loss_new) || ticked) {
            return Poll::Pending;
        }
        upkeep.stalled_ticks += u32::from(ticked);
        if ticked {
            self.time_members_out();
        }
        if !self.replace_failed() {
            self.give_up_if_hopeless();
            if ticked {
                self.reopen_closed();
            }
        }
        Poll::Ready(())
    }

    fn time_members_out(&mut self) {
        for position in 0..self.members.len() {
            if self.members[position].tick() > TICKS_PER_TIMEOUT {
                self.ledgers.0.counters.count(Event::MemberTimedOut);
                let why = format!("bookie {} is silent", self.members[position].bookie);
                self.lose(position, Unknown(why).into());
            }
        }
    }

    fn reopen_closed(&mut self) {
        for member in self.members.iter_mut().filter(|it| it.is_closed()) {
            member.open(&self.ledgers, self.ledger, self.class);
        }
    }

    fn give_up_if_hopeless(&mut self) {
        let Some(upkeep) = &self.upkeep else { return };
        let has_hope = |position: usize| !self.members[position].is_closed();
        let is_full = upkeep.last_loss == Some(LedgerError::NoSpace)
            && !self.record.quorum.is_writable(has_hope);
        if is_full || upkeep.stalled_ticks > STALLED_TICKS_MAX {
            let error = upkeep.last_loss.clone().unwrap_or(LedgerError::Bookies {
                ledger: self.ledger,
                reason: "its bookies confirm nothing".to_owned(),
            });
            self.failure.get_or_insert(error);
        }
    }

    /// Returns whether a change has begun.
    fn replace_failed(&mut self) -> bool {
        // Recovery holds up a whole topic, so it does not wait for a time-out.
        let is_open = |position: usize| self.members[position].is_open();
        let hurries = self.class == AddClass::Recovery && !self.record.quorum.is_writable(is_open);
        let failed = |&position: &usize| {
            let member = &self.members[position];
            member.is_closed() || !member.is_open() && (hurries || member.has_failed)
        };
        let mut failed = (0..self.members.len()).filter(failed).peekable();
        let is_capped =
            self.class != AddClass::Recovery && self.record.fragments.len() >= FRAGMENTS_MAX;
        if failed.peek().is_none() || is_capped {
            return false;
        }
        let mut candidates = self.ledgers.candidates();
        let mut ensemble: Vec<BookieId> = self.members.iter().map(|it| it.bookie).collect();
        let mut changed = false;
        for position in failed {
            if let Some(spare) = placement::spare(&candidates, &ensemble, position, random::below) {
                candidates.retain(|it| it.id != ensemble[position]);
                (ensemble[position], changed) = (spare, true);
            }
        }
        if !changed {
            self.ledgers.0.counters.count(Event::NoSpare);
            return false;
        }
        // Once the change is stored they are refused admission, which would read as a fence.
        for (member, &bookie) in self.members.iter_mut().zip(&ensemble) {
            if member.bookie != bookie {
                member.close();
            }
        }
        let mut record = self.record_with_doubts();
        let first_entry = match planted("fragment_starts_after_what_was_sent") {
            true => self.confirmed + self.unconfirmed.len() as u64,
            false => self.confirmed,
        };
        record.start_fragment(first_entry, ensemble);
        if self.class == AddClass::Recovery && !planted("recovery_stores_its_ensemble_early") {
            self.ledgers.0.counters.count(Event::ReplacedInRecovery);
            self.adopt(record);
        } else {
            // A fragment with no confirmed entry is overwritten, and its members may hold others.
            let unnamed = chores::give(&self.record.bookies() - &record.bookies(), self.ledger);
            let stored = store(
                self.ledgers.clone(),
                self.ledger,
                record,
                self.revision,
                unnamed,
            );
            self.change = Change::Storing(spawn(stored));
        }
        true
    }

    /// Forgets the votes of the members that `record` replaces, and opens their successors.
    fn adopt(&mut self, record: LedgerRecord) {
        let ensemble = &record.last_fragment().ensemble;
        for (member, &bookie) in self.members.iter_mut().zip(ensemble) {
            member.skipped_from = None;
            if member.bookie != bookie {
                let first = match planted("replaced_member_keeps_its_votes") {
                    true => member.stored_below,
                    false => self.confirmed,
                };
                *member = Member::new(bookie, first);
                member.open(&self.ledgers, self.ledger, self.class);
            }
        }
        self.record = record;
    }
}

/// Stores `record` together with `also`, unless a recovery has begun. Nobody else changes the
/// record of an open ledger.
async fn store(
    ledgers: Ledgers,
    ledger: LedgerId,
    record: LedgerRecord,
    mut revision: Revision,
    also: Txn,
) -> Result<(LedgerRecord, Revision), LedgerError> {
    if planted("ensemble_change_ignores_recovery") {
        revision = ledgers.fetch(ledger).await?.1;
    }
    let txn = record.replacing(ledger, revision).and(also);
    let applied = ledgers.0.metadata.settle(txn).await?;
    Ok((record, applied.ok_or(LedgerError::Fenced)?))
}
