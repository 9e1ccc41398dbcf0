//! The stored formats: samples of them, and what their decoders make of other input.

use geminga_coord::{RecordError, record};

use super::*;

fn entries() -> Vec<Entry> {
    let txn = Txn::new().if_absent("/a").if_revision("/b", Revision::NONE);
    let txn = txn.put_leased("/a", Bytes::new(), LeaseId(0)).delete("/b");
    let members = (1..=4).map(|id| (MemberId(id), BasicNode::new(format!("host{id}:3181"))));
    let voters = [[1, 2], [2, 3]].map(|ids| ids.map(MemberId).into());
    let joint = Membership::new(voters.to_vec(), BTreeMap::from_iter(members)).unwrap();
    let leases = vec![LeaseId(3), LeaseId(9)];
    let plain = [EntryPayload::Blank, EntryPayload::Membership(joint)].map(|payload| Entry {
        log_id: log_id(2, 5),
        payload,
    });
    let commands = [
        write(
            4,
            3,
            Write::Commit(txn.put("/c", Bytes::from_static(b"value"))),
        ),
        write(5, 3, Write::Grant(lease(3))),
        write(6, 3, Write::Revoke(LeaseId(3))),
        Command::Expire { term: 2, leases },
        Command::Spend(vec![(LeaseId(3), Duration::from_millis(700))]),
    ];
    plain
        .into_iter()
        .chain(commands.map(|command| entry(2, 6, command)))
        .collect()
}

fn piece() -> Piece {
    let Entry { log_id, payload } = founding();
    let EntryPayload::Membership(members) = payload else {
        unreachable!();
    };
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
            last_log_id: Some(super::log_id(2, 6)),
            last_membership: openraft::StoredMembership::new(Some(log_id), members),
        }),
        leases: vec![(lease(3), Duration::from_millis(700))],
        outcomes: vec![(id, 2)],
        rows: vec![("/a".to_owned(), row)],
    }
}

#[test]
#[ignore]
fn write_samples() {
    let mut all = Vec::new();
    for record in entries().iter().map(encode_entry) {
        all.extend((record.len() as u32).to_le_bytes());
        all.extend(record);
    }
    std::fs::write("samples/entries-v1.bin", all).unwrap();
    std::fs::write("samples/piece-v1.bin", piece().encode()).unwrap();
    geminga_shard::block_on(async {
        let storage = Storage::start(StoreFile::open("samples/member-v1.redb").unwrap()).unwrap();
        files::populate(&storage).await;
        storage.close().await;
    })
    .unwrap();
    let mut database = redb::Database::open("samples/member-v1.redb").unwrap();
    database.compact(redb::CompactionMode::Maximum).unwrap();
}

#[test]
fn the_smallest_rows_are_within_the_verifiers_limit() {
    let keys = (0..128_u8).map(|byte| char::from(byte).to_string());
    let txn = keys.fold(Txn::new(), |txn, key| txn.if_absent(&key).delete(key));
    let entry = once(1, Write::Commit(txn));
    let decoded = decode_entry(&encode_entry(&entry)).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{entry:?}"));
}

/// A peer can send anything under a right checksum.
#[test]
fn a_changed_body_is_an_error_or_another_record_and_never_a_panic() {
    let entries = entries();
    for sealed in entries.iter().map(encode_entry).chain([piece().encode()]) {
        let (_, body) = record::open("sample", &sealed, 1).unwrap();
        let mut refused = 0;
        for bit in 0..body.len() * 8 {
            let mut changed = body.to_vec();
            changed[bit / 8] ^= 1 << (bit % 8);
            let changed = record::seal(1, &changed);
            refused +=
                usize::from(decode_entry(&changed).is_err() & Piece::decode(&changed).is_err());
        }
        assert!(refused > body.len() / 2);
        let newer = decode_entry(&record::seal(2, body));
        assert!(matches!(newer, Err(RecordError::TooNew { .. })));
    }
}
