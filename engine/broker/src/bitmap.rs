//! Sets of offsets or sequences, as records hold them.

use geminga_coord::RecordError;
use roaring::RoaringTreemap;

pub(crate) fn encode(set: &RoaringTreemap) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(set.serialized_size());
    (set.serialize_into(&mut bytes)).expect("a vector takes any write");
    bytes
}

/// `record` names it in an error.
pub(crate) fn decode(record: &str, bytes: &[u8]) -> Result<RoaringTreemap, RecordError> {
    RoaringTreemap::deserialize_from(bytes).map_err(|error| RecordError::damaged(record, error))
}
