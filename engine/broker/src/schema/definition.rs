//! What a schema's bytes mean: whether they are valid, which schemas are the same, and which can
//! read what others write.

use super::json::Json;
use super::{AvroSchema, Descriptors, Schema, SchemaType, excerpt, type_name};
use crate::BrokerError;

#[derive(Debug)]
pub enum Definition {
    /// A string, a number, a Boolean, a date or a time.
    Primitive(SchemaType),
    /// Plain bytes, or a schema kept in an external registry, with whatever data came with it.
    Opaque(SchemaType, Vec<u8>),
    Avro(AvroSchema),
    /// JSON payloads, described in Avro's terms.
    Json(AvroSchema),
    /// JSON payloads, described by a JSON Schema, as Pulsar's first clients did.
    JsonSchema {
        id: String,
        canonical: String,
    },
    /// Protobuf payloads, described in Avro's terms.
    Protobuf(AvroSchema),
    ProtobufNative(Descriptors),
    KeyValue {
        key: Box<Definition>,
        value: Box<Definition>,
        /// Whether the key travels as the message's key, and not in the payload.
        separated: bool,
    },
}

/// Equal for all spellings of one schema. It need not resist forgery: a client that could forge one
/// can put any version on any payload already.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Fingerprint(pub u128);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self(crate::hash::digest(bytes, 0))
    }
}

/// Checks a schema's size, type and data.
pub fn validate(schema: &Schema) -> Result<Definition, BrokerError> {
    let parsed = schema.check_size().and_then(|()| parse(schema, 0));
    parsed.map_err(|why| schema.invalid(&why))
}

fn parse(schema: &Schema, level: usize) -> Result<Definition, String> {
    let json = || Json::parse(&schema.data);
    Ok(match schema.kind {
        SchemaType::None | SchemaType::External => {
            Definition::Opaque(schema.kind, schema.data.clone())
        }
        SchemaType::AutoConsume => return Err("only a consumer may use it".into()),
        SchemaType::Avro => match AvroSchema::parse(&json()?)? {
            avro if avro.is_union() => return Err("it is a union; put that in a record".into()),
            avro => Definition::Avro(avro),
        },
        SchemaType::Json => match json()? {
            json if json.text("type") == Some("object") => Definition::JsonSchema {
                id: json.text("id").unwrap_or_default().into(),
                canonical: json.to_string(),
            },
            json => Definition::Json(AvroSchema::parse(&json)?),
        },
        SchemaType::Protobuf => Definition::Protobuf(AvroSchema::parse(&json()?)?),
        SchemaType::ProtobufNative => Definition::ProtobufNative(Descriptors::parse(&json()?)?),
        SchemaType::KeyValue => {
            let [key, value] = schema.halves(level)?.map(|half| parse(&half, level + 1));
            Definition::KeyValue {
                key: Box::new(key.map_err(|why| format!("the key: {why}"))?),
                value: Box::new(value.map_err(|why| format!("the value: {why}"))?),
                separated: schema.is_separated()?,
            }
        }
        // The Python client sends its `None` as JSON.
        SchemaType::String if schema.data == b"null" => Definition::Primitive(schema.kind),
        _ if schema.data.is_empty() => Definition::Primitive(schema.kind),
        _ => return Err("a primitive type takes no data".into()),
    })
}

/// Checks that all that is written with `writer` can be read with `reader`, or says what cannot.
pub fn check_readable(reader: &Definition, writer: &Definition) -> Result<(), String> {
    use Definition::*;
    if reader.kind() != writer.kind() {
        let (written, read) = (type_name(writer.kind()), type_name(reader.kind()));
        return Err(format!("{written} cannot be read as {read}"));
    }
    match (reader, writer) {
        _ if reader.fingerprint() == writer.fingerprint() => Ok(()),
        (Avro(reader), Avro(writer))
        | (Json(reader), Json(writer))
        | (Protobuf(reader), Protobuf(writer)) => reader.check_reads(writer),
        (ProtobufNative(reader), ProtobufNative(writer)) => reader.check_reads(writer),
        (JsonSchema { id: read, .. }, JsonSchema { id, .. }) if read != id => Err(format!(
            "the JSON Schema {:?} cannot be read as {:?}",
            excerpt(id),
            excerpt(read)
        )),
        (
            KeyValue {
                key: key_reader,
                value: value_reader,
                ..
            },
            KeyValue { key, value, .. },
        ) => {
            check_readable(key_reader, key).map_err(|why| format!("the key: {why}"))?;
            check_readable(value_reader, value).map_err(|why| format!("the value: {why}"))
        }
        _ => Ok(()),
    }
}

impl Definition {
    pub fn kind(&self) -> SchemaType {
        match self {
            Self::Primitive(kind) | Self::Opaque(kind, _) => *kind,
            Self::Avro(_) => SchemaType::Avro,
            Self::Json(_) | Self::JsonSchema { .. } => SchemaType::Json,
            Self::Protobuf(_) => SchemaType::Protobuf,
            Self::ProtobufNative(_) => SchemaType::ProtobufNative,
            Self::KeyValue { .. } => SchemaType::KeyValue,
        }
    }

    /// Stored, so a change here would give known schemas new versions.
    pub(super) fn fingerprint(&self) -> Fingerprint {
        let mut bytes = vec![self.kind() as u8];
        match self {
            Self::Primitive(_) => {}
            Self::Opaque(_, data) => bytes.extend(data),
            Self::JsonSchema { canonical, .. } => bytes.extend(canonical.as_bytes()),
            Self::Avro(avro) | Self::Json(avro) | Self::Protobuf(avro) => {
                bytes.extend(avro.fingerprint.0.to_le_bytes());
            }
            Self::ProtobufNative(descriptors) => {
                bytes.extend(descriptors.fingerprint.0.to_le_bytes())
            }
            Self::KeyValue {
                key,
                value,
                separated,
            } => {
                bytes.push(u8::from(*separated));
                bytes.extend(
                    [key, value]
                        .iter()
                        .flat_map(|half| half.fingerprint().0.to_le_bytes()),
                );
            }
        }
        Fingerprint::of(&bytes)
    }
}
