//! Fetches the schemas that messages name.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::{Context, Result};
use geminga_broker::schema::Decoder;
use geminga_netproto::client::{Client, ServerError};
use geminga_netproto::pulsar::proto::MessageMetadata;

/// Few versions are in use at one place in a topic.
const CACHED_MAX: usize = 32;

const VERSION_BYTES: usize = 8;

pub struct Decoding {
    /// The version that the message names. Without one, the decoder is the latest schema's.
    pub version: Option<i64>,
    /// Or why there is none.
    pub decoder: Result<Decoder, String>,
}

pub struct Schemas {
    client: Client,
    topic: String,
    little_endian: bool,
    cached: BTreeMap<Option<i64>, Option<Rc<Decoding>>>,
}

impl Schemas {
    pub fn new(client: Client, topic: String, little_endian: bool) -> Self {
        Self {
            client,
            topic,
            little_endian,
            cached: BTreeMap::new(),
        }
    }

    /// `None` if neither the entry nor the topic has a schema.
    pub async fn of(&mut self, metadata: &MessageMetadata) -> Result<Option<Rc<Decoding>>> {
        let version = <[u8; VERSION_BYTES]>::try_from(metadata.schema_version());
        let version = version.ok().map(i64::from_be_bytes);
        if let Some(cached) = self.cached.get(&version) {
            return Ok(cached.clone());
        }
        let wanted = version.map(|_| metadata.schema_version());
        let found = match self.client.schema(&self.topic, wanted).await {
            Err(error) if error.code() == Some(ServerError::IncompatibleSchema) => None,
            found => found.context("cannot get the topic's schema; --raw does without")?,
        };
        let decoder = match found {
            Some((schema, _)) => Some(Decoder::new(&schema, self.little_endian)),
            None => version.map(|_| Err("the topic has no such schema".to_owned())),
        };
        let decoding = decoder.map(|decoder| Rc::new(Decoding { version, decoder }));
        if self.cached.len() == CACHED_MAX {
            self.cached.pop_first();
        }
        self.cached.insert(version, decoding.clone());
        Ok(decoding)
    }
}
