//! The producer's endpoint: each frame is a message, and is answered in its turn.

mod frame;
mod lane;
mod options;
mod publisher;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use geminga_broker::TopicName;
use geminga_shard::time;
use serde::Serialize;

pub(crate) use self::frame::FIELDS_BYTES_MAX;
pub(crate) use self::lane::Letter;
pub(crate) use self::options::Options;
pub(crate) use self::publisher::Publisher;
use crate::Refusal;
use crate::ending::{Ending, Fault};
use crate::id::Id;
use crate::query::Query;
use crate::session::{DRAIN_TIME_MAX, Held, Role};
use crate::site::Site;
use crate::socket::Socket;

/// Of unanswered frames. One more is read while they take less.
pub(crate) const PENDING_BYTES_MAX: usize = 4 << 20;

/// What a message takes beside its own bytes.
const OVERHEAD_BYTES: usize = 256;

pub(crate) struct Publishing {
    site: Rc<Site>,
    options: Rc<Options>,
    /// Its messages are known by the numbers of their frames.
    publisher: Publisher<u64>,
    pending: VecDeque<Pending>,
    first_pending: u64,
    pending_bytes: usize,
}

struct Pending {
    context: Option<String>,
    outcome: Option<Result<Id, (Fault, String)>>,
    bytes: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    result: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    error_msg: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    context: Option<String>,
}

impl Publishing {
    pub async fn open(site: Rc<Site>, topic: TopicName, mut query: Query) -> Result<Self, Refusal> {
        let options = Rc::new(Options::take(&mut query)?);
        query.finish()?;
        Ok(Self {
            publisher: Publisher::open(&site, topic, options.clone()).await?,
            site,
            options,
            pending: VecDeque::new(),
            first_pending: 0,
            pending_bytes: 0,
        })
    }

    fn answer(&mut self, socket: &mut Socket) {
        while let Some(pending) = self.pending.pop_front_if(|it| it.outcome.is_some()) {
            self.first_pending += 1;
            self.pending_bytes -= pending.bytes;
            let commons = &self.site.commons;
            let (result, error_msg, message_id) = match pending.outcome.expect("it was checked") {
                Ok(id) => {
                    commons.published.fetch_add(1, Relaxed);
                    ("ok".to_owned(), None, Some(id.encode()))
                }
                Err((fault, reason)) => {
                    commons.failed_sends.fetch_add(1, Relaxed);
                    (format!("send-error:{}", fault as u8), Some(reason), None)
                }
            };
            socket.send(&Answer {
                result,
                error_msg,
                message_id,
                context: pending.context,
            });
        }
    }
}

impl Role for Publishing {
    fn wants_frame(&mut self, cx: &mut Context<'_>) -> bool {
        self.pending.is_empty()
            || self.pending.len() < self.options.pending_max
                && self.pending_bytes < PENDING_BYTES_MAX
                && self.site.commons.memory().poll_room(cx).is_ready()
    }

    fn handle(&mut self, frame: &str, _: &mut Socket) -> Result<(), Ending> {
        let (context, letter) = frame::parse(frame, &self.options);
        let number = self.first_pending + self.pending.len() as u64;
        let (outcome, letter_bytes) = match letter {
            Ok(letter) => {
                let bytes = letter.bytes();
                self.publisher.push(letter, number);
                (None, bytes)
            }
            Err((fault, reason)) => {
                let bytes = reason.len();
                (Some(Err((fault, reason))), bytes)
            }
        };
        let bytes = letter_bytes + context.as_ref().map_or(0, String::len) + OVERHEAD_BYTES;
        self.pending_bytes += bytes;
        self.pending.push_back(Pending {
            context,
            outcome,
            bytes,
        });
        Ok(())
    }

    fn poll(&mut self, cx: &mut Context<'_>, socket: &mut Socket) -> Result<(), Ending> {
        // No further message will come to fill them.
        if !self.wants_frame(cx) {
            self.publisher.seal_batches();
        }
        let polled = self.publisher.poll(cx, &mut |number, outcome| {
            let pending = &mut self.pending[(number - self.first_pending) as usize];
            pending.outcome = Some(outcome.map_err(|reason| (Fault::Other, reason)));
        });
        self.answer(socket);
        polled.map_err(|refusal| Ending::refused(Fault::Producer, refusal))
    }

    fn held(&self) -> Held {
        Held {
            uncharged_bytes: self.pending_bytes,
            ..Held::default()
        }
    }

    async fn finish(mut self, socket: &mut Socket, ending: Ending) -> Ending {
        let began = time::now();
        self.publisher.seal_batches();
        let drained = poll_fn(|cx| match self.poll(cx, socket) {
            Ok(()) if !self.pending.is_empty() => Poll::Pending,
            _ => Poll::Ready(()),
        });
        let _ = time::timeout(DRAIN_TIME_MAX, drained).await;
        for pending in &mut self.pending {
            let reason = || Err((Fault::Other, format!("No receipt has come. {ending}")));
            pending.outcome.get_or_insert_with(reason);
        }
        self.answer(socket);
        let left = DRAIN_TIME_MAX.saturating_sub(began.elapsed());
        let _ = time::timeout(left, self.publisher.close()).await;
        ending
    }
}
