//! An early warning of a full etcd, which takes no writes: ledgers then neither roll over nor recover.

use std::sync::Arc;
use std::time::Duration;

use super::member::Member;
use super::members::Members;
use super::wire::MemberStatus;
use crate::metadata::REMOTE_TIME_OUT;

pub(super) const REMEDY: &str =
    "run etcd with --auto-compaction-retention and defragment it, or raise --quota-backend-bytes";

const CHECK_EVERY: Duration = Duration::from_secs(60);
const WARNING_PERCENT: u64 = 80;

pub(super) async fn warn_when_near(members: Arc<Members>) {
    loop {
        tokio::time::sleep(CHECK_EVERY).await;
        let status = members.call(REMOTE_TIME_OUT, Member::status).await;
        if let Some(percent) = status.ok().as_ref().and_then(alarming_percent) {
            tracing::warn!("etcd has used {percent}% of its quota: {REMEDY}");
        }
    }
}

/// A negative quota is none.
fn alarming_percent(status: &MemberStatus) -> Option<u64> {
    let quota_bytes = u64::try_from(status.quota_bytes).ok()?;
    let percent = status
        .database_bytes
        .saturating_mul(100)
        .checked_div(quota_bytes)?;
    (percent >= WARNING_PERCENT).then_some(percent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_warning_starts_at_four_fifths_of_the_quota() {
        for (database_bytes, quota_bytes, expected) in [
            (79, 100, None),
            (80, 100, Some(80)),
            (1 << 30, 0, None),
            (9 << 30, -1, None),
        ] {
            let status = MemberStatus {
                database_bytes,
                quota_bytes,
                ..Default::default()
            };
            assert_eq!(alarming_percent(&status), expected);
        }
    }
}
