//! What the admin API does with the subscriptions of a plain topic, or one partition, that this
//! broker owns.

use std::rc::Rc;

use geminga_log::{LogError, Offset};
use geminga_shard::time;

use super::{Start, SubscriptionSpec};
use crate::subscription::{
    Change, MessageId, Peek, Point, Properties, Replicated, StoredMessage, Subscription, Target,
};
use crate::topic::Topic;
use crate::{BrokerError, BrokerHandle, TopicName};

pub(super) fn no_subscription(name: &str) -> BrokerError {
    BrokerError::Missing(format!("Subscription {name} does not exist"))
}

impl BrokerHandle {
    /// In name order, with those of readers.
    pub async fn subscriptions(&self, topic: TopicName) -> Result<Vec<String>, BrokerError> {
        self.on_existing(topic, async move |topic| {
            let subscriptions = topic.iter().flat_map(|topic| topic.subscription_list());
            Ok(subscriptions.map(|it| it.name.to_string()).collect())
        })
        .await
    }

    pub async fn subscription_properties(
        &self,
        topic: TopicName,
        name: String,
    ) -> Result<Properties, BrokerError> {
        self.look_at_subscription(topic, name, Subscription::properties)
            .await
    }

    pub async fn is_subscription_replicated(
        &self,
        topic: TopicName,
        name: String,
    ) -> Result<bool, BrokerError> {
        self.look_at_subscription(topic, name, Subscription::is_replicated)
            .await
    }

    /// The change is durable once this has returned.
    pub async fn change_subscription(
        &self,
        topic: TopicName,
        name: String,
        change: Change,
    ) -> Result<(), BrokerError> {
        self.call(self.owner(&topic), async move |broker| {
            let topic = match change {
                Change::Create { .. } => Some(broker.topics.load_current(&topic, true).await?),
                _ => broker.topics.load_existing(&topic).await?,
            };
            let topic = topic.ok_or_else(|| no_subscription(&name))?;
            topic.change_subscription(&name, change).await
        })
        .await
    }

    pub async fn peek(&self, topic: TopicName, peek: Peek) -> Result<StoredMessage, BrokerError> {
        self.with_messages(topic, async |topic| topic.peek(peek).await)
            .await
    }

    /// Of the first message published at or after a time, or else the id after the last one.
    pub async fn message_id_at(
        &self,
        topic: TopicName,
        time_ms: u64,
    ) -> Result<(MessageId, Option<u32>), BrokerError> {
        self.with_messages(topic, async move |topic| {
            let offset = Target::Time(time_ms).locate(&topic).await?.offset;
            let id = MessageId::at(&topic, offset).ok_or_else(Peek::not_found)?;
            Ok((id, topic.partition))
        })
        .await
    }

    /// The payload bytes from that entry to the end.
    pub async fn backlog_bytes(&self, topic: TopicName, id: MessageId) -> Result<u64, BrokerError> {
        self.with_messages(topic, async move |topic| {
            Ok(topic.log.bytes_from(id.offset_in(&topic)).await?)
        })
        .await
    }

    async fn look_at_subscription<T: Send + 'static>(
        &self,
        topic: TopicName,
        name: String,
        look: fn(&Subscription) -> T,
    ) -> Result<T, BrokerError> {
        self.on_existing(topic, async move |topic| {
            let topic = topic.ok_or_else(|| no_subscription(&name))?;
            Ok(look(&*topic.subscription(&name)?))
        })
        .await
    }

    async fn with_messages<T: Send + 'static>(
        &self,
        topic: TopicName,
        work: impl AsyncFnOnce(Rc<Topic>) -> Result<T, BrokerError> + Send + 'static,
    ) -> Result<T, BrokerError> {
        self.on_loaded(topic, async move |topic| {
            topic.check_persistent()?;
            work(topic).await
        })
        .await
    }
}

impl Topic {
    async fn change_subscription(
        self: &Rc<Self>,
        name: &str,
        change: Change,
    ) -> Result<(), BrokerError> {
        if !matches!(change, Change::Delete { .. } | Change::SetProperties(_)) {
            self.check_persistent()?;
        }
        // Before the lock, which producers need too: a search may wait for an object store.
        let point = self.point_of(&change).await?;
        let _changes = self.changes.lock().await;
        self.check_open()?;
        let found = match change {
            Change::Skip(_)
            | Change::SkipAll
            | Change::ExpireOlder { .. }
            | Change::ExpireThrough(_) => self.backlog_holder(name),
            _ => self.subscription(name),
        };
        match change {
            Change::Create { .. } if found.is_ok() => {
                Err(BrokerError::Exists(format!("Subscription {name}")))
            }
            Change::Create {
                properties,
                replicated,
                ..
            } => {
                super::check_name(name)?;
                let replicated = Replicated::new_if(replicated);
                let created = self.add_subscription(name, true, &point, &properties, replicated);
                created.await.map(|created| self.speak_for(&created))
            }
            Change::Delete { force } => {
                let subscription = found?;
                if subscription.consumer_count() > 0 && !force {
                    return Err(BrokerError::NotAllowed(
                        "Subscription has active connected consumers; close them or force it"
                            .into(),
                    ));
                }
                self.delete_subscription(&subscription).await
            }
            Change::SetProperties(properties) => found?.set_properties(self, properties).await,
            Change::SetReplicated(wanted) => self.replicate_subscription(&*found?, wanted).await,
            Change::Reset(_) => self.reset(&*found?, &point).await,
            Change::Skip(entries) => {
                let subscription = found?;
                let end = self.log.readable_end();
                let next = subscription
                    .nth_unacked(entries)
                    .map_or(end, |it| it.min(end));
                self.skip_to(&subscription, next).await
            }
            Change::SkipAll => self.skip_to(&*found?, self.log.readable_end()).await,
            Change::ExpireOlder { .. } | Change::ExpireThrough(_) => {
                let subscription = found?;
                self.note_unsent(&subscription, point.offset).await?;
                subscription.expire_before(self, &point);
                subscription.flush(self).await
            }
        }
    }

    async fn skip_to(&self, subscription: &Subscription, next: Offset) -> Result<(), BrokerError> {
        self.note_unsent(subscription, next).await?;
        subscription.advance_to(self, &next.into()).await
    }

    /// Where a change leads, or the log's end for one that names no place.
    async fn point_of(&self, change: &Change) -> Result<Point, LogError> {
        match change {
            Change::Create { at, .. } => Target::Id(*at).locate(self).await,
            Change::Reset(target) => target.locate(self).await,
            Change::ExpireOlder { seconds } => {
                let cutoff_ms = time::wall_ms().saturating_sub(seconds.saturating_mul(1000));
                Ok(self.log.offset_at_time(cutoff_ms + 1).await?.into())
            }
            Change::ExpireThrough(id) => {
                let after = MessageId {
                    excluded: true,
                    ..*id
                };
                Target::Id(after).locate(self).await
            }
            _ => Ok(self.log.end().into()),
        }
    }

    /// As in Pulsar, an operator may look at and skip what a replicator has yet to send.
    fn backlog_holder(&self, name: &str) -> Result<Rc<Subscription>, BrokerError> {
        let replicators = self.replication_backlogs();
        let replicator = replicators.into_iter().find(|it| *it.name == *name);
        replicator.map_or_else(|| self.subscription(name), Ok)
    }

    async fn peek(self: &Rc<Self>, peek: Peek) -> Result<StoredMessage, BrokerError> {
        let count = self.log.readable_count();
        let offset = match peek {
            Peek::Unacked { subscription, skip } => {
                let _changes = self.changes.lock().await;
                let found = match self.backlog_holder(&subscription) {
                    Ok(found) => found,
                    // As in Pulsar, looking creates it.
                    Err(_) => {
                        let wanted = SubscriptionSpec::new(subscription, true, Start::EARLIEST)?;
                        self.find_or_create(&wanted, None).await?
                    }
                };
                found.nth_unacked(skip)
            }
            Peek::Id(id) => id.position().and_then(|position| self.log.offset(position)),
            Peek::FromEarliest { .. } | Peek::FromLatest { .. } if count == 0 => {
                // Tools match on this text.
                return Err(BrokerError::NotAllowed(
                    "Could not examine messages due to the total message is zero".into(),
                ));
            }
            Peek::FromEarliest { skip } => self.log.nth_readable(skip.min(count - 1)),
            Peek::FromLatest { skip } => (count - 1)
                .checked_sub(skip)
                .and_then(|n| self.log.nth_readable(n)),
        };
        let offset = offset.filter(|&offset| self.log.is_readable(offset));
        let entry = self.log.entry(offset.ok_or_else(Peek::not_found)?).await?;
        entry.map(StoredMessage::from).ok_or_else(Peek::not_found)
    }
}
