//! What frames travel over.

use std::io::{self, IoSlice};
use std::task::{Context, Poll};

use bytes::Bytes;
use geminga_shard::Buffer;
use geminga_shard::net::Stream;

/// With referenced slices of over 4 KiB between their headers, this is 256 KiB or more a write.
const WRITE_SLICES_MAX: usize = 128;

/// A reliable stream of bytes in each direction, with the behaviour of a [`Stream`].
pub trait Pipe {
    /// Appends what has arrived to `buffer`, which must have spare room. Zero is the end.
    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut Buffer) -> Poll<io::Result<usize>>;

    /// Sends as much of `chunks` as there is room for. None is empty.
    fn poll_write(&self, cx: &mut Context<'_>, chunks: &[Bytes]) -> Poll<io::Result<usize>>;
}

impl Pipe for Stream {
    #[inline]
    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut Buffer) -> Poll<io::Result<usize>> {
        Stream::poll_read(self, cx, buffer)
    }

    #[inline]
    fn poll_write(&self, cx: &mut Context<'_>, chunks: &[Bytes]) -> Poll<io::Result<usize>> {
        if let [only] = chunks {
            return Stream::poll_write(self, cx, &[IoSlice::new(only)]);
        }
        let mut slices = [IoSlice::new(&[]); WRITE_SLICES_MAX];
        for (slice, chunk) in slices.iter_mut().zip(chunks) {
            *slice = IoSlice::new(chunk);
        }
        Stream::poll_write(self, cx, &slices[..chunks.len().min(WRITE_SLICES_MAX)])
    }
}
