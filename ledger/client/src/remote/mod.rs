//! A bookie in another process: the messages, the link that sends them, and the bookie's end.

mod channel;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod link;
mod messages;
#[allow(unsafe_code, unused, clippy::all, clippy::undocumented_unsafe_blocks)]
#[rustfmt::skip]
mod messages_generated;
mod server;

pub(crate) use self::link::Remote;
pub use self::server::serve_bookie;
