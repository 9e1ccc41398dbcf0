//! Creates the server's directories, and makes sure that no other server is using them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use geminga_shard::fs::{self, DirLock};

use crate::config::{Keys, Roles};

#[derive(Default)]
pub(crate) struct Directories {
    /// A bookie's, for the journal and for ledgers. The paths are canonical, so that two spellings
    /// of one directory are equal.
    pub storage: Option<[PathBuf; 2]>,
    /// Storage locks its own directories, so a data directory that is one of them is left to it.
    _lock: Option<DirLock>,
}

impl Directories {
    pub fn claim(keys: &Keys, roles: Roles) -> Result<Self> {
        if !roles.bookie && !roles.coord {
            return Ok(Self::default());
        }
        let (data_dir, lock) = claim(&keys.data_dir, "--data-dir")?;
        if roles.coord {
            check_durable(&data_dir, "--data-dir")?;
        }
        // Only a trial, which comes before anything is written there.
        let storage = |directory: &Path, flag| {
            let real = match directory.canonicalize() {
                Ok(real) if real == data_dir => real,
                _ => claim(directory, flag)?.0,
            };
            check_durable(&real, flag).map(|()| real)
        };
        let [journal_dir, ledger_dir] = keys.storage_dirs();
        let storage = match roles.bookie {
            true => Some([
                storage(&journal_dir, "--journal-dir")?,
                storage(&ledger_dir, "--ledger-dir")?,
            ]),
            false => None,
        };
        let is_storage = storage.iter().flatten().any(|it| *it == data_dir);
        Ok(Self {
            storage,
            _lock: (!is_storage).then_some(lock),
        })
    }
}

fn claim(directory: &Path, flag: &str) -> Result<(PathBuf, DirLock)> {
    let created = fs::create_dir_all_blocking(directory).and_then(|()| directory.canonicalize());
    let real = created.with_context(|| cannot_create(directory, flag))?;
    let lock = DirLock::acquire(&real).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => anyhow!(
            "{} is locked by a running server: stop that one, or choose another with {flag}",
            real.display()
        ),
        _ => error.into(),
    })?;
    Ok((real, lock))
}

pub(crate) fn cannot_create(directory: &Path, flag: &str) -> String {
    let directory = directory.display();
    format!("cannot create {directory}; choose a writable directory with {flag}")
}

/// For metadata too, without which no message can be found.
pub(crate) fn check_durable(directory: &Path, flag: &str) -> Result<()> {
    ensure!(
        !fs::is_in_memory(directory),
        "{} is in memory (tmpfs), where nothing is durable: choose a directory on a local disk \
         (ext4 or XFS) with {flag}",
        directory.display()
    );
    Ok(())
}
