//! Returning space: closing old ledgers, and deleting those that nobody needs any more.

use std::time::Duration;

use geminga_coord::{TXN_OPERATIONS_MAX, Txn};
use geminga_shard::{planted, time};

use crate::chain::{Chain, bytes_between, link_key};
use crate::keep::Needs;
use crate::log::{Kind, Shared};
use crate::{Keep, Log, LogError, Offset, cursor, offload};

/// Deleting a ledger takes three writes, its archive a fourth, and the head takes one.
pub(crate) const LEDGERS_PER_TXN: usize = (TXN_OPERATIONS_MAX - 1) / 4;

/// How many ledgers at the front of `chain` may go now, up to `limit`.
fn expendable(chain: &Chain, needs: Needs, limit: usize) -> usize {
    let may_go = |&index: &usize| {
        let expiry_ms = needs.expiry_ms(chain, index);
        expiry_ms.is_some_and(|expiry_ms| expiry_ms <= time::wall_ms())
    };
    (0..limit).take_while(may_go).count()
}

/// The wall time from which a log that is closing, with every ack durable, could free something.
pub(crate) fn leave_behind(log: &Shared) -> Option<u64> {
    let mut keep = log.keep.get();
    keep.readers_from = None;
    // A pin follows new entries, and may have moved since it was given. One more opening will tell.
    keep.pinned_from.take_if(|_| log.end() > log.end_at_opening);
    let needs = Needs::new(log.cursors.first_unacked(), keep, &log.shard.config).of(log);
    let chain = log.chain.borrow();
    let kept = chain.start_of(expendable(&chain, needs, usize::MAX));
    (log.shard.waste).leave_behind(bytes_between(chain.start(), kept));
    needs.expiry_ms(&chain, 0)
}

impl Log {
    /// [`Log::maintain_with`], for a log that only its cursors and these readers hold.
    pub async fn maintain(&self, readers_from: Option<Offset>) -> Result<(), LogError> {
        let keep = Keep {
            readers_from,
            ..Keep::default()
        };
        self.maintain_with(keep).await
    }

    /// To be called about every second; it waits for nothing if there is nothing to do. Closes an
    /// old ledger, and deletes the closed ones that every durable cursor has durably passed and that
    /// `keep` does not hold. Without a durable cursor or retention, a ledger is kept for
    /// `unsubscribed_keep_seconds` after it closes. An annex is not trimmed, nor is any log while
    /// [deletion is suspended](crate::Logs::suspends_deletion). Offloading is started,
    /// and never waited for.
    ///
    /// On a full disk it replaces the cursor ledger by a snapshot. A ledger that was open while the
    /// disk was full is closed as soon as it is consumed.
    pub async fn maintain_with(&self, mut keep: Keep) -> Result<(), LogError> {
        let (log, shard) = (&self.0, &self.0.shard);
        log.check_open()?;
        log.tail.tidy();
        log.meter.tick();
        // On a quiet log nothing else would clear away the wakers of readers that have gone.
        if log.reader_left.take() {
            log.extended.notify_all();
            if log.chain.borrow().archived_links() > 0 {
                log.stirred.notify_all();
            }
        }
        let age_max = Duration::from_secs(shard.config.rollover_seconds);
        match log.kind {
            Kind::Topic => log.keep.set(keep),
            Kind::Annex => return close_at_age(log, age_max).await,
            Kind::Volatile => return Ok(()),
        }
        let full = shard.is_full();
        keep.readers_from.take_if(|_| full);
        let needs = || Needs::new(log.cursors.durable_first_unacked(), keep, &shard.config).of(log);
        close_at_age(log, age_max.min(early_age(log, needs()))).await?;
        cursor::compact_at_age(log, if full { Duration::ZERO } else { age_max });
        if !shard.ledgers.suspends_deletion() {
            trim(log, needs).await?;
        }
        offload::start_if_due(log);
        Ok(())
    }

    /// Waits for the appends made so far and closes their ledger, so that later ones start another.
    pub async fn roll_over(&self) -> Result<(), LogError> {
        let log = &self.0;
        log.check_open()?;
        let next = log.appender.borrow().next();
        let confirmed = || log.end() >= next || log.check_failure().is_err();
        log.extended.wait_until(confirmed).await;
        close_at_age(log, Duration::ZERO).await
    }

    /// Deletes the closed ledgers that lie wholly below `offset` and that no durable cursor needs.
    pub async fn trim_below(&self, offset: Offset) -> Result<(), LogError> {
        let log = &self.0;
        log.check_open()?;
        let cursors_from = || Offset(log.cursors.durable_first_unacked().unwrap_or(u64::MAX));
        trim(log, || Needs::below(offset.min(cursors_from()))).await
    }
}

/// The age at which the open ledger should close for the sake of its consumed bytes.
fn early_age(log: &Shared, needs: Needs) -> Duration {
    let (shard, mut early) = (&log.shard, Duration::MAX);
    let age = log.appender.borrow().age();
    let dead = age.map_or(0, |age| needs.dead_bytes(&log.chain.borrow(), age));
    shard.waste.count(&log.waste, dead);
    if shard.waste.is_excessive(dead) {
        early = Duration::from_secs(shard.config.consumed_rollover_seconds);
    }
    let consumed = || (log.cursors.durable_first_unacked()).is_none_or(|from| from >= log.end());
    // The mover may have won back just enough to end the alarm, but not the need.
    match shard.last_full.get() {
        Some(last_full) if consumed() => early.min(last_full.elapsed()),
        _ => early,
    }
}

async fn close_at_age(log: &Shared, age: Duration) -> Result<(), LogError> {
    if log.appender.borrow_mut().seal_at_age(age) {
        let open_ledger = || log.chain.borrow().open_link().map(|link| link.ledger);
        let sealed = open_ledger();
        log.stirred.notify_all();
        let done = || open_ledger() != sealed || log.check_failure().is_err();
        log.stirred.wait_until(done).await;
    }
    log.check_failure()
}

async fn trim(log: &Shared, needs: impl Fn() -> Needs) -> Result<(), LogError> {
    let count = || expendable(&log.chain.borrow(), needs(), LEDGERS_PER_TXN);
    while count() > 0 {
        Box::pin(delete_some(log, &count)).await?;
    }
    Ok(())
}

async fn delete_some(log: &Shared, count: impl Fn() -> usize) -> Result<(), LogError> {
    let mut owner = log.owner.lock().await;
    log.check_open()?;
    // Decided again under the lock, which a cursor also holds while it is being created or reset.
    let count = count();
    if count == 0 {
        return Ok(());
    }
    let head = owner.head();
    // Before the commit, so that a read that finds a ledger gone also finds the start moved.
    let links: Vec<_> = log.chain.borrow_mut().links.drain(..count).collect();
    log.tail.drop_below(log.start());
    let (mut txn, mut doomed) = (Txn::new(), Vec::new());
    for link in &links {
        txn = txn.delete(link_key(head.id, link.ledger));
        doomed.extend(link.is_on_bookies().then_some(link.ledger));
        if let Some(archive) =
            (link.archive.as_ref()).filter(|_| !planted("trimming_forgets_objects"))
        {
            txn = txn.and(archive.deletion(head.id, link.ledger));
        }
    }
    log.commit(&mut owner, head, txn, &doomed).await?;
    log.isolation.forget_below(log.start());
    if links[0].archive.is_some() {
        offload::collect_soon(&log.shard);
    }
    Ok(())
}
