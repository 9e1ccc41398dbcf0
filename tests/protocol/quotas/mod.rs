//! Rates, backlog quotas and resource groups.

mod backlog;
mod cluster;
mod groups;
mod holding;
mod rates;
mod traffic;
