//! What the admin API asks of the registry, and what deleting topics and namespaces does to it.
//! A topic need not exist to have schemas.

use geminga_coord::Txn;
use geminga_shard::ShardId;

use super::history::Subject;
use super::{Candidate, Schema, SchemaVersion, StoredSchema};
use crate::broker::Broker;
use crate::policy::{Compatibility, Rules};
use crate::{BrokerError, BrokerHandle, Domain, NamespaceName, TopicName};

impl BrokerHandle {
    /// `None` asks for the latest version.
    pub async fn schema(
        &self,
        topic: TopicName,
        version: Option<SchemaVersion>,
    ) -> Result<StoredSchema, BrokerError> {
        self.in_registry(topic, async move |broker, subject, _| {
            broker.schemas.get(subject, version).await
        })
        .await
    }

    /// Oldest first.
    pub async fn schemas(&self, topic: TopicName) -> Result<Vec<StoredSchema>, BrokerError> {
        self.in_registry(topic, async |broker, subject, _| {
            let history = broker.schemas.history(subject).await?;
            let mut all = Vec::new();
            for (version, _) in history.versions() {
                all.push(history.load(version).await?);
            }
            Ok(all)
        })
        .await
    }

    /// The numbers alone, oldest first.
    pub async fn schema_versions(
        &self,
        topic: TopicName,
    ) -> Result<Vec<SchemaVersion>, BrokerError> {
        self.in_registry(topic, async |broker, subject, _| {
            let history = broker.schemas.history(subject).await?;
            Ok(history.versions().map(|(version, _)| version).collect())
        })
        .await
    }

    pub async fn find_schema(
        &self,
        topic: TopicName,
        schema: Schema,
    ) -> Result<Option<SchemaVersion>, BrokerError> {
        let candidate = Candidate::new(schema)?;
        self.in_registry(topic, async move |broker, subject, _| {
            broker.schemas.find(subject, &candidate).await
        })
        .await
    }

    /// Adds a version even where clients may not.
    pub async fn upload_schema(
        &self,
        topic: TopicName,
        schema: Schema,
    ) -> Result<SchemaVersion, BrokerError> {
        let candidate = Candidate::new(schema)?;
        self.in_registry(topic, async move |broker, subject, topic| {
            let rules = Rules {
                schema_auto_update: true,
                ..broker.topics.catalog.rules(topic).await?
            };
            let no_conditions = async || Ok(Txn::new());
            broker
                .schemas
                .register(subject, &candidate, &rules, no_conditions)
                .await
        })
        .await
    }

    /// Succeeds, with the topic's strategy, if that allows the schema.
    pub async fn test_schema(
        &self,
        topic: TopicName,
        schema: Schema,
    ) -> Result<Compatibility, BrokerError> {
        let candidate = Candidate::new(schema)?;
        self.in_registry(topic, async move |broker, subject, topic| {
            let strategy = broker
                .topics
                .catalog
                .rules(topic)
                .await?
                .schema_compatibility;
            broker.schemas.test(subject, &candidate, strategy).await?;
            Ok(strategy)
        })
        .await
    }

    /// Deletes all versions, and returns the number that the deletion took. With `force` the numbers
    /// start again, but only if there is no topic whose messages may carry the old ones.
    pub async fn delete_schemas(
        &self,
        topic: TopicName,
        force: bool,
    ) -> Result<Option<SchemaVersion>, BrokerError> {
        self.in_registry(topic, async move |broker, subject, _| {
            let Some(history) = broker.schemas.clear(subject, &Txn::new()).await? else {
                return Err(BrokerError::NotReady("The topic's schemas keep changing"));
            };
            let deletion = history.last_deletion();
            // A topic created after this look gets a version only by changing the history.
            if force && !exists(broker, subject).await? {
                history.forget(&Txn::new()).await?;
            }
            Ok(deletion)
        })
        .await
    }

    /// For a namespace that has no topics left: removes what was uploaded for topics that never came.
    pub async fn delete_namespace_schemas(
        &self,
        namespace: NamespaceName,
    ) -> Result<(), BrokerError> {
        self.call(ShardId(0), async move |broker| {
            loop {
                let subjects = Subject::some_in(&broker.schemas.metadata, &namespace).await?;
                if subjects.is_empty() {
                    return Ok(());
                }
                for subject in subjects {
                    remove(&broker, &subject, &Txn::new()).await?;
                }
            }
        })
        .await
    }

    async fn in_registry<T: Send + 'static>(
        &self,
        topic: TopicName,
        work: impl AsyncFnOnce(&Broker, &Subject, &TopicName) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.call(self.owner(&topic), async move |broker| {
            broker
                .topics
                .catalog
                .check_namespace(&topic.namespace())
                .await?;
            work(&broker, &Subject::of(&topic), &topic).await
        })
        .await
    }
}

/// Forgets every version of a topic that is being deleted, for as long as the conditions of `licence`
/// hold. It may be repeated.
pub(crate) async fn delete_all(
    broker: &Broker,
    topic: &TopicName,
    licence: &Txn,
) -> Result<(), BrokerError> {
    let subject = Subject::of(topic);
    let namesake = subject.topic_in(match topic.domain() {
        Domain::Persistent => Domain::NonPersistent,
        Domain::NonPersistent => Domain::Persistent,
    })?;
    // One that is being deleted too would in turn leave the history to this one.
    if broker.topics.catalog.is_live(&namesake).await? {
        return Ok(());
    }
    remove(broker, &subject, licence).await
}

async fn remove(broker: &Broker, subject: &Subject, conditions: &Txn) -> Result<(), BrokerError> {
    match broker.schemas.clear(subject, conditions).await? {
        Some(history) => history.forget(conditions).await,
        None => Ok(()),
    }
}

async fn exists(broker: &Broker, subject: &Subject) -> Result<bool, BrokerError> {
    for domain in Domain::BOTH {
        if (broker
            .topics
            .catalog
            .find(&subject.topic_in(domain)?)
            .await?)
            .is_some()
        {
            return Ok(true);
        }
    }
    Ok(false)
}
