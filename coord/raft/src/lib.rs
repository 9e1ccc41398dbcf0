//! The metadata store of the `coord` role, replicated by openraft.

mod runtime;
mod storage;
mod types;

pub use storage::{Limits, StoreFile, read_stopped};
