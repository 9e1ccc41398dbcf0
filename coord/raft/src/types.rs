//! What openraft is told about our store: who its members are, and what goes through its log.

use std::fmt;
use std::time::Duration;

use geminga_coord::LeaseId;
use geminga_coord::served::{MemberId, Write, WriteId, Written};
use openraft::BasicNode;
use openraft::type_config::alias;

use crate::runtime::Runtime;
use crate::storage::{Machine, SnapshotData};

openraft::declare_raft_types!(
    pub(crate) Types:
        D = Command,
        R = Written,
        NodeId = MemberId,
        Node = BasicNode,
        AsyncRuntime = Runtime,
);

pub(crate) type Raft = openraft::Raft<Types, Machine>;
pub(crate) type Entry = alias::EntryOf<Types>;
pub(crate) type LogId = alias::LogIdOf<Types>;
pub(crate) type Vote = alias::VoteOf<Types>;
pub(crate) type Membership = alias::MembershipOf<Types>;
pub(crate) type SnapshotMeta = alias::SnapshotMetaOf<Types>;
pub(crate) type Snapshot = alias::SnapshotOf<Types, SnapshotData>;

/// An entry's index in the log is the revision of whatever it writes.
#[derive(Clone, Debug)]
pub(crate) enum Command {
    Write {
        id: WriteId,
        write: Write,
    },
    /// Ends those of the leases that exist. It is rejected unless it entered the log in `term`,
    /// since another leader may have renewed them in between.
    Expire {
        term: u64,
        leases: Vec<LeaseId>,
    },
    /// Notes how much of its time each lease has used up, for the next leader.
    Spend(Vec<(LeaseId, Duration)>),
}

/// openraft logs this, so it holds no values.
impl fmt::Display for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { id, .. } => write!(f, "write {} of {:x}", id.sequence, id.client),
            Self::Expire { leases, .. } => write!(f, "the end of {} leases", leases.len()),
            Self::Spend(spent) => write!(f, "the time of {} leases", spent.len()),
        }
    }
}
