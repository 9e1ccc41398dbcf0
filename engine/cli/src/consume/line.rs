//! The line that is printed for a message.

use std::borrow::Cow;

use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use geminga_broker::schema::Decoded;
use geminga_netproto::client::Message;
use geminga_netproto::pulsar::proto::MessageMetadata;
use serde_json::{Map, json};

use super::Style;
use super::schemas::Decoding;

pub struct Line<'a> {
    /// A bookie does not know it.
    pub topic: Option<&'a str>,
    pub metadata: &'a MessageMetadata,
    pub message: &'a Message,
}

impl<'a> Line<'a> {
    pub fn render(&self, decoding: Option<&Decoding>, style: Style) -> Result<Cow<'a, [u8]>> {
        let value = self.decode(decoding)?;
        if style.json {
            return Ok(self.describe(value, style.raw).into_bytes().into());
        }
        Ok(match value {
            Decoded::Bytes(bytes) => bytes.into(),
            Decoded::Text(text) | Decoded::Json(text) => text.into_bytes().into(),
        })
    }

    fn decode(&self, decoding: Option<&Decoding>) -> Result<Decoded<'a>> {
        let as_it_is = Decoded::Bytes(&self.message.payload);
        let Some(Decoding { version, decoder }) = decoding else {
            return Ok(as_it_is);
        };
        let decoded = (decoder.as_ref().map_err(String::clone))
            .and_then(|decoder| decoder.decode_message(self.message));
        match (decoded, version) {
            (Ok(value), _) => Ok(value),
            // Its producer promised no schema.
            (Err(_), None) => Ok(as_it_is),
            (Err(why), Some(version)) => bail!(
                "message {} does not decode with schema version {version}: {}; --raw prints its bytes",
                self.id(),
                why.chars().take(500).collect::<String>().escape_debug(),
            ),
        }
    }

    fn id(&self) -> String {
        let Message { id, batch, .. } = self.message;
        batch.map_or(id.to_string(), |batch| format!("{id}:{}", batch.index))
    }

    fn describe(&self, value: Decoded<'_>, is_raw: bool) -> String {
        let Self {
            metadata, message, ..
        } = self;
        let properties = message.properties.iter();
        let properties: Map<_, _> = properties
            .map(|it| (it.key.clone(), json!(it.value)))
            .collect();
        let mut object = json!({
            "topic": self.topic,
            "id": self.id(),
            "publishTime": metadata.publish_time,
            "properties": properties,
        });
        if let Some(key) = &message.key {
            object[if message.key_is_base64 {
                "keyBase64"
            } else {
                "key"
            }] = json!(key);
        }
        if let Ok(version) = metadata.schema_version().try_into() {
            object["schemaVersion"] = json!(i64::from_be_bytes(version));
        }
        if !metadata.encryption_keys.is_empty() {
            object["encrypted"] = json!(true);
        }
        let (field, value) = match value {
            Decoded::Bytes(_) if message.is_null => ("value", "null".to_owned()),
            Decoded::Bytes(bytes) => match str::from_utf8(bytes) {
                Ok(text) if !is_raw => ("value", json!(text).to_string()),
                _ => (
                    "valueBase64",
                    json!(BASE64_STANDARD.encode(bytes)).to_string(),
                ),
            },
            decoded => ("value", decoded.into_json()),
        };
        let mut line = object.to_string();
        line.pop();
        format!("{line},\"{field}\":{value}}}")
    }
}
