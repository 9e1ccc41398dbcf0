//! What a scrape reads of a subscription and its consumers.

use geminga_log::Log;
use geminga_shard::Pacer;

use super::activity::Activity;
use super::{Consumer, Delivery, SharedDelivery, State, Subscription};
use crate::stats::survey::{ConsumerReading, Deliveries, SubscriptionReading};

impl State {
    fn shared_delivery(&self) -> Option<&SharedDelivery> {
        match self.delivery.as_ref()? {
            Delivery::Shared(shared) => Some(shared),
            Delivery::Single(_) => None,
        }
    }

    /// Of one consumer, or else of all.
    fn deliveries(&self, activity: &Activity, consumer: Option<&Consumer>) -> Deliveries {
        let unacked = self.shared_delivery().map(|shared| match consumer {
            Some(consumer) => shared.dispatch.unacked_at(consumer.key),
            None => shared.dispatch.unacked(),
        });
        let unacked = unacked.unwrap_or_default();
        Deliveries {
            outflow: activity.sent.meter.rates().into(),
            ack_rate: activity.acked.meter.rate(),
            redelivery_rate: activity.redelivered.meter.rate(),
            unacked_messages: unacked.messages,
            is_blocked: unacked.blocked,
        }
    }
}

impl Subscription {
    pub fn reading(&self) -> SubscriptionReading {
        let (state, history) = (self.state.borrow(), &self.history);
        let sent = history.activity.sent.meter.total();
        SubscriptionReading {
            deliveries: state.deliveries(&history.activity, None),
            consumers: state.consumers.len() as u64,
            backlog_entries: self.cursor.backlog(),
            delayed_entries: state.shared_delivery().map_or(0, SharedDelivery::delayed),
            messages_out: sent.messages,
            bytes_out: sent.bytes,
            dispatch_throttles: self.quota_stats().dispatch_throttled_events,
            expired_entries: history.expired.total(),
            expiry_rate: history.expired.meter.rate(),
            drop_rate: history.dropped.meter.rate(),
            last_sent_ms: history.activity.sent.last_ms(),
            last_acked_ms: history.activity.acked.last_ms(),
        }
    }

    /// About how much of the log it keeps from being trimmed.
    pub fn held_bytes(&self, log: &Log) -> u64 {
        match self.durable {
            true => log.estimated_bytes_from(self.cursor.first_unacked()),
            false => 0,
        }
    }

    pub async fn consumer_readings(&self, pacer: &mut Pacer) -> Vec<ConsumerReading> {
        let consumers = self.consumers();
        let mut readings = Vec::with_capacity(consumers.len());
        for consumer in consumers {
            let deliveries = (self.state.borrow()).deliveries(&consumer.activity, Some(&consumer));
            readings.push(ConsumerReading {
                name: consumer.name.clone(),
                number: consumer.key.0,
                deliveries,
                permits: consumer.permits.get(),
            });
            pacer.pace().await;
        }
        readings
    }
}
