//! What the tests share: directories, waiting, a server process and clients for it.

pub mod certificates;
mod confine;
pub mod history;
mod process;
mod socket;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use geminga_netproto::client::{ConsumerOptions, MessageId, Outgoing, ProducerOptions, Start};
use geminga_shard::time;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use tempfile::TempDir;

pub use self::confine::{DENY, IO_URING_CALLS, filtered, under_ulimit};
pub use self::process::{Process, Server, assert_refused, client, geminga, request, standalone};
pub use self::socket::{Socket, encode, encode_with_payload};

/// How long anything may take. It only turns a hang into a failure, so it is generous.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Ledgers and segments so small that a few megabytes roll them over many times.
pub const SMALL_FILES: [&str; 4] = [
    "--set",
    "storage.segment_bytes=2MiB",
    "--set",
    "log.rollover_bytes=256KiB",
];

/// A directory in the build's own, since `/tmp` may be a tmpfs, which has no direct I/O.
pub fn scratch() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn segments(directory: &Path) -> BTreeSet<PathBuf> {
    let paths = directory
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|kind| kind == "segment"))
        .collect()
}

/// `GEMINGA_SEED` repeats a run's choices, though not its timing.
pub fn seeded() -> SmallRng {
    let seed = match std::env::var("GEMINGA_SEED") {
        Ok(seed) => seed.parse().unwrap(),
        Err(_) => SmallRng::from_os_rng().next_u64(),
    };
    println!("GEMINGA_SEED={seed}");
    SmallRng::seed_from_u64(seed)
}

/// Repeats `attempt` until it succeeds. Its error describes what is still wrong.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(wrong) => assert!(Instant::now() < deadline, "after {PATIENCE:?}, {wrong}"),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Runs clients on this thread.
pub fn run<T>(clients: impl Future<Output = T>) -> T {
    geminga_shard::block_on(clients).unwrap()
}

pub async fn patiently<T>(what: &str, future: impl Future<Output = T>) -> T {
    let outcome = time::timeout(PATIENCE, future).await;
    outcome.unwrap_or_else(|_| panic!("waited {PATIENCE:?} for {what}"))
}

pub type Stored = Vec<(MessageId, String)>;

pub fn publish(server: &Server, topic: &str, texts: impl IntoIterator<Item: ToString>) -> Stored {
    run(async {
        let client = server.client();
        let producer = client.producer(topic, ProducerOptions::default());
        let (producer, mut stored) = (producer.await.unwrap(), Stored::new());
        for text in texts {
            let receipt = producer.publish(&Outgoing::new(text.to_string())).await;
            stored.push((receipt.unwrap().id, text.to_string()));
        }
        client.close().await;
        stored
    })
}

/// Everything that a topic holds now.
pub fn read_all(server: &Server, topic: &str) -> Stored {
    run(async {
        let client = server.client();
        let reader = client.subscribe(topic, ConsumerOptions::reader(Start::Earliest));
        let (reader, mut stored) = (reader.await.unwrap(), Stored::new());
        let (last, _) = reader.last_and_acked_ids().await.unwrap();
        while stored.last().map(|&(id, _)| id) != last {
            let message = patiently("a message", reader.receive()).await.unwrap();
            stored.push((message.id, String::from_utf8_lossy(&message.payload).into()));
        }
        client.close().await;
        stored
    })
}
