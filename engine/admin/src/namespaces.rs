//! Tenants, namespaces and their bundles.

use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, put};
use axum::{Extension, Json};
use futures::{StreamExt, TryStreamExt};
use geminga_broker::permission::Need;
use geminga_broker::{BrokerError, BundleRange, Level, NamespaceName, Policy, policy};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::access::{Caller, Routes, Who};
use crate::error::{ApiError, Done};
use crate::extract::{Body, Deletion, Query, Scope, Tenant, path};
use crate::{Api, NAMESPACE, TENANT, operations, policies};

const DELETIONS_AT_ONCE: usize = 16;

/// Those that Pulsar's `Policies` has inside `auth_policies`.
const GRANT_FIELDS: [&str; 2] = ["namespace_auth", "subscription_auth_roles"];

pub(crate) fn routes() -> Routes<Api> {
    Routes::new()
        .route("/admin/v2/tenants", get(list_tenants), Who::Superuser)
        .route(
            TENANT,
            get(tenant)
                .put(create_tenant)
                .post(update_tenant)
                .delete(delete_tenant),
            (Who::Admin, Who::Superuser),
        )
        .route("/admin/v2/namespaces/{tenant}", get(list), Who::Admin)
        .route(
            NAMESPACE,
            get(policies).put(create).delete(delete),
            Who::Admin,
        )
        .route(&format!("{NAMESPACE}/unload"), put(unload), Who::Superuser)
        .route(&format!("{NAMESPACE}/bundles"), get(bundles), Who::User)
        .route(
            &format!("{NAMESPACE}/{{bundle}}/unload"),
            put(unload_bundle),
            Who::Superuser,
        )
        .route(
            &format!("{NAMESPACE}/{{bundle}}/split"),
            put(split_bundle),
            Who::Superuser,
        )
}

async fn list_tenants(State(api): State<Api>) -> Result<Json<Vec<String>>, ApiError> {
    Ok(Json(api.broker.tenants().await?))
}

async fn tenant(
    State(api): State<Api>,
    Tenant(name): Tenant,
) -> Result<Json<geminga_broker::Tenant>, ApiError> {
    Ok(Json(api.broker.tenant(name).await?))
}

async fn create_tenant(
    State(api): State<Api>,
    Tenant(name): Tenant,
    Body(tenant): Body<geminga_broker::Tenant>,
) -> Done {
    api.broker
        .create_tenant(name, tenant.unwrap_or_default())
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn update_tenant(
    State(api): State<Api>,
    Tenant(name): Tenant,
    body: Body<geminga_broker::Tenant>,
) -> Done {
    api.broker.update_tenant(name, body.required()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn delete_tenant(
    State(api): State<Api>,
    Tenant(name): Tenant,
    Query(Deletion { force }): Query<Deletion>,
) -> Done {
    if force {
        for namespace in api.broker.namespaces(name.clone()).await? {
            unless_gone(delete_namespace(&api, NamespaceName::parse(&namespace)?, true).await)?;
        }
    }
    api.broker.delete_tenant(name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What someone else has deleted meanwhile needs no deleting.
fn unless_gone(deleted: Result<(), ApiError>) -> Result<(), ApiError> {
    match deleted {
        Err(error) if error.status == StatusCode::NOT_FOUND => Ok(()),
        other => other,
    }
}

async fn list(State(api): State<Api>, Tenant(name): Tenant) -> Result<Json<Vec<String>>, ApiError> {
    Ok(Json(api.broker.namespaces(name).await?))
}

/// Pulsar's `Policies`. Go also sends a bare `BundlesData` in its place.
#[derive(Default, Deserialize)]
struct NewNamespace {
    bundles: Option<NewBundles>,
    #[serde(flatten)]
    bare_bundles: NewBundles,
    #[serde(flatten)]
    fields: Map<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NewBundles {
    num_bundles: Option<u32>,
    boundaries: Option<Vec<String>>,
}

impl NewBundles {
    fn count(self) -> Result<Option<u32>, BrokerError> {
        let boundaries = self.boundaries.unwrap_or_default();
        let count = boundaries.len().saturating_sub(1) as u64;
        let is_even = |(index, text): (u64, &String)| {
            let hash = if index == count {
                u32::MAX.into()
            } else {
                (1 << 32) / count * index
            };
            text.eq_ignore_ascii_case(&format!("{hash:#010x}"))
        };
        match count {
            0 => Ok(self.num_bundles.filter(|&count| count > 0)),
            _ if (0..).zip(&boundaries).all(is_even) => Ok(Some(count as u32)),
            _ => Err(BrokerError::Unsupported("uneven bundle boundaries")),
        }
    }
}

async fn create(
    State(api): State<Api>,
    Extension(caller): Extension<Caller>,
    scope: Scope,
    Body(body): Body<NewNamespace>,
) -> Done {
    let NewNamespace {
        bundles,
        bare_bundles,
        mut fields,
    } = body.unwrap_or_default();
    // Tools write no cluster as one with an empty name.
    if let Some(Value::Array(clusters)) = fields.get_mut("replication_clusters") {
        clusters.retain(|name| name != "");
    }
    for field in GRANT_FIELDS {
        let grants =
            (fields.get_mut("auth_policies")).and_then(|all| all.as_object_mut()?.remove(field));
        fields.extend(grants.map(|grants| (field.into(), grants)));
    }
    for policy in Vec::from_iter(policy::named_by(&fields)) {
        let need = Need::Policy(Level::Namespace(scope.namespace.clone()), policy);
        caller.must_have(&api.broker, need).await?;
    }
    let bundles = bundles.unwrap_or(bare_bundles).count()?;
    api.broker
        .create_namespace_as(policies::setter(&caller), scope.namespace, fields, bundles)
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn policies(
    State(api): State<Api>,
    scope: Scope,
) -> Result<Json<Map<String, Value>>, ApiError> {
    let mut fields = api
        .broker
        .policy_fields(Level::Namespace(scope.namespace.clone()))
        .await?;
    for threshold in ["offload_threshold", "offload_threshold_in_seconds"] {
        fields.entry(threshold).or_insert(json!(-1));
    }
    let grants =
        GRANT_FIELDS.map(|field| (field.into(), fields.remove(field).unwrap_or(json!({}))));
    let replication = Policy::named(policy::REPLICATION).expect("the table has replication");
    let level = Level::Namespace(scope.namespace.clone());
    let clusters = json!(api.broker.policy(level, replication, false).await?);
    let Json(bundles) = bundles(State(api), scope).await?;
    fields.extend([
        ("auth_policies".into(), Map::from_iter(grants).into()),
        ("bundles".into(), bundles),
        ("replication_clusters".into(), clusters),
    ]);
    Ok(Json(fields))
}

async fn delete(
    State(api): State<Api>,
    scope: Scope,
    Query(Deletion { force }): Query<Deletion>,
) -> Done {
    delete_namespace(&api, scope.namespace, force).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// If this fails half way, the namespace takes no new topics until the request is repeated.
async fn delete_namespace(api: &Api, name: NamespaceName, force: bool) -> Result<(), ApiError> {
    if force {
        let topics = api.broker.doom_namespace(name.clone()).await?;
        let delete =
            |topic| async move { unless_gone(operations::delete_topic(api, &topic, true).await) };
        let deletions = futures::stream::iter(topics).map(delete);
        deletions
            .buffer_unordered(DELETIONS_AT_ONCE)
            .try_collect::<()>()
            .await?;
    } else {
        api.broker.doom_empty_namespace(name.clone()).await?;
    }
    api.broker.delete_namespace_schemas(name.clone()).await?;
    Ok(api.broker.delete_namespace(name).await?)
}

async fn unload(State(api): State<Api>, scope: Scope) -> Done {
    api.broker.unload_namespace(scope.namespace, None).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn bundles(State(api): State<Api>, scope: Scope) -> Result<Json<Value>, ApiError> {
    let bundles = api.broker.bundles(scope.namespace).await?;
    let starts = bundles.iter().map(|(range, _)| range.start);
    let boundaries: Vec<_> = starts
        .chain([u32::MAX])
        .map(|hash| format!("{hash:#010x}"))
        .collect();
    Ok(Json(
        json!({ "boundaries": boundaries, "numBundles": bundles.len() }),
    ))
}

/// The bundle that the path names.
struct Bundle(NamespaceName, BundleRange);

impl FromRequestParts<Api> for Bundle {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        let (tenant, namespace, bundle): (String, String, String) = path(parts, api).await?;
        let range = BundleRange::parse(&bundle)
            .ok_or_else(|| ApiError::unsupported(&parts.method, parts.uri.path()))?;
        Ok(Self(NamespaceName::new(&tenant, &namespace)?, range))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct BundleQuery {
    destination_broker: String,
    split_algorithm_name: String,
    unload: bool,
}

async fn unload_bundle(
    State(api): State<Api>,
    Bundle(namespace, range): Bundle,
    Query(query): Query<BundleQuery>,
) -> Done {
    if !query.destination_broker.is_empty() {
        return Err(BrokerError::Unsupported("destinationBroker").into());
    }
    api.broker.unload_namespace(namespace, Some(range)).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn split_bundle(
    State(api): State<Api>,
    Bundle(namespace, range): Bundle,
    Query(query): Query<BundleQuery>,
) -> Done {
    if !matches!(&*query.split_algorithm_name, "" | "range_equally_divide") {
        return Err(
            BrokerError::Unsupported("split algorithms other than range_equally_divide").into(),
        );
    }
    let halves = api.broker.split_bundle(namespace.clone(), range).await?;
    if query.unload {
        for half in halves {
            api.broker
                .unload_namespace(namespace.clone(), Some(half))
                .await?;
        }
    }
    Ok(StatusCode::NO_CONTENT)
}
