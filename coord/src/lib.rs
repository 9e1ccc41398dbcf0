//! The metadata store: versioned keys, multi-key compare-and-swap, paged listing, leases and
//! watches.
//!
//! Callers use [`Metadata`] and assume nothing beyond it. [`embedded`] keeps the keys in a local
//! file, which [`served`] offers to other nodes; [`etcd`] keeps them in an etcd cluster, and
//! [`zookeeper`] in an ensemble; and [`simulated`] keeps them in memory and injects the faults of
//! a remote store.
//!
//! Membership is built from two halves: a process announces itself through its [`Session`], and
//! learns of the others through a [`Mirror`].

mod client_thread;
pub mod embedded;
pub mod etcd;
mod lease;
mod metadata;
mod mirror;
mod password;
pub mod record;
pub mod served;
mod session;
mod shared;
pub mod simulated;
mod simulated_file;
mod txn;
mod url;
mod watch;
pub mod zookeeper;

pub use lease::{Lease, LeaseId};
pub use metadata::{Answer, Metadata, MetadataError, Outcome, Revision, Store, Versioned};
pub use mirror::Mirror;
pub use record::RecordError;
pub use session::Session;
pub use simulated_file::{FileFault, SimulatedFile};
pub use txn::{TXN_BYTES_MAX, TXN_OPERATIONS_MAX, Txn, Write as TxnWrite};
pub use url::{MetadataUrl, Opened};
pub use watch::Watch;
