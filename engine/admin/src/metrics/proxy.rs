//! The proxy role.

use super::text::Family;
use super::text::Kind::{Counter, Gauge};

pub struct ProxyFigures {
    pub brokers: usize,
    pub connections: usize,
    pub connections_max: usize,
    pub refused_connections: u64,
    pub dial_failures: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    pub http_requests: u64,
}

#[rustfmt::skip]
pub(super) const FAMILIES: &[Family<ProxyFigures>] = &[
    ("geminga_proxy_brokers", Gauge, "The brokers that are registered, as far as this proxy has heard.", |it| it.brokers as f64),
    ("geminga_proxy_connections", Gauge, "Connections to brokers for Pulsar and WebSocket clients, and those about to be made.", |it| it.connections as f64),
    ("geminga_proxy_connections_limit", Gauge, "The limit on those.", |it| it.connections_max as f64),
    ("geminga_proxy_refused_connections_total", Counter, "Clients' connections that the proxy or a broker turned away.", |it| it.refused_connections as f64),
    ("geminga_proxy_dial_failures_total", Counter, "Times that a broker could not be reached, or did not answer.", |it| it.dial_failures as f64),
    ("geminga_proxy_received_bytes_total", Counter, "Bytes from Pulsar and WebSocket clients.", |it| it.received_bytes as f64),
    ("geminga_proxy_sent_bytes_total", Counter, "Bytes to Pulsar and WebSocket clients.", |it| it.sent_bytes as f64),
    ("geminga_proxy_http_requests_total", Counter, "HTTP requests that were let through to a broker.", |it| it.http_requests as f64),
];
