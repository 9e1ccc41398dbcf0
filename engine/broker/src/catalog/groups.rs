//! Storing resource groups, and what each broker uses of them.
//!
//! One stamp changes with any group, and whenever a tenant or namespace joins one. Brokers watch
//! it for new rates, and a group is deleted only on condition that nothing joined meanwhile.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::TryStreamExt;
use geminga_coord::{MetadataError, RecordError, Revision, Txn};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Catalog, Fields, POLICIES_PREFIX, record};
use crate::BrokerError;
use crate::quota::{RESOURCE_GROUP, ResourceGroup};

const GROUPS: &str = "/groups/rates/";
const STAMP: &str = "/groups/stamp";
pub(crate) const USAGE_PREFIX: &str = "/groups/usage/";

const POLICIES_PER_PAGE: usize = 100;

/// What a broker has just used of one limit.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Use {
    pub thousandths: u16,
    /// It was all that the broker allowed itself.
    pub wants_more: bool,
}

/// By group, for publishing and then dispatch: of messages, and of bytes.
pub(crate) struct Usage(pub BTreeMap<String, [[Use; 2]; 2]>);

impl Usage {
    pub fn encode(&self) -> Option<Bytes> {
        (!self.0.is_empty()).then(|| encode(&self.0))
    }
}

impl Catalog {
    pub async fn groups(&self) -> Result<BTreeMap<String, ResourceGroup>, BrokerError> {
        let rows = self.metadata.list_all(GROUPS).await?;
        (rows.iter())
            .map(|(key, row)| Ok((key[GROUPS.len()..].into(), decode(key, &row.value)?)))
            .collect()
    }

    pub async fn group(&self, name: &str) -> Result<Option<ResourceGroup>, BrokerError> {
        Ok(self.read(key(name), decode).await?.map(|it| it.record))
    }

    pub async fn groups_stamp(&self) -> Result<Option<Revision>, BrokerError> {
        self.revision(STAMP).await
    }

    pub async fn put_group(&self, name: &str, group: ResourceGroup) -> Result<(), BrokerError> {
        loop {
            let stored = self.read(key(name), decode).await?;
            let unchanged =
                Txn::new().if_unchanged(key(name), stored.as_ref().map(|it| it.revision));
            let value = encode(&group.over(stored.map(|it| it.record).unwrap_or_default()));
            let change = unchanged.put(key(name), value).put(STAMP, record::mark());
            if self.commit(change).await? {
                return Ok(());
            }
        }
    }

    pub async fn delete_group(&self, name: &str) -> Result<(), BrokerError> {
        loop {
            let unchanged = Txn::new().if_unchanged(STAMP, self.groups_stamp().await?);
            self.group(name).await?.ok_or_else(BrokerError::no_group)?;
            for level in ["tenant", "namespace"] {
                if let Some(member) = self.member_of(name, level).await? {
                    return Err(BrokerError::NotAllowed(format!(
                        "ResourceGroup is in use by {level} {member}"
                    )));
                }
            }
            let removal = unchanged.delete(key(name)).put(STAMP, record::mark());
            if self.commit(removal).await? {
                return Ok(());
            }
        }
    }

    async fn member_of(&self, group: &str, level: &str) -> Result<Option<String>, BrokerError> {
        let prefix = format!("{POLICIES_PREFIX}{level}/");
        let mut pages = self.metadata.pages(&prefix, POLICIES_PER_PAGE);
        while let Some(page) = pages.try_next().await? {
            for (key, row) in page {
                if group_in(&Fields::decode(&key, &row.value)?.values) == Some(group) {
                    return Ok(Some(key[prefix.len()..].into()));
                }
            }
        }
        Ok(None)
    }

    /// What must commit with a change of policies, if that joins a group.
    pub(super) async fn joining(
        &self,
        before: &Map<String, Value>,
        after: &Map<String, Value>,
    ) -> Result<Txn, BrokerError> {
        let Some(name) = group_in(after).filter(|&name| Some(name) != group_in(before)) else {
            return Ok(Txn::new());
        };
        let group = self.read(key(name), decode::<ResourceGroup>).await?;
        // Pulsar's status for this is not the one for a missing group.
        let missing = || BrokerError::NotAllowed(BrokerError::no_group().to_string());
        let unchanged = group.ok_or_else(missing)?.unchanged();
        Ok(unchanged.put(STAMP, record::mark()))
    }

    /// A report that cannot be read is left out, so that it stops no broker from sharing.
    pub async fn usage_except(&self, own_key: &str) -> Result<Vec<Usage>, BrokerError> {
        let mut rows = self.metadata.list_all(USAGE_PREFIX).await?;
        rows.retain(|(key, _)| key != own_key);
        let reports = rows.iter().flat_map(|(key, row)| decode(key, &row.value));
        Ok(reports.map(Usage).collect())
    }
}

fn key(name: &str) -> String {
    format!("{GROUPS}{name}")
}

fn group_in(policies: &Map<String, Value>) -> Option<&str> {
    policies.get(RESOURCE_GROUP)?.as_str()
}

fn encode(record: &impl Serialize) -> Bytes {
    let value = serde_json::json!(record);
    Fields::encode(value.as_object().expect("both records are objects"))
}

fn decode<T: DeserializeOwned>(key: &str, value: &[u8]) -> Result<T, MetadataError> {
    let fields = Fields::decode(key, value)?.values.into();
    Ok(serde_json::from_value(fields).map_err(|error| RecordError::damaged(key, error))?)
}
