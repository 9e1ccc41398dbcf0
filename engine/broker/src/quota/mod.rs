//! Rates and quotas.

mod stats;

pub use self::stats::{SubscriptionQuotaStats, TopicQuotaStats};
