//! Listing bookies, and orders for them and for ledgers. Pulsar has no such routes, so they have a
//! path of their own.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{any, get, put};
use geminga_bookie::Duty;
use geminga_ledger_client::{Advert, OrderError, Quorum, Roster, Standing};
use serde_json::{Value, json};

use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::extract::Name;

/// With the cluster's default quorum.
type Bookies = State<(Roster, Quorum)>;

pub(crate) fn routes() -> Routes<(Roster, Quorum)> {
    let read_only = put(|state, name| set_read_only(state, name, true))
        .delete(|state, name| set_read_only(state, name, false));
    Routes::new()
        .route("/geminga/v1/bookies", get(list), Who::Superuser)
        .route(
            "/geminga/v1/bookies/{bookie}/read-only",
            read_only,
            Who::Superuser,
        )
        .route(
            "/geminga/v1/bookies/{bookie}/decommission",
            put(decommission),
            Who::Superuser,
        )
        .route(
            "/geminga/v1/ledgers/{ledger}",
            get(crate::ledgers::show),
            Who::Superuser,
        )
        .route(
            "/geminga/v1/ledgers/{ledger}/force-close",
            put(force_close),
            Who::Superuser,
        )
}

pub(crate) fn routes_when_standalone() -> Routes {
    let refuse = async || {
        let reason = "This is a standalone server; the request is for a cluster's node";
        ApiError::new(StatusCode::METHOD_NOT_ALLOWED, reason)
    };
    Routes::new().route("/geminga/v1/{*rest}", any(refuse), Who::AnyRole)
}

async fn list(State((roster, quorum)): Bookies) -> Result<Json<Value>, ApiError> {
    let census = roster.census().await.map_err(OrderError::from)?;
    let bookies = census.bookies.iter().map(|(id, (standing, holding))| {
        let advert = standing.advert.as_ref();
        json!({
            "id": id.to_string(),
            "address": standing.address,
            "rack": advert.map(|it| &it.rack).filter(|it| !it.is_empty()),
            "state": state_of(standing),
            "freeBytes": advert.map(|it| it.free_bytes),
            "ledgers": holding.ledgers,
            "incompleteLedgers": holding.incomplete,
        })
    });
    Ok(Json(json!({
        "bookies": bookies.collect::<Vec<_>>(),
        "defaultQuorum": quorum,
        "ledgers": census.ledgers,
        "underReplicatedLedgers": census.under_replicated,
    })))
}

#[rustfmt::skip]
pub(crate) const STATES: [&str; 7] = ["writable", "full", "read-only", "leaving", "limbo", "down", "lost"];

/// One of [`STATES`].
pub(crate) fn state_of(standing: &Standing) -> &'static str {
    match (standing.duty, &standing.advert) {
        (Duty::Lost, _) => "lost",
        (_, None) => "down",
        (_, Some(Advert { in_limbo: true, .. })) => "limbo",
        (Duty::Leaving, _) => "leaving",
        (Duty::ReadOnly, _) => "read-only",
        (_, Some(Advert { is_full: true, .. })) => "full",
        _ => "writable",
    }
}

async fn set_read_only(
    State((roster, _)): Bookies,
    Name(name): Name,
    read_only: bool,
) -> Result<Json<Value>, ApiError> {
    let bookie = roster.find(&name)?;
    roster.set_read_only(bookie, read_only).await?;
    Ok(Json(json!({ "id": bookie.to_string() })))
}

async fn decommission(
    State((roster, quorum)): Bookies,
    Name(name): Name,
) -> Result<Json<Value>, ApiError> {
    let bookie = roster.find(&name)?;
    roster.decommission(bookie, quorum).await?;
    Ok(Json(json!({ "id": bookie.to_string() })))
}

async fn force_close(
    State((roster, _)): Bookies,
    Name(name): Name,
) -> Result<Json<Value>, ApiError> {
    let ledger = crate::ledgers::named(&name)?;
    roster.force_close(ledger).await?;
    Ok(Json(json!({ "ledger": ledger.0 })))
}

impl From<OrderError> for ApiError {
    fn from(error: OrderError) -> Self {
        let status = match error {
            OrderError::Unknown(_) => StatusCode::NOT_FOUND,
            OrderError::Refused(_) => StatusCode::PRECONDITION_FAILED,
            OrderError::Metadata(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}
