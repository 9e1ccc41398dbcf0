//! The bytes waiting for a socket.

use std::collections::VecDeque;
use std::io;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use geminga_shard::{Buffer, BufferPool};

use super::{BUFFER_BYTES_MIN, Pipe};

/// Up to here, copying costs less than two more slices in the write and their reference counts.
const COPY_BYTES_MAX: usize = 4 << 10;

/// Large enough that the cost of taking a buffer vanishes beside that of filling it.
const BUFFER_BYTES_MAX: usize = 256 << 10;

/// Small pieces are gathered in pooled buffers and large ones are kept by reference. The queue
/// has no bound of its own: its owner watches [`len`](Self::len) and stops adding.
pub struct SendQueue {
    pool: BufferPool,
    /// Goes out first. No chunk is empty.
    chunks: VecDeque<Bytes>,
    /// Where small pieces are gathered. Goes out last.
    tail: Option<Buffer>,
    len: usize,
    /// Bytes copied since the queue was last empty, which sizes the next buffer.
    burst_bytes: usize,
    /// How many of the first bytes `unpin` has already copied.
    unpinned_bytes: usize,
    flushed: u64,
}

impl SendQueue {
    pub fn new(pool: BufferPool) -> Self {
        Self {
            pool,
            chunks: VecDeque::new(),
            tail: None,
            len: 0,
            burst_bytes: 0,
            unpinned_bytes: 0,
            flushed: 0,
        }
    }

    /// The bytes queued.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes that have ever left the queue.
    pub fn flushed(&self) -> u64 {
        self.flushed
    }

    /// Queues a copy of `bytes`.
    #[inline]
    pub fn push_slice(&mut self, bytes: &[u8]) {
        self.len += bytes.len();
        self.burst_bytes = self.burst_bytes.saturating_add(bytes.len());
        match &mut self.tail {
            Some(tail) if tail.spare() >= bytes.len() => tail.extend_from_slice(bytes),
            _ => self.start_tail(bytes),
        }
    }

    /// Queues `bytes`: a copy if they are few, and otherwise a reference.
    #[inline]
    pub fn push_bytes(&mut self, bytes: &Bytes) {
        if bytes.len() <= COPY_BYTES_MAX {
            self.push_slice(bytes);
        } else {
            self.seal_tail();
            self.len += bytes.len();
            self.chunks.push_back(bytes.clone());
        }
    }

    /// Writes until the queue is empty or the socket is full.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>, stream: &dyn Pipe) -> Poll<io::Result<()>> {
        self.seal_tail();
        while !self.chunks.is_empty() {
            let written = ready!(stream.poll_write(cx, self.chunks.make_contiguous()))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.consume(written);
        }
        Poll::Ready(Ok(()))
    }

    /// Empties the queue for someone else to write. What is taken counts as flushed.
    pub fn take(&mut self) -> Vec<Bytes> {
        self.seal_tail();
        self.count_out(self.len);
        self.chunks.drain(..).collect()
    }

    /// Copies what is queued into buffers of its own, so that a stalled socket does not keep the
    /// far larger buffers alive that its slices came from. No byte is copied twice.
    pub fn unpin(&mut self) {
        self.seal_tail();
        self.tail = None;
        let (mut left, mut kept) = (self.len - self.unpinned_bytes, self.chunks.len());
        let mut uncounted = left;
        while uncounted > 0 {
            kept -= 1;
            uncounted -= self.chunks[kept].len();
        }
        let mut pinned = self.chunks.split_off(kept);
        while left > 0 {
            let mut buffer = self.pool.take(left.min(BUFFER_BYTES_MAX));
            while let Some(chunk) = pinned.front_mut().filter(|_| buffer.spare() > 0) {
                let count = chunk.len().min(buffer.spare());
                buffer.extend_from_slice(&chunk[..count]);
                chunk.advance(count);
                pinned.pop_front_if(|chunk| chunk.is_empty());
            }
            left -= buffer.len();
            self.chunks.push_back(buffer.split_to(buffer.len()));
        }
        self.unpinned_bytes = self.len;
    }

    /// Gives back all memory, if nothing is queued.
    pub fn release_idle(&mut self) {
        if self.is_empty() {
            self.tail = None;
            self.chunks = VecDeque::new();
        }
    }

    fn start_tail(&mut self, first: &[u8]) {
        self.seal_tail();
        let capacity = self.burst_bytes.saturating_mul(2);
        let capacity = capacity.clamp(BUFFER_BYTES_MIN, BUFFER_BYTES_MAX);
        let tail = self.pool.take(capacity.max(first.len()));
        self.tail.insert(tail).extend_from_slice(first);
    }

    fn seal_tail(&mut self) {
        if let Some(tail) = self.tail.as_mut().filter(|tail| !tail.is_empty()) {
            self.chunks.push_back(tail.split_to(tail.len()));
        }
    }

    fn consume(&mut self, mut written: usize) {
        self.count_out(written);
        while let Some(chunk) = self.chunks.pop_front_if(|chunk| chunk.len() <= written) {
            written -= chunk.len();
        }
        if let Some(chunk) = self.chunks.front_mut() {
            chunk.advance(written);
        }
    }

    fn count_out(&mut self, bytes: usize) {
        self.len -= bytes;
        self.flushed += bytes as u64;
        self.unpinned_bytes = self.unpinned_bytes.saturating_sub(bytes);
        if self.is_empty() {
            self.burst_bytes = 0;
        }
    }
}
