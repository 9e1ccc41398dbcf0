//! What Geminga says on a socket: framed links, Pulsar's protocol with a client for it, and the
//! protocol between nodes.

pub mod client;
pub mod host;
pub mod link;
pub mod peer;
pub mod pulsar;
pub mod quic;
pub mod tls;
