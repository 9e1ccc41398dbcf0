//! The broker: connections, topics, subscriptions and dispatch.
//!
//! Each shard runs one `Broker`, which owns the topics whose slots fall on it. Everything that is
//! not on that shard reaches it through a [`BrokerHandle`].

mod administration;
mod bitmap;
mod broker;
pub mod catalog;
mod cluster;
pub mod compaction;
mod config;
mod connection;
mod dispatch;
mod error;
mod handle;
mod hash;
mod line;
mod name;
pub mod offload;
mod outbox;
pub mod permission;
pub mod policy;
pub mod quota;
pub mod remote;
mod restore;
pub mod schema;
pub mod stats;
pub mod subscription;
mod sweep;
mod tasks;
mod topic;
pub mod transaction;

pub use crate::broker::{BrokerSeed, Resources};
pub use crate::catalog::{Tenant, TopicDefinition};
pub use crate::cluster::{BundleRange, Cluster, Label, Member, Owner};
pub use crate::config::{Config, ConfigError};
pub use crate::error::BrokerError;
pub use crate::handle::{BrokerHandle, Identity};
pub use crate::hash::{java_string_hash, murmur};
pub use crate::name::{Domain, NamespaceName, TenantName, TopicName};
pub use crate::policy::{Level, POLICIES, Policy};
pub use crate::restore::PERISHABLES;
pub use crate::stats::{EntryRef, InternalStats, PartitionedStats, ShardStats, TopicStats};
pub use crate::topic::browse;
