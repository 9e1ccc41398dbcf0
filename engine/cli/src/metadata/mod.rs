//! `geminga metadata`: backing a metadata store up, and restoring it into any other.

mod file;
mod snapshot;
mod status;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use geminga_bookie::{CLUSTER_KEY, LedgerId, cluster_in};
use geminga_coord::{Metadata, MetadataError};
use geminga_ledger_client::restore::{self, Loader, RestoreError};
use serde_json::json;

use self::file::Backup;
use crate::Trouble;
use crate::answer::{Answer, date};

#[derive(clap::Subcommand)]
pub enum MetadataCommand {
    /// Copy the metadata to a file, as it is at one moment. The cluster may be running
    Backup { file: PathBuf },
    /// Load a backup into an empty store, which no broker or bookie is using
    ///
    /// When the nodes start, the bookies compare their disks with it before anything is served.
    Restore { file: PathBuf },
    /// Show how far a restore has come, and how the bookies differ from its backup
    Status,
    /// Start a restored cluster without the bookies that it still waits for
    ///
    /// Messages at the end of a topic that only those bookies had are lost.
    Proceed,
    /// Let a restored cluster delete again, by the policies and subscriptions that it has now
    Finish,
    /// Delete the messages that came after the restored backup, and are in no topic
    Discard {
        /// Their ids, from `geminga metadata status`
        #[arg(required_unless_present = "all")]
        ledgers: Vec<u64>,
        /// Every one that it lists as unknown or longer
        #[arg(long, conflicts_with = "ledgers")]
        all: bool,
    },
}

/// What a command does to the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StoreUse {
    Read,
    Change,
    Fill,
}

impl MetadataCommand {
    pub fn store_use(&self) -> StoreUse {
        match self {
            Self::Backup { .. } | Self::Status => StoreUse::Read,
            Self::Restore { .. } => StoreUse::Fill,
            Self::Proceed | Self::Finish | Self::Discard { .. } => StoreUse::Change,
        }
    }

    /// Call it on a shard. The store is opened only once the command's file has proved fit.
    pub async fn run(self, open: &mut dyn FnMut() -> Result<Metadata>, json: bool) -> Result<()> {
        self.answer(open).await.map_err(classify)?.print(json)
    }

    async fn answer(self, open: &mut dyn FnMut() -> Result<Metadata>) -> Result<Answer> {
        Ok(match self {
            Self::Backup { file } => {
                file::check_replaceable(&file)?;
                back_up(&open()?, &file).await?
            }
            Self::Restore { file } => load(open, &file).await?,
            Self::Status => status::describe(&open()?).await?,
            Self::Proceed => {
                let left = restore::proceed(&open()?).await?.awaited;
                let left = Vec::from_iter(left.keys().map(ToString::to_string));
                let line = format!("The cluster starts without {}.", left.join(", "));
                Answer::new(&json!({ "without": left })).line(&line)
            }
            Self::Finish => {
                restore::finish(&open()?).await?;
                Answer::done("The restore is finished, and deletion goes on.".to_owned())
            }
            Self::Discard { ledgers, all } => {
                let chosen = BTreeSet::from_iter(ledgers.into_iter().map(LedgerId));
                let count = restore::discard(&open()?, (!all).then_some(&chosen)).await?;
                let line = format!("The bookies will delete {count} ledgers.");
                Answer::new(&json!({ "ledgers": count })).line(&line)
            }
        })
    }
}

fn classify(error: anyhow::Error) -> anyhow::Error {
    let trouble = match (error.downcast_ref(), error.downcast_ref()) {
        (Some(RestoreError::Refused(_) | RestoreError::Overtaken), _) => Trouble::Conflict,
        (Some(RestoreError::Metadata(MetadataError::Unavailable(_))), _)
        | (_, Some(MetadataError::Unavailable(_))) => Trouble::Unavailable,
        _ => return error,
    };
    trouble.because(format!("{error:#}"))
}

async fn back_up(metadata: &Metadata, file: &Path) -> Result<Answer> {
    let Some(cluster) = metadata.get(CLUSTER_KEY).await? else {
        let reason = "the store holds no cluster, so there is nothing to back up";
        return Err(Trouble::Missing.because(reason.to_owned()));
    };
    let (_, cluster) = cluster_in(&cluster.value)?;
    let snapshot = snapshot::take(metadata, file).await?;
    let (keys, was_busy) = (snapshot.keys, snapshot.was_busy);
    let bytes = snapshot.draft.publish(file)?;
    let json = json!({"cluster": cluster, "keys": keys, "bytes": bytes, "wasBusy": was_busy});
    let (size, file) = (ByteSize(bytes), file.display());
    let line = format!("Backed up {keys} keys of cluster {cluster} to {file} ({size}).");
    Ok(Answer::new(&json).line(&line))
}

async fn load(open: &mut dyn FnMut() -> Result<Metadata>, file: &Path) -> Result<Answer> {
    let (mut backup, mut cluster, mut keys) = (Backup::open(file)?, None, 0u64);
    while let Some(row) = backup.next_row()? {
        keys += 1;
        if row.key == CLUSTER_KEY {
            cluster = Some(cluster_in(&row.value)?.1);
        }
    }
    let Some(cluster) = cluster else {
        bail!("cannot use {file:?}: it holds no cluster");
    };
    backup.rewind()?;
    if let Some(loader) = Loader::begin(&open()?, backup.origin).await? {
        (fill(loader, &mut backup).await)
            .context("the restore is not complete, and no node starts until it is run again")?;
    }
    let taken_ms = backup.origin.taken_ms;
    let taken = crate::table::cell(&date(&json!(taken_ms)));
    let json = json!({"cluster": cluster, "keys": keys, "takenMs": taken_ms});
    Ok(Answer::new(&json).lines([
        format!("Restored {keys} keys of cluster {cluster}, as they were at {taken}."),
        "Start the nodes. They serve once every bookie has compared its disk with them.".to_owned(),
    ]))
}

async fn fill(mut loader: Loader, backup: &mut Backup) -> Result<()> {
    while let Some(row) = backup.next_row()? {
        loader.put(row.key, row.value).await?;
    }
    Ok(loader.finish().await?)
}

#[cfg(test)]
mod tests;
