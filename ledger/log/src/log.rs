//! An open log: the state that its parts share, its settings, and closing it.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeSet;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use futures::future::{Either, select};
use futures::lock::{Mutex, MutexGuard};
use geminga_bookie::AddClass;
use geminga_coord::{Revision, Txn};
use geminga_shard::sync::Notify;
use geminga_shard::time;

use crate::append::Appender;
use crate::chain::Chain;
use crate::cursor::{self, Cursors};
use crate::head::{Closure, Head, Ownership};
use crate::isolation::Isolation;
use crate::load::Contents;
use crate::logs::{Opened, Shard};
use crate::notes::Notes;
use crate::offload::{self, Progress};
use crate::read::Tail;
use crate::usage::Meter;
use crate::{Keep, LedgerId, LogError, Offset, Quorum, Retention, trim};

/// Must be [closed](Log::close), also after an error, for its tasks to end.
#[derive(Clone)]
pub struct Log(pub(crate) Rc<Shared>);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Topic,
    Annex,
    Volatile,
}

/// What is known about a log before anything is read.
pub(crate) struct Origin {
    pub shard: Rc<Shard>,
    pub name: Rc<str>,
    pub kind: Kind,
    pub quorum: Rc<Cell<Quorum>>,
}

impl Origin {
    pub fn new(shard: &Rc<Shard>, name: &str, kind: Kind) -> Self {
        Self {
            shard: shard.clone(),
            name: name.into(),
            kind,
            quorum: Rc::new(Cell::new(shard.ledgers.default_quorum())),
        }
    }
}

pub(crate) struct Shared {
    pub shard: Rc<Shard>,
    pub name: Rc<str>,
    pub kind: Kind,
    /// Of its next ledgers.
    pub class: Cell<AddClass>,
    /// Held across each metadata change, which serialises rolling over, trimming and creating
    /// cursors.
    pub owner: Mutex<Ownership>,
    /// The head, for those who cannot wait for `owner`.
    pub committed: Cell<Head>,
    /// For the ledgers that are yet to be created. Its annexes share it.
    pub quorum: Rc<Cell<Quorum>>,
    pub chain: RefCell<Chain>,
    pub appender: RefCell<Appender>,
    pub tail: Rc<Tail>,
    pub isolation: Isolation,
    pub meter: Meter,
    pub cursors: Cursors,
    pub notes: RefCell<Notes>,
    pub annexes: RefCell<BTreeSet<String>>,
    /// As it was last maintained.
    pub keep: Cell<Keep>,
    pub offload: OnceCell<Box<Progress>>,
    /// Since when its last owner had had something to offload, or 0.
    pub lagged_since_ms: u64,
    pub end_at_opening: u64,
    /// Its part in the shard's tally.
    pub waste: Cell<u64>,
    due_ms: Cell<Option<u64>>,
    basis: Cell<u64>,
    last_active_ms: Cell<u64>,
    /// Reads from disk that have not ended.
    pub reads: Cell<usize>,
    pub reader_left: Cell<bool>,
    pub closing: Cell<bool>,
    /// Why the log takes no more entries: its first error, or `Closed` once it has closed.
    failure: RefCell<Option<LogError>>,
    /// The end has moved, or never will again.
    pub extended: Notify,
    /// One of the log's own tasks has something to do, or has done it.
    pub stirred: Notify,
    pub opened: Cell<Option<Opened>>,
}

impl Shared {
    pub fn new(origin: Origin, owner: Ownership, contents: Contents) -> Self {
        let last_active_ms = (owner.inherited).map_or(time::wall_ms(), |it| it.last_active_ms);
        let lag = owner.inherited.and_then(|it| it.offload_lag);
        Self {
            tail: Rc::new(Tail::new(origin.shard.cache.clone())),
            shard: origin.shard,
            name: origin.name,
            kind: origin.kind,
            class: Cell::new(AddClass::Data),
            isolation: Isolation::new(),
            committed: Cell::new(owner.head()),
            owner: Mutex::new(owner),
            quorum: origin.quorum,
            appender: RefCell::new(Appender::new(contents.chain.end.offset)),
            end_at_opening: contents.chain.end.offset,
            chain: RefCell::new(contents.chain),
            meter: Meter::new(),
            cursors: contents.cursors,
            notes: RefCell::new(contents.notes),
            annexes: RefCell::new(contents.annexes),
            keep: Cell::default(),
            offload: OnceCell::new(),
            lagged_since_ms: lag.map_or(0, |it| it.since_ms),
            waste: Cell::new(0),
            due_ms: Cell::new(None),
            basis: Cell::new(0),
            last_active_ms: Cell::new(last_active_ms),
            reads: Cell::new(0),
            reader_left: Cell::new(false),
            closing: Cell::new(false),
            failure: RefCell::new(None),
            extended: Notify::new(),
            stirred: Notify::new(),
            opened: Cell::new(None),
        }
    }

    pub fn end(&self) -> u64 {
        self.chain.borrow().end.offset
    }

    pub fn start(&self) -> u64 {
        match self.kind {
            Kind::Volatile => self.tail.first().unwrap_or_else(|| self.end()),
            _ => self.chain.borrow().start().offset,
        }
    }

    pub fn check_stored(&self) -> Result<(), LogError> {
        (self.kind != Kind::Volatile)
            .then_some(())
            .ok_or(LogError::Volatile)
    }

    pub fn check_failure(&self) -> Result<(), LogError> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    /// Whether new work may begin.
    pub fn check_open(&self) -> Result<(), LogError> {
        self.check_failure()?;
        (!self.closing.get()).then_some(()).ok_or(LogError::Closed)
    }

    /// Drops `work` as soon as the log closes or fails.
    pub async fn while_open<T>(
        &self,
        work: impl Future<Output = Result<T, LogError>>,
    ) -> Result<T, LogError> {
        let closing = self.stirred.wait_until(|| self.check_open().is_err());
        match select(pin!(closing), pin!(work)).await {
            Either::Left(_) => Err(LogError::Closed),
            Either::Right((outcome, _)) => outcome,
        }
    }

    pub fn fail(&self, error: &LogError) {
        self.failure
            .borrow_mut()
            .get_or_insert_with(|| error.clone());
        self.extended.notify_all();
        self.stirred.notify_all();
    }

    /// Commits a change to the log's metadata, and deletes the `doomed` ledgers. If that fails, so
    /// does the log.
    pub async fn commit(
        &self,
        owner: &mut Ownership,
        head: Head,
        txn: Txn,
        doomed: &[LedgerId],
    ) -> Result<Revision, LogError> {
        let committed = owner.commit_deleting(head, txn, doomed).await;
        self.committed.set(owner.head());
        committed.inspect_err(|error| self.fail(error))
    }

    pub fn poll_end(&self, cx: &mut Context<'_>, seen: u64) -> Poll<Result<u64, LogError>> {
        let end = self.end();
        if end > seen {
            return Poll::Ready(Ok(end));
        }
        self.check_failure()?;
        self.extended.register(cx.waker());
        Poll::Pending
    }

    /// Closes the log. Nothing else can use the ownership after that, since all of it checks first
    /// that the log is open.
    pub async fn shut(&self) -> Result<MutexGuard<'_, Ownership>, LogError> {
        if self.closing.replace(true) {
            return Err(LogError::Closed);
        }
        self.stirred.notify_all();
        self.cursors.hurry();
        let idle =
            || self.appender.borrow().is_idle() && self.cursors.is_idle() && self.reads.get() == 0;
        self.stirred.wait_until(idle).await;

        let mut owner = self.owner.lock().await;
        let closed = match self.kind {
            Kind::Volatile => Ok(()),
            _ => self.write_last_head(&mut owner).await,
        };
        self.cursors.finish(closed.clone());
        self.fail(&LogError::Closed);
        self.tail.keep_from(None);
        self.shard.waste.count(&self.waste, 0);
        self.opened.take();
        closed.map(|()| owner)
    }

    async fn write_last_head(&self, owner: &mut Ownership) -> Result<(), LogError> {
        let (mut head, txn) = cursor::fold(self, owner).await?;
        let doomed = (owner.head().cursor_ledger).filter(|_| head.cursor_ledger.is_none());
        let trimmable_ms = match self.kind {
            Kind::Topic if self.check_failure().is_ok() => trim::leave_behind(self),
            _ => Some(0),
        };
        let deadlines = [trimmable_ms, offload::due_ms(self), self.due_ms.get()];
        head.closure = Some(Closure {
            closed_ms: time::wall_ms(),
            due_ms: deadlines.into_iter().flatten().min(),
            last_active_ms: self.last_active_ms.get(),
            basis: self.basis.get(),
            offload_lag: offload::lag(self),
            awaits_store: offload::awaits_store(self),
        });
        owner.commit_deleting(head, txn, doomed.as_slice()).await?;
        Ok(())
    }
}

impl Log {
    /// The confirmed end, once it is beyond `seen`. An error is final: close the log and open it
    /// again. Entries that were not confirmed by then may or may not be in it.
    pub fn poll_confirmed(
        &self,
        cx: &mut Context<'_>,
        seen: Offset,
    ) -> Poll<Result<Offset, LogError>> {
        self.0.poll_end(cx, seen.0).map_ok(Offset)
    }

    pub fn is_volatile(&self) -> bool {
        self.0.kind == Kind::Volatile
    }

    pub fn floor(&self) -> crate::Floor {
        self.0.shard.ledgers.floor()
    }

    /// As it was set, also by the last owner if that closed the log. Otherwise the time of opening.
    pub fn last_active_ms(&self) -> u64 {
        self.0.last_active_ms.get()
    }

    pub fn set_last_active_ms(&self, time_ms: u64) {
        self.0.last_active_ms.set(time_ms);
    }

    /// Once the log is closed, [`crate::Logs::resting`] calls it due from this wall time on, or
    /// sooner if it can be trimmed. `basis` stands for the rules that say so, and is only handed
    /// back. An opened log starts with `None` and 0.
    pub fn set_due(&self, due_ms: Option<u64>, basis: u64) {
        self.0.due_ms.set(due_ms);
        self.0.basis.set(basis);
    }

    /// Closing works out when the log can be trimmed by this, or by the retention of a later call
    /// to [`Log::maintain_with`].
    pub fn set_retention(&self, retention: Retention) {
        self.0.keep.update(|keep| Keep { retention, ..keep });
    }

    /// Replicates the next ledgers, of entries and of cursors, by `quorum`. It is not stored: an
    /// opened log starts with `None`, the client's default.
    pub fn set_quorum(&self, quorum: Option<Quorum>) {
        let default = self.0.shard.ledgers.default_quorum();
        self.0.quorum.set(quorum.unwrap_or(default));
    }

    /// Has its next ledgers written like cursors, also on a full disk. That is for a small log which
    /// the disk needs in order to drain.
    pub fn write_to_reserve(&self) {
        self.0.class.set(AddClass::Reserved);
    }

    /// Fails if the cluster has too few bookies for this log's next ledger.
    pub fn check_bookies(&self) -> Result<(), LogError> {
        let (needed, _, _) = self.0.quorum.get().sizes();
        match self.0.shard.ledgers.bookie_count() {
            bookies if bookies < needed.into() && !self.is_volatile() => {
                Err(LogError::TooFewBookies { needed, bookies })
            }
            _ => Ok(()),
        }
    }

    /// Asks the metadata store whether another owner has opened the log, and fails if one has.
    pub async fn check_owner(&self) -> Result<(), LogError> {
        self.0.check_failure()?;
        if !self.is_volatile() && self.0.owner.lock().await.is_deposed().await? {
            self.0.fail(&LogError::Fenced);
        }
        self.0.check_failure()
    }

    /// How many copies its next ledger will keep of each entry.
    pub fn copies(&self) -> u8 {
        let (_, write, _) = self.0.quorum.get().sizes();
        if self.is_volatile() { 0 } else { write }
    }

    /// Waits for the appends and acks made so far, closes the ledgers, folds small cursors into the
    /// metadata store and ends the log's tasks. An error means only that the next opening has to
    /// recover.
    pub async fn close(&self) -> Result<(), LogError> {
        self.0.shut().await.map(drop)
    }
}
