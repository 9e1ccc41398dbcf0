//! What statistics say of a client's connection.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use geminga_netproto::pulsar::proto::KeyValue;
use geminga_shard::time;
use serde::{Deserialize, Serialize};

use crate::BrokerError;
use crate::outbox::Client;

/// It is only kept to be shown in stats.
const CLIENT_METADATA_BYTES_MAX: usize = 4 << 10;

/// The present time, as statistics show it.
pub(crate) fn timestamp() -> String {
    let now = UNIX_EPOCH + Duration::from_millis(time::wall_ms());
    humantime::format_rfc3339_millis(now).to_string()
}

/// Where a producer or consumer came from, and when.
#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Origin {
    pub address: String,
    client_version: String,
    pub connected_since: String,
    metadata: BTreeMap<String, String>,
}

impl Origin {
    pub fn new(client: &Client, metadata: Vec<KeyValue>) -> Result<Self, BrokerError> {
        let bytes = metadata
            .iter()
            .map(|pair| pair.key.len() + pair.value.len() + 1);
        if bytes.sum::<usize>() > CLIENT_METADATA_BYTES_MAX {
            return Err(BrokerError::NotAllowed(format!(
                "A producer's or consumer's metadata has at most {CLIENT_METADATA_BYTES_MAX} bytes"
            )));
        }
        Ok(Self {
            address: format!("/{}", client.address),
            client_version: client.version.clone(),
            connected_since: timestamp(),
            metadata: metadata
                .into_iter()
                .map(|pair| (pair.key, pair.value))
                .collect(),
        })
    }
}
