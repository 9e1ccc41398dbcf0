//! The shard's clock, in the shapes that openraft asks for.

use std::ops::{Add, AddAssign, Sub, SubAssign};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use geminga_shard::time::{self, Sleep, TimedOut};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub(crate) time::Instant);

impl openraft::Instant for Instant {
    fn now() -> Instant {
        Instant(time::now())
    }

    fn checked_add(&self, duration: Duration) -> Option<Instant> {
        Some(*self + duration).filter(|&later| later - *self == duration)
    }

    fn checked_sub(&self, duration: Duration) -> Option<Instant> {
        Some(*self - duration).filter(|&earlier| *self - earlier == duration)
    }
}

impl Add<Duration> for Instant {
    type Output = Instant;

    fn add(self, duration: Duration) -> Instant {
        Instant(self.0 + duration)
    }
}

impl AddAssign<Duration> for Instant {
    fn add_assign(&mut self, duration: Duration) {
        *self = *self + duration;
    }
}

impl Sub<Duration> for Instant {
    type Output = Instant;

    fn sub(self, duration: Duration) -> Instant {
        Instant(self.0 - duration)
    }
}

impl SubAssign<Duration> for Instant {
    fn sub_assign(&mut self, duration: Duration) {
        *self = *self - duration;
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Instant) -> Duration {
        self.0 - earlier.0
    }
}

/// [`time::timeout`] as a type that can be named.
pub struct Timeout<F> {
    limit: Sleep,
    future: Pin<Box<F>>,
}

impl<F> Timeout<F> {
    pub(super) fn new(limit: Sleep, future: F) -> Timeout<F> {
        let future = Box::pin(future);
        Timeout { limit, future }
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, TimedOut>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.future.as_mut().poll(cx) {
            Poll::Ready(value) => Poll::Ready(Ok(value)),
            Poll::Pending => self.limit.poll_unpin(cx).map(|()| Err(TimedOut)),
        }
    }
}
