//! The schema registry: each topic's versions, and who may connect with which schema.
//!
//! A history lives in the metadata store alone, and changes by compare-and-swap. It has no owner,
//! so any shard of any broker serves it, and all of a topic's partitions share it.

mod administration;
mod avro;
mod decode;
mod definition;
mod history;
mod json;
mod key_value;
mod protobuf;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
mod registry;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use geminga_netproto::pulsar::proto;
pub use geminga_netproto::pulsar::proto::schema::Type as SchemaType;

pub(crate) use self::administration::delete_all;
pub use self::avro::AvroSchema;
pub use self::decode::{Decoded, Decoder};
use self::definition::Fingerprint;
pub use self::definition::{Definition, check_readable, validate};
pub(crate) use self::history::Subject;
pub use self::history::{SchemaVersion, StoredSchema};
pub use self::key_value::split_pair;
pub use self::protobuf::Descriptors;
pub(crate) use self::registry::{Candidate, Registry};
use crate::BrokerError;

/// With its properties. A schema is parsed without a pause, and must fit in a metadata transaction.
pub const SCHEMA_BYTES_MAX: usize = 512 << 10;

/// What storing a property adds to its text.
const PROPERTY_OVERHEAD_BYTES: usize = 32;

/// As the admin API and KeyValue's properties spell them. A type is shown by its first name.
const TYPE_NAMES: [(SchemaType, &str); 24] = [
    (SchemaType::None, "NONE"),
    (SchemaType::None, "BYTES"),
    (SchemaType::String, "STRING"),
    (SchemaType::Json, "JSON"),
    (SchemaType::Protobuf, "PROTOBUF"),
    (SchemaType::Avro, "AVRO"),
    (SchemaType::Bool, "BOOLEAN"),
    (SchemaType::Int8, "INT8"),
    (SchemaType::Int16, "INT16"),
    (SchemaType::Int32, "INT32"),
    (SchemaType::Int64, "INT64"),
    (SchemaType::Float, "FLOAT"),
    (SchemaType::Double, "DOUBLE"),
    (SchemaType::Date, "DATE"),
    (SchemaType::Time, "TIME"),
    (SchemaType::Timestamp, "TIMESTAMP"),
    (SchemaType::KeyValue, "KEY_VALUE"),
    (SchemaType::Instant, "INSTANT"),
    (SchemaType::LocalDate, "LOCAL_DATE"),
    (SchemaType::LocalTime, "LOCAL_TIME"),
    (SchemaType::LocalDateTime, "LOCAL_DATE_TIME"),
    (SchemaType::ProtobufNative, "PROTOBUF_NATIVE"),
    (SchemaType::AutoConsume, "AUTO_CONSUME"),
    (SchemaType::External, "EXTERNAL"),
];

/// A schema as a client sent it, valid or not.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema {
    pub kind: SchemaType,
    pub data: Vec<u8>,
    pub properties: BTreeMap<String, String>,
}

impl Schema {
    pub fn from_wire(schema: &proto::Schema) -> Result<Self, BrokerError> {
        let unknown =
            |_| BrokerError::InvalidSchema(format!("There is no schema type {}", schema.r#type));
        let properties = schema.properties.iter();
        Ok(Self {
            kind: SchemaType::try_from(schema.r#type).map_err(unknown)?,
            data: schema.schema_data.clone(),
            properties: properties
                .map(|pair| (pair.key.clone(), pair.value.clone()))
                .collect(),
        })
    }

    pub(crate) fn into_wire(self, name: String) -> proto::Schema {
        let properties = self.properties.into_iter();
        proto::Schema {
            name,
            schema_data: self.data,
            r#type: self.kind.into(),
            properties: properties
                .map(|(key, value)| proto::KeyValue { key, value })
                .collect(),
        }
    }

    /// From the admin API's form.
    pub fn from_text(
        kind: &str,
        text: &str,
        properties: BTreeMap<String, String>,
    ) -> Result<Self, BrokerError> {
        let mut schema = Self {
            kind: type_named(kind).map_err(|why| {
                BrokerError::InvalidSchema(format!("The schema is not valid: {why}"))
            })?,
            data: Vec::new(),
            properties,
        };
        match schema.set_text_at(text, 0) {
            Ok(()) => Ok(schema),
            Err(why) => Err(schema.invalid(&why)),
        }
    }

    /// The data in the admin API's form.
    pub fn text(&self) -> Result<String, BrokerError> {
        self.text_at(0).map_err(|why| self.invalid(&why))
    }

    fn size_bytes(&self) -> usize {
        let property =
            |(key, value): (&String, &String)| key.len() + value.len() + PROPERTY_OVERHEAD_BYTES;
        self.data.len() + self.properties.iter().map(property).sum::<usize>()
    }

    fn check_size(&self) -> Result<(), String> {
        match self.size_bytes() {
            ..=SCHEMA_BYTES_MAX => Ok(()),
            bytes => Err(format!(
                "with its properties it has {bytes} bytes, and the limit is {SCHEMA_BYTES_MAX}"
            )),
        }
    }

    fn invalid(&self, why: &str) -> BrokerError {
        let kind = type_name(self.kind);
        BrokerError::InvalidSchema(format!("The {kind} schema is not valid: {why}"))
    }
}

pub fn type_name(kind: SchemaType) -> &'static str {
    let found = TYPE_NAMES.iter().find(|&&(other, _)| other == kind);
    found.map_or(kind.as_str_name(), |&(_, name)| name)
}

fn type_named(name: &str) -> Result<SchemaType, String> {
    let found = TYPE_NAMES.iter().find(|&&(_, other)| other == name);
    found
        .map(|&(kind, _)| kind)
        .ok_or_else(|| format!("there is no type {:?}", excerpt(name)))
}

/// As much of a client's text as an error message needs.
fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(128)]
}
