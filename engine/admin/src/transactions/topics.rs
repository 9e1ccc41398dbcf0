//! What a topic and its subscriptions hold of transactions.

use axum::Json;
use axum::extract::State;
use axum::http::Method;
use axum::routing::get;
use geminga_broker::subscription::MessageId;
use geminga_broker::transaction::{Question, TxnId};
use geminga_broker::{Owner, TopicName};
use serde::Deserialize;
use serde_json::Value;

use super::{BASE, Extras, TXN, Txn};
use crate::Api;
use crate::access::{Routes, Who};
use crate::error::{ApiError, Reply};
use crate::extract::{Path, Query};
use crate::owner::{self, Call, OwnTopic, encoded};

const IN_BUFFER: &str = "transactionInBufferStats";
const IN_PENDING_ACKS: &str = "transactionInPendingAckStats";

pub(super) fn routes() -> Routes<Api> {
    let routes = [
        ("transactionBufferStats", String::new(), get(buffer)),
        (
            "transactionBufferInternalStats",
            String::new(),
            get(buffer_log),
        ),
        (IN_BUFFER, format!("/{TXN}"), get(in_buffer)),
        (
            "pendingAckStats",
            "/{subscription}".into(),
            get(pending_acks),
        ),
        (
            "pendingAckInternalStats",
            "/{subscription}".into(),
            get(pending_ack_log),
        ),
        (
            IN_PENDING_ACKS,
            format!("/{{subscription}}/{TXN}"),
            get(in_pending_acks),
        ),
        (
            "positionStatsInPendingAck",
            "/{subscription}/{ledger}/{entry}".into(),
            get(position),
        ),
    ];
    (routes.into_iter()).fold(Routes::new(), |routes, (name, rest, handler)| {
        let path = format!("{BASE}/{name}/{{tenant}}/{{namespace}}/{{topic}}{rest}");
        routes.route(&path, handler, Who::User)
    })
}

/// Unlike on the routes of subscriptions, tools encode this name only once.
#[derive(Deserialize)]
struct Named {
    subscription: String,
}

async fn answer(api: Api, topic: TopicName, question: Question) -> Reply {
    Ok(Json(
        api.broker.inspect_transactions(topic, question).await?,
    ))
}

async fn buffer(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Query(extras): Query<Extras>,
) -> Reply {
    extras.refuse()?;
    answer(api, topic, Question::Buffer).await
}

async fn buffer_log(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Query(extras): Query<Extras>,
) -> Reply {
    extras.refuse()?;
    answer(api, topic, Question::BufferLog).await
}

async fn in_buffer(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Path(txn): Path<Txn>,
) -> Reply {
    answer(api, topic, Question::InBuffer(txn.into())).await
}

async fn pending_acks(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Path(named): Path<Named>,
    Query(extras): Query<Extras>,
) -> Reply {
    extras.refuse()?;
    answer(api, topic, Question::PendingAcks(named.subscription)).await
}

async fn pending_ack_log(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Path(named): Path<Named>,
    Query(extras): Query<Extras>,
) -> Reply {
    extras.refuse()?;
    answer(api, topic, Question::PendingAckLog(named.subscription)).await
}

async fn in_pending_acks(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Path(named): Path<Named>,
    Path(txn): Path<Txn>,
) -> Reply {
    let question = Question::InPendingAcks(named.subscription, txn.into());
    answer(api, topic, question).await
}

#[derive(Deserialize)]
struct Entry {
    subscription: String,
    ledger: i64,
    entry: i64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Member {
    batch_index: Option<i32>,
}

async fn position(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Path(at): Path<Entry>,
    Query(member): Query<Member>,
) -> Reply {
    let id = MessageId {
        // A message that is not in a batch has the index -1.
        batch_index: member.batch_index.and_then(|index| index.try_into().ok()),
        ..MessageId::new(at.ledger, at.entry)
    };
    answer(api, topic, Question::Position(at.subscription, id)).await
}

/// What a topic of any broker holds of a transaction: its messages, or its acks on a subscription.
pub(super) async fn part_of(
    api: &Api,
    id: TxnId,
    topic: &TopicName,
    subscription: Option<&str>,
) -> Result<Value, ApiError> {
    let place = format!("{}/{}", topic.namespace(), encoded(topic.local_name()));
    let (route, question) = match subscription {
        None => (format!("{IN_BUFFER}/{place}"), Question::InBuffer(id)),
        Some(name) => (
            format!("{IN_PENDING_ACKS}/{place}/{}", encoded(name)),
            Question::InPendingAcks(name.into(), id),
        ),
    };
    // These paths have no room for a domain.
    let owner = match topic.is_persistent() {
        true => api.broker.find_owner(topic.clone(), false).await?,
        false => Owner::Here,
    };
    match owner {
        Owner::Here => Ok(answer(api.clone(), topic.clone(), question).await?.0),
        Owner::Elsewhere(owner) => {
            let route = format!("{BASE}/{route}/{}/{}", id.coordinator, id.sequence);
            owner::ask_broker(api, &owner, Call::new(Method::GET, route)).await
        }
    }
}
