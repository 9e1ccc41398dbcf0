//! The space of one storage directory, and the reserve that lets it drain when it is full.
//!
//! The reserve is a file, so that it is still there when something else has filled the device. It
//! counts as free space, and is cut down just before that space is needed. Every other file gets
//! all its space when it is created, so running out is an answer and not a failed write.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use geminga_journal::{IoContext, StorageError, block};
use geminga_shard::fs::{self, File, Writes};
use geminga_shard::{Budget, Charge};

pub(crate) const RESERVE_NAME: &str = "reserve";

/// Up to this part of the reserve is kept free on the device, for the metadata store.
const NEIGHBOUR_DIVISOR: u64 = 8;

pub(super) struct Volume {
    dir: PathBuf,
    /// `u64::MAX` if only the device sets a limit.
    capacity: u64,
    reserve_bytes: u64,
    /// The length of the reserve file.
    held: Cell<u64>,
    /// The length of the numbered files.
    used: Cell<u64>,
    /// Makes measuring space and taking it one step.
    turns: Budget,
}

impl Volume {
    pub async fn open(dir: &Path, capacity: u64, reserve_bytes: u64) -> Result<Self, StorageError> {
        Ok(Self {
            dir: dir.to_owned(),
            capacity: if capacity == 0 { u64::MAX } else { capacity },
            reserve_bytes,
            held: Cell::new(reserve_length(dir).await?),
            used: Cell::new(0),
            turns: Budget::new(1),
        })
    }

    /// Sets the length of the numbered files, once a start has put them in order.
    pub fn set_used(&self, bytes: u64) {
        self.used.set(bytes);
    }

    /// Fills the reserve when there is room, lends from it to the metadata store when there is
    /// none, and returns the free space.
    pub async fn tend(&self) -> Result<u64, StorageError> {
        let turn = self.turns.acquire(1).await;
        let (available, held) = (self.available(&turn).await?, self.held.get());
        let loose = self.reserve_bytes / NEIGHBOUR_DIVISOR;
        // Whatever filled the device may take all that is lent, and cursors stop at half.
        let unlent = held.min(self.reserve_bytes / 4 * 3);
        let wanted = (available + held).saturating_sub(loose).max(unlent);
        let wanted = whole_blocks(wanted.min(self.reserve_bytes).min(self.capacity_left()));
        if wanted.abs_diff(held) > loose / 4 || wanted > held && available > 2 * loose {
            self.hold(&turn, wanted).await?;
        }
        Ok((available + held).min(self.capacity_left()))
    }

    /// Creates a file if that leaves at least `floor` bytes free.
    pub async fn try_create(
        &self,
        path: &Path,
        bytes: u64,
        floor: u64,
    ) -> Result<bool, StorageError> {
        let turn = self.turns.acquire(1).await;
        let available = self.available(&turn).await?;
        if (available + self.held.get()).min(self.capacity_left()) < bytes + floor {
            return Ok(false);
        }
        self.spend(&turn, available, bytes).await?;
        match self.allocate(path, bytes).await {
            Err(error) if error.is_no_space() => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Creates a file that the bookie cannot do without.
    pub async fn create(&self, path: &Path, bytes: u64) -> Result<(), StorageError> {
        let allocate = async || self.allocate(path, bytes).await;
        self.with_room(bytes, allocate).await
    }

    /// Runs `attempt`, which takes `bytes`, until it fits or the whole reserve is spent.
    pub async fn with_room<T>(
        &self,
        bytes: u64,
        attempt: impl AsyncFn() -> Result<T, StorageError>,
    ) -> Result<T, StorageError> {
        let turn = self.turns.acquire(1).await;
        let mut available = self.available(&turn).await?;
        loop {
            self.spend(&turn, available, bytes).await?;
            match attempt().await {
                Err(error) if error.is_no_space() && self.held.get() > 0 => available = 0,
                outcome => return outcome,
            }
        }
    }

    /// Cuts a file down, durably.
    pub async fn trim(&self, path: &Path, bytes: u64) -> Result<(), StorageError> {
        let file = self.cut(path, bytes).await?;
        file.sync().await.doing("sync", path)
    }

    /// Removes a file, if it exists.
    pub async fn remove(&self, path: &Path) -> Result<(), StorageError> {
        // Some shard may still have it open for reading, which would keep its space.
        match self.cut(path, 0).await {
            Err(error) if error.is_not_found() => Ok(()),
            Err(error) => Err(error),
            Ok(_) => fs::remove(path).await.doing("remove", path),
        }
    }

    /// Cuts a file down to nothing, if it exists, `step_bytes` at a time. It stops early once
    /// `go_on`, which is told how much has been cut so far, returns false.
    pub async fn whittle(
        &self,
        path: &Path,
        step_bytes: u64,
        go_on: impl AsyncFn(u64) -> bool,
    ) -> Result<(), StorageError> {
        let (file, length) = match open_to_cut(path).await {
            Err(error) if error.is_not_found() => return Ok(()),
            opened => opened?,
        };
        let mut left = length;
        while left > 0 {
            let longer = left;
            left = left.saturating_sub(step_bytes);
            self.shorten(&file, longer, left).await?;
            if !go_on(length - left).await {
                break;
            }
        }
        Ok(())
    }

    /// Removes a file of this length, and lets those who have it open read on.
    pub async fn unlink(&self, path: &Path, bytes: u64) -> Result<(), StorageError> {
        self.used.update(|used| used.saturating_sub(bytes));
        fs::remove(path).await.doing("remove", path)
    }

    async fn cut(&self, path: &Path, bytes: u64) -> Result<File, StorageError> {
        let (file, length) = open_to_cut(path).await?;
        if length > bytes {
            self.shorten(&file, length, bytes).await?;
        }
        Ok(file)
    }

    async fn shorten(&self, file: &File, from: u64, to: u64) -> Result<(), StorageError> {
        file.truncate(to).await.doing("truncate", file.path())?;
        self.used.update(|used| used.saturating_sub(from - to));
        Ok(())
    }

    async fn allocate(&self, path: &Path, bytes: u64) -> Result<(), StorageError> {
        let file = File::create(path, Writes::Unsynced).await;
        let file = file.doing("create", path)?;
        let allocated = file.allocate(bytes).await.doing("allocate", path);
        match allocated {
            Ok(()) => self.used.update(|used| used + bytes),
            Err(_) => fs::remove(path).await.doing("remove", path)?,
        }
        allocated
    }

    fn capacity_left(&self) -> u64 {
        self.capacity.saturating_sub(self.used.get())
    }

    async fn available(&self, _turn: &Charge) -> Result<u64, StorageError> {
        let space = fs::space(&self.dir).await;
        Ok(space.doing("measure", &self.dir)?.available)
    }

    /// Gives up as much of the reserve as `bytes` need, and a margin for the file system's own use.
    async fn spend(&self, turn: &Charge, available: u64, bytes: u64) -> Result<(), StorageError> {
        let margin = self.reserve_bytes / NEIGHBOUR_DIVISOR / 2;
        match (bytes + margin).saturating_sub(available) {
            0 => Ok(()),
            short => {
                let left = whole_blocks(self.held.get().saturating_sub(short));
                self.hold(turn, left).await
            }
        }
    }

    async fn hold(&self, _turn: &Charge, bytes: u64) -> Result<(), StorageError> {
        if bytes != self.held.get() {
            self.held.set(resize_reserve(&self.dir, bytes).await?);
        }
        Ok(())
    }
}

/// For a start with no free space, before anything else is known about the directory.
pub(crate) async fn make_room(dir: &Path) -> Result<(), StorageError> {
    let held = reserve_length(dir).await?;
    let loose = held / NEIGHBOUR_DIVISOR;
    if held > 0 && fs::space(dir).await.doing("measure", dir)?.available < loose / 2 {
        resize_reserve(dir, whole_blocks(held - loose)).await?;
    }
    Ok(())
}

/// With its length.
async fn open_to_cut(path: &Path) -> Result<(File, u64), StorageError> {
    let file = File::open(path, Writes::Unsynced).await;
    let file = file.doing("open", path)?;
    let length = file.len().await.doing("measure", path)?;
    Ok((file, length))
}

fn whole_blocks(bytes: u64) -> u64 {
    bytes - bytes % block::BYTES as u64
}

async fn reserve_length(dir: &Path) -> Result<u64, StorageError> {
    let path = dir.join(RESERVE_NAME);
    let length = async { File::open_read(&path).await?.len().await };
    match length.await.doing("measure", &path) {
        Err(error) if error.is_not_found() => Ok(0),
        outcome => outcome,
    }
}

/// Returns the new length, which is less than `bytes` if space ran out.
async fn resize_reserve(dir: &Path, bytes: u64) -> Result<u64, StorageError> {
    let path = dir.join(RESERVE_NAME);
    let held = reserve_length(dir).await?;
    let resized = async {
        if bytes < held {
            let file = File::open(&path, Writes::Unsynced).await?;
            file.truncate(bytes).await?;
            // Some file systems hand the blocks on only once this is durable.
            return file.sync().await;
        }
        let file = match held {
            0 => File::create(&path, Writes::Unsynced).await?,
            _ => File::open(&path, Writes::Unsynced).await?,
        };
        file.allocate(bytes).await?;
        file.sync().await
    };
    match resized.await.doing("resize", &path) {
        Ok(()) => Ok(bytes),
        Err(error) if error.is_no_space() && bytes >= held => reserve_length(dir).await,
        Err(error) => Err(error),
    }
}
