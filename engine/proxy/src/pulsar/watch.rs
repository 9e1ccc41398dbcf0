//! Runs an admitted connection, and ends one that is dead, hoards memory, or outlives the proxy.
//!
//! Pings pass through, so it is the client and the broker that notice each other's silence.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{Either, select};
use geminga_shard::time;

use super::{Hangup, Site};

const TICK: Duration = Duration::from_secs(1);

/// How long a stalled client may hold memory that others need.
const HOARDING_MAX: Duration = Duration::from_secs(3);

/// At a stop the client gets the receipts for what has been passed on, so that it need not send
/// that twice. They are taken to be all in once the brokers have been quiet for this long.
const LAST_ANSWERS_GAP: Duration = Duration::from_millis(200);
const LAST_ANSWERS_TIME_MAX: Duration = Duration::from_secs(2);

/// The bytes that have ever come from a client, and gone to it.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Traffic {
    pub received: u64,
    pub sent: u64,
}

pub(super) trait Carrier {
    /// Moves what it can. Unless it `takes_more`, it reads nothing from the client.
    fn poll(&mut self, cx: &mut Context<'_>, takes_more: bool) -> Poll<Hangup>;

    fn traffic(&self) -> Traffic;

    /// Whether it holds memory that others need, for a client that has stalled since `before`.
    fn tick(&mut self, before: Traffic) -> Result<bool, Hangup>;
}

pub(super) async fn carry(site: &Site, mut carrier: impl Carrier) -> Hangup {
    let (mut stopping, mut counted) = (site.shared.stopping.wait(), Traffic::default());
    let mut count = |now: Traffic| {
        let before = std::mem::replace(&mut counted, now);
        (site.shared).count_bytes(now.received - before.received, now.sent - before.sent);
        before
    };
    let (mut moved, mut harmless) = (time::now(), time::now());
    let hangup = loop {
        let work = select(poll_fn(|cx| carrier.poll(cx, true)), &mut stopping);
        match time::timeout(TICK, work).await {
            Ok(Either::Left((hangup, _))) => break Some(hangup),
            Ok(Either::Right(_)) => break None,
            Err(_) => {}
        }
        let before = count(carrier.traffic());
        if before != carrier.traffic() {
            moved = time::now();
        } else if moved.elapsed() >= site.shared.idle_max() {
            break Some(Hangup::Misbehaved("and its broker have both fallen silent"));
        }
        match carrier.tick(before) {
            Err(hangup) => break Some(hangup),
            Ok(true) => {}
            Ok(false) => harmless = time::now(),
        }
        if harmless.elapsed() >= HOARDING_MAX {
            break Some(Hangup::Misbehaved(
                "stalled while the proxy was short of memory",
            ));
        }
    };
    if hangup.is_none() {
        let _ = time::timeout(LAST_ANSWERS_TIME_MAX, deliver_last_answers(&mut carrier)).await;
    }
    count(carrier.traffic());
    hangup.unwrap_or(Hangup::Stopping)
}

async fn deliver_last_answers(carrier: &mut impl Carrier) {
    loop {
        let before = carrier.traffic();
        let ended = time::timeout(LAST_ANSWERS_GAP, poll_fn(|cx| carrier.poll(cx, false))).await;
        if ended.is_ok() || carrier.traffic() == before {
            return;
        }
    }
}
