//! Opening a bookie's directories, once for the whole process.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use bytesize::ByteSize;
use geminga_coord::Metadata;
use geminga_journal::{IoContext, StorageError};
use geminga_shard::ShardId;
use geminga_shard::fs::{self, DirLock};
use geminga_shard::sync::Stop;

use crate::catalog::{self, CatalogHandle};
use crate::config::Sizes;
use crate::format::identity::Role;
use crate::site::{Flag, Room, Site};
use crate::{Admission, Bookie, BookieId, Config, OpenError, identity};

#[derive(Clone, Debug)]
pub struct Options {
    pub journal_dir: PathBuf,
    /// If this is another path than `journal_dir`, every sealed segment is moved here.
    pub ledger_dir: PathBuf,
    pub config: Config,
    pub shards: usize,
    /// For indexes and caches, over all shards.
    pub memory_bytes: usize,
    pub cluster_name: String,
    pub redundancy: Redundancy,
}

/// Whether other bookies hold copies of this one's entries, which decides what lost data means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Redundancy {
    /// It is the metadata store's only bookie. Lost data stops the start, so that it can be restored.
    Alone,
    /// Directories that are all empty make a new bookie, and lost records mean [limbo](crate::Limbo).
    Peers,
}

impl Options {
    /// Adds to a refusal over lost files the way out that peers offer.
    pub(crate) fn lost(&self, refusal: OpenError) -> OpenError {
        let dirs = Role::of(&self.journal_dir, &self.ledger_dir).into_iter();
        let dirs: Vec<_> = dirs.map(|(dir, _)| dir.display().to_string()).collect();
        match self.redundancy {
            Redundancy::Alone => refusal,
            Redundancy::Peers => OpenError::Identity(format!(
                "{refusal}; if the files are lost for good, empty {} and start again, to join as a \
                 new bookie",
                dirs.join(" and ")
            )),
        }
    }

    /// As [`Options::lost`], for an error that may or may not be about lost files.
    pub(crate) fn unreadable(&self, error: StorageError) -> OpenError {
        match error.is_not_found() || matches!(error, StorageError::Damaged { .. }) {
            true => self.lost(error.into()),
            false => error.into(),
        }
    }
}

pub struct Storage;

impl Storage {
    /// Locks and checks the directories, replays what a crash left, and returns a seed for each
    /// shard, in order. The calling shard keeps the catalog, so it must run until every bookie
    /// has stopped.
    pub async fn open(options: Options, metadata: &Metadata) -> Result<Vec<BookieSeed>, OpenError> {
        assert!(options.shards > 0, "a bookie needs a shard");
        options.config.validate().map_err(OpenError::Config)?;
        let mut dirs = vec![&options.journal_dir, &options.ledger_dir];
        dirs.dedup();
        let mut locks = Vec::new();
        let (mut disk_bytes, mut rooms) = (u64::MAX, Vec::new());
        for dir in dirs {
            let unfit = |error: std::io::Error| OpenError::Directory(error.to_string());
            fs::create_dir_all(dir).await.doing("create", dir)?;
            locks.push(DirLock::acquire(dir).map_err(unfit)?);
            Self::make_room(dir).await?;
            fs::check_direct_io(dir).await.map_err(unfit)?;
            let capacity_bytes = Self::usable_bytes(dir, &options.config, options.shards).await?;
            disk_bytes = disk_bytes.min(capacity_bytes);
            rooms.push(Room {
                capacity_bytes,
                free_bytes: AtomicU64::new(0),
            });
        }

        let (id, cluster) = identity::establish(&options, metadata).await?;
        let shards = options.shards;
        let site = Arc::new(Site {
            id,
            cluster,
            sizes: Sizes::new(&options.config, disk_bytes, shards, options.memory_bytes),
            journal_dir: options.journal_dir.clone(),
            ledger_dir: options.ledger_dir.clone(),
            shards,
            config: options.config.clone(),
            has_peers: options.redundancy == Redundancy::Peers,
            in_limbo: Flag::default(),
            rooms,
            full: Flag::default(),
            exhausted: Flag::default(),
            move_due: Flag::default(),
            move_pressing: Flag::default(),
            backlog_bytes_read: AtomicU64::new(0),
            failure: OnceLock::new(),
            failed: Stop::new(),
        });
        let opened = catalog::open(site.clone(), locks).await;
        let opened = opened.map_err(|error| options.unreadable(error))?;
        let seeds = (0..shards).map(|shard| BookieSeed {
            site: site.clone(),
            shard: ShardId(shard as u16),
            catalog: opened.catalog.clone(),
            tail_epoch: opened.tail_epoch,
            limbo_epoch: opened.limbo_epoch,
            ambiguous_tails: opened.ambiguous_tails.clone(),
        });
        Ok(seeds.collect())
    }

    /// If the device has no space left, gives up part of the reserve in `dir`. Call it before
    /// opening a metadata store on the same device. A directory that does not exist is fine.
    pub async fn make_room(dir: &Path) -> Result<(), StorageError> {
        catalog::make_room(dir).await
    }

    /// What an existing directory may hold, unless that is too little for so many shards.
    pub async fn usable_bytes(
        dir: &Path,
        config: &Config,
        shards: usize,
    ) -> Result<u64, OpenError> {
        let total = fs::space(dir).await.doing("measure", dir)?.total;
        let usable = match config.capacity_bytes.as_u64() {
            0 => total,
            capacity => total.min(capacity),
        };
        let needed = Sizes::disk_bytes_min(shards);
        if usable < needed {
            return Err(OpenError::Directory(format!(
                "{} may hold {}, and {shards} shards need at least {}: use a larger disk or \
                 storage.capacity_bytes, or fewer --shards",
                dir.display(),
                ByteSize(usable),
                ByteSize(needed),
            )));
        }
        Ok(usable)
    }
}

/// One shard's part of an opened bookie, to be sent there and started.
pub struct BookieSeed {
    pub(crate) site: Arc<Site>,
    pub(crate) shard: ShardId,
    pub(crate) catalog: CatalogHandle,
    pub(crate) tail_epoch: u64,
    pub(crate) limbo_epoch: u64,
    ambiguous_tails: Vec<PathBuf>,
}

impl BookieSeed {
    pub fn id(&self) -> BookieId {
        self.site.id
    }

    /// Segments whose replay ended in bytes that are either a torn write or a damaged last batch.
    /// Each has been logged. Zeros in preallocated space, which any crash leaves, are not listed.
    pub fn ambiguous_tails(&self) -> &[PathBuf] {
        &self.ambiguous_tails
    }

    /// Waits for no disk: the first segment is prepared in the background.
    pub async fn start(self, admission: Rc<dyn Admission>) -> Result<Bookie, OpenError> {
        self.site.check_in_service()?;
        Ok(Bookie::start(self, admission))
    }
}
