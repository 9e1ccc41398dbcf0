//! One file behind a page cache, for redb, which blocks and so cannot run on the simulator's disk.
//!
//! A sector is written whole or not at all, which redb relies on for its header.

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::{fmt, io};

use geminga_shard::random;
use redb::{BackendError, StorageBackend};

const SECTOR_BYTES: usize = 512;

const UNPOISONED: &str = "no holder of the lock panics";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFault {
    PowerCut,
    Kill,
    /// The cache keeps what the disk did not get, and no longer means to write it.
    FailedSync,
    /// A write that fails part of the way, or a file that cannot grow.
    FullDisk,
}

#[derive(Default)]
struct Images {
    cached: Vec<u8>,
    durable: Vec<u8>,
    dirty_sectors: Vec<usize>,
    /// The next fault, and how many operations that it applies to come first.
    plan: Option<(FileFault, u64)>,
    /// The process is gone, and its destructors reach nothing.
    dead: bool,
    ignores_syncs: bool,
    openings: u64,
    syncs: u64,
    holds_syncs: bool,
}

impl Images {
    /// Counts an operation that these faults apply to, and returns whether it is to fail.
    fn strikes(&mut self, faults: &[FileFault]) -> bool {
        if let Some((fault, left)) = &mut self.plan
            && faults.contains(fault)
        {
            self.dead |= *left == 0;
            *left = left.saturating_sub(1);
        }
        self.dead
    }

    fn write_back(&mut self, reaches_disk: impl Fn() -> bool) {
        if reaches_disk() {
            self.durable.resize(self.cached.len(), 0);
        }
        let len = self.durable.len().min(self.cached.len());
        for sector in std::mem::take(&mut self.dirty_sectors) {
            let bytes = sector * SECTOR_BYTES..((sector + 1) * SECTOR_BYTES).min(len);
            if !bytes.is_empty() && reaches_disk() {
                self.durable[bytes.clone()].copy_from_slice(&self.cached[bytes]);
            }
        }
    }

    fn write_back_some(&mut self) {
        let percent = [0, 50, 95, 100][random::below(4) as usize];
        self.write_back(|| random::below(100) < percent);
    }
}

/// Clones are the same file. It draws from the simulation's seed.
#[derive(Clone, Default)]
pub struct SimulatedFile(Arc<(Mutex<Images>, Condvar)>);

impl SimulatedFile {
    /// The file as a new process sees it. Whoever had it open before reaches it no more.
    pub fn open(&self) -> impl StorageBackend + use<> {
        let mut images = self.images();
        (images.openings, images.dead) = (images.openings + 1, false);
        Opened(self.clone(), images.openings)
    }

    pub fn bytes(&self) -> u64 {
        self.images().cached.len() as u64
    }

    /// Call it before ending the process, whose destructors would otherwise close the file in good order.
    pub fn kill(&self) {
        self.images().dead = true;
    }

    /// The same, and what was not synced may be lost.
    pub fn cut_power(&self) {
        let mut images = self.images();
        images.dead = true;
        images.write_back_some();
        images.cached = images.durable.clone();
    }

    /// Has a fault strike soon, in the middle of whatever is being done. Every operation fails from
    /// then on: end the process, and pass the fault to [`Self::recover`].
    pub fn plan_fault(&self) -> FileFault {
        use FileFault::{FailedSync, FullDisk, Kill, PowerCut};
        let fault = [PowerCut, PowerCut, Kill, FailedSync, FullDisk][random::below(5) as usize];
        let operations = random::below(if fault == FailedSync { 16 } else { 120 });
        self.images().plan = Some((fault, operations));
        fault
    }

    pub fn fail_next_sync(&self) {
        self.images().plan = Some((FileFault::FailedSync, 0));
    }

    /// How many have begun.
    pub fn syncs(&self) -> u64 {
        self.images().syncs
    }

    /// While they are held, a sync blocks its thread. In a simulation, wait for [`Self::holds_syncs`].
    pub fn hold_syncs(&self, holds: bool) {
        self.images().holds_syncs = holds;
        self.0.1.notify_all();
    }

    pub fn holds_syncs(&self) -> bool {
        self.images().holds_syncs
    }

    pub fn has_failed(&self) -> bool {
        self.images().dead
    }

    /// Leaves the file as the next process finds it after `fault`.
    pub fn recover(&self, fault: FileFault) {
        self.images().plan = None;
        match fault {
            FileFault::PowerCut => self.cut_power(),
            _ => self.kill(),
        }
    }

    /// A bad disk, to show that a test would notice.
    pub fn ignore_syncs(&self) {
        self.images().ignores_syncs = true;
    }

    fn images(&self) -> MutexGuard<'_, Images> {
        self.0.0.lock().expect(UNPOISONED)
    }
}

/// The file, and which opening of it this is.
struct Opened(SimulatedFile, u64);

impl Opened {
    fn images(&self) -> Result<MutexGuard<'_, Images>, BackendError> {
        let images = self.0.images();
        outcome(images.openings != self.1).map(|()| images)
    }
}

impl fmt::Debug for Opened {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a simulated file")
    }
}

fn outcome(failed: bool) -> Result<(), BackendError> {
    match failed {
        true => Err(io::Error::other("an injected fault").into()),
        false => Ok(()),
    }
}

impl StorageBackend for Opened {
    fn len(&self) -> Result<u64, BackendError> {
        Ok(self.images()?.cached.len() as u64)
    }

    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), BackendError> {
        let images = self.images()?;
        let found = images
            .cached
            .get(offset as usize..offset as usize + out.len());
        out.copy_from_slice(found.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
        Ok(())
    }

    fn set_len(&self, len: u64) -> Result<(), BackendError> {
        let mut images = self.images()?;
        outcome(images.strikes(&[FileFault::PowerCut, FileFault::Kill, FileFault::FullDisk]))?;
        images.cached.resize(len as usize, 0);
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> Result<(), BackendError> {
        let (mut images, start) = (self.images()?, offset as usize);
        outcome(images.dead)?;
        let failed = images.strikes(&[FileFault::PowerCut, FileFault::Kill, FileFault::FullDisk]);
        let len = match failed {
            true => random::below(data.len() as u64) as usize / SECTOR_BYTES * SECTOR_BYTES,
            false => data.len(),
        };
        images.cached[start..start + len].copy_from_slice(&data[..len]);
        let sectors = start / SECTOR_BYTES..(start + len).div_ceil(SECTOR_BYTES);
        images.dirty_sectors.extend(sectors);
        outcome(failed)
    }

    fn sync_data(&self) -> Result<(), BackendError> {
        let (mut images, (_, released)) = (self.images()?, &*self.0.0);
        images.syncs += 1;
        let waited = released.wait_while(images, |images| images.holds_syncs);
        let mut images = waited.expect(UNPOISONED);
        outcome(images.strikes(&[FileFault::PowerCut, FileFault::Kill]))?;
        if images.strikes(&[FileFault::FailedSync]) {
            images.write_back_some();
        } else if !images.ignores_syncs {
            images.write_back(|| true);
        }
        outcome(images.dead)
    }
}
