//! Which segments the movers rewrite, and switching the directory over to their copies.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use geminga_journal::{StorageError, block};
use geminga_shard::time::{self, Instant};
use geminga_shard::witness;

use super::Catalog;
use super::reorder::Scattered;
use super::segments::sealing;
use super::state::SegmentInfo;
use crate::format::index::Summary;
use crate::format::packer::Packer;
use crate::format::row::{Extent, Row};
use crate::site::{FileId, FileKind, Place, Site};
use crate::{LedgerId, Reordered};

/// On a full disk almost any gain is worth a copy.
const FULL_LIVE_PERCENT: u8 = 85;
/// Bounds the files that one move has open.
const SOURCES_MAX: usize = 32;
/// Small segments are merged when there are this many of about one size, so that restarts and
/// moves do not leave a file each, and a byte is copied only a few times on its way up.
const SMALL_SEGMENTS_MERGED: u32 = 8;
/// Moves take their time until a segment has waited this many times its delay, or this many merges
/// of small ones are due. Then they have fallen behind.
const BEHIND_FACTOR: u32 = 10;

/// The order to copy what is live in `sources` to `target`, whose file is allocated.
pub(crate) struct Move {
    pub sources: Vec<FileId>,
    pub target: FileId,
    pub blocks: u32,
    pub urgency: Urgency,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// It only puts a segment in ledger order, and is dropped if space runs short.
    Optional,
    Leisurely,
    Pressing,
}

impl Urgency {
    fn pressing_if(is_pressing: bool) -> Self {
        match is_pressing {
            true => Self::Pressing,
            false => Self::Leisurely,
        }
    }
}

pub(crate) enum MoveOutcome {
    /// The copy is durable, and holds these extents of the sources.
    Copied(Summary, Vec<Extent>),
    Unreadable(FileId, StorageError),
    Abandoned,
}

#[derive(Default)]
pub(super) struct Moves {
    /// Sealed segments that may be worth moving, and since when they have been mostly dead.
    candidates: BTreeMap<FileId, (SegmentInfo, Option<Instant>)>,
    scattered: Scattered,
    /// By target: the plan, and the ledgers deleted since the move began.
    running: BTreeMap<FileId, (Plan, BTreeSet<LedgerId>)>,
    unreadable: BTreeSet<FileId>,
}

/// Sources for one move, and the free space that it must leave.
#[derive(Clone)]
struct Plan {
    sources: Vec<FileId>,
    live_bytes: u64,
    floor: u64,
    urgency: Urgency,
}

/// The share of a segment that a copy of its live records would take.
fn live_percent(info: &SegmentInfo) -> u64 {
    u64::from(Packer::blocks_for(info.live_bytes.into())) * 100 / u64::from(info.file_blocks.max(1))
}

fn is_mostly_dead(site: &Site, info: &SegmentInfo) -> bool {
    live_percent(info) < site.config.move_below_live_percent.into()
}

fn must_leave_journal(site: &Site, id: FileId) -> bool {
    site.has_separate_ledger_dir() && id.place() == Place::Journal
}

fn is_small(site: &Site, info: &SegmentInfo) -> bool {
    info.file_blocks <= site.sizes.segment_blocks / SMALL_SEGMENTS_MERGED
}

impl Moves {
    pub fn consider(&mut self, site: &Site, id: FileId, info: SegmentInfo) {
        self.scattered.consider(site, id, info);
        let before = self.candidates.remove(&id).and_then(|(_, since)| since);
        if info.is_dead() {
            self.unreadable.remove(&id);
        } else if info.sealed
            && (live_percent(&info) < FULL_LIVE_PERCENT.into()
                || must_leave_journal(site, id)
                || is_small(site, &info))
        {
            let since = is_mostly_dead(site, &info).then(|| before.unwrap_or_else(time::now));
            self.candidates.insert(id, (info, since));
        }
    }

    pub fn note_deleted(&mut self, ledgers: &[LedgerId]) {
        for (_, deleted) in self.running.values_mut() {
            deleted.extend(ledgers);
        }
    }

    /// The moves that are due, the most pressing first.
    fn plans(&self, site: &Site, now: Instant) -> Vec<Plan> {
        let running = self.running.values();
        let taken: BTreeSet<_> = running.flat_map(|(plan, _)| &plan.sources).collect();
        let full = site.full.get();
        let delay = Duration::from_millis(site.config.move_delay_ms);
        let (mut wasteful, mut leaving, mut is_behind) = (Vec::new(), Vec::new(), false);
        let mut small: BTreeMap<u32, Vec<_>> = BTreeMap::new();
        for (&id, &(info, since)) in &self.candidates {
            let has_waited = |time| since.is_some_and(|since| now - since >= time);
            if taken.contains(&id) || self.unreadable.contains(&id) {
                continue;
            } else if must_leave_journal(site, id) {
                leaving.push((id, info));
            } else if full && live_percent(&info) < FULL_LIVE_PERCENT.into() || has_waited(delay) {
                is_behind |= has_waited(delay.saturating_mul(BEHIND_FACTOR));
                wasteful.push((id, info));
            } else if is_small(site, &info) {
                let class = info.file_blocks.max(1).ilog(SMALL_SEGMENTS_MERGED);
                small.entry(class).or_default().push((id, info));
            }
        }
        let (reserve, mut bytes_max) = (site.sizes.reserve_bytes, site.sizes.segment_bytes());
        let mut stranded = Vec::new();
        if full {
            wasteful.sort_by_key(|(_, info)| live_percent(info));
            stranded.extend(
                leaving
                    .iter()
                    .filter(|(_, info)| is_mostly_dead(site, info)),
            );
            stranded.sort_by_key(|(_, info)| live_percent(info));
            bytes_max = bytes_max.min(reserve / 8);
        }
        // Only a move that frees more than it takes may borrow from the reserve. What one frees in
        // the journal may be on another device, so that kind leaves the cursors their share.
        let plan = |segments: &[_], floor, urgency| {
            Plan::gather(site, segments, bytes_max, floor, urgency)
        };
        let mut plans = vec![
            plan(
                &wasteful,
                reserve / 8,
                Urgency::pressing_if(full || is_behind),
            ),
            plan(&leaving, reserve, Urgency::Pressing),
            plan(&stranded, reserve / 8 * 5, Urgency::Pressing),
        ];
        plans.retain(|plan| !plan.sources.is_empty());
        let crowded = small
            .values()
            .filter(|class| class.len() >= SMALL_SEGMENTS_MERGED as usize);
        let merges = crowded.map(|class| {
            let is_behind = class.len() >= (BEHIND_FACTOR * SMALL_SEGMENTS_MERGED) as usize;
            plan(class, reserve / 4, Urgency::pressing_if(full || is_behind))
        });
        plans.extend(merges.filter(|plan| plan.sources.len() > 1));
        // Of the others one runs at a time, since all shards' appends share the device with it.
        if !self.running.values().all(|(plan, _)| plan.is_pressing()) {
            plans.retain(Plan::is_pressing);
        } else if !full {
            let mut due = self.scattered.due(site, now);
            let next = due.find(|(id, _)| !taken.contains(id) && !self.unreadable.contains(id));
            // The copy must not be what makes the disk count as full.
            let floor = site.sizes.roomy_bytes + 2 * site.sizes.segment_bytes();
            plans.extend(next.map(|next| plan(&[next], floor, Urgency::Optional)));
        }
        plans
    }
}

impl Plan {
    /// Takes segments from the front, at least one, while the copy and their indexes stay small.
    fn gather(
        site: &Site,
        segments: &[(FileId, SegmentInfo)],
        bytes_max: u64,
        floor: u64,
        urgency: Urgency,
    ) -> Self {
        let index_bytes_max = (site.sizes.memory_unit_bytes as u64).max(256 << 10);
        let (mut sources, mut live_bytes, mut index_bytes) = (Vec::new(), 0, 0);
        for (id, info) in segments.iter().take(SOURCES_MAX) {
            index_bytes += block::bytes_of(info.index_blocks);
            let with_it = live_bytes + u64::from(info.live_bytes);
            if !sources.is_empty() && (with_it > bytes_max || index_bytes > index_bytes_max) {
                break;
            }
            sources.push(*id);
            live_bytes = with_it;
        }
        Self {
            sources,
            live_bytes,
            floor,
            urgency,
        }
    }

    fn is_pressing(&self) -> bool {
        self.urgency == Urgency::Pressing
    }
}

impl Catalog {
    fn plan_moves(&self) -> Vec<Plan> {
        self.moves.borrow().plans(&self.site, time::now())
    }

    /// Tells the movers whether there is work for them.
    pub(super) fn announce_moves(&self) {
        self.moves.borrow_mut().scattered.note_reads(&self.site);
        let plans = self.plan_moves();
        self.site.move_due.set(!plans.is_empty());
        (self.site.move_pressing).set(plans.iter().any(Plan::is_pressing));
    }

    /// The next move that is due and fits. The caller must report to [`Catalog::finish_move`].
    pub async fn start_move(&self) -> Result<Option<Move>, StorageError> {
        self.site.check_in_service()?;
        // Planning afresh each time, since another mover may have come in while this one waited.
        for choice in 0.. {
            let Some(plan) = self.plan_moves().into_iter().nth(choice) else {
                break;
            };
            let target = self.state.borrow_mut().new_file(Place::Ledgers);
            let running = (plan.clone(), BTreeSet::new());
            self.moves.borrow_mut().running.insert(target, running);
            let blocks = Packer::blocks_for(plan.live_bytes);
            let path = self.site.path(FileKind::Segment, target);
            let volume = self.volume(Place::Ledgers);
            let created = volume.try_create(&path, block::bytes_of(blocks), plan.floor);
            if created.await? {
                return Ok(Some(Move {
                    sources: plan.sources,
                    target,
                    blocks,
                    urgency: plan.urgency,
                }));
            }
            self.moves.borrow_mut().running.remove(&target);
        }
        self.site.move_due.set(false);
        self.site.move_pressing.set(false);
        Ok(None)
    }

    /// The live extents that these ledgers have in one segment.
    pub async fn extents_in(
        &self,
        segment: FileId,
        ledgers: Vec<LedgerId>,
    ) -> Result<Vec<Extent>, StorageError> {
        let only = segment..FileId(segment.0 + 1);
        let rows = self.rows_of(&ledgers, only).await?;
        Ok(rows.into_iter().filter_map(Row::extent).collect())
    }

    pub async fn finish_move(
        &self,
        target: FileId,
        outcome: MoveOutcome,
    ) -> Result<(), StorageError> {
        self.site.check_in_service()?;
        match outcome {
            MoveOutcome::Copied(summary, extents) => self.switch_to(summary, extents).await?,
            MoveOutcome::Unreadable(source, error) => {
                // Otherwise it died, and was freed, while it was being read.
                if self.is_listed(source) {
                    tracing::error!("a segment cannot be moved, and stays as it is: {error}");
                    self.moves.borrow_mut().unreadable.insert(source);
                }
                self.discard(target).await?;
            }
            MoveOutcome::Abandoned => self.discard(target).await?,
        }
        self.moves.borrow_mut().running.remove(&target);
        self.announce_moves();
        Ok(())
    }

    /// One edit lists the copy and frees the sources, less what was deleted meanwhile.
    async fn switch_to(&self, mut copy: Summary, copied: Vec<Extent>) -> Result<(), StorageError> {
        let info = self.finish_files(&copy).await?;
        let turn = self.turn().await;
        // A deletion that failed after taking effect has told no move.
        self.site.check_in_service()?;
        let running = self.moves.borrow().running.get(&copy.segment).cloned();
        let (plan, deleted) = running.expect("a move is finished once");
        let is_live = |row: &Row| !deleted.contains(&row.key().ledger);
        let old: Vec<Row> = copied
            .into_iter()
            .map(Row::Extent)
            .filter(is_live)
            .collect();
        copy.rows.retain(is_live);
        let mut changes = self.removing(&old);
        changes.extend(sealing(copy.segment, info, copy.rows));
        self.commit(&turn, changes).await?;

        if plan.urgency == Urgency::Optional {
            witness(|| Reordered);
        }
        for source in plan.sources.into_iter().filter(|&it| self.is_listed(it)) {
            let path = self.site.path(FileKind::Index, source);
            tracing::error!("{} lacks a ledger that its segment holds", path.display());
            self.moves.borrow_mut().unreadable.insert(source);
        }
        Ok(())
    }
}
