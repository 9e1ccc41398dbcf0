//! The add streams to a ledger's last ensemble, and how far they have together confirmed. Both the
//! writer and recovery's write-back send through this.
//!
//! Entries are kept until they are confirmed, so that a stream which opens late can be sent them.
//! A member that fails is replaced if there is a spare (`upkeep`). Otherwise the others go on while
//! every write set has an ack quorum, and it is tried again from time to time. The fragment then
//! lists it as doubtful, for repair.
//!
//! With only one bookie nothing can be mended, so no entry is kept and no timer is set.

mod member;
mod patience;
mod upkeep;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use geminga_bookie::{AddClass, AddError, Entry, LedgerId};
use geminga_coord::Revision;
use geminga_shard::{time, touch};

use self::member::{Member, News};
use self::upkeep::{Change, Upkeep};
use crate::record::LedgerRecord;
use crate::{Event, LedgerError, Ledgers, Status};

/// A member that is only slow to open would skip the start of the next ledger too.
const SKIPS_WAIT: Duration = Duration::from_secs(30);

pub(crate) struct Replicas {
    opened: time::Instant,
    pub ledgers: Ledgers,
    ledger: LedgerId,
    class: AddClass,
    record: LedgerRecord,
    revision: Revision,
    members: Vec<Member>,
    /// The number of entries reported as confirmed.
    confirmed: u64,
    /// Those after them, if there is `upkeep`.
    unconfirmed: VecDeque<Entry>,
    upkeep: Option<Box<Upkeep>>,
    change: Change,
    failure: Option<LedgerError>,
}

impl Replicas {
    /// The entries below `first` are confirmed already.
    pub async fn open(
        ledgers: &Ledgers,
        ledger: LedgerId,
        (record, revision): (LedgerRecord, Revision),
        class: AddClass,
        first: u64,
    ) -> Self {
        let ensemble = record.last_fragment().ensemble.iter();
        let mut replicas = Self {
            opened: time::now(),
            members: ensemble.map(|&it| Member::new(it, first)).collect(),
            upkeep: (ledgers.bookie_count() > 1).then(|| Box::new(Upkeep::new())),
            ledgers: ledgers.clone(),
            ledger,
            class,
            record,
            revision,
            confirmed: first,
            unconfirmed: VecDeque::new(),
            change: Change::None,
            failure: None,
        };
        for member in &mut replicas.members {
            member.open(ledgers, ledger, class);
        }
        // A stream that opens later misses what is confirmed meanwhile, and needs repair.
        let is_sole = replicas.upkeep.is_none();
        let opened = poll_fn(|cx| {
            replicas.poll_members(cx);
            let settled = |it: &Member| {
                it.is_open() || it.is_closed() || !is_sole && ledgers.shuns(it.bookie)
            };
            match replicas.members.iter().all(settled) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        });
        match is_sole {
            true => opened.await,
            false => _ = time::timeout(ledgers.0.config.grace, opened).await,
        }
        replicas
    }

    /// Sends `entry`, which follows the one sent before, to its write set.
    pub fn send(&mut self, entry: &Entry) -> Result<(), LedgerError> {
        self.check()?;
        touch(&self.members[..]);
        for position in self.record.quorum.write_set(entry.header.entry.0) {
            if let Err(error) = self.members[position].add(entry) {
                self.lose(position, error);
            } else if self.upkeep.is_some() {
                self.members[position].time_last();
                self.judge_lag(position);
            }
        }
        if let Some(upkeep) = &mut self.upkeep {
            upkeep.start_clock();
            upkeep.patience.note_sent(entry.header.entry.0);
            self.unconfirmed.push_back(entry.clone());
        }
        self.check()
    }

    /// The number of confirmed entries, whenever it has grown.
    pub fn poll_confirmed(&mut self, cx: &mut Context<'_>) -> Poll<Result<u64, LedgerError>> {
        self.poll_members(cx);
        self.poll_patience(cx);
        while self.upkeep.is_some() && self.poll_upkeep(cx).is_ready() {
            self.poll_members(cx);
        }
        if matches!(self.change, Change::None) {
            let stored_below = |position: usize| self.members[position].stored_below;
            let confirmed = self.record.quorum.confirmed_entries(stored_below);
            if confirmed > self.confirmed {
                if let Some(upkeep) = &mut self.upkeep {
                    upkeep.note_progress();
                    upkeep.patience.note_quorum(confirmed);
                    if upkeep.patience.is_waiting() && self.failure.is_none() {
                        return Poll::Pending;
                    }
                    self.unconfirmed
                        .drain(..(confirmed - self.confirmed) as usize);
                }
                self.confirmed = confirmed;
                return Poll::Ready(Ok(confirmed));
            }
        }
        self.check()?;
        Poll::Pending
    }

    /// The record as it should be closed, and the revision that it replaces.
    pub fn finish(mut self) -> (LedgerRecord, Revision) {
        self.poll_members(&mut Context::from_waker(Waker::noop()));
        (self.record_with_doubts(), self.revision)
    }

    pub fn is_degraded(&self) -> bool {
        if self.upkeep.is_none() {
            return false;
        }
        let mut fit = self.ledgers.candidates();
        fit.retain(|it| it.status == Status::Writable);
        let is_flawed = |member: &Member| {
            member.has_failed
                || member.skipped_from.is_some() && self.opened.elapsed() >= SKIPS_WAIT
                || fit.iter().all(|it| it.id != member.bookie)
        };
        fit.len() >= self.members.len()
            && (self.record.fragments.len() > 1 || self.members.iter().any(is_flawed))
    }

    fn record_with_doubts(&self) -> LedgerRecord {
        let mut record = self.record.clone();
        let doubtful = &mut record.last_fragment_mut().doubtful;
        for (position, member) in self.members.iter().enumerate() {
            let behind = self.is_behind(position).then_some(member.stored_below);
            if let Some(first) = member.skipped_from.or(behind) {
                doubtful.entry(position as u8).or_insert(first);
            }
        }
        record
    }

    /// Whether an entry that is meant for the member was confirmed without it.
    fn is_behind(&self, position: usize) -> bool {
        let lacked = self.members[position].stored_below..self.confirmed;
        let quorum = self.record.quorum;
        (lacked.take(quorum.members())).any(|entry| quorum.holds(position, entry))
    }

    fn poll_members(&mut self, cx: &mut Context<'_>) {
        touch(&self.members[..]);
        for position in 0..self.members.len() {
            while let Poll::Ready(news) = self.members[position].poll(cx) {
                let outcome = match news {
                    News::Opened => self.catch_up(position),
                    News::Failed(error) => Err(error),
                };
                if let Err(error) = outcome {
                    self.lose(position, error);
                }
            }
        }
    }

    /// Sends a stream that has just opened its share of what is not confirmed.
    fn catch_up(&mut self, position: usize) -> Result<(), AddError> {
        let is_behind = self.is_behind(position);
        let member = &mut self.members[position];
        if member.has_failed {
            self.ledgers.0.counters.count(Event::MemberRejoined);
        }
        if is_behind {
            member.skipped_from.get_or_insert(member.stored_below);
        }
        member.stored_below = member.stored_below.max(self.confirmed);
        for entry in &self.unconfirmed {
            let id = entry.header.entry.0;
            if id >= member.stored_below && self.record.quorum.holds(position, id) {
                member.add(entry)?;
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<(), LedgerError> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    fn lose(&mut self, position: usize, error: AddError) {
        let member = &mut self.members[position];
        let (bookie, is_news) = (member.bookie, !member.has_failed);
        member.close();
        let error = explain(self.ledger, error);
        match &mut self.upkeep {
            Some(upkeep) if error != LedgerError::Fenced => {
                if is_news {
                    tracing::warn!(%bookie, %error, "a member of an ensemble has failed");
                }
                self.ledgers.shun(bookie);
                upkeep.note_loss(error);
            }
            _ => _ = self.failure.get_or_insert(error),
        }
    }
}

fn explain(ledger: LedgerId, error: AddError) -> LedgerError {
    match error {
        AddError::Fenced | AddError::NotAdmitted | AddError::Deleted => LedgerError::Fenced,
        AddError::NoSpace => LedgerError::NoSpace,
        other => LedgerError::Bookies {
            ledger,
            reason: other.to_string(),
        },
    }
}
