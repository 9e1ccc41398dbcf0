//! A member whose disk hangs without an error.
//!
//! Heartbeats need no disk, so such a leader would never be voted out, though it applies nothing.

use std::time::Duration;

use super::Core;
use super::timing::GLANCE;

/// By then clients have given up on the first write, so a change of leader can only help.
const COMMIT_TIME_MAX: Duration = Duration::from_secs(5);

impl Core {
    pub(super) fn is_stalled(&self) -> bool {
        self.storage.committing_for() >= COMMIT_TIME_MAX
    }

    pub(super) async fn yield_when_stalled(&self) {
        let mut is_told = false;
        loop {
            self.news.next(GLANCE).await;
            let was_told = std::mem::replace(&mut is_told, self.is_stalled());
            if is_told && !was_told {
                tracing::warn!(
                    "a write to the metadata store's disk has taken {COMMIT_TIME_MAX:?}"
                );
            }
            if is_told {
                self.hand_over().await;
            }
        }
    }
}
