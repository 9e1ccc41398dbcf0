//! What this shard holds that the catalog does not know yet, and the task that hands it over.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use geminga_journal::StorageError;
use geminga_shard::Pacer;

use super::{Core, Phase};
use crate::LedgerId;
use crate::cache::Cache;
use crate::format::indexer::Indexer;
use crate::format::record::Marks;
use crate::format::row::{Extent, Listing};
use crate::site::FileId;

/// Roughly what a cached listing takes apart from its extents.
const LISTING_MEMORY_BYTES: usize = 128;
/// Listings forgotten between two looks at the clock.
const LISTINGS_PER_STEP: usize = 256;

pub(super) struct Unsealed {
    pub id: FileId,
    pub index: RefCell<Indexer>,
    /// Known once the segment's end is durable.
    pub blocks: Cell<Option<u32>>,
}

pub(super) struct Holdings {
    /// Oldest first. A segment leaves only after the directory has its rows.
    unsealed: RefCell<VecDeque<Rc<Unsealed>>>,
    /// Only this shard adds to its ledgers or deletes them, so a cached listing never lacks an
    /// entry. It may name a segment that has been moved since, which a read finds out.
    listings: RefCell<Cache<LedgerId, Rc<Listing>>>,
    /// Rises whenever listings are forgotten, so that a lookup in flight is not cached.
    listings_epoch: Cell<u64>,
}

/// Everything durable of one ledger, at one moment or later.
pub(super) struct View {
    pub marks: Option<Marks>,
    sealed: Rc<Listing>,
    unsealed: Vec<(Rc<Unsealed>, Vec<Extent>)>,
}

impl View {
    pub fn extents(&self) -> impl Iterator<Item = &Extent> {
        // A segment that was sealed during the lookup is on both sides.
        let sealed = self.sealed.extents.iter();
        let sealed = sealed.filter(|extent| self.unsealed(extent.segment).is_none());
        sealed.chain(self.unsealed.iter().flat_map(|(_, extents)| extents))
    }

    pub fn unsealed(&self, segment: FileId) -> Option<&Unsealed> {
        let mut segments = self.unsealed.iter().map(|(segment, _)| &**segment);
        segments.find(|unsealed| unsealed.id == segment)
    }
}

impl Holdings {
    pub fn new(cache_bytes: usize) -> Self {
        Self {
            unsealed: RefCell::default(),
            listings: RefCell::new(Cache::new(cache_bytes)),
            listings_epoch: Cell::new(0),
        }
    }

    pub fn start_segment(&self, id: FileId) {
        self.unsealed.borrow_mut().push_back(Rc::new(Unsealed {
            id,
            index: RefCell::new(Indexer::new(id)),
            blocks: Cell::new(None),
        }));
    }

    pub fn unsealed(&self, id: FileId) -> Rc<Unsealed> {
        let unsealed = self.unsealed.borrow();
        let segment = unsealed.iter().find(|segment| segment.id == id);
        segment.expect("a segment is sealed after its end").clone()
    }

    pub fn unsealed_count(&self) -> usize {
        self.unsealed.borrow().len()
    }

    pub fn unsealed_holds(&self, ledger: LedgerId) -> bool {
        let unsealed = self.unsealed.borrow();
        unsealed.iter().any(|segment| segment.holds(ledger))
    }

    pub fn open_segment_holds(&self, ledger: LedgerId) -> bool {
        let unsealed = self.unsealed.borrow();
        let mut open = unsealed.iter().filter(|s| s.blocks.get().is_none());
        open.any(|segment| segment.holds(ledger))
    }

    pub fn forget_listings(&self, ledgers: impl Iterator<Item = LedgerId>) {
        self.listings_epoch.update(|epoch| epoch + 1);
        let mut listings = self.listings.borrow_mut();
        ledgers.for_each(|ledger| listings.remove(ledger));
    }

    fn oldest_ended(&self) -> Option<(Rc<Unsealed>, u32)> {
        let oldest = self.unsealed.borrow().front()?.clone();
        let blocks = oldest.blocks.get()?;
        Some((oldest, blocks))
    }
}

impl Unsealed {
    fn holds(&self, ledger: LedgerId) -> bool {
        self.index.borrow().holds(ledger)
    }
}

impl Core {
    pub(super) async fn view(&self, ledger: LedgerId) -> Result<View, StorageError> {
        let holdings = &self.holdings;
        // Memory first: what leaves it meanwhile is in the directory by then.
        let (mut marks, mut unsealed) = (None, Vec::new());
        for segment in holdings.unsealed.borrow().iter() {
            let index = segment.index.borrow();
            if index.holds(ledger) {
                marks = index.marks(ledger).or(marks);
                unsealed.push((segment.clone(), index.extents(ledger).collect()));
            }
        }
        let cached = holdings.listings.borrow_mut().get(ledger);
        let sealed = match cached {
            Some(listing) => listing,
            None => self.look_up(ledger).await?,
        };
        Ok(View {
            marks: marks.or(sealed.marks),
            sealed,
            unsealed,
        })
    }

    async fn look_up(&self, ledger: LedgerId) -> Result<Rc<Listing>, StorageError> {
        let epoch = self.holdings.listings_epoch.get();
        let lookup = self
            .catalog
            .call(async move |catalog| catalog.listing(ledger).await);
        let listing = Rc::new(lookup.await?);
        if self.holdings.listings_epoch.get() == epoch {
            let bytes = LISTING_MEMORY_BYTES + listing.extents.capacity() * size_of::<Extent>();
            let mut listings = self.holdings.listings.borrow_mut();
            listings.insert(ledger, listing.clone(), bytes);
        }
        Ok(listing)
    }

    /// Seals ended segments in order, while the journal goes on in the next.
    pub(super) async fn run_seals(self: Rc<Self>) {
        let holdings = &self.holdings;
        loop {
            let due = || holdings.oldest_ended().is_some() || self.phase.get() >= Phase::Drained;
            self.changed.wait_until(due).await;
            let Some((segment, blocks)) = holdings.oldest_ended() else {
                return;
            };
            let summary = Indexer::paced_summary(&segment.index, blocks).await;
            let sealed = self
                .catalog
                .call(async |catalog| catalog.seal(summary).await);
            if let Err(error) = sealed.await {
                self.site.fail(error);
                return self.changed.notify_all();
            }
            let ledgers: Vec<_> = segment.index.borrow().ledgers().collect();
            let mut pacer = Pacer::new();
            for step in ledgers.chunks(LISTINGS_PER_STEP) {
                holdings.forget_listings(step.iter().copied());
                pacer.pace().await;
            }
            holdings.unsealed.borrow_mut().pop_front();
            self.changed.notify_all();
        }
    }
}
