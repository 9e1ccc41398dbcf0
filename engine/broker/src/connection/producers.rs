//! A session's producer commands.

use std::rc::Rc;

use bytes::Bytes;
use geminga_netproto::pulsar::proto::{
    CommandCloseProducer, CommandProducer, CommandProducerSuccess, CommandSend, ProducerAccessMode,
};
use geminga_shard::random;

use super::Hangup;
use super::bindings::{Attachment, Opening};
use super::session::{Id, Session};
use crate::outbox::Request;
use crate::permission::{Action, Need};
use crate::stats::Origin;
use crate::topic::{Claim, Inbound, Producer, Start, SubscriptionSpec, Topic, Welcome};
use crate::{BrokerError, TopicName, name};

impl Attachment for Producer {
    fn attached_to(&self) -> Option<Rc<Topic>> {
        self.topic()
    }
}

impl Session {
    pub(super) fn publish(
        &self,
        send: &CommandSend,
        payload: Bytes,
        now_ms: u64,
    ) -> Result<(), Hangup> {
        let producers = self.producers.borrow();
        let producer = producers
            .get(send.producer_id)
            .ok_or(Hangup::UnknownProducer(send.producer_id))?;
        let is_cold = producers.is_crowded();
        if is_cold {
            producer.trail.fetch();
        }
        match producer.topic() {
            Some(topic) if is_cold => {
                (producer.trail).follow(|| topic.publish(producer, send, payload, now_ms))
            }
            Some(topic) => topic.publish(producer, send, payload, now_ms),
            // Some clients, such as pulsar-rs, move a producer only when its socket closes.
            None if producer.ignores_eviction() => {
                return Err(Hangup::Stalled("ignored CLOSE_PRODUCER"));
            }
            // An evicted producer sends it again once it is back.
            None => {}
        }
        Ok(())
    }

    pub(super) fn open_producer(self: &Rc<Self>, command: CommandProducer) {
        let (id, request_id) = (command.producer_id, command.request_id);
        let request = self.outbox.begin_request(request_id);
        let attempt = match self.producers.borrow_mut().begin(id, &command.topic) {
            Ok(Opening::Begun(attempt)) => attempt,
            Ok(Opening::Already(producer)) => return answer(request, Ok(producer)),
            Err(error) => return answer(request, Err(error)),
        };
        let producer = self.new_producer(&command);
        if let Ok(producer) = &producer {
            self.joining.borrow_mut().insert(id, producer.clone());
        }
        self.spawn(async move |session| {
            let mut request = Some(request);
            let mut opened = match producer {
                Ok(producer) => session
                    .attach_producer(&producer, command, &mut request)
                    .await
                    .map(|()| producer),
                Err(error) => Err(error),
            };
            if session
                .producers
                .borrow_mut()
                .finish(id, attempt, opened.as_ref().ok())
            {
                session.joining.borrow_mut().remove(&id);
            } else {
                opened = Err(BrokerError::CLOSED_MEANWHILE);
            }
            session.release(Id::Producer(id));
            answer(
                request.unwrap_or_else(|| session.outbox.begin_request(request_id)),
                opened,
            );
        });
    }

    fn new_producer(&self, command: &CommandProducer) -> Result<Rc<Producer>, BrokerError> {
        let claim = Claim {
            mode: ProducerAccessMode::try_from(command.producer_access_mode.unwrap_or_default())
                .map_err(|_| BrokerError::Unsupported("this access mode"))?,
            epoch: command.topic_epoch,
            encrypts: command.encrypted(),
        };
        let name = match command.producer_name() {
            // Random, so that no restart reuses one.
            "" => format!(
                "{}-{:016x}",
                self.broker.handle.identity().cluster_name,
                random::u64()
            ),
            chosen => chosen.into(),
        };
        name::check("producer", &name).map_err(BrokerError::NotAllowed)?;
        let (client, own) = (
            &self.outbox.client,
            &self.broker.handle.identity().cluster_name,
        );
        let inbound = Inbound::of(&name, &command.metadata, client, own)?;
        let origin = Origin::new(client, command.metadata.clone())?;
        Ok(Producer::new(
            command.producer_id,
            &name,
            claim,
            inbound,
            self.outbox.clone(),
            origin,
        ))
    }

    /// If the producer has to wait for exclusive access, `request` is taken to tell it so.
    async fn attach_producer(
        &self,
        producer: &Rc<Producer>,
        command: CommandProducer,
        request: &mut Option<Request>,
    ) -> Result<(), BrokerError> {
        let topic = TopicName::parse(&command.topic)?;
        let need = || match &producer.inbound {
            Some(it) => Need::Replicator(topic.namespace().tenant(), it.cluster.to_string()),
            None => Need::Topic(topic.clone(), Action::Produce),
        };
        let attach = async || self.join_topic(&topic, producer, command, request).await;
        (self.attach_if_authorized(need, attach, |()| producer.detach())).await
    }

    async fn join_topic(
        &self,
        topic_name: &TopicName,
        producer: &Rc<Producer>,
        command: CommandProducer,
        request: &mut Option<Request>,
    ) -> Result<(), BrokerError> {
        let initial = (command.initial_subscription_name).filter(|name| !name.is_empty());
        if initial.is_some() {
            let subscribe = || Need::Topic(topic_name.clone(), Action::Consume(initial.clone()));
            self.authorize(subscribe).await?;
        }
        if self.broker.topics.shared.logs.is_full() && topic_name.is_persistent() {
            return Err(BrokerError::DiskFull);
        }
        let topic = self.broker.topics.load(topic_name, true).await?;
        // A deposed owner would name too low a sequence id, and what follows would pass for repeats.
        if topic.rules().deduplication {
            topic.check_owner().await?;
        }
        let schema_version = self
            .admit_producer_schema(&topic, &producer.name, command.schema)
            .await?;
        producer.welcome.borrow_mut().schema_version = schema_version;
        if let Some(name) = initial {
            topic
                .create_subscription(&SubscriptionSpec::new(name, true, Start::EARLIEST)?)
                .await?;
        }
        let on_wait = || {
            if let Some(request) = request.take() {
                let reply = success(request.id, producer);
                request.answer(CommandProducerSuccess {
                    producer_ready: Some(false),
                    ..reply
                });
            }
        };
        topic.add_producer(producer, on_wait).await
    }

    pub(super) fn close_producer(&self, command: &CommandCloseProducer) {
        let request = self.outbox.begin_request(command.request_id);
        let producer = self.producers.borrow_mut().remove(command.producer_id);
        if let Some(joining) = self.joining.borrow_mut().remove(&command.producer_id) {
            joining.detach();
        }
        self.release(Id::Producer(command.producer_id));
        match producer.and_then(|producer| Some((producer.topic()?, producer))) {
            Some((topic, producer)) => {
                topic.close_producer(&producer, request);
                if producer.has_held_sends() {
                    self.note_leaving(producer);
                }
            }
            None => request.conclude(Ok(())),
        }
    }

    fn note_leaving(&self, producer: Rc<Producer>) {
        let mut leaving = self.leaving.borrow_mut();
        if leaving.len() == leaving.capacity() {
            leaving.retain(|it| it.has_held_sends());
        }
        leaving.push(producer);
    }
}

fn answer(request: Request, opened: Result<Rc<Producer>, BrokerError>) {
    let request_id = request.id;
    match opened {
        Ok(producer) => request.answer(success(request_id, &producer)),
        Err(error) => request.conclude(Err(error)),
    }
}

fn success(request_id: u64, producer: &Producer) -> CommandProducerSuccess {
    let Welcome {
        last_sequence_id,
        epoch,
        schema_version,
    } = producer.welcome.borrow().clone();
    CommandProducerSuccess {
        request_id,
        producer_name: producer.name.to_string(),
        last_sequence_id: Some(last_sequence_id.map_or(-1, u64::cast_signed)),
        // Java reads this without checking that it is there.
        schema_version: Some(schema_version),
        topic_epoch: epoch,
        producer_ready: Some(true),
    }
}
