//! Which clusters, tenants, namespaces and topics exist, and the policies set on them.
//!
//! Nothing is created in a parent that is being removed. A child's creation is conditional on its
//! parent's record and rewrites the parent's *stamp*; the parent's removal is conditional on the
//! stamp as it was before the parent was seen to be empty. Creations do not hinder each other.

mod clusters;
mod deletion;
mod feed;
mod groups;
mod namespaces;
mod policies;
mod record;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod records_generated;
pub mod search;
pub(crate) mod selection;
mod tenants;
mod topics;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::rc::Weak;
use std::sync::Arc;

use bytes::Bytes;
use geminga_coord::{Metadata, MetadataError, Revision, Txn};
use geminga_log::Logs;

pub(crate) use self::clusters::no_cluster;
pub(crate) use self::feed::{Feed, Listing};
pub(crate) use self::groups::{USAGE_PREFIX, Usage, Use};
pub(crate) use self::policies::POLICIES_PREFIX;
pub(crate) use self::record::Fields;
pub use self::record::{Tenant, TopicDefinition};
use crate::{BrokerError, Config, NamespaceName};

/// Records hold labels and policies, and are read on every load of a topic.
const RECORD_BYTES_MAX: usize = 64 * 1024;

pub(crate) struct Catalog {
    pub metadata: Metadata,
    logs: Logs,
    config: Arc<Config>,
    cluster_name: String,
    /// The policies last read above the level of topics, by key, so that topics share one copy.
    shared_policies: RefCell<BTreeMap<String, (Revision, Arc<Fields>)>>,
    feeds: RefCell<BTreeMap<NamespaceName, Weak<Feed>>>,
}

/// A record, and what it takes to write on condition that it has not changed.
struct Read<T> {
    key: String,
    revision: Revision,
    record: T,
}

impl<T> Read<T> {
    fn unchanged(&self) -> Txn {
        Txn::new().if_revision(&self.key, self.revision)
    }

    fn replace(&self, value: Bytes) -> Txn {
        self.unchanged().put(&self.key, value)
    }
}

impl Catalog {
    pub fn new(metadata: Metadata, logs: Logs, config: &Config, cluster_name: &str) -> Self {
        Self {
            metadata,
            logs,
            config: Arc::new(config.clone()),
            cluster_name: cluster_name.into(),
            shared_policies: RefCell::default(),
            feeds: RefCell::default(),
        }
    }

    async fn read<T>(
        &self,
        key: String,
        decode: fn(&str, &[u8]) -> Result<T, MetadataError>,
    ) -> Result<Option<Read<T>>, BrokerError> {
        let Some(stored) = self.metadata.get(&key).await? else {
            return Ok(None);
        };
        Ok(Some(Read {
            record: decode(&key, &stored.value)?,
            revision: stored.revision,
            key,
        }))
    }

    /// On false, read again. Every lost race is another change's win, so such loops end.
    async fn commit(&self, txn: Txn) -> Result<bool, BrokerError> {
        Ok(self.metadata.settle(txn).await?.is_some())
    }

    /// The transaction that creates the record of `what`, if it is absent and there is room.
    async fn creating(&self, key: String, value: Bytes, what: String) -> Result<Txn, BrokerError> {
        let value = bounded(value, &what)?;
        if self.metadata.get(&key).await?.is_some() {
            return Err(BrokerError::Exists(what));
        }
        if self.logs.is_full() {
            return Err(BrokerError::DiskFull);
        }
        Ok(Txn::new().if_absent(&key).put(&key, value))
    }

    /// The keys under `root` that go on with `prefix`, without the root.
    async fn names(&self, root: &str, prefix: &str) -> Result<Vec<String>, BrokerError> {
        let rows = self.metadata.list_all(&format!("{root}{prefix}")).await?;
        Ok(rows
            .into_iter()
            .map(|(key, _)| key[root.len()..].to_owned())
            .collect())
    }

    async fn revision(&self, key: &str) -> Result<Option<Revision>, BrokerError> {
        Ok(self.metadata.get(key).await?.map(|row| row.revision))
    }

    async fn has_any(&self, prefix: &str) -> Result<bool, BrokerError> {
        Ok(!self.metadata.list(prefix, None, 1).await?.is_empty())
    }

    /// It changes whenever a child of the tenant or namespace comes, goes or grows.
    async fn stamp(&self, parent: &impl Display) -> Result<Option<Revision>, BrokerError> {
        self.revision(&stamp_key(parent)).await
    }

    /// The condition that the parent's children stay as they are now.
    async fn same_children(&self, parent: &impl Display) -> Result<Txn, BrokerError> {
        Ok(Txn::new().if_unchanged(stamp_key(parent), self.stamp(parent).await?))
    }
}

fn stamp_key(parent: &impl Display) -> String {
    format!("/stamps/{parent}")
}

fn restamp(parent: &impl Display) -> Txn {
    Txn::new().put(stamp_key(parent), record::mark())
}

fn bounded(value: Bytes, what: &str) -> Result<Bytes, BrokerError> {
    if value.len() > RECORD_BYTES_MAX {
        return Err(BrokerError::NotAllowed(format!(
            "{what} must be described in at most {RECORD_BYTES_MAX} bytes"
        )));
    }
    Ok(value)
}
