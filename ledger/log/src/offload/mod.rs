//! Tiered storage: closed ledgers move to an object store, and stay readable.
//!
//! An upload is recorded as an *attempt* before its first byte is sent, under names that no other
//! attempt has. One transaction turns it into the link's *archive*, and another into a tombstone
//! when it is given up or its link goes. So the metadata accounts for every object at every moment.
//!
//! No request to a store is made under the owner's lock, and none can fail the log.

mod collect;
mod job;
mod object;
mod recent;
mod record;
mod remote;
mod report;
mod rules;
pub mod simulated;
mod store;
#[cfg(test)]
mod tests;
mod upload;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use geminga_shard::{Budget, BufferPool, Charge, time};

use self::collect::Collector;
pub(crate) use self::collect::{collect_soon, spare_uploads};
pub(crate) use self::job::{Progress, awaits_store, due_ms, start_if_due};
use self::object::Footer;
pub(crate) use self::object::block_bytes;
pub use self::object::{Object, ObjectError, is_object, read_object};
use self::recent::Recent;
pub(crate) use self::record::{Archive, Archived};
pub(crate) use self::remote::{Remote, Run, Tether};
pub(crate) use self::report::lag;
pub use self::report::{OffloadCounters, OffloadLag, OffloadReport, OffloadStatus};
pub use self::rules::OffloadRules;
pub use self::store::{ObjectStore, ObjectStores, Offloading, StoreError, StoreReply};
use crate::read::{Allowance, Cache};
use crate::{LedgerId, LogError};

/// Of the pool, for uploads, and as much again for reading ahead. Reads from the bookies have a
/// share of their own, which a store that hangs cannot take.
const POOL_SHARE: usize = 8;
/// Of the pool, for recent indexes, and as much again for the blocks of recent searches.
const RECENT_SHARE: usize = 64;

/// Longer than for the bookies, since what is taken from a reader costs more to fetch again.
const EVICTION_INTERVAL: Duration = Duration::from_millis(500);

/// A ledger's last footer, in memory.
pub(crate) struct Index {
    pub footer: Footer,
    _charge: Charge,
}

/// What the logs of one shard share for offloading.
pub(crate) struct Tier {
    pub settings: OnceCell<Offloading>,
    pub allowance: Rc<Allowance>,
    pub counters: Rc<RefCell<OffloadCounters>>,
    pool: BufferPool,
    cache: Rc<Cache>,
    /// For the objects that are being written or verified.
    uploads: Budget,
    remotes: RefCell<BTreeMap<Rc<str>, Rc<Remote>>>,
    indexes: Recent<(LedgerId, u64), Index>,
    /// By attempt and first offset.
    blocks: Recent<(u64, u64), Run>,
    collector: Collector,
}

impl Tier {
    pub fn new(pool: &BufferPool, cache: &Rc<Cache>) -> Self {
        let limit = pool.budget().limit();
        Self {
            settings: OnceCell::new(),
            allowance: Rc::new(Allowance::of(limit / POOL_SHARE, EVICTION_INTERVAL)),
            counters: Rc::default(),
            pool: pool.clone(),
            cache: cache.clone(),
            uploads: Budget::new(limit / POOL_SHARE),
            remotes: RefCell::default(),
            indexes: Recent::new(limit / RECENT_SHARE),
            blocks: Recent::new(limit / RECENT_SHARE),
            collector: Collector::default(),
        }
    }

    fn settings(&self) -> Result<&Offloading, LogError> {
        let none = || LogError::NoObjectStore("no object store is set".to_owned());
        self.settings.get().ok_or_else(none)
    }

    /// When a `put` that has been sent by now can no longer take effect.
    fn quiet_ms(&self) -> u64 {
        let wait = self.settings.get().map(|it| it.straggler_time);
        rules::after(time::wall_ms(), wait.unwrap_or_default())
    }

    /// The store at `url`, or else the broker's own.
    pub fn remote(&self, url: Option<&str>) -> Result<Rc<Remote>, LogError> {
        let mut remotes = self.remotes.borrow_mut();
        if let Some(known) = url.and_then(|url| remotes.get(url)) {
            return Ok(known.clone());
        }
        let store = (self.settings()?.stores.open(url))
            .map_err(|error| LogError::NoObjectStore(error.to_string()))?;
        let remote = remotes.entry(store.url().into()).or_insert_with(|| {
            let (pool, cache) = (self.pool.clone(), self.cache.clone());
            Rc::new(Remote::new(store, pool, cache, self.counters.clone()))
        });
        Ok(remote.clone())
    }

    /// The store that holds an archive.
    pub fn remote_of(&self, link: &Archived) -> Result<Rc<Remote>, LogError> {
        let (ledger, url) = (link.ledger.0, &link.archive.url);
        self.remote(Some(url)).map_err(|error| {
            LogError::Offload(format!("ledger {ledger} was offloaded to {url}: {error}"))
        })
    }

    pub async fn index(&self, link: &Archived) -> Result<Rc<Index>, LogError> {
        let (remote, bytes) = (self.remote_of(link)?, link.archive.anchor.bytes as usize);
        let fetch = || {
            let (remote, link, pool) = (remote.clone(), link.clone(), self.pool.clone());
            async move {
                Ok(Index {
                    footer: remote.index(&link).await?,
                    _charge: pool.budget().charge(bytes),
                })
            }
        };
        let key = (link.ledger, link.archive.attempt);
        self.indexes.get(key, bytes, fetch).await
    }

    /// The block that holds `offset`, for a search.
    pub async fn block(&self, link: &Archived, offset: u64) -> Result<Rc<Run>, LogError> {
        let (remote, index) = (self.remote_of(link)?, self.index(link).await?);
        let block = index.footer.block_at(offset);
        let fetch = || {
            let (remote, index, blocks) = (remote.clone(), index.clone(), [block.clone()]);
            async move {
                let run = remote.blocks(&index.footer, &blocks).await?;
                Ok(run.expect("one block was asked for"))
            }
        };
        let key = (
            link.archive.attempt,
            link.offsets.start + block.entries.start,
        );
        self.blocks.get(key, block.bytes(), fetch).await
    }
}
