//! Adding entries to a ledger.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use geminga_shard::{planted, spawn, time, touch, witness};

use super::commit::Queued;
use super::ledgers::Ledger;
use super::{Answer, Core, limbo};
use crate::catalog::Need;
use crate::{AddError, BookieId, Entry, EntryHeader, EntryId, Fact, LedgerId, Unknown};

/// An entry gets a batch, and if need be a segment, of its own size. This keeps both sane.
const ENTRY_BYTES_MAX: usize = 1 << 30;
/// How much is read at a time to compare repeated entries with those stored.
const COMPARE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddClass {
    Data,
    /// For cursor ledgers. May use part of the reserve, so that a full disk can be drained.
    Reserved,
    /// Passes a fence, needs no admission, and may use the reserve.
    Recovery,
}

pub(super) struct Stream {
    pub ledger: Rc<Ledger>,
    pub need: Need,
    bookie: BookieId,
    class: AddClass,
    /// Its entries are not compared with those stored.
    refills: bool,
    /// The shard's count, if the writer runs on it.
    pub local_bytes: OnceCell<Rc<Cell<usize>>>,
    accepted: Cell<Option<EntryId>>,
    confirmed: Cell<Option<EntryId>>,
    /// Final: an accepted entry was not stored, so none after it may be.
    error: OnceCell<Box<AddError>>,
    waker: Cell<Option<Waker>>,
    /// Entries that may be stored already, and those behind them. A task is checking the first.
    unchecked: RefCell<VecDeque<Entry>>,
}

impl Stream {
    #[inline]
    pub fn confirm(&self, header: &EntryHeader) {
        witness(|| Fact::Holds(self.bookie, *header));
        self.confirmed.set(Some(header.entry));
        self.wake();
    }

    pub fn fail(&self, error: AddError) {
        _ = self.error.set(Box::new(error));
        self.wake();
    }

    #[inline]
    fn wake(&self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    #[inline]
    fn check_open(&self) -> Result<(), AddError> {
        if let Some(error) = self.error.get() {
            Err(AddError::clone(error))
        } else if self.ledger.deleted.get() {
            Err(AddError::Deleted)
        } else if self.ledger.fenced.get() && self.class != AddClass::Recovery {
            Err(AddError::Fenced)
        } else {
            Ok(())
        }
    }
}

/// One writer's adds to one ledger. Those already accepted are written even if it is dropped.
pub struct AddStream {
    core: Rc<Core>,
    stream: Rc<Stream>,
}

impl AddStream {
    /// Counts its entries in [`AddStream::local_backlog_bytes`]. Call it before the first add.
    pub fn mark_local(&self) {
        _ = self.stream.local_bytes.set(self.core.local_bytes.clone());
    }

    /// What all local streams, dropped ones too, have waiting for the disk.
    pub fn local_backlog_bytes(&self) -> usize {
        self.core.local_bytes.get()
    }

    /// Queues an entry of this ledger, whose id must be higher than the last one's. The caller
    /// bounds the bytes that are not yet confirmed. After an error the entry was not accepted.
    ///
    /// An entry that is already stored is confirmed once that copy is durable, if its bytes are
    /// the same.
    pub fn add(&self, entry: &Entry) -> Result<(), AddError> {
        let refused = |_: &_| self.core.adds.borrow_mut().failed.record(Duration::ZERO, 1);
        self.accept(entry).inspect_err(refused)
    }

    #[inline]
    fn accept(&self, entry: &Entry) -> Result<(), AddError> {
        let (stream, id) = (&self.stream, Some(entry.header.entry));
        touch(self);
        touch(&**stream);
        touch(&*stream.ledger);
        self.core.check_running()?;
        stream.check_open()?;
        if entry.header.ledger != stream.ledger.id {
            return Err(AddError::Invalid("the entry belongs to another ledger"));
        } else if id <= stream.accepted.get() || entry.header.entry.0 > i64::MAX as u64 {
            return Err(AddError::Invalid(
                "entry ids must rise, and stay below 2^63",
            ));
        } else if entry.header.length as usize != entry.payload.len() {
            return Err(AddError::Invalid("the entry misstates its length"));
        } else if entry.payload.len() > ENTRY_BYTES_MAX {
            return Err(AddError::Invalid("the entry is larger than 1 GiB"));
        }
        self.core.claim_space(stream.need, entry.stored_bytes())?;
        stream.accepted.set(id);
        if stream.class != AddClass::Recovery {
            witness(|| Fact::Accepted(stream.bookie, stream.ledger.id));
        }

        let mut unchecked = stream.unchecked.borrow_mut();
        if unchecked.is_empty() && id > stream.ledger.highest.get() || stream.refills {
            self.core.store(stream, entry.clone());
            return Ok(());
        }
        if unchecked.is_empty() {
            spawn(self.core.clone().check_repeats(stream.clone()));
        }
        unchecked.push_back(entry.clone());
        Ok(())
    }

    /// The highest id through which all that was given to this stream is durable, once it is above
    /// `seen`. An error is final. One task may wait at a time, and is woken once for each batch.
    pub fn poll_confirmed(
        &self,
        cx: &mut Context<'_>,
        seen: Option<EntryId>,
    ) -> Poll<Result<EntryId, AddError>> {
        let stream = &self.stream;
        touch(self);
        touch(&**stream);
        match (stream.confirmed.get(), stream.error.get()) {
            (Some(confirmed), _) if Some(confirmed) > seen => Poll::Ready(Ok(confirmed)),
            (_, Some(error)) => Poll::Ready(Err(AddError::clone(error))),
            (_, None) => {
                let known = stream.waker.take().filter(|w| w.will_wake(cx.waker()));
                stream.waker.set(known.or_else(|| Some(cx.waker().clone())));
                Poll::Pending
            }
        }
    }
}

impl Core {
    pub(super) async fn open_adds(
        self: &Rc<Self>,
        id: LedgerId,
        class: AddClass,
        refills: bool,
    ) -> Result<AddStream, AddError> {
        let stream = Rc::new(Stream {
            ledger: self.load(id).await?,
            need: match class {
                AddClass::Data => Need::Data,
                AddClass::Reserved => Need::Reserved,
                AddClass::Recovery if refills => Need::Data,
                AddClass::Recovery => Need::Essential,
            },
            bookie: self.site.id,
            class,
            refills,
            local_bytes: OnceCell::new(),
            accepted: Cell::default(),
            confirmed: Cell::default(),
            error: OnceCell::new(),
            waker: Cell::default(),
            unchecked: RefCell::default(),
        });
        stream.check_open()?;
        if class != AddClass::Recovery {
            if self.site.in_limbo.get() {
                return Err(limbo::unknown().into());
            }
            let asked = time::now();
            let admitted = self.admission.admits(id, self.site.id).await;
            if !admitted.map_err(|error| Unknown(error.to_string()))?
                && !planted("bookie_skips_admission")
            {
                return Err(AddError::NotAdmitted);
            }
            witness(|| Fact::Admitted(self.site.id, id, asked));
            // A writer that gave up on a slow disk must not pile more onto what it left there.
            let is_settled = || stream.ledger.unsettled.get() == 0;
            self.settled.wait_until(is_settled).await;
        }
        self.claim_space(stream.need, 0)?;
        self.store_marks(&stream.ledger, stream.need).await?;
        stream.check_open()?;
        let core = self.clone();
        Ok(AddStream { core, stream })
    }

    #[inline]
    fn store(&self, stream: &Rc<Stream>, entry: Entry) {
        let (ledger, header) = (&stream.ledger, &entry.header);
        ledger.highest.update(|id| id.max(Some(header.entry)));
        ledger
            .last_confirmed
            .update(|id| id.max(header.last_confirmed));
        ledger.added.update(|count| count + 1);
        if let Some(local) = stream.local_bytes.get() {
            local.update(|bytes| bytes + entry.stored_bytes());
        }
        self.enqueue(Queued::Add(entry, stream.clone(), time::recent()));
    }

    async fn check_repeats(self: Rc<Self>, stream: Rc<Stream>) {
        while !stream.unchecked.borrow().is_empty() {
            if let Err(error) = self.check_next_repeats(&stream).await {
                stream.unchecked.take();
                stream.fail(error);
            }
        }
    }

    /// Confirms the leading unchecked entries that are stored, or queues the first if it is not.
    async fn check_next_repeats(&self, stream: &Rc<Stream>) -> Result<(), AddError> {
        let ledger = &stream.ledger;
        let (first, last) = {
            let unchecked = stream.unchecked.borrow();
            let id = |index: usize| unchecked[index].header.entry;
            (id(0), id(unchecked.len() - 1))
        };
        let mut stored = Vec::new();
        if Some(first) <= ledger.highest.get() {
            // Only then does a read see all that was accepted.
            self.settled
                .wait_until(|| ledger.unsettled.get() == 0)
                .await;
            let added = ledger.added.get();
            match self
                .read(ledger.id, first, last, COMPARE_BYTES, &self.pool)
                .await
            {
                Answer::Found(entries) => stored = entries,
                Answer::Absent | Answer::Suspect if ledger.added.get() == added => {}
                Answer::Absent | Answer::Suspect => return Ok(()),
                // A copy that cannot be read must not keep a ledger from ever closing.
                Answer::Unknown(_) if stream.class == AddClass::Recovery => {}
                Answer::InLimbo => return Err(limbo::unknown().into()),
                Answer::Unknown(unknown) => return Err(unknown.into()),
            }
        }
        self.check_running()?;
        stream.check_open()?;

        let mut unchecked = stream.unchecked.borrow_mut();
        if stored.is_empty() {
            self.store(stream, unchecked.pop_front().expect("only this task pops"));
        }
        for stored in stored {
            let entry = stored.header.entry;
            match unchecked.pop_front_if(|given| given.header.entry == entry) {
                Some(given) if given == stored => stream.confirm(&stored.header),
                Some(_) => {
                    let ledger = ledger.id;
                    let conflict = AddError::Conflict { ledger, entry };
                    tracing::error!("refused an add: {conflict}");
                    return Err(conflict);
                }
                None => break,
            }
        }
        Ok(())
    }
}
