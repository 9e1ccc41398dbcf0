//! How long a member waits for what.
//!
//! A silent leader is given seconds, since a starved machine looks the same. A dead one is not
//! waited for: its port refuses connections, which no load brings about.

use std::time::Duration;

use openraft::{Config, SnapshotPolicy};

pub(super) const HEARTBEAT: Duration = Duration::from_millis(100);

/// For this long after it has heard from its leader, a follower votes for nobody else. It is also
/// the longest that it then waits before it stands itself.
pub(super) const LOYALTY: Duration = Duration::from_millis(1500);
const ELECTION_WAIT_MIN: Duration = Duration::from_secs(1);

/// After this much silence a follower may stand, and a leader has to expect that.
pub(super) const SILENCE_MAX: Duration = LOYALTY.saturating_add(ELECTION_WAIT_MIN);

/// How often a task looks around when there is no news.
pub(super) const GLANCE: Duration = Duration::from_millis(500);

/// How long a call from another group is remembered. Its leader dials again sooner.
pub(super) const RIVAL_MEMORY: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How long an empty node that is alone in `--metadata` listens before it founds a group. It
    /// may have founded one before it was emptied, whose other members are calling.
    pub lone_wait: Duration,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            lone_wait: Duration::from_secs(1),
        }
    }
}

pub(super) fn config() -> Config {
    let config = Config {
        cluster_name: "geminga".to_owned(),
        heartbeat_interval: HEARTBEAT.as_millis() as u64,
        election_timeout_min: ELECTION_WAIT_MIN.as_millis() as u64,
        election_timeout_max: LOYALTY.as_millis() as u64,
        enable_pre_vote: Some(true),
        // It would stand without a pre-vote, and could unseat its successor.
        enable_leader_restore: Some(false),
        backoff: Some("20ms 40ms ...250ms".to_owned()),
        // The storage keeps the log short, since it counts bytes too.
        snapshot_policy: SnapshotPolicy::Never,
        max_in_snapshot_log_to_keep: u64::MAX,
        ..Config::default()
    };
    config.validate().expect("the constants agree")
}
