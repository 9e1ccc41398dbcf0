//! Making and opening `metadata.redb`, which is either standalone's or a member's of a `coord` group.
//!
//! Both kinds have the same name, so that neither can be started beside the other and look empty.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use redb::{
    Builder, Database, DatabaseError, ReadableDatabase, ReadableTable, TableDefinition,
    WriteTransaction,
};

use super::tables::KEYS;

/// Facts about the store itself. The name under which it gives its format version tells its kind.
pub const FACTS: TableDefinition<&str, u64> = TableDefinition::new("facts");

const FORMAT_VERSION: u64 = 1;

/// Enough for the upper levels of the tree; the kernel caches the rest.
const CACHE_BYTES: usize = 8 << 20;

/// Up to this size every page of a standalone's file is verified on opening. A larger one would delay
/// the start, and relies on the checksum in each value.
const VERIFIED_BYTES_MAX: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("cannot open the metadata store {}: {reason}", path.display())]
pub struct OpenError {
    path: PathBuf,
    reason: String,
}

impl OpenError {
    pub fn new(path: &Path, reason: String) -> Self {
        let path = path.to_owned();
        Self { path, reason }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Standalone,
    Replicated,
}

/// Fills a new file, in the transaction that makes it one of ours.
pub type Fill<'a> = &'a dyn Fn(&WriteTransaction) -> Result<(), redb::Error>;

impl Kind {
    pub fn format_fact(self) -> &'static str {
        match self {
            Self::Standalone => "format",
            Self::Replicated => "replicated_format",
        }
    }

    /// Opens the file at `path`, creating it and its directory if need be.
    pub fn open(self, path: &Path, fill: Fill<'_>) -> Result<Database, String> {
        if !path.try_exists().map_err(|error| error.to_string())? {
            self.create(path, fill)
                .map_err(|error| self.explain(error))?;
        }
        let bytes = fs::metadata(path).map_err(|error| error.to_string())?.len();
        self.load(bytes, |builder| builder.open(path))
    }

    /// Recovers and checks an existing file of `bytes`, wherever `open` finds it.
    pub fn load(
        self,
        bytes: u64,
        open: impl FnOnce(&Builder) -> Result<Database, DatabaseError>,
    ) -> Result<Database, String> {
        // A member's damage would spread with its snapshots, and the group does not wait for its start.
        let verifies = self == Self::Replicated || bytes <= VERIFIED_BYTES_MAX;
        let opened = open(
            Builder::new()
                .set_cache_size(CACHE_BYTES)
                .set_check_integrity_on_open(verifies),
        );
        let file = opened.map_err(|error| self.explain(error.into()))?;
        match format(&file).map_err(|error| self.explain(error))? {
            Some((kind, FORMAT_VERSION)) if kind == self => Ok(file),
            Some((kind, FORMAT_VERSION)) => Err(format!(
                "it belongs to {}. Run that here, or choose another directory; \
                 `geminga metadata backup` and `restore` move metadata between stores",
                match kind {
                    Self::Standalone => "`geminga standalone`",
                    Self::Replicated => "a `geminga node` with the coord role",
                }
            )),
            Some((_, other)) => Err(format!(
                "it has format version {other}, but this build reads only {FORMAT_VERSION}: \
                 run a newer Geminga"
            )),
            None => Err("it has no format version".to_owned()),
        }
    }

    /// Builds the file under another name, so that a crash never leaves half of one at `path`.
    fn create(self, path: &Path, fill: Fill<'_>) -> Result<(), redb::Error> {
        let path = std::path::absolute(path)?;
        let directory = path.parent().unwrap_or(&path);
        let missing = directory
            .ancestors()
            .take_while(|dir| !dir.exists())
            .count();
        fs::create_dir_all(directory)?;
        let draft = path.with_added_extension("new");
        File::create(&draft)?;
        let file = Database::create(&draft)?;
        self.initialise(&file, fill)?;
        file.close()?;
        fs::rename(&draft, &path)?;
        for changed in directory.ancestors().take(missing + 1) {
            File::open(changed)?.sync_all()?;
        }
        Ok(())
    }

    pub fn initialise(self, file: &Database, fill: Fill<'_>) -> Result<(), redb::Error> {
        let write = file.begin_write()?;
        write.open_table(KEYS)?;
        write
            .open_table(FACTS)?
            .insert(self.format_fact(), FORMAT_VERSION)?;
        fill(&write)?;
        Ok(write.commit()?)
    }

    /// The error, and what to do about it.
    pub fn explain(self, error: redb::Error) -> String {
        let cause = match &error {
            redb::Error::DatabaseAlreadyOpen => {
                return "another process is using it; stop that one or choose another directory"
                    .to_owned();
            }
            redb::Error::Corrupted(_) => ErrorKind::InvalidData,
            redb::Error::Io(error) => error.kind(),
            _ => ErrorKind::Other,
        };
        let advice = match (cause, self) {
            (ErrorKind::StorageFull | ErrorKind::QuotaExceeded, _) => {
                "Make room on its disk and start the node again"
            }
            (ErrorKind::InvalidData | ErrorKind::UnexpectedEof, Self::Standalone) => {
                "It is damaged: move it away, and run `geminga metadata restore`"
            }
            (ErrorKind::InvalidData | ErrorKind::UnexpectedEof, Self::Replicated) => {
                "It is damaged. If a majority of the coord members is running, move this file away \
                 and start the node again: it returns as a new member. If not, see \
                 `geminga metadata restore`"
            }
            _ => return error.to_string(),
        };
        format!("{}. {advice}", error.to_string().trim_end_matches('.'))
    }
}

fn format(file: &Database) -> Result<Option<(Kind, u64)>, redb::Error> {
    let facts = file.begin_read()?.open_table(FACTS)?;
    for kind in [Kind::Standalone, Kind::Replicated] {
        if let Some(version) = facts.get(kind.format_fact())? {
            return Ok(Some((kind, version.value())));
        }
    }
    Ok(None)
}

/// Whether the existing file at `path` is a member's of a `coord` group.
pub fn is_replicated(path: impl AsRef<Path>) -> Result<bool, OpenError> {
    let path = path.as_ref();
    let look = || {
        let verifies = fs::metadata(path)?.len() <= VERIFIED_BYTES_MAX;
        let mut builder = Builder::new();
        builder.set_cache_size(CACHE_BYTES);
        format(&builder.set_check_integrity_on_open(verifies).open(path)?)
    };
    let found = look().map_err(|error| OpenError::new(path, Kind::Standalone.explain(error)))?;
    Ok(matches!(found, Some((Kind::Replicated, _))))
}
