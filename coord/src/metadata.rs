//! The handle through which everything reads and writes metadata, and the one way to learn what
//! became of a write whose outcome is unknown.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use crate::{Lease, LeaseId, RecordError, Txn, Watch};

/// How often [`Metadata::settle`] asks before it gives up. A remote back end takes a pause or
/// a time-out over each failure, which paces the attempts.
const SETTLE_ATTEMPTS_MAX: usize = 16;

/// How long a remote back end waits for a connection, and then for each answer.
pub(crate) const REMOTE_TIME_OUT: Duration = Duration::from_secs(5);

/// What a remote back end lets pass after a failure, so that a caller who asks again at once does
/// not spin, and [`Metadata::settle`] outlasts an election.
pub(crate) const FAILURE_PAUSE: Duration = Duration::from_millis(200);

pub(crate) const TTL_SECONDS_MAX: u64 = 3600;

/// Numbers the applied transactions of a store. A key has the revision of the one that last wrote
/// it, so a key that is deleted and created again never repeats a revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Revision(pub u64);

impl Revision {
    /// Below the revision of every key.
    pub const NONE: Revision = Revision(0);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Versioned {
    pub value: Bytes,
    pub revision: Revision,
    /// The lease with which the key will end.
    pub lease: Option<LeaseId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// Every write is durable, at this revision.
    Applied(Revision),
    /// A condition did not hold or a lease has ended, and nothing was written.
    Rejected,
    /// The transaction may have been applied, and may still be, later.
    Unknown(MetadataError),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MetadataError {
    /// Asking again may succeed.
    #[error("the metadata store did not answer: {0}")]
    Unavailable(String),
    /// The store serves nothing more until the process restarts.
    #[error("the metadata store failed: {0}")]
    Failed(String),
    #[error("the metadata store is closed")]
    Closed,
    /// The request was not sent, and never can be.
    #[error("the metadata transaction is not allowed: {0}")]
    Invalid(String),
    /// For callers: a value was read but cannot be understood.
    #[error(transparent)]
    Record(#[from] RecordError),
}

pub type Answer<'a, T> = BoxFuture<'a, Result<T, MetadataError>>;

/// A back end. Reads are linearizable, and a write is applied at most once.
pub trait Store: Send + Sync {
    fn get(&self, key: String) -> Answer<'_, Option<Versioned>>;

    /// Up to `limit` keys that start with `prefix` and are not below `from`, in byte order.
    fn list(
        &self,
        prefix: String,
        from: String,
        limit: usize,
    ) -> Answer<'_, Vec<(String, Versioned)>>;

    /// `txn` is within the limits.
    fn commit(&self, txn: Txn) -> BoxFuture<'_, Outcome>;

    /// `ttl` is in whole seconds. Time for which the store is down counts against no lease.
    fn grant(&self, ttl: Duration) -> Answer<'_, Lease>;

    fn renew(&self, lease: Lease) -> Answer<'_, bool>;

    fn revoke(&self, lease: LeaseId) -> Answer<'_, ()>;

    fn watch(&self, prefix: String) -> Answer<'_, Watch>;
}

#[derive(Clone)]
pub struct Metadata {
    pub(crate) store: Arc<dyn Store>,
}

impl Metadata {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store }
    }

    pub async fn get(&self, key: &str) -> Result<Option<Versioned>, MetadataError> {
        self.store.get(key.to_owned()).await
    }

    /// Up to `limit` keys that start with `prefix` and sort after the whole key `after`, in byte
    /// order. A page shorter than `limit` is the last.
    pub async fn list(
        &self,
        prefix: &str,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Vec<(String, Versioned)>, MetadataError> {
        let from = match after {
            Some(after) if after >= prefix => format!("{after}\0"),
            _ => prefix.to_owned(),
        };
        self.store.list(prefix.to_owned(), from, limit).await
    }

    /// Every key under `prefix`, fetched page by page, for sets that the caller holds in memory
    /// anyway. The pages are not one snapshot.
    pub async fn list_all(&self, prefix: &str) -> Result<Vec<(String, Versioned)>, MetadataError> {
        self.pages(prefix, 512).try_concat().await
    }

    /// The keys under `prefix` in pages, for sets of any size. An error ends it.
    pub fn pages(
        &self,
        prefix: &str,
        rows: usize,
    ) -> BoxStream<'static, Result<Vec<(String, Versioned)>, MetadataError>> {
        let start = (self.clone(), prefix.to_owned(), None::<String>);
        let next = move |state: Option<(Self, String, Option<String>)>| async move {
            let Some((metadata, prefix, after)) = state else {
                return Ok(None);
            };
            let page = metadata.list(&prefix, after.as_deref(), rows).await?;
            let last = page.get(rows - 1).map(|(key, _)| key.clone());
            Ok(Some((
                page,
                last.map(|last| (metadata, prefix, Some(last))),
            )))
        };
        stream::try_unfold(Some(start), next).boxed()
    }

    /// One attempt. Most callers want [`Metadata::settle`].
    pub async fn commit(&self, txn: Txn) -> Outcome {
        match txn.check_limits() {
            Ok(()) => self.store.commit(txn).await,
            Err(error) => Outcome::Unknown(error),
        }
    }

    /// Commits `txn`, repeating it while its outcome is unknown. If a repeat is rejected, an
    /// earlier attempt may be the reason, so the transaction's **first write** is read back as the
    /// witness of who won.
    ///
    /// - `Ok(Some(revision))`: applied. If the witness is a delete that had to be read back, the
    ///   revision is [`Revision::NONE`].
    /// - `Ok(None)`: someone else wrote last. Read again before deciding anything: the transaction
    ///   may have been applied and then overwritten.
    /// - `Err`: still unknown. Clean nothing up.
    ///
    /// Rivals that write the same witness may both be told that they won, so put something unique
    /// in it where that matters. An attempt that is still on its way is harmless only if the
    /// transaction's conditions can never hold again: have it rewrite a key whose revision it
    /// checks. `if_absent` alone holds again once the key is deleted.
    pub async fn settle(&self, txn: Txn) -> Result<Option<Revision>, MetadataError> {
        let mut attempts = 0;
        loop {
            attempts += 1;
            let settled = match self.commit(txn.clone()).await {
                Outcome::Applied(revision) => Ok(Some(revision)),
                Outcome::Rejected if attempts == 1 => Ok(None),
                Outcome::Rejected => self.read_witness(&txn).await,
                Outcome::Unknown(error) => Err(error),
            };
            let transient = matches!(settled, Err(MetadataError::Unavailable(_)));
            if !transient || attempts == SETTLE_ATTEMPTS_MAX {
                return settled;
            }
        }
    }

    /// A new lease. As in etcd, `ttl` is rounded up to whole seconds; the most is an hour.
    pub async fn grant(&self, ttl: Duration) -> Result<Lease, MetadataError> {
        let seconds = ttl.as_millis().div_ceil(1000);
        let seconds = seconds.clamp(1, TTL_SECONDS_MAX.into()) as u64;
        self.store.grant(Duration::from_secs(seconds)).await
    }

    /// Starts the lease's time afresh. `false` means that it has ended, for good.
    pub async fn renew(&self, lease: Lease) -> Result<bool, MetadataError> {
        self.store.renew(lease).await
    }

    /// Ends a lease, if it has not ended yet, and deletes its keys.
    pub async fn revoke(&self, lease: LeaseId) -> Result<(), MetadataError> {
        self.store.revoke(lease).await
    }

    /// Watches the keys that start with `prefix`, from before this returns.
    pub async fn watch(&self, prefix: &str) -> Result<Watch, MetadataError> {
        self.store.watch(prefix.to_owned()).await
    }

    async fn read_witness(&self, txn: &Txn) -> Result<Option<Revision>, MetadataError> {
        let Some(witness) = txn.writes.first() else {
            return Ok(None);
        };
        // An equal value from before the transaction was built is not its work.
        let built_after = txn.conditions.iter().filter_map(|(_, seen)| *seen).max();
        Ok(match (&witness.value, self.get(&witness.key).await?) {
            (None, None) => Some(Revision::NONE),
            (Some(written), Some(stored)) if *written == stored.value => {
                Some(stored.revision).filter(|&revision| Some(revision) > built_after)
            }
            _ => None,
        })
    }
}
