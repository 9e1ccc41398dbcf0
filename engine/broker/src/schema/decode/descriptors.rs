//! What a Protobuf schema says about the fields of its messages.
//!
//! Anyone who can publish can choose these bytes, so they are read into plain maps with nothing
//! resolved or checked. A name that leads nowhere only makes fields show by number.

use std::collections::BTreeMap;

use prost::Message;
use serde::Deserialize;

/// Each nested type repeats its parents' names.
const FULL_NAME_BYTES_MAX: usize = 512;

const REPEATED: i32 = 3;

/// In the order of their numbers in `descriptor.proto`.
const KINDS: [Kind; 18] = {
    use Kind::*;
    [
        Double, Float, Int64, Uint64, Int32, Fixed64, Fixed32, Bool, String, Group, Message, Bytes,
        Uint32, Enum, Sfixed32, Sfixed64, Sint32, Sint64,
    ]
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Kind {
    Double,
    Float,
    Int64,
    Uint64,
    Int32,
    Fixed64,
    Fixed32,
    Bool,
    String,
    Group,
    Message,
    Bytes,
    Uint32,
    Enum,
    Sfixed32,
    Sfixed64,
    Sint32,
    Sint64,
}

pub struct Field {
    pub name: String,
    pub kind: Kind,
    pub is_repeated: bool,
    /// Of a message or an enum.
    pub type_name: String,
}

#[derive(Default)]
pub struct Fields {
    pub by_number: BTreeMap<u32, Field>,
    pub is_map_entry: bool,
}

/// Types go by their full names, which begin with a dot.
#[derive(Default)]
pub struct Types {
    pub root: String,
    pub messages: BTreeMap<String, Fields>,
    pub enums: BTreeMap<String, BTreeMap<i32, String>>,
}

impl Types {
    /// The Java client lists the outermost message's fields. The Go client lists none.
    pub fn from_parsing_info(json: Option<&str>) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Listed {
            number: u32,
            name: String,
            r#type: Kind,
            label: String,
        }
        let listed: Vec<Listed> = serde_json::from_str(json.unwrap_or("[]"))
            .map_err(|error| format!("the schema's list of fields is not valid: {error}"))?;
        let field = |listed: Listed| {
            let field = Field {
                name: listed.name,
                kind: listed.r#type,
                is_repeated: listed.label == "LABEL_REPEATED",
                type_name: String::new(),
            };
            (listed.number, field)
        };
        let fields = Fields {
            by_number: listed.into_iter().map(field).collect(),
            is_map_entry: false,
        };
        Ok(Self {
            root: ".".to_owned(),
            messages: [(".".to_owned(), fields)].into(),
            enums: BTreeMap::new(),
        })
    }

    pub fn from_descriptors(file_set: &[u8], root: &str) -> Result<Self, String> {
        let set = FileSet::decode(file_set).map_err(|_| "the schema's descriptors are damaged")?;
        let mut types = Self {
            root: format!(".{root}"),
            ..Self::default()
        };
        for file in set.files {
            let scope = match &file.package[..] {
                "" => String::new(),
                package => format!(".{package}"),
            };
            types.add(&scope, file.messages, file.enums)?;
        }
        Ok(types)
    }

    /// prost has bounded the nesting.
    fn add(
        &mut self,
        scope: &str,
        messages: Vec<MessageType>,
        enums: Vec<EnumType>,
    ) -> Result<(), String> {
        let full_name = |name: &str| match scope.len() + name.len() < FULL_NAME_BYTES_MAX {
            true => Ok(format!("{scope}.{name}")),
            false => Err(format!(
                "a type's full name is over {FULL_NAME_BYTES_MAX} bytes"
            )),
        };
        for EnumType { name, values } in enums {
            let values = values.into_iter().map(|value| (value.number, value.name));
            self.enums.insert(full_name(&name)?, values.collect());
        }
        let field = |described: FieldType| {
            let field = Field {
                name: described.name,
                kind: *KINDS.get((described.kind as usize).checked_sub(1)?)?,
                is_repeated: described.label == REPEATED,
                type_name: described.type_name,
            };
            Some((described.number, field))
        };
        for message in messages {
            let name = full_name(&message.name)?;
            self.add(&name, message.nested, message.enums)?;
            let fields = Fields {
                by_number: message.fields.into_iter().filter_map(field).collect(),
                is_map_entry: message.options.is_some_and(|it| it.is_map_entry),
            };
            self.messages.insert(name, fields);
        }
        Ok(())
    }
}

// The parts of `descriptor.proto` that decoding needs.

#[derive(Message)]
struct FileSet {
    #[prost(message, repeated, tag = "1")]
    files: Vec<File>,
}

#[derive(Message)]
struct File {
    #[prost(string, tag = "2")]
    package: String,
    #[prost(message, repeated, tag = "4")]
    messages: Vec<MessageType>,
    #[prost(message, repeated, tag = "5")]
    enums: Vec<EnumType>,
}

#[derive(Message)]
struct MessageType {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    fields: Vec<FieldType>,
    #[prost(message, repeated, tag = "3")]
    nested: Vec<MessageType>,
    #[prost(message, repeated, tag = "4")]
    enums: Vec<EnumType>,
    #[prost(message, optional, tag = "7")]
    options: Option<MessageOptions>,
}

#[derive(Message)]
struct MessageOptions {
    #[prost(bool, tag = "7")]
    is_map_entry: bool,
}

#[derive(Message)]
struct FieldType {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(uint32, tag = "3")]
    number: u32,
    #[prost(int32, tag = "4")]
    label: i32,
    #[prost(uint32, tag = "5")]
    kind: u32,
    #[prost(string, tag = "6")]
    type_name: String,
}

#[derive(Message)]
struct EnumType {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    values: Vec<EnumValue>,
}

#[derive(Message)]
struct EnumValue {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(int32, tag = "2")]
    number: i32,
}
