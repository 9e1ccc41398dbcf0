//! Quorum writes, reads, recovery and repair of ledgers.
//!
//! A ledger has one [`Writer`] for life. Anyone else who needs its end [recovers](Ledgers::recover)
//! it, which fences that writer. Creating, closing and deleting a ledger are handed to the caller
//! as transactions, so that they commit together with the caller's own list of ledgers.

mod admission;
mod bookies;
mod canvass;
mod chores;
mod config;
mod counters;
mod error;
mod ids;
mod ledgers;
pub mod link;
mod placement;
mod quorum;
mod quorum_text;
mod racks;
mod reader;
mod record;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
mod recovery;
mod remote;
pub mod repair;
mod replicas;
pub mod restore;
mod roster;
mod tombstones;
mod waiver;
mod writer;

pub use admission::admission;
pub use bookies::{BookieInfo, Bookies, Status};
pub use chores::CHORES_PER_TXN_MAX;
pub use config::Config;
pub use counters::{Counters, Event};
pub use error::LedgerError;
pub use ledgers::{Draft, Ledgers};
pub use quorum::Quorum;
pub use racks::copies_in_racks;
pub use reader::Reader;
pub use record::{Extent, Fragment, LedgerRecord, State, Totals, ledger_in};
#[cfg(fuzzing)]
pub use remote::fuzzing;
pub use remote::serve_bookie;
pub use roster::{Advert, Announcer, Census, Holding, OrderError, Roster, Shortfall, Standing};
pub use writer::Writer;
