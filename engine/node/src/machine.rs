//! What the machine lets this process use: CPUs, memory and file descriptors.

use std::path::Path;

use anyhow::{Context, Result};
use geminga_shard::{ShardId, Shards};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, disable_transparent_huge_pages, sched_setaffinity};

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
        Self {
            cpus: geminga_shard::allowed_cpus(),
            parallelism: std::thread::available_parallelism().map_or(1, usize::from),
            memory_bytes: installed_bytes.min(control_group_memory_bytes().unwrap_or(u64::MAX)),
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

/// The lowest limit on this process's control group and those above it.
fn control_group_memory_bytes() -> Option<u64> {
    let groups = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limits = Path::new(group).ancestors().filter_map(|group| {
        let file = Path::new("/sys/fs/cgroup").join(group).join("memory.max");
        std::fs::read_to_string(file).ok()?.trim().parse().ok()
    });
    limits.min()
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
