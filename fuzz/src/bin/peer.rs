//! What nodes send each other: the handshake, and the messages of each service.

#![no_main]

use geminga_bookie::EntryHeader;
use geminga_broker::transaction::courier::fuzzing as broker;
use geminga_coord::served::fuzzing as metadata;
use geminga_ledger_client::fuzzing as bookie;
use geminga_netproto::peer::fuzzing as handshake;
use geminga_raft::{fuzzing as raft, record_fuzzing as replicated};

fn samples() -> Vec<Vec<u8>> {
    let services = [bookie::samples(), metadata::samples(), broker::samples()];
    let group = [raft::samples(), replicated::samples()];
    [handshake::samples(), services.concat(), group.concat()].concat()
}

fn size_at(bytes: &[u8], at: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?) as usize)
}

/// Corrects the checksums of the entries behind a bookie's message, as far as they are whole.
fn reseal(frame: &mut [u8]) -> Option<()> {
    let head_bytes = 4 + size_at(frame, 0)?;
    let mut run = frame.get_mut(head_bytes..)?;
    loop {
        let entry_bytes = EntryHeader::BYTES + size_at(run, 4)?;
        let (header, payload) = run
            .split_off_mut(..entry_bytes)?
            .split_at_mut(EntryHeader::BYTES);
        let (fields, checksum) = header.split_last_chunk_mut()?;
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(fields);
        hasher.update(payload);
        *checksum = hasher.finalize().to_le_bytes();
    }
}

libfuzzer_sys::fuzz_target!(init: geminga_fuzz::sow(samples()), |frame: &[u8]| {
    handshake::check(frame);
    metadata::check(frame);
    broker::check(frame);
    raft::check(frame);
    replicated::check(frame);
    if !bookie::check(frame) {
        let mut frame = frame.to_vec();
        reseal(&mut frame);
        bookie::check(&frame);
    }
});
