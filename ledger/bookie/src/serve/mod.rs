//! One shard's bookie: its public face, and the state that its tasks share.
//!
//! `commit` drives the journal, `supply` keeps a segment ready for it and `seal` hands ended ones
//! to the catalog. `mover` rewrites sealed segments. Adds, fences and deletions of a ledger all
//! pass through the journal's one queue, which is what orders them.

mod adds;
mod commit;
mod fetch;
mod headway;
mod ledgers;
mod limbo;
mod mover;
mod read;
mod reading;
mod repair;
mod seal;
mod supply;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::future::LocalBoxFuture;
use geminga_coord::MetadataError;
use geminga_journal::{Limits, StorageError, Writer, block};
use geminga_shard::sync::Notify;
use geminga_shard::{Budget, BufferPool, ShardId, planted, spawn, spawn_background, time, witness};

pub use self::adds::{AddClass, AddStream};
use self::commit::Queued;
use self::fetch::Files;
use self::headway::Headway;
use self::ledgers::Ledgers;
pub use self::limbo::Limbo;
pub use self::read::Answer;
pub use self::reading::{Reading, Requests, Space};
use self::seal::Holdings;
use self::supply::Supply;
use crate::catalog::CatalogHandle;
use crate::site::Site;
use crate::{AddError, BookieId, BookieSeed, EntryId, Fact, LedgerId, Unknown};

/// Asks the metadata store whether a ledger may take ordinary adds on a bookie.
///
/// A fence can be lost with a damaged tail, or deleted with its ledger. This check is why the
/// writer that it was meant to stop still gets nowhere.
pub trait Admission {
    /// By a linearizable read: the ledger exists, is open, and names this bookie.
    fn admits(
        &self,
        ledger: LedgerId,
        bookie: BookieId,
    ) -> LocalBoxFuture<'static, Result<bool, MetadataError>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Running,
    /// Nothing new is accepted, and what is queued is being written.
    Draining,
    /// The journal has ended, or failed.
    Drained,
    Stopped,
}

struct Core {
    site: Arc<Site>,
    shard: ShardId,
    catalog: CatalogHandle,
    admission: Rc<dyn Admission>,
    /// Ledgers first heard of under a lower one are suspect.
    tail_epoch: u64,
    /// Ledgers first heard of under a lower tail epoch than this are fenced.
    limbo_epoch: u64,
    phase: Cell<Phase>,
    writer: RefCell<Writer<Queued>>,
    ledgers: Ledgers,
    holdings: Holdings,
    supply: Supply,
    files: Files,
    headway: Headway,
    adds: RefCell<Requests>,
    reads: RefCell<Requests>,
    /// Ledgers with an entry that could not be read, for repair.
    damaged: RefCell<BTreeSet<LedgerId>>,
    /// What this shard's own writers have queued, and is not yet settled.
    local_bytes: Rc<Cell<usize>>,
    /// For the bookie's own reads.
    pool: BufferPool,
    /// Wakes the task that polls the writer.
    writer_due: Notify,
    /// Records have been confirmed or refused.
    settled: Notify,
    /// The phase, the segments or the kind of load has changed.
    changed: Notify,
}

/// The bookie of one shard. It serves the ledgers whose slot falls on that shard.
#[derive(Clone)]
pub struct Bookie(Rc<Core>);

impl Bookie {
    pub(crate) fn start(seed: BookieSeed, admission: Rc<dyn Admission>) -> Self {
        let site = seed.site;
        let limits = Limits {
            batch_blocks_max: (site.config.batch_bytes.as_u64() / block::BYTES as u64) as u32,
            batches_in_flight_max: site.config.batches_in_flight,
        };
        let core = Rc::new(Core {
            shard: seed.shard,
            catalog: seed.catalog,
            admission,
            tail_epoch: seed.tail_epoch,
            limbo_epoch: seed.limbo_epoch,
            phase: Cell::new(Phase::Running),
            writer: RefCell::new(Writer::new(limits)),
            ledgers: Ledgers::default(),
            holdings: Holdings::new(site.sizes.memory_unit_bytes),
            supply: Supply::new(),
            files: Files::new(&site),
            headway: Headway::new(&site.config),
            adds: RefCell::default(),
            reads: RefCell::default(),
            damaged: RefCell::default(),
            local_bytes: Rc::default(),
            pool: BufferPool::new(Budget::new(8 * site.sizes.memory_unit_bytes)),
            writer_due: Notify::new(),
            settled: Notify::new(),
            changed: Notify::new(),
            site,
        });
        // The journal waits for the supply and the seals, so only the mover is background work.
        let tasks = [
            spawn(core.clone().run_journal()),
            spawn(core.clone().run_supply()),
            spawn(core.clone().run_seals()),
            spawn_background(core.clone().run_mover()),
        ];
        let bookie = Self(core.clone());
        spawn(async move {
            for task in tasks {
                task.await;
            }
            let leave = core.catalog.call(async |catalog| {
                catalog.leave().await;
                Ok(())
            });
            _ = leave.await;
            core.files.close();
            core.enter(Phase::Stopped);
        });
        bookie
    }

    pub fn id(&self) -> BookieId {
        self.0.site.id
    }

    /// Whether producers should be turned away. Data adds still succeed for a while, so that
    /// writes in flight finish: 32 MiB on each shard, or less on a small disk.
    pub fn is_full(&self) -> bool {
        self.0.site.full.get()
    }

    /// What the whole process's storage can still take before it reaches the reserve. It costs no
    /// I/O, and is measured four times a second.
    pub fn free_bytes(&self) -> u64 {
        let rooms = self.0.site.rooms.iter();
        let free = rooms.map(|room| room.free_bytes.load(Ordering::Relaxed));
        free.min().unwrap_or(0)
    }

    /// Begins a run of adds to a ledger. One that is new to this bookie costs a journal write.
    pub async fn open_adds(
        &self,
        ledger: LedgerId,
        class: AddClass,
    ) -> Result<AddStream, AddError> {
        self.0.open_adds(ledger, class, false).await
    }

    /// Refuses ordinary adds from now on, durably, even for a ledger never seen. Every add accepted
    /// before has been stored or refused when this returns the highest `last_confirmed` among them.
    pub async fn fence(&self, ledger: LedgerId) -> Result<Option<EntryId>, Unknown> {
        let last_confirmed = self.0.fence(ledger).await?;
        witness(|| Fact::Fenced(self.id(), ledger));
        Ok(last_confirmed)
    }

    /// Reads `first` and the entries held here that follow it, through `last` at most. It may stop
    /// early but skips none, and beyond the first entry keeps their payloads within `bytes_max`.
    pub async fn read(
        &self,
        ledger: LedgerId,
        first: EntryId,
        last: EntryId,
        bytes_max: usize,
        pool: &BufferPool,
        fence: bool,
    ) -> Answer {
        if fence && let Err(unknown) = self.fence(ledger).await {
            return Answer::Unknown(unknown);
        }
        // Before the read, which may miss an entry that repair adds just before it lifts limbo.
        let in_limbo = self.limbo().is_some() && !planted("bookie_denies_what_it_has_lost");
        let began = time::now();
        let mut answer = self.0.read(ledger, first, last, bytes_max, pool).await;
        if in_limbo {
            answer = limbo::without_denials(answer);
        }
        (self.0.reads.borrow_mut()).note_read(&answer, began.elapsed());
        match &answer {
            Answer::Found(run) => {
                (run.iter()).for_each(|entry| witness(|| Fact::Holds(self.id(), entry.header)));
            }
            Answer::Absent => witness(|| Fact::Denied(self.id(), ledger, first, began)),
            _ => {}
        }
        if matches!(answer, Answer::Absent | Answer::Suspect) {
            witness(|| Fact::Missed(self.id(), ledger, first));
        }
        answer
    }

    /// Forgets the ledgers' entries and fences, durably. Their space comes back by itself.
    pub async fn delete(&self, ledgers: &[LedgerId]) -> Result<(), Unknown> {
        (ledgers.iter()).for_each(|&ledger| witness(|| Fact::Deleted(self.id(), ledger)));
        Ok(self.0.delete(ledgers).await?)
    }

    /// Resolves when a write or a sync has failed, on any shard. Only a restart recovers from it.
    pub async fn failed(&self) -> StorageError {
        let site = &self.0.site;
        site.failed.wait().await;
        site.failure.get().cloned().unwrap_or(StorageError::Stopped)
    }

    /// Writes what is queued and seals the journal, so that the next start replays nothing.
    pub async fn stop(&self) {
        let core = &self.0;
        core.enter(Phase::Draining);
        let stopped = || core.phase.get() == Phase::Stopped;
        core.changed.wait_until(stopped).await;
    }
}

impl Core {
    fn enter(&self, phase: Phase) {
        self.phase.update(|current| current.max(phase));
        self.changed.notify_all();
        self.writer_due.notify_all();
    }

    #[inline]
    fn check_running(&self) -> Result<(), StorageError> {
        self.site.check_in_service()?;
        match self.phase.get() {
            Phase::Running => Ok(()),
            _ => Err(StorageError::Stopped),
        }
    }

    /// Another shard's bookie cannot see a ledger's latest entries, and would deny them.
    fn check_serves(&self, ledger: LedgerId) -> Result<(), Unknown> {
        let (owner, shard) = (ledger.slot().shard(self.site.shards).0, self.shard.0);
        if owner != shard {
            let why = format!("ledger {ledger} is served by shard {owner}, not by shard {shard}");
            return Err(Unknown(why));
        }
        Ok(self.check_running()?)
    }
}
