//! Rates, backlog and latency of the whole cluster or a part of it, summed over its brokers.

use axum::Json;
use axum::extract::State;
use axum::http::Method;
use axum::routing::get;
use geminga_broker::stats::activity::{Activity, Figures};
use geminga_broker::{BrokerError, Level, NamespaceName, TenantName, TopicName};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::listings::LIMIT_MAX;
use super::{Poll, own_id};
use crate::Api;
use crate::access::{Routes, Who};
use crate::error::ApiError;
use crate::extract::{Body, Scope, Tenant, Topic};
use crate::owner::Call;

const PATH: &str = "/geminga/v1/activity";

/// For a page of the longest names, with every character escaped.
const BODY_BYTES_MAX: usize = LIMIT_MAX * (8 << 10);

type Reply = Result<Json<Value>, ApiError>;

pub(super) fn routes() -> Routes<Api> {
    let of_tenant = |api, Tenant(name): Tenant| show(api, Level::Tenant(name));
    let of_namespace = |api, scope: Scope| show(api, Level::Namespace(scope.namespace));
    Routes::new()
        .route(
            PATH,
            get(|api| show(api, Level::Brokers)).post(own_shares),
            (Who::Metrics, Who::Superuser),
        )
        .with_bodies_up_to(BODY_BYTES_MAX)
        .route(&format!("{PATH}/{{tenant}}"), get(of_tenant), Who::Admin)
        .route(
            &format!("{PATH}/{{tenant}}/{{namespace}}"),
            get(of_namespace),
            Who::User,
        )
        .route(
            &format!("{PATH}/{{tenant}}/{{namespace}}/{{domain}}/{{topic}}"),
            get(of_topic),
            Who::User,
        )
}

async fn of_topic(api: State<Api>, Topic(topic): Topic) -> Reply {
    show(api, Level::Topic(topic)).await
}

async fn show(State(api): State<Api>, level: Level) -> Reply {
    let mut sums = Sums::of(&api, vec![level]).await?;
    let mut answer = json!(sums.activities.pop());
    answer["writeMicrosBounds"] = json!(Figures::WRITE_MICROS);
    answer["brokers"] = json!(sums.serving);
    answer["silentBrokers"] = json!(sums.silent);
    Ok(Json(answer))
}

/// Over all brokers.
pub(super) struct Sums {
    /// One for each level that was asked for.
    pub activities: Vec<Activity>,
    /// The brokers that have any of it loaded.
    serving: Vec<String>,
    pub silent: Vec<String>,
}

impl Sums {
    pub async fn of(api: &Api, levels: Vec<Level>) -> Result<Self, ApiError> {
        let subjects = Vec::from_iter(levels.iter().map(Subject::from));
        let call = Call::new(Method::POST, PATH).with_body(&json!(subjects));
        let others = Poll::<Vec<Activity>>::of_others(Some(api), call);
        let (own, others) = tokio::join!(api.broker.activities(levels), others);
        let serves = |parts: &[Activity]| parts.iter().any(|it| it.total.loaded_topics > 0);
        let mut activities = own?;
        let mut serving = Vec::from_iter(own_id(api).filter(|_| serves(&activities)));
        for (id, parts) in others.answers {
            serving.extend(serves(&parts).then_some(id));
            (activities.iter_mut().zip(&parts)).for_each(|(sum, part)| sum.add(part));
        }
        serving.sort();
        Ok(Self {
            activities,
            serving,
            silent: others.silent,
        })
    }
}

/// A level, as one broker names it to another.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
enum Subject {
    Cluster,
    Tenant(String),
    Namespace(String),
    Topic(String),
}

impl From<&Level> for Subject {
    fn from(level: &Level) -> Self {
        match level {
            Level::Brokers => Self::Cluster,
            Level::Tenant(name) => Self::Tenant(name.to_string()),
            Level::Namespace(name) => Self::Namespace(name.to_string()),
            Level::Topic(name) => Self::Topic(name.to_string()),
        }
    }
}

impl Subject {
    fn level(&self) -> Result<Level, BrokerError> {
        Ok(match self {
            Self::Cluster => Level::Brokers,
            Self::Tenant(name) => Level::Tenant(TenantName::new(name)?),
            Self::Namespace(name) => Level::Namespace(NamespaceName::parse(name)?),
            Self::Topic(name) => Level::Topic(TopicName::parse(name)?),
        })
    }
}

/// This is how brokers ask each other.
async fn own_shares(
    State(api): State<Api>,
    subjects: Body<Vec<Subject>>,
) -> Result<Json<Vec<Activity>>, ApiError> {
    let subjects = subjects.required()?;
    if subjects.len() > LIMIT_MAX {
        let reason = format!("At most {LIMIT_MAX} things can be asked about at once");
        return Err(BrokerError::Malformed(reason).into());
    }
    let levels: Result<_, _> = subjects.iter().map(Subject::level).collect();
    Ok(Json(api.broker.activities(levels?).await?))
}
