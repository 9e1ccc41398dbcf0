//! Delivery for Shared and Key_Shared: reads what the dispatch rules ask for, and sends it.
//!
//! Parked entries go first, then delayed ones whose time has come, and then the log's next.

mod delays;
mod refill;
mod returns;
mod shelf;
mod shelves;

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use geminga_log::{Cursor, Entry, LogError, LogReader, Offset};
use geminga_netproto::pulsar::message::Summary;
use geminga_shard::time::{self, Sleep};

use self::delays::{Delays, Source};
use self::returns::Returns;
pub(crate) use self::shelves::KIND_PREFIX as DELAYS_KIND_PREFIX;
pub(crate) use self::shelves::Shelves;
use super::consumer::Outgoing;
use super::{Consumer, Subscription, routing, skip_acked};
use crate::dispatch::{Candidate, ConsumerKey, KeyAssignment, Limits, SharedDispatch};
use crate::policy::Rules;
use crate::topic::Topic;

/// Delivery times are by the wall clock, which may be set while we sleep.
const DUE_CHECK_MAX: Duration = Duration::from_secs(1);

type Dispatch = SharedDispatch<Rc<Consumer>>;

/// How much of a turn a step has used.
enum Step {
    Entry,
    Turn,
}

pub(super) struct SharedDelivery {
    pub dispatch: Dispatch,
    /// Reads each entry once, in order.
    pub reader: LogReader,
    /// Goes back for parked entries.
    replays: LogReader,
    /// Made at the first turn, and never on a non-persistent topic.
    delays: Option<Delays>,
    /// Wakes us for the delayed entry that is due at this time.
    alarm: Option<(u64, Sleep)>,
    returns: Option<Box<Returns>>,
}

impl SharedDelivery {
    pub fn new(
        topic: &Topic,
        cursor: &Cursor,
        keys: Option<KeyAssignment>,
        out_of_order: bool,
    ) -> Self {
        Self {
            dispatch: SharedDispatch::new(limits(&topic.rules()), keys, out_of_order),
            reader: topic.log.reader(cursor.first_unacked()),
            replays: topic.log.reader(cursor.first_unacked()),
            delays: None,
            alarm: None,
            returns: None,
        }
    }

    /// The entries that are known to wait for their time.
    pub fn delayed(&self) -> u64 {
        self.delays.as_ref().map_or(0, Delays::count)
    }

    /// Call it every second. Consumers that are `idle`, and take nothing, hold no read-ahead.
    pub fn tick(&mut self, idle: bool) {
        if idle {
            self.reader.release();
            self.replays.release();
        }
        if let Some(delays) = &mut self.delays {
            delays.tick(idle);
        }
    }

    /// Ready when the turn is used up. It follows the topic's rules and the cursor as they are now.
    pub fn poll_deliver(
        &mut self,
        cx: &mut Context<'_>,
        entries_max: usize,
        subscription: &Subscription,
        topic: &Topic,
    ) -> Poll<Result<(), LogError>> {
        if !topic.name.is_persistent() {
            return self.poll_deliver_or_drop(cx, entries_max, subscription, topic);
        }
        let rules = topic.rules();
        self.dispatch.set_limits(limits(&rules));
        let floor = subscription.cursor.first_unacked().max(topic.log.start());
        self.dispatch.forget_before(floor);
        // Without delayed delivery every time has come.
        let now_ms = match rules.delayed_delivery {
            true => time::wall_ms(),
            false => u64::MAX,
        };
        if subscription.is_held_from(|| self.reader.next_offset()) {
            return Poll::Pending;
        }
        if self.returns.is_some()
            && !ready!(self.poll_returns(cx, entries_max, subscription, topic))?
        {
            return Poll::Ready(Ok(()));
        }
        for _ in 0..entries_max {
            let step = match self.dispatch.next_replay() {
                Some((offset, key)) => self.poll_replay(cx, offset, key, subscription, topic),
                None if self.dispatch.wants_more() => {
                    self.poll_offer(cx, now_ms, subscription, topic)
                }
                None => Poll::Pending,
            };
            match step? {
                Poll::Ready(Step::Entry) => {}
                Poll::Ready(Step::Turn) => break,
                Poll::Pending => return self.poll_alarm(cx, now_ms).map(Ok),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_replay(
        &mut self,
        cx: &mut Context<'_>,
        offset: Offset,
        key: ConsumerKey,
        subscription: &Subscription,
        topic: &Topic,
    ) -> Poll<Result<Step, LogError>> {
        if subscription.cursor.is_acked(offset) {
            self.dispatch.acked(offset);
            return Poll::Ready(Ok(Step::Entry));
        }
        ready!(subscription.history.pace.poll_open(cx, topic));
        self.replays.seek(offset);
        let (found, entry) = ready!(self.replays.poll_peek(cx))?;
        assert_eq!(found, offset, "trimmed entries are not parked");
        let Some(outgoing) = Outgoing::new(subscription, offset, entry) else {
            self.dispatch.withhold(offset);
            return Poll::Ready(Ok(Step::Entry));
        };
        if let Some(returns) = &mut self.returns {
            returns.cancel(key, offset);
        }
        let (consumer, redeliveries) = self.dispatch.replay(offset, key, outgoing.messages);
        outgoing.send(consumer, redeliveries, subscription, topic);
        self.replays.advance();
        Poll::Ready(Ok(Step::Entry))
    }

    fn poll_offer(
        &mut self,
        cx: &mut Context<'_>,
        now_ms: u64,
        subscription: &Subscription,
        topic: &Topic,
    ) -> Poll<Result<Step, LogError>> {
        let delays = (self.delays).get_or_insert_with(|| Delays::new(subscription, topic));
        let pace = &subscription.history.pace;
        skip_acked(&mut self.reader, &subscription.cursor);
        match ready!(delays.poll_source(cx, &mut self.reader, now_ms, topic))? {
            Source::Later => return Poll::Ready(Ok(Step::Turn)),
            Source::Ripe(offset) => {
                let is_gone = offset < topic.log.start() || subscription.cursor.is_acked(offset);
                if !is_gone && !self.dispatch.holds(offset) {
                    ready!(pace.poll_open(cx, topic));
                    let read = ready!(delays.poll_ripe(cx, offset))?;
                    offer(
                        &mut self.dispatch,
                        read,
                        &summary(read.1),
                        subscription,
                        topic,
                    );
                }
                delays.pass_ripe();
            }
            Source::Log => {
                ready!(pace.poll_open_at(cx, || self.reader.next_offset(), topic));
                let read @ (offset, entry) = ready!(self.reader.poll_peek(cx))?;
                let summary = summary(entry);
                match routing::due(offset, &summary).filter(|&due| delays.must_wait(due, now_ms)) {
                    Some(due) => delays.insert(due, entry.payload.len()),
                    None => _ = offer(&mut self.dispatch, read, &summary, subscription, topic),
                }
                self.reader.advance();
            }
        }
        Poll::Ready(Ok(Step::Entry))
    }

    /// A non-persistent topic's entry is offered once, at once, and then forgotten.
    fn poll_deliver_or_drop(
        &mut self,
        cx: &mut Context<'_>,
        entries_max: usize,
        subscription: &Subscription,
        topic: &Topic,
    ) -> Poll<Result<(), LogError>> {
        for _ in 0..entries_max {
            // A burst may fill the connections for a moment. That is no reason to drop it.
            let has_permits = |consumer: &Rc<Consumer>| consumer.permits.get() > 0;
            if !self.dispatch.wants_more() && self.dispatch.consumers().any(has_permits) {
                return Poll::Pending;
            }
            let pace = &subscription.history.pace;
            ready!(pace.poll_open_at(cx, || self.reader.next_offset(), topic));
            let read @ (offset, entry) = ready!(self.reader.poll_peek(cx))?;
            if !offer(
                &mut self.dispatch,
                read,
                &summary(entry),
                subscription,
                topic,
            ) {
                subscription.count_dropped(entry.header.messages);
            }
            self.dispatch.acked(offset);
            subscription.cursor.ack_through(offset);
            self.reader.advance();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_alarm(&mut self, cx: &mut Context<'_>, now_ms: u64) -> Poll<()> {
        // What is due already waits for a consumer or a read, either of which wakes us.
        let next_due_ms = self.delays.as_ref().and_then(Delays::next_ms);
        let next_due_ms = next_due_ms.filter(|&due_ms| due_ms > now_ms);
        self.alarm
            .take_if(|(set_for, _)| Some(*set_for) != next_due_ms);
        let Some(due_ms) = next_due_ms else {
            return Poll::Pending;
        };
        let wait = Duration::from_millis(due_ms - now_ms).min(DUE_CHECK_MAX);
        let (_, sleep) = self
            .alarm
            .get_or_insert_with(|| (due_ms, time::sleep(wait)));
        ready!(Pin::new(sleep).poll(cx));
        self.alarm = None;
        Poll::Ready(())
    }
}

fn limits(rules: &Rules) -> Limits {
    Limits {
        per_consumer: rules.unacked_per_consumer_max.unwrap_or(u64::MAX),
        per_subscription: rules.unacked_per_subscription_max.unwrap_or(u64::MAX),
    }
}

fn summary(entry: &Entry) -> Summary<'_> {
    // It parsed when it was published, and has been checksummed since.
    Summary::parse(&entry.payload).unwrap_or_default()
}

/// Returns whether the entry was sent, and not parked or withheld.
fn offer(
    dispatch: &mut Dispatch,
    (offset, entry): (Offset, &Entry),
    summary: &Summary<'_>,
    subscription: &Subscription,
    topic: &Topic,
) -> bool {
    let route = routing::route(summary, dispatch.is_keyed());
    let Some(outgoing) = Outgoing::new(subscription, offset, entry) else {
        dispatch.withhold_unsent(offset, route);
        return false;
    };
    let candidate = Candidate {
        offset,
        messages: outgoing.messages,
        route,
    };
    let taker = dispatch.offer(candidate);
    taker
        .map(|consumer| outgoing.send(consumer, 0, subscription, topic))
        .is_some()
}
