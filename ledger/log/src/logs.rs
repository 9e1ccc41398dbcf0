//! What the logs of one shard share: the ledger client, the tail cache and the read-ahead allowance.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use geminga_coord::{Metadata, Txn};
use geminga_ledger_client::Ledgers;
use geminga_shard::{BufferPool, Slot, time};

use crate::error::check_name;
use crate::head::{Closure, HEADS_PREFIX, Head, Ownership};
use crate::log::{Kind, Origin};
use crate::offload::{self, Tier};
use crate::read::{Allowance, Cache};
use crate::waste::Waste;
use crate::{
    Config, Floor, Log, LogError, OffloadCounters, OffloadLag, Offloading, deletion, load, volatile,
};

#[derive(Clone)]
pub struct Logs(Rc<Shard>);

/// A log that is not open on this shard.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Resting {
    pub name: String,
    pub slot: Slot,
    /// It should be opened, maintained and closed: its time has come, or it was not closed.
    pub due: bool,
    /// As given to [`Log::set_due`].
    pub basis: u64,
    /// When it was closed.
    pub offload_lag: Option<OffloadLag>,
}

fn head_key(name: &str) -> String {
    format!("{HEADS_PREFIX}{name}")
}

pub(crate) struct Shard {
    pub ledgers: Ledgers,
    pub metadata: Metadata,
    pub config: Config,
    pub pool: BufferPool,
    pub cache: Rc<Cache>,
    pub allowance: Rc<Allowance>,
    pub tier: Tier,
    /// How many [`Opened`] each name has.
    open: RefCell<BTreeMap<Rc<str>, usize>>,
    /// When the disk was last seen to be full.
    pub last_full: Cell<Option<time::Instant>>,
    pub waste: Waste,
    /// The logs that have acks to write.
    pub flushing: Cell<u64>,
    /// The counter in the ledger id of the newest volatile log.
    pub last_volatile: Cell<u64>,
}

impl Shard {
    pub fn is_full(&self) -> bool {
        let full = self.ledgers.is_full();
        if full {
            self.last_full.set(Some(time::now()));
        }
        full
    }
}

/// Keeps a log out of [`Logs::resting`] until it is dropped.
pub(crate) struct Opened {
    shard: Rc<Shard>,
    name: Rc<str>,
}

impl Drop for Opened {
    fn drop(&mut self) {
        let mut open = self.shard.open.borrow_mut();
        match open.get_mut(&self.name) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(open.remove(&self.name)),
        }
    }
}

impl Logs {
    pub fn new(ledgers: Ledgers, metadata: Metadata, config: Config, pool: BufferPool) -> Self {
        let cache = Rc::new(Cache::new(pool.budget().clone()));
        Self(Rc::new(Shard {
            tier: Tier::new(&pool, &cache),
            cache,
            allowance: Rc::new(Allowance::new(pool.budget())),
            waste: Waste::new(config.consumed_bytes.as_u64() / ledgers.shard_count() as u64),
            flushing: Cell::new(0),
            last_volatile: Cell::new(0),
            ledgers,
            metadata,
            config,
            pool,
            open: RefCell::default(),
            last_full: Cell::new(None),
        }))
    }

    /// Lets logs use object stores. Call it once, before any is opened.
    pub fn offload_to(&self, offloading: Offloading) {
        let is_first = self.0.tier.settings.set(offloading).is_ok();
        assert!(is_first, "a shard is given its object stores once");
    }

    pub fn offload_counters(&self) -> OffloadCounters {
        *self.0.tier.counters.borrow()
    }

    /// Takes the log over, or creates it in `slot`. An earlier owner confirms nothing more once this
    /// returns, and all that it did confirm is in the log. Works on a full disk.
    pub async fn open(&self, name: &str, slot: Slot) -> Result<Log, LogError> {
        self.open_if(name, slot, &Txn::new()).await
    }

    /// The same, but [`LogError::Fenced`] unless the conditions of `licence` hold at the takeover.
    pub async fn open_if(&self, name: &str, slot: Slot, licence: &Txn) -> Result<Log, LogError> {
        check_name(name)?;
        let opened = Opened {
            shard: self.0.clone(),
            name: name.into(),
        };
        *self
            .0
            .open
            .borrow_mut()
            .entry(opened.name.clone())
            .or_default() += 1;
        let owner = Ownership::take(&self.0, head_key(name), slot, licence).await?;
        if owner.inherited.is_none() && !owner.is_first_owner() {
            // The last owner may have been in the middle of an upload.
            offload::collect_soon(&self.0);
        }
        let log = load::open(Origin::new(&self.0, name, Kind::Topic), owner).await?;
        log.0.opened.set(Some(opened));
        Ok(log)
    }

    /// A new log that confirms appends at once and stores nothing. It keeps entries until
    /// [`Log::cache_from`] passes them, or until it has 8 MiB of newer ones or memory is short. It
    /// can have no durable cursor and no annex.
    pub fn open_volatile(&self, name: &str, slot: Slot) -> Log {
        volatile::open(&self.0, name, slot)
    }

    /// Whether the log has been opened, and not deleted since.
    pub async fn exists(&self, name: &str) -> Result<bool, LogError> {
        Ok(self.0.metadata.get(&head_key(name)).await?.is_some())
    }

    /// Whether producers should be refused. Appends in flight still succeed.
    pub fn is_full(&self) -> bool {
        self.0.is_full()
    }

    /// Whether the metadata comes from a backup that may be out of date, so that no policy in it
    /// is to delete anything yet.
    pub fn suspends_deletion(&self) -> bool {
        self.0.ledgers.suspends_deletion()
    }

    pub fn floor(&self) -> Floor {
        self.0.ledgers.floor()
    }

    /// The largest ensemble that a log can have. Bookies that are down count.
    pub fn bookie_count(&self) -> usize {
        self.0.ledgers.bookie_count()
    }

    /// The payloads in the tail cache.
    pub fn cached_bytes(&self) -> usize {
        self.0.cache.bytes()
    }

    /// Evicts from the tail cache until at most half of the pool's budget is in use.
    pub fn shed_cache(&self) {
        self.0.cache.shed();
    }

    /// Whether the logs that have closed since the last pass of [`Logs::resting`] began could
    /// free so much that the next should not wait.
    pub fn wants_sweep(&self) -> bool {
        self.0.waste.wants_sweep()
    }

    /// Looks at up to `limit` logs whose names sort after `after`. Returns those of this shard that
    /// are not open here, and the `after` of the next page if there may be one. The first page also
    /// finishes interrupted deletions, and starts on the objects that are to be deleted.
    pub async fn resting(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<(Vec<Resting>, Option<String>), LogError> {
        let shard = &self.0;
        if after.is_none() {
            shard.waste.begin_sweep();
            offload::collect_soon(shard);
            deletion::clear_graves(shard).await?;
        }
        let after = after.map(head_key);
        let page = shard
            .metadata
            .list(HEADS_PREFIX, after.as_deref(), limit)
            .await?;
        let name_in = |key: &str| key[HEADS_PREFIX.len()..].to_owned();
        let (mut found, has_store) = (Vec::new(), shard.tier.remote(None).is_ok());
        let is_due = |closure: Closure| {
            closure.due_ms.is_some_and(|it| it <= time::wall_ms())
                || (closure.awaits_store && has_store)
        };
        for (key, row) in &page {
            // One damaged log must not stop the others from returning their space.
            let Ok(head) = Head::decode(key, &row.value)
                .inspect_err(|error| tracing::error!(%error, "cannot tell what a log could free"))
            else {
                continue;
            };
            if shard.ledgers.serves(head.slot()) {
                found.push(Resting {
                    name: name_in(key),
                    slot: head.slot(),
                    due: head.closure.is_none_or(is_due),
                    basis: head.closure.map_or(0, |it| it.basis),
                    offload_lag: head.closure.and_then(|it| it.offload_lag),
                });
            }
        }
        found.retain(|log| !shard.open.borrow().contains_key(log.name.as_str()));
        let next = page.last().filter(|_| page.len() == limit);
        Ok((found, next.map(|(key, _)| name_in(key))))
    }
}
