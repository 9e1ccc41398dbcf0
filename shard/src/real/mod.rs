//! Real shards. One scheduler, and one set of files and sockets, lie over either way to wait for
//! I/O: [`uring`] or [`epoll`].

mod choice;
mod core;
mod epoll;
pub(crate) mod fs;
pub(crate) mod net;
mod scheduler;
mod start;
pub(crate) mod udp;
mod uring;
mod vigil;
mod watchdog;

pub(crate) use self::core::Core;
pub use choice::Io;
pub(crate) use scheduler::Queue;
pub(crate) use start::Threads;
pub use start::{StartError, allowed_cpus, block_on};

/// A resource of one [`Io`] or the other.
pub(crate) enum ByIo<U, E> {
    Uring(U),
    Epoll(E),
}

/// Evaluates one expression on whichever side of a [`ByIo`] is present.
macro_rules! by_io {
    ($value:expr, $inner:ident => $body:expr) => {
        match $value {
            $crate::real::ByIo::Uring($inner) => $body,
            $crate::real::ByIo::Epoll($inner) => $body,
        }
    };
}
pub(crate) use by_io;
