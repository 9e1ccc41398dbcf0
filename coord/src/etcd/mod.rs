//! etcd 3.6.9 or later as the store, over gRPC.
//!
//! The client has a tokio thread to itself, so that no other work can delay a renewal. It talks to
//! one member at a time and sends each request once, unless its token is refused: a failure goes to the caller, and makes the
//! next request look for a member again. Every request demands a leader, so a member that is cut
//! off refuses it, and ends its watches, instead of hanging.

mod access;
mod calls;
mod member;
mod members;
mod quota;

mod wire {
    include!(concat!(env!("OUT_DIR"), "/etcd.rs"));
}

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use geminga_shard::sync::Stop;
use tokio::runtime::{Builder, Handle};
use tokio::sync::Semaphore;
use tonic::Status;

pub use self::access::Config;
use self::member::Member;
use self::members::Members;
use crate::metadata::REMOTE_TIME_OUT;
use crate::{
    Answer, Lease, LeaseId, Metadata, MetadataError, Outcome, Store, Txn, Versioned, Watch,
};

/// Requests that may be under way. Further callers wait their turn, but for renewals.
const REQUESTS_MAX: usize = 512;

/// Owns the client's thread. After it is dropped, requests get [`MetadataError::Closed`].
pub struct Etcd {
    metadata: Metadata,
    stop: Stop,
    thread: Option<JoinHandle<()>>,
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
        let runtime = Builder::new_current_thread().enable_all().build()?;
        runtime.spawn(quota::warn_when_near(members.clone()));
        let metadata = Metadata::new(Arc::new(Client {
            runtime: runtime.handle().clone(),
            members,
            turns: Semaphore::new(REQUESTS_MAX),
        }));
        let stop = Stop::new();
        let stopped = stop.wait();
        let thread = std::thread::Builder::new()
            .name("etcd".to_owned())
            .spawn(move || {
                runtime.block_on(stopped);
                // A name lookup that hangs must not hold up the exit.
                runtime.shutdown_background();
            })?;
        Ok(Self {
            metadata,
            stop,
            thread: Some(thread),
        })
    }

    pub fn metadata(&self) -> Metadata {
        self.metadata.clone()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        self.stop.stop();
        if let Some(Err(_)) = self.thread.take().map(JoinHandle::join) {
            tracing::error!("the etcd client's thread panicked");
        }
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
