//! Hardware profiles: those built in, and the one that `geminga perf disk` writes.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;

use crate::support::{
    Process, Server, assert_refused, geminga, publish, read_all, scratch, standalone,
};

/// Returns the bytes of disk that the server's storage takes afterwards.
fn keeps_messages_across_a_restart(profile: &str) -> u64 {
    let data = scratch();
    let start = || Server::start(standalone(&data).args(["--profile", profile]));
    let server = start();
    // The second is larger than any profile's batch, and than some segments and read limits.
    let stored = publish(&server, "orders", ["small", &"large".repeat(1_000_000)]);
    server.stop();
    let server = start();
    assert!(read_all(&server, "orders") == stored, "{profile}");
    server.stop();
    let files = data.path().join("storage").read_dir().unwrap();
    let bytes = files.map(|it| it.unwrap().metadata().unwrap().blocks() * 512);
    bytes.sum()
}

#[test]
fn every_built_in_profile_keeps_messages_and_dev_takes_little_disk() {
    for profile in ["nvme", "separate-devices", "sata-ssd", "cloud-block"] {
        keeps_messages_across_a_restart(profile);
    }
    let bytes = keeps_messages_across_a_restart("dev");
    assert!(bytes < 48 << 20, "{bytes}");
}

fn write_profile(disk: &Path, size: &str, profile: &Path) -> Process {
    let mut command = geminga();
    command.args(["perf", "disk", "--duration", "50ms", "--size", size]);
    command.arg(disk).arg("--write-profile").arg(profile);
    Process::spawn(command.stdout(Stdio::null()))
}

#[test]
fn a_written_profile_loads_and_is_never_replaced() {
    let directory = scratch();
    // The profile names the directory in a comment, which the name must not be able to end.
    let disk = directory.path().join("disk\nport = 'x'");
    let profile = directory.path().join("mine.toml");
    assert_refused(write_profile(&disk, "16MiB", &profile), &["cannot measure"]);
    std::fs::create_dir(&disk).unwrap();
    assert_refused(write_profile(&disk, "8MiB", &profile), &["at least 16"]);
    let nowhere = directory.path().join("missing/mine.toml");
    assert_refused(write_profile(&disk, "16MiB", &nowhere), &["cannot write"]);
    assert!(!profile.exists());

    assert!(write_profile(&disk, "16MiB", &profile).wait().success());
    assert_eq!(disk.read_dir().unwrap().count(), 0);
    let text = std::fs::read_to_string(&profile).unwrap();
    assert!(text.contains("\nbatch_bytes = "), "{text}");
    keeps_messages_across_a_restart(profile.to_str().unwrap());

    assert_refused(write_profile(&disk, "16MiB", &profile), &["exists"]);
    assert_eq!(std::fs::read_to_string(&profile).unwrap(), text);
}
