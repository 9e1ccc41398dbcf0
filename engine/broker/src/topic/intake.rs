//! Bounds the bytes that a shard has taken from producers and not yet answered.

use std::cell::Cell;
use std::task::{Context, Poll};

use geminga_shard::sync::Notify;

/// Enough to keep a disk of several GB/s busy, and within what the bookie still accepts after it
/// has called itself full.
const BYTES_MAX: usize = 16 << 20;

pub(crate) struct Intake {
    bytes: Cell<usize>,
    bytes_max: usize,
    drained: Notify,
}

impl Intake {
    pub fn new(memory_bytes: usize) -> Self {
        Self {
            bytes: Cell::new(0),
            bytes_max: BYTES_MAX.min(memory_bytes / 4),
            drained: Notify::default(),
        }
    }

    /// One connection's part, so that a flood on it leaves room for the others.
    pub fn connection_bytes_max(&self) -> usize {
        self.bytes_max / 2
    }

    pub fn bytes(&self) -> usize {
        self.bytes.get()
    }

    pub fn begin(&self, bytes: usize) {
        self.bytes.update(|held| held + bytes);
    }

    pub fn end(&self, bytes: usize) {
        self.bytes.update(|held| held - bytes);
        self.drained.notify_all();
    }

    /// While memory is short, there is room only once all is answered. It never waits for memory
    /// itself, which may be held by the very connections that would be waiting.
    pub fn poll_room(&self, cx: &mut Context<'_>, memory_is_short: bool) -> Poll<()> {
        let bytes = self.bytes.get();
        if bytes == 0 || (bytes < self.bytes_max && !memory_is_short) {
            return Poll::Ready(());
        }
        self.drained.register(cx.waker());
        Poll::Pending
    }
}
