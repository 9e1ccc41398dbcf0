//! A process's one lease, and the keys that it publishes under it.
//!
//! Callers say what should be in the store, and the session makes it so: again under a new lease
//! whenever it loses one, and again if a periodic audit finds a key changed. Every write compares
//! the key's revision, so one that arrives late cannot undo a newer one.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{join, select};
use geminga_shard::time;

use crate::shared::Shared;
use crate::{Lease, LeaseId, Metadata, MetadataError, Outcome, Txn};

/// Two renewals in a row may fail without harm.
const RENEWALS_PER_TTL: u32 = 3;
const RETRY_AFTER: Duration = Duration::from_millis(100);
const AUDIT_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Session {
    metadata: Metadata,
    ttl: Duration,
    state: Arc<Shared<State>>,
}

#[derive(Default)]
struct State {
    /// `None` marks a withdrawn key. It is audited for as long as the lease lasts, because an
    /// earlier write of unknown outcome may yet create it.
    wanted: BTreeMap<String, Option<Bytes>>,
    lease: Option<LeaseId>,
    /// Counts the changes to the two above.
    edition: u64,
    /// The last edition that was found whole in the store.
    stored: u64,
    /// Since when the store has not answered a renewal.
    unanswered_since: Option<time::Instant>,
    leases_lost: u64,
    ended: bool,
}

impl Session {
    /// Its keys outlive a dead process by about `ttl`. Nothing happens until [`Session::run`] runs.
    pub fn new(metadata: Metadata, ttl: Duration) -> Self {
        let state = Arc::default();
        Self {
            metadata,
            ttl,
            state,
        }
    }

    /// Keeps the lease and the keys until [`Session::end`]. Spawn it once, on a shard.
    pub async fn run(self) {
        let work = pin!(join(self.keep_lease(), self.keep_keys()));
        let ended = pin!(self.state.wait_for(|state| state.ended.then_some(())));
        select(ended, work).await;
    }

    /// Takes `key` over, whoever has it: it may be left from this member's previous process.
    pub fn publish(&self, key: impl Into<String>, value: Bytes) {
        self.want(key.into(), Some(value));
    }

    /// Deletes `key`, unless another session has taken it over.
    pub fn withdraw(&self, key: impl Into<String>) {
        self.want(key.into(), None);
    }

    /// Waits until the store has all that was published and withdrawn so far, or the session ends.
    pub async fn settled(&self) {
        let edition = self.state.read(|state| state.edition);
        let done = |state: &State| (state.stored >= edition || state.ended).then_some(());
        self.state.wait_for(done).await;
    }

    /// For how long the store has been out of reach, if it is.
    pub fn cut_off_for(&self) -> Option<Duration> {
        self.state
            .read(|state| Some(state.unanswered_since?.elapsed()))
    }

    /// How often its lease has run out, so that the others took this process for dead.
    pub fn leases_lost(&self) -> u64 {
        self.state.read(|state| state.leases_lost)
    }

    /// Deletes every key at once. After an error they go when the lease runs out.
    pub async fn end(&self) -> Result<(), MetadataError> {
        let lease = self.state.update(|state| {
            state.ended = true;
            state.lease.take()
        });
        match lease {
            Some(id) => self.metadata.revoke(id).await,
            None => Ok(()),
        }
    }

    fn want(&self, key: String, value: Option<Bytes>) {
        self.state.update(|state| {
            if state.wanted.insert(key, value.clone()) != Some(value) {
                state.edition += 1;
            }
        });
    }

    async fn keep_lease(&self) {
        loop {
            let Ok(lease) = self.metadata.grant(self.ttl).await else {
                time::sleep(RETRY_AFTER).await;
                continue;
            };
            self.state.update(|state| {
                state.lease = Some(lease.id).filter(|_| !state.ended);
                state.edition += 1;
            });
            self.renew_until_lost(lease).await;
            tracing::warn!("this node's lease in the metadata store ran out; registering again");
            self.state.update(|state| {
                state.lease = None;
                state.leases_lost += 1;
                state.wanted.retain(|_, value| value.is_some());
                state.edition += 1;
            });
        }
    }

    async fn renew_until_lost(&self, lease: Lease) {
        loop {
            time::sleep(match self.cut_off_for() {
                Some(_) => RETRY_AFTER,
                None => lease.ttl / RENEWALS_PER_TTL,
            })
            .await;
            match self.metadata.renew(lease).await {
                Ok(is_alive) => {
                    self.state.update(|state| state.unanswered_since = None);
                    if !is_alive {
                        return;
                    }
                }
                Err(_) if self.cut_off_for().is_some() => {}
                Err(error) => {
                    tracing::warn!(%error, "cannot renew this node's lease; still trying");
                    self.state
                        .update(|state| state.unanswered_since = Some(time::now()));
                }
            }
        }
    }

    async fn keep_keys(&self) {
        loop {
            let plan = |state: &State| Some((state.lease?, state.edition, state.wanted.clone()));
            let (lease, edition, wanted) = self.state.wait_for(plan).await;
            let mut whole = true;
            for (key, value) in wanted {
                whole &= match self.reconcile(&key, value, lease).await {
                    Ok(stored) => stored,
                    // Asking again is useless, and must not hold up the other keys' callers.
                    Err(error @ MetadataError::Invalid(_)) => {
                        tracing::error!(key, %error, "cannot publish a key");
                        true
                    }
                    Err(_) => false,
                };
            }
            if whole {
                self.state.update(|state| state.stored = edition);
                let edited = |state: &State| (state.edition != edition).then_some(());
                let _ = time::timeout(AUDIT_EVERY, self.state.wait_for(edited)).await;
            } else {
                time::sleep(RETRY_AFTER).await;
            }
        }
    }

    /// Returns whether the key is now as wanted.
    async fn reconcile(
        &self,
        key: &str,
        wanted: Option<Bytes>,
        lease: LeaseId,
    ) -> Result<bool, MetadataError> {
        let stored = self.metadata.get(key).await?;
        let ours = stored.as_ref().filter(|stored| stored.lease == Some(lease));
        if ours.map(|stored| &stored.value) == wanted.as_ref() {
            return Ok(true);
        }
        let unchanged = Txn::new().if_unchanged(key, stored.map(|it| it.revision));
        let txn = match wanted {
            Some(value) => unchanged.put_leased(key, value, lease),
            None => unchanged.delete(key),
        };
        match self.metadata.commit(txn).await {
            Outcome::Applied(_) => Ok(true),
            Outcome::Rejected => Ok(false),
            Outcome::Unknown(error) => Err(error),
        }
    }
}
