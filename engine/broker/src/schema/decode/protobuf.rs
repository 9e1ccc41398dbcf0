//! Writes a Protobuf payload as JSON, in bounded depth and size. Fields that the schema does not
//! name go by their numbers.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use prost::encoding::{WireType, decode_key, decode_varint};
use serde_json::json;

use super::descriptors::{Field, Fields, Kind, Types};
use super::primitive::float;

/// As in Google's parsers.
const DEPTH_MAX: usize = 100;

/// Names are repeated for each value, and the schema chooses their length.
const JSON_BYTES_BASE: usize = 1 << 20;
const JSON_BYTES_PER_BYTE: usize = 32;

const MALFORMED: &str = "it is not a Protobuf message";

#[derive(Clone, Copy)]
enum Wire<'a> {
    Varint(u64),
    Fixed64(u64),
    Fixed32(u32),
    Delimited(&'a [u8]),
}

/// Each field's values, in the order in which they came.
type Values<'a> = BTreeMap<u32, Vec<Wire<'a>>>;

pub fn to_json(types: &Types, payload: &[u8]) -> Result<String, String> {
    let mut writer = Writer {
        types,
        json: String::new(),
        bytes_max: JSON_BYTES_BASE + JSON_BYTES_PER_BYTE * payload.len(),
    };
    let values = split(&[Wire::Delimited(payload)]).ok_or(MALFORMED)?;
    writer.message(types.messages.get(&types.root), values, 0)?;
    Ok(writer.json)
}

fn take<'a>(bytes: &mut &'a [u8], wire_type: WireType) -> Option<Wire<'a>> {
    Some(match wire_type {
        WireType::Varint => Wire::Varint(decode_varint(bytes).ok()?),
        WireType::SixtyFourBit => {
            Wire::Fixed64(u64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?))
        }
        WireType::ThirtyTwoBit => {
            Wire::Fixed32(u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?))
        }
        WireType::LengthDelimited => {
            let length = usize::try_from(decode_varint(bytes).ok()?).ok()?;
            Wire::Delimited(bytes.split_off(..length)?)
        }
        WireType::StartGroup | WireType::EndGroup => return None,
    })
}

/// A message that comes in several parts is their merger.
fn split<'a>(parts: &[Wire<'a>]) -> Option<Values<'a>> {
    let mut values = Values::new();
    for &part in parts {
        let Wire::Delimited(mut bytes) = part else {
            return None;
        };
        while !bytes.is_empty() {
            let (number, wire_type) = decode_key(&mut bytes).ok()?;
            values
                .entry(number)
                .or_default()
                .push(take(&mut bytes, wire_type)?);
        }
    }
    Some(values)
}

fn wire_type_of(kind: Kind) -> WireType {
    use Kind::*;
    match kind {
        Double | Fixed64 | Sfixed64 => WireType::SixtyFourBit,
        Float | Fixed32 | Sfixed32 => WireType::ThirtyTwoBit,
        String | Bytes | Message | Group => WireType::LengthDelimited,
        _ => WireType::Varint,
    }
}

fn misfit(field: &Field) -> String {
    format!("the field {} is not a {:?}", field.name, field.kind)
}

struct Writer<'a> {
    types: &'a Types,
    json: String,
    bytes_max: usize,
}

impl Writer<'_> {
    fn put(&mut self, text: &str) -> Result<(), String> {
        self.json.push_str(text);
        match self.json.len() <= self.bytes_max {
            true => Ok(()),
            false => Err("its JSON would be too large".to_owned()),
        }
    }

    /// Before each member of an object or an array.
    fn separate(&mut self) {
        if !self.json.ends_with(['{', '[']) {
            self.json.push(',');
        }
    }

    fn message(
        &mut self,
        fields: Option<&Fields>,
        values: Values<'_>,
        depth: usize,
    ) -> Result<(), String> {
        if depth == DEPTH_MAX {
            return Err(format!("it is nested more than {DEPTH_MAX} deep"));
        }
        self.put("{")?;
        for (number, values) in values {
            self.separate();
            match fields.and_then(|fields| fields.by_number.get(&number)) {
                Some(field) => {
                    self.put(&format!("{}:", json!(field.name)))?;
                    self.field(field, &values, depth + 1)?;
                }
                None => {
                    self.put(&format!("\"{number}\":"))?;
                    self.unknown_field(&values, depth + 1)?;
                }
            }
        }
        self.put("}")
    }

    fn field(&mut self, field: &Field, values: &[Wire<'_>], depth: usize) -> Result<(), String> {
        if !field.is_repeated {
            return self.single(field, values, depth);
        }
        let types = self.types;
        if let Some(entry) = types
            .messages
            .get(&field.type_name)
            .filter(|it| it.is_map_entry)
            && let (Some(key), Some(value)) = (entry.by_number.get(&1), entry.by_number.get(&2))
        {
            return self.map([key, value], values, depth);
        }
        self.put("[")?;
        let wire_type = wire_type_of(field.kind);
        for &value in values {
            match value {
                Wire::Delimited(mut packed) if wire_type != WireType::LengthDelimited => {
                    while !packed.is_empty() {
                        let value = take(&mut packed, wire_type).ok_or_else(|| misfit(field))?;
                        self.separate();
                        self.single(field, &[value], depth)?;
                    }
                }
                _ => {
                    self.separate();
                    self.single(field, &[value], depth)?;
                }
            }
        }
        self.put("]")
    }

    fn map(
        &mut self,
        [key, value]: [&Field; 2],
        entries: &[Wire<'_>],
        depth: usize,
    ) -> Result<(), String> {
        self.put("{")?;
        for &entry in entries {
            let entry = split(&[entry]).ok_or(MALFORMED)?;
            let part = |number| entry.get(&number).map_or(&[][..], Vec::as_slice);
            let name = self.scalar(key, part(1))?;
            self.separate();
            match name.starts_with('"') {
                true => self.put(&format!("{name}:"))?,
                false => self.put(&format!("\"{name}\":"))?,
            }
            self.single(value, part(2), depth)?;
        }
        self.put("}")
    }

    fn single(&mut self, field: &Field, values: &[Wire<'_>], depth: usize) -> Result<(), String> {
        if field.kind != Kind::Message {
            return self.put(&self.scalar(field, values)?);
        }
        let values = split(values).ok_or_else(|| misfit(field))?;
        self.message(self.types.messages.get(&field.type_name), values, depth)
    }

    /// The last of `values` counts, and without any it is zero or empty.
    fn scalar(&self, field: &Field, values: &[Wire<'_>]) -> Result<String, String> {
        let zero = || take(&mut &[0; 8][..], wire_type_of(field.kind));
        let value = values.last().copied().or_else(zero).ok_or(MALFORMED)?;
        Ok(match (field.kind, value) {
            (Kind::Int32, Wire::Varint(it)) => (it as i32).to_string(),
            (Kind::Int64, Wire::Varint(it)) | (Kind::Sfixed64, Wire::Fixed64(it)) => {
                (it as i64).to_string()
            }
            (Kind::Uint32 | Kind::Uint64, Wire::Varint(it))
            | (Kind::Fixed64, Wire::Fixed64(it)) => it.to_string(),
            (Kind::Sint32 | Kind::Sint64, Wire::Varint(it)) => {
                ((it >> 1) as i64 ^ -((it & 1) as i64)).to_string()
            }
            (Kind::Bool, Wire::Varint(it)) => (it != 0).to_string(),
            (Kind::Enum, Wire::Varint(it)) => {
                let names = self.types.enums.get(&field.type_name);
                let name = names.and_then(|names| names.get(&(it as i32)));
                name.map_or(json!(it as i32), |name| json!(name))
                    .to_string()
            }
            (Kind::Fixed32, Wire::Fixed32(it)) => it.to_string(),
            (Kind::Sfixed32, Wire::Fixed32(it)) => (it as i32).to_string(),
            (Kind::Float, Wire::Fixed32(it)) => float(f32::from_bits(it)),
            (Kind::Double, Wire::Fixed64(it)) => float(f64::from_bits(it)),
            (Kind::String, Wire::Delimited(it)) => {
                json!(str::from_utf8(it).map_err(|_| misfit(field))?).to_string()
            }
            (Kind::Bytes, Wire::Delimited(it)) => json!(BASE64_STANDARD.encode(it)).to_string(),
            _ => return Err(misfit(field)),
        })
    }

    fn unknown_field(&mut self, values: &[Wire<'_>], depth: usize) -> Result<(), String> {
        if let &[value] = values {
            return self.unknown(value, depth);
        }
        self.put("[")?;
        for &value in values {
            self.separate();
            self.unknown(value, depth)?;
        }
        self.put("]")
    }

    /// The wire does not say whether bytes are text, a message or neither, so that is a guess.
    fn unknown(&mut self, value: Wire<'_>, depth: usize) -> Result<(), String> {
        let bytes = match value {
            Wire::Varint(it) => return self.put(&(it as i64).to_string()),
            Wire::Fixed64(it) => return self.put(&format!("\"{it:#018x}\"")),
            Wire::Fixed32(it) => return self.put(&format!("\"{it:#010x}\"")),
            Wire::Delimited(bytes) => bytes,
        };
        let text = str::from_utf8(bytes).ok();
        if text.is_none_or(|text| text.contains(char::is_control))
            && let Some(values) = split(&[value])
        {
            return self.message(None, values, depth);
        }
        let text = text.map_or_else(|| BASE64_STANDARD.encode(bytes), str::to_owned);
        self.put(&json!(text).to_string())
    }
}
