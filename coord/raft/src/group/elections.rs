//! The two changes of leader that need not wait for openraft's timer: a leader that is known to be
//! gone, and one that is about to go.

use std::time::Duration;

use geminga_coord::served::MemberId;
use geminga_shard::planted;
use geminga_shard::time::{self, Instant};
use openraft::raft::{TransferLeaderRequest, VoteRequest};
use openraft::{RaftMetrics, ServerState};

use super::Core;
use super::timing::{GLANCE, LOYALTY, SILENCE_MAX};
use crate::types::{Types, Vote};

/// For the other followers to notice the loss too. Until they do, they refuse their votes.
const FIRST_BID_AFTER: Duration = Duration::from_millis(20);

/// Between the bids of two followers.
const TURN: Duration = Duration::from_millis(100);

const HAND_OVER_TIME_MAX: Duration = Duration::from_secs(1);

impl Core {
    pub(super) async fn replace_lost_leaders(&self) {
        if self.look(|metrics| self.is_sole_voter(metrics)) {
            let _ = self.raft.trigger().elect(false).await;
        }
        loop {
            match self.lost_leader() {
                Some(lost) => self.succeed(lost).await,
                None => self.news.next(GLANCE).await,
            }
        }
    }

    /// The vote of the leader that this member follows, if its address has since been found closed,
    /// or held by a node that does not lead.
    pub(super) fn lost_leader(&self) -> Option<Vote> {
        self.look(|metrics| {
            let (vote, leader) = (metrics.vote, metrics.vote.leader_id.node_id);
            if !vote.committed || leader == self.id() {
                return None;
            }
            let recorded = &metrics.membership_config.get_node(&leader)?.addr;
            let sighting = self
                .lookout
                .sighting(&self.lookout.locate(leader, recorded))?;
            let is_gone = match &sighting.found {
                Ok(standing) => standing.member != leader || !standing.claims_lead,
                Err(miss) => miss.is_port_closed && !planted("a_closed_port_is_waited_out"),
            };
            (is_gone && Some(sighting.asked_at) > heard_at(metrics)).then_some(vote)
        })
    }

    /// Bids until something changes. A bid is a pre-vote, which a follower refuses while it has a
    /// leader, so a member that is wrong about the loss disturbs nobody.
    async fn succeed(&self, lost: Vote) {
        // Told that the leader has handed over to another, openraft stops being loyal to it. Only
        // reads by the clock would rely on that loyalty, and there are none.
        let release = TransferLeaderRequest::new(lost, lost.leader_id.node_id, None);
        let (mut voters, heard): (Vec<_>, _) =
            self.look(|it| (it.membership_config.voter_ids().collect(), heard_at(it)));
        let _ = self.raft.handle_transfer_leader(release).await;
        // The highest id goes first: it wins a tie, so no later bid can unseat it.
        voters.retain(|&voter| voter != lost.leader_id.node_id);
        let ahead = match self.is_retiring.get() {
            true => voters.len(),
            false => voters.iter().filter(|&&voter| voter > self.id()).count(),
        };
        let mut pause = FIRST_BID_AFTER + TURN * ahead as u32;
        let mut round = TURN * voters.len().max(1) as u32;
        let is_over = || self.lost_leader() != Some(lost) || self.look(heard_at) != heard;
        while !self.news.until(pause, &is_over).await {
            if !self.is_removed() {
                let _ = self.raft.trigger().elect(true).await;
            }
            pause = round;
            round = SILENCE_MAX.min(round * 3 / 2);
        }
    }

    /// Once released from a leader, openraft stays so even if that one is heard from again. So its
    /// rule is kept here too, or one wrong guess would leave the leader open to any bid.
    pub(super) fn is_loyal_against(&self, bid: &VoteRequest<Types>) -> bool {
        let (own, heard) = self.look(|metrics| (metrics.vote, heard_at(metrics)));
        let is_leaders_wish = bid.leadership_transfer_from == Some(own)
            || bid.vote.leader_id.node_id == own.leader_id.node_id;
        let has_leader = own.committed && heard.is_some_and(|at| at.elapsed() < LOYALTY);
        has_leader && !is_leaders_wish && self.lost_leader().is_none()
    }

    pub(super) async fn hand_over(&self) {
        let Some(successor) = self.look(|metrics| self.successor(metrics)) else {
            return;
        };
        let began = time::now();
        let _ = self.raft.trigger().transfer_leader(successor).await;
        let follows = || self.look(|it| it.current_leader.is_some_and(|id| id != self.id()));
        match self.news.until(HAND_OVER_TIME_MAX, &follows).await {
            true => {
                tracing::info!(took = ?began.elapsed(), "handed over the metadata store's lead")
            }
            false => tracing::warn!(%successor, "no member took over the metadata store's lead"),
        }
    }

    /// The voter with the longest log, of those that are in touch and mean to stay.
    fn successor(&self, metrics: &RaftMetrics<Types>) -> Option<MemberId> {
        let (members, matched) = (&metrics.membership_config, metrics.replication.as_ref()?);
        let stays = |id: &MemberId| {
            let address = self.lookout.locate(*id, &members.get_node(id)?.addr);
            let standing = self.lookout.sighting(&address)?.found.ok()?;
            Some(standing.member == *id && !standing.is_retiring)
        };
        let voters = members.voter_ids().filter(|&id| id != self.id());
        let fit = voters.filter(|id| is_in_touch(metrics, *id) && stays(id) == Some(true));
        let is_leader = metrics.state == ServerState::Leader;
        let best = fit.max_by_key(|id| matched.get(id).copied().flatten());
        best.filter(|_| is_leader)
    }

    pub(super) fn is_sole_voter(&self, metrics: &RaftMetrics<Types>) -> bool {
        metrics.membership_config.voter_ids().eq([self.id()])
    }

    /// When a quorum last showed that it follows this member, which leads.
    pub(super) fn confirmed_at(&self, metrics: &RaftMetrics<Types>) -> Instant {
        match metrics.last_quorum_acked {
            _ if self.is_sole_voter(metrics) => time::now(),
            Some(acked) => acked.into_inner().0.max(self.elected_at.get()),
            None => self.elected_at.get(),
        }
    }
}

/// When this member last heard from a leader.
pub(super) fn heard_at(metrics: &RaftMetrics<Types>) -> Option<Instant> {
    metrics.last_leader_contact.map(|at| at.into_inner().0)
}

/// Whether `member` has lately answered this leader.
pub(super) fn is_in_touch(metrics: &RaftMetrics<Types>, member: MemberId) -> bool {
    let acked = metrics
        .heartbeat
        .as_ref()
        .and_then(|all| *all.get(&member)?);
    acked.is_some_and(|at| at.into_inner().0.elapsed() < 2 * GLANCE)
}
