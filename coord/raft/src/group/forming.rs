//! How a node comes to be in a group: it founds one, or a group calls it by its id.
//!
//! A node cannot tell a first start from one after its disk was emptied. So a group is founded only
//! when *every* node of `--metadata` is in none: a majority could be one emptied member and one that
//! started late. They must also all count the same founders, of whom the lowest id acts.

use std::collections::BTreeMap;

use geminga_coord::served::{GroupId, MemberId};
use geminga_shard::{planted, random, time};
use openraft::BasicNode;

use super::Core;
use super::timing::HEARTBEAT;
use crate::network::Standing;

/// For when a founder has lost its disk between its first two calls.
const STILLBORN: &str = "a group has begun to form and has no members yet; if its founder \
    was emptied meanwhile, it holds nothing, so empty its other nodes too";

/// The founders and their addresses.
type Founders = BTreeMap<MemberId, String>;

impl Core {
    /// A founder writes its log and then its group's id, and any other member the reverse. So a log
    /// without an id is a founder's that crashed in between, and has called nobody.
    pub(super) async fn recall_group(&self) -> Result<(), String> {
        match self.storage.group() {
            Some(group) => self.caller.enter(group),
            None if self.raft.is_initialized().await == Ok(true) => {
                self.enter(draw_group()).await?;
            }
            None => {}
        }
        Ok(())
    }

    /// Enters `group`, unless this node is in one already. Returns the one that it is in.
    pub(super) async fn join(&self, group: GroupId) -> Result<GroupId, String> {
        let _entering = self.entering.lock().await;
        if let Some(own) = self.caller.group() {
            return Ok(own);
        }
        self.enter(group).await?;
        tracing::info!(%group, member = %self.id(), "joined the metadata store's group");
        Ok(group)
    }

    pub(super) async fn form(&self) {
        loop {
            let entering = self.entering.lock().await;
            if self.caller.group().is_some() {
                return;
            }
            let founders = self.count_founders().unwrap_or_default();
            // From here to the decision nothing waits, and after it nothing else is announced.
            self.founders.replace(founders.keys().copied().collect());
            let is_first = founders.keys().next() == Some(&self.id());
            let has_listened =
                founders.len() > 1 || self.started.elapsed() >= self.tuning.lone_wait;
            if is_first && has_listened && self.dissenter(&founders).is_none() {
                if let Err(reason) = self.found(founders).await {
                    tracing::error!(reason, "cannot form the metadata store's group");
                }
                return;
            }
            drop(entering);
            self.news.next(HEARTBEAT).await;
        }
    }

    /// Why this node is in no group yet.
    pub(super) fn hindrance(&self) -> String {
        match self.count_founders().map(|it| self.dissenter(&it)) {
            Err(reason) => reason,
            Ok(Some(address)) => format!(
                "waiting for {address} to count the same nodes; all must have the same --metadata"
            ),
            Ok(None) => "forming the group".to_owned(),
        }
    }

    fn count_founders(&self) -> Result<Founders, String> {
        let (mut found, mut missing) = (Vec::new(), Vec::new());
        let (callers, mut has_begun) = (self.lookout.callers(), false);
        for (index, address) in self.seeds.iter().chain(&callers).enumerate() {
            match self.lookout.sighting(address).map(|it| it.found) {
                Some(Ok(Standing {
                    group: Some(group),
                    seats,
                    ..
                })) => {
                    if !seats.is_empty() {
                        return Err(self.how_to_join(address, group, !callers.is_empty()));
                    }
                    has_begun = true;
                }
                Some(Ok(standing)) if index < self.seeds.len() => found.push((address, standing)),
                Some(Ok(_)) => {}
                Some(Err(miss)) => missing.push(format!("{address} ({})", miss.reason)),
                None => missing.push(address.clone()),
            }
        }
        if has_begun {
            return Err(match missing.is_empty() {
                true => STILLBORN.to_owned(),
                false => format!("this node is empty; waiting for {}", missing.join(", ")),
            });
        }
        let is_majority = 2 * found.len() > self.seeds.len();
        if !(missing.is_empty() || is_majority && planted("a_majority_forms_a_group")) {
            return Err(format!(
                "this node is empty, and a group forms only when all its nodes are up; waiting for {}",
                missing.join(", ")
            ));
        }
        let (mut founders, mut runs) = (Founders::new(), BTreeMap::from([(self.id(), self.run)]));
        for (address, Standing { member, run, .. }) in found {
            if *runs.entry(member).or_insert(run) != run {
                return Err(format!(
                    "the data directory at {address} is a copy of another node's; empty it"
                ));
            }
            founders.entry(member).or_insert_with(|| address.clone());
        }
        match founders.contains_key(&self.id()) {
            true => Ok(founders),
            false => Err(format!(
                "this node is not in --metadata; once those nodes have formed their group, run \
                 `geminga admin coord add {}`",
                self.caller.address
            )),
        }
    }

    fn how_to_join(&self, address: &str, group: GroupId, is_expected: bool) -> String {
        match is_expected {
            true => format!(
                "this node is empty, and group {group} has a member at its address; the leader \
                 replaces that member with this node, which takes a majority of the members"
            ),
            false => format!(
                "this node is empty, and {address} is in group {group}; unless it replaces a member \
                 at the same address, run `geminga admin coord add {}`",
                self.caller.address
            ),
        }
    }

    /// The address of a founder that does not count the same ones.
    fn dissenter(&self, founders: &Founders) -> Option<String> {
        let agrees = |address: &str| {
            let standing = self.lookout.sighting(address).and_then(|it| it.found.ok());
            standing.is_some_and(|it| it.founders.iter().eq(founders.keys()))
        };
        let mut others = founders.iter().filter(|(id, _)| **id != self.id());
        let (_, address) = others.find(|(_, address)| !agrees(address))?;
        Some(address.clone())
    }

    async fn found(&self, founders: Founders) -> Result<(), String> {
        let addresses = Vec::from_iter(founders.values().cloned()).join(", ");
        let nodes = founders.into_iter();
        let nodes = BTreeMap::from_iter(nodes.map(|(id, addr)| (id, BasicNode { addr })));
        let initialized = self.raft.initialize(nodes).await;
        initialized.map_err(|error| error.to_string())?;
        let group = draw_group();
        self.enter(group).await?;
        tracing::info!(%group, member = %self.id(), addresses, "formed the metadata store's group");
        Ok(())
    }

    async fn enter(&self, group: GroupId) -> Result<(), String> {
        let stored = self.storage.set_group(group).await;
        stored.map_err(|error| error.to_string())?;
        self.caller.enter(group);
        self.entered_at.set(Some(time::now()));
        self.news.announce();
        Ok(())
    }
}

fn draw_group() -> GroupId {
    GroupId(random::u64().max(1))
}
