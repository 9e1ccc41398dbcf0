//! The metadata store of the `coord` role, replicated by openraft.
