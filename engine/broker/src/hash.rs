//! Pulsar's hashes, which decide partitions, key affinity and Failover winners, and our topic placement.

use std::io::Read;

/// Murmur3 x86 32-bit with seed 0 and the sign bit cleared.
pub fn murmur(mut bytes: &[u8]) -> u32 {
    let hash = murmur3::murmur3_32(&mut bytes, 0).expect("reading a slice cannot fail");
    hash & 0x7fff_ffff
}

/// Java's `String.hashCode` with the sign bit cleared, by which the Java and Go clients choose a
/// key's partition.
pub fn java_string_hash(text: &str) -> u32 {
    let step = |hash: u32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    text.encode_utf16().fold(0, step) & 0x7fff_ffff
}

/// Murmur3 x64 128-bit, for telling contents apart.
pub(crate) fn digest(mut bytes: impl Read, seed: u32) -> u128 {
    murmur3::murmur3_x64_128(&mut bytes, seed).expect("reading memory cannot fail")
}

/// The hashes of `label` followed by 0 to 99: one member's points on a consistent-hash ring.
pub(crate) fn ring_points(label: &str) -> impl Iterator<Item = u32> {
    (0..100).map(move |point| murmur(format!("{label}{point}").as_bytes()))
}

/// Where a message's key falls among the 65,536 slots that consumers share out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KeyHash(pub u16);

impl KeyHash {
    pub fn of(key: &[u8]) -> Self {
        // Pulsar 4 keeps 0 to mean "no hash", and sticky ranges must agree with it.
        Self((murmur(key) as u16).max(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_hash_as_in_pulsar() {
        assert_eq!(murmur(b"hello"), 613_153_351);
        assert_eq!(java_string_hash("hello"), 99_162_322);
        assert_eq!(java_string_hash("😀"), 0xd83d * 31 + 0xde00);
        // Java's hash of this is the lowest integer, whose sign bit is all there is to it.
        assert_eq!(java_string_hash("polygenelubricants"), 0);
        assert_eq!(KeyHash::of(b"hello"), KeyHash(64_071));
        assert_eq!(KeyHash::of(b""), KeyHash(1));
    }
}
