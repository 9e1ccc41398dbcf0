//! Starting, being refused a start, and stopping.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use geminga_netproto::client::{ConsumerOptions, Outgoing, ProducerOptions};
use geminga_netproto::pulsar::proto::CommandConnect;
use rustix::process::{Resource, Rlimit, Signal, getrlimit, prlimit};

use crate::support::{
    Process, Server, Socket, assert_refused, encode, eventually, geminga, patiently, publish,
    read_all, run, scratch, standalone, under_ulimit,
};

#[test]
fn a_busy_port_gets_one_line() {
    let (data, other_data) = (scratch(), scratch());
    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    let running = Server::start(&mut standalone(&other_data));
    for (flag, busy) in [
        ("--port", running.address),
        ("--port", stranger.local_addr().unwrap()),
        ("--http-port", running.http_address),
    ] {
        let process = Process::spawn(standalone(&data).args([flag, &busy.port().to_string()]));
        assert_refused(process, &[&busy.to_string(), "in use", flag]);
    }
    running.stop();
}

#[test]
fn a_locked_directory_gets_one_line() {
    let (data, journal, ledgers, other_data) = (scratch(), scratch(), scratch(), scratch());
    let held = [
        ("--data-dir", data.path()),
        ("--journal-dir", journal.path()),
        ("--ledger-dir", ledgers.path()),
    ];
    let mut command = standalone(&data);
    for (flag, directory) in held {
        command.arg(flag).arg(directory);
    }
    let running = Server::start(&mut command);
    let stored = publish(&running, "t", ["before"]);
    for (flag, directory) in held {
        let process = Process::spawn(standalone(&other_data).arg(flag).arg(directory));
        assert_refused(
            process,
            &[directory.to_str().unwrap(), "locked", "stop that one", flag],
        );
    }
    assert_eq!(read_all(&running, "t"), stored);
    running.stop();
}

#[test]
fn a_directory_in_memory_gets_one_line() {
    let (data, memory) = (scratch(), tempfile::tempdir_in("/dev/shm").unwrap());
    for flag in ["--data-dir", "--journal-dir", "--ledger-dir"] {
        let mut command = standalone(&data);
        command.args(
            ["--journal-dir", "--ledger-dir"].map(|it| format!("{it}={}", data.path().display())),
        );
        let process = Process::spawn(command.arg(flag).arg(memory.path()));
        assert_refused(process, &["tmpfs", flag]);
    }
}

#[test]
fn a_bad_setting_gets_one_line() {
    let data = scratch();
    let process = Process::spawn(standalone(&data).env("GEMINGA_MEMROY", "1GiB"));
    assert_refused(process, &["GEMINGA_MEMROY", "GEMINGA_MEMORY"]);
    let process = Process::spawn(standalone(&data).args(["--cpus", "0\n1"]));
    assert_refused(process, &["--cpus", "such as 0-3,8"]);
}

#[test]
fn a_signal_stops_the_server_cleanly_whoever_is_connected() {
    let data = scratch();
    let mut server = Server::start(&mut standalone(&data));
    let stored = publish(&server, "t", 0..3);
    for (signal, (next, _)) in [Signal::TERM, Signal::INT].into_iter().zip(&stored) {
        let _silent = Socket::dial(server.address);
        let mut half_a_frame = Socket::connect(server.address);
        half_a_frame.write(&encode(CommandConnect::default())[..6]);
        let mut half_a_request = TcpStream::connect(server.http_address).unwrap();
        half_a_request.write_all(b"GET /status").unwrap();
        run(async {
            let client = server.client();
            let consumer = client
                .subscribe("t", ConsumerOptions::new("s"))
                .await
                .unwrap();
            let message = patiently("a message", consumer.receive()).await.unwrap();
            assert_eq!(message.id, *next);
            // A clean stop keeps even an ack without a receipt. The request shows that it arrived.
            consumer.ack([&message]).unwrap();
            consumer.last_and_acked_ids().await.unwrap();
            assert_eq!(server.process.end_with(signal).code(), Some(0));
        });
        let log = server.process.log();
        assert!(log.iter().all(|line| line.contains(" INFO ")), "{log:#?}");

        let mut same_ports = standalone(&data);
        same_ports.args(["--port", &server.address.port().to_string()]);
        same_ports.args(["--http-port", &server.http_address.port().to_string()]);
        server = Server::start(&mut same_ports);
    }
    let stats = server.get_json("/admin/v2/persistent/public/default/t/stats");
    assert_eq!(stats["subscriptions"]["s"]["msgBacklog"], 1);
    server.stop();
}

/// From now on, each write to a file fails if it is beyond `offset`.
fn break_files(server: &Server, offset: u64) {
    let (current, maximum) = (Some(offset), Some(offset));
    let limit = Rlimit { current, maximum };
    prlimit(Some(server.process.pid()), Resource::Fsize, limit).unwrap();
}

#[track_caller]
fn assert_fails_naming(mut server: Server, file: &str) {
    assert_eq!(server.process.wait().code(), Some(1));
    let last = server.process.log().pop().unwrap();
    assert!(last.starts_with("error: ") && last.contains(file), "{last}");
}

#[test]
fn a_failed_write_stops_the_server_without_a_receipt() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let kept = run(async {
        let client = server.client();
        let producer = client
            .producer("t", ProducerOptions::default())
            .await
            .unwrap();
        let kept = producer.publish(&Outgoing::new("kept")).await.unwrap();
        break_files(&server, 0);
        producer
            .publish(&Outgoing::new("refused"))
            .await
            .unwrap_err();
        kept.id
    });
    assert_fails_naming(server, data.path().to_str().unwrap());

    let server = Server::start(&mut standalone(&data));
    assert_eq!(read_all(&server, "t"), [(kept, "kept".to_owned())]);
    server.stop();
}

#[test]
fn a_failed_metadata_store_stops_the_server() {
    let data = scratch();
    // Storage writes in the background too, so its files must be too short to meet the limit.
    let mut command = standalone(&data);
    command.args(["--set", "storage.segment_bytes=64KiB"]);
    let server = Server::start(command.args(["--set", "storage.reserve_bytes=128KiB"]));
    break_files(&server, 256 << 10);
    run(async {
        let client = server.client();
        for number in 0..10_000 {
            let topic = format!("{number:0200}");
            let producer = client.producer(&topic, ProducerOptions::default()).await;
            if producer.is_err() {
                return;
            }
        }
        panic!("every topic was created");
    });
    assert_fails_naming(server, "metadata.redb");
}

#[test]
fn flags_beat_variables_which_beat_the_file_which_beats_the_profile() {
    let directory = scratch();
    let write = |name, text| std::fs::write(directory.path().join(name), text).unwrap();
    write("profile.toml", "cluster_name = 'profile'\n");
    write("config.toml", "\u{feff}cluster_name = 'file'\r\n");
    let mut command = geminga();
    command.current_dir(&directory).env("GEMINGA_SEED", "1");
    command.env("GEMINGA_HTTP_PORT", "0");
    command.args(["standalone", "--shards=1", "--set", "port=0"]);

    let assert_named = |command: &mut Command, name: &str| {
        let server = Server::start(command);
        assert_eq!(
            server.get_json("/admin/v2/clusters"),
            serde_json::json!([name])
        );
        server.stop();
        std::fs::remove_dir_all(directory.path().join("data")).unwrap();
    };
    assert_named(&mut command, "standalone");
    assert_named(command.args(["--profile", "profile.toml"]), "profile");
    assert_named(command.args(["--config", "config.toml"]), "file");
    assert_named(command.env("GEMINGA_CLUSTER_NAME", "variable"), "variable");
    assert_named(command.args(["--cluster-name", "flag"]), "flag");
}

#[test]
fn one_directory_can_have_every_role() {
    let data = scratch();
    let mut command = standalone(&data);
    command.current_dir(&data);
    command
        .args(["--journal-dir", ".", "--ledger-dir"])
        .arg(data.path());
    let server = Server::start(&mut command);
    let stored = publish(&server, "t", 0..3);
    server.stop();
    let server = Server::start(&mut command);
    assert_eq!(read_all(&server, "t"), stored);
    server.stop();
}

#[test]
fn every_thread_stays_on_the_given_cpus() {
    let data = scratch();
    let cpu = geminga_shard::allowed_cpus().pop().unwrap().to_string();
    let server = Server::start(standalone(&data).args(["--cpus", &cpu]));
    publish(&server, "t", 0..3);
    for thread in server.process.proc_path("task").read_dir().unwrap() {
        let Ok(status) = std::fs::read_to_string(thread.unwrap().path().join("status")) else {
            continue;
        };
        let confined = status.contains(&format!("Cpus_allowed_list:\t{cpu}\n"));
        // The kernel places the workers that it starts for io_uring.
        assert!(confined || status.starts_with("Name:\tiou-"), "{status}");
    }
    server.stop();
}

#[test]
fn shards_are_pinned_only_if_they_are_given_their_cpus_or_have_them_all() {
    fn cpus_in(status: &str) -> &str {
        let mut lines = status.lines();
        (lines.find_map(|line| line.strip_prefix("Cpus_allowed_list:\t"))).unwrap()
    }
    let own = std::fs::read_to_string("/proc/self/status").unwrap();
    let allowed = geminga_shard::allowed_cpus();
    let (all, first, count) = (cpus_in(&own), allowed[0].to_string(), allowed.len());
    for (flags, expected) in [
        ("--shards 1".to_owned(), all),
        (format!("--shards 1 --cpus {all}"), &first),
        (format!("--shards {count}"), &first),
    ] {
        let data = scratch();
        let server = Server::start(standalone(&data).args(flags.split(' ')));
        let threads = server.process.proc_path("task").read_dir().unwrap();
        let shard = threads
            .filter_map(|it| std::fs::read_to_string(it.unwrap().path().join("status")).ok())
            .find(|status| status.starts_with("Name:\tshard-0\n"));
        assert_eq!(cpus_in(&shard.unwrap()), expected, "{flags}");
        server.stop();
    }
}

#[test]
fn a_crowd_of_clients_leaves_storage_its_descriptors() {
    let data = scratch();
    let mut geminga = standalone(&data);
    geminga.args(["--set", "storage.segment_bytes=256KiB"]);
    let server = Server::start(&mut under_ulimit("-n 512", &geminga));
    let stored = run(async {
        let client = server.client();
        let producer = client.producer("t", ProducerOptions::default());
        let producer = producer.await.unwrap();
        // Once the listen queue is full as well, a connection is not even begun.
        let dial = |address| TcpStream::connect_timeout(&address, Duration::from_millis(200)).ok();
        let _crowds = [server.http_address, server.address]
            .map(|address| (0..512).map_while(|_| dial(address)).collect::<Vec<_>>());
        let mut stored = Vec::new();
        for number in 0..200 {
            let text = format!("{number:050000}");
            let receipt = producer.publish(&Outgoing::new(text.clone())).await;
            stored.push((receipt.unwrap().id, text));
        }
        stored
    });
    eventually(|| {
        let open = server.process.descriptors();
        let is_socket = |to: &&PathBuf| to.to_string_lossy().starts_with("socket:");
        match open.iter().filter(is_socket).count() {
            ..16 => Ok(()),
            count => Err(format!("{count} sockets are still open")),
        }
    });
    assert!(read_all(&server, "t") == stored);
    server.stop();
}

#[test]
fn the_descriptor_limit_is_raised_to_the_hard_limit() {
    let data = scratch();
    let server = Server::start(&mut under_ulimit("-Sn 100", &standalone(&data)));
    let hard = getrlimit(Resource::Nofile).maximum.unwrap().to_string();
    let limits = std::fs::read_to_string(server.process.proc_path("limits")).unwrap();
    let files = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max open files"));
    assert_eq!(files.unwrap().split_whitespace().next(), Some(&*hard));
    server.stop();
}
