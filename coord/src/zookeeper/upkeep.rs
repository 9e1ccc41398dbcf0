//! What a store would do by itself, and on ZooKeeper every client does for it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::keyspace::Keyspace;
use super::layout::Id;
use super::leases::{self, Clocks};
use super::servers::Servers;
use super::{Result, parts};
use crate::MetadataError;

const SURVEY_EVERY: Duration = Duration::from_millis(500);

/// If a survey is this late, holders may have given up their servers.
const STALL: Duration = Duration::from_secs(1);

const MERGE_EVERY: Duration = Duration::from_secs(1);

/// Parts that are still staged after this long have lost their writer. If not, its commit fails.
const SWEEP_EVERY: Duration = Duration::from_secs(10);

pub(super) async fn end_silent_leases(servers: Arc<Servers>) {
    let (mut clocks, mut last, mut logged) = (Clocks::default(), None, None);
    loop {
        report(survey(&servers, &mut clocks, &mut last).await, &mut logged);
        sleep(SURVEY_EVERY).await;
    }
}

/// Only the pauses between surveys count against a lease, since an answer may be slow because the
/// store is. An election ends every connection.
async fn survey(
    servers: &Servers,
    clocks: &mut Clocks,
    last: &mut Option<(Instant, Weak<Keyspace>)>,
) -> Result<()> {
    let space = servers.keyspace().await?;
    let (terms, ended) = leases::survey(&space).await?;
    let through = Arc::downgrade(&space);
    let (served, may_have_failed) = match last.take() {
        Some((then, before)) if before.ptr_eq(&through) => {
            (SURVEY_EVERY, then.elapsed() >= SURVEY_EVERY + STALL)
        }
        _ => (Duration::ZERO, true),
    };
    *last = Some((Instant::now(), through));
    // A damaged key of one lease must not keep the others' keys.
    let mut result = Ok(());
    for term in clocks.advance(&terms, served, may_have_failed) {
        result = result.and(leases::expire(&space, &term).await);
    }
    for lease in ended {
        result = result.and(leases::delete_keys(&space, lease).await);
    }
    result
}

pub(super) async fn tidy(servers: Arc<Servers>) {
    let (mut staged, mut sweep_at, mut logged) = (Vec::new(), Instant::now(), None);
    loop {
        sleep(MERGE_EVERY).await;
        let Ok(space) = servers.keyspace().await else {
            continue;
        };
        let mut tidied = space.index.merge_thinned().await;
        if Instant::now() >= sweep_at {
            tidied = tidied.and(sweep(&space, &mut staged).await);
            sweep_at = Instant::now() + SWEEP_EVERY;
        }
        report(tidied, &mut logged);
    }
}

async fn sweep(space: &Keyspace, seen: &mut Vec<Id>) -> Result<()> {
    let before = std::mem::replace(seen, parts::staged(&space.zk).await?);
    for tag in before {
        if seen.contains(&tag) {
            parts::discard(&space.zk, tag).await?;
        }
    }
    Ok(())
}

/// Callers hear of a store that is out of reach. Damage may show only here.
fn report(result: Result<()>, logged: &mut Option<MetadataError>) {
    if let Err(error @ MetadataError::Record(_)) = result
        && logged.as_ref() != Some(&error)
    {
        tracing::error!(%error, "cannot look after the store in ZooKeeper");
        *logged = Some(error);
    }
}
