//! What committed entries do to the keys, leases and outcomes. It depends on nothing but the log, so
//! every member comes to the same state.

use std::collections::BTreeSet;

use geminga_coord::embedded::tables::{Batch, LEASED, LEASES, Leases, load_leases};
use geminga_coord::served::{Write, WriteId, Written};
use geminga_coord::{LeaseId, Revision};
use geminga_shard::planted;
use openraft::{EntryPayload, StoredMembership};
use redb::{ReadableTable, Table, WriteTransaction};

use super::records::{self, Held};
use super::tables::{self, APPLIED, OUTCOMES, OutcomeKey, RECORDS, SPENT, outcome_key};
use crate::types::{Command, Entry, SnapshotMeta};

/// What is kept in memory beside the tables.
pub(super) struct State {
    pub(super) applied: SnapshotMeta,
    leases: Leases,
}

/// What some entries did.
#[derive(Default)]
pub(super) struct Effects {
    /// One for each entry.
    pub(super) results: Vec<Written>,
    pub(super) keys: Vec<(Revision, String)>,
    /// The leases that changed, as they are now.
    pub(super) leases: Vec<(LeaseId, Option<Held>)>,
}

impl State {
    pub(super) fn load(write: &WriteTransaction) -> Result<Self, redb::Error> {
        Ok(Self {
            applied: tables::read_applied(&write.open_table(RECORDS)?)?,
            leases: load_leases(&write.open_table(LEASES)?, &write.open_table(LEASED)?)?,
        })
    }

    pub(super) fn apply(
        &mut self,
        write: &WriteTransaction,
        entries: Vec<Entry>,
        outcome_entries: u64,
    ) -> Result<Effects, redb::Error> {
        let mut run = Run {
            batch: Batch::new(write, &mut self.leases)?,
            outcomes: write.open_table(OUTCOMES)?,
            spent: write.open_table(SPENT)?,
            revision: Revision::NONE,
            oldest_after: 0,
            changed_keys: Vec::new(),
            changed_leases: BTreeSet::new(),
        };
        let mut results = Vec::with_capacity(entries.len());
        for Entry { log_id, payload } in entries {
            run.revision = Revision(log_id.index);
            run.oldest_after = log_id.index.saturating_sub(outcome_entries);
            results.push(match payload {
                EntryPayload::Blank => Written::Applied(run.revision),
                EntryPayload::Membership(members) => {
                    let id = Some(log_id);
                    self.applied.last_membership = StoredMembership::new(id, members);
                    Written::Applied(run.revision)
                }
                EntryPayload::Normal(command) => run.command(command, log_id.leader_id.term)?,
            });
            self.applied.last_log_id = Some(log_id);
        }
        let forgotten = ..(run.oldest_after, 0_u128, 0_u64);
        run.outcomes.retain_in(forgotten, |_, _| false)?;
        let applied = records::encode_applied(&self.applied);
        write.open_table(RECORDS)?.insert(APPLIED, &applied[..])?;

        let mut leases = Vec::new();
        for id in run.changed_leases {
            let next = tables::read_leases(&write.open_table(LEASES)?, &run.spent, id.0, 1)?;
            leases.push((id, next.into_iter().find(|(lease, _)| lease.id == id)));
        }
        Ok(Effects {
            results,
            keys: run.changed_keys,
            leases,
        })
    }
}

struct Run<'a> {
    batch: Batch<'a>,
    outcomes: Table<'a, OutcomeKey, u64>,
    spent: Table<'a, u64, u64>,
    /// That of the entry at hand.
    revision: Revision,
    /// No write with a lower `after` is decided from this entry on, so their outcomes can go.
    oldest_after: u64,
    changed_keys: Vec<(Revision, String)>,
    changed_leases: BTreeSet<LeaseId>,
}

impl Run<'_> {
    fn command(&mut self, command: Command, term: u64) -> Result<Written, redb::Error> {
        match command {
            Command::Write { id, write } => return self.write_once(id, &write),
            Command::Expire { term: decided, .. } if decided != term => {
                return Ok(Written::Rejected);
            }
            Command::Expire { leases, .. } => leases.into_iter().try_for_each(|id| self.end(id))?,
            Command::Spend(times) => {
                for (id, time) in times {
                    if self.batch.has_lease(id) {
                        self.spent.insert(id.0, time.as_millis() as u64)?;
                        self.changed_leases.insert(id);
                    }
                }
            }
        }
        Ok(Written::Applied(self.revision))
    }

    fn write_once(&mut self, id: WriteId, write: &Write) -> Result<Written, redb::Error> {
        // An `after` from the future would keep its row beyond its time.
        if !(self.oldest_after..self.revision.0).contains(&id.after) {
            return Ok(Written::Forgotten);
        }
        let key = outcome_key(&id);
        let known = self.outcomes.get(key)?.map(|revision| revision.value());
        let revision = match known {
            Some(revision) if !planted("outcomes_are_not_remembered") => revision,
            _ => {
                let revision = if self.write(write)? {
                    self.revision.0
                } else {
                    0
                };
                self.outcomes.insert(key, revision)?;
                revision
            }
        };
        Ok(match revision {
            0 => Written::Rejected,
            _ => Written::Applied(Revision(revision)),
        })
    }

    fn write(&mut self, write: &Write) -> Result<bool, redb::Error> {
        match write {
            Write::Commit(txn) => {
                let touched = &mut |key: &str| self.changed_keys.push((self.revision, key.into()));
                self.batch.apply(txn, self.revision, touched)
            }
            Write::Grant(lease) => {
                self.changed_leases.insert(lease.id);
                self.batch.grant(*lease)
            }
            Write::Revoke(id) => self.end(*id).map(|()| true),
        }
    }

    fn end(&mut self, id: LeaseId) -> Result<(), redb::Error> {
        let touched = &mut |key: &str| self.changed_keys.push((self.revision, key.into()));
        if self.batch.end(id, touched)? {
            self.spent.remove(id.0)?;
            self.changed_leases.insert(id);
        }
        Ok(())
    }
}
