//! Showing where a ledger lies.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use geminga_bookie::LedgerId;
use geminga_ledger_client::{LedgerRecord, OrderError, Quorum, Roster};
use serde_json::{Map, Value, json};

use crate::bookies::state_of;
use crate::error::ApiError;
use crate::extract::Name;

pub(crate) fn named(name: &str) -> Result<LedgerId, ApiError> {
    let not_an_id = |_| ApiError::new(StatusCode::BAD_REQUEST, "A ledger's id is a decimal number");
    name.parse().map(LedgerId).map_err(not_an_id)
}

pub(crate) async fn show(
    State((roster, _)): State<(Roster, Quorum)>,
    Name(name): Name,
) -> Result<Json<Value>, ApiError> {
    let found = LedgerRecord::fetch(&roster.metadata, named(&name)?).await;
    let missing = || ApiError::new(StatusCode::NOT_FOUND, format!("There is no ledger {name}"));
    let (record, _) = found.map_err(OrderError::from)?.ok_or_else(missing)?;
    let fragments = record.fragments.iter().map(|fragment| {
        let ensemble: Vec<_> = fragment.ensemble.iter().map(ToString::to_string).collect();
        json!({ "firstEntry": fragment.first_entry, "ensemble": ensemble })
    });
    let (standings, doubtful) = (roster.standings(), record.doubtful());
    let bookies = record.bookies().into_iter().map(|id| {
        let standing = standings.get(&id);
        let bookie = json!({
            "address": standing.map(|it| &it.address),
            "state": standing.map_or("lost", state_of),
            "incomplete": doubtful.contains(&id),
        });
        (id.to_string(), bookie)
    });
    Ok(Json(json!({
        "bookies": Map::from_iter(bookies),
        "owner": record.owner,
        "quorum": record.quorum,
        "fragments": fragments.collect::<Vec<_>>(),
    })))
}
