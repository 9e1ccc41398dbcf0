//! The consumer's endpoint.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::task::{Context, Poll};

use geminga_broker::TopicName;
use geminga_netproto::client::{AckTarget, MessageId};
use geminga_shard::time;
use tungstenite::protocol::frame::coding::CloseCode;

use super::dead_letters::DeadLetters;
use super::flights::Flights;
use super::frame::{Command, end_of_topic, misuse};
use super::inflow::{Arrival, FeedId, Inflow};
use super::options::{Handling, Plan};
use crate::Refusal;
use crate::alarm::Alarm;
use crate::ending::{Ending, Fault};
use crate::query::Query;
use crate::session::{DRAIN_TIME_MAX, FRAMES_PER_TURN, Held, Role};
use crate::site::Site;
use crate::socket::Socket;

/// Pull mode and negative acks go beyond the window. At this many, delivery waits. Those whose ids
/// say all about them are forgotten instead, since their acks may have gone through other sessions.
const FLIGHTS_MAX: usize = 10_000;

pub(crate) struct Consuming {
    inflow: Inflow,
    handling: Handling,
    flights: Flights,
    /// In pull mode.
    permits: usize,
    dead_letters: Option<DeadLetters>,
    alarm: Alarm,
    unsubscribes: bool,
}

impl Consuming {
    pub async fn open(
        site: Rc<Site>,
        topic: Option<TopicName>,
        subscription: String,
        mut query: Query,
    ) -> Result<Self, Refusal> {
        let plan = Plan::of_consumer(&mut query, topic, subscription)?;
        let mut handling = Handling::take(&mut query, &plan)?;
        query.finish()?;
        let dead_letters = handling.dead_letters.take();
        Ok(Self {
            dead_letters: dead_letters.map(|(to, max)| DeadLetters::new(site.clone(), to, max)),
            inflow: Inflow::open(site, plan).await?,
            handling,
            flights: Flights::default(),
            permits: 0,
            alarm: Alarm::default(),
            unsubscribes: false,
        })
    }

    /// How many more messages the client may be sent.
    fn room(&self) -> usize {
        let allowed = match self.handling.is_pulled {
            true => self.permits,
            false => (self.inflow.plan.window).saturating_sub(self.flights.unanswered()),
        };
        allowed.min(FLIGHTS_MAX.saturating_sub(self.flights.count()))
    }

    fn give_back_due(&mut self, cx: &mut Context<'_>) {
        let (now, mut by_feed) = (time::now(), BTreeMap::<FeedId, Vec<MessageId>>::new());
        while let Some((target, origin)) = self.flights.take_due(now) {
            let ids = by_feed.entry(origin.feed).or_default();
            ids.extend(origin.chunks.into_iter().chain([target.id]));
        }
        for (feed, mut ids) in by_feed {
            if !self.inflow.plan.is_shared() {
                self.flights.remove_all_of(feed);
            }
            ids.sort_unstable();
            ids.dedup();
            self.inflow.give_back(cx, feed, &ids);
        }
    }

    fn pass_on(&mut self, arrival: Arrival, socket: &mut Socket) {
        let target = AckTarget::from(&arrival.message);
        // It has come again with its topic's move, or with another member of its batch.
        if self.flights.has(&target) {
            return;
        }
        if let Some(dead_letters) = &mut self.dead_letters
            && arrival.message.redelivery_count > dead_letters.redeliveries_max
        {
            return dead_letters.push(arrival, &self.inflow.plan.consumer.subscription);
        }
        self.inflow.deliver(&arrival, socket);
        self.permits = self.permits.saturating_sub(1);
        let due = self.handling.ack_timeout.map(|after| time::now() + after);
        self.flights.add(target, arrival.entry.origin.clone(), due);
    }
}

impl Role for Consuming {
    fn wants_frame(&mut self, _: &mut Context<'_>) -> bool {
        self.inflow.has_room_for_acks()
    }

    fn handle(&mut self, frame: &str, socket: &mut Socket) -> Result<(), Ending> {
        match Command::parse(frame)? {
            Command::Ack(id) => {
                let origin = self.flights.remove(&id.target);
                if let Some(origin) = origin.or_else(|| self.inflow.origin_of(id)) {
                    self.inflow.ack(&origin, id.target);
                }
            }
            Command::Nack(id) => {
                // In push mode an unknown message has been given back already, or acknowledged.
                let is_forgotten = self.handling.is_pulled && self.flights.count() < FLIGHTS_MAX;
                let origin = is_forgotten.then(|| self.inflow.origin_of(id));
                let due = time::now() + self.handling.nack_delay;
                self.flights.nack(id.target, origin.flatten(), due);
            }
            Command::Permit(count) if self.handling.is_pulled => {
                self.permits = self.permits.saturating_add(count as usize);
            }
            Command::Permit(_) => return Err(misuse("A permit needs pullMode=true")),
            Command::IsEndOfTopic => socket.send(&end_of_topic(self.inflow.has_ended())),
            Command::Unsubscribe => {
                self.unsubscribes = true;
                return Err(Ending::by_server(CloseCode::Normal, "Unsubscribed"));
            }
        }
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Result<(), Ending> {
        self.inflow.poll_feeds(cx)?;
        self.give_back_due(cx);
        for count in 1..=FRAMES_PER_TURN {
            let can_bury = self.dead_letters.as_ref().is_none_or(DeadLetters::has_room);
            if self.room() == 0 || !socket.has_room() || !can_bury {
                break;
            }
            let Poll::Ready(arrival) = self.inflow.poll_next(cx)? else {
                break;
            };
            self.pass_on(arrival, socket);
            if count == FRAMES_PER_TURN {
                cx.waker().wake_by_ref();
            }
        }
        let can_forget = self.handling.is_pulled && self.inflow.plan.has_one_topic();
        if self.flights.count() >= FLIGHTS_MAX && can_forget {
            self.flights.forget_beyond(FLIGHTS_MAX / 2);
            if self.room() > 0 {
                cx.waker().wake_by_ref();
            }
        }
        if let Some(dead_letters) = &mut self.dead_letters {
            dead_letters.poll(cx, &mut self.inflow)?;
        }
        self.inflow.settle(cx, self.room());
        self.alarm.set(cx, self.flights.next_due());
        Ok(())
    }

    fn held(&self) -> Held {
        let (inflow, flights) = (self.inflow.held(), self.flights.bytes());
        let dead_letters = self.dead_letters.as_ref().map_or(0, |it| it.pending_bytes);
        Held {
            uncharged_bytes: inflow.uncharged_bytes + flights + dead_letters,
            hoarded_bytes: inflow.hoarded_bytes + flights,
        }
    }

    async fn finish(self, _: &mut Socket, ending: Ending) -> Ending {
        let (mut inflow, unsubscribes) = (self.inflow, self.unsubscribes);
        let leave = async {
            inflow.drain().await;
            if unsubscribes {
                return inflow.unsubscribe().await;
            }
            inflow.close().await;
            Ok(())
        };
        match time::timeout(DRAIN_TIME_MAX, leave).await {
            Ok(Ok(())) => ending,
            Ok(Err(refusal)) => Ending::refused(Fault::Other, refusal),
            Err(_) if unsubscribes => Ending::fault(Fault::Other, "The broker did not answer"),
            Err(_) => ending,
        }
    }
}
