//! One side of a proxied connection, while its frames matter.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker, ready};

use bytes::Bytes;
use geminga_netproto::link::{FrameReader, LinkError, SendQueue};
use geminga_netproto::pulsar::{self, Command};
use geminga_netproto::tls::Channel;
use geminga_shard::{Budget, BufferPool};

use super::{Hangup, SMALL_READ_BYTES, Site};

pub(super) struct Link {
    pub channel: Channel,
    pub frames: FrameReader,
    pub queue: SendQueue,
}

impl Link {
    pub fn new(
        channel: Channel,
        pool: &BufferPool,
        large_frames: Budget,
        frame_bytes_max: usize,
    ) -> Self {
        Self {
            channel,
            frames: FrameReader::new(pool.clone(), large_frames, frame_bytes_max),
            queue: SendQueue::new(pool.clone()),
        }
    }

    pub async fn send(&mut self, command: impl Into<Command>) -> Result<(), Hangup> {
        pulsar::encode(&mut self.queue, command);
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    pub async fn receive(&mut self) -> Result<Command, Hangup> {
        loop {
            if let Some(frame) = self.frames.next_frame()? {
                return Ok(pulsar::decode(&frame)?.command);
            }
            poll_fn(|cx| self.frames.poll_fill(cx, &self.channel)).await?;
        }
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Hangup>> {
        let flushed = self.queue.poll_flush(cx, &self.channel);
        flushed.map_err(|error| LinkError::Io(error).into())
    }

    /// Reads once, and gives how many bytes came.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>, site: &Site) -> Poll<Result<usize, Hangup>> {
        if site.memory_is_short() {
            self.frames.keep_reads_within(SMALL_READ_BYTES);
        }
        let before = self.frames.held_bytes();
        ready!(self.frames.poll_fill(cx, &self.channel))?;
        Poll::Ready(Ok(self.frames.held_bytes() - before))
    }

    /// Sends what the socket takes at once.
    pub fn flush_now(&mut self) {
        let _ = self.poll_flush(&mut Context::from_waker(Waker::noop()));
    }

    pub fn release_idle(&mut self) {
        self.frames.release_idle();
        self.queue.release_idle();
    }
}

/// Queues a frame as it was read.
pub(super) fn pass_on(queue: &mut SendQueue, frame: &Bytes) {
    queue.push_slice(&(frame.len() as u32).to_be_bytes());
    queue.push_bytes(frame);
}
