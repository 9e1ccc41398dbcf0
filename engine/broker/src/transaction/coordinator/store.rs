//! A coordinator's state together with its log, which has every change to it.
//!
//! The state runs ahead of the log. So nobody may be told what it says, or act on it, before
//! [`Store::settled`] has returned.

use std::cell::{Cell, Ref, RefCell};
use std::future::poll_fn;
use std::time::Duration;

use geminga_coord::RecordError;
use geminga_log::{Entry, Keep, Log, LogError, Offset, Retention};
use geminga_shard::time::{self, Instant};
use geminga_shard::{Pacer, planted};

use super::record::{self, Record};
use super::state::{Change, State, Summary};

/// A log that is written slowly is still trimmed this often.
const SNAPSHOT_PERIOD: Duration = Duration::from_secs(600);

/// The log is trimmed only below a snapshot.
const FOREVER: Retention = Retention {
    time: None,
    bytes: None,
};

pub(super) struct Store {
    pub log: Log,
    state: RefCell<State>,
    /// They wait for the next record, since losing them only has participants told again.
    finished: RefCell<Vec<u64>>,
    /// The last entry, whether or not it is confirmed. `None` if that is one that was replayed.
    last: Cell<Option<Offset>>,
    snapshot_bytes: Cell<usize>,
    bytes_since_snapshot: Cell<usize>,
    snapshot_due: Cell<Instant>,
}

impl Store {
    /// On an error the log is closed.
    pub async fn recover(name: &str, log: Log) -> Result<Self, LogError> {
        log.set_retention(FOREVER);
        // What an open transaction holds back cannot be consumed, so a full disk needs it to end.
        if !planted("coordinators_have_no_reserve") {
            log.write_to_reserve();
        }
        let is_new = log.end() == Offset(0);
        let store = Self {
            log,
            state: RefCell::default(),
            finished: RefCell::default(),
            last: Cell::new(None),
            snapshot_bytes: Cell::new(0),
            bytes_since_snapshot: Cell::new(0),
            // Each owner adds a ledger, and none may last long enough for a snapshot.
            snapshot_due: Cell::new(time::now() + SNAPSHOT_PERIOD * u32::from(is_new)),
        };
        if let Err(error) = store.replay(name).await {
            store.log.set_due(Some(0), 0);
            // The next owner recovers whatever this leaves.
            let _ = store.log.close().await;
            return Err(error);
        }
        Ok(store)
    }

    async fn replay(&self, name: &str) -> Result<(), LogError> {
        let (mut reader, mut pacer) = (self.log.reader(self.log.start()), Pacer::new());
        let mut is_whole = self.log.start() == Offset(0);
        while reader.next_offset() < self.log.end() {
            let (_, Entry { payload, .. }) = reader.take_next().await?;
            let record = Record::decode(name, &payload)?;
            self.count(payload.len(), record.summary.is_some());
            is_whole |= record.summary.is_some();
            record.apply_to(&mut self.state.borrow_mut());
            pacer.pace().await;
        }
        let floor = self.log.floor().for_frequent();
        if self.state().summary.next_sequence < floor {
            // A snapshot that came after the backup may have taken the place of its own.
            self.state.borrow_mut().skip_to(floor);
            self.append(None, Some(&self.state().summary))?;
        } else if !is_whole {
            return Err(
                RecordError::damaged(name, "its log is trimmed, but has no snapshot").into(),
            );
        }
        Ok(())
    }

    fn count(&self, bytes: usize, ends_snapshot: bool) {
        (self.bytes_since_snapshot).update(|since| if ends_snapshot { 0 } else { since + bytes });
    }

    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    pub fn write(&self, change: Change) -> Result<(), LogError> {
        self.append(Some(&change), None)?;
        self.state.borrow_mut().apply(change);
        Ok(())
    }

    /// For a transaction whose decision is durable, here and at every participant.
    pub fn finish(&self, sequence: u64) {
        self.state.borrow_mut().finish(sequence);
        self.finished.borrow_mut().push(sequence);
    }

    /// Returns the size of the entry. Changes that are made together share the journal's next sync.
    fn append(
        &self,
        change: Option<&Change>,
        summary: Option<&Summary>,
    ) -> Result<usize, LogError> {
        let payload = record::encode(&self.finished.take(), change, summary);
        let bytes = payload.len();
        let offset = self.log.append(payload, 1, time::wall_ms())?;
        self.last.set(Some(offset));
        self.count(bytes, summary.is_some());
        Ok(bytes)
    }

    /// Returns once all that the state says now is durable, and so known to any later owner.
    pub async fn settled(&self) -> Result<(), LogError> {
        match self.last.get() {
            Some(last) => poll_fn(|cx| self.log.poll_confirmed(cx, last).map_ok(drop)).await,
            None => Ok(()),
        }
    }

    fn write_finished(&self) -> Result<(), LogError> {
        if !self.finished.borrow().is_empty() {
            self.append(None, None)?;
        }
        Ok(())
    }

    /// To be called about every second. A snapshot is due after `changes_bytes`.
    pub async fn maintain(&self, changes_bytes: usize) -> Result<(), LogError> {
        self.write_finished()?;
        let since = self.bytes_since_snapshot.get();
        if since > changes_bytes.max(self.snapshot_bytes.get())
            || since > 0 && time::now() >= self.snapshot_due.get()
        {
            self.snapshot().await?;
        }
        let keep = Keep {
            retention: FOREVER,
            ..Keep::default()
        };
        self.log.maintain_with(keep).await
    }

    /// States everything again in a new ledger, between the changes that go on, and deletes the others.
    async fn snapshot(&self) -> Result<(), LogError> {
        self.log.roll_over().await?;
        let (start, mut bytes, mut pacer) = (self.log.end(), 0, Pacer::new());
        let mut left = 0..self.state().summary.next_sequence;
        let restate = |sequences| self.state().restate_first(sequences);
        while let Some(change) = restate(left.clone()) {
            left.start = change.sequence + 1;
            if !planted("snapshots_leave_transactions_out") {
                bytes += self.append(Some(&change), None)?;
            }
            pacer.pace().await;
        }
        self.state.borrow_mut().forget_some();
        bytes += self.append(None, Some(&self.state().summary))?;
        self.snapshot_bytes.set(bytes);
        self.snapshot_due.set(time::now() + SNAPSHOT_PERIOD);
        self.settled().await?;
        self.log.trim_below(start).await
    }

    /// Leaves one short ledger for the next load.
    pub async fn tidy(&self) -> Result<(), LogError> {
        self.snapshot_due.set(time::now());
        self.maintain(0).await
    }

    /// A log with unfinished transactions stays due, so that some broker takes it up.
    pub async fn close(&self) -> Result<(), LogError> {
        let written = self.write_finished();
        let is_due = !self.state().unfinished.is_empty();
        self.log.set_due(is_due.then_some(0), 0);
        self.log.close().await.and(written)
    }
}
