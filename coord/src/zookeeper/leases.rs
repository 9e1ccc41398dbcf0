//! Leases as ordinary nodes. A session would not do: its length is the servers' choice, and a key
//! could not move from one to another.
//!
//! A renewal rewrites the lease's node. Every client watches all leases by its own clock, and
//! deletes one that has stayed the same for its whole time, on condition that it still has. That
//! ends it. Its keys are deleted next, by that client or by any other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;

use super::connection::{ANY, Operation};
use super::keyspace::Keyspace;
use super::layout::{self, Id, LEASED, LEASES};
use super::{ATTEMPTS_MAX, Result, commit, contended, read};
use crate::lease::GRACE;
use crate::metadata::TTL_SECONDS_MAX;
use crate::{Lease, LeaseId, Txn};

/// So many of the longest keys fit one request.
const KEYS_PER_TXN: usize = 8;

/// The longest that is granted, for a lease whose record is damaged. A renewal mends that.
const UNREADABLE_TTL: Duration = Duration::from_secs(TTL_SECONDS_MAX);

pub(super) async fn grant(space: &Keyspace, ttl: Duration) -> Result<Lease> {
    let lease = Lease::draw(ttl);
    let operations = [
        Operation::Create(layout::lease_path(lease.id), layout::encode_lease(ttl)),
        Operation::Create(layout::leased_path(lease.id), Bytes::new()),
    ];
    match space.zk.write(&operations).await?.is_done() {
        true => Ok(lease),
        false => Err(space.zk.store_is_gone()),
    }
}

pub(super) async fn renew(space: &Keyspace, lease: Lease, limit: Duration) -> Result<bool> {
    let record = layout::encode_lease(lease.ttl);
    let rewrite = [Operation::Set(layout::lease_path(lease.id), record, ANY)];
    Ok(space.zk.write_within(limit, &rewrite).await?.is_done())
}

pub(super) async fn revoke(space: &Keyspace, lease: LeaseId) -> Result<()> {
    let end = Operation::Delete(layout::lease_path(lease), ANY);
    space.zk.write(&[end]).await?;
    delete_keys(space, lease).await
}

pub(super) async fn expire(space: &Keyspace, term: &Term) -> Result<()> {
    let end = Operation::Delete(layout::lease_path(term.id), term.renewals);
    if space.zk.write(&[end]).await?.is_done() {
        delete_keys(space, term.id).await?;
    }
    Ok(())
}

/// `lease` has ended, so it gains no more.
pub(super) async fn delete_keys(space: &Keyspace, lease: LeaseId) -> Result<()> {
    let path = layout::leased_path(lease);
    for _ in 0..ATTEMPTS_MAX {
        let Some(names) = space.zk.children(path.clone()).await? else {
            return Ok(());
        };
        let keys = names.iter().map(|name| layout::key_of(name));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        let keys: Vec<_> = keys.iter().map(String::as_str).collect();
        for keys in keys.chunks(KEYS_PER_TXN) {
            let found = read::stored(&space.zk, keys).await?;
            let mut txn = Txn::new();
            for (&key, stored) in keys.iter().zip(found) {
                if let Some(stored) = stored.filter(|it| it.record.lease == Some(lease)) {
                    txn = txn.if_revision(key, stored.revision).delete(key);
                }
            }
            // If it is rejected, the next round finds what is left.
            let _ = commit::commit(space, &txn).await?;
        }
        let delete = Operation::Delete(path.clone(), ANY);
        if space.zk.write(&[delete]).await?.is_done() {
            return Ok(());
        }
    }
    Err(contended("delete the keys of a lease"))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Term {
    id: LeaseId,
    ttl: Duration,
    /// The version of its node.
    renewals: i32,
}

/// The leases that run, and those that have ended but may still have keys.
pub(super) async fn survey(space: &Keyspace) -> Result<(Vec<Term>, Vec<LeaseId>)> {
    space.catch_up().await?;
    let (_, mut lists) = space.zk.look(&[], &[LEASES.into(), LEASED.into()]).await?;
    let mut ids = || -> BTreeSet<_> {
        let names = lists.pop().flatten().unwrap_or_default();
        let ids = names.iter().flat_map(|name| Id::parse(name));
        ids.map(|Id(id)| LeaseId(id)).collect()
    };
    let (all, running) = (ids(), ids());
    let paths: Vec<_> = running.iter().map(|&id| layout::lease_path(id)).collect();
    let nodes = space.zk.read(&paths).await?;
    let mut terms = Vec::new();
    for ((&id, path), node) in running.iter().zip(&paths).zip(nodes) {
        if let Some(node) = node {
            let ttl = layout::decode_lease(path, &node.data).unwrap_or(UNREADABLE_TTL);
            let renewals = node.stat.version;
            terms.push(Term { id, ttl, renewals });
        }
    }
    Ok((terms, all.difference(&running).copied().collect()))
}

/// How much longer each lease may stay as it is.
#[derive(Default)]
pub(super) struct Clocks(BTreeMap<LeaseId, Clock>);

struct Clock {
    renewals: i32,
    left: Duration,
    is_excused: bool,
}

impl Clocks {
    /// Returns the leases that are overdue. The store has surely been in service for `served` since
    /// the last survey.
    ///
    /// If it `may_have_failed` too, a holder needs time to find it again. It gets that once between
    /// two renewals, so that a slow or flapping store does not keep a dead node's lease for ever.
    pub(super) fn advance(
        &mut self,
        terms: &[Term],
        served: Duration,
        may_have_failed: bool,
    ) -> Vec<Term> {
        let (mut before, mut overdue) = (std::mem::take(&mut self.0), Vec::new());
        for term in terms {
            let same = before.remove(&term.id);
            let mut clock = match same.filter(|clock| clock.renewals == term.renewals) {
                Some(clock) => Clock {
                    left: clock.left.saturating_sub(served),
                    ..clock
                },
                None => Clock {
                    renewals: term.renewals,
                    left: term.ttl,
                    is_excused: false,
                },
            };
            if may_have_failed && !clock.is_excused {
                (clock.left, clock.is_excused) = (term.ttl + GRACE, true);
            }
            if clock.left.is_zero() {
                overdue.push(*term);
            }
            self.0.insert(term.id, clock);
        }
        overdue
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Option<Duration> = Some(Duration::from_secs(1));

    /// After how many of these surveys a lease of 3 s is first overdue.
    fn overdue_after(surveys: impl IntoIterator<Item = (i32, Option<Duration>)>) -> Option<usize> {
        let (mut clocks, id, ttl) = (Clocks::default(), LeaseId(1), Duration::from_secs(3));
        surveys.into_iter().position(|(renewals, served)| {
            let term = [Term { id, ttl, renewals }];
            clocks.advance(&term, served.unwrap_or_default(), served.is_none()) == term
        })
    }

    #[test]
    fn a_lease_has_its_whole_time_from_when_its_renewal_is_seen() {
        assert_eq!(overdue_after([(0, SECOND); 9]), Some(3));
        assert_eq!(overdue_after((0..9).map(|n| (n.min(2), SECOND))), Some(5));
        assert_eq!(overdue_after((0..99).map(|n| (n / 3, SECOND))), None);
    }

    #[test]
    fn a_lease_runs_out_although_every_survey_is_late() {
        let (mut clocks, id, ttl) = (Clocks::default(), LeaseId(1), Duration::from_secs(3));
        let term = [Term {
            id,
            ttl,
            renewals: 0,
        }];
        let overdue = (0..99).find(|_| clocks.advance(&term, Duration::from_secs(1), true) == term);
        assert_eq!(overdue, Some(3 + GRACE.as_secs()));
    }

    #[test]
    fn an_outage_counts_against_no_lease_and_adds_the_grace_once() {
        let grace = GRACE.as_secs() as usize;
        let one_outage = (0..99).map(|n| (0, SECOND.filter(|_| n != 2)));
        assert_eq!(overdue_after(one_outage), Some(2 + 3 + grace));
        assert_eq!(overdue_after([(0, None); 99]), None);
        let flapping = (0..99).map(|n| (0, SECOND.filter(|_| n % 2 == 1)));
        assert_eq!(overdue_after(flapping), Some(2 * (3 + grace) - 1));
    }
}
