//! The commands other than the server, each against a real one.

use std::fs::File;
use std::process::Command;

use geminga_netproto::client::{Outgoing, ProducerOptions, RawConnection, Schema, SchemaType};
use geminga_netproto::pulsar::proto::{
    CommandProducer, CommandSend, EncryptionKeys, MessageMetadata,
};
use geminga_netproto::pulsar::{compression, message};
use serde_json::{Value, json};

use crate::support::{Process, Server, geminga, request, run, scratch, standalone};

fn command(words: &str) -> Command {
    let mut command = geminga();
    command.args(words.split(' '));
    command
}

/// The command must succeed.
fn output(command: &mut Command) -> String {
    let directory = scratch();
    let path = directory.path().join("output");
    let mut process = Process::spawn(command.stdout(File::create(&path).unwrap()));
    assert_eq!(process.wait().code(), Some(0), "{command:?}");
    std::fs::read_to_string(path).unwrap()
}

fn json_output(command: &mut Command) -> Value {
    serde_json::from_str(&output(command.arg("--json"))).unwrap()
}

#[test]
fn the_version_is_the_packages() {
    let expected = format!("geminga {}\n", env!("CARGO_PKG_VERSION"));
    assert_eq!(output(&mut command("--version")), expected);
}

#[test]
fn consume_prints_what_produce_published() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let client = |words| command(&format!("{words} --url {}", server.url()));
    let lines = data.path().join("lines");
    std::fs::write(&lines, "\u{feff}three\r\n\r\nfünf und vier").unwrap();
    assert_eq!(
        output(&mut client("produce t one two")),
        "Published 2 messages.\n"
    );
    output(client("produce t").stdin(File::open(lines).unwrap()));

    let all = "one\ntwo\nthree\nfünf und vier\n";
    assert_eq!(output(&mut client("consume t -n 4")), all);
    assert_eq!(output(&mut client("consume t -s s -n 1")), "one\n");
    assert_eq!(output(&mut client("consume t -s s -n 2")), "two\nthree\n");
    server.stop();
}

#[test]
fn produce_and_consume_follow_a_topic_that_moves() {
    use std::io::{BufRead, BufReader, Write};
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let client = |words: &str| command(&format!("{words} --url {}", server.url()));
    let (input, mut lines) = std::io::pipe().unwrap();
    let mut producer = Process::spawn(client("produce t").stdin(input));
    let mut consumers = ["consume t -n 3", "consume t -s s"].map(|words| {
        let (printed, output) = std::io::pipe().unwrap();
        let process = Process::spawn(client(words).stdout(output));
        (process, BufReader::new(printed).lines())
    });
    let (mut before, mut senders) = ("", Vec::new());
    for word in ["one", "two", "three"] {
        writeln!(lines, "{word}").unwrap();
        let [read, consumed] = consumers.each_mut().map(|(_, printed)| printed);
        assert_eq!(read.next().unwrap().unwrap(), word);
        // The move may have overtaken the last ack.
        let mut consumed = consumed.map(Result::unwrap).skip_while(|it| it == before);
        assert_eq!(consumed.next().unwrap(), word);
        let topic = "/admin/v2/persistent/public/default/t";
        let latest = format!("http://{}{topic}/examinemessage", server.http_address);
        let latest = request("GET", &latest, "").unwrap();
        let header = |name: &str| latest.headers()[name].to_str().unwrap().to_owned();
        senders.push(["X-Pulsar-producer-name", "X-Pulsar-sequence-id"].map(header));
        assert_eq!(server.http("PUT", &format!("{topic}/unload"), "").0, 204);
        before = word;
    }
    // Deduplication goes by these.
    let name = senders[0][0].as_str();
    assert_eq!(senders, [[name, "0"], [name, "1"], [name, "2"]]);
    drop(lines);
    assert_eq!(producer.wait().code(), Some(0));
}

/// Each version has one more field than the last.
fn publish_as_avro(server: &Server, version: usize, entries: &[Outgoing]) {
    let fields = [
        json!({"name": "text", "type": "string"}),
        json!({"name": "count", "type": "int", "default": 0}),
    ];
    let record = json!({"type": "record", "name": "R", "fields": fields[..=version]});
    let schema = Some(Schema {
        schema_data: record.to_string().into(),
        r#type: SchemaType::Avro.into(),
        ..Schema::default()
    });
    run(async {
        let (client, options) = (
            server.client(),
            ProducerOptions {
                schema,
                ..ProducerOptions::default()
            },
        );
        let producer = client.producer("t", options).await.unwrap();
        for entry in entries {
            producer.publish(entry).await.unwrap();
        }
    });
}

#[test]
fn consume_decodes_each_message_by_its_own_schema_version_and_joins_chunks() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let client = |words| command(&format!("{words} --url {}", server.url()));
    let batch = Outgoing::batch([&b"\x02a"[..], b"\x7f", b"\x02b"].map(Outgoing::new));
    publish_as_avro(&server, 0, &[batch]);
    publish_as_avro(
        &server,
        1,
        &Outgoing::new(&b"\x0achunk\x06"[..])
            .with_key("k")
            .into_chunks(2),
    );
    output(&mut client("produce t unschemed"));
    assert_eq!(
        server
            .http(
                "POST",
                "/admin/v2/persistent/public/default/t/terminate",
                ""
            )
            .0,
        200
    );

    let stopped = client("consume t -s s").output().unwrap();
    assert_eq!(
        (stopped.status.code(), &stopped.stdout[..]),
        (Some(1), &b"{\"text\":\"a\"}\n"[..])
    );
    let said = String::from_utf8(stopped.stderr).unwrap();
    assert!(
        said.contains(":0:1 does not decode with schema version 0") && said.contains("--raw"),
        "{said}"
    );

    let went_on = client("consume t -s s --keep-going -n 4").output().unwrap();
    let expected = "{\"text\":\"b\"}\n{\"text\":\"chunk\",\"count\":3}\nunschemed\n";
    assert_eq!(
        (went_on.status.code(), &went_on.stdout[..]),
        (Some(1), expected.as_bytes())
    );
    // Only the message that was passed over is left, and then the topic ends.
    assert_eq!(output(&mut client("consume t -s s --raw")), "\x7f\n");

    let lines = output(&mut client("consume t --raw --json"));
    let chunked: Value = serde_json::from_str(lines.lines().nth(3).unwrap()).unwrap();
    let facts = ["key", "schemaVersion", "valueBase64"].map(|field| chunked[field].clone());
    assert_eq!(facts, [json!("k"), json!(1), json!("CmNodW5rBg==")]);
    server.stop();
}

#[test]
fn consume_decompresses_within_a_bound_and_says_what_is_encrypted() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let mut compressed = MessageMetadata::default();
    let body = compression::compress(&mut compressed, b"packed");
    let bomb = MessageMetadata {
        uncompressed_size: Some(u32::MAX),
        ..compressed.clone()
    };
    let encrypted = MessageMetadata {
        encryption_keys: vec![EncryptionKeys {
            key: "vault".into(),
            ..EncryptionKeys::default()
        }],
        ..compressed.clone()
    };
    run(async {
        let mut raw = RawConnection::dial(&server.address.to_string())
            .await
            .unwrap();
        raw.handshake(None).await.unwrap();
        raw.send(CommandProducer {
            topic: "t".into(),
            ..CommandProducer::default()
        })
        .await
        .unwrap();
        raw.receive().await.unwrap();
        for (metadata, body) in [
            (compressed, &body[..]),
            (encrypted, b"secret"),
            (bomb, &body),
        ] {
            raw.send_with_payload(CommandSend::default(), &message::build(&metadata, body))
                .await
                .unwrap();
            assert_eq!(raw.receive().await.unwrap().command.name(), "SEND_RECEIPT");
        }
    });
    for (flags, printed, reason) in [
        ("-n 3", "packed\n", "is encrypted with the key \"vault\""),
        ("-n 3 --raw", "packed\nsecret\n", "cannot decompress"),
    ] {
        let ended = command(&format!("consume t {flags} --url {}", server.url()))
            .output()
            .unwrap();
        assert_eq!(
            (ended.status.code(), &ended.stdout[..]),
            (Some(1), printed.as_bytes())
        );
        assert!(
            String::from_utf8_lossy(&ended.stderr).contains(reason),
            "{ended:?}"
        );
    }
    server.stop();
}

#[test]
fn a_command_without_a_server_names_the_address() {
    // Bound but not listening, so the port is refused and no other test can take it.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    for words in ["produce t one", "consume t", "perf run"] {
        let mut process =
            Process::spawn(&mut command(&format!("{words} --url pulsar://{address}")));
        assert_eq!(process.wait().code(), Some(1));
        assert!(matches!(&process.log()[..], [line] if line.contains(&address)));
    }
}

#[test]
fn perf_disk_measures_and_leaves_nothing_behind() {
    let directory = scratch();
    let report =
        json_output(command("perf disk --duration 100ms --size 8MiB").arg(directory.path()));
    assert!(report["pre_written"]["p50_us"].as_f64().unwrap() > 0.0);
    assert!(report["bytes_per_second"].as_f64().unwrap() > 0.0);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn perf_run_accounts_for_every_message() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let admin_url = format!("http://{}", server.http_address);
    let shapes = [
        "--topic plain".to_owned(),
        "--topic keyed --type key-shared --consumers 3 --keys 100 --rate 20000".to_owned(),
        format!("--topic parted --partitions 4 --admin-url {admin_url} --batch-bytes 16KiB"),
    ];
    for shape in shapes {
        let words = format!("perf run --url {} --messages 4000 {shape}", server.url());
        let report = json_output(&mut command(&words));
        assert_eq!(report["publish"]["messages"], 4000, "{report}");
        assert_eq!(report["consume"]["messages"], 4000, "{report}");
        assert_eq!([&report["missing"], &report["duplicates"]], [0, 0]);
        assert!(report["consume"]["latency"]["p50_us"].as_f64().unwrap() > 0.0);
    }
    let stats = server.get_json("/admin/v2/persistent/public/default/parted/partitioned-stats");
    assert_eq!(stats["msgInCounter"], 4000);
    server.stop();
}
