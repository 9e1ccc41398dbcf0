//! What a log is made of, for people who inspect it.

use crate::chain::bytes_between;
use crate::{LedgerId, Log};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// The ledgers of entries that are not trimmed, oldest first.
    pub ledgers: Vec<LedgerReport>,
    /// Holds the acknowledgements of all the log's cursors.
    pub cursor_ledger: Option<LedgerId>,
    /// The newest ledger of entries that the log has had, even if it is trimmed.
    pub last_ledger: Option<LedgerId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LedgerReport {
    pub ledger: LedgerId,
    /// Confirmed.
    pub entries: u64,
    /// Of payload.
    pub bytes: u64,
    /// `None` while it is open.
    pub closed_ms: Option<u64>,
    /// An object store has a verified copy.
    pub offloaded: bool,
    pub on_bookies: bool,
}

impl Log {
    /// A volatile log has no ledgers.
    pub fn report(&self) -> Report {
        let (chain, head) = (self.0.chain.borrow(), self.0.committed.get());
        let links = chain.links.iter().filter(|_| !self.is_volatile());
        let ledgers = links.enumerate().map(|(index, link)| {
            let end = chain.start_of(index + 1);
            LedgerReport {
                ledger: link.ledger,
                entries: end.offset - link.start.offset,
                bytes: bytes_between(link.start, end),
                closed_ms: link.closed_ms,
                offloaded: link.archive.is_some(),
                on_bookies: link.is_on_bookies(),
            }
        });
        Report {
            ledgers: ledgers.collect(),
            cursor_ledger: head.cursor_ledger,
            last_ledger: head.last_ledger,
        }
    }
}
