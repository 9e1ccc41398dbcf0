//! Sockets that wait on the reactor.

use std::cell::{Cell, RefMut};
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, sockopt};

use super::Driver;
use super::reactor::{Reactor, Waiters};
use crate::real::net::{open_socket, send};

pub struct Socket {
    socket: OwnedFd,
    reactor: Rc<Reactor>,
    /// It is registered by its first wait, which has a caller to tell of an error.
    key: Cell<Option<usize>>,
}

impl Socket {
    pub(in crate::real) fn adopt(driver: &Driver, socket: OwnedFd) -> Socket {
        Socket {
            socket,
            reactor: driver.reactor.clone(),
            key: Cell::new(None),
        }
    }

    pub(in crate::real) async fn connect(
        driver: &Driver,
        address: SocketAddr,
    ) -> io::Result<Socket> {
        let socket = Socket::adopt(driver, open_socket(address)?);
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => {}
            Err(errno) => return Err(errno.into()),
        }
        poll_fn(|cx| match net::getpeername(&socket) {
            Err(Errno::NOTCONN) => {
                sockopt::socket_error(&socket)??;
                socket.wait_to_write(cx)
            }
            connected => Poll::Ready(connected.map(drop).map_err(io::Error::from)),
        })
        .await?;
        Ok(socket)
    }

    pub fn poll_read(&self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut waiters = ready!(self.poll_readable(cx))?;
            // A short read does not show that nothing is left: it also stops at urgent data.
            match net::recv(&self.socket, &mut *into, RecvFlags::DONTWAIT) {
                Err(Errno::AGAIN) => waiters.is_readable = false,
                received => return Poll::Ready(Ok(received?.0)),
            }
        }
    }

    /// For a caller that reads by another descriptor, and has found nothing there.
    pub async fn readable(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_readable(cx)).await?.is_readable = false;
        Ok(())
    }

    pub fn poll_write(
        &self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match send(self.as_fd(), slices) {
            Poll::Pending => self.wait_to_write(cx),
            sent => sent,
        }
    }

    fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<RefMut<'_, Waiters>>> {
        let mut waiters = self.waiters()?;
        if waiters.is_readable {
            return Poll::Ready(Ok(waiters));
        }
        waiters.reader = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Events are handled on this thread, so none can come between a failed try and this.
    fn wait_to_write<T>(&self, cx: &mut Context<'_>) -> Poll<io::Result<T>> {
        self.waiters()?.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    fn waiters(&self) -> io::Result<RefMut<'_, Waiters>> {
        let key = match self.key.get() {
            Some(key) => key,
            None => self.reactor.register(self.as_fd())?,
        };
        self.key.set(Some(key));
        Ok(self.reactor.waiters(key))
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Some(key) = self.key.get() {
            self.reactor.deregister(self.as_fd(), key);
        }
    }
}
