//! Whether to wait for a member that lags, or to go on without it.
//!
//! When producers send all that a quorum can take, nothing holds them to the pace of the remaining
//! member, and the slowest of equal bookies falls ever further behind. Leaving it would cost a copy
//! just when there is no capacity for repair. So from half of the lag that is allowed, the writer
//! withholds confirmations, which slows the producers.
//!
//! A wait is a small multiple of the time that confirmations take anyway. While the others keep up
//! with ease that is next to nothing, so a frozen or sick member soon reaches the limit and is left.
//!
//! All the ledgers on a link see its backlog. Once slowed they take turns, each finds the quorum
//! idle and quick, and waits that are only a few times as long would not slow them at all. So
//! their waits are longer, for as long as the member is close behind.

use std::task::Context;
use std::time::Duration;

use futures::FutureExt;
use geminga_bookie::{AddClass, Unknown};
use geminga_shard::time::{self, Instant, Sleep};

use super::{Member, Replicas};
use crate::Event;

/// How many times the time to an ack quorum a ledger waits, if the backlog is all its own.
const LATENCIES_MAX: u32 = 4;
/// By how much that is stretched at most, for the ledgers that share a backlog. With equal bookies
/// and 16 topics flat out, twice was nearly enough to keep all three, and four times was enough.
const SHARERS_MAX: f64 = 4.0;
/// How many times the time to an ack quorum a member may take, and count as close behind. A
/// healthy one takes about ten times as long, to work off a whole lag limit.
const CLOSE_LATENCIES_MAX: u32 = 32;
const WAIT_MAX: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Patience {
    timed: Option<Burst>,
    last_sample: Option<Duration>,
    /// Of late, the longest time that an ack quorum took twice in a row, so not one hiccup.
    latency: Duration,
    /// The member's position, and the end of its time.
    wait: Option<(usize, Sleep)>,
}

/// The entries sent between two confirmations. After a wait they are a whole window, of which the
/// first alone would seem quick.
struct Burst {
    began: Instant,
    last: u64,
    is_over: bool,
}

impl Patience {
    pub fn is_waiting(&self) -> bool {
        self.wait.is_some()
    }

    pub fn note_sent(&mut self, entry: u64) {
        let burst = self.timed.get_or_insert_with(|| Burst {
            began: time::now(),
            last: entry,
            is_over: false,
        });
        if !burst.is_over {
            burst.last = entry;
        }
    }

    pub fn note_quorum(&mut self, entries: u64) {
        if let Some(burst) = &mut self.timed {
            burst.is_over = true;
        }
        if let Some(burst) = self.timed.take_if(|it| it.last < entries) {
            let sample = burst.began.elapsed();
            let repeated = sample.min(self.last_sample.replace(sample).unwrap_or(sample));
            self.latency = repeated.max(self.latency * 7 / 8);
        }
    }

    fn longest_wait(&self, member: &Member) -> Duration {
        let sharers = match member.delay() <= self.latency * CLOSE_LATENCIES_MAX {
            true => member.sharers().min(SHARERS_MAX),
            false => 1.0,
        };
        WAIT_MAX.min((self.latency * LATENCIES_MAX).mul_f64(sharers))
    }
}

impl Replicas {
    /// For a member that has just been sent an entry.
    pub(super) fn judge_lag(&mut self, position: usize) {
        let lag_max = self.ledgers.0.config.lag_bytes_max;
        if !self.lags_by(position, lag_max / 2) {
            return;
        }
        let member = &self.members[position];
        // Recovery holds up a whole topic, and what waits for a member pins the producers' memory.
        let is_worth_it = self.class != AddClass::Recovery
            && !member.has_failed
            && !self.ledgers.shuns(member.bookie)
            && self.lag_bytes(position) <= lag_max.saturating_mul(2);
        match &mut self.upkeep {
            Some(upkeep) if is_worth_it => {
                if !upkeep.patience.is_waiting() {
                    let longest = upkeep.patience.longest_wait(member);
                    upkeep.patience.wait = Some((position, time::sleep(longest)));
                    upkeep.wake();
                }
            }
            _ => self.leave_if_too_slow(position),
        }
    }

    /// Ends a wait once the member has caught up enough, or its time is over.
    pub(super) fn poll_patience(&mut self, cx: &mut Context<'_>) {
        let wait = self.upkeep.as_mut().and_then(|it| it.patience.wait.take());
        let Some((position, mut timer)) = wait else {
            return;
        };
        // Only a confirmation wakes this task to look at the backlog again.
        if !self.members[position].owes_confirmation()
            || self.lag_bytes(position) <= self.ledgers.0.config.lag_bytes_max / 2
        {
            return;
        }
        if timer.poll_unpin(cx).is_ready() {
            (0..self.members.len()).for_each(|position| self.leave_if_too_slow(position));
        } else if let Some(upkeep) = &mut self.upkeep {
            upkeep.patience.wait = Some((position, timer));
        }
    }

    fn leave_if_too_slow(&mut self, position: usize) {
        if self.lags_by(position, self.ledgers.0.config.lag_bytes_max) {
            self.ledgers.0.counters.count(Event::MemberTooSlow);
            let why = Unknown("it has fallen too far behind".to_owned());
            self.lose(position, why.into());
        }
    }

    /// A member that the quorum needs slows the writer by itself, whose caller bounds what it sends.
    fn lags_by(&self, position: usize, bytes: usize) -> bool {
        let others = |other: usize| other != position && self.members[other].is_open();
        self.members[position].backlog_bytes() > Some(bytes)
            && self.lag_bytes(position) > bytes
            && self.is_behind(position)
            && self.record.quorum.is_writable(others)
    }

    /// How much more waits for this member than for the fastest.
    fn lag_bytes(&self, position: usize) -> usize {
        let least = self.members.iter().filter_map(Member::backlog_bytes).min();
        let backlog = self.members[position].backlog_bytes();
        backlog.unwrap_or(0).saturating_sub(least.unwrap_or(0))
    }
}
