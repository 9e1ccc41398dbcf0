//! A full disk refuses publishes, still serves consumers, and recovers once they have drained it.

use std::path::Path;
use std::process::Command;

use geminga_netproto::client::{
    Client, ClientError, ConsumerOptions, MessageId, Outgoing, ProducerOptions, ServerError,
};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::{
    Server, eventually, patiently, publish, read_all, run, scratch, segments, standalone,
};

const MESSAGE_BYTES: usize = 100_000;

/// More than any disk here holds, so that a limit which fails to bite ends the test.
const MESSAGES_MAX: usize = 10_000;

/// With `GEMINGA_TEST_SMALL_DISK`, as in CI, that file system fills. Otherwise `capacity_bytes` does.
#[test]
fn a_full_disk_drains_and_recovers() {
    let (data, limit) = match std::env::var_os("GEMINGA_TEST_SMALL_DISK") {
        Some(mount) => (TempDir::new_in(mount).unwrap(), None),
        None => (scratch(), Some("--set=storage.capacity_bytes=200MiB")),
    };
    let command = |data: &Path| -> Command {
        let mut command = standalone(data);
        command.args(limit);
        command
    };
    let mut server = Server::start(&mut command(data.path()));
    let mut first_fill = None;
    for restart in [None, Some(Signal::KILL), Some(Signal::TERM)] {
        let ids = run(fill(&server.client()));
        println!("full after {} MB", ids.len() * MESSAGE_BYTES / 1_000_000);
        let first_fill = *first_fill.get_or_insert(ids.len());
        assert!(ids.len() > 100, "hardly anything fitted");
        assert!(ids.len() > first_fill / 2, "most space did not come back");

        if let Some(signal) = restart {
            server.process.end_with(signal);
            server = Server::start(&mut command(data.path()));
        }
        assert_eq!(server.http("GET", "/status.html", "").0, 200);
        run(drain(&server.client(), &ids));
        eventually(|| match segment_bytes(data.path()) {
            held if held < (first_fill * MESSAGE_BYTES / 2) as u64 => Ok(()),
            held => Err(format!("segments still take {held} bytes")),
        });
        eventually(|| {
            let opened = run(async {
                let client = server.client();
                client.producer("t", ProducerOptions::default()).await?;
                Ok(())
            });
            opened.map_err(|error: ClientError| format!("producers are still refused: {error}"))
        });
    }
    let stored = publish(&server, "t", ["after"]);
    assert!(read_all(&server, "t").ends_with(&stored));
    server.stop();
}

fn segment_bytes(data_dir: &Path) -> u64 {
    let segments = segments(&data_dir.join("storage"));
    let lengths = segments.iter().filter_map(|path| path.metadata().ok());
    lengths.map(|metadata| metadata.len()).sum()
}

fn payload(number: usize) -> Vec<u8> {
    (number as u32).to_le_bytes().repeat(MESSAGE_BYTES / 4)
}

/// Publishes until new producers are refused for lack of space, and returns the receipts.
async fn fill(client: &Client) -> Vec<MessageId> {
    let consumer = client.subscribe("t", ConsumerOptions::new("s")).await;
    consumer.unwrap().close().await.unwrap();
    let mut ids = Vec::new();
    loop {
        let producer = match client.producer("t", ProducerOptions::default()).await {
            Ok(producer) => producer,
            Err(error) => {
                let quota = [
                    ServerError::ProducerBlockedQuotaExceededError,
                    ServerError::ProducerBlockedQuotaExceededException,
                ];
                assert!(
                    error.code().is_some_and(|code| quota.contains(&code)),
                    "{error}"
                );
                return ids;
            }
        };
        let error = loop {
            assert!(ids.len() < MESSAGES_MAX, "the disk never filled");
            match producer.publish(&Outgoing::new(payload(ids.len()))).await {
                Ok(receipt) => ids.push(receipt.id),
                Err(error) => break error,
            }
        };
        // Its connection may carry acks too, so that has to stay open.
        assert_eq!(error, ClientError::ClosedByBroker);
    }
}

/// Exactly the messages with receipts arrive, and each ack gets a receipt.
async fn drain(client: &Client, ids: &[MessageId]) {
    let options = ConsumerOptions {
        permits: 100,
        ..ConsumerOptions::new("s")
    };
    let consumer = client.subscribe("t", options).await.unwrap();
    for (number, &id) in ids.iter().enumerate() {
        let message = patiently("the backlog", consumer.receive()).await.unwrap();
        assert_eq!(message.id, id);
        assert!(message.payload == payload(number), "{id} is damaged");
        consumer.ack_with_receipt([id]).await.unwrap();
    }
    consumer.close().await.unwrap();
}
