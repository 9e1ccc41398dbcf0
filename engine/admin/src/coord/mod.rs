//! The members of the `coord` role's group: how they are, and adding and removing them.

mod standing;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::uri::Authority;
use axum::routing::{get, put};
use geminga_coord::MetadataError;
use geminga_coord::served::{self, Client, Report};
use geminga_shard::Durations;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use self::standing::Standing;
use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::extract::Name;

/// How long a request waits for its change. Copying the store may outlast any HTTP connection.
const CHANGE_PATIENCE: Duration = Duration::from_secs(20);

/// A silent leader is replaced after 3 s, and the first round of votes may be split.
const ELECTION_PATIENCE: Duration = Duration::from_secs(6);
const SURVEY_PAUSE: Duration = Duration::from_millis(100);

/// The longest name in DNS, a colon and a port.
const ADDRESS_BYTES_MAX: usize = 253 + 6;

/// A node's way to the group. It works without a quorum, and before the node is ready.
#[derive(Clone)]
pub struct Coordination {
    pub client: Client,
    /// If this node has the role. It must not block.
    pub member: Option<Arc<dyn Fn() -> Vitals + Send + Sync>>,
}

/// The member in this process, and what it has counted since the process began.
pub struct Vitals {
    pub report: Report,
    /// In which it was a candidate.
    pub elections: u64,
    pub leader_changes: u64,
    /// Of the writes that it took as the leader, until each was applied.
    pub commit_times: Durations,
}

impl Vitals {
    pub(crate) fn is_voter(&self) -> bool {
        let Report { id, members, .. } = &self.report;
        members.iter().any(|it| it.id == *id && it.is_voter)
    }
}

impl Coordination {
    /// Whether this node has the role and no vote yet, so that the group cannot count on it.
    pub(crate) fn is_joining(&self) -> bool {
        let vitals = self.member.as_ref().map(|vitals| vitals());
        vitals.is_some_and(|it| !it.is_voter() && it.report.state != served::State::Removed)
    }

    /// Whether every member votes, and follows the leader. It asks them all.
    pub(crate) async fn is_whole(&self) -> bool {
        Standing::of(&self.client.survey().await).healthy
    }
}

/// `None` if the metadata is in another kind of store.
type Group = State<Option<Client>>;

pub(crate) fn routes() -> Routes<Option<Client>> {
    Routes::new()
        .route("/geminga/v1/coord", get(status), Who::Superuser)
        .route(
            "/geminga/v1/coord/members/{member}",
            put(add).delete(remove),
            Who::Superuser,
        )
}

fn required(client: Option<Client>) -> Result<Client, ApiError> {
    let reason = "This cluster keeps its metadata in etcd or ZooKeeper, and has no coord role; \
                  use that store's own tools";
    client.ok_or_else(|| ApiError::new(StatusCode::METHOD_NOT_ALLOWED, reason))
}

async fn status(State(client): Group) -> Result<Json<Standing>, ApiError> {
    Ok(Json(Standing::of(&required(client)?.survey().await)))
}

/// Waits out an election. With too few voters for one, a change is refused at once.
async fn with_quorum(client: &Client) -> Result<Standing, ApiError> {
    let began = Instant::now();
    loop {
        let standing = Standing::of(&client.survey().await);
        let Some(trouble) = &standing.trouble else {
            return Ok(standing);
        };
        if !standing.could_elect() || began.elapsed() > ELECTION_PATIENCE {
            let reason = format!("Members cannot change without a quorum. {trouble}");
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason));
        }
        sleep(SURVEY_PAUSE).await;
    }
}

/// 202 means that the node is still being filled, and that the request must be repeated.
async fn add(
    State(client): Group,
    Name(address): Name,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    let client = required(client)?;
    check_address(&address)?;
    with_quorum(&client).await?;
    let added = timeout(CHANGE_PATIENCE, client.add(address.clone())).await;
    let (status, is_voter) = match added {
        Ok(added) => added.map(|()| (StatusCode::OK, true)).map_err(refusal)?,
        Err(_) => (StatusCode::ACCEPTED, false),
    };
    let answer = json!({ "address": address, "voter": is_voter });
    Ok((status, Json(answer)))
}

async fn remove(State(client): Group, Name(name): Name) -> Result<Json<Value>, ApiError> {
    let client = required(client)?;
    let standing = with_quorum(&client).await?;
    let (id, address) = standing.find(&name)?;
    let removed = timeout(CHANGE_PATIENCE, client.remove(id)).await;
    let unconfirmed = |_| {
        let reason = "The removal has not been confirmed, and may still happen; ask again";
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    };
    removed.map_err(unconfirmed)?.map_err(refusal)?;
    Ok(Json(json!({ "id": id.to_string(), "address": address })))
}

fn check_address(address: &str) -> Result<(), ApiError> {
    let is_whole = |it: Authority| !it.host().is_empty() && it.port_u16().is_some_and(|it| it > 0);
    let is_plain = address.len() <= ADDRESS_BYTES_MAX && !address.contains(['@', ',']);
    if is_plain && address.parse().is_ok_and(is_whole) {
        return Ok(());
    }
    let reason = "Name one node by the HOST:PORT of its peer port, such as node4.example.com:3181";
    Err(ApiError::new(StatusCode::BAD_REQUEST, reason))
}

fn refusal(error: MetadataError) -> ApiError {
    match error {
        MetadataError::Invalid(reason) => ApiError::new(StatusCode::PRECONDITION_FAILED, reason),
        error => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, error),
    }
}
