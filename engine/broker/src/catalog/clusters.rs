//! What operators have said about clusters, and the policies that name them. This cluster exists
//! whether or not it has a record.
//!
//! A policy comes to name a cluster on condition that its record and the tenant's are unchanged, and
//! rewrites one stamp. A cluster is taken away on condition that the stamp is as it was before no
//! policy was seen to name it.

use std::collections::BTreeMap;
use std::iter::successors;

use futures::TryStreamExt;
use geminga_coord::{Revision, Txn};
use geminga_shard::Pacer;
use serde_json::{Map, Value};

use super::namespaces::NAMESPACES;
use super::{Catalog, Fields, POLICIES_PREFIX, Tenant, bounded, record, restamp};
use crate::policy::{Level, REPLICATION};
use crate::remote::Description;
use crate::{BrokerError, Domain, NamespaceName, TenantName, TopicName};

const CLUSTERS: &str = "/clusters/";
const STAMP: &str = "/replication/stamp";

const POLICIES_PER_PAGE: usize = 100;

pub(crate) fn no_cluster(name: &str) -> BrokerError {
    BrokerError::Missing(format!("Cluster {name:?} does not exist"))
}

impl Catalog {
    pub async fn clusters(&self) -> Result<Vec<String>, BrokerError> {
        self.names(CLUSTERS, "").await
    }

    pub async fn knows_other_clusters(&self) -> Result<bool, BrokerError> {
        Ok((self.clusters().await?.iter()).any(|it| *it != self.cluster_name))
    }

    pub async fn cluster(&self, name: &str) -> Result<Option<Map<String, Value>>, BrokerError> {
        let stored = self.read(key(name), Fields::decode).await?;
        Ok(stored.map(|stored| stored.record.values))
    }

    pub async fn create_cluster(
        &self,
        name: &str,
        fields: &Map<String, Value>,
    ) -> Result<(), BrokerError> {
        let creating =
            || self.creating(key(name), Fields::encode(fields), format!("Cluster {name}"));
        while !self.commit(creating().await?).await? {}
        Ok(())
    }

    /// Unless it `has_brokers`, nothing may be replicated to it.
    pub async fn update_cluster(
        &self,
        name: &str,
        fields: &Map<String, Value>,
        has_brokers: bool,
    ) -> Result<(), BrokerError> {
        let value = bounded(Fields::encode(fields), "A cluster")?;
        let is_own = name == self.cluster_name;
        loop {
            let revision = self.revision(&key(name)).await?;
            if revision.is_none() && !is_own {
                return Err(no_cluster(name));
            }
            let mut update = Txn::new()
                .if_unchanged(key(name), revision)
                .put(key(name), value.clone());
            if !has_brokers && !is_own {
                let unused = self.unused(&[name], None).await?;
                update = update.and(unused.map_err(|user| {
                    BrokerError::NotAllowed(format!("{user}, so it needs a brokerServiceUrl"))
                })?);
            }
            if self.commit(update).await? {
                return Ok(());
            }
        }
    }

    pub async fn delete_cluster(&self, name: &str) -> Result<(), BrokerError> {
        loop {
            let revision = self.revision(&key(name)).await?;
            let revision = revision.ok_or_else(|| no_cluster(name))?;
            let unused = self.unused(&[name], None).await?;
            let unchanged = Txn::new().if_revision(key(name), revision);
            let removal =
                (unchanged.delete(key(name))).and(unused.map_err(BrokerError::NotAllowed)?);
            if self.commit(removal).await? {
                return Ok(());
            }
        }
    }

    /// What must commit with a change of policies at `level`, if that changes where topics go.
    pub(super) async fn linking(
        &self,
        level: &Level,
        before: &Map<String, Value>,
        after: &Map<String, Value>,
    ) -> Result<Txn, BrokerError> {
        let others: Vec<_> = (clusters_in(after).filter(|&it| it != self.cluster_name)).collect();
        let is_new = !others.is_empty() && before.get(REPLICATION) != after.get(REPLICATION);
        let Some(name) = tenant_of(level).filter(|_| is_new) else {
            return Ok(Txn::new());
        };
        let tenant = self.read_tenant(&name).await?;
        let mut linking = tenant.unchanged().put(STAMP, record::mark());
        for cluster in others {
            let stored = self.read(key(cluster), Fields::decode).await?;
            Description::for_replication(cluster, stored.as_ref().map(|it| &it.record.values))?;
            if !tenant.record.allows(cluster) {
                return Err(BrokerError::Forbidden(format!(
                    "Cluster [{cluster}] is not in the list of allowed clusters for tenant [{name}]"
                )));
            }
            linking = linking.if_unchanged(key(cluster), stored.map(|it| it.revision));
        }
        Ok(linking)
    }

    /// The condition under which a tenant can do without the clusters that `after` leaves out.
    pub(super) async fn unlinking(
        &self,
        name: &TenantName,
        before: &Tenant,
        after: &Tenant,
    ) -> Result<Txn, BrokerError> {
        let allowed = before.allowed_clusters.iter().map(String::as_str);
        let dropped = allowed.filter(|&it| it != self.cluster_name && !after.allows(it));
        match Vec::from_iter(dropped) {
            dropped if dropped.is_empty() => Ok(Txn::new()),
            dropped => (self.unused(&dropped, Some(name)).await?).map_err(BrokerError::Conflict),
        }
    }

    /// The condition that no policy, of that tenant or of any, names one of the clusters; or else a
    /// sentence about one that does.
    async fn unused(
        &self,
        clusters: &[&str],
        tenant: Option<&TenantName>,
    ) -> Result<Result<Txn, String>, BrokerError> {
        let stamp = self.revision(STAMP).await?;
        let mut pages = self.metadata.pages(POLICIES_PREFIX, POLICIES_PER_PAGE);
        let mut pacer = Pacer::new();
        while let Some(page) = pages.try_next().await? {
            for (key, row) in page {
                let (place, set) = (
                    &key[POLICIES_PREFIX.len()..],
                    Fields::decode(&key, &row.value)?,
                );
                let owner = Level::parse(place).as_ref().and_then(tenant_of);
                if tenant.is_none_or(|tenant| owner.as_ref() == Some(tenant))
                    && let Some(used) = clusters_in(&set.values).find(|it| clusters.contains(it))
                {
                    let place = place.replacen('/', " ", 1);
                    return Ok(Err(format!(
                        "Cluster {used} is in the replication policy of {place}"
                    )));
                }
                pacer.pace().await;
            }
        }
        Ok(Ok(Txn::new().if_unchanged(STAMP, stamp)))
    }

    /// Every namespace, with what changes whenever a topic of it comes, goes or grows.
    pub async fn namespace_stamps(
        &self,
    ) -> Result<BTreeMap<NamespaceName, Option<Revision>>, BrokerError> {
        let mut stamps = BTreeMap::new();
        for name in self.names(NAMESPACES, "").await? {
            let name = NamespaceName::parse(&name)?;
            let stamp = self.stamp(&name).await?;
            stamps.insert(name, stamp);
        }
        Ok(stamps)
    }

    /// Each other cluster that should have one of the namespace's partitioned topics, with that
    /// topic and its count.
    pub async fn partitions_to_spread(
        &self,
        namespace: &NamespaceName,
    ) -> Result<Vec<(String, TopicName, u32)>, BrokerError> {
        let above = self.layers(&Level::Namespace(namespace.clone())).await?;
        let (inherited, mut wanted) = (above.clone().into_rules()?, Vec::new());
        for domain in Domain::BOTH {
            let any_has_own = self.any_topic_has_policies(namespace, domain).await?;
            if !any_has_own && inherited.replication_clusters.len() <= 1 {
                continue;
            }
            let is_spread = |it: &record::TopicRecord| {
                it.definition.partitions > 0 && !it.definition.is_kept_local && !it.deleting
            };
            for (topic, partitions) in self.list_where(namespace, &[domain], is_spread).await? {
                let level = Level::Topic(topic.clone());
                let clusters = match any_has_own {
                    true => {
                        let layers = above.clone().with(&level, self.layer(&level).await?);
                        layers.into_rules()?.replication_clusters
                    }
                    false => inherited.replication_clusters.clone(),
                };
                let others = clusters.into_iter().filter(|it| *it != self.cluster_name);
                wanted.extend(others.map(|cluster| (cluster, topic.clone(), partitions)));
            }
        }
        Ok(wanted)
    }

    pub async fn share(&self, name: &TopicName) -> Result<(), BrokerError> {
        loop {
            let mut topic = self.live_topic(name).await?;
            if !std::mem::take(&mut topic.record.definition.is_kept_local) {
                return Ok(());
            }
            let change = topic.replace(topic.record.encode());
            if self.commit(change.and(restamp(&name.namespace()))).await? {
                return Ok(());
            }
        }
    }
}

impl Tenant {
    fn allows(&self, cluster: &str) -> bool {
        self.allowed_clusters.iter().any(|it| it == cluster)
    }
}

fn clusters_in(policies: &Map<String, Value>) -> impl Iterator<Item = &str> {
    let names = policies.get(REPLICATION).and_then(Value::as_array);
    names.into_iter().flatten().filter_map(Value::as_str)
}

fn tenant_of(level: &Level) -> Option<TenantName> {
    successors(Some(level.clone()), Level::parent).find_map(|level| match level {
        Level::Tenant(name) => Some(name),
        _ => None,
    })
}

fn key(name: &str) -> String {
    format!("{CLUSTERS}{name}")
}
