//! The metadata store of the `coord` role, replicated by openraft.
//!
//! A node opens its [`StoreFile`] and starts a [`Group`] on it, on an executor that is no data
//! shard. No type of openraft's leaves this crate.

mod group;
mod network;
mod runtime;
mod storage;
mod types;

pub use group::{Group, MEMBERS_MAX, Monitor, Settings, Tuning};
#[cfg(fuzzing)]
pub use network::fuzzing;
#[cfg(fuzzing)]
pub use storage::fuzzing as record_fuzzing;
pub use storage::{Limits, StoreFile, read_stopped};
