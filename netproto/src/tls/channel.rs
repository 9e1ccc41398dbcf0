//! A socket with or without TLS.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use bytes::Bytes;
use geminga_shard::net::{PortableStream, Stream};
use geminga_shard::{Buffer, BufferPool};

use super::TlsStream;
use super::stream::Detached;
use crate::link::Pipe;

/// Clones share the connection, as those of a [`Stream`] do.
#[derive(Clone)]
pub enum Channel {
    Plain(Stream),
    Tls(TlsStream),
}

impl From<Stream> for Channel {
    fn from(stream: Stream) -> Self {
        Self::Plain(stream)
    }
}

impl From<TlsStream> for Channel {
    fn from(stream: TlsStream) -> Self {
        Self::Tls(stream)
    }
}

impl Channel {
    pub fn peer_addr(&self) -> SocketAddr {
        match self {
            Self::Plain(stream) => stream.peer_addr(),
            Self::Tls(stream) => stream.peer_addr(),
        }
    }

    /// Ends both directions and wakes whoever waits on them. What was flushed is still sent.
    pub fn shutdown(&self) {
        match self {
            Self::Plain(stream) => stream.shutdown(),
            Self::Tls(stream) => stream.shutdown(),
        }
    }

    /// Detaches the connection from this shard, with its unread bytes. Panics if it has clones.
    pub fn into_portable(self) -> PortableChannel {
        let (stream, tls) = match self {
            Self::Plain(stream) => (stream, None),
            Self::Tls(stream) => {
                let (stream, detached) = stream.detach();
                (stream, Some(Box::new(detached)))
            }
        };
        PortableChannel {
            stream: stream.into_portable(),
            tls,
        }
    }
}

impl Pipe for Channel {
    #[inline]
    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut Buffer) -> Poll<io::Result<usize>> {
        match self {
            Self::Plain(stream) => Pipe::poll_read(stream, cx, buffer),
            Self::Tls(stream) => stream.poll_read(cx, buffer),
        }
    }

    #[inline]
    fn poll_write(&self, cx: &mut Context<'_>, chunks: &[Bytes]) -> Poll<io::Result<usize>> {
        match self {
            Self::Plain(stream) => Pipe::poll_write(stream, cx, chunks),
            Self::Tls(stream) => stream.poll_write(cx, chunks),
        }
    }
}

/// A connection on its way to another shard.
pub struct PortableChannel {
    stream: PortableStream,
    tls: Option<Box<Detached>>,
}

impl PortableChannel {
    /// Attaches the connection to the current shard, whose pool this is.
    pub fn bind(self, pool: &BufferPool) -> Channel {
        let stream = self.stream.bind();
        match self.tls {
            None => stream.into(),
            Some(detached) => detached.attach(stream, pool).into(),
        }
    }
}
