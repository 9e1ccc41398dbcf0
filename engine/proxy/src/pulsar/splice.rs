//! Copies bytes between a client and one broker's shard, without looking at them.
//!
//! Each direction reads only when it has written all that it read, so back-pressure passes through,
//! and an idle connection holds no buffer.

use std::io::ErrorKind;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use geminga_netproto::link::{LinkError, Pipe};
use geminga_netproto::tls::Channel;

use super::link::Link;
use super::watch::{Carrier, Traffic};
use super::{Hangup, SMALL_READ_BYTES, Site};

/// It makes the cost of the two system calls small, and stays in the core's cache between them.
const READ_BYTES: usize = 256 << 10;

pub(super) struct Splice {
    site: Rc<Site>,
    client: Channel,
    broker: Channel,
    up: Flow,
    down: Flow,
}

/// One direction.
#[derive(Default)]
struct Flow {
    unsent: Bytes,
    moved: u64,
    /// Its receiver has gone, though that one's last words may still be on their way back.
    is_broken: bool,
}

impl Splice {
    /// It begins with what is queued for the client, and with what each link has read ahead.
    pub fn new(site: Rc<Site>, mut client: Link, broker: Link) -> Self {
        let flow = |bytes: Vec<u8>| Flow {
            unsent: bytes.into(),
            ..Flow::default()
        };
        Self {
            site,
            down: flow([client.queue.take().concat(), broker.frames.into_leftover()].concat()),
            up: flow(client.frames.into_leftover()),
            client: client.channel,
            broker: broker.channel,
        }
    }
}

impl Flow {
    fn poll_write(&mut self, cx: &mut Context<'_>, to: &Channel) -> Poll<()> {
        while !self.is_broken && !self.unsent.is_empty() {
            let written = ready!(to.poll_write(cx, std::slice::from_ref(&self.unsent)));
            match written {
                Ok(0) | Err(_) => self.is_broken = true,
                Ok(bytes) => {
                    self.unsent.advance(bytes);
                    self.moved += bytes as u64;
                }
            }
        }
        // Even an empty slice keeps its buffer.
        self.unsent = Bytes::new();
        Poll::Ready(())
    }

    /// Ready once `from` has ended, and all that it sent has been passed on.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        from: &Channel,
        to: &Channel,
        site: &Site,
    ) -> Poll<LinkError> {
        ready!(self.poll_write(cx, to));
        if self.is_broken {
            return Poll::Pending;
        }
        let mut buffer = site.pool.take(match site.memory_is_short() {
            true => SMALL_READ_BYTES,
            false => READ_BYTES,
        });
        match ready!(from.poll_read(cx, &mut buffer)) {
            Ok(0) => return Poll::Ready(LinkError::Closed),
            Ok(bytes) => self.unsent = buffer.split_to(bytes),
            Err(error) => return Poll::Ready(error.into()),
        }
        // After one read the task yields, so that other connections get their turns.
        if self.poll_write(cx, to).is_ready() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Carrier for Splice {
    fn poll(&mut self, cx: &mut Context<'_>, takes_more: bool) -> Poll<Hangup> {
        if !takes_more {
            let _ = self.up.poll_write(cx, &self.broker);
        } else if let Poll::Ready(end) = self.up.poll(cx, &self.client, &self.broker, &self.site) {
            return Poll::Ready(end.into());
        }
        if (self.down.poll(cx, &self.broker, &self.client, &self.site)).is_ready() {
            return Poll::Ready(Hangup::Broker("hung up"));
        }
        match self.up.is_broken && self.down.is_broken {
            true => Poll::Ready(LinkError::Io(ErrorKind::BrokenPipe.into()).into()),
            false => Poll::Pending,
        }
    }

    fn traffic(&self) -> Traffic {
        Traffic {
            received: self.up.moved,
            sent: self.down.moved,
        }
    }

    fn tick(&mut self, before: Traffic) -> Result<bool, Hangup> {
        let is_unread = !self.down.unsent.is_empty() && self.down.moved == before.sent;
        Ok(is_unread && self.site.memory_is_short())
    }
}

impl Drop for Splice {
    fn drop(&mut self) {
        self.broker.shutdown();
    }
}
