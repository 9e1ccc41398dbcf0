//! `/metrics`, in Prometheus's text format.

use serde::{Deserialize, Serialize};

/// The `[metrics]` table of the configuration.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {}
