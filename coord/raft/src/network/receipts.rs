//! What each member has confirmed to this leader.
//!
//! One that later denies it was started on an old copy of its directory. openraft asserts that this
//! never happens, so such an answer is kept from it, and counts for no quorum.

use std::cell::RefCell;
use std::collections::BTreeMap;

use geminga_coord::served::MemberId;

use crate::types::{LogId, Vote};

#[derive(Default)]
pub(crate) struct Receipts(RefCell<BTreeMap<MemberId, Receipt>>);

struct Receipt {
    vote: Vote,
    last: Option<LogId>,
    is_denied: bool,
}

impl Receipts {
    pub(crate) fn is_denied(&self, member: MemberId, vote: Vote) -> bool {
        let receipts = self.0.borrow();
        let receipt = receipts.get(&member);
        receipt.is_some_and(|it| it.vote == vote && it.is_denied)
    }

    /// The last entry that `member` has confirmed to the leader with this vote.
    pub(super) fn last(&self, member: MemberId, vote: Vote) -> Option<LogId> {
        let receipts = self.0.borrow();
        receipts.get(&member).filter(|it| it.vote == vote)?.last
    }

    pub(super) fn confirm(&self, member: MemberId, vote: Vote, last: Option<LogId>) {
        let mut receipts = self.0.borrow_mut();
        receipts.retain(|_, receipt| receipt.vote >= vote);
        let is_later = |known: &Receipt| known.vote == vote && known.last <= last;
        if receipts.get(&member).is_none_or(is_later) {
            let is_denied = false;
            receipts.insert(
                member,
                Receipt {
                    vote,
                    last,
                    is_denied,
                },
            );
        }
    }

    pub(super) fn deny(&self, member: MemberId) {
        if let Some(receipt) = self.0.borrow_mut().get_mut(&member) {
            receipt.is_denied = true;
        }
    }
}
