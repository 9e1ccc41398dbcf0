//! Which segments are too finely interleaved to read back fast, and when rewriting one pays.
//!
//! The manifest counts the reads that a copy in ledger order would save. That count outlives a
//! restart, falls as ledgers are deleted, and is zero for the copy, so nothing is reordered twice.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::Duration;

use geminga_shard::time::{self, Instant};

use super::state::SegmentInfo;
use crate::site::{FileId, Site};

/// A segment that loses this part of its live bytes is being consumed, and starts its wait again.
const SHRINK_DIVISOR: u32 = 8;
/// A busy node may always have some reader, or a scrub, so reads stretch the wait only this far.
const DELAYS_MAX: u32 = 10;

#[derive(Default)]
pub(super) struct Scattered {
    segments: BTreeMap<FileId, Waiting>,
    /// What readers have taken of a backlog since that time.
    reads: Option<(Instant, u64)>,
    /// A copy costs the same reads as a consumer's, so it gains nothing just ahead of one.
    last_drained: Option<Instant>,
}

struct Waiting {
    info: SegmentInfo,
    since: Instant,
    live_bytes_then: u32,
}

fn delay(site: &Site) -> Duration {
    Duration::from_millis(site.config.reorder_delay_ms)
}

impl Scattered {
    pub fn consider(&mut self, site: &Site, id: FileId, info: SegmentInfo) {
        let before = self.segments.remove(&id);
        let run_bytes = site.config.reorder_below_run_bytes.as_u64();
        if u64::from(info.avoidable_reads).saturating_mul(run_bytes) <= info.live_bytes.into() {
            return;
        }
        let has_lasted = |before: &Waiting| {
            info.live_bytes > before.live_bytes_then - before.live_bytes_then / SHRINK_DIVISOR
        };
        let waiting = match before.filter(has_lasted) {
            Some(before) => Waiting { info, ..before },
            None => Waiting {
                info,
                since: time::now(),
                live_bytes_then: info.live_bytes,
            },
        };
        self.segments.insert(id, waiting);
    }

    /// A backlog counts as draining when a segment's worth is read within the delay.
    pub fn note_reads(&mut self, site: &Site) {
        let now = time::now();
        self.reads.take_if(|(since, _)| now - *since > delay(site));
        let (_, bytes) = self.reads.get_or_insert((now, 0));
        *bytes += site.backlog_bytes_read.swap(0, Ordering::Relaxed);
        if *bytes >= site.sizes.segment_bytes() {
            (self.reads, self.last_drained) = (None, Some(now));
        }
    }

    /// Oldest first.
    pub fn due(&self, site: &Site, now: Instant) -> impl Iterator<Item = (FileId, SegmentInfo)> {
        let wait = match self.last_drained {
            Some(last) if now - last < delay(site) => delay(site).saturating_mul(DELAYS_MAX),
            _ => delay(site),
        };
        let due = (self.segments.iter()).filter(move |(_, waiting)| now - waiting.since >= wait);
        due.map(|(&id, waiting)| (id, waiting.info))
    }
}
