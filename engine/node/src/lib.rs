//! The `geminga` server: its configuration, and the wiring of its parts into a process.

pub mod config;
mod control;
mod directories;
pub mod doctor;
mod machine;
pub mod metadata;
pub mod node;
mod ports;
mod proxy;
pub mod server;
pub mod standalone;
mod wiring;
