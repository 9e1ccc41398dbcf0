//! Scripted exchanges with a simulated server, command by command, on virtual time.
//!
//! Every scenario runs twice: on one shard, and with the connection on another shard than the
//! topic, so that each command and answer crosses a relay.

mod access;
mod compaction;
mod connections;
mod consumers;
mod dedup;
mod delayed;
mod harness;
mod lifecycle;
mod listing;
mod nodes;
mod offload;
mod permissions;
mod producers;
mod quotas;
mod replication;
mod restore;
mod schemas;
mod seeking;
mod shards;
mod spreading;
mod stopping;
mod transactions;
