//! Bringing closed ledgers back to all their copies.
//!
//! There is no leader: each bookie pulls what it should have. It works through its
//! [chores](crate::chores), and [audits](audit) the ledgers' records for shares to take over from
//! bookies that have gone, and for its own that need checking. The work on a ledger is done by the
//! [`Keeper`] of its shard, in the background and at a bounded rate.

mod audit;
mod keeper;
mod throttle;

use std::pin::pin;
use std::time::Duration;

use bytesize::ByteSize;
use documented::DocumentedFields;
use futures::future::{join, select};
use futures::{StreamExt, TryStreamExt, stream};
use geminga_bookie::{BookieId, LedgerId};
use geminga_coord::MetadataError;
use geminga_shard::sync::Stop;
use geminga_shard::{PerShard, time};
use serde::{Deserialize, Serialize};

use self::audit::Auditor;
pub use self::keeper::Keeper;
use self::keeper::{Job, Outcome};
pub use self::throttle::Throttle;
use crate::record::ledger_in;
use crate::{Roster, chores};

/// How often a bookie looks for work.
const TICK: Duration = Duration::from_secs(1);

/// Ledgers in work at once, for chores and again for an audit.
const JOBS_AT_ONCE: usize = 4;

const PAGE_ROWS: usize = 128;

/// The `[repair]` table of the configuration.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How long a bookie may be down before others take its ledgers over. A wiped or decommissioned
    /// one is not waited for.
    pub delay_seconds: u32,
    /// What one bookie may copy and check in a second; at least 64 KiB.
    pub rate_bytes: ByteSize,
    /// Each closed ledger's copies are read and checked once in this time.
    pub scrub_seconds: u32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            delay_seconds: 300,
            rate_bytes: ByteSize::mib(100),
            scrub_seconds: 7 * 24 * 3600,
        }
    }
}

impl Config {
    /// The message starts with the name of the field.
    pub fn validate(&self) -> Result<(), &'static str> {
        if self.rate_bytes < ByteSize::kib(64) {
            Err("rate_bytes must be at least 64KiB")
        } else if self.scrub_seconds == 0 {
            Err("scrub_seconds must be at least 1")
        } else {
            Ok(())
        }
    }
}

/// One bookie's repair. It runs beside the session, apart from the data path.
pub struct Repair {
    pub config: Config,
    pub bookie: BookieId,
    pub roster: Roster,
    pub keepers: PerShard<Keeper>,
}

impl Repair {
    pub async fn run(self, stop: Stop) {
        let chores = async {
            loop {
                time::sleep(TICK).await;
                if let Err(error) = self.do_chores().await {
                    tracing::debug!(%error, "cannot look for chores");
                }
            }
        };
        select(stop.wait(), pin!(join(chores, Auditor::new(&self).run()))).await;
    }

    /// One that fails stays listed, and is tried again.
    async fn do_chores(&self) -> Result<(), MetadataError> {
        let mut pages = self
            .roster
            .metadata
            .pages(&chores::prefix(self.bookie), PAGE_ROWS);
        while let Some(page) = pages.try_next().await? {
            let job = |(key, row): (String, geminga_coord::Versioned)| {
                Some((ledger_in(&key).ok()?, Job::Chore(row.revision)))
            };
            self.work(page.into_iter().filter_map(job).collect()).await;
        }
        Ok(())
    }

    async fn work(&self, jobs: Vec<(LedgerId, Job)>) -> Vec<(LedgerId, Outcome)> {
        let work = async |(ledger, job): (LedgerId, Job)| {
            let shard = ledger.slot().shard(self.keepers.shard_count());
            let outcome = self
                .keepers
                .call(shard, async move |keeper| keeper.work(ledger, job).await);
            (ledger, outcome.await.unwrap_or(Outcome::Later))
        };
        stream::iter(jobs)
            .map(work)
            .buffer_unordered(JOBS_AT_ONCE)
            .collect()
            .await
    }
}
