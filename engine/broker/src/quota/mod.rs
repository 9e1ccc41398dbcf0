//! What keeps one tenant from starving another: rates, backlog quotas and resource groups.
//!
//! A rate is a token bucket. Each shard draws on it through a `Limiter`, and each topic's
//! publishing or subscription's delivery has a `Valve` that is open while all its limiters are.

mod bucket;
mod groups;
mod limiter;
mod sharing;
mod stats;
mod subscribing;
mod tenants;

use serde::{Deserialize, Serialize};

pub(crate) use self::bucket::Rate;
pub(crate) use self::groups::{GroupLimiters, Groups};
pub use self::groups::{RESOURCE_GROUP, ResourceGroup};
pub(crate) use self::limiter::{Limiter, Valve};
pub(crate) use self::sharing::share_with_other_brokers;
pub use self::stats::{SubscriptionQuotaStats, TopicQuotaStats};
pub(crate) use self::subscribing::{SubscribeRate, Subscribers};
pub(crate) use self::tenants::{Tenancy, Tenants};

#[derive(Clone, Copy, Debug)]
pub(crate) struct DispatchRate {
    pub rate: Rate,
    /// It comes on top of what is being published.
    pub is_relative: bool,
}

/// What a backlog quota limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) enum Measure {
    /// In bytes.
    #[serde(rename = "destination_storage")]
    Size,
    /// In seconds.
    #[serde(rename = "message_age")]
    Age,
}

/// What is done about a backlog that has reached its quota.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Remedy {
    #[serde(rename = "producer_request_hold")]
    Hold,
    #[serde(rename = "producer_exception")]
    Fail,
    #[serde(rename = "consumer_backlog_eviction")]
    Evict,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BacklogQuota {
    pub measure: Measure,
    pub limit: u64,
    pub remedy: Remedy,
}
