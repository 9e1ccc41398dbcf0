//! The order of the keys. ZooKeeper lists a node's children only all at once, and unsorted.
//!
//! The index is a B+ tree of three levels. A page is a node that records the range it covers, and
//! its entries are its children, named `KEY@ID`. In a leaf the id is that key's tag; higher up it
//! is the page whose range starts at that key. Since entries are nodes, writers of different keys
//! do not conflict. Each checks the version of the page, which changes only with its shape.

mod reshape;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Mutex;

use super::connection::{Connection, Node, Operation};
use super::layout::{self, Id, PageRecord};
use super::{ATTEMPTS_MAX, Result, contended};
use crate::RecordError;

/// A page takes no more entries once it has this many, or once as many of the new one's length
/// would come to `PAGE_BYTES`. Whatever the lengths, that keeps a listing under 600 KB.
const ENTRIES_MAX: usize = 128;
const PAGE_BYTES: usize = 128 << 10;

/// Enough for some millions of keys, in a few megabytes.
const ROUTES_MAX: usize = 32 << 10;

/// Pages to descend from the top, which is never split: it gains an entry for some 4,000 keys.
#[derive(Clone, Copy)]
enum Level {
    Top = 0,
    Middle = 1,
    Leaf = 2,
}

pub(super) struct Page {
    pub(super) id: Id,
    pub(super) record: PageRecord,
    version: i32,
    entries: usize,
}

impl Page {
    fn decode(id: Id, node: &Node) -> Result<Self, RecordError> {
        Ok(Self {
            id,
            record: PageRecord::decode(&layout::page_path(id), &node.data)?,
            version: node.stat.version,
            entries: node.stat.num_children as usize,
        })
    }

    /// Whether an entry for `key` may be added.
    pub(super) fn has_room(&self, key: &str) -> bool {
        let full = self.entries >= ENTRIES_MAX || self.entries * name_bytes(key) > PAGE_BYTES;
        !full && !self.record.splitting
    }

    /// Must go with every change of its entries, none of which is allowed while it is splitting.
    pub(super) fn unchanged(&self) -> Operation {
        Operation::Check(layout::page_path(self.id), self.version)
    }

    pub(super) fn entry(&self, key: &str, id: Id) -> String {
        layout::entry_path(self.id, key, id)
    }
}

/// No less than an entry's name takes in a listing.
fn name_bytes(key: &str) -> usize {
    2 * key.len() + 24
}

/// A page and its entries, in order, as they were at one moment.
pub(super) struct Listing {
    pub(super) page: Page,
    pub(super) entries: Vec<(String, Id)>,
}

impl Listing {
    /// Of the entry whose page covers `key`.
    fn position(&self, key: &str) -> Result<usize, RecordError> {
        let above = self.entries.partition_point(|(low, _)| **low <= *key);
        let path = || layout::page_path(self.page.id);
        let lost = || RecordError::damaged(&path(), "its first child in ZooKeeper is missing");
        above.checked_sub(1).ok_or_else(lost)
    }
}

/// The pages of an empty index.
pub(super) fn plant(top: Id) -> Vec<Operation> {
    let pages = [top, Id::draw(), Id::draw()];
    let page = |id| Operation::Create(layout::page_path(id), PageRecord::default().encode());
    let entry =
        |pair: &[Id]| Operation::Create(layout::entry_path(pair[0], "", pair[1]), Bytes::new());
    let entries = pages.windows(2).map(entry);
    pages.into_iter().map(page).chain(entries).collect()
}

pub(super) struct Index {
    zk: Arc<Connection>,
    pub(super) top: Id,
    /// The leaves by their lowest keys, as last seen. Only a guess, which the leaf must confirm.
    routes: Mutex<BTreeMap<String, Id>>,
    /// The lowest keys of leaves that may be worth merging.
    thinned: Mutex<BTreeSet<String>>,
    /// Keeps this process's tasks from all splitting the same page.
    splitting: Mutex<()>,
}

impl Index {
    pub(super) fn new(zk: Arc<Connection>, top: Id) -> Self {
        Self {
            zk,
            top,
            routes: Mutex::default(),
            thinned: Mutex::default(),
            splitting: Mutex::default(),
        }
    }

    /// Leaves that, between them, cover all of `keys`.
    pub(super) async fn leaves(&self, keys: &[&str]) -> Result<Vec<Page>> {
        let mut guesses = BTreeSet::new();
        for key in keys {
            guesses.extend(self.guess(key).await);
        }
        let paths: Vec<_> = guesses.iter().map(|&id| layout::page_path(id)).collect();
        let nodes = self.zk.read(&paths).await?;
        let mut leaves = Vec::new();
        for (id, node) in guesses.into_iter().zip(nodes) {
            leaves.extend(node.map(|node| Page::decode(id, &node)).transpose()?);
        }
        for key in keys {
            if !leaves.iter().any(|leaf: &Page| leaf.record.covers(key)) {
                leaves.push(self.leaf(key).await?.page);
            }
        }
        Ok(leaves)
    }

    pub(super) async fn leaf(&self, key: &str) -> Result<Listing> {
        if let Some(id) = self.guess(key).await
            && let Some(listing) = self.list(id).await?
            && listing.page.record.covers(key)
        {
            return Ok(listing);
        }
        self.descend(key, Level::Leaf).await
    }

    async fn guess(&self, key: &str) -> Option<Id> {
        let routes = self.routes.lock().await;
        let mut below = routes.range::<str, _>((Bound::Unbounded, Bound::Included(key)));
        below.next_back().map(|(_, &id)| id)
    }

    /// Starts again when a page has changed its shape since its parent was read.
    async fn descend(&self, key: &str, level: Level) -> Result<Listing> {
        'again: for _ in 0..ATTEMPTS_MAX {
            let top = self.list(self.top).await?;
            let mut listing = top.ok_or_else(|| self.zk.store_is_gone())?;
            for depth in 0..level as usize {
                if depth == Level::Middle as usize {
                    self.learn_routes(&listing).await;
                }
                let (_, child) = listing.entries[listing.position(key)?];
                match self.list(child).await? {
                    Some(below) if below.page.record.covers(key) => listing = below,
                    _ => continue 'again,
                }
            }
            return Ok(listing);
        }
        Err(contended("find a page of the index"))
    }

    async fn learn_routes(&self, middle: &Listing) {
        let mut routes = self.routes.lock().await;
        if routes.len() > ROUTES_MAX {
            routes.clear();
        }
        let range = &middle.page.record;
        let from_low = routes.range(range.low.clone()..).map(|(low, _)| low);
        let old: Vec<_> = from_low
            .take_while(|low| range.covers(low))
            .cloned()
            .collect();
        for low in old {
            routes.remove(&low);
        }
        routes.extend(middle.entries.iter().cloned());
    }

    async fn list(&self, id: Id) -> Result<Option<Listing>> {
        let path = [layout::page_path(id)];
        let (mut nodes, mut children) = self.zk.look(&path, &path).await?;
        let Some((node, names)) = nodes.pop().flatten().zip(children.pop().flatten()) else {
            return Ok(None);
        };
        let entries = names.iter().map(|name| layout::parse_entry(name));
        let mut entries = entries.collect::<Result<Vec<_>, _>>()?;
        entries.sort_unstable();
        let page = Page::decode(id, &node)?;
        Ok(Some(Listing { page, entries }))
    }
}
