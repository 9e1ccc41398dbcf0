//! JSON as schemas are written in it: with comments allowed, and nesting bounded.

use std::fmt::{self, Display};

use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Number;

/// Arrays and objects inside one another: 30 optional records, each defined within the last.
/// Whatever recurses over a schema's text does so no deeper than this.
pub(super) const DEPTH_MAX: usize = 120;

/// Not `serde_json::Value`, which takes over 600 bytes for the smallest object, and under one
/// reserved key parses a string as further JSON, beyond any count of its depth.
#[derive(Debug, PartialEq)]
pub(super) enum Json {
    Null,
    Boolean(bool),
    Number(Number),
    Text(String),
    Array(Vec<Json>),
    /// In key order. Of equal keys the last is kept.
    Object(Vec<(String, Json)>),
}

impl Json {
    pub fn parse(text: &[u8]) -> Result<Self, String> {
        serde_json::from_slice(&without_comments(text)?)
            .map_err(|error| format!("it is not JSON: {error}"))
    }

    pub fn members(&self) -> &[(String, Json)] {
        match self {
            Self::Object(members) => members,
            _ => &[],
        }
    }

    pub fn get(&self, key: &str) -> Option<&Json> {
        let members = self.members();
        let found = members.binary_search_by(|(other, _)| other.as_str().cmp(key));
        Some(&members[found.ok()?].1)
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        match self.get(key)? {
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn array(&self, key: &str) -> Option<&[Json]> {
        match self.get(key)? {
            Self::Array(items) => Some(items),
            _ => None,
        }
    }
}

/// Blanks out comments, which Avro's Java parser allows, and checks the depth on the way.
fn without_comments(text: &[u8]) -> Result<Vec<u8>, String> {
    let mut text = text.to_vec();
    let (mut at, mut depth, mut in_string) = (0, 0_usize, false);
    while at < text.len() {
        match text[at..] {
            [b'\\', ..] if in_string => at += 1,
            [b'"', ..] => in_string = !in_string,
            _ if in_string => {}
            [b'[' | b'{', ..] if depth == DEPTH_MAX => {
                return Err(format!("it is nested more than {DEPTH_MAX} levels deep"));
            }
            [b'[' | b'{', ..] => depth += 1,
            [b']' | b'}', ..] => depth = depth.saturating_sub(1),
            [b'/', second @ (b'/' | b'*'), ref rest @ ..] => {
                let length = if second == b'/' {
                    rest.iter().take_while(|&&byte| byte != b'\n').count()
                } else {
                    let end = rest.windows(2).position(|pair| pair == b"*/");
                    end.ok_or("a comment does not end")? + 2
                };
                let comment = text[at..at + 2 + length].iter_mut();
                comment
                    .filter(|byte| **byte != b'\n')
                    .for_each(|byte| *byte = b' ');
                at += 1 + length;
            }
            _ => {}
        }
        at += 1;
    }
    Ok(text)
}

/// One spelling for each value, to be hashed. Strings go behind their length, unescaped.
impl Display for Json {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Null => f.write_str("null"),
            Self::Boolean(value) => value.fmt(f),
            // Libraries have changed how they print fractions.
            Self::Number(value) => match value.as_f64().filter(|_| value.is_f64()) {
                Some(real) => write!(f, "~{:x}", real.to_bits()),
                None => value.fmt(f),
            },
            Self::Text(text) => write!(f, "'{}:{text}", text.len()),
            Self::Array(items) => {
                f.write_str("[")?;
                items.iter().try_for_each(|item| write!(f, "{item},"))?;
                f.write_str("]")
            }
            Self::Object(members) => {
                f.write_str("{")?;
                for (key, value) in members {
                    write!(f, "{}:{key}{value},", key.len())?;
                }
                f.write_str("}")
            }
        }
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(Builder)
    }
}

struct Builder;

impl<'de> Visitor<'de> for Builder {
    type Value = Json;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Json, E> {
        Ok(Json::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Json, E> {
        Ok(Json::Boolean(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Json, E> {
        Ok(Json::Number(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Json, E> {
        Ok(Json::Number(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Json, E> {
        Ok(Number::from_f64(value).map_or(Json::Null, Json::Number))
    }

    fn visit_str<E>(self, value: &str) -> Result<Json, E> {
        Ok(Json::Text(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut from: A) -> Result<Json, A::Error> {
        let items = std::iter::from_fn(|| from.next_element().transpose());
        let mut items = items.collect::<Result<Vec<_>, _>>()?;
        items.shrink_to_fit();
        Ok(Json::Array(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut from: A) -> Result<Json, A::Error> {
        let members = std::iter::from_fn(|| from.next_entry().transpose());
        let mut members = members.collect::<Result<Vec<(String, Json)>, _>>()?;
        members.reverse();
        members.sort_by(|one, other| one.0.cmp(&other.0));
        members.dedup_by(|one, other| one.0 == other.0);
        members.shrink_to_fit();
        Ok(Json::Object(members))
    }
}
