//! Where io_uring is denied: the refusal, `--io epoll`, and the other commands.
//!
//! `GEMINGA_TEST_IO=epoll` runs every other process test on epoll too.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use geminga_netproto::client::{Outgoing, ProducerOptions};
use rustix::process::{Resource, Rlimit, Signal, prlimit};
use seccompiler::SeccompAction;

use crate::cluster::nodes::{ALL_IN_ONE, Cluster};
use crate::support::{
    DENY, IO_URING_CALLS, Process, Server, assert_refused, filtered, geminga, publish, read_all,
    run, scratch, segments, standalone, under_ulimit,
};

/// Whatever `start` starts is killed by its first call of io_uring.
fn without_io_uring<T: Send>(start: impl FnOnce() -> T + Send) -> T {
    filtered(&IO_URING_CALLS, SeccompAction::KillProcess, start)
}

fn on_epoll(data_dir: &Path) -> Server {
    let mut command = under_ulimit("-l 0", standalone(data_dir).args(["--io", "epoll"]));
    without_io_uring(|| Server::start(&mut command))
}

/// The command must succeed with no io_uring and no locked memory. Returns what it printed.
#[track_caller]
fn output(dir: &Path, words: &str) -> String {
    let mut command = under_ulimit("-l 0", geminga().args(words.split(' ')));
    let output = without_io_uring(|| command.current_dir(dir).output().unwrap());
    assert!(output.status.success(), "{words}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn denied_io_uring_gets_one_line_that_names_epoll() {
    let data = scratch();
    let mut command = standalone(&data);
    command.env_remove("GEMINGA_IO");
    let process = filtered(&IO_URING_CALLS, DENY, || Process::spawn(&mut command));
    assert_refused(process, &["io_uring", "seccomp", "--io epoll"]);
}

#[test]
fn each_back_end_reads_what_the_other_confirmed_before_a_kill() {
    let (data, mut stored) = (scratch(), Vec::new());
    for round in 0..3 {
        let mut server = match round {
            1 => Server::start(standalone(&data).args(["--io", "uring"])),
            _ => on_epoll(data.path()),
        };
        stored.extend(publish(&server, "t", 0..20));
        assert_eq!(read_all(&server, "t"), stored);
        server.process.end_with(Signal::KILL);
    }
}

/// The flags of each descriptor through which the server can write to a file.
fn writers_of(server: &Server, file: &Path) -> Vec<libc::c_int> {
    let descriptors = server.process.proc_path("fd").read_dir().unwrap().flatten();
    let own = descriptors.filter(|it| it.path().read_link().is_ok_and(|target| target == file));
    let flags = own.filter_map(|descriptor| {
        let info = (server.process.proc_path("fdinfo")).join(descriptor.file_name());
        let info = std::fs::read_to_string(info).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        libc::c_int::from_str_radix(flags.trim(), 8).ok()
    });
    (flags.filter(|flags| flags & libc::O_ACCMODE != libc::O_RDONLY)).collect()
}

/// The write can only have been a synced one, and there is no receipt unless it succeeds.
#[test]
fn a_receipt_follows_a_synced_write() {
    const DURABLE: libc::c_int = libc::O_DIRECT | libc::O_DSYNC;
    let data = scratch();
    let mut server = on_epoll(data.path());
    let storage = data.path().join("storage").canonicalize().unwrap();
    run(async {
        let client = server.client();
        let producer = client.producer("t", ProducerOptions::default());
        let producer = producer.await.unwrap();
        producer.publish(&Outgoing::new("a needle")).await.unwrap();
        let holds_it = |path: &PathBuf| {
            let mut start = Vec::new();
            let mut file = File::open(path).unwrap().take(256 << 10);
            file.read_to_end(&mut start).unwrap();
            start.windows(8).any(|bytes| bytes == b"a needle")
        };
        let segment = segments(&storage).into_iter().find(holds_it).unwrap();
        let writers = writers_of(&server, &segment);
        assert!(!writers.is_empty() && writers.iter().all(|flags| flags & DURABLE == DURABLE));

        let (current, maximum) = (Some(0), Some(0));
        let no_room = Rlimit { current, maximum };
        prlimit(Some(server.process.pid()), Resource::Fsize, no_room).unwrap();
        producer.publish(&Outgoing::new("lost")).await.unwrap_err();
    });
    assert_eq!(server.process.wait().code(), Some(1));
}

#[test]
fn a_cluster_makes_no_call_of_io_uring() {
    let mut cluster = Cluster::plan(&ALL_IN_ONE, &["--io", "epoll"]);
    without_io_uring(|| cluster.start_all());
    for topic in ["a", "b"] {
        let stored = publish(cluster[0].server(), topic, 0..10);
        assert_eq!(read_all(cluster[2].server(), topic), stored);
    }
    let words = format!(
        "metadata backup copy --metadata {} --cluster-name test",
        cluster.metadata
    );
    output(cluster.dir.path(), &words);
}

#[test]
fn the_other_commands_need_no_io_uring() {
    let scratch = scratch();
    let (dir, server) = (scratch.path(), on_epoll(&scratch.path().join("data")));
    let (url, http) = (server.url(), server.http_address);
    output(dir, &format!("produce t one two --url {url}"));
    assert_eq!(
        output(dir, &format!("consume t -n 2 --url {url}")),
        "one\ntwo\n"
    );
    assert!(
        output(
            dir,
            &format!("admin tenants list --admin-url http://{http}")
        )
        .contains("public")
    );
    output(dir, "perf disk . --size 1MiB --duration 10ms --io epoll");
    output(dir, "doctor --io epoll");
    server.stop();
    output(dir, "metadata backup copy");
    output(dir, "inspect verify");
    output(dir, "move-journal --to journal");
}

#[test]
fn perf_follows_the_servers_variable_or_says_that_it_uses_epoll() {
    let dir = scratch();
    let mut command = geminga();
    command
        .args(["perf", "disk", "--size=1MiB", "--duration=10ms"])
        .arg(dir.path());
    command.env("GEMINGA_IO", "epoll");
    let told = without_io_uring(|| command.output().unwrap());
    assert!(told.status.success() && told.stderr.is_empty(), "{told:?}");

    command.env_remove("GEMINGA_IO");
    let denied = filtered(&IO_URING_CALLS, DENY, || command.output().unwrap());
    let note = String::from_utf8_lossy(&denied.stderr);
    assert!(
        denied.status.success() && note.contains("slower epoll"),
        "{denied:?}"
    );

    command.args(["--io", "uring"]);
    let process = filtered(&IO_URING_CALLS, DENY, || Process::spawn(&mut command));
    assert_refused(process, &["io_uring is denied"]);
}
