//! Tests of the real `geminga` binary, as a process with real sockets and files.

mod admin_command;
mod authentication;
mod cluster;
mod commands;
mod compaction;
mod completions;
mod crashes;
mod doctor;
mod epoll;
mod full_disk;
mod geo;
mod hostile;
mod http;
mod lifecycle;
mod metrics;
mod offline;
mod offload;
mod operations;
mod perf;
mod policies;
mod profiles;
mod quotas;
mod samples;
mod scale;
mod schemas;
mod security;
mod subscriptions;
mod support;
mod tls;
mod transaction_admin;
#[path = "../transfers/mod.rs"]
mod transfers;
mod websocket;
