//! What all back ends must do alike. Each test runs on io_uring, on epoll and then in the simulator.

use std::cell::Cell;
use std::io::ErrorKind;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures::future::{join, join_all};
use geminga_shard::fs::{self, BLOCK_BYTES, DirLock, File, Writes};
use geminga_shard::net::{self, Listener, Stream};
use geminga_shard::sync::Stop;
use geminga_shard::time::{self, TimedOut, sleep, timeout};
use geminga_shard::{sim, spawn, spawn_background, yield_now};

use crate::support::*;

const MS: Duration = Duration::from_millis(1);

fn on_all(test: impl AsyncFn(&Path)) {
    on_each_io(async || test(scratch_dir().path()).await);
    for seed in sim::seeds(20) {
        sim::run(seed, test(Path::new("/")));
    }
}

#[test]
fn a_dropped_task_runs_on_and_none_starts_before_its_spawner_yields() {
    on_all(async |_| {
        let done = Rc::new(Cell::new(false));
        let flag = done.clone();
        drop(spawn(async move { flag.set(true) }));
        assert!(!done.get());
        while !done.get() {
            yield_now().await;
        }
        assert_eq!(spawn_background(async { 7 }).await, 7);
    });
}

#[test]
fn timers_never_fire_early_and_an_earlier_one_overtakes() {
    on_all(async |_| {
        let start = time::now();
        let _far_off = spawn(sleep(Duration::MAX));
        sleep(MS).await;
        assert_eq!(
            timeout(5 * MS, sleep(Duration::from_secs(3600))).await,
            Err(TimedOut)
        );
        assert!(start.elapsed() >= 6 * MS);
        assert_eq!(timeout(Duration::from_secs(3600), sleep(MS)).await, Ok(()));
    });
}

#[test]
fn files_hold_what_concurrent_writes_put_there() {
    on_all(async |dir| {
        let path = dir.join("file");
        let file = File::create(&path, Writes::Synced).await.unwrap();
        file.allocate(16 * BLOCK_BYTES as u64).await.unwrap();
        let write =
            |block: u8| file.write_at(filled(block + 1, BLOCK_BYTES), u64::from(block) * 4096);
        assert!(join_all((0..8).map(write)).await.iter().all(Result::is_ok));
        assert_eq!(file.len().await.unwrap(), 16 * 4096);
        file.truncate(9 * 4096 + 10).await.unwrap();
        file.sync().await.unwrap();
        file.close().await.unwrap();
        assert!(file.sync().await.is_err());

        let file = File::open_read(&path).await.unwrap();
        assert_eq!(*file.read_at(4094, 4).await.unwrap(), [1, 1, 2, 2]);
        assert_eq!(
            *file.read_at(8 * 4096, 1 << 20).await.unwrap(),
            [0; 4096 + 10]
        );
        assert!(file.read_at(1 << 20, 4096).await.unwrap().is_empty());
        assert!(file.write_at(filled(0, 4096), 0).await.is_err());

        let file = File::create(&path, Writes::Unsynced).await.unwrap();
        assert_eq!(file.len().await.unwrap(), 0);
        let unaligned = file.write_at(filled(0, 512), 0).await.unwrap_err();
        assert_eq!(unaligned.kind(), ErrorKind::InvalidInput);
    });
}

#[test]
fn an_open_file_outlives_its_name() {
    on_all(async |dir| {
        let dir = dir.join("a/b");
        fs::create_dir_all(&dir).await.unwrap();
        fs::check_direct_io(&dir).await.unwrap();
        let file = File::create(dir.join("z"), Writes::Unsynced).await.unwrap();
        File::create(dir.join("m"), Writes::Unsynced).await.unwrap();
        file.write_at(filled(9, 4096), 0).await.unwrap();
        fs::rename(dir.join("z"), dir.join("c")).await.unwrap();
        fs::sync_dir(&dir).await.unwrap();
        assert_eq!(fs::list(&dir).await.unwrap(), ["c", "m"]);

        fs::remove(dir.join("c")).await.unwrap();
        assert_eq!(file.len().await.unwrap(), 4096);
        assert_eq!(*file.read_at(0, 4096).await.unwrap(), [9; 4096]);
        let gone = File::open(dir.join("c"), Writes::Synced)
            .await
            .err()
            .unwrap();
        assert_eq!(gone.kind(), ErrorKind::NotFound);
        let space = fs::space(&dir).await.unwrap();
        assert!(0 < space.available && space.available <= space.total);
    });
}

#[test]
fn a_locked_directory_says_what_to_do() {
    on_all(async |dir| {
        let _held = DirLock::acquire(dir).unwrap();
        let refusal = DirLock::acquire(dir).err().unwrap().to_string();
        assert!(
            refusal.contains(dir.to_str().unwrap()) && refusal.contains("--data-dir"),
            "{refusal}"
        );
    });
}

#[test]
fn a_busy_port_is_refused_and_a_closed_one_is_free_at_once() {
    on_all(async |_| {
        let first = Listener::bind(any_port()).unwrap();
        let address = first.local_addr();
        assert_eq!(
            Listener::bind(address).err().unwrap().kind(),
            ErrorKind::AddrInUse
        );
        assert!(timeout(MS, accept(&first)).await.is_err());
        drop(first);
        Listener::bind(address).unwrap();
    });
}

#[test]
fn every_slice_arrives_in_order_through_a_socket_that_fills_up() {
    on_all(async |_| {
        let bytes: Vec<u8> = (0..6_000_000u32).map(|n| (n % 251) as u8).collect();
        let mut parts: Vec<&[u8]> = bytes.chunks(3001).collect();
        parts.insert(0, &[]);
        let (client, server) = connected_pair().await;
        let send = async {
            write_all(&client, &parts).await.unwrap();
            client.shutdown();
        };
        let receive_late = async {
            sleep(5 * MS).await;
            read_to_end(&server).await
        };
        let ((), (received, ending)) = join(send, receive_late).await;
        ending.unwrap();
        assert!(received == bytes);
    });
}

#[test]
fn shutdown_wakes_a_reader_and_a_closed_peer_fails_writes() {
    on_all(async |_| {
        let (client, server) = connected_pair().await;
        let reading = server.clone();
        let reader = spawn(async move { read_to_end(&reading).await.0 });
        sleep(MS).await;
        server.shutdown();
        assert!(reader.await.is_empty());
        drop(server);
        while write_all(&client, &[b"anyone there?"]).await.is_ok() {
            sleep(MS).await;
        }
    });
}

#[test]
fn a_portable_stream_keeps_its_unread_bytes() {
    on_all(async |_| {
        let (client, server) = connected_pair().await;
        write_all(&client, &[b"before, "]).await.unwrap();
        let (peer, portable) = (server.peer_addr(), server.into_portable());
        write_all(&client, &[b"after"]).await.unwrap();
        drop(client);
        let server = portable.bind();
        assert_eq!(server.peer_addr(), peer);
        assert_eq!(read_to_end(&server).await.0, b"before, after");
    });
}

#[test]
fn accept_ends_on_stop_and_loses_nothing_when_dropped() {
    on_all(async |_| {
        let listener = Listener::bind(any_port()).unwrap();
        let address = listener.local_addr();
        let clients = spawn(async move {
            for _ in 0..100 {
                Stream::connect(address).await.unwrap();
            }
        });
        let mut accepted = 0;
        while accepted < 100 {
            accepted += timeout(Duration::from_micros(20), accept(&listener))
                .await
                .iter()
                .count();
        }
        clients.await;

        let stop = Stop::new();
        let stop_soon = async {
            sleep(MS).await;
            stop.stop();
        };
        assert!(
            join(listener.accept(&stop), stop_soon)
                .await
                .0
                .unwrap()
                .is_none()
        );
    });
}

#[test]
fn names_resolve() {
    on_all(async |_| {
        let addresses = net::resolve("localhost:6650").await.unwrap();
        assert!(addresses[0].ip().is_loopback() && addresses[0].port() == 6650);
        assert!(net::resolve("localhost").await.is_err());
    });
}
