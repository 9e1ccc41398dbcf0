//! Recycled, budgeted memory for bytes on their way between sockets and disks.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use bytes::buf::UninitSlice;
use bytes::{BufMut, Bytes};

use crate::budget::{Budget, Charge};
use crate::sync::lock;

const CAPACITY_MIN: usize = 256;

/// Idle buffers are not charged, so they are held to this fraction of the budget...
const IDLE_SHARE: usize = 8;
/// ...and to this much, which covers the bursts of a core that moves gigabytes a second.
const IDLE_BYTES_MAX: usize = 32 << 20;

/// A busy shard takes this many buffers in a second or a few.
const TAKES_PER_REVIEW: usize = 8192;

/// Four sizes to each doubling, so that a buffer is at most a quarter larger than was asked.
fn size_class(capacity: usize) -> usize {
    let capacity = capacity.max(CAPACITY_MIN);
    capacity.next_multiple_of(1 << (capacity.ilog2() - 2))
}

/// Hands out [`Buffer`]s and takes them back, so that a busy shard keeps reusing warm pages.
#[derive(Clone)]
pub struct BufferPool(Arc<Pool>);

struct Pool {
    budget: Budget,
    idle: Mutex<Idle>,
}

#[derive(Default)]
struct Idle {
    by_size: BTreeMap<usize, Stock>,
    bytes: usize,
    takes_since_review: usize,
}

#[derive(Default)]
struct Stock {
    /// The one that came back last is last, and goes out first.
    buffers: Vec<Box<[u8]>>,
    /// How many of the first have lain here since the last review.
    unused: usize,
}

impl Idle {
    fn take(&mut self, size: usize) -> Option<Box<[u8]>> {
        self.takes_since_review += 1;
        if self.takes_since_review == TAKES_PER_REVIEW {
            self.review();
        }
        let stock = self.by_size.get_mut(&size)?;
        let memory = stock.buffers.pop()?;
        stock.unused = stock.unused.min(stock.buffers.len());
        self.bytes -= size;
        Some(memory)
    }

    /// Frees what only a past burst needed, or each size would stay at its highest mark.
    #[cold]
    fn review(&mut self) {
        self.takes_since_review = 0;
        for (size, stock) in &mut self.by_size {
            self.bytes -= size * stock.buffers.drain(..stock.unused).count();
            stock.unused = stock.buffers.len();
        }
    }

    /// Over the limit, other sizes go first: the one just returned is the one in demand.
    fn put(&mut self, memory: Box<[u8]>, bytes_max: usize) {
        let size = memory.len();
        if size > bytes_max {
            return;
        }
        while self.bytes + size > bytes_max {
            let mut stocked = self
                .by_size
                .iter()
                .rev()
                .filter(|(_, stock)| !stock.buffers.is_empty());
            let Some((&other, _)) = stocked.find(|(other, _)| **other != size) else {
                return;
            };
            self.take(other);
        }
        self.bytes += size;
        self.by_size.entry(size).or_default().buffers.push(memory);
    }
}

impl BufferPool {
    pub fn new(budget: Budget) -> BufferPool {
        BufferPool(Arc::new(Pool {
            budget,
            idle: Mutex::default(),
        }))
    }

    /// A pool that counts against nothing, and keeps up to this many bytes for reuse.
    pub(crate) fn keeping(idle_bytes: usize) -> BufferPool {
        BufferPool::new(Budget::new(idle_bytes.saturating_mul(IDLE_SHARE)))
    }

    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// An empty buffer. All of it is charged to the budget, without waiting, until it and every
    /// `Bytes` split from it have been dropped.
    pub fn take(&self, min_capacity: usize) -> Buffer {
        let size = size_class(min_capacity);
        let recycled = lock(&self.0.idle).take(size);
        let memory = recycled.unwrap_or_else(|| vec![0; size].into_boxed_slice());
        let block = Block {
            memory: NonNull::from(Box::leak(memory)),
            pool: self.clone(),
            _charge: self.0.budget.charge(size),
        };
        Buffer {
            block: Arc::new(block),
            start: 0,
            end: 0,
        }
    }
}

/// Initialised memory shared by one [`Buffer`] and the [`Piece`]s split from it. The pieces read
/// only below the buffer's `start`, which never moves back, and the buffer touches nothing there.
struct Block {
    memory: NonNull<[u8]>,
    pool: BufferPool,
    _charge: Charge,
}

// SAFETY: the block owns its memory, as the `Box` it came from did.
unsafe impl Send for Block {}
// SAFETY: a shared block is written only through `&mut Buffer`, in a range that no piece covers.
unsafe impl Sync for Block {}

impl Block {
    fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start <= range.end && range.end <= self.memory.len());
        // SAFETY: the range was just checked to lie within the allocation.
        let first = unsafe { self.memory.cast::<u8>().add(range.start) };
        NonNull::slice_from_raw_parts(first, range.len())
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and its last user is gone.
        let memory = unsafe { Box::from_raw(self.memory.as_ptr()) };
        let bytes_max = (self.pool.budget().limit() / IDLE_SHARE).min(IDLE_BYTES_MAX);
        lock(&self.pool.0.idle).put(memory, bytes_max);
    }
}

struct Piece {
    block: Arc<Block>,
    range: Range<usize>,
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the range lies below the buffer's `start`, so nothing writes to it any more.
        unsafe { self.block.part(self.range.clone()).as_ref() }
    }
}

/// Append-only memory of a fixed size. It dereferences to the bytes filled and not yet split off.
pub struct Buffer {
    block: Arc<Block>,
    start: usize,
    end: usize,
}

impl Buffer {
    /// The size of the whole buffer, the parts split off included.
    pub fn capacity(&self) -> usize {
        self.block.memory.len()
    }

    /// How many more bytes can be appended.
    pub fn spare(&self) -> usize {
        self.capacity() - self.end
    }

    /// Panics if the bytes do not fit.
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.unfilled()[..bytes.len()].copy_from_slice(bytes);
        self.end += bytes.len();
    }

    /// Freezes the first `len` bytes, without copying them. This makes one small allocation, so
    /// split a run of messages at once and slice the result.
    pub fn split_to(&mut self, len: usize) -> Bytes {
        assert!(len <= self.len(), "only filled bytes can be split off");
        if len == 0 {
            return Bytes::new();
        }
        let range = self.start..self.start + len;
        self.start = range.end;
        Bytes::from_owner(Piece {
            block: self.block.clone(),
            range,
        })
    }

    /// The spare room, holding whatever its last user left there.
    pub fn unfilled(&mut self) -> &mut [u8] {
        // SAFETY: no piece reaches past `start`, and `&mut self` excludes the buffer's own views.
        unsafe { self.block.part(self.end..self.capacity()).as_mut() }
    }

    /// Counts the first `len` bytes of [`unfilled`](Self::unfilled) as filled.
    pub fn mark_filled(&mut self, len: usize) {
        assert!(len <= self.spare(), "a buffer does not grow");
        self.end += len;
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: only this buffer writes from `start` on, and it needs `&mut self` to do so.
        unsafe { self.block.part(self.start..self.end).as_ref() }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: no piece reaches past `start`, and `&mut self` excludes the buffer's own views.
        unsafe { self.block.part(self.start..self.end).as_mut() }
    }
}

// SAFETY: `chunk_mut` returns exactly the `remaining_mut` bytes that `advance_mut` moves over.
unsafe impl BufMut for Buffer {
    fn remaining_mut(&self) -> usize {
        self.spare()
    }

    unsafe fn advance_mut(&mut self, len: usize) {
        self.mark_filled(len);
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        UninitSlice::new(self.unfilled())
    }

    fn put_slice(&mut self, bytes: &[u8]) {
        self.extend_from_slice(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_burst_left_idle_is_freed_and_what_is_in_demand_stays() {
        let pool = BufferPool::new(Budget::new(64 << 20));
        let take = |count, size| (0..count).map(|_| pool.take(size)).collect::<Vec<_>>();
        drop((take(50, 4096), take(50, 8192)));
        assert_eq!(lock(&pool.0.idle).bytes, 50 * (4096 + 8192));
        for _ in 0..TAKES_PER_REVIEW {
            take(3, 4096);
        }
        assert_eq!(lock(&pool.0.idle).bytes, 3 * 4096);
    }
}
