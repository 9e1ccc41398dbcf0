//! The schema registry. Any broker answers for any topic.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{FromRequest, FromRequestParts, Path, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use geminga_broker::BrokerError;
use geminga_broker::schema::{SCHEMA_BYTES_MAX, Schema, SchemaVersion, StoredSchema, type_name};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::Api;
use crate::access::{Routes, Who};
use crate::error::{ApiError, Reply};
use crate::extract::{Body, Deletion, Query, Topic};

/// A schema is JSON inside a JSON string, where its quotes and line breaks take twice the room.
const UPLOAD_BYTES_MAX: usize = 2 * SCHEMA_BYTES_MAX + 1024;

type Accepted = Result<(StatusCode, Json<Value>), ApiError>;

pub(crate) fn routes() -> Routes<Api> {
    let path = |rest: &str| format!("/admin/v2/schemas/{{tenant}}/{{namespace}}/{{topic}}/{rest}");
    Routes::new()
        // An upload needs no topic and overrides `isAllowAutoUpdateSchema`, so it is not for producers.
        .route(
            &path("schema"),
            get(latest).post(upload).delete(delete),
            (Who::User, Who::Admin),
        )
        .route(&path("schema/{version}"), get(numbered), Who::User)
        .route(&path("schemas"), get(all), Who::User)
        .route(&path("metadata"), get(metadata), Who::User)
        .route(&path("compatibility"), post(test), Who::User)
        .route(&path("version"), post(find), Who::User)
        .with_bodies_up_to(UPLOAD_BYTES_MAX)
}

/// The schema in a request's body.
struct Upload(Schema);

impl FromRequest<Api> for Upload {
    type Rejection = ApiError;

    async fn from_request(request: Request, api: &Api) -> Result<Self, ApiError> {
        #[derive(Deserialize)]
        struct Payload {
            r#type: String,
            schema: Option<String>,
            properties: Option<BTreeMap<String, String>>,
        }
        let Body(payload) = Body::<Payload>::from_request(request, api).await?;
        let payload = payload.ok_or_else(|| {
            ApiError::new(
                StatusCode::BAD_REQUEST,
                "The body must have a \"type\" and a \"schema\"",
            )
        })?;
        let (text, properties) = (
            payload.schema.unwrap_or_default(),
            payload.properties.unwrap_or_default(),
        );
        Ok(Self(Schema::from_text(&payload.r#type, &text, properties)?))
    }
}

/// The version in a request's path.
#[derive(Deserialize)]
struct Numbered {
    version: i64,
}

impl FromRequestParts<Api> for Numbered {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        let Path(numbered) = (Path::from_request_parts(parts, api).await)
            .map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "A version is a number"))?;
        Ok(numbered)
    }
}

fn describe(stored: &StoredSchema) -> Result<Value, BrokerError> {
    Ok(json!({
        "version": stored.version.0,
        "type": type_name(stored.schema.kind),
        "timestamp": stored.registered_ms,
        "data": stored.schema.text()?,
        "properties": stored.schema.properties,
    }))
}

/// Pulsar writes -1 for none.
fn version_or_none(version: Option<SchemaVersion>) -> Json<Value> {
    Json(json!({ "version": version.map_or(-1, |version| version.0.cast_signed()) }))
}

async fn latest(State(api): State<Api>, Topic(topic): Topic) -> Reply {
    Ok(Json(describe(&api.broker.schema(topic, None).await?)?))
}

async fn numbered(
    State(api): State<Api>,
    Topic(topic): Topic,
    Numbered { version }: Numbered,
) -> Reply {
    let absent = |_| BrokerError::Missing(format!("Schema not found: no version is {version}"));
    let version = SchemaVersion(u64::try_from(version).map_err(absent)?);
    Ok(Json(describe(
        &api.broker.schema(topic, Some(version)).await?,
    )?))
}

async fn all(State(api): State<Api>, Topic(topic): Topic) -> Reply {
    let all = api.broker.schemas(topic).await?;
    let all = all.iter().map(describe).collect::<Result<Vec<_>, _>>()?;
    Ok(Json(json!({ "getSchemaResponses": all })))
}

/// Pulsar tells here which ledger holds each version. Ours are in no ledger.
async fn metadata(State(api): State<Api>, Topic(topic): Topic) -> Reply {
    let entry =
        |version: SchemaVersion| json!({ "ledgerId": -1, "entryId": -1, "version": version.0 });
    let index: Vec<_> = api
        .broker
        .schema_versions(topic)
        .await?
        .into_iter()
        .map(entry)
        .collect();
    let latest = index
        .last()
        .ok_or(BrokerError::Missing("Schema not found".into()))?;
    Ok(Json(json!({ "info": latest, "index": index })))
}

async fn upload(State(api): State<Api>, Topic(topic): Topic, Upload(schema): Upload) -> Reply {
    let version = api.broker.upload_schema(topic, schema).await?;
    Ok(Json(json!({ "version": { "version": version.0 } })))
}

/// An incompatible schema is an error, as in Pulsar, whose callers never meet `false` here.
async fn test(State(api): State<Api>, Topic(topic): Topic, Upload(schema): Upload) -> Accepted {
    let strategy = api.broker.test_schema(topic, schema).await?;
    let verdict = json!({ "compatibility": true, "schemaCompatibilityStrategy": strategy });
    Ok((StatusCode::ACCEPTED, Json(verdict)))
}

async fn find(State(api): State<Api>, Topic(topic): Topic, Upload(schema): Upload) -> Accepted {
    let version = api.broker.find_schema(topic, schema).await?;
    Ok((StatusCode::ACCEPTED, version_or_none(version)))
}

async fn delete(
    State(api): State<Api>,
    Topic(topic): Topic,
    Query(query): Query<Deletion>,
) -> Reply {
    Ok(version_or_none(
        api.broker.delete_schemas(topic, query.force).await?,
    ))
}
