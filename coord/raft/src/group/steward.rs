//! The changes of members that a leader makes unasked: it replaces emptied members, follows those
//! that have moved, and gives learners their vote.
//!
//! Each step follows from the membership and the sightings alone. So a leader that takes over
//! half-way carries on, and an operator's command need only begin a change.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use geminga_coord::served::{Declined, MemberId};
use geminga_shard::time::{self, Instant};
use openraft::{BasicNode, ChangeMembers, Precondition, RaftMetrics, ServerState};

use super::Core;
use super::elections::is_in_touch;
use super::timing::{GLANCE, HEARTBEAT};
use crate::types::{LogId, Types};

/// A learner this few entries behind would not hold up a quorum for long.
const LAG_MAX: u64 = 256;

/// A node that restarts may answer to one of its names a moment before another.
const MOVED_AFTER: Duration = Duration::from_secs(2);

const STEP_TIME_MAX: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) enum Step {
    /// Ends a joint membership, or has these members vote and removes any other voter.
    Seat(BTreeSet<MemberId>),
    Enrol(MemberId, String),
    Dismiss(MemberId),
    Move(MemberId, String),
}

impl Core {
    pub(super) async fn keep_members(&self) {
        let (mut seen, mut seen_at) = (None, time::now());
        loop {
            let (state, members) = self.look(|it| (it.state, it.membership_config.clone()));
            let edition = *members.log_id();
            if seen != edition {
                (seen, seen_at) = (edition, time::now());
            }
            let step = self.look(|metrics| self.next_step(metrics, seen_at));
            let has_learner = members.membership().non_write_voter_ids().next().is_some();
            match step {
                Some(step) => {
                    if let Step::Enrol(member, address) = &step {
                        tracing::warn!(%member, address, "replacing the member whose node was emptied");
                    }
                    if self.take(step, edition).await.is_err() {
                        time::sleep(HEARTBEAT).await;
                    }
                }
                None if has_learner && state == ServerState::Leader => {
                    self.news.next(HEARTBEAT).await;
                }
                None => self.news.next(GLANCE).await,
            }
        }
    }

    /// Does nothing unless the membership is still that of the entry `edition`.
    pub(super) async fn take(&self, step: Step, edition: Option<LogId>) -> Result<(), Declined> {
        let node = |id, addr| BTreeMap::from([(id, BasicNode { addr })]);
        let change = match step {
            Step::Seat(voters) => ChangeMembers::ReplaceAllVoters(voters),
            Step::Enrol(id, address) => ChangeMembers::AddNodes(node(id, address)),
            Step::Dismiss(id) => ChangeMembers::RemoveNodes([id].into()),
            Step::Move(id, address) => ChangeMembers::SetNodes(node(id, address)),
        };
        let unchanged = Precondition::LastMembershipLogId {
            last_membership_log_id: edition,
        };
        let changing = self.raft.change_membership_if(change, false, [unchanged]);
        match time::timeout(STEP_TIME_MAX, changing).await {
            Ok(Ok(_)) => Ok(()),
            Ok(Err(error)) => Err(Declined::Unavailable(error.to_string())),
            Err(_) => Err(Declined::NotLeader),
        }
    }

    /// Sightings from before `seen_at` may be older than the membership, and prove nothing.
    fn next_step(&self, metrics: &RaftMetrics<Types>, seen_at: Instant) -> Option<Step> {
        let members = &metrics.membership_config;
        let is_committed = members.log_id() == metrics.committed_membership_config.log_id();
        if metrics.state != ServerState::Leader || !is_committed {
            return None;
        }
        let voters = match &members.get_joint_config()[..] {
            [voters] => voters,
            joint => return joint.last().cloned().map(Step::Seat),
        };
        for (&id, BasicNode { addr: recorded }) in members.nodes() {
            let sighting = self.lookout.sighting(recorded);
            let sighting = sighting.filter(|it| it.asked_at >= seen_at && it.member() != Some(id));
            let Some(sighting) = sighting else {
                continue;
            };
            let present = self.lookout.locate(id, recorded);
            if present != *recorded {
                let since = self.lookout.sighting(&present)?.since;
                // That a host cannot reach itself by some name says little about the others.
                let is_reached = id == self.id() && self.reached_at.get().elapsed() < MOVED_AFTER;
                if sighting.asked_at > since + MOVED_AFTER && !is_reached {
                    return Some(Step::Move(id, present));
                }
            } else if let Ok(stranger) = sighting.found
                && id != self.id()
            {
                if !voters.contains(&id) {
                    return Some(Step::Dismiss(id));
                }
                let is_free = stranger.group.is_none() || stranger.group == self.caller.group();
                if is_free && members.get_node(&stranger.member).is_none() {
                    return Some(Step::Enrol(stranger.member, recorded.clone()));
                }
            }
        }
        let mut learners = members.membership().non_write_voter_ids();
        let learner = learners.find(|&id| has_caught_up(metrics, id))?;
        // It takes the place of whoever had its address, in one change.
        let address = &members.get_node(&learner)?.addr;
        let stays = |id: &MemberId| {
            let recorded = members.get_node(id).map_or("", |node| &node.addr);
            let is_ousted =
                recorded == address || self.lookout.member_at(recorded) == Some(learner);
            let has_moved = self.lookout.locate(*id, recorded) != recorded;
            !is_ousted || has_moved || *id == self.id()
        };
        let staying = voters.iter().copied().filter(stays);
        Some(Step::Seat(staying.chain([learner]).collect()))
    }
}

pub(super) fn has_caught_up(metrics: &RaftMetrics<Types>, member: MemberId) -> bool {
    let replication = metrics.replication.as_ref();
    let Some(matched) = replication.and_then(|all| *all.get(&member)?) else {
        return false;
    };
    let lag = metrics.last_log_index.unwrap_or(0);
    let lag = lag.saturating_sub(matched.index);
    let knows_its_place = Some(matched) >= *metrics.membership_config.log_id();
    lag <= LAG_MAX && knows_its_place && is_in_touch(metrics, member)
}
