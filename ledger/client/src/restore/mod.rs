//! Bringing metadata from a backup into line with the bookies, which may have gone on without it.
//!
//! One record, [`Restore`], says how far that has come. A [`Loader`] fills an empty store. Before
//! any node serves, each bookie [reports](report) how its disk differs from the ledgers' records,
//! and one node [mends](Mending) them. If the backup may be out of date, nothing is deleted until
//! an [operator](finish) says so.

mod load;
mod mend;
mod operator;
mod plan;
mod records;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
mod report;
mod tenure;

use std::time::Duration;

use geminga_bookie::{RESTORE_KEY, Unknown};
use geminga_coord::{Metadata, MetadataError, RecordError, Revision};
use geminga_shard::sync::Stop;
use geminga_shard::{planted, time};

pub use self::load::{Loader, MEMBERS_PREFIX, Origin};
pub use self::mend::Mending;
pub use self::operator::{discard, finish, proceed};
pub use self::records::{Difference, Fate, Finding, Verdict};
pub use self::report::{Roll, report};
pub use self::tenure::Change;

/// The start of 2025. Counting from here keeps ledger ids within what JSON's readers take exactly.
const EPOCH_MS: u64 = 1_735_689_600_000;

const LOOK_EVERY: Duration = Duration::from_secs(1);
const REMIND_EVERY: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error("{0}")]
    Refused(String),
    #[error("another process has taken this restore over")]
    Overtaken,
    #[error("cannot tell what this bookie holds: {0}")]
    Bookie(#[from] Unknown),
    #[error(transparent)]
    Metadata(#[from] MetadataError),
}

impl From<RecordError> for RestoreError {
    fn from(error: RecordError) -> Self {
        Self::Metadata(error.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// The store has only some of the backup's keys, and no cluster record.
    Loading,
    Reporting,
    Mending,
    /// The cluster serves, and deletes nothing.
    Suspended,
    Finished,
}

/// The last restore. The fields are explained in `records.fbs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restore {
    pub stage: Stage,
    pub origin: Origin,
    pub restored_ms: u64,
    pub floor: Floor,
    pub is_stale: bool,
    pub is_forced: bool,
    pub unclosed: u64,
}

impl Restore {
    pub async fn fetch(metadata: &Metadata) -> Result<Option<(Self, Revision)>, MetadataError> {
        let Some(found) = metadata.get(RESTORE_KEY).await? else {
            return Ok(None);
        };
        Ok(Some((Self::decode(&found.value)?, found.revision)))
    }
}

/// Above every number that the cluster can have given out between a backup and its restore.
///
/// It follows the clock, since nothing else is newer than the backup: a second restore of the same
/// file starts above all that followed the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Floor(u64);

impl Floor {
    /// For a counter that rises by less than one a second, on average.
    pub fn for_rare(self) -> u64 {
        self.0 / 1000
    }

    /// For one that rises by less than a million a second.
    pub fn for_frequent(self) -> u64 {
        self.0.saturating_mul(1000)
    }

    /// Whether the cluster has ever been taken back to a backup that was out of date.
    pub fn is_raised(self) -> bool {
        self.0 > 0
    }

    fn raised_at(self, wall_ms: u64) -> Self {
        Self((wall_ms.saturating_sub(EPOCH_MS)).max(self.0.saturating_add(1000)))
    }
}

/// What a restore means for a process that serves. By default, nothing.
#[derive(Clone, Default)]
pub struct Aftermath {
    pub floor: Floor,
    pub is_restored: bool,
    /// Given once deletion may go on.
    resumed: Option<Stop>,
}

impl Aftermath {
    pub fn of(restore: &Restore) -> Self {
        let is_over = restore.stage == Stage::Finished || planted("an_old_backup_deletes");
        Self {
            floor: restore.floor,
            is_restored: true,
            resumed: (!is_over).then(Stop::new),
        }
    }

    pub fn suspends_deletion(&self) -> bool {
        self.resumed.as_ref().is_some_and(|it| !it.is_stopped())
    }

    /// Lets deletion go on once an operator has finished the restore. It ends then, or on `stop`.
    pub async fn follow(self, metadata: Metadata, stop: Stop) {
        let Some(resumed) = self.resumed else { return };
        let mut reminder = time::now();
        loop {
            if time::now() >= reminder {
                reminder = time::now() + REMIND_EVERY;
                warn_of_suspension();
            }
            if time::timeout(LOOK_EVERY, stop.wait()).await.is_ok() {
                return;
            }
            if let Ok(Some((restore, _))) = Restore::fetch(&metadata).await
                && restore.stage == Stage::Finished
            {
                tracing::info!("the restore is finished, and deletion goes on");
                return resumed.stop();
            }
        }
    }
}

pub fn warn_of_suspension() {
    tracing::warn!(
        "nothing is deleted, since the metadata comes from a backup that may be out of date: see \
         `geminga metadata status`, and then run `geminga metadata finish`"
    );
}
