//! Real TCP sockets.

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};

use super::core::Core;
use super::{ByIo, by_io, epoll, uring};
use crate::task::Task;
use crate::time::{self, Instant};

/// The kernel lowers this to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

/// Nothing signals that a descriptor has come free, so a starved listener looks this often.
const SHORTAGE_RETRY: Duration = Duration::from_millis(50);
const SHORTAGE_WARNING_GAP: Duration = Duration::from_secs(10);

/// A socket that is always ready would hold its shard for ever. After this many bytes read
/// without a wait, about 200 µs of copying, it lets others have a turn.
const TURN_BYTES: usize = 512 << 10;
/// What a system call costs, in bytes copied, so that small transfers end a turn too.
const CALL_BYTES: usize = 8 << 10;

/// The most slices that `sendmsg` takes.
const SLICES_MAX: usize = 1024;

/// A TCP socket of the address's family, which never blocks.
pub(super) fn open_socket(address: SocketAddr) -> io::Result<OwnedFd> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(family, SocketType::STREAM, flags, None)?)
}

/// Sends what there is room for. It wakes nobody if there is none.
#[inline]
pub(super) fn send(socket: BorrowedFd<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    match net::sendmsg(socket, slices, &mut Default::default(), flags) {
        Err(Errno::AGAIN) => Poll::Pending,
        sent => Poll::Ready(Ok(sent?)),
    }
}

type Socket = ByIo<uring::net::Stream, epoll::net::Socket>;

impl Socket {
    /// Gives a socket to the current executor.
    fn adopt(socket: OwnedFd) -> Socket {
        match &Core::current().driver {
            ByIo::Uring(_) => ByIo::Uring(uring::net::Stream::adopt(socket)),
            ByIo::Epoll(driver) => ByIo::Epoll(epoll::net::Socket::adopt(driver, socket)),
        }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        by_io!(self, socket => socket.as_fd())
    }
}

/// Not glommio's listener: that sets `SO_REUSEPORT`, so that two servers silently share a port,
/// and its `accept` loses a connection when dropped.
pub(crate) struct Listener {
    socket: std::net::TcpListener,
    pub(crate) address: SocketAddr,
    warned: Cell<Option<Instant>>,
}

impl Listener {
    pub(crate) fn bind(address: SocketAddr) -> io::Result<Listener> {
        let socket = open_socket(address)?;
        // A restarted server must not have to wait for its old connections to time out.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        sockopt::set_tcp_nodelay(&socket, true)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, BACKLOG)?;
        let socket = std::net::TcpListener::from(socket);
        Ok(Listener {
            address: socket.local_addr()?,
            socket,
            warned: Cell::new(None),
        })
    }

    pub(crate) async fn accept(&self) -> io::Result<Stream> {
        loop {
            let error = match self.socket.accept() {
                Ok((socket, peer)) => {
                    return Ok(Stream::new(Ok(Socket::adopt(socket.into())), peer));
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    match self.readable().await {
                        Ok(()) => continue,
                        Err(error) => error,
                    }
                }
                Err(error) => error,
            };
            match Errno::from_io_error(&error) {
                Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => {
                    self.wait_out(&error, "`ulimit -n`").await;
                }
                None if error.kind() == io::ErrorKind::QuotaExceeded => {
                    self.wait_out(&error, "`sysctl`").await;
                }
                Some(Errno::BADF | Errno::INVAL | Errno::NOTSOCK) | None => return Err(error),
                // The rest belong to one connection, which failed before it was accepted.
                Some(_) => crate::yield_now().await,
            }
        }
    }

    async fn readable(&self) -> io::Result<()> {
        match Socket::adopt(self.socket.try_clone()?.into()) {
            // glommio waits for readiness only inside a stream's read, and a new stream always
            // waits before its first. That read then fails, as reads on a listener do.
            ByIo::Uring(mut stream) => {
                poll_fn(|cx| stream.poll_read(cx, &mut [0]).map(|_| Ok(()))).await
            }
            ByIo::Epoll(socket) => socket.readable().await,
        }
    }

    async fn wait_out(&self, shortage: &io::Error, remedy: &str) {
        if self
            .warned
            .get()
            .is_none_or(|at| at.elapsed() >= SHORTAGE_WARNING_GAP)
        {
            self.warned.set(Some(time::now()));
            tracing::warn!("new connections must wait: {shortage}; raise the limit with {remedy}");
        }
        time::sleep(SHORTAGE_RETRY).await;
    }
}

impl Drop for Listener {
    /// Frees the port now, though a ring holds the socket until its wait has been cancelled.
    fn drop(&mut self) {
        let _ = net::shutdown(&self.socket, Shutdown::Both);
    }
}

/// The reading that a socket has done since it last waited.
#[derive(Default)]
struct Turn(Cell<usize>);

impl Turn {
    fn poll(
        &self,
        cx: &mut Context<'_>,
        transfer: impl FnOnce(&mut Context<'_>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let spent = self.0.take();
        if spent >= TURN_BYTES {
            Core::current().defer(cx.waker());
            return Poll::Pending;
        }
        let result = transfer(cx);
        if let Poll::Ready(Ok(len)) = result {
            self.0.set(spent + len + CALL_BYTES);
        }
        result
    }
}

pub(crate) struct Stream {
    /// An error if the process had no descriptor to spare when the stream changed shards.
    socket: Result<RefCell<Socket>, Errno>,
    pub(crate) peer: SocketAddr,
    reading: Turn,
}

impl Stream {
    fn new(socket: Result<Socket, Errno>, peer: SocketAddr) -> Stream {
        Stream {
            socket: socket.map(RefCell::new),
            peer,
            reading: Turn::default(),
        }
    }

    pub(crate) async fn connect(address: SocketAddr) -> io::Result<Stream> {
        let socket: Socket = match &Core::current().driver {
            ByIo::Uring(_) => ByIo::Uring(uring::net::Stream::connect(address).await?),
            ByIo::Epoll(driver) => ByIo::Epoll(epoll::net::Socket::connect(driver, address).await?),
        };
        sockopt::set_tcp_nodelay(socket.descriptor(), true)?;
        Ok(Stream::new(Ok(socket), address))
    }

    fn socket(&self) -> Result<RefMut<'_, Socket>, Errno> {
        self.socket
            .as_ref()
            .map(RefCell::borrow_mut)
            .map_err(|errno| *errno)
    }

    pub(crate) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        into: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let read = |cx: &mut Context<'_>| by_io!(&mut *self.socket()?, socket => socket.poll_read(cx, into));
        self.reading.poll(cx, read)
    }

    pub(crate) fn poll_write(
        &self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let slices = &slices[slices.iter().take_while(|slice| slice.is_empty()).count()..];
        let slices = &slices[..slices.len().min(SLICES_MAX)];
        by_io!(&mut *self.socket()?, socket => socket.poll_write(cx, slices))
    }

    pub(crate) fn expect_loss(&self) {
        static WARNED: Once = Once::new();
        let Ok(socket) = self.socket() else { return };
        if let Err(error) = sockopt::set_tcp_congestion(socket.descriptor(), "bbr") {
            WARNED.call_once(|| {
                tracing::info!(
                    "TCP between clusters cannot use BBR, and will be slow if packets are lost: \
                     {error}; add bbr to net.ipv4.tcp_allowed_congestion_control, or use QUIC"
                );
            });
        }
    }

    pub(crate) fn shutdown(&self) {
        if let Ok(socket) = self.socket() {
            // It fails only if the connection has ended already.
            let _ = net::shutdown(socket.descriptor(), Shutdown::Both);
        }
    }

    pub(crate) fn into_portable(self) -> PortableStream {
        let duplicate =
            |socket: RefMut<'_, Socket>| rustix::io::fcntl_dupfd_cloexec(socket.descriptor(), 0);
        PortableStream {
            socket: self.socket().and_then(duplicate),
            peer: self.peer,
        }
    }
}

pub(crate) struct PortableStream {
    socket: Result<OwnedFd, Errno>,
    peer: SocketAddr,
}

impl PortableStream {
    pub(crate) fn bind(self) -> Stream {
        Stream::new(self.socket.map(Socket::adopt), self.peer)
    }
}

pub(crate) fn pair() -> io::Result<[PortableStream; 2]> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (one, other) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    Ok([one, other].map(|socket| PortableStream {
        socket: Ok(socket),
        peer: (Ipv4Addr::LOCALHOST, 0).into(),
    }))
}

/// On a thread of its own, since a slow name server must not hold up the shard's file work.
pub(crate) async fn resolve(host_and_port: &str) -> io::Result<Vec<SocketAddr>> {
    let name = host_and_port.to_owned();
    let (result, addresses) = Task::channel();
    std::thread::Builder::new()
        .name("resolver".into())
        .spawn(move || {
            let _ = result.send(name.to_socket_addrs().map(Iterator::collect));
        })?;
    addresses.await
}
