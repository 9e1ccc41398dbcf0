//! The secret that a cluster's brokers share.

use geminga_coord::{Txn, record};

use super::Catalog;
use crate::BrokerError;

const KEY: &str = "/brokers-secret";
const FORMAT_VERSION: u16 = 1;

impl Catalog {
    /// `offer` becomes it if there is none yet.
    pub async fn brokers_secret(&self, offer: &[u8]) -> Result<Vec<u8>, BrokerError> {
        let decode =
            |key: &str, value: &[u8]| Ok(record::open(key, value, FORMAT_VERSION)?.1.into());
        loop {
            if let Some(stored) = self.read(KEY.into(), decode).await? {
                return Ok(stored.record);
            }
            let first = Txn::new().if_absent(KEY);
            (self.commit(first.put(KEY, record::seal(FORMAT_VERSION, offer)))).await?;
        }
    }
}
