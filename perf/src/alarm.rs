//! Wakes a load when its next message is due.
//!
//! A sleeping core wakes late, which would count as latency. So the alarm also rings a little early:
//! a shard with a core to itself then stays awake, and offers the core to other threads meanwhile.
//! Spinning would not, and the kernel's thread that completes the server's writes may need this
//! very core. It then waits for the scheduler's next tick, for milliseconds.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use geminga_shard::time::{self, Instant, Sleep};

/// More than a timer is late, and less than a shard stays awake.
const EARLY: Duration = Duration::from_micros(150);

#[derive(Default)]
pub struct Alarm {
    timer: Option<Sleep>,
}

impl Alarm {
    pub fn poll_until(&mut self, cx: &mut Context<'_>, due: Instant) -> Poll<()> {
        loop {
            let now = time::now();
            let wake = match due - now {
                Duration::ZERO => return Poll::Ready(()),
                left if left > EARLY => due - EARLY,
                _ => due,
            };
            self.timer.take_if(|timer| timer.deadline() != wake);
            let timer = self.timer.get_or_insert_with(|| time::sleep_until(wake));
            ready!(timer.poll_unpin(cx));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use geminga_shard::sim;

    use super::*;

    #[test]
    fn it_sleeps_until_a_little_before_and_then_until_the_time() {
        sim::run(1, async {
            let (start, mut alarm, mut polls) = (time::now(), Alarm::default(), Vec::new());
            let wait = Duration::from_millis(5);
            poll_fn(|cx| {
                polls.push(start.elapsed());
                alarm.poll_until(cx, start + wait)
            })
            .await;
            // A simulated task runs a microsecond after its timer.
            let turn = Duration::from_micros(1);
            assert_eq!(polls, [Duration::ZERO, wait - EARLY + turn, wait + turn]);
        });
    }
}
