//! Files on glommio. Reads, writes and syncs go through the ring.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use glommio::io::{DmaBuffer, DmaFile, OpenOptions};

use super::system::descriptor;
use super::{Driver, os_error};
use crate::fs::Access;
use crate::real::fs::with_path;

pub type ReadBytes = glommio::io::ReadResult;

pub struct WriteBytes(DmaBuffer);

impl WriteBytes {
    pub fn new(len: usize) -> WriteBytes {
        // glommio cannot allocate an empty buffer.
        let mut buffer = glommio::allocate_dma_buffer(len.max(1));
        buffer.trim_to_size(len);
        WriteBytes(buffer)
    }

    pub fn truncate(&mut self, len: usize) {
        self.0.trim_to_size(len.min(self.0.len()));
    }
}

impl Deref for WriteBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

impl DerefMut for WriteBytes {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.as_bytes_mut()
    }
}

pub struct File(DmaFile);

impl File {
    pub(in crate::real) async fn open(
        driver: &Driver,
        path: &Path,
        access: Access,
    ) -> io::Result<File> {
        let (_held, device, stable_path) = with_path(path, move |path| hold(path, access)).await?;
        avoid_polled_ring(driver, device, &stable_path).await;
        let mut options = OpenOptions::new();
        options.read(true).write(access != Access::Read);
        options.custom_flags(access.sync_flag());
        options
            .dma_open(stable_path)
            .await
            .map(File)
            .map_err(os_error)
    }

    pub async fn write_at(&self, bytes: WriteBytes, position: u64) -> io::Result<usize> {
        self.0.write_at(bytes.0, position).await.map_err(os_error)
    }

    pub async fn read_at(&self, position: u64, len: usize) -> io::Result<ReadBytes> {
        self.0
            .read_at_aligned(position, len)
            .await
            .map_err(os_error)
    }

    pub async fn sync(&self) -> io::Result<()> {
        self.0.fdatasync().await.map_err(os_error)
    }

    pub async fn allocate(&self, len: u64) -> io::Result<()> {
        self.0.pre_allocate(len, false).await.map_err(os_error)
    }

    pub async fn close(self) -> io::Result<()> {
        self.0.close().await.map_err(os_error)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        descriptor(&self.0)
    }
}

/// Opens a file the ordinary way, and gives its device and a path that names it for as long as it
/// is held. glommio panics if the path it is opening is removed halfway through.
fn hold(path: &Path, access: Access) -> io::Result<(fs::File, u64, PathBuf)> {
    let held = access.options().open(path)?;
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
async fn avoid_polled_ring(driver: &Driver, device: u64, path: &Path) {
    if driver.known_devices.borrow().contains(&device) {
        return;
    }
    // This fails for a tool that may only read; glommio then judges by the file that it reads.
    if OpenOptions::new().write(true).dma_open(path).await.is_ok() {
        driver.known_devices.borrow_mut().push(device);
    }
}
