//! Writes this release's samples, through the real binary. `tests/samples/write` runs it.
//!
//! A story does things, and notes as steps what must then be true. They follow from what it did and
//! from its receipts, and are never read back from the server.

mod cluster;
mod messages;
mod policies;
mod standalone;
mod wide;

use std::collections::BTreeMap;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use geminga_netproto::client::{Outgoing, ProducerOptions, TxnId};
use rustix::process::{Signal, kill_process};
use serde_json::{Value, json};

use super::inventory::Inventory;
use super::steps::{Reading, Stage, Step};
use super::{files_in, frozen, open_whole, unpack};
use crate::support::{eventually, scratch};

/// Samples are dated June 2025, so that on any clock that is right they lie in the past.
const THEN_SECONDS: i64 = 1_750_000_000;

/// What must not have come yet is a century after that.
const CENTURY_SECONDS: i64 = 100 * 365 * 24 * 3600;

/// Small files and ledgers, and free ports.
const SMALL: &str = "--port 0 --http-port 0 --set storage.segment_bytes=64KiB \
                     --set storage.reserve_bytes=1MiB --set log.rollover_entries=10";

const FOREVER: &str = r#"{"retentionTimeInMinutes":-1,"retentionSizeInMB":-1}"#;

/// Published when a sample is opened, so that a reader knows that nothing more is to come.
const END: &str = "end";

struct Story {
    stage: Stage,
    expected: Vec<Step>,
}

impl Story {
    fn set_clock(&mut self, seconds: i64) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
        self.stage.clock_offset = Some(seconds - now.as_secs() as i64);
    }

    fn start(&mut self, name: &str, words: &str) {
        self.stage.perform(&start(name, words));
    }

    fn stop(&mut self, name: &str) {
        self.stage.servers.remove(name).unwrap().stop();
    }

    fn kill(&mut self, name: &str) {
        let mut server = self.stage.servers.remove(name).unwrap();
        server.process.end_with(Signal::KILL);
    }

    /// Lets the server run in short turns until it has stored this kind of [`Inventory`], or a key
    /// with this start, and leaves it standing still.
    fn pause_once_stored(&self, name: &str, start: &str) {
        let pid = self.stage.servers[name].process.pid();
        let (data, copy) = (self.stage.root.join(name), scratch());
        eventually(|| {
            kill_process(pid, Signal::STOP).unwrap();
            let (copy, mut found) = (copy.path().join("copy"), Inventory::default());
            fs::copy(data.join("metadata.redb"), &copy).unwrap();
            let owners = found.add_store(&copy);
            for path in files_in(&data) {
                found.add_file(&path, &owners);
            }
            if found.kinds.contains(start) || found.keys.iter().any(|key| key.starts_with(start)) {
                return Ok(());
            }
            kill_process(pid, Signal::CONT).unwrap();
            Err(format!("{name} has no {start}"))
        });
    }

    fn await_stored(&self, name: &str, start: &str) {
        self.pause_once_stored(name, start);
        kill_process(self.stage.servers[name].process.pid(), Signal::CONT).unwrap();
    }

    /// Whether a bookie's files hold this kind of [`Inventory`].
    fn holds(&self, storage: &str, kind: &str) -> bool {
        let mut found = Inventory::default();
        for path in files_in(&self.stage.root.join(storage)) {
            found.add_file(&path, &BTreeMap::new());
        }
        found.kinds.contains(kind)
    }

    fn await_kind(&self, storage: &str, kind: &str) {
        eventually(|| (self.holds(storage, kind).then_some(())).ok_or(format!("no {kind}")));
    }

    fn run(&mut self, words: &str) {
        println!("{words}");
        self.stage.perform(&Step::Run(words.into(), Value::Null));
    }

    /// `METHOD PATH [BODY]`, with a path under `/admin/v2`. It must succeed.
    fn ask(&mut self, request: &str) {
        let (status, answer) = self.stage.http(&request.replacen(' ', " /admin/v2/", 1));
        assert!(status < 300, "{request} gets {status}: {answer}");
    }

    fn await_json(&mut self, path: &str, wanted: Value) {
        self.stage.perform(&get(path, wanted));
    }

    fn publish(&self, topic: &str, entries: impl IntoIterator<Item: ToString>) -> Vec<String> {
        self.publish_as(topic, ProducerOptions::default(), None, entries)
    }

    /// An entry is `[KEY=]TEXT`, or several with `|` between for a batch. Returns each message as a
    /// step describes it.
    fn publish_as(
        &self,
        topic: &str,
        options: ProducerOptions,
        transaction: Option<TxnId>,
        entries: impl IntoIterator<Item: ToString>,
    ) -> Vec<String> {
        let message = |text: &str| match text.split_once('=') {
            Some((key, text)) => Outgoing::new(text.to_owned()).with_key(key),
            None => Outgoing::new(text.to_owned()),
        };
        self.stage.with_client(async |client| {
            let producer = client.producer(topic, options).await.unwrap();
            if let Some(txn) = transaction {
                client.add_topics(txn, &[topic]).await.unwrap();
            }
            let mut described = Vec::new();
            for text in entries.into_iter().map(|it| it.to_string()) {
                let mut entry = match text.contains('|') {
                    true => Outgoing::batch(text.split('|').map(message)),
                    false => message(&text),
                };
                entry.transaction = transaction;
                let id = producer.publish(&entry).await.unwrap().id;
                for (index, text) in text.split('|').enumerate() {
                    described.push(match entry.batch_size {
                        Some(_) => format!("{id}:{index} {text}"),
                        None => format!("{id} {text}"),
                    });
                }
            }
            producer.close().await.unwrap();
            described
        })
    }

    fn expect(&mut self, step: Step) {
        self.expected.push(step);
    }

    /// Each reading gives its messages, and no others.
    fn expect_all(&mut self, topic: &str, readings: Vec<(Reading, Vec<String>)>) {
        self.expect(Step::Publish(topic.into(), END.into()));
        for (reading, mut messages) in readings {
            messages.push(format!("* {END}"));
            self.expect(Step::Receive(topic.into(), reading, messages));
        }
    }

    fn expect_messages(&mut self, topic: &str, messages: Vec<String>) {
        self.expect_all(topic, vec![(Reading::Reader, messages)]);
    }

    fn expect_sound(&mut self, directories: &str) {
        let words = format!("inspect verify --json {directories}");
        self.expect(Step::Run(words, json!({"damaged": []})));
    }
}

fn start(name: &str, words: &str) -> Step {
    let words = Vec::from_iter(words.split_whitespace()).join(" ");
    Step::Start(vec![(name.into(), words)])
}

/// A path that does not start with a slash is under `/admin/v2`.
fn get(path: &str, wanted: Value) -> Step {
    let base = if path.starts_with('/') {
        ""
    } else {
        "/admin/v2/"
    };
    Step::Http(format!("GET {base}{path}"), 200, wanted)
}

fn save_lines(path: &Path, lines: impl IntoIterator<Item = String>) {
    let text = String::from_iter(lines.into_iter().map(|line| line + "\n"));
    fs::write(path, text).unwrap();
}

/// Returns the archive, once it has passed its own steps.
fn tell(tale: fn(&mut Story), into: &Path, name: &str) -> PathBuf {
    let root = scratch();
    let mut story = Story {
        stage: Stage::new(root.path()),
        expected: Vec::new(),
    };
    // Whoever opens the sample dials the addresses in it, so no other test may use them.
    story.stage.host = Ipv4Addr::new(127, 254, 0, 1);
    story.set_clock(THEN_SECONDS);
    tale(&mut story);
    assert!(story.stage.servers.is_empty());

    let lines = story.expected.iter().map(serde_json::to_string);
    save_lines(&into.join(format!("{name}.jsonl")), lines.flatten());
    let archive = into.join(format!("{name}.tar.zst"));
    let mut tar = Command::new("tar");
    tar.args(["--format=ustar", "--sort=name", "--mtime=@0"]);
    tar.args(["--numeric-owner", "--owner=0", "--group=0"]);
    tar.args(["--use-compress-program=zstd -19", "--create", "--file"]);
    let tar = tar.arg(&archive).arg(".").current_dir(&root);
    assert!(tar.status().unwrap().success());
    open_whole(&archive);
    archive
}

#[test]
#[ignore = "writes a release's samples: run tests/samples/write"]
fn this_release() {
    let into = std::env::var_os("GEMINGA_TEST_SAMPLE_DIR");
    let into = Path::new(into.as_ref().expect("run tests/samples/write"));
    fs::create_dir(into).expect("a sample is never overwritten");
    let archives = std::thread::scope(|scope| {
        let tales = [
            scope.spawn(|| tell(standalone::tale, into, "standalone")),
            scope.spawn(|| tell(wide::tale, into, "wide")),
            scope.spawn(|| tell(cluster::tale, into, "cluster")),
        ];
        tales.map(|thread| thread.join())
    });
    save_lines(&into.join("schemas.txt"), frozen::schemas());
    save_lines(&into.join("names.txt"), frozen::names());

    let mut inventory = Inventory::default();
    for archive in archives {
        inventory.add_directory(unpack(&archive.unwrap()).path());
    }
    let gaps = inventory.gaps();
    assert!(gaps.is_empty(), "the stories must go further: {gaps:#?}");
}
