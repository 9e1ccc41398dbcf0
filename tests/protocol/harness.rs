//! A server, and a client that says exactly what a scenario tells it to.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;
use geminga::standalone::{self, Options, Standalone};
use geminga_broker::{Level, TopicName};
use geminga_coord::simulated::Simulated;
use geminga_netproto::client::RawConnection;
pub use geminga_netproto::pulsar::Command;
use geminga_netproto::pulsar::message;
pub use geminga_netproto::pulsar::proto::command_ack::AckType;
pub use geminga_netproto::pulsar::proto::command_subscribe::{InitialPosition, SubType};
pub use geminga_netproto::pulsar::proto::*;
use geminga_shard::{Shards, sim, time};
use serde_json::Value;

pub const TOPIC: &str = "orders";

/// Virtual time in which anything that is going to be sent has been.
const QUIET: Duration = Duration::from_secs(8);

pub fn options() -> Options {
    Options {
        cluster_name: "standalone".into(),
        bind: ([0, 0, 0, 0], 6650).into(),
        advertise: None,
        journal_dir: "/data".into(),
        ledger_dir: "/data".into(),
        memory_bytes: 64 << 20,
        storage: geminga_bookie::Config::tiny(),
        log: Default::default(),
        broker: Default::default(),
        authenticator: None,
        tls: None,
        offloading: None,
        gateway: Default::default(),
    }
}

pub fn scenario(story: impl AsyncFn(&mut Server)) {
    scenario_with(|_| {}, story);
}

pub fn scenario_with(configure: impl Fn(&mut Options), story: impl AsyncFn(&mut Server)) {
    scenario_in(sim::Simulation::new, configure, story);
}

/// For a story that must fail once this bug is planted.
pub fn scenario_despite(bug: &'static str, story: impl AsyncFn(&mut Server)) {
    scenario_in(|seed| sim::Simulation::new(seed).plant(bug), |_| {}, story);
}

pub fn scenario_in(
    simulation: impl Fn(u64) -> sim::Simulation,
    configure: impl Fn(&mut Options),
    story: impl AsyncFn(&mut Server),
) {
    for seed in sim::seeds(3) {
        for shards in [1, 2] {
            let mut options = options();
            configure(&mut options);
            simulation(seed).run(async {
                let mut server = Server {
                    options,
                    shards,
                    metadata: Simulated::new(),
                    running: None,
                };
                server.start().await;
                story(&mut server).await;
                server.stop().await;
            });
        }
    }
}

pub struct Server {
    pub options: Options,
    pub shards: usize,
    pub metadata: Simulated,
    running: Option<Standalone>,
}

impl Server {
    pub async fn start(&mut self) {
        let shards = Shards::simulated(self.shards);
        let started =
            standalone::start(shards, self.options.clone(), self.metadata.metadata()).await;
        self.running = Some(started.unwrap());
    }

    pub async fn stop(&mut self) {
        self.running.take().unwrap().stop().await;
    }

    pub async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    pub fn broker(&self) -> geminga_broker::BrokerHandle {
        self.running.as_ref().unwrap().broker()
    }

    /// On `public/default`.
    pub async fn set_policy(&self, name: &str, value: Value) {
        let level = Level::Namespace(topic().namespace());
        self.broker().set_policy(level, name, value).await.unwrap();
    }

    pub async fn set_topic_policy(&self, name: &str, value: Value) {
        self.broker()
            .set_policy(Level::Topic(topic()), name, value)
            .await
            .unwrap();
    }

    pub async fn dial(&self) -> RawConnection {
        RawConnection::dial(&format!("{}:6650", sim::Host::current().ip()))
            .await
            .unwrap()
    }

    pub async fn connect(&self) -> Client {
        let owner = TopicName::parse(TOPIC).unwrap().slot().shard(self.shards).0;
        self.connect_to((owner + 1) % self.shards as u16).await
    }

    pub async fn connect_to(&self, shard: u16) -> Client {
        let logical = format!("shard-{shard}.geminga.invalid:6650");
        let mut raw = self.dial().await;
        raw.handshake(Some(&logical)).await.unwrap();
        Client::over(raw)
    }

    /// As [`Server::connect`], with a CONNECT of the scenario's own.
    pub async fn greet(&self, connect: CommandConnect) -> Result<Client, CommandError> {
        let shard = (topic().slot().shard(self.shards).0 + 1) % self.shards as u16;
        let mut client = Client::over(self.dial().await);
        let steered = CommandConnect {
            proxy_to_broker_url: Some(format!("shard-{shard}.geminga.invalid:6650")),
            ..connect
        };
        client.tell(steered).await;
        match client.answer().await {
            Command::Connected(_) => Ok(client),
            Command::Error(refusal) => Err(refusal),
            other => panic!("{other:?} in answer to CONNECT"),
        }
    }

    pub async fn stats(&self) -> Value {
        let stats = self
            .broker()
            .topic_stats(TopicName::parse(TOPIC).unwrap())
            .await;
        serde_json::to_value(stats.unwrap()).unwrap()
    }
}

pub fn topic() -> TopicName {
    TopicName::parse(TOPIC).unwrap()
}

pub fn producer(id: u64) -> CommandProducer {
    CommandProducer {
        topic: TOPIC.into(),
        producer_id: id,
        request_id: id,
        ..Default::default()
    }
}

pub fn subscription(id: u64, kind: SubType) -> CommandSubscribe {
    CommandSubscribe {
        topic: TOPIC.into(),
        subscription: "billing".into(),
        sub_type: kind.into(),
        consumer_id: id,
        request_id: id,
        consumer_name: Some(format!("consumer-{id}")),
        initial_position: Some(InitialPosition::Earliest.into()),
        ..Default::default()
    }
}

pub fn plain() -> MessageMetadata {
    MessageMetadata {
        producer_name: "p".into(),
        ..Default::default()
    }
}

pub fn batch_of(messages: i32) -> MessageMetadata {
    MessageMetadata {
        num_messages_in_batch: Some(messages),
        ..plain()
    }
}

pub fn ids(messages: &[CommandMessage]) -> Vec<MessageIdData> {
    messages
        .iter()
        .map(|message| message.message_id.clone())
        .collect()
}

pub struct Client {
    pub raw: RawConnection,
    /// What arrived while an answer was awaited.
    set_aside: VecDeque<Command>,
    sent: u64,
}

impl Client {
    pub fn over(raw: RawConnection) -> Self {
        Self {
            raw,
            set_aside: VecDeque::new(),
            sent: 0,
        }
    }

    pub async fn tell(&mut self, command: impl Into<Command>) {
        self.raw.send(command).await.unwrap();
    }

    /// The next command other than a ping, or `None` if the server has nothing more to say.
    pub async fn hear(&mut self) -> Option<Command> {
        match self.set_aside.pop_front() {
            Some(command) => Some(command),
            None => self.receive().await,
        }
    }

    async fn receive(&mut self) -> Option<Command> {
        loop {
            match time::timeout(QUIET, self.raw.receive())
                .await
                .ok()?
                .unwrap()
                .command
            {
                Command::Ping(_) => self.tell(CommandPong {}).await,
                command => return Some(command),
            }
        }
    }

    /// The next answer, passing over what the server sends unasked.
    pub async fn answer(&mut self) -> Command {
        loop {
            match self.receive().await.expect("no answer") {
                unasked @ (Command::Message(_) | Command::ActiveConsumerChange(_)) => {
                    self.set_aside.push_back(unasked)
                }
                answer => return answer,
            }
        }
    }

    pub async fn ask(&mut self, command: impl Into<Command>) -> Result<Command, ServerError> {
        self.tell(command).await;
        match self.answer().await {
            Command::Error(error) => Err(error.error()),
            answer => Ok(answer),
        }
    }

    pub async fn refusal(&mut self, command: impl Into<Command>) -> ServerError {
        self.ask(command).await.unwrap_err()
    }

    /// Sends a payload as producer 1, and returns its sequence id.
    pub async fn send(&mut self, payload: &Bytes) -> u64 {
        self.sent += 1;
        let send = CommandSend {
            producer_id: 1,
            sequence_id: self.sent,
            ..Default::default()
        };
        self.raw.send_with_payload(send, payload).await.unwrap();
        self.sent
    }

    /// Opens producer 1, or repeats the request that did, and publishes with it.
    pub async fn publish(
        &mut self,
        entries: impl IntoIterator<Item = MessageMetadata>,
    ) -> Vec<MessageIdData> {
        self.ask(producer(1)).await.unwrap();
        let mut ids = Vec::new();
        for metadata in entries {
            let sequence_id = self.send(&message::build(&metadata, b"body")).await;
            let Command::SendReceipt(receipt) = self.answer().await else {
                panic!("no receipt")
            };
            assert_eq!(receipt.sequence_id, sequence_id);
            ids.extend(receipt.message_id);
        }
        ids
    }

    pub async fn consume(&mut self, subscribe: CommandSubscribe, permits: u32) {
        let consumer_id = subscribe.consumer_id;
        self.ask(subscribe).await.unwrap();
        self.flow(consumer_id, permits).await;
    }

    pub async fn flow(&mut self, consumer_id: u64, message_permits: u32) {
        self.tell(CommandFlow {
            consumer_id,
            message_permits,
        })
        .await;
    }

    /// All that is delivered until the server goes quiet.
    pub async fn messages(&mut self) -> Vec<CommandMessage> {
        let mut messages = Vec::new();
        while let Some(command) = self.hear().await {
            match command {
                Command::Message(message) => messages.push(message),
                other => panic!("{other:?} among the messages"),
            }
        }
        messages
    }

    /// Acks as consumer 1, and waits for the receipt.
    pub async fn ack(&mut self, kind: AckType, id: &MessageIdData, ack_set: &[i64]) {
        assert_eq!(self.try_ack(kind, id, ack_set).await, None);
    }

    /// The error in the receipt, if any.
    pub async fn try_ack(
        &mut self,
        kind: AckType,
        id: &MessageIdData,
        ack_set: &[i64],
    ) -> Option<ServerError> {
        let ack = CommandAck {
            consumer_id: 1,
            ack_type: kind.into(),
            message_id: vec![MessageIdData {
                ack_set: ack_set.to_vec(),
                ..id.clone()
            }],
            request_id: Some(77),
            ..Default::default()
        };
        let Ok(Command::AckResponse(response)) = self.ask(ack).await else {
            panic!("no ack receipt")
        };
        assert_eq!(response.request_id, Some(77));
        response.error.map(|_| response.error())
    }

    pub async fn close_consumer(&mut self, consumer_id: u64) {
        self.ask(CommandCloseConsumer {
            consumer_id,
            ..Default::default()
        })
        .await
        .unwrap();
    }

    /// Reads, answering nothing, until the server hangs up. Returns how long that took.
    pub async fn wait_for_hangup(&mut self) -> Duration {
        let start = time::now();
        while self.raw.receive().await.is_ok() {}
        start.elapsed()
    }
}
