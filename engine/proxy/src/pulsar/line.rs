//! One of a switchboard's connections to a broker.

use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use geminga_broker::Label;
use geminga_netproto::link::SendQueue;
use geminga_netproto::pulsar::proto::CommandConnect;
use geminga_shard::Charge;
use geminga_shard::time::Instant;

use super::link::Link;
use super::{Hangup, Site};

pub(super) struct Line {
    /// The home line has none.
    pub label: Option<Label>,
    state: State,
    /// The broker's ping has gone on to the client.
    pub awaits_pong: bool,
    /// Since when the broker has sent nothing, although it was pinged.
    pub silent_since: Option<Instant>,
    _seat: Option<Charge>,
}

enum State {
    Opening(LocalBoxFuture<'static, Result<Link, Hangup>>, SendQueue),
    Open(Box<Link>),
}

impl Line {
    /// It has the seat of the client's connection.
    pub fn home(link: Link) -> Self {
        Self::new(None, State::Open(Box::new(link)), None)
    }

    pub fn open(site: &Rc<Site>, label: Label, connect: CommandConnect) -> Result<Self, Hangup> {
        let Some(seat) = site.shared.seats.try_charge(1) else {
            site.shared.count_refusal();
            return Err(Hangup::Misbehaved(
                "needs another broker, and proxy.max_connections is reached",
            ));
        };
        let (site, queue) = (site.clone(), SendQueue::new(site.pool.clone()));
        let opening = async move { Ok(site.open(Some(label), &connect).await?.0) };
        Ok(Self::new(
            Some(label),
            State::Opening(opening.boxed_local(), queue),
            Some(seat),
        ))
    }

    fn new(label: Option<Label>, state: State, seat: Option<Charge>) -> Self {
        Self {
            label,
            state,
            awaits_pong: false,
            silent_since: None,
            _seat: seat,
        }
    }

    pub fn queue(&mut self) -> &mut SendQueue {
        match &mut self.state {
            State::Opening(_, queue) => queue,
            State::Open(link) => &mut link.queue,
        }
    }

    pub fn link(&mut self) -> Option<&mut Link> {
        match &mut self.state {
            State::Opening(..) => None,
            State::Open(link) => Some(link),
        }
    }

    /// Goes on opening, and then writes the queue out.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Hangup>> {
        if let State::Opening(opening, queue) = &mut self.state {
            let mut link = ready!(opening.poll_unpin(cx))?;
            std::mem::swap(&mut link.queue, queue);
            self.state = State::Open(Box::new(link));
        }
        self.link().expect("it has opened").poll_flush(cx)
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        if let Some(link) = self.link() {
            link.channel.shutdown();
        }
    }
}
