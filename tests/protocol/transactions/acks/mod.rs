//! Acks in transactions.

mod conflicts;
mod delivery;
mod lifetime;
mod limit;
mod model;

use super::*;

const CONFLICT: Result<(), ServerError> = Err(ServerError::TransactionConflict);
const NOT_ALLOWED: Result<(), ServerError> = Err(ServerError::NotAllowedError);

const TYPES: [SubType; 4] = [
    SubType::Exclusive,
    SubType::Failover,
    SubType::Shared,
    SubType::KeyShared,
];

/// As Java names members of a batch of three: by those that are left, and the size.
fn leaving(id: &MessageIdData, left: i64) -> MessageIdData {
    MessageIdData {
        ack_set: Vec::from_iter((left != 0).then_some(left)),
        batch_size: Some(3),
        ..id.clone()
    }
}

fn acking(txn: TxnId, kind: AckType, ids: &[MessageIdData]) -> CommandAck {
    CommandAck {
        consumer_id: 1,
        ack_type: kind.into(),
        message_id: ids.to_vec(),
        request_id: Some(77),
        txnid_most_bits: Some(txn.coordinator),
        txnid_least_bits: Some(txn.sequence),
        ..Default::default()
    }
}

fn singles(count: usize) -> Vec<MessageMetadata> {
    vec![plain(); count]
}

/// Publishes the first entries of the topic, and has consumer 1 receive them.
async fn receiving(
    client: &mut Client,
    kind: SubType,
    entries: Vec<MessageMetadata>,
) -> Vec<MessageIdData> {
    let published = client.publish(entries).await;
    client.consume(subscription(1, kind), 1000).await;
    assert_eq!(ids(&client.delivered().await), published);
    published
}

/// Runs a story for each type of subscription.
fn for_each_type(story: impl AsyncFn(&mut Server, SubType)) {
    for kind in TYPES {
        scenario(async |server| story(server, kind).await);
    }
}

impl Client {
    async fn request_ack(&mut self, ack: CommandAck) -> Result<(), ServerError> {
        let Ok(Command::AckResponse(response)) = self.ask(ack).await else {
            panic!("no ack receipt")
        };
        // Go takes a response without a message for a success.
        assert_eq!(response.error.is_some(), !response.message().is_empty());
        response.error.map_or(Ok(()), |_| Err(response.error()))
    }

    /// As consumer 1.
    async fn ack_in(&mut self, txn: TxnId, ids: &[MessageIdData]) -> Result<(), ServerError> {
        (self.request_ack(acking(txn, AckType::Individual, ids))).await
    }

    async fn ack_through_in(&mut self, txn: TxnId, id: &MessageIdData) -> Result<(), ServerError> {
        let ack = acking(txn, AckType::Cumulative, std::slice::from_ref(id));
        self.request_ack(ack).await
    }

    /// A new transaction that has acked these.
    pub async fn holding(&mut self, ids: &[MessageIdData]) -> TxnId {
        let txn = self.begin_on_topic().await;
        self.ack_in(txn, ids).await.unwrap();
        txn
    }

    /// All until the server goes quiet, without the news for Failover consumers.
    pub async fn delivered(&mut self) -> Vec<CommandMessage> {
        let mut messages = Vec::new();
        while let Some(command) = self.hear().await {
            match command {
                Command::Message(message) => messages.push(message),
                other => assert_eq!(other.name(), "ACTIVE_CONSUMER_CHANGE"),
            }
        }
        messages
    }

    /// The entry ids of those.
    async fn entries(&mut self) -> Vec<u64> {
        let messages = self.delivered().await;
        messages.iter().map(|it| it.message_id.entry_id).collect()
    }

    /// The same with the members that each carries, or 0 for all.
    async fn members(&mut self) -> Vec<(u64, i64)> {
        let brief = |it: &CommandMessage| (it.message_id.entry_id, it.ack_set.iter().sum());
        self.delivered().await.iter().map(brief).collect()
    }

    pub async fn ask_for_all_again(&mut self) {
        self.tell(CommandRedeliverUnacknowledgedMessages {
            consumer_id: 1,
            ..Default::default()
        })
        .await;
    }

    async fn resubscribe(&mut self, kind: SubType) {
        self.close_consumer(1).await;
        self.consume(subscription(1, kind), 1000).await;
    }
}

async fn billing(server: &Server, figure: &str) -> u64 {
    let stats = server.stats().await;
    stats["subscriptions"]["billing"][figure].as_u64().unwrap()
}
