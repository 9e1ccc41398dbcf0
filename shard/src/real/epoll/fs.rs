//! Direct-I/O files, whose every call is made by a worker.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::FallocateFlags;
use rustix::io::{pread, pwrite, retry_on_intr};

use super::Driver;
use super::workers::Kind;
use crate::Buffer;
use crate::fs::{Access, BLOCK_BYTES};
use crate::real::fs::with_path;
use crate::task::Task;

/// Memory that starts on a block boundary.
pub struct Aligned {
    buffer: Buffer,
    range: Range<usize>,
}

impl Aligned {
    pub(in crate::real) fn new(driver: &Driver, len: usize) -> Aligned {
        let mut buffer = driver.io_memory.take(len + BLOCK_BYTES);
        let start = buffer.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        buffer.mark_filled(start + len);
        let range = start..start + len;
        Aligned { buffer, range }
    }

    pub fn truncate(&mut self, len: usize) {
        self.range.end = self.range.start + len.min(self.range.len());
    }
}

impl Deref for Aligned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[self.range.clone()]
    }
}

impl DerefMut for Aligned {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[self.range.clone()]
    }
}

pub struct File {
    /// Each call holds a clone, so that its descriptor cannot come to mean another file. `None`
    /// once it is being closed.
    file: Option<Arc<std::fs::File>>,
    driver: Driver,
}

impl File {
    pub(in crate::real) async fn open(
        driver: &Driver,
        path: &Path,
        access: Access,
    ) -> io::Result<File> {
        let mut options = access.options();
        options.custom_flags(libc::O_DIRECT | access.sync_flag());
        let file = with_path(path, move |path| options.open(path)).await?;
        Ok(File {
            file: Some(Arc::new(file)),
            driver: driver.clone(),
        })
    }

    pub async fn write_at(&self, bytes: Aligned, position: u64) -> io::Result<usize> {
        let write = move |file: &std::fs::File| retry_on_intr(|| pwrite(file, &bytes, position));
        self.call(Kind::Write, write).await
    }

    pub async fn read_at(&self, position: u64, len: usize) -> io::Result<Aligned> {
        let mut bytes = Aligned::new(&self.driver, len);
        let read = move |file: &std::fs::File| {
            let len = retry_on_intr(|| pread(file, &mut *bytes, position))?;
            bytes.truncate(len);
            Ok(bytes)
        };
        self.call(Kind::Read, read).await
    }

    pub async fn sync(&self) -> io::Result<()> {
        let sync = |file: &std::fs::File| retry_on_intr(|| rustix::fs::fdatasync(file));
        self.call(Kind::Write, sync).await
    }

    pub async fn allocate(&self, len: u64) -> io::Result<()> {
        let allocate = move |file: &std::fs::File| {
            retry_on_intr(|| rustix::fs::fallocate(file, FallocateFlags::empty(), 0, len))
        };
        self.call(Kind::Write, allocate).await
    }

    pub async fn close(mut self) -> io::Result<()> {
        self.release().await
    }

    fn file(&self) -> &Arc<std::fs::File> {
        self.file.as_ref().expect("closing consumes the file")
    }

    fn call<T: Send + 'static>(
        &self,
        kind: Kind,
        call: impl FnOnce(&std::fs::File) -> rustix::io::Result<T> + Send + 'static,
    ) -> Task<io::Result<T>> {
        let file = self.file().clone();
        self.driver.workers.call(kind, move || Ok(call(&file)?))
    }

    /// Closing a file that has been removed frees its blocks, which can take long.
    fn release(&mut self) -> Task<io::Result<()>> {
        let file = self.file.take();
        self.driver.blocking(move || {
            drop(file);
            Ok(())
        })
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file().as_fd()
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if self.file.is_some() {
            drop(self.release());
        }
    }
}
