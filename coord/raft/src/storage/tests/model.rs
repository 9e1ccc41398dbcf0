//! Random logs, applied to the store and to plain maps, across snapshots and restarts.

use geminga_shard::random::below;
use geminga_shard::sim::{self, Simulation};
use openraft::{LogIdOptionExt, StoredMembership};

use super::*;

#[derive(Clone, Default)]
pub(super) struct Model {
    pub(super) contents: Contents,
    /// Nothing is ever dropped from these.
    outcomes: BTreeMap<WriteId, Written>,
    sent: Vec<Command>,
    changes: Vec<(Revision, String)>,
}

impl Model {
    /// Draws the next entry, and applies it.
    pub(super) fn step(&mut self, term: u64) -> (Entry, Written) {
        let index = self.contents.applied.last_log_id.next_index();
        let entry = match index {
            0 => founding(),
            _ => entry(term, index, self.draw(term, index)),
        };
        self.contents.applied.last_log_id = Some(entry.log_id);
        let written = match &entry.payload {
            EntryPayload::Normal(command) => self.apply(command, term, Revision(index)),
            EntryPayload::Membership(members) => {
                let stored = StoredMembership::new(Some(entry.log_id), members.clone());
                self.contents.applied.last_membership = stored;
                Written::Applied(Revision(index))
            }
            EntryPayload::Blank => unreachable!(),
        };
        (entry, written)
    }

    fn draw(&mut self, term: u64, index: u64) -> Command {
        let some_lease = || lease(1 + below(7));
        let what = match below(16) {
            0..3 if !self.sent.is_empty() => {
                let back = below(self.sent.len().min(12) as u64) as usize;
                return self.sent[self.sent.len() - 1 - back].clone();
            }
            3 => {
                let (term, leases) = (term - below(2), vec![some_lease().id, some_lease().id]);
                return Command::Expire { term, leases };
            }
            4 => return Command::Spend(vec![(some_lease().id, Duration::from_millis(below(9)))]),
            5 => Write::Revoke(some_lease().id),
            6..10 => Write::Grant(some_lease()),
            _ => {
                let (mut txn, first) = (Txn::new(), below(20));
                for key in (first..=first + below(3)).map(|number| format!("/{number}")) {
                    txn = match (below(12), self.contents.keys.get(&key)) {
                        (0, _) => txn.if_absent(&key),
                        (1, _) => txn.if_revision(&key, Revision(below(index))),
                        (2..6, Some(row)) => txn.if_revision(&key, row.revision),
                        _ => txn,
                    };
                    let repeats = (1 << below(10)) - 1;
                    let value = Bytes::from(index.to_le_bytes().repeat(repeats));
                    txn = match below(5) {
                        0 => txn.delete(key),
                        1 => txn.put_leased(key, value, some_lease().id),
                        _ => txn.put(key, value),
                    };
                }
                Write::Commit(txn)
            }
        };
        self.sent
            .push(write(index, index - 1 - below(index.min(3)), what));
        self.sent.last().unwrap().clone()
    }

    fn apply(&mut self, command: &Command, term: u64, revision: Revision) -> Written {
        match command {
            Command::Write { id, .. } if revision.0 - id.after > SMALL.outcome_entries => {
                return Written::Forgotten;
            }
            Command::Write { id, write } => {
                if !self.outcomes.contains_key(id) {
                    let written = match self.write(write, revision) {
                        true => Written::Applied(revision),
                        false => Written::Rejected,
                    };
                    self.outcomes.insert(*id, written);
                }
                return self.outcomes[id];
            }
            Command::Expire { term: decided, .. } if *decided != term => return Written::Rejected,
            Command::Expire { leases, .. } => leases.iter().for_each(|id| self.end(*id, revision)),
            Command::Spend(times) => {
                for (id, time) in times {
                    let held = self.contents.leases.entry(*id);
                    held.and_modify(|(_, spent)| *spent = *time);
                }
            }
        }
        Written::Applied(revision)
    }

    fn write(&mut self, write: &Write, revision: Revision) -> bool {
        let Contents { keys, leases, .. } = &mut self.contents;
        match write {
            Write::Grant(lease) if leases.contains_key(&lease.id) => return false,
            Write::Grant(lease) => drop(leases.insert(lease.id, (*lease, Duration::ZERO))),
            Write::Revoke(id) => self.end(*id, revision),
            Write::Commit(txn) => {
                let (conditions, writes) = txn.parts();
                let found = |key: &String| keys.get(key).map(|row| row.revision);
                let mut named = writes.iter().filter_map(|write| write.lease);
                if conditions.iter().any(|(key, wanted)| found(key) != *wanted)
                    || named.any(|id| !leases.contains_key(&id))
                {
                    return false;
                }
                for write in writes {
                    let existed = keys.remove(&write.key).is_some();
                    if let Some(value) = write.value.clone() {
                        let row = Versioned {
                            value,
                            revision,
                            lease: write.lease,
                        };
                        keys.insert(write.key.clone(), row);
                    }
                    if existed || write.value.is_some() {
                        self.changes.push((revision, write.key.clone()));
                    }
                }
            }
        }
        true
    }

    fn end(&mut self, id: LeaseId, revision: Revision) {
        self.contents.leases.remove(&id);
        let ended = self
            .contents
            .keys
            .extract_if(.., |_, row| row.lease == Some(id));
        self.changes.extend(ended.map(|(key, _)| (revision, key)));
    }
}

/// The store that goes on is now and then another, made by a snapshot over what it held before.
async fn run() -> Result<(), String> {
    let mut files = [SimulatedFile::default(), SimulatedFile::default()];
    let mut stores = [start(&files[0], SMALL), start(&files[1], SMALL)];
    let mut model = Model::default();
    for round in 0..20 {
        let before = stores[0].revision();
        let steps = (0..=below(8)).map(|_| model.step(1 + round / 4));
        let (entries, expected): (Vec<_>, Vec<_>) = steps.unzip();
        let decoded = entries
            .iter()
            .map(|it| decode_entry(&encode_entry(it)).unwrap());
        let results = stores[0].apply(decoded.collect()).await.unwrap();
        if results != expected {
            return Err(format!("{results:?} in place of {expected:?}"));
        }
        for after in [before, Revision(below(before.0))] {
            let changes = model.changes.iter().filter(|(at, _)| *at > after);
            let changes: Vec<_> = changes.cloned().collect();
            match stores[0].changes(after) {
                Some(found) => {
                    assert_eq!((found.keys, found.through), (changes, stores[0].revision()))
                }
                None => assert!(after < before || changes.len() > SMALL.ring_bytes / 52),
            }
        }
        match below(6) {
            0 => {
                copy(&stores[0], &stores[1]).await;
                stores.swap(0, 1);
                files.swap(0, 1);
            }
            1 => {
                stores[0].close().await;
                stores[0] = start(&files[0], SMALL);
            }
            _ => {}
        }
        assert_eq!(contents(&stores[0]).await, model.contents);
    }
    let pieces = pieces_of(&stores[0]).await;
    let outcomes = pieces
        .iter()
        .map(|it| Piece::decode(it).unwrap().outcomes.len());
    assert!(outcomes.sum::<usize>() as u64 <= SMALL.outcome_entries);
    Ok(())
}

#[test]
fn any_log_leaves_the_state_that_plain_maps_have() {
    for seed in sim::seeds(20) {
        sim::run(seed, async { run().await.unwrap() });
    }
}

#[test]
fn a_store_that_remembers_no_outcomes_is_caught() {
    let planted = |seed| Simulation::new(seed).plant("outcomes_are_not_remembered");
    assert!((0..5).any(|seed| planted(seed).run(async { run().await.is_err() })));
}
