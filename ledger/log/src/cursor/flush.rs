//! Writing acks to the log's cursor ledger, in rounds, and replacing that ledger.
//!
//! A round takes the changes of all cursors and makes them durable together. To replace the ledger,
//! a round lists a new one as the next, fills it with a snapshot, and only then swaps the two and
//! deletes the old one.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Waker};
use std::time::Duration;

use geminga_bookie::AddClass;
use geminga_coord::Txn;
use geminga_ledger_client::{Totals, Writer};
use geminga_shard::time::{self, Instant};
use geminga_shard::{planted, spawn};

use super::acks::Acks;
use super::record::{self, CursorId};
use super::{Cursors, State, store};
use crate::LogError;
use crate::log::Shared;

/// A tiny entry still costs a disk read when it is replayed, so it counts as this much.
const ENTRY_WEIGHT_MIN: u64 = 1 << 10;

/// With acks waiting in more logs than this, each waits longer in proportion, so that a shard's
/// rounds cost no more than those of this many.
const PROMPT_LOGS_MAX: u64 = 1000;

/// What this owner knows about the cursor ledger.
#[derive(Default)]
pub(super) struct CursorLedger {
    /// `None` if there is no ledger, if an earlier owner wrote it, and during a round.
    pub writer: Option<Box<Writer>>,
    /// When this owner opened or replayed it.
    since: Option<Instant>,
    snapshot_weight: u64,
    changes_weight: u64,
}

impl CursorLedger {
    /// An earlier owner's ledger, in which snapshot and changes cannot be told apart.
    pub fn inherited() -> Self {
        Self {
            since: Some(time::now()),
            changes_weight: 1,
            ..Self::default()
        }
    }

    /// Waiting for this keeps the cost of snapshots below the cost of the changes.
    fn is_mostly_changes(&self) -> bool {
        self.changes_weight > self.snapshot_weight
    }
}

/// What one round writes.
struct Round {
    number: u64,
    changes: Vec<(CursorId, Acks)>,
    /// Each cursor's first unacknowledged offset once the round is durable.
    positions: Vec<(Rc<RefCell<State>>, u64)>,
}

impl Cursors {
    fn begin_round(&self, snapshot: bool) -> Round {
        self.hurried.set(false);
        self.rounds_begun.set(self.rounds_begun.get() + 1);
        let (mut changes, mut positions) = (Vec::new(), Vec::new());
        for cursor in self.changed.take() {
            let mut state = cursor.borrow_mut();
            let first_unacked = state.acks.first_unacked();
            if let (Some(mut unwritten), Some(id), false) =
                (state.unwritten.take(), state.id, snapshot)
            {
                unwritten.first_unacked = first_unacked;
                unwritten.compress();
                changes.push((id, unwritten));
            }
            positions.push((cursor.clone(), first_unacked));
        }
        if snapshot {
            for cursor in self.by_name.borrow().values() {
                let mut state = cursor.borrow_mut();
                let id = state.id.filter(|_| !state.folded);
                changes.extend(id.map(|id| (id, state.acks.snapshot())));
            }
        }
        Round {
            number: self.rounds_begun.get(),
            changes,
            positions,
        }
    }

    fn end_round(&self, round: Round) {
        for (cursor, first_unacked) in round.positions {
            cursor.borrow_mut().durable_first_unacked = first_unacked;
        }
        self.rounds_durable.set(round.number);
        self.progressed.notify_all();
    }
}

pub(super) fn ensure_running(log: &Rc<Shared>) {
    if !log.cursors.flushing.replace(true) {
        drop(spawn(run_rounds(log.clone())));
    }
}

/// Replaces a cursor ledger that is at least this old, since its small entries keep old journal
/// segments alive. Also replaces one that waits for repair.
pub(crate) fn compact_at_age(log: &Rc<Shared>, age: Duration) {
    let mut ledger = log.cursors.ledger.borrow_mut();
    // Nothing else polls it between rounds, so a bookie's restart would go unnoticed.
    let idle = &mut Context::from_waker(Waker::noop());
    let has_failed = (ledger.writer.as_mut()).is_some_and(|it| it.poll_confirmed(idle).is_ready());
    let is_old = ledger.since.is_some_and(|since| since.elapsed() >= age);
    if ledger.is_mostly_changes() && is_old
        || has_failed
        || ledger.writer.as_ref().is_some_and(|it| it.is_degraded())
    {
        log.cursors.compact.set(true);
        log.cursors.hurry();
        ensure_running(log);
    }
}

/// Replaces a ledger that loading found to hold acks beyond the log's end. That must happen before
/// the first append, or a later load would apply them to new entries.
pub(crate) async fn store_corrections(log: &Shared) -> Result<(), LogError> {
    if log.cursors.compact.get() {
        replace_ledger(log).await?;
    }
    Ok(())
}

fn flush_delay(least_ms: u64, waiting_logs: u64) -> Duration {
    let stretched = least_ms.saturating_mul(waiting_logs) / PROMPT_LOGS_MAX;
    Duration::from_millis(least_ms.max(stretched))
}

async fn run_rounds(log: Rc<Shared>) {
    let (cursors, shard) = (&log.cursors, &log.shard);
    shard.flushing.update(|logs| logs + 1);
    while cursors.failure.borrow().is_none()
        && (cursors.compact.get() || !cursors.changed.borrow().is_empty())
    {
        let due = || cursors.hurried.get() || log.closing.get();
        let delay = flush_delay(shard.config.ack_flush_ms, shard.flushing.get());
        let _ = time::timeout(delay, cursors.due.wait_until(due)).await;
        if log.closing.get() && store::all_foldable(cursors) {
            break;
        }
        if let Err(error) = run_round(&log).await {
            log.fail(&error);
            cursors.fail(error);
        }
    }
    cursors.flushing.set(false);
    shard.flushing.update(|logs| logs - 1);
    if log.closing.get() {
        log.stirred.notify_all();
    }
}

async fn run_round(log: &Shared) -> Result<(), LogError> {
    let cursors = &log.cursors;
    let writer = {
        let mut ledger = cursors.ledger.borrow_mut();
        let changes_max = log.shard.config.cursor_changes_bytes.as_u64();
        let spent = ledger.is_mostly_changes() && ledger.changes_weight >= changes_max;
        ledger
            .writer
            .take()
            .filter(|_| !spent && !cursors.compact.get())
    };
    let Some(mut writer) = writer else {
        return Box::pin(replace_ledger(log)).await;
    };
    let mut round = cursors.begin_round(false);
    let weight = write(&mut writer, &mut round).await?;
    let mut ledger = cursors.ledger.borrow_mut();
    ledger.changes_weight += weight;
    ledger.writer = Some(writer);
    cursors.end_round(round);
    Ok(())
}

async fn replace_ledger(log: &Shared) -> Result<(), LogError> {
    let (cursors, ledgers) = (&log.cursors, &log.shard.ledgers);
    let mut owner = log.owner.lock().await;
    let mut head = owner.head();
    let (old, new) = (
        head.cursor_ledger,
        ledgers.allocate(head.slot(), None).await?,
    );
    match old {
        Some(_) => head.next_cursor_ledger = Some(new),
        // There is nothing to lose, so it needs no second step.
        None => head.cursor_ledger = Some(new),
    }
    let draft = ledgers.draft(new, &log.name, log.quorum.get())?;
    let created = log.commit(&mut owner, head, draft.txn(), &[]).await?;
    drop(owner);

    let mut writer = Box::new(
        draft
            .open(created, AddClass::Reserved, Totals::default())
            .await,
    );
    let mut round = cursors.begin_round(!planted("cursor_ledger_without_snapshot"));
    let snapshot_weight = write(&mut writer, &mut round).await?;
    if let Some(old) = old {
        let mut owner = log.owner.lock().await;
        let mut head = owner.head();
        head.cursor_ledger = head.next_cursor_ledger.take();
        log.commit(&mut owner, head, Txn::new(), &[old]).await?;
    }
    cursors.ledger.replace(CursorLedger {
        writer: Some(writer),
        since: Some(time::now()),
        snapshot_weight,
        changes_weight: 0,
    });
    cursors.compact.set(false);
    cursors.end_round(round);
    Ok(())
}

/// Keeps one entry in flight, which bounds the memory and paces a large snapshot.
async fn write(writer: &mut Writer, round: &mut Round) -> Result<u64, LogError> {
    let mut weight = 0;
    while let Some(payload) = record::take_entry(&mut round.changes) {
        weight += ENTRY_WEIGHT_MIN.max(payload.len() as u64);
        writer.add(payload, 0, time::wall_ms())?;
        poll_fn(|cx| writer.poll_confirmed(cx)).await?;
    }
    Ok(weight)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flush_delay_grows_only_beyond_a_thousand_logs() {
        let delays = [1, 1000, 10_000].map(|logs| flush_delay(200, logs).as_millis());
        assert_eq!(delays, [200, 200, 2000]);
    }
}
