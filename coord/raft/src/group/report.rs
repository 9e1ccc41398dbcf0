//! What a member knows of its own place: for clients, for operators and for its own tasks.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use geminga_coord::served::{Member, MemberId, Report, State};
use geminga_shard::Durations;
use geminga_shard::time;
use openraft::rt::WatchReceiver;
use openraft::{RaftMetrics, ServerState};

use super::Core;
use super::elections::heard_at;
use super::timing::{GLANCE, RIVAL_MEMORY, SILENCE_MAX};
use crate::types::Types;

/// A note is logged when it has stood for a while, and then again now and then.
const NOTE_AFTER: Duration = Duration::from_secs(2);
const NOTE_EVERY: Duration = Duration::from_secs(30);

/// A member's figures, for any thread.
#[derive(Clone, Default)]
pub struct Monitor(Arc<Mutex<Figures>>);

#[derive(Default)]
struct Figures {
    report: Report,
    elections: u64,
    leader_changes: u64,
    commit_times: Durations,
}

impl Monitor {
    /// Its numbers may be half a second old.
    pub fn report(&self) -> Report {
        self.lock().report.clone()
    }

    /// Those that this member has stood in since it started. A pre-vote is none.
    pub fn elections(&self) -> u64 {
        self.lock().elections
    }

    /// How many leaders it has had since it started.
    pub fn leader_changes(&self) -> u64 {
        self.lock().leader_changes
    }

    /// From a write's arrival at this leader until it has been applied.
    pub fn commit_times(&self) -> Durations {
        self.lock().commit_times.clone()
    }

    pub(super) fn publish(&self, report: Report) {
        self.lock().report = report;
    }

    pub(super) fn record_commit(&self, took: Duration) {
        self.lock().commit_times.record(took, 1);
    }

    fn lock(&self) -> MutexGuard<'_, Figures> {
        self.0.lock().expect("no holder of the lock panics")
    }
}

impl Core {
    /// Turns openraft's changes into news, figures and lines of the log.
    pub(super) async fn relay_changes(&self) {
        let mut receiver = self.raft.server_metrics();
        let mut last = receiver.borrow_and_update().clone();
        let mut last_leader = None;
        while receiver.changed().await.is_ok() {
            let now = receiver.borrow_and_update().clone();
            let (vote, mut is_news) = (now.vote.leader_id, now.state != last.state);
            if vote != last.vote.leader_id && vote.node_id == self.id() && vote.term > 0 {
                self.monitor.lock().elections += 1;
            }
            let has_heard = now.last_leader_contact != last.last_leader_contact;
            if let Some(heard) = now.last_leader_contact.filter(|_| has_heard) {
                self.followed_at.set(Some(heard.into_inner().0));
            }
            let leads = now.state == ServerState::Leader;
            if now.vote.committed && (leads || has_heard) && last_leader != Some(vote) {
                (last_leader, is_news) = (Some(vote), true);
                self.monitor.lock().leader_changes += 1;
                let address = now.membership_config.get_node(&vote.node_id);
                let address = address.map(|node| node.addr.as_str());
                let (term, leader) = (vote.term, vote.node_id);
                tracing::info!(term, %leader, address, "the metadata store has a new leader");
                if leads {
                    self.elected_at.set(time::now());
                }
            }
            let committed = &now.committed_membership_config;
            if committed.log_id() != last.committed_membership_config.log_id() {
                is_news = true;
                if let ([voters], true) = (&committed.get_joint_config()[..], leads) {
                    let members = committed.nodes().map(|(id, node)| {
                        let role = if voters.contains(id) {
                            ""
                        } else {
                            " (learner)"
                        };
                        format!("{id} at {}{role}", node.addr)
                    });
                    let members = Vec::from_iter(members).join(", ");
                    tracing::info!(members, "the metadata store has new members");
                }
            }
            is_news |= now.membership_config.log_id() != last.membership_config.log_id();
            if is_news || now.vote != last.vote {
                self.news.announce();
            }
            last = now;
        }
    }

    /// Tells the lookout where to look, and operators what is amiss.
    pub(super) async fn keep_watch(&self) {
        let (mut note, mut log_at) = (String::new(), time::now());
        loop {
            let report = self.describe();
            self.lookout
                .is_brisk
                .set(report.leader.is_none() && report.state != State::Removed);
            self.lookout.watch_only(self.addresses(&report));
            if note != report.note {
                (note, log_at) = (report.note.clone(), time::now() + NOTE_AFTER);
            } else if !note.is_empty() && time::now() >= log_at {
                tracing::warn!("the metadata store: {note}");
                log_at = time::now() + NOTE_EVERY;
            }
            self.monitor.publish(report);
            self.news.next(GLANCE).await;
        }
    }

    /// The members' addresses and, while anything is amiss, every other that might tell more.
    fn addresses(&self, report: &Report) -> Vec<(String, Option<MemberId>)> {
        let members = self.look(|metrics| metrics.membership_config.clone());
        let is_member = report.state != State::Removed;
        let (mut addresses, mut is_amiss) = (Vec::new(), report.leader.is_none());
        for (&id, node) in members.nodes() {
            is_amiss |= self.lookout.member_at(&node.addr) != Some(id);
            addresses.push((node.addr.clone(), is_member.then_some(id)));
        }
        if is_amiss {
            let newest = self.lookout.newest_seats().unwrap_or_default().1;
            let own = report.group.map(|_| self.caller.address.clone());
            let others = self.seeds.iter().cloned().chain(newest.into_values());
            let others = others.chain(self.lookout.callers()).chain(own);
            addresses.extend(others.map(|address| (address, None)));
        }
        addresses
    }

    /// Whether a committed membership, no older than this member's own, leaves it out. A learner
    /// that is catching up passes through such memberships too, but its leader is calling, or has just begun to.
    pub(super) fn is_removed(&self) -> bool {
        self.look(|metrics| {
            let own = &metrics.membership_config;
            let is_new = self
                .entered_at
                .get()
                .is_some_and(|at| at.elapsed() < SILENCE_MAX);
            if is_new || self.present_leader(metrics).is_some() {
                return false;
            }
            let index = own.log_id().map_or(0, |log_id| log_id.index);
            match self.lookout.newest_seats() {
                Some((newest, seats)) if newest >= index => {
                    newest > 0 && !seats.contains_key(&self.id())
                }
                _ => false,
            }
        })
    }

    /// The leader that this member has lately heard from, or itself if a quorum follows it.
    fn present_leader(&self, metrics: &RaftMetrics<Types>) -> Option<MemberId> {
        let at = match metrics.state {
            ServerState::Leader => self.confirmed_at(metrics),
            _ => heard_at(metrics).filter(|_| self.lost_leader().is_none())?,
        };
        let is_present = metrics.vote.committed && at.elapsed() < SILENCE_MAX;
        is_present.then_some(metrics.vote.leader_id.node_id)
    }

    pub(super) fn describe(&self) -> Report {
        let group = self.caller.group();
        let mut report = self.look(|metrics| {
            let leader = self.present_leader(metrics).filter(|_| group.is_some());
            let members = self.members(metrics);
            let is_voter = members.iter().any(|it| it.id == self.id() && it.is_voter);
            let state = match metrics.state {
                _ if group.is_none() => State::Waiting,
                _ if self.is_removed() => State::Removed,
                ServerState::Leader if leader.is_some() => State::Leader,
                ServerState::Leader | ServerState::Candidate => State::Candidate,
                _ if is_voter => State::Follower,
                _ => State::Learner,
            };
            Report {
                id: self.id(),
                group,
                state,
                term: metrics.current_term,
                leader,
                committed: metrics.local_committed.map_or(0, |log_id| log_id.index),
                applied: self.storage.revision().0,
                size_bytes: self.storage.size_bytes(),
                members,
                note: String::new(),
            }
        });
        if report.state == State::Removed {
            // Clients that know only this node's address are to find the others.
            let seats = self.lookout.newest_seats().unwrap_or_default().1;
            let seats = seats.into_iter().map(|(id, address)| Member {
                id,
                address,
                is_voter: true,
                matched: None,
            });
            report.members = seats.collect();
        }
        report.note = self.note(&report);
        report
    }

    fn members(&self, metrics: &RaftMetrics<Types>) -> Vec<Member> {
        let (members, replication) = (&metrics.membership_config, metrics.replication.as_ref());
        // Until a change is committed, the group may still depend on the members before it.
        let committed = metrics.committed_membership_config.get_joint_config();
        let quorums = members.get_joint_config().iter().chain(committed);
        let members = members.nodes().map(|(&id, node)| Member {
            id,
            address: self.lookout.locate(id, &node.addr),
            is_voter: quorums.clone().all(|voters| voters.contains(&id)),
            matched: replication.and_then(|all| Some((*all.get(&id)?)?.index)),
        });
        members.collect()
    }

    fn note(&self, report: &Report) -> String {
        if let Some((rival, address, at)) = &*self.rival.borrow()
            && at.elapsed() < RIVAL_MEMORY
        {
            return format!(
                "{address} is in another group, {rival}, which has a member at this node's address; \
                 either remove that member there, or empty this node, which loses what was \
                 published through it, and name {address} in its --metadata"
            );
        }
        if self.is_stalled() {
            let seconds = self.storage.committing_for().as_secs();
            return format!("a write to this member's disk has taken {seconds} s so far");
        }
        match report.state {
            State::Waiting => return self.hindrance(),
            State::Removed => {
                return "this member was removed from its group; take the coord role from this \
                        node, or add it again"
                    .to_owned();
            }
            State::Leader | State::Candidate | State::Follower | State::Learner => {}
        }
        let vote = self.look(|metrics| metrics.vote);
        let absent = report.members.iter().filter_map(|member| {
            let (address, sighting) = (&member.address, self.lookout.sighting(&member.address)?);
            Some(match sighting.found {
                Ok(standing) if standing.member == member.id => {
                    if !self.caller.receipts.is_denied(member.id, vote) {
                        return None;
                    }
                    format!(
                        "{address} has lost entries that it had confirmed, as an old copy of its \
                         data directory would; empty it"
                    )
                }
                Ok(standing) if standing.group.is_none() => format!("{address} was emptied"),
                Ok(standing) if standing.group == report.group => {
                    format!("{address} is now member {}", standing.member)
                }
                Ok(_) => format!("{address} is in another group"),
                Err(_) if member.id == report.id => return None,
                Err(_) => format!("{address} does not answer"),
            })
        });
        let absent = Vec::from_iter(absent).join(", ");
        match (report.leader, absent.is_empty()) {
            (None, _) if report.members.is_empty() => {
                "this node has joined a group, and has been sent nothing yet".to_owned()
            }
            (None, true) => "there is no leader".to_owned(),
            (None, false) => format!("there is no leader, which takes most members: {absent}"),
            (Some(leader), false) if leader == report.id => absent,
            _ if self.names_only_itself(report) => {
                "--metadata names this node alone, so if it were emptied it could found a second \
                 group; name every member there"
                    .to_owned()
            }
            _ => String::new(),
        }
    }

    fn names_only_itself(&self, report: &Report) -> bool {
        let own = report.members.iter().find(|member| member.id == report.id);
        let is_own = |seed: &String| {
            *seed == self.caller.address || own.is_some_and(|own| own.address == *seed)
        };
        report.members.len() > 1 && self.seeds.iter().all(is_own)
    }
}
