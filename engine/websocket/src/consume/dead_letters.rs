//! Copies the messages that have been delivered too often to another topic.

use std::rc::Rc;
use std::task::Context;

use geminga_broker::TopicName;
use geminga_netproto::client::AckTarget;
use geminga_netproto::pulsar::proto::{KeyValue, MessageMetadata};

use super::inflow::{Arrival, Inflow, Origin};
use crate::ending::{Ending, Fault};
use crate::link::Link;
use crate::publish::{Letter, Options, PENDING_BYTES_MAX, Publisher};
use crate::site::Site;

/// What a copy takes beside its own bytes.
const OVERHEAD_BYTES: usize = 1 << 10;

struct Original {
    target: AckTarget,
    origin: Origin,
    bytes: usize,
}

pub(super) struct DeadLetters {
    site: Rc<Site>,
    topic: TopicName,
    pub redeliveries_max: u32,
    /// The first letter opens it, so that the topic is not made in vain. Its connections are its
    /// own, since those of the consumers are not read while the client is slow.
    link: Option<Link<Publisher<Original>>>,
    unsent: Vec<(Letter, Original)>,
    pub pending_bytes: usize,
}

impl DeadLetters {
    pub fn new(site: Rc<Site>, topic: TopicName, redeliveries_max: u32) -> Self {
        Self {
            site,
            topic,
            redeliveries_max,
            link: None,
            unsent: Vec::new(),
            pending_bytes: 0,
        }
    }

    pub fn has_room(&self) -> bool {
        self.pending_bytes < PENDING_BYTES_MAX
    }

    pub fn push(&mut self, arrival: Arrival, subscription: &str) {
        let (target, origin) = ((&arrival.message).into(), arrival.entry.origin.clone());
        let letter = copy(arrival, subscription);
        let bytes = letter.bytes() + OVERHEAD_BYTES;
        self.pending_bytes += bytes;
        let original = Original {
            target,
            origin,
            bytes,
        };
        self.unsent.push((letter, original));
        self.link.get_or_insert_with(|| {
            let (site, topic) = (self.site.clone(), self.topic.clone());
            let options = Rc::new(Options::for_dead_letters());
            Link::opening(async move || {
                Publisher::open(&site, topic.clone(), options.clone()).await
            })
        });
    }

    /// An original is acknowledged only on its copy's receipt.
    pub fn poll(&mut self, cx: &mut Context<'_>, inflow: &mut Inflow) -> Result<(), Ending> {
        let refused = |refusal| Ending::refused(Fault::Producer, refusal);
        let Some(link) = &mut self.link else {
            return Ok(());
        };
        let Some(publisher) = link.poll(cx).map_err(refused)? else {
            return Ok(());
        };
        for (letter, original) in self.unsent.drain(..) {
            publisher.push(letter, original);
        }
        let (mut failure, had_room) = (None, self.pending_bytes < PENDING_BYTES_MAX);
        let polled = publisher.poll(cx, &mut |original, outcome| {
            self.pending_bytes -= original.bytes;
            match outcome {
                Ok(_) => inflow.ack(&original.origin, original.target),
                Err(reason) => failure = Some(format!("A dead letter was refused: {reason}")),
            }
        });
        polled.map_err(refused)?;
        if !had_room && self.has_room() {
            cx.waker().wake_by_ref();
        }
        failure.map_or(Ok(()), |reason| Err(Ending::fault(Fault::Producer, reason)))
    }
}

/// With the properties that the Java client adds.
fn copy(Arrival { entry, message }: Arrival, subscription: &str) -> Letter {
    let partition = entry.partition.map_or(-1, i64::from);
    let index = message.batch.map(|it| format!(":{}", it.index));
    let id = format!("{}:{partition}{}", message.id, index.unwrap_or_default());
    let mut properties = message.properties;
    for (key, value) in [
        ("REAL_TOPIC", entry.topic.to_string()),
        ("REAL_SUBSCRIPTION", subscription.to_owned()),
        ("ORIGIN_MESSAGE_ID", id),
    ] {
        properties.retain(|it| it.key != key);
        let key = key.to_owned();
        properties.push(KeyValue { key, value });
    }
    let original = &entry.metadata;
    let sealing = entry.is_encrypted().then(|| MessageMetadata {
        encryption_keys: original.encryption_keys.clone(),
        encryption_algo: original.encryption_algo.clone(),
        encryption_param: original.encryption_param.clone(),
        compression: original.compression,
        uncompressed_size: original.uncompressed_size,
        num_messages_in_batch: original.num_messages_in_batch,
        ..MessageMetadata::default()
    });
    Letter {
        metadata: MessageMetadata {
            properties,
            partition_key: message.key,
            partition_key_b64_encoded: message.key_is_base64.then_some(true),
            ordering_key: original.ordering_key.clone(),
            null_value: message.is_null.then_some(true),
            event_time: message.event_time,
            ..sealing.unwrap_or_default()
        },
        payload: message.payload,
        sequence_id: None,
    }
}
