//! A transaction in ZooKeeper's terms: read its keys, judge its conditions, and send one request
//! that holds only if all is still as it was read. If that is refused, begin again.
//!
//! ZooKeeper compares a node's version, which starts again when the node is created again. So a
//! condition also demands the key's entry in the index, whose name has the key's tag. Absence is
//! demanded by creating the node and deleting it again.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use futures::future::{try_join_all, try_join3};

use super::connection::{ANY, NODE_BYTES_MAX, Operation, Written};
use super::index::Page;
use super::keyspace::Keyspace;
use super::layout::{self, CLOCK, Id, KEY_BYTES_MAX, ValueRecord};
use super::read::{self, Stored};
use super::{ATTEMPTS_MAX, Result, contended, parts};
use crate::{MetadataError, Outcome, Txn};

/// What the values in one request may take, less twice its keys. The rest are staged.
const INLINE_BYTES_MAX: usize = 256 << 10;

/// Staging a value this small would make the request no shorter.
const TINY_BYTES: usize = 128;

/// What a transaction wants of one key.
#[derive(Default)]
struct Intent<'a> {
    has_condition: bool,
    change: Change<'a>,
}

#[derive(Default)]
enum Change<'a> {
    #[default]
    None,
    Delete,
    /// The record has a new tag, which a key keeps only if it must.
    Put(ValueRecord, &'a [u8]),
}

struct Commit<'a> {
    space: &'a Keyspace,
    txn: &'a Txn,
    intents: BTreeMap<&'a str, Intent<'a>>,
    is_staged: bool,
}

pub(super) async fn commit(space: &Keyspace, txn: &Txn) -> Result<Outcome> {
    let mut commit = Commit {
        space,
        txn,
        intents: intents(txn)?,
        is_staged: false,
    };
    let outcome = commit.run().await;
    if commit.is_staged && !matches!(outcome, Ok(Outcome::Applied(_))) {
        for (tag, _) in commit.large_values() {
            // What is left is swept up later.
            let _ = parts::discard(&space.zk, tag).await;
        }
    }
    outcome
}

fn intents(txn: &Txn) -> Result<BTreeMap<&str, Intent<'_>>> {
    let mut intents = BTreeMap::<&str, Intent<'_>>::new();
    for (key, _) in &txn.conditions {
        intents.entry(key).or_default().has_condition = true;
    }
    for write in &txn.writes {
        intents.entry(&write.key).or_default();
    }
    let lengths = intents.keys().map(|key| key.len());
    if let Some(bytes) = lengths.clone().find(|&bytes| bytes > KEY_BYTES_MAX) {
        return Err(MetadataError::Invalid(format!(
            "a key of {bytes} bytes exceeds the limit of {KEY_BYTES_MAX} in ZooKeeper"
        )));
    }
    let mut room = INLINE_BYTES_MAX.saturating_sub(2 * lengths.sum::<usize>());
    for write in &txn.writes {
        intents.entry(&write.key).or_default().change = match &write.value {
            None => Change::Delete,
            Some(value) => {
                let (parts, inline) = match value.len() <= room.clamp(TINY_BYTES, NODE_BYTES_MAX) {
                    true => (0, value.clone()),
                    false => (parts::count(value), Bytes::new()),
                };
                room = room.saturating_sub(inline.len());
                let record = ValueRecord {
                    tag: Id::draw(),
                    lease: write.lease,
                    parts,
                    inline,
                };
                Change::Put(record, value)
            }
        };
    }
    Ok(intents)
}

impl<'a> Commit<'a> {
    async fn run(&mut self) -> Result<Outcome> {
        let Keyspace { zk, index, .. } = self.space;
        let keys: Vec<&str> = self.intents.keys().copied().collect();
        let leases: BTreeSet<_> = self.txn.leases().map(layout::lease_path).collect();
        let leases = Vec::from_iter(leases);
        let (mut has_caught_up, mut refusal) = (false, String::new());
        for _ in 0..ATTEMPTS_MAX {
            let (stored, leaves, alive) = try_join3(
                read::stored(zk, &keys),
                index.leaves(&keys),
                zk.read(&leases),
            )
            .await?;
            if !self.holds(&keys, &stored) || alive.iter().any(Option::is_none) {
                // A lagging read costs an accepted transaction only a retry, but proves no refusal.
                if has_caught_up {
                    return Ok(Outcome::Rejected);
                }
                self.space.catch_up().await?;
                has_caught_up = true;
                continue;
            }

            let mut plan = Plan::default();
            for ((key, intent), old) in self.intents.iter().zip(&stored) {
                let leaf = leaves.iter().find(|leaf| leaf.record.covers(key));
                plan.add(
                    key,
                    intent,
                    old.as_ref(),
                    leaf.expect("a leaf covers each key"),
                );
            }
            if !plan.crowded.is_empty() {
                for key in plan.crowded.values() {
                    index.make_room(key).await?;
                }
                continue;
            }
            for key in &plan.absent {
                self.space.make_family(key).await?;
            }
            if !std::mem::replace(&mut self.is_staged, true) {
                let mut staging = Vec::new();
                for (tag, value) in self.large_values() {
                    staging.push(parts::stage(zk, tag, value));
                }
                try_join_all(staging).await?;
            }

            let mut operations = plan.operations;
            operations.extend(leases.iter().map(|it| Operation::Check(it.clone(), ANY)));
            if !operations.iter().any(|it| matches!(it, Operation::Set(..))) {
                operations.push(Operation::Set(CLOCK.into(), Bytes::new(), ANY));
            }
            match zk.write(&operations).await? {
                Written::At(revision) => {
                    for leaf in plan.thinned {
                        index.note_thinned(leaf).await;
                    }
                    return Ok(Outcome::Applied(revision));
                }
                Written::Refused(why) => refusal = format!(", the last for {why}"),
            }
            let tags = self.large_values().into_iter().map(|(tag, _)| tag);
            parts::check_staged(zk, tags.collect()).await?;
        }
        Err(contended(&format!("commit{refusal}")))
    }

    /// `keys` are sorted.
    fn holds(&self, keys: &[&str], stored: &[Option<Stored>]) -> bool {
        self.txn.conditions.iter().all(|(key, expected)| {
            let found = &stored[keys.partition_point(|other| **other < **key)];
            found.as_ref().map(|found| found.revision) == *expected
        })
    }

    fn large_values(&self) -> Vec<(Id, &'a [u8])> {
        let large = |intent: &Intent<'a>| match &intent.change {
            Change::Put(record, value) if record.parts > 0 => Some((record.tag, *value)),
            _ => None,
        };
        self.intents.values().filter_map(large).collect()
    }
}

#[derive(Default)]
struct Plan<'a> {
    operations: Vec<Operation>,
    /// Leaves whose versions are checked.
    checked: BTreeSet<Id>,
    /// Leaves that must be split first, each with a key that needs it.
    crowded: BTreeMap<Id, &'a str>,
    /// Keys whose nodes are created, if only for a moment.
    absent: Vec<&'a str>,
    thinned: Vec<&'a Page>,
}

impl<'a> Plan<'a> {
    /// Whatever changes a key sets its node's data, for watches to hear and to learn the revision.
    fn add(&mut self, key: &'a str, intent: &Intent<'_>, old: Option<&Stored>, leaf: &'a Page) {
        use Operation::{Check, Create, Delete, Set};
        let path = layout::value_path(key);
        let Some(Stored {
            record: old,
            version,
            ..
        }) = old
        else {
            self.absent.push(key);
            self.operations.push(Create(path.clone(), Bytes::new()));
            if let Change::Put(new, _) = &intent.change {
                self.operations.push(Set(path, new.encode(), ANY));
                self.enter(key, new, leaf);
            } else {
                self.operations.push(Delete(path, ANY));
            }
            return;
        };
        // Without a condition, writers of one busy key need not take turns.
        let version = if intent.has_condition { *version } else { ANY };
        let same_tag = Check(leaf.entry(key, old.tag), ANY);
        match &intent.change {
            Change::None => self.operations.extend([Check(path, version), same_tag]),
            Change::Put(new, _) if (old.parts, new.parts) == (0, 0) && old.lease == new.lease => {
                let mut new = new.clone();
                new.tag = old.tag;
                let set = Set(path, new.encode(), version);
                self.operations.extend([set, same_tag]);
            }
            Change::Put(new, _) => {
                self.operations.push(Set(path, new.encode(), version));
                self.leave(key, old, leaf);
                self.enter(key, new, leaf);
            }
            Change::Delete => {
                let set = Set(path.clone(), Bytes::new(), version);
                self.operations.extend([set, Delete(path, ANY)]);
                self.leave(key, old, leaf);
                self.thinned.push(leaf);
            }
        }
    }

    /// Makes all that goes with a tag.
    fn enter(&mut self, key: &'a str, new: &ValueRecord, leaf: &Page) {
        self.change_entries(key, leaf, leaf.has_room(key));
        let create = |path| Operation::Create(path, Bytes::new());
        self.operations
            .extend(tag_paths(key, new, leaf).map(create));
        if new.parts > 0 {
            self.operations.push(parts::adopt(new.tag));
        }
    }

    fn leave(&mut self, key: &'a str, old: &ValueRecord, leaf: &Page) {
        self.change_entries(key, leaf, !leaf.record.splitting);
        let delete = |path| Operation::Delete(path, ANY);
        self.operations
            .extend(tag_paths(key, old, leaf).map(delete));
        self.operations.extend(parts::delete(old.tag, old.parts));
    }

    fn change_entries(&mut self, key: &'a str, leaf: &Page, is_allowed: bool) {
        if !is_allowed {
            self.crowded.insert(leaf.id, key);
        } else if self.checked.insert(leaf.id) {
            self.operations.push(leaf.unchanged());
        }
    }
}

/// The key's entries in the index and under its lease.
fn tag_paths(key: &str, record: &ValueRecord, leaf: &Page) -> impl Iterator<Item = String> + use<> {
    let link = |lease| format!("{}/{}", layout::leased_path(lease), layout::name_of(key));
    [leaf.entry(key, record.tag)]
        .into_iter()
        .chain(record.lease.map(link))
}
