//! What only the epoll back end promises: which calls it makes, and on which threads.

use std::io;
use std::path::Path;
use std::time::Duration;

use futures::future::try_join_all;
use geminga_shard::fs::{self, File, Writes};
use geminga_shard::net::Listener;
use geminga_shard::time::timeout;
use geminga_shard::{Io, ShardId, Shards, ShardsConfig, allowed_cpus, block_on};
use rustix::process::Resource;
use seccompiler::SeccompAction;

use crate::support::*;

/// Every kind of call on a file, one at a time.
async fn use_files(dir: &Path) -> io::Result<()> {
    let (dir, bytes) = (dir.join("made"), filled(3, 8192));
    fs::create_dir_all(&dir).await?;
    fs::check_direct_io(&dir).await?;
    let file = File::create(dir.join("a"), Writes::Unsynced).await?;
    file.allocate(1 << 20).await?;
    file.write_at(bytes, 0).await?;
    file.truncate(4096).await?;
    file.sync().await?;
    assert_eq!(*file.read_at(0, 8192).await?, [3; 4096]);
    file.close().await?;
    fs::rename(dir.join("a"), dir.join("b")).await?;
    drop(File::open_read(dir.join("b")).await?);
    fs::sync_dir(&dir).await?;
    fs::space(&dir).await?;
    assert_eq!(fs::list(&dir).await?, ["b"]);
    fs::remove(dir.join("b")).await
}

#[test]
fn once_chosen_no_executor_calls_io_uring_or_locks_memory() {
    passes_in_child(|| {
        set_soft_limit(Resource::Memlock, 0);
        filter_calls(&IO_URING_CALLS, SeccompAction::KillProcess);
        Io::Epoll.choose();
        let work = async || {
            use_files(scratch_dir().path()).await.unwrap();
            connected_pair().await;
        };
        block_on(work()).unwrap();
        let config = ShardsConfig {
            cpus: allowed_cpus(),
            io_memory_bytes: 1 << 20,
        };
        let shards = Shards::start(config).unwrap();
        futures::executor::block_on(shards.spawn_on(ShardId(0), work));
        shards.join();
    });
}

#[test]
fn the_shard_itself_makes_no_call_that_waits_for_a_disk() {
    const WAITING: [libc::c_long; 10] = [
        libc::SYS_openat,
        libc::SYS_close,
        libc::SYS_pread64,
        libc::SYS_pwrite64,
        libc::SYS_fsync,
        libc::SYS_fdatasync,
        libc::SYS_fallocate,
        libc::SYS_ftruncate,
        libc::SYS_getdents64,
        libc::SYS_statfs,
    ];
    passes_in_child(|| {
        let dir = scratch_dir();
        let path = dir.path().to_owned();
        let work = async move || {
            // The workers start now, and so do not inherit the filter.
            use_files(&path).await.unwrap();
            filter_calls(&WAITING, SeccompAction::KillProcess);
            use_files(&path).await.unwrap();
        };
        let shards = start_shards(Io::Epoll, 1);
        futures::executor::block_on(shards.spawn_on(ShardId(0), work));
        // Ending the shard would close its own descriptors.
        std::mem::forget(shards);
    });
}

#[test]
fn each_write_and_sync_is_made_and_its_failure_is_reported() {
    let calls = [
        libc::SYS_pwrite64,
        libc::SYS_pread64,
        libc::SYS_fdatasync,
        libc::SYS_fsync,
        libc::SYS_fallocate,
    ];
    for call in calls {
        let failing = move || {
            let dir = scratch_dir();
            // So that only `sync_dir` syncs a directory.
            std::fs::create_dir(dir.path().join("made")).unwrap();
            filter_calls(&[call], SeccompAction::Errno(libc::EIO as u32));
            Io::Epoll.block_on(use_files(dir.path())).unwrap()
        };
        let error = std::thread::spawn(failing).join().unwrap().unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EIO), "call {call}");
    }
}

#[test]
fn workers_start_on_demand_are_bounded_and_end_with_their_executor() {
    let workers = |kind: &str| {
        thread_names()
            .iter()
            .filter(|name| name.starts_with(kind))
            .count()
    };
    passes_in_child(|| {
        let test = async {
            let dir = scratch_dir();
            assert_eq!(workers("file-"), 0);
            let file = File::create(dir.path().join("file"), Writes::Synced).await?;
            for block in 0..20 {
                file.write_at(filled(1, 4096), block << 12).await?;
            }
            assert_eq!(workers("file-"), 2);
            try_join_all((0..200).map(|block| file.write_at(filled(2, 4096), block << 12))).await?;
            try_join_all((0..200).map(|block| file.read_at(block << 12, 4096))).await?;
            io::Result::Ok([workers("file-writer"), workers("file-reader")])
        };
        let [writers, readers] = Io::Epoll.block_on(test).unwrap().unwrap();
        assert!((2..=8).contains(&writers) && (1..=8).contains(&readers));
        // A thread is listed for a moment after it has been joined.
        let deadline = std::time::Instant::now() + Duration::from_secs(60);
        while workers("file-") > 0 {
            assert!(std::time::Instant::now() < deadline, "a worker lives on");
            std::thread::yield_now();
        }
    });
}

#[test]
fn a_listener_outlasts_a_shortage_of_watches() {
    let test = async || {
        let listener = Listener::bind(any_port()).unwrap();
        filter_calls(
            &[libc::SYS_epoll_ctl],
            SeccompAction::Errno(libc::ENOSPC as u32),
        );
        let mut accepting = Box::pin(accept(&listener));
        assert!(
            timeout(Duration::from_millis(1), &mut accepting)
                .await
                .is_err()
        );
        let _client = std::net::TcpStream::connect(listener.local_addr()).unwrap();
        let error = read_to_end(&accepting.await).await.1.unwrap_err();
        assert_one_line(&error.to_string(), "fs.epoll.max_user_watches");
    };
    let filtered = std::thread::spawn(move || Io::Epoll.block_on(test()).unwrap());
    filtered.join().unwrap();
}
