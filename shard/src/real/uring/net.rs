//! Sockets on glommio, which is used only to wait until they are ready.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::{AsyncRead, AsyncWrite};
use glommio::net::{TcpStream, UdpSocket};

use super::os_error;
use super::system::{adopt, adopt_udp, descriptor};
use crate::real::net::send;

pub struct Stream(TcpStream);

impl Stream {
    pub fn adopt(socket: OwnedFd) -> Stream {
        Stream(adopt(socket))
    }

    pub async fn connect(address: SocketAddr) -> io::Result<Stream> {
        let connected = TcpStream::connect(address).await;
        connected.map(Stream).map_err(os_error)
    }

    #[inline]
    pub fn poll_read(&mut self, cx: &mut Context<'_>, into: &mut [u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_read(cx, into)
    }

    /// glommio's vectored write sends only the first slice, so it is used just to wait for room.
    #[inline]
    pub fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match send(self.as_fd(), slices) {
            Poll::Pending => Pin::new(&mut self.0).poll_write(cx, &slices[0]),
            sent => sent,
        }
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        descriptor(&self.0)
    }
}

pub struct Datagrams(UdpSocket);

impl Datagrams {
    pub fn adopt(socket: OwnedFd) -> Datagrams {
        Datagrams(adopt_udp(socket))
    }

    /// glommio has no bare wait for readiness, but a peek leaves the datagram in place.
    pub async fn readable(&self) -> io::Result<()> {
        self.0.peek_from(&mut [0]).await.map(drop).map_err(os_error)
    }
}
