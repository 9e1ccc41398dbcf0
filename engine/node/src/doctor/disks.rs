//! The server's directories, and the file systems and disks that they are on or would be made on.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytesize::{ByteSize, GIB, MIB};
use geminga_bookie::Storage;
use geminga_shard::fs::{self, Space};
use rustix::fs::{Access, AtFlags, CWD, accessat};
use rustix::process::{Resource, getrlimit};

use super::devices::disks_under;
use super::mounts::Mount;
use super::report::{Check, Report};
use crate::config::{Keys, Roles};
use crate::directories;

/// Storage may take this much beyond its messages, for segments and its reserve.
const FREE_BYTES_MIN: u64 = GIB;
const FREE_PERCENT_MIN: u64 = 5;

/// At most a thousand small writes, which a running server's appends can bear.
const PROBE_BYTES: u64 = 4 * MIB;
const PROBE_TIME: Duration = Duration::from_millis(300);
/// The probe must not be what fills a running server's disk.
const PROBE_FREE_BYTES_MIN: u64 = 16 * PROBE_BYTES;

struct Directory {
    path: PathBuf,
    flag: &'static str,
    holds: Holds,
}

#[derive(Clone, Copy, PartialEq)]
enum Holds {
    /// And the ledgers, if they have no other directory.
    Journal,
    Ledgers,
    Metadata,
    /// A bookie's data directory is only locked.
    Nothing,
}

/// A directory that can be used.
struct Found {
    /// The directory, or the nearest above it that exists.
    existing: PathBuf,
    /// Without links, so that two spellings are equal.
    real: PathBuf,
    file_system: u64,
}

pub(super) struct Layout {
    /// Those for messages come first, since more is asked of them.
    directories: Vec<Directory>,
    storage: geminga_bookie::Config,
    shards: usize,
    slow_sync: Duration,
}

impl Layout {
    pub fn of(keys: &Keys, roles: Roles, shards: usize, slow_sync: Duration) -> Layout {
        let directory = |path, flag, holds| Directory { path, flag, holds };
        let mut directories = Vec::new();
        if roles.bookie {
            let flag = |given: &Option<PathBuf>, own| given.as_ref().map_or("--data-dir", |_| own);
            let [journal, ledgers] = keys.storage_dirs();
            directories.push(directory(
                journal,
                flag(&keys.journal_dir, "--journal-dir"),
                Holds::Journal,
            ));
            directories.push(directory(
                ledgers,
                flag(&keys.ledger_dir, "--ledger-dir"),
                Holds::Ledgers,
            ));
            directories.dedup_by(|one, other| one.path == other.path);
        }
        if roles.bookie || roles.coord {
            let holds = if roles.coord {
                Holds::Metadata
            } else {
                Holds::Nothing
            };
            directories.push(directory(keys.data_dir.clone(), "--data-dir", holds));
        }
        Layout {
            directories,
            storage: keys.storage.clone(),
            shards,
            slow_sync,
        }
    }

    pub async fn examine(self) -> Report {
        let (mut report, mut seen, mut stores) = (Report::default(), Vec::new(), Vec::new());
        if let Some(limit) = file_bytes_max().filter(|_| !self.directories.is_empty()) {
            let message = format!(
                "a write beyond {} of any file stops the server; lift that limit with `ulimit -f`, or \
                 `LimitFSIZE=` in systemd",
                ByteSize(limit)
            );
            report.warn(Check::FileSize, message);
        }
        for directory in &self.directories {
            let found = match directory.find() {
                Ok(found) => found,
                Err(error) => {
                    report.fail(Check::Directory, error);
                    continue;
                }
            };
            let (user, path) = (
                rustix::process::geteuid().as_raw(),
                directory.path.display(),
            );
            let can = if found.existing == found.real {
                "write to"
            } else {
                "create"
            };
            report.pass(Check::Directory, format!("user {user} can {can} {path}"));
            if directory.holds != Holds::Nothing && !seen.contains(&found.file_system) {
                seen.push(found.file_system);
                self.examine_file_system(directory, &found.existing, &mut report)
                    .await;
            }
            stores.extend(directory.holds_messages().then_some(found));
        }
        if let [journal, ledgers] = &stores[..]
            && journal.real != ledgers.real
        {
            check_apart(journal, ledgers, &mut report);
        }
        report
    }

    async fn examine_file_system(&self, directory: &Directory, at: &Path, report: &mut Report) {
        let (path, direct_io) = (directory.path.display(), fs::check_direct_io(at).await);
        match &direct_io {
            _ if !directory.holds_messages() => {}
            Ok(()) => report.pass(Check::DirectIo, format!("{path} allows it")),
            Err(error) => report.fail(Check::DirectIo, error),
        }
        if let Some(mount) = Mount::under(at) {
            let state = format!("{path} is on {}", mount.kind);
            report.judge(Check::FileSystem, state, mount.problem());
        }
        let available = match self.space(directory, at).await {
            Ok(space) => check_space(directory, space, report),
            Err(error) => return report.fail(Check::Space, error),
        };
        let mut sync_time = None;
        if available < PROBE_FREE_BYTES_MIN {
            let message = format!("{path} is too full to be measured: free some space");
            report.warn(Check::SyncLatency, message);
        } else if direct_io.is_ok() && file_bytes_max().is_none_or(|max| max >= PROBE_BYTES) {
            sync_time = self.time_syncs(directory, at, report).await;
        }
        for disk in disks_under(at) {
            let (state, problem) = disk.cache(sync_time);
            report.judge(Check::WriteCache, state, problem);
        }
    }

    async fn space(&self, directory: &Directory, at: &Path) -> Result<Space> {
        if directory.holds_messages() {
            Storage::usable_bytes(at, &self.storage, self.shards).await?;
        }
        let space = fs::space(at).await;
        space.with_context(|| format!("cannot measure {}", at.display()))
    }

    /// Returns the median.
    async fn time_syncs(
        &self,
        directory: &Directory,
        at: &Path,
        report: &mut Report,
    ) -> Option<Duration> {
        let (path, flag) = (directory.path.display(), directory.flag);
        let times = geminga_perf::time_small_writes(at, PROBE_BYTES, PROBE_TIME).await;
        let times = times.inspect_err(|error| {
            let message = format!(
                "a synced write to {path} failed: {error}; check the disk, or choose another with {flag}"
            );
            report.fail(Check::SyncLatency, message);
        });
        let times = times.ok()?;
        let median = Duration::from_secs_f64(times.p50_us / 1e6);
        let state = format!(
            "a synced 4 KiB write to {path} takes {:.0} µs, and {:.0} µs at p99",
            times.p50_us, times.p99_us
        );
        let waiting = match directory.holds {
            Holds::Journal => Some(("receipts", "--journal-dir")),
            Holds::Metadata => Some(("changes of metadata", flag)),
            Holds::Ledgers | Holds::Nothing => None,
        };
        let problem = waiting.filter(|_| median > self.slow_sync).map(|(who, flag)| {
            let limit = self.slow_sync;
            format!("that is over {limit:?}, and {who} wait for it, so choose a faster disk with {flag}")
        });
        report.judge(Check::SyncLatency, state, problem);
        Some(median)
    }
}

impl Directory {
    fn holds_messages(&self) -> bool {
        matches!(self.holds, Holds::Journal | Holds::Ledgers)
    }

    fn find(&self) -> Result<Found> {
        let look = || {
            let absolute = std::path::absolute(&self.path)?;
            let nearest = (absolute.ancestors()).find(|it| it.symlink_metadata().is_ok());
            let nearest = nearest.context("there is no root directory")?;
            let existing = nearest.canonicalize()?;
            let metadata = existing.metadata()?;
            ensure!(
                metadata.is_dir(),
                "{} is not a directory",
                existing.display()
            );
            let wanted = Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK;
            accessat(CWD, &existing, wanted, AtFlags::empty())?;
            Ok(Found {
                real: existing.join(absolute.strip_prefix(nearest)?),
                file_system: metadata.dev(),
                existing,
            })
        };
        let found = look().with_context(|| directories::cannot_create(&self.path, self.flag))?;
        if self.holds != Holds::Nothing {
            directories::check_durable(&found.existing, self.flag)?;
        }
        Ok(found)
    }
}

fn file_bytes_max() -> Option<u64> {
    getrlimit(Resource::Fsize).current
}

/// Returns what is free.
fn check_space(directory: &Directory, space: Space, report: &mut Report) -> u64 {
    let Space { total, available } = space;
    let (path, flag) = (directory.path.display(), directory.flag);
    let state = format!(
        "{path} has {} free, of {}",
        ByteSize(available),
        ByteSize(total)
    );
    let least = match directory.holds_messages() {
        true => FREE_BYTES_MIN.max(total / 100 * FREE_PERCENT_MIN),
        false => total / 100 * FREE_PERCENT_MIN,
    };
    let problem = (available < least).then(|| {
        format!(
            "a full disk refuses producers, so keep {} free, or choose a larger one with {flag}",
            ByteSize(least)
        )
    });
    report.judge(Check::Space, state, problem);
    available
}

/// Two directories have every byte written twice, which pays only on two devices.
fn check_apart(journal: &Found, ledgers: &Found, report: &mut Report) {
    let [first, second] = [journal, ledgers].map(|it| disks_under(&it.existing));
    let is_shared = |disk: &&_| second.iter().any(|other| other.shares_hardware_with(disk));
    let shared = match first.iter().find(is_shared) {
        Some(disk) => disk.name(),
        None if journal.file_system == ledgers.file_system => "a file system".to_owned(),
        None if first.is_empty() || second.is_empty() => {
            let message = "the journal and the ledgers are on two file systems, whose disks cannot \
                           be seen from here";
            return report.pass(Check::Devices, message);
        }
        None => return report.pass(Check::Devices, "the journal and the ledgers share no disk"),
    };
    let message = format!(
        "the journal and the ledgers share {shared}, where every byte is then written twice; give \
         --journal-dir a disk of its own, or use one directory for both (`geminga move-journal` moves \
         a journal that exists)"
    );
    report.warn(Check::Devices, message);
}
