//! A loaded topic's periodic work, and when an unloaded one next has any.

use std::future::poll_fn;
use std::rc::Rc;
use std::time::Duration;

use geminga_log::{Keep, OffloadRules, Offset, Retention};
use geminga_shard::time;

use super::Topic;
use crate::broker::Broker;
use crate::{BrokerError, Owner, TopicName};

impl Broker {
    /// The work that is due on a loaded topic.
    pub async fn maintain(&self, topic: &Rc<Topic>) {
        topic.maintain().await;
        if let Err(error) = self.delete_if_inactive(topic).await {
            tracing::debug!(topic = %topic.name, "inactive, but not deleted yet: {error}");
        }
    }

    /// Loads a topic for that work, and unloads it again unless a client has come.
    pub async fn visit(&self, name: &TopicName) -> Result<(), BrokerError> {
        let topics = &self.topics;
        if matches!(topics.find_owner(name, false).await?, Owner::Elsewhere(_))
            || topics.holds(name)
        {
            return Ok(());
        }
        let topic = topics.load(name, false).await?;
        topic.maintain().await;
        // What has just expired can be trimmed only once its acks are durable.
        for (_, cursor) in topic.log.cursors() {
            let ticket = cursor.flush();
            poll_fn(|cx| cursor.poll_durable(cx, ticket)).await?;
        }
        self.maintain(&topic).await;
        if !topic.wanted_again.get() && topic.may_unload() {
            topic.close();
        }
        Ok(())
    }
}

impl Topic {
    /// Rates, expiry, snapshots, rollover, trimming, and unloading when idle.
    async fn maintain(self: &Rc<Self>) {
        let _changes = self.changes.lock().await;
        if self.closing.get() {
            return;
        }
        let now = time::now();
        self.publishing.tick(now);
        self.outflow.tick(now);
        self.tick_rates(now);
        self.producers
            .list()
            .iter()
            .for_each(|producer| producer.meter.tick(now));
        self.subscriptions
            .borrow()
            .values()
            .for_each(|subscription| subscription.tick(now));
        if self.sequences_are_due() && self.save_sequences().await.is_err() {
            return;
        }
        if self.maintain_markers().await.is_err() {
            return;
        }
        self.maintain_transactions().await;
        self.maintain_replication(now).await;
        self.maintain_subscriptions().await;
        self.evict_excess_backlog().await;
        self.close_producers_if_full().await;
        let floor = self.readers_floor().await;
        self.compaction.tick(self);
        self.update_cache();
        self.log.set_offload(self.offload_rules());
        let mut keep = self.keep();
        keep.readers_from = keep.readers_from.and(keep.readers_from.max(floor));
        if let Err(error) = self.log.maintain_with(keep).await {
            return self.fail(&error);
        }
        if self.is_in_use() {
            self.touch();
        } else if self.last_asked.get().elapsed() >= self.shared.config.idle_topic()
            && self.may_unload()
        {
            self.close();
        }
    }

    fn may_unload(&self) -> bool {
        self.is_at_rest() && !self.has_replication_backlog()
    }

    /// A non-persistent topic leaves nothing by which a sweep could tell how long it has been idle.
    pub(super) fn is_at_rest(&self) -> bool {
        !self.compaction.is_running()
            && !self.log.is_offloading()
            && !self.markers.are_busy()
            && !self.is_asking_coordinators()
            && (self.name.is_persistent() || self.inactive_at_ms().is_none())
    }

    /// What a load replays stays with the bookies, so that a store that is down cannot hold it up.
    pub fn offload_rules(&self) -> OffloadRules {
        let replays = [self.replayed_from(), self.transactions_replayed_from()];
        OffloadRules {
            local_from: replays.into_iter().flatten().min(),
            ..self.rules().offload.clone()
        }
    }

    /// The first entry that is read again after a load, for deduplication.
    fn replayed_from(&self) -> Option<Offset> {
        let snapshots = [self.standing.get().sequences_until, self.sources_until()];
        snapshots.into_iter().flatten().min()
    }

    fn keep(&self) -> Keep {
        let rules = self.rules();
        let pins = [self.compaction.pinned_from(&rules), self.replayed_from()];
        Keep {
            readers_from: self.needed_from(),
            pinned_from: pins.into_iter().flatten().min(),
            retention: self.retention_beside_replicators(Retention {
                time: rules.retention_time,
                bytes: rules.retention_bytes,
            }),
        }
    }

    pub fn is_inactive(&self) -> bool {
        // Whoever holds the lock may be creating a subscription.
        self.changes.try_lock().is_some()
            && !self.shared.logs.suspends_deletion()
            && self
                .inactive_at_ms()
                .is_some_and(|at_ms| at_ms <= time::wall_ms())
    }

    /// When the topic is to be deleted, if nobody comes.
    fn inactive_at_ms(&self) -> Option<u64> {
        let rules = self.rules();
        let policy = rules.inactive_topic?;
        // A partition outlives its log, and would take messages again.
        if self.partition.is_some() && self.is_terminated() {
            return None;
        }
        let is_awaited = (self.subscriptions.borrow().values())
            .any(|subscription| !policy.when_caught_up || subscription.has_backlog());
        if is_awaited
            || self.is_in_use()
            || self.producers.has_replicators()
            || self.has_replication_backlog()
            || self.has_open_transactions()
            || self.compaction.is_running()
            || self.compaction.report().is_some()
        {
            return None;
        }
        let retained = match rules.retention_bytes == Some(0) || self.log.start() == self.log.end()
        {
            true => Duration::ZERO,
            false => rules.retention_time?,
        };
        let after_ms = u64::try_from(policy.after.max(retained).as_millis()).ok()?;
        self.last_active_ms.get().checked_add(after_ms)
    }

    /// Tells the log, before it closes, when the topic should be loaded again.
    pub(super) async fn leave_deadline(&self) {
        self.evict_excess_backlog().await;
        let deadlines = [
            self.subscriptions_due_ms().await,
            self.backlog_due_ms().await,
            self.inactive_at_ms(),
            self.transactions_due_ms(),
            self.replication_is_due().then_some(0),
        ];
        self.log.set_offload(self.offload_rules());
        self.log.set_retention(self.keep().retention);
        self.log.set_last_active_ms(self.last_active_ms.get());
        self.log.set_due(
            deadlines.into_iter().flatten().min(),
            self.rules().basis_of_deadline(),
        );
    }
}
