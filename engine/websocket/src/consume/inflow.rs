//! Takes entries from a session's partitions in turn, and makes single messages of them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::{LocalBoxFuture, join_all, try_join_all};
use geminga_broker::TopicName;
use geminga_netproto::client::{
    AckTarget, Assembled, Assembler, Client, ClientError, Delivery, Message, MessageId, Start,
};
use geminga_netproto::pulsar::proto::MessageMetadata;
use geminga_shard::{Acquire, time};
use tungstenite::http::StatusCode;
use tungstenite::protocol::frame::coding::CloseCode;

use super::feed::{Feed, ack_bytes};
use super::frame::Delivered;
use super::options::{OnEncrypted, Plan};
use crate::Refusal;
use crate::ending::{Ending, Fault};
use crate::id::Id;
use crate::session::{FRAMES_PER_TURN, Held};
use crate::site::Site;
use crate::socket::Socket;
use crate::topics::{Topics, open_each, partition_of};

/// What the permits of all partitions together aim at.
const AHEAD_BYTES: usize = 512 << 10;

/// An entry that grows by more than this when it is unpacked waits for the budget.
const SMALL_BYTES_MAX: usize = 256 << 10;

/// Beyond this, the client's frames are not read until the brokers have caught up.
const ACK_BYTES_MAX: usize = 1 << 20;

/// On a shared subscription, the chunks before a stray one may be on their way to another consumer.
const STRAY_RETURNS: u32 = 2;

/// A feed's number is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FeedId(pub usize);

/// Where a message came from, which is all that it takes to acknowledge it or give it back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Origin {
    pub feed: FeedId,
    pub term: u64,
    /// Those before the last, whose id is the message's.
    pub chunks: Vec<MessageId>,
}

pub(super) struct Entry {
    pub origin: Origin,
    pub topic: TopicName,
    pub partition: Option<u32>,
    pub metadata: MessageMetadata,
}

impl Entry {
    pub fn is_encrypted(&self) -> bool {
        !self.metadata.encryption_keys.is_empty()
    }
}

pub(super) struct Arrival {
    pub entry: Rc<Entry>,
    pub message: Message,
}

/// The entry that is being worked on.
struct Hand {
    origin: Origin,
    /// What it takes, beside the buffer that it came in.
    bytes: usize,
    contents: Contents,
}

enum Contents {
    /// With the index up to which its members are done with, and its place in the budget's queue.
    Packed(Delivery, Option<u32>, Option<Acquire>),
    Unpacked(Rc<Entry>, VecDeque<Message>),
}

pub(super) struct Inflow {
    site: Rc<Site>,
    pub plan: Rc<Plan>,
    client: Client,
    feeds: BTreeMap<FeedId, Feed>,
    opened: usize,
    /// The feed that was last taken from.
    turn: FeedId,
    growth: LocalBoxFuture<'static, Result<Vec<Feed>, Refusal>>,
    assembler: Assembler,
    hand: Option<Hand>,
    ack_bytes: usize,
}

fn unreadable(error: ClientError) -> Ending {
    Ending::fault(Fault::Encoding, error)
}

impl Inflow {
    pub async fn open(site: Rc<Site>, plan: Plan) -> Result<Self, Refusal> {
        let (client, plan) = (site.client(), Rc::new(plan));
        let parts = plan.topics.parts(&client).await?;
        if plan.after.is_some() && parts.len() > 1 {
            return Err(Refusal::invalid(
                "A messageId is a place in one partition, so read TOPIC-partition-N from it",
            ));
        }
        let open = |part| Feed::open(client.clone(), plan.clone(), part, plan.consumer.start);
        let feeds = open_each(parts, open).await?;
        let mut inflow = Self {
            assembler: Assembler::new(site.commons.unpacked_bytes_max()),
            site,
            plan,
            client,
            feeds: BTreeMap::new(),
            opened: 0,
            turn: FeedId(0),
            growth: std::future::pending().boxed_local(),
            hand: None,
            ack_bytes: 0,
        };
        inflow.grow(feeds);
        Ok(inflow)
    }

    /// Also begins to look for more. All that a new partition or topic holds is news.
    fn grow(&mut self, feeds: Vec<Feed>) {
        for feed in feeds {
            self.feeds.insert(FeedId(self.opened), feed);
            self.opened += 1;
        }
        if self.plan.after.is_some() {
            return;
        }
        let known: BTreeSet<_> = self.feeds.values().map(|it| it.topic.clone()).collect();
        let (client, plan) = (self.client.clone(), self.plan.clone());
        let period = self.site.commons.keep_alive;
        let later = async move {
            time::sleep(period).await;
            let parts = plan.topics.parts(&client).await?;
            let open = |part| Feed::open(client.clone(), plan.clone(), part, Start::Earliest);
            open_each(parts.into_iter().filter(|it| !known.contains(it)), open).await
        };
        self.growth = later.boxed_local();
    }

    /// Comes first in each turn.
    pub fn poll_feeds(&mut self, cx: &mut Context<'_>) -> Result<(), Ending> {
        let refused = |refusal| Ending::refused(Fault::Consumer, refusal);
        let may_vanish = matches!(self.plan.topics, Topics::Matching { .. });
        let has_vanished = |it: &Refusal| may_vanish && it.status == StatusCode::NOT_FOUND;
        while let Poll::Ready(added) = self.growth.poll_unpin(cx) {
            self.growth = std::future::pending().boxed_local();
            self.grow(match added {
                Err(refusal) if refusal.is_passing || has_vanished(&refusal) => Vec::new(),
                added => added.map_err(refused)?,
            });
        }
        let (mut lost, mut gone) = (Vec::new(), Vec::new());
        for (&id, feed) in &mut self.feeds {
            let term = feed.term;
            match feed.poll(cx) {
                Ok(()) if feed.term == term => {}
                Ok(()) => lost.push(id),
                Err(refusal) if has_vanished(&refusal) => gone.push(id),
                Err(refusal) => return Err(refused(refusal)),
            }
        }
        self.feeds.retain(|id, _| !gone.contains(id));
        // A reader goes on after what it has taken, and a consumer is sent that again.
        if !self.plan.is_reader {
            lost.into_iter().for_each(|id| self.drop_taken(id));
        }
        self.unpack(cx)
    }

    /// Of a topic that will send it again.
    fn drop_taken(&mut self, feed: FeedId) {
        if !(self.feeds.get(&feed)).is_some_and(|it| it.topic.is_persistent()) {
            return;
        }
        self.hand.take_if(|hand| hand.origin.feed == feed);
        self.assembler.forget(feed.0);
    }

    pub fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Result<Arrival, Ending>> {
        for _ in 0..FRAMES_PER_TURN {
            let (entry, messages) = match self.hand.as_mut().map(|it| &mut it.contents) {
                Some(Contents::Unpacked(entry, messages)) => (entry.clone(), messages),
                Some(Contents::Packed(..)) => return Poll::Pending,
                None => {
                    ready!(self.poll_take(cx))?;
                    self.unpack(cx)?;
                    continue;
                }
            };
            let message = messages.pop_front();
            if messages.is_empty() {
                self.hand = None;
            }
            let feed = self.feeds.get_mut(&entry.origin.feed);
            if let Some((message, feed)) = message.zip(feed) {
                let target = AckTarget::from(&message);
                if !feed.is_repeat(&target) {
                    return Poll::Ready(Ok(Arrival { entry, message }));
                }
                // The broker may have refused the first ack, before it had seen the batch.
                self.ack(&entry.origin, target);
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// Takes an entry, which is then in hand unless it was only a chunk.
    fn poll_take(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Ending>> {
        let next = FeedId(self.turn.0 + 1);
        let mut poll = |(&id, feed): (&FeedId, &mut Feed)| match feed.poll_entry(cx) {
            Poll::Ready(taken) => Some((id, feed.term, taken)),
            Poll::Pending => None,
        };
        let found = self.feeds.range_mut(next..).find_map(&mut poll);
        let found = found.or_else(|| self.feeds.range_mut(..next).find_map(&mut poll));
        let Some((feed, term, taken)) = found else {
            return Poll::Pending;
        };
        self.turn = feed;
        let (delivery, done) = taken.map_err(unreadable)?;
        let (metadata, _) = delivery.open().map_err(unreadable)?;
        let (bytes, bytes_max) = (growth(&metadata), self.site.commons.unpacked_bytes_max());
        let chunked_bytes = metadata.total_chunk_msg_size().max(0) as usize;
        if bytes.max(chunked_bytes) > bytes_max {
            let reason = format!("Entry {} unpacks to over {bytes_max} bytes", delivery.id);
            return Poll::Ready(Err(Ending::by_server(CloseCode::Size, reason)));
        }
        let (id, redelivery_count) = (delivery.id, delivery.redelivery_count);
        let origin = |chunks| Origin { feed, term, chunks };
        match self.assembler.take(feed.0, delivery).map_err(unreadable)? {
            Assembled::Whole { delivery, earlier } => {
                let memory = self.site.commons.memory();
                let acquire = (bytes > SMALL_BYTES_MAX).then(|| memory.acquire(bytes));
                self.hand = Some(Hand {
                    bytes: if earlier.is_empty() { 0 } else { chunked_bytes },
                    origin: origin(earlier),
                    contents: Contents::Packed(delivery, done, acquire),
                });
            }
            Assembled::Partial => {}
            // A later session may have room for its message.
            Assembled::Stray if self.assembler.has_given_up() => {}
            Assembled::Stray if self.plan.is_shared() && redelivery_count < STRAY_RETURNS => {
                self.give_back(cx, feed, &[id]);
            }
            // Those before it are acknowledged or gone, so it would only hold up the subscription.
            Assembled::Stray => self.ack(&origin(Vec::new()), id.into()),
        }
        Poll::Ready(Ok(()))
    }

    fn unpack(&mut self, cx: &mut Context<'_>) -> Result<(), Ending> {
        let Some(hand) = &mut self.hand else {
            return Ok(());
        };
        let Contents::Packed(delivery, done, acquire) = &mut hand.contents else {
            return Ok(());
        };
        // From the end of this turn the session is charged instead.
        if (acquire.as_mut()).is_some_and(|it| it.poll_unpin(cx).is_pending()) {
            return Ok(());
        }
        let (id, bytes_max) = (delivery.id, self.site.commons.unpacked_bytes_max());
        let (metadata, mut messages) = delivery.unpack(bytes_max).map_err(unreadable)?;
        messages.retain(|it| done.is_none_or(|done| it.batch.is_some_and(|at| at.index > done)));
        let topic = self.feeds[&hand.origin.feed].topic.clone();
        hand.bytes += growth(&metadata);
        let entry = Rc::new(Entry {
            origin: hand.origin.clone(),
            partition: partition_of(&topic),
            topic,
            metadata,
        });
        // Compaction may have left nothing of a batch.
        let is_void = messages.is_empty();
        hand.contents = Contents::Unpacked(entry.clone(), messages.into());
        match self.plan.on_encrypted {
            OnEncrypted::Fail if entry.is_encrypted() => {
                let reason = format!("Entry {id} is encrypted; see cryptoFailureAction");
                return Err(Ending::fault(Fault::Encoding, reason));
            }
            action if is_void || action == OnEncrypted::Discard && entry.is_encrypted() => {
                self.hand = None;
                self.ack(&entry.origin, id.into());
            }
            _ => {}
        }
        Ok(())
    }

    pub fn deliver(&self, arrival: &Arrival, socket: &mut Socket) {
        socket.send(&Delivered::new(arrival, self.plan.names_topics));
        self.site.commons.delivered.fetch_add(1, Relaxed);
    }

    pub fn ack(&mut self, origin: &Origin, target: AckTarget) {
        if let Some(feed) = self.feeds.get_mut(&origin.feed) {
            let chunks = origin.chunks.iter().map(|&id| AckTarget::from(id));
            feed.ack(origin.term, chunks.chain([target]));
            self.ack_bytes += ack_bytes(&target);
        }
    }

    /// Of a message that this session does not have. An id says neither which of several topics it
    /// is from nor where all its chunks are, and to acknowledge only some would strand the rest.
    pub fn origin_of(&self, id: Id) -> Option<Origin> {
        let mut feeds = self.feeds.iter();
        let (&feed, found) = feeds.find(|(_, feed)| partition_of(&feed.topic) == id.partition)?;
        (self.plan.has_one_topic() && id.first_chunk.is_none()).then(|| Origin {
            feed,
            term: found.term,
            chunks: Vec::new(),
        })
    }

    /// See [`Feed::give_back`].
    pub fn give_back(&mut self, cx: &mut Context<'_>, feed: FeedId, ids: &[MessageId]) {
        if !self.plan.is_shared() {
            self.drop_taken(feed);
        }
        if let Some(feed) = self.feeds.get_mut(&feed) {
            feed.give_back(cx, ids);
        }
    }

    /// Comes last in each turn, with how many more messages the client may have.
    pub fn settle(&mut self, cx: &mut Context<'_>, room: usize) {
        let in_hand = match self.hand.as_ref().map(|it| &it.contents) {
            Some(Contents::Unpacked(_, messages)) => messages.len(),
            other => other.iter().len(),
        };
        let room = room.min(self.plan.window).saturating_sub(in_hand);
        let has_memory = room > 0 && self.site.commons.memory().poll_room(cx).is_ready();
        let bytes = AHEAD_BYTES / self.feeds.len().max(1);
        for feed in self.feeds.values_mut() {
            // First, so that a new consumer is not sent what the client has acknowledged.
            feed.send_acks(cx);
            if has_memory {
                feed.grant(room, bytes);
            }
        }
        self.ack_bytes = self.feeds.values().map(Feed::ack_bytes).sum();
    }

    pub fn has_room_for_acks(&self) -> bool {
        self.ack_bytes < ACK_BYTES_MAX
    }

    /// Whether every partition is terminated, and all of it is delivered and acknowledged.
    pub fn has_ended(&self) -> bool {
        let has_ended = |feed: &Feed| feed.consumer().is_some_and(|it| it.has_reached_end());
        self.hand.is_none() && !self.feeds.is_empty() && self.feeds.values().all(has_ended)
    }

    pub fn held(&self) -> Held {
        let own = self.assembler.bytes() + self.hand.as_ref().map_or(0, |it| it.bytes);
        let consumers = self.feeds.values().filter_map(Feed::consumer);
        Held {
            uncharged_bytes: own + self.ack_bytes,
            hoarded_bytes: own + consumers.map(|it| it.untaken_bytes()).sum::<usize>(),
        }
    }

    /// Returns once every ack is on disk, unless a partition is lost for good.
    pub async fn drain(&mut self) {
        self.growth = std::future::pending().boxed_local();
        self.hand = None;
        let mut drained = |cx: &mut Context<'_>| {
            let mut is_waiting = false;
            for feed in self.feeds.values_mut() {
                if feed.poll(cx).is_ok() {
                    feed.send_acks(cx);
                    // The receipts are behind them.
                    while (feed.consumer())
                        .is_some_and(|it| matches!(it.poll_delivery(cx), Poll::Ready(Ok(_))))
                    {
                    }
                    is_waiting |= feed.ack_bytes() > 0;
                }
            }
            !is_waiting
        };
        poll_fn(|cx| match drained(cx) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await
    }

    pub async fn unsubscribe(&self) -> Result<(), Refusal> {
        let unsubscribe = async |feed: &Feed| {
            let moving = || Refusal::unavailable("The topic is moving; try again");
            Ok(feed.consumer().ok_or_else(moving)?.unsubscribe().await?)
        };
        let all = try_join_all(self.feeds.values().map(unsubscribe));
        all.await.map(drop)
    }

    pub async fn close(self) {
        join_all(self.feeds.into_values().map(Feed::close)).await;
    }
}

/// What unpacking an entry will allocate.
fn growth(metadata: &MessageMetadata) -> usize {
    if !metadata.encryption_keys.is_empty() {
        return 0;
    }
    let is_compressed = metadata.compression.unwrap_or_default() != 0;
    let members = metadata.num_messages_in_batch().max(1) as usize;
    usize::from(is_compressed) * metadata.uncompressed_size() as usize
        + members * size_of::<Message>()
}
