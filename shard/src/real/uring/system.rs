//! The few calls into the C library that have no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

/// Makes each of io_uring's three calls, since a filter may deny just one, on a ring that is then
/// closed. A kernel that is too old for glommio cannot list its operations, and says `EINVAL`.
pub(super) fn probe_io_uring() -> io::Result<()> {
    const REGISTER_PROBE: libc::c_long = 8;
    const NONE: libc::c_long = 0;
    let checked = |result: libc::c_long| match result {
        0.. => Ok(result),
        _ => Err(io::Error::last_os_error()),
    };
    let (mut parameters, mut no_operations) = ([0u64; 15], [0u64; 2]);
    let (parameters, list) = (parameters.as_mut_ptr(), no_operations.as_mut_ptr());
    // SAFETY: the kernel reads and writes only those 120 bytes, which outlive the call.
    let ring = checked(unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, parameters) })?;
    // SAFETY: the descriptor is new, and nothing else knows of it.
    let _closes = unsafe { OwnedFd::from_raw_fd(ring as i32) };
    // SAFETY: a list with room for no operation is its header of 16 bytes, which outlives the call.
    checked(unsafe {
        libc::syscall(
            libc::SYS_io_uring_register,
            ring,
            REGISTER_PROBE,
            list,
            NONE,
        )
    })?;
    // SAFETY: it submits nothing, waits for nothing and is given no memory.
    checked(unsafe {
        libc::syscall(libc::SYS_io_uring_enter, ring, NONE, NONE, NONE, NONE, NONE)
    })?;
    Ok(())
}

/// Gives a socket to the current executor.
pub(super) fn adopt(socket: OwnedFd) -> glommio::net::TcpStream {
    // SAFETY: the descriptor is open, and its ownership moves into the stream.
    unsafe { glommio::net::TcpStream::from_raw_fd(socket.into_raw_fd()) }
}

pub(super) fn adopt_udp(socket: OwnedFd) -> glommio::net::UdpSocket {
    // SAFETY: the descriptor is open, and its ownership moves into the socket.
    unsafe { glommio::net::UdpSocket::from_raw_fd(socket.into_raw_fd()) }
}

/// glommio's types predate `AsFd`.
pub(super) fn descriptor(owner: &impl AsRawFd) -> BorrowedFd<'_> {
    // SAFETY: this is called on glommio's files and streams, which keep their descriptor open for
    // as long as they can be borrowed.
    unsafe { BorrowedFd::borrow_raw(owner.as_raw_fd()) }
}
