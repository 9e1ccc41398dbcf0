//! etcd 3.6.9 or later as the store, over gRPC.
//!
//! The client has a tokio thread to itself, so that no other work can delay a renewal. It talks to
//! one member at a time and sends each request once, unless its token is refused: a failure goes
//! to the caller, and makes the next request look for a member again. Every request demands a
//! leader, so a member that is cut off refuses it, and ends its watches, instead of hanging.

mod access;
mod calls;
mod member;
mod members;
mod quota;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/etcd.rs"));
}

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tonic::Status;

pub use self::access::Config;
use self::member::Member;
use self::members::Members;
use crate::client_thread::ClientThread;
use crate::metadata::REMOTE_TIME_OUT;
use crate::{
    Answer, Lease, LeaseId, Metadata, MetadataError, Outcome, Store, Txn, Versioned, Watch,
};

/// Requests that may be under way. Further callers wait their turn, but for renewals.
const REQUESTS_MAX: usize = 512;

/// Owns the client's thread. After it is dropped, requests get [`MetadataError::Closed`].
pub struct Etcd {
    metadata: Metadata,
    _thread: ClientThread,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("no etcd member is named")]
    NoMember,
    #[error("{0:?} is not the HOST:PORT of an etcd member")]
    Address(String),
    #[error("etcd.{0}")]
    Config(&'static str),
    #[error(transparent)]
    File(#[from] geminga_netproto::tls::FileError),
    #[error("the etcd client's thread did not start: {0}")]
    Thread(#[from] std::io::Error),
}

impl Etcd {
    /// Each of `addresses` is the `HOST:PORT` of a member of one cluster. None need be up yet.
    pub fn start(addresses: &[impl AsRef<str>], config: &Config) -> Result<Self, StartError> {
        let members = Arc::new(Members::new(addresses, config)?);
        let thread = ClientThread::start("etcd")?;
        let runtime = thread.runtime();
        runtime.spawn(quota::warn_when_near(members.clone()));
        let metadata = Metadata::new(Arc::new(Client {
            runtime,
            members,
            turns: Semaphore::new(REQUESTS_MAX),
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
    members: Arc<Members>,
    turns: Semaphore,
}

impl Client {
    fn call<T, F>(&self, call: impl FnOnce(Member) -> F + Send + 'static) -> Answer<'_, T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        Box::pin(async move {
            let _turn = self.turns.acquire().await;
            self.call_now(REMOTE_TIME_OUT, call).await
        })
    }

    fn call_now<T, F>(
        &self,
        limit: Duration,
        call: impl FnOnce(Member) -> F + Send + 'static,
    ) -> Answer<'_, T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, Status>> + Send + 'static,
    {
        let members = self.members.clone();
        let task = self
            .runtime
            .spawn(async move { members.call(limit, call).await });
        task.map(|joined| joined.unwrap_or(Err(MetadataError::Closed)))
            .boxed()
    }
}

impl Store for Client {
    fn get(&self, key: String) -> Answer<'_, Option<Versioned>> {
        if key.is_empty() {
            return ready(Ok(None)).boxed();
        }
        self.call(|member| calls::get(member, key))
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
        self.call(move |member| calls::list(member, prefix, from, limit))
    }

    fn commit(&self, txn: Txn) -> BoxFuture<'_, Outcome> {
        let answer = self.call(|member| calls::commit(member, txn));
        answer
            .map(|answer| answer.unwrap_or_else(Outcome::Unknown))
            .boxed()
    }

    fn grant(&self, ttl: Duration) -> Answer<'_, Lease> {
        self.call(move |member| calls::grant(member, ttl))
    }

    /// Gives up on a silent member while there is still time to renew through another.
    fn renew(&self, lease: Lease) -> Answer<'_, bool> {
        let limit = REMOTE_TIME_OUT.min(lease.ttl / 3);
        self.call_now(limit, move |member| calls::renew(member, lease.id))
    }

    fn revoke(&self, lease: LeaseId) -> Answer<'_, ()> {
        self.call(move |member| calls::revoke(member, lease))
    }

    fn watch(&self, prefix: String) -> Answer<'_, Watch> {
        self.call(|member| calls::watch(member, prefix))
    }
}
