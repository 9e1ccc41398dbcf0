//! The figures that Prometheus's client libraries give for any process.

use std::fs;

use super::text::Kind::{Counter, Gauge};
use super::text::{Family, Labels, Text};

/// `USER_HZ`, the unit of times in `/proc` on x86-64 and Arm.
const TICKS_PER_SECOND: f64 = 100.0;

pub(super) struct Process {
    cpu_seconds: f64,
    start_seconds: f64,
    resident_bytes: f64,
    virtual_bytes: f64,
    threads: f64,
    descriptors: f64,
    descriptors_max: f64,
}

#[rustfmt::skip]
const FAMILIES: &[Family<Process>] = &[
    ("process_cpu_seconds_total", Counter, "Processor time of all threads, in the program and in the kernel.", |it| it.cpu_seconds),
    ("process_start_time_seconds", Gauge, "When the process began, in Unix time.", |it| it.start_seconds),
    ("process_resident_memory_bytes", Gauge, "Memory that is resident.", |it| it.resident_bytes),
    ("process_virtual_memory_bytes", Gauge, "Address space that is mapped.", |it| it.virtual_bytes),
    ("process_threads", Gauge, "Threads.", |it| it.threads),
    ("process_open_fds", Gauge, "Open file descriptors.", |it| it.descriptors),
    ("process_max_fds", Gauge, "The limit on open file descriptors.", |it| it.descriptors_max),
];

impl Process {
    /// `None` without `/proc`, or a descriptor to read it with.
    pub async fn read() -> Option<Self> {
        // Listing a hundred thousand descriptors takes too long for the HTTP thread.
        tokio::task::spawn_blocking(Self::from_proc).await.ok()?
    }

    fn from_proc() -> Option<Self> {
        let [stat, status, limits, system] = ["self/stat", "self/status", "self/limits", "stat"]
            .map(|name| fs::read_to_string(format!("/proc/{name}")).unwrap_or_default());
        // The second field is the program's name, which may hold anything.
        let (_, fields) = stat.rsplit_once(") ")?;
        let seconds = |field: usize| Some(word(fields, field - 3)? / TICKS_PER_SECOND);
        Some(Self {
            cpu_seconds: seconds(14)? + seconds(15)?,
            start_seconds: after(&system, "btime")? + seconds(22)?,
            resident_bytes: after(&status, "VmRSS:")? * 1024.0,
            virtual_bytes: after(&status, "VmSize:")? * 1024.0,
            threads: after(&status, "Threads:")?,
            descriptors: fs::read_dir("/proc/self/fd").ok()?.count() as f64,
            descriptors_max: after(&limits, "Max open files")?,
        })
    }

    pub fn write(&self, text: &mut Text, cluster: &Labels) {
        text.singles(FAMILIES, cluster, self);
    }
}

fn word(text: &str, index: usize) -> Option<f64> {
    text.split_whitespace().nth(index)?.parse().ok()
}

fn after(text: &str, name: &str) -> Option<f64> {
    word(text.lines().find_map(|line| line.strip_prefix(name))?, 0)
}
