//! The disk probe. It writes as the journal does: in sequence, with O_DIRECT and O_DSYNC, one
//! write at a time. For a profile it also tries other sizes, overlapping writes, and reads.

mod curves;
mod profile;
mod scratch;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use geminga_shard::Shards;
use geminga_shard::fs::{self, BLOCK_BYTES};
use serde::Serialize;

use self::curves::{Curves, IN_FLIGHT_BYTES_MAX};
use self::profile::SmallWrites;
use self::scratch::ScratchFile;
use crate::latency::Percentiles;
use crate::{on_first_shard, span};

/// Room for all that the probe has in flight.
pub const IO_MEMORY_BYTES: usize = 2 * IN_FLIGHT_BYTES_MAX;

const LARGE_WRITE_BYTES: usize = 1 << 20;

/// Writing a file beforehand takes time, and this much is 32,768 small writes.
const PRE_WRITTEN_BYTES_MAX: u64 = 128 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A directory on the disk to measure
    dir: PathBuf,
    /// The longest that each of the three measurements runs; a profile takes seven times this more
    #[arg(long, default_value = "3s", value_parser = span)]
    duration: Duration,
    /// The most that each writes, which is also the space it needs
    #[arg(long, default_value = "2GiB")]
    size: ByteSize,
    /// Also measure other sizes and reads, and write a new profile for the server's --profile
    #[arg(long, value_name = "FILE")]
    write_profile: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Report {
    /// Of 4 KiB writes over blocks that hold data already.
    pre_written: Percentiles,
    /// Of 4 KiB writes to blocks that are only reserved, which also update the file's extents.
    preallocated: Percentiles,
    /// Of 1 MiB writes to a preallocated file.
    bytes_per_second: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    curves: Option<Curves>,
    /// The text that was written.
    #[serde(skip_serializing_if = "Option::is_none")]
    profile: Option<String>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Synced 4 KiB write, pre-written file:   {}",
            self.pre_written
        )?;
        writeln!(
            f,
            "Synced 4 KiB write, preallocated file:  {}",
            self.preallocated
        )?;
        writeln!(
            f,
            "Synced 1 MiB writes:                    {:.0} MB/s",
            self.bytes_per_second / 1e6
        )?;
        self.profile.iter().try_for_each(|it| write!(f, "\n{it}"))
    }
}

pub fn run(args: Args, shards: &Shards) -> anyhow::Result<Report> {
    let (dir, destination) = (args.dir.clone(), args.write_profile.clone());
    if let Some(path) = &destination {
        // Tried first, so as not to measure in vain, and removed, since an empty profile would load.
        create_new(path, "")?;
        std::fs::remove_file(path)?;
    }
    let measured = on_first_shard(shards, async move || measure(&args).await);
    let mut report = measured.with_context(|| format!("cannot measure {dir:?}"))?;
    if let (Some(path), Some(curves)) = (destination, &report.curves) {
        let small = SmallWrites {
            pre_written_us: report.pre_written.p50_us,
            preallocated_us: report.preallocated.p50_us,
        };
        let now = humantime::format_rfc3339_seconds(SystemTime::now());
        let dir = std::path::absolute(dir)?;
        let origin = format!("Written by `geminga perf disk` at {now}, for {dir:?}.");
        let text = profile::to_toml(&origin, &profile::settings(small, curves));
        create_new(&path, &text)?;
        report.profile = Some(text);
    }
    Ok(report)
}

/// A profile may have been edited since it was written, so none is ever replaced.
fn create_new(path: &Path, text: &str) -> anyhow::Result<()> {
    let written = std::fs::File::create_new(path).and_then(|mut file| {
        let written = file.write_all(text.as_bytes());
        written.inspect_err(|_| _ = std::fs::remove_file(path))
    });
    written.map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => anyhow!("{path:?} exists; remove it, or name another file"),
        _ => anyhow!("cannot write the profile {path:?}: {error}"),
    })
}

async fn measure(args: &Args) -> anyhow::Result<Report> {
    let file_bytes = args.size.0 - args.size.0 % LARGE_WRITE_BYTES as u64;
    ensure!(file_bytes > 0, "--size must be at least 1MiB");
    let for_profile = args.write_profile.is_some();
    ensure!(
        !for_profile || file_bytes >= IN_FLIGHT_BYTES_MAX as u64,
        "--size must be at least {} for a profile",
        ByteSize(IN_FLIGHT_BYTES_MAX as u64)
    );
    let available = ByteSize(fs::space(&args.dir).await?.available);
    ensure!(
        file_bytes <= available.0,
        "only {available} is free; give a smaller --size"
    );
    fs::check_direct_io(&args.dir).await?;

    let pre_written_bytes = file_bytes.min(PRE_WRITTEN_BYTES_MAX);
    let pre_written = time_small_writes(&args.dir, pre_written_bytes, args.duration).await?;

    let file = ScratchFile::create(&args.dir, file_bytes).await?;
    let (preallocated, _) = file.write_through(BLOCK_BYTES, args.duration).await?;
    file.close().await?;

    let file = ScratchFile::create(&args.dir, file_bytes).await?;
    let (large, busy) = file.write_through(LARGE_WRITE_BYTES, args.duration).await?;
    file.close().await?;

    Ok(Report {
        pre_written,
        preallocated,
        bytes_per_second: large.samples as f64 * LARGE_WRITE_BYTES as f64 / busy.as_secs_f64(),
        curves: match for_profile {
            true => Some(Curves::measure(&args.dir, file_bytes, args.duration).await?),
            false => None,
        },
        profile: None,
    })
}

/// Times synced 4 KiB writes over a file that has been written before, as the journal's are under
/// light load, until its end or for `limit`. `file_bytes` is a multiple of 1 MiB.
pub async fn time_small_writes(
    dir: &Path,
    file_bytes: u64,
    limit: Duration,
) -> io::Result<Percentiles> {
    let file = ScratchFile::create(dir, file_bytes).await?;
    file.write_through(LARGE_WRITE_BYTES, Duration::MAX).await?;
    let (times, _) = file.write_through(BLOCK_BYTES, limit).await?;
    file.close().await?;
    Ok(times)
}

#[cfg(test)]
mod tests {
    use geminga_shard::sim;

    use super::*;

    #[test]
    fn the_probe_writes_each_block_once_and_leaves_no_file() {
        sim::run(1, async {
            let args = Args {
                dir: "/probe".into(),
                duration: Duration::from_secs(3600),
                size: ByteSize::mib(2),
                write_profile: None,
            };
            assert!(measure(&args).await.is_err(), "the directory is missing");
            fs::create_dir_all(&args.dir).await.unwrap();
            let report = measure(&args).await.unwrap();
            assert_eq!(
                (report.pre_written.samples, report.preallocated.samples),
                (512, 512)
            );
            assert!(fs::list(&args.dir).await.unwrap().is_empty());
        });
    }
}
