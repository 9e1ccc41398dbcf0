//! The failures that a quorum survives, whichever bookies they strike and wherever placement has
//! put a ledger. It follows from the protocol, and is not measured.

use std::collections::BTreeMap;
use std::fmt;

use geminga_ledger_client::{Quorum, copies_in_racks};
use serde::Serialize;

/// What fails as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Domain {
    Bookies,
    Racks,
}

impl fmt::Display for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bookies => "bookies",
            Self::Racks => "racks",
        })
    }
}

/// The writable bookies of each domain, the largest first.
#[derive(Debug, Serialize)]
pub struct Layout(Vec<usize>);

/// Each is a number of domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Tolerance {
    /// With no acknowledged message lost.
    pub destroyed: u8,
    /// With publishing going on, as long as each topic's broker lives.
    pub down_if_broker_lives: u8,
    /// The same, also if another broker must take a topic over.
    pub down: u8,
    /// With no receipt waiting for a time-out or a replacement.
    pub slow: u8,
}

impl Layout {
    /// Bookies that name no rack are in one together, as they are to placement.
    pub fn new<'a>(domain: Domain, racks: impl Iterator<Item = Option<&'a str>>) -> Self {
        let mut sizes = BTreeMap::<_, usize>::new();
        for (index, rack) in racks.enumerate() {
            let apart = (domain == Domain::Bookies).then_some(index);
            *sizes.entry((apart, rack)).or_default() += 1;
        }
        let mut sizes: Vec<_> = sizes.into_values().collect();
        sizes.sort_unstable_by(|a, b| b.cmp(a));
        Self(sizes)
    }

    pub fn domains(&self) -> usize {
        self.0.len()
    }

    pub fn bookies(&self) -> usize {
        self.0.iter().sum()
    }

    pub fn tolerance(&self, quorum: Quorum) -> Tolerance {
        let (ensemble, write, ack) = quorum.sizes();
        let (needless, ack) = (usize::from(write - ack), usize::from(ack));
        // Of one entry's write set.
        let struck = |failed| copies_in_racks(quorum, &self.0, failed);
        // Spares from any rack take the places of dead members, until there are none left.
        let unreplaced = |failed: usize| {
            let live: usize = self.0[failed..].iter().sum();
            usize::from(ensemble).saturating_sub(live)
        };
        let most = |bears: &dyn Fn(usize) -> bool| {
            let borne = (1..=self.0.len()).take_while(|&failed| bears(failed));
            u8::try_from(borne.count()).unwrap_or(u8::MAX)
        };
        // An acknowledged entry may have only its ack quorum. A takeover has the same limit, since
        // that many members that it cannot fence could go on confirming for the old broker.
        let destroyed = most(&|failed| struck(failed) < ack);
        let writing = most(&|failed| struck(failed).min(unreplaced(failed)) <= needless);
        Tolerance {
            destroyed,
            down_if_broker_lives: writing,
            down: writing.min(destroyed),
            slow: most(&|failed| struck(failed) <= needless),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `racks` has a letter for each bookie.
    fn tolerance(domain: Domain, racks: &str, quorum: &str) -> [u8; 4] {
        let racks = racks.matches(char::is_alphabetic).map(Some);
        let it = Layout::new(domain, racks).tolerance(quorum.parse().unwrap());
        [it.destroyed, it.down_if_broker_lives, it.down, it.slow]
    }

    #[test]
    fn writing_needs_a_quorum_or_spares_and_a_takeover_needs_a_fence() {
        for (bookies, quorum, expected) in [
            ("aaa", "3/3/2", [1, 1, 1, 1]),
            ("aa", "2/2/2", [1, 0, 0, 0]),
            ("aaa", "2/2/2", [1, 1, 1, 0]),
            ("aaa", "3/2/2", [1, 0, 0, 0]),
            ("aaa", "3/3/3", [2, 0, 0, 0]),
            ("aaaa", "3/3/3", [2, 1, 1, 0]),
            ("aaa", "3/3/1", [0, 2, 0, 2]),
            ("aaa", "1/1/1", [0, 2, 0, 0]),
            ("aaaaa", "3/3/2", [1, 3, 1, 1]),
            ("aaaaa", "5/3/2", [1, 1, 1, 1]),
            ("aaaaa", "5/5/3", [2, 2, 2, 2]),
        ] {
            let found = tolerance(Domain::Bookies, bookies, quorum);
            assert_eq!(found, expected, "{quorum} on {bookies}");
        }
    }

    #[test]
    fn a_rack_may_go_only_if_no_write_set_can_lean_on_it() {
        for (racks, quorum, expected) in [
            ("abc", "3/3/2", [1, 1, 1, 1]),
            ("aaa", "3/3/2", [0, 0, 0, 0]),
            ("aabb", "3/3/2", [0, 1, 0, 0]),
            ("aabb", "2/2/2", [1, 1, 1, 0]),
            ("aaab", "2/2/2", [1, 0, 0, 0]),
            ("aabbcc", "3/3/2", [1, 2, 1, 1]),
            // A wider ensemble comes round to a rack again, perhaps at once.
            ("aabbcc", "4/3/2", [0, 1, 0, 0]),
        ] {
            let found = tolerance(Domain::Racks, racks, quorum);
            assert_eq!(found, expected, "{quorum} on {racks}");
        }
    }
}
