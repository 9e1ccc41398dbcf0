//! Files on glommio. Reads, writes and syncs go through the ring, and calls that can only block go
//! to the shard's helper thread.

use std::fs::{self, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use glommio::io::{DmaBuffer, DmaFile, OpenOptions};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::core::{Core, blocking};
use super::os_error;
use super::system::descriptor;
use crate::fs::{Access, Space, Writes};

pub(crate) type ReadBytes = glommio::io::ReadResult;

async fn with_path<T: Send + 'static>(
    path: &Path,
    call: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let path = path.to_owned();
    blocking(move || call(&path)).await
}

fn sync_now(dir: &Path) -> io::Result<()> {
    fs::File::open(dir)?.sync_all()
}

pub(crate) async fn create_dir_all(dir: &Path) -> io::Result<()> {
    with_path(dir, |dir| {
        let dir = std::path::absolute(dir)?;
        let missing = dir
            .ancestors()
            .take_while(|ancestor| !ancestor.exists())
            .count();
        fs::create_dir_all(&dir)?;
        dir.ancestors().skip(1).take(missing).try_for_each(sync_now)
    })
    .await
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

/// On tmpfs glommio silently does without direct I/O, and nothing there is durable.
pub(crate) async fn check_direct_io(dir: &Path) -> io::Result<()> {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    with_path(dir, |dir| {
        let refuse = |kind, problem: &str| {
            let advice =
                "choose a writable directory on a local disk (ext4 or XFS) with --data-dir";
            Err(io::Error::new(
                kind,
                format!("{} {problem}: {advice}", dir.display()),
            ))
        };
        let kind = rustix::fs::statfs(dir).map(|stats| stats.f_type as u32);
        if matches!(kind, Ok(TMPFS | RAMFS)) {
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

pub(crate) struct WriteBytes(DmaBuffer);

impl WriteBytes {
    pub(crate) fn new(len: usize) -> WriteBytes {
        // glommio cannot allocate an empty buffer.
        let mut buffer = glommio::allocate_dma_buffer(len.max(1));
        buffer.trim_to_size(len);
        WriteBytes(buffer)
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        self.0.trim_to_size(len.min(self.0.len()));
    }
}

impl AsRef<[u8]> for WriteBytes {
    fn as_ref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl AsMut<[u8]> for WriteBytes {
    fn as_mut(&mut self) -> &mut [u8] {
        self.0.as_bytes_mut()
    }
}

pub(crate) struct File(DmaFile);

impl File {
    pub(crate) async fn open(path: &Path, access: Access) -> io::Result<File> {
        let (_held, device, stable_path) = with_path(path, move |path| hold(path, access)).await?;
        avoid_polled_ring(device, &stable_path).await;
        let synced = matches!(
            access,
            Access::Create(Writes::Synced) | Access::Write(Writes::Synced)
        );
        let mut options = OpenOptions::new();
        options.read(true).write(access != Access::Read);
        options.custom_flags(if synced { libc::O_DSYNC } else { 0 });
        options
            .dma_open(stable_path)
            .await
            .map(File)
            .map_err(os_error)
    }

    pub(crate) async fn write_at(&self, bytes: WriteBytes, position: u64) -> io::Result<()> {
        let len = bytes.0.len();
        Core::current().vigil.note_write(len);
        match self.0.write_at(bytes.0, position).await.map_err(os_error)? {
            written if written == len => Ok(()),
            // A direct write to a file stops short only at a limit on space.
            _ => Err(Errno::NOSPC.into()),
        }
    }

    pub(crate) async fn read_at(&self, position: u64, len: usize) -> io::Result<ReadBytes> {
        self.0
            .read_at_aligned(position, len)
            .await
            .map_err(os_error)
    }

    pub(crate) async fn sync(&self) -> io::Result<()> {
        self.0.fdatasync().await.map_err(os_error)
    }

    pub(crate) async fn allocate(&self, len: u64) -> io::Result<()> {
        match len {
            0 => Ok(()),
            _ => self.0.pre_allocate(len, false).await.map_err(os_error),
        }
    }

    pub(crate) async fn truncate(&self, len: u64) -> io::Result<()> {
        let file = fs::File::from(descriptor(&self.0).try_clone_to_owned()?);
        blocking(move || file.set_len(len)).await
    }

    /// glommio would look the size up by path, which may since have been renamed.
    pub(crate) fn len(&self) -> io::Result<u64> {
        Ok(rustix::fs::fstat(descriptor(&self.0))?.st_size as u64)
    }

    pub(crate) async fn close(self) -> io::Result<()> {
        self.0.close().await.map_err(os_error)
    }
}

/// Opens a file the ordinary way, and gives its device and a path that names it for as long as it
/// is held. glommio panics if the path it is opening is removed halfway through.
fn hold(path: &Path, access: Access) -> io::Result<(fs::File, u64, PathBuf)> {
    let create = matches!(access, Access::Create(_));
    let mut options = fs::OpenOptions::new();
    options
        .read(true)
        .write(access != Access::Read)
        .create(create)
        .truncate(create);
    let held = options.open(path)?;
    let device = held.metadata()?.dev();
    let by_descriptor = PathBuf::from(format!("/proc/self/fd/{}", held.as_raw_fd()));
    let stable_path = if by_descriptor.exists() {
        by_descriptor
    } else {
        path.to_owned()
    };
    Ok((held, device, stable_path))
}

/// glommio tries one polled read on the first file a thread opens on a device, and uses its polled
/// ring for that device if the read succeeds. Reading an empty or merely allocated file succeeds
/// without reaching the device, and then all real I/O fails unless it has poll queues. A
/// write-only file fails the trial, which leaves every device on the ring that always works.
async fn avoid_polled_ring(device: u64, path: &Path) {
    let core = Core::current();
    if core.known_devices.borrow().contains(&device) {
        return;
    }
    // This fails for a tool that may only read; glommio then judges by the file that it reads.
    if OpenOptions::new().write(true).dma_open(path).await.is_ok() {
        core.known_devices.borrow_mut().push(device);
    }
}
