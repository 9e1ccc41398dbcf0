//! Everything that changes a member's file. Jobs take effect in order and a crash keeps a prefix of
//! them, so a sync for one also makes all before it durable.

use std::sync::Arc;

use bytes::Bytes;
use geminga_coord::embedded::tables::LEASES;
use redb::{Database, Durability, WriteTransaction};

use super::file::Place;
use super::pieces;
use super::records::{Held, Piece, Standing};
use super::state::{Effects, State};
use super::tables::{self, LOG, RECORDS, SPENT, STANDING};
use crate::types::{Entry, SnapshotMeta};

pub(super) enum Job {
    /// A vote, or joining a group.
    Promise(Standing),
    Append(Vec<(u64, Bytes)>),
    /// Removes the entries from this index on.
    Truncate(u64),
    /// Removes the entries up to the one that it names.
    Purge(Standing),
    Apply(Vec<Entry>),
    Gather(Piece),
    Discard,
    Install(SnapshotMeta),
}

impl Job {
    /// Losing any other job in a crash leaves entries that will be applied or removed again. Pieces
    /// are synced so that the last does not wait for them all.
    fn needs_sync(&self) -> bool {
        matches!(
            self,
            Self::Promise(_) | Self::Append(_) | Self::Gather(_) | Self::Install(_)
        )
    }
}

pub(super) enum Done {
    Stored,
    Applied(Effects),
    /// With all the leases.
    Installed(Vec<Held>),
}

pub(super) struct Writer {
    pub(super) database: Arc<Database>,
    pub(super) place: Place,
    pub(super) state: State,
    pub(super) outcome_entries: u64,
}

impl Writer {
    /// Does `jobs` in one transaction. Also returns the file's size.
    pub(super) fn commit(&mut self, jobs: Vec<Job>) -> Result<(Vec<Done>, u64), redb::Error> {
        let mut write = begin(&self.database)?;
        if !jobs.iter().any(Job::needs_sync) {
            write.set_durability(Durability::None)?;
        }
        let done = jobs.into_iter().map(|job| self.perform(&write, job));
        let done = done.collect::<Result<_, _>>()?;
        write.commit()?;
        Ok((done, self.place.bytes()))
    }

    fn perform(&mut self, write: &WriteTransaction, job: Job) -> Result<Done, redb::Error> {
        match job {
            Job::Promise(standing) => store_standing(write, &standing)?,
            Job::Append(entries) => {
                let mut log = write.open_table(LOG)?;
                for (index, entry) in entries {
                    log.insert(index, &entry[..])?;
                }
            }
            Job::Truncate(from) => write.open_table(LOG)?.retain_in(from.., |_, _| false)?,
            Job::Purge(standing) => {
                if let Some(purged) = &standing.purged {
                    let mut log = write.open_table(LOG)?;
                    log.retain_in(..=purged.index, |_, _| false)?;
                }
                store_standing(write, &standing)?;
            }
            Job::Apply(entries) => {
                let effects = self.state.apply(write, entries, self.outcome_entries)?;
                return Ok(Done::Applied(effects));
            }
            Job::Gather(piece) => pieces::gather(write, &piece)?,
            Job::Discard => pieces::discard(write)?,
            Job::Install(applied) => {
                pieces::install(write, &applied)?;
                self.state = State::load(write)?;
                return Ok(Done::Installed(all_leases(write)?));
            }
        }
        Ok(Done::Stored)
    }
}

pub(super) fn begin(database: &Database) -> Result<WriteTransaction, redb::Error> {
    let mut write = database.begin_write()?;
    // Costs a second sync. With one, redb takes damage to the last commit for a crash in the middle
    // of it and goes back to the one before, which would silently withdraw a vote or an entry.
    write.set_two_phase_commit(true);
    Ok(write)
}

pub(super) fn store_standing(
    write: &WriteTransaction,
    standing: &Standing,
) -> Result<(), redb::Error> {
    let mut records = write.open_table(RECORDS)?;
    records.insert(STANDING, &standing.encode()[..])?;
    Ok(())
}

pub(super) fn all_leases(write: &WriteTransaction) -> Result<Vec<Held>, redb::Error> {
    let (terms, spent) = (write.open_table(LEASES)?, write.open_table(SPENT)?);
    tables::read_leases(&terms, &spent, 0, usize::MAX)
}
