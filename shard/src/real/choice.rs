//! The two ways for a real shard to wait for I/O, and which of them this process uses.

use std::fmt;
use std::str::FromStr;
use std::sync::Mutex;

use crate::sync::lock;

/// Both open files with the same flags and make the same syncs, so they are equally durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Io {
    /// io_uring, through glommio.
    Uring,
    /// Sockets on epoll, and files on threads. It is slower, and needs nothing that containers deny.
    Epoll,
}

static CHOSEN: Mutex<Io> = Mutex::new(Io::Uring);

impl Io {
    pub const ALL: [Io; 2] = [Io::Uring, Io::Epoll];

    /// Has every later [`Shards::start`](crate::Shards::start) and [`block_on`](crate::block_on)
    /// use this. It holds for the whole process, since a filter may kill that for one thread's call.
    pub fn choose(self) {
        *lock(&CHOSEN) = self;
    }

    /// `Uring`, until another is chosen.
    pub fn chosen() -> Io {
        *lock(&CHOSEN)
    }

    fn name(self) -> &'static str {
        match self {
            Io::Uring => "uring",
            Io::Epoll => "epoll",
        }
    }
}

impl fmt::Display for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Io {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Io, Self::Err> {
        let found = Io::ALL.into_iter().find(|io| io.name() == name);
        found.ok_or("expected uring or epoll")
    }
}
