//! One side of a connection between two nodes.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use bytes::Bytes;
use geminga_shard::{Budget, BufferPool};

use super::handshake::HANDSHAKE_BYTES_MAX;
use crate::link::{FrameReader, LinkError, SendQueue};
use crate::tls::Channel;

/// The limit on a frame, unless its service sets another. Memory follows the bytes that arrive.
pub const FRAME_BYTES_MAX: usize = 256 << 20;

/// Frames in both directions, in order. It owns no task: its owner polls it, as in
/// [`link`](crate::link), and decides how much may be queued and how long a silent peer may take.
///
/// Dropping it closes it. What was flushed is still sent, if nothing was left unread.
pub struct Connection {
    pipe: Channel,
    peer: SocketAddr,
    frames: FrameReader,
    queue: SendQueue,
    version: u16,
}

impl Connection {
    /// A connection whose handshake is yet to come.
    pub(super) fn new(pipe: impl Into<Channel>, peer: SocketAddr, pool: &BufferPool) -> Connection {
        // A budget of its own, or a peer that froze in the middle of a large frame would hold up
        // the others. Peers are few, and the pool is charged all the same.
        let large_frames = Budget::new(FRAME_BYTES_MAX);
        Connection {
            pipe: pipe.into(),
            peer,
            frames: FrameReader::new(pool.clone(), large_frames, HANDSHAKE_BYTES_MAX),
            queue: SendQueue::new(pool.clone()),
            version: 0,
        }
    }

    pub(super) fn establish(&mut self, version: u16) {
        self.version = version;
        self.set_frame_bytes_max(FRAME_BYTES_MAX);
    }

    /// The bytes read but not yet returned, for the connection that takes over the socket.
    pub(super) fn into_leftover(self) -> Vec<u8> {
        self.frames.into_leftover()
    }

    pub(super) fn push_leftover(&mut self, bytes: &[u8]) {
        self.frames.push_leftover(bytes);
    }

    /// For a service with a protocol of its own. Call it before anything is sent or received.
    pub fn into_channel(self) -> Channel {
        self.pipe
    }

    /// The newest version that both sides speak.
    pub fn version(&self) -> u16 {
        self.version
    }

    pub fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    /// A longer frame from the peer is a [`LinkError::Oversize`].
    pub fn set_frame_bytes_max(&mut self, frame_bytes_max: usize) {
        self.frames.set_frame_bytes_max(frame_bytes_max);
    }

    /// Queues one frame: its length, a copy of `head`, then `payloads`, the large ones by reference.
    pub fn send(&mut self, head: &[u8], payloads: &[Bytes]) {
        let bytes = head.len() + payloads.iter().map(Bytes::len).sum::<usize>();
        let bytes = u32::try_from(bytes).expect("a service bounds its frames");
        self.queue.push_slice(&bytes.to_be_bytes());
        self.queue.push_slice(head);
        for payload in payloads {
            self.queue.push_bytes(payload);
        }
    }

    /// What waits to be sent. Whoever pushes onto it writes the frames' lengths too.
    pub fn queue(&mut self) -> &mut SendQueue {
        &mut self.queue
    }

    /// Writes until the queue is empty or the peer has no more room.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.queue.poll_flush(cx, &self.pipe)
    }

    /// The next whole frame, without its length. After `None`, call [`poll_fill`](Self::poll_fill).
    #[inline]
    pub fn next_frame(&mut self) -> Result<Option<Bytes>, LinkError> {
        self.frames.next_frame()
    }

    /// Reads once, unless a whole frame is already waiting.
    pub fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), LinkError>> {
        self.frames.poll_fill(cx, &self.pipe)
    }

    /// Reads nothing meanwhile, so two sides that both flush more than the network holds would
    /// wait for each other. Those that pipeline poll both directions in one loop.
    pub async fn flush(&mut self) -> io::Result<()> {
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Waits for the next frame. Dropping the future loses nothing.
    pub async fn receive(&mut self) -> Result<Bytes, LinkError> {
        loop {
            if let Some(frame) = self.next_frame()? {
                return Ok(frame);
            }
            poll_fn(|cx| self.poll_fill(cx)).await?;
        }
    }

    /// Gives back the buffers that hold nothing.
    pub fn release_idle(&mut self) {
        self.frames.release_idle();
        self.queue.release_idle();
    }
}
