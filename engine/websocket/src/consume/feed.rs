//! A session's place in one partition, which outlasts the consumer that serves it.

use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_broker::TopicName;
use geminga_netproto::client::{
    AckTarget, Client, ClientError, Consumer, ConsumerOptions, Delivery, MessageId, ServerError,
    Start,
};

use super::options::Plan;
use crate::Refusal;
use crate::link::Link;

/// What a message is taken to need until some have been seen.
const FIRST_GUESS_BYTES: usize = 64 << 10;

/// A broker refuses a whole command that speaks of a larger batch than this and than any that it has
/// seen, so the acks of each such batch go alone.
const USUAL_BATCH_MESSAGES: u32 = 2048;

/// Acks whose receipt has not come. That of a subscription that is not durable says how far
/// everything is acknowledged.
struct Unconfirmed {
    targets: Vec<AckTarget>,
    receipt: LocalBoxFuture<'static, Result<Option<MessageId>, ClientError>>,
}

pub(super) struct Feed {
    client: Client,
    plan: Rc<Plan>,
    pub topic: TopicName,
    link: Link<Rc<Consumer>>,
    /// How often the consumer has been lost.
    pub term: u64,
    /// Without a durable subscription: all through this message is done with.
    place: Option<AckTarget>,
    /// The last entry that a reader has taken, until the broker has been told.
    untold: Option<MessageId>,
    /// Given to the broker, less the cost of what has been taken. A batch can overdraw them.
    permits: i64,
    /// The size of recent messages. It rises at once and falls slowly.
    message_bytes: usize,
    acks: Vec<AckTarget>,
    unconfirmed: VecDeque<Unconfirmed>,
    /// Delivered in an earlier term and acknowledged in this, maybe after the broker sent them again.
    repeats: BTreeSet<AckTarget>,
}

impl Feed {
    pub async fn open(
        client: Client,
        plan: Rc<Plan>,
        topic: TopicName,
        start: Start,
    ) -> Result<Self, Refusal> {
        let consumer = subscribe(&client, &plan, &topic, start).await?;
        let place = match start {
            Start::Latest if keeps_place(&plan, &topic) => {
                (consumer.last_and_acked_ids().await?.1).map(AckTarget::from)
            }
            _ => plan.after,
        };
        let mut feed = Self {
            client,
            plan,
            topic,
            link: Link::Open(consumer),
            term: 0,
            place,
            untold: None,
            permits: 0,
            message_bytes: FIRST_GUESS_BYTES,
            acks: Vec::new(),
            unconfirmed: VecDeque::new(),
            repeats: BTreeSet::new(),
        };
        // Before the client hears that it is attached, and so may expect what is published next.
        feed.grant(0, 0);
        Ok(feed)
    }

    pub fn consumer(&self) -> Option<&Consumer> {
        self.link.get().map(|it| &**it)
    }

    /// Takes receipts, and replaces a consumer that has ended.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Result<(), Refusal> {
        if let Some(consumer) = self.link.poll(cx)?
            && (consumer.poll_failure(cx).is_ready() || self.take_receipts(cx).is_err())
        {
            self.reopen();
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    fn take_receipts(&mut self, cx: &mut Context<'_>) -> Result<(), ClientError> {
        while let Some(oldest) = self.unconfirmed.front_mut()
            && let Poll::Ready(receipt) = oldest.receipt.poll_unpin(cx)
        {
            match receipt {
                Ok(acked) => self.place = self.place.max(acked.map(AckTarget::from)),
                // They name what there is not, or a large batch that will come again.
                Err(error) if error.code() == Some(ServerError::NotAllowedError) => {}
                Err(error) => return Err(error),
            }
            self.unconfirmed.pop_front();
        }
        Ok(())
    }

    fn reopen(&mut self) {
        let lost = self.unconfirmed.drain(..).flat_map(|it| it.targets);
        self.acks.extend(lost);
        self.repeats.clear();
        (self.term, self.permits) = (self.term + 1, 0);
        let (client, plan, topic) = (self.client.clone(), self.plan.clone(), self.topic.clone());
        let start = match self.place {
            _ if !keeps_place(&plan, &topic) => plan.consumer.start,
            Some(place) => Start::At(place.id),
            None => Start::Earliest,
        };
        self.link = Link::opening(async move || subscribe(&client, &plan, &topic, start).await);
    }

    /// Lets the broker send up to `room` messages ahead, if those come to about `bytes` at most.
    pub fn grant(&mut self, room: usize, bytes: usize) {
        let wanted = match self.topic.is_persistent() {
            true => room.min((bytes / self.message_bytes).max(1)),
            // What it has no permit for is dropped.
            false => self.plan.window,
        } as i64;
        if let Some(consumer) = self.link.get()
            && wanted > 0
            && self.permits <= wanted / 2
            && consumer.flow((wanted - self.permits) as u32).is_ok()
        {
            self.permits = wanted;
        }
    }

    /// The next entry, and for a batch the index up to which its members are done with.
    pub fn poll_entry(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(Delivery, Option<u32>), ClientError>> {
        loop {
            // The end of a consumer is for `poll` to see to.
            let consumer = self
                .consumer()
                .filter(|it| it.poll_failure(cx).is_pending());
            let delivery = ready!(consumer.map_or(Poll::Pending, |it| it.poll_delivery(cx)))?;
            let cost = delivery.unacked_count()?;
            self.permits -= i64::from(cost);
            let bytes = delivery.stored.len().div_ceil(cost.max(1) as usize);
            self.message_bytes = bytes.max(self.message_bytes - self.message_bytes / 8);
            let begun = self.place.filter(|place| place.id == delivery.id);
            if self.plan.is_reader {
                (self.place, self.untold) = (Some(delivery.id.into()), Some(delivery.id));
            }
            match begun {
                Some(whole @ AckTarget { batch: None, .. }) => self.ack(self.term, [whole]),
                _ => {
                    let done = begun.and_then(|it| Some(it.batch?.index));
                    return Poll::Ready(Ok((delivery, done)));
                }
            }
        }
    }

    /// Whether the client has acknowledged this already. It is asked once for each arrival.
    pub fn is_repeat(&mut self, target: &AckTarget) -> bool {
        self.repeats.remove(target)
    }

    /// `term` is the one in which they were delivered.
    pub fn ack(&mut self, term: u64, targets: impl IntoIterator<Item = AckTarget>) {
        let first = self.acks.len();
        self.acks.extend(targets);
        if term != self.term {
            self.repeats.extend(&self.acks[first..]);
        }
    }

    /// A failure to send is seen by the next `poll`.
    pub fn send_acks(&mut self, cx: &mut Context<'_>) {
        let Some(consumer) = self.link.get() else {
            return;
        };
        if let Some(id) = self.untold.take() {
            let _ = consumer.ack_cumulative(id);
        }
        // The members of a batch then share an id.
        self.acks.sort_unstable();
        let is_usual = |it: &AckTarget| it.batch.is_none_or(|at| at.size <= USUAL_BATCH_MESSAGES);
        let (usual, large): (Vec<_>, Vec<_>) = self.acks.drain(..).partition(is_usual);
        let asks = keeps_place(&self.plan, &self.topic) && !self.plan.is_reader;
        let by_batch = large.chunk_by(|a, b| a.id == b.id).map(<[_]>::to_vec);
        for targets in by_batch.chain([usual]).filter(|it| !it.is_empty()) {
            let (receipt, consumer) =
                (consumer.ack_with_receipt(targets.clone()), consumer.clone());
            let receipt = async move {
                receipt.await?;
                match asks {
                    true => Ok(consumer.last_and_acked_ids().await?.1),
                    false => Ok(None),
                }
            };
            let receipt = receipt.boxed_local();
            self.unconfirmed.push_back(Unconfirmed { targets, receipt });
            cx.waker().wake_by_ref();
        }
    }

    /// Has the broker deliver these entries again or, unless the subscription is shared, all that
    /// are unacknowledged. A consumer that is being replaced gets them anyway.
    pub fn give_back(&mut self, cx: &mut Context<'_>, ids: &[MessageId]) {
        // A rewind would only drop what is on its way.
        if !self.topic.is_persistent() {
            return;
        }
        self.send_acks(cx);
        let _ = self.consumer().map(|it| match self.plan.is_shared() {
            true => it.redeliver(ids),
            false => it.rewind(),
        });
    }

    /// What the acks that are not yet confirmed take here and on the wire.
    pub fn ack_bytes(&self) -> usize {
        let unconfirmed = self.unconfirmed.iter().flat_map(|it| &it.targets);
        self.acks.iter().chain(unconfirmed).map(ack_bytes).sum()
    }

    /// Returns once the broker has let go of the consumer.
    pub async fn close(self) {
        drop(self.unconfirmed);
        if let Some(consumer) = self.link.into_open().and_then(Rc::into_inner) {
            // Either way it is gone.
            let _ = consumer.close().await;
        }
    }
}

pub(super) fn ack_bytes(target: &AckTarget) -> usize {
    2 * size_of::<AckTarget>() + target.batch.map_or(0, |it| it.size as usize / 8)
}

/// Whether the place has to be remembered here. A topic that stores nothing has none.
fn keeps_place(plan: &Plan, topic: &TopicName) -> bool {
    !plan.consumer.durable && topic.is_persistent()
}

async fn subscribe(
    client: &Client,
    plan: &Plan,
    topic: &TopicName,
    start: Start,
) -> Result<Rc<Consumer>, Refusal> {
    let options = ConsumerOptions {
        start,
        ..plan.consumer.clone()
    };
    Ok(Rc::new(
        client.subscribe(&topic.to_string(), options).await?,
    ))
}
