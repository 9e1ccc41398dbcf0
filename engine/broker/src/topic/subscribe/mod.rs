//! Creating, joining and deleting a topic's subscriptions.
//!
//! Whatever changes the set of subscriptions, or replaces a cursor, holds the topic's `changes`. A
//! SUBSCRIBE that races a seek therefore waits for it.

mod administration;
mod expiry;
mod replicated;
mod seek;

use std::rc::Rc;
use std::time::Duration;

use geminga_shard::time;

pub(super) use self::expiry::RELOAD_GAP;
use super::Topic;
use crate::BrokerError;
use crate::subscription::{
    Consumer, ConsumerSpec, MessageId, Point, Properties, Replicated, Subscription, Target,
    check_properties,
};

/// Where a new subscription begins.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    /// A reader's first entry, as ledger and entry. Both are signed: -1 means "before any".
    pub entry: Option<(i64, i64)>,
    /// Applies when no entry is named, or one past the end.
    pub earliest: bool,
}

impl Start {
    pub const EARLIEST: Self = Self {
        entry: None,
        earliest: true,
    };
}

pub(crate) struct SubscriptionSpec {
    name: String,
    durable: bool,
    start: Start,
    /// Start this long ago instead.
    pub rollback: Option<Duration>,
    pub properties: Properties,
    /// Makes a durable subscription replicated. As in Pulsar, a consumer cannot undo that.
    pub replicated: bool,
}

fn check_name(name: &str) -> Result<(), BrokerError> {
    if super::is_reserved(name) {
        return Err(BrokerError::NotAllowed(format!(
            "The name {name:?} is reserved for replication"
        )));
    }
    crate::name::check("subscription", name).map_err(BrokerError::NotAllowed)
}

impl SubscriptionSpec {
    pub fn new(name: String, durable: bool, start: Start) -> Result<Self, BrokerError> {
        check_name(&name)?;
        Ok(Self {
            name,
            durable,
            start,
            rollback: None,
            properties: Properties::new(),
            replicated: false,
        })
    }
}

impl Topic {
    pub async fn subscribe(
        self: &Rc<Self>,
        wanted: &SubscriptionSpec,
        consumer: &ConsumerSpec,
    ) -> Result<Rc<Consumer>, BrokerError> {
        self.check_subscription_type(consumer)?;
        self.check_subscribe_rate(consumer)?;
        let existing = self.subscription(&wanted.name).ok();
        if let Some(rival) = existing.and_then(|subscription| subscription.rival_of(consumer)) {
            rival.probe().await;
        }
        // Before the lock, which producers need too: a search may wait for an object store.
        let mut start = None;
        if wanted.rollback.is_some() && self.subscription(&wanted.name).is_err() {
            start = Some(self.starting_point(wanted).await?);
        }
        // A deposed owner's cursors are stale, and would deliver what has had its ack receipt.
        self.check_owner().await?;
        let _changes = self.changes.lock().await;
        self.check_room_for_consumer(&wanted.name)?;
        // The topic may have been unloaded while messages ran out, or its quota was lowered.
        self.evict_excess_backlog().await;
        let subscription = self.find_or_create(wanted, start).await?;
        self.expire_messages(std::slice::from_ref(&subscription))
            .await;
        self.limit_delivery(&subscription);
        let joined = (self.check_open()).and_then(|()| subscription.attach(self, consumer));
        self.speak_for(&subscription);
        self.drop_if_abandoned(&subscription);
        self.update_cache();
        joined
    }

    /// Makes sure of a producer's initial subscription.
    pub async fn create_subscription(
        self: &Rc<Self>,
        wanted: &SubscriptionSpec,
    ) -> Result<(), BrokerError> {
        let _changes = self.changes.lock().await;
        let subscription = self.find_or_create(wanted, None).await?;
        self.drop_if_abandoned(&subscription);
        Ok(())
    }

    /// Has delivery look again at the rules and the topic's end.
    pub(super) fn stir_subscriptions(&self) {
        for subscription in self.subscriptions.borrow().values() {
            subscription.stir();
        }
    }

    /// Called once the topic is closing and its consumers are evicted, before its log is closed.
    pub(super) async fn close_subscriptions(&self) {
        self.shelves.close(self).await;
    }

    pub fn remove_consumer(&self, consumer: &Consumer) {
        if let Some(subscription) = consumer.subscription() {
            subscription.detach(consumer);
            self.drop_if_abandoned(&subscription);
            self.touch();
        }
    }

    /// Deletes the consumer's subscription. With `force`, its other consumers are sent away.
    pub async fn unsubscribe(&self, consumer: &Consumer, force: bool) -> Result<(), BrokerError> {
        let _changes = self.changes.lock().await;
        let subscription = consumer
            .subscription()
            .ok_or(BrokerError::NoConsumer(consumer.id))?;
        if subscription.consumer_count() > 1 && !force {
            return Err(BrokerError::SubscriptionInUse);
        }
        subscription.detach(consumer);
        self.touch();
        self.delete_subscription(&subscription).await
    }

    /// The caller holds `changes`.
    async fn delete_subscription(&self, subscription: &Subscription) -> Result<(), BrokerError> {
        subscription.evict_consumers();
        self.subscriptions.borrow_mut().remove(&subscription.name);
        if subscription.durable {
            let deleted = self.log.delete_cursor(&subscription.name).await;
            deleted.inspect_err(|error| self.fail(error))?;
        }
        Ok(())
    }

    pub(super) fn subscription(&self, name: &str) -> Result<Rc<Subscription>, BrokerError> {
        let found = self.subscriptions.borrow().get(name).cloned();
        found.ok_or_else(|| administration::no_subscription(name))
    }

    fn check_subscription_type(&self, consumer: &ConsumerSpec) -> Result<(), BrokerError> {
        match &self.rules().subscription_types {
            Some(types) if !types.iter().any(|it| it == consumer.kind.name()) => {
                Err(BrokerError::NotAllowed(format!(
                    "The topic allows only these types of subscription: {}",
                    types.join(", ")
                )))
            }
            _ => Ok(()),
        }
    }

    fn check_room_for_consumer(&self, name: &str) -> Result<(), BrokerError> {
        let (rules, subscriptions) = (self.rules(), self.subscriptions.borrow());
        let in_all = || subscriptions.values().map(|it| it.consumer_count()).sum();
        let in_this = || subscriptions.get(name).map_or(0, |it| it.consumer_count());
        let reason = if rules.consumers_max.is_some_and(|max| max <= in_all()) {
            "The topic has reached its limit of consumers"
        } else if (rules.consumers_per_subscription_max).is_some_and(|max| max <= in_this()) {
            "The subscription has reached its limit of consumers"
        } else {
            return Ok(());
        };
        Err(BrokerError::ConsumerBusy(reason))
    }

    /// The caller holds `changes`, and may have found the `start` already.
    async fn find_or_create(
        self: &Rc<Self>,
        wanted: &SubscriptionSpec,
        start: Option<Point>,
    ) -> Result<Rc<Subscription>, BrokerError> {
        self.check_open()?;
        let name = &wanted.name;
        let durable = wanted.durable && self.name.is_persistent();
        let replicated = Replicated::new_if(wanted.replicated && durable);
        let Ok(existing) = self.subscription(name) else {
            if durable && !self.rules().auto_create_subscriptions {
                return Err(BrokerError::NoSubscription(name.clone()));
            }
            let start = match start {
                Some(start) => start,
                None => self.starting_point(wanted).await?,
            };
            return (self.add_subscription(name, durable, &start, &wanted.properties, replicated))
                .await;
        };
        if existing.durable != durable {
            let reason = format!(
                "The name {name} is taken: a reader and a durable subscription cannot share one"
            );
            return Err(BrokerError::NotAllowed(reason));
        }
        if !wanted.properties.is_empty() && existing.properties().is_empty() {
            (existing.set_properties(self, wanted.properties.clone())).await?;
        }
        if replicated != Replicated::No {
            self.replicate_subscription(&existing, true).await?;
        }
        Ok(existing)
    }

    async fn starting_point(&self, wanted: &SubscriptionSpec) -> Result<Point, BrokerError> {
        let end = self.log.end();
        if !self.name.is_persistent() {
            return Ok(end.into());
        }
        if let Some(rollback) = wanted.rollback {
            let since = Duration::from_millis(time::wall_ms()).saturating_sub(rollback);
            return Ok(Target::Time(since.as_millis() as u64).locate(self).await?);
        }
        let Start { entry, earliest } = wanted.start;
        let named = entry.map(|(ledger, entry)| MessageId::new(ledger, entry));
        Ok(match named.map(|id| (id, id.offset_in(self))) {
            Some((id, offset)) if offset < end && !id.is_latest() => offset.into(),
            _ if earliest => self.compaction.start().into(),
            Some((_, offset)) => offset.into(),
            None => self.log.readable_end().into(),
        })
    }

    /// The caller holds `changes`, and has seen that the name is free.
    async fn add_subscription(
        self: &Rc<Self>,
        name: &str,
        durable: bool,
        start: &Point,
        properties: &Properties,
        replicated: Replicated,
    ) -> Result<Rc<Subscription>, BrokerError> {
        check_properties(properties)?;
        let count = self.subscriptions.borrow().len();
        if let Some(max) = self.rules().subscriptions_max.filter(|&max| max <= count) {
            return Err(BrokerError::NotAllowed(format!(
                "The topic has reached its limit of {max} subscriptions"
            )));
        }
        let cursor = if durable {
            self.shared.claim_record()?;
            (self.log)
                .create_cursor_with(
                    name,
                    start.offset,
                    replicated.stored_with(properties.clone()),
                )
                .await
                .inspect_err(|error| self.fail(error))?
        } else {
            self.log.transient_cursor(start.offset)
        };
        let subscription = Subscription::new(name, cursor, durable, Rc::downgrade(self));
        if !durable {
            (subscription.set_properties(self, properties.clone())).await?;
        }
        self.install(&subscription, start).await?;
        Ok(subscription)
    }

    /// Lists a subscription whose cursor is at the entry of `point`, and takes it the rest of the way.
    async fn install(
        &self,
        subscription: &Rc<Subscription>,
        point: &Point,
    ) -> Result<(), BrokerError> {
        subscription.mark_idle();
        self.subscriptions
            .borrow_mut()
            .insert(subscription.name.clone(), subscription.clone());
        if !point.members.is_empty() {
            subscription.advance_to(self, point).await?;
        }
        Ok(())
    }

    fn drop_if_abandoned(&self, subscription: &Subscription) {
        if subscription.is_abandoned() {
            self.subscriptions.borrow_mut().remove(&subscription.name);
        }
    }
}
