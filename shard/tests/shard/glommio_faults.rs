//! The faults of glommio 0.9.0 that only io_uring can have. Those in `executors` and `contract`
//! are tried on epoll too.

use futures::future::join_all;
use geminga_shard::fs::{self, File, Writes};
use geminga_shard::{Io, Shards, ShardsConfig, StartError, allowed_cpus, block_on};
use rustix::process::Resource;
use seccompiler::SeccompAction;

use crate::support::*;

#[test]
fn the_first_file_on_a_device_may_be_empty_or_unwritten() {
    let dir = scratch_dir();
    for allocated in [0, 1 << 20] {
        let path = dir.path().join("first");
        std::fs::File::create(&path)
            .unwrap()
            .set_len(allocated)
            .unwrap();
        // glommio remembers its verdict on a device for each thread.
        on_one_shard(Io::Uring, || async move {
            let file = File::open(&path, Writes::Synced).await.unwrap();
            file.write_at(filled(5, 4096), 0).await.unwrap();
            assert_eq!(*file.read_at(0, 4096).await.unwrap(), [5; 4096]);
        });
    }
}

#[test]
fn file_work_adds_no_threads_of_ours() {
    passes_in_child(|| {
        on_one_shard(Io::Uring, || async {
            let (dir, before) = (scratch_dir(), thread_names().len());
            let create = |n| fs::create_dir_all(dir.path().join(format!("{n}")));
            assert!(
                join_all((0..50).map(create))
                    .await
                    .iter()
                    .all(Result::is_ok)
            );
            assert_eq!(thread_names().len(), before);
        })
    });
}

#[test]
fn each_denied_call_of_io_uring_says_what_to_change_and_nothing_falls_back() {
    for call in IO_URING_CALLS {
        // A filter holds for one thread.
        let denied = move || {
            filter_calls(&[call], SeccompAction::Errno(libc::EPERM as u32));
            let refusal = Shards::start(ShardsConfig {
                cpus: allowed_cpus(),
                io_memory_bytes: 0,
            });
            let refusal = refusal.err().unwrap().to_string();
            assert_one_line(&refusal, "seccomp");
            assert_one_line(&refusal, "--io epoll");
            assert!(matches!(
                block_on(async {}),
                Err(StartError::IoUringDenied(_))
            ));
        };
        std::thread::spawn(denied).join().unwrap();
    }
}

#[test]
fn a_kernel_that_cannot_list_its_operations_is_too_old() {
    let old = || {
        filter_calls(
            &[libc::SYS_io_uring_register],
            SeccompAction::Errno(libc::EINVAL as u32),
        );
        block_on(async {}).unwrap_err().to_string()
    };
    assert_one_line(&std::thread::spawn(old).join().unwrap(), "Linux 5.8");
}

#[test]
fn a_low_memlock_limit_says_what_to_change() {
    passes_in_child(|| {
        set_soft_limit(Resource::Memlock, 64 << 10);
        assert_one_line(
            &block_on(async {}).unwrap_err().to_string(),
            "64 KiB is too low",
        );
    });
}
