//! Pulsar's WebSocket producer, consumer and reader.
//!
//! A session is a client of the brokers like any other, with its own client's credentials, so they
//! alone decide what it may do. All sessions share one thread and one budget of memory.

mod alarm;
mod config;
mod consume;
mod encoding;
mod ending;
mod id;
mod link;
mod publish;
mod query;
mod refusal;
mod service;
mod session;
mod site;
mod socket;
mod topics;

pub use config::Config;
pub use refusal::Refusal;
pub use service::{Endpoint, Figures, Request, Service};
pub use site::Caller;
pub use socket::Io;
pub use tungstenite::handshake::server::create_response_with_body as accept_handshake;
