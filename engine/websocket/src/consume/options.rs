//! The parameters of a consumer or a reader.

use std::time::Duration;

use geminga_broker::TopicName;
use geminga_netproto::client::{AckTarget, ConsumerOptions, MessageId, Start, SubType};

use crate::Refusal;
use crate::id::Id;
use crate::query::{INT_MAX, Query};
use crate::topics::Topics;

/// As in Pulsar, a larger `receiverQueueSize` counts as this.
const WINDOW_MAX: u32 = 1000;

/// What becomes of an encrypted entry, for which the server has no key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OnEncrypted {
    Fail,
    Discard,
    Consume,
}

/// What both have.
pub(super) struct Plan {
    pub topics: Topics,
    pub consumer: ConsumerOptions,
    /// A reader acknowledges each entry as it takes it.
    pub is_reader: bool,
    /// The message after which a reader begins.
    pub after: Option<AckTarget>,
    /// The most messages that the client may have and not have answered.
    pub window: usize,
    pub on_encrypted: OnEncrypted,
    /// Whether each message names its topic.
    pub names_topics: bool,
}

/// What a consumer has besides.
pub(super) struct Handling {
    pub is_pulled: bool,
    pub ack_timeout: Option<Duration>,
    pub nack_delay: Duration,
    /// Where a message goes once it has been delivered again this often.
    pub dead_letters: Option<(TopicName, u32)>,
}

impl Plan {
    fn new(query: &mut Query, topics: Topics, consumer: ConsumerOptions) -> Result<Self, Refusal> {
        let window = query.number("receiverQueueSize", 0..=INT_MAX)?;
        let actions = [
            ("FAIL", OnEncrypted::Fail),
            ("DISCARD", OnEncrypted::Discard),
            ("CONSUME", OnEncrypted::Consume),
        ];
        Ok(Self {
            consumer: ConsumerOptions {
                permits: 0,
                creates_topic: matches!(topics, Topics::Listed(_)),
                ..consumer
            },
            topics,
            is_reader: false,
            after: None,
            window: window.unwrap_or(WINDOW_MAX).clamp(1, WINDOW_MAX) as usize,
            on_encrypted: query.choice("cryptoFailureAction", &actions)?,
            names_topics: false,
        })
    }

    pub fn of_reader(query: &mut Query, topic: TopicName) -> Result<Self, Refusal> {
        let (start, after) = match query.base64("messageId").as_deref() {
            None | Some("" | "latest") => (Start::Latest, None),
            Some("earliest") => (Start::Earliest, None),
            Some(text) => match Id::decode(text).map_err(Refusal::invalid)?.target {
                target if target.id == MessageId::LATEST => (Start::Latest, None),
                target if target.id == MessageId::EARLIEST => (Start::Earliest, None),
                target => (Start::At(target.id), Some(target)),
            },
        };
        let consumer = ConsumerOptions {
            name: query.text("readerName"),
            ..ConsumerOptions::reader(start)
        };
        Ok(Self {
            is_reader: true,
            after,
            ..Self::new(query, Topics::Listed(vec![topic]), consumer)?
        })
    }

    pub fn of_consumer(
        query: &mut Query,
        topic: Option<TopicName>,
        subscription: String,
    ) -> Result<Self, Refusal> {
        let kinds = [
            ("Exclusive", SubType::Exclusive),
            ("Failover", SubType::Failover),
            ("Shared", SubType::Shared),
            ("Key_Shared", SubType::KeyShared),
        ];
        let modes = [("Durable", true), ("NonDurable", false)];
        let starts = [("Latest", Start::Latest), ("Earliest", Start::Earliest)];
        let consumer = ConsumerOptions {
            kind: query.choice("subscriptionType", &kinds)?,
            durable: query.choice("subscriptionMode", &modes)?,
            start: query.choice("subscriptionInitialPosition", &starts)?,
            name: query.text("consumerName"),
            priority_level: query.number("priorityLevel", 0..=i32::MAX)?,
            ..ConsumerOptions::new(subscription)
        };
        let names_topics = topic.is_none();
        let topics = match topic {
            Some(topic) => Topics::Listed(vec![topic]),
            None => match (query.text("topics"), query.text("topicsPattern")) {
                (Some(names), None) => Topics::listed(&names)?,
                (None, Some(pattern)) => Topics::matching(&pattern)?,
                _ => return Err(Refusal::invalid("Give either topics or topicsPattern")),
            },
        };
        Ok(Self {
            names_topics,
            ..Self::new(query, topics, consumer)?
        })
    }

    pub fn has_one_topic(&self) -> bool {
        matches!(&self.topics, Topics::Listed(all) if all.len() == 1)
    }

    /// Whether single entries can be given back. Otherwise all unacknowledged ones come again.
    pub fn is_shared(&self) -> bool {
        matches!(self.consumer.kind, SubType::Shared | SubType::KeyShared)
    }
}

impl Handling {
    pub fn take(query: &mut Query, plan: &Plan) -> Result<Self, Refusal> {
        let nack_delay = query.millis("negativeAckRedeliveryDelay")?;
        Ok(Self {
            is_pulled: query.flag("pullMode")?,
            ack_timeout: (query.millis("ackTimeoutMillis")?).filter(|it| !it.is_zero()),
            nack_delay: nack_delay.unwrap_or(Duration::from_secs(60)),
            dead_letters: dead_letters(query, plan)?,
        })
    }
}

fn dead_letters(query: &mut Query, plan: &Plan) -> Result<Option<(TopicName, u32)>, Refusal> {
    let count = query.number("maxRedeliverCount", 0..=INT_MAX)?.unwrap_or(0);
    let refuse = |reason| Err(Refusal::invalid(reason));
    let name = match (query.text("deadLetterTopic"), &plan.topics) {
        (None, _) if count == 0 => return Ok(None),
        _ if count == 0 => return refuse("deadLetterTopic needs a maxRedeliverCount above 0"),
        _ if !plan.is_shared() => {
            return refuse("Only Shared and Key_Shared count deliveries for maxRedeliverCount");
        }
        _ if !plan.topics.are_persistent() => {
            return refuse("A non-persistent topic delivers nothing again for maxRedeliverCount");
        }
        (Some(name), _) => name,
        (None, Topics::Listed(all)) => format!("{}-{}-DLQ", all[0], plan.consumer.subscription),
        (None, _) => return refuse("With topicsPattern, maxRedeliverCount needs deadLetterTopic"),
    };
    Ok(Some((TopicName::parse(&name)?, count)))
}
