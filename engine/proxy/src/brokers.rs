//! The registered brokers, which are all that a proxy ever dials, and how dialling each has gone.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use geminga_broker::Member;
use geminga_coord::{Metadata, Mirror};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, spawn, time};
use tracing::{debug, warn};

/// A broker shakes hands on the thread that keeps its lease, so a storm of clients must queue here.
const DIALS_MAX: usize = 16;

/// For this long after a failure a broker is the last choice, and further failures are not logged.
const SHUNNED_MS: u64 = 10_000;

const LISTING_PATIENCE: Duration = Duration::from_secs(2);

pub(crate) struct Brokers {
    members: Mirror<Member>,
    standings: Mutex<BTreeMap<Arc<str>, Arc<Standing>>>,
    failures: AtomicU64,
}

struct Standing {
    dials: Budget,
    failed_ms: AtomicU64,
}

impl Standing {
    fn is_shunned(&self) -> bool {
        time::wall_ms().abs_diff(self.failed_ms.load(Relaxed)) < SHUNNED_MS
    }
}

impl Brokers {
    /// Returns once they have been listed, however long that takes.
    pub async fn follow(metadata: Metadata, stop: Stop) -> Self {
        let members = Member::mirror(metadata.clone());
        spawn(members.clone().run(stop));
        {
            let mut listed = pin!(members.changed(0));
            if time::timeout(LISTING_PATIENCE, &mut listed).await.is_err() {
                if let Err(error) = metadata.list("", None, 0).await {
                    warn!("waiting to start, since {error}");
                }
                listed.await;
            }
        }
        Self {
            members,
            standings: Mutex::default(),
            failures: AtomicU64::new(0),
        }
    }

    pub fn count(&self) -> usize {
        self.members.snapshot().len()
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    pub fn find(&self, is_it: impl Fn(&Member) -> bool) -> Option<Member> {
        let members = self.members.snapshot();
        members.values().find(|it| is_it(it)).cloned()
    }

    /// The order to try them in when any will do. `lot` picks the first.
    pub fn in_turn(&self, lot: u64) -> Vec<Member> {
        let mut members = Vec::from_iter(self.members.snapshot().values().cloned());
        let first = lot.checked_rem(members.len() as u64).unwrap_or(0);
        members.rotate_left(first as usize);
        members.sort_by_cached_key(|member| self.standing(member).is_shunned());
        members
    }

    /// Runs `dial` in its turn, and notes a failure.
    pub async fn dial<T, E: Display>(
        &self,
        member: &Member,
        dial: impl Future<Output = Result<T, E>>,
    ) -> Option<T> {
        let _turn = self.standing(member).dials.acquire(1).await;
        dial.await.map_err(|error| self.blame(member, error)).ok()
    }

    pub fn blame(&self, member: &Member, error: impl Display) {
        let (standing, broker) = (self.standing(member), &member.address);
        self.failures.fetch_add(1, Relaxed);
        if standing.is_shunned() {
            return debug!(%broker, "cannot reach a broker: {error}");
        }
        standing.failed_ms.store(time::wall_ms(), Relaxed);
        warn!(%broker, "cannot reach a broker: {error}");
    }

    fn standing(&self, member: &Member) -> Arc<Standing> {
        let mut standings = self.standings.lock().expect("a panic ends the process");
        if let Some(known) = standings.get(&member.address) {
            return known.clone();
        }
        let members = self.members.snapshot();
        standings.retain(|address, _| members.values().any(|it| it.address == *address));
        let fresh = Arc::new(Standing {
            dials: Budget::new(DIALS_MAX),
            failed_ms: AtomicU64::new(0),
        });
        standings.insert(member.address.clone(), fresh.clone());
        fresh
    }
}
