//! What a producer sends.

use std::collections::BTreeMap;

use geminga_netproto::pulsar::proto::{CompressionType, KeyValue, MessageMetadata};
use geminga_shard::time;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Letter;
use super::options::{CODECS, Options};
use crate::encoding::{from_base64, from_time};
use crate::ending::Fault;
use crate::query::choose;

/// Of a frame apart from its payload. Properties take some twenty times as much once parsed.
pub(crate) const FIELDS_BYTES_MAX: usize = 256 << 10;

/// The Java client's name for no other cluster.
const LOCAL_ONLY: &str = "__local__";

/// Pulsar takes any of these for a string, and its own examples rely on that.
#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string")]
enum Text {
    String(String),
    Number(serde_json::Number),
    Bool(bool),
}

impl From<Text> for String {
    fn from(text: Text) -> Self {
        match text {
            Text::String(text) => text,
            Text::Number(number) => number.to_string(),
            Text::Bool(flag) => flag.to_string(),
        }
    }
}

/// As Java writes Pulsar's own class, `null` and 0 stand for a field that is not set.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Fields {
    payload: Option<String>,
    context: Option<Text>,
    key: Option<Text>,
    properties: Option<BTreeMap<String, Text>>,
    event_time: Option<Text>,
    sequence_id: Option<i64>,
    deliver_at: Option<i64>,
    deliver_after_ms: Option<i64>,
    replication_clusters: Option<Vec<String>>,
    disable_replication: Option<bool>,
    encryption_param: Option<String>,
    compression_type: Option<String>,
    uncompressed_message_size: Option<u32>,
    schema_version: Option<i64>,
    key_schema: Option<String>,
    value_schema: Option<String>,
}

/// What can be read of any JSON object without allocating.
#[derive(Default, Deserialize)]
struct Outline<'a> {
    #[serde(borrow)]
    payload: Option<&'a RawValue>,
    #[serde(borrow)]
    context: Option<&'a RawValue>,
}

type Parsed = (Option<String>, Result<Letter, (Fault, String)>);

/// The frame's context, which an error carries too, and its message.
pub(super) fn parse(frame: &str, options: &Options) -> Parsed {
    let outline = || serde_json::from_str::<Outline>(frame).unwrap_or_default();
    let refuse = |reason| {
        let context = outline().context.map(RawValue::get);
        let context = context.filter(|it| it.len() <= FIELDS_BYTES_MAX);
        let context = context.and_then(|it| serde_json::from_str::<Text>(it).ok());
        (context.map(String::from), Err((Fault::Json, reason)))
    };
    let payload_bytes = || outline().payload.map_or(0, |it| it.get().len());
    if frame.len() > FIELDS_BYTES_MAX && frame.len() - payload_bytes() > FIELDS_BYTES_MAX {
        return refuse(format!(
            "A frame is a JSON object with at most {FIELDS_BYTES_MAX} bytes beside its payload"
        ));
    }
    match serde_json::from_str::<Fields>(frame) {
        Ok(mut fields) => {
            let context = fields.context.take().map(String::from);
            let letter = fields.into_letter(options);
            (context, letter.map_err(|reason| (Fault::Encoding, reason)))
        }
        Err(error) => refuse(format!("Failed to de-serialize from JSON: {error}")),
    }
}

impl Fields {
    fn into_letter(self, options: &Options) -> Result<Letter, String> {
        let numbers = [self.sequence_id, self.deliver_at, self.deliver_after_ms];
        if numbers.into_iter().flatten().any(|it| it < 0) {
            return Err("sequenceId, deliverAt and deliverAfterMs cannot be negative".into());
        }
        let set = |number: Option<i64>| number.filter(|&it| it > 0);
        if set(self.deliver_at)
            .and(set(self.deliver_after_ms))
            .is_some()
        {
            return Err("Give only one of deliverAt and deliverAfterMs".into());
        }
        let has_schema = self.key_schema.is_some() || self.value_schema.is_some();
        if has_schema || set(self.schema_version).is_some() {
            return Err("Messages over WebSocket have no schema".into());
        }
        let mut metadata = MessageMetadata::default();
        self.note_encryption(&mut metadata, options)?;
        let payload = self.payload.ok_or("payload is missing")?;
        let event_time = (self.event_time).map(|it| from_time("eventTime", &String::from(it)));
        let after = |ms: i64| ms.saturating_add(time::wall_ms().cast_signed());
        let properties = self.properties.into_iter().flatten();
        let property = |(key, value): (String, Text)| KeyValue {
            key,
            value: value.into(),
        };
        Ok(Letter {
            payload: from_base64("payload", &payload)?.into(),
            sequence_id: set(self.sequence_id).map(i64::cast_unsigned),
            metadata: MessageMetadata {
                partition_key: self.key.map(String::from),
                properties: properties.map(property).collect(),
                event_time: event_time.transpose()?,
                deliver_at_time: (set(self.deliver_after_ms).map(after)).or(set(self.deliver_at)),
                replicate_to: match self.disable_replication {
                    Some(true) => vec![LOCAL_ONLY.to_owned()],
                    _ => self.replication_clusters.unwrap_or_default(),
                },
                ..metadata
            },
        })
    }

    fn note_encryption(&self, into: &mut MessageMetadata, options: &Options) -> Result<(), String> {
        let codec = self.compression_type.as_deref();
        let codec = (codec.map(|it| choose("compressionType", it, CODECS))).transpose()?;
        let codec = codec.filter(|&codec| codec != CompressionType::None);
        let (param, size) = (&self.encryption_param, self.uncompressed_message_size);
        if options.encryption_keys.is_empty() {
            return match (codec, param, size) {
                (None, None, None) => Ok(()),
                _ => Err(
                    "encryptionParam, compressionType and uncompressedMessageSize are for \
                          sessions with encryptionKeys"
                        .into(),
                ),
            };
        }
        if codec.is_some() && size.is_none() {
            return Err("compressionType needs uncompressedMessageSize".into());
        }
        let param = param.as_ref().map(|it| from_base64("encryptionParam", it));
        into.encryption_param = param.transpose()?;
        into.encryption_keys.clone_from(&options.encryption_keys);
        into.compression = codec.map(i32::from);
        into.uncompressed_size = size;
        Ok(())
    }
}
