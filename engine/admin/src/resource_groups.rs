//! Resource groups: rates that many namespaces share. Joining one is a policy.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::get;
use geminga_broker::quota::ResourceGroup;

use crate::Api;
use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::extract::{Body, Name};

pub(crate) fn routes() -> Routes<Api> {
    Routes::new()
        .route("/admin/v2/resourcegroups", get(list), Who::Superuser)
        .route(
            "/admin/v2/resourcegroups/{group}",
            get(describe).put(put).delete(delete),
            Who::Superuser,
        )
}

async fn list(State(api): State<Api>) -> Result<Json<Vec<String>>, ApiError> {
    Ok(Json(api.broker.resource_groups().await?))
}

async fn describe(
    State(api): State<Api>,
    Name(name): Name,
) -> Result<Json<ResourceGroup>, ApiError> {
    Ok(Json(api.broker.resource_group(name).await?))
}

async fn put(
    State(api): State<Api>,
    Name(name): Name,
    body: Body<ResourceGroup>,
) -> Result<StatusCode, ApiError> {
    api.broker
        .put_resource_group(name, body.required()?)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete(State(api): State<Api>, Name(name): Name) -> Result<StatusCode, ApiError> {
    api.broker.delete_resource_group(name).await?;
    Ok(StatusCode::NO_CONTENT)
}
