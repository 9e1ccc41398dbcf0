//! Stores ledger entries, writing each byte once.
//!
//! Every shard has a [`Bookie`] (`serve`), which appends the entries of its ledgers to its own
//! journal and reads from any segment. A full segment is sealed with an index and stays as storage.
//! One `catalog` for the whole process knows which segments are live and which ledgers they hold,
//! and it alone creates and frees files, so the number of shards can change between runs.
//! `format` has what both write, and `docs/formats.md` the byte layouts and the crash arguments.

mod cache;
mod catalog;
mod config;
mod entry;
mod error;
mod fact;
mod format;
mod holdings;
mod identity;
mod ids;
pub mod inspect;
mod registration;
mod relocate;
mod serve;
mod site;
mod storage;
pub mod testing;

pub use config::Config;
pub use entry::{Entry, EntryError, EntryFields, EntryHeader};
pub use error::{AddError, OpenError, Unknown};
pub use fact::{Fact, Reordered};
pub use geminga_journal::StorageError;
pub use holdings::Held;
pub use identity::{CLUSTER_KEY, RESTORE_KEY, cluster_id, cluster_in};
pub use ids::{BookieId, EntryId, LedgerId};
pub use registration::{Duty, Registration};
pub use relocate::{Moved, move_journal};
pub use serve::{AddClass, AddStream, Admission, Answer, Bookie, Limbo, Reading, Requests, Space};
pub use storage::{BookieSeed, Options, Redundancy, Storage};
