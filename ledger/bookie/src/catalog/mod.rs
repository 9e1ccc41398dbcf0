//! The catalog: which segments are live, which ledgers they hold, and how much space is left.
//!
//! There is one for the process, on the shard that opened the storage, and every shard calls it by
//! mailbox: for a segment, not for an entry. It alone creates, lists and frees files. Changes take
//! turns, and each is one edit of the manifest.

mod directory;
mod limbo;
mod moves;
mod reorder;
mod replay;
mod segments;
mod space;
pub(crate) mod state;
mod volume;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_journal::{Manifest, Reads, StorageError, block};
use geminga_shard::fs::DirLock;
use geminga_shard::mailbox::TrySendError;
use geminga_shard::sync::Notify;
use geminga_shard::{Budget, Charge, Task, mailbox, spawn, spawn_background};

use self::directory::RunTable;
use self::moves::Moves;
pub(crate) use self::moves::{Move, MoveOutcome, Urgency};
use self::space::Freed;
pub(crate) use self::space::{Need, Wanted};
use self::state::{Change, State};
use self::volume::Volume;
pub(crate) use self::volume::{RESERVE_NAME, make_room};
use crate::format::table::PageCache;
use crate::site::{FileId, Place, Site};

/// Callers wait when it is full. Each awaits its own answer, which bounds the calls being served.
const MAILBOX_CALLS: usize = 256;

pub(crate) struct Catalog {
    site: Arc<Site>,
    state: RefCell<State>,
    /// Held from reading the state to committing a change that depends on it.
    turns: Budget,
    /// Out of its cell while it is being written.
    manifest: Cell<Option<Manifest>>,
    /// Open for at least as long as the state lists them.
    runs: RefCell<BTreeMap<FileId, Rc<RunTable>>>,
    pages: PageCache,
    /// The journal's, then the ledger directory's if that is another.
    volumes: Vec<Volume>,
    freed: RefCell<Freed>,
    moves: RefCell<Moves>,
    changed: Notify,
    /// Shards that have not stopped. The background tasks end when there are none.
    shards_left: Cell<usize>,
    tasks: RefCell<Vec<Task<()>>>,
    locks: RefCell<Vec<DirLock>>,
}

pub(crate) struct Opened {
    pub catalog: CatalogHandle,
    pub tail_epoch: u64,
    pub limbo_epoch: u64,
    pub ambiguous_tails: Vec<PathBuf>,
}

/// Loads the manifest, seals what a crash left open, and starts serving on this shard.
pub(crate) async fn open(site: Arc<Site>, locks: Vec<DirLock>) -> Result<Opened, StorageError> {
    let mut state = State::default();
    let apply = |edit: &[u8]| state.apply_encoded(edit);
    Manifest::read(&site.ledger_dir, site.id.stamp(), Reads::Direct, apply).await?;
    let mut dirs = vec![&site.journal_dir, &site.ledger_dir];
    dirs.dedup();
    let mut volumes = Vec::new();
    for dir in dirs {
        let capacity = site.config.capacity_bytes.as_u64();
        volumes.push(Volume::open(dir, capacity, site.sizes.reserve_bytes).await?);
    }
    let catalog = Rc::new(Catalog {
        state: RefCell::new(state),
        turns: Budget::new(1),
        manifest: Cell::new(None),
        runs: RefCell::default(),
        pages: PageCache::new(site.sizes.memory_unit_bytes * site.shards),
        volumes,
        freed: RefCell::default(),
        moves: RefCell::default(),
        changed: Notify::new(),
        shards_left: Cell::new(site.shards),
        tasks: RefCell::default(),
        locks: RefCell::new(locks),
        site,
    });
    let ambiguous_tails = catalog.recover().await?;
    let tail_epoch = catalog.state.borrow().tail_epoch;
    let limbo = catalog.state.borrow().limbo;
    catalog.site.in_limbo.set(limbo.active);

    catalog.tasks.replace(vec![
        spawn(catalog.clone().tend_space()),
        spawn_background(catalog.clone().merge_runs()),
    ]);
    let (calls, mut inbox) = mailbox::channel::<Call>(MAILBOX_CALLS);
    spawn(async move {
        while let Some(call) = inbox.recv().await {
            spawn(call(catalog.clone()));
        }
        catalog.close().await;
    });
    Ok(Opened {
        catalog: CatalogHandle {
            calls,
            line: Budget::new(1),
        },
        tail_epoch,
        limbo_epoch: limbo.epoch,
        ambiguous_tails,
    })
}

impl Catalog {
    /// For a shard that has finished. When the last one returns, the directories are unlocked.
    pub async fn leave(&self) {
        self.shards_left.update(|left| left.saturating_sub(1));
        if self.is_closing() {
            self.close().await;
        }
    }

    async fn close(&self) {
        self.shards_left.set(0);
        self.changed.notify_all();
        for task in self.tasks.take() {
            task.await;
        }
        let _turn = self.turn().await;
        self.manifest.take();
        self.runs.take();
        self.locks.take();
    }

    fn is_closing(&self) -> bool {
        self.shards_left.get() == 0
    }

    fn volume(&self, place: Place) -> &Volume {
        self.volumes.get(place as usize).unwrap_or(&self.volumes[0])
    }

    async fn turn(&self) -> Charge {
        self.turns.acquire(1).await
    }

    /// Makes the changes durable, all or none, and then lets them take effect. An error is final.
    async fn commit(&self, turn: &Charge, changes: Vec<Change>) -> Result<(), StorageError> {
        self.site.check_in_service()?;
        if self.locks.borrow().is_empty() {
            return Err(StorageError::Stopped);
        }
        let committed = async {
            let changes = self.spill_rows(turn, changes).await?;
            self.write_edit(turn, changes).await
        };
        committed.await.map_err(|error| self.site.fail(error))
    }

    async fn write_edit(&self, _turn: &Charge, changes: Vec<Change>) -> Result<(), StorageError> {
        let edit = state::encode(changes.iter().copied());
        let manifest = match self.manifest.take() {
            Some(mut manifest) if manifest.has_room_for(&edit) => {
                manifest.commit(&edit).await?;
                manifest
            }
            _ => {
                let mut snapshot = state::encode(self.state.borrow().snapshot());
                snapshot.extend(edit);
                let (site, edit_blocks) = (&self.site, self.site.sizes.manifest_edit_blocks);
                let bytes = block::bytes_of(Manifest::blocks_for(&snapshot, edit_blocks));
                let replace = async || {
                    Manifest::replace(&site.ledger_dir, site.id.stamp(), &snapshot, edit_blocks)
                        .await
                };
                let volume = self.volume(Place::Ledgers);
                volume.with_room(bytes, replace).await?
            }
        };
        self.manifest.set(Some(manifest));
        for change in changes {
            self.state.borrow_mut().apply(change);
            if let Change::Segment(id, info) = change {
                self.moves.borrow_mut().consider(&self.site, id, info);
                if info.is_dead() {
                    self.freed.borrow_mut().push(id, info);
                }
            }
        }
        self.changed.notify_all();
        Ok(())
    }
}

type Call = Box<dyn FnOnce(Rc<Catalog>) -> LocalBoxFuture<'static, ()> + Send>;

/// Reaches the catalog from any shard.
#[derive(Clone)]
pub(crate) struct CatalogHandle {
    calls: mailbox::Sender<Call>,
    /// A mailbox wakes all who wait for room, so of thousands of callers only one waits there.
    line: Budget,
}

impl CatalogHandle {
    /// Runs `work` on the catalog's shard, to its end even if the caller stops waiting.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce(&Catalog) -> Result<T, StorageError> + Send + 'static,
    ) -> Result<T, StorageError> {
        let (reply, mut answer) = mailbox::channel(1);
        let call: Call = Box::new(move |catalog| {
            let serve = async move {
                let outcome = match catalog.is_closing() {
                    true => Err(StorageError::Stopped),
                    false => work(&catalog).await,
                };
                _ = reply.try_send(outcome);
            };
            serve.boxed_local()
        });
        if let Err(TrySendError::Full(call)) = self.calls.try_send(call) {
            let _first = self.line.acquire(1).await;
            _ = self.calls.send(call).await;
        }
        answer.recv().await.unwrap_or(Err(StorageError::Stopped))
    }
}
