//! Ledger ids: one counter in the metadata store, claimed a block at a time. The unused rest of a
//! block is skipped, never returned, so no id is ever used twice.

use std::ops::Range;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;
use futures::lock::Mutex;
use geminga_bookie::LedgerId;
use geminga_coord::{Metadata, MetadataError, RecordError, Revision, Txn, record};
use geminga_shard::{Slot, random};

use crate::record::FORMAT_VERSION;
use crate::records_generated::{CounterRecord, CounterRecordArgs};

pub(crate) const KEY: &str = "/counters/ledgers";

/// Makes the claim a negligible part of opening ledgers, and keeps ids short enough to read.
const BLOCK: u64 = 1024;

#[derive(Default)]
pub(crate) struct Allocator {
    block: Mutex<Block>,
}

#[derive(Default)]
struct Block {
    counters: Range<u64>,
    claimed: Option<Revision>,
}

impl Allocator {
    pub async fn allocate(
        &self,
        metadata: &Metadata,
        slot: Slot,
        above: Option<LedgerId>,
        after: Option<Revision>,
    ) -> Result<LedgerId, MetadataError> {
        let lowest = above.map_or(0, |ledger| ledger.counter() + 1);
        let mut block = self.block.lock().await;
        // A log that comes from another shard may have ids from a later block than this one's.
        if block.counters.start.max(lowest) >= block.counters.end || block.claimed < after {
            *block = claim(metadata, lowest).await?;
        }
        let counter = block.counters.start.max(lowest);
        block.counters.start = counter + 1;
        Ok(LedgerId::new(counter, slot))
    }
}

/// The first counter that has not been handed out.
pub(crate) fn decode(sealed: &[u8]) -> Result<u64, RecordError> {
    Ok(record::open_table::<CounterRecord>(KEY, sealed, FORMAT_VERSION)?.next())
}

pub(crate) fn encode(next: u64) -> Bytes {
    let (mut builder, claim) = (FlatBufferBuilder::new(), random::u64());
    let root = CounterRecord::create(&mut builder, &CounterRecordArgs { next, claim });
    record::seal_table(FORMAT_VERSION, builder, root)
}

/// Every lost race is another claimant's win, so this ends.
async fn claim(metadata: &Metadata, lowest: u64) -> Result<Block, MetadataError> {
    loop {
        let (txn, next) = match metadata.get(KEY).await? {
            Some(found) => (
                Txn::new().if_revision(KEY, found.revision),
                decode(&found.value)?,
            ),
            None => (Txn::new().if_absent(KEY), 1),
        };
        let start = next.max(lowest);
        if start > LedgerId::COUNTER_MAX - BLOCK {
            return Err(RecordError::damaged(KEY, "no ledger ids are left").into());
        }
        let claimed = metadata.settle(txn.put(KEY, encode(start + BLOCK))).await?;
        if claimed.is_some() {
            let counters = start..start + BLOCK;
            return Ok(Block { counters, claimed });
        }
    }
}
