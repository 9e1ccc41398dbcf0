//! Who may use each route. A route cannot be added without saying so.

pub(crate) mod origin;
mod routes;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use axum::extract::{ConnectInfo, FromRequestParts, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use geminga_auth::{Authenticator, Principal, Proof};
use geminga_broker::permission::{Action, Need};
use geminga_broker::{BrokerHandle, Level, Policy, TenantName};
use geminga_shard::time;

pub(crate) use self::routes::Routes;
use crate::error::ApiError;
use crate::extract;
use crate::server::Secured;
use crate::subscriptions::Subscription;

/// Besides superusers. From `Admin` on, it is for what the path names, and includes its tenant's admins.
#[derive(Clone, Copy)]
pub(crate) enum Who {
    /// Credentials are not even looked at.
    Anyone,
    AnyRole,
    Metrics,
    Superuser,
    Admin,
    /// Admins, unless the policy is beyond them.
    SetterOf(&'static Policy),
    /// Those with any grant on the topic or, if the path names none, on the namespace.
    User,
    /// Of the subscription, if the path names one.
    Consumer,
}

#[derive(Clone, Copy)]
pub(crate) struct Access {
    read: Who,
    write: Who,
}

impl From<Who> for Access {
    fn from(who: Who) -> Self {
        (who, who).into()
    }
}

/// Who may GET, and who may use any other method.
impl From<(Who, Who)> for Access {
    fn from((read, write): (Who, Who)) -> Self {
        Self { read, write }
    }
}

/// What requests are checked with.
#[derive(Clone)]
pub(crate) struct Gate {
    pub authenticator: Option<Authenticator>,
    pub broker: Option<BrokerHandle>,
}

/// Who made a request. Nobody, if authentication is off.
#[derive(Clone)]
pub(crate) struct Caller(Option<Principal>);

impl Caller {
    pub fn principal(&self) -> Option<&Principal> {
        self.0.as_ref()
    }

    /// So is everybody while authentication is off.
    pub fn is_superuser(&self) -> bool {
        self.0
            .as_ref()
            .is_none_or(|principal| principal.is_superuser)
    }

    pub async fn must_have(&self, broker: &BrokerHandle, need: Need) -> Result<(), ApiError> {
        match &self.0 {
            Some(principal) => Ok(broker.authorize(principal, need).await?),
            None => Ok(()),
        }
    }
}

async fn guard(State(access): State<Access>, request: Request, next: Next) -> Response {
    let (mut parts, body) = request.into_parts();
    let who = match parts.method {
        Method::GET | Method::HEAD => access.read,
        _ => access.write,
    };
    let gate = parts.extensions.get::<Gate>().cloned();
    let gate = gate.expect("the router gives every request the gate");
    match gate.admit(who, &mut parts).await {
        Ok(caller) => {
            parts.extensions.insert(caller);
            let request = Request::from_parts(parts, body);
            crate::forward::run(request, next).await.into_response()
        }
        Err(error) if error.status == StatusCode::UNAUTHORIZED => {
            let scheme = HeaderValue::from_static("Bearer");
            ([(header::WWW_AUTHENTICATE, scheme)], error).into_response()
        }
        Err(error) => error.into_response(),
    }
}

fn unauthenticated(reason: impl ToString) -> ApiError {
    ApiError::new(StatusCode::UNAUTHORIZED, reason)
}

/// What a request shows to say who it is from.
pub(crate) fn proof(parts: &Parts) -> Proof {
    let authorization = (parts.headers.get(header::AUTHORIZATION)).map(HeaderValue::as_bytes);
    let certificate = (parts.extensions.get::<Secured>()).and_then(|it| it.certificate.as_deref());
    let proof = match parts.uri.path().starts_with("/ws/") {
        true => Proof::from_websocket(authorization, parts.uri.query(), certificate),
        false => Proof::from_http(authorization, certificate),
    };
    match parts.extensions.get::<ConnectInfo<SocketAddr>>() {
        Some(ConnectInfo(client)) => proof.sent_from(client.ip()),
        None => proof,
    }
}

impl Gate {
    async fn admit(&self, who: Who, parts: &mut Parts) -> Result<Caller, ApiError> {
        if matches!(parts.method, Method::GET | Method::HEAD) {
            return self.identify(who, parts).await;
        }
        origin::check_change(&parts.headers)?;
        let caller = self.identify(who, parts).await?;
        if let Some(broker) = &self.broker
            && caller.principal().is_none_or(|it| it.is_anonymous)
        {
            origin::check_name(&parts.headers, broker.identity())?;
        }
        Ok(caller)
    }

    async fn identify(&self, who: Who, parts: &mut Parts) -> Result<Caller, ApiError> {
        let Some(authenticator) = &self.authenticator else {
            return Ok(Caller(None));
        };
        if matches!(who, Who::Anyone) {
            return Ok(Caller(None));
        }
        let secured = parts.extensions.get::<Secured>();
        // Another broker has checked its own caller.
        if secured.is_some_and(|it| it.is_node) {
            return Ok(Caller(None));
        }
        let proof = proof(parts);
        let principal = authenticator.authenticate(&proof, time::wall_ms()).await;
        let principal = principal.map_err(|refusal| match refusal.is_temporary() {
            true => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, refusal),
            false => unauthenticated(refusal),
        })?;
        match self.check(&principal, who, parts).await {
            Ok(()) => Ok(Caller(Some(principal))),
            Err(error) if error.status == StatusCode::FORBIDDEN && principal.is_anonymous => {
                Err(unauthenticated(error.reason))
            }
            Err(error) => Err(error),
        }
    }

    async fn check(&self, caller: &Principal, who: Who, parts: &mut Parts) -> Result<(), ApiError> {
        let broker = match (who, &self.broker) {
            _ if caller.is_superuser => return Ok(()),
            (Who::Anyone | Who::AnyRole, _) => return Ok(()),
            (Who::Metrics, _) if caller.reads_metrics => return Ok(()),
            (Who::Metrics, _) => {
                let reason = format!("Role {:?} is not in auth.metrics_roles", caller.role);
                return Err(ApiError::new(StatusCode::FORBIDDEN, reason));
            }
            (Who::Superuser, _) | (_, None) => {
                let reason = format!("Role {:?} is not a superuser", caller.role);
                return Err(ApiError::new(StatusCode::FORBIDDEN, reason));
            }
            (_, Some(broker)) => broker,
        };
        let authorized = broker.authorize(caller, need(who, parts).await?).await;
        authorized.map_err(crate::policies::refusal)
    }
}

/// The names are read by the very code that the handlers use, so both see the same ones.
async fn need(who: Who, parts: &mut Parts) -> Result<Need, ApiError> {
    let named: BTreeMap<String, String> = extract::path(parts, &()).await?;
    let tenant = TenantName::new(named.get("tenant").map_or("", String::as_str))?;
    let level = extract::level(parts).await?;
    Ok(match (who, level) {
        (Who::SetterOf(policy), level) => Need::Policy(level, policy),
        (Who::User, Level::Namespace(name)) => Need::Namespace(name),
        (Who::User, Level::Topic(name)) => Need::Topic(name, Action::LookUp),
        (Who::Consumer, Level::Topic(name)) => {
            let subscription = match named.contains_key("subscription") {
                true => Some(Subscription::from_request_parts(parts, &()).await?.0),
                false => None,
            };
            Need::Topic(name, Action::Consume(subscription))
        }
        _ => Need::Admin(tenant),
    })
}
