//! ZooKeeper 3.6 or later as the store, at its default limits.
//!
//! ZooKeeper has none of the five things that a store needs, so each is built:
//!
//! | Need | How | In |
//! |---|---|---|
//! | Ordered pages | A tree of pages, whose children name the keys | `index` |
//! | Revisions | A key's revision is the id of the ZooKeeper transaction that wrote it | `commit` |
//! | Large values | They are written ahead in parts, which the transaction adopts | `parts` |
//! | Linearizable reads | A read follows a write through the quorum | `keyspace` |
//! | Leases of any length | They are ordinary nodes, which every client times | `leases` |
//!
//! Nothing depends on a session, so a client leaves a doubtful server at once. It has a tokio
//! thread to itself, so that no other work can delay a renewal.

mod access;
mod commit;
mod connection;
mod index;
mod keyspace;
mod layout;
mod leases;
mod opening;
mod parts;
mod read;
mod servers;
mod upkeep;

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;

pub use self::access::{Config, check_path};
use self::keyspace::Keyspace;
use self::servers::Servers;
use crate::client_thread::ClientThread;
use crate::metadata::{FAILURE_PAUSE, REMOTE_TIME_OUT};
use crate::{
    Answer, Lease, LeaseId, Metadata, MetadataError, Outcome, Store, Txn, Versioned, Watch,
};

/// Reads that may be under way, and commits. A session's requests are served in order, so more
/// would only hold up the renewals, which do not wait for a turn.
const READS_MAX: usize = 256;
const COMMITS_MAX: usize = 64;

/// How often a step is planned anew because others changed what it had read.
const ATTEMPTS_MAX: usize = 100;

type Result<T, E = MetadataError> = std::result::Result<T, E>;

fn contended(what: &str) -> MetadataError {
    MetadataError::Unavailable(format!(
        "ZooKeeper refused {ATTEMPTS_MAX} attempts to {what}"
    ))
}

/// Owns the client's thread. After it is dropped, requests get [`MetadataError::Closed`].
pub struct ZooKeeper {
    metadata: Metadata,
    _thread: ClientThread,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("no ZooKeeper server is named")]
    NoServer,
    #[error("{0:?} is not the HOST:PORT of a ZooKeeper server")]
    Address(String),
    #[error("{0}")]
    Path(&'static str),
    #[error("zookeeper.{0}")]
    Config(&'static str),
    #[error(transparent)]
    File(#[from] geminga_netproto::tls::FileError),
    #[error("the ZooKeeper client's thread did not start: {0}")]
    Thread(#[from] std::io::Error),
}

impl ZooKeeper {
    /// Each of `addresses` is the `HOST:PORT` of a server of one ensemble. None need be up yet.
    /// Everything is kept under `path`, or under `/geminga` if that is empty.
    pub fn start(
        addresses: &[impl AsRef<str>],
        path: &str,
        config: &Config,
    ) -> Result<Self, StartError> {
        let servers = Arc::new(Servers::new(addresses, path, config)?);
        let thread = ClientThread::start("zookeeper")?;
        let runtime = thread.runtime();
        runtime.spawn(servers.clone().stay_connected());
        runtime.spawn(upkeep::end_silent_leases(servers.clone()));
        runtime.spawn(upkeep::tidy(servers.clone()));
        let metadata = Metadata::new(Arc::new(Client {
            runtime,
            servers,
            reads: Arc::new(Semaphore::new(READS_MAX)),
            commits: Arc::new(Semaphore::new(COMMITS_MAX)),
        }));
        Ok(Self {
            metadata,
            _thread: thread,
        })
    }

    pub fn metadata(&self) -> Metadata {
        self.metadata.clone()
    }
}

struct Client {
    runtime: Handle,
    servers: Arc<Servers>,
    reads: Arc<Semaphore>,
    commits: Arc<Semaphore>,
}

impl Client {
    fn call<'a, T, F>(
        &'a self,
        turns: Option<&'a Arc<Semaphore>>,
        call: impl FnOnce(Arc<Keyspace>) -> F + Send + 'static,
    ) -> Answer<'a, T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let servers = self.servers.clone();
        let work = async move {
            let answer = call(servers.keyspace().await?).await;
            if let Err(MetadataError::Unavailable(_)) = answer {
                tokio::time::sleep(FAILURE_PAUSE).await;
            }
            answer
        };
        let work = work.boxed();
        Box::pin(async move {
            let turn = match turns {
                Some(turns) => Some(turns.clone().acquire_owned().await),
                None => None,
            };
            // The work goes on if the caller leaves, and keeps the turn.
            let joined = self.runtime.spawn(work.inspect(|_| drop(turn))).await;
            joined.unwrap_or(Err(MetadataError::Closed))
        })
    }
}

impl Store for Client {
    fn get(&self, key: String) -> Answer<'_, Option<Versioned>> {
        if key.is_empty() || key.len() > layout::KEY_BYTES_MAX {
            return ready(Ok(None)).boxed();
        }
        self.call(Some(&self.reads), |space| async move {
            read::get(&space, &key).await
        })
    }

    fn list(
        &self,
        prefix: String,
        from: String,
        limit: usize,
    ) -> Answer<'_, Vec<(String, Versioned)>> {
        if limit == 0 || !from.starts_with(&prefix) {
            return ready(Ok(Vec::new())).boxed();
        }
        self.call(Some(&self.reads), move |space| async move {
            read::list(&space, &prefix, from, limit).await
        })
    }

    fn commit(&self, txn: Txn) -> BoxFuture<'_, Outcome> {
        self.call(Some(&self.commits), |space| async move {
            commit::commit(&space, &txn).await
        })
        .map(|answer| answer.unwrap_or_else(Outcome::Unknown))
        .boxed()
    }

    fn grant(&self, ttl: Duration) -> Answer<'_, Lease> {
        self.call(None, move |space| async move {
            leases::grant(&space, ttl).await
        })
    }

    /// Gives up on a silent server while there is still time to renew through another.
    fn renew(&self, lease: Lease) -> Answer<'_, bool> {
        let limit = REMOTE_TIME_OUT.min(lease.ttl / 3);
        self.call(None, move |space| async move {
            leases::renew(&space, lease, limit).await
        })
    }

    fn revoke(&self, lease: LeaseId) -> Answer<'_, ()> {
        self.call(Some(&self.commits), move |space| async move {
            leases::revoke(&space, lease).await
        })
    }

    fn watch(&self, prefix: String) -> Answer<'_, Watch> {
        self.call(Some(&self.reads), |space| async move {
            space.watch(prefix).await
        })
    }
}
