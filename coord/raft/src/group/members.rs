//! An operator's changes of members. Each can be repeated, on this leader or the next.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use geminga_coord::served::{Declined, MemberId};
use geminga_netproto::peer::Broken;
use geminga_shard::time;
use openraft::BasicNode;
use openraft::type_config::alias::StoredMembershipOf;

use super::steward::{Step, has_caught_up};
use super::timing::{GLANCE, HEARTBEAT};
use super::{Core, MEMBERS_MAX};
use crate::network::{Link, Standing};
use crate::types::Types;

type Members = Arc<StoredMembershipOf<Types>>;

/// How long `add` waits for a learner that does not answer.
const ABSENCE_MAX: Duration = Duration::from_secs(30);

impl Core {
    pub(super) async fn add_member(&self, address: String) -> Result<(), Declined> {
        let refuse = |reason| Err(Declined::Refused(reason));
        self.confirm_lead().await?;
        let Standing {
            member, group, run, ..
        } = match self.ask_now(&address).await {
            Ok(standing) => standing,
            Err(error) => return refuse(format!("no coord node answers at {address}: {error}")),
        };
        if let Some(other) = group.filter(|&group| Some(group) != self.caller.group()) {
            return refuse(format!(
                "{address} is in another group, {other}; empty its data directory, and start it \
                 with this group's members in --metadata"
            ));
        }
        let recorded = self.look(|it| it.membership_config.get_node(&member).cloned());
        if let Some(BasicNode { addr }) = recorded.filter(|node| node.addr != address)
            && let Ok(original) = self.ask_now(&addr).await
            && original.member == member
            && original.run != run
        {
            return refuse(format!(
                "the data directory at {address} is a copy of the one at {addr}; empty it"
            ));
        }
        let (mut was_enrolled, mut answered_at) = (false, time::now());
        loop {
            let members = self.settled_members().await?;
            if members.voter_ids().any(|voter| voter == member) {
                return Ok(());
            }
            if let Some(node) = members.get_node(&member) {
                was_enrolled = true;
                let present = self.lookout.locate(member, &node.addr);
                if self.lookout.member_at(&present) == Some(member) {
                    answered_at = time::now();
                } else if answered_at.elapsed() > ABSENCE_MAX {
                    return refuse(format!(
                        "{address} has stopped answering; it stays a learner, and gets its vote \
                         when it has caught up, unless it is removed"
                    ));
                }
            } else if was_enrolled {
                return refuse(format!("{address} was removed or emptied as it caught up"));
            } else if is_full(&members, &address) {
                return refuse(format!(
                    "a group has {MEMBERS_MAX} members at most; remove one first"
                ));
            } else {
                // If another change came first, the next look shows it.
                let enrol = Step::Enrol(member, address.clone());
                was_enrolled = self.take(enrol, *members.log_id()).await.is_ok();
            }
            self.news.next(HEARTBEAT).await;
        }
    }

    pub(super) async fn remove_member(&self, member: MemberId) -> Result<(), Declined> {
        loop {
            let members = self.settled_members().await?;
            if members.get_node(&member).is_none() {
                return Ok(());
            }
            let mut voters: BTreeSet<_> = members.voter_ids().collect();
            let step = match voters.remove(&member) {
                true => {
                    self.check_quorum(&members, &voters).await?;
                    Step::Seat(voters)
                }
                false => Step::Dismiss(member),
            };
            if member == self.id() {
                // The next leader removes this member, so the group is never led from outside.
                self.hand_over().await;
            } else if self.take(step, *members.log_id()).await.is_ok() {
                return Ok(());
            }
            time::sleep(HEARTBEAT).await;
        }
    }

    /// The members, as this leader has them while no change is under way.
    async fn settled_members(&self) -> Result<Members, Declined> {
        loop {
            self.confirm_lead().await?;
            let (members, committed) = self.look(|metrics| {
                let committed = *metrics.committed_membership_config.log_id();
                (metrics.membership_config.clone(), committed)
            });
            if *members.log_id() == committed && members.get_joint_config().len() == 1 {
                return Ok(members);
            }
            self.news.next(HEARTBEAT).await;
        }
    }

    /// Refuses to leave the group to `voters` unless most of them are fit now. It could not be undone.
    async fn check_quorum(
        &self,
        members: &Members,
        voters: &BTreeSet<MemberId>,
    ) -> Result<(), Declined> {
        if voters.is_empty() {
            let reason = "that is the only member that votes; add another first";
            return Err(Declined::Refused(reason.to_owned()));
        }
        let began = time::now();
        loop {
            let unfit = self.unfit(members, voters).await;
            if 2 * unfit.len() < voters.len() {
                return Ok(());
            }
            // Just after an election or another change, a sound member may be a moment behind.
            if began.elapsed() > GLANCE {
                return Err(Declined::Refused(format!(
                    "the {} members left would have no quorum, since {} is down or does not keep \
                     up; mend that or remove it first",
                    voters.len(),
                    unfit.join(" and ")
                )));
            }
            time::sleep(HEARTBEAT).await;
            self.confirm_lead().await?;
        }
    }

    /// The addresses of the other `voters` that could not confirm an entry now.
    async fn unfit(&self, members: &Members, voters: &BTreeSet<MemberId>) -> Vec<String> {
        let others = members.nodes();
        let others = others.filter(|(id, _)| voters.contains(id) && **id != self.id());
        let unfit = join_all(others.map(|(&id, node)| async move {
            let address = self.lookout.locate(id, &node.addr);
            let standing = self.ask_now(&address).await;
            let stays = standing.is_ok_and(|it| it.member == id && !it.is_retiring);
            let keeps_up = self.look(|metrics| {
                has_caught_up(metrics, id) && !self.caller.receipts.is_denied(id, metrics.vote)
            });
            (!stays || !keeps_up).then_some(address)
        }));
        unfit.await.into_iter().flatten().collect()
    }

    async fn ask_now(&self, address: &str) -> Result<Standing, Broken> {
        Link::new(self.caller.clone()).ask_who(address, None).await
    }
}

/// A node at a member's address replaces that member, and needs no further place.
fn is_full(members: &Members, address: &str) -> bool {
    let others = members.nodes().map(|(_, node)| node.addr.as_str());
    let others: BTreeSet<_> = others.filter(|&other| other != address).collect();
    others.len() >= MEMBERS_MAX
}
