//! Keeps the rules of loaded topics in step with the stored policies.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use futures::lock::Mutex;
use geminga_shard::Pacer;

use super::revocation::Admins;
use super::{Topic, Topics};
use crate::policy::{Layers, Level, Rules};
use crate::{BrokerError, TopicName};

#[derive(Default)]
pub(super) struct Following {
    changes: Cell<u64>,
    /// The topics that are reading their first rules, and whether a change has passed them by.
    loading: RefCell<BTreeMap<TopicName, bool>>,
    reapplying: Mutex<()>,
}

impl Topics {
    /// It rises whenever any policy or setting changes.
    pub fn policy_changes(&self) -> u64 {
        self.policies.changes.get()
    }

    /// A change that is announced meanwhile cannot reach a topic that is still loading.
    pub(super) async fn apply_current_policies(&self, topic: &Topic) -> Result<(), BrokerError> {
        let (loading, level) = (&self.policies.loading, Level::Topic(topic.name.clone()));
        loop {
            loading.borrow_mut().insert(topic.name.clone(), false);
            let rules = async { self.rules_of(self.catalog.layers(&level).await?).await }.await;
            if loading.borrow_mut().remove(&topic.name) == Some(false) {
                topic.apply(rules?);
                return Ok(());
            }
        }
    }

    /// Rules that a topic of this shard can follow without waiting for anything more.
    async fn rules_of(&self, layers: Layers) -> Result<Rules, BrokerError> {
        let rules = layers.into_rules()?;
        if let Some(group) = &rules.resource_group {
            Box::pin(self.shared.groups.meet(group)).await?;
        }
        Ok(rules)
    }

    /// Has the loaded topics under `level` follow what is set there now, at the cost of one read.
    pub async fn reapply_policies(&self, level: &Level) -> Result<(), BrokerError> {
        self.policies.changes.update(|count| count + 1);
        for (name, passed_by) in self.policies.loading.borrow_mut().iter_mut() {
            *passed_by |= level.covers(name);
        }
        // In turn, or an older reading could be applied over a newer one.
        let _turn = self.policies.reapplying.lock().await;
        let mut topics = match level {
            Level::Topic(name) => self.loaded_from(name),
            _ => self.loaded(),
        };
        topics.retain(|topic| level.covers(&topic.name));
        if topics.is_empty() {
            return Ok(());
        }
        let set = self.catalog.layer(level).await?;
        let (mut admins, mut pacer) = (Admins::new(), Pacer::new());
        for topic in topics {
            if let Some(layers) = topic.rules().layers.clone() {
                topic.apply(self.rules_of(layers.with(level, set.clone())).await?);
            }
            self.evict_ungranted(&topic, &mut admins).await?;
            pacer.pace().await;
        }
        Ok(())
    }
}
