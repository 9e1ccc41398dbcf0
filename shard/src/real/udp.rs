//! UDP sockets, for which the executor only waits until a datagram has come.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures::future::{Either, select};
use futures::task::AtomicWaker;
use rustix::net::sockopt;

use super::core::Core;
use super::{ByIo, by_io, epoll, uring};
use crate::backend::simulation;
use crate::mailbox::{self, Receiver, Sender};
use crate::sync::{Stop, lock};

/// Room for what arrives during a few milliseconds of other work. The kernel lowers it to
/// `net.core.rmem_max` and `wmem_max`.
const KERNEL_BUFFER_BYTES: usize = 4 << 20;

/// A non-blocking UDP socket. Its user makes the system calls, on [its descriptor](AsFd), since
/// batching and offloads are a protocol's own business.
///
/// It may be bound on any thread, and belongs to the shard that first waits on it. The simulator
/// has none.
pub struct UdpSocket {
    socket: std::net::UdpSocket,
    address: SocketAddr,
    reader: Arc<AtomicWaker>,
    waits: Sender<()>,
    closed: Stop,
    unstarted: Mutex<Option<Watcher>>,
}

impl UdpSocket {
    /// Fails with `AddrInUse` if anything is bound there already.
    pub fn bind(address: SocketAddr) -> io::Result<UdpSocket> {
        if simulation().is_some() {
            let message = "the simulated network has no UDP";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let socket = std::net::UdpSocket::bind(address)?;
        socket.set_nonblocking(true)?;
        sockopt::set_socket_recv_buffer_size(&socket, KERNEL_BUFFER_BYTES)?;
        sockopt::set_socket_send_buffer_size(&socket, KERNEL_BUFFER_BYTES)?;
        let (waits, requests) = mailbox::channel(1);
        let watcher = Watcher {
            socket: socket.try_clone()?.into(),
            requests,
            reader: Arc::default(),
            closed: Stop::new(),
        };
        Ok(UdpSocket {
            address: socket.local_addr()?,
            socket,
            reader: watcher.reader.clone(),
            waits,
            closed: watcher.closed.clone(),
            unstarted: Mutex::new(Some(watcher)),
        })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Calls `receive`, and if that would block, wakes the task when it is worth calling again.
    /// One task may wait at a time.
    pub fn poll_receive<T>(
        &self,
        cx: &mut Context<'_>,
        receive: impl FnOnce() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        match receive() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                if let Some(watcher) = lock(&self.unstarted).take() {
                    crate::spawn(watcher.run());
                }
                self.reader.register(cx.waker());
                // If the mailbox is full, the request is already made.
                let _ = self.waits.try_send(());
                Poll::Pending
            }
            received => Poll::Ready(received),
        }
    }
}

impl AsFd for UdpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for UdpSocket {
    fn drop(&mut self) {
        self.closed.stop();
    }
}

/// The task that holds the executor's side of a socket, which cannot be shared between threads.
struct Watcher {
    socket: OwnedFd,
    requests: Receiver<()>,
    reader: Arc<AtomicWaker>,
    closed: Stop,
}

impl Watcher {
    async fn run(mut self) {
        let socket = match &Core::current().driver {
            ByIo::Uring(_) => ByIo::Uring(uring::net::Datagrams::adopt(self.socket)),
            ByIo::Epoll(driver) => ByIo::Epoll(epoll::net::Socket::adopt(driver, self.socket)),
        };
        let mut closed = self.closed.wait();
        while self.requests.recv().await.is_some() {
            let readable = pin!(async { by_io!(&socket, socket => socket.readable().await) });
            match select(&mut closed, readable).await {
                Either::Left(_) => return,
                Either::Right((Ok(()), _)) => {}
                // The reader meets the error for itself, unless it was the wait's alone.
                Either::Right((Err(_), _)) => crate::yield_now().await,
            }
            self.reader.wake();
        }
    }
}
