//! The reader's endpoint. Its client's acks only make room for further messages.

use std::rc::Rc;
use std::task::{Context, Poll};

use geminga_broker::TopicName;
use geminga_shard::time;

use super::frame::{Command, end_of_topic, misuse};
use super::inflow::Inflow;
use super::options::Plan;
use crate::Refusal;
use crate::ending::Ending;
use crate::query::Query;
use crate::session::{DRAIN_TIME_MAX, Held, Role};
use crate::site::Site;
use crate::socket::Socket;

pub(crate) struct Reading {
    inflow: Inflow,
    /// How many more messages the client may be sent.
    room: usize,
}

impl Reading {
    pub async fn open(site: Rc<Site>, topic: TopicName, mut query: Query) -> Result<Self, Refusal> {
        let plan = Plan::of_reader(&mut query, topic)?;
        query.finish()?;
        Ok(Self {
            room: plan.window,
            inflow: Inflow::open(site, plan).await?,
        })
    }
}

impl Role for Reading {
    fn wants_frame(&mut self, _: &mut Context<'_>) -> bool {
        true
    }

    fn handle(&mut self, frame: &str, socket: &mut Socket) -> Result<(), Ending> {
        match Command::parse(frame)? {
            Command::Ack(_) => self.room = self.inflow.plan.window.min(self.room + 1),
            Command::IsEndOfTopic => socket.send(&end_of_topic(self.inflow.has_ended())),
            _ => return Err(misuse("A reader sends only acks and isEndOfTopic")),
        }
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Result<(), Ending> {
        self.inflow.poll_feeds(cx)?;
        while self.room > 0
            && socket.has_room()
            && let Poll::Ready(arrival) = self.inflow.poll_next(cx)?
        {
            self.inflow.deliver(&arrival, socket);
            self.room -= 1;
        }
        self.inflow.settle(cx, self.room);
        Ok(())
    }

    fn held(&self) -> Held {
        self.inflow.held()
    }

    async fn finish(self, _: &mut Socket, ending: Ending) -> Ending {
        let _ = time::timeout(DRAIN_TIME_MAX, self.inflow.close()).await;
        ending
    }
}
