//! Cuts the bytes read from a socket into frames, which share the buffer they were read into.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use geminga_shard::{Acquire, Budget, Buffer, BufferPool, Charge};

use super::{BUFFER_BYTES_MIN, LinkError, Pipe};

const PREFIX_BYTES: usize = 4;

/// Several 128 KiB batches to a read, while the buffer still fits a core's second-level cache.
/// A frame that is longer than this is a large frame.
const BUFFER_BYTES_MAX: usize = 512 << 10;

/// A buffer is at most this many times the bytes that really arrived to justify it.
const GROWTH: usize = 4;

/// Leave to assemble a large frame.
enum Grant {
    None,
    Waiting(Acquire),
    Held { _charge: Charge },
}

/// Call [`next_frame`](Self::next_frame) until it returns `None`, then
/// [`poll_fill`](Self::poll_fill), and repeat.
///
/// Memory follows the bytes received and never the length that a frame claims. The buffer grows
/// while reads fill it and shrinks when they do not. Only the partial frame at the end of a buffer
/// is ever copied.
pub struct FrameReader {
    pool: BufferPool,
    large_frames: Budget,
    frame_bytes_max: usize,
    /// Whole frames with their prefixes, split off together because a split allocates.
    whole: Bytes,
    /// What follows them.
    buffer: Option<Buffer>,
    /// The size that recent reads call for.
    buffer_bytes: usize,
    /// The longest read since the size was last chosen.
    read_bytes_max: usize,
    grant: Grant,
}

impl FrameReader {
    /// `large_frames` bounds the memory that all readers together hold for unfinished frames of
    /// over 512 KiB. `frame_bytes_max` excludes the length prefix.
    pub fn new(pool: BufferPool, large_frames: Budget, frame_bytes_max: usize) -> Self {
        Self {
            pool,
            large_frames,
            frame_bytes_max,
            whole: Bytes::new(),
            buffer: None,
            buffer_bytes: BUFFER_BYTES_MIN,
            read_bytes_max: 0,
            grant: Grant::None,
        }
    }

    /// Changes the limit, as after a handshake.
    pub fn set_frame_bytes_max(&mut self, frame_bytes_max: usize) {
        self.frame_bytes_max = frame_bytes_max;
    }

    /// The next whole frame, without its length prefix.
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, LinkError> {
        if self.whole.is_empty() {
            self.split_whole_frames();
        }
        if self.whole.is_empty() {
            return self.check_size(self.held()).map(|_| None);
        }
        let bytes = self.check_size(&self.whole)?;
        let mut frame = self.whole.split_to(bytes);
        frame.advance(PREFIX_BYTES);
        Ok(Some(frame))
    }

    /// Reads from the socket once, unless a whole frame is already waiting.
    pub fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        stream: &dyn Pipe,
    ) -> Poll<Result<(), LinkError>> {
        if !self.whole.is_empty() {
            return Poll::Ready(Ok(()));
        }
        let needed = self.check_size(self.held())?;
        if self.held().len() >= needed {
            return Poll::Ready(Ok(()));
        }
        let was_released = self.buffer.is_none();
        let buffer = ready!(self.poll_buffer(cx, needed));
        let Poll::Ready(read_bytes) = stream.poll_read(cx, buffer)? else {
            // An idle link is polled too, and must not take back what it has just released.
            self.buffer.take_if(|_| was_released);
            return Poll::Pending;
        };
        self.read_bytes_max = self.read_bytes_max.max(read_bytes);
        Poll::Ready(match read_bytes {
            0 => Err(LinkError::Closed),
            _ => Ok(()),
        })
    }

    /// Gives the buffer back to the pool, unless part of a frame is in it.
    pub fn release_idle(&mut self) {
        if self.held().is_empty() {
            self.buffer = None;
        }
    }

    /// Whether the unfinished frame holds a share of `large_frames`, which others may be waiting
    /// for. Its owner should keep reading it, and give up on a sender that stalls.
    pub fn in_large_frame(&self) -> bool {
        matches!(self.grant, Grant::Held { .. })
    }

    /// Call it when reading pauses. Shares go first come, first served, so a reader that waits for
    /// one and is not polled would hold up all behind it.
    #[inline]
    pub fn stop_waiting(&mut self) {
        if matches!(self.grant, Grant::Waiting(_)) {
            self.grant = Grant::None;
        }
    }

    /// How many bytes have been read but not yet returned.
    pub fn held_bytes(&self) -> usize {
        self.whole.len() + self.held().len()
    }

    /// The bytes read but not yet returned, for the reader that takes over the socket.
    pub fn into_leftover(self) -> Vec<u8> {
        [&self.whole, self.held()].concat()
    }

    /// Has the next buffer be small, unless one frame needs more. Call it before each read.
    pub fn keep_reads_within(&mut self, bytes: usize) {
        self.buffer_bytes = self.buffer_bytes.min(bytes).max(BUFFER_BYTES_MIN);
        self.read_bytes_max = self.read_bytes_max.min(bytes / GROWTH);
    }

    /// Takes bytes as if they had just been read.
    pub fn push_leftover(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            let capacity = BUFFER_BYTES_MIN.max(self.held().len() + bytes.len());
            self.move_to_buffer(capacity).extend_from_slice(bytes);
        }
    }

    #[inline]
    fn held(&self) -> &[u8] {
        self.buffer.as_deref().unwrap_or_default()
    }

    fn split_whole_frames(&mut self) {
        let Some(buffer) = &mut self.buffer else {
            return;
        };
        let mut rest = &buffer[..];
        while let Some(next) = rest.get(PREFIX_BYTES + claimed_bytes(rest)..) {
            rest = next;
        }
        let bytes = buffer.len() - rest.len();
        if bytes > 0 {
            self.whole = buffer.split_to(bytes);
            self.grant = Grant::None;
        }
    }

    /// The size of the first frame with its prefix, or of the prefix until that has arrived.
    #[inline]
    fn check_size(&self, frames: &[u8]) -> Result<usize, LinkError> {
        let bytes = claimed_bytes(frames);
        if bytes > self.frame_bytes_max {
            return Err(LinkError::Oversize {
                bytes,
                bytes_max: self.frame_bytes_max,
            });
        }
        Ok(PREFIX_BYTES + bytes)
    }

    /// A buffer that holds the partial frame and has room to read into.
    fn poll_buffer(&mut self, cx: &mut Context<'_>, needed: usize) -> Poll<&mut Buffer> {
        let held = self.held().len();
        let spare = self.buffer.as_ref().map_or(0, Buffer::spare);
        let earned = self.buffer_bytes.max(GROWTH * held).min(BUFFER_BYTES_MAX);
        let keep = if held < PREFIX_BYTES {
            // Between frames. A scrap of room would only split the next one over two reads.
            spare >= PREFIX_BYTES.max(self.read_bytes_max.min(self.buffer_bytes / GROWTH))
        } else {
            // If the frame must move, then the sooner it does the less there is to copy.
            held + spare >= needed || (spare > 0 && needed > earned)
        };
        if keep {
            return Poll::Ready(self.buffer.as_mut().expect("spare room is in a buffer"));
        }
        let capacity = if needed > BUFFER_BYTES_MAX && held >= BUFFER_BYTES_MAX / GROWTH {
            ready!(self.poll_grant(cx, needed));
            needed
        } else {
            self.adapt_to_reads();
            self.buffer_bytes.max(needed.min(earned))
        };
        Poll::Ready(self.move_to_buffer(capacity))
    }

    fn adapt_to_reads(&mut self) {
        if self.read_bytes_max > 0 {
            self.buffer_bytes = (GROWTH * std::mem::take(&mut self.read_bytes_max))
                .next_power_of_two()
                .max(self.buffer_bytes / 2)
                .clamp(BUFFER_BYTES_MIN, BUFFER_BYTES_MAX);
        }
    }

    fn poll_grant(&mut self, cx: &mut Context<'_>, needed: usize) -> Poll<()> {
        if let Grant::None = self.grant {
            self.grant = Grant::Waiting(self.large_frames.acquire(needed));
        }
        if let Grant::Waiting(acquire) = &mut self.grant {
            let _charge = ready!(Pin::new(acquire).poll(cx));
            self.grant = Grant::Held { _charge };
        }
        Poll::Ready(())
    }

    fn move_to_buffer(&mut self, capacity: usize) -> &mut Buffer {
        let mut buffer = self.pool.take(capacity);
        buffer.extend_from_slice(self.held());
        self.buffer.insert(buffer)
    }
}

#[inline]
fn claimed_bytes(frames: &[u8]) -> usize {
    let prefix = frames.first_chunk::<PREFIX_BYTES>();
    prefix.map_or(0, |prefix| u32::from_be_bytes(*prefix) as usize)
}
