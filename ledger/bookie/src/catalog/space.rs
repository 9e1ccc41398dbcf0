//! Who gets disk space, when the disk counts as full, and how freed segments are given back.
//!
//! As free space falls, the disk first counts as full, which turns producers away while their
//! writes in flight finish. Ordinary data stops above the reserve, cursors stop halfway through it,
//! and the rest is for the work that frees space or makes the bookie safe.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use geminga_journal::{IoContext, StorageError, block};
use geminga_shard::fs;
use geminga_shard::time::{self, Instant};

use super::Catalog;
use super::state::SegmentInfo;
use crate::config::CALM_AFTER;
use crate::site::{FileId, FileKind, Place, TICK};

/// A file system that discards what is freed keeps the device busy for it, at a few GB/s. Consumers
/// free space as fast as they read, so while there is plenty it is given back at a tenth of that.
const LEISURELY_BYTES_PER_MS: u64 = 320_000;
/// Appends wait for a discard. This much takes about half a millisecond, and a segment over twenty.
const LEISURELY_STEP_BYTES: u64 = 1 << 20;
/// However much is freed, it is given back within this time if the device can do it.
const LEISURE_MAX: Duration = Duration::from_secs(20);
/// Plenty is this many times what waits to be given back.
const PLENTY_FACTOR: u64 = 4;

/// How far into the reserve a record may reach.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Need {
    Data,
    Reserved,
    /// Fences, recovery and deletion.
    Essential,
}

#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub blocks: u32,
    /// Of a recycled segment.
    pub blocks_max: u32,
    /// The record that is waiting for the segment, if any, and the blocks that it takes.
    pub waiting: Option<(Need, u32)>,
}

/// A file for a shard to make its next segment of. It is not listed yet.
pub(crate) struct Grant {
    pub segment: FileId,
    pub blocks: u32,
    pub recycled: bool,
    /// While the disk is full, records of a lower need may not go in.
    pub need_min: Need,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Leisurely,
    AtOnce,
}

/// Segments that the manifest no longer lists. Any that a crash leaves are removed at the start.
#[derive(Default)]
pub(super) struct Freed {
    unsorted: VecDeque<FreedSegment>,
    recyclable: Vec<FreedSegment>,
}

#[derive(Clone, Copy)]
struct FreedSegment {
    id: FileId,
    blocks: u32,
    /// Every block is valid.
    is_reusable: bool,
    since: Instant,
}

impl Freed {
    pub fn push(&mut self, id: FileId, info: SegmentInfo) {
        self.unsorted.push_back(FreedSegment {
            id,
            blocks: info.file_blocks,
            is_reusable: info.blocks == info.file_blocks,
            since: time::now(),
        });
    }

    fn waiting_bytes(&self) -> u64 {
        let blocks = self.unsorted.iter().map(|freed| freed.blocks);
        blocks.map(block::bytes_of).sum()
    }

    /// How long removing this much may take, and still leave time for all that waits.
    fn time_for(&self, removed_bytes: u64, now: Instant) -> Duration {
        let leisurely = Duration::from_millis(removed_bytes / LEISURELY_BYTES_PER_MS);
        let mut ahead_bytes = 0;
        let allowed = self.unsorted.iter().map(|freed| {
            ahead_bytes += block::bytes_of(freed.blocks);
            let turns = ahead_bytes
                .div_ceil(removed_bytes)
                .clamp(1, u32::MAX.into());
            LEISURE_MAX.saturating_sub(now.duration_since(freed.since)) / turns as u32
        });
        allowed.fold(leisurely, Duration::min)
    }

    /// Returns whether there was any to give up.
    fn give_up_recyclable(&mut self, which: impl Fn(&FreedSegment) -> bool) -> bool {
        let before = self.unsorted.len();
        for mut freed in self.recyclable.extract_if(.., |freed| which(freed)) {
            (freed.is_reusable, freed.since) = (false, time::now());
            self.unsorted.push_back(freed);
        }
        self.unsorted.len() > before
    }
}

impl Catalog {
    /// `None` if there is no space even for what is essential.
    pub async fn grant(&self, wanted: Wanted) -> Result<Option<Grant>, StorageError> {
        self.site.check_in_service()?;
        let segment = self.state.borrow_mut().new_file(Place::Journal);
        let path = self.site.path(FileKind::Segment, segment);
        let blocks_min = |need_min| match wanted.waiting {
            Some((need, blocks)) if need >= need_min => blocks,
            _ => 0,
        };
        let grant = |blocks, recycled, need_min| Grant {
            segment,
            blocks,
            recycled,
            need_min,
        };

        let fitting = blocks_min(Need::Data)..=wanted.blocks_max;
        let fits = |old: &mut FreedSegment| fitting.contains(&old.blocks);
        let old = self.freed.borrow_mut().recyclable.pop_if(fits);
        if let Some(FreedSegment { id, blocks, .. }) = old {
            let old = self.site.path(FileKind::Segment, id);
            fs::rename(&old, &path).await.doing("rename", &old)?;
            return Ok(Some(grant(blocks, true, Need::Data)));
        }

        let sizes = &self.site.sizes;
        let reserve = sizes.reserve_bytes;
        let choices = [
            (Need::Data, wanted.blocks, sizes.roomy_bytes),
            (Need::Data, sizes.small_segment_blocks, reserve),
            (Need::Reserved, sizes.scarce_segment_blocks, reserve / 2),
            (Need::Essential, sizes.scarce_segment_blocks, reserve / 4),
        ];
        // Every segment costs the ledger directory manifest edits, and the two may share a device.
        let ledgers_free = match self.site.has_separate_ledger_dir() {
            true => self.volume(Place::Ledgers).tend().await?,
            false => u64::MAX,
        };
        let volume = self.volume(Place::Journal);
        for (need_min, blocks, floor) in choices {
            if ledgers_free < floor {
                continue;
            }
            let blocks = blocks.max(blocks_min(need_min));
            let created = volume.try_create(&path, block::bytes_of(blocks), floor);
            if created.await? {
                self.measure().await?;
                return Ok(Some(grant(blocks, false, need_min)));
            }
        }
        self.measure().await?;
        Ok(None)
    }

    /// Tends the reserves, decides whether the disk is full, and returns the free space.
    pub(super) async fn measure(&self) -> Result<u64, StorageError> {
        let mut free = u64::MAX;
        for (volume, room) in self.volumes.iter().zip(&self.site.rooms) {
            let free_here = volume.tend().await?;
            let usable = free_here.saturating_sub(self.site.sizes.reserve_bytes);
            room.free_bytes.store(usable, Ordering::Relaxed);
            free = free.min(free_here);
        }
        let (sizes, was_full) = (&self.site.sizes, self.site.full.get());
        let cursors_need = sizes.reserve_bytes / 2 + block::bytes_of(sizes.scarce_segment_blocks);
        self.site.exhausted.set(free < cursors_need);
        // One more segment must fit. The margin keeps the answer from flickering.
        let margin = u64::from(was_full) * sizes.segment_bytes() / 2;
        let full = free < sizes.roomy_bytes + sizes.segment_bytes() + margin;
        if full && self.freed.borrow_mut().give_up_recyclable(|_| true) {
            self.changed.notify_all();
        } else if full != was_full {
            self.site.full.set(full);
            let (dir, free) = (self.site.journal_dir.display(), bytesize::ByteSize(free));
            match full {
                true => tracing::warn!("storage in {dir} is full, with {free} left in reserve"),
                false => tracing::info!("storage in {dir} has room again: {free} is free"),
            }
        }
        Ok(free)
    }

    /// Keeps freed segments for reuse, or removes them: all, or at leisure a segment's worth.
    /// Returns the bytes removed.
    async fn dispose_of_freed(&self, pace: Pace) -> Result<u64, StorageError> {
        let site = &self.site;
        let recyclable_max = site.config.recycled_segments.saturating_mul(site.shards);
        let useful_blocks = site.sizes.calm_segment_blocks / 2..=site.sizes.segment_blocks;
        let mut removed = 0;
        while pace == Pace::AtOnce || removed < site.sizes.segment_bytes() {
            let Some(freed) = self.freed.borrow_mut().unsorted.pop_front() else {
                break;
            };
            let FreedSegment { id, blocks, .. } = freed;
            let volume = self.volume(id.place());
            volume.remove(&site.path(FileKind::Index, id)).await?;
            if site.dir(id.place()) == site.journal_dir
                && freed.is_reusable
                && useful_blocks.contains(&blocks)
                && !site.full.get()
                && self.freed.borrow().recyclable.len() < recyclable_max
            {
                self.freed.borrow_mut().recyclable.push(freed);
            } else {
                if pace == Pace::Leisurely {
                    self.whittle(freed).await?;
                }
                volume.remove(&site.path(FileKind::Segment, id)).await?;
                removed += block::bytes_of(blocks);
            }
        }
        Ok(removed)
    }

    /// Gives a segment's space back in small and even steps, for as long as there is no hurry.
    async fn whittle(&self, segment: FreedSegment) -> Result<(), StorageError> {
        let (began, bytes) = (time::now(), block::bytes_of(segment.blocks.max(1)));
        let allowed = self.freed.borrow().time_for(bytes, began);
        let go_on = async |cut: u64| {
            let due = allowed.mul_f64(cut.min(bytes) as f64 / bytes as f64);
            let urgent = || self.is_closing() || self.site.full.get();
            let pause = due.saturating_sub(began.elapsed());
            let waited = time::timeout(pause, self.changed.wait_until(urgent));
            waited.await.is_err()
        };
        let path = self.site.path(FileKind::Segment, segment.id);
        let volume = self.volume(segment.id.place());
        volume.whittle(&path, LEISURELY_STEP_BYTES, go_on).await
    }

    /// Removes freed segments, and keeps none.
    pub(super) async fn remove_freed(&self) -> Result<(), StorageError> {
        self.dispose_of_freed(Pace::AtOnce).await?;
        self.freed.borrow_mut().give_up_recyclable(|_| true);
        self.dispose_of_freed(Pace::AtOnce).await.map(drop)
    }

    pub(super) async fn tend_space(self: Rc<Self>) {
        let tended = async {
            while !self.is_closing() {
                self.site.check_in_service()?;
                self.freed.borrow_mut().give_up_recyclable(|freed| {
                    self.site.sizes.is_for_heavy_load(freed.blocks)
                        && freed.since.elapsed() >= CALM_AFTER
                });
                let needed = self.site.sizes.roomy_bytes
                    + PLENTY_FACTOR * self.freed.borrow().waiting_bytes();
                let pace = match self.measure().await? >= needed && !self.site.full.get() {
                    true => Pace::Leisurely,
                    false => Pace::AtOnce,
                };
                if self.dispose_of_freed(pace).await? > 0 {
                    self.measure().await?;
                }
                self.announce_moves();
                let work = || self.is_closing() || !self.freed.borrow().unsorted.is_empty();
                _ = time::timeout(TICK, self.changed.wait_until(work)).await;
            }
            self.remove_freed().await
        };
        if let Err(error) = tended.await {
            self.site.fail(error);
        }
    }
}

#[cfg(test)]
mod tests {
    use geminga_shard::sim;

    use super::*;

    #[test]
    fn removal_is_leisurely_unless_that_would_take_too_long() {
        const SEGMENT_BYTES: u64 = 64 << 20;
        let seconds_for = async |segments| {
            let (mut freed, start) = (Freed::default(), time::now());
            let info = SegmentInfo {
                file_blocks: (SEGMENT_BYTES / block::BYTES as u64) as u32,
                ..SegmentInfo::default()
            };
            (0..segments).for_each(|id| freed.push(FileId(id), info));
            while freed.unsorted.pop_front().is_some() {
                time::sleep(freed.time_for(SEGMENT_BYTES, time::now())).await;
            }
            start.elapsed().as_secs()
        };
        sim::run(1, async {
            assert_eq!(seconds_for(50).await, 10);
            assert_eq!(seconds_for(1000).await, LEISURE_MAX.as_secs());
        });
    }
}
