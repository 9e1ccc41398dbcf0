//! Files that people write: schemas and policies.

use std::path::Path;

use anyhow::{Context, Result};
pub use geminga_remote::file::text as read_text;
use serde_json::Value;

pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_str(&read_text(path)?).with_context(|| format!("{path:?} is not JSON"))
}
