//! Reading and changing policies and settings, from any thread.

use std::sync::Arc;

use futures::future::join_all;
use geminga_shard::ShardId;
use geminga_shard::lane::Lane;
use serde_json::{Map, Value, json};

use super::setter::SET_BY_ADMINS;
use super::table::{BACKLOG_QUOTA, RETENTION};
use super::{Change, Layers, Level, Limits, Policy, Setter, Unset, dynamic, offload};
use crate::broker::Broker;
use crate::catalog::Fields;
use crate::quota::RESOURCE_GROUP;
use crate::{BrokerError, BrokerHandle, Config};

impl Limits {
    pub fn of(broker: &Broker) -> Self {
        Self {
            bookies: broker.topics.shared.logs.bookie_count(),
            cluster_name: broker.handle.identity().cluster_name.clone(),
            message_bytes_max: broker.config().max_message_bytes.as_u64(),
            authorizes: broker.topics.shared.authorizes,
        }
    }
}

/// The reasons begin as Pulsar's do. The brokers' own retention does not count there either.
fn check_retention(changed: &Policy, layers: Layers) -> Result<(), BrokerError> {
    let reason = match changed.name {
        BACKLOG_QUOTA => "Backlog Quota exceeds configured retention quota; raise that first",
        RETENTION => "Retention Quota must exceed configured backlog quota; lower that first",
        _ => return Ok(()),
    };
    let has_retention = layers.values(RETENTION).next().is_some();
    match has_retention && layers.into_rules()?.backlog_outgrows_retention() {
        true => Err(BrokerError::NotAllowed(reason.into())),
        false => Ok(()),
    }
}

impl BrokerHandle {
    /// What is set at the level or, if `applied`, what is in force there.
    pub async fn policy(
        &self,
        level: Level,
        policy: &'static Policy,
        applied: bool,
    ) -> Result<Option<Value>, BrokerError> {
        self.call(ShardId(0), async move |broker| {
            let catalog = &broker.topics.catalog;
            let set = offload::aligned(catalog.policies(&level).await?).remove(policy.name);
            if set.is_some() && !(applied && policy.is_limit) {
                return Ok(set);
            }
            let unset = match level {
                Level::Topic(_) if !applied => policy.unset_on_topic,
                _ => policy.unset,
            };
            if (applied || matches!(unset, Unset::Applied | Unset::OwnCluster))
                && let Some(value) = catalog.layers(&level).await?.applied(policy)
            {
                return Ok(Some(value));
            }
            Ok(match unset {
                Unset::Nothing | Unset::Applied => None,
                Unset::Json(text) => serde_json::from_str(text).ok(),
                Unset::OwnCluster => Some(json!([broker.handle.identity().cluster_name])),
            })
        })
        .await
    }

    /// By name, all that is set at the level or, if `applied`, all that is in force there.
    pub async fn policies(
        &self,
        level: Level,
        applied: bool,
    ) -> Result<Map<String, Value>, BrokerError> {
        self.in_catalog(async move |catalog| {
            let mut set = catalog.policies(&level).await?;
            if !applied {
                set.remove(SET_BY_ADMINS);
                return Ok(set);
            }
            let layers = catalog.layers(&level).await?;
            let in_force = |policy: &Policy| Some((policy.name.into(), layers.applied(policy)?));
            Ok(super::POLICIES.iter().filter_map(in_force).collect())
        })
        .await
    }

    /// All that is set at the level, and the resource group that it is in, as the fields of
    /// Pulsar's `Policies`.
    pub async fn policy_fields(&self, level: Level) -> Result<Map<String, Value>, BrokerError> {
        let cluster_name = self.identity().cluster_name.clone();
        self.in_catalog(async move |catalog| {
            let (mut set, layers) = (
                catalog.policies(&level).await?,
                catalog.layers(&level).await?,
            );
            let group = layers.values(RESOURCE_GROUP).last();
            set.extend(group.map(|group| (RESOURCE_GROUP.into(), group.clone())));
            Ok(super::to_fields(&offload::aligned(set), &cluster_name))
        })
        .await
    }

    /// Sets the policy that [`Policy::named`] finds.
    pub async fn set_policy(
        &self,
        level: Level,
        name: &str,
        value: Value,
    ) -> Result<(), BrokerError> {
        let policy = Policy::named(name)
            .ok_or_else(|| BrokerError::Missing(format!("No policy is called {name:?}")))?;
        self.change_policy(level, policy, Change::Set(value)).await
    }

    /// As a superuser.
    pub async fn change_policy(
        &self,
        level: Level,
        policy: &'static Policy,
        change: Change,
    ) -> Result<(), BrokerError> {
        (self.change_policy_as(Setter::Superuser, level, policy, change)).await
    }

    /// This broker's topics follow the change once this has returned.
    pub async fn change_policy_as(
        &self,
        setter: Setter,
        level: Level,
        policy: &'static Policy,
        change: Change,
    ) -> Result<(), BrokerError> {
        if level == Level::Brokers
            || matches!(level, Level::Topic(_)) && policy.topic_route.is_none()
        {
            let reason = format!("The {} policy cannot be set at that level", policy.name);
            return Err(BrokerError::Inapplicable(reason));
        }
        self.edit_level(level.clone(), move |policies, limits, above| {
            let with = |policies: &Map<String, Value>| {
                let values = policies.clone();
                above
                    .clone()
                    .with(&level, Some(Arc::new(Fields { values })))
            };
            if setter == Setter::TenantAdmin && with(policies).binds_admins(policy, level.depth()) {
                return Err(BrokerError::Forbidden(format!(
                    "A superuser has set the {} policy here or above",
                    policy.name
                )));
            }
            // Or a superuser's change to one entry would put the admins' other entries back in force.
            if Setter::of(policy, policies) == Some(Setter::TenantAdmin)
                && above.binds_admins(policy, level.depth() - 1)
            {
                policies.remove(policy.name);
            }
            policy.change(policies, &change, limits)?;
            offload::settle(policy, policies, setter)?;
            setter.sign(policy, policies);
            match change {
                Change::Set(_) | Change::AddEntries(_) => check_retention(policy, with(policies)),
                _ => Ok(()),
            }
        })
        .await
    }

    /// Changes a setting of every broker, for good. `None` goes back to what each started with.
    pub async fn change_setting(
        &self,
        name: String,
        text: Option<String>,
    ) -> Result<(), BrokerError> {
        dynamic::check(&name, text.as_deref())?;
        self.edit_level(Level::Brokers, move |settings, _, _| {
            dynamic::record(settings, &name, text.as_deref());
            Ok(())
        })
        .await
    }

    pub async fn changed_settings(&self) -> Result<Map<String, Value>, BrokerError> {
        self.in_catalog(async |catalog| catalog.policies(&Level::Brokers).await)
            .await
    }

    /// This broker's settings, with those changes.
    pub async fn settings(&self) -> Result<Arc<Config>, BrokerError> {
        self.in_catalog(async |catalog| Ok(catalog.layers(&Level::Brokers).await?.config()))
            .await
    }

    async fn edit_level(
        &self,
        level: Level,
        edit: impl Fn(&mut Map<String, Value>, &Limits, &Layers) -> Result<(), BrokerError>
        + Send
        + 'static,
    ) -> Result<(), BrokerError> {
        if let Level::Topic(name) = &level
            && let Some((whole, _)) = name.as_partition()
        {
            let reason =
                format!("A partition has the policies of its topic; change those of {whole}");
            return Err(BrokerError::NotAllowed(reason));
        }
        // On a shard, so that a caller who gives up cannot leave a stored change unapplied.
        self.call(ShardId(0), async move |broker| {
            let limits = Limits::of(&broker);
            let catalog = &broker.topics.catalog;
            let above = (catalog.layers(&level.parent().unwrap_or(Level::Brokers))).await?;
            let stored = catalog
                .edit_policies(&level, |policies| edit(policies, &limits, &above))
                .await;
            // Even after an error, since the change may have been stored.
            let applied = broker.handle.reapply_policies(&level).await;
            stored.and(applied)
        })
        .await
    }

    pub(crate) async fn reapply_policies(&self, level: &Level) -> Result<(), BrokerError> {
        let reapply = |shard| {
            let level = level.clone();
            self.call(shard, async move |broker| {
                Lane::common().enter();
                broker.topics.reapply_policies(&level).await
            })
        };
        join_all(self.shards().map(reapply))
            .await
            .into_iter()
            .collect()
    }
}
