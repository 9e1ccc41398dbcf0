//! How a bookie differs from a ledger's record, and what all their differences call for. Nothing
//! here waits.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use geminga_bookie::{BookieId, EntryId, Held};
use geminga_shard::planted;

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
        if holders.is_empty() {
            // Recovery would count the entries before the last fragment, which nobody has any more.
            let needs_change = record.fragments.len() > 1 || absent >= ack.into();
            let mended = self.gathered(holders).filter(|_| needs_change);
            return Some((Fate::Emptied, mended));
        }
        let has_moved = self.has_unnamed() && !planted("a_restore_trusts_the_last_ensemble");
        (has_moved || absent >= ack.into()).then(|| (Fate::Gathered, self.gathered(holders)))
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
            // A minority may only have been replaced, or have lost it.
            let denied = sharers.iter().filter(|it| self.is_short(it)).count();
            return Some(
                match denied == sharers.len() || 2 * short.len() > sharers.len() {
                    true => (Fate::Gone, None),
                    false => (Fate::Unreachable, None),
                },
            );
        }
        // A bookie that was down when it was deleted has only some of its stripes.
        let is_denied = |fragment: &Fragment, at: usize| {
            self.differences.get(&fragment.ensemble[at]) == Some(&Difference::Lacking)
        };
        if !short.is_empty() && !self.has_unnamed() && self.has_write_set(entries, is_denied) {
            return Some((Fate::Gone, None));
        }
        let has_changed = !short.is_empty() || sure.iter().any(|it| !self.has_reported(it));
        let is_whole = |it: &BookieId| self.has_reported(it) && !self.is_short(it);
        let is_unsure = |fragment: &Fragment, at: usize| {
            fragment.doubtful.contains_key(&(at as u8)) || !is_whole(&fragment.ensemble[at])
        };
        if (has_changed || self.has_unnamed()) && self.has_write_set(entries, is_unsure) {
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

    /// Whether some entry's write set has only members that are so, by fragment and position.
    fn has_write_set(&self, entries: u64, is_so: impl Fn(&Fragment, usize) -> bool) -> bool {
        let quorum = self.record.quorum;
        self.record.fragments.iter().any(|fragment| {
            let end = self.record.fragment_end(fragment.first_entry).min(entries);
            let mut stripes = (fragment.first_entry..end).take(quorum.members());
            stripes.any(|entry| quorum.write_set(entry).all(|at| is_so(fragment, at)))
        })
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

#[cfg(test)]
mod tests {
    use super::Difference::*;
    use super::*;
    use crate::Extent;

    fn record(quorum: &str, ensemble: &[u128], entries: Option<u64>) -> LedgerRecord {
        let closed = |entries| {
            let totals = Default::default();
            State::Closed(Extent { entries, totals })
        };
        let mut record = LedgerRecord {
            state: entries.map_or(State::Open, closed),
            quorum: quorum.to_owned().try_into().unwrap(),
            fragments: Vec::new(),
            owner: String::new(),
        };
        record.start_fragment(0, ensemble.iter().copied().map(BookieId).collect());
        record
    }

    fn held(first: u64, last: u64) -> Option<Held> {
        Some(Held {
            entries: vec![EntryId(first)..=EntryId(last)],
            last_confirmed: last.checked_sub(1).map(EntryId),
            bytes: 1,
        })
    }

    #[test]
    fn a_bookie_is_held_to_its_own_share() {
        let striped = record("3/2/2", &[1, 2, 3], Some(5));
        let single = record("3/2/2", &[1, 2, 3], Some(1));
        let mut open = record("2/2/2", &[1, 2], None);
        open.start_fragment(5, vec![BookieId(1), BookieId(3)]);
        let cases = [
            (Some(&striped), 3, held(1, 4), None),
            (Some(&striped), 1, held(0, 3), None),
            (Some(&striped), 2, held(0, 3), Some(Partial)),
            (Some(&striped), 2, None, Some(Lacking)),
            (Some(&striped), 4, held(1, 4), Some(Unnamed)),
            // Its last entry was never confirmed.
            (Some(&striped), 3, held(1, 5), None),
            (Some(&striped), 4, held(1, 7), Some(Beyond)),
            (Some(&single), 3, None, None),
            (Some(&open), 1, Some(Held::default()), None),
            (Some(&open), 2, held(0, 4), None),
            (Some(&open), 2, held(0, 9), Some(Unnamed)),
            (Some(&open), 3, None, Some(Lacking)),
            (None, 1, held(0, 0), Some(Unknown)),
            // A fence alone is nothing to keep.
            (None, 1, Some(Held::default()), None),
        ];
        for (case, (record, bookie, held, expected)) in cases.into_iter().enumerate() {
            let found = difference(record, BookieId(bookie), held.as_ref());
            assert_eq!(found, expected, "case {case}");
        }
    }

    /// The fate, and the members of the new record.
    fn plan(
        record: &LedgerRecord,
        reported: &[u128],
        differences: &[(u128, Difference)],
    ) -> Option<(Fate, Vec<u128>)> {
        let evidence = Evidence {
            record,
            roll: &Roll {
                reported: reported.iter().copied().map(BookieId).collect(),
                ..Roll::default()
            },
            differences: &differences
                .iter()
                .map(|it| (BookieId(it.0), it.1))
                .collect(),
        };
        let (fate, mended) = evidence.plan()?;
        let members = mended.iter().flat_map(LedgerRecord::bookies);
        Some((fate, members.map(|it| it.0).collect()))
    }

    #[test]
    fn a_closed_ledger_is_changed_only_as_far_as_it_must_be() {
        let closed = record("3/3/2", &[1, 2, 3], Some(9));
        let plan = |reported: &[u128], differences: &[_]| plan(&closed, reported, differences);
        assert_eq!(plan(&[1, 2, 3], &[]), None);
        assert_eq!(plan(&[1, 4], &[(4, Unnamed)]), None);
        let refilled = Some((Fate::Refilled, vec![1, 2, 3]));
        assert_eq!(plan(&[1, 2, 3], &[(1, Lacking), (2, Partial)]), refilled);
        // Those that may yet return stay in it.
        let moved = [(1, Lacking), (4, Unnamed)];
        assert_eq!(plan(&[1, 4], &moved), Some((Fate::Gathered, vec![2, 3, 4])));
        let denials = [(1, Lacking), (2, Lacking)];
        assert_eq!(plan(&[1, 2], &denials), Some((Fate::Gone, vec![])));
        assert_eq!(plan(&[1], &denials[..1]), Some((Fate::Unreachable, vec![])));
        assert_eq!(plan(&[4], &[]), Some((Fate::Unreachable, vec![])));
    }

    #[test]
    fn a_striped_ledger_that_one_bookie_failed_to_delete_is_gone() {
        let striped = record("3/2/2", &[1, 2, 3], Some(9));
        let gone = plan(&striped, &[1, 2, 3], &[(1, Lacking), (2, Lacking)]);
        assert_eq!(gone, Some((Fate::Gone, vec![])));
    }

    #[test]
    fn a_member_that_was_in_doubt_proves_no_deletion() {
        let mut closed = record("3/3/2", &[1, 2, 3], Some(9));
        closed.fragments[0].doubtful.insert(0, 0);
        assert_eq!(plan(&closed, &[1, 2, 3], &[(1, Lacking)]), None);
        let alone = plan(&closed, &[1], &[(1, Lacking)]);
        assert_eq!(alone, Some((Fate::Unreachable, vec![])));
    }

    #[test]
    fn an_unclosed_ledger_is_left_to_recovery_while_that_is_safe() {
        let open = record("3/3/2", &[1, 2, 3], None);
        assert_eq!(plan(&open, &[1, 2], &[]), None);
        let emptied = plan(&open, &[1, 2], &[(1, Lacking), (2, Lacking)]);
        assert_eq!(emptied, Some((Fate::Emptied, vec![])));
        let gathered = |members: &[u128]| Some((Fate::Gathered, members.to_vec()));
        assert_eq!(
            plan(&open, &[1, 2, 3, 4], &[(4, Unnamed)]),
            gathered(&[1, 2, 3, 4])
        );
        assert_eq!(plan(&open, &[1, 5, 6, 7], &[]), gathered(&[1, 5, 6]));
        assert_eq!(plan(&open, &[5], &[]), Some((Fate::Unreachable, vec![])));
    }
}
