//! Each operation of a store, in etcd's terms.

use std::pin::pin;
use std::time::Duration;

use futures::future::select;
use futures::{StreamExt, stream};
use tokio::sync::mpsc;
use tonic::{Code, Status, Streaming};

use super::member::Member;
use super::wire::{self, operation::Kind};
use crate::txn::Write;
use crate::watch::BACKLOG_MAX;
use crate::{Lease, LeaseId, Outcome, Revision, Txn, Versioned, Watch};

const RANGE: &str = "/etcdserverpb.KV/Range";

pub(super) async fn get(member: Member, key: String) -> Result<Option<Versioned>, Status> {
    let range = wire::Range {
        start: key.into(),
        ..Default::default()
    };
    let mut found: wire::Rows = member.ask(RANGE, range).await?;
    Ok(found.rows.pop().map(versioned))
}

pub(super) async fn list(
    member: Member,
    prefix: String,
    from: String,
    limit: usize,
) -> Result<Vec<(String, Versioned)>, Status> {
    let range = wire::Range {
        start: start_at(from),
        end: end_of(prefix),
        limit: limit.try_into().unwrap_or(0),
    };
    let found: wire::Rows = member.ask(RANGE, range).await?;
    let named = |mut row: wire::Row| match String::from_utf8(std::mem::take(&mut row.key)) {
        Ok(key) => Ok((key, versioned(row))),
        Err(error) => Err(Status::data_loss(format!(
            "the key \"{}\" is not text, so another program wrote it",
            error.as_bytes().escape_ascii()
        ))),
    };
    found.rows.into_iter().map(named).collect()
}

fn versioned(row: wire::Row) -> Versioned {
    Versioned {
        value: row.value.into(),
        revision: Revision(row.revision),
        lease: (row.lease != 0).then_some(LeaseId(row.lease)),
    }
}

/// etcd refuses an empty key, even as the start of a range.
fn start_at(key: String) -> Vec<u8> {
    if key.is_empty() { vec![0] } else { key.into() }
}

/// No text holds the byte 0xff, so this is above just the keys that start with `prefix`.
fn end_of(prefix: String) -> Vec<u8> {
    [prefix.as_bytes(), &[0xff]].concat()
}

pub(super) async fn commit(member: Member, txn: Txn) -> Result<Outcome, Status> {
    match member.ask("/etcdserverpb.KV/Txn", transaction(txn)).await {
        Ok(wire::Verdict { applied: false, .. }) => Ok(Outcome::Rejected),
        Ok(wire::Verdict { header, .. }) => header
            .map(|header| Outcome::Applied(Revision(header.revision)))
            .ok_or_else(|| Status::internal("the answer has no revision")),
        Err(status) if names_no_lease(&status) => Ok(Outcome::Rejected),
        Err(status) => Err(status),
    }
}

fn transaction(txn: Txn) -> wire::Txn {
    let mut operations: Vec<_> = txn.writes.into_iter().map(write).collect();
    if operations.is_empty() {
        // With no operation at all, a member would judge the conditions by its own, stale, copy.
        operations.push(Kind::Read(wire::Range {
            start: vec![0],
            ..Default::default()
        }));
    }
    let operation = |kind| wire::Operation { kind: Some(kind) };
    wire::Txn {
        conditions: txn.conditions.into_iter().map(condition).collect(),
        operations: operations.into_iter().map(operation).collect(),
    }
}

fn condition((key, expected): (String, Option<Revision>)) -> wire::Condition {
    wire::Condition {
        subject: wire::condition::Subject::LastRevision.into(),
        key: key.into(),
        revision: Some(match expected {
            None => 0,
            // No key has this revision, and etcd would take its number to mean "absent".
            Some(Revision::NONE) => u64::MAX,
            Some(revision) => revision.0,
        }),
    }
}

fn write(Write { key, value, lease }: Write) -> Kind {
    let (key, lease) = (key.into(), lease.map_or(0, |id| id.0));
    match value {
        Some(value) => Kind::Put(wire::Put { key, value, lease }),
        None => Kind::Delete(wire::Delete { key }),
    }
}

fn names_no_lease(status: &Status) -> bool {
    status.code() == Code::NotFound && status.message().contains("lease")
}

pub(super) async fn grant(member: Member, ttl: Duration) -> Result<Lease, Status> {
    let ttl_seconds = ttl.as_secs() as i64;
    let granting = member.ask(
        "/etcdserverpb.Lease/LeaseGrant",
        wire::Grant { ttl_seconds },
    );
    let term: wire::Term = granting.await?;
    match u64::try_from(term.ttl_seconds) {
        Ok(seconds @ 1..) if term.id != 0 => Ok(Lease {
            id: LeaseId(term.id),
            ttl: Duration::from_secs(seconds),
        }),
        _ => Err(Status::internal("the answer holds no lease")),
    }
}

pub(super) async fn renew(member: Member, LeaseId(id): LeaseId) -> Result<bool, Status> {
    let renewing = member.converse(
        "/etcdserverpb.Lease/LeaseKeepAlive",
        wire::LeaseName { id },
        |_| Ok(()),
    );
    let (term, mut rest): (wire::Term, _) = renewing.await?;
    // Reading to the end closes the stream; dropping it now would reset it.
    rest.message().await?;
    Ok(term.ttl_seconds > 0)
}

pub(super) async fn revoke(member: Member, LeaseId(id): LeaseId) -> Result<(), Status> {
    let revoking = member.ask("/etcdserverpb.Lease/LeaseRevoke", wire::LeaseName { id });
    match revoking.await {
        Ok(wire::Nothing {}) => Ok(()),
        Err(status) if names_no_lease(&status) => Ok(()),
        Err(status) => Err(status),
    }
}

pub(super) async fn watch(member: Member, prefix: String) -> Result<Watch, Status> {
    let begin = Some(wire::watch::Keys {
        start: start_at(prefix.clone()),
        end: end_of(prefix),
    });
    let accept = |first: &wire::News| match first.begun && !first.ended {
        true => Ok(()),
        false => Err(Status::aborted(format!(
            "the watch was refused: {}",
            first.why_ended
        ))),
    };
    let watching = member.converse("/etcdserverpb.Watch/Watch", wire::Watch { begin }, accept);
    let (_, news) = watching.await?;
    let (sender, mut receiver) = mpsc::channel(BACKLOG_MAX);
    tokio::spawn(async move {
        let (unwanted, forwarding) = (pin!(sender.closed()), pin!(forward(news, &sender)));
        select(select(member.given_up.wait(), unwanted), forwarding).await;
    });
    Ok(stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed())
}

/// Never waits for the reader: an unread stream would in the end block the whole connection.
async fn forward(mut news: Streaming<wire::News>, keys: &mpsc::Sender<String>) {
    while let Ok(Some(news)) = news.message().await
        && !news.ended
    {
        for row in news.changes.into_iter().filter_map(|change| change.row) {
            if let Ok(key) = String::from_utf8(row.key)
                && keys.try_send(key).is_err()
            {
                return;
            }
        }
    }
}
