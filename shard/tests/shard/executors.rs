//! What a real executor must do on io_uring and on epoll alike. Most of it is something that
//! glommio 0.9.0 gets wrong.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on as wait;
use futures::future::{join, join_all};
use geminga_shard::fs::{self, File, Writes};
use geminga_shard::net::{self, Listener, Stream};
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, sleep, timeout};
use geminga_shard::{
    Io, Pacer, ShardId, Shards, ShardsConfig, allowed_cpus, mailbox, spawn, spawn_background,
    yield_now,
};
use rustix::net::SendFlags;
use rustix::process::Resource;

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

/// Shards that share a CPU are often descheduled for longer than their preemption timer.
#[test]
fn shards_crowded_onto_one_cpu_keep_running() {
    for io in each_io() {
        let config = ShardsConfig {
            cpus: vec![allowed_cpus()[0]; 6],
            io_memory_bytes: 0,
        };
        let shards = Shards::start_on(io, config).unwrap();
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
}

#[test]
fn pending_tasks_are_dropped_when_the_shards_end() {
    for io in each_io() {
        let shards = start_shards(io, 2);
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
}

#[test]
fn a_blocking_call_in_flight_finishes_before_the_executor_ends() {
    for io in each_io() {
        let dir = scratch_dir();
        let deep = dir.path().join("a/b/c/d");
        io.block_on(async {
            timeout(Duration::ZERO, fs::create_dir_all(&deep))
                .await
                .ok()
        })
        .unwrap();
        assert!(deep.exists());
    }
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
        each_io().for_each(|io| {
            on_one_shard(io, || async {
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
        })
    });
}

#[test]
fn accept_waits_out_a_shortage_of_descriptors_without_spinning() {
    passes_in_child(|| {
        each_io().for_each(|io| {
            on_one_shard(io, || async {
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
        })
    });
}

#[test]
fn a_file_may_be_removed_while_it_is_being_opened() {
    for io in each_io() {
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
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| io.block_on(open_often)));
            stop.stop();
            outcome.unwrap().unwrap();
        });
    }
}

#[test]
fn a_flood_of_wakes_from_another_thread_is_coalesced() {
    for io in each_io() {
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
        assert_eq!(io.block_on(test).unwrap(), 1);
    }
}

/// Counted in slices of the background task, so that a slow machine makes no difference.
#[test]
fn paced_background_work_lets_a_socket_be_served_within_a_few_slices() {
    for io in each_io() {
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
        let slices = io.block_on(test).unwrap();
        assert!(slices <= 3, "{slices} slices");
    }
}

/// The system may hold the thread up for a slice now and then, but not each time.
#[test]
fn time_spent_waiting_uses_up_no_slice() {
    for io in each_io() {
        let test = async {
            let mut went_on = 0;
            for _ in 0..20 {
                let mut pacer = Pacer::new();
                sleep(MS).await;
                went_on += usize::from(pacer.pace().now_or_never().is_some());
            }
            went_on
        };
        assert_ne!(io.block_on(test).unwrap(), 0, "{io:?}");
    }
}

#[test]
fn a_background_task_that_yields_waits_for_one_look_at_io() {
    for io in each_io() {
        let yielding = async {
            let before = geminga_shard::load().runs.count();
            for _ in 0..1000 {
                yield_now().await;
            }
            geminga_shard::load().runs.count() - before
        };
        let runs = io.block_on(async { spawn_background(yielding).await });
        assert!(runs.as_ref().unwrap() < &1400, "{io:?}: {runs:?}");
    }
}

#[test]
fn a_crowd_of_background_tasks_lets_a_socket_be_served_within_a_few_of_them() {
    for io in each_io() {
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
        let ran = io.block_on(test).unwrap();
        assert!(ran <= 3, "{ran} ran first");
    }
}

#[test]
fn a_foreground_that_never_rests_leaves_the_background_a_share() {
    for io in each_io() {
        let test = async {
            spawn(poll_fn(|cx| {
                cx.waker().wake_by_ref();
                Poll::<()>::Pending
            }));
            join_all((0..100).map(|number| spawn_background(async move { number }))).await
        };
        assert_eq!(io.block_on(test).unwrap(), Vec::from_iter(0..100));
    }
}

#[test]
fn tasks_that_never_wait_for_io_do_not_starve_timers() {
    for io in each_io() {
        let test = async {
            let (ping, mut pinged) = mailbox::channel(1);
            spawn(async move { while ping.send(()).await.is_ok() {} });
            let rally = async { while pinged.recv().await.is_some() {} };
            assert!(timeout(5 * MS, rally).await.is_err());
        };
        io.block_on(test).unwrap();
    }
}

#[test]
fn tmpfs_says_what_to_change() {
    for io in each_io() {
        let refusal = io
            .block_on(fs::check_direct_io("/dev/shm"))
            .unwrap()
            .unwrap_err();
        assert_one_line(&refusal.to_string(), "/dev/shm is in memory (tmpfs)");
    }
}

#[test]
fn a_cpu_that_is_not_ours_is_refused() {
    for io in each_io() {
        let refusal = Shards::start_on(
            io,
            ShardsConfig {
                cpus: vec![100_000],
                io_memory_bytes: 0,
            },
        )
        .err();
        assert_one_line(&refusal.unwrap().to_string(), "CPU 100000 is not available");
    }
}

fn panic_on_a_shard(io: Io) {
    let output = in_child(|| {
        set_soft_limit(Resource::Core, 0);
        let shards = start_shards(io, 2);
        shards.spawn_on(ShardId(1), || async {
            drop(spawn(async { panic!("a detached task failed") }))
        });
        std::thread::sleep(Duration::from_secs(30));
    });
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    assert!(String::from_utf8_lossy(&output.stderr).contains("a detached task failed"));
}

#[test]
fn a_panic_on_a_uring_shard_aborts_the_process() {
    panic_on_a_shard(Io::Uring);
}

#[test]
fn a_panic_on_an_epoll_shard_aborts_the_process() {
    panic_on_a_shard(Io::Epoll);
}

#[test]
fn a_panic_in_any_task_comes_out_of_block_on() {
    for io in each_io() {
        let test = async || {
            spawn(async { panic!("a detached task failed") });
            pending::<()>().await
        };
        let panic = std::panic::catch_unwind(|| io.block_on(test())).unwrap_err();
        assert_eq!(panic.downcast_ref(), Some(&"a detached task failed"));
    }
}

/// The flags of the descriptor that this process has for a file.
fn open_flags(path: &std::path::Path) -> libc::c_int {
    let mut descriptors = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let found = descriptors.find(|entry| entry.path().read_link().is_ok_and(|it| it == path));
    let info = std::path::Path::new("/proc/self/fdinfo").join(found.unwrap().file_name());
    let info = std::fs::read_to_string(info).unwrap();
    let flags = info.lines().find_map(|line| line.strip_prefix("flags:"));
    libc::c_int::from_str_radix(flags.unwrap().trim(), 8).unwrap()
}

#[test]
fn files_bypass_the_cache_and_only_synced_ones_sync_each_write() {
    const DURABLE: libc::c_int = libc::O_DIRECT | libc::O_DSYNC;
    on_each_io(async || {
        let scratch = scratch_dir();
        let dir = scratch.path().canonicalize().unwrap();
        let check = |file: std::io::Result<File>, expected| {
            assert_eq!(
                open_flags(file.as_ref().unwrap().path()) & DURABLE,
                expected
            );
        };
        for name in ["c", "d", "e"] {
            std::fs::write(dir.join(name), b"x").unwrap();
        }
        // glommio's trial descriptor for a device closes in its own time.
        File::create(dir.join("first"), Writes::Unsynced)
            .await
            .unwrap();
        check(File::create(dir.join("a"), Writes::Synced).await, DURABLE);
        check(
            File::create(dir.join("b"), Writes::Unsynced).await,
            libc::O_DIRECT,
        );
        check(File::open(dir.join("c"), Writes::Synced).await, DURABLE);
        check(
            File::open(dir.join("d"), Writes::Unsynced).await,
            libc::O_DIRECT,
        );
        check(File::open_read(dir.join("e")).await, libc::O_DIRECT);
    });
}

#[test]
fn a_write_that_is_dropped_on_its_way_stores_its_own_bytes_or_none() {
    for io in each_io() {
        let dir = scratch_dir();
        let (path, other) = (dir.path().join("file"), dir.path().join("other"));
        let test = async {
            let file = File::create(&path, Writes::Synced).await.unwrap();
            file.allocate(64 << 12).await.unwrap();
            for block in 0..64 {
                let write = file.write_at(filled(block + 1, 4096), u64::from(block) << 12);
                assert!(write.now_or_never().is_none());
                // This would get the write's memory, had that been freed.
                drop(filled(0xff, 4096));
            }
            // And this its descriptor.
            file.close().await.unwrap();
            File::create(&other, Writes::Unsynced).await.unwrap();
        };
        io.block_on(test).unwrap();
        assert_eq!(std::fs::read(&other).unwrap(), []);
        for (block, own) in std::fs::read(&path).unwrap().chunks(4096).zip(1..) {
            assert!(block == [own; 4096] || io == Io::Uring && block == [0; 4096]);
        }
    }
}

#[test]
fn file_results_do_not_count_as_wakes_from_other_threads() {
    on_each_io(async || {
        let dir = scratch_dir();
        let file = File::create(dir.path().join("file"), Writes::Synced)
            .await
            .unwrap();
        let before = geminga_shard::wakes_from_other_threads();
        file.write_at(filled(1, 4096), 0).await.unwrap();
        file.read_at(0, 4096).await.unwrap();
        assert_eq!(geminga_shard::wakes_from_other_threads(), before);
    });
}

/// Only the quickest counts, so a busy machine makes no difference.
#[test]
fn timers_are_finer_than_a_millisecond() {
    on_each_io(async || {
        for _ in 0..10_000 {
            let start = time::now();
            sleep(MS / 10).await;
            if start.elapsed() < MS {
                return;
            }
        }
        panic!("every sleep took a millisecond");
    });
}

#[test]
fn sockets_that_are_ready_and_left_alone_let_the_shard_sleep() {
    on_each_io(async || {
        let (client, server) = connected_pair().await;
        assert!(timeout(MS, read_to_end(&server)).await.is_err());
        write_all(&client, &[b"unread"]).await.unwrap();
        drop(client);
        let ticks = cpu_ticks();
        sleep(300 * MS).await;
        assert!(cpu_ticks() - ticks < 10, "of about 30 that passed");
    });
}

#[test]
fn a_connect_to_a_closed_port_is_refused() {
    on_each_io(async || {
        // The port stays ours, so nothing else can come to listen there.
        let (_client, server) = connected_pair().await;
        let refusal = Stream::connect(server.peer_addr()).await.err().unwrap();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    });
}

/// It makes a read stop short with more to come, and no further event tells of that.
#[test]
fn urgent_data_does_not_hide_what_follows_it() {
    on_each_io(async || {
        let listener = Listener::bind(any_port()).unwrap();
        let client = std::net::TcpStream::connect(listener.local_addr()).unwrap();
        let server = accept(&listener).await;
        for (bytes, flags) in [
            (&b"one!"[..], SendFlags::OOB),
            (b" two", SendFlags::empty()),
        ] {
            rustix::net::send(&client, bytes, flags).unwrap();
        }
        drop(client);
        assert_eq!(read_to_end(&server).await.0, b"one two");
    });
}

#[test]
fn a_pair_joins_two_shards_and_holds_its_writer_back() {
    for io in each_io() {
        let (shards, [near, far]) = (start_shards(io, 2), net::pair().unwrap());
        shards.spawn_on(ShardId(0), async move || {
            write_all(&near.bind(), &[&vec![7; 4 << 20]]).await.unwrap()
        });
        let read = shards.spawn_on(ShardId(1), async move || read_to_end(&far.bind()).await);
        let (received, ending) = wait(read);
        ending.unwrap();
        assert!(received == vec![7; 4 << 20]);
        shards.join();
    }
}
