//! What the machine lets this process use: CPUs, memory and file descriptors.

use std::path::Path;

use anyhow::{Context, Result};
use geminga_shard::{ShardId, Shards};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, disable_transparent_huge_pages, sched_setaffinity};

#[derive(Clone)]
pub(crate) struct Machine {
    pub cpus: Vec<usize>,
    /// How many of `cpus` can be kept busy. A container's CPU quota makes it fewer than all.
    pub parallelism: usize,
    pub memory_bytes: u64,
    /// The hard limit on open files.
    pub descriptors: usize,
}

impl Machine {
    pub fn probe() -> Self {
        let system = rustix::system::sysinfo();
        let installed_bytes = system.totalram * u64::from(system.mem_unit);
        let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let limit = control_group_memory_bytes(&groups, "/sys/fs/cgroup".as_ref());
        Self {
            cpus: geminga_shard::allowed_cpus(),
            parallelism: std::thread::available_parallelism().map_or(1, usize::from),
            memory_bytes: installed_bytes.min(limit.unwrap_or(u64::MAX)),
            descriptors: (getrlimit(Resource::Nofile).maximum).map_or(usize::MAX, |n| n as usize),
        }
    }
}

/// Huge pages round each thread's memory up by megabytes, which a small budget cannot spare.
pub fn choose_page_size(shard_memory_bytes: usize) {
    const HUGE_PAGES_FROM_BYTES: usize = 128 << 20;
    if shard_memory_bytes < HUGE_PAGES_FROM_BYTES
        && let Err(error) = disable_transparent_huge_pages(true)
    {
        tracing::warn!("cannot turn huge pages off: {error}");
    }
}

/// The lowest limit on this process's control group and those above it, in either version.
fn control_group_memory_bytes(groups: &str, root: &Path) -> Option<u64> {
    let lowest = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let name = match controllers {
            "" => "memory.max",
            "memory" => "memory.limit_in_bytes",
            _ => return None,
        };
        let limits = Path::new(group).ancestors().filter_map(|group| {
            let file = root.join(controllers).join(group).join(name);
            std::fs::read_to_string(file)
                .ok()?
                .trim()
                .parse::<u64>()
                .ok()
        });
        limits.min()
    };
    groups.lines().filter_map(lowest).min()
}

/// Keeps this thread on `cpus`, and with it every thread that it starts from now on.
pub(crate) fn confine_to(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on CPUs {cpus:?}"))
}

/// Lets the kernel choose among `cpus` for each shard.
pub(crate) async fn spread_over(cpus: &[usize], shards: &Shards) -> Result<()> {
    for shard in (0..shards.count() as u16).map(ShardId) {
        let cpus = cpus.to_vec();
        (shards.spawn_on(shard, async move || confine_to(&cpus))).await?;
    }
    Ok(())
}

/// Descriptors that the kernel makes room for at the start, at 8 bytes each.
const DESCRIPTOR_TABLE: u64 = 1 << 16;

/// The usual soft limit, 1,024, exists for `select`, and would cap the number of connections.
pub(crate) fn raise_descriptor_limit() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum })
        .context("cannot raise the limit on open files")?;
    // Once there are threads, the kernel stalls one for milliseconds each time that it doubles the table.
    let last = maximum.unwrap_or(u64::MAX).clamp(1, DESCRIPTOR_TABLE) - 1;
    drop(rustix::io::fcntl_dupfd_cloexec(
        std::io::stderr(),
        last as i32,
    ));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_memory_limit_counts_in_either_version_of_control_groups() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "700"),
            ("pod/server/memory.max", "max"),
            ("memory/memory.limit_in_bytes", "900"),
            ("memory/pod/memory.limit_in_bytes", "500"),
        ] {
            let file = root.path().join(file);
            std::fs::create_dir_all(file.parent().unwrap()).unwrap();
            std::fs::write(file, format!("{limit}\n")).unwrap();
        }
        let limit = |groups| control_group_memory_bytes(groups, root.path());
        assert_eq!(limit("0::/pod/server\n"), Some(700));
        assert_eq!(limit("5:cpu:/\n4:memory:/pod/server\n0::/\n"), Some(500));
        // A container is told its group's path on the host, and sees that group as the root.
        assert_eq!(limit("4:memory:/docker/f00\n"), Some(900));
        assert_eq!(limit("0::/\n"), None);
    }
}
