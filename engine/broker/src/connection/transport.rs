//! What a client's frames travel over.

pub(super) type Transport = geminga_shard::net::Stream;
