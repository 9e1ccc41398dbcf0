//! One timer for whichever of several deadlines is next.

use std::task::Context;

use futures::FutureExt;
use geminga_shard::time::{self, Instant, Sleep};

#[derive(Default)]
pub(crate) struct Alarm(Option<Sleep>);

impl Alarm {
    /// Wakes the task at `due`, in place of any time that was set before.
    pub fn set(&mut self, cx: &mut Context<'_>, due: Option<Instant>) {
        if self.0.as_ref().map(Sleep::deadline) != due {
            self.0 = due.map(time::sleep_until);
        }
        if (self.0.as_mut()).is_some_and(|sleep| sleep.poll_unpin(cx).is_ready()) {
            cx.waker().wake_by_ref();
        }
    }
}
