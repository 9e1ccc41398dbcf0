//! What the broker counts, and how it reports that: in the JSON of Pulsar's admin API, and to scrapes.

pub mod activity;
mod internal;
mod meter;
mod offload;
mod origin;
mod replication;
mod shard;
mod subscription;
pub mod survey;
mod tally;
mod topic;

pub(crate) use self::internal::LedgerStats;
pub use self::internal::{EntryRef, InternalStats};
pub(crate) use self::meter::{Meter, Traffic};
pub(crate) use self::offload::{OffloadStats, UnloadedLag};
pub(crate) use self::origin::{Origin, timestamp};
pub(crate) use self::replication::ReplicatorStats;
pub(crate) use self::shard::Counters;
pub use self::shard::ShardStats;
pub(crate) use self::subscription::{ActivityStats, ConsumerStats, CursorStats, SubscriptionStats};
pub use self::tally::{Counts, NamespaceCounts};
pub(crate) use self::topic::PublisherStats;
pub use self::topic::{PartitionedStats, TopicStats, TxnCounts};
