//! The names and contents of the nodes under the store's path. `docs/formats.md` describes them.

use std::fmt;
use std::time::Duration;

use bytes::{Buf, Bytes};
use geminga_shard::random;

use crate::{LeaseId, RecordError, record};

const VERSION: u16 = 1;
const MAGIC: &[u8; 7] = b"geminga";

/// Twice the longest that Geminga makes. A few of them, spelt as names, must fit one request.
pub(super) const KEY_BYTES_MAX: usize = 8 << 10;
const FAMILY_BYTES_MAX: usize = 32;

pub(super) const LAYOUT: &str = "/layout";
pub(super) const CLOCK: &str = "/clock";
pub(super) const KEYS: &str = "/keys";
pub(super) const INDEX: &str = "/index";
pub(super) const PARTS: &str = "/parts";
pub(super) const STAGED: &str = "/staged";
pub(super) const LEASES: &str = "/leases";
pub(super) const LEASED: &str = "/leased";

/// Random, and never used again. It names a page, or is a key's tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Id(pub(super) u64);

impl Id {
    pub(super) fn draw() -> Self {
        Self(random::u64())
    }

    pub(super) fn parse(name: &str) -> Result<Self, RecordError> {
        let number = u64::from_str_radix(name, 16);
        number.map(Self).map_err(|_| foreign(name))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:016x}", self.0)
    }
}

fn foreign(name: &str) -> RecordError {
    RecordError::damaged(name, "another program put this node into ZooKeeper")
}

/// Spells a key as the name of a node. A byte that ZooKeeper might refuse becomes the character
/// 256 above it, which at most doubles the length, where percent signs would triple it.
pub(super) fn name_of(key: &str) -> String {
    let spell = |(at, byte): (usize, u8)| match byte {
        b'/' => '|',
        b' '..=b'~' if byte != b'|' && (at, byte) != (0, b'.') => char::from(byte),
        _ => char::from_u32(256 + u32::from(byte)).expect("it is below the surrogates"),
    };
    key.bytes().enumerate().map(spell).collect()
}

pub(super) fn key_of(name: &str) -> Result<String, RecordError> {
    if name.is_ascii() {
        return Ok(name.replace('|', "/"));
    }
    let byte = |letter: char| match u32::from(letter) {
        0x7c => Some(b'/'),
        code @ (0..128 | 256..512) => Some(code as u8),
        _ => None,
    };
    let bytes: Option<Vec<u8>> = name.chars().map(byte).collect();
    let key = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
    key.ok_or_else(|| foreign(name))
}

/// The node above every key that starts like `prefix`, up to its second slash. One ZooKeeper
/// watch covers such a family, and hears nothing of the others.
pub(super) fn family_of(prefix: &str) -> Option<String> {
    let mut bytes = prefix.bytes().enumerate().take(FAMILY_BYTES_MAX).skip(1);
    let (slash, _) = bytes.find(|&(_, byte)| byte == b'/')?;
    Some(format!("{KEYS}/{}", name_of(&prefix[..=slash])))
}

pub(super) fn family_or_rest(key: &str) -> String {
    family_of(key).unwrap_or_else(|| format!("{KEYS}/-"))
}

/// Geminga never lists these, but ZooKeeper's tools do, and take only 1 MiB of names.
pub(super) fn buckets(parent: &str) -> impl Iterator<Item = String> {
    (0..=u8::MAX).map(move |bucket| format!("{parent}/{bucket:02x}"))
}

pub(super) fn value_path(key: &str) -> String {
    let bucket = crc32fast::hash(key.as_bytes()) as u8;
    format!("{}/{bucket:02x}/{}", family_or_rest(key), name_of(key))
}

pub(super) fn page_path(page: Id) -> String {
    format!("{INDEX}/{page}")
}

pub(super) fn entry_path(page: Id, key: &str, id: Id) -> String {
    format!("{INDEX}/{page}/{}@{id}", name_of(key))
}

pub(super) fn parse_entry(name: &str) -> Result<(String, Id), RecordError> {
    let (key, id) = name.rsplit_once('@').ok_or_else(|| foreign(name))?;
    Ok((key_of(key)?, Id::parse(id)?))
}

/// The first part is the parent of the others, and so cannot be deleted without them.
pub(super) fn part_path(tag: Id, part: u8) -> String {
    let first = format!("{PARTS}/{:02x}/{tag}", tag.0 as u8);
    match part {
        0 => first,
        _ => format!("{first}/{part}"),
    }
}

pub(super) fn staged_path(tag: Id) -> String {
    format!("{STAGED}/{tag}")
}

pub(super) fn lease_path(LeaseId(lease): LeaseId) -> String {
    format!("{LEASES}/{}", Id(lease))
}

pub(super) fn leased_path(LeaseId(lease): LeaseId) -> String {
    format!("{LEASED}/{}", Id(lease))
}

pub(super) fn seal(pieces: &[&[u8]]) -> Bytes {
    record::seal(VERSION, &pieces.concat())
}

pub(super) fn open<'a>(name: &str, sealed: &'a [u8]) -> Result<&'a [u8], RecordError> {
    record::open(name, sealed, VERSION).map(|(_, body)| body)
}

fn decode<T>(
    name: &str,
    sealed: &[u8],
    fields: impl FnOnce(&[u8]) -> Option<T>,
) -> Result<T, RecordError> {
    let decoded = fields(open(name, sealed)?);
    decoded.ok_or_else(|| RecordError::damaged(name, "its node in ZooKeeper is malformed"))
}

/// `top` is the index's top page, and tells this store from any other.
pub(super) fn encode_layout(top: Id) -> Bytes {
    seal(&[MAGIC, &top.0.to_le_bytes()])
}

pub(super) fn decode_layout(sealed: &[u8]) -> Result<Id, RecordError> {
    decode(LAYOUT, sealed, |body| {
        body.strip_prefix(MAGIC)?.try_get_u64_le().ok().map(Id)
    })
}

pub(super) fn encode_lease(ttl: Duration) -> Bytes {
    seal(&[&(ttl.as_secs() as u32).to_le_bytes()])
}

pub(super) fn decode_lease(name: &str, sealed: &[u8]) -> Result<Duration, RecordError> {
    decode(name, sealed, |mut body| {
        Some(Duration::from_secs(body.try_get_u32_le().ok()?.into()))
    })
}

/// What a key's node holds.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ValueRecord {
    /// Also ends the name of the key's entry in the index. It changes when the key is created, and
    /// with its lease or its parts, so while that entry exists all three are as they were read.
    pub(super) tag: Id,
    pub(super) lease: Option<LeaseId>,
    /// How many hold the value. With none, it is `inline`.
    pub(super) parts: u8,
    pub(super) inline: Bytes,
}

impl ValueRecord {
    pub(super) fn encode(&self) -> Bytes {
        let lease = self.lease.map_or(0, |lease| lease.0).to_le_bytes();
        let tag = self.tag.0.to_le_bytes();
        seal(&[&tag, &lease, &[self.parts], &self.inline])
    }

    pub(super) fn decode(key: &str, sealed: &[u8]) -> Result<Self, RecordError> {
        decode(key, sealed, |mut body| {
            let (tag, lease) = (body.try_get_u64_le().ok()?, body.try_get_u64_le().ok()?);
            Some(Self {
                tag: Id(tag),
                lease: (lease != 0).then_some(LeaseId(lease)),
                parts: body.try_get_u8().ok()?,
                inline: Bytes::copy_from_slice(body),
            })
        })
    }
}

/// What a page's node holds. The default covers every key.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct PageRecord {
    /// Its entries stand still until somebody has split it.
    pub(super) splitting: bool,
    pub(super) low: String,
    /// The first key that it does not cover.
    pub(super) high: Option<String>,
}

impl PageRecord {
    pub(super) fn covers(&self, key: &str) -> bool {
        *self.low <= *key && self.high.as_deref().is_none_or(|high| key < high)
    }

    pub(super) fn encode(&self) -> Bytes {
        seal(&[
            &[self.splitting.into()],
            &(self.low.len() as u16).to_le_bytes(),
            self.low.as_bytes(),
            self.high.as_deref().unwrap_or_default().as_bytes(),
        ])
    }

    pub(super) fn decode(name: &str, sealed: &[u8]) -> Result<Self, RecordError> {
        decode(name, sealed, |mut body| {
            let (splitting, length) = (body.try_get_u8().ok()?, body.try_get_u16_le().ok()?);
            let (low, high) = body.split_at_checked(length.into())?;
            let text = |bytes: &[u8]| String::from_utf8(bytes.to_vec()).ok();
            Some(Self {
                splitting: splitting != 0,
                low: text(low)?,
                high: Some(text(high)?).filter(|high| !high.is_empty()),
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_names_are_fixed() {
        let tag = Id(0x1234);
        for (path, stored) in [
            (
                value_path("/topics/t/n/é|"),
                "/keys/|topics|/30/|topics|t|n|ǃƩż",
            ),
            (value_path("/cluster"), "/keys/-/79/|cluster"),
            (
                entry_path(Id(1), ".a@.", tag),
                "/index/0000000000000001/Įa@.@0000000000001234",
            ),
            (part_path(tag, 1), "/parts/34/0000000000001234/1"),
            (staged_path(tag), "/staged/0000000000001234"),
            (lease_path(LeaseId(171)), "/leases/00000000000000ab"),
            (leased_path(LeaseId(171)), "/leased/00000000000000ab"),
        ] {
            assert_eq!(path, stored);
        }
    }

    #[test]
    fn the_stored_records_are_fixed() {
        let stored = |body: &[u8]| record::seal(1, body);
        let layout = stored(b"geminga\x07\0\0\0\0\0\0\0");
        assert_eq!(encode_layout(Id(7)), layout);
        assert_eq!(decode_layout(&layout), Ok(Id(7)));

        let (ttl, lease) = (Duration::from_secs(258), stored(b"\x02\x01\0\0"));
        assert_eq!(encode_lease(ttl), lease);
        assert_eq!(decode_lease("l", &lease), Ok(ttl));

        let sample = stored(b"\x01\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\0value");
        let value = ValueRecord {
            tag: Id(1),
            lease: Some(LeaseId(3)),
            parts: 0,
            inline: "value".into(),
        };
        assert_eq!(value.encode(), sample);
        assert_eq!(ValueRecord::decode("k", &sample), Ok(value));

        let sample = stored(b"\x01\x02\0/a/bc");
        let page = PageRecord {
            splitting: true,
            low: "/a".into(),
            high: Some("/bc".into()),
        };
        assert_eq!(page.encode(), sample);
        assert_eq!(PageRecord::decode("p", &sample), Ok(page));
    }

    #[test]
    fn a_short_record_is_damage() {
        let short = record::seal(1, b"\0\x09\0");
        assert!(decode_layout(&short).is_err() && decode_lease("l", &short).is_err());
        assert!(ValueRecord::decode("k", &short).is_err());
        assert!(PageRecord::decode("p", &short).is_err());
    }

    #[test]
    fn every_key_has_a_name_of_its_own_that_zookeeper_takes() {
        let letters = ('\0'..='\u{250}').chain(['\u{e000}', '\u{ffff}', '🦀']);
        for key in letters.flat_map(|letter| [format!("{letter}"), format!(".{letter}/")]) {
            let name = name_of(&key);
            let allowed = |letter| matches!(letter, ' '..='~' | '\u{100}'..='\u{1ff}');
            assert!(name.chars().all(allowed) && !name.contains('/'), "{key:?}");
            assert!(!name.starts_with('.') && name.len() <= 2 * key.len());
            assert_eq!(key_of(&name), Ok(key));
        }
        assert!(key_of("é").is_err() && parse_entry("a").is_err());
    }

    #[test]
    fn a_prefix_with_a_family_shares_it_with_its_keys() {
        assert_eq!(family_of("/members/"), family_of("/members/brokers/a:1"));
        assert_eq!(family_of("/members/").unwrap(), "/keys/|members|");
        for prefix in ["", "/", "/members", &format!("/{}/", "a".repeat(40))] {
            assert_eq!(family_of(prefix), None, "{prefix}");
        }
    }
}
