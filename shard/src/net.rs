//! TCP listeners and streams, and UDP sockets.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use crate::backend::{Either, either, simulation};
use crate::buffer::Buffer;
pub use crate::real::udp::UdpSocket;
use crate::sync::Stop;
use crate::{real, sim};

pub struct Listener(Either<real::net::Listener, sim::net::Listener>);

impl Listener {
    /// Fails with `AddrInUse` if anything listens there already.
    pub fn bind(address: SocketAddr) -> io::Result<Listener> {
        Ok(Listener(match simulation() {
            None => Either::Real(real::net::Listener::bind(address)?),
            Some(world) => Either::Simulated(sim::net::Listener::bind(&world, address)?),
        }))
    }

    pub fn local_addr(&self) -> SocketAddr {
        either!(&self.0, listener => listener.address)
    }

    /// The next connection, or `None` once `stop` is stopped. A shortage of descriptors is waited
    /// out here. Dropping the future loses no connection.
    pub async fn accept(&self, stop: &Stop) -> io::Result<Option<Stream>> {
        let mut stopped = stop.wait();
        let mut next = pin!(async {
            Ok(Stream(Rc::new(match &self.0 {
                Either::Real(listener) => Either::Real(listener.accept().await?),
                Either::Simulated(listener) => Either::Simulated(listener.accept().await),
            })))
        });
        poll_fn(|cx| match Pin::new(&mut stopped).poll(cx) {
            Poll::Ready(()) => Poll::Ready(Ok(None)),
            Poll::Pending => next.as_mut().poll(cx).map_ok(Some),
        })
        .await
    }
}

/// A connection with Nagle's algorithm off, closed when its last clone is dropped. One task may
/// wait to read while another waits to write.
#[derive(Clone)]
pub struct Stream(Rc<Either<real::net::Stream, sim::net::Stream>>);

impl Stream {
    pub async fn connect(address: SocketAddr) -> io::Result<Stream> {
        Ok(Stream(Rc::new(match simulation() {
            None => Either::Real(real::net::Stream::connect(address).await?),
            Some(world) => Either::Simulated(sim::net::Stream::connect(&world, address).await?),
        })))
    }

    pub fn peer_addr(&self) -> SocketAddr {
        either!(&*self.0, stream => stream.peer)
    }

    /// Appends what has arrived to `buffer`, which must have spare room. Zero is the end of the
    /// stream.
    pub fn poll_read(&self, cx: &mut Context<'_>, buffer: &mut Buffer) -> Poll<io::Result<usize>> {
        assert!(
            buffer.spare() > 0,
            "a read into a full buffer would pass for the end of the stream"
        );
        let len = ready!(either!(&*self.0, stream => stream.poll_read(cx, buffer.unfilled())))?;
        buffer.mark_filled(len);
        Poll::Ready(Ok(len))
    }

    /// Sends as much of `slices` as there is room for, in one system call.
    pub fn poll_write(
        &self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if slices.iter().all(|slice| slice.is_empty()) {
            return Poll::Ready(Ok(0));
        }
        either!(&*self.0, stream => stream.poll_write(cx, slices))
    }

    /// For a long path, which loses packets even when it is not full: has the kernel send by BBR
    /// if it allows that. Its usual Cubic gets under 1 MB/s through 50 ms and 1% loss.
    pub fn expect_loss(&self) {
        if let Either::Real(stream) = &*self.0 {
            stream.expect_loss();
        }
    }

    /// Ends both directions and wakes whoever waits on them. What was written is still sent.
    pub fn shutdown(&self) {
        either!(&*self.0, stream => stream.shutdown())
    }

    /// Detaches the connection from this shard, with its unread bytes. Panics if it has clones.
    pub fn into_portable(self) -> PortableStream {
        PortableStream(
            match Rc::into_inner(self.0).expect("a stream that moves has one owner") {
                Either::Real(stream) => Either::Real(stream.into_portable()),
                Either::Simulated(stream) => Either::Simulated(stream),
            },
        )
    }
}

/// A connection on its way to another shard.
pub struct PortableStream(Either<real::net::PortableStream, sim::net::Stream>);

impl PortableStream {
    /// Attaches the connection to the current shard.
    pub fn bind(self) -> Stream {
        Stream(Rc::new(match self.0 {
            Either::Real(stream) => Either::Real(stream.bind()),
            Either::Simulated(stream) => Either::Simulated(stream),
        }))
    }
}

/// The two ends of a connection that never leaves the process. Any thread may make one. The
/// simulator has none.
pub fn pair() -> io::Result<[PortableStream; 2]> {
    if simulation().is_some() {
        let message = "the simulated network has no socket pairs";
        return Err(io::Error::new(io::ErrorKind::Unsupported, message));
    }
    Ok(real::net::pair()?.map(|end| PortableStream(Either::Real(end))))
}

/// The addresses of `host:port`.
pub async fn resolve(host_and_port: &str) -> io::Result<Vec<SocketAddr>> {
    if let Ok(literal) = host_and_port.parse() {
        return Ok(vec![literal]);
    }
    match simulation() {
        None => real::net::resolve(host_and_port).await,
        Some(world) => sim::net::resolve(&world, host_and_port),
    }
}
