//! How a bookie differs from a ledger's record, and what all their differences call for. Nothing
//! here waits.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use geminga_bookie::{BookieId, EntryId, Held};

use super::{Difference, Fate, Roll};
use crate::{Fragment, LedgerRecord, Quorum, State};

/// For each fragment of a closed ledger in which `bookie` has entries: the first and the last.
fn shares(record: &LedgerRecord, entries: u64, bookie: BookieId) -> Vec<RangeInclusive<u64>> {
    let share = |fragment: &Fragment| {
        let position = fragment.ensemble.iter().position(|&it| it == bookie)?;
        let span = fragment.first_entry..record.fragment_end(fragment.first_entry).min(entries);
        let holds = |entry: &u64| record.quorum.holds(position, *entry);
        Some(span.clone().find(holds)?..=span.clone().rfind(holds)?)
    };
    record.fragments.iter().filter_map(share).collect()
}

pub(super) fn difference(
    record: Option<&LedgerRecord>,
    bookie: BookieId,
    held: Option<&Held>,
) -> Option<Difference> {
    let last_held = held.and_then(|it| it.entries.last()).map(|it| it.end().0);
    let Some(record) = record else {
        return last_held.map(|_| Difference::Unknown);
    };
    let is_named = record.bookies().contains(&bookie);
    let State::Closed(extent) = record.state else {
        let last = record.last_fragment();
        let has_joined = !last.ensemble.contains(&bookie) && last_held >= Some(last.first_entry);
        return match held {
            None => is_named.then_some(Difference::Lacking),
            Some(_) if has_joined || !is_named => last_held.map(|_| Difference::Unnamed),
            Some(_) => None,
        };
    };
    if held.is_some_and(|it| it.last_confirmed >= Some(EntryId(extent.entries))) {
        return Some(Difference::Beyond);
    }
    if !is_named {
        return last_held.map(|_| Difference::Unnamed);
    }
    let has = |&entry: &u64| {
        held.is_some_and(|it| it.entries.iter().any(|run| run.contains(&EntryId(entry))))
    };
    let shares = shares(record, extent.entries, bookie);
    match shares.iter().all(|it| has(it.start()) && has(it.end())) {
        true => None,
        false if last_held.is_none() => Some(Difference::Lacking),
        false => Some(Difference::Partial),
    }
}

/// All that is known of where one ledger lies.
pub(super) struct Evidence<'a> {
    pub record: &'a LedgerRecord,
    pub roll: &'a Roll,
    /// From the bookies that have reported in time.
    pub differences: &'a BTreeMap<BookieId, Difference>,
}

impl Evidence<'_> {
    /// What becomes of the ledger, and its new record if it needs one. `None` if the record will
    /// do as it is.
    pub fn plan(&self) -> Option<(Fate, Option<LedgerRecord>)> {
        match self.record.state {
            State::Closed(extent) => self.for_closed(extent.entries),
            State::Open | State::InRecovery => self.for_unclosed(),
        }
    }

    /// Recovery asks only the last ensemble. If the writer has left that since, or too many of it
    /// are missing, it would end the ledger early or never.
    fn for_unclosed(&self) -> Option<(Fate, Option<LedgerRecord>)> {
        let (record, (_, _, ack)) = (self.record, self.record.quorum.sizes());
        let named = record.bookies();
        let last = record.last_fragment().ensemble.iter();
        let absent = last.filter(|it| !self.has_reported(it)).count();
        let holders = self.holders(&named);
        if holders.is_empty() && !named.iter().any(|it| self.has_reported(it)) {
            return Some((Fate::Unreachable, None));
        }
        // Recovery would count the entries before the last fragment, which nobody has any more.
        let is_deleted = holders.is_empty() && record.fragments.len() > 1;
        (is_deleted || self.has_unnamed() || absent >= ack.into())
            .then(|| (Fate::Gathered, self.gathered(holders)))
    }

    fn for_closed(&self, entries: u64) -> Option<(Fate, Option<LedgerRecord>)> {
        let record = self.record;
        let mut sharers = record.bookies();
        sharers.retain(|&it| !shares(record, entries, it).is_empty());
        // A doubt, or a bookie that was lost already, explains a missing share.
        let sure = &(&sharers - &record.doubtful()) - &self.roll.lost;
        let mut short = sure.clone();
        short.retain(|it| self.is_short(it));
        let mut holders = self.holders(&sharers);
        if holders.is_empty() && !sharers.is_empty() {
            let denied = sharers.iter().filter(|it| self.is_short(it)).count();
            return Some(match !short.is_empty() || denied == sharers.len() {
                true => (Fate::Gone, None),
                false => (Fate::Unreachable, None),
            });
        }
        let has_changed = !short.is_empty() || sure.iter().any(|it| !self.has_reported(it));
        let is_whole = |it: &BookieId| self.has_reported(it) && !self.is_short(it);
        let is_covered = |fragment: &Fragment| {
            let end = record.fragment_end(fragment.first_entry).min(entries);
            let mut stripes = (fragment.first_entry..end).take(record.quorum.members());
            stripes.all(|entry| {
                let mut members = record.quorum.write_set(entry);
                members.any(|at| {
                    !fragment.doubtful.contains_key(&(at as u8)) && is_whole(&fragment.ensemble[at])
                })
            })
        };
        if (has_changed || self.has_unnamed()) && !record.fragments.iter().all(is_covered) {
            let (_, write, _) = record.quorum.sizes();
            if holders.len() < write.into() {
                holders.extend(sure.into_iter().filter(|it| !self.has_reported(it)));
            }
            return Some((Fate::Gathered, self.gathered(holders)));
        }
        if short.is_empty() {
            return None;
        }
        let mut doubted = record.clone();
        for fragment in &mut doubted.fragments {
            let members = (0..).zip(&fragment.ensemble);
            for (position, _) in members.filter(|(_, member)| short.contains(member)) {
                fragment.doubtful.insert(position, fragment.first_entry);
            }
        }
        Some((Fate::Refilled, Some(doubted)))
    }

    fn has_reported(&self, bookie: &BookieId) -> bool {
        self.roll.reported.contains(bookie)
    }

    fn is_short(&self, bookie: &BookieId) -> bool {
        let difference = self.differences.get(bookie);
        matches!(difference, Some(Difference::Lacking | Difference::Partial))
    }

    fn has_unnamed(&self) -> bool {
        (self.differences.values()).any(|&it| it == Difference::Unnamed)
    }

    /// Those that have any of the ledger, given those that should.
    fn holders(&self, expected: &BTreeSet<BookieId>) -> BTreeSet<BookieId> {
        let all = expected.iter().chain(self.differences.keys());
        all.filter(|it| self.has_reported(it))
            .filter(|it| self.differences.get(it) != Some(&Difference::Lacking))
            .copied()
            .collect()
    }

    /// The fragments that were begun after the backup cannot be told from the entries. So every
    /// entry is said to be on all of `members`, with an ack quorum of one: a reader tries each, and
    /// a recovery ends the ledger only where none has more. Repair then makes it true.
    fn gathered(&self, mut members: BTreeSet<BookieId>) -> Option<LedgerRecord> {
        let (_, write, _) = self.record.quorum.sizes();
        for &spare in &self.roll.reported {
            if members.len() < write.into() {
                members.insert(spare);
            }
        }
        let size = u8::try_from(members.len()).ok()?;
        let is_closed = matches!(self.record.state, State::Closed(_));
        Some(LedgerRecord {
            quorum: Quorum::new(size, size, 1)?,
            fragments: vec![Fragment {
                first_entry: 0,
                ensemble: members.into_iter().collect(),
                doubtful: (0..size).filter(|_| is_closed).map(|it| (it, 0)).collect(),
            }],
            ..self.record.clone()
        })
    }
}
