//! What the service needs of one member of a replicated store, and what members say of themselves.

use std::fmt;
use std::time::Duration;

use futures::future::LocalBoxFuture;

use crate::{Lease, LeaseId, Revision, Txn, Versioned};

/// Drawn with a member's directory, so a node that was emptied is another member. Never zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemberId(pub u64);

/// Drawn when a group forms. Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct GroupId(pub u64);

impl From<u64> for MemberId {
    fn from(id: u64) -> Self {
        Self(id)
    }
}

impl fmt::Display for MemberId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// One member's own view. It takes no quorum, and so may be out of date.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    pub id: MemberId,
    pub group: Option<GroupId>,
    pub state: State,
    pub term: u64,
    pub leader: Option<MemberId>,
    /// Indexes of the log.
    pub committed: u64,
    pub applied: u64,
    pub size_bytes: u64,
    pub members: Vec<Member>,
    /// For people, such as whom an empty node waits for. It may be empty.
    pub note: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// In no group yet.
    #[default]
    Waiting,
    Learner,
    Follower,
    Candidate,
    Leader,
    Removed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub id: MemberId,
    /// The `host:port` of its peer port.
    pub address: String,
    pub is_voter: bool,
    /// How far its log is known to match. Only a leader knows.
    pub matched: Option<u64>,
}

/// Names a write, so that it takes effect once however often it is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct WriteId {
    /// Drawn by each client when it starts.
    pub client: u128,
    pub sequence: u64,
    /// An index that a member had applied before the write was first sent, so every copy of it lies
    /// later in the log. A group that has forgotten no outcome after this one knows whether it is new.
    pub after: u64,
}

/// What goes through the log.
#[derive(Clone, Debug)]
pub enum Write {
    /// It is within the limits.
    Commit(Txn),
    /// The client draws the lease's id, so that a repeat names the same one.
    Grant(Lease),
    Revoke(LeaseId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Written {
    /// The revision means something only for a transaction. Revoking is always applied.
    Applied(Revision),
    /// For a grant, the id is taken.
    Rejected,
    /// Nothing was done now, and whether an earlier copy did anything is no longer known.
    Forgotten,
}

/// What changed after some revision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Changes {
    /// In order, with the whole of every revision up to `through`.
    pub keys: Vec<(Revision, String)>,
    pub through: Revision,
}

/// Why a member gave no result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Declined {
    /// The client asks the leader. A write may have entered the log all the same.
    #[error("this member is not the leader")]
    NotLeader,
    /// The client asks again, here or elsewhere.
    #[error("{0}")]
    Unavailable(String),
    /// Nothing was done, and asking again is useless.
    #[error("{0}")]
    Refused(String),
}

pub type Reply<'a, T> = LocalBoxFuture<'a, Result<T, Declined>>;

/// One member, on the executor that serves its connections. Only a leader gives results, and its
/// reads are linearizable. Any of the futures may be dropped, and none needs a time-out.
pub trait Replica {
    /// It is called often, and waits for nothing.
    fn report(&self) -> Report;

    /// As in the report. It is called for every response.
    fn applied(&self) -> u64 {
        self.report().applied
    }

    fn get(&self, key: String) -> Reply<'_, Option<Versioned>>;

    /// As [`Store::list`](crate::Store::list). It may stop after the row that takes the keys and
    /// values past [`PAGE_BYTES`](super::PAGE_BYTES).
    fn list(
        &self,
        prefix: String,
        from: String,
        limit: usize,
    ) -> Reply<'_, Vec<(String, Versioned)>>;

    /// The store's revision, read as a key would be. A new watch starts there.
    fn revision(&self) -> Reply<'_, Revision>;

    /// Waits until a revision above `after` has been applied here, and gives some or all of those.
    /// `None` if they are no longer all known. Any member may answer, leader or not.
    fn changes(&self, after: Revision) -> Reply<'_, Option<Changes>>;

    fn write(&self, id: WriteId, write: Write) -> Reply<'_, Written>;

    /// `false` if the lease has ended.
    fn renew(&self, lease: LeaseId) -> Reply<'_, bool>;

    /// Returns once the node at `address` votes. It is repeated across a change of leader, so
    /// finding that done already is success. It may take up to [`CHANGE_TIME_MAX`].
    fn add(&self, address: String) -> Reply<'_, ()>;

    /// Returns once `member` is none, also if it never was.
    fn remove(&self, member: MemberId) -> Reply<'_, ()>;
}

/// How long a client waits for a change of members, which includes copying the store.
pub const CHANGE_TIME_MAX: Duration = Duration::from_secs(600);
