//! Clients that are too many, too large, or silent.

use std::io::Write;

use geminga_netproto::client::Prepared;
use geminga_netproto::pulsar::proto::MessageMetadata;
use geminga_netproto::pulsar::{compression, message};
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{Data, OpCode};

use super::*;

const MIB: f64 = (1 << 20) as f64;

/// Sends only the header of a text frame.
fn announce(session: &mut Session, bytes: u64, mask: Option<[u8; 4]>) {
    let header = FrameHeader {
        opcode: OpCode::Data(Data::Text),
        mask,
        ..FrameHeader::default()
    };
    let mut encoded = Vec::new();
    header.format(bytes, &mut encoded).unwrap();
    session.0.get_mut().write_all(&encoded).unwrap();
}

#[test]
fn sessions_are_counted_and_leave_nothing_behind() {
    let directory = scratch();
    let server = Server::start(standalone(&directory).arg("--set=websocket.max_sessions=2"));
    let producer = path("producer", "t");
    let mut open = [0, 1].map(|_| Session::open(&server, &producer));
    open[0].publish("x".repeat(1 << 20));
    assert_eq!(Session::status(&server, &producer, &[]), 503);
    assert_eq!(server.http("GET", &format!("/ws/{producer}"), "").0, 400);
    // An idle session keeps none of the room that its large frame took.
    await_metric_within(&server, "memory_used_bytes", 0.0..=4096.0);

    announce(&mut open[0], u64::MAX >> 1, Some([0; 4]));
    assert_eq!(open[0].closing().0, 1009);
    announce(&mut open[1], 0, None);
    assert_eq!(open[1].closing().0, 1002);
    drop(open);
    await_metric(&server, "sessions", 0.0);
    Session::open(&server, &producer).publish("again");
    let publishers = || server.get_json(&format!("{TOPICS}/t/stats"))["publishers"].to_string();
    eventually(|| {
        Some(publishers())
            .filter(|it| it != "[]")
            .map_or(Ok(()), Err)
    });
}

#[test]
fn a_client_is_pinged_and_given_up_only_if_it_does_not_answer() {
    let directory = scratch();
    let server = Server::start(standalone(&directory).arg(HASTY));
    let mut answering = Session::open(&server, &path("producer", "t"));
    let _silent = Session::open(&server, &path("consumer", "t/s"));
    eventually(|| {
        assert!(answering.0.read().unwrap().is_ping());
        answering.0.flush().unwrap();
        let is_gone = metric(&server, "sessions") == 1.0;
        is_gone.then_some(()).ok_or("the silent one stays".into())
    });
    answering.publish("still here");
    let mut successor = Session::open(&server, &path("consumer", "t/s"));
    assert_eq!(successor.consume(), "still here");
}

#[test]
fn a_consumer_that_never_reads_holds_little_however_its_messages_grow() {
    let directory = scratch();
    let server = Server::start(&mut standalone(&directory));
    let mut consumer = Session::open(&server, &path("consumer", "t/s"));
    // Small messages earn it all its permits, which large ones then use.
    let (small, large) = (200, 96);
    run(async {
        let client = server.client();
        let producer = client
            .producer("t", ProducerOptions::default())
            .await
            .unwrap();
        for _ in 1..small {
            producer.send(&Outgoing::new("small")).unwrap();
        }
        producer.publish(&Outgoing::new("small")).await.unwrap();
        await_metric(&server, "delivered_messages_total", small as f64);
        let message = Outgoing::new("x".repeat(256 << 10));
        for _ in 0..large {
            producer.publish(&message).await.unwrap();
        }
    });
    // The broker has permits and 24 MiB of messages, so it stops only for a full connection.
    let mut last = 0.0;
    eventually(|| {
        std::thread::sleep(std::time::Duration::from_millis(300));
        let held = metric(&server, "memory_used_bytes");
        assert!(held < 4.0 * MIB, "it holds {held} bytes");
        let has_settled = std::mem::replace(&mut last, held) == held && held >= MIB;
        has_settled
            .then_some(())
            .ok_or(format!("it holds {held} bytes"))
    });
    let sizes = (0..small + large).map(|_| consumer.consume().len());
    assert_eq!(sizes.sum::<usize>(), small * 5 + large * (256 << 10));
}

#[test]
fn an_entry_that_cannot_be_unpacked_ends_the_session_and_stays() {
    let directory = scratch();
    let server = Server::start(&mut standalone(&directory));
    for (topic, claimed_bytes, code) in [("bomb", u32::MAX, 1009), ("damaged", 7, 4007)] {
        let mut consumer = Session::open(&server, &path("consumer", &format!("{topic}/s")));
        let mut metadata = MessageMetadata::default();
        let body = compression::compress(&mut metadata, b"packed");
        metadata.uncompressed_size = Some(claimed_bytes);
        let entry = Prepared {
            header: &[],
            body: &message::build(&metadata, &body),
            sequence_id: 0,
            highest_sequence_id: None,
            num_messages: None,
            is_chunk: false,
            is_marker: false,
            source_position: None,
        };
        let id = run(async {
            let client = server.client();
            let producer = client.producer(topic, ProducerOptions::default()).await;
            let producer = producer.unwrap();
            producer.send_prepared(&entry).unwrap();
            producer.receipt().await.unwrap().id
        });
        let (closed_with, reason) = consumer.next().unwrap_err();
        assert!(
            closed_with == code && reason.contains(&id.to_string()),
            "{reason}"
        );
        let stats = server.get_json(&format!("{TOPICS}/{topic}/stats"));
        assert_eq!(stats["subscriptions"]["s"]["msgBacklog"], 1);
    }
}

#[test]
fn unfinished_frames_cannot_keep_the_memory_from_others() {
    let directory = scratch();
    let server = Server::start(&mut standalone(&directory));
    let (producer, limit) = (path("producer", "t"), metric(&server, "memory_limit_bytes"));
    let claim = |_| {
        let mut session = Session::open(&server, &producer);
        announce(&mut session, 4 << 20, Some([0; 4]));
        session
    };
    let stalled = Vec::from_iter((0..(limit / 4.0 / MIB) as usize - 1).map(claim));
    await_metric_within(&server, "memory_used_bytes", limit - 4.0 * MIB..=limit);
    let mut honest = Session::open(&server, &producer);
    honest.publish("a small one needs no room");
    honest.publish("x".repeat(3 << 20));
    let is_closed = |line: &String| line.contains("1013") && line.contains("short of memory");
    eventually(|| {
        let is_logged = server.process.log().iter().any(is_closed);
        is_logged.then_some(()).ok_or("none has been closed".into())
    });
    drop((stalled, honest));
    await_metric(&server, "memory_used_bytes", 0.0);
}
