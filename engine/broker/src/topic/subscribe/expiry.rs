//! What time does to subscriptions: messages outlive their TTL, and unused subscriptions lapse.

use std::rc::Rc;
use std::time::Duration;

use geminga_log::{LogError, Offset};
use geminga_shard::time;
use tracing::{info, warn};

use crate::subscription::Subscription;
use crate::topic::Topic;

/// Each round of expiry searches the log, so messages may outstay their TTL by a tenth of it, up to
/// this long.
const TTL_SLACK_MAX: Duration = Duration::from_secs(60);

/// An unloaded topic is loaded for the age of its messages at most this often.
pub(in crate::topic) const RELOAD_GAP: Duration = Duration::from_secs(60);

fn millis(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

impl Topic {
    /// Called each second while the topic is open. The caller holds `changes`.
    pub(in crate::topic) async fn maintain_subscriptions(self: &Rc<Self>) {
        (self.subscriptions.borrow_mut()).retain(|_, subscription| !subscription.is_abandoned());
        self.shelves.tidy(self);
        let rules = self.rules();
        if let Some(expiry) = rules.subscription_expiry
            && !self.shared.logs.suspends_deletion()
        {
            self.delete_unused(expiry).await;
        }
        if rules.message_ttl.is_some() {
            self.expire_messages(&self.backlog_holders()).await;
        }
    }

    /// When the topic, if it is unloaded now, next has messages or subscriptions to expire.
    pub(in crate::topic) async fn subscriptions_due_ms(&self) -> Option<u64> {
        let rules = self.rules();
        let soonest_ms = time::wall_ms() + millis(RELOAD_GAP);
        let mut subscriptions = self.subscription_list();
        subscriptions.retain(|subscription| subscription.durable);
        let lapsing = subscriptions.iter().filter(|it| !it.is_replicated());
        let lapses = lapsing.filter_map(|subscription| {
            let idle_ms = subscription.idle_since_ms().unwrap_or_else(time::wall_ms);
            Some(idle_ms.saturating_add(millis(rules.subscription_expiry?)))
        });
        let expiries = subscriptions.iter().filter_map(|subscription| {
            let ttl = rules.message_ttl.filter(|_| subscription.has_backlog())?;
            let due_ms = subscription.unacked_since_ms().saturating_add(millis(ttl));
            Some(due_ms.max(soonest_ms))
        });
        lapses.chain(expiries).min()
    }

    async fn delete_unused(&self, expiry: Duration) {
        let lapsed = |since_ms: u64| time::wall_ms().saturating_sub(since_ms) >= millis(expiry);
        for subscription in self.subscription_list() {
            // A replicated one may be in use in another cluster.
            if subscription.durable
                && !subscription.is_replicated()
                && subscription.idle_since_ms().is_some_and(lapsed)
            {
                info!(topic = %self.name, subscription = %subscription.name, "deleting an unused subscription");
                // The topic has said why, and is unloading.
                if self.delete_subscription(&subscription).await.is_err() {
                    return;
                }
            }
        }
    }

    /// Applies the TTL, by the broker's clock, to the durable ones. The caller holds `changes`.
    pub(super) async fn expire_messages(&self, subscriptions: &[Rc<Subscription>]) {
        let may_expire = |_: &Duration| !self.shared.logs.suspends_deletion();
        let Some(ttl) = self.rules().message_ttl.filter(may_expire) else {
            return;
        };
        let cutoff_ms = time::wall_ms().saturating_sub(millis(ttl));
        let overdue_ms = cutoff_ms.saturating_sub(millis(TTL_SLACK_MAX.min(ttl / 10)));
        let suspects: Vec<_> = (subscriptions.iter())
            .filter(|it| it.durable && it.has_backlog() && it.unacked_since_ms() < overdue_ms)
            .collect();
        if suspects.is_empty() {
            return;
        }
        match self.first_since(cutoff_ms).await {
            Ok((fresh, time_ms)) => suspects.into_iter().for_each(|subscription| {
                subscription.expire_before(self, &fresh.into());
                subscription.set_unacked_since_ms(time_ms);
            }),
            Err(error) => warn!(topic = %self.name, "cannot expire messages: {error}"),
        }
    }

    /// The first entry that is no older than `time_ms`, and a time that no later entry precedes.
    /// Without an answer from an object store both are earlier, so the next round asks again.
    async fn first_since(&self, time_ms: u64) -> Result<(Offset, u64), LogError> {
        let log = self.log.rough();
        let offset = log.offset_at_time(time_ms).await?;
        let times = log.time_of(offset).await?;
        Ok((offset, times.map_or(time_ms, |times| *times.start())))
    }
}
