//! Helpers that the test modules share.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::process::{Command, Output};

use geminga_shard::fs::IoBuffer;
use geminga_shard::net::{Listener, Stream};
use geminga_shard::sync::Stop;
use geminga_shard::{Budget, BufferPool, Io, ShardId, Shards, ShardsConfig, allowed_cpus};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use tempfile::TempDir;

/// On the disk that holds the build, since /tmp may be in memory.
pub fn scratch_dir() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn start_shards(io: Io, count: usize) -> Shards {
    let cpus = allowed_cpus().into_iter().cycle().take(count).collect();
    let config = ShardsConfig {
        cpus,
        io_memory_bytes: 1 << 20,
    };
    Shards::start_on(io, config).unwrap()
}

/// Each real back end in turn. A failing test's output shows which it was on.
pub fn each_io() -> impl Iterator<Item = Io> {
    Io::ALL.into_iter().inspect(|io| println!("on {io}"))
}

pub fn on_each_io(test: impl AsyncFn()) {
    each_io().for_each(|io| io.block_on(test()).unwrap());
}

pub fn on_one_shard<F: Future<Output = ()> + 'static>(
    io: Io,
    test: impl FnOnce() -> F + Send + 'static,
) {
    let shards = start_shards(io, 1);
    futures::executor::block_on(shards.spawn_on(ShardId(0), test));
    shards.join();
}

pub fn set_soft_limit(resource: Resource, limit: u64) {
    let limits = Rlimit {
        current: Some(limit),
        ..getrlimit(resource)
    };
    setrlimit(resource, limits).unwrap();
}

/// Has these system calls, by this thread and any that it starts, meet with `action`.
pub fn filter_calls(calls: &[libc::c_long], action: SeccompAction) {
    let rules = calls.iter().map(|call| (*call, Vec::new())).collect();
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(rules, SeccompAction::Allow, action, arch).unwrap();
    seccompiler::apply_filter(&BpfProgram::try_from(filter).unwrap()).unwrap();
}

pub const IO_URING_CALLS: [libc::c_long; 3] = [
    libc::SYS_io_uring_setup,
    libc::SYS_io_uring_register,
    libc::SYS_io_uring_enter,
];

/// The names of this process's threads, but for those that the kernel starts for io_uring.
pub fn thread_names() -> Vec<String> {
    let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let names = tasks.filter_map(|task| Some(name(task.ok()?)?.trim().to_owned()));
    names.filter(|name| !name.starts_with("iou-")).collect()
}

#[track_caller]
pub fn assert_one_line(message: &str, advice: &str) {
    assert!(
        message.contains(advice) && !message.contains('\n'),
        "{message}"
    );
}

pub fn filled(byte: u8, len: usize) -> IoBuffer {
    let mut buffer = IoBuffer::new(len);
    buffer.fill(byte);
    buffer
}

pub fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

pub async fn accept(listener: &Listener) -> Stream {
    listener.accept(&Stop::new()).await.unwrap().unwrap()
}

pub async fn connected_pair() -> (Stream, Stream) {
    let listener = Listener::bind(any_port()).unwrap();
    let client = Stream::connect(listener.local_addr()).await.unwrap();
    (client, accept(&listener).await)
}

pub async fn write_all(stream: &Stream, parts: &[&[u8]]) -> io::Result<()> {
    let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let sent = poll_fn(|cx| stream.poll_write(cx, rest)).await?;
        IoSlice::advance_slices(&mut rest, sent);
    }
    Ok(())
}

/// Everything up to the end of the stream, and how it ended.
pub async fn read_to_end(stream: &Stream) -> (Vec<u8>, io::Result<()>) {
    let pool = BufferPool::new(Budget::new(1 << 20));
    let mut received = Vec::new();
    loop {
        let mut buffer = pool.take(16 << 10);
        match poll_fn(|cx| stream.poll_read(cx, &mut buffer)).await {
            Ok(0) => return (received, Ok(())),
            Ok(_) => received.extend_from_slice(&buffer),
            Err(error) => return (received, Err(error)),
        }
    }
}

/// Runs `body` in a process of its own, by running the calling test again there, and gives that
/// process's output. For tests that abort, change limits or count what the process holds.
pub fn in_child(body: impl FnOnce()) -> Output {
    const MARK: &str = "GEMINGA_TEST_CHILD";
    if std::env::var_os(MARK).is_some() {
        body();
        std::process::exit(0);
    }
    let test = std::thread::current()
        .name()
        .expect("a test's thread has its name")
        .to_owned();
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child
        .args([&test, "--exact", "--nocapture"])
        .env(MARK, "1")
        .output()
        .unwrap();
    assert!(
        String::from_utf8_lossy(&output.stdout).contains("running 1 test"),
        "{output:?}"
    );
    output
}

pub fn passes_in_child(body: impl FnOnce()) {
    let output = in_child(body);
    assert!(
        output.status.success(),
        "{}\n{}{}",
        output.status,
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
}
