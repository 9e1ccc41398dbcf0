//! Storing policies: one key for each tenant, namespace or topic that has had any.
//!
//! A key stays until its owner goes, even if it is empty. Otherwise a broker that had read it could
//! miss both its coming and its going, and keep the policy for ever.

use std::iter::successors;
use std::sync::Arc;

use futures::future::try_join_all;
use geminga_coord::Txn;
use serde_json::{Map, Value};

use super::{Catalog, Fields, bounded};
use crate::policy::{Layers, Level, Rules};
use crate::{BrokerError, Domain, NamespaceName, TopicName};

pub(crate) const POLICIES_PREFIX: &str = "/policies/";

impl Catalog {
    /// Topic over namespace over tenant over broker. The topic need not exist, but its namespace must.
    pub async fn rules(&self, name: &TopicName) -> Result<Rules, BrokerError> {
        self.check_namespace(&name.namespace()).await?;
        self.layers(&Level::Topic(name.clone())).await?.into_rules()
    }

    /// The rules of every topic in the namespace and domain of `name`, unless one has its own.
    pub async fn common_rules(&self, name: &TopicName) -> Result<Option<Rules>, BrokerError> {
        let namespace = name.namespace();
        if self
            .any_topic_has_policies(&namespace, name.domain())
            .await?
        {
            return Ok(None);
        }
        let layers = self.layers(&Level::Namespace(namespace)).await?;
        layers.into_rules().map(Some)
    }

    pub(super) async fn any_topic_has_policies(
        &self,
        namespace: &NamespaceName,
        domain: Domain,
    ) -> Result<bool, BrokerError> {
        let paths = domain.path_prefix(namespace);
        self.has_any(&format!("{POLICIES_PREFIX}topic/{paths}"))
            .await
    }

    pub async fn layers(&self, level: &Level) -> Result<Layers, BrokerError> {
        let levels: Vec<_> = successors(Some(level.clone()), Level::parent).collect();
        let sets = try_join_all(levels.iter().map(|level| self.layer(level))).await?;
        let none = Layers::new(self.config.clone());
        Ok((levels.iter().zip(sets)).fold(none, |layers, (level, set)| layers.with(level, set)))
    }

    pub async fn layer(&self, level: &Level) -> Result<Option<Arc<Fields>>, BrokerError> {
        let key = key(level);
        let stored = self.metadata.get(&key).await?;
        let mut shared = self.shared_policies.borrow_mut();
        let Some(stored) = stored else {
            shared.remove(&key);
            return Ok(None);
        };
        if let Some((_, set)) = shared
            .get(&key)
            .filter(|(revision, _)| *revision == stored.revision)
        {
            return Ok(Some(set.clone()));
        }
        let set = Arc::new(Fields::decode(&key, &stored.value)?);
        if !matches!(level, Level::Topic(_)) {
            shared.insert(key, (stored.revision, set.clone()));
        }
        Ok(Some(set))
    }

    /// What is set at the level, which must exist.
    pub async fn policies(&self, level: &Level) -> Result<Map<String, Value>, BrokerError> {
        let _ = self.still_there(level).await?;
        Ok(self
            .layer(level)
            .await?
            .map(|set| set.values.clone())
            .unwrap_or_default())
    }

    pub async fn edit_policies(
        &self,
        level: &Level,
        edit: impl Fn(&mut Map<String, Value>) -> Result<(), BrokerError>,
    ) -> Result<(), BrokerError> {
        loop {
            let owner = self.still_there(level).await?;
            let stored = self.read(key(level), Fields::decode).await?;
            let unchanged =
                Txn::new().if_unchanged(key(level), stored.as_ref().map(|stored| stored.revision));
            let before = stored
                .map(|stored| stored.record.values)
                .unwrap_or_default();
            let mut after = before.clone();
            edit(&mut after)?;
            if after == before {
                return Ok(());
            }
            let value = bounded(Fields::encode(&after), "Policies")?;
            let joining = self.joining(&before, &after).await?;
            let linking = self.linking(level, &before, &after).await?;
            let change = unchanged.put(key(level), value).and(owner).and(joining);
            if self.commit(change.and(linking)).await? {
                return Ok(());
            }
        }
    }

    /// A write that leaves the level's policies as they are.
    pub(super) async fn rewriting_policies(&self, level: &Level) -> Result<Txn, BrokerError> {
        let stored = self.metadata.get(&key(level)).await?;
        let unchanged =
            Txn::new().if_unchanged(key(level), stored.as_ref().map(|stored| stored.revision));
        let value = stored.map_or_else(|| Fields::encode(&Map::new()), |stored| stored.value);
        Ok(unchanged.put(key(level), value))
    }

    /// The condition that the level's owner exists.
    async fn still_there(&self, level: &Level) -> Result<Txn, BrokerError> {
        Ok(match level {
            Level::Brokers => Txn::new(),
            Level::Tenant(name) => self.read_tenant(name).await?.unchanged(),
            Level::Namespace(name) => {
                self.read_tenant(&name.tenant()).await?;
                self.read_namespace(name).await?.unchanged()
            }
            Level::Topic(name) => self.live_topic(name).await?.unchanged(),
        })
    }
}

pub(super) fn key(level: &Level) -> String {
    format!("{POLICIES_PREFIX}{level}")
}
