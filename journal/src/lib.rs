//! Direct-I/O segments, group commit and replay, for records whose content is the caller's.
//!
//! A file is a sequence of stamped [`block`]s. Records travel in batches of whole blocks, which a
//! [`Writer`] commits in groups and an [`Appender`] writes one by one. After a crash a [`Scanner`]
//! returns the whole batches and judges what follows them. A [`Manifest`] is a small log of edits
//! built from the same parts. `docs/formats.md` has the byte layouts.

pub mod batch;
pub mod block;
mod error;
mod manifest;
mod replay;
mod segment;
mod source;
mod writer;

pub use batch::{BatchBuilder, Record};
pub use block::FileTag;
pub use error::{IoContext, StorageError};
pub use manifest::Manifest;
pub use replay::{Batch, Scanner, Tail};
pub use segment::{Appender, Origin, Segment};
pub use source::{Blocks, Reads, Source};
pub use writer::{Activity, Event, Limits, Writer};
