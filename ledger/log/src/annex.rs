//! Annexes: logs that belong to another log, for data that is derived from it.
//!
//! An annex's head lies under its parent's id, so it is in no listing of logs, and a new log of the
//! parent's name does not inherit it. Only the parent's owner can open, create or delete one.

use std::collections::BTreeSet;

use geminga_coord::Metadata;

use crate::error::check_name;
use crate::head::Ownership;
use crate::log::{Kind, Origin};
use crate::{Log, LogError, deletion, load};

pub(crate) const PREFIX: &str = "/logs/annexes/";

pub(crate) fn prefix(parent: u64) -> String {
    format!("{PREFIX}{parent:016x}/")
}

/// `None` if the head at `key` is not an annex's.
pub(crate) fn kind_in(key: &str) -> Option<&str> {
    Some(key.strip_prefix(PREFIX)?.split_once('/')?.1)
}

pub(crate) async fn list(metadata: &Metadata, parent: u64) -> Result<BTreeSet<String>, LogError> {
    let prefix = prefix(parent);
    let rows = metadata.list_all(&prefix).await?;
    Ok((rows.iter().map(|(key, _)| key[prefix.len()..].to_owned())).collect())
}

impl Log {
    /// Takes over the annex of this `kind`, or creates it, with this log's slot and quorum. It is
    /// trimmed only by [`Log::trim_below`], and whoever opens it must close it.
    ///
    /// An earlier owner of this log may have gone on appending to the annex until now, so keep what
    /// counts in it in a [note](Log::write_notes).
    pub async fn annex(&self, kind: &str) -> Result<Log, LogError> {
        check_name(kind)?;
        let (log, shard) = (&self.0, &self.0.shard);
        log.check_stored()?;
        let parent = log.owner.lock().await;
        log.check_open()?;
        let (head, licence) = (parent.head(), parent.guard()?);
        // First, since a failure may still have created it.
        log.annexes.borrow_mut().insert(kind.to_owned());
        let owner = Ownership::take(shard, prefix(head.id) + kind, head.slot(), &licence).await?;
        drop(parent);
        let origin = Origin {
            shard: shard.clone(),
            name: format!("{}#{kind}", log.name).into(),
            kind: Kind::Annex,
            quorum: log.quorum.clone(),
        };
        load::open(origin, owner).await
    }

    /// The kinds of annex that this log has.
    pub fn annexes(&self) -> Vec<String> {
        self.0.annexes.borrow().iter().cloned().collect()
    }

    /// Deletes an annex, if it exists. Close it first: one that is open is fenced.
    pub async fn delete_annex(&self, kind: &str) -> Result<(), LogError> {
        let log = &self.0;
        let parent = log.owner.lock().await;
        log.check_open()?;
        if !log.annexes.borrow().contains(kind) {
            return Ok(());
        }
        let key = prefix(parent.head().id) + kind;
        let condemned = deletion::condemn(&log.shard, &key, &parent.guard()?).await?;
        log.annexes.borrow_mut().remove(kind);
        drop(parent);
        if let Some(head) = condemned {
            deletion::clear_or_postpone(&log.shard, head).await;
        }
        Ok(())
    }
}
