//! Looking at a topic's messages without consuming them.

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use geminga_broker::TopicName;
use geminga_broker::subscription::{MessageId, Peek, StoredMessage};
use geminga_netproto::pulsar::{compression, message};
use serde::Deserialize;
use serde_json::{Value, json};

use super::headers;
use super::parameters::{Number, Place, Subscription};
use super::partitions::check_single;
use crate::Api;
use crate::access::origin;
use crate::error::ApiError;
use crate::extract::{Body, Path, Query};
use crate::owner::OwnTopic;

/// The most that an entry is decompressed to.
const BODY_BYTES_MAX: usize = 64 << 20;

pub(super) async fn peek(
    State(api): State<Api>,
    request: HeaderMap,
    OwnTopic(topic): OwnTopic,
    Subscription(subscription): Subscription,
    position: Number,
) -> Result<Response, ApiError> {
    origin::check_creating_read(&request)?;
    let skip = position.at_least(1, "The position")? - 1;
    show(&api, topic, Peek::Unacked { subscription, skip }).await
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ExamineQuery {
    initial_position: Option<String>,
    message_position: i64,
}

pub(super) async fn examine(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Query(query): Query<ExamineQuery>,
) -> Result<Response, ApiError> {
    let skip = query.message_position.max(1).cast_unsigned() - 1;
    let from = query.initial_position.map(|it| it.to_ascii_lowercase());
    let peek = match from.as_deref() {
        Some("earliest") => Peek::FromEarliest { skip },
        Some("latest") | None => Peek::FromLatest { skip },
        Some(_) => {
            let reason = "initialPosition must be earliest or latest";
            return Err(ApiError::new(StatusCode::PRECONDITION_FAILED, reason));
        }
    };
    show(&api, topic, peek).await
}

#[derive(Deserialize)]
pub(super) struct EntryPath {
    ledger: i64,
    entry: i64,
}

pub(super) async fn by_id(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Path(EntryPath { ledger, entry }): Path<EntryPath>,
) -> Result<Response, ApiError> {
    show(&api, topic, Peek::Id(MessageId::new(ledger, entry))).await
}

pub(super) async fn id_at_time(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    time_ms: Number,
) -> Result<Json<Value>, ApiError> {
    check_single(&api, &topic).await?;
    let (id, partition) = api.broker.message_id_at(topic, time_ms.or_zero()).await?;
    Ok(Json(json!({
        "ledgerId": id.ledger,
        "entryId": id.entry,
        "partitionIndex": partition.map_or(-1, i64::from),
    })))
}

pub(super) async fn backlog_size(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    place: Body<Place>,
) -> Result<Json<u64>, ApiError> {
    let id = place.required()?.id();
    check_single(&api, &topic).await?;
    Ok(Json(api.broker.backlog_bytes(topic, id).await?))
}

async fn show(api: &Api, topic: TopicName, peek: Peek) -> Result<Response, ApiError> {
    check_single(api, &topic).await?;
    let found = api.broker.peek(topic, peek).await?;
    let rendered = tokio::task::spawn_blocking(move || render(&found)).await;
    let mut response =
        rendered.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error))??;
    response.extensions_mut().extend(headers::spelling().await);
    Ok(response)
}

/// The body is the payload, decompressed if that can be done. A batch keeps its framing.
fn render(found: &StoredMessage) -> Result<Response, ApiError> {
    let unreadable = |error: &dyn std::error::Error| {
        let reason = format!("Its producer sent an entry that cannot be shown: {error}");
        ApiError::new(StatusCode::UNPROCESSABLE_ENTITY, reason)
    };
    let (metadata, body) = message::open(&found.stored).map_err(|error| unreadable(&error))?;
    let is_opaque = !metadata.encryption_keys.is_empty() || metadata.num_chunks_from_msg() > 1;
    let body: Bytes = match is_opaque {
        true => body,
        false => compression::decompress(&metadata, &body, BODY_BYTES_MAX)
            .map_err(|error| unreadable(&error))?,
    };
    Ok((headers::of(found, &metadata, body.len()), body).into_response())
}
