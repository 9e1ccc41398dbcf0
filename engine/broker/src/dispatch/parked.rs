//! Entries that were read but are with no consumer, filed by who may take them, so that finding
//! the next one to send never scans those that are blocked.

use std::collections::{BTreeMap, BTreeSet};

use geminga_log::Offset;

use super::{ChunkedId, ConsumerKey, Route};
use crate::hash::KeyHash;

/// Who may be given an entry now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Target {
    Anyone,
    Only(ConsumerKey),
    /// Its hash has no owner, or is still unacked at a former one.
    Nobody,
}

/// Entries whose targets change together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Group {
    Hash(KeyHash),
    Chunks(ChunkedId),
}

impl Route {
    fn groups(self) -> impl Iterator<Item = Group> {
        let chunks = self.chunk.map(|chunk| Group::Chunks(chunk.of));
        self.hash.map(Group::Hash).into_iter().chain(chunks)
    }
}

#[derive(Default)]
pub(super) struct Parked {
    entries: BTreeMap<Offset, (Route, Target)>,
    by_group: BTreeSet<(Group, Offset)>,
    by_target: Files,
}

#[derive(Default)]
struct Files {
    all: BTreeSet<(Target, Offset)>,
    /// The oldest entry of each target.
    heads: BTreeMap<Offset, Target>,
}

impl Files {
    fn of(&self, target: Target) -> impl Iterator<Item = Offset> {
        let filed = (self.all).range((target, Offset(0))..=(target, Offset(u64::MAX)));
        filed.map(|&(_, offset)| offset)
    }

    fn insert(&mut self, offset: Offset, target: Target) {
        let head = self.of(target).next();
        self.all.insert((target, offset));
        if head.is_none_or(|head| offset < head) {
            head.and_then(|head| self.heads.remove(&head));
            self.heads.insert(offset, target);
        }
    }

    fn remove(&mut self, offset: Offset, target: Target) {
        self.all.remove(&(target, offset));
        if self.heads.remove(&offset).is_some() {
            let next = self.of(target).next();
            self.heads.extend(next.map(|next| (next, target)));
        }
    }

    fn refile(&mut self, offset: Offset, target: &mut Target, to: Target) {
        if *target != to {
            self.remove(offset, std::mem::replace(target, to));
            self.insert(offset, to);
        }
    }
}

impl Parked {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn contains(&self, offset: Offset) -> bool {
        self.entries.contains_key(&offset)
    }

    pub fn first(&self) -> Option<Offset> {
        self.entries.keys().next().copied()
    }

    pub fn has_any_for(&self, target: Target) -> bool {
        self.by_target.of(target).next().is_some()
    }

    /// The oldest entry of each target, oldest first.
    pub fn heads(&self) -> impl Iterator<Item = (Offset, Target)> {
        (self.by_target.heads.iter()).map(|(&offset, &target)| (offset, target))
    }

    pub fn insert(&mut self, offset: Offset, route: Route, target: Target) {
        self.remove(offset);
        self.entries.insert(offset, (route, target));
        self.by_group
            .extend(route.groups().map(|group| (group, offset)));
        self.by_target.insert(offset, target);
    }

    pub fn remove(&mut self, offset: Offset) -> Option<Route> {
        let (route, target) = self.entries.remove(&offset)?;
        self.by_target.remove(offset, target);
        for group in route.groups() {
            self.by_group.remove(&(group, offset));
        }
        Some(route)
    }

    pub fn retarget(&mut self, group: Group, target_of: impl Fn(Route) -> Target) {
        let members = (group, Offset(0))..=(group, Offset(u64::MAX));
        for &(_, offset) in self.by_group.range(members) {
            if let Some((route, target)) = self.entries.get_mut(&offset) {
                self.by_target.refile(offset, target, target_of(*route));
            }
        }
    }

    pub fn retarget_from(&mut self, from: Target, target_of: impl Fn(Route) -> Target) {
        for offset in self.by_target.of(from).collect::<Vec<_>>() {
            if let Some((route, target)) = self.entries.get_mut(&offset) {
                self.by_target.refile(offset, target, target_of(*route));
            }
        }
    }

    pub fn retarget_all(&mut self, target_of: impl Fn(Route) -> Target) {
        for (&offset, (route, target)) in &mut self.entries {
            self.by_target.refile(offset, target, target_of(*route));
        }
    }
}
