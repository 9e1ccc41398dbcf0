//! The client's handles, for any thread. The [driver](super::driver) does their work.

use std::cell::RefCell;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{BoxFuture, select};
use geminga_netproto::peer::Broken;
use geminga_netproto::peer::Dialer;
use geminga_shard::mailbox::{self, Sender};
use geminga_shard::random;
use geminga_shard::sync::Stop;

use super::REQUESTS_MAX;
use super::driver::{Call, Driver, Inboxes};
use super::messages::{Request, Response};
use super::replica::{MemberId, Report, Write, WriteId};
use super::search::{self, Directory};
use crate::{
    Answer, Lease, LeaseId, Metadata, MetadataError, Outcome, Store, Txn, Versioned, Watch, watch,
};

/// What the node at each address says of itself, or why it says nothing.
pub type Survey = Vec<(String, Result<Report, String>)>;

/// A client of the group that has a member at any of `addresses`, and the future that talks to it.
/// Spawn that on the dialer's executor; it ends on `stop`, or with the last handle. No member need
/// be up yet.
///
/// The client stays with the first group that serves it, so no other store can pass for that one.
pub fn connect(
    dialer: Dialer,
    addresses: Vec<String>,
    stop: Stop,
) -> (Client, impl Future<Output = ()>) {
    let (ordinary, calls) = mailbox::channel(REQUESTS_MAX);
    let (urgent, renewals) = mailbox::channel(REQUESTS_MAX);
    let (surveys, surveyors) = mailbox::channel(REQUESTS_MAX);
    let client = Client {
        id: u128::from(random::u64()) << 64 | u128::from(random::u64()),
        ordinary,
        urgent,
        surveys,
        hurry: Stop::new(),
    };
    let inboxes = Inboxes {
        calls,
        renewals,
        hurry: client.hurry.clone(),
    };
    let driving = async move {
        let directory = RefCell::new(Directory::new(addresses));
        let serving = pin!(Driver::new(&dialer, &directory, inboxes).run());
        let surveying = pin!(search::answer_surveys(&dialer, &directory, surveyors));
        select(stop.wait(), select(serving, surveying)).await;
    };
    (client, driving.boxed_local())
}

#[derive(Clone)]
pub struct Client {
    id: u128,
    ordinary: Sender<Call>,
    /// For renewals, which must not wait behind a flood of writes.
    urgent: Sender<Call>,
    surveys: Sender<oneshot::Sender<Survey>>,
    hurry: Stop,
}

impl Client {
    pub fn metadata(&self) -> Metadata {
        Metadata::new(Arc::new(self.clone()))
    }

    /// Asks every address that it was given or has heard of. It needs no leader, and is empty once
    /// the client has stopped.
    pub async fn survey(&self) -> Survey {
        let (reply, survey) = oneshot::channel();
        let _ = self.surveys.send(reply).await;
        survey.await.unwrap_or_default()
    }

    /// Makes the node at `address` a voting member. A refusal is [`MetadataError::Invalid`].
    pub async fn add(&self, address: String) -> Result<(), MetadataError> {
        self.ask(Request::Add(address), yes).await
    }

    /// A refusal is [`MetadataError::Invalid`].
    pub async fn remove(&self, member: MemberId) -> Result<(), MetadataError> {
        self.ask(Request::Remove(member), yes).await
    }

    /// For a node that is stopping, perhaps with all the others: from now on the client closes, for
    /// good, as soon as the group seems to have no quorum.
    pub fn hurry(&self) {
        self.hurry.stop();
    }

    async fn call(
        &self,
        request: Request,
        hints: Option<Sender<String>>,
    ) -> Result<Response, MetadataError> {
        let key_bytes = match &request {
            Request::Get(key) | Request::Add(key) | Request::Watch { prefix: key, .. } => key.len(),
            Request::List { prefix, from, .. } => prefix.len().max(from.len()),
            _ => 0,
        };
        if key_bytes > crate::TXN_BYTES_MAX {
            return Err(MetadataError::Invalid("a key is too long".to_owned()));
        }
        let lane = match request {
            Request::Renew(_) => &self.urgent,
            _ => &self.ordinary,
        };
        let (reply, response) = oneshot::channel();
        // A call that is refused takes its reply with it.
        let _ = lane.send(Call::new(request, reply, hints)).await;
        response.await.unwrap_or(Err(MetadataError::Closed))
    }

    fn ask<T: 'static>(&self, request: Request, read: fn(Response) -> Option<T>) -> Answer<'_, T> {
        let response = self.call(request, None);
        response
            .map(move |response| read(response?).ok_or_else(unexpected))
            .boxed()
    }

    async fn write(&self, write: Write) -> Outcome {
        // The driver fills in the rest when it first sends it.
        let id = WriteId {
            client: self.id,
            sequence: 0,
            after: 0,
        };
        match self.call(Request::Write(id, write), None).await {
            Ok(Response::Applied(revision)) => Outcome::Applied(revision),
            Ok(Response::No) => Outcome::Rejected,
            Ok(Response::Forgotten) => Outcome::Unknown(MetadataError::Unavailable(
                "it no longer knows what became of a write".to_owned(),
            )),
            Ok(_) => Outcome::Unknown(unexpected()),
            Err(error) => Outcome::Unknown(error),
        }
    }

    async fn change_lease(&self, write: Write) -> Result<(), MetadataError> {
        match self.write(write).await {
            Outcome::Applied(_) => Ok(()),
            Outcome::Rejected => Err(MetadataError::Unavailable(
                "a lease's id was taken".to_owned(),
            )),
            Outcome::Unknown(error) => Err(error),
        }
    }
}

fn yes(response: Response) -> Option<()> {
    matches!(response, Response::Yes).then_some(())
}

fn unexpected() -> MetadataError {
    MetadataError::Failed(Broken::Unexpected.to_string())
}

impl Store for Client {
    fn get(&self, key: String) -> Answer<'_, Option<Versioned>> {
        self.ask(Request::Get(key), |response| match response {
            Response::Rows { mut rows, .. } => Some(rows.pop().map(|(_, stored)| stored)),
            _ => None,
        })
    }

    fn list(
        &self,
        prefix: String,
        mut from: String,
        limit: usize,
    ) -> Answer<'_, Vec<(String, Versioned)>> {
        Box::pin(async move {
            let mut all = Vec::new();
            loop {
                let (prefix, limit) = (prefix.clone(), limit - all.len());
                let response = self
                    .call(
                        Request::List {
                            prefix,
                            from,
                            limit,
                        },
                        None,
                    )
                    .await?;
                let Response::Rows { rows, more } = response else {
                    return Err(unexpected());
                };
                let next = rows.last().filter(|_| more && rows.len() < limit);
                let next = next.map(|(key, _)| format!("{key}\0"));
                all.extend(rows);
                match next {
                    Some(next) => from = next,
                    None => return Ok(all),
                }
            }
        })
    }

    fn commit(&self, txn: Txn) -> BoxFuture<'_, Outcome> {
        self.write(Write::Commit(txn)).boxed()
    }

    fn grant(&self, ttl: Duration) -> Answer<'_, Lease> {
        let lease = Lease::draw(ttl);
        let granted = self.change_lease(Write::Grant(lease));
        granted.map(move |granted| granted.map(|()| lease)).boxed()
    }

    fn renew(&self, lease: Lease) -> Answer<'_, bool> {
        self.ask(Request::Renew(lease.id), |response| match response {
            Response::Yes => Some(true),
            Response::No => Some(false),
            _ => None,
        })
    }

    fn revoke(&self, lease: LeaseId) -> Answer<'_, ()> {
        self.change_lease(Write::Revoke(lease)).boxed()
    }

    fn watch(&self, prefix: String) -> Answer<'_, Watch> {
        Box::pin(async move {
            let (hints, watch) = watch::channel();
            let request = Request::Watch {
                prefix,
                after: None,
            };
            match self.call(request, Some(hints)).await? {
                Response::Watching(_) => Ok(watch),
                _ => Err(unexpected()),
            }
        })
    }
}
