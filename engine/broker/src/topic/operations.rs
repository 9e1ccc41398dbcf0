//! What the admin API asks of a topic as a whole. Unless it says otherwise, a call is about a plain
//! topic or one partition that this broker owns.

use std::rc::Rc;

use super::Topic;
use crate::broker::Broker;
use crate::{BrokerError, BrokerHandle, EntryRef, InternalStats, TopicName, TopicStats};

impl BrokerHandle {
    pub async fn topic_stats(&self, name: TopicName) -> Result<TopicStats, BrokerError> {
        self.on_shard_of(name, async |broker, name| {
            let catalog = &broker.topics.catalog;
            let mut stats = match broker.topics.load_existing(name).await? {
                Some(topic) => topic.stats().await?,
                None => TopicStats::unused(catalog.rules(name).await?.deduplication),
            };
            stats.topic_creation_time_stamp = catalog
                .find(name)
                .await?
                .map_or(0, |topic| topic.created_ms);
            Ok(stats)
        })
        .await
    }

    pub async fn internal_stats(&self, name: TopicName) -> Result<InternalStats, BrokerError> {
        self.on_loaded(name, async |topic| Ok(topic.internal_stats()))
            .await
    }

    pub async fn last_entry(&self, name: TopicName) -> Result<EntryRef, BrokerError> {
        self.on_loaded(name, async |topic| Ok(topic.last_entry().await?))
            .await
    }

    /// Returns the topic's last entry.
    pub async fn terminate_topic(&self, name: TopicName) -> Result<EntryRef, BrokerError> {
        self.on_loaded(name, async |topic| {
            topic.terminate().await?;
            Ok(EntryRef::of(&topic.final_message_id().await?))
        })
        .await
    }

    pub async fn unload_topic(&self, name: TopicName) -> Result<(), BrokerError> {
        self.on_shard_of(name, async |broker, name| {
            drop(broker.topics.catalog.admit(name, false).await?);
            broker.topics.unload_one(name).await;
            Ok(())
        })
        .await
    }

    /// A partition is emptied, and stays part of its topic. With `force`, clients are sent away.
    pub async fn delete_topic(&self, name: TopicName, force: bool) -> Result<(), BrokerError> {
        let check = move |topic: Option<&Topic>| check_unused(topic.filter(|_| !force));
        self.on_shard_of(name, async move |broker, name| {
            if !force {
                load_if_replicated(broker, name).await?;
            }
            broker.delete_topic(name, check).await
        })
        .await
    }

    /// Fails if the topic has producers or consumers.
    pub async fn check_unused(&self, name: TopicName) -> Result<(), BrokerError> {
        self.on_shard_of(name, async |broker, name| {
            load_if_replicated(broker, name).await?;
            check_unused(broker.topics.get(name).as_deref())
        })
        .await
    }

    /// On any broker: the partition count of a topic, even of one that is being deleted.
    pub async fn partitions_to_delete(&self, name: TopicName) -> Result<u32, BrokerError> {
        self.on_shard_of(name, async |broker, name| match name.as_partition() {
            Some(_) => Ok(0),
            None => Ok(broker.topics.catalog.dooming(name).await?.0.partitions),
        })
        .await
    }

    /// On any broker: marks a partitioned topic, whose deletion then goes on whatever happens, and
    /// returns its partition count. To hasten it, erase each partition and then finish.
    pub async fn begin_deletion(&self, name: TopicName) -> Result<u32, BrokerError> {
        self.on_shard_of(name, async |broker, name| {
            let (definition, marking) = broker.topics.catalog.dooming(name).await?;
            broker.topics.commit(marking).await?;
            Ok(definition.partitions)
        })
        .await
    }

    /// Does nothing unless its topic is marked.
    pub async fn erase_partition(&self, name: TopicName) -> Result<(), BrokerError> {
        self.on_shard_of(name, async |broker, name| broker.erase_doomed(name).await)
            .await
    }

    /// On any broker.
    pub async fn finish_deletion(&self, name: TopicName) -> Result<(), BrokerError> {
        self.on_shard_of(name, async |broker, name| {
            broker.finish_deletion(name).await
        })
        .await
    }

    pub(crate) async fn on_shard_of<T: Send + 'static>(
        &self,
        name: TopicName,
        work: impl AsyncFnOnce(&Broker, &TopicName) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.call(self.owner(&name), async move |broker| {
            work(&broker, &name).await
        })
        .await
    }

    /// `work` is given `None` for a topic that has never been used.
    pub(crate) async fn on_existing<T: Send + 'static>(
        &self,
        name: TopicName,
        work: impl AsyncFnOnce(Option<Rc<Topic>>) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.on_shard_of(name, async |broker, name| {
            work(broker.topics.load_existing(name).await?).await
        })
        .await
    }

    pub(crate) async fn on_loaded<T: Send + 'static>(
        &self,
        name: TopicName,
        work: impl AsyncFnOnce(Rc<Topic>) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.on_shard_of(name, async |broker, name| {
            work(broker.topics.load_current(name, false).await?).await
        })
        .await
    }
}

/// Only a loaded topic can tell what another cluster has yet to get.
async fn load_if_replicated(broker: &Broker, name: &TopicName) -> Result<(), BrokerError> {
    let topics = &broker.topics;
    let loading = async {
        let rules = topics.catalog.rules(name).await?;
        if topics.shared.remotes.named_in(&rules).next().is_some() {
            topics.load_existing(name).await?;
        }
        Ok::<_, BrokerError>(())
    };
    match loading.await {
        Err(error @ (BrokerError::Metadata(_) | BrokerError::Storage(_))) => Err(error),
        // It is missing, elsewhere or being deleted, which the deletion will find too.
        _ => Ok(()),
    }
}

fn check_unused(topic: Option<&Topic>) -> Result<(), BrokerError> {
    match topic {
        Some(topic) if topic.is_in_use() => Err(BrokerError::NotAllowed(format!(
            "{} has producers or consumers; close them, or force it",
            topic.name
        ))),
        Some(topic) if topic.has_replication_backlog() => Err(BrokerError::NotAllowed(format!(
            "{} has messages that another cluster has yet to get; wait, or force it",
            topic.name
        ))),
        _ => Ok(()),
    }
}
