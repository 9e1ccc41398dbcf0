//! Directories and direct-I/O files.
//!
//! Nothing is durable until it is synced: a file's bytes and size by [`File::sync`] or a
//! [`Writes::Synced`] write, and its name by [`sync_dir`].

use std::cell::RefCell;
use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::backend::{Either, either, simulation};
pub use crate::real::fs::{create_dir_all_blocking, is_in_memory};
use crate::{real, sim};

/// Writes start and end on multiples of this, which suits both 512-byte and 4 KiB sectors.
pub const BLOCK_BYTES: usize = 4096;

/// Calls the function of this name on the current back end.
macro_rules! on_disk {
    ($function:ident($($argument:expr),*)) => {
        match simulation() {
            None => real::fs::$function($($argument),*).await,
            Some(world) => world.disk().$function($($argument),*).await,
        }
    };
}

/// Creates a directory and its missing parents, durably.
pub async fn create_dir_all(dir: impl AsRef<Path>) -> io::Result<()> {
    on_disk!(create_dir_all(dir.as_ref()))
}

/// The names in a directory, sorted.
pub async fn list(dir: impl AsRef<Path>) -> io::Result<Vec<String>> {
    on_disk!(list(dir.as_ref()))
}

/// Removes a file. Its space comes back once it is also closed everywhere.
pub async fn remove(path: impl AsRef<Path>) -> io::Result<()> {
    on_disk!(remove(path.as_ref()))
}

/// Renames a file, atomically replacing any at `to`.
pub async fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    on_disk!(rename(from.as_ref(), to.as_ref()))
}

/// Makes the creations, removals and renames in a directory durable.
pub async fn sync_dir(dir: impl AsRef<Path>) -> io::Result<()> {
    on_disk!(sync_dir(dir.as_ref()))
}

/// The size of a file system and what an ordinary user may still fill, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space {
    pub total: u64,
    pub available: u64,
}

pub async fn space(dir: impl AsRef<Path>) -> io::Result<Space> {
    on_disk!(space(dir.as_ref()))
}

/// Checks that an existing directory can hold durable direct-I/O files. The error is one line
/// that says what to do. A full disk passes.
pub async fn check_direct_io(dir: impl AsRef<Path>) -> io::Result<()> {
    match simulation() {
        None => real::fs::check_direct_io(dir.as_ref()).await,
        Some(_) => Ok(()),
    }
}

/// Exclusive use of a directory, until this is dropped or the process ends.
pub struct DirLock {
    _held: Either<std::fs::File, sim::fs::DirLock>,
}

impl DirLock {
    /// Locks an existing directory, writing nothing. The error is one line that says what to do.
    pub fn acquire(dir: impl AsRef<Path>) -> io::Result<DirLock> {
        let dir = dir.as_ref();
        let held = match simulation() {
            None => real::fs::lock(dir).map(Either::Real),
            Some(world) => sim::fs::DirLock::acquire(&world, dir).map(Either::Simulated),
        };
        let dir = dir.display();
        held.map(|_held| DirLock { _held }).map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::WouldBlock => format!(
                    "{dir} is locked by another running server: stop that one, or choose another \
                     directory with --data-dir"
                ),
                _ => format!("cannot lock {dir}: {error}; check that it exists and is readable"),
            };
            io::Error::new(error.kind(), advice)
        })
    }
}

/// When a completed write is durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    /// At once (`O_DSYNC`).
    Synced,
    /// After a [`File::sync`] that began after it completed.
    Unsynced,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Create(Writes),
    Write(Writes),
    Read,
}

type Handle = Either<real::fs::File, sim::fs::File>;

/// A file that bypasses the page cache. Many operations may be in flight, and they complete in
/// any order. One whose future is dropped may still take effect.
#[derive(Clone)]
pub struct File(Rc<OpenFile>);

struct OpenFile {
    path: PathBuf,
    /// Each operation holds a clone, so closing never pulls the descriptor from under one.
    handle: RefCell<Option<Rc<Handle>>>,
}

impl File {
    /// Creates an empty file for reading and writing, emptying any that is there.
    pub async fn create(path: impl AsRef<Path>, writes: Writes) -> io::Result<File> {
        File::with_access(path.as_ref(), Access::Create(writes)).await
    }

    /// Opens an existing file for reading and writing.
    pub async fn open(path: impl AsRef<Path>, writes: Writes) -> io::Result<File> {
        File::with_access(path.as_ref(), Access::Write(writes)).await
    }

    pub async fn open_read(path: impl AsRef<Path>) -> io::Result<File> {
        File::with_access(path.as_ref(), Access::Read).await
    }

    async fn with_access(path: &Path, access: Access) -> io::Result<File> {
        let handle = match simulation() {
            None => Either::Real(real::fs::File::open(path, access).await?),
            Some(world) => Either::Simulated(sim::fs::File::open(&world, path, access).await?),
        };
        let handle = RefCell::new(Some(Rc::new(handle)));
        Ok(File(Rc::new(OpenFile {
            path: path.to_owned(),
            handle,
        })))
    }

    /// The path it was opened under.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    fn handle(&self) -> io::Result<Rc<Handle>> {
        self.0
            .handle
            .borrow()
            .clone()
            .ok_or_else(|| rustix::io::Errno::BADF.into())
    }

    /// Writes the whole buffer. After an error, any part of it may have been written.
    pub async fn write_at(&self, buffer: IoBuffer, position: u64) -> io::Result<()> {
        if !position.is_multiple_of(BLOCK_BYTES as u64) || !buffer.len().is_multiple_of(BLOCK_BYTES)
        {
            let problem = format!(
                "a write of {} bytes at {position} is not aligned",
                buffer.len()
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        match (&*self.handle()?, buffer.0) {
            (Either::Real(file), Either::Real(bytes)) => file.write_at(bytes, position).await,
            (Either::Simulated(file), Either::Simulated(bytes)) => {
                file.write_at(&bytes, position).await
            }
            _ => unreachable!("files and buffers stay on the thread that made them"),
        }
    }

    /// Reads `len` bytes, or fewer at the end of the file. The disk is asked for whole blocks.
    pub async fn read_at(&self, position: u64, len: usize) -> io::Result<ReadBuffer> {
        let lead = (position % BLOCK_BYTES as u64) as usize;
        let (start, span) = (
            position - lead as u64,
            (lead + len).max(1).next_multiple_of(BLOCK_BYTES),
        );
        let blocks = match &*self.handle()? {
            Either::Real(file) => Either::Real(file.read_at(start, span).await?),
            Either::Simulated(file) => Either::Simulated(file.read_at(start, span).await?),
        };
        let read = either!(&blocks, bytes => bytes.len());
        Ok(ReadBuffer {
            blocks,
            wanted: lead.min(read)..(lead + len).min(read),
        })
    }

    /// Makes the size, and every write that has completed, durable. After an error they may be
    /// lost, and a later success says nothing about them.
    pub async fn sync(&self) -> io::Result<()> {
        either!(&*self.handle()?, file => file.sync().await)
    }

    /// Reserves disk space for the first `len` bytes and grows the file to that size, with zeros.
    /// After an error the file may have grown part of the way.
    pub async fn allocate(&self, len: u64) -> io::Result<()> {
        either!(&*self.handle()?, file => file.allocate(len).await)
    }

    pub async fn truncate(&self, len: u64) -> io::Result<()> {
        either!(&*self.handle()?, file => file.truncate(len).await)
    }

    #[allow(clippy::len_without_is_empty)]
    pub async fn len(&self) -> io::Result<u64> {
        either!(&*self.handle()?, file => file.len())
    }

    /// Closes the file for all its clones, without syncing it. Dropping the last clone does too.
    pub async fn close(&self) -> io::Result<()> {
        match self.0.handle.take().and_then(Rc::into_inner) {
            Some(Either::Real(file)) => file.close().await,
            Some(Either::Simulated(_)) | None => Ok(()),
        }
    }
}

/// Aligned memory for one write.
pub struct IoBuffer(Either<real::fs::WriteBytes, Vec<u8>>);

impl IoBuffer {
    /// The contents are unspecified, and may be another write's: set every byte that is written.
    pub fn new(len: usize) -> IoBuffer {
        IoBuffer(match simulation() {
            None => Either::Real(real::fs::WriteBytes::new(len)),
            // Not zeros, so that code which counts on them fails in simulation too.
            Some(_) => Either::Simulated(vec![0xA5; len]),
        })
    }

    pub fn truncate(&mut self, len: usize) {
        either!(&mut self.0, bytes => bytes.truncate(len))
    }
}

impl Deref for IoBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        either!(&self.0, bytes => bytes.as_ref())
    }
}

impl DerefMut for IoBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        either!(&mut self.0, bytes => bytes.as_mut())
    }
}

/// The result of a read, in the memory the disk wrote it to. Drop it soon: it comes from the
/// shard's small pool of I/O memory.
pub struct ReadBuffer {
    blocks: Either<real::fs::ReadBytes, Vec<u8>>,
    wanted: Range<usize>,
}

impl Deref for ReadBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        either!(&self.blocks, bytes => &bytes[self.wanted.clone()])
    }
}
