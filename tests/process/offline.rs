//! The commands that work on a stopped node's files.

use std::path::Path;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{Server, geminga, publish, read_all, scratch, segments, standalone};

/// The exit code, the output and the errors.
fn offline(data: &Path, words: &str) -> (i32, String, String) {
    let mut command = geminga();
    command.args(words.split(' ')).args(["--data-dir", "."]);
    let output = command.current_dir(data).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    let code = output.status.code().unwrap();
    (code, text(output.stdout), text(output.stderr))
}

fn inspect(data: &Path, view: &str) -> Value {
    let (code, output, errors) = offline(data, &format!("inspect {view} --json"));
    assert_eq!((code, &*errors), (0, ""));
    serde_json::from_str(&output).unwrap()
}

#[track_caller]
fn assert_fails(data: &Path, words: &str, expected: &str) {
    let (code, _, errors) = offline(data, words);
    assert!(code == 1 && errors.contains(expected), "{code}: {errors}");
}

#[test]
fn inspect_refuses_a_running_node_reads_a_killed_one_and_names_damage() {
    let scratch = scratch();
    let data = scratch.path();
    assert_fails(data, "inspect verify", "--data-dir");
    let mut server = Server::start(&mut standalone(data));
    let ledger = publish(&server, "t", ["first", "second", "third"])[0]
        .0
        .ledger;
    assert_fails(data, "inspect identity", "locked by a running server");
    server.process.end_with(Signal::KILL);

    assert_eq!(inspect(data, "identity")["stoppedCleanly"], false);
    assert_eq!(inspect(data, "identity")["inLimbo"], false);
    let ledgers = inspect(data, "ledgers");
    let mut ledgers = ledgers.as_array().unwrap().iter();
    let ours = ledgers.find(|it| it["ledger"] == ledger).unwrap();
    assert_eq!(ours["entries"], json!([[0, 2]]));
    let entries = inspect(data, &format!("entries {ledger}"));
    let ids = entries.as_array().unwrap().iter().map(|it| &it["entry"]);
    assert_eq!(ids.collect::<Vec<_>>(), [0, 1, 2]);
    assert_fails(data, "inspect entries 1", "holds no ledger 1");

    Server::start(&mut standalone(data)).stop();
    assert_eq!(inspect(data, "verify")["damaged"], json!([]));
    let (code, table, _) = offline(data, "inspect segments");
    let files = segments(&data.join("storage"));
    assert_eq!((code, table.lines().count()), (0, 1 + files.len()));

    let entries = inspect(data, &format!("entries {ledger}"));
    let file = entries[0]["file"].as_str().unwrap();
    let mut contents = std::fs::read(file).unwrap();
    let position = contents.windows(5).position(|it| it == b"first").unwrap();
    contents[position] ^= 1;
    std::fs::write(file, contents).unwrap();
    let (code, output, _) = offline(data, "inspect verify");
    assert!(code == 1 && output.starts_with(file), "{output}");
    assert_fails(data, &format!("inspect entries {ledger}"), file);
}

#[test]
fn a_killed_nodes_journal_moves_twice_and_only_the_last_directory_starts() {
    let scratch = scratch();
    let data = scratch.path();
    let start = |journal: &str| {
        Server::start(
            standalone(data)
                .arg("--journal-dir")
                .arg(data.join(journal)),
        )
    };
    let mut stored = Vec::new();
    for (from, to) in [("storage", "first"), ("first", "second")] {
        let words = format!("move-journal --journal-dir {from} --to {to}");
        let mut server = start(from);
        stored.extend(publish(&server, "t", 0..50));
        assert_fails(data, &words, "locked by a running server");
        server.process.end_with(Signal::KILL);

        for _ in 0..2 {
            let (code, output, errors) = offline(data, &words);
            assert!(
                code == 0 && output.ends_with(&format!("/{to}\n")),
                "{errors}"
            );
        }
    }
    let refused = "standalone --port 0 --http-port 0 --shards 1";
    assert_fails(data, refused, "whose journal is elsewhere");
    assert_fails(
        data,
        &format!("{refused} --journal-dir first"),
        "moved away",
    );
    assert!(segments(&data.join("first")).is_empty());
    assert_eq!(
        inspect(data, "verify --journal-dir second")["damaged"],
        json!([])
    );

    let server = start("second");
    assert_eq!(read_all(&server, "t"), stored);
    server.stop();
}
