//! Keys and leases in redb tables, as both standalone and the members of a `coord` group keep them.
//! Everything here blocks.

use std::time::Duration;

use bytes::Bytes;
use geminga_shard::time;
use redb::{
    ReadOnlyTable, ReadTransaction, ReadableTable, Table, TableDefinition, WriteTransaction,
};

pub use crate::lease::Leases;
use crate::{Lease, LeaseId, Revision, Txn, Versioned};

type Key = &'static str;
/// A revision and a value.
type Stored = (u64, &'static [u8]);

pub const KEYS: TableDefinition<Key, Stored> = TableDefinition::new("keys");
/// Each lease's time to live, in seconds. When it was last renewed is not stored.
pub const LEASES: TableDefinition<u64, u64> = TableDefinition::new("leases");
/// The lease of each key that has one.
pub const LEASED: TableDefinition<Key, u64> = TableDefinition::new("leased");

/// Reads the tables [`LEASES`] and [`LEASED`]. Each lease starts its time now.
pub fn load_leases(
    terms: &impl ReadableTable<u64, u64>,
    leased: &impl ReadableTable<Key, u64>,
) -> Result<Leases, redb::Error> {
    let (mut leases, now) = (Leases::default(), time::now());
    for row in terms.iter()? {
        let (id, ttl) = row?;
        let (id, ttl) = (LeaseId(id.value()), Duration::from_secs(ttl.value()));
        leases.grant(Lease { id, ttl }, now);
    }
    for row in leased.iter()? {
        let (key, id) = row?;
        leases.attach(key.value(), Some(LeaseId(id.value())));
    }
    Ok(leases)
}

/// The keys as one transaction sees them.
pub struct Rows<K, L> {
    keys: K,
    leased: Option<L>,
}

impl Rows<ReadOnlyTable<Key, Stored>, ReadOnlyTable<Key, u64>> {
    /// `any_leases` may be false if there is no lease, and must be if there never was one.
    pub fn committed(read: &ReadTransaction, any_leases: bool) -> Result<Self, redb::Error> {
        Ok(Self {
            keys: read.open_table(KEYS)?,
            leased: any_leases.then(|| read.open_table(LEASED)).transpose()?,
        })
    }
}

impl<'a> Rows<Table<'a, Key, Stored>, Table<'a, Key, u64>> {
    pub fn uncommitted(write: &'a WriteTransaction) -> Result<Self, redb::Error> {
        Ok(Self {
            keys: write.open_table(KEYS)?,
            leased: Some(write.open_table(LEASED)?),
        })
    }
}

impl<K: ReadableTable<Key, Stored>, L: ReadableTable<Key, u64>> Rows<K, L> {
    pub fn get(&self, key: &str) -> Result<Option<Versioned>, redb::Error> {
        let stored = self.keys.get(key)?;
        stored
            .map(|stored| self.versioned(key, stored.value()))
            .transpose()
    }

    /// Also stops after the row that takes the keys and values past `bytes_max`.
    pub fn list(
        &self,
        prefix: &str,
        from: &str,
        limit: usize,
        bytes_max: usize,
    ) -> Result<Vec<(String, Versioned)>, redb::Error> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for row in self.keys.range(from..)?.take(limit) {
            let (key, stored) = row?;
            let key = key.value();
            if bytes > bytes_max || !key.starts_with(prefix) {
                break;
            }
            let stored = self.versioned(key, stored.value())?;
            bytes += key.len() + stored.value.len();
            page.push((key.to_owned(), stored));
        }
        Ok(page)
    }

    fn versioned(
        &self,
        key: &str,
        (revision, value): (u64, &[u8]),
    ) -> Result<Versioned, redb::Error> {
        let lease = match &self.leased {
            Some(leased) => leased.get(key)?.map(|id| LeaseId(id.value())),
            None => None,
        };
        Ok(Versioned {
            value: Bytes::copy_from_slice(value),
            revision: Revision(revision),
            lease,
        })
    }
}

/// Hears of each key that changes.
pub type Touched<'a> = &'a mut dyn FnMut(&str);

/// The changes of one redb transaction. After an error the leases in memory may be ahead of the file.
pub struct Batch<'a> {
    write: &'a WriteTransaction,
    keys: Table<'a, Key, Stored>,
    leases: &'a mut Leases,
}

impl<'a> Batch<'a> {
    pub fn new(write: &'a WriteTransaction, leases: &'a mut Leases) -> Result<Self, redb::Error> {
        let keys = write.open_table(KEYS)?;
        Ok(Self {
            write,
            keys,
            leases,
        })
    }

    pub fn has_lease(&self, id: LeaseId) -> bool {
        self.leases.contains(id)
    }

    /// Returns false, having written nothing, if `txn` is rejected.
    pub fn apply(
        &mut self,
        txn: &Txn,
        Revision(revision): Revision,
        touched: Touched<'_>,
    ) -> Result<bool, redb::Error> {
        for (key, expected) in &txn.conditions {
            let stored = self.keys.get(key.as_str())?;
            if stored.map(|stored| Revision(stored.value().0)) != *expected {
                return Ok(false);
            }
        }
        if txn.leases().any(|id| !self.leases.contains(id)) {
            return Ok(false);
        }
        for write in &txn.writes {
            let key = write.key.as_str();
            let existed = match &write.value {
                Some(value) => self.keys.insert(key, (revision, &value[..]))?.is_some(),
                None => self.keys.remove(key)?.is_some(),
            };
            if existed || write.value.is_some() {
                touched(key);
            }
            if self.leases.of_key(key) != write.lease {
                self.leases.attach(key, write.lease);
                let mut leased = self.write.open_table(LEASED)?;
                match write.lease {
                    Some(id) => leased.insert(key, id.0)?,
                    None => leased.remove(key)?,
                };
            }
        }
        Ok(true)
    }

    /// Returns false if the id is taken.
    pub fn grant(&mut self, lease: Lease) -> Result<bool, redb::Error> {
        if self.leases.contains(lease.id) {
            return Ok(false);
        }
        self.write.open_table(LEASED)?;
        let mut leases = self.write.open_table(LEASES)?;
        leases.insert(lease.id.0, lease.ttl.as_secs())?;
        self.leases.grant(lease, time::now());
        Ok(true)
    }

    /// Returns false if the lease has ended already.
    pub fn end(&mut self, id: LeaseId, touched: Touched<'_>) -> Result<bool, redb::Error> {
        let Some(keys) = self.leases.end(id) else {
            return Ok(false);
        };
        self.write.open_table(LEASES)?.remove(id.0)?;
        let mut leased = self.write.open_table(LEASED)?;
        for key in keys.iter().map(String::as_str) {
            leased.remove(key)?;
            self.keys.remove(key)?;
            touched(key);
        }
        Ok(true)
    }
}
