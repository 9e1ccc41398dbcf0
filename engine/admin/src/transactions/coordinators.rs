//! The coordinators, and the transactions that they have not finished.
//!
//! They name every tenant's topics, so these routes are for superusers. Any broker answers, by
//! asking those that serve the coordinators.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, Method, StatusCode};
use axum::routing::{get, post};
use futures::future::{BoxFuture, join_all, try_join_all};
use futures::{FutureExt, StreamExt};
use geminga_broker::transaction::coordinator::TxnReport;
use geminga_broker::transaction::{COORDINATORS, TxnId, coordinator_topic};
use geminga_broker::{BrokerError, Owner};
use geminga_netproto::tls::Scheme;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use tokio::time::{Instant, timeout, timeout_at};

use super::{BASE, Extras, TXN, Txn, topics};
use crate::access::{Routes, Who};
use crate::error::{ApiError, Reply};
use crate::extract::{Path, Query};
use crate::owner::{self, Call};
use crate::{Api, lookup};

/// A transaction is often slow because one of its topics is, and that must not hide it. So this is
/// all the time that the topics of one coordinator's answer get.
const PARTS_TIME_MAX: Duration = Duration::from_secs(3);
const PARTS_AT_ONCE: usize = 16;

/// For a coordinator's answer, which may have to wait for its log. Another broker waits for longer.
const ANSWER_TIME_MAX: Duration = Duration::from_secs(10);
const LATE: BrokerError = BrokerError::NotReady("It did not answer in time");

pub(super) fn routes() -> Routes<Api> {
    let routes = [
        ("coordinators".to_owned(), get(list)),
        ("coordinatorStats".into(), get(stats)),
        (
            "coordinatorInternalStats/{coordinator}".into(),
            get(log_stats),
        ),
        ("slowTransactions/{number}".into(), get(slow)),
        (format!("transactionMetadata/{TXN}"), get(metadata)),
        (format!("abortTransaction/{TXN}"), post(abort)),
    ];
    (routes.into_iter()).fold(Routes::new(), |routes, (path, handler)| {
        routes.route(&format!("{BASE}/{path}"), handler, Who::Superuser)
    })
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Choice {
    coordinator_id: Option<u64>,
    /// Another broker asks, in the belief that this one serves the coordinator.
    authoritative: bool,
}

fn all() -> std::ops::Range<u64> {
    0..COORDINATORS.into()
}

/// Does `here` if this broker serves the coordinator, and otherwise has its owner answer `call`.
async fn at_coordinator(
    api: &Api,
    index: u64,
    choice: &Choice,
    call: Call,
    here: BoxFuture<'_, Result<Value, BrokerError>>,
) -> Result<Value, ApiError> {
    if !all().contains(&index) {
        let reason = format!("Transaction coordinator {index} does not exist");
        return Err(BrokerError::Missing(reason).into());
    }
    let owner = (api.broker).find_owner(coordinator_topic(index), choice.authoritative);
    let answer = match owner.await? {
        Owner::Here => {
            let answer = timeout(ANSWER_TIME_MAX, here).await;
            answer.unwrap_or(Err(LATE)).map_err(ApiError::from)
        }
        Owner::Elsewhere(_) if choice.authoritative => {
            Err(BrokerError::NotReady("It is moving").into())
        }
        Owner::Elsewhere(owner) => owner::ask_broker(api, &owner, call).await,
    };
    // The broker that was asked first adds the name.
    answer.map_err(
        |error| match error.status.is_server_error() && !choice.authoritative {
            true => ApiError::new(
                error.status,
                format!("Coordinator {index}: {}", error.reason),
            ),
            false => error,
        },
    )
}

async fn list(State(api): State<Api>, headers: HeaderMap) -> Reply {
    let mut coordinators = Vec::new();
    for index in all() {
        let owner = api.broker.find_owner(coordinator_topic(index), false);
        let (host, ports) = match owner.await? {
            Owner::Here => (
                lookup::own_host(&api, &headers)?,
                api.broker.identity().ports(),
            ),
            Owner::Elsewhere(owner) => (owner.host().to_owned(), owner.ports()),
        };
        let url = |scheme| ports.pulsar_url(scheme, &host);
        let url = url(Scheme::Plain).or_else(|| url(Scheme::Tls));
        coordinators.push(json!({ "id": index, "brokerServiceUrl": url }));
    }
    Ok(Json(coordinators.into()))
}

async fn stats(State(api): State<Api>, Query(choice): Query<Choice>) -> Reply {
    let of = |index: u64| {
        let route = format!("{BASE}/coordinatorStats?coordinatorId={index}");
        let here = api.broker.coordinator_stats(index).boxed();
        at_coordinator(&api, index, &choice, Call::new(Method::GET, route), here)
    };
    Ok(Json(match choice.coordinator_id {
        Some(index) => of(index).await?,
        None => {
            let failed = |error: ApiError| json!({ "state": "Unavailable", "error": error.reason });
            let stats = join_all(all().map(of)).await.into_iter();
            let stats = stats.map(|it| it.unwrap_or_else(failed));
            all().map(|index| index.to_string()).zip(stats).collect()
        }
    }))
}

async fn log_stats(
    State(api): State<Api>,
    Path(index): Path<u64>,
    Query(choice): Query<Choice>,
    Query(extras): Query<Extras>,
) -> Reply {
    extras.refuse()?;
    let call = Call::new(
        Method::GET,
        format!("{BASE}/coordinatorInternalStats/{index}"),
    );
    let here = api.broker.coordinator_log_stats(index).boxed();
    Ok(Json(
        at_coordinator(&api, index, &choice, call, here).await?,
    ))
}

async fn slow(
    State(api): State<Api>,
    Path(age_ms): Path<u64>,
    Query(choice): Query<Choice>,
) -> Reply {
    let (api, choice) = (&api, &choice);
    let of = |index: u64| {
        let route = format!("{BASE}/slowTransactions/{age_ms}?coordinatorId={index}");
        let here = async move {
            let reports = api.broker.slow_transactions(index, age_ms).await?;
            let ids: Vec<_> = reports.iter().map(|it| it.id.to_string()).collect();
            let described = describe(api, reports).await;
            Ok(Value::from_iter(ids.into_iter().zip(described)))
        };
        at_coordinator(
            api,
            index,
            choice,
            Call::new(Method::GET, route),
            here.boxed(),
        )
    };
    if let Some(index) = choice.coordinator_id {
        return of(index).await.map(Json);
    }
    let mut found = Map::new();
    for part in try_join_all(all().map(of)).await? {
        if let Value::Object(part) = part {
            found.extend(part);
        }
    }
    Ok(Json(found.into()))
}

fn call_about(method: Method, name: &str, id: TxnId) -> Call {
    let route = format!("{BASE}/{name}/{}/{}", id.coordinator, id.sequence);
    Call::new(method, route)
}

async fn metadata(
    State(api): State<Api>,
    Path(txn): Path<Txn>,
    Query(choice): Query<Choice>,
) -> Reply {
    let id = TxnId::from(txn);
    let call = call_about(Method::GET, "transactionMetadata", id);
    let here = async {
        let report = api.broker.transaction(id).await?;
        Ok(describe(&api, vec![report]).await.remove(0))
    };
    let described = at_coordinator(&api, id.coordinator, &choice, call, here.boxed());
    Ok(Json(described.await?))
}

async fn abort(
    State(api): State<Api>,
    Path(txn): Path<Txn>,
    Query(choice): Query<Choice>,
) -> Result<StatusCode, ApiError> {
    let id = TxnId::from(txn);
    let call = call_about(Method::POST, "abortTransaction", id);
    let here = async { (api.broker.abort_transaction(id).await).map(|()| Value::Null) };
    at_coordinator(&api, id.coordinator, &choice, call, here.boxed()).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Each as Pulsar's `TransactionMetadata`, with what its topics say of it, or else their `error`.
async fn describe(api: &Api, reports: Vec<TxnReport>) -> Vec<Value> {
    let (mut described, mut parts) = (Vec::new(), Vec::new());
    for (index, report) in reports.into_iter().enumerate() {
        described.push(json!({
            "txnId": report.id.to_string(),
            "status": report.status,
            "owner": report.owner,
            "openTimestamp": report.opened_ms,
            // Despite its name, Pulsar gives the length of the time-out here.
            "timeoutAt": report.timeout_ms,
            "producedPartitions": {},
            "ackedPartitions": {},
        }));
        parts.extend((report.parts.into_iter()).map(|part| (index, report.id, part)));
    }
    let until = Instant::now() + PARTS_TIME_MAX;
    let asked = parts.into_iter().map(|(index, id, part)| async move {
        let mut answer = None;
        if Instant::now() < until {
            let asking = topics::part_of(api, id, &part.topic, part.subscription.as_deref());
            answer = timeout_at(until, asking).await.ok();
        }
        let said = match answer {
            Some(Ok(said)) => said,
            Some(Err(error)) => json!({ "error": error.reason }),
            None => json!({ "error": "The topic did not answer in time" }),
        };
        (index, part, said)
    });
    let mut answers = futures::stream::iter(Vec::from_iter(asked)).buffer_unordered(PARTS_AT_ONCE);
    while let Some((index, part, said)) = answers.next().await {
        match &part.subscription {
            None => described[index]["producedPartitions"][&part.name] = said,
            Some(name) => described[index]["ackedPartitions"][&part.name][name] = said,
        }
    }
    described
}
