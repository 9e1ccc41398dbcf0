//! Topics. One key per topic, plain or partitioned, so a name can never be both.

use std::collections::BTreeMap;

use futures::TryStreamExt;
use geminga_coord::Txn;
use geminga_shard::{Pacer, time};

use super::record::TopicRecord;
use super::{Catalog, Read, TopicDefinition, bounded, restamp};
use crate::config::PARTITIONS_MAX;
use crate::name::Domain;
use crate::policy::{Level, Rules};
use crate::transaction::{COORDINATORS, names_coordinators};
use crate::{BrokerError, NamespaceName, TopicName};

pub(super) const TOPICS: &str = "/topics/";
const LISTING_PAGE: usize = 512;
const BEING_DELETED: BrokerError = BrokerError::NotReady("The topic is being deleted");

impl Catalog {
    /// The topic's definition, even while it is being deleted. A partition exists once its topic
    /// has it, and counts as plain.
    pub async fn find(&self, name: &TopicName) -> Result<Option<TopicDefinition>, BrokerError> {
        Ok(self.read_topic(name).await?.map(|topic| TopicDefinition {
            partitions: partitions_of(name, &topic.record),
            ..topic.record.definition
        }))
    }

    /// Whether it exists, and is not being deleted.
    pub async fn is_live(&self, name: &TopicName) -> Result<bool, BrokerError> {
        Ok((self.read_topic(name).await?).is_some_and(|topic| !topic.record.deleting))
    }

    pub async fn create(
        &self,
        name: &TopicName,
        definition: &TopicDefinition,
    ) -> Result<(), BrokerError> {
        check_not_reserved(name)?;
        let what = format!("Topic {name}");
        if name.as_partition().is_some() {
            return Err(match self.read_topic(name).await? {
                Some(_) => BrokerError::Exists(what),
                None => BrokerError::NotAllowed(format!(
                    "{name} is a partition's name; create the partitioned topic"
                )),
            });
        }
        check_partitions(definition.partitions)?;
        let namespace = name.namespace();
        let record = TopicRecord {
            definition: TopicDefinition {
                created_ms: time::wall_ms(),
                ..definition.clone()
            },
            ..TopicRecord::default()
        };
        loop {
            let (creation, parent, room) = futures::join!(
                self.creating(key(name), record.encode(), what.clone()),
                self.open_namespace(&namespace),
                self.room_for(&namespace, definition.partitions.max(1)),
            );
            if self
                .commit(parent?.and(creation?).and(room?).and(restamp(&namespace)))
                .await?
            {
                return Ok(());
            }
        }
    }

    /// The partition count that a client should use, 0 meaning the topic itself. A missing plain
    /// topic is left for its first producer or consumer to create.
    pub async fn partitions(&self, name: &TopicName, may_create: bool) -> Result<u32, BrokerError> {
        if names_coordinators(name) {
            // The Java client would wait for ever if it were refused only by a coordinator.
            self.config.transactions.check_enabled()?;
            return Ok(name.as_partition().map_or(COORDINATORS, |_| 0));
        }
        loop {
            if let Some(topic) = self.read_topic(name).await? {
                return match topic.record.deleting && may_create {
                    true => Err(BEING_DELETED),
                    false => Ok(partitions_of(name, &topic.record)),
                };
            }
            match self.creatable(name, may_create).await? {
                0 => return Ok(0),
                partitions => self.create_if_absent(name, partitions).await?,
            }
        }
    }

    /// Makes sure that `name` is a topic that holds messages itself. Gives the condition that its
    /// record has not changed since, and so that it is not being deleted.
    pub async fn admit(&self, name: &TopicName, may_create: bool) -> Result<Txn, BrokerError> {
        check_not_reserved(name)?;
        let topic = loop {
            match self.read_topic(name).await? {
                Some(topic) => break topic,
                None => {
                    self.creatable(name, may_create).await?;
                    self.create_if_absent(name, 0).await?;
                }
            }
        };
        match partitions_of(name, &topic.record) {
            _ if topic.record.deleting => Err(BEING_DELETED),
            0 => Ok(topic.unchanged()),
            partitions => Err(BrokerError::NotAllowed(format!(
                "{name} is partitioned; use its {partitions} partitions"
            ))),
        }
    }

    /// The namespace's topics in name order, each with its partition count. Those that are being
    /// deleted are left out, unless `even_doomed`.
    pub async fn list(
        &self,
        namespace: &NamespaceName,
        domains: &[Domain],
        even_doomed: bool,
    ) -> Result<Vec<(TopicName, u32)>, BrokerError> {
        self.check_namespace(namespace).await?;
        let is_listed = |topic: &TopicRecord| even_doomed || !topic.deleting;
        self.list_where(namespace, domains, is_listed).await
    }

    pub(super) async fn list_where(
        &self,
        namespace: &NamespaceName,
        domains: &[Domain],
        is_listed: impl Fn(&TopicRecord) -> bool,
    ) -> Result<Vec<(TopicName, u32)>, BrokerError> {
        let (mut topics, mut pacer) = (Vec::new(), Pacer::new());
        for &domain in domains {
            let mut pages = self
                .metadata
                .pages(&prefix(domain, namespace), LISTING_PAGE);
            while let Some(page) = pages.try_next().await? {
                for (key, stored) in page {
                    let record = TopicRecord::decode(&key, &stored.value)?;
                    if is_listed(&record) {
                        let name = TopicName::parse(&key[TOPICS.len()..])?;
                        topics.push((name, record.definition.partitions));
                    }
                    pacer.pace().await;
                }
            }
        }
        Ok(topics)
    }

    /// A partition shares the properties of its topic.
    pub async fn edit_properties(
        &self,
        name: &TopicName,
        edit: impl Fn(&mut BTreeMap<String, String>),
    ) -> Result<(), BrokerError> {
        loop {
            let mut topic = self.live_topic(name).await?;
            edit(&mut topic.record.definition.properties);
            let value = bounded(topic.record.encode(), "A topic")?;
            if self.commit(topic.replace(value)).await? {
                return Ok(());
            }
        }
    }

    /// Lets a partitioned topic's partitions below `count` be loaded, and if `announce` also tells
    /// clients of them. Returns how many clients knew before.
    pub async fn grow(
        &self,
        name: &TopicName,
        count: u32,
        announce: bool,
    ) -> Result<u32, BrokerError> {
        check_partitions(count)?;
        let namespace = name.namespace();
        loop {
            let mut topic = self.live_topic(name).await?;
            let known = partitions_of(name, &topic.record);
            if known == 0 {
                return Err(BrokerError::Conflict(format!(
                    "{name} is not a partitioned topic"
                )));
            }
            if count <= known {
                return Ok(known);
            }
            let room = self.room_for(&namespace, count - known).await?;
            topic.record.prepared_partitions = topic.record.prepared_partitions.max(count);
            if announce {
                topic.record.definition.partitions = count;
            }
            let growth = topic.replace(topic.record.encode());
            if self
                .commit(growth.and(room).and(restamp(&namespace)))
                .await?
            {
                return Ok(known);
            }
        }
    }

    /// The condition under which so many more topics or partitions keep to the namespace's limit.
    async fn room_for(&self, namespace: &NamespaceName, more: u32) -> Result<Txn, BrokerError> {
        let Some(most) = self.namespace_rules(namespace).await?.topics_max else {
            return Ok(Txn::new());
        };
        let same = self.same_children(namespace).await?;
        let topics = self.list(namespace, &Domain::BOTH, false).await?;
        let count: u64 = topics
            .iter()
            .map(|&(_, count)| u64::from(count.max(1)))
            .sum();
        if count + u64::from(more) > most {
            return Err(BrokerError::NotAllowed(format!(
                "Namespace {namespace} may have at most {most} topics, counting each partition"
            )));
        }
        Ok(same)
    }

    async fn namespace_rules(&self, namespace: &NamespaceName) -> Result<Rules, BrokerError> {
        self.layers(&Level::Namespace(namespace.clone()))
            .await?
            .into_rules()
    }

    /// The partitions that auto-creation would give a missing topic, if it may be created.
    async fn creatable(&self, name: &TopicName, may_create: bool) -> Result<u32, BrokerError> {
        let namespace = name.namespace();
        let partitions = match self.read_namespace(&namespace).await?.record.deleting {
            false if may_create && name.as_partition().is_none() => {
                self.namespace_rules(&namespace).await?.auto_create_topics
            }
            _ => None,
        };
        partitions.ok_or_else(|| BrokerError::NoTopic(name.to_string()))
    }

    async fn create_if_absent(&self, name: &TopicName, partitions: u32) -> Result<(), BrokerError> {
        let definition = TopicDefinition {
            partitions,
            ..TopicDefinition::default()
        };
        match self.create(name, &definition).await {
            Err(BrokerError::Exists(_)) => Ok(()),
            created => created,
        }
    }

    /// The record of the topic, or of the topic that has this partition.
    pub(super) async fn read_topic(
        &self,
        name: &TopicName,
    ) -> Result<Option<Read<TopicRecord>>, BrokerError> {
        let Some((whole, index)) = name.as_partition() else {
            return self.read(key(name), TopicRecord::decode).await;
        };
        let topic = self.read(key(&whole), TopicRecord::decode).await?;
        Ok(topic.filter(|topic| index < topic.record.extent()))
    }

    pub(super) async fn live_topic(
        &self,
        name: &TopicName,
    ) -> Result<Read<TopicRecord>, BrokerError> {
        (self
            .read_topic(name)
            .await?
            .filter(|topic| !topic.record.deleting))
        .ok_or_else(|| BrokerError::NoTopic(name.to_string()))
    }
}

fn partitions_of(name: &TopicName, record: &TopicRecord) -> u32 {
    match name.as_partition() {
        Some(_) => 0,
        None => record.definition.partitions,
    }
}

fn check_not_reserved(name: &TopicName) -> Result<(), BrokerError> {
    if names_coordinators(name) {
        let reason = format!("{name} stands for transaction coordinators, and holds no messages");
        return Err(BrokerError::NotAllowed(reason));
    }
    Ok(())
}

fn check_partitions(count: u32) -> Result<(), BrokerError> {
    if count > PARTITIONS_MAX {
        let reason = format!("A topic has at most {PARTITIONS_MAX} partitions");
        return Err(BrokerError::NotAllowed(reason));
    }
    Ok(())
}

pub(super) fn prefix(domain: Domain, namespace: &NamespaceName) -> String {
    format!("{TOPICS}{}", domain.path_prefix(namespace))
}

fn key(name: &TopicName) -> String {
    format!("{TOPICS}{}", name.path())
}
