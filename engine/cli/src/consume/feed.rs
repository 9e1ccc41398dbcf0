//! The consumer of one partition, which follows it when it moves.

use std::task::{Context, Poll, ready};

use anyhow::{Context as _, Result};
use geminga_netproto::client::{
    AckTarget, Client, ClientError, Consumer, ConsumerOptions, Delivery, MessageId, Start,
};

pub struct Feed {
    client: Client,
    pub topic: String,
    options: ConsumerOptions,
    pub consumer: Consumer,
    /// Without a durable subscription: the entry after which to go on.
    place: Option<MessageId>,
    /// What to acknowledge once the output has been printed.
    pub gathered: Vec<AckTarget>,
}

async fn subscribe(client: &Client, topic: &str, options: ConsumerOptions) -> Result<Consumer> {
    let opened = client.subscribe(topic, options).await;
    opened.with_context(|| format!("cannot consume from {topic:?}"))
}

impl Feed {
    pub async fn open(client: Client, topic: String, options: ConsumerOptions) -> Result<Self> {
        let consumer = subscribe(&client, &topic, options.clone()).await?;
        let is_stored = !topic.starts_with("non-persistent:");
        let place = match options.start {
            Start::Latest if !options.durable && is_stored => {
                consumer.last_and_acked_ids().await?.1
            }
            _ => None,
        };
        Ok(Self {
            client,
            topic,
            options,
            consumer,
            place,
            gathered: Vec::new(),
        })
    }

    pub fn poll_delivery(&mut self, cx: &mut Context<'_>) -> Poll<Result<Delivery, ClientError>> {
        loop {
            let delivery = ready!(self.consumer.poll_delivery(cx))?;
            if self.options.durable || self.place.replace(delivery.id) != Some(delivery.id) {
                return Poll::Ready(Ok(delivery));
            }
            // A terminated topic ends once all of it is acknowledged.
            self.gathered.push(delivery.id.into());
        }
    }

    /// While the topic is moving, the acks are kept for its next broker.
    pub fn ack_gathered(&mut self) -> Result<(), ClientError> {
        if self.gathered.is_empty() {
            return Ok(());
        }
        match self.consumer.ack(self.gathered.iter().copied()) {
            Err(ClientError::ClosedByBroker) => Ok(()),
            acked => acked.map(|()| self.gathered.clear()),
        }
    }

    /// A topic that was deleted is not made again.
    pub async fn follow(&mut self) -> Result<()> {
        let start = match self.place {
            _ if self.options.durable => self.options.start,
            Some(id) => Start::At(id),
            None => Start::Earliest,
        };
        let options = ConsumerOptions {
            start,
            creates_topic: false,
            ..self.options.clone()
        };
        self.consumer = subscribe(&self.client, &self.topic, options).await?;
        Ok(())
    }
}
