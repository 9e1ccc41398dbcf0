//! What must hold of the decoders of entries and pieces on any input, for the seeded test and the
//! fuzzer. Peers send both, and can put a right checksum on anything.

use std::collections::BTreeMap;

use bytes::Bytes;
use geminga_coord::served::{MemberId, Write, WriteId};
use geminga_coord::{LeaseId, Revision, Txn, Versioned, record};
use openraft::{BasicNode, EntryPayload, StoredMembership};

use super::records::{Piece, VERSION, decode_entry, encode_entry};
use super::tables::held;
use crate::types::{Command, Entry, LogId, Membership, SnapshotMeta, Vote};

fn log_id(term: u64, index: u64) -> LogId {
    LogId::new(Vote::new(term, MemberId(7)).leader_id, index)
}

/// One of each kind.
pub(super) fn entries() -> Vec<Entry> {
    let txn = Txn::new().if_absent("/a").if_revision("/b", Revision::NONE);
    let txn = txn.put_leased("/a", Bytes::new(), LeaseId(0)).delete("/b");
    let members = (1..=4).map(|id| (MemberId(id), BasicNode::new(format!("host{id}:3181"))));
    let voters = [[1, 2], [2, 3]].map(|ids| ids.map(MemberId).into());
    let joint = Membership::new(voters.to_vec(), BTreeMap::from_iter(members));
    let joint = EntryPayload::Membership(joint.expect("every voter is a member"));
    let write = |sequence, write| {
        let (client, after) = ((1 << 100) + 5, 3);
        let id = WriteId {
            client,
            sequence,
            after,
        };
        Command::Write { id, write }
    };
    let (lease, spent) = held(3, 3, 700);
    let leases = vec![lease.id, LeaseId(9)];
    let commands = [
        write(
            4,
            Write::Commit(txn.put("/c", Bytes::from_static(b"value"))),
        ),
        write(5, Write::Grant(lease)),
        write(6, Write::Revoke(lease.id)),
        Command::Expire { term: 2, leases },
        Command::Spend(vec![(lease.id, spent)]),
    ];
    let commands = commands.map(|command| (6, EntryPayload::Normal(command)));
    let payloads = [(5, EntryPayload::Blank), (5, joint)]
        .into_iter()
        .chain(commands);
    let entry = |(index, payload)| Entry {
        log_id: log_id(2, index),
        payload,
    };
    payloads.map(entry).collect()
}

pub(super) fn piece() -> Piece {
    let members = BTreeMap::from([(MemberId(7), BasicNode::new("a:3181"))]);
    let row = Versioned {
        value: Bytes::from_static(b"value"),
        revision: Revision(2),
        lease: Some(LeaseId(3)),
    };
    let id = WriteId {
        client: u128::MAX - 1,
        sequence: 4,
        after: 1,
    };
    Piece {
        transfer: 9,
        number: 0,
        is_last: true,
        applied: Some(SnapshotMeta {
            last_log_id: Some(log_id(2, 6)),
            last_membership: StoredMembership::new(Some(log_id(0, 0)), Membership::from(members)),
        }),
        leases: vec![held(3, 3, 700)],
        outcomes: vec![(id, 2)],
        rows: vec![("/a".to_owned(), row)],
    }
}

/// Bodies, without their checksums.
pub fn samples() -> Vec<Vec<u8>> {
    let entries = entries();
    let records = entries.iter().map(encode_entry).chain([piece().encode()]);
    let body = |sealed: Bytes| {
        let opened = record::open("sample", &sealed, VERSION);
        opened.expect("it was sealed here").1.to_vec()
    };
    records.map(body).collect()
}

/// What is decoded must encode to a record that means the same. Returns whether it was accepted.
pub fn check(body: &[u8]) -> bool {
    let sealed = record::seal(VERSION, body);
    let entry = decode_entry(&sealed).inspect(|entry| {
        let again = decode_entry(&encode_entry(entry)).expect("it was encoded here");
        assert_eq!(format!("{again:?}"), format!("{entry:?}"));
    });
    let piece = Piece::decode(&sealed)
        .inspect(|piece| assert_eq!(Piece::decode(&piece.encode()).as_ref(), Ok(piece)));
    entry.is_ok() || piece.is_ok()
}
