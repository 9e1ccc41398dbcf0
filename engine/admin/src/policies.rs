//! The routes that the table of policies gives each tenant, namespace and topic.

use std::collections::BTreeMap;

use axum::Json;
use axum::extract::{FromRequestParts, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, delete, get, post};
use geminga_broker::permission::SUBSCRIPTION_ROLES;
use geminga_broker::policy::{Change, Form, OFFLOAD_POLICIES, Setter};
use geminga_broker::quota::RESOURCE_GROUP;
use geminga_broker::{BrokerError, Level, POLICIES, Policy};
use serde_json::{Map, Value};

use crate::access::{Caller, Routes, Who};
use crate::error::ApiError;
use crate::extract::{self, Body, Query};
use crate::{Api, NAMESPACE, TENANT, TOPIC};

pub(crate) fn routes() -> Routes<Api> {
    const ALL: &str = "/geminga/v1/policies/{tenant}";
    let mut router = Routes::new()
        .route(ALL, get(read_all), Who::Admin)
        .route(&format!("{ALL}/{{namespace}}"), get(read_all), Who::Admin)
        .route(
            &format!("{ALL}/{{namespace}}/{{domain}}/{{topic}}"),
            get(read_all),
            Who::Admin,
        );
    for policy in POLICIES {
        let on_topic = policy.topic_route.map(|route| (TOPIC, route));
        for (base, route) in [(TENANT, policy.name), (NAMESPACE, policy.name)]
            .into_iter()
            .chain(on_topic)
        {
            let path = format!("{base}/{route}");
            let who = (Who::Admin, Who::SetterOf(policy));
            let reading = get(move |api, request| read(api, request, policy));
            router =
                match policy.form {
                    Form::EntryByQuery(..) => router
                        .route(&format!("{path}Map"), reading, who)
                        .route(&path, changing(policy), who),
                    Form::EntryByPath if policy.name == SUBSCRIPTION_ROLES => router
                        .route(&path, reading, who)
                        .route(
                            &format!("{path}/{{key}}"),
                            setting(policy).delete(revoke),
                            who,
                        )
                        .route(
                            &format!("{base}/permissions/{{key}}/{{role}}"),
                            delete(revoke),
                            who,
                        ),
                    Form::EntryByPath => router.route(&path, reading, who).route(
                        &format!("{path}/{{key}}"),
                        changing(policy),
                        who,
                    ),
                    _ if policy.name == RESOURCE_GROUP => router
                        .route(&path, get(group).merge(changing(policy)), who)
                        .route(&format!("{path}/{{key}}"), post(join_group), who),
                    _ => router.route(&path, reading.merge(changing(policy)), who),
                };
        }
    }
    let properties = (Who::Admin, Who::SetterOf(properties()));
    let offloading = Policy::named(OFFLOAD_POLICIES).expect("the table has offloading");
    router
        .route(
            &format!("{NAMESPACE}/removeOffloadPolicies"),
            delete(move |api, request| apply(api, request, offloading, Change::Remove)),
            (Who::Admin, Who::SetterOf(offloading)),
        )
        .route(
            &format!("{NAMESPACE}/property/{{key}}"),
            get(property).delete(remove_property),
            properties,
        )
        .route(
            &format!("{NAMESPACE}/property/{{key}}/{{value}}"),
            post(set_property).put(set_property),
            properties,
        )
}

/// The level that a path names, and the other parts of the path and the query.
#[derive(Clone)]
struct Request {
    setter: Setter,
    level: Level,
    path: BTreeMap<String, String>,
    query: BTreeMap<String, String>,
}

impl FromRequestParts<Api> for Request {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Api) -> Result<Self, ApiError> {
        let path: BTreeMap<String, String> = extract::path(parts, api).await?;
        let level = extract::level(parts).await?;
        let Query(query) = Query::from_request_parts(parts, api).await?;
        let setter = setter(parts.extensions.get().expect("every route is guarded"));
        let request = Self {
            setter,
            level,
            path,
            query,
        };
        if request.asks_for("isGlobal") {
            return Err(BrokerError::Unsupported("policies shared between clusters").into());
        }
        Ok(request)
    }
}

pub(crate) fn setter(caller: &Caller) -> Setter {
    match caller.is_superuser() {
        true => Setter::Superuser,
        false => Setter::TenantAdmin,
    }
}

impl Request {
    fn asks_for(&self, flag: &str) -> bool {
        self.query
            .get(flag)
            .is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    fn part(&self, name: &str) -> String {
        self.path.get(name).cloned().unwrap_or_default()
    }

    /// The one entry of a map that the request is about.
    fn entry(&self, policy: &Policy) -> Option<String> {
        match policy.form {
            Form::EntryByQuery(name, usual) => {
                Some(self.query.get(name).map_or(usual, String::as_str).into())
            }
            Form::EntryByPath => Some(self.part("key")),
            _ => None,
        }
    }
}

/// Tools compare these reasons with Pulsar's, word for word.
pub(crate) fn refusal(error: BrokerError) -> ApiError {
    match error {
        BrokerError::NoTenant(_) => ApiError::new(StatusCode::NOT_FOUND, "Tenant does not exist"),
        BrokerError::NoNamespace(_) => {
            ApiError::new(StatusCode::NOT_FOUND, "Namespace does not exist")
        }
        other => other.into(),
    }
}

/// Tools take an empty answer to mean that it is not set.
async fn read(
    State(api): State<Api>,
    request: Request,
    policy: &'static Policy,
) -> Result<Response, ApiError> {
    let applied = request.asks_for("applied");
    Ok(
        match api
            .broker
            .policy(request.level, policy, applied)
            .await
            .map_err(refusal)?
        {
            Some(value) => Json(value).into_response(),
            None => StatusCode::NO_CONTENT.into_response(),
        },
    )
}

async fn read_all(
    State(api): State<Api>,
    request: Request,
) -> Result<Json<Map<String, Value>>, ApiError> {
    let applied = request.asks_for("applied");
    Ok(Json(api.broker.policies(request.level, applied).await?))
}

/// Pulsar sets some policies by PUT and others by POST, and not alike at each level. Either will do.
fn setting(policy: &'static Policy) -> MethodRouter<Api> {
    let set = move |api, request: Request, Body(body): Body<Value>| async move {
        let in_query =
            (request.query.get(policy.name)).filter(|_| policy.form == Form::BodyOrQuery);
        let value = in_query.map(|text| text.as_str().into()).or(body);
        let change = match (request.entry(policy), value.unwrap_or_default()) {
            (Some(key), value) => Change::AddEntries(Map::from_iter([(key, value)])),
            (None, Value::Object(entries)) if policy.form == Form::Entries => {
                Change::AddEntries(entries)
            }
            (None, value) => Change::Set(value),
        };
        apply(api, request, policy, change).await
    };
    post(set).put(set)
}

fn changing(policy: &'static Policy) -> MethodRouter<Api> {
    setting(policy).delete(move |api, request: Request| {
        let change = request
            .entry(policy)
            .map_or(Change::Remove, Change::RemoveEntry);
        apply(api, request, policy, change)
    })
}

/// Takes a role off a subscription's list. One called `subscription` has a route of its own.
async fn revoke(api: State<Api>, request: Request) -> Result<StatusCode, ApiError> {
    let change = match request.path.get("role") {
        Some(role) => Change::RemoveItem(request.part("key"), role.clone()),
        None => Change::RemoveItem("subscription".into(), request.part("key")),
    };
    let policy = Policy::named(SUBSCRIPTION_ROLES).expect("the table has subscriptions' roles");
    apply(api, request, policy, change).await
}

async fn apply(
    State(api): State<Api>,
    request: Request,
    policy: &'static Policy,
    change: Change,
) -> Result<StatusCode, ApiError> {
    api.broker
        .change_policy_as(request.setter, request.level, policy, change)
        .await
        .map_err(refusal)?;
    Ok(StatusCode::NO_CONTENT)
}

fn membership() -> &'static Policy {
    Policy::named(RESOURCE_GROUP).expect("the table has resource groups")
}

/// As plain text.
async fn group(State(api): State<Api>, request: Request) -> Result<Response, ApiError> {
    let name = api.broker.policy(request.level, membership(), false).await;
    Ok(as_text(&name.map_err(refusal)?.unwrap_or_default()))
}

async fn join_group(api: State<Api>, request: Request) -> Result<StatusCode, ApiError> {
    let change = Change::Set(request.part("key").into());
    apply(api, request, membership(), change).await
}

fn properties() -> &'static Policy {
    Policy::named("properties").expect("the table has properties")
}

/// As plain text.
async fn property(State(api): State<Api>, request: Request) -> Result<Response, ApiError> {
    let all = api
        .broker
        .policy(request.level.clone(), properties(), false)
        .await
        .map_err(refusal)?;
    Ok(as_text(&all.unwrap_or_default()[request.part("key")]))
}

fn as_text(value: &Value) -> Response {
    match value.as_str() {
        Some(text) => text.to_owned().into_response(),
        None => StatusCode::NO_CONTENT.into_response(),
    }
}

async fn set_property(api: State<Api>, request: Request) -> Result<StatusCode, ApiError> {
    let entry = Map::from_iter([(request.part("key"), request.part("value").into())]);
    apply(api, request, properties(), Change::AddEntries(entry)).await
}

/// Answers with the value that it had.
async fn remove_property(api: State<Api>, request: Request) -> Result<Response, ApiError> {
    let change = Change::RemoveEntry(request.part("key"));
    let before = property(api.clone(), request.clone()).await?;
    apply(api, request, properties(), change).await?;
    Ok(before)
}
