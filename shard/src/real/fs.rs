//! Real files and directories. Calls on names can only block, and go to the shard's helper thread.

use std::fs::{self, TryLockError};
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::core::Core;
use super::{ByIo, by_io, epoll, uring};
use crate::fs::{Access, Space, Writes};
use crate::task::Task;

/// Makes a blocking call on the shard's one helper thread, after those asked for earlier. The
/// executor does not end before it does.
fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Task<io::Result<T>> {
    match &Core::current().driver {
        ByIo::Uring(_) => uring::blocking(call),
        ByIo::Epoll(driver) => driver.blocking(call),
    }
}

pub(super) async fn with_path<T: Send + 'static>(
    path: &Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let path = path.to_owned();
    blocking(move || call(&path)).await
}

fn sync_now(dir: &Path) -> io::Result<()> {
    fs::File::open(dir)?.sync_all()
}

/// As [`create_dir_all`](crate::fs::create_dir_all), for a thread that is no shard. A new directory
/// can vanish in a power cut, with all that is in it, until its parent is synced.
pub fn create_dir_all_blocking(dir: &Path) -> io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let missing = dir
        .ancestors()
        .take_while(|ancestor| !ancestor.exists())
        .count();
    fs::create_dir_all(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(sync_now)
}

pub(crate) async fn create_dir_all(dir: &Path) -> io::Result<()> {
    with_path(dir, create_dir_all_blocking).await
}

pub(crate) async fn list(dir: &Path) -> io::Result<Vec<String>> {
    with_path(dir, |dir| {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let mut names = fs::read_dir(dir)?
            .map(|entry| entry.map(name))
            .collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    })
    .await
}

pub(crate) async fn remove(path: &Path) -> io::Result<()> {
    with_path(path, |path| fs::remove_file(path)).await
}

pub(crate) async fn rename(from: &Path, to: &Path) -> io::Result<()> {
    let to = to.to_owned();
    with_path(from, |from| fs::rename(from, to)).await
}

pub(crate) async fn sync_dir(dir: &Path) -> io::Result<()> {
    with_path(dir, sync_now).await
}

pub(crate) async fn space(dir: &Path) -> io::Result<Space> {
    let stats = with_path(dir, |dir| Ok(rustix::fs::statvfs(dir)?)).await?;
    Ok(Space {
        total: stats.f_blocks * stats.f_frsize,
        available: stats.f_bavail * stats.f_frsize,
    })
}

/// Whether a real directory is on tmpfs or ramfs, where nothing is durable. It blocks.
pub fn is_in_memory(dir: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    let kind = rustix::fs::statfs(dir).map(|stats| stats.f_type as u32);
    matches!(kind, Ok(TMPFS | RAMFS))
}

/// On tmpfs glommio silently does without direct I/O.
pub(crate) async fn check_direct_io(dir: &Path) -> io::Result<()> {
    with_path(dir, |dir| {
        let refuse = |kind, problem: &str| {
            let advice = "choose a writable directory on a local disk (ext4 or XFS)";
            Err(io::Error::new(
                kind,
                format!("{} {problem}: {advice}", dir.display()),
            ))
        };
        if is_in_memory(dir) {
            return refuse(
                io::ErrorKind::Unsupported,
                "is in memory (tmpfs), where nothing is durable",
            );
        }
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::DIRECT | OFlags::CLOEXEC;
        match rustix::fs::open(dir, flags, Mode::RUSR | Mode::WUSR) {
            // Without unnamed files or free space there is no telling; opening a real file will.
            Ok(_) | Err(Errno::OPNOTSUPP | Errno::NOSPC | Errno::DQUOT) => Ok(()),
            Err(Errno::INVAL) => refuse(io::ErrorKind::Unsupported, "does not support direct I/O"),
            Err(errno) => refuse(errno.kind(), &format!("cannot be written ({errno})")),
        }
    })
    .await
}

pub(crate) fn lock(dir: &Path) -> io::Result<fs::File> {
    let held = fs::File::open(dir)?;
    match held.try_lock() {
        Ok(()) => Ok(held),
        Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

pub(crate) struct WriteBytes(ByIo<uring::fs::WriteBytes, epoll::fs::Aligned>);

impl WriteBytes {
    pub(crate) fn new(len: usize) -> WriteBytes {
        WriteBytes(match &Core::current().driver {
            ByIo::Uring(_) => ByIo::Uring(uring::fs::WriteBytes::new(len)),
            ByIo::Epoll(driver) => ByIo::Epoll(epoll::fs::Aligned::new(driver, len)),
        })
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        by_io!(&mut self.0, bytes => bytes.truncate(len))
    }
}

impl AsRef<[u8]> for WriteBytes {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        by_io!(&self.0, bytes => bytes)
    }
}

impl AsMut<[u8]> for WriteBytes {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        by_io!(&mut self.0, bytes => bytes)
    }
}

pub(crate) struct ReadBytes(ByIo<uring::fs::ReadBytes, epoll::fs::Aligned>);

impl Deref for ReadBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        by_io!(&self.0, bytes => bytes)
    }
}

pub(crate) struct File(ByIo<uring::fs::File, epoll::fs::File>);

impl File {
    pub(crate) async fn open(path: &Path, access: Access) -> io::Result<File> {
        Ok(File(match &Core::current().driver {
            ByIo::Uring(driver) => ByIo::Uring(uring::fs::File::open(driver, path, access).await?),
            ByIo::Epoll(driver) => ByIo::Epoll(epoll::fs::File::open(driver, path, access).await?),
        }))
    }

    pub(crate) async fn write_at(&self, bytes: WriteBytes, position: u64) -> io::Result<()> {
        let len = bytes.as_ref().len();
        Core::current().vigil.note_write(len);
        let written = match (&self.0, bytes.0) {
            (ByIo::Uring(file), ByIo::Uring(bytes)) => file.write_at(bytes, position).await?,
            (ByIo::Epoll(file), ByIo::Epoll(bytes)) => file.write_at(bytes, position).await?,
            _ => unreachable!("files and buffers stay on the thread that made them"),
        };
        match written == len {
            true => Ok(()),
            // A direct write to a file stops short only at a limit on space.
            false => Err(Errno::NOSPC.into()),
        }
    }

    pub(crate) async fn read_at(&self, position: u64, len: usize) -> io::Result<ReadBytes> {
        Ok(ReadBytes(match &self.0 {
            ByIo::Uring(file) => ByIo::Uring(file.read_at(position, len).await?),
            ByIo::Epoll(file) => ByIo::Epoll(file.read_at(position, len).await?),
        }))
    }

    pub(crate) async fn sync(&self) -> io::Result<()> {
        by_io!(&self.0, file => file.sync().await)
    }

    pub(crate) async fn allocate(&self, len: u64) -> io::Result<()> {
        match len {
            0 => Ok(()),
            _ => by_io!(&self.0, file => file.allocate(len).await),
        }
    }

    pub(crate) async fn truncate(&self, len: u64) -> io::Result<()> {
        let file = fs::File::from(self.descriptor().try_clone_to_owned()?);
        blocking(move || file.set_len(len)).await
    }

    /// glommio would look the size up by path, which may since have been renamed.
    pub(crate) fn len(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstat(self.descriptor())?.st_size as u64)
    }

    pub(crate) async fn close(self) -> io::Result<()> {
        by_io!(self.0, file => file.close().await)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        by_io!(&self.0, file => file.as_fd())
    }
}

impl Access {
    pub(super) fn options(self) -> fs::OpenOptions {
        let create = matches!(self, Access::Create(_));
        let mut options = fs::OpenOptions::new();
        options.read(true).write(self != Access::Read);
        options.create(create).truncate(create);
        options
    }

    /// What makes a write durable by the time that it completes, if that is wanted.
    pub(super) fn sync_flag(self) -> libc::c_int {
        match self {
            Access::Create(Writes::Synced) | Access::Write(Writes::Synced) => libc::O_DSYNC,
            _ => 0,
        }
    }
}
