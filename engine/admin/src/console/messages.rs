//! A page of a topic's messages, unpacked and decoded by their schemas.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use geminga_broker::browse::{Browse, STRETCH_BYTES_MAX, Stretch};
use geminga_broker::schema::{Schema, SchemaVersion};
use geminga_broker::subscription::{MessageId, Target};
use geminga_broker::{BrokerError, TopicName};
use geminga_netproto::pulsar::message;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::listings;
use super::shown::{self, Presenter};
use crate::Api;
use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::extract::Query;
use crate::owner::OwnTopic;
use crate::subscriptions::check_single;

/// Each may hold some dozens of megabytes, and a processor.
static PAGES_AT_ONCE: Semaphore = Semaphore::const_new(2);
const TURN_PATIENCE: Duration = Duration::from_secs(5);

pub(super) fn routes() -> Routes<Api> {
    let path = "/geminga/v1/messages/{tenant}/{namespace}/{domain}/{topic}";
    Routes::new().route(path, get(page), Who::Consumer)
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Order {
    #[default]
    Newest,
    Oldest,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PageQuery {
    order: Order,
    from: Option<String>,
    time: Option<u64>,
    limit: Option<usize>,
    raw: bool,
    little_endian: bool,
}

/// `ledger:entry`, and then the index in a batch.
fn parse_id(text: &str) -> Option<(MessageId, Option<u32>)> {
    let mut numbers = text.trim().splitn(3, ':');
    let (ledger, entry) = (numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?);
    let index = numbers.next().map(str::parse).transpose().ok()?;
    Some((MessageId::new(ledger, entry), index))
}

impl PageQuery {
    fn start(&self) -> Result<(Target, Option<u32>), BrokerError> {
        let malformed = |reason: &str| BrokerError::Malformed(reason.into());
        Ok(match (&self.from, self.time, self.order) {
            (Some(_), Some(_), _) => return Err(malformed("Give from or time, but not both")),
            (Some(id), ..) => {
                let wrong = || malformed("A message's id is LEDGER:ENTRY or LEDGER:ENTRY:INDEX");
                let (id, index) = parse_id(id).ok_or_else(wrong)?;
                (Target::Id(id), index)
            }
            (_, Some(ms), Order::Oldest) => (Target::Time(ms), None),
            (_, Some(ms), Order::Newest) => (Target::Time(ms.saturating_add(1)), None),
            (.., Order::Oldest) => (Target::Id(MessageId::EARLIEST), None),
            (.., Order::Newest) => (Target::Id(MessageId::LATEST), None),
        })
    }
}

async fn page(
    State(api): State<Api>,
    OwnTopic(topic): OwnTopic,
    Query(query): Query<PageQuery>,
) -> Result<Json<Value>, ApiError> {
    let (limit, (from, index)) = (listings::limit(query.limit)?, query.start()?);
    let start = match (&from, index) {
        (Target::Id(id), Some(index)) => Some((*id, index)),
        _ => None,
    };
    let backwards = query.order == Order::Newest;
    check_single(&api, &topic).await?;
    let busy = |_| BrokerError::NotReady("The broker is busy showing other messages");
    let turn = timeout(TURN_PATIENCE, PAGES_AT_ONCE.acquire());
    let turn = turn.await.map_err(busy)?;
    let browse = Browse {
        from,
        backwards,
        messages: limit as u64,
    };
    let stretch = api.broker.browse(topic.clone(), browse).await?;
    let schemas = match query.raw {
        true => None,
        false => Some(schemas_of(&api, &topic, &stretch).await?),
    };
    let page = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        let mut presenter = Presenter::new(schemas, query.little_endian, limit);
        fill(&mut presenter, stretch, start, backwards, limit)
    });
    let failed = |error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, error);
    page.await.map(Json).map_err(failed)
}

/// By the version that an entry names. Under `None` is the latest.
async fn schemas_of(
    api: &Api,
    topic: &TopicName,
    stretch: &Stretch,
) -> Result<BTreeMap<Option<u64>, Option<Schema>>, BrokerError> {
    let mut schemas = BTreeMap::new();
    for it in &stretch.entries {
        if let Ok((metadata, _)) = message::open(&it.entry.stored) {
            schemas.insert(shown::schema_version(&metadata), None);
        }
    }
    for (version, schema) in &mut schemas {
        let found = api.broker.schema(topic.clone(), version.map(SchemaVersion));
        *schema = match found.await {
            Ok(stored) => Some(stored.schema),
            Err(BrokerError::Missing(_)) => None,
            Err(error) => return Err(error),
        };
    }
    Ok(schemas)
}

/// `start` is the member of a batch with which the page begins.
fn fill(
    presenter: &mut Presenter,
    stretch: Stretch,
    start: Option<(MessageId, u32)>,
    backwards: bool,
    limit: usize,
) -> Value {
    let (mut messages, mut next) = (Vec::new(), stretch.next.map(|id| id.to_string()));
    let mut unpacked_bytes = 0;
    'entries: for browsed in stretch.entries {
        if unpacked_bytes >= STRETCH_BYTES_MAX {
            next = Some(format!("{}:{}", browsed.entry.ledger, browsed.entry.entry));
            break;
        }
        let entry = shown::Entry::unpack(browsed);
        unpacked_bytes += entry.unpacked_bytes();
        let first = start.filter(|(id, _)| entry.has_id(id));
        let mut indexes = match (first.map(|(_, index)| index as usize), backwards) {
            (Some(first), true) => 0..entry.message_count().min(first + 1),
            (Some(first), false) => first..entry.message_count(),
            (None, _) => 0..entry.message_count(),
        };
        while let Some(index) = match backwards {
            true => indexes.next_back(),
            false => indexes.next(),
        } {
            if messages.len() == limit {
                next = Some(entry.id_of(index));
                break 'entries;
            }
            messages.push(presenter.show(&entry, index));
        }
    }
    json!({ "messages": messages, "next": next })
}
