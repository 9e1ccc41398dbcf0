//! Counts of the times that the client worked around a fault.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// A writer stored a new fragment.
    EnsembleChanged,
    /// A member had failed, and there was no spare.
    NoSpare,
    /// A member that had failed took adds again.
    MemberRejoined,
    MemberTimedOut,
    /// A member fell too far behind the others, and was sent no more.
    MemberTooSlow,
    SpeculativeRead,
    /// A reader found that the ledger's record had changed.
    ReaderFollowed,
    /// A recovery kept an entry beyond those that the bookies knew to be confirmed.
    WroteBack,
    /// A recovery replaced a member, to be stored when it closes the ledger.
    ReplacedInRecovery,
    /// A recovery found the end without an answer from the whole write set.
    EndedWithoutAll,
    /// A recovery found the end although a member of the write set had lost its data.
    EndedPastLostCopy,
    /// A recovery's write to the record lost to someone else's.
    RecoveryOvertaken,
    /// A bookie copied entries that it lacked or could not read.
    Refilled,
    /// A bookie took over the share of one that had gone.
    TookShareOver,
    /// A bookie deleted a ledger whose record did not name it, or was gone.
    DroppedSurplus,
    /// Repair recovered a ledger that its writer had left open.
    ClosedForRepair,
    LiftedLimbo,
}

impl Event {
    /// Every event, with the name that monitoring gives it.
    pub const NAMED: [(Self, &str); 17] = [
        (Self::EnsembleChanged, "ensemble_changed"),
        (Self::NoSpare, "no_spare"),
        (Self::MemberRejoined, "member_rejoined"),
        (Self::MemberTimedOut, "member_timed_out"),
        (Self::MemberTooSlow, "member_too_slow"),
        (Self::SpeculativeRead, "speculative_read"),
        (Self::ReaderFollowed, "reader_followed"),
        (Self::WroteBack, "wrote_back"),
        (Self::ReplacedInRecovery, "replaced_in_recovery"),
        (Self::EndedWithoutAll, "ended_without_all"),
        (Self::EndedPastLostCopy, "ended_past_lost_copy"),
        (Self::RecoveryOvertaken, "recovery_overtaken"),
        (Self::Refilled, "refilled"),
        (Self::TookShareOver, "took_share_over"),
        (Self::DroppedSurplus, "dropped_surplus"),
        (Self::ClosedForRepair, "closed_for_repair"),
        (Self::LiftedLimbo, "lifted_limbo"),
    ];
}

/// Clones share their counts.
#[derive(Clone, Debug, Default)]
pub struct Counters(Rc<RefCell<BTreeMap<Event, u64>>>);

impl Counters {
    pub(crate) fn count(&self, event: Event) {
        geminga_shard::witness(|| event);
        *self.0.borrow_mut().entry(event).or_default() += 1;
    }

    /// The events that have happened, and how often.
    pub fn snapshot(&self) -> BTreeMap<Event, u64> {
        self.0.borrow().clone()
    }
}
