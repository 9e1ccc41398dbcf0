//! What a node does before it serves from restored metadata: it has its bookie report, waits for the
//! others, and if nobody else does, mends the ledgers' records and then the logs that list them.

use std::time::Duration;

use futures::TryStreamExt;
use geminga_bookie::BookieSeed;
use geminga_coord::{Metadata, RecordError, Revision};
use geminga_ledger_client::ledger_in;
use geminga_ledger_client::restore::{
    Aftermath, Mending, Restore, RestoreError, Roll, Stage, report,
};
use geminga_shard::planted;
use geminga_shard::time::{self, Instant};

use crate::head::{HEADS_PREFIX, Head};
use crate::offload::{self, Archive};
use crate::{annex, chain, deletion, notes};

const LOOK_EVERY: Duration = Duration::from_millis(200);
const REMIND_EVERY: Duration = Duration::from_secs(30);

/// For bookies that joined after the backup, and so are awaited by nobody, to start with the rest.
const STRAGGLERS_TIME: Duration = Duration::from_secs(5);

/// A node that mends writes for every page that it reads. One that is silent for this long is
/// taken for dead, which is safe even if it is not.
const SILENCE_MAX: Duration = Duration::from_secs(10);

const PAGE_ROWS: usize = 512;

/// What a log's owner keeps about offsets, and can do without. A log that is taken back to a backup
/// uses its later offsets again, so these are removed.
#[derive(Clone, Copy)]
pub struct Perishables {
    pub notes: &'static [&'static str],
    /// What their kinds start with.
    pub annexes: &'static [&'static str],
}

pub struct Reconciler<'a> {
    pub metadata: &'a Metadata,
    /// This node's, opened and not started.
    pub bookie: Option<&'a BookieSeed>,
    /// There can be no other node.
    pub is_alone: bool,
    pub perishables: Perishables,
}

impl Reconciler<'_> {
    /// Returns once the node may serve, which takes one read unless the store was restored. After
    /// an error it can be run again.
    pub async fn run(&self) -> Result<Aftermath, RestoreError> {
        let mut vigil = Vigil::new();
        while let Some(seen) = Restore::fetch(self.metadata).await? {
            match self.step(seen, &mut vigil).await {
                Ok(true) => return Ok(Aftermath::of(&seen.0)),
                Ok(false) | Err(RestoreError::Overtaken) => time::sleep(LOOK_EVERY).await,
                Err(error) => return Err(error),
            }
        }
        Ok(Aftermath::default())
    }

    /// Returns whether the node may serve.
    async fn step(
        &self,
        seen: (Restore, Revision),
        vigil: &mut Vigil,
    ) -> Result<bool, RestoreError> {
        let (restore, revision) = seen;
        if let Some(bookie) = self.bookie
            && !matches!(restore.stage, Stage::Loading | Stage::Mending)
        {
            report(self.metadata, bookie, &restore).await?;
        }
        let is_due = match restore.stage {
            Stage::Suspended | Stage::Finished => return Ok(true),
            Stage::Loading => false,
            Stage::Reporting => self.have_all_reported(&restore, vigil).await?,
            Stage::Mending => self.is_alone || vigil.unchanged_for(revision.0) >= SILENCE_MAX,
        };
        if is_due {
            tracing::info!("bringing the restored metadata into line with the bookies");
            let mut mending = Mending::begin(self.metadata, seen).await?;
            if mending.is_stale() && !planted("a_restore_leaves_the_logs") {
                self.mend_logs(&mut mending).await?;
            }
            mending.end().await?;
        }
        Ok(false)
    }

    async fn have_all_reported(
        &self,
        restore: &Restore,
        vigil: &mut Vigil,
    ) -> Result<bool, RestoreError> {
        let roll = Roll::call(self.metadata).await?;
        let quiet_for = vigil.unchanged_for(roll.reported.len() as u64);
        if roll.awaited.is_empty() || restore.is_forced {
            let is_complete =
                self.is_alone || restore.is_forced || !(roll.has_doubts || restore.is_stale);
            return Ok(is_complete || quiet_for >= STRAGGLERS_TIME);
        }
        let name = |(bookie, address)| format!("{bookie} ({address})");
        let awaited = Vec::from_iter(roll.awaited.iter().map(name)).join(", ");
        if self.is_alone {
            return Err(RestoreError::Refused(format!(
                "the restored metadata has other bookies, {awaited}: restore it for a cluster"
            )));
        }
        if time::now() >= vigil.reminder {
            vigil.reminder = time::now() + REMIND_EVERY;
            tracing::warn!(
                "waiting to start, since the metadata has been restored and these bookies have yet \
                 to compare their disks with it: {awaited}. Start them, or if they are gone for \
                 good, run `geminga metadata proceed`"
            );
        }
        Ok(false)
    }

    async fn mend_logs(&self, mending: &mut Mending) -> Result<(), RestoreError> {
        offload::spare_uploads(self.metadata, mending).await?;
        for prefix in [HEADS_PREFIX, annex::PREFIX] {
            let mut pages = self.metadata.pages(prefix, PAGE_ROWS);
            while let Some(page) = pages.try_next().await? {
                for (key, row) in page {
                    if let Some(head) = readable(Head::decode(&key, &row.value)) {
                        self.mend_head(mending, key, head).await?;
                    }
                }
                mending.flush().await?;
            }
        }
        self.mend_chains(mending).await
    }

    async fn mend_head(
        &self,
        mending: &mut Mending,
        key: String,
        mut head: Head,
    ) -> Result<(), RestoreError> {
        match annex::kind_in(&key) {
            Some(kind) if (self.perishables.annexes.iter()).any(|it| kind.starts_with(it)) => {
                let grave = (deletion::grave_key(&head), Some(head.encode()));
                return mending.write(vec![(key, None), grave]).await;
            }
            Some(_) => {}
            None => {
                let removal = |note: &&str| (notes::prefix(head.id) + note, None);
                let removals = self.perishables.notes.iter().map(removal);
                mending.write(removals.collect()).await?;
            }
        }
        // Its cursor ledger may have gone on to hold the acks of cursors that were made later.
        head.last_cursor = head.last_cursor.max(mending.floor().for_frequent());
        // Without it, cursors fall back to their records.
        let deleted = head.cursor_ledger.take_if(|it| mending.is_deleted(*it));
        let change = (key, Some(head.encode()));
        match deleted {
            Some(ledger) => mending.forget(ledger, change).await,
            None => mending.write(vec![change]).await,
        }
    }

    /// Has each log start after the ledgers that were trimmed since the backup.
    async fn mend_chains(&self, mending: &mut Mending) -> Result<(), RestoreError> {
        let (mut log, mut is_at_start) = (String::new(), true);
        let mut pages = self.metadata.pages(chain::LINKS_PREFIX, PAGE_ROWS);
        while let Some(page) = pages.try_next().await? {
            for (key, row) in page {
                let folder = key.rsplit_once('/').map_or("", |(folder, _)| folder);
                if folder != log {
                    (log, is_at_start) = (folder.to_owned(), true);
                }
                let deleted = readable(ledger_in(&key)).filter(|&it| mending.is_deleted(it));
                // Readers turn to an archive if the bookies fail them.
                let has_no_archive = || readable(Archive::in_link(&key, &row.value)) == Some(None);
                match deleted.filter(|_| has_no_archive()) {
                    Some(ledger) if is_at_start => mending.forget(ledger, (key, None)).await?,
                    Some(ledger) => mending.leave_hole(ledger).await?,
                    None => is_at_start = false,
                }
            }
            mending.flush().await?;
        }
        Ok(())
    }
}

/// One damaged log must not keep the cluster from starting.
pub(crate) fn readable<T>(decoded: Result<T, RecordError>) -> Option<T> {
    decoded
        .inspect_err(|error| tracing::error!(%error, "leaving a restored record as it is"))
        .ok()
}

/// What a waiting node has seen of the others' progress.
struct Vigil {
    progress: Option<u64>,
    since: Instant,
    reminder: Instant,
}

impl Vigil {
    fn new() -> Self {
        Self {
            progress: None,
            since: time::now(),
            reminder: time::now() + 5 * LOOK_EVERY,
        }
    }

    fn unchanged_for(&mut self, progress: u64) -> Duration {
        if self.progress.replace(progress) != Some(progress) {
            self.since = time::now();
        }
        self.since.elapsed()
    }
}
