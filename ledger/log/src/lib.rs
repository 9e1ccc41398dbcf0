//! A topic's chain of ledgers, with its cursors.
//!
//! [`Logs`] is one shard's entry point. A [`Log`] numbers its entries densely, by [`Offset`], across
//! the ledgers that it opens, closes and deletes by itself. A [`LogReader`] follows it, from the
//! tail cache, from disk or from an object store, and a [`Cursor`] remembers which entries are
//! acknowledged.

mod annex;
mod append;
mod chain;
mod config;
mod cursor;
mod deletion;
mod error;
mod extent;
mod head;
mod isolation;
mod keep;
mod load;
mod log;
mod logs;
mod notes;
mod offload;
mod read;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
mod report;
mod restore;
mod trim;
mod usage;
mod volatile;
mod waste;

pub use chain::{Offset, Position};
pub use config::Config;
pub use cursor::{Cursor, PROPERTIES_BYTES_MAX, Ticket};
pub use error::LogError;
pub use geminga_bookie::{Entry, EntryHeader, EntryId, LedgerId};
pub use geminga_ledger_client::restore::Floor;
pub use geminga_ledger_client::{Ledgers, Quorum, admission};
pub use keep::{Keep, Retention};
pub use log::Log;
pub use logs::{Logs, Resting};
pub use notes::{NOTE_BYTES_MAX, NOTES_PER_WRITE_MAX};
pub use offload::{
    Object, ObjectError, ObjectStore, ObjectStores, OffloadCounters, OffloadLag, OffloadReport,
    OffloadRules, OffloadStatus, Offloading, StoreError, StoreReply, is_object, read_object,
    simulated,
};
pub use read::{LogReader, Rough};
pub use report::{LedgerReport, Report};
pub use restore::{Perishables, Reconciler};
pub use usage::{Usage, WRITE_MICROS};

/// Of every record in `records.fbs`.
const FORMAT_VERSION: u16 = 1;

/// Of a log, cursor, note or annex. It keeps every transaction within the metadata store's limits.
pub const NAME_BYTES_MAX: usize = 4096;

/// Of one entry.
pub const PAYLOAD_BYTES_MAX: usize = 64 << 20;
