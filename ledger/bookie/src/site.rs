//! What all shards of a bookie share: where its files are, its sizes, and whether it is full or
//! has failed.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use geminga_journal::{FileTag, StorageError};
use geminga_shard::sync::Stop;

use crate::config::Sizes;
use crate::{BookieId, Config};

/// How often free space, and work that waits on time, is looked at.
pub(crate) const TICK: Duration = Duration::from_millis(250);

/// Which of the two directories holds a file. They may be one and the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    Journal = 0,
    Ledgers = 1,
}

/// Numbers a segment, with its index, or a directory run. The lowest bit is its [`Place`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct FileId(pub u64);

impl FileId {
    pub const NONE: Self = Self(0);
    pub const ALL: Range<Self> = Self::NONE..Self(u64::MAX);

    pub fn new(counter: u64, place: Place) -> Self {
        Self(counter << 1 | place as u64)
    }

    pub fn counter(self) -> u64 {
        self.0 >> 1
    }

    pub fn place(self) -> Place {
        [Place::Journal, Place::Ledgers][self.0 as usize & 1]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FileKind {
    Segment,
    Index,
    Run,
}

impl FileKind {
    pub fn name(self, id: FileId) -> String {
        let extension = match self {
            Self::Segment => "segment",
            Self::Index => "index",
            Self::Run => "directory",
        };
        format!("{:012}.{extension}", id.0)
    }

    /// `None` for a name that a bookie would not have given to a numbered file.
    pub fn parse(name: &str) -> Option<(Self, FileId)> {
        let id = FileId(name.split_once('.')?.0.parse().ok()?);
        let mut kinds = [Self::Segment, Self::Index, Self::Run].into_iter();
        Some((kinds.find(|kind| kind.name(id) == name)?, id))
    }
}

/// A flag that one shard keeps up to date and the others glance at.
#[derive(Default)]
pub(crate) struct Flag(AtomicBool);

impl Flag {
    #[inline]
    pub fn get(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn set(&self, value: bool) {
        self.0.store(value, Ordering::Relaxed);
    }
}

/// The space of one directory.
pub(crate) struct Room {
    pub capacity_bytes: u64,
    /// Above its reserve, as last measured.
    pub free_bytes: AtomicU64,
}

pub(crate) struct Site {
    pub id: BookieId,
    pub cluster: u128,
    pub journal_dir: PathBuf,
    pub ledger_dir: PathBuf,
    pub shards: usize,
    pub config: Config,
    pub sizes: Sizes,
    pub has_peers: bool,
    /// Set by a start only, and cleared once repair is done.
    pub in_limbo: Flag,
    /// By [`Place`]. Only one if both are in one directory.
    pub rooms: Vec<Room>,
    pub full: Flag,
    /// Not even cursors can get another segment.
    pub exhausted: Flag,
    pub move_due: Flag,
    /// One that is due cannot wait, so those under way must not take their time.
    pub move_pressing: Flag,
    /// What readers have taken from the disk since the catalog last looked.
    pub backlog_bytes_read: AtomicU64,
    pub failure: OnceLock<StorageError>,
    pub failed: Stop,
}

impl Site {
    pub fn has_separate_ledger_dir(&self) -> bool {
        self.journal_dir != self.ledger_dir
    }

    pub fn dir(&self, place: Place) -> &Path {
        match place {
            Place::Journal => &self.journal_dir,
            Place::Ledgers => &self.ledger_dir,
        }
    }

    pub fn path(&self, kind: FileKind, id: FileId) -> PathBuf {
        self.dir(id.place()).join(kind.name(id))
    }

    pub fn tag(&self, id: FileId) -> FileTag {
        FileTag {
            incarnation: self.id.stamp(),
            file: id.0,
        }
    }

    /// Takes the disks out of service. After a failed write or sync, a later success would prove
    /// nothing, so the only way back is a restart.
    pub fn fail(&self, error: StorageError) -> StorageError {
        if self.failure.set(error.clone()).is_ok() {
            tracing::error!("storage has failed: {error}");
            self.failed.stop();
        }
        error
    }

    #[inline]
    pub fn check_in_service(&self) -> Result<(), StorageError> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}
