//! Getting and listing keys.

use super::connection::{Connection, revision_of};
use super::keyspace::Keyspace;
use super::layout::{self, ValueRecord};
use super::{ATTEMPTS_MAX, Result, contended, parts};
use crate::{RecordError, Revision, Versioned};

/// Values that a listing asks for at once.
const VALUES_MAX: usize = 512;

pub(super) struct Stored {
    pub(super) record: ValueRecord,
    pub(super) revision: Revision,
    /// ZooKeeper's count of the node's changes, which starts again when it is created again.
    pub(super) version: i32,
}

/// From the server's own copy, which may lag.
pub(super) async fn stored(zk: &Connection, keys: &[&str]) -> Result<Vec<Option<Stored>>> {
    let paths: Vec<_> = keys.iter().map(|key| layout::value_path(key)).collect();
    let nodes = zk.read(&paths).await?;
    let mut found = Vec::with_capacity(keys.len());
    for (key, node) in keys.iter().zip(nodes) {
        found.push(match node {
            Some(node) => Some(Stored {
                record: ValueRecord::decode(key, &node.data)?,
                revision: revision_of(&node.stat),
                version: node.stat.version,
            }),
            None => None,
        });
    }
    Ok(found)
}

async fn one(zk: &Connection, key: &str) -> Result<Option<Stored>> {
    Ok(stored(zk, &[key]).await?.pop().flatten())
}

/// Adds the parts. If they have gone, the key has been written since, and is read again.
async fn whole(zk: &Connection, key: &str, mut found: Option<Stored>) -> Result<Option<Versioned>> {
    for _ in 0..ATTEMPTS_MAX {
        let Some(Stored {
            record, revision, ..
        }) = found
        else {
            return Ok(None);
        };
        let value = match record.parts {
            0 => Some(record.inline),
            count => parts::fetch(zk, key, record.tag, count).await?,
        };
        if let Some(value) = value {
            let lease = record.lease;
            return Ok(Some(Versioned {
                value,
                revision,
                lease,
            }));
        }
        found = one(zk, key).await?;
        if found.as_ref().is_some_and(|now| now.revision == revision) {
            return Err(RecordError::damaged(key, "a part is missing from ZooKeeper").into());
        }
    }
    Err(contended("read a large value"))
}

pub(super) async fn get(space: &Keyspace, key: &str) -> Result<Option<Versioned>> {
    space.catch_up().await?;
    let found = one(&space.zk, key).await?;
    whole(&space.zk, key, found).await
}

/// Each row is as it was at some moment of the call, and no key that was there throughout is
/// passed over.
pub(super) async fn list(
    space: &Keyspace,
    prefix: &str,
    mut from: String,
    limit: usize,
) -> Result<Vec<(String, Versioned)>> {
    space.catch_up().await?;
    let mut rows = Vec::new();
    loop {
        let leaf = space.index.leaf(&from).await?;
        if leaf.entries.is_empty() {
            // Whoever emptied it may have died before merging it.
            space.index.note_thinned(&leaf.page).await;
        }
        let keys = leaf.entries.iter().map(|(key, _)| key.as_str());
        let keys: Vec<_> = keys
            .filter(|key| **key >= *from && key.starts_with(prefix))
            .collect();
        let mut keys = &keys[..];
        while !keys.is_empty() && rows.len() < limit {
            let (batch, rest) = keys.split_at(keys.len().min(limit - rows.len()).min(VALUES_MAX));
            let found = stored(&space.zk, batch).await?;
            for (key, found) in batch.iter().zip(found) {
                if let Some(row) = whole(&space.zk, key, found).await? {
                    rows.push(((*key).to_owned(), row));
                }
            }
            keys = rest;
        }
        match leaf.page.record.high {
            Some(next) if rows.len() < limit && next.starts_with(prefix) => from = next,
            _ => return Ok(rows),
        }
    }
}
