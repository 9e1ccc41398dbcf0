//! Keeps a long scrape from holding up the rest of the process.
//!
//! The HTTP thread shares its cores with the pinned shards, and the kernel may leave a woken shard
//! waiting for the rest of this thread's time slice, which is milliseconds. So the core is offered
//! between small pieces of work. A lower priority would do that too, but would starve the scrape
//! just when the shards are busiest.

use std::time::{Duration, Instant};

/// After being kept off its core, the thread keeps it for this part of that time, which leaves it a
/// fifth beside a shard that never rests.
const KEPT_DIVISOR: u32 = 4;
const KEPT_MAX: Duration = Duration::from_millis(1);

pub(super) struct Courtesy {
    keeps_until: Instant,
}

impl Courtesy {
    pub fn new() -> Self {
        Self {
            keeps_until: Instant::now(),
        }
    }

    /// Lets other requests go on, and then other threads.
    pub async fn give_way(&mut self) {
        tokio::task::yield_now().await;
        let offered = Instant::now();
        if offered >= self.keeps_until {
            std::thread::yield_now();
            let lost = offered.elapsed();
            self.keeps_until = offered + lost + KEPT_MAX.min(lost / KEPT_DIVISOR);
        }
    }
}
