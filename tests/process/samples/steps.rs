//! The language in which a sample says what must hold of it. Steps are stored, so a kind of step
//! keeps its name, its fields and its meaning.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use geminga_netproto::client::{
    AccessMode, Assembled, Assembler, Client, Consumer, ConsumerOptions, Message, Outgoing,
    ProducerOptions, Start, SubType, TxnId,
};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::offload::site::output_of;
use crate::support::{Process, Server, eventually, geminga, patiently, publish, run};

/// In a command or a request, `{host}` is a loopback address that only this test uses, and `{NAME}`
/// and `{NAME.http}` are the addresses of a running server.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Step {
    /// Servers, each by a name and its command. The first takes the steps that follow.
    Start(Vec<(String, String)>),
    /// This running server takes the steps that follow.
    On(String),
    /// It must stop cleanly, and have logged no record that it could not read.
    Stop(String),
    /// A command that must succeed, and what its JSON must include, unless that is null.
    Run(String, Value),
    Remove(PathBuf),
    /// `METHOD PATH [BODY]`, its status, and what its JSON must include. A GET may take a while to.
    Http(String, u16, Value),
    /// A topic and a text.
    Publish(String, String),
    /// A topic that takes no producer, and a part of the reason.
    Refuses(String, String),
    /// A topic, how it is read, and the first messages that it gives, as [`describe`] has them.
    /// `*` stands for any id.
    Receive(String, Reading, Vec<String>),
    /// Each of a topic's partitions holds just the [`numbered`] messages below `count`.
    Numbered {
        topic: String,
        partitions: u32,
        count: usize,
    },
    /// What an exclusive producer of this name is told.
    Producer {
        topic: String,
        name: String,
        next_sequence_id: u64,
        epoch: u64,
    },
    /// A transaction's coordinator and sequence.
    Commit(u64, u64),
    Abort(u64, u64),
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    Reader,
    Compacted,
    Exclusive(String),
    /// In any order. A message `barrier` is then published, which must be the next to come.
    Shared(String),
}

impl Reading {
    pub fn options(&self) -> ConsumerOptions {
        let (mut options, is_shared) = match self {
            Self::Reader | Self::Compacted => (ConsumerOptions::reader(Start::Earliest), false),
            Self::Exclusive(name) => (ConsumerOptions::new(name), false),
            Self::Shared(name) => (ConsumerOptions::new(name), true),
        };
        options.read_compacted = matches!(self, Self::Compacted);
        if is_shared {
            options.kind = SubType::Shared;
        }
        options
    }
}

/// `LEDGER:ENTRY[:INDEX] [KEY=]TEXT`
fn describe(message: &Message) -> String {
    let index = message.batch.map(|it| format!(":{}", it.index));
    let key = message.key.as_ref().map(|key| format!("{key}="));
    let (index, key) = (index.unwrap_or_default(), key.unwrap_or_default());
    let text = String::from_utf8_lossy(&message.payload);
    format!("{}{index} {key}{text}", message.id)
}

pub fn numbered(partition: u32, number: usize) -> String {
    format!("{:>600}", format!("{partition}/{number}"))
}

/// A later release may add fields to an object, but nothing to an array.
fn includes(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(_), Value::Object(fields)) => {
            fields.iter().all(|(name, it)| includes(&found[name], it))
        }
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| includes(a, b))
        }
        _ => found == wanted,
    }
}

fn compare(text: &str, wanted: &Value) -> Result<(), String> {
    let found = serde_json::from_str(text).unwrap_or_default();
    let fits = wanted.is_null() || includes(&found, wanted);
    fits.then_some(()).ok_or(format!("{text} lacks {wanted}"))
}

/// A directory, and the servers that run in it.
pub struct Stage {
    pub root: PathBuf,
    pub host: Ipv4Addr,
    /// How many seconds the clocks of the next commands are ahead. It needs libfaketime.
    pub clock_offset: Option<i64>,
    pub servers: BTreeMap<String, Server>,
    current: String,
}

impl Stage {
    /// `GEMINGA_TEST_YEARS` has it all happen that much later.
    pub fn new(root: &Path) -> Self {
        static STAGES: AtomicU8 = AtomicU8::new(1);
        let (run, stage) = (std::process::id(), STAGES.fetch_add(1, Ordering::Relaxed));
        let years = std::env::var("GEMINGA_TEST_YEARS").ok();
        Self {
            root: root.to_owned(),
            host: Ipv4Addr::new(127, 253, run as u8, stage),
            clock_offset: years.map(|it| it.parse::<i64>().unwrap() * 365 * 24 * 3600),
            servers: BTreeMap::new(),
            current: String::new(),
        }
    }

    pub fn server(&self) -> &Server {
        &self.servers[&self.current]
    }

    fn fill_in(&self, text: &str) -> String {
        let mut text = text.replace("{host}", &self.host.to_string());
        for (name, server) in &self.servers {
            text = text.replace(&format!("{{{name}}}"), &server.address.to_string());
            let http = server.http_address.to_string();
            text = text.replace(&format!("{{{name}.http}}"), &http);
        }
        text
    }

    pub fn command(&self, words: &str) -> Command {
        let (mut command, words) = (geminga(), self.fill_in(words));
        command.current_dir(&self.root);
        command.args(words.split_whitespace());
        if let Some(seconds) = self.clock_offset {
            let machine = std::env::consts::ARCH;
            let library = format!("/usr/lib/{machine}-linux-gnu/faketime/libfaketimeMT.so.1");
            assert!(Path::new(&library).exists(), "install Debian's libfaketime");
            command.env("LD_PRELOAD", library);
            command.env("FAKETIME", format!("{seconds:+}"));
            command.env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
            command.env("FAKETIME_FORCE_MONOTONIC_FIX", "0");
        }
        command
    }

    pub fn with_client<T>(&self, work: impl AsyncFnOnce(&Client) -> T) -> T {
        run(async {
            let client = self.server().client();
            let outcome = patiently("a client's work", work(&client)).await;
            client.close().await;
            outcome
        })
    }

    pub fn perform(&mut self, step: &Step) {
        let txn = |coordinator, sequence| TxnId {
            coordinator,
            sequence,
        };
        match step {
            Step::Start(servers) => self.start(servers),
            Step::On(name) => self.current = name.clone(),
            Step::Stop(name) => {
                let mut server = self.servers.remove(name).unwrap();
                assert_eq!(server.process.end_with(Signal::TERM).code(), Some(0));
                // Some records are rebuilt or left out, with no other sign.
                let signs = [
                    "damaged",
                    "unreadable",
                    "format version",
                    "ignoring a record",
                ];
                let is_bad = |line: &String| signs.iter().any(|it| line.contains(it));
                assert_eq!(server.process.log().into_iter().find(is_bad), None);
            }
            Step::Run(words, wanted) => {
                compare(&output_of(&mut self.command(words)).unwrap(), wanted).unwrap();
            }
            Step::Remove(path) => std::fs::remove_file(self.root.join(path)).unwrap(),
            Step::Http(request, status, wanted) => self.ask(request, *status, wanted),
            Step::Publish(topic, text) => drop(publish(self.server(), topic, [text])),
            Step::Refuses(topic, why) => self.with_client(async |client| {
                let producer = client.producer(topic, ProducerOptions::default()).await;
                let refusal = producer.err().expect("it took a producer").to_string();
                assert!(refusal.contains(why), "{refusal}");
            }),
            Step::Receive(topic, reading, wanted) => self.receive(topic, reading, wanted),
            Step::Numbered {
                topic,
                partitions,
                count,
            } => self.with_client(async |client| {
                for partition in 0..*partitions {
                    check_numbered(client, topic, partition, *count).await;
                }
            }),
            Step::Producer {
                topic,
                name,
                next_sequence_id,
                epoch,
            } => self.with_client(async |client| {
                let producer = client.producer(topic, exclusive(name)).await.unwrap();
                let told = (producer.next_sequence_id(), producer.topic_epoch());
                assert_eq!(told, (*next_sequence_id, Some(*epoch)));
                producer.close().await.unwrap();
            }),
            &Step::Commit(at, sequence) => {
                self.with_client(async |it| it.commit(txn(at, sequence)).await.unwrap());
            }
            &Step::Abort(at, sequence) => {
                self.with_client(async |it| it.abort(txn(at, sequence)).await.unwrap());
            }
        }
    }

    /// All at once, since nodes may wait for each other.
    fn start(&mut self, servers: &[(String, String)]) {
        let spawn = |(_, words): &(String, String)| Process::spawn(&mut self.command(words));
        let processes = Vec::from_iter(servers.iter().map(spawn));
        for ((name, _), mut process) in servers.iter().zip(processes) {
            let http_address = eventually(|| {
                assert!(process.is_running(), "{name} did not start");
                let address = process.announced("http://");
                address.ok_or(format!("{name} is not ready"))
            });
            let server = Server {
                address: process.announced("pulsar://").unwrap_or(http_address),
                http_address,
                process,
            };
            self.servers.insert(name.clone(), server);
        }
        self.current = servers[0].0.clone();
    }

    pub fn http(&self, request: &str) -> (u16, String) {
        let request = self.fill_in(request);
        let mut words = request.splitn(3, ' ');
        let [method, path, body] = [(); 3].map(|()| words.next().unwrap_or_default());
        self.server().http(method, path, body)
    }

    fn ask(&self, request: &str, status: u16, wanted: &Value) {
        let attempt = || match self.http(request) {
            (found, answer) if found == status => compare(&answer, wanted),
            (found, answer) => Err(format!("{request} gets {found}: {answer}")),
        };
        match request.starts_with("GET ") {
            true => eventually(attempt),
            false => attempt().unwrap(),
        }
    }

    fn receive(&self, topic: &str, reading: &Reading, wanted: &[String]) {
        self.with_client(async |client| {
            let consumer = client.subscribe(topic, reading.options()).await.unwrap();
            await_messages(&consumer, wanted.to_vec(), reading).await;
            // Their order is free, so one too many may still be on its way.
            if matches!(reading, Reading::Shared(_)) {
                let producer = client.producer(topic, ProducerOptions::default());
                let (producer, barrier) = (producer.await.unwrap(), Outgoing::new("barrier"));
                producer.publish(&barrier).await.unwrap();
                await_messages(&consumer, vec!["* barrier".into()], reading).await;
            }
            consumer.close().await.unwrap();
        });
    }
}

async fn await_messages(consumer: &Consumer, mut left: Vec<String>, reading: &Reading) {
    let mut chunks = Assembler::new(1 << 20);
    while !left.is_empty() {
        let entry = chunks.take(0, consumer.delivery().await.unwrap());
        if let Assembled::Whole { delivery, .. } = entry.unwrap() {
            for message in delivery.messages().unwrap() {
                tick_off(&mut left, &describe(&message), reading);
            }
        }
    }
}

fn tick_off(left: &mut Vec<String>, found: &str, reading: &Reading) {
    let anywhere = format!("* {}", found.split_once(' ').unwrap().1);
    let place = left.iter().position(|it| it == found || *it == anywhere);
    let place = place.filter(|&it| it == 0 || matches!(reading, Reading::Shared(_)));
    left.remove(place.unwrap_or_else(|| panic!("{found} came, and not {left:?}")));
}

pub fn exclusive(name: &str) -> ProducerOptions {
    ProducerOptions {
        name: Some(name.to_owned()),
        access: AccessMode::Exclusive,
        ..ProducerOptions::default()
    }
}

async fn check_numbered(client: &Client, topic: &str, partition: u32, count: usize) {
    let topic = format!("{topic}-partition-{partition}");
    let reader = client.subscribe(&topic, Reading::Reader.options());
    let (reader, mut latest) = (reader.await.unwrap(), None);
    for number in 0..count {
        let message = reader.receive().await.unwrap();
        assert_eq!(message.payload, numbered(partition, number));
        latest = Some(message.id);
    }
    assert_eq!(reader.last_and_acked_ids().await.unwrap().0, latest);
}
