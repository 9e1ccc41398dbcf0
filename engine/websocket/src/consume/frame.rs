//! What consumers and readers send, and are sent.

use std::collections::BTreeMap;

use geminga_netproto::pulsar::proto::{KeyValue, MessageMetadata};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::inflow::Arrival;
use crate::encoding::{to_base64, to_time};
use crate::ending::{Ending, Fault};
use crate::id::Id;

pub(super) enum Command {
    Ack(Id),
    Nack(Id),
    Permit(u32),
    IsEndOfTopic,
    Unsubscribe,
}

/// Unknown fields are refused, or a misspelt `type` would acknowledge the message.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Fields {
    r#type: Option<Kind>,
    message_id: Option<String>,
    permit_messages: Option<u32>,
    // Some clients acknowledge a message by sending it back whole.
    #[serde(rename = "payload")]
    _payload: Option<IgnoredAny>,
    #[serde(rename = "properties")]
    _properties: Option<IgnoredAny>,
    #[serde(rename = "publishTime")]
    _publish_time: Option<IgnoredAny>,
    #[serde(rename = "redeliveryCount")]
    _redelivery_count: Option<IgnoredAny>,
    #[serde(rename = "eventTime")]
    _event_time: Option<IgnoredAny>,
    #[serde(rename = "key")]
    _key: Option<IgnoredAny>,
    #[serde(rename = "topic")]
    _topic: Option<IgnoredAny>,
    #[serde(rename = "encryptionContext")]
    _encryption_context: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Kind {
    /// Pulsar takes any other type for an ack, and these are what clients send.
    #[serde(alias = "ack", alias = "")]
    Acknowledge,
    NegativeAcknowledge,
    Permit,
    IsEndOfTopic,
    Unsubscribe,
}

impl Command {
    pub fn parse(frame: &str) -> Result<Self, Ending> {
        let fields: Fields = serde_json::from_str(frame).map_err(misuse)?;
        let id = || {
            let text = fields
                .message_id
                .ok_or_else(|| misuse("messageId is missing"))?;
            Id::decode(&text).map_err(|reason| Ending::fault(Fault::Encoding, reason))
        };
        Ok(match fields.r#type {
            None | Some(Kind::Acknowledge) => Self::Ack(id()?),
            Some(Kind::NegativeAcknowledge) => Self::Nack(id()?),
            Some(Kind::Permit) => Self::Permit(
                (fields.permit_messages).ok_or_else(|| misuse("permitMessages is missing"))?,
            ),
            Some(Kind::IsEndOfTopic) => Self::IsEndOfTopic,
            Some(Kind::Unsubscribe) => Self::Unsubscribe,
        })
    }
}

pub(super) fn misuse(reason: impl ToString) -> Ending {
    Ending::fault(Fault::Json, reason)
}

pub(super) fn end_of_topic(has_ended: bool) -> Value {
    json!({ "endOfTopic": has_ended })
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Delivered<'a> {
    message_id: String,
    payload: String,
    properties: BTreeMap<&'a str, &'a str>,
    publish_time: String,
    redelivery_count: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    event_time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    topic: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    encryption_context: Option<Value>,
}

impl<'a> Delivered<'a> {
    pub fn new(arrival: &'a Arrival, names_topic: bool) -> Self {
        let (entry, message) = (&arrival.entry, &arrival.message);
        let id = Id {
            target: message.into(),
            partition: entry.partition,
            first_chunk: entry.origin.chunks.first().copied(),
        };
        Self {
            message_id: id.encode(),
            payload: to_base64(&message.payload),
            properties: as_map(&message.properties),
            publish_time: to_time(entry.metadata.publish_time),
            redelivery_count: message.redelivery_count,
            event_time: message.event_time.map(to_time),
            key: message.key.as_deref(),
            topic: names_topic.then(|| entry.topic.to_string()),
            encryption_context: entry.is_encrypted().then(|| encryption(&entry.metadata)),
        }
    }
}

fn as_map(pairs: &[KeyValue]) -> BTreeMap<&str, &str> {
    pairs.iter().map(|it| (&*it.key, &*it.value)).collect()
}

fn encryption(metadata: &MessageMetadata) -> Value {
    let keys = metadata.encryption_keys.iter().map(|it| {
        let key = json!({ "keyValue": to_base64(&it.value), "metadata": as_map(&it.metadata) });
        (&it.key, key)
    });
    json!({
        "keys": BTreeMap::from_iter(keys),
        "param": to_base64(metadata.encryption_param()),
        "algorithm": metadata.encryption_algo,
        "compressionType": metadata.compression().as_str_name(),
        "uncompressedMessageSize": metadata.uncompressed_size(),
        "batchSize": metadata.num_messages_in_batch,
    })
}
