//! What a bookie writes into segments, indexes, directory runs and identity files.

pub(crate) mod identity;
pub(crate) mod index;
pub(crate) mod indexer;
pub(crate) mod packer;
pub(crate) mod record;
pub(crate) mod row;
pub(crate) mod table;
