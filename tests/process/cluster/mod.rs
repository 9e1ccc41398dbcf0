//! Clusters of `geminga node` processes, which keep their metadata through the `coord` role.

mod backup;
mod bookies;
mod brokers;
mod caught_up;
mod coord;
mod joining;
pub mod nodes;
mod proxy;
mod repair;
mod traffic;
