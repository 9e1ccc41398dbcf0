//! Quorum arithmetic: who holds an entry, when it is confirmed, when a fence holds, and where a
//! recovered ledger ends. Members are positions in a fragment's ensemble.

/// How a ledger is replicated: each entry goes to `write` of the `ensemble`'s bookies, and is
/// confirmed once `ack` of them have it on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Quorum {
    ensemble: u8,
    write: u8,
    ack: u8,
}

/// What one member of an entry's write set told a recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vote {
    Found,
    Absent,
    /// Not found, by a bookie whose journal ended ambiguously.
    Suspect,
    /// Its bookie is known to have lost data: it is in limbo, or was wiped.
    Lost,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Keep,
    /// The ledger ends before this entry.
    End,
    Undecided,
}

impl Quorum {
    pub const SINGLE: Quorum = Quorum {
        ensemble: 1,
        write: 1,
        ack: 1,
    };

    /// `None` unless `ensemble >= write >= ack >= 1`.
    pub fn new(ensemble: u8, write: u8, ack: u8) -> Option<Self> {
        (ensemble >= write && write >= ack && ack >= 1).then_some(Self {
            ensemble,
            write,
            ack,
        })
    }

    /// Ensemble, write quorum and ack quorum.
    pub fn sizes(self) -> (u8, u8, u8) {
        (self.ensemble, self.write, self.ack)
    }

    pub(crate) fn members(self) -> usize {
        self.ensemble.into()
    }

    /// Whether `member` is in the write set of `entry`.
    pub fn holds(self, member: usize, entry: u64) -> bool {
        self.write_set(entry).any(|it| it == member)
    }

    /// The members that `entry` is sent to.
    pub fn write_set(self, entry: u64) -> impl Iterator<Item = usize> + Clone {
        let members = self.members();
        let first = (entry % members as u64) as usize;
        (first..members).chain(0..first).take(self.write.into())
    }

    /// How many entries, counted from 0 without a gap, have an ack quorum. `stored_below(member)`
    /// is the id below which that member has every entry that was meant for it on disk.
    pub(crate) fn confirmed_entries(self, stored_below: impl Fn(usize) -> u64) -> u64 {
        let stripes = self.members() as u64;
        let first_unconfirmed = |stripe: u64| {
            let bounds = self.write_set(stripe).map(&stored_below);
            let has_quorum = |bound: &u64| {
                bounds.clone().filter(|other| other >= bound).count() >= self.ack.into()
            };
            let bound = bounds.clone().filter(has_quorum).max().unwrap_or(0);
            bound + (stripe + stripes - bound % stripes) % stripes
        };
        (0..stripes).map(first_unconfirmed).min().unwrap_or(0)
    }

    /// Whether the members that are `live` can confirm every entry.
    pub(crate) fn is_writable(self, live: impl Fn(usize) -> bool) -> bool {
        (0..self.ensemble.into())
            .all(|stripe| self.write_set(stripe).filter(|&it| live(it)).count() >= self.ack.into())
    }

    /// Whether the members that are not `fenced` are too few to confirm any entry.
    pub(crate) fn is_fenced(self, fenced: impl Fn(usize) -> bool) -> bool {
        (0..self.ensemble.into()).all(|stripe| {
            self.write_set(stripe).filter(|&it| !fenced(it)).count() < self.ack.into()
        })
    }

    /// Decides an entry from the votes of its whole write set.
    pub(crate) fn verdict(self, votes: &[Vote]) -> Verdict {
        let count = |vote| votes.iter().filter(|&&it| it == vote).count();
        let absent = count(Vote::Absent);
        // Too few members are left to have formed an ack quorum.
        let never_confirmed = absent > (self.write - self.ack).into();
        // After a power cut every journal may end ambiguously, and recovery must still finish. So it
        // must beside lost copies, unless those alone could have been an ack quorum.
        let lost = count(Vote::Lost);
        let nobody_has_it =
            absent + count(Vote::Suspect) + lost == self.write.into() && lost < self.ack.into();
        if count(Vote::Found) > 0 {
            Verdict::Keep
        } else if never_confirmed || nobody_has_it {
            Verdict::End
        } else {
            Verdict::Undecided
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shapes() -> impl Iterator<Item = Quorum> {
        let sizes = || 0..=5;
        sizes()
            .flat_map(move |e| sizes().flat_map(move |w| sizes().map(move |a| (e, w, a))))
            .filter_map(|(e, w, a)| Quorum::new(e, w, a))
    }

    /// Every list of `length` digits below `base`.
    fn tuples(base: u64, length: u8) -> impl Iterator<Item = Vec<u64>> {
        let digits = move |n: u64| (0..length).map(move |at| n / base.pow(at.into()) % base);
        (0..base.pow(length.into())).map(move |n| digits(n).collect())
    }

    #[test]
    fn only_ordered_sizes_make_a_quorum() {
        assert_eq!(shapes().count(), 35);
        let striped = Quorum::new(5, 3, 2).unwrap();
        assert_eq!(striped.write_set(9).collect::<Vec<_>>(), [4, 0, 1]);
    }

    #[test]
    fn confirmation_agrees_with_counting_copies_entry_by_entry() {
        for quorum in shapes() {
            for stored in tuples(7, quorum.ensemble) {
                let copies = |entry| {
                    quorum
                        .write_set(entry)
                        .filter(|&m| entry < stored[m])
                        .count()
                };
                let counted = (0..).find(|&entry| copies(entry) < quorum.ack.into());
                let computed = quorum.confirmed_entries(|member| stored[member]);
                assert_eq!(Some(computed), counted, "{quorum:?} {stored:?}");
            }
        }
    }

    #[test]
    fn a_fence_needs_every_write_set() {
        let striped = Quorum::new(5, 3, 2).unwrap();
        assert!(!striped.is_fenced(|member| member < 3));
        for quorum in shapes() {
            for fenced in tuples(2, quorum.ensemble) {
                let replies = fenced.iter().sum::<u64>() as u8;
                let holds = quorum.is_fenced(|member| fenced[member] == 1);
                assert!(holds || replies <= quorum.ensemble - quorum.ack);
                assert!(!holds || replies > quorum.write - quorum.ack);
                assert!(!holds || !quorum.is_writable(|member| fenced[member] == 0));
            }
        }
    }

    /// A confirmed entry has `ack` holders. None says Absent, and at most `ack - 1` are damaged,
    /// unless more are known to be.
    #[test]
    fn no_vote_ends_a_ledger_before_a_confirmed_entry() {
        let kinds = [
            Vote::Found,
            Vote::Absent,
            Vote::Suspect,
            Vote::Lost,
            Vote::Unknown,
        ];
        for quorum in shapes() {
            for digits in tuples(5, quorum.write) {
                let votes: Vec<_> = digits.iter().map(|&at| kinds[at as usize]).collect();
                let count = |vote| votes.iter().filter(|&&it| it == vote).count() as u8;
                let lost = count(Vote::Lost);
                let damaged = (lost + count(Vote::Suspect)).min(quorum.ack - 1).max(lost);
                let may_hold = count(Vote::Found) + count(Vote::Unknown) + damaged;
                let expected = match (count(Vote::Found), may_hold >= quorum.ack) {
                    (1.., _) => Verdict::Keep,
                    (0, true) => Verdict::Undecided,
                    (0, false) => Verdict::End,
                };
                assert_eq!(quorum.verdict(&votes), expected, "{quorum:?} {votes:?}");
            }
        }
    }

    #[test]
    fn a_lone_suspect_bookie_lets_recovery_finish() {
        assert_eq!(Quorum::SINGLE.verdict(&[Vote::Suspect]), Verdict::End);
        assert_eq!(Quorum::SINGLE.verdict(&[Vote::Unknown]), Verdict::Undecided);
    }
}
