//! `/metrics`, in Prometheus's text format.

use geminga_bookie::Bookie;
use geminga_ledger_client::Ledgers;
use geminga_shard::BufferPool;
use serde::{Deserialize, Serialize};

/// The `[metrics]` table of the configuration.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}

/// What a scrape looks at on one shard, besides the broker.
pub struct Probe;

impl Probe {
    pub fn new(_ledgers: &Ledgers, _bookie: Option<&Bookie>, _pool: &BufferPool) -> Self {
        Self
    }
}
