//! What each release wrote, in `tests/samples/RELEASE`, which every later one must open.
//!
//! A sample is an archive of directories and a list of [steps](steps::Step) that say what a user
//! must find in them. Neither is ever changed: a failure here means that an upgrade would break.

mod frozen;
mod inventory;
mod steps;
mod write;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use geminga_coord::embedded::Embedded;
use geminga_coord::{Txn, record};
use ruzstd::decoding::StreamingDecoder;
use tempfile::TempDir;

use self::steps::Stage;
use crate::support::{Process, assert_refused, run, scratch, standalone};

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Every file below `dir`, in order.
fn files_in(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in dir.read_dir().unwrap() {
        match entry.unwrap().path() {
            path if path.is_dir() => files.extend(files_in(&path)),
            path => files.push(path),
        }
    }
    files.sort();
    files
}

/// The files of all releases whose paths end so.
fn stored(ending: &str) -> Vec<PathBuf> {
    let mut files = files_in(&repository().join("tests/samples"));
    files.retain(|path| path.to_str().unwrap().ends_with(ending));
    assert!(!files.is_empty(), "no release has {ending}");
    files
}

/// Reads the `ustar` format itself, since `cargo test` may rely on no other program.
fn unpack(archive: &Path) -> TempDir {
    let (root, packed, mut tar) = (scratch(), fs::read(archive).unwrap(), Vec::new());
    let mut decoder = StreamingDecoder::new(&packed[..]).unwrap();
    decoder.read_to_end(&mut tar).unwrap();
    let text = |field| str::from_utf8(field).unwrap().trim_end_matches('\0');
    let mut rest = &tar[..];
    while rest[0] != 0 {
        let (header, contents) = rest.split_at(512);
        let path = root.path().join(text(&header[..100]));
        let size = usize::from_str_radix(text(&header[124..136]), 8).unwrap();
        assert_eq!(header[345], 0, "a path may have only 100 bytes");
        match header[156] {
            b'5' => fs::create_dir_all(path).unwrap(),
            b'0' => fs::write(path, &contents[..size]).unwrap(),
            _ => panic!("{path:?} is neither a file nor a directory"),
        }
        rest = &contents[size.next_multiple_of(512)..];
    }
    root
}

fn open_whole(archive: &Path) {
    let root = unpack(archive);
    let steps = fs::read_to_string(archive.with_extension("").with_extension("jsonl")).unwrap();
    let mut stage = Stage::new(root.path());
    for (number, step) in (1..).zip(steps.lines()) {
        println!("{}, step {number}: {step:.200}", archive.display());
        stage.perform(&serde_json::from_str(step).unwrap());
    }
}

#[test]
fn a_killed_standalone_server_and_its_peers_backup_open_whole() {
    (stored("/standalone.tar.zst").iter()).for_each(|it| open_whole(it));
}

#[test]
fn a_bookie_with_directory_files_opens_whole() {
    (stored("/wide.tar.zst").iter()).for_each(|it| open_whole(it));
}

#[test]
fn a_killed_cluster_opens_whole_at_other_addresses() {
    (stored("/cluster.tar.zst").iter()).for_each(|it| open_whole(it));
}

/// The one check that a later release relies on to keep this one away from its data.
#[test]
fn a_cluster_record_of_a_later_version_stops_the_start_before_storage_is_touched() {
    let root = unpack(&stored("/standalone.tar.zst")[0]);
    let data = root.path().join("east");
    let store = Embedded::open(data.join("metadata.redb")).unwrap();
    let later = Txn::new().put("/cluster", record::seal(u16::MAX, b""));
    run(store.metadata().settle(later)).unwrap().unwrap();
    store.close();

    let contents = || Vec::from_iter(files_in(&data.join("storage")).iter().flat_map(fs::read));
    let before = contents();
    let server = Process::spawn(standalone(&data).args(["--cluster-name", "east"]));
    assert_refused(server, &["/cluster", "run a newer Geminga"]);
    assert!(contents() == before, "it has changed the storage");
}
