//! The embedded store: one redb file, served by its own thread so that no shard waits on it.
//!
//! The thread takes every request that is waiting, answers the reads, and commits the writes
//! together. After a failed write or sync it answers nothing but that failure.
//!
//! Leases are stored, but their renewals are not: after a restart, or a stall, each has its whole
//! time again and some grace. With no lease the thread wakes only for requests.

mod database;
pub mod file;
pub mod tables;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt};
use geminga_shard::mailbox::{self, Sender};
use geminga_shard::sync::Stop;

use self::database::{Change, Database};
pub use self::file::{OpenError, is_replicated};
use self::worker::Worker;
use crate::{
    Answer, Lease, LeaseId, Metadata, MetadataError, Outcome, Revision, Store, Txn, Versioned,
    Watch,
};

/// Requests that may wait for the thread, and so also the most that share a sync. Further callers
/// wait their turn.
const QUEUE_MAX: usize = 1024;

type Reply<T> = oneshot::Sender<Result<T, MetadataError>>;

enum Request {
    Get(String, Reply<Option<Versioned>>),
    List {
        prefix: String,
        from: String,
        limit: usize,
        reply: Reply<Vec<(String, Versioned)>>,
    },
    Change(Change, Reply<Option<Revision>>),
    Renew(LeaseId, Reply<bool>),
    Watch(String, Reply<Watch>),
    Close,
}

#[derive(Default)]
struct Failure {
    error: OnceLock<MetadataError>,
    happened: Stop,
}

impl Failure {
    /// Runs `operation` unless an earlier one has failed.
    fn guard<T>(
        &self,
        path: &Path,
        operation: impl FnOnce() -> Result<T, redb::Error>,
    ) -> Result<T, MetadataError> {
        if let Some(error) = self.error.get() {
            return Err(error.clone());
        }
        operation().map_err(|cause| {
            let error = MetadataError::Failed(format!("{}: {cause}", path.display()));
            let error = self.error.get_or_init(|| error).clone();
            self.happened.stop();
            error
        })
    }
}

/// Owns the store's thread. Dropping it closes the store.
pub struct Embedded {
    requests: Sender<Request>,
    failure: Arc<Failure>,
    thread: Option<JoinHandle<()>>,
}

impl Embedded {
    /// Opens the file at `path`, creating it and its directory if need be. Blocks.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, OpenError> {
        let path = path.as_ref();
        Database::open(path)
            .and_then(|database| Self::start(database, path.to_owned()))
            .map_err(|reason| OpenError::new(path, reason))
    }

    fn start(database: Database, path: PathBuf) -> Result<Self, String> {
        let (requests, inbox) = mailbox::channel(QUEUE_MAX);
        let failure = Arc::new(Failure::default());
        let reported = failure.clone();
        let thread = std::thread::Builder::new()
            .name("metadata".to_owned())
            .spawn(move || Worker::new(database, path, reported).serve(inbox))
            .map_err(|error| format!("its thread did not start: {error}"))?;
        Ok(Self {
            requests,
            failure,
            thread: Some(thread),
        })
    }

    pub fn metadata(&self) -> Metadata {
        Metadata::new(Arc::new(Client(self.requests.clone())))
    }

    /// Resolves once the file has failed. That is final, so the node should stop.
    pub fn failed(&self) -> impl Future<Output = MetadataError> + Send + use<> {
        let failure = self.failure.clone();
        async move {
            failure.happened.wait().await;
            let error = failure.error.get();
            error.expect("the error is set before the signal").clone()
        }
    }

    /// Blocks until the requests made so far are served and the file is closed. Later requests get
    /// [`MetadataError::Closed`].
    pub fn close(self) {}
}

impl Drop for Embedded {
    fn drop(&mut self) {
        // Not `block_on`, which may not be nested inside the caller's executor.
        while let Err(mailbox::TrySendError::Full(_)) = self.requests.try_send(Request::Close) {
            std::thread::yield_now();
        }
        if let Some(Err(_)) = self.thread.take().map(JoinHandle::join) {
            tracing::error!("the metadata store's thread panicked");
        }
    }
}

struct Client(Sender<Request>);

impl Client {
    async fn call<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> Result<T, MetadataError> {
        let (reply, answer) = oneshot::channel();
        if self.0.send(request(reply)).await.is_err() {
            return Err(MetadataError::Closed);
        }
        answer.await.unwrap_or(Err(MetadataError::Closed))
    }
}

impl Store for Client {
    fn get(&self, key: String) -> Answer<'_, Option<Versioned>> {
        self.call(|reply| Request::Get(key, reply)).boxed()
    }

    fn list(
        &self,
        prefix: String,
        from: String,
        limit: usize,
    ) -> Answer<'_, Vec<(String, Versioned)>> {
        self.call(move |reply| Request::List {
            prefix,
            from,
            limit,
            reply,
        })
        .boxed()
    }

    fn commit(&self, txn: Txn) -> BoxFuture<'_, Outcome> {
        self.call(|reply| Request::Change(Change::Txn(txn), reply))
            .map(|answer| match answer {
                Ok(Some(revision)) => Outcome::Applied(revision),
                Ok(None) => Outcome::Rejected,
                Err(error) => Outcome::Unknown(error),
            })
            .boxed()
    }

    fn grant(&self, ttl: Duration) -> Answer<'_, Lease> {
        let lease = Lease::draw(ttl);
        self.call(move |reply| Request::Change(Change::Grant(lease), reply))
            .map_ok(move |_| lease)
            .boxed()
    }

    fn renew(&self, lease: Lease) -> Answer<'_, bool> {
        self.call(move |reply| Request::Renew(lease.id, reply))
            .boxed()
    }

    fn revoke(&self, lease: LeaseId) -> Answer<'_, ()> {
        self.call(move |reply| Request::Change(Change::End(lease), reply))
            .map_ok(drop)
            .boxed()
    }

    fn watch(&self, prefix: String) -> Answer<'_, Watch> {
        self.call(|reply| Request::Watch(prefix, reply)).boxed()
    }
}

#[cfg(test)]
mod crashes;
#[cfg(test)]
mod tests;
