//! What the tests of storage share: entries, and a store's whole contents as a value.

mod crashes;
mod files;
mod model;
mod records;
mod scenarios;
mod suite;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use geminga_coord::served::{Write, WriteId, Written};
use geminga_coord::{Lease, SimulatedFile, Txn};
use openraft::impls::leader_id_adv::LeaderId;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine};
use openraft::{BasicNode, EntryPayload, RaftLogReader};

use super::records::Piece;
use super::*;
use crate::types::{Command, Entry, LogId, Membership, Snapshot, SnapshotMeta, Vote};

/// Small enough for a few dozen entries to reach each.
const SMALL: Limits = Limits {
    outcome_entries: 12,
    log_entries: 8,
    log_bytes: 1 << 20,
    ring_bytes: 1000,
    piece_bytes: 300,
};

fn start(file: &SimulatedFile, limits: Limits) -> Storage {
    Storage::start(StoreFile::simulated(file).unwrap().with_limits(limits)).unwrap()
}

fn fresh(limits: Limits) -> Storage {
    start(&SimulatedFile::default(), limits)
}

fn log_id(term: u64, index: u64) -> LogId {
    let node_id = MemberId(7);
    LogId::new(LeaderId { term, node_id }, index)
}

fn entry(term: u64, index: u64, command: Command) -> Entry {
    Entry {
        log_id: log_id(term, index),
        payload: EntryPayload::Normal(command),
    }
}

/// The first entry of every log.
fn founding() -> Entry {
    let members = BTreeMap::from([(MemberId(7), BasicNode::new("a:3181"))]);
    Entry {
        log_id: log_id(0, 0),
        payload: EntryPayload::Membership(Membership::from(members)),
    }
}

fn write(sequence: u64, after: u64, write: Write) -> Command {
    let id = WriteId {
        client: (1 << 100) + 5,
        sequence,
        after,
    };
    Command::Write { id, write }
}

/// A write that is sent once, as the entry `index` of term 1.
fn once(index: u64, what: Write) -> Entry {
    entry(1, index, write(index, index - 1, what))
}

fn put(key: impl Into<String>, bytes: usize) -> Write {
    Write::Commit(Txn::new().put(key, vec![b'v'; bytes].into()))
}

fn lease(id: u64) -> Lease {
    let (id, ttl) = (LeaseId(id), Duration::from_secs(id));
    Lease { id, ttl }
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Contents {
    applied: SnapshotMeta,
    keys: BTreeMap<String, Versioned>,
    leases: BTreeMap<LeaseId, Held>,
}

async fn contents(storage: &Storage) -> Contents {
    let (mut keys, mut from) = (BTreeMap::new(), String::new());
    loop {
        let page = storage.list(String::new(), from, 1000).await.unwrap();
        let Some((last, _)) = page.last() else {
            break;
        };
        from = format!("{last}\0");
        keys.extend(page);
    }
    Contents {
        applied: storage.view().await.unwrap().meta,
        keys,
        leases: by_id(storage.leases()),
    }
}

async fn pieces_of(storage: &Storage) -> Vec<Bytes> {
    let (mut data, mut pieces) = (storage.view().await.unwrap().snapshot, Vec::new());
    while let Some(piece) = data.next_piece().await.unwrap() {
        pieces.push(piece);
    }
    pieces
}

async fn receive_all(storage: &Storage, pieces: &[Bytes]) -> Result<Snapshot, MetadataError> {
    let (last, others) = pieces.split_last().unwrap();
    for piece in others {
        assert!(storage.receive(piece.clone()).await?.is_none());
    }
    Ok(storage.receive(last.clone()).await?.expect("it is whole"))
}

async fn copy(from: &Storage, to: &Storage) {
    let snapshot = receive_all(to, &pieces_of(from).await).await.unwrap();
    to.install(snapshot.snapshot).await.unwrap();
}
