//! A socket with or without TLS, or a stream of QUIC.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use geminga_shard::net::{PortableStream, Stream};
use geminga_shard::{Buffer, BufferPool};

use super::TlsStream;
use super::stream::Detached;
use crate::link::Pipe;
use crate::quic::QuicStream;

/// Clones share the connection, as those of a [`Stream`] do.
#[derive(Clone)]
pub enum Channel {
    Plain(Stream),
    Tls(TlsStream),
    Quic(Rc<QuicStream>),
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

impl From<QuicStream> for Channel {
    fn from(stream: QuicStream) -> Self {
        Self::Quic(Rc::new(stream))
    }
}

impl Channel {
    pub fn peer_addr(&self) -> SocketAddr {
        match self {
            Self::Plain(stream) => stream.peer_addr(),
            Self::Tls(stream) => stream.peer_addr(),
            Self::Quic(stream) => stream.peer_addr(),
        }
    }

    /// The other side's own certificate, in DER, which the handshake has verified.
    pub fn certificate(&self) -> Option<Bytes> {
        match self {
            Self::Plain(_) => None,
            Self::Tls(stream) => stream.certificate(),
            Self::Quic(stream) => stream.certificate(),
        }
    }

    /// See [`Stream::expect_loss`]. QUIC always does.
    pub fn expect_loss(&self) {
        match self {
            Self::Plain(stream) => stream.expect_loss(),
            Self::Tls(stream) => stream.socket().expect_loss(),
            Self::Quic(_) => {}
        }
    }

    /// Ends both directions and wakes whoever waits on them. What was flushed is still sent.
    pub fn shutdown(&self) {
        match self {
            Self::Plain(stream) => stream.shutdown(),
            Self::Tls(stream) => stream.shutdown(),
            Self::Quic(stream) => stream.shutdown(),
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
            Self::Quic(stream) => {
                let stream = Rc::into_inner(stream).expect("a stream that moves has one owner");
                return PortableChannel(Portable::Quic(Box::new(stream)));
            }
        };
        PortableChannel(Portable::Socket(stream.into_portable(), tls))
    }
}

impl Pipe for Channel {
    #[inline]
    fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut Buffer) -> Poll<io::Result<usize>> {
        match self {
            Self::Plain(stream) => Pipe::poll_read(stream, cx, buffer),
            Self::Tls(stream) => stream.poll_read(cx, buffer),
            Self::Quic(stream) => stream.poll_read(cx, buffer),
        }
    }

    #[inline]
    fn poll_write(&self, cx: &mut Context<'_>, chunks: &[Bytes]) -> Poll<io::Result<usize>> {
        match self {
            Self::Plain(stream) => Pipe::poll_write(stream, cx, chunks),
            Self::Tls(stream) => stream.poll_write(cx, chunks),
            Self::Quic(stream) => stream.poll_write(cx, chunks),
        }
    }
}

/// A connection on its way to another shard.
pub struct PortableChannel(Portable);

enum Portable {
    Socket(PortableStream, Option<Box<Detached>>),
    Quic(Box<QuicStream>),
}

impl From<PortableStream> for PortableChannel {
    fn from(stream: PortableStream) -> Self {
        Self(Portable::Socket(stream, None))
    }
}

impl PortableChannel {
    /// Attaches the connection to the current shard, whose pool this is.
    pub fn bind(self, pool: &BufferPool) -> Channel {
        match self.0 {
            Portable::Socket(stream, None) => stream.bind().into(),
            Portable::Socket(stream, Some(tls)) => tls.attach(stream.bind(), pool).into(),
            Portable::Quic(stream) => (*stream).into(),
        }
    }
}
