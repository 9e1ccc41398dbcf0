//! A session's consumer commands.

use std::rc::Rc;
use std::time::Duration;

use geminga_netproto::pulsar::proto::command_subscribe::{InitialPosition, SubType};
use geminga_netproto::pulsar::proto::{
    CommandAck, CommandCloseConsumer, CommandConsumerStats, CommandConsumerStatsResponse,
    CommandError, CommandFlow, CommandGetLastMessageId, CommandRedeliverUnacknowledgedMessages,
    CommandSeek, CommandSubscribe, CommandUnsubscribe, KeySharedMode, ServerError, schema,
};

use super::bindings::{Attachment, Opening};
use super::session::{Id, Session};
use crate::dispatch::{HashRanges, KeyAssignment};
use crate::permission::{Action, Need};
use crate::stats::Origin;
use crate::subscription::{
    self, Confirmation, Consumer, ConsumerSpec, Kind, MessageId, Subscription, Target,
};
use crate::topic::{Start, SubscriptionSpec, Topic};
use crate::transaction::TxnId;
use crate::{BrokerError, Config, TopicName, name};

impl Attachment for Consumer {
    fn attached_to(&self) -> Option<Rc<Topic>> {
        self.topic()
    }
}

type Attached = (Rc<Topic>, Rc<Subscription>, Rc<Consumer>);

impl Session {
    fn attached(&self, id: u64) -> Result<Attached, BrokerError> {
        let consumers = self.consumers.borrow();
        let consumer = consumers.get(id);
        if let Some(consumer) = consumer.filter(|_| consumers.is_crowded()) {
            consumer.trail.fetch();
        }
        let consumer = consumer.cloned();
        consumer
            .and_then(|consumer| Some((consumer.topic()?, consumer.subscription()?, consumer)))
            .ok_or(BrokerError::NoConsumer(id))
    }

    pub(super) fn subscribe(self: &Rc<Self>, command: CommandSubscribe) {
        let (id, request) = (
            command.consumer_id,
            self.outbox.begin_request(command.request_id),
        );
        let attempt = match self.consumers.borrow_mut().begin(id, &command.topic) {
            Ok(Opening::Begun(attempt)) => attempt,
            Ok(Opening::Already(_)) => return request.conclude(Ok(())),
            Err(error) => return request.conclude(Err(error)),
        };
        self.spawn(async move |session| {
            let opened = session.attach_consumer(command).await;
            let wanted = session
                .consumers
                .borrow_mut()
                .finish(id, attempt, opened.as_ref().ok());
            session.release(Id::Consumer(id));
            match opened {
                Ok(_) if wanted => request.conclude(Ok(())),
                Ok(consumer) => {
                    consumer.detach();
                    request.conclude(Err(BrokerError::CLOSED_MEANWHILE));
                }
                Err(error) => {
                    let retry = wanted && error.is_passing();
                    request.conclude(Err(error));
                    // Without this the C++ client waits out its time-out instead of retrying.
                    if retry {
                        subscription::send_eviction(&session.outbox, id);
                    }
                }
            }
        });
    }

    async fn attach_consumer(
        &self,
        command: CommandSubscribe,
    ) -> Result<Rc<Consumer>, BrokerError> {
        let topic_name = TopicName::parse(&command.topic)?;
        let replicated = command.replicate_subscription_state();
        let rollback = Duration::from_secs(command.start_message_rollback_duration_sec());
        let (kind, ranges) = kind_and_ranges(&command, self.broker.config())?;
        let (durable, may_create) = (command.durable(), command.force_topic_creation());
        let named = command.start_message_id.as_ref().filter(|_| !durable);
        let start = Start {
            entry: named.map(|id| (id.ledger_id.cast_signed(), id.entry_id.cast_signed())),
            earliest: command.initial_position() == InitialPosition::Earliest,
        };
        let consumer = ConsumerSpec {
            id: command.consumer_id,
            kind,
            priority: command.priority_level(),
            ranges,
            read_compacted: command.read_compacted(),
            takes_any_schema: (command.schema.as_ref())
                .is_some_and(|schema| schema.r#type() == schema::Type::AutoConsume),
            epoch: command.consumer_epoch,
            outbox: self.outbox.clone(),
            name: command.consumer_name.unwrap_or_default(),
            origin: Origin::new(&self.outbox.client, command.metadata)?,
        };
        if !consumer.name.is_empty() {
            name::check("consumer", &consumer.name).map_err(BrokerError::NotAllowed)?;
        }
        let name = command.subscription;
        let mut subscription = SubscriptionSpec::new(name.clone(), durable, start)?;
        subscription.replicated = replicated;
        subscription.rollback = Some(rollback).filter(|rollback| !rollback.is_zero());
        subscription.properties = (command.subscription_properties.into_iter())
            .map(|pair| (pair.key, pair.value))
            .collect();
        let need = || Need::Topic(topic_name.clone(), Action::Consume(Some(name.clone())));
        let attach = async || {
            let topic = self.broker.topics.load(&topic_name, may_create).await?;
            self.admit_consumer_schema(&topic, command.schema).await?;
            topic.subscribe(&subscription, &consumer).await
        };
        (self.attach_if_authorized(need, attach, |consumer| consumer.detach())).await
    }

    pub(super) fn seek(self: &Rc<Self>, command: &CommandSeek) {
        let request = self.outbox.begin_request(command.request_id);
        let (attached, target) = (self.attached(command.consumer_id), target_of(command));
        self.spawn(async move |_| {
            let sought = async {
                let (topic, _, consumer) = attached?;
                topic.seek(&consumer, &target?).await
            };
            match sought.await {
                // Pulsar's code for it, in this answer alone.
                Err(error @ BrokerError::NoConsumer(_)) => {
                    let reply = error.reply(request.id);
                    request.answer(CommandError {
                        error: ServerError::MetadataError.into(),
                        ..reply
                    })
                }
                result => request.conclude(result),
            }
        });
    }

    pub(super) fn consumer_stats(self: &Rc<Self>, command: &CommandConsumerStats) {
        let request_id = command.request_id;
        self.outbox.send(match self.attached(command.consumer_id) {
            Ok((_, subscription, consumer)) => subscription.consumer_stats(&consumer, request_id),
            Err(error) => CommandConsumerStatsResponse {
                request_id,
                error_code: Some(error.code().into()),
                error_message: Some(error.to_string()),
                ..CommandConsumerStatsResponse::default()
            },
        });
    }

    pub(super) fn flow(&self, flow: &CommandFlow) {
        if let Some(consumer) = self.consumers.borrow().get(flow.consumer_id) {
            consumer.add_permits(flow.message_permits);
        }
    }

    pub(super) fn ack(&self, ack: &CommandAck) {
        let consumer_id = ack.consumer_id;
        let confirmation = ack.request_id.map(|id| Confirmation::Ack {
            request: self.outbox.begin_request(id),
            consumer_id,
        });
        let (topic, subscription, consumer) = match self.attached(consumer_id) {
            Ok(attached) => attached,
            // Acks still on their way when a consumer is evicted are normal.
            Err(error) => {
                if let Some(confirmation) = confirmation {
                    confirmation.conclude(Err(error));
                }
                return;
            }
        };
        if let Some(id) = TxnId::from_bits(ack.txnid_most_bits, ack.txnid_least_bits) {
            return topic.ack_in_transaction(id, &subscription, &consumer, ack, confirmation);
        }
        let applied = (consumer.trail).follow(|| subscription.ack(&topic, &consumer, ack));
        match (confirmation, applied) {
            (Some(confirmation), Ok(())) => subscription.confirm_when_durable(&topic, confirmation),
            (Some(confirmation), Err(error)) => confirmation.conclude(Err(error)),
            (None, Ok(())) => {}
            (None, Err(error)) => consumer.note_refused_ack(&error),
        }
    }

    pub(super) fn redeliver(&self, command: &CommandRedeliverUnacknowledgedMessages) {
        if let Ok((topic, subscription, consumer)) = self.attached(command.consumer_id) {
            subscription.redeliver(&topic, &consumer, command);
        }
    }

    pub(super) fn last_message_id(self: &Rc<Self>, command: &CommandGetLastMessageId) {
        let request = self.outbox.begin_request(command.request_id);
        let (topic, subscription, consumer) = match self.attached(command.consumer_id) {
            Ok(attached) => attached,
            Err(error) => return request.conclude(Err(error)),
        };
        self.spawn(async move |_| {
            match subscription
                .last_message_id(&topic, &consumer, request.id)
                .await
            {
                Ok(response) => request.answer(response),
                Err(error) => request.conclude(Err(error)),
            }
        });
    }

    pub(super) fn unsubscribe(self: &Rc<Self>, command: &CommandUnsubscribe) {
        let (id, force) = (command.consumer_id, command.force());
        let request = self.outbox.begin_request(command.request_id);
        let (topic, _, consumer) = match self.attached(id) {
            Ok(attached) => attached,
            Err(error) => return request.conclude(Err(error)),
        };
        self.spawn(async move |session| {
            let result = topic.unsubscribe(&consumer, force).await;
            let mut consumers = session.consumers.borrow_mut();
            if result.is_ok()
                && consumers
                    .get(id)
                    .is_some_and(|bound| Rc::ptr_eq(bound, &consumer))
            {
                consumers.remove(id);
                session.release(Id::Consumer(id));
            }
            request.conclude(result);
        });
    }

    /// The consumer's place is free at once. The answer waits until its acks are durable.
    pub(super) fn close_consumer(&self, command: &CommandCloseConsumer) {
        let request = self.outbox.begin_request(command.request_id);
        let attached = self.attached(command.consumer_id);
        let bound = self.consumers.borrow_mut().remove(command.consumer_id);
        self.release(Id::Consumer(command.consumer_id));
        let Ok((topic, subscription, consumer)) = attached else {
            let evicted = |_| {
                Err(BrokerError::Storage(
                    "the server had closed the consumer, so its last acks may be lost".into(),
                ))
            };
            let bound = bound.filter(|consumer| !consumer.overtaken.get());
            return request.conclude(bound.map_or(Ok(()), evicted));
        };
        consumer.detach();
        subscription.confirm_when_durable(&topic, Confirmation::Close(request));
    }
}

/// A batch index without an ack set moves only to the entry: such clients drop the earlier members
/// themselves, and would never finish acking a batch that came with some left out.
fn target_of(command: &CommandSeek) -> Result<Target, BrokerError> {
    let Some(named) = &command.message_id else {
        let neither = || BrokerError::Malformed("A seek names a message or a time".into());
        // Java sends a time before 1970 as it is.
        let time_ms = command.message_publish_time.ok_or_else(neither)?;
        return Ok(Target::Time(time_ms.cast_signed().max(0).cast_unsigned()));
    };
    let id = MessageId::new(named.ledger_id.cast_signed(), named.entry_id.cast_signed());
    Ok(match &named.ack_set[..] {
        [] => Target::Id(id),
        words => Target::Members(id, words.iter().map(|word| word.cast_unsigned()).collect()),
    })
}

fn kind_and_ranges(
    command: &CommandSubscribe,
    config: &Config,
) -> Result<(Kind, Option<HashRanges>), BrokerError> {
    let sub_type = SubType::try_from(command.sub_type)
        .map_err(|_| BrokerError::Unsupported("this subscription type"))?;
    if command.read_compacted() && matches!(sub_type, SubType::Shared | SubType::KeyShared) {
        return Err(BrokerError::NotAllowed(
            "Only Exclusive and Failover subscriptions can read compacted".into(),
        ));
    }
    let policy = command.key_shared_meta.as_ref();
    let sticky = policy.filter(|policy| policy.key_shared_mode() == KeySharedMode::Sticky);
    let ranges = sticky
        .filter(|_| matches!(sub_type, SubType::Exclusive | SubType::KeyShared))
        .map(|policy| {
            HashRanges::new(
                policy
                    .hash_ranges
                    .iter()
                    .map(|range| (range.start, range.end)),
            )
        })
        .transpose()?;
    let kind = match sub_type {
        SubType::Exclusive => Kind::Exclusive,
        SubType::Failover => Kind::Failover,
        SubType::Shared => Kind::Shared,
        SubType::KeyShared => Kind::KeyShared {
            assignment: match sticky {
                Some(_) => KeyAssignment::Sticky,
                None if config.key_shared_consistent_hashing => KeyAssignment::Ring,
                None => KeyAssignment::Split,
            },
            out_of_order: policy.is_some_and(|policy| policy.allow_out_of_order_delivery()),
        },
    };
    Ok((kind, ranges))
}
