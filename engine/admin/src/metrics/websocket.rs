//! This broker's WebSocket sessions, taken together.

use geminga_websocket::Figures;

use super::text::Family;
use super::text::Kind::{Counter, Gauge};

#[rustfmt::skip]
pub(super) const FAMILIES: &[Family<Figures>] = &[
    ("geminga_websocket_sessions", Gauge, "Open WebSocket sessions.", |it| it.sessions as f64),
    ("geminga_websocket_memory_used_bytes", Gauge, "What the sessions hold.", |it| it.memory_bytes as f64),
    ("geminga_websocket_memory_limit_bytes", Gauge, "The sessions' budget.", |it| it.memory_limit_bytes as f64),
    ("geminga_websocket_published_messages_total", Counter, "Producers' frames that were answered with ok.", |it| it.published as f64),
    ("geminga_websocket_failed_sends_total", Counter, "Producers' frames that were answered with an error.", |it| it.failed_sends as f64),
    ("geminga_websocket_delivered_messages_total", Counter, "Messages sent to consumers and readers.", |it| it.delivered as f64),
];
