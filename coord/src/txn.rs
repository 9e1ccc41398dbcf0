//! A transaction: conditions on keys, and the writes that happen together if all of them hold.

use std::collections::BTreeSet;

use bytes::Bytes;

use crate::{LeaseId, MetadataError, Revision};

/// etcd's default limit on conditions, and separately on writes. Every back end enforces it, so
/// that what works on one works on all.
pub const TXN_OPERATIONS_MAX: usize = 128;

/// etcd's default limit on the size of a request.
pub const TXN_BYTES_MAX: usize = 3 << 19;

/// More than etcd's encoding adds to one condition or write, and to the request as a whole.
const OVERHEAD_BYTES: usize = 32;

#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Txn {
    /// The revision that each key must have; `None` if it must be absent.
    pub(crate) conditions: Vec<(String, Option<Revision>)>,
    pub(crate) writes: Vec<Write>,
}

#[derive(Clone, Debug)]
pub struct Write {
    pub key: String,
    /// `None` deletes the key.
    pub value: Option<Bytes>,
    pub lease: Option<LeaseId>,
}

impl Txn {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn if_absent(self, key: impl Into<String>) -> Self {
        self.if_unchanged(key, None)
    }

    pub fn if_revision(self, key: impl Into<String>, revision: Revision) -> Self {
        self.if_unchanged(key, Some(revision))
    }

    /// The key must be as it was `seen`: at that revision, or absent.
    pub fn if_unchanged(mut self, key: impl Into<String>, seen: Option<Revision>) -> Self {
        self.conditions.push((key.into(), seen));
        self
    }

    /// Also frees the key from any lease.
    pub fn put(self, key: impl Into<String>, value: Bytes) -> Self {
        self.write(key.into(), Some(value), None)
    }

    /// The key is deleted when `lease` ends. If it has ended already, the transaction is rejected.
    pub fn put_leased(self, key: impl Into<String>, value: Bytes, lease: LeaseId) -> Self {
        self.write(key.into(), Some(value), Some(lease))
    }

    pub fn delete(self, key: impl Into<String>) -> Self {
        self.write(key.into(), None, None)
    }

    pub(crate) fn write(
        mut self,
        key: String,
        value: Option<Bytes>,
        lease: Option<LeaseId>,
    ) -> Self {
        self.writes.push(Write { key, value, lease });
        self
    }

    /// Adds the conditions and writes of `other` after this transaction's own.
    pub fn and(mut self, other: Txn) -> Self {
        self.conditions.extend(other.conditions);
        self.writes.extend(other.writes);
        self
    }

    /// The same conditions, with no writes.
    pub fn conditions(&self) -> Self {
        Self {
            conditions: self.conditions.clone(),
            writes: Vec::new(),
        }
    }

    /// The conditions and the writes, for a back end outside this crate.
    pub fn parts(&self) -> (&[(String, Option<Revision>)], &[Write]) {
        (&self.conditions, &self.writes)
    }

    pub(crate) fn leases(&self) -> impl Iterator<Item = LeaseId> {
        self.writes.iter().filter_map(|write| write.lease)
    }

    pub(crate) fn check_limits(&self) -> Result<(), MetadataError> {
        let invalid = |reason| Err(MetadataError::Invalid(reason));
        let operations = self.conditions.len().max(self.writes.len());
        if operations > TXN_OPERATIONS_MAX {
            return invalid(format!(
                "{operations} operations exceed the limit of {TXN_OPERATIONS_MAX}"
            ));
        }
        let conditions = self.conditions.iter().map(|(key, _)| (key, 0));
        let writes = self.writes.iter();
        let writes = writes.map(|write| (&write.key, write.value.as_ref().map_or(0, Bytes::len)));
        let mut bytes = OVERHEAD_BYTES;
        for (key, value_bytes) in conditions.chain(writes) {
            if key.is_empty() {
                return invalid("a key is empty".to_owned());
            }
            bytes += key.len() + value_bytes + OVERHEAD_BYTES;
        }
        if bytes > TXN_BYTES_MAX {
            return invalid(format!("{bytes} bytes exceed the limit of {TXN_BYTES_MAX}"));
        }
        let mut written = BTreeSet::new();
        match self.writes.iter().find(|write| !written.insert(&write.key)) {
            Some(Write { key, .. }) => invalid(format!("{key:?} is written twice")),
            None => Ok(()),
        }
    }
}
