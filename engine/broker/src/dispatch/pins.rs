//! What binds an entry to one consumer: its key's owner, a former owner that has the key unacked,
//! or the consumer that has its message's earlier chunks.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use geminga_log::Offset;
use rustc_hash::FxHashMap;

use super::key_owners::KeyOwners;
use super::parked::{Group, Target};
use super::{ChunkedId, ConsumerKey, KeyAssignment, Route};
use crate::hash::KeyHash;

/// The room for holders that stays once everything is acked.
const HOLDERS_KEPT: usize = 64;

pub(super) struct Pins {
    /// Present for Key_Shared.
    pub owners: Option<KeyOwners>,
    /// Whether a hash may go to its new owner while the old one has it unacked.
    out_of_order: bool,
    /// Who has each hash unacked, and in how many entries. Keys come in no order, which makes a
    /// tree slow.
    holders: FxHashMap<KeyHash, (ConsumerKey, usize)>,
    /// Who waits for the last chunk of each message.
    assembling: BTreeMap<ChunkedId, ConsumerKey>,
    unacked_chunks: BTreeSet<(ChunkedId, ConsumerKey, Offset)>,
}

impl Pins {
    pub fn new(keys: Option<KeyAssignment>, out_of_order: bool) -> Self {
        Self {
            owners: keys.map(KeyOwners::new),
            out_of_order,
            holders: FxHashMap::default(),
            assembling: BTreeMap::new(),
            unacked_chunks: BTreeSet::new(),
        }
    }

    pub fn target(&self, route: Route) -> Target {
        // Even if its key has moved: the old owner cannot ack, and so free the key, without it.
        if let Some(&key) = route.chunk.and_then(|chunk| self.assembling.get(&chunk.of)) {
            return Target::Only(key);
        }
        let Some(hash) = route.hash else {
            return Target::Anyone;
        };
        let holder = self.holders.get(&hash).map(|&(holder, _)| holder);
        (self.owner(hash))
            .filter(|&owner| holder.is_none_or(|holder| holder == owner))
            .map_or(Target::Nobody, Target::Only)
    }

    pub fn unacked_chunk_count(&self) -> usize {
        self.unacked_chunks.len()
    }

    pub fn chunks_at(&self, key: ConsumerKey, of: ChunkedId) -> impl Iterator<Item = Offset> {
        let chunks = (of, key, Offset(0))..=(of, key, Offset(u64::MAX));
        let chunks = self.unacked_chunks.range(chunks);
        chunks.map(|&(.., offset)| offset)
    }

    /// Notes a delivery. Returns the entries whose target that may change.
    pub fn pin(&mut self, offset: Offset, route: Route, key: ConsumerKey) -> Option<Group> {
        if let Some(hash) = route.hash.filter(|_| !self.out_of_order) {
            self.holders.entry(hash).or_insert((key, 0)).1 += 1;
        }
        let chunk = route.chunk?;
        self.unacked_chunks.insert((chunk.of, key, offset));
        let changed = match chunk.is_last {
            true => self.assembling.remove(&chunk.of).is_some(),
            false => self.assembling.insert(chunk.of, key).is_none(),
        };
        changed.then_some(Group::Chunks(chunk.of))
    }

    /// Notes the end of a delivery. Returns the entries whose target that may change.
    pub fn unpin(&mut self, offset: Offset, route: Route, key: ConsumerKey) -> [Option<Group>; 2] {
        [
            route.hash.and_then(|hash| self.unpin_hash(hash)),
            (route.chunk).and_then(|chunk| self.unpin_chunk(offset, chunk.of, key)),
        ]
    }

    fn unpin_hash(&mut self, hash: KeyHash) -> Option<Group> {
        let Entry::Occupied(mut held) = self.holders.entry(hash) else {
            return None;
        };
        let (_, entries) = held.get_mut();
        *entries -= 1;
        let (holder, _) = (*entries == 0).then(|| held.remove())?;
        let room = self.holders.len().max(HOLDERS_KEPT);
        if self.holders.capacity() > 8 * room {
            self.holders.shrink_to(room);
        }
        (self.owner(hash) != Some(holder)).then_some(Group::Hash(hash))
    }

    fn unpin_chunk(&mut self, offset: Offset, of: ChunkedId, key: ConsumerKey) -> Option<Group> {
        self.unacked_chunks.remove(&(of, key, offset));
        if self.assembling.get(&of) != Some(&key) || self.chunks_at(key, of).next().is_some() {
            return None;
        }
        self.assembling.remove(&of);
        Some(Group::Chunks(of))
    }

    fn owner(&self, hash: KeyHash) -> Option<ConsumerKey> {
        self.owners.as_ref()?.owner(hash)
    }
}
