//! What clients get from a member.

use std::fmt::Display;

use geminga_coord::served::{
    Changes, Declined, MemberId, Replica, Reply, Report, Write, WriteId, Written,
};
use geminga_coord::{LeaseId, Revision, Versioned};
use geminga_shard::{planted, time};
use openraft::errors::RaftError;
use openraft::{ReadPolicy, ServerState};

use super::Core;
use super::timing::RIVAL_MEMORY;
use crate::types::{Command, Types};

impl Core {
    /// Returns, with its term, once a quorum has answered a heartbeat sent after the call and all
    /// that was committed by then has been applied. No clock is trusted, so a leader that was paused
    /// or cut off gets no further. Calls that come while a heartbeat is out share the next.
    pub(super) async fn confirm_lead(&self) -> Result<u64, Declined> {
        self.check_group()?;
        if planted("reads_skip_their_round") {
            let (state, term) = self.look(|metrics| (metrics.state, metrics.current_term));
            let leads = state == ServerState::Leader;
            return leads.then_some(term).ok_or(Declined::NotLeader);
        }
        let read = self.raft.ensure_linearizable(ReadPolicy::ReadIndex).await;
        Ok(read.map_err(declined)?.committed_leader_id().term)
    }

    pub(super) async fn propose(&self, command: Command) -> Result<Written, Declined> {
        self.check_group()?;
        let began = time::now();
        let written = self.raft.client_write(command).await.map_err(declined)?;
        self.monitor.record_commit(began.elapsed());
        Ok(written.data)
    }

    fn check_group(&self) -> Result<(), Declined> {
        // Most likely it was emptied, and founded a group while its own was out of reach.
        let has_rival = self
            .rival_led_at
            .get()
            .is_some_and(|at| at.elapsed() < RIVAL_MEMORY);
        if has_rival && self.look(|metrics| self.is_sole_voter(metrics)) {
            return Err(Declined::Unavailable(self.describe().note));
        }
        // A lone founder leads a moment before its group has an id.
        self.caller.group().map(drop).ok_or(Declined::NotLeader)
    }
}

/// Whatever openraft refuses a client, this member is not a leader that can serve now.
fn declined<E>(error: RaftError<Types, E>) -> Declined {
    match error {
        RaftError::APIError(_) => Declined::NotLeader,
        RaftError::Fatal(fault) => unavailable(fault),
    }
}

fn unavailable(error: impl Display) -> Declined {
    Declined::Unavailable(error.to_string())
}

impl Replica for Core {
    fn report(&self) -> Report {
        self.describe()
    }

    fn applied(&self) -> u64 {
        self.storage.revision().0
    }

    fn get(&self, key: String) -> Reply<'_, Option<Versioned>> {
        Box::pin(async move {
            self.confirm_lead().await?;
            self.storage.get(key).await.map_err(unavailable)
        })
    }

    fn list(
        &self,
        prefix: String,
        from: String,
        limit: usize,
    ) -> Reply<'_, Vec<(String, Versioned)>> {
        Box::pin(async move {
            self.confirm_lead().await?;
            let rows = self.storage.list(prefix, from, limit).await;
            rows.map_err(unavailable)
        })
    }

    fn revision(&self) -> Reply<'_, Revision> {
        Box::pin(async move {
            self.confirm_lead().await?;
            Ok(self.storage.revision())
        })
    }

    fn changes(&self, after: Revision) -> Reply<'_, Option<Changes>> {
        Box::pin(async move {
            self.storage.applied_after(after).await;
            match self.storage.revision() > after {
                true => Ok(self.storage.changes(after)),
                false => Err(unavailable("this member has stopped")),
            }
        })
    }

    fn write(&self, id: WriteId, write: Write) -> Reply<'_, Written> {
        Box::pin(self.propose(Command::Write { id, write }))
    }

    fn renew(&self, lease: LeaseId) -> Reply<'_, bool> {
        Box::pin(self.renew_lease(lease))
    }

    fn add(&self, address: String) -> Reply<'_, ()> {
        Box::pin(self.add_member(address))
    }

    fn remove(&self, member: MemberId) -> Reply<'_, ()> {
        Box::pin(self.remove_member(member))
    }
}
