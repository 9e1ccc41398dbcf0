//! Tenants, namespaces, topics and grants: searched, a page at a time.

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::routing::get;
use axum::{Extension, Json};
use geminga_broker::catalog::search::{Page, Search};
use geminga_broker::{BrokerError, Level, NamespaceName, TenantName};
use serde::Deserialize;
use serde_json::{Value, json};

use super::activity::Sums;
use crate::Api;
use crate::access::{Caller, Routes, Who};
use crate::error::ApiError;
use crate::extract::{Query, Scope, Tenant};

const LIMIT_DEFAULT: usize = 25;
pub(super) const LIMIT_MAX: usize = 100;

type Reply = Result<Json<Value>, ApiError>;

pub(super) fn routes() -> Routes<Api> {
    Routes::new()
        .route("/geminga/v1/tenants", get(tenants), Who::AnyRole)
        .route("/geminga/v1/grants", get(grants), Who::AnyRole)
        .route(
            "/geminga/v1/namespaces/{tenant}",
            get(namespaces),
            Who::Admin,
        )
        .route(
            "/geminga/v1/topics/{tenant}/{namespace}",
            get(topics),
            Who::User,
        )
}

pub(super) fn limit(asked: Option<usize>) -> Result<usize, BrokerError> {
    let limit = Some(asked.unwrap_or(LIMIT_DEFAULT)).filter(|it| (1..=LIMIT_MAX).contains(it));
    limit.ok_or_else(|| BrokerError::Malformed(format!("The limit must be 1 to {LIMIT_MAX}")))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ListingQuery {
    search: String,
    after: Option<String>,
    limit: Option<usize>,
    figures: bool,
}

struct Listing {
    search: Search,
    /// Whether each item is to have its figures, for which every broker is asked.
    figures: bool,
}

impl FromRequestParts<Api> for Listing {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        let Query(query) = Query::<ListingQuery>::from_request_parts(parts, api).await?;
        let search = Search {
            text: query.search,
            after: query.after,
            limit: limit(query.limit)?,
        };
        let figures = query.figures;
        Ok(Self { search, figures })
    }
}

async fn answer(
    api: &Api,
    items: Vec<(Level, Value)>,
    next: Option<String>,
    figures: bool,
) -> Reply {
    let (levels, mut items): (Vec<_>, Vec<_>) = items.into_iter().unzip();
    let mut silent = Vec::new();
    if figures && !levels.is_empty() {
        let sums = Sums::of(api, levels).await?;
        for (item, activity) in items.iter_mut().zip(sums.activities) {
            item["figures"] = json!(activity.total);
        }
        silent = sums.silent;
    }
    Ok(Json(
        json!({ "items": items, "next": next, "silentBrokers": silent }),
    ))
}

/// Those that the caller administers.
async fn tenants(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    Listing { search, figures }: Listing,
) -> Reply {
    let admin = caller.principal().filter(|it| !it.is_superuser);
    let admin = admin.map(|it| it.role.clone());
    let Page { items, next } = api.broker.search_tenants(admin, search).await?;
    let mut rows = Vec::new();
    for (name, tenant) in items {
        let mut item = json!(tenant);
        item["name"] = json!(name);
        rows.push((Level::Tenant(TenantName::new(&name)?), item));
    }
    answer(&api, rows, next, figures).await
}

async fn namespaces(
    State(api): State<Api>,
    Tenant(tenant): Tenant,
    Listing { search, figures }: Listing,
) -> Reply {
    let Page { items, next } = api.broker.search_namespaces(tenant, search).await?;
    let mut rows = Vec::new();
    for name in items {
        let level = Level::Namespace(NamespaceName::parse(&name)?);
        rows.push((level, json!({ "name": name })));
    }
    answer(&api, rows, next, figures).await
}

async fn topics(
    State(api): State<Api>,
    scope: Scope,
    Listing { search, figures }: Listing,
) -> Reply {
    let Page { items, next } = api.broker.search_topics(scope.namespace, search).await?;
    let rows = items.into_iter().map(|(topic, partitions)| {
        let item = json!({ "name": topic.to_string(), "partitions": partitions });
        (Level::Topic(topic), item)
    });
    answer(&api, rows.collect(), next, figures).await
}

/// The caller's own.
async fn grants(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    Listing { search, figures }: Listing,
) -> Reply {
    // One on a tenant, or for functions alone, would show more than it allows.
    if figures {
        return Err(BrokerError::Malformed("Grants have no figures".into()).into());
    }
    let Some(principal) = caller.principal() else {
        return answer(&api, Vec::new(), None, false).await;
    };
    let role = principal.role.clone();
    let Page { items, next } = api.broker.search_grants(role, search).await?;
    let rows = items.into_iter().filter_map(|(level, actions)| {
        let (kind, name) = match &level {
            Level::Brokers => return None,
            Level::Tenant(name) => ("tenant", name.to_string()),
            Level::Namespace(name) => ("namespace", name.to_string()),
            Level::Topic(name) => ("topic", name.to_string()),
        };
        let item = json!({ "name": name, "level": kind, "actions": actions });
        Some((level, item))
    });
    answer(&api, rows.collect(), next, false).await
}
