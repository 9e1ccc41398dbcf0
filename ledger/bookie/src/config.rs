//! The `[storage]` settings, and the sizes that follow from them on a given disk.
//!
//! `hw-profiles/default.toml` gives the reason for each default.

use std::time::Duration;

use bytesize::ByteSize;
use documented::DocumentedFields;
use geminga_journal::block;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, DocumentedFields)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The unit in which disk space is taken and returned, from 64 KiB to 1 GiB; scaled down on a
    /// small disk.
    pub segment_bytes: ByteSize,
    /// The largest journal write, unless one entry is larger; from 4 KiB to 16 MiB.
    pub batch_bytes: ByteSize,
    /// Full batches that a shard may be writing at once, from 1 to 64.
    pub batches_in_flight: usize,
    /// Whether to write filler to segments under light load, which makes small synced writes
    /// quicker.
    pub prewrite: bool,
    /// The largest batch that counts as light load.
    pub small_batch_bytes: ByteSize,
    /// Freed segments that each shard keeps to write over.
    pub recycled_segments: usize,
    /// How long the journal is idle before it records that its last batch was durable.
    pub idle_watermark_ms: u64,
    /// A sealed segment is rewritten once less than this share of it is live; at most 85.
    pub move_below_live_percent: u8,
    /// How long such a segment waits first, unless the disk is full. Once one has waited ten times
    /// as long, the mover stops resting.
    pub move_delay_ms: u64,
    /// A sealed segment whose ledgers lie in runs shorter than this is rewritten in ledger order,
    /// once. At most 1 MiB; 0 for never.
    pub reorder_below_run_bytes: ByteSize,
    /// How long such a segment must first have lasted. While a backlog is being read, ten times as
    /// long.
    pub reorder_delay_ms: u64,
    /// Space held back so that a full disk can still take acks and be drained. At least twice
    /// `segment_bytes`; scaled down on a small disk.
    pub reserve_bytes: ByteSize,
    /// The most that a storage directory may hold, the reserve included; 0 leaves only the file
    /// system's limit. When it is full, producers are refused until consumers have drained it.
    pub capacity_bytes: ByteSize,
    /// How much a shard may be reading at once, from 4 KiB to 1 GiB.
    pub read_bytes_in_flight: ByteSize,
    /// How much a shard may be reading at once while producers write to it, unless their batches
    /// are larger. Raising it drains a backlog sooner and delays receipts more.
    pub read_bytes_beside_appends: ByteSize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            segment_bytes: ByteSize::mib(64),
            batch_bytes: ByteSize::mib(1),
            batches_in_flight: 4,
            prewrite: true,
            small_batch_bytes: ByteSize::kib(16),
            recycled_segments: 1,
            idle_watermark_ms: 200,
            move_below_live_percent: 50,
            move_delay_ms: 2000,
            reorder_below_run_bytes: ByteSize::kib(16),
            reorder_delay_ms: 60_000,
            reserve_bytes: ByteSize::mib(128),
            capacity_bytes: ByteSize(0),
            read_bytes_in_flight: ByteSize::mib(4),
            read_bytes_beside_appends: ByteSize::kib(512),
        }
    }
}

/// Below this, a segment's header, end and index take too much of it.
const SEGMENT_BYTES_MIN: u64 = 64 << 10;
/// On a small disk, a segment and the grace after it fills are each this part of a shard's share.
const SHARE_DIVISOR: u64 = 16;
/// What a shard may still write once the disk counts as full, so that writes in flight finish.
const GRACE_BYTES: u64 = 32 << 20;
/// What the active, spare and recycled segments of all shards come to, unless load is heavy.
const CALM_BYTES: u64 = 384 << 20;
/// How long heavy load must have been over before its larger segments are given up.
pub(crate) const CALM_AFTER: Duration = Duration::from_secs(10);

impl Config {
    /// Sizes so small that a short simulation seals, moves and recycles many segments.
    pub fn tiny() -> Self {
        Self {
            segment_bytes: ByteSize::kib(256),
            batch_bytes: ByteSize::kib(16),
            batches_in_flight: 3,
            small_batch_bytes: ByteSize::kib(8),
            idle_watermark_ms: 20,
            move_delay_ms: 100,
            reorder_below_run_bytes: ByteSize::kib(4),
            reorder_delay_ms: 500,
            reserve_bytes: ByteSize::mib(2),
            read_bytes_in_flight: ByteSize::kib(64),
            read_bytes_beside_appends: ByteSize::kib(32),
            ..Self::default()
        }
    }

    /// The message starts with the name of the field.
    pub fn validate(&self) -> Result<(), String> {
        let within = |name: &str, value: ByteSize, min: u64, max: u64| {
            let (min, max) = (ByteSize(min), ByteSize(max));
            let sound = (min..=max).contains(&value).then_some(());
            sound.ok_or_else(|| format!("{name} must be from {min} to {max}, and is {value}"))
        };
        let (block, gib) = (block::BYTES as u64, 1 << 30);
        let segment = self.segment_bytes.as_u64();
        within("segment_bytes", self.segment_bytes, SEGMENT_BYTES_MIN, gib)?;
        within("batch_bytes", self.batch_bytes, block, 16 << 20)?;
        within("reserve_bytes", self.reserve_bytes, 2 * segment, gib << 10)?;
        let reads = self.read_bytes_in_flight;
        within("read_bytes_in_flight", reads, block, gib)?;
        let reads = self.read_bytes_beside_appends;
        within("read_bytes_beside_appends", reads, block, gib)?;
        let runs = self.reorder_below_run_bytes;
        within("reorder_below_run_bytes", runs, 0, 1 << 20)?;
        if !(1..=64).contains(&self.batches_in_flight) {
            return Err("batches_in_flight must be from 1 to 64".into());
        }
        if self.move_below_live_percent > 85 {
            return Err("move_below_live_percent must be at most 85".into());
        }
        Ok(())
    }

    /// The direct-I/O memory that one shard's bookie can have in flight.
    pub fn io_memory_bytes(&self) -> usize {
        // For the mover, filler and indexes, which all work in small pieces.
        const BACKGROUND_BYTES: u64 = 2 << 20;
        let batch = self.batch_bytes.as_u64().next_power_of_two();
        let writes = batch * self.batches_in_flight as u64;
        (writes + self.read_bytes_in_flight.as_u64() + BACKGROUND_BYTES) as usize
    }
}

/// The settings scaled to the disk and to the memory at hand.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizes {
    pub segment_blocks: u32,
    /// The largest that is kept without heavy load. It is the smaller the more shards there are.
    pub calm_segment_blocks: u32,
    /// A segment for when the disk is nearly full or the load is not yet known.
    pub small_segment_blocks: u32,
    /// A segment that is taken out of the reserve.
    pub scarce_segment_blocks: u32,
    pub reserve_bytes: u64,
    pub grace_bytes: u64,
    /// Free space that lets every shard use its grace and still leaves the reserve.
    pub roomy_bytes: u64,
    pub manifest_edit_blocks: u32,
    /// Directory rows kept in memory and in the manifest before they go to a file of their own.
    pub recent_rows_max: usize,
    /// An eighth of a shard's memory, which is how its caches and indexes are rationed.
    pub memory_unit_bytes: usize,
}

impl Sizes {
    /// The least disk space that can be divided up in this way.
    pub fn disk_bytes_min(shards: usize) -> u64 {
        SEGMENT_BYTES_MIN * SHARE_DIVISOR * shards as u64
    }

    pub fn new(config: &Config, disk_bytes: u64, shards: usize, memory_bytes: usize) -> Self {
        let blocks = |bytes: u64| (bytes / block::BYTES as u64).min(1 << 20) as u32;
        let share = disk_bytes / (SHARE_DIVISOR * shards as u64);
        let segment_blocks = blocks(config.segment_bytes.as_u64().min(share));
        let small_segment_blocks = (segment_blocks / 16).max(8);
        let reserve_bytes = config.reserve_bytes.as_u64().min(disk_bytes / 8);
        let grace_bytes = GRACE_BYTES.min(share);
        let scarce_blocks = blocks(reserve_bytes / (16 * shards as u64));
        let calm_blocks = blocks(CALM_BYTES / (3 * shards as u64));
        Self {
            segment_blocks,
            calm_segment_blocks: calm_blocks.max(small_segment_blocks).min(segment_blocks),
            small_segment_blocks,
            scarce_segment_blocks: scarce_blocks.clamp(4, small_segment_blocks),
            reserve_bytes,
            grace_bytes,
            roomy_bytes: reserve_bytes + grace_bytes * shards as u64,
            manifest_edit_blocks: blocks(reserve_bytes / 32).clamp(4, 256),
            recent_rows_max: (memory_bytes / 2048).clamp(8, 8192),
            memory_unit_bytes: memory_bytes / shards / 8,
        }
    }

    /// Whether only heavy load justifies a segment of this size. A larger one is for a large entry.
    pub fn is_for_heavy_load(&self, blocks: u32) -> bool {
        blocks > self.calm_segment_blocks && blocks <= self.segment_blocks
    }

    pub fn segment_bytes(&self) -> u64 {
        block::bytes_of(self.segment_blocks)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_profile_states_every_default() {
        let profile = include_str!("../../../hw-profiles/default.toml");
        let storage = &profile.parse::<toml::Table>().unwrap()["storage"];
        let config: Config = storage.clone().try_into().unwrap();
        assert_eq!(config, Config::default());
        let keys = toml::Table::try_from(&config).unwrap().len();
        assert_eq!(storage.as_table().unwrap().len(), keys);
        assert_eq!(config.validate(), Ok(()));
    }

    #[test]
    fn a_reserve_too_small_for_one_move_is_refused_by_name() {
        let config = Config {
            reserve_bytes: ByteSize::mib(64),
            ..Config::default()
        };
        assert!(config.validate().unwrap_err().starts_with("reserve_bytes"));
    }
}
