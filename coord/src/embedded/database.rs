//! The embedded store's file, and blocking operations on it.
//!
//! The two tables of leases are made by the first grant, and opened only while a lease exists.

use std::path::Path;

use geminga_shard::time;
use redb::{ReadableDatabase, ReadableTable, TableError};

use super::file::{FACTS, Kind};
use super::tables::{self, Batch, LEASED, LEASES, Leases, Rows, Touched};
use crate::{Lease, LeaseId, Revision, Txn, Versioned};

/// The fact that holds the last revision.
const REVISION: &str = "revision";

pub(super) enum Change {
    Txn(Txn),
    Grant(Lease),
    End(LeaseId),
}

pub(super) struct Database {
    file: redb::Database,
    pub(super) leases: Leases,
}

impl Database {
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        let file = Kind::Standalone.open(path, &|_| Ok(()))?;
        Self::new(file).map_err(|error| Kind::Standalone.explain(error))
    }

    pub(super) fn new(file: redb::Database) -> Result<Self, redb::Error> {
        let read = file.begin_read()?;
        let mut leases = match read.open_table(LEASES) {
            Err(TableError::TableDoesNotExist(_)) => Leases::default(),
            terms => tables::load_leases(&terms?, &read.open_table(LEASED)?)?,
        };
        leases.excuse_until(time::now());
        Ok(Self { file, leases })
    }

    pub(super) fn get(&self, key: &str) -> Result<Option<Versioned>, redb::Error> {
        Rows::committed(&self.file.begin_read()?, !self.leases.is_empty())?.get(key)
    }

    pub(super) fn list(
        &self,
        prefix: &str,
        from: &str,
        limit: usize,
    ) -> Result<Vec<(String, Versioned)>, redb::Error> {
        let rows = Rows::committed(&self.file.begin_read()?, !self.leases.is_empty())?;
        rows.list(prefix, from, limit, usize::MAX)
    }

    /// Applies `changes` in order and makes them durable together. `None` marks a rejected one.
    pub(super) fn commit<'a>(
        &mut self,
        changes: impl IntoIterator<Item = &'a Change>,
        touched: Touched<'_>,
    ) -> Result<Vec<Option<Revision>>, redb::Error> {
        let mut write = self.file.begin_write()?;
        // Costs a second sync, and spares a walk of the whole file after a crash.
        write.set_quick_repair(true);
        let mut outcomes = Vec::new();
        {
            let mut facts = write.open_table(FACTS)?;
            let mut revision = facts.get(REVISION)?.map_or(0, |stored| stored.value());
            let mut batch = Batch::new(&write, &mut self.leases)?;
            for change in changes {
                let applied = match change {
                    Change::Txn(txn) => batch.apply(txn, Revision(revision + 1), touched)?,
                    Change::Grant(lease) => batch.grant(*lease)?,
                    Change::End(id) => batch.end(*id, touched)?,
                };
                revision += u64::from(applied);
                outcomes.push(applied.then_some(Revision(revision)));
            }
            facts.insert(REVISION, revision)?;
        }
        if outcomes.iter().any(Option::is_some) {
            write.commit()?;
        } else {
            write.abort()?;
        }
        Ok(outcomes)
    }
}
