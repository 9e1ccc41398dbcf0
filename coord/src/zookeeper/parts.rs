//! Values that do not fit their key's node, or their transaction's request.
//!
//! Such a value is written first, under a new tag and with a mark that it is only staged. The
//! transaction deletes the mark, and so does whoever discards the parts: only one of them can.

use bytes::Bytes;

use super::Result;
use super::connection::{ANY, Connection, Operation};
use super::layout::{self, Id, STAGED};
use crate::{MetadataError, TXN_BYTES_MAX};

const PART_BYTES: usize = 512 << 10;
const PARTS_MAX: u8 = TXN_BYTES_MAX.div_ceil(PART_BYTES) as u8;

pub(super) fn count(value: &[u8]) -> u8 {
    value.len().div_ceil(PART_BYTES) as u8
}

pub(super) async fn stage(zk: &Connection, tag: Id, value: &[u8]) -> Result<()> {
    for (part, bytes) in (0..PARTS_MAX).zip(value.chunks(PART_BYTES)) {
        let mark = match part {
            0 => Operation::Create(layout::staged_path(tag), Bytes::new()),
            _ => Operation::Check(layout::staged_path(tag), ANY),
        };
        let create = Operation::Create(layout::part_path(tag, part), layout::seal(&[bytes]));
        if !zk.write(&[mark, create]).await?.is_done() {
            return Err(too_slow());
        }
    }
    Ok(())
}

/// Once one has been discarded, no attempt to adopt it can succeed.
pub(super) async fn check_staged(zk: &Connection, tags: Vec<Id>) -> Result<()> {
    let marks: Vec<_> = tags.into_iter().map(layout::staged_path).collect();
    match zk.read(&marks).await?.iter().all(Option::is_some) {
        true => Ok(()),
        false => Err(too_slow()),
    }
}

fn too_slow() -> MetadataError {
    let reason = "a large value was discarded, since writing it took too long";
    MetadataError::Unavailable(reason.to_owned())
}

pub(super) fn adopt(tag: Id) -> Operation {
    Operation::Delete(layout::staged_path(tag), ANY)
}

pub(super) fn delete(tag: Id, parts: u8) -> impl Iterator<Item = Operation> {
    let delete = move |part| Operation::Delete(layout::part_path(tag, part), ANY);
    (0..parts).rev().map(delete)
}

/// `None` if they have been deleted.
pub(super) async fn fetch(zk: &Connection, key: &str, tag: Id, parts: u8) -> Result<Option<Bytes>> {
    let mut value = Vec::new();
    for part in 0..parts {
        let Some(node) = zk.node(layout::part_path(tag, part)).await? else {
            return Ok(None);
        };
        value.extend_from_slice(layout::open(key, &node.data)?);
    }
    Ok(Some(value.into()))
}

pub(super) async fn staged(zk: &Connection) -> Result<Vec<Id>> {
    let names = zk.children(STAGED.into()).await?.unwrap_or_default();
    Ok(names.iter().flat_map(|name| Id::parse(name)).collect())
}

/// Does nothing to parts that have been adopted, or have grown meanwhile.
pub(super) async fn discard(zk: &Connection, tag: Id) -> Result<()> {
    if let Some(later) = zk.children(layout::part_path(tag, 0)).await? {
        let mut operations = vec![adopt(tag)];
        operations.extend(delete(tag, (later.len() as u8).saturating_add(1)));
        zk.write(&operations).await?;
    }
    Ok(())
}
