//! The HTTP port of a proxy, and how it tells a broker whose request it is making.
//!
//! The client's own headers go on as they are. What only its connection could show goes in two
//! more, which a broker reads from a node that has shaken hands as a proxy, and from nobody else.
//! A third has the proxy's own address. It gives no rights, so any program may send it.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{self, HeaderMap, HeaderValue, StatusCode};
use axum::middleware::map_request_with_state;
use axum::routing::{MethodRouter, get};
use axum::{Extension, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use geminga_auth::Authenticator;
use geminga_netproto::tls::Ports;
use serde_json::json;

use crate::access::{Gate, Routes, Who};
use crate::error::ApiError;
use crate::metrics::{self, ProxyFigures, Scrapes};
use crate::server::Secured;

const CERTIFICATE_HEADER: &str = "x-geminga-client-certificate";
const ADDRESS_HEADER: &str = "x-geminga-client-address";

/// No page can have a browser send a header that begins so, and thus choose the name it is checked by.
pub(crate) const FACADE_HEADER: &str = "sec-geminga-proxy";

/// Where a server's clients reach it.
#[derive(Clone)]
pub struct Facade {
    /// `None` is the name that a request was sent to.
    pub host: Option<String>,
    pub ports: Ports,
    pub http_ports: Ports,
    pub is_on_loopback: bool,
}

impl Facade {
    /// Of the proxy that the request came through.
    pub(crate) fn in_front(headers: &HeaderMap) -> Option<Self> {
        let (host, (first, tls), (http, https), is_on_loopback) =
            serde_json::from_slice(headers.get(FACADE_HEADER)?.as_bytes()).ok()?;
        Some(Self {
            host,
            ports: Ports { first, tls },
            http_ports: Ports {
                first: http,
                tls: https,
            },
            is_on_loopback,
        })
    }

    fn to_header(&self) -> HeaderValue {
        let [ports, http_ports] = [self.ports, self.http_ports].map(|it| (it.first, it.tls));
        let text = json!([self.host, ports, http_ports, self.is_on_loopback]).to_string();
        HeaderValue::try_from(text).expect("a host is printable")
    }
}

pub(crate) type Figures = Arc<dyn Fn() -> ProxyFigures + Send + Sync>;

/// What a proxy has in place of a broker's routes.
#[derive(Clone)]
pub struct Front {
    /// Has a broker answer a request.
    pub forward: MethodRouter,
    pub facade: Facade,
    pub figures: Figures,
}

/// A stranger gets only as far as the console's files. What a role may do, the broker decides.
pub(crate) fn routes(
    front: Front,
    scrapes: Arc<Scrapes>,
    authenticator: Option<Authenticator>,
) -> Router {
    let introduce = map_request_with_state(front.facade.to_header(), introduce_client);
    let forward: MethodRouter = front.forward.layer(introduce);
    let forwarded = Routes::new()
        .route("/", forward.clone(), (Who::Anyone, Who::AnyRole))
        .route(
            "/console/{file}",
            forward.clone(),
            (Who::Anyone, Who::AnyRole),
        )
        .route("/{*path}", forward, Who::AnyRole);
    let own = Routes::new()
        .route("/status.html", get(readiness), Who::Anyone)
        .route(crate::caught_up::PATH, get(not_for_a_proxy), Who::Anyone);
    let gate = Gate {
        authenticator,
        broker: None,
    };
    (own.into_router(front.figures))
        .merge(metrics::routes().into_router(scrapes))
        .method_not_allowed_fallback(crate::unsupported)
        .merge(forwarded.into_router(()))
        .layer(Extension(gate))
}

async fn readiness(State(figures): State<Figures>) -> Result<&'static str, ApiError> {
    let reason = "No broker is registered in this proxy's metadata store";
    match figures().brokers {
        0 => Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason)),
        _ => Ok("OK"),
    }
}

/// Some other node's answer would let a rolling restart go on too soon.
async fn not_for_a_proxy() -> ApiError {
    let reason = "This is a proxy; ask the node that was restarted, on its own HTTP port";
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, reason)
}

async fn introduce_client(State(facade): State<HeaderValue>, mut request: Request) -> Request {
    request.headers_mut().insert(FACADE_HEADER, facade);
    let secured = request.extensions().get::<Secured>();
    let certificate = secured.and_then(|it| Some(BASE64_STANDARD.encode(it.certificate.as_ref()?)));
    let address = request.extensions().get::<ConnectInfo<SocketAddr>>();
    let address = address.map(|it| it.0.to_string());
    for (name, text) in [(CERTIFICATE_HEADER, certificate), (ADDRESS_HEADER, address)] {
        request.headers_mut().remove(name);
        if let Some(value) = text.and_then(|text| HeaderValue::try_from(text).ok()) {
            request.headers_mut().insert(name, value);
        }
    }
    request
}

/// Has a proxy's request look as if its client had come itself.
pub(crate) fn recognise_client<B>(request: &mut http::Request<B>, secured: &mut Secured) {
    let text = |name: &str| request.headers().get(name)?.to_str().ok();
    let certificate = text(CERTIFICATE_HEADER).and_then(|it| BASE64_STANDARD.decode(it).ok());
    secured.certificate = certificate.map(Into::into);
    if let Some(address) = text(ADDRESS_HEADER).and_then(|it| it.parse::<SocketAddr>().ok()) {
        request.extensions_mut().insert(ConnectInfo(address));
    }
}
