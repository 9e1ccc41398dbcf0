//! One test for each fault of glommio 0.9.0 that the back end contains. The vectored write, the
//! dropped accept and the shared port are covered in `contract`.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::os::unix::process::ExitStatusExt;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::executor::block_on as wait;
use futures::future::{join, join_all};
use geminga_shard::fs::{self, File, Writes};
use geminga_shard::net::{Listener, Stream};
use geminga_shard::sync::Stop;
use geminga_shard::time::{sleep, timeout};
use geminga_shard::{
    Pacer, ShardId, Shards, ShardsConfig, StartError, allowed_cpus, block_on, mailbox, spawn,
    spawn_background, yield_now,
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::*;

const MS: Duration = Duration::from_millis(1);

fn count_entries(dir: &str) -> usize {
    std::fs::read_dir(dir).unwrap().count()
}

/// A field of `/proc/thread-self/stat`, numbered as in proc(5).
fn thread_stat(field: usize) -> u64 {
    let stat = std::fs::read_to_string("/proc/thread-self/stat").unwrap();
    stat.rsplit_once(") ")
        .unwrap()
        .1
        .split(' ')
        .nth(field - 3)
        .unwrap()
        .parse()
        .unwrap()
}

fn cpu_ticks() -> u64 {
    thread_stat(14) + thread_stat(15)
}

fn resident_pages() -> u64 {
    thread_stat(24)
}

fn set_soft_limit(resource: Resource, limit: u64) {
    setrlimit(
        resource,
        Rlimit {
            current: Some(limit),
            ..getrlimit(resource)
        },
    )
    .unwrap();
}

fn on_one_shard<F: Future<Output = ()> + 'static>(test: impl FnOnce() -> F + Send + 'static) {
    let config = ShardsConfig {
        cpus: vec![allowed_cpus()[0]],
        io_memory_bytes: 64 << 20,
    };
    let shards = Shards::start(config).unwrap();
    wait(shards.spawn_on(ShardId(0), test));
    shards.join();
}

/// Shards that share a CPU are often descheduled for longer than their preemption timer.
#[test]
fn shards_crowded_onto_one_cpu_keep_running() {
    let config = ShardsConfig {
        cpus: vec![allowed_cpus()[0]; 6],
        io_memory_bytes: 0,
    };
    let shards = Shards::start(config).unwrap();
    let busy = || async {
        for _ in 0..2000 {
            let start = std::time::Instant::now();
            while start.elapsed() < Duration::from_micros(10) {}
            yield_now().await;
        }
    };
    wait(join_all(
        (0..6).map(|shard| shards.spawn_on(ShardId(shard), busy)),
    ));
    shards.join();
}

#[test]
fn pending_tasks_are_dropped_when_the_shards_end() {
    let shards = start_shards(2);
    let held = Arc::new(());
    let clone = held.clone();
    wait(shards.spawn_on(ShardId(1), || async {
        spawn(async move {
            let _held = (clone, connected_pair().await);
            join(sleep(Duration::from_secs(3600)), pending::<()>()).await
        });
        sleep(MS).await;
    }));
    assert_eq!(Arc::strong_count(&held), 2);
    shards.join();
    assert_eq!(Arc::strong_count(&held), 1);
}

#[test]
fn a_blocking_call_in_flight_finishes_before_the_executor_ends() {
    let dir = scratch_dir();
    let deep = dir.path().join("a/b/c/d");
    block_on(async {
        timeout(Duration::ZERO, fs::create_dir_all(&deep))
            .await
            .ok()
    })
    .unwrap();
    assert!(deep.exists());
}

#[test]
fn connections_timers_and_tasks_that_come_and_go_leave_nothing() {
    async fn churn(listener: &Listener, rounds: usize) {
        let stop = Stop::new();
        for _ in 0..rounds / 50 {
            let mut tasks = Vec::new();
            for _ in 0..50 {
                let client = Stream::connect(listener.local_addr()).await.unwrap();
                let (server, stop) = (accept(listener).await.into_portable().bind(), stop.clone());
                tasks.push(spawn(async move {
                    let never = join(
                        read_to_end(&server),
                        join(stop.wait(), sleep(Duration::MAX)),
                    );
                    assert!(timeout(Duration::from_micros(100), never).await.is_err());
                    drop(client);
                }));
            }
            join_all(tasks).await;
        }
    }
    passes_in_child(|| {
        on_one_shard(|| async {
            let listener = Listener::bind(any_port()).unwrap();
            churn(&listener, 1000).await;
            let before = (count_entries("/proc/self/fd"), resident_pages());
            churn(&listener, 10_000).await;
            assert_eq!(count_entries("/proc/self/fd"), before.0);
            // Under 100 bytes for each connection.
            assert!(
                resident_pages() < before.1 + 240,
                "{before:?} {}",
                resident_pages()
            );
        })
    });
}

#[test]
fn accept_waits_out_a_shortage_of_descriptors_without_spinning() {
    passes_in_child(|| {
        on_one_shard(|| async {
            let listener = Listener::bind(any_port()).unwrap();
            let _client = Stream::connect(listener.local_addr()).await.unwrap();
            let ticks = cpu_ticks();
            set_soft_limit(Resource::Nofile, 64);
            let hoard: Vec<_> =
                std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
            let release = async {
                sleep(500 * MS).await;
                drop(hoard);
            };
            join(accept(&listener), release).await;
            assert!(cpu_ticks() - ticks < 10, "of about 50 that passed");
        })
    });
}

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
        on_one_shard(|| async move {
            let file = File::open(&path, Writes::Synced).await.unwrap();
            file.write_at(filled(5, 4096), 0).await.unwrap();
            assert_eq!(*file.read_at(0, 4096).await.unwrap(), [5; 4096]);
        });
    }
}

#[test]
fn a_file_may_be_removed_while_it_is_being_opened() {
    let dir = scratch_dir();
    let (path, stop) = (dir.path().join("fleeting"), Stop::new());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.is_stopped() {
                std::fs::write(&path, b"x").unwrap();
                std::fs::remove_file(&path).unwrap();
            }
        });
        let open_often = async {
            for _ in 0..300 {
                if let Err(error) = File::open_read(&path).await {
                    assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
                }
            }
        };
        let outcome =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| block_on(open_often)));
        stop.stop();
        outcome.unwrap().unwrap();
    });
}

#[test]
fn a_flood_of_wakes_from_another_thread_is_coalesced() {
    let test = async {
        let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
        // The shard is held meanwhile, so none of them is served.
        let flood = move || {
            vec![waker; 100_000]
                .into_iter()
                .for_each(std::task::Waker::wake)
        };
        std::thread::spawn(flood).join().unwrap();
        yield_now().await;
        geminga_shard::wakes_from_other_threads()
    };
    assert_eq!(block_on(test).unwrap(), 1);
}

/// Counted in slices of the background task, so that a slow machine makes no difference.
#[test]
fn paced_background_work_lets_a_socket_be_served_within_a_few_slices() {
    let test = async {
        let (client, server) = connected_pair().await;
        let served = Rc::new(Cell::new(false));
        let flag = served.clone();
        spawn(async move { flag.set(read_to_end(&server).await.1.is_ok()) });
        sleep(MS).await;
        let work = async move {
            let mut pacer = Pacer::new();
            client.shutdown();
            let mut slices = 0;
            while !served.get() {
                std::thread::sleep(Duration::from_micros(100));
                pacer.pace().await;
                slices += 1;
            }
            slices
        };
        spawn_background(work).await
    };
    let slices = block_on(test).unwrap();
    assert!(slices <= 3, "{slices} slices");
}

#[test]
fn a_crowd_of_background_tasks_lets_a_socket_be_served_within_a_few_of_them() {
    let test = async {
        let (client, server) = connected_pair().await;
        let ran = Rc::new(Cell::new(0));
        let counted = ran.clone();
        let served = spawn(async move { read_to_end(&server).await.1.map(|()| counted.get()) });
        sleep(MS).await;
        for ran in vec![ran; 100] {
            spawn_background(async move {
                std::thread::sleep(Duration::from_micros(100));
                ran.update(|count| count + 1);
            });
        }
        client.shutdown();
        served.await.unwrap()
    };
    let ran = block_on(test).unwrap();
    assert!(ran <= 3, "{ran} ran first");
}

#[test]
fn a_foreground_that_never_rests_leaves_the_background_a_share() {
    let test = async {
        spawn(poll_fn(|cx| {
            cx.waker().wake_by_ref();
            Poll::<()>::Pending
        }));
        join_all((0..100).map(|number| spawn_background(async move { number }))).await
    };
    assert_eq!(block_on(test).unwrap(), Vec::from_iter(0..100));
}

#[test]
fn tasks_that_never_wait_for_io_do_not_starve_timers() {
    let test = async {
        let (ping, mut pinged) = mailbox::channel(1);
        spawn(async move { while ping.send(()).await.is_ok() {} });
        let rally = async { while pinged.recv().await.is_some() {} };
        assert!(timeout(5 * MS, rally).await.is_err());
    };
    block_on(test).unwrap();
}

#[test]
fn file_work_adds_no_threads_of_ours() {
    fn our_threads() -> usize {
        let name = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("comm")).ok();
        let names = std::fs::read_dir("/proc/self/task")
            .unwrap()
            .filter_map(|task| name(task.ok()?));
        names.filter(|name| !name.starts_with("iou-")).count()
    }
    passes_in_child(|| {
        on_one_shard(|| async {
            let (dir, before) = (scratch_dir(), our_threads());
            let create = |n| fs::create_dir_all(dir.path().join(format!("{n}")));
            assert!(
                join_all((0..50).map(create))
                    .await
                    .iter()
                    .all(Result::is_ok)
            );
            assert_eq!(our_threads(), before);
        })
    });
}

fn assert_one_line(message: &str, advice: &str) {
    assert!(
        message.contains(advice) && !message.contains('\n'),
        "{message}"
    );
}

#[test]
fn denied_io_uring_says_what_to_change() {
    passes_in_child(|| {
        let rules = [(libc::SYS_io_uring_setup, vec![])].into();
        let deny = SeccompAction::Errno(libc::EPERM as u32);
        let filter = SeccompFilter::new(
            rules,
            SeccompAction::Allow,
            deny,
            std::env::consts::ARCH.try_into().unwrap(),
        );
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();

        let refusal = Shards::start(ShardsConfig {
            cpus: allowed_cpus(),
            io_memory_bytes: 0,
        })
        .err();
        assert_one_line(&refusal.unwrap().to_string(), "seccomp");
        assert!(matches!(
            block_on(async {}),
            Err(StartError::IoUringDenied(_))
        ));
    });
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

#[test]
fn tmpfs_says_what_to_change() {
    let refusal = block_on(fs::check_direct_io("/dev/shm"))
        .unwrap()
        .unwrap_err();
    assert_one_line(&refusal.to_string(), "/dev/shm is in memory (tmpfs)");
}

#[test]
fn a_cpu_that_is_not_ours_is_refused() {
    let refusal = Shards::start(ShardsConfig {
        cpus: vec![100_000],
        io_memory_bytes: 0,
    })
    .err();
    assert_one_line(&refusal.unwrap().to_string(), "CPU 100000 is not available");
}

#[test]
fn a_panic_on_a_shard_aborts_the_process() {
    let output = in_child(|| {
        set_soft_limit(Resource::Core, 0);
        let shards = start_shards(2);
        shards.spawn_on(ShardId(1), || async {
            drop(spawn(async { panic!("a detached task failed") }))
        });
        std::thread::sleep(Duration::from_secs(30));
    });
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8_lossy(&output.stderr).contains("a detached task failed"));
}

#[test]
#[should_panic(expected = "a detached task failed")]
fn a_panic_in_any_task_comes_out_of_block_on() {
    let test = async {
        spawn(async { panic!("a detached task failed") });
        pending::<()>().await
    };
    block_on(test).unwrap();
}
