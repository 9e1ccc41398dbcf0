//! `geminga doctor`, with each fault that it looks for really present.

use std::path::Path;
use std::process::Command;

use seccompiler::SeccompAction;
use serde_json::Value;

use crate::support::{
    DENY, IO_URING_CALLS, Server, filtered, geminga, publish, read_all, scratch, standalone,
    under_ulimit,
};

/// One shard, with its data in `data` under `dir`.
fn doctor(dir: &Path, words: &str) -> Command {
    let mut command = geminga();
    command.args(["doctor", "--json", "--shards=1", "--data-dir"]);
    command.arg(dir.join("data")).args(words.split_whitespace());
    command.current_dir(dir);
    command
}

struct Findings(Vec<Value>);

/// The exit status must agree with the findings.
#[track_caller]
fn examine(mut command: Command) -> Findings {
    let output = command.output().unwrap();
    let report = serde_json::from_slice::<Value>(&output.stdout);
    let report = report.unwrap_or_else(|_| panic!("{output:?}"));
    let findings = report["findings"].as_array().unwrap().clone();
    let has_failed = findings.iter().any(|it| it["status"] == "failure");
    assert_eq!(output.status.code(), Some(has_failed.into()), "{output:?}");
    Findings(findings)
}

impl Findings {
    #[track_caller]
    fn have(&self, status: &str, check: &str, words: &[&str]) -> &Self {
        let fits = |finding: &Value| {
            let message = finding["message"].as_str().unwrap();
            (finding["status"] == status && finding["check"] == check)
                && words.iter().all(|it| message.contains(it))
        };
        assert!(self.0.iter().any(fits), "{:#?}", self.0);
        self
    }

    fn checks(&self) -> Vec<&str> {
        (self.0.iter().map(|it| it["check"].as_str().unwrap())).collect()
    }

    #[track_caller]
    fn have_no_failure(&self) -> &Self {
        assert!(
            self.0.iter().all(|it| it["status"] != "failure"),
            "{:#?}",
            self.0
        );
        self
    }
}

#[test]
fn it_leaves_nothing_behind_and_works_beside_a_running_server() {
    let dir = scratch();
    let findings = examine(doctor(dir.path(), "--io uring --max-sync-latency 1h"));
    findings
        .have_no_failure()
        .have("ok", "directory", &["can create"]);
    for check in [
        "settings",
        "cpus",
        "memory",
        "io",
        "memlock",
        "direct_io",
        "sync_latency",
    ] {
        findings.have("ok", check, &[]);
    }
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);

    let server = Server::start(&mut standalone(dir.path().join("data")));
    let stored = publish(&server, "t", 0..3);
    let findings = examine(doctor(dir.path(), ""));
    findings
        .have_no_failure()
        .have("ok", "directory", &["can write to", "storage"]);
    assert!(!findings.checks().contains(&"devices"));
    assert_eq!(read_all(&server, "t"), stored);
    server.stop();
}

#[test]
fn a_person_gets_a_line_for_each_finding_and_strict_fails_on_a_warning() {
    let dir = scratch();
    let mut command = geminga();
    command.args(["doctor", "--max-sync-latency=1ns", "--data-dir=line\nbreak"]);
    let output = command.current_dir(&dir).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{text}");
    assert!(
        text.lines()
            .all(|it| it.starts_with("ok  ") || it.starts_with("warning  ")),
        "{text}"
    );
    assert!(
        text.contains("warning  sync_latency  a synced 4 KiB write to line\\nbreak"),
        "{text}"
    );
    assert_eq!(
        command.arg("--strict").output().unwrap().status.code(),
        Some(1)
    );
}

#[test]
fn denied_io_uring_is_explained_and_the_disks_are_still_examined() {
    let dir = scratch();
    let denied = || examine(doctor(dir.path(), "--io uring"));
    filtered(&IO_URING_CALLS, DENY, denied)
        .have(
            "failure",
            "io",
            &["a seccomp filter is in force", "--io epoll"],
        )
        .have("ok", "direct_io", &[]);
    let on_epoll = || examine(doctor(dir.path(), "--io epoll"));
    filtered(&IO_URING_CALLS, SeccompAction::KillProcess, on_epoll).have_no_failure();
}

#[test]
fn each_limit_of_the_process_is_judged() {
    let dir = scratch();
    let limited = |limit, words| examine(under_ulimit(limit, &doctor(dir.path(), words)));
    limited("-l 64", "--io uring").have("failure", "memlock", &["64 KiB", "ulimit -l"]);
    limited("-l 64", "--io epoll").have_no_failure();
    limited("-n 256", "").have("failure", "resources", &["open files", "ulimit -n"]);
    limited("-n 1024", "").have("warning", "open_files", &["1024", "LimitNOFILE"]);
    limited("-f 2048", "").have("warning", "file_size", &["ulimit -f"]);

    let cpu = geminga_shard::allowed_cpus()[0];
    examine(doctor(
        dir.path(),
        &format!("--cpus {cpu} --shards 2 --memory 900TiB"),
    ))
    .have("warning", "cpus", &["--shards 1"])
    .have("warning", "memory", &["may kill it", "--memory"]);
    examine(doctor(dir.path(), "--memory 1MiB")).have("failure", "resources", &["memory"]);
}

#[test]
fn settings_are_those_of_the_server_and_of_its_roles() {
    let dir = scratch();
    let with = |words| examine(doctor(dir.path(), words));
    with("--set memroy=1").have("failure", "settings", &["did you mean memory"]);
    with("--roles bookie").have("failure", "settings", &["--metadata"]);
    with("--set tls.cert_file=no.pem --set tls.key_file=no.pem").have(
        "failure",
        "settings",
        &["no.pem"],
    );

    for (store, file) in [
        ("etcd", "etcd.password_file"),
        ("zk", "zookeeper.password_file"),
    ] {
        let user = file.replace("password_file", "user");
        let words = format!(
            "--roles broker --metadata {store}://127.0.0.1:1 --set {user}=u --set {file}=absent"
        );
        examine(doctor(dir.path(), &words)).have("failure", "settings", &[file]);
    }
    with("--set offload.ca_file=absent").have("failure", "settings", &["offload.ca_file"]);
    let offloaded = format!("--set offload.url=file://{}/objects", dir.path().display());
    examine(doctor(dir.path(), &offloaded)).have_no_failure();
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);

    let broker = with("--roles broker --metadata coord://127.0.0.1:1 --data-dir /dev/shm/x");
    assert!(!broker.have_no_failure().checks().contains(&"directory"));
    let member = with("--roles coord --metadata coord://127.0.0.1:1")
        .checks()
        .join(" ");
    assert!(
        member.contains("sync_latency") && !member.contains("direct_io"),
        "{member}"
    );
}

#[test]
fn unfit_directories_are_named_with_their_flags() {
    let dir = scratch();
    std::fs::write(dir.path().join("file"), "").unwrap();
    std::os::unix::fs::symlink(".", dir.path().join("link")).unwrap();
    let with = |words| examine(doctor(dir.path(), words));
    with("--journal-dir /dev/shm/x --ledger-dir file/x")
        .have("failure", "directory", &["tmpfs", "--journal-dir"])
        .have("failure", "directory", &["not a directory", "--ledger-dir"]);
    with("--set storage.capacity_bytes=1KiB").have("failure", "space", &["storage.capacity_bytes"]);
    with("--journal-dir journal").have("warning", "devices", &["written twice", "--journal-dir"]);
    assert!(
        !with("--journal-dir one --ledger-dir link/one")
            .checks()
            .contains(&"devices")
    );

    let broken = SeccompAction::Errno(libc::EIO as u32);
    filtered(&[libc::SYS_pwrite64], broken, || with("--io epoll")).have(
        "failure",
        "sync_latency",
        &["Input/output error"],
    );
}

/// The mounts are seen by the doctor alone, and end with it.
#[test]
#[ignore = "needs root, to mount"]
fn unfit_file_systems_and_a_disk_shared_through_a_loop_device_are_found() {
    let dir = scratch();
    let mounted = |script: &str, words: &str| {
        let (doctor, mut command) = (doctor(dir.path(), words), Command::new("unshare"));
        let script = format!("set -e; mkdir -p a b c m; {script}; exec \"$@\"");
        command
            .args(["--mount", "sh", "-c", &script, "sh"])
            .current_dir(&dir);
        command.arg(doctor.get_program()).args(doctor.get_args());
        examine(command)
    };
    let overlay = "mount -t overlay -o lowerdir=a,upperdir=b,workdir=c overlay m";
    mounted(overlay, "--data-dir m").have("warning", "file_system", &["overlay", "a volume"]);
    mounted("mount -t hugetlbfs none m", "--data-dir m").have(
        "failure",
        "direct_io",
        &["direct I/O"],
    );
    mounted("mount --bind -o ro a m", "--data-dir m").have("failure", "directory", &["Read-only"]);

    let image = "rm -f image; truncate --size 128M image; mkfs.ext4 -q -F image; mount -o loop,nobarrier image m";
    mounted(image, "--journal-dir m")
        .have("warning", "file_system", &["nobarrier", "power cut"])
        .have("warning", "space", &["--journal-dir"])
        .have("warning", "devices", &["written twice"]);
    // No receipt waits for the ledgers' disk.
    mounted(image, "--ledger-dir m --max-sync-latency 1ns")
        .have(
            "warning",
            "sync_latency",
            &["storage takes", "--journal-dir"],
        )
        .have("ok", "sync_latency", &["to m takes"]);
}
