//! Reading the file of a member that is not running.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, ready};
use geminga_coord::embedded::OpenError;
use geminga_coord::embedded::file::Kind;
use geminga_coord::embedded::tables::Rows;
use geminga_coord::{
    Answer, Lease, LeaseId, Metadata, MetadataError, Outcome, Store, Txn, Versioned, Watch,
};
use openraft::LogIdOptionExt;
use redb::{Database, WriteTransaction};

use super::Limits;
use super::state::State;
use super::tables::{self, LOG, RECORDS};

/// The keys of a stopped member as they would be if all of its log were committed. A member alone
/// cannot tell which entries are, and the last may have been acknowledged.
///
/// Writes are refused, reads block, and the file stays locked until the last handle is dropped.
pub fn read_stopped(path: impl AsRef<Path>) -> Result<Metadata, OpenError> {
    let path = path.as_ref();
    let open = || {
        let database = Kind::Replicated.load(0, |builder| builder.open(path))?;
        let replayed = replay(&database).map_err(|error| Kind::Replicated.explain(error))?;
        let reason = "this member never joined a group, so it holds no metadata";
        Ok(Stopped {
            path: path.to_owned(),
            replayed: Mutex::new(replayed.ok_or(reason)?),
            _database: database,
        })
    };
    let stopped = open().map_err(|reason: String| OpenError::new(path, reason))?;
    Ok(Metadata::new(Arc::new(stopped)))
}

/// The transaction is never committed.
fn replay(database: &Database) -> Result<Option<WriteTransaction>, redb::Error> {
    let write = database.begin_write()?;
    let standing = tables::read_standing(&write.open_table(RECORDS)?)?;
    let mut state = State::load(&write)?;
    let (first, mut entries) = (state.applied.last_log_id.next_index(), Vec::new());
    let keep = &mut |entry, _| entries.push(entry);
    tables::read_log(&write.open_table(LOG)?, first, u64::MAX, keep)?;
    state.apply(&write, entries, Limits::default().outcome_entries)?;
    let joined = standing.group.is_some() && state.applied.last_log_id.is_some();
    Ok(joined.then_some(write))
}

struct Stopped {
    path: PathBuf,
    replayed: Mutex<WriteTransaction>,
    _database: Database,
}

impl Stopped {
    fn read<T: Send + 'static>(
        &self,
        look: impl FnOnce(&WriteTransaction) -> Result<T, redb::Error>,
    ) -> Answer<'_, T> {
        let found = look(&self.replayed.lock().expect("no holder of the lock panics"));
        let failed = |error| MetadataError::Failed(format!("{}: {error}", self.path.display()));
        ready(found.map_err(failed)).boxed()
    }
}

fn read_only() -> MetadataError {
    MetadataError::Invalid("the directory of a stopped coord member can only be read".to_owned())
}

impl Store for Stopped {
    fn get(&self, key: String) -> Answer<'_, Option<Versioned>> {
        self.read(|write| Rows::uncommitted(write)?.get(&key))
    }

    fn list(
        &self,
        prefix: String,
        from: String,
        limit: usize,
    ) -> Answer<'_, Vec<(String, Versioned)>> {
        self.read(|write| Rows::uncommitted(write)?.list(&prefix, &from, limit, usize::MAX))
    }

    fn commit(&self, _: Txn) -> BoxFuture<'_, Outcome> {
        ready(Outcome::Unknown(read_only())).boxed()
    }

    fn grant(&self, _: Duration) -> Answer<'_, Lease> {
        ready(Err(read_only())).boxed()
    }

    fn renew(&self, _: Lease) -> Answer<'_, bool> {
        ready(Err(read_only())).boxed()
    }

    fn revoke(&self, _: LeaseId) -> Answer<'_, ()> {
        ready(Err(read_only())).boxed()
    }

    /// Nothing changes, so it says nothing.
    fn watch(&self, _: String) -> Answer<'_, Watch> {
        let watch: Watch = Box::pin(futures::stream::pending());
        ready(Ok(watch)).boxed()
    }
}
