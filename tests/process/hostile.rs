//! Clients that break the rules hurt no other client, and leave memory and descriptors flat.

use std::io::Write;
use std::net::Shutdown;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use bytesize::MIB;
use geminga_netproto::client::{ConsumerOptions, Outgoing, ProducerOptions, ServerError, SubType};
use geminga_netproto::pulsar::proto::{
    CommandAck, CommandFlow, CommandPing, CommandSend, CommandSubscribe, MessageMetadata,
};
use geminga_netproto::pulsar::{Command, FRAME_PADDING_BYTES, message};
use geminga_shard::time::sleep;
use rand::{Rng, RngCore};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{
    Server, Socket, encode, encode_with_payload, eventually, patiently, read_all, run, scratch,
    seeded, standalone,
};

const BUDGET_BYTES: u64 = 64 * MIB;

/// What a process holds outside its budget: stacks, and the metadata store's cache. Its code is
/// measured and left out, since a debug build has over twice as much as a release.
const OVERHEAD_BYTES_MAX: u64 = 32 * MIB;

/// The first waves fill pools and caches. Those after them must add next to nothing.
const WARMING_WAVES: usize = 6;
const MEASURED_WAVES: usize = 3;
const GROWTH_BYTES_MAX: u64 = 4 * MIB;

/// Data files follow the bytes stored, not the clients: each of the two shards keeps up to 64
/// segments and their indexes open for reading.
const CACHED_FILES_MAX: usize = 2 * 2 * 64;
/// Once for each shard's reads, once by its writer and once by the catalog.
const OPENS_OF_A_FILE_MAX: usize = 4;

/// The healthy client's topic, on which the others misbehave too where they can.
const TOPIC: &str = "shared-with-the-healthy";

/// Runs `wave` several times while a healthy client publishes, receives and acks without a fault.
fn beside_a_healthy_client(mut wave: impl FnMut(&Server)) {
    let data = scratch();
    let mut command = standalone(&data);
    command.args(["--memory", &BUDGET_BYTES.to_string()]);
    // Otherwise a time-out could do the closing that these tests expect of the server at once.
    let server = Server::start(command.args(["--set", "broker.keep_alive_seconds=600"]));
    let round_trips = AtomicU64::new(0);
    let mut code_bytes = server.process.memory_bytes("RssFile");
    let data_dir = data.path().canonicalize().unwrap();
    let descriptors = || {
        let all = server.process.descriptors().into_iter();
        let (files, others): (Vec<_>, Vec<_>) = all.partition(|to| to.starts_with(&data_dir));
        for file in &files {
            let times = files.iter().filter(|&other| other == file).count();
            assert!(times <= OPENS_OF_A_FILE_MAX, "{file:?}, {times} times");
        }
        (files.len(), others.len())
    };

    std::thread::scope(|scope| {
        let (_running, stopped) = std::sync::mpsc::channel::<()>();
        let (server, round_trips) = (&server, &round_trips);
        let healthy = scope.spawn(move || {
            let goes_on = || stopped.try_recv() == Err(std::sync::mpsc::TryRecvError::Empty);
            run(stay_healthy(server, round_trips, goes_on));
        });
        let await_round_trips = || {
            let target = round_trips.load(Relaxed) + 3;
            eventually(|| {
                assert!(!healthy.is_finished(), "the healthy client failed");
                let done = round_trips.load(Relaxed) >= target;
                done.then_some(())
                    .ok_or("the healthy client is stuck".to_owned())
            });
        };
        await_round_trips();
        let (files_before, others_before) = descriptors();
        let files_max = files_before + CACHED_FILES_MAX;
        let mut resident = Vec::new();
        for _ in 0..WARMING_WAVES + MEASURED_WAVES {
            wave(server);
            await_round_trips();
            eventually(|| match descriptors() {
                (files, others) if others == others_before && files <= files_max => Ok(()),
                now => Err(format!(
                    "descriptors went from {:?} to {now:?}",
                    (files_before, others_before)
                )),
            });
            resident.push(server.process.memory_bytes("RssAnon"));
            code_bytes = code_bytes.max(server.process.memory_bytes("RssFile"));
        }
        println!("resident bytes after each wave: {resident:?}");
        let warm = resident[..WARMING_WAVES].iter().max().unwrap();
        // Caches and the allocator give memory back a little later, and a leak never does.
        eventually(|| match server.process.memory_bytes("RssAnon") {
            now if now <= warm + GROWTH_BYTES_MAX => Ok(()),
            now => Err(format!("{now} bytes are resident, and were {warm}")),
        });
    });
    let peak = server.process.memory_bytes("VmHWM");
    println!("at the peak: {peak}, with {code_bytes} of code");
    assert!(peak <= code_bytes + BUDGET_BYTES + OVERHEAD_BYTES_MAX);
    server.stop();
}

/// Any error, or any message but its own, fails the test.
async fn stay_healthy(server: &Server, round_trips: &AtomicU64, goes_on: impl Fn() -> bool) {
    let client = server.client();
    let consumer = client.subscribe(TOPIC, ConsumerOptions::new("healthy"));
    let consumer = consumer.await.unwrap();
    let producer = client.producer(TOPIC, ProducerOptions::default());
    let producer = producer.await.unwrap();
    while goes_on() {
        let sent = Outgoing::new(round_trips.load(Relaxed).to_string());
        let receipt = producer.publish(&sent).await.unwrap();
        let message = patiently("its own message", consumer.receive())
            .await
            .unwrap();
        assert_eq!((message.id, &message.payload), (receipt.id, &sent.body));
        consumer.ack_with_receipt([&message]).await.unwrap();
        round_trips.fetch_add(1, Relaxed);
        sleep(Duration::from_millis(5)).await;
    }
    client.close().await;
}

fn send_frame(sequence_id: u64, body: &[u8]) -> Vec<u8> {
    let metadata = MessageMetadata {
        producer_name: "hostile".to_owned(),
        sequence_id,
        ..MessageMetadata::default()
    };
    let command = CommandSend {
        sequence_id,
        ..CommandSend::default()
    };
    encode_with_payload(command, &message::build(&metadata, body))
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes()[..], body].concat()
}

#[test]
fn garbage_ends_its_connection() {
    let mut random = seeded();
    beside_a_healthy_client(|server| {
        for attempt in 0..400 {
            let mut noise = vec![0; random.random_range(..4000_usize)];
            random.fill_bytes(&mut noise);
            let garbage = match attempt / 2 % 4 {
                0 => b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
                1 => vec![0; 4],
                // A command longer than its frame.
                2 => framed(&[&[0xff; 4][..], &noise].concat()),
                // Protobuf has no field 0.
                _ => framed(&framed(&[&[0][..], &noise].concat())),
            };
            let mut socket = match attempt % 2 {
                0 => Socket::dial(server.address),
                _ => Socket::connect(server.address),
            };
            socket.write(&garbage);
            socket.await_close();
        }
    });
}

#[test]
fn an_oversized_frame_is_refused_by_its_length_alone() {
    let limit = geminga_broker::Config::default().max_message_bytes.as_u64() as usize;
    let just_over = (limit + FRAME_PADDING_BYTES + 1) as u32;
    beside_a_healthy_client(|server| {
        for size in [just_over, i32::MAX as u32, u32::MAX].repeat(100) {
            let mut socket = Socket::connect(server.address);
            socket.write(&size.to_be_bytes());
            socket.await_close();
        }
    });
}

#[test]
fn a_truncated_frame_stores_nothing_and_holds_only_what_arrived() {
    let mut random = seeded();
    let (small, large) = (send_frame(0, &[1; 100]), send_frame(0, &[2; 4 << 20]));
    let begin = |server: &Server, part: &[u8]| {
        let mut socket = Socket::connect(server.address);
        socket.open_producer(TOPIC);
        socket.write(part);
        socket
    };
    beside_a_healthy_client(|server| {
        // Between them these claim many times the budget, and then say no more.
        let stalled: Vec<Socket> = (0..100).map(|_| begin(server, &large[..1000])).collect();
        for frame in [&small; 100].into_iter().chain([&large; 5]) {
            let socket = begin(server, &frame[..random.random_range(1..frame.len())]);
            socket.0.shutdown(Shutdown::Write).unwrap();
            socket.await_close();
        }
        drop(stalled);
    });
}

#[test]
fn a_bad_checksum_fails_only_that_message() {
    let mut stored = 0;
    beside_a_healthy_client(|server| {
        let mut socket = Socket::connect(server.address);
        socket.open_producer("checked");
        for sequence_id in (0..200).step_by(2) {
            let mut damaged = send_frame(sequence_id, &[b'x'; 50_000]);
            *damaged.last_mut().unwrap() ^= 1;
            socket.write(&[damaged, send_frame(sequence_id + 1, b"good")].concat());
            let replies = [socket.receive(), socket.receive()];
            let [Command::SendError(error), Command::SendReceipt(receipt)] = &replies else {
                panic!("{replies:?}");
            };
            assert_eq!(error.error(), ServerError::ChecksumError);
            assert_eq!(
                (error.sequence_id, receipt.sequence_id),
                (sequence_id, sequence_id + 1)
            );
            stored += 1;
        }
        let texts = read_all(server, "checked")
            .into_iter()
            .map(|(_, text)| text);
        assert_eq!(texts.collect::<Vec<_>>(), vec!["good"; stored]);
    });
}

fn subscription(topic: &str, name: &str, kind: SubType) -> CommandSubscribe {
    CommandSubscribe {
        topic: topic.to_owned(),
        subscription: name.to_owned(),
        sub_type: kind.into(),
        ..CommandSubscribe::default()
    }
}

#[test]
fn bad_acks_do_not_fill_the_log() {
    let data = scratch();
    let server = Server::start(&mut standalone(&data));
    let mut socket = Socket::connect(server.address);
    socket.subscribe(subscription(TOPIC, "careless", SubType::Shared));
    let cumulative_of_nothing = CommandAck {
        ack_type: 1,
        ..CommandAck::default()
    };
    let in_no_transaction = CommandAck {
        txnid_most_bits: Some(0),
        txnid_least_bits: Some(9),
        ..CommandAck::default()
    };
    let discarding = CommandAck {
        validation_error: Some(0),
        ..CommandAck::default()
    };
    for ack in [cumulative_of_nothing, in_no_transaction, discarding] {
        socket.write(&encode(ack).repeat(100));
    }
    // Its line comes after all that the acks cause.
    socket.write(&framed(b"garbage"));
    let count = |words: &str| {
        server
            .process
            .log()
            .iter()
            .filter(|it| it.contains(words))
            .count()
    };
    eventually(|| {
        (count("disconnected") > 0)
            .then_some(())
            .ok_or("no hang-up is logged".into())
    });
    assert_eq!(
        (
            count("refusing a consumer's acks"),
            count("discarding messages")
        ),
        (1, 1)
    );
}

#[test]
fn a_consumer_that_never_reads_delays_nobody() {
    let kinds = [
        SubType::Exclusive,
        SubType::Failover,
        SubType::Shared,
        SubType::KeyShared,
    ];
    let pings = encode(CommandPing {}).repeat(10_000);
    beside_a_healthy_client(|server| {
        let stall = |(index, kind)| {
            let mut socket = Socket::connect(server.address);
            socket.subscribe(subscription("flood", &format!("stalled-{index}"), kind));
            socket.write(&encode(CommandFlow {
                consumer_id: 0,
                message_permits: u32::MAX,
            }));
            socket
        };
        let mut stalled: Vec<Socket> = kinds.repeat(2).into_iter().enumerate().map(stall).collect();

        // Each is owed more than half the budget in every wave.
        run(async {
            let client = server.client();
            let consumer = client.subscribe("flood", ConsumerOptions::new("reading"));
            let consumer = consumer.await.unwrap();
            let producer = client.producer("flood", ProducerOptions::default());
            let producer = producer.await.unwrap();
            let entry = Outgoing::new(Bytes::from(vec![7; 100_000]));
            for _ in 0..400 {
                let receipt = producer.publish(&entry).await.unwrap();
                let message = patiently("the flood", consumer.receive()).await.unwrap();
                assert_eq!(message.id, receipt.id);
                consumer.ack([&message]).unwrap();
            }
            consumer.close().await.unwrap();
            client.close().await;
        });

        // Nor may the answers that it asks for pile up. The server stops reading, or hangs up.
        let socket = &mut stalled[0].0;
        socket
            .set_write_timeout(Some(Duration::from_millis(200)))
            .unwrap();
        assert!((0..1000).any(|_| socket.write_all(&pings).is_err()));
    });
}

#[test]
fn ten_thousand_connections_come_and_go() {
    const CONNECTIONS: usize = 10_000;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    // All at once, unless the hard limit on open files is too low for that.
    let at_once = maximum.map_or(CONNECTIONS, |files| {
        CONNECTIONS.min((files as usize - 600) * 2 / 3)
    });
    beside_a_healthy_client(|server| {
        let mut open = std::collections::VecDeque::new();
        for index in 0..CONNECTIONS {
            if open.len() == at_once {
                Socket::reset(open.pop_front().unwrap());
            }
            let mut socket = Socket::connect(server.address);
            match index % 20 {
                0 => socket.open_producer(TOPIC),
                1 => socket.subscribe(subscription(TOPIC, "passing", SubType::Shared)),
                _ => {}
            }
            open.push_back(socket);
        }
        // A tenth leave politely. More would use up the machine's ports in TIME_WAIT.
        open.drain(..at_once / 10);
        open.into_iter().for_each(Socket::reset);
    });
}
