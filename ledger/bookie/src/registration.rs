//! A bookie's record in the metadata store. It outlives the process, unlike a lease.

use bytes::Bytes;
use geminga_coord::{Metadata, MetadataError, RecordError, Revision, record};

use crate::BookieId;

const VERSION: u16 = 1;

/// What an operator wants of a bookie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Duty {
    #[default]
    Serving = 0,
    /// It keeps its ledgers, and gets no new ones.
    ReadOnly = 1,
    /// Read-only, while the others take its ledgers over.
    Leaving = 2,
    /// Its data is gone: an operator has said so, or an empty bookie has taken its address.
    Lost = 3,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Registration {
    pub cluster: u128,
    pub duty: Duty,
    /// Where it last ran, so that people can tell which node is down. Nothing dials it.
    pub address: String,
}

impl Registration {
    pub const PREFIX: &str = "/bookies/";

    pub fn new(cluster: u128) -> Self {
        Self {
            cluster,
            duty: Duty::Serving,
            address: String::new(),
        }
    }

    pub fn key(bookie: BookieId) -> String {
        format!("{}{bookie}", Self::PREFIX)
    }

    /// The bookie whose id follows the last `/` of `key`.
    pub fn bookie_in(key: &str) -> Option<BookieId> {
        key.rsplit('/').next()?.parse().ok()
    }

    pub async fn fetch(
        metadata: &Metadata,
        bookie: BookieId,
    ) -> Result<Option<(Self, Revision)>, MetadataError> {
        let key = Self::key(bookie);
        let Some(found) = metadata.get(&key).await? else {
            return Ok(None);
        };
        Ok(Some((Self::decode(&key, &found.value)?, found.revision)))
    }

    pub fn encode(&self) -> Bytes {
        let (cluster, duty) = (self.cluster.to_le_bytes(), [self.duty as u8]);
        let body = [&cluster[..], &duty, self.address.as_bytes()].concat();
        record::seal(VERSION, &body)
    }

    pub fn decode(key: &str, sealed: &[u8]) -> Result<Self, RecordError> {
        let damaged = |reason| RecordError::damaged(key, reason);
        let (_, body) = record::open(key, sealed, VERSION)?;
        let (cluster, rest) =
            (body.split_first_chunk()).ok_or_else(|| damaged("it is too short"))?;
        let (duty, address) = match rest {
            [0, address @ ..] => (Duty::Serving, address),
            [1, address @ ..] => (Duty::ReadOnly, address),
            [2, address @ ..] => (Duty::Leaving, address),
            [3, address @ ..] => (Duty::Lost, address),
            _ => return Err(damaged("its duty is unknown")),
        };
        Ok(Self {
            cluster: u128::from_le_bytes(*cluster),
            duty,
            address: String::from_utf8_lossy(address).into_owned(),
        })
    }
}
