//! Turns payloads into text, by their schema. Neither is trusted.

mod descriptors;
mod primitive;
mod protobuf;
#[cfg(test)]
mod tests;

use crate::schema::{self, AvroSchema, Definition, Schema, SchemaType};
use base64::prelude::{BASE64_STANDARD, Engine};
use geminga_netproto::client::{self, Message};
use serde::de::IgnoredAny;
use serde_json::json;

use self::descriptors::Types;

/// Decoding Avro or Protobuf takes some dozens of times a payload's size at worst.
const STRUCTURED_BYTES_MAX: usize = 16 << 20;

pub enum Decoded<'a> {
    Bytes(&'a [u8]),
    Text(String),
    /// On one line.
    Json(String),
}

impl Decoded<'_> {
    pub fn into_json(self) -> String {
        match self {
            Self::Bytes(bytes) => json!(BASE64_STANDARD.encode(bytes)).to_string(),
            Self::Text(text) => json!(text).to_string(),
            Self::Json(json) => json,
        }
    }
}

pub enum Decoder {
    Bytes,
    Primitive {
        kind: SchemaType,
        little_endian: bool,
    },
    Json,
    Avro(AvroSchema),
    Protobuf(Types),
    KeyValue {
        halves: Box<[Decoder; 2]>,
        separated: bool,
    },
}

impl Decoder {
    pub fn new(schema: &client::Schema, little_endian: bool) -> Result<Self, String> {
        let schema = Schema::from_wire(schema).map_err(|error| error.to_string())?;
        Self::for_schema(&schema, little_endian)
    }

    pub fn for_schema(schema: &Schema, little_endian: bool) -> Result<Self, String> {
        let definition = schema::validate(schema).map_err(|error| error.to_string())?;
        let properties = json!(schema.properties);
        Self::of(definition, &properties, little_endian)
    }

    fn of(
        definition: Definition,
        properties: &serde_json::Value,
        little_endian: bool,
    ) -> Result<Self, String> {
        Ok(match definition {
            Definition::Opaque(..) => Self::Bytes,
            Definition::Primitive(kind) => Self::Primitive {
                kind,
                little_endian,
            },
            Definition::Json(_) | Definition::JsonSchema { .. } => Self::Json,
            Definition::Avro(avro) => Self::Avro(avro),
            Definition::Protobuf(_) => Self::Protobuf(Types::from_parsing_info(
                properties["__PARSING_INFO__"].as_str(),
            )?),
            Definition::ProtobufNative(it) => {
                Self::Protobuf(Types::from_descriptors(&it.file_set, &it.root_message)?)
            }
            Definition::KeyValue {
                key,
                value,
                separated,
            } => {
                let half = |definition, property: &str| {
                    let text = properties[property].as_str().unwrap_or_default();
                    Self::of(
                        definition,
                        &serde_json::from_str(text).unwrap_or_default(),
                        little_endian,
                    )
                };
                let halves = Box::new([
                    half(*key, "key.schema.properties")?,
                    half(*value, "value.schema.properties")?,
                ]);
                Self::KeyValue { halves, separated }
            }
        })
    }

    pub fn decode_message<'a>(&self, message: &'a Message) -> Result<Decoded<'a>, String> {
        let payload = (!message.is_null).then_some(&message.payload[..]);
        let Self::KeyValue {
            halves,
            separated: true,
        } = self
        else {
            return self.decode_nullable(payload);
        };
        let key = match &message.key {
            Some(key) if message.key_is_base64 => Some(
                BASE64_STANDARD
                    .decode(key)
                    .map_err(|_| "the key is not Base64")?,
            ),
            key => key.clone().map(String::into_bytes),
        };
        decode_pair(halves, [key.as_deref(), payload])
    }

    fn decode_nullable<'a>(&self, payload: Option<&'a [u8]>) -> Result<Decoded<'a>, String> {
        let null = || Decoded::Json("null".to_owned());
        match payload {
            // As a tombstone is, which has no form in most schemas.
            Some([]) => Ok(self.decode(&[]).unwrap_or_else(|_| null())),
            Some(payload) => self.decode(payload),
            None => Ok(null()),
        }
    }

    fn decode<'a>(&self, payload: &'a [u8]) -> Result<Decoded<'a>, String> {
        match self {
            Self::Bytes => Ok(Decoded::Bytes(payload)),
            Self::Primitive {
                kind,
                little_endian,
            } => primitive::decode(*kind, payload, *little_endian),
            Self::Json => {
                let text = str::from_utf8(payload).map_err(|_| "it is not UTF-8")?;
                serde_json::from_str::<IgnoredAny>(text)
                    .map_err(|why| format!("it is not JSON: {why}"))?;
                // JSON has line breaks only between its tokens.
                Ok(Decoded::Json(
                    text.split(['\r', '\n']).map(str::trim_ascii).collect(),
                ))
            }
            Self::Avro(_) | Self::Protobuf(_) if payload.len() > STRUCTURED_BYTES_MAX => {
                Err(format!("it is over {} MiB", STRUCTURED_BYTES_MAX >> 20))
            }
            Self::Avro(avro) => avro.to_json(payload).map(Decoded::Json),
            Self::Protobuf(types) => protobuf::to_json(types, payload).map(Decoded::Json),
            Self::KeyValue { halves, .. } => {
                let parts = schema::split_pair(payload);
                decode_pair(
                    halves,
                    parts.ok_or("it is not a key and a value behind their lengths")?,
                )
            }
        }
    }
}

fn decode_pair(
    decoders: &[Decoder; 2],
    parts: [Option<&[u8]>; 2],
) -> Result<Decoded<'static>, String> {
    let half = |index: usize, name| match decoders[index].decode_nullable(parts[index]) {
        Ok(decoded) => Ok(decoded.into_json()),
        Err(why) => Err(format!("the {name}: {why}")),
    };
    let (key, value) = (half(0, "key")?, half(1, "value")?);
    Ok(Decoded::Json(format!(r#"{{"key":{key},"value":{value}}}"#)))
}
