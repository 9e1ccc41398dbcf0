//! Whole runs in the simulator, against a one-topic broker that can be told to misbehave.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use clap::Parser;
use geminga_netproto::client::{ClientError, MessageId, RawConnection};
use geminga_netproto::pulsar::proto::*;
use geminga_netproto::pulsar::{self, Command, Frame};
use geminga_shard::net::Listener;
use geminga_shard::sync::Stop;
use geminga_shard::{sim, spawn, time};

use super::report::Report;
use super::{Args, Run, worker};

/// What the broker does at entry number `FAULTY_ENTRY`.
#[derive(Clone, Copy, PartialEq)]
enum Fault {
    None,
    Lose,
    Repeat,
    Swap,
    Stall,
    Die,
    /// Stores it without a receipt, and sends the producer and the consumer away.
    Move,
}

const FAULTY_ENTRY: usize = 5;

struct Broker {
    url: String,
    fault: Fault,
    /// The entries in the order of their delivery.
    log: RefCell<Vec<Bytes>>,
    connections: Cell<usize>,
    acks: Cell<usize>,
}

fn id(entry: usize) -> MessageIdData {
    let entry = entry as i64 - 1;
    MessageId { ledger: 1, entry }.into()
}

impl Broker {
    fn start(fault: Fault) -> Rc<Self> {
        let listener = Listener::bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let url = format!("pulsar://{}", listener.local_addr());
        let broker = Rc::new(Self {
            url,
            fault,
            log: RefCell::default(),
            connections: Cell::new(0),
            acks: Cell::new(0),
        });
        let serving = broker.clone();
        spawn(async move {
            while let Ok(Some(stream)) = listener.accept(&Stop::new()).await {
                serving.connections.update(|count| count + 1);
                spawn(serving.clone().serve(RawConnection::from_stream(stream)));
            }
        });
        broker
    }

    async fn serve(self: Rc<Self>, mut peer: RawConnection) -> Result<(), ClientError> {
        let (mut consumer, mut delivered, mut sends, mut closed) = (None, 0, 0, None);
        loop {
            let Frame { command, payload } = peer.receive().await?;
            match &command {
                Command::Flow(flow) => consumer = Some(flow.consumer_id),
                Command::Ack(_) => self.acks.update(|count| count + 1),
                Command::Send(send) if closed == Some(send.producer_id) => continue,
                Command::Send(_) => {
                    sends += 1;
                    let mut copies = 1;
                    match self.fault {
                        _ if sends != FAULTY_ENTRY => {}
                        Fault::Lose => copies = 0,
                        Fault::Repeat => copies = 2,
                        Fault::Stall => time::sleep(Duration::from_secs(1)).await,
                        Fault::Die => return Ok(()),
                        Fault::None | Fault::Swap | Fault::Move => {}
                    }
                    let mut log = self.log.borrow_mut();
                    log.extend(vec![payload; copies]);
                    if self.fault == Fault::Swap && sends == FAULTY_ENTRY {
                        log.swap(sends - 1, sends - 2);
                    }
                }
                _ => {}
            }
            if let (Fault::Move, FAULTY_ENTRY, Command::Send(send)) = (self.fault, sends, &command)
            {
                let producer = CommandCloseProducer {
                    producer_id: send.producer_id,
                    ..Default::default()
                };
                pulsar::encode(peer.queue(), producer);
                let consumer = CommandCloseConsumer {
                    consumer_id: consumer.take().unwrap(),
                    ..Default::default()
                };
                pulsar::encode(peer.queue(), consumer);
                (closed, delivered) = (Some(send.producer_id), 0);
            } else if let Some(reply) = self.reply(command) {
                pulsar::encode(peer.queue(), reply);
            }
            let awaits_swap = self.fault == Fault::Swap && sends == FAULTY_ENTRY - 1;
            while let Some(consumer_id) = consumer.filter(|_| !awaits_swap)
                && let Some(entry) = self.log.borrow().get(delivered)
            {
                delivered += 1;
                let message = CommandMessage {
                    consumer_id,
                    message_id: id(delivered),
                    ..Default::default()
                };
                pulsar::encode_with_payload(peer.queue(), message, entry);
            }
            peer.flush().await?;
        }
    }

    fn reply(&self, command: Command) -> Option<Command> {
        let success = |request_id| {
            CommandSuccess {
                request_id,
                schema: None,
            }
            .into()
        };
        let last = id(self.log.borrow().len());
        Some(match command {
            Command::Connect(_) => CommandConnected::default().into(),
            Command::Ping(_) => CommandPong {}.into(),
            Command::LookupTopic(lookup) => CommandLookupTopicResponse {
                request_id: lookup.request_id,
                response: Some(command_lookup_topic_response::LookupType::Connect.into()),
                broker_service_url: Some(self.url.clone()),
                ..Default::default()
            }
            .into(),
            Command::Producer(request) => CommandProducerSuccess {
                request_id: request.request_id,
                producer_name: (request.producer_name).unwrap_or(request.producer_id.to_string()),
                ..Default::default()
            }
            .into(),
            Command::Send(send) => CommandSendReceipt {
                producer_id: send.producer_id,
                sequence_id: send.sequence_id,
                message_id: Some(last),
                ..Default::default()
            }
            .into(),
            Command::GetLastMessageId(request) => CommandGetLastMessageIdResponse {
                request_id: request.request_id,
                last_message_id: last,
                ..Default::default()
            }
            .into(),
            Command::Subscribe(request) => success(request.request_id),
            Command::Unsubscribe(request) => success(request.request_id),
            Command::CloseConsumer(request) => success(request.request_id),
            _ => return None,
        })
    }

    async fn run(&self, flags: &str) -> Report {
        let run = Run::new(parse(&format!("--url {} {flags}", self.url)));
        let tally = worker::work(run.clone(), ["t".to_owned()].into(), 0, 1).await;
        Report::new(&run, 1, tally)
    }
}

fn parse(flags: &str) -> Args {
    #[derive(Parser)]
    struct CommandLine {
        #[command(flatten)]
        args: Args,
    }
    CommandLine::parse_from(["run"].into_iter().chain(flags.split(' '))).args
}

fn run_once(fault: Fault, flags: &'static str) -> Report {
    sim::run(1, async move { Broker::start(fault).run(flags).await })
}

#[test]
fn a_count_is_met_exactly_across_producers_and_a_short_last_batch() {
    let report = run_once(
        Fault::None,
        "--messages 1000 --producers 3 --size 10 --batch-bytes 70",
    );
    assert_eq!(report.failure, None);
    for figures in [report.publish.unwrap(), report.consume.unwrap()] {
        assert_eq!((figures.messages, figures.payload_bytes), (1000, 10_000));
        assert_eq!(figures.latency.unwrap().samples, 1000);
    }
}

#[test]
fn a_fixed_rate_is_kept_and_the_warm_up_is_not_counted() {
    let report = run_once(
        Fault::None,
        "--rate 10 --warm-up 2s --duration 30s --producers 2",
    );
    let publish = report.publish.unwrap();
    assert_eq!(
        (publish.messages, report.consume.unwrap().messages),
        (300, 300)
    );
    assert!((9.9..10.1).contains(&publish.messages_per_second));
    assert!(
        report.publish_timeline[1..29]
            .iter()
            .all(|second| second.messages == 10)
    );
}

#[test]
fn cues_begin_and_end_the_measurement() {
    sim::run(1, async {
        let broker = Broker::start(Fault::None);
        let flags = format!("--url {} --cued --rate 10", broker.url);
        let run = Run::new(parse(&flags));
        let working = spawn(worker::work(run.clone(), ["t".to_owned()].into(), 0, 1));
        time::sleep(Duration::from_secs(20)).await;
        run.cues.begin();
        time::sleep(Duration::from_secs(5)).await;
        run.cues.end();
        let report = Report::new(&run, 1, working.await);
        assert_eq!(report.failure, None);
        let (published, consumed) = (report.publish.unwrap(), report.consume.unwrap());
        assert!((49..=51).contains(&published.messages));
        assert_eq!(consumed.messages, published.messages);
    });
}

#[test]
fn acks_go_in_groups_and_do_not_wait_for_another_delivery() {
    for (flags, expected) in [
        ("--type shared --rate 100 --duration 2s", 10..=20),
        ("--type shared --rate 1 --messages 2", 1..=1),
    ] {
        sim::run(1, async move {
            let broker = Broker::start(Fault::None);
            assert_eq!(broker.run(flags).await.failure, None);
            let acks = broker.acks.get();
            assert!(expected.contains(&acks), "{flags}: {acks}");
        });
    }
}

#[test]
fn producers_are_dealt_out_to_connections() {
    for (flags, expected) in [("", 1), (" --connections 4", 4), (" --connections 9", 6)] {
        sim::run(1, async move {
            let broker = Broker::start(Fault::None);
            let flags = format!("--mode publish --messages 6 --producers 6{flags}");
            assert_eq!(broker.run(&flags).await.failure, None);
            assert_eq!(broker.connections.get(), expected);
        });
    }
}

#[test]
fn a_stall_counts_against_every_message_that_fell_due_in_it() {
    let report = run_once(
        Fault::Stall,
        "--mode publish --rate 20 --messages 30 --in-flight 1",
    );
    let publish = report.publish.unwrap();
    let latency = publish.latency.unwrap();
    assert!(latency.p50_us > 200_000.0);
    assert!(latency.curve.contains(&(90.0, latency.p90_us)));
    assert!(report.publish_timeline[1].max_us >= 1_000_000);

    let ended_in_it = run_once(
        Fault::Stall,
        "--mode publish --rate 20 --duration 1s --in-flight 1",
    );
    assert_eq!(ended_in_it.publish.unwrap().messages, 20);
}

#[test]
fn loss_repeats_and_death_are_each_reported() {
    let flags = "--messages 20 --in-flight 1";
    let lost = run_once(Fault::Lose, flags);
    assert_eq!(lost.failure.unwrap(), "1 messages never arrived");
    let repeated = run_once(Fault::Repeat, flags);
    assert_eq!((repeated.duplicates, repeated.failure), (1, None));
    let died = run_once(Fault::Die, flags);
    assert!(died.failure.unwrap().contains("lost the connection"));
    assert_eq!(died.publish.unwrap().messages, 4);
}

#[test]
fn a_topic_that_moves_is_followed_and_what_had_no_receipt_is_sent_again() {
    // All eight entries are under way by then, the short last batch among them.
    let flags = "--messages 30 --size 10 --batch-bytes 40";
    let moved = run_once(Fault::Move, flags);
    assert_eq!((moved.failure, moved.reopened), (None, 2));
    // The four entries that were not acknowledged, and the one that was stored twice.
    assert_eq!(moved.duplicates, 20);
    for figures in [moved.publish.unwrap(), moved.consume.unwrap()] {
        assert_eq!((figures.messages, figures.payload_bytes), (30, 300));
    }
}

#[test]
fn key_shared_is_held_to_the_order_of_each_key_alone() {
    let swapped = |flags| run_once(Fault::Swap, flags).failure;
    assert_eq!(swapped("--messages 20 --type key-shared --keys 2"), None);
    assert_eq!(
        swapped("--messages 20 --type key-shared --keys 1").unwrap(),
        "1 messages arrived out of order"
    );
}

#[test]
fn a_drain_checks_the_backlog_that_it_reads() {
    for (fault, limit, expected) in [
        (Fault::None, "--messages 80", None),
        (
            Fault::None,
            "--messages 81",
            Some("the backlog ended after 80 of 81 messages"),
        ),
        (
            Fault::Lose,
            "--duration 1h",
            Some("4 messages never arrived"),
        ),
        (
            Fault::Swap,
            "--duration 1h",
            Some("4 messages arrived out of order"),
        ),
    ] {
        sim::run(1, async move {
            let broker = Broker::start(fault);
            let empty = broker.run("--mode drain").await;
            assert!(empty.failure.unwrap().contains("no backlog"));
            let built = broker
                .run("--mode backlog --bytes 80KiB --batch-bytes 4KiB")
                .await;
            assert_eq!(built.failure, None);
            let drained = broker.run(&format!("--mode drain {limit}")).await;
            assert_eq!(drained.failure.as_deref(), expected);
        });
    }
}

#[test]
fn flags_that_make_no_sense_together_are_refused() {
    assert!(parse("--consumers 2 --type shared").validate().is_ok());
    for flags in [
        "--consumers 2",
        "--size 0 --bytes 1",
        "--size 1GB",
        "--mode drain --rate 5",
    ] {
        assert!(parse(flags).validate().is_err(), "{flags}");
    }
}
