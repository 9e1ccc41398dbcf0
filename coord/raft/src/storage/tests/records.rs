//! The stored formats, against samples of them.

use geminga_coord::{RecordError, record};

use super::super::fuzzing;
use super::*;

#[test]
fn version_1_entries_and_pieces_stay_readable() {
    // Each entry follows its length.
    let mut stored = &include_bytes!("../../../samples/entries-v1.bin")[..];
    for expected in fuzzing::entries() {
        let (length, rest) = stored.split_first_chunk().unwrap();
        let (sealed, rest) = rest.split_at(u32::from_le_bytes(*length) as usize);
        for sealed in [sealed, &encode_entry(&expected)] {
            let decoded = decode_entry(sealed).unwrap();
            assert_eq!(format!("{decoded:?}"), format!("{expected:?}"));
        }
        stored = rest;
    }
    assert!(stored.is_empty());
    let stored = include_bytes!("../../../samples/piece-v1.bin");
    assert_eq!(Piece::decode(stored), Ok(fuzzing::piece()));
    assert_eq!(
        Piece::decode(&fuzzing::piece().encode()),
        Ok(fuzzing::piece())
    );
}

#[test]
fn a_version_1_file_stays_readable() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("store");
    std::fs::write(&path, include_bytes!("../../../samples/member-v1.redb")).unwrap();
    let check = async {
        let storage = Storage::start(StoreFile::open(&path).unwrap()).unwrap();
        files::assert_populated(&storage).await;
        storage.close().await;
    };
    geminga_shard::block_on(check).unwrap();
}

#[test]
fn the_smallest_rows_are_within_the_verifiers_limit() {
    let keys = (0..128_u8).map(|byte| char::from(byte).to_string());
    let txn = keys.fold(Txn::new(), |txn, key| txn.if_absent(&key).delete(key));
    let entry = once(1, Write::Commit(txn));
    let decoded = decode_entry(&encode_entry(&entry)).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{entry:?}"));
}

#[test]
fn a_damaged_record_is_refused_or_sound_and_a_newer_one_is_named() {
    geminga_shard::sim::try_damaged(&fuzzing::samples(), 200, fuzzing::check);
    let newer = decode_entry(&record::seal(2, &fuzzing::samples()[0]));
    assert!(matches!(newer, Err(RecordError::TooNew { .. })));
}
