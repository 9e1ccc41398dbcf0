//! Splitting full pages and merging thin ones. Each is one ZooKeeper transaction, so the tree is
//! whole at every moment, and any client may do either.

use bytes::Bytes;

use super::{ENTRIES_MAX, Index, Level, Listing, PAGE_BYTES, Page, name_bytes};
use crate::zookeeper::connection::{ANY, Operation};
use crate::zookeeper::layout::{self, Id, PageRecord};
use crate::zookeeper::{ATTEMPTS_MAX, Result, contended};

/// A page with fewer entries is merged into a neighbour, if together they are not nearly full.
const THIN: usize = ENTRIES_MAX / 8;
const MERGED_ENTRIES_MAX: usize = ENTRIES_MAX * 3 / 4;

/// What one split moves, from a page that many writers have overfilled at the same moment.
const MOVED_ENTRIES_MAX: usize = 512;
const MOVED_BYTES_MAX: usize = 256 << 10;

impl Index {
    /// Splits pages until the leaf of `key` has room for it.
    pub(in crate::zookeeper) async fn make_room(&self, key: &str) -> Result<()> {
        let _alone = self.splitting.lock().await;
        for _ in 0..ATTEMPTS_MAX {
            let mut leaves = self.leaves(&[key]).await?;
            let leaf = leaves.pop().expect("some leaf covers the key");
            if leaf.has_room(key) {
                return Ok(());
            }
            let middle = self.descend(key, Level::Middle).await?.page;
            if middle.has_room(key) {
                self.split(leaf, &middle).await?;
            } else {
                let top = self.descend(key, Level::Top).await?.page;
                self.split(middle, &top).await?;
            }
        }
        Err(contended("split a page of the index"))
    }

    /// ZooKeeper has no condition on a node's children, so the page is first marked, which stops
    /// its writers. Whichever of them meets the mark finishes the split.
    async fn split(&self, page: Page, parent: &Page) -> Result<()> {
        if !page.record.splitting {
            let mut marked = page.record.clone();
            marked.splitting = true;
            self.zk.write(&[page.rewrite(&marked)]).await?;
        }
        if let Some(listing) = self.list(page.id).await?
            && listing.page.record.splitting
        {
            self.zk.write(&plan_split(&listing, parent)).await?;
        }
        Ok(())
    }

    /// Has the next [`Index::merge_thinned`] look at `leaf`.
    pub(in crate::zookeeper) async fn note_thinned(&self, leaf: &Page) {
        if leaf.record != PageRecord::default() {
            self.thinned.lock().await.insert(leaf.record.low.clone());
        }
    }

    pub(in crate::zookeeper) async fn merge_thinned(&self) -> Result<()> {
        let keys = std::mem::take(&mut *self.thinned.lock().await);
        for key in keys {
            // Leaves under different parents become neighbours when those are merged.
            while self.leaves(&[&key]).await?.iter().any(Page::is_thin)
                && (self.merge(&key, Level::Middle).await? || self.merge(&key, Level::Top).await?)
            {
            }
        }
        Ok(())
    }

    /// Returns whether it has merged away the page that covers `key`, one below the level `under`.
    async fn merge(&self, key: &str, under: Level) -> Result<bool> {
        let parent = self.descend(key, under).await?;
        let position = parent.position(key)?;
        let Some(thin) = self.list(parent.entries[position].1).await? else {
            return Ok(false);
        };
        for beside in [position.wrapping_sub(1), position + 1] {
            if thin.page.is_thin()
                && let Some(&(_, id)) = parent.entries.get(beside)
                && let Some(neighbour) = self.list(id).await?
                && let Some(operations) = plan_merge(&thin, &neighbour, &parent.page)
                && self.zk.write(&operations).await?.is_done()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Page {
    fn is_thin(&self) -> bool {
        self.entries < THIN
    }

    fn rewrite(&self, record: &PageRecord) -> Operation {
        Operation::Set(layout::page_path(self.id), record.encode(), self.version)
    }

    fn entry_for(&self, child: &Page) -> String {
        self.entry(&child.record.low, child.id)
    }
}

fn moves(entries: &[(String, Id)], from: Id, to: Id) -> impl Iterator<Item = Operation> {
    entries.iter().flat_map(move |(key, id)| {
        [
            Operation::Delete(layout::entry_path(from, key, *id), ANY),
            Operation::Create(layout::entry_path(to, key, *id), Bytes::new()),
        ]
    })
}

fn plan_split(Listing { page, entries }: &Listing, parent: &Page) -> Vec<Operation> {
    let mut bytes = 0;
    let fits = |(key, _): &&(String, Id)| {
        bytes += name_bytes(key);
        bytes <= MOVED_BYTES_MAX
    };
    let half = MOVED_ENTRIES_MAX.min(entries.len() / 2);
    let count = entries.iter().rev().take(half).take_while(fits).count();
    let moved = &entries[entries.len() - count..];

    let mut lower = page.record.clone();
    lower.splitting = false;
    let Some((border, _)) = moved.first() else {
        // It was emptied just before it was marked.
        return vec![page.rewrite(&lower)];
    };
    let upper = PageRecord {
        splitting: false,
        low: border.clone(),
        high: lower.high.replace(border.clone()),
    };
    let id = Id::draw();
    let mut operations = vec![
        page.rewrite(&lower),
        parent.unchanged(),
        Operation::Check(parent.entry_for(page), ANY),
        Operation::Create(layout::page_path(id), upper.encode()),
        Operation::Create(parent.entry(border, id), Bytes::new()),
    ];
    operations.extend(moves(moved, page.id, id));
    operations
}

/// Needs no mark: if `thin` has gained an entry meanwhile, it cannot be deleted.
fn plan_merge(thin: &Listing, neighbour: &Listing, parent: &Page) -> Option<Vec<Operation>> {
    let (gone, kept) = (&thin.page, &neighbour.page);
    let both = thin.entries.iter().chain(&neighbour.entries);
    let bytes: usize = both.map(|(key, _)| name_bytes(key)).sum();
    let fits = gone.entries + kept.entries <= MERGED_ENTRIES_MAX && bytes <= PAGE_BYTES / 2;
    let splitting = [gone, kept, parent].iter().any(|it| it.record.splitting);
    if splitting || !(fits || thin.entries.is_empty()) {
        return None;
    }
    let mut widened = kept.record.clone();
    if kept.record.high.as_ref() == Some(&gone.record.low) {
        widened.high = gone.record.high.clone();
    } else if gone.record.high.as_ref() == Some(&kept.record.low) {
        widened.low = gone.record.low.clone();
    } else {
        return None;
    }
    let mut operations = vec![
        parent.unchanged(),
        kept.rewrite(&widened),
        Operation::Delete(parent.entry_for(gone), ANY),
        Operation::Delete(parent.entry_for(kept), ANY),
        Operation::Create(parent.entry(&widened.low, kept.id), Bytes::new()),
    ];
    operations.extend(moves(&thin.entries, gone.id, kept.id));
    operations.push(Operation::Delete(layout::page_path(gone.id), gone.version));
    Some(operations)
}
